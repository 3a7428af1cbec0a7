package store

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/openapi"
)

// A Cluster is everything that signing depends on but the node, at one revision. It is shared, so it never changes.
type Cluster struct {
	policy.Cluster
	ID        int64
	Revision  int64
	CreatedAt time.Time
	CAs       []*CA
	Profiles  []*policy.Profile
	// Members are the control-plane and etcd nodes, and MemberNames all their names and addresses.
	Members     []*Node
	MemberNames []string
}

// NoCluster is the refusal for a name that no cluster has.
func NoCluster(name string) error {
	return problem.New(problem.NotFound, "there is no cluster %.60q. Check the name with: caserver cluster list", name)
}

// CA finds a CA by name.
func (c *Cluster) CA(name string) (*CA, error) {
	var names []string
	for _, ca := range c.CAs {
		if ca.Name == name {
			return ca, nil
		}
		names = append(names, ca.Name)
	}
	return nil, problem.New(problem.NotFound, "cluster %q has no CA %.60q. It has: %s.", c.Name, name, policy.Summary(names))
}

// Signing finds a CA that has certificates, and its active generation.
func (c *Cluster) Signing(name string) (*CA, *Generation, error) {
	ca, err := c.CA(name)
	if err != nil {
		return nil, nil, err
	}
	if name == policy.ServiceAccount {
		return nil, nil, problem.New(problem.NotFound, "service-account keys have no certificates or revocation lists. Fetch service-account/sa.pub.")
	}
	g, err := ca.Active()
	return ca, g, err
}

// Profile finds a profile by name.
func (c *Cluster) Profile(name string) (*policy.Profile, error) {
	if i := slices.IndexFunc(c.Profiles, func(p *policy.Profile) bool { return p.Name == name }); i >= 0 {
		return c.Profiles[i], nil
	}
	var names []string
	for _, p := range c.Profiles {
		names = append(names, p.Name)
	}
	return nil, problem.New(problem.NotFound, "cluster %q has no profile %.60q. It has: %s.", c.Name, name, strings.Join(names[:min(len(names), 40)], ", "))
}

// Generation finds a generation of any of the cluster's CAs, or returns nil.
func (c *Cluster) Generation(id int64) (*CA, *Generation) {
	for _, ca := range c.CAs {
		for _, g := range ca.Generations {
			if g.ID == id {
				return ca, g
			}
		}
	}
	return nil, nil
}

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
func (r *Reader) Cluster(ctx context.Context, name string) (*Cluster, error) {
	head, err := first(ctx, r, pgx.RowToStructByPos[clusterHead], selectHeads+clusterNamed, name)
	if err != nil {
		return nil, err
	}
	if head.ID == 0 {
		if !r.uncommitted {
			r.store.hints.clusters.Delete(name)
		}
		return nil, NoCluster(name)
	}
	return r.clusterAt(ctx, head)
}

// LastKnownCluster is Cluster, but falls back on memory while the database is away.
func (s *Store) LastKnownCluster(ctx context.Context, name string) (*Cluster, error) {
	c, err := s.Cluster(ctx, name)
	if known := s.hints.cached(name); problem.CodeOf(err) == problem.Unavailable && known != nil {
		return known, nil
	}
	return c, err
}

// Clusters lists clusters by name.
func (r *Reader) Clusters(ctx context.Context, only int64, page Page) ([]*Cluster, string, error) {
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
	heads, cursor := cut(q, heads, func(h clusterHead) position { return position{key: []byte(h.Name)} })
	clusters, err := r.clustersAt(ctx, heads)
	return clusters, cursor, err
}

// AllClusters returns every cluster, and leaves exactly those in memory.
func (s *Store) AllClusters(ctx context.Context) ([]*Cluster, error) {
	heads, err := all(ctx, &s.Reader, pgx.RowToStructByPos[clusterHead], selectHeads+"WHERE deleted_at IS NULL ORDER BY name")
	if err != nil {
		return nil, err
	}
	for name := range s.hints.clusters.Range {
		if _, live := slices.BinarySearchFunc(heads, name.(string), func(h clusterHead, name string) int { return strings.Compare(h.Name, name) }); !live {
			s.hints.clusters.Delete(name)
		}
	}
	return s.clustersAt(ctx, heads)
}

// RotatingClusters returns the clusters in which a rotation waits for evidence.
func (r *Reader) RotatingClusters(ctx context.Context) ([]*Cluster, error) {
	heads, err := all(ctx, r, pgx.RowToStructByPos[clusterHead], selectHeads+
		"WHERE deleted_at IS NULL AND id IN (SELECT cluster_id FROM cas WHERE rotation->>'phase' IN ('staged', 'active', 'retired'))")
	if err != nil {
		return nil, err
	}
	return r.clustersAt(ctx, heads)
}

