package store

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/pki"
	"caserver/openapi"
)

// A Certificate is the record of one that was issued or imported.
type Certificate struct {
	Serial                          pki.Serial
	ClusterID, GenerationID, NodeID int64
	Cluster, CA, Profile, Holder    string
	KeyHash                         pki.KeyHash
	NotBefore, NotAfter, IssuedAt   time.Time
	By                              Actor
	OnBehalfOf                      string
	Class                           openapi.Class
	Imported                        bool
	DER                             []byte

	// Names are written for searching, and not read back.
	Names []string

	// The rest is only read.
	Generation int
	Newest     bool
	RevokedAt  time.Time
	Reason     pki.Reason
}

// State says what the certificate is at a time.
func (c *Certificate) State(now time.Time) openapi.CertificateState {
	switch {
	case !c.RevokedAt.IsZero():
		return openapi.CertificateStateRevoked
	case !c.NotAfter.After(now):
		return openapi.CertificateStateExpired
	case c.Newest:
		return openapi.CertificateStateCurrent
	}
	return openapi.CertificateStateSuperseded
}

// isNewest and isRevoked are conditions on certificate c. As subqueries they cost one index probe a row.
const (
	isNewest  = "coalesce((SELECT o.serial = c.serial FROM holders o WHERE (o.cluster_id, o.holder, o.profile) = (c.cluster_id, c.holder, c.profile)), false)"
	isRevoked = "coalesce((SELECT true FROM revocations x WHERE x.serial = c.serial), false)"
)

// selectCertificates reads the certificates that a query for rows of that table finds, but not those of deleted clusters.
func selectCertificates(source string) string {
	return `
		SELECT c.serial, c.cluster_id, c.generation_id, coalesce(c.node_id, 0), k.name, c.ca, c.profile, c.holder, c.key_hash,
			c.not_before, c.not_after, c.issued_at, c.actor, c.source, c.on_behalf_of, c.class, c.imported, c.der,
			(SELECT number FROM generations WHERE id = c.generation_id), ` + isNewest + `, v.revoked_at, coalesce(v.reason, 0)
		FROM (` + source + `) c
		JOIN LATERAL (SELECT name FROM clusters WHERE id = c.cluster_id AND deleted_at IS NULL LIMIT 1) k ON true
		LEFT JOIN LATERAL (SELECT * FROM revocations WHERE serial = c.serial LIMIT 1) v ON true `
}

func scanCertificate(row pgx.CollectableRow) (*Certificate, error) {
	c := &Certificate{}
	var keyHash []byte
	var revokedAt *time.Time
	err := row.Scan((*[]byte)(&c.Serial), &c.ClusterID, &c.GenerationID, &c.NodeID, &c.Cluster, &c.CA, &c.Profile, &c.Holder, &keyHash,
		&c.NotBefore, &c.NotAfter, &c.IssuedAt, &c.By.Name, &c.By.Source, &c.OnBehalfOf, &c.Class, &c.Imported, &c.DER,
		&c.Generation, &c.Newest, &revokedAt, (*int)(&c.Reason))
	copy(c.KeyHash[:], keyHash)
	c.NotBefore, c.NotAfter, c.IssuedAt, c.RevokedAt = c.NotBefore.UTC(), c.NotAfter.UTC(), c.IssuedAt.UTC(), utc(revokedAt)
	return c, err
}

func (r *Reader) certificateWhere(ctx context.Context, condition string, args ...any) (*Certificate, error) {
	return first(ctx, r, scanCertificate, selectCertificates("SELECT * FROM certificates WHERE "+condition), args...)
}

// Certificate returns nil for an unknown serial.
func (r *Reader) Certificate(ctx context.Context, serial pki.Serial) (*Certificate, error) {
	return r.certificateWhere(ctx, "serial = $1", []byte(serial))
}

// Claimed returns the certificate that used a claim up, or nil.
func (r *Reader) Claimed(ctx context.Context, claim string) (*Certificate, error) {
	return r.certificateWhere(ctx, "serial = (SELECT serial FROM claims WHERE claim = $1)", claim)
}

// HasClaim reports whether any claim of the node starts with prefix.
func (r *Reader) HasClaim(ctx context.Context, n *Node, prefix string) (bool, error) {
	return first(ctx, r, pgx.RowTo[bool], "SELECT true FROM claims WHERE node_id = $1 AND starts_with(claim, $2) LIMIT 1", n.ID, prefix)
}

// Latest returns a holder's last certificate of a profile in any state, or nil. One with the given SHA-256
// fingerprint takes precedence.
func (r *Reader) Latest(ctx context.Context, c *Cluster, holder, profile string, fingerprint []byte) (*Certificate, error) {
	return r.certificateWhere(ctx, `serial = (
		SELECT serial FROM certificates WHERE (holder, cluster_id, profile) = ($2, $1, $3)
		ORDER BY sha256(der) = $4 DESC, issued_at DESC LIMIT 1)`, c.ID, holder, profile, list(fingerprint))
}

