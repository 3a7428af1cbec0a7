package store

import (
	"context"
	"time"

	"caserver/internal/ca"

	"github.com/jackc/pgx/v5"
)

const selectTokens = `
	SELECT t.id, t.secret_hash, t.role, coalesce(t.cluster_id, 0), coalesce(t.node_id, 0), coalesce(k.name, ''), coalesce(n.name, ''),
		t.scope, t.created_by, t.created_at, t.expires_at, t.revoked_at IS NOT NULL, coalesce(k.revision, 0),
		coalesce((SELECT true FROM single_uses u WHERE u.id = 'token:' || t.id || '/node/' || n.name), false)
	FROM tokens t
	LEFT JOIN LATERAL (SELECT name, revision FROM clusters WHERE id = t.cluster_id LIMIT 1) k ON true
	LEFT JOIN LATERAL (SELECT name FROM nodes WHERE id = t.node_id LIMIT 1) n ON true `

func scanToken(row pgx.CollectableRow) (*ca.Token, error) {
	t := &ca.Token{}
	var expiresAt *time.Time
	err := row.Scan(&t.ID, &t.SecretHash, &t.Role, &t.ClusterID, &t.NodeID, &t.Cluster, &t.Node, &t.Scope, &t.CreatedBy, &t.CreatedAt, &expiresAt,
		&t.Revoked, &t.ClusterRevision, &t.Enrolled)
	t.CreatedAt, t.ExpiresAt = t.CreatedAt.UTC(), utc(expiresAt)
	return t, err
}

// Token returns nil for one that never was.
func (r *Reader) Token(ctx context.Context, id string) (*ca.Token, error) {
	return first(ctx, r, scanToken, selectTokens+"WHERE t.id = $1", id)
}

// Tokens lists the tokens that still work, newest first. A zero cluster or role matches any.
func (r *Reader) Tokens(ctx context.Context, clusterID int64, role ca.Role, page ca.Page) ([]*ca.Token, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	filter(q, "t.revoked_at IS NULL AND (t.expires_at IS NULL OR t.expires_at > @now)", "now", r.store.Now())
	filter(q, "t.cluster_id = @cluster", "cluster", clusterID)
	filter(q, "t.role = @role", "role", role)
	q.resume(`t.created_at <= @time AND (t.created_at, t.id) < (@time, convert_from(@key, 'UTF8') COLLATE "C")`)
	tokens, err := all(ctx, r, scanToken, selectTokens+q.clause()+"ORDER BY t.created_at DESC, t.id DESC LIMIT @limit", q.arguments()...)
	tokens, cursor := endPage(q, tokens, func(t *ca.Token) position { return position{t.CreatedAt, []byte(t.ID)} })
	return tokens, cursor, err
}

// CreateToken stores a new token.
func (tx *Tx) CreateToken(ctx context.Context, t *ca.Token) error {
	_, err := tx.exec(ctx, "INSERT INTO tokens VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
		t.ID, t.SecretHash, t.Role, orNull(t.ClusterID), orNull(t.NodeID), t.Scope, t.CreatedBy, t.CreatedAt, orNull(t.ExpiresAt), []byte(t.Parent))
	return err
}

// ExtendToken moves a token's expiry.
func (tx *Tx) ExtendToken(ctx context.Context, id string, expiresAt time.Time) error {
	_, err := tx.exec(ctx, "UPDATE tokens SET expires_at = $2 WHERE id = $1", id, expiresAt)
	return err
}

// RevokeTokens ends those of some tokens that still work, records that with a cause, and returns their IDs.
func (tx *Tx) RevokeTokens(ctx context.Context, ids []string, cause string) ([]string, error) {
	return all(ctx, &tx.Reader, pgx.RowTo[string], `
		WITH ended AS (
			UPDATE tokens SET revoked_at = $2 WHERE id = ANY($1) AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > $2) RETURNING *
		), recorded AS (
			INSERT INTO audit (at, cluster_id, actor, source, action, target, detail)
			SELECT $2, cluster_id, $3, $4, 'token.revoke', id,
				concat_ws(', ', 'role ' || role, 'node ' || (SELECT name FROM nodes WHERE id = node_id), 'description ' || (scope->>'description'), nullif($5, ''))
			FROM ended
		)
		SELECT id FROM ended ORDER BY created_at, id`, list(ids), tx.Now, tx.by.Name, tx.by.Source, cause)
}

// NodeTokens lists the cluster's tokens of a role, or with "" of any, that are bound to some nodes, or with none named to any node.
func (tx *Tx) NodeTokens(ctx context.Context, role ca.Role, nodes ...string) ([]string, error) {
	condition, args := "true", []any{tx.clusterID, role}
	if len(nodes) > 0 {
		condition, args = "n.name = ANY($3)", append(args, nodes)
	}
	return all(ctx, &tx.Reader, pgx.RowTo[string], `
		SELECT t.id FROM nodes n JOIN tokens t ON t.node_id = n.id
		WHERE n.cluster_id = $1 AND $2 IN ('', t.role) AND t.revoked_at IS NULL AND `+condition, args...)
}

// RevokeSignerTokens revokes the kube-signer tokens that some nodes made for themselves, or with none named, all of them.
func (tx *Tx) RevokeSignerTokens(ctx context.Context, cause string, nodes ...string) ([]string, error) {
	ids, err := tx.NodeTokens(ctx, ca.RoleKubeSigner, nodes...)
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	return tx.RevokeTokens(ctx, ids, cause)
}

// OtherEnrolmentTokens lists all that a node ever had, but the one that an actor names.
func (r *Reader) OtherEnrolmentTokens(ctx context.Context, nodeID int64, actor string) ([]string, error) {
	return all(ctx, r, pgx.RowTo[string], "SELECT id FROM tokens WHERE node_id = $1 AND role = $2 AND 'token:' || id <> $3", nodeID, ca.RoleEnroll, actor)
}

// TokensMadeBy lists the tokens that a token made.
func (r *Reader) TokensMadeBy(ctx context.Context, id string) ([]string, error) {
	return all(ctx, r, pgx.RowTo[string], "SELECT id FROM tokens WHERE created_by = $1", ca.TokenActor(id))
}

// ForgetProfile takes a profile's name out of the cluster's tokens, and denies the requests that wait for it.
// It returns the tokens that are left with no profile.
func (tx *Tx) ForgetProfile(ctx context.Context, name string) (emptied []string, err error) {
	return all(ctx, &tx.Reader, pgx.RowTo[string], `
		WITH narrowed AS (
			UPDATE tokens SET scope = jsonb_set(scope, '{profiles}', (scope->'profiles') - $2::text)
			WHERE cluster_id = $1 AND scope->'profiles' ? $2 RETURNING id, scope
		), denied AS (
			UPDATE requests SET state = 'denied', decided_by = $3, denial = 'the profile was deleted'
			WHERE cluster_id = $1 AND state = 'pending' AND profile = $2 AND expires_at > $4
		)
		SELECT id FROM narrowed WHERE scope->'profiles' = '[]'`, tx.clusterID, name, tx.by.Name, tx.Now)
}
