package access

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

const idLength = 12

var defaultLifetimes = map[openapi.Role]time.Duration{enroll: time.Hour, kubeSigner: 90 * 24 * time.Hour}

// NewID returns a random name for a token or a request.
func NewID() string { return strings.ToLower(rand.Text()[:idLength]) }

// mint stores a token, and returns it with its secret.
func mint(ctx context.Context, tx *store.Tx, by store.Actor, t *store.Token) (*openapi.Token, error) {
	t.ID, t.CreatedBy, t.CreatedAt = NewID(), by.Name, tx.Now
	if t.Scope.Lifetime != 0 {
		t.ExpiresAt = tx.Now.Add(t.Scope.Lifetime)
	}
	secret := tokenPrefix + t.ID + "_" + strings.ToLower(rand.Text())
	hash := hashToken(secret)
	t.SecretHash = hash[:]
	if err := tx.CreateToken(ctx, t); err != nil {
		return nil, err
	}
	tx.Record("token.create", t.ID, "%s", summarise(t))
	described := describe(t)
	described.Token = secret
	return &described, nil
}

// MintAdmin makes an admin token for someone who has the database and the master key.
func MintAdmin(ctx context.Context, tx *store.Tx, description string) (string, error) {
	t, err := mint(ctx, tx, store.Service, &store.Token{Role: admin, Scope: store.Scope{Description: description}})
	if err != nil {
		return "", err
	}
	return t.Token, nil
}

// CreateToken makes a token. An operator makes only enrolment tokens, for its own cluster.
func (a *Authority) CreateToken(ctx context.Context, caller *Caller, spec openapi.TokenSpec, site Site) (created *openapi.Token, err error) {
	spec.Cluster = cmp.Or(spec.Cluster, caller.Cluster)
	if caller.Role == node {
		return a.createSignerToken(ctx, caller, spec)
	}
	t, err := parseToken(spec)
	if caller.Role != admin && t != nil && t.Role != enroll {
		return nil, problem.New(problem.Forbidden, "an operator makes only enroll tokens. Ask an admin for this one.")
	}
	if err != nil {
		return nil, err
	}
	if t.Cluster == "" {
		err = a.store.ChangeService(ctx, caller.Actor, func(tx *store.Tx) error {
			created, err = mint(ctx, tx, caller.Actor, t)
			return err
		})
		return created, err
	}
	if err := caller.checkCluster(t.Cluster); err != nil {
		return nil, err
	}
	if site.URL, err = parseURL(cmp.Or(spec.URL, site.URL)); err != nil {
		return nil, err
	}
	err = a.store.Change(ctx, caller.Actor, t.Cluster, func(tx *store.Tx, c *store.Cluster) error {
		if err := bind(ctx, tx, c, t); err != nil {
			return err
		}
		if created, err = mint(ctx, tx, caller.Actor, t); err != nil || t.Role != enroll {
			return err
		}
		return site.addSnippet(created)
	})
	return created, err
}

// createSignerToken gives a control-plane node the token for its own kube-signer. The node is an administrator of
// its cluster already, and so could have any kube-signer sign the same requests.
func (a *Authority) createSignerToken(ctx context.Context, caller *Caller, spec openapi.TokenSpec) (created *openapi.Token, err error) {
	if !reflect.DeepEqual(spec, openapi.TokenSpec{Role: kubeSigner, Cluster: caller.Cluster}) {
		return nil, problem.New(problem.Forbidden, "a node makes only the token for its own kube-signer. Give role kube-signer and nothing else, or ask an admin.")
	}
	t, err := parseToken(spec)
	if err != nil {
		return nil, err
	}
	t.Node = caller.Node
	err = a.store.ChangeNode(ctx, caller.Actor, t.Cluster, t.Node, func(tx *store.Tx, c *store.Cluster, n *store.Node) error {
		if _, err := a.Recheck(ctx, &tx.Reader, caller); err != nil {
			return err
		}
		switch {
		case !n.Has(openapi.ControlPlane):
			return problem.New(problem.Forbidden, "kube-signer runs on control-plane nodes, and node %q is not one. Ask an admin for a token.", n.Name)
		case n.Renewal != openapi.RenewalAuto:
			return problem.New(problem.RenewalBlocked, "node %q may not renew by itself, so it makes no token. To allow that: caserver node admission %s --cluster %s --renewal auto", n.Name, n.Name, c.Name)
		}
		if err := bind(ctx, tx, c, t); err != nil {
			return err
		}
		if err := tx.DeleteSignerTokens(ctx, n.Name); err != nil {
			return err
		}
		created, err = mint(ctx, tx, caller.Actor, t)
		return err
	})
	return created, err
}

