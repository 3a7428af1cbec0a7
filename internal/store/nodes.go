package store

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/openapi"
)

// A Node is a node's record at one revision. The members of a Cluster are shared; change a copy.
type Node struct {
	policy.Node
	// ID is zero until the node is saved.
	ID       int64
	Revision int64
	Renewal  openapi.Renewal
	CutOff   bool
	Imported bool
	// BootstrapAllowedAt is when an operator let a Kubernetes bootstrap token take the node's name.
	BootstrapAllowedAt time.Time
	CreatedAt          time.Time
}

const selectNodes = "SELECT n.id, n.revision, n.name, n.roles, n.dns_names, n.short_names, n.ips, n.renewal, n.cut_off, n.imported, n.bootstrap_allowed_at, n.created_at "

func scanNode(row pgx.CollectableRow) (*Node, error) { return scanNodeAnd(row) }

func scanNodeAnd(row pgx.CollectableRow, more ...any) (*Node, error) {
	n := &Node{}
	var ips []string
	var allowedAt *time.Time
	err := row.Scan(append([]any{&n.ID, &n.Revision, &n.Name, &n.Roles, &n.DNSNames, &n.ShortNames, &ips, &n.Renewal, &n.CutOff, &n.Imported, &allowedAt, &n.CreatedAt}, more...)...)
	if err != nil {
		return nil, err
	}
	n.BootstrapAllowedAt, n.CreatedAt = utc(allowedAt), n.CreatedAt.UTC()
	for _, text := range ips {
		ip, err := netip.ParseAddr(text)
		if err != nil {
			return nil, err
		}
		n.IPs = append(n.IPs, ip)
	}
	return n, nil
}

// NoNode is the refusal for a name that no node of the cluster has.
func NoNode(c *Cluster, name string) error {
	return problem.New(problem.NotFound, "cluster %q has no node %q. Check the name, or register the node with its roles and addresses first.", c.Name, name)
}

// CheckAdmitted refuses the result of a search for a node if that is nil or was cut off.
func CheckAdmitted(c *Cluster, name string, n *Node) error {
	switch {
	case n == nil:
		return NoNode(c, name)
	case n.CutOff:
		return problem.New(problem.NodeCutOff, "node %q was cut off. If it is safe again, an operator lets it back with: caserver node readmit %s --cluster %s", name, name, c.Name)
	}
	return nil
}

// Node returns nil if the cluster has no node of that name.
func (r *Reader) Node(ctx context.Context, c *Cluster, name string) (*Node, error) {
	n, err := first(ctx, r, scanNode, selectNodes+"FROM nodes n WHERE cluster_id = $1 AND name = $2", c.ID, name)
	if err == nil && !r.uncommitted {
		r.store.hints.noteNode(c, name, n)
	}
	return n, err
}

// ChangeNode is Change for a node that must exist.
func (s *Store) ChangeNode(ctx context.Context, by Actor, cluster, node string, change func(*Tx, *Cluster, *Node) error) error {
	return s.Change(ctx, by, cluster, func(tx *Tx, c *Cluster) error {
		n, err := tx.Node(ctx, c, node)
		if err != nil {
			return err
		}
		if n == nil {
			return NoNode(c, node)
		}
		return change(tx, c, n)
	})
}

// A nameOwner is the node that has a name or address.
type nameOwner struct {
	Name         string
	Short        bool
	NodeID       int64
	Node         string
	ControlPlane bool
}

// owners hides the length of the list in a subquery, or Postgres would plan anew for each call.
func (r *Reader) owners(ctx context.Context, c *Cluster, names []string) ([]nameOwner, error) {
	return all(ctx, r, pgx.RowToStructByPos[nameOwner], `
		SELECT w.name, o.short, o.id, o.node, o.control_plane FROM unnest((SELECT $2::text[])) w (name), LATERAL (
			SELECT m.short, n.id, n.name AS node, 'control-plane' = ANY(n.roles) AS control_plane
			FROM node_names m JOIN nodes n ON n.id = m.node_id WHERE m.cluster_id = $1 AND m.name = w.name COLLATE "C" LIMIT 1) o`, c.ID, names)
}

// PlaceNode sets the node's short names, and refuses a name or address that another node has.
// A short form that another node has counts as well, unless displace is set.
func (r *Reader) PlaceNode(ctx context.Context, c *Cluster, n *Node, displace bool) error {
	_, err := r.place(ctx, c, n, displace)
	return err
}

func (r *Reader) place(ctx context.Context, c *Cluster, n *Node, displace bool) (displaced []nameOwner, err error) {
	if err := c.CheckNode(&n.Node); err != nil {
		return nil, err
	}
	claims := n.Claims()
	n.ShortNames = n.WantedShortNames(&c.Cluster)
	owners, err := r.owners(ctx, c, slices.Concat(claims, n.ShortNames))
	if err != nil {
		return nil, err
	}
	for _, owner := range owners {
		switch {
		case owner.NodeID == n.ID:
		case !slices.Contains(claims, owner.Name):
			n.ShortNames = slices.DeleteFunc(n.ShortNames, func(name string) bool { return name == owner.Name })
		case owner.Short && displace:
			displaced = append(displaced, owner)
		default:
			return nil, problem.New(problem.NameTaken, "%q belongs to node %q of cluster %q, and a name or address has one owner. Correct it, or take it from that node first.", owner.Name, owner.Node, c.Name)
		}
	}
	return displaced, nil
}

