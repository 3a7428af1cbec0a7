package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/openapi"
)

// SilentAfter is how long an agent may go without a report.
const SilentAfter = 15 * time.Minute

// A ReportedNode is a node with its last report, which is nil if it never made one.
type ReportedNode struct {
	*Node
	Report     *openapi.Report
	ReportedAt time.Time
}

// A Program reads a node's files. Its JSON form is what the database stores.
type Program struct {
	Healthy bool   `json:"healthy"`
	Name    string `json:"name"`
	// Prevents says, by CA, why a rotation would break the program.
	Prevents map[string]string `json:"prevents,omitempty"`
	// Restarts lists, by CA, the phases of a rotation in which it restarts.
	Restarts map[string][]openapi.Phase `json:"restarts,omitempty"`
	Warning  string                     `json:"warning,omitempty"`
}

const selectReportedNodes = selectNodes + `, r.reported_at, coalesce(r.agent, ''), r.trusts, r.profiles, r.serials, coalesce(r.signing_key_id, ''), r.health, r.problems, r.programs
	FROM nodes n LEFT JOIN reports r ON r.node_id = n.id `

func scanReportedNode(row pgx.CollectableRow) (n ReportedNode, err error) {
	report := openapi.Report{Certificates: map[string]string{}}
	var at *time.Time
	var profiles []string
	var serials [][]byte
	var programs []Program
	n.Node, err = scanNodeAnd(row, &at, &report.Agent, &report.Trusts, &profiles, &serials, &report.SigningKeyID, &report.Health, &report.Problems, &programs)
	for _, p := range programs {
		report.Programs = append(report.Programs, openapi.Program(p))
	}
	for i, profile := range profiles {
		report.Certificates[profile] = pki.Serial(serials[i]).String()
	}
	if at != nil {
		n.Report, n.ReportedAt = &report, at.UTC()
	}
	return n, err
}

// ReportedNode returns a node that must exist.
func (r *Reader) ReportedNode(ctx context.Context, c *Cluster, name string) (ReportedNode, error) {
	n, err := first(ctx, r, scanReportedNode, selectReportedNodes+"WHERE n.cluster_id = $1 AND n.name = $2", c.ID, name)
	if err == nil && n.Node == nil {
		err = NoNode(c, name)
	}
	return n, err
}

// A NodeFilter narrows a list of nodes. Zero fields match anything.
type NodeFilter struct {
	// Text is a part of a name or address, or a whole role, in lower case.
	Text string
	// Troubled keeps the nodes that are cut off, or whose agent is silent or reports a problem.
	Troubled bool
}

// ReportedNodes lists nodes by name.
func (r *Reader) ReportedNodes(ctx context.Context, c *Cluster, page Page) ([]ReportedNode, string, error) {
	return r.FindNodes(ctx, c, NodeFilter{}, page)
}

// FindNodes lists the nodes that match, by name.
func (r *Reader) FindNodes(ctx context.Context, c *Cluster, f NodeFilter, page Page) ([]ReportedNode, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	filter(q, "n.cluster_id = @cluster", "cluster", c.ID)
	filter(q, "(strpos(array_to_string(n.dns_names || n.ips, ' '), @text) > 0 OR @text = ANY(n.roles))", "text", f.Text)
	if f.Troubled {
		filter(q, "(n.cut_off OR r.agent <> '' AND (r.reported_at < @silent OR r.problems <> '{}'))", "silent", r.store.Now().Add(-SilentAfter))
	}
	q.resume(`n.name > convert_from(@key, 'UTF8') COLLATE "C"`)
	nodes, err := all(ctx, r, scanReportedNode, selectReportedNodes+q.clause()+"ORDER BY n.name LIMIT @limit", q.arguments()...)
	nodes, cursor := cut(q, nodes, func(n ReportedNode) position { return position{key: []byte(n.Name)} })
	return nodes, cursor, err
}