// HoldsValid reports whether a holder has any certificate of a profile that is neither revoked nor expired.
func (r *Reader) HoldsValid(ctx context.Context, c *Cluster, holder, profile string) (bool, error) {
	return first(ctx, r, pgx.RowTo[bool], `SELECT true FROM certificates c
		WHERE (holder, cluster_id, profile) = ($2, $1, $3) AND not_after > $4 AND NOT `+isRevoked+` LIMIT 1`, c.ID, holder, profile, r.store.Now())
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

// ImportCertificate records a node's certificate that was issued elsewhere, and reports whether it was new.
// It does not displace one that the holder already has, and its key stays with whoever had it first.
// A record left by a deleted cluster moves to this one.
func (tx *Tx) ImportCertificate(ctx context.Context, c *Certificate) (bool, error) {
	return first(ctx, &tx.Reader, pgx.RowTo[bool], `
		WITH c AS (
			INSERT INTO certificates AS o (issued_at, not_before, not_after, cluster_id, generation_id, node_id, imported, serial, ca, profile,
				holder, key_hash, names, actor, on_behalf_of, source, class, der, kind)
			VALUES ($1, $2, $3, $4, $5, $6, true, $7, $8, $9, $10, $11, $12, $13, '', $14, '', $15, kind_of($8, $9))
			ON CONFLICT (serial) DO UPDATE SET cluster_id = $4, generation_id = $5, node_id = $6, holder = $10, imported = true,
				ca = $8, profile = $9, kind = kind_of($8, $9)
			WHERE o.der = $15 AND (SELECT deleted_at IS NOT NULL FROM clusters WHERE id = o.cluster_id)
			RETURNING *
		), new_key AS (
			INSERT INTO keys (hash, cluster, holder) SELECT key_hash, $16, holder FROM c ON CONFLICT DO NOTHING
		), moved AS (
			UPDATE revocations v SET cluster_id = $4, generation_id = $5, node_id = $6, holder = $10, ca = $8, profile = $9, kind = c.kind
			FROM c WHERE v.serial = c.serial
		), new_holder AS (
			INSERT INTO holders (cluster_id, generation_id, not_before, not_after, due_at, node_id, holder, ca, profile, kind, serial)
			SELECT cluster_id, generation_id, not_before, not_after, due_at(profile, not_before, not_after), node_id, holder, ca, profile, kind, serial
			FROM c WHERE NOT `+isRevoked+` ON CONFLICT DO NOTHING RETURNING serial
		), older AS (
			INSERT INTO superseded (not_after, cluster_id, ca, profile, kind, holder, serial)
			SELECT not_after, cluster_id, ca, profile, kind, holder, serial FROM c WHERE NOT `+isRevoked+` AND NOT EXISTS (TABLE new_holder)
		), new_names AS (
			INSERT INTO search_names (cluster_id, name, ca, profile, holder)
			SELECT cluster_id, search_name(unnest(names)), ca, profile, holder FROM c ON CONFLICT DO NOTHING
		)
		SELECT true FROM c`,
		tx.Now, c.NotBefore, c.NotAfter, tx.clusterID, c.GenerationID, c.NodeID, []byte(c.Serial), c.CA, c.Profile,
		c.Holder, c.KeyHash[:], list(c.Names), tx.by.Name, tx.by.Source, c.DER, c.Cluster)
}

// A Credential is what decides whether a node's certificate authenticates it.
type Credential struct {
	DER             []byte
	ClusterID       int64
	ClusterRevision int64
	Cluster         string
	Node, Profile   string
	NotAfter        time.Time
	Revoked         bool
	// Retired says that no trusted generation has the issuing key.
	Retired     bool
	Compromised bool
}

// Credential returns nil unless the service itself issued that serial to a node that still exists.
func (r *Reader) Credential(ctx context.Context, serial pki.Serial) (*Credential, error) {
	return first(ctx, r, pgx.RowToAddrOfStructByPos[Credential], `
		SELECT c.der, k.id, k.revision, k.name, c.holder, c.profile, c.not_after, `+isRevoked+`,
			g.state = 'retired' AND NOT EXISTS (SELECT FROM generations o WHERE o.ca_id = g.ca_id AND o.public_key = g.public_key AND o.state IN ('active', 'retiring')),
			g.compromised
		FROM certificates c, LATERAL (SELECT * FROM clusters WHERE id = c.cluster_id LIMIT 1) k,
			LATERAL (SELECT * FROM generations WHERE id = c.generation_id LIMIT 1) g
		WHERE c.serial = $1 AND NOT c.imported AND (SELECT true FROM nodes WHERE id = c.node_id)`, []byte(serial))
}

// A Remembered is a node's certificate that was a good credential at one revision of its cluster. A query that
// takes one confirms it, which saves the round trip of reading the Credential. The zero value needs no confirming.
type Remembered struct {
	Serial          pki.Serial
	ClusterRevision int64
}

// confirmed is the condition that the Remembered in two parameters, from the given one on, is good in a cluster.
func confirmed(cluster string, parameter int) string {
	return fmt.Sprintf(`($%[2]d::bytea IS NULL OR (SELECT revision FROM clusters WHERE id = %[1]s) = $%[3]d
		AND NOT EXISTS (SELECT FROM revocations WHERE serial = $%[2]d))`, cluster, parameter, parameter+1)
}
