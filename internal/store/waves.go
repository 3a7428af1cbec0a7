package store

import (
	"context"
	"time"

	"caserver/internal/ca"

	"github.com/jackc/pgx/v5"
)

// A Wave is the set of nodes that were last allowed to restart their kubelets at the same time.
// The zero value stands for a cluster that has had none.
type Wave struct {
	// Size is how many nodes it admits, and Admitted how many it has.
	Size, Admitted int
	OpenedAt       time.Time
	// Holder is the first node that has not released its lease, or "".
	Holder string
	// Holds says whether the node that was asked about is one that has not.
	Holds bool
	// Proven says that one of its kubelets has come back healthy.
	Proven bool
}

// Wave returns a cluster's latest wave, as it concerns one node.
func (r *Reader) Wave(ctx context.Context, c *ca.Cluster, node string) (Wave, error) {
	return first(ctx, r, pgx.RowToStructByPos[Wave], `
		SELECT max(size), count(*), min(granted_at), coalesce((array_agg(node ORDER BY granted_at) FILTER (WHERE state = 'restarting'))[1], ''),
			bool_or(node = $2 AND state = 'restarting'), bool_or(state = 'healthy')
		FROM waves WHERE cluster_id = $1 HAVING count(*) > 0`, c.ID, node)
}

// CountKubelets counts the nodes that run a kubelet and are not revoked.
func (r *Reader) CountKubelets(ctx context.Context, c *ca.Cluster) (int, error) {
	return first(ctx, r, pgx.RowTo[int], "SELECT count(*) FROM nodes WHERE cluster_id = $1 AND NOT revoked AND roles && '{control-plane,worker}'", c.ID)
}

// JoinWave admits a node to the present wave, or with isNew to one that replaces it.
func (tx *Tx) JoinWave(ctx context.Context, node string, size int, isNew bool) error {
	var batch pgx.Batch
	batch.Queue("DELETE FROM waves WHERE cluster_id = $1 AND ($3 OR node = $2)", tx.clusterID, node, isNew)
	batch.Queue("INSERT INTO waves VALUES ($1, $2, $3, $4, 'restarting')", tx.clusterID, node, size, tx.Now)
	return tx.send(ctx, &batch)
}

// LeaveWave ends a node's lease.
func (tx *Tx) LeaveWave(ctx context.Context, node string, healthy bool) error {
	_, err := tx.exec(ctx, "UPDATE waves SET state = CASE WHEN $3 THEN 'healthy' ELSE 'released' END WHERE cluster_id = $1 AND node = $2", tx.clusterID, node, healthy)
	return err
}

// EndWave ends every node's lease.
func (tx *Tx) EndWave(ctx context.Context) error {
	_, err := tx.exec(ctx, "DELETE FROM waves WHERE cluster_id = $1", tx.clusterID)
	return err
}