// SaveReport replaces a node's report, in which serials stands for Certificates, and notes where the node
// still uses a certificate that is not its newest. It reports whether the node exists and is not cut off, and the
// credential is still good.
func (s *Store) SaveReport(ctx context.Context, by Remembered, c *Cluster, node string, report openapi.Report, serials map[string]pki.Serial) (saved bool, err error) {
	profiles, inUse := []string{}, [][]byte{}
	for profile, serial := range serials {
		profiles, inUse = append(profiles, profile), append(inUse, serial)
	}
	var batch pgx.Batch
	batch.Queue(begin)
	batch.Queue("SELECT begin_change(ARRAY[$1::bigint])", c.ID)
	// A fleet's reports must not make signing wait for the disk. One lost in a crash only delays a rotation until
	// the next, and any step taken on it is a durable commit that makes it durable too.
	batch.Queue("SET LOCAL synchronous_commit = off")
	batch.Queue(`
		INSERT INTO reports (node_id, cluster_id, reported_at, received_at, agent, trusts, profiles, serials, signing_key_id, health, problems, programs)
		SELECT id, $1, $3, now(), $4, $5, $6, $7, $8, coalesce($9::jsonb, '{}'), $10, $13 FROM nodes WHERE cluster_id = $1 AND name = $2 AND NOT cut_off
			AND `+confirmed("$1", 11)+`
		ON CONFLICT (node_id) DO UPDATE SET reported_at = $3, received_at = now(), agent = $4, trusts = $5, profiles = $6, serials = $7,
			signing_key_id = $8, health = excluded.health, problems = $10, programs = $13`,
		c.ID, node, s.Now(), report.Agent, list(report.Trusts), profiles, inUse, report.SigningKeyID, report.Health, list(report.Problems), []byte(by.Serial), by.ClusterRevision,
		list(Map(report.Programs, func(p openapi.Program) Program { return Program(p) })),
	).Exec(func(tag pgconn.CommandTag) error {
		saved = tag.RowsAffected() == 1
		return nil
	})
	// Where a running agent leaves a profile out, or names a certificate that is not on record, what it last used stands.
	batch.Queue(`
		UPDATE holders h SET reported = n.reported, `+use("n.lagging")+` FROM (
			SELECT o.profile, $5 AND (u.serial IS NOT NULL OR o.reported) AS reported, CASE
				WHEN u.serial = o.serial THEN NULL
				WHEN (SELECT (c.cluster_id, c.holder, c.profile) = (o.cluster_id, o.holder, o.profile) FROM certificates c WHERE c.serial = u.serial)
					AND (SELECT true FROM revocations v WHERE v.serial = u.serial) IS NULL THEN u.serial
				WHEN $5 THEN o.lagging END AS lagging
			FROM holders o LEFT JOIN unnest($3::text[], $4::bytea[]) u (profile, serial) ON u.profile = o.profile
			WHERE o.cluster_id = $1 AND o.holder = $2 AND o.node_id IS NOT NULL AND `+confirmed("$1", 6)+`
		) n WHERE h.cluster_id = $1 AND h.holder = $2 AND h.profile = n.profile AND (h.reported, h.lagging) IS DISTINCT FROM (n.reported, n.lagging)`,
		c.ID, node, profiles, inUse, report.Agent != "", []byte(by.Serial), by.ClusterRevision)
	batch.Queue("COMMIT")
	err = s.send(ctx, &batch)
	return saved, err
}

// Duties are the present facts behind a node's assignment.
type Duties struct {
	Cluster, System *Cluster
	Node            *Node
	// CRLVersions are by CA ID.
	CRLVersions  map[int64]int64
	Revoked      [][]byte
	HealthWanted bool
}

// Duties costs one query while nothing changes, since every agent polls it. To a credential that cannot be
// confirmed, the cluster does not exist.
func (s *Store) Duties(ctx context.Context, by Remembered, cluster, node string) (*Duties, error) {
	d := &Duties{CRLVersions: map[int64]int64{}}
	own, system := clusterHead{Name: cluster}, clusterHead{Name: policy.SystemCluster}
	var nodeRevision int64
	now := s.Now()
	_, err := all(ctx, &s.Reader, func(row pgx.CollectableRow) (struct{}, error) {
		var cas, versions []int64
		err := row.Scan(&own.ID, &own.Revision, &system.ID, &system.Revision, &nodeRevision, &cas, &versions, &d.Revoked, &d.HealthWanted)
		for i, ca := range cas {
			d.CRLVersions[ca] = versions[i]
		}
		return struct{}{}, err
	}, `
		SELECT c.id, c.revision, s.id, s.revision, coalesce(n.revision, 0), a.ids, a.versions,
			ARRAY(SELECT serial FROM revocations WHERE node_id = n.id AND not_after > $4 ORDER BY revoked_at DESC, serial LIMIT 1000),
			EXISTS (SELECT FROM leases l WHERE l.cluster_id = c.id AND NOT l.granted AND l.node <> n.name AND l.asked_at > $5 AND `+isMember+`)
		FROM clusters c LEFT JOIN nodes n ON n.cluster_id = c.id AND n.name = $2, clusters s,
			LATERAL (SELECT array_agg(id) AS ids, array_agg(crl_version) AS versions FROM cas WHERE cluster_id = c.id) a
		WHERE c.name = $1 AND c.deleted_at IS NULL AND s.name = $3 AND s.deleted_at IS NULL AND `+confirmed("c.id", 6),
		cluster, node, system.Name, now, now.Add(-ClaimLapse), []byte(by.Serial), by.ClusterRevision)
	if err != nil {
		return nil, err
	}
	if own.ID == 0 {
		return nil, NoCluster(cluster)
	}
	if d.Cluster, err = s.clusterAt(ctx, own); err != nil {
		return nil, err
	}
	if d.System, err = s.clusterAt(ctx, system); err != nil {
		return nil, err
	}
	if d.Node, err = s.hints.Node(ctx, d.Cluster, node); err == nil && d.Node != nil && d.Node.Revision != nodeRevision {
		d.Node, err = s.Node(ctx, d.Cluster, node)
	}
	if err == nil && d.Node == nil {
		err = NoNode(d.Cluster, node)
	}
	return d, err
}

// CountNodes counts nodes by cluster ID, for one cluster or with zero for all.
func (r *Reader) CountNodes(ctx context.Context, clusterID int64) (map[int64]int, error) {
	q, _ := newSearch(Page{})
	filter(q, "cluster_id = @cluster", "cluster", clusterID)
	counts := map[int64]int{}
	_, err := all(ctx, r, func(row pgx.CollectableRow) (id int64, err error) {
		var count int
		err = row.Scan(&id, &count)
		counts[id] = count
		return id, err
	}, "SELECT cluster_id, count(*) FROM nodes"+q.clause()+"GROUP BY 1", q.arguments()...)
	return counts, err
}

// CountAgents counts the agents that stay running, in all clusters.
func (r *Reader) CountAgents(ctx context.Context) (int, error) {
	return first(ctx, r, pgx.RowTo[int], "SELECT count(*) FROM reports WHERE agent <> ''")
}
