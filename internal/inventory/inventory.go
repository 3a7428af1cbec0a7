// Package inventory answers what was issued, what is due, and who did what.
package inventory

import (
	"cmp"
	"context"
	"crypto/x509"
	"strings"
	"time"

	"caserver/internal/access"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

// Inventory shows each caller only its own cluster, where it has one.
type Inventory struct {
	Store *store.Store
}

func fold(text string) string { return strings.ToLower(strings.TrimSpace(text)) }

// Certificates searches everything that was issued.
func (i *Inventory) Certificates(ctx context.Context, caller *access.Caller, params openapi.ListCertificatesParams) (*openapi.CertificateList, error) {
	return i.Search(ctx, caller, "", params)
}

// Search is Certificates, narrowed to those that have the text as their holder or among their names.
func (i *Inventory) Search(ctx context.Context, caller *access.Caller, text string, params openapi.ListCertificatesParams) (list *openapi.CertificateList, err error) {
	f := store.CertificateFilter{CA: fold(params.CA), Profile: fold(params.Profile), Name: fold(params.Name)}
	if host, err := pki.ParseHost(params.Name); err == nil {
		f.Name = host
	}
	if f.Holder, err = policy.ParseHolder(params.Holder); err != nil {
		return nil, err
	}
	if f.Mention, err = policy.ParseHolder(text); err != nil {
		return nil, err
	}
	if f.State, err = policy.ParseChoice("state", params.State, "", openapi.CertificateStateCurrent, openapi.CertificateStateSuperseded,
		openapi.CertificateStateRevoked, openapi.CertificateStateExpired); err != nil {
		return nil, err
	}
	if f.ExpiresWithin, err = policy.ParseDuration("expires_within", params.ExpiresWithin); err != nil {
		return nil, err
	}
	if f.ClusterID, err = caller.Narrow(ctx, &i.Store.Reader, params.Cluster); err != nil {
		return nil, err
	}
	found, cursor, err := i.Store.Certificates(ctx, f, store.Page{Limit: params.Limit, Cursor: params.Cursor})
	return &openapi.CertificateList{Items: store.Map(found, i.describe), NextCursor: cursor}, err
}

// Certificate shows one certificate with its PEM and chain.
func (i *Inventory) Certificate(ctx context.Context, caller *access.Caller, serial string) (*openapi.Certificate, error) {
	found, err := caller.FindCertificate(ctx, &i.Store.Reader, serial)
	if err != nil {
		return nil, err
	}
	c, err := i.Store.Cluster(ctx, found.Cluster)
	if err != nil {
		return nil, err
	}
	described := i.describe(found)
	described.Certificate = string(pki.EncodeCertificates(found.DER))
	if _, g := c.Generation(found.GenerationID); g != nil {
		described.Chain = string(pki.EncodeChain(g.Chain))
	}
	return &described, nil
}

func (i *Inventory) describe(c *store.Certificate) openapi.Certificate {
	described := openapi.Certificate{
		Serial: c.Serial.String(), Cluster: c.Cluster, CA: c.CA, Generation: c.Generation, Profile: c.Profile, Holder: c.Holder,
		State: c.State(i.Store.Now()), KeySHA256: c.KeyHash.String(), NotBefore: c.NotBefore, NotAfter: c.NotAfter, IssuedAt: c.IssuedAt,
		Requester: c.By.Name, OnBehalfOf: c.OnBehalfOf, Source: c.By.Source, Class: c.Class, Imported: c.Imported, RevokedAt: c.RevokedAt,
	}
	if !c.RevokedAt.IsZero() {
		described.RevocationReason = c.Reason.String()
	}
	if leaf, err := x509.ParseCertificate(c.DER); err == nil {
		names := policy.NamesOf(leaf)
		described.Subject, described.DNSNames, described.IPs, described.URIs = leaf.Subject.String(), names.DNS, policy.Texts(names.IPs), names.URIs
	}
	return described
}

// Expiry lists the certificates in use that are due, soonest first, and the CAs that are.
func (i *Inventory) Expiry(ctx context.Context, caller *access.Caller, params openapi.ListExpiryParams) (*openapi.ExpiryList, error) {
	within, err := policy.ParseDuration("within", params.Within)
	if err != nil {
		return nil, err
	}
	clusterID, err := caller.Narrow(ctx, &i.Store.Reader, params.Cluster)
	if err != nil {
		return nil, err
	}
	items, cursor, err := i.Store.Expiring(ctx, clusterID, within, store.Page{Limit: params.Limit, Cursor: params.Cursor})
	list := &openapi.ExpiryList{Items: items, NextCursor: cursor}
	if err == nil && params.Cursor == "" {
		list.CAs, err = i.expiringCAs(ctx, clusterID, within)
	}
	return list, err
}

// expiringCAs is needed because leaves give no warning of their CA's end: capped ever shorter, each is renewed in time.
func (i *Inventory) expiringCAs(ctx context.Context, clusterID int64, within time.Duration) (due []openapi.CAExpiry, err error) {
	clusters, err := i.Store.AllClusters(ctx)
	now := i.Store.Now()
	for _, c := range clusters {
		if clusterID != 0 && c.ID != clusterID {
			continue
		}
		for _, ca := range c.CAs {
			for _, end := range authorityEnds(ca, now) {
				soon := end.Level != Good
				if within != 0 {
					soon = end.NotAfter.Sub(now) < within
				}
				if soon && end.State == openapi.GenerationStateActive {
					due = append(due, openapi.CAExpiry{Cluster: c.Name, CA: ca.Name, NotAfter: end.NotAfter})
				}
			}
		}
	}
	return due, err
}

// Ending lists the certificates in use that end between two times, soonest first. Either may be left out.
func (i *Inventory) Ending(ctx context.Context, caller *access.Caller, cluster, from, until string, page store.Page) (*openapi.ExpiryList, error) {
	start, badStart := parseMoment("from", from, i.Store.Now())
	end, badEnd := parseMoment("until", until, i.Store.Now())
	clusterID, err := caller.Narrow(ctx, &i.Store.Reader, cluster)
	if err := cmp.Or(err, badStart, badEnd); err != nil {
		return nil, err
	}
	items, cursor, err := i.Store.Ending(ctx, clusterID, start, end, page)
	return &openapi.ExpiryList{Items: items, NextCursor: cursor}, err
}

// Audit searches the audit trail. An admin can still find that of a deleted cluster.
func (i *Inventory) Audit(ctx context.Context, caller *access.Caller, params openapi.ListAuditParams) (list *openapi.AuditList, err error) {
	f := store.AuditFilter{Cluster: fold(params.Cluster), Actor: fold(params.Actor), Action: fold(params.Action)}
	if caller.ClusterID != 0 {
		if f.ClusterID, err = caller.Narrow(ctx, &i.Store.Reader, params.Cluster); err != nil {
			return nil, err
		}
	}
	if f.Since, err = parseMoment("since", params.Since, i.Store.Now()); err != nil {
		return nil, err
	}
	if f.Until, err = parseMoment("until", params.Until, i.Store.Now()); err != nil {
		return nil, err
	}
	items, cursor, err := i.Store.Audit(ctx, f, store.Page{Limit: params.Limit, Cursor: params.Cursor})
	return &openapi.AuditList{Items: items, NextCursor: cursor}, err
}

func parseMoment(field, text string, now time.Time) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	if ago, err := openapi.ParseDuration(text); err == nil {
		return now.Add(-ago), nil
	}
	// An offset's plus sign that nobody escaped arrives as a space.
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if moment, err := time.Parse(layout, strings.ReplaceAll(strings.ToUpper(text), " ", "+")); err == nil {
			return moment, nil
		}
	}
	return time.Time{}, problem.New(problem.Invalid, "%s %.40q is not a time; write 2027-01-31T12:00:00Z, 2027-01-31, or a duration before now such as 24h", field, text)
}
