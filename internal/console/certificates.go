package console

import (
	"cmp"
	"context"
	"crypto/x509"
	"slices"
	"time"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

const shownHistory = 10

func (c *Console) search(ctx context.Context, v *visit) (*view, error) {
	if err := v.may("listCertificates", "getCertificate"); err != nil {
		return nil, err
	}
	// A name such as "db1" reads as a serial too, so only one that is on record counts.
	if found, err := c.Inventory.Certificate(ctx, v.caller, v.param("q")); err == nil && len(found.Serial) >= 8 {
		return v.redirect(link("/certificates/" + found.Serial))
	}
	list, err := c.Inventory.Search(ctx, v.caller, v.param("q"), openapi.ListCertificatesParams{
		Cluster: v.param("cluster"), CA: v.param("ca"), Profile: v.param("profile"), State: openapi.CertificateState(v.param("state")),
		ExpiresWithin: v.param("expires_within"), Limit: pageSize, Cursor: v.param("cursor"),
	})
	shown, p := &view{template: "search", Title: "Certificates", Section: "certificates"}, searchPage{CertificateList: list}
	// A mistyped filter is corrected in the form, so the form stays.
	if problem.IsRefusal(err) {
		shown.status, p.Refusal = c.Failures.Explain(v.Request, v.caller, "", err)
		err = nil
	}
	shown.Page = p
	return shown, err
}

type searchPage struct {
	*openapi.CertificateList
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
	cluster, from, until, page := v.param("cluster"), v.param("from"), v.param("until"), store.Page{Limit: pageSize, Cursor: v.param("cursor")}
	switch {
	case show == due:
		p.ExpiryList, err = c.Inventory.Expiry(ctx, v.caller, openapi.ListExpiryParams{Cluster: cluster, Limit: page.Limit, Cursor: page.Cursor})
	case show == expired:
		p.ExpiryList, err = c.Inventory.Ending(ctx, v.caller, cluster, "", stamp(c.Now()), page)
	default:
		p.ExpiryList, err = c.Inventory.Ending(ctx, v.caller, cluster, cmp.Or(from, stamp(c.Now())), until, page)
		p.Until, _ = time.Parse(time.RFC3339, until)
		p.From, _ = time.Parse(time.RFC3339, from)
	}
	return &view{template: "expiry", Title: "Expiry", Section: "expiry", Page: p}, err
}

type expiryPage struct {
	*openapi.ExpiryList
	Show string
	// From and Until are those of the timeline's bar that led here.
	From, Until time.Time
}

type certificatePage struct {
	Certificate openapi.Certificate
	Leaf        *x509.Certificate
	// Issuers go from the top of the chain down.
	Issuers []*x509.Certificate
	// History has the holder's newest certificates of the same profile.
	History *openapi.CertificateList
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
	chain, err := pki.ParseCertificates([]byte(found.Certificate + found.Chain))
	if err != nil {
		return nil, err
	}
	p := certificatePage{Certificate: *found, Leaf: chain[0], Issuers: chain[1:]}
	slices.Reverse(p.Issuers)
	p.History, err = c.Inventory.Certificates(ctx, v.caller, openapi.ListCertificatesParams{
		Cluster: found.Cluster, Profile: found.Profile, Holder: found.Holder, Limit: shownHistory,
	})
	if err != nil {
		return nil, err
	}
	_, err = c.Registry.Node(ctx, found.Cluster, found.Holder)
	if p.OfNode = err == nil; problem.IsRefusal(err) {
		err = nil
	}
	return &view{template: "certificate", Title: found.Holder + " · " + found.Profile, Section: "certificates", Page: p}, err
}
