package store

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/openapi"
)

// few is the most certificates of a holder or name that a search reads whole. With more, a page fills sooner by
// following its order, and stepping over the certificates of others.
const few = 1750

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
	if f.ClusterID == 0 {
		q.where("t.cluster_id NOT IN (SELECT id FROM clusters WHERE deleted_at IS NOT NULL)")
	}
	q.where(inCluster(f.ClusterID))
	kind, named := q.part(), q.part()
	filter(kind, "ca = @ca", "ca", f.CA)
	filter(kind, "profile = @profile", "profile", f.Profile)
	filter(named, "@name = ANY(names)", "name", f.Name)
	filter(named, "(holder = @mention OR lower(@mention::text) = ANY(names))", "mention", f.Mention)

	who := q.subject(f)
	gathers, err := r.hasFew(ctx, q, who)
	if err != nil {
		return nil, "", err
	}
	var with string
	if gathers {
		with = "WITH held AS MATERIALIZED (SELECT DISTINCT serial, cluster_id, kind, profile, holder, issued_at, not_after FROM " + who.certificates + kind.clause() + named.and() + ") "
	} else if who != nil {
		// Each row is tried by its holder, which the index has, and only then by its own names.
		q.where("CASE WHEN " + who.holds + " THEN (SELECT true FROM certificates WHERE serial = t.serial" + named.and() + ") END")
		kind.where(who.profiles)
	}
	parts := Map(shelves, func(s shelf) string {
		if gathers {
			return fmt.Sprintf("SELECT t.%s, t.serial FROM held c, LATERAL (%s) t %s %s", o.column, s.row(), q.clause(), o.page())
		}
		return o.merge(s.kinds(f.ClusterID)+kind.clause(), s, q.clause())
	})
	source := with + "SELECT c.*, place FROM (SELECT * FROM ((" + strings.Join(parts, ") UNION ALL (") + ")) found" + o.page() + `) page (place, serial),
		LATERAL (SELECT * FROM certificates WHERE serial = page.serial LIMIT 1) c`
	found, err := all(ctx, r, scanCertificate, selectCertificates(source)+fmt.Sprintf("ORDER BY c.place %[1]s, c.serial %[1]s", o.direction), q.arguments()...)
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

// A subject is the holders that a filter can match, as parts of a query.
type subject struct {
	// certificates is a source of all their certificates.
	certificates string
	// holds is a condition on a row t, and profiles one on a kind.
	holds, profiles string
}

// subject returns nil for a filter that gives neither a holder nor a name. A name's holders are the one that is
// called so, and those in search_names.
func (q *search) subject(f CertificateFilter) *subject {
	holder := cmp.Or(f.Holder, f.Name, f.Mention)
	if holder == "" {
		return nil
	}
	q.args["holder"], q.args["folded"] = holder, strings.ToLower(holder)
	own := " FROM certificates t WHERE holder = @holder AND " + inCluster(f.ClusterID)
	if f.Holder != "" {
		return &subject{"(SELECT *" + own + " OFFSET 0) c", "t.holder = @holder", "profile IN (SELECT DISTINCT profile" + own + ")"}
	}
	others := " FROM search_names t WHERE name = search_name(@folded) AND " + inCluster(f.ClusterID)
	return &subject{
		certificates: "((SELECT *" + own + " OFFSET 0) UNION ALL SELECT c.* FROM (SELECT *" + others + `) o,
			LATERAL (SELECT * FROM certificates WHERE (holder, cluster_id, profile) = (o.holder, o.cluster_id, o.profile) OFFSET 0) c) c`,
		holds:    "t.holder = @holder OR t.holder IN (SELECT holder" + others + ")",
		profiles: "profile IN (SELECT profile" + own + " UNION SELECT profile" + others + ")",
	}
}

// hasFew counts from the indexes alone.
func (r *Reader) hasFew(ctx context.Context, q *search, who *subject) (bool, error) {
	if who == nil {
		return false, nil
	}
	return first(ctx, r, pgx.RowTo[bool], fmt.Sprintf("SELECT NOT EXISTS (SELECT FROM %s OFFSET %d)", who.certificates, few), q.arguments()...)
}

// inCluster keeps the rows t of one cluster, or with zero all.
func inCluster(id int64) string {
	if id == 0 {
		return "true"
	}
	return fmt.Sprint("t.cluster_id = ", id)
}

// kinds selects as k each pair of CA and profile that the shelf has, in one cluster unless that is zero.
// It skips through an index, at one probe for each.
func (s shelf) kinds(clusterID int64) string {
	from := s.table + " t WHERE " + anyKind + " AND " + inCluster(clusterID)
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
