package console

import (
	"cmp"
	"context"
	"crypto/x509"
	"slices"
	"time"

	"caserver/internal/ca"
	"caserver/internal/inventory"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
)

const shownHistory = 10

func (c *Console) search(ctx context.Context, v *visit) (*view, error) {
	if err := v.may("listCertificates", "getCertificate"); err != nil {
		return nil, err
	}
	// A name such as "db1" reads as a serial too, so only one that is on record counts.
	if found, err := c.Inventory.Certificate(ctx, v.caller, v.param("q")); err == nil && len(found.Serial) >= 4 {
		return v.redirect(link("/certificates/" + found.Serial.String()))
	}
	list, err := c.Inventory.Certificates(ctx, v.caller, inventory.Search{
		HolderOrName: v.param("q"), Cluster: v.param("cluster"), CA: v.param("ca"), Profile: v.param("profile"), State: ca.CertificateState(v.param("state")),
		ExpiresWithin: v.param("expires_within"),
	}, ca.Page{Limit: pageSize, Cursor: v.param("cursor")})
	shown, p := &view{template: "search", Title: "Certificates", Section: "certificates"}, searchPage{List: list}
	// A mistyped filter is corrected in the form, so the form stays.
	if problem.IsRefusal(err) {
		shown.status, p.Refusal = c.Failures.Explain(v.Request, v.caller, "", err)
		err = nil
	}
	shown.Page = p
	return shown, err
}

type searchPage struct {
	ca.List[inventory.Record]
	Refusal string
}

func (c *Console) expiry(ctx context.Context, v *visit) (*view, error) {
	if err := v.may("listExpiry"); err != nil {
		return nil, err
	}
	const upcoming, due, expired = "upcoming", "due", "expired"
	show, err := policy.ParseChoice("show", v.param("show"), upcoming, upcoming, due, expired)
	if err != nil {
		return nil, err
	}
	p := expiryPage{Show: show}
	cluster, from, until, page := v.param("cluster"), v.param("from"), v.param("until"), ca.Page{Limit: pageSize, Cursor: v.param("cursor")}
	switch {
	case show == due:
		p.Expiries, err = c.Inventory.Expiry(ctx, v.caller, cluster, "", page)
	case show == expired:
		p.Expiries, err = c.Inventory.Ending(ctx, v.caller, cluster, "", stamp(c.Now()), page)
	default:
		p.Expiries, err = c.Inventory.Ending(ctx, v.caller, cluster, cmp.Or(from, stamp(c.Now())), until, page)
		p.Until, _ = time.Parse(time.RFC3339, until)
		p.From, _ = time.Parse(time.RFC3339, from)
	}
	return &view{template: "expiry", Title: "Expiry", Section: "expiry", Page: p}, err
}

type expiryPage struct {
	inventory.Expiries
	Show string
	// From and Until are those of the timeline's bar that led here.
	From, Until time.Time
}

type certificatePage struct {
	Certificate inventory.Record
	PEM         string
	Leaf        *x509.Certificate
	// Issuers go from the top of the chain down.
	Issuers []*x509.Certificate
	// History has the holder's newest certificates of the same profile.
	History ca.List[inventory.Record]
	OfNode  bool
}

func (c *Console) certificate(ctx context.Context, v *visit) (*view, error) {
	if err := v.may("getCertificate", "listCertificates", "getNode"); err != nil {
		return nil, err
	}
	found, err := c.Inventory.Certificate(ctx, v.caller, v.PathValue("serial"))
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(found.DER)
	if err != nil {
		return nil, err
	}
	p := certificatePage{Certificate: *found, PEM: string(pki.EncodeCertificates(found.DER)), Leaf: leaf, Issuers: slices.Clone(found.Chain)}
	slices.Reverse(p.Issuers)
	p.History, err = c.Inventory.Certificates(ctx, v.caller, inventory.Search{
		Cluster: found.Cluster, Profile: found.Profile, Holder: found.Holder,
	}, ca.Page{Limit: shownHistory})
	if err != nil {
		return nil, err
	}
	_, err = c.Registry.Node(ctx, found.Cluster, found.Holder)
	if p.OfNode = err == nil; problem.IsRefusal(err) {
		err = nil
	}
	return &view{template: "certificate", Title: found.Holder + " · " + found.Profile, Section: "certificates", Page: p}, err
}
