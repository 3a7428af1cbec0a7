package store

import (
	"cmp"
	"fmt"
	"strings"
)

// A search reads all certificates of a holder or name up to these numbers. With more, a page fills sooner by
// following its order, and stepping over the certificates of others.
const (
	fewCertificates = 1750
	fewHolders      = 250
)

// A subject is the holders that a filter can match, as parts of a query.
type subject struct {
	// certificates is a source of all their certificates, and few the condition that those are not too many to read.
	certificates, few string
	// holds is a condition on a row t, and profiles one on a kind k.
	holds, profiles string
}

// subject returns nil for a filter that gives neither a holder nor a name.
func (q *search) subject(f CertificateFilter) *subject {
	q.args["holder"], q.args["folded"] = cmp.Or(f.Holder, f.Mention), cmp.Or(f.Name, strings.ToLower(f.Mention))
	switch {
	case f.Holder != "":
		return oneHolder(f.ClusterID)
	case f.Name != "":
		return holdersOfName(f.ClusterID)
	case f.Mention == "":
		return nil
	}
	a, b := oneHolder(f.ClusterID), holdersOfName(f.ClusterID)
	return &subject{
		certificates: fmt.Sprintf("(SELECT * FROM %s UNION ALL SELECT * FROM %s) c", a.certificates, b.certificates),
		few:          a.few + " AND " + b.few,
		holds:        fmt.Sprintf("(%s OR %s)", a.holds, b.holds),
		profiles:     fmt.Sprintf("(%s OR %s)", a.profiles, b.profiles),
	}
}

// atMost is the condition that a source has no more than some rows. It counts from the indexes alone.
func atMost(rows int, source string) string {
	return fmt.Sprintf("NOT EXISTS (SELECT FROM %s OFFSET %d)", source, rows)
}

func oneHolder(clusterID int64) *subject {
	own := "certificates t WHERE holder = @holder AND " + inCluster(clusterID)
	return &subject{
		certificates: "(SELECT * FROM " + own + " OFFSET 0) c", few: atMost(fewCertificates, own),
		holds: "t.holder = @holder", profiles: "(SELECT true FROM (SELECT FROM " + own + " AND profile = k.profile OFFSET 0) own LIMIT 1)",
	}
}

// holdersOfName says IS TRUE to get a hash that is made once, and not a join for each kind.
func holdersOfName(clusterID int64) *subject {
	holders := "search_names t WHERE name = search_name(@folded) AND " + inCluster(clusterID)
	certificates := "(SELECT c.* FROM (SELECT * FROM " + holders + `) o,
		LATERAL (SELECT * FROM certificates WHERE (holder, cluster_id, profile) = (o.holder, o.cluster_id, o.profile) OFFSET 0) c) c`
	return &subject{
		certificates: certificates, few: atMost(fewHolders, holders) + " AND " + atMost(fewCertificates, certificates),
		holds: "(t.holder IN (SELECT holder FROM " + holders + ")) IS TRUE", profiles: "profile IN (SELECT profile FROM " + holders + " GROUP BY ca, profile)",
	}
}
