package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"al.essio.dev/pkg/shellescape"

	"caserver/client"
	"caserver/openapi"
)

type tokenCmd struct {
	Create tokenCreateCmd `cmd:"" help:"Create a token. Its secret is shown this once."`
	List   tokenListCmd   `cmd:"" help:"List the tokens that still work, newest first."`
	Revoke tokenRevokeCmd `cmd:"" aliases:"delete" help:"Revoke a token, on every replica at once."`
	Renew  tokenRenewCmd  `cmd:"" help:"Give the kube-signer token in use its whole lifetime again."`
}

func describeToken(t *openapi.Token) record {
	return record{
		{"ID", t.ID}, {"Role", t.Role}, {"Cluster", t.Cluster}, {"Description", t.Description}, {"Profiles", t.Profiles}, {"Node", t.Node},
		{"Node roles", t.Roles}, {"Join names", t.Names}, {"Join ranges", t.IPRanges}, {"Expires", moment(t.ExpiresAt)}, {"Trust SHA-256", t.TrustSHA256},
	}
}

type tokenCreateCmd struct {
	Role        openapi.Role `arg:"" help:"admin, operator, signer, viewer, enroll or kube-signer."`
	Cluster     string       `short:"c" placeholder:"NAME" env:"CASERVER_CLUSTER" help:"The cluster that the token is limited to."`
	TTL         string       `placeholder:"DURATION" help:"The lifetime. Default: 1h for enroll, 90d for kube-signer, else no expiry."`
	Description string       `placeholder:"TEXT" help:"What the token is for."`
	Profile     []string     `placeholder:"NAME" help:"signer: a profile that it may sign."`
	Node        string       `placeholder:"NAME" help:"enroll: the one node that it enrols."`
	NodeRole    []string     `placeholder:"ROLE" help:"enroll: the roles of the new nodes of a group."`
	JoinName    []string     `placeholder:"PATTERN" help:"enroll: names with which a group's nodes join without approval."`
	JoinRange   []string     `placeholder:"RANGE" help:"enroll: addresses with which they do."`
	Snippet     bool         `help:"enroll: print a script for cloud-init, which needs only curl and openssl, in place of the secret."`
	PublicURL   string       `placeholder:"URL" help:"enroll: where nodes reach the service. Default: where this command does."`
	outFlag
}

func (tokenCreateCmd) Help() string {
	return `Only the secret goes to standard output, so a script can capture it. An operator can make a control-plane node, and so is as strong as that cluster's administrator.

	caserver token create enroll -c prod --node cp1
	caserver token create enroll -c prod --node-role worker --join-name 'w-*' --join-range 192.0.2.0/24 --ttl 30d --snippet
	caserver token create signer -c data --profile postgres
	caserver token create viewer --description prometheus --out prometheus.token`
}

func (c *tokenCreateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	namesNodes := c.Node != "" || len(c.NodeRole) > 0
	switch enroll := strings.EqualFold(string(c.Role), string(openapi.RoleEnroll)); {
	case c.Snippet && !enroll:
		return errors.New("only an enroll token has a --snippet")
	case enroll && (c.Cluster == "" || !namesNodes):
		return errors.New("an enroll token needs --cluster, and either --node for a registered node or --node-role for a group of new ones")
	}
	out, err := a.openOutput(c.Out, privateMode)
	if err != nil {
		return err
	}
	token, err := api.CreateToken(ctx, openapi.TokenSpec{
		Role: c.Role, Cluster: c.Cluster, TTL: c.TTL, Description: c.Description, Profiles: c.Profile,
		Node: c.Node, Roles: c.NodeRole, Names: c.JoinName, IPRanges: c.JoinRange, URL: c.PublicURL,
	})
	if err != nil {
		return err
	}
	a.warn(idleRoles(ctx, api, token.Cluster, token.Roles))
	if out.isFile() || !a.wantsJSON() {
		secret := token.Token
		if c.Snippet {
			secret = strings.TrimSuffix(token.Snippet, "\n")
		}
		if err := out.commit([]byte(secret + "\n")); err != nil {
			return fmt.Errorf("token %s was created, and not saved; revoke it: %w", token.ID, err)
		}
		token.Token, token.Snippet = "", ""
	}
	if a.wantsJSON() {
		return a.printJSON(token)
	}
	lines := describeToken(token)
	if token.Role == openapi.RoleEnroll && !c.Snippet {
		command := "CASERVER_TOKEN=TOKEN caserver agent install --url " + shellescape.Quote(cmp.Or(c.PublicURL, api.URL()))
		lines = append(lines, field{"On the node", command + when(token.TrustSHA256 != "", " --trust-sha256 "+token.TrustSHA256)})
	}
	return lines.write(a.stderr)
}

type tokenListCmd struct {
	clusterFilter
	limitFlag
}

func (c *tokenListCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return table[openapi.Token]{"ID ROLE CLUSTER SCOPE EXPIRES DESCRIPTION", func(t openapi.Token) []any {
		return []any{t.ID, t.Role, t.Cluster, slices.Concat(present(t.Node), t.Roles, t.Profiles), relative(t.ExpiresAt), t.Description}
	}, "There is no such token."}.print(a, int(c.Limit), func(limit int, cursor string) ([]openapi.Token, string, error) {
		list, err := orEmpty(api.ListTokens(ctx, openapi.ListTokensParams{Cluster: c.Cluster, Limit: limit, Cursor: cursor}))
		return list.Items, list.NextCursor, err
	})
}

type tokenRevokeCmd struct {
	ID string `arg:"" help:"The token's ID, as token list shows it, or a leaked token itself."`

	Compromised bool `help:"Also end every token and certificate that descends from it, even if it is revoked or has expired."`
	dryRevokeFlag
}

func (tokenRevokeCmd) Help() string {
	return `Without --compromised, the certificates that the token obtained stay valid.

	caserver token revoke ID
	caserver token revoke ID --compromised --dry-run`
}

func (c *tokenRevokeCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	// A token is cas_ID_SECRET, and the secret must not reach a URL, which proxies log.
	id, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimSpace(c.ID), "cas_"), "_")
	revocation, err := api.DeleteToken(ctx, id, openapi.DeleteTokenParams{Compromised: c.Compromised, DryRun: c.DryRun})
	if c.Compromised || c.DryRun {
		// A release that does not know these parameters ignores them, and answers with no content.
		if err == nil && reflect.ValueOf(*revocation).IsZero() {
			return fmt.Errorf("the service is too old for --compromised and --dry-run: it has revoked token %s, and nothing else. Upgrade every replica, and run this again", id)
		}
		return a.showRevocation(revocation, err)
	}
	return a.confirm(err, "Revoked token %s.", id)
}

type tokenRenewCmd struct{}

func (tokenRenewCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeToken)(api.RenewToken(ctx))
}
