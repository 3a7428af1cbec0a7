package store

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

// Descendants are the tokens and certificates that were obtained with some credentials, with those that were obtained
// with them in turn. Ended ones are among them, since theirs may live on.
type Descendants struct {
	TokenIDs     []string
	Certificates []Descendant
	// Actors has the names of the credentials among them, as in the audit trail.
	Actors []string
}

// A Descendant is a certificate.
type Descendant struct {
	Serial          pki.Serial
	Profile, Holder string
}

// selectDescendants walks rows of three sorts: a token, which has only its actor; a certificate; and all of a node's
// certificates of one profile, which have no serial. The last stands in where a parent is not known, as for all that
// schema 3 stored, and for a renewal through a Kubernetes that does not say which certificate it saw.
const selectDescendants = `
	WITH RECURSIVE d (actor, serial, cluster_id, profile, holder) AS (
		SELECT 'token:' || id, NULL::bytea, 0::bigint, '' COLLATE "C", '' COLLATE "C" FROM tokens WHERE id = ANY($1)
		UNION
		SELECT '', c.serial, cluster_id, profile, holder FROM unnest($2::bytea[]) s (serial), LATERAL (SELECT * FROM certificates WHERE serial = s.serial OFFSET 0) c
		UNION
		SELECT next.* FROM d, LATERAL (
			SELECT '' COLLATE "C", serial, cluster_id, profile, holder FROM certificates WHERE d.profile = '' AND actor = d.actor
			UNION ALL
			SELECT '', serial, cluster_id, profile, holder FROM requests WHERE d.profile = '' AND decided_by = d.actor COLLATE "default" AND state = 'approved'
			UNION ALL
			SELECT 'token:' || id, NULL, 0, '', '' FROM tokens WHERE d.profile = '' AND created_by = d.actor COLLATE "default"
			UNION ALL
			SELECT '', serial, cluster_id, profile, holder FROM certificates WHERE d.profile = ANY($3) AND parent = d.serial
			UNION ALL
			SELECT 'token:' || id, NULL, 0, '', '' FROM tokens WHERE d.profile = $4 AND parent = d.serial
			UNION ALL
			SELECT d.profile || ':' || d.holder, NULL, d.cluster_id, d.profile, d.holder WHERE d.profile = ANY($3) AND d.serial IS NOT NULL
			UNION ALL
			SELECT '', serial, cluster_id, profile, holder FROM (
				SELECT * FROM certificates WHERE d.profile <> '' AND d.serial IS NULL AND holder = d.holder AND cluster_id = d.cluster_id OFFSET 0) c
			WHERE parent IS NULL AND (actor = d.actor OR d.profile <> $4 AND on_behalf_of = $5 || holder AND class <> $6)
			OFFSET 0
		) next
	)
	SELECT actor, serial, profile, holder FROM d`

// Descendants includes the tokens and certificates that it is given.
func (tx *Tx) Descendants(ctx context.Context, tokenIDs []string, serials []pki.Serial) (found Descendants, err error) {
	var batch pgx.Batch
	// Most of the parts do not run for most rows, which the planner cannot know.
	batch.Queue("SET LOCAL enable_seqscan = off")
	batch.Queue("SET LOCAL jit = off")
	batch.Queue(selectDescendants, list(tokenIDs), bytesOf(serials), []string{ca.NodeProfile, ca.KubeletProfile}, ca.NodeProfile, ca.NodeUserPrefix, ca.ClassNodeClient).Query(func(rows pgx.Rows) error {
		var actor string
		var c Descendant
		_, err := pgx.ForEachRow(rows, []any{&actor, (*[]byte)(&c.Serial), &c.Profile, &c.Holder}, func() error {
			if c.Serial != nil {
				found.Certificates = append(found.Certificates, c)
				return nil
			}
			if id, isToken := strings.CutPrefix(actor, ca.TokenActor("")); isToken {
				found.TokenIDs = append(found.TokenIDs, id)
			}
			found.Actors = append(found.Actors, actor)
			return nil
		})
		return err
	})
	batch.Queue("SET LOCAL enable_seqscan TO DEFAULT")
	err = tx.send(ctx, &batch)
	return found, err
}

// HasObtained reports whether a token, or any of some certificates, has itself obtained a token or a certificate.
func (r *Reader) HasObtained(ctx context.Context, tokenID string, serials []pki.Serial) (bool, error) {
	return first(ctx, r, pgx.RowTo[bool], `
		SELECT EXISTS (SELECT FROM certificates WHERE actor = $1) OR EXISTS (SELECT FROM tokens WHERE created_by = $2)
			OR EXISTS (SELECT FROM unnest($3::bytea[]) s (serial), LATERAL (SELECT FROM certificates WHERE parent = s.serial LIMIT 1) c)`,
		pgx.QueryExecModeCacheDescribe, ca.TokenActor(tokenID), ca.TokenActor(tokenID), bytesOf(serials))
}

// Ancestors names, as actors, a token with the one that made it, and the same for each token behind a certificate.
func (r *Reader) Ancestors(ctx context.Context, tokenID string, serial pki.Serial) ([]string, error) {
	return all(ctx, r, pgx.RowTo[string], `
		WITH RECURSIVE up AS (
			SELECT parent, actor FROM certificates WHERE serial = $2
			UNION
			SELECT c.* FROM up, LATERAL (SELECT parent, actor FROM certificates WHERE serial = up.parent OFFSET 0) c
		), actors AS (SELECT actor FROM up UNION SELECT $1)
		SELECT actor FROM actors
		UNION
		SELECT t.created_by FROM actors, LATERAL (SELECT created_by FROM tokens WHERE id = substr(actor, 7) OFFSET 0) t WHERE actor LIKE 'token:%'`,
		ca.TokenActor(tokenID), []byte(serial))
}

// ClustersWhoseKeyWasRead names those whose present or still trusted service-account key any of some actors has fetched.
// A node's name counts only in the given cluster, or with zero in all.
func (r *Reader) ClustersWhoseKeyWasRead(ctx context.Context, clusterID int64, actors []string) ([]string, error) {
	return all(ctx, r, pgx.RowTo[string], `
		SELECT DISTINCT k.name FROM audit a JOIN clusters k ON k.id = a.cluster_id
		WHERE action = 'service-account.read' AND actor IN (SELECT unnest($2::text[])) AND $1::bigint IN (0, k.id) AND EXISTS (
			SELECT FROM cas JOIN generations g ON g.ca_id = cas.id
			WHERE cas.cluster_id = k.id AND cas.name = $3 AND g.state <> 'retired' AND a.detail = 'generation ' || g.number)
		ORDER BY 1`, clusterID, list(actors), ca.ServiceAccount)
}
