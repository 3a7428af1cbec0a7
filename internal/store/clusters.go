package store

import (
	"context"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/problem"
)

type clusterHead struct {
	ID       int64
	Name     string
	Revision int64
}

const (
	selectHeads  = "SELECT id, name, revision FROM clusters "
	clusterNamed = "WHERE name = $1 AND deleted_at IS NULL"
)

// Cluster returns the cluster as it is now. Unless it has changed, that costs one small query.
func (r *Reader) Cluster(ctx context.Context, name string) (*ca.Cluster, error) {
	head, err := first(ctx, r, pgx.RowToStructByPos[clusterHead], selectHeads+clusterNamed, name)
	if err != nil {
		return nil, err
	}
	if head.ID == 0 {
		if !r.uncommitted {
			r.store.cache.clusters.Delete(name)
		}
		return nil, ca.NoCluster(name)
	}
	return r.clusterAt(ctx, head)
}

// LastKnownCluster is Cluster, but falls back on memory while the database is down.
func (s *Store) LastKnownCluster(ctx context.Context, name string) (*ca.Cluster, error) {
	c, err := s.Cluster(ctx, name)
	if known := s.cache.cluster(name); problem.CodeOf(err) == problem.Unavailable && known != nil {
		return known, nil
	}
	return c, err
}

// Clusters lists clusters by name.
func (r *Reader) Clusters(ctx context.Context, only int64, page ca.Page) ([]*ca.Cluster, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	q.where("deleted_at IS NULL")
	filter(q, "id = @id", "id", only)
	q.resume("name > convert_from(@key, 'UTF8') COLLATE \"C\"")
	heads, err := all(ctx, r, pgx.RowToStructByPos[clusterHead], selectHeads+q.clause()+"ORDER BY name LIMIT @limit", q.arguments()...)
	if err != nil {
		return nil, "", err
	}
	heads, cursor := endPage(q, heads, func(h clusterHead) position { return position{key: []byte(h.Name)} })
	clusters, err := r.clustersAt(ctx, heads)
	return clusters, cursor, err
}

// AllClusters returns every cluster, and leaves exactly those in memory.
func (s *Store) AllClusters(ctx context.Context) ([]*ca.Cluster, error) {
	heads, err := all(ctx, &s.Reader, pgx.RowToStructByPos[clusterHead], selectHeads+"WHERE deleted_at IS NULL ORDER BY name")
	if err != nil {
		return nil, err
	}
	for name := range s.cache.clusters.Range {
		if _, live := slices.BinarySearchFunc(heads, name.(string), func(h clusterHead, name string) int { return strings.Compare(h.Name, name) }); !live {
			s.cache.clusters.Delete(name)
		}
	}
	return s.clustersAt(ctx, heads)
}

// RotatingClusters returns the clusters in which a rotation waits for evidence.
func (r *Reader) RotatingClusters(ctx context.Context) ([]*ca.Cluster, error) {
	heads, err := all(ctx, r, pgx.RowToStructByPos[clusterHead], selectHeads+
		"WHERE deleted_at IS NULL AND id IN (SELECT cluster_id FROM cas WHERE rotation->>'phase' IN ('staged', 'active', 'retired'))")
	if err != nil {
		return nil, err
	}
	return r.clustersAt(ctx, heads)
}

func (r *Reader) clustersAt(ctx context.Context, heads []clusterHead) ([]*ca.Cluster, error) {
	clusters := make([]*ca.Cluster, len(heads))
	for i, head := range heads {
		var err error
		if clusters[i], err = r.clusterAt(ctx, head); err != nil {
			return nil, err
		}
	}
	return clusters, nil
}