// parseToken returns the token even with an error, once its role is known.
func parseToken(spec openapi.TokenSpec) (t *store.Token, err error) {
	role, err := policy.ParseChoice("role", cmp.Or(spec.Role, `""`), "", admin, operator, signer, viewer, enroll, kubeSigner)
	if err != nil {
		return nil, err
	}
	t = &store.Token{Role: role, Scope: store.Scope{Description: spec.Description}}
	group := len(spec.Roles)+len(spec.Names)+len(spec.IPRanges) > 0
	var fault string
	switch {
	case role == admin && spec.Cluster != "":
		fault = "an admin token is for all clusters; leave out cluster, or make an operator token"
	case role != admin && role != viewer && spec.Cluster == "":
		fault = fmt.Sprintf("a token with role %s is for one cluster; give cluster", role)
	case (role == signer) != (len(spec.Profiles) > 0):
		fault = "a signer token needs profiles, and no other role takes them"
	case role != enroll && (group || spec.Node != "" || spec.URL != ""):
		fault = "node, roles, names, ip_ranges and url are only for enroll tokens; leave them out"
	case role == enroll && (spec.Node != "") == group || group && len(spec.Roles) == 0:
		fault = "an enroll token is either for one registered node (give node) or for new nodes of a group (give roles, and names and ip_ranges if they may join unasked)"
	}
	if fault != "" {
		return t, problem.New(problem.Invalid, "%s", fault)
	}
	if err := policy.CheckText("description", spec.Description, 200); err != nil {
		return t, err
	}
	if spec.Cluster != "" {
		if t.Cluster, err = policy.ParseLabel("cluster", spec.Cluster); err != nil {
			return t, err
		}
	}
	if spec.Node != "" {
		if t.Node, err = policy.ParseNodeName(spec.Node); err != nil {
			return t, err
		}
	}
	return t, parseScope(spec, role, &t.Scope)
}

func parseScope(spec openapi.TokenSpec, role openapi.Role, scope *store.Scope) (err error) {
	if scope.Lifetime, err = policy.ParseDuration("ttl", spec.TTL); err != nil {
		return err
	}
	scope.Lifetime = cmp.Or(scope.Lifetime, defaultLifetimes[role])
	if scope.Profiles, err = policy.ParseLabels("profile", spec.Profiles); err != nil {
		return err
	}
	if scope.Roles, err = policy.ParseLabels("role", spec.Roles); err != nil {
		return err
	}
	if scope.Names, err = policy.ParseNamePatterns("names", spec.Names); err != nil {
		return err
	}
	scope.Ranges, err = policy.ParseRanges("ip_ranges", spec.IPRanges)
	return err
}

// bind ties a token to what it names in the cluster.
func bind(ctx context.Context, tx *store.Tx, c *store.Cluster, t *store.Token) error {
	t.ClusterID = c.ID
	switch {
	case c.Name == policy.SystemCluster:
		return problem.New(problem.Invalid, "cluster %q is the service's own, and only an admin token acts on it", c.Name)
	case t.Role == kubeSigner && c.Kind != openapi.ClusterKindKubernetes:
		return problem.New(problem.Invalid, "cluster %q is generic, so it has no kubelets to sign for", c.Name)
	// With it a signer could become any node, and so get every profile.
	case slices.Contains(t.Scope.Profiles, policy.NodeProfile):
		return problem.New(problem.Invalid, "a \"node\" certificate can obtain all of that node's profiles, so a signer token cannot list it. Use an enroll or operator token.")
	}
	for _, profile := range t.Scope.Profiles {
		if _, err := c.Profile(profile); err != nil {
			return err
		}
	}
	if t.Node == "" {
		return nil
	}
	n, err := tx.Node(ctx, c, t.Node)
	if err != nil {
		return err
	}
	if err := store.CheckAdmitted(c, t.Node, n); err != nil {
		return err
	}
	t.NodeID = n.ID
	return nil
}