func (tx *Tx) dropShortNames(batch *pgx.Batch, owners []nameOwner) {
	for _, owner := range owners {
		batch.Queue("DELETE FROM node_names WHERE cluster_id = $1 AND name = $2", tx.clusterID, owner.Name)
		batch.Queue("UPDATE nodes SET short_names = array_remove(short_names, $2), revision = nextval('revisions') WHERE id = $1", owner.NodeID, owner.Name)
		tx.Record("node.update", owner.Node, "loses the short name %s, which is now another's full name", owner.Name)
	}
}

// ReserveNames makes sure that only control-plane nodes have the given names of the API server, or one that a
// wildcard among them covers.
func (tx *Tx) ReserveNames(ctx context.Context, c *Cluster, names []string) error {
	var covered []string
	if slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, "*.") }) {
		var err error
		covered, err = all(ctx, &tx.Reader, pgx.RowTo[string], `
			SELECT name FROM node_names WHERE cluster_id = $1 AND regexp_replace(name, '^[^.]*', '*') = ANY($2) ORDER BY name`, c.ID, names)
		if err != nil {
			return err
		}
	}
	owners, err := tx.owners(ctx, c, slices.Concat(names, covered))
	if err != nil {
		return err
	}
	owners = slices.DeleteFunc(owners, func(o nameOwner) bool { return o.ControlPlane })
	if i := slices.IndexFunc(owners, func(o nameOwner) bool { return !o.Short }); i >= 0 {
		return problem.New(problem.NameTaken, "%q belongs to node %q, which is not a control-plane node, so it cannot be a name of the API server. Take it from that node first.", owners[i].Name, owners[i].Node)
	}
	if len(owners) == 0 {
		return nil
	}
	var batch pgx.Batch
	tx.dropShortNames(&batch, owners)
	return tx.revise(ctx, &batch)
}

// SaveNode places and stores a new or changed node, and updates n to what is stored. A name that is spelt out
// wins over another node's short form.
func (tx *Tx) SaveNode(ctx context.Context, c *Cluster, n *Node) error {
	displaced, err := tx.place(ctx, c, n, true)
	if err != nil {
		return err
	}
	var batch pgx.Batch
	tx.dropShortNames(&batch, displaced)
	if n.ID != 0 {
		batch.Queue(releaseNames, c.ID, n.ID)
	}
	batch.Queue(`
		WITH saved AS (
			INSERT INTO nodes (cluster_id, name, roles, dns_names, short_names, ips, renewal, cut_off, imported, bootstrap_allowed_at, created_at)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
			ON CONFLICT (cluster_id, name) DO UPDATE SET roles = $3, dns_names = $4, short_names = $5, ips = $6, renewal = $7,
				cut_off = $8, imported = $9, bootstrap_allowed_at = $10, revision = excluded.revision
			RETURNING *
		), named AS (
			INSERT INTO node_names SELECT cluster_id, one, id, one = ANY(short_names) FROM saved, unnest(dns_names || short_names || ips) one
		)
		SELECT id, revision, created_at FROM saved`,
		c.ID, n.Name, list(n.Roles), n.DNSNames, list(n.ShortNames), policy.Texts(n.IPs), n.Renewal, n.CutOff, n.Imported, orNull(n.BootstrapAllowedAt), tx.Now,
	).QueryRow(func(row pgx.Row) error {
		err := row.Scan(&n.ID, &n.Revision, &n.CreatedAt)
		n.CreatedAt = n.CreatedAt.UTC()
		return err
	})
	return tx.sendNodeChange(ctx, c, n, &batch, len(displaced) > 0)
}

// sendNodeChange revises the cluster only where its members may have changed, so that workers come and go
// without disturbing the signing for others.
func (tx *Tx) sendNodeChange(ctx context.Context, c *Cluster, n *Node, batch *pgx.Batch, others bool) error {
	if others || n.IsMember() || slices.ContainsFunc(c.Members, func(m *Node) bool { return m.ID == n.ID }) {
		return tx.revise(ctx, batch)
	}
	tx.uncommitted = true
	return tx.send(ctx, batch)
}

const releaseNames = "DELETE FROM node_names WHERE cluster_id = $1 AND name = ANY((SELECT dns_names || short_names || ips FROM nodes WHERE id = $2)::text[])"

// DeleteNode removes a node that was cut off, and frees its names.
func (tx *Tx) DeleteNode(ctx context.Context, c *Cluster, n *Node) error {
	var batch pgx.Batch
	batch.Queue(releaseNames, c.ID, n.ID)
	batch.Queue("DELETE FROM claims WHERE node_id = $1", n.ID)
	batch.Queue("DELETE FROM nodes WHERE id = $1", n.ID)
	return tx.sendNodeChange(ctx, c, n, &batch, false)
}
