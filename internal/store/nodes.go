package store

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

const selectNodes = "SELECT n.id, n.revision, n.name, n.roles, n.dns_names, n.short_names, n.ips, n.renewal, n.revoked, n.imported, n.outdated, n.bootstrap_allowed_at, n.created_at "

func scanNode(row pgx.CollectableRow) (*ca.Node, error) { return scanNodeAnd(row) }

func scanNodeAnd(row pgx.CollectableRow, more ...any) (*ca.Node, error) {
	n := &ca.Node{}
	var ips []string
	var allowedAt *time.Time
	err := row.Scan(append([]any{&n.ID, &n.Revision, &n.Name, &n.Roles, &n.DNSNames, &n.ShortNames, &ips, &n.Renewal, &n.Revoked, &n.Imported, &n.Outdated, &allowedAt, &n.CreatedAt}, more...)...)
	if err != nil {
		return nil, err
	}
	n.BootstrapAllowedAt, n.CreatedAt = utc(allowedAt), n.CreatedAt.UTC()
	for _, text := range ips {
		ip, err := netip.ParseAddr(text)
		if err != nil {
			return nil, damagedRow(fmt.Sprintf("an address of node %q", n.Name))
		}
		n.IPs = append(n.IPs, ip)
	}
	return n, nil
}

// Node returns nil if the cluster has no node of that name.
func (r *Reader) Node(ctx context.Context, c *ca.Cluster, name string) (*ca.Node, error) {
	n, err := first(ctx, r, scanNode, selectNodes+"FROM nodes n WHERE cluster_id = $1 AND name = $2", c.ID, name)
	if err == nil && !r.uncommitted {
		r.store.cache.setNode(c, name, n)
	}
	return n, err
}

// ChangeNode is Change for a node that must exist.
func (s *Store) ChangeNode(ctx context.Context, by ca.Actor, cluster, node string, change func(*Tx, *ca.Cluster, *ca.Node) error) error {
	return s.Change(ctx, by, cluster, func(tx *Tx, c *ca.Cluster) error {
		n, err := tx.Node(ctx, c, node)
		if err != nil {
			return err
		}
		if n == nil {
			return c.NoNode(node)
		}
		return change(tx, c, n)
	})
}

// NameOwners finds the nodes that have some names or addresses, or one that a wildcard among them covers.
func (r *Reader) NameOwners(ctx context.Context, c *ca.Cluster, names []string) ([]ca.NameOwner, error) {
	if slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, "*.") }) {
		covered, err := all(ctx, r, pgx.RowTo[string], `
			SELECT name FROM node_names WHERE cluster_id = $1 AND regexp_replace(name, '^[^.]*', '*') = ANY($2) ORDER BY name`, c.ID, names)
		if err != nil {
			return nil, err
		}
		names = slices.Concat(names, covered)
	}
	// The subquery hides the length of the list, or Postgres would plan anew for each call.
	return all(ctx, r, pgx.RowToStructByPos[ca.NameOwner], `
		SELECT w.name, o.short, o.id, o.node, o.control_plane FROM unnest((SELECT $2::text[])) w (name), LATERAL (
			SELECT m.short, n.id, n.name AS node, 'control-plane' = ANY(n.roles) AS control_plane
			FROM node_names m JOIN nodes n ON n.id = m.node_id WHERE m.cluster_id = $1 AND m.name = w.name COLLATE "C" LIMIT 1) o`, c.ID, names)
}

// DropShortNames takes short names from their owners.
func (tx *Tx) DropShortNames(ctx context.Context, owners []ca.NameOwner) error {
	if len(owners) == 0 {
		return nil
	}
	var batch pgx.Batch
	for _, owner := range owners {
		batch.Queue("DELETE FROM node_names WHERE cluster_id = $1 AND name = $2", tx.clusterID, owner.Name)
		batch.Queue("UPDATE nodes SET short_names = array_remove(short_names, $2), revision = nextval('revisions') WHERE id = $1", owner.NodeID, owner.Name)
		tx.Record("node.update", owner.Node, "loses the short name %s, which is now another's full name", owner.Name)
	}
	return tx.revise(ctx, &batch)
}

const nextNodeID = "nextval(pg_get_serial_sequence('nodes', 'id'))"

// NewNodeID returns an ID for a node that is to be saved in the commit of its first certificate.
func (s *Store) NewNodeID(ctx context.Context) (int64, error) {
	return first(ctx, &s.Reader, pgx.RowTo[int64], "SELECT "+nextNodeID)
}

