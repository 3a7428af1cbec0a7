package store

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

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

	q.where("cluster_id NOT IN (SELECT id FROM clusters WHERE deleted_at IS NOT NULL)")
	if table, err = r.withNames(ctx, q, f, table); err != nil {
		return nil, "", err
	}

	sorted := fmt.Sprintf(" ORDER BY %[1]s %[2]s, serial %[2]s", o.column, o.direction)
	serials := "SELECT serial FROM " + table + " t" + q.clause() + sorted + " LIMIT @limit"
	rows := selectCertificates("SELECT * FROM certificates WHERE serial = ANY(ARRAY(" + serials + "))")
	found, err := all(ctx, r, scanCertificate, "SELECT * FROM ("+rows+") page"+sorted, q.arguments()...)
	found, cursor := endPage(q, found, func(c *ca.Certificate) position { return position{o.of(c), c.Serial} })
	return found, cursor, err
}

// maxGathered is the most certificates of one name that a search reads whole.
const maxGathered = 25_000

// withNames narrows a table to the certificates that have the names of a filter.
//
// No index is in order of both name and time. Postgres tends to follow the time, and read every row until it has
// a page, which is slow unless the name is very common. So any other name's certificates are gathered first.
func (r *Reader) withNames(ctx context.Context, q *search, f CertificateFilter, table string) (string, error) {
	names := &search{conditions: []string{"true"}, args: q.args}
	filter(names, "names @> ARRAY[@name]", "name", f.Name)
	filter(names, "(holder = @text OR names @> ARRAY[lower(@text::text)])", "text", f.HolderOrName)
	// One holder's certificates are few, and have an index of their own.
	filter(names, "holder = @holder", "holder", f.Holder)
	if f.Name == "" && f.HolderOrName == "" {
		return table, nil
	}
	named := "SELECT serial, cluster_id, ca, profile, holder, issued_at, not_after FROM certificates" + names.clause()
	common, err := first(ctx, r, pgx.RowTo[bool], fmt.Sprint("SELECT true FROM (", named, " OFFSET 0) c LIMIT 1 OFFSET ", maxGathered), q.arguments()...)
	// Postgres does not merge a subquery that has an OFFSET into the query around it.
	apart := " OFFSET 0"
	if common {
		apart = ""
	}
	if table == "certificates" {
		return "(" + named + apart + ")", err
	}
	return "(SELECT o.* FROM (" + named + apart + ") c, LATERAL (SELECT * FROM " + table + " WHERE (not_after, serial) = (c.not_after, c.serial)" + apart + ") o)", err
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
