package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

const selectReportedNodes = selectNodes + `, r.reported_at, coalesce(r.agent, ''), r.trusts, r.profiles, r.serials, coalesce(r.signing_key_id, ''), r.health, r.problems, r.programs
	FROM nodes n LEFT JOIN reports r ON r.node_id = n.id `

func scanReportedNode(row pgx.CollectableRow) (n ca.ReportedNode, err error) {
	report := ca.Report{Certificates: map[string]pki.Serial{}}
	var at *time.Time
	var profiles []string
	var serials [][]byte
	n.Node, err = scanNodeAnd(row, &at, &report.Agent, &report.Trusts, &profiles, &serials, &report.SigningKeyID, &report.Health, &report.Problems, &report.Programs)
	for i, profile := range profiles {
		report.Certificates[profile] = serials[i]
	}
	if at != nil {
		n.Report, n.ReportedAt = &report, at.UTC()
	}
	return n, err
}

// ReportedNode returns a node that must exist.
func (r *Reader) ReportedNode(ctx context.Context, c *ca.Cluster, name string) (ca.ReportedNode, error) {
	n, err := first(ctx, r, scanReportedNode, selectReportedNodes+"WHERE n.cluster_id = $1 AND n.name = $2", c.ID, name)
	if err == nil && n.Node == nil {
		err = c.NoNode(name)
	}
	return n, err
}

// A NodeFilter narrows a list of nodes. Zero fields match anything.
type NodeFilter struct {
	// Text is a part of a name or address, or a whole role, in lower case.
	Text string
	// NeedsAttention keeps the nodes that are revoked, or whose agent is silent or reports a problem.
	NeedsAttention bool
}

// FindNodes lists the nodes that match, by name.
func (r *Reader) FindNodes(ctx context.Context, c *ca.Cluster, f NodeFilter, page ca.Page) ([]ca.ReportedNode, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	filter(q, "n.cluster_id = @cluster", "cluster", c.ID)
	filter(q, "(strpos(array_to_string(n.dns_names || n.ips, ' '), @text) > 0 OR @text = ANY(n.roles))", "text", f.Text)
	if f.NeedsAttention {
		filter(q, "(n.revoked OR r.agent <> '' AND (r.reported_at < @silent OR r.problems <> '{}'))", "silent", r.store.Now().Add(-ca.SilentAfter))
	}
	q.resume(`n.name > convert_from(@key, 'UTF8') COLLATE "C"`)
	nodes, err := all(ctx, r, scanReportedNode, selectReportedNodes+q.clause()+"ORDER BY n.name LIMIT @limit", q.arguments()...)
	nodes, cursor := endPage(q, nodes, func(n ca.ReportedNode) position { return position{key: []byte(n.Name)} })
	return nodes, cursor, err
}

// SaveReport replaces a node's report. It reports false if the node does not exist or is revoked, and says whether the
// node is outdated.
func (s *Store) SaveReport(ctx context.Context, c *ca.Cluster, node string, report ca.Report) (saved, outdated bool, err error) {
	profiles, inUse := []string{}, [][]byte{}
	for profile, serial := range report.Certificates {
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
		SELECT id, $1, $3, now(), $4, $5, $6, $7, $8, coalesce($9::jsonb, '{}'), $10, $11 FROM nodes WHERE cluster_id = $1 AND name = $2 AND NOT revoked
		ON CONFLICT (node_id) DO UPDATE SET reported_at = $3, received_at = now(), agent = $4, trusts = $5, profiles = $6, serials = $7,
			signing_key_id = $8, health = excluded.health, problems = $10, programs = $11`,
		c.ID, node, s.Now(), report.Agent, list(report.Trusts), profiles, inUse, report.SigningKeyID, report.Health, list(report.Problems), list(report.Programs),
	).Exec(func(tag pgconn.CommandTag) error {
		saved = tag.RowsAffected() == 1
		return nil
	})
	holdersAfterReport(&batch, c.ID, node, profiles, inUse, report.Agent != "")
	batch.Queue("SELECT EXISTS (SELECT FROM nodes WHERE cluster_id = $1 AND name = $2 AND outdated)", c.ID, node).QueryRow(func(row pgx.Row) error { return row.Scan(&outdated) })
	batch.Queue("COMMIT")
	err = s.send(ctx, &batch)
	return saved, outdated, err
}

// AssignmentState is what a node's assignment is derived from.
type AssignmentState struct {
	Cluster, System *ca.Cluster
	Node            *ca.Node
	// CRLVersions are by ca.CA ID.
	CRLVersions  map[int64]int64
	Revoked      []pki.Serial
	HealthWanted bool
}

// AssignmentState costs one query while nothing changes, since every agent polls it.
func (s *Store) AssignmentState(ctx context.Context, cluster, node string) (*AssignmentState, error) {
	d := &AssignmentState{CRLVersions: map[int64]int64{}}
	own, system := clusterHead{Name: cluster}, clusterHead{Name: ca.SystemCluster}
	var nodeRevision int64
	now := s.Now()
	_, err := all(ctx, &s.Reader, func(row pgx.CollectableRow) (struct{}, error) {
		var cas, versions []int64
		err := row.Scan(&own.ID, &own.Revision, &system.ID, &system.Revision, &nodeRevision, &cas, &versions, &d.Revoked, &d.HealthWanted)
		for i, id := range cas {
			d.CRLVersions[id] = versions[i]
		}
		return struct{}{}, err
	}, `
		SELECT c.id, c.revision, s.id, s.revision, coalesce(n.revision, 0), a.ids, a.versions,
			ARRAY(SELECT serial FROM revocations WHERE node_id = n.id AND not_after > $4 ORDER BY revoked_at DESC, serial LIMIT 1000),
			EXISTS (SELECT FROM leases l WHERE l.cluster_id = c.id AND NOT l.granted AND l.node <> n.name AND l.asked_at > $5 AND `+isMember+`)
		FROM clusters c LEFT JOIN nodes n ON n.cluster_id = c.id AND n.name = $2, clusters s,
			LATERAL (SELECT array_agg(id) AS ids, array_agg(crl_version) AS versions FROM cas WHERE cluster_id = c.id) a
		WHERE c.name = $1 AND c.deleted_at IS NULL AND s.name = $3 AND s.deleted_at IS NULL`,
		cluster, node, system.Name, now, now.Add(-ClaimTimeout))
	if err != nil {
		return nil, err
	}
	if own.ID == 0 {
		return nil, ca.NoCluster(cluster)
	}
	if d.Cluster, err = s.clusterAt(ctx, own); err != nil {
		return nil, err
	}
	if d.System, err = s.clusterAt(ctx, system); err != nil {
		return nil, err
	}
	if d.Node, err = s.cache.Node(ctx, d.Cluster, node); err == nil && d.Node != nil && d.Node.Revision != nodeRevision {
		d.Node, err = s.Node(ctx, d.Cluster, node)
	}
	if err == nil && d.Node == nil {
		err = d.Cluster.NoNode(node)
	}
	return d, err
}

// CountNodes counts nodes by cluster ID, for one cluster or with zero for all.
func (r *Reader) CountNodes(ctx context.Context, clusterID int64) (map[int64]int, error) {
	q, _ := newSearch(ca.Page{})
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