// SaveNode stores a new or changed node, whose names no other may have, and updates n to what is stored.
func (tx *Tx) SaveNode(ctx context.Context, c *ca.Cluster, n *ca.Node) error {
	var batch pgx.Batch
	if n.Revision != 0 {
		batch.Queue(releaseNames, c.ID, n.ID)
	}
	batch.Queue(`
		WITH saved AS (
			INSERT INTO nodes (cluster_id, name, roles, dns_names, short_names, ips, renewal, revoked, imported, bootstrap_allowed_at, created_at, id)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, coalesce($12, `+nextNodeID+`))
			ON CONFLICT (cluster_id, name) DO UPDATE SET roles = $3, dns_names = $4, short_names = $5, ips = $6, renewal = $7,
				revoked = $8, imported = $9, bootstrap_allowed_at = $10, revision = excluded.revision
			RETURNING *
		), named AS (
			INSERT INTO node_names SELECT cluster_id, one, id, one = ANY(short_names) FROM saved, unnest(dns_names || short_names || ips) one
		)
		SELECT id, revision, created_at FROM saved`,
		c.ID, n.Name, list(n.Roles), n.DNSNames, list(n.ShortNames), pki.Texts(n.IPs), n.Renewal, n.Revoked, n.Imported,
		orNull(n.BootstrapAllowedAt), tx.Now, orNull(n.ID),
	).QueryRow(func(row pgx.Row) error {
		err := row.Scan(&n.ID, &n.Revision, &n.CreatedAt)
		n.CreatedAt = n.CreatedAt.UTC()
		return err
	})
	return tx.sendNodeChange(ctx, c, n, &batch)
}

// sendNodeChange revises the cluster only where its members may have changed, so that workers come and go
// without disturbing the signing for others.
func (tx *Tx) sendNodeChange(ctx context.Context, c *ca.Cluster, n *ca.Node, batch *pgx.Batch) error {
	if n.IsMember() || slices.ContainsFunc(c.Members, func(m *ca.Node) bool { return m.ID == n.ID }) {
		return tx.revise(ctx, batch)
	}
	tx.uncommitted = true
	return tx.send(ctx, batch)
}

const releaseNames = "DELETE FROM node_names WHERE cluster_id = $1 AND name = ANY((SELECT dns_names || short_names || ips FROM nodes WHERE id = $2)::text[])"

// DeleteNode removes a node that was revoked, and frees its names.
func (tx *Tx) DeleteNode(ctx context.Context, c *ca.Cluster, n *ca.Node) error {
	var batch pgx.Batch
	batch.Queue(releaseNames, c.ID, n.ID)
	batch.Queue("DELETE FROM single_uses WHERE node_id = $1", n.ID)
	batch.Queue("DELETE FROM nodes WHERE id = $1", n.ID)
	return tx.sendNodeChange(ctx, c, n, &batch)
}

// SetOutdated stores whether a node is outdated. Only signing reads that, so the cluster keeps its revision.
func (tx *Tx) SetOutdated(ctx context.Context, n *ca.Node, outdated bool) error {
	tx.uncommitted = true
	_, err := tx.exec(ctx, "UPDATE nodes SET outdated = $2, revision = nextval('revisions') WHERE id = $1 AND outdated <> $2", n.ID, outdated)
	return err
}

// WasRevoked reports whether a node of that name was ever revoked or deleted.
func (r *Reader) WasRevoked(ctx context.Context, c *ca.Cluster, name string) (bool, error) {
	return first(ctx, r, pgx.RowTo[bool], "SELECT true FROM revoked_nodes WHERE cluster_id = $1 AND name = $2", c.ID, name)
}

// OutdatedNodes names the nodes that are marked as outdated, by cluster.
func (r *Reader) OutdatedNodes(ctx context.Context) (map[string][]string, error) {
	type row struct {
		Cluster string
		Nodes   []string
	}
	rows, err := all(ctx, r, pgx.RowToStructByPos[row], "SELECT k.name, array_agg(n.name) FROM nodes n JOIN clusters k ON k.id = n.cluster_id WHERE outdated GROUP BY 1")
	outdated := map[string][]string{}
	for _, row := range rows {
		outdated[row.Cluster] = row.Nodes
	}
	return outdated, err
}

// HoldersWithoutRole names the nodes that hold a profile's certificate, and have none of some roles.
func (tx *Tx) HoldersWithoutRole(ctx context.Context, profile string, roles []string) ([]string, error) {
	return all(ctx, &tx.Reader, pgx.RowTo[string], `
		SELECT name FROM nodes n WHERE cluster_id = $1 AND NOT roles && $3
			AND (SELECT true FROM certificates WHERE (holder, profile, cluster_id) = (n.name, $2, $1) AND not_after > $4 LIMIT 1)`,
		tx.clusterID, profile, roles, tx.Now)
}
