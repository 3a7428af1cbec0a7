package store

import (
	"context"
	"fmt"
	"time"

	"caserver/internal/ca"
)

// A CertificateFilter narrows the inventory. Zero fields match anything.
type CertificateFilter struct {
	ClusterID                 int64
	CA, Profile, Holder, Name string
	// HolderOrName matches either.
	HolderOrName  string
	State         ca.CertificateState
	ExpiresWithin time.Duration
}

// An order is by a column of time, and then by serial.
type order struct {
	column, direction string
	of                func(*ca.Certificate) time.Time
}

var (
	lastIssued    = order{"issued_at", "DESC", func(c *ca.Certificate) time.Time { return c.IssuedAt }}
	lastRevoked   = order{"revoked_at", "DESC", func(c *ca.Certificate) time.Time { return c.RevokedAt }}
	firstToExpire = order{"not_after", "ASC", func(c *ca.Certificate) time.Time { return c.NotAfter }}
	lastExpired   = order{"not_after", "DESC", func(c *ca.Certificate) time.Time { return c.NotAfter }}
)

// Certificates searches everything that was issued.
func (r *Reader) Certificates(ctx context.Context, f CertificateFilter, page ca.Page) ([]*ca.Certificate, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	now := r.store.Now()
	table, without, o := sourceOf(f)

	// These conditions hold of a certificate's row in any of the tables.
	filter(q, "cluster_id = @cluster", "cluster", f.ClusterID)
	filter(q, "ca = @ca", "ca", f.CA)
	filter(q, "profile = @profile", "profile", f.Profile)
	filter(q, "holder = @holder", "holder", f.Holder)
	if f.State == ca.CertificateExpired {
		filter(q, "not_after <= @now", "now", now)
	}
	if o.direction == firstToExpire.direction {
		filter(q, "not_after > @now", "now", now)
	}
	if f.ExpiresWithin != 0 {
		filter(q, "not_after <= @end", "end", now.Add(f.ExpiresWithin))
	}
	comparison := map[string]string{"ASC": ">", "DESC": "<"}[o.direction]
	q.resume(fmt.Sprintf("%[1]s %[2]s= @time AND (%[1]s, serial) %[2]s (@time, @key)", o.column, comparison))
	shared := q.clause()
	for _, other := range without {
		q.where("NOT EXISTS (SELECT FROM " + other + " o" + shared + "AND (o.not_after, o.serial) = (t.not_after, t.serial))")
	}

	named := func(condition string) string {
		if table == "certificates" {
			return condition
		}
		return "serial IN (SELECT serial FROM certificates WHERE " + condition + ")"
	}
	filter(q, named("names @> ARRAY[@name]"), "name", f.Name)
	filter(q, named("(holder = @text OR names @> ARRAY[lower(@text::text)])"), "text", f.HolderOrName)
	q.where("cluster_id NOT IN (SELECT id FROM clusters WHERE deleted_at IS NOT NULL)")

	sorted := fmt.Sprintf(" ORDER BY %[1]s %[2]s, serial %[2]s", o.column, o.direction)
	qualified := map[bool]string{true: "v.", false: "c."}[o.column == lastRevoked.column] + o.column
	serials := "SELECT serial FROM " + table + " t" + q.clause() + sorted + " LIMIT @limit"
	found, err := all(ctx, r, scanCertificate, selectCertificates("SELECT * FROM certificates WHERE serial = ANY(ARRAY("+serials+"))")+
		fmt.Sprintf("ORDER BY %[1]s %[2]s, c.serial %[2]s", qualified, o.direction), q.arguments()...)
	found, cursor := endPage(q, found, func(c *ca.Certificate) position { return position{o.of(c), c.Serial} })
	return found, cursor, err
}

// sourceOf says which table lists the certificates of a state, which tables list those to leave out, and in which
// order they come.
func sourceOf(f CertificateFilter) (table string, without []string, o order) {
	switch f.State {
	case ca.CertificateCurrent:
		table, o = "holders", firstToExpire
	case ca.CertificateSuperseded:
		table, without, o = "certificates", []string{"holders", "revocations"}, firstToExpire
	case ca.CertificateExpired:
		table, without, o = "certificates", []string{"revocations"}, lastExpired
	case ca.CertificateRevoked:
		table, o = "revocations", lastRevoked
	default:
		table, o = "certificates", lastIssued
	}
	if f.ExpiresWithin != 0 {
		o = firstToExpire
	}
	return table, without, o
}