// clusterAt loads a cluster unless memory has that revision. The revision is read first, so a change made
// during the load leaves a copy that is known to be out of date.
func (r *Reader) clusterAt(ctx context.Context, head clusterHead) (*ca.Cluster, error) {
	if c := r.store.cache.cluster(head.Name); c != nil && c.Revision == head.Revision {
		return c, nil
	}
	c := &ca.Cluster{ID: head.ID}
	var batch pgx.Batch
	batch.Queue("SELECT revision, spec, created_at FROM clusters WHERE id = $1", c.ID).QueryRow(func(row pgx.Row) error {
		err := row.Scan(&c.Revision, &c.ClusterSettings, &c.CreatedAt)
		c.Name, c.CreatedAt = head.Name, c.CreatedAt.UTC()
		return err
	})
	var profiles map[string]ca.ProfileSettings
	batch.Queue("SELECT jsonb_object_agg(name, spec) FROM profiles WHERE cluster_id = $1", c.ID).QueryRow(func(row pgx.Row) error { return row.Scan(&profiles) })
	batch.Queue(selectGenerations, c.ID).Query(func(rows pgx.Rows) error { return scanGenerations(c, rows) })
	batch.Queue(selectNodes+"FROM nodes n WHERE cluster_id = $1 AND roles && '{control-plane,etcd}'", c.ID).Query(func(rows pgx.Rows) (err error) {
		c.Members, err = pgx.CollectRows(rows, scanNode)
		return err
	})
	if err := r.send(ctx, &batch); err != nil {
		return nil, err
	}
	c.SetProfiles(profiles)
	slices.SortFunc(c.Members, func(a, b *ca.Node) int { return strings.Compare(a.Name, b.Name) })
	for _, n := range c.Members {
		c.MemberNames = slices.Concat(c.MemberNames, n.Hosts(), n.ShortNames)
	}
	if !r.uncommitted {
		r.store.cache.clusters.Store(c.Name, c)
	}
	return c, nil
}

// revise runs statements that change what a Cluster holds, and gives the cluster a new revision.
func (tx *Tx) revise(ctx context.Context, batch *pgx.Batch) error {
	tx.uncommitted = true
	batch.Queue("UPDATE clusters SET revision = nextval('revisions') WHERE id = $1", tx.clusterID)
	return tx.send(ctx, batch)
}

// CreateCluster needs the lock of the whole service. The rest of the transaction is about the new cluster.
func (tx *Tx) CreateCluster(ctx context.Context, name string, settings ca.ClusterSettings) (err error) {
	tx.uncommitted = true
	tx.clusterID, err = first(ctx, &tx.Reader, pgx.RowTo[int64], "INSERT INTO clusters (name, spec, created_at) VALUES ($1, $2, $3) RETURNING id", name, settings, tx.Now)
	return err
}

// UpdateCluster replaces the cluster's settings.
func (tx *Tx) UpdateCluster(ctx context.Context, settings ca.ClusterSettings) error {
	var batch pgx.Batch
	batch.Queue("UPDATE clusters SET spec = $2 WHERE id = $1", tx.clusterID, settings)
	return tx.revise(ctx, &batch)
}

// DeleteCluster destroys the cluster's keys and all that belongs to it, except the record of what was issued and done.
func (tx *Tx) DeleteCluster(ctx context.Context) error {
	var batch pgx.Batch
	batch.Queue("UPDATE clusters SET deleted_at = $2 WHERE id = $1", tx.clusterID, tx.Now)
	batch.Queue("UPDATE cas SET rotation = NULL WHERE cluster_id = $1", tx.clusterID)
	batch.Queue("UPDATE generations SET state = 'retired', sealed_key = NULL, master_key_id = NULL WHERE ca_id IN (SELECT id FROM cas WHERE cluster_id = $1)", tx.clusterID)
	batch.Queue("DELETE FROM crls WHERE ca_id IN (SELECT id FROM cas WHERE cluster_id = $1)", tx.clusterID)
	for _, table := range []string{"profiles", "nodes", "node_names", "reports", "leases", "waves", "tokens", "holders", "requests"} {
		batch.Queue("DELETE FROM "+table+" WHERE cluster_id = $1", tx.clusterID)
	}
	return tx.revise(ctx, &batch)
}

// SaveProfile stores a custom profile, or changes to a built-in one.
func (tx *Tx) SaveProfile(ctx context.Context, name string, settings ca.ProfileSettings) error {
	var batch pgx.Batch
	batch.Queue("INSERT INTO profiles VALUES ($1, $2, $3) ON CONFLICT (cluster_id, name) DO UPDATE SET spec = excluded.spec", tx.clusterID, name, settings)
	return tx.revise(ctx, &batch)
}

// DeleteProfile removes a custom profile, or the changes to a built-in one.
func (tx *Tx) DeleteProfile(ctx context.Context, name string) error {
	var batch pgx.Batch
	batch.Queue("DELETE FROM profiles WHERE cluster_id = $1 AND name = $2", tx.clusterID, name)
	return tx.revise(ctx, &batch)
}
