package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// ClaimTimeout is how long a claim on a lease lasts without being repeated. A granted lease never lapses.
const ClaimTimeout = 30 * time.Second

// A Lease is the right to restart a service, or the claim to it.
type Lease struct {
	Node    string
	Granted bool
	AskedAt time.Time
}

// isMember says whether node n runs the service of lease l.
const isMember = `CASE l.service WHEN 'etcd' THEN 'etcd' = ANY(n.roles) WHEN 'apiserver' THEN 'control-plane' = ANY(n.roles)
	ELSE (SELECT m.health ? l.service FROM reports m WHERE m.node_id = n.id) END`

// Lease returns nil if nobody holds or claims the service's lease.
func (tx *Tx) Lease(ctx context.Context, service string) (*Lease, error) {
	return first(ctx, &tx.Reader, pgx.RowToAddrOfStructByPos[Lease], "SELECT node, granted, asked_at FROM leases WHERE cluster_id = $1 AND service = $2", tx.clusterID, service)
}

// ClaimLease starts a claim, or unless isNew keeps one alive. It returns the other members that have not
// reported the service healthy since the claim started. An etcd member that was revoked counts until it is
// deleted, since etcd counts it in its quorum until it is removed.
func (tx *Tx) ClaimLease(ctx context.Context, service, node string, isNew bool) (unproven []string, err error) {
	return all(ctx, &tx.Reader, pgx.RowTo[string], `
		WITH l AS (
			INSERT INTO leases VALUES ($1, $2, $3, false, clock_timestamp(), $4) ON CONFLICT (cluster_id, service)
			DO UPDATE SET node = $3, granted = false, asked_at = $4, claimed_at = CASE WHEN $5 THEN excluded.claimed_at ELSE leases.claimed_at END
			RETURNING *
		)
		SELECT n.name FROM l, nodes n WHERE n.cluster_id = $1 AND n.name <> $3 AND (NOT n.revoked OR l.service = 'etcd') AND `+isMember+`
			AND NOT EXISTS (SELECT FROM reports r WHERE r.node_id = n.id AND r.received_at >= l.claimed_at AND r.health->l.service = 'true')
		ORDER BY n.name`, tx.clusterID, service, node, tx.Now, isNew)
}

// GrantLease turns the claim into a lease.
func (tx *Tx) GrantLease(ctx context.Context, service string) error {
	_, err := tx.exec(ctx, "UPDATE leases SET granted = true WHERE cluster_id = $1 AND service = $2", tx.clusterID, service)
	return err
}

// ReleaseLease ends the claim or lease.
func (tx *Tx) ReleaseLease(ctx context.Context, service string) error {
	_, err := tx.exec(ctx, "DELETE FROM leases WHERE cluster_id = $1 AND service = $2", tx.clusterID, service)
	return err
}
