package store

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/openapi"
)

// anyKind lets a query use the indexes by kind. Postgres 17 and later would drop a plain IS NOT NULL as needless.
const anyKind = "kind >= '-9223372036854775808'"

// A CertificateFilter narrows the inventory. Zero fields match anything.
type CertificateFilter struct {
	ClusterID                 int64
	CA, Profile, Holder, Name string
	// Mention is a holder or a name.
	Mention       string
	State         openapi.CertificateState
	ExpiresWithin time.Duration
}

// A shelf is a table that lists certificates. Its key is what finds the row of certificate c there.
type shelf struct{ table, key string }

var (
	everything = shelf{"certificates", ""}
	newest     = shelf{"holders", "(cluster_id, holder, profile, serial) = (c.cluster_id, c.holder, c.profile, c.serial)"}
	superseded = shelf{"superseded", "(cluster_id, kind, not_after, serial) = (c.cluster_id, c.kind, c.not_after, c.serial)"}
	withdrawn  = shelf{"revocations", "serial = c.serial"}
)

// row selects the shelf's row for certificate c.
func (s shelf) row() string {
	if s == everything {
		return "SELECT c.*"
	}
	return fmt.Sprintf("SELECT * FROM %s WHERE %s LIMIT 1", s.table, s.key)
}

// An order is by a column of time, and then by serial.
type order struct {
	column, direction string
	of                func(*Certificate) time.Time
}

var (
	lastIssued  = order{"issued_at", "DESC", func(c *Certificate) time.Time { return c.IssuedAt }}
	lastRevoked = order{"revoked_at", "DESC", func(c *Certificate) time.Time { return c.RevokedAt }}
	firstToEnd  = order{"not_after", "ASC", func(c *Certificate) time.Time { return c.NotAfter }}
	lastEnded   = order{"not_after", "DESC", func(c *Certificate) time.Time { return c.NotAfter }}
)

// resume keeps the rows t that come after the cursor.
func (o order) resume(q *search) {
	comparison := map[string]string{"ASC": ">", "DESC": "<"}[o.direction]
	q.resume(fmt.Sprintf("t.%[1]s %[2]s= @time AND (t.%[1]s, t.serial) %[2]s (@time, @key)", o.column, comparison))
}

// page ends a query whose first columns are the time and the serial.
func (o order) page() string {
	return fmt.Sprintf(" ORDER BY 1 %[1]s, 2 %[1]s LIMIT @limit", o.direction)
}

// Certificates searches everything that was issued.
func (r *Reader) Certificates(ctx context.Context, f CertificateFilter, page Page) ([]*Certificate, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	shelves, o := q.state(f, r.store.Now())
	o.resume(q)
	q.where(inCluster(f.ClusterID))
	kind, named := q.part(), q.part()
	filter(kind, "ca = @ca", "ca", f.CA)
	filter(kind, "profile = @profile", "profile", f.Profile)
	filter(named, "@name = ANY(names)", "name", f.Name)
	filter(named, "(holder = @mention OR lower(@mention::text) = ANY(names))", "mention", f.Mention)
	const live = "t.cluster_id NOT IN (SELECT id FROM clusters WHERE deleted_at IS NOT NULL)"

	// read takes a page from each shelf, and returns the first of them all.
	read := func(with string, pageOf func(shelf) string) ([]*Certificate, error) {
		source := fmt.Sprintf(`%s SELECT c.*, place FROM (SELECT * FROM ((%s)) found %s) page (place, serial),
			LATERAL (SELECT * FROM certificates WHERE serial = page.serial %s LIMIT 1) c`, with, strings.Join(Map(shelves, pageOf), ") UNION ALL ("), o.page(), named.and())
		return all(ctx, r, scanCertificate, selectCertificates(source)+fmt.Sprintf("ORDER BY c.place %[1]s, c.serial %[1]s", o.direction), q.arguments()...)
	}
	walk := func(condition string) ([]*Certificate, error) {
		return read("", func(s shelf) string {
			return o.merge(s.kinds(inCluster(f.ClusterID))+kind.clause(), s, q.clause()+"AND "+condition)
		})
	}

	var found []*Certificate
	var gathers bool
	who := q.subject(f)
	if who != nil {
		if gathers, err = first(ctx, r, pgx.RowTo[bool], "SELECT "+who.few, q.arguments()...); err != nil {
			return nil, "", err
		}
	}
	switch {
	case who == nil:
		found, err = walk(live)
	case gathers:
		held := "WITH held AS MATERIALIZED (SELECT DISTINCT serial, cluster_id, kind, profile, holder, issued_at, not_after FROM " + who.certificates + kind.clause() + named.and() + ")"
		found, err = read(held, func(s shelf) string {
			return fmt.Sprintf("SELECT t.%s, t.serial FROM held c, LATERAL (%s) t %s AND %s %s", o.column, s.row(), q.clause(), live, o.page())
		})
	default:
		// The indexes have each row's holder, and a name's holders nearly always still have it. Only if that
		// leaves the page short must every row's own names be read.
		kind.where(who.profiles)
		if found, err = walk(who.holds + " AND " + live); err == nil && len(found) <= q.limit && f.Name+f.Mention != "" {
			found, err = walk(fmt.Sprintf("CASE WHEN %s AND %s THEN (SELECT true FROM certificates WHERE serial = t.serial %s) END", who.holds, live, named.and()))
		}
	}
	found, cursor := cut(q, found, func(c *Certificate) position { return position{o.of(c), c.Serial} })
	return found, cursor, err
}

