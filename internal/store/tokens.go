package store

import (
	"context"
	"time"

	"caserver/internal/ca"

	"github.com/jackc/pgx/v5"
)

const selectTokens = `
	SELECT t.id, t.secret_hash, t.role, coalesce(t.cluster_id, 0), coalesce(t.node_id, 0),
		coalesce((SELECT name FROM clusters WHERE id = t.cluster_id), ''), coalesce((SELECT name FROM nodes WHERE id = t.node_id), ''),
		t.scope, t.created_by, t.created_at, t.expires_at FROM tokens t `

func scanToken(row pgx.CollectableRow) (*ca.Token, error) {
	t := &ca.Token{}
	var expiresAt *time.Time
	err := row.Scan(&t.ID, &t.SecretHash, &t.Role, &t.ClusterID, &t.NodeID, &t.Cluster, &t.Node, &t.Scope, &t.CreatedBy, &t.CreatedAt, &expiresAt)
	t.CreatedAt, t.ExpiresAt = t.CreatedAt.UTC(), utc(expiresAt)
	return t, err
}

// Token returns nil for one that never was or is revoked.
func (r *Reader) Token(ctx context.Context, id string) (*ca.Token, error) {
	return first(ctx, r, scanToken, selectTokens+"WHERE t.id = $1", id)
}

// Tokens lists unexpired tokens, newest first. A zero cluster or role matches any.
func (r *Reader) Tokens(ctx context.Context, clusterID int64, role ca.Role, page ca.Page) ([]*ca.Token, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	filter(q, "(t.expires_at IS NULL OR t.expires_at > @now)", "now", r.store.Now())
	filter(q, "t.cluster_id = @cluster", "cluster", clusterID)
	filter(q, "t.role = @role", "role", role)
	q.resume(`t.created_at <= @time AND (t.created_at, t.id) < (@time, convert_from(@key, 'UTF8') COLLATE "C")`)
	tokens, err := all(ctx, r, scanToken, selectTokens+q.clause()+"ORDER BY t.created_at DESC, t.id DESC LIMIT @limit", q.arguments()...)
	tokens, cursor := endPage(q, tokens, func(t *ca.Token) position { return position{t.CreatedAt, []byte(t.ID)} })
	return tokens, cursor, err
}

// CreateToken stores a new token.
func (tx *Tx) CreateToken(ctx context.Context, t *ca.Token) error {
	_, err := tx.exec(ctx, "INSERT INTO tokens VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
		t.ID, t.SecretHash, t.Role, orNull(t.ClusterID), orNull(t.NodeID), t.Scope, t.CreatedBy, t.CreatedAt, orNull(t.ExpiresAt))
	return err
}

// ExtendToken moves a token's expiry.
func (tx *Tx) ExtendToken(ctx context.Context, id string, expiresAt time.Time) error {
	_, err := tx.exec(ctx, "UPDATE tokens SET expires_at = $2 WHERE id = $1", id, expiresAt)
	return err
}

// DeleteToken revokes a token.
func (tx *Tx) DeleteToken(ctx context.Context, id string) error {
	_, err := tx.exec(ctx, "DELETE FROM tokens WHERE id = $1", id)
	return err
}

// DeleteSignerTokens revokes the kube-signer tokens that some nodes made for themselves, or with none named, all of them.
func (tx *Tx) DeleteSignerTokens(ctx context.Context, nodes ...string) error {
	type token struct{ ID, Node string }
	condition, args := "true", []any{tx.clusterID, ca.RoleKubeSigner}
	if len(nodes) > 0 {
		condition, args = "n.name = ANY($3)", append(args, nodes)
	}
	deleted, err := all(ctx, &tx.Reader, pgx.RowToStructByPos[token], `
		DELETE FROM tokens t USING nodes n WHERE n.cluster_id = $1 AND t.node_id = n.id AND t.role = $2 AND `+condition+`
		RETURNING t.id, n.name`, args...)
	for _, t := range deleted {
		tx.Record("token.revoke", t.ID, "role %s, node %s", ca.RoleKubeSigner, t.Node)
	}
	return err
}
