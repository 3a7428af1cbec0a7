package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

// isNewest and isRevoked are conditions on certificate c. As subqueries they cost one index probe a row.
const (
	isNewest  = "coalesce((SELECT o.serial = c.serial FROM holders o WHERE (o.cluster_id, o.holder, o.profile) = (c.cluster_id, c.holder, c.profile)), false)"
	isRevoked = "coalesce((SELECT true FROM revocations x WHERE x.serial = c.serial), false)"
)

// selectCertificates reads the certificates that a query for rows of that table finds, but not those of deleted clusters.
func selectCertificates(source string) string {
	return `
		SELECT c.serial, c.cluster_id, c.generation_id, coalesce(c.node_id, 0), k.name, c.ca, c.profile, c.holder, c.key_hash,
			c.not_before, c.not_after, c.issued_at, c.actor, c.source, c.on_behalf_of, c.class, c.imported, c.parent, c.der,
			(SELECT number FROM generations WHERE id = c.generation_id), ` + isNewest + `, v.revoked_at, coalesce(v.reason, 0)
		FROM (` + source + `) c
		JOIN LATERAL (SELECT name FROM clusters WHERE id = c.cluster_id AND deleted_at IS NULL LIMIT 1) k ON true
		LEFT JOIN LATERAL (SELECT * FROM revocations WHERE serial = c.serial LIMIT 1) v ON true `
}

func scanCertificate(row pgx.CollectableRow) (*ca.Certificate, error) {
	c := &ca.Certificate{}
	var keyHash []byte
	var revokedAt *time.Time
	err := row.Scan((*[]byte)(&c.Serial), &c.ClusterID, &c.GenerationID, &c.NodeID, &c.Cluster, &c.CA, &c.Profile, &c.Holder, &keyHash,
		&c.NotBefore, &c.NotAfter, &c.IssuedAt, &c.By.Name, &c.By.Source, &c.OnBehalfOf, &c.Class, &c.Imported, (*[]byte)(&c.Parent), &c.DER,
		&c.Generation, &c.Newest, &revokedAt, (*int)(&c.Reason))
	copy(c.KeyHash[:], keyHash)
	c.NotBefore, c.NotAfter, c.IssuedAt, c.RevokedAt = c.NotBefore.UTC(), c.NotAfter.UTC(), c.IssuedAt.UTC(), utc(revokedAt)
	return c, err
}

func (r *Reader) certificateWhere(ctx context.Context, condition string, args ...any) (*ca.Certificate, error) {
	return first(ctx, r, scanCertificate, selectCertificates("SELECT * FROM certificates WHERE "+condition), args...)
}

// Certificate returns nil for an unknown serial.
func (r *Reader) Certificate(ctx context.Context, serial pki.Serial) (*ca.Certificate, error) {
	return r.certificateWhere(ctx, "serial = $1", []byte(serial))
}

// UsedBy returns the certificate that used up a single use, or nil.
func (r *Reader) UsedBy(ctx context.Context, singleUse string) (*ca.Certificate, error) {
	return r.certificateWhere(ctx, "serial = (SELECT serial FROM single_uses WHERE id = $1)", singleUse)
}

// HasUsed reports whether the node has used up any single use that starts with prefix.
func (r *Reader) HasUsed(ctx context.Context, n *ca.Node, prefix string) (bool, error) {
	return first(ctx, r, pgx.RowTo[bool], "SELECT true FROM single_uses WHERE node_id = $1 AND starts_with(id, $2) LIMIT 1", n.ID, prefix)
}

// Latest returns a holder's last certificate of a profile in any state, or nil. One with the given SHA-256
// fingerprint takes precedence.
func (r *Reader) Latest(ctx context.Context, c *ca.Cluster, holder, profile string, fingerprint []byte) (*ca.Certificate, error) {
	return r.certificateWhere(ctx, `serial = (
		SELECT serial FROM certificates WHERE (holder, cluster_id, profile) = ($2, $1, $3)
		ORDER BY sha256(der) = $4 DESC, issued_at DESC LIMIT 1)`, c.ID, holder, profile, list(fingerprint))
}

// Holdings sum up a node's certificates that have not expired.
type Holdings struct {
	// Valid says that one is not revoked, and RevokedKubelet that a kubelet's is, for any reason but being superseded.
	Valid, RevokedKubelet bool
}

// Holdings looks at every profile but that of people, who may be named like a node.
func (r *Reader) Holdings(ctx context.Context, c *ca.Cluster, node string) (Holdings, error) {
	const held = "SELECT FROM certificates c WHERE holder = $2 AND cluster_id = $1 AND not_after > $3 AND "
	return first(ctx, r, pgx.RowToStructByPos[Holdings], "SELECT EXISTS ("+held+"profile <> $4 AND NOT "+isRevoked+"), EXISTS ("+held+"profile = $5 AND (SELECT reason <> $6 FROM revocations WHERE serial = c.serial))",
		c.ID, node, r.store.Now(), ca.UserProfile, ca.KubeletProfile, int(pki.Superseded))
}