// Tokens lists the tokens that the caller manages.
func (a *Authority) Tokens(ctx context.Context, caller *Caller, params openapi.ListTokensParams) (*openapi.TokenList, error) {
	clusterID, err := caller.Narrow(ctx, &a.store.Reader, params.Cluster)
	if err != nil {
		return nil, err
	}
	var role openapi.Role
	if caller.Role != admin {
		role = enroll
	}
	tokens, cursor, err := a.store.Tokens(ctx, clusterID, role, store.Page{Limit: params.Limit, Cursor: params.Cursor})
	return &openapi.TokenList{Items: store.Map(tokens, describe), NextCursor: cursor}, err
}

// DeleteToken revokes a token.
func (a *Authority) DeleteToken(ctx context.Context, caller *Caller, id string) error {
	t, err := a.store.Token(ctx, strings.TrimPrefix(strings.ToLower(id), "token:"))
	if err != nil {
		return err
	}
	// The ID is not quoted, since it may be a whole token pasted by mistake.
	if t == nil || caller.Role != admin && (t.Role != enroll || t.ClusterID != caller.ClusterID) {
		return problem.New(problem.NotFound, "there is no such token among those that this credential manages. Give its ID, the 12 characters after cas_, as in: caserver token list")
	}
	revoke := func(tx *store.Tx) error {
		tx.Record("token.revoke", t.ID, "%s", summarise(t))
		return tx.DeleteToken(ctx, t.ID)
	}
	if t.Cluster == "" {
		return a.store.ChangeService(ctx, caller.Actor, revoke)
	}
	return a.store.Change(ctx, caller.Actor, t.Cluster, func(tx *store.Tx, _ *store.Cluster) error { return revoke(tx) })
}

// RenewToken gives a kube-signer's token its whole lifetime again.
func (a *Authority) RenewToken(ctx context.Context, caller *Caller) (renewed *openapi.Token, err error) {
	if caller.Role != kubeSigner {
		return nil, problem.New(problem.Invalid, "only a kube-signer token renews itself. Create a new token instead.")
	}
	err = a.store.Change(ctx, caller.Actor, caller.Cluster, func(tx *store.Tx, _ *store.Cluster) error {
		t, err := tx.Token(ctx, caller.TokenID)
		if err != nil || t == nil {
			return cmp.Or(err, errUnknownToken)
		}
		t.ExpiresAt = tx.Now.Add(t.Scope.Lifetime)
		renewed = new(describe(t))
		tx.Record("token.renew", t.ID, "until %s", t.ExpiresAt.Format(time.RFC3339))
		return tx.ExtendToken(ctx, t.ID, t.ExpiresAt)
	})
	return renewed, err
}

func describe(t *store.Token) openapi.Token {
	return openapi.Token{
		ID: t.ID, Role: t.Role, Cluster: t.Cluster, Node: t.Node, Description: t.Scope.Description, Profiles: t.Scope.Profiles,
		Roles: t.Scope.Roles, Names: t.Scope.Names, IPRanges: policy.Texts(t.Scope.Ranges),
		CreatedAt: t.CreatedAt, CreatedBy: t.CreatedBy, ExpiresAt: t.ExpiresAt,
	}
}

func summarise(t *store.Token) string {
	text := "role " + string(t.Role)
	for _, part := range [][2]string{
		{"node", t.Node}, {"profiles", strings.Join(t.Scope.Profiles, " ")}, {"roles", strings.Join(t.Scope.Roles, " ")},
		{"names", strings.Join(t.Scope.Names, " ")}, {"ip_ranges", strings.Join(policy.Texts(t.Scope.Ranges), " ")}, {"description", t.Scope.Description},
	} {
		if part[1] != "" {
			text += ", " + part[0] + " " + part[1]
		}
	}
	return text
}