func (r *Reader) clustersAt(ctx context.Context, heads []clusterHead) ([]*Cluster, error) {
	clusters := make([]*Cluster, len(heads))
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
func (r *Reader) clusterAt(ctx context.Context, head clusterHead) (*Cluster, error) {
	if c := r.store.hints.cached(head.Name); c != nil && c.Revision == head.Revision {
		return c, nil
	}
	c := &Cluster{ID: head.ID}
	var batch pgx.Batch
	batch.Queue("SELECT revision, spec, created_at FROM clusters WHERE id = $1", c.ID).QueryRow(func(row pgx.Row) error {
		err := row.Scan(&c.Revision, &c.Cluster, &c.CreatedAt)
		c.Name, c.CreatedAt = head.Name, c.CreatedAt.UTC()
		return err
	})
	batch.Queue("SELECT name, spec FROM profiles WHERE cluster_id = $1 ORDER BY name", c.ID).Query(c.scanProfiles)
	batch.Queue(selectGenerations, c.ID).Query(c.scanGenerations)
	batch.Queue(selectNodes+"FROM nodes n WHERE cluster_id = $1 AND roles && '{control-plane,etcd}'", c.ID).Query(func(rows pgx.Rows) (err error) {
		c.Members, err = pgx.CollectRows(rows, scanNode)
		return err
	})
	if err := r.send(ctx, &batch); err != nil {
		return nil, err
	}
	slices.SortFunc(c.Members, func(a, b *Node) int { return strings.Compare(a.Name, b.Name) })
	for _, n := range c.Members {
		c.MemberNames = slices.Concat(c.MemberNames, n.Claims(), n.ShortNames)
	}
	if !r.uncommitted {
		r.store.hints.clusters.Store(c.Name, c)
	}
	return c, nil
}

func (c *Cluster) scanProfiles(rows pgx.Rows) error {
	c.Profiles = c.BuiltIns()
	for rows.Next() {
		var name string
		var spec openapi.ProfileSpec
		if err := rows.Scan(&name, &spec); err != nil {
			return err
		}
		p, err := policy.NewProfile(&c.Cluster, name, spec)
		if err != nil {
			return fmt.Errorf("stored profile %q: %v", name, err)
		}
		if i := slices.IndexFunc(c.Profiles, func(builtIn *policy.Profile) bool { return builtIn.Name == name }); i >= 0 {
			c.Profiles[i] = p
		} else {
			c.Profiles = append(c.Profiles, p)
		}
	}
	return rows.Err()
}

// revise runs statements that change what a Cluster holds, and gives the cluster a new revision.
func (tx *Tx) revise(ctx context.Context, batch *pgx.Batch) error {
	tx.uncommitted = true
	batch.Queue("UPDATE clusters SET revision = nextval('revisions') WHERE id = $1", tx.clusterID)
	return tx.send(ctx, batch)
}

// CreateCluster needs the lock of the whole service. The rest of the transaction is about the new cluster.
func (tx *Tx) CreateCluster(ctx context.Context, c policy.Cluster) (err error) {
	tx.uncommitted = true
	tx.clusterID, err = first(ctx, &tx.Reader, pgx.RowTo[int64], "INSERT INTO clusters (name, spec, created_at) VALUES ($1, $2, $3) RETURNING id", c.Name, c, tx.Now)
	return err
}

// UpdateCluster replaces the cluster's own record.
func (tx *Tx) UpdateCluster(ctx context.Context, c policy.Cluster) error {
	var batch pgx.Batch
	batch.Queue("UPDATE clusters SET spec = $2 WHERE id = $1", tx.clusterID, c)
	return tx.revise(ctx, &batch)
}

// DeleteCluster destroys the cluster's keys and all that belongs to it, except the record of what was issued and done.
func (tx *Tx) DeleteCluster(ctx context.Context) error {
	var batch pgx.Batch
	batch.Queue("UPDATE clusters SET deleted_at = $2 WHERE id = $1", tx.clusterID, tx.Now)
	batch.Queue("UPDATE cas SET rotation = NULL WHERE cluster_id = $1", tx.clusterID)
	batch.Queue("UPDATE generations SET state = 'retired', sealed_key = NULL, master_key_id = NULL WHERE ca_id IN (SELECT id FROM cas WHERE cluster_id = $1)", tx.clusterID)
	batch.Queue("DELETE FROM crls WHERE ca_id IN (SELECT id FROM cas WHERE cluster_id = $1)", tx.clusterID)
	batch.Queue("DELETE FROM superseded WHERE cluster_id = $1 AND "+anyKind, tx.clusterID)
	for _, table := range []string{"profiles", "nodes", "node_names", "reports", "leases", "waves", "tokens", "holders", "requests"} {
		batch.Queue("DELETE FROM "+table+" WHERE cluster_id = $1", tx.clusterID)
	}
	return tx.revise(ctx, &batch)
}

// SaveProfile stores a description that policy.NewProfile has accepted.
func (tx *Tx) SaveProfile(ctx context.Context, name string, spec openapi.ProfileSpec) error {
	var batch pgx.Batch
	batch.Queue("INSERT INTO profiles VALUES ($1, $2, $3) ON CONFLICT (cluster_id, name) DO UPDATE SET spec = excluded.spec", tx.clusterID, name, spec)
	return tx.revise(ctx, &batch)
}

// DeleteProfile removes a custom profile, or the changes to a built-in one.
func (tx *Tx) DeleteProfile(ctx context.Context, name string) error {
	var batch pgx.Batch
	batch.Queue("DELETE FROM profiles WHERE cluster_id = $1 AND name = $2", tx.clusterID, name)
	return tx.revise(ctx, &batch)
}
