// Package inventory answers what was issued, what is due, and who did what.
package inventory

import (
	"cmp"
	"context"
	"crypto/x509"
	"strings"
	"time"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/duration"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// Inventory shows each caller only its own cluster, where it has one.
type Inventory struct {
	Store *store.Store
}

func fold(text string) string { return strings.ToLower(strings.TrimSpace(text)) }

// A Search narrows the inventory, in the searcher's own words. Empty fields match anything.
type Search struct {
	Cluster, CA, Profile, Holder, Name string
	// HolderOrName matches either.
	HolderOrName  string
	State         ca.CertificateState
	ExpiresWithin string
}

// A Record is a certificate, with its state now and what it says.
type Record struct {
	*ca.Certificate
	State   ca.CertificateState
	Subject string
	SANs    policy.Names
	// Chain is its issuer and those above. Only a single certificate's record has it.
	Chain []*x509.Certificate
}

// Certificates searches everything that was issued.
func (i *Inventory) Certificates(ctx context.Context, caller *access.Caller, params Search, page ca.Page) (list ca.List[Record], err error) {
	f := store.CertificateFilter{CA: fold(params.CA), Profile: fold(params.Profile), Name: fold(params.Name)}
	if host, err := pki.ParseHost(params.Name); err == nil {
		f.Name = host
	}
	if f.Holder, err = policy.ParseHolder(params.Holder); err != nil {
		return list, err
	}
	if f.HolderOrName, err = policy.ParseHolder(params.HolderOrName); err != nil {
		return list, err
	}
	if f.State, err = policy.ParseChoice("state", params.State, "", ca.CertificateCurrent, ca.CertificateSuperseded,
		ca.CertificateRevoked, ca.CertificateExpired); err != nil {
		return list, err
	}
	if f.ExpiresWithin, err = policy.ParseDuration("expires_within", params.ExpiresWithin); err != nil {
		return list, err
	}
	if f.ClusterID, err = caller.Narrow(ctx, &i.Store.Reader, params.Cluster); err != nil {
		return list, err
	}
	found, cursor, err := i.Store.Certificates(ctx, f, page)
	return ca.List[Record]{Items: store.Map(found, i.record), NextCursor: cursor}, err
}

// Certificate shows one certificate with its chain.
func (i *Inventory) Certificate(ctx context.Context, caller *access.Caller, serial string) (*Record, error) {
	found, err := caller.FindCertificate(ctx, &i.Store.Reader, serial)
	if err != nil {
		return nil, err
	}
	c, err := i.Store.Cluster(ctx, found.Cluster)
	if err != nil {
		return nil, err
	}
	record := i.record(found)
	if _, g := c.Generation(found.GenerationID); g != nil {
		record.Chain = g.Chain
	}
	return &record, nil
}

func (i *Inventory) record(c *ca.Certificate) Record {
	record := Record{Certificate: c, State: c.State(i.Store.Now())}
	if leaf, err := x509.ParseCertificate(c.DER); err == nil {
		record.Subject, record.SANs = leaf.Subject.String(), policy.NamesOf(leaf)
	}
	return record
}

// Expiries are certificates in use, soonest to end first.
type Expiries struct {
	ca.List[ca.Expiry]
	// CAs are the active generations that match too. Only the first page has them.
	CAs []*ca.Generation
}

// Expiry lists the certificates in use and the CAs that end within a time, or without one those that are due.
func (i *Inventory) Expiry(ctx context.Context, caller *access.Caller, cluster, withinText string, page ca.Page) (list Expiries, err error) {
	within, err := policy.ParseDuration("within", withinText)
	if err != nil {
		return list, err
	}
	clusterID, err := caller.Narrow(ctx, &i.Store.Reader, cluster)
	if err != nil {
		return list, err
	}
	list.Items, list.NextCursor, err = i.Store.Expiring(ctx, clusterID, within, page)
	if err == nil && page.Cursor == "" {
		list.CAs, err = i.expiringCAs(ctx, clusterID, within)
	}
	return list, err
}

// expiringCAs is needed because leaves give no warning of their CA's end: capped ever shorter, each is renewed in time.
func (i *Inventory) expiringCAs(ctx context.Context, clusterID int64, within time.Duration) (due []*ca.Generation, err error) {
	clusters, err := i.Store.AllClusters(ctx)
	now := i.Store.Now()
	for _, c := range clusters {
		if clusterID != 0 && c.ID != clusterID {
			continue
		}
		for _, authority := range c.CAs {
			for _, end := range authorityEnds(authority, now) {
				soon := end.Level != Good
				if within != 0 {
					soon = end.NotAfter.Sub(now) < within
				}
				if soon && end.State == ca.GenerationActive {
					due = append(due, end.Generation)
				}
			}
		}
	}
	return due, err
}

// Ending lists the certificates in use that end between two times, soonest first. Either may be left out.
func (i *Inventory) Ending(ctx context.Context, caller *access.Caller, cluster, from, until string, page ca.Page) (list Expiries, err error) {
	start, badStart := parseTime("from", from, i.Store.Now())
	end, badEnd := parseTime("until", until, i.Store.Now())
	clusterID, err := caller.Narrow(ctx, &i.Store.Reader, cluster)
	if err := cmp.Or(err, badStart, badEnd); err != nil {
		return list, err
	}
	list.Items, list.NextCursor, err = i.Store.Ending(ctx, clusterID, start, end, page)
	return list, err
}

// An AuditSearch narrows the audit trail, in the searcher's own words. Empty fields match anything.
type AuditSearch struct{ Cluster, Actor, Action, Since, Until string }

// Audit searches the audit trail. An admin can still find that of a deleted cluster.
func (i *Inventory) Audit(ctx context.Context, caller *access.Caller, params AuditSearch, page ca.Page) (list ca.List[ca.AuditEvent], err error) {
	f := store.AuditFilter{Cluster: fold(params.Cluster), Actor: fold(params.Actor), Action: fold(params.Action)}
	if caller.ClusterID != 0 {
		if f.ClusterID, err = caller.Narrow(ctx, &i.Store.Reader, params.Cluster); err != nil {
			return list, err
		}
	}
	if f.Since, err = parseTime("since", params.Since, i.Store.Now()); err != nil {
		return list, err
	}
	if f.Until, err = parseTime("until", params.Until, i.Store.Now()); err != nil {
		return list, err
	}
	list.Items, list.NextCursor, err = i.Store.Audit(ctx, f, page)
	return list, err
}

func parseTime(field, text string, now time.Time) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	if ago, err := duration.Parse(text); err == nil {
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