// A Held is a node's certificate that is neither revoked nor expired.
type Held struct {
	Serial  pki.Serial
	Profile string
	// Names are its CN and SANs, in lower case.
	Names []string
	InUse bool
}

// HeldBy lists a node's valid certificates.
func (r *Reader) HeldBy(ctx context.Context, c *ca.Cluster, n *ca.Node) ([]Held, error) {
	return all(ctx, r, pgx.RowToStructByPos[Held], `
		SELECT serial, profile, names,
			coalesce((SELECT c.serial = coalesce(o.lagging, o.serial) FROM holders o WHERE (o.cluster_id, o.holder, o.profile) = (c.cluster_id, c.holder, c.profile)), false)
		FROM (SELECT * FROM certificates WHERE holder = $2 AND cluster_id = $1 OFFSET 0) c WHERE node_id = $3 AND not_after > $4 AND NOT `+isRevoked,
		c.ID, n.Name, n.ID, r.store.Now())
}

// A KeyOwner is who a key belongs to. A CA's key has no cluster or holder.
type KeyOwner struct {
	Cluster, Holder string
	Compromised     bool
}

// Key returns nil for a key that was never used.
func (r *Reader) Key(ctx context.Context, hash pki.KeyHash) (*KeyOwner, error) {
	return first(ctx, r, pgx.RowToAddrOfStructByPos[KeyOwner], "SELECT cluster, holder, compromised FROM keys WHERE hash = $1", hash[:])
}

// KeyConflict returns nil if a cluster's holder may use the key. A CA asks with an empty cluster and holder.
func (r *Reader) KeyConflict(ctx context.Context, hash pki.KeyHash, cluster, holder string) (*ca.KeyConflict, error) {
	return first(ctx, r, pgx.RowToAddrOfStructByPos[ca.KeyConflict], "SELECT * FROM key_conflict($1, $2, $3)", hash[:], cluster, holder)
}

// ImportCertificate records a node's certificate that was issued elsewhere, and reports whether it was new.
// It does not displace one that the holder already has, and its key stays with whoever had it first.
// A record left by a deleted cluster moves to this one.
func (tx *Tx) ImportCertificate(ctx context.Context, c *ca.Certificate) (added bool, err error) {
	var batch pgx.Batch
	batch.Queue(`
		WITH c AS (
			INSERT INTO certificates AS o (issued_at, not_before, not_after, cluster_id, generation_id, node_id, imported, serial, ca, profile,
				holder, key_hash, names, actor, on_behalf_of, source, class, der)
			VALUES ($1, $2, $3, $4, $5, $6, true, $7, $8, $9, $10, $11, $12, $13, '', $14, '', $15)
			ON CONFLICT (serial) DO UPDATE SET cluster_id = $4, generation_id = $5, node_id = $6, holder = $10, imported = true, ca = $8, profile = $9
			WHERE o.der = $15 AND (o.cluster_id = $4 AND o.node_id IS NULL AND o.holder = $10 OR (SELECT deleted_at IS NOT NULL FROM clusters WHERE id = o.cluster_id))
			RETURNING *
		), new_key AS (
			INSERT INTO keys (hash, cluster, holder) SELECT key_hash, $16, holder FROM c ON CONFLICT DO NOTHING
		), moved AS (
			UPDATE revocations v SET cluster_id = $4, generation_id = $5, node_id = $6, holder = $10, ca = $8, profile = $9
			FROM c WHERE v.serial = c.serial
		)
		SELECT EXISTS (TABLE c)`,
		tx.Now, c.NotBefore, c.NotAfter, tx.clusterID, c.GenerationID, c.NodeID, []byte(c.Serial), c.CA, c.Profile,
		c.Holder, c.KeyHash[:], list(c.Names), tx.by.Name, tx.by.Source, c.DER, c.Cluster,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&added) })
	holdersAfterImport(&batch, tx.clusterID, c.Serial)
	err = tx.send(ctx, &batch)
	return added, err
}

// ClientCertificate returns nil unless the service itself issued that serial to a node that still exists.
func (r *Reader) ClientCertificate(ctx context.Context, serial pki.Serial) (*ca.ClientCertificate, error) {
	return first(ctx, r, pgx.RowToAddrOfStructByPos[ca.ClientCertificate], `
		SELECT c.der, k.id, k.revision, k.name, c.holder, c.profile, c.not_after, `+isRevoked+`,
			g.state = 'retired' AND NOT EXISTS (SELECT FROM generations o WHERE o.ca_id = g.ca_id AND o.public_key = g.public_key AND o.state IN ('active', 'retiring')),
			g.compromised
		FROM certificates c, LATERAL (SELECT * FROM clusters WHERE id = c.cluster_id LIMIT 1) k,
			LATERAL (SELECT * FROM generations WHERE id = c.generation_id LIMIT 1) g
		WHERE c.serial = $1 AND NOT c.imported AND (SELECT true FROM nodes WHERE id = c.node_id)`, []byte(serial))
}
