package store

import (
	"context"
	"time"

	"caserver/internal/ca"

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

// sharesRole says whether node n and the node of lease l have a role in common. A node names its own services, so only
// such a node can hold it up.
const sharesRole = `(SELECT o.roles && n.roles OR o.roles = n.roles FROM nodes o WHERE (o.cluster_id, o.name) = (l.cluster_id, l.node))`

// isMember says whether node n runs the service of lease l.
const isMember = `CASE l.service WHEN 'etcd' THEN 'etcd' = ANY(n.roles) WHEN 'apiserver' THEN 'control-plane' = ANY(n.roles)
	ELSE (SELECT m.health ? l.service FROM reports m WHERE m.node_id = n.id) AND ` + sharesRole + ` END`

// Lease returns the lease or claim of a service that concerns a node, or nil: another's that is granted or live, else the node's own.
func (tx *Tx) Lease(ctx context.Context, service string, node *ca.Node) (*Lease, error) {
	return first(ctx, &tx.Reader, pgx.RowToAddrOfStructByPos[Lease], `
		SELECT node, granted, asked_at FROM leases l, nodes n WHERE l.cluster_id = $1 AND service = $2 AND n.id = $3
			AND (node = n.name OR (granted OR asked_at > $4) AND (service IN ('etcd', 'apiserver') OR `+sharesRole+`))
		ORDER BY node = n.name AND granted DESC, node = n.name, granted DESC`, tx.clusterID, service, node.ID, tx.Now.Add(-ClaimTimeout))
}

// ClaimLease starts a claim, or unless isNew keeps one alive. It returns the other members that have not
// reported the service healthy since the claim started. An etcd member that was revoked counts until it is
// deleted, since etcd counts it in its quorum until it is removed.
func (tx *Tx) ClaimLease(ctx context.Context, service, node string, isNew bool) (unproven []string, err error) {
	return all(ctx, &tx.Reader, pgx.RowTo[string], `
		WITH lapsed AS (
			DELETE FROM leases WHERE cluster_id = $1 AND service = $2 AND node <> $3 AND NOT granted AND asked_at <= $6
		), l AS (
			INSERT INTO leases VALUES ($1, $2, $3, false, clock_timestamp(), $4) ON CONFLICT (cluster_id, service, node)
			DO UPDATE SET granted = false, asked_at = $4, claimed_at = CASE WHEN $5 THEN excluded.claimed_at ELSE leases.claimed_at END
			RETURNING *
		)
		SELECT n.name FROM l, nodes n WHERE n.cluster_id = $1 AND n.name <> $3 AND (NOT n.revoked OR l.service = 'etcd') AND `+isMember+`
			AND NOT EXISTS (SELECT FROM reports r WHERE r.node_id = n.id AND r.received_at >= l.claimed_at AND r.health->l.service = 'true')
		ORDER BY n.name`, tx.clusterID, service, node, tx.Now, isNew, tx.Now.Add(-ClaimTimeout))
}

// GrantLease turns the claim into a lease.
func (tx *Tx) GrantLease(ctx context.Context, service, node string) error {
	_, err := tx.exec(ctx, "UPDATE leases SET granted = true WHERE cluster_id = $1 AND service = $2 AND node = $3", tx.clusterID, service, node)
	return err
}

// ReleaseLease ends the claim or lease.
func (tx *Tx) ReleaseLease(ctx context.Context, service, node string) error {
	_, err := tx.exec(ctx, "DELETE FROM leases WHERE cluster_id = $1 AND service = $2 AND node = $3", tx.clusterID, service, node)
	return err
}
