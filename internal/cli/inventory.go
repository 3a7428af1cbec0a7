package cli

import (
	"context"
	"errors"
	"fmt"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

type certificateCmd struct {
	List certificateListCmd `cmd:"" help:"Search everything that was issued."`
	Show certificateShowCmd `cmd:"" help:"Show a certificate, and who asked for it."`
}

type certificateListCmd struct {
	clusterFilter
	CA            string                   `placeholder:"NAME" help:"Only this CA's."`
	Profile       string                   `placeholder:"NAME" help:"Only this profile's."`
	Holder        string                   `placeholder:"NAME" help:"Only this node's or other holder's."`
	Name          string                   `placeholder:"NAME" help:"Only those with this CN, DNS name, address or URI."`
	State         openapi.CertificateState `placeholder:"STATE" help:"current, superseded, revoked or expired."`
	ExpiresWithin string                   `placeholder:"DURATION" help:"Only those that are valid and end within this time."`
	limitFlag
}

func (certificateListCmd) Help() string {
	return `The newest come first; with --expires-within or --state current, the soonest to expire.

	caserver certificate list -c prod --holder cp1 --state current
	caserver certificate list --name 192.0.2.10 --limit 0 -o json`
}

func (c *certificateListCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return table[openapi.Certificate]{"SERIAL CLUSTER PROFILE HOLDER STATE EXPIRES", func(c openapi.Certificate) []any {
		return []any{c.Serial, c.Cluster, c.Profile, c.Holder, c.State, c.NotAfter}
	}, "No certificate matches."}.print(a, int(c.Limit), func(limit int, cursor string) ([]openapi.Certificate, string, error) {
		list, err := orEmpty(api.ListCertificates(ctx, openapi.ListCertificatesParams{
			Cluster: c.Cluster, CA: c.CA, Profile: c.Profile, Holder: c.Holder, Name: c.Name, State: c.State, ExpiresWithin: c.ExpiresWithin, Limit: limit, Cursor: cursor,
		}))
		return list.Items, list.NextCursor, err
	})
}

type certificateShowCmd struct {
	Serial string `arg:"" optional:"" help:"The serial, in any spelling that openssl prints."`
	File   string `short:"f" placeholder:"FILE" help:"Take the serial from this certificate or kubeconfig."`
	PEM    bool   `help:"Print the certificate itself."`
}

func (c *certificateShowCmd) Validate() error {
	if len(present(c.Serial, c.File)) != 1 {
		return errors.New("give a serial or --file")
	}
	return nil
}

func (c *certificateShowCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	if c.File != "" {
		leaf, err := parseInput(a, c.File, parseLeaf)
		if err != nil {
			return err
		}
		c.Serial = pki.SerialOf(leaf.SerialNumber).String()
	}
	certificate, err := orEmpty(api.GetCertificate(ctx, c.Serial))
	if c.PEM {
		return a.save("", publicMode, func() ([]byte, error) { return []byte(certificate.Certificate), err })
	}
	return show(a, describeCertificate)(certificate, err)
}

func describeCertificate(c *openapi.Certificate) record {
	return record{
		{"Serial", c.Serial}, {"State", c.State}, {"Cluster", c.Cluster}, {"CA", fmt.Sprintf("%s, generation %d", c.CA, c.Generation)},
		{"Profile", c.Profile}, {"Holder", c.Holder}, {"Subject", c.Subject}, {"DNS names", c.DNSNames}, {"IPs", c.IPs}, {"URIs", c.URIs},
		{"Key SHA-256", c.KeySHA256}, {"Not before", c.NotBefore}, {"Not after", moment(c.NotAfter)},
		{"Issued", c.IssuedAt}, {"Imported", c.Imported}, {"Requester", c.Requester}, {"Parent", c.Parent},
		{"On behalf of", c.OnBehalfOf}, {"Source", c.Source}, {"Class", c.Class},
		{"Revoked", present(cell(c.RevokedAt), c.RevocationReason)},
	}
}

type auditCmd struct {
	clusterFilter
	Actor  string `placeholder:"ACTOR" help:"Only this actor, such as token:ID or node:NAME."`
	Action string `placeholder:"ACTION" help:"Only this action, such as certificate.issue or request.refuse."`
	Since  string `placeholder:"TIME" help:"From this RFC 3339 time, date, or duration before now."`
	Until  string `placeholder:"TIME" help:"Up to this one."`
	limitFlag
}

func (auditCmd) Help() string {
	return `The trail has every change, every read of a key, and every refusal of an authenticated caller.

	caserver audit -c prod --since 24h
	caserver audit --actor node:w1 --limit 0 -o json`
}

func (c *auditCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return table[openapi.AuditEvent]{"TIME CLUSTER ACTOR SOURCE ACTION TARGET DETAIL", func(e openapi.AuditEvent) []any {
		return []any{e.Time, e.Cluster, e.Actor, e.Source, e.Action, e.Target, e.Detail}
	}, "No event matches."}.print(a, int(c.Limit), func(limit int, cursor string) ([]openapi.AuditEvent, string, error) {
		list, err := orEmpty(api.ListAudit(ctx, openapi.ListAuditParams{
			Cluster: c.Cluster, Actor: c.Actor, Action: c.Action, Since: c.Since, Until: c.Until, Limit: limit, Cursor: cursor,
		}))
		return list.Items, list.NextCursor, err
	})
}