// state adds the conditions on time, and says where the certificates are and in which order they are listed.
func (q *search) state(f CertificateFilter, now time.Time) (shelves []shelf, o order) {
	q.args["now"] = now
	switch f.State {
	case openapi.CertificateStateCurrent:
		shelves, o = []shelf{newest}, firstToEnd
	case openapi.CertificateStateSuperseded:
		shelves, o = []shelf{superseded}, firstToEnd
	case openapi.CertificateStateExpired:
		shelves, o = []shelf{newest, superseded}, lastEnded
		q.where("t.not_after <= @now")
	case openapi.CertificateStateRevoked:
		shelves, o = []shelf{withdrawn}, lastRevoked
	default:
		if shelves, o = []shelf{everything}, lastIssued; f.ExpiresWithin != 0 {
			shelves = []shelf{newest, superseded, withdrawn}
		}
	}
	if f.ExpiresWithin != 0 {
		filter(q, "t.not_after <= @end", "end", now.Add(f.ExpiresWithin))
		o = firstToEnd
	}
	if o.direction == firstToEnd.direction {
		q.where("t.not_after > @now")
	}
	return shelves, o
}

// inCluster keeps the rows t of one cluster, or with zero all.
func inCluster(id int64) string {
	if id == 0 {
		return "true"
	}
	return fmt.Sprint("t.cluster_id = ", id)
}

// kinds selects as k each pair of CA and profile that the shelf has, in the cluster, if any, that a condition on its rows t names.
// It skips through an index, at one probe for each.
func (s shelf) kinds(cluster string) string {
	from := s.table + " t WHERE " + anyKind + " AND " + cluster
	return fmt.Sprintf(`
		WITH RECURSIVE k AS (
			(SELECT kind, ca, profile FROM %[1]s ORDER BY 1 LIMIT 1)
			UNION ALL
			SELECT n.* FROM k, LATERAL (SELECT kind, ca, profile FROM %[1]s AND t.kind > k.kind ORDER BY 1 LIMIT 1) n
		) SELECT * FROM k`, from)
}

// merge selects a page of the shelf's rows t, from a page of each of some kinds. Its cost does not depend on how
// many rows the other kinds have, or on any statistics.
func (o order) merge(kinds string, s shelf, clause string) string {
	return fmt.Sprintf("SELECT t.* FROM (%s) k, LATERAL (SELECT t.%s, t.serial FROM %s t %s AND t.kind = k.kind %s) t %[5]s",
		kinds, o.column, s.table, clause, o.page())
}
