package store

import (
	"context"

	"caserver/internal/ca"

	"github.com/jackc/pgx/v5"
)

const selectRequests = "SELECT id, state, actor, on_behalf_of, profile, holder, key_hash, requested, created_at, expires_at, decided_by, denial, serial FROM requests "

func (r *Reader) scanRequest(row pgx.CollectableRow) (*ca.Request, error) {
	q, err := pgx.RowToAddrOfStructByPos[ca.Request](row)
	if err != nil {
		return nil, err
	}
	q.CreatedAt, q.ExpiresAt = q.CreatedAt.UTC(), q.ExpiresAt.UTC()
	if q.State == ca.RequestPending && !q.ExpiresAt.After(r.store.Now()) {
		q.State = ca.RequestExpired
	}
	return q, nil
}

// Request returns nil for an unknown ID.
func (r *Reader) Request(ctx context.Context, c *ca.Cluster, id string) (*ca.Request, error) {
	return first(ctx, r, r.scanRequest, selectRequests+"WHERE id = $1 AND cluster_id = $2", id, c.ID)
}

// SameRequest returns the latest unexpired request by the same requester for the same profile, holder and key, or nil.
func (r *Reader) SameRequest(ctx context.Context, c *ca.Cluster, like *ca.Request) (*ca.Request, error) {
	return first(ctx, r, r.scanRequest, `SELECT * FROM (`+selectRequests+`WHERE key_hash = $1 AND cluster_id + 0 = $2) q
		WHERE (actor, on_behalf_of, profile, holder) = ($3, $4, $5, $6) AND expires_at > $7 ORDER BY created_at DESC LIMIT 1`,
		like.KeyHash, c.ID, like.Actor, like.OnBehalfOf, like.Profile, like.Holder, r.store.Now())
}

// Requests lists the requests in a state, or with "" all, oldest first.
func (r *Reader) Requests(ctx context.Context, c *ca.Cluster, state ca.RequestState, page ca.Page) ([]*ca.Request, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	filter(q, "cluster_id = @cluster", "cluster", c.ID)
	switch state {
	case ca.RequestPending:
		filter(q, "state = 'pending' AND expires_at > @now", "now", r.store.Now())
	case ca.RequestExpired:
		filter(q, "state = 'pending' AND expires_at <= @now", "now", r.store.Now())
	default:
		filter(q, "state = @state", "state", state)
	}
	q.resume(`created_at >= @time AND (created_at, id) > (@time, convert_from(@key, 'UTF8') COLLATE "C")`)
	requests, err := all(ctx, r, r.scanRequest, selectRequests+q.clause()+"ORDER BY created_at, id LIMIT @limit", q.arguments()...)
	requests, cursor := endPage(q, requests, func(q *ca.Request) position { return position{q.CreatedAt, []byte(q.ID)} })
	return requests, cursor, err
}

// AddRequest queues a request, unless its requester already has the most that may wait. It reports whether it did.
func (tx *Tx) AddRequest(ctx context.Context, q *ca.Request, maxPending int) (bool, error) {
	added, err := tx.exec(ctx, `
		INSERT INTO requests (id, cluster_id, state, actor, on_behalf_of, profile, holder, key_hash, requested, created_at, expires_at)
		SELECT $1, $2, 'pending', $3, $4, $5, $6, $7, $8, $9, $10
		WHERE $11 > (SELECT count(*) FROM requests WHERE cluster_id = $2 AND actor = $3 AND on_behalf_of = $4 AND state = 'pending' AND expires_at > $9)`,
		q.ID, tx.clusterID, q.Actor, q.OnBehalfOf, q.Profile, q.Holder, q.KeyHash, q.Requested, q.CreatedAt, q.ExpiresAt, maxPending)
	return added == 1, err
}

// DecideRequest stores a request's state, denial and serial, as decided by the change's actor.
func (tx *Tx) DecideRequest(ctx context.Context, q *ca.Request) error {
	q.DecidedBy = tx.by.Name
	_, err := tx.exec(ctx, "UPDATE requests SET state = $2, decided_by = $3, denial = $4, serial = $5, expires_at = $6 WHERE id = $1",
		q.ID, q.State, q.DecidedBy, q.Denial, []byte(q.Serial), q.ExpiresAt)
	return err
}
