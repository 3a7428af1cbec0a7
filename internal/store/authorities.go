package store

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

const selectGenerations = `
	SELECT a.id, a.name, a.rotation, g.id, g.number, g.state, g.public_key, g.sealed_key, coalesce(g.master_key_id, ''),
		g.chain, g.cross_chain, g.csr, g.compromised, g.created_at
	FROM cas a JOIN generations g ON g.ca_id = a.id WHERE a.cluster_id = $1 ORDER BY a.id, g.number`

func scanGenerations(c *ca.Cluster, rows pgx.Rows) error {
	for rows.Next() {
		authority, g := &ca.CA{}, &ca.Generation{Cluster: c.Name}
		var publicKey, chain, cross []byte
		if err := rows.Scan(&authority.ID, &authority.Name, &authority.Rotation, &g.ID, &g.Number, &g.State, &publicKey, &g.SealedKey, &g.MasterKeyID,
			&chain, &cross, &g.CSR, &g.Compromised, &g.CreatedAt); err != nil {
			return err
		}
		var faults [3]error
		g.PublicKey, faults[0] = x509.ParsePKIXPublicKey(publicKey)
		g.Chain, faults[1] = x509.ParseCertificates(chain)
		g.Cross, faults[2] = x509.ParseCertificates(cross)
		if errors.Join(faults[:]...) != nil {
			return damagedRow(fmt.Sprintf("generation %d of CA %q in cluster %q", g.Number, authority.Name, c.Name))
		}
		g.CA, g.KeyHash, g.CreatedAt = authority.Name, pki.HashKey(g.PublicKey), g.CreatedAt.UTC()
		// OpenSSL follows the first issuer that it finds in what was sent, so the way to the old CA comes first.
		g.Intermediates = slices.Concat(g.Cross, slices.DeleteFunc(slices.Clone(g.Chain), pki.IsRoot))
		if g.Number == 1 {
			c.CAs = append(c.CAs, authority)
		}
		last := c.CAs[len(c.CAs)-1]
		last.Generations = append(last.Generations, g)
	}
	return rows.Err()
}

func joinDER(chain []*x509.Certificate) []byte {
	joined := []byte{}
	for _, certificate := range chain {
		joined = append(joined, certificate.Raw...)
	}
	return joined
}

// AddGeneration stores a sealed generation, creating its CA with the first. It refuses a key that is a holder's or another cluster's, or is compromised.
func (tx *Tx) AddGeneration(ctx context.Context, g *ca.Generation) error {
	publicKey, err := x509.MarshalPKIXPublicKey(g.PublicKey)
	if err != nil {
		return err
	}
	var batch pgx.Batch
	batch.Queue("INSERT INTO keys (hash, cluster, holder) VALUES ($1, '', '') ON CONFLICT DO NOTHING", g.KeyHash[:])
	batch.Queue("INSERT INTO cas (cluster_id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING", tx.clusterID, g.CA)
	batch.Queue(`
		INSERT INTO generations (ca_id, number, state, public_key, sealed_key, master_key_id, chain, cross_chain, csr, created_at)
		SELECT id, $3, $4, $5, $6, $7, $8, $9, $10, $11 FROM cas WHERE cluster_id = $1 AND name = $2`,
		tx.clusterID, g.CA, g.Number, g.State, publicKey, g.SealedKey, g.MasterKeyID, joinDER(g.Chain), joinDER(g.Cross), list(g.CSR), tx.Now)
	if err := tx.revise(ctx, &batch); err != nil {
		return err
	}
	conflict, err := tx.KeyConflict(ctx, g.KeyHash, "", "")
	if conflict != nil {
		return ca.KeyTaken(g.CA)
	} else if err != nil {
		return err
	}
	return tx.takeOverKey(ctx, g, publicKey)
}

// takeOverKey refuses a CA's key that another cluster has or had, unless that is deleted. What a deleted one issued
// and revoked under the key moves to this cluster until it expires, since those certificates verify here too.
func (tx *Tx) takeOverKey(ctx context.Context, g *ca.Generation, publicKey []byte) error {
	const withKey = `SELECT g.id, a.name AS ca, k.id AS cluster_id, k.name AS cluster, k.deleted_at, g.number
		FROM generations g JOIN cas a ON a.id = g.ca_id JOIN clusters k ON k.id = a.cluster_id WHERE g.public_key = $1`
	var rivals []string
	var batch pgx.Batch
	// Two clusters that import one key at the same moment hold different locks, so they meet at this row.
	batch.Queue("SELECT FROM keys WHERE hash = $1 FOR UPDATE", g.KeyHash[:])
	batch.Queue("SELECT ARRAY(SELECT cluster FROM ("+withKey+") g WHERE cluster_id <> $2 AND deleted_at IS NULL)", publicKey, tx.clusterID).
		QueryRow(func(row pgx.Row) error { return row.Scan(&rivals) })
	batch.Queue(`
		WITH with_key AS (`+withKey+`), old AS (SELECT * FROM with_key WHERE deleted_at IS NOT NULL),
		new AS (SELECT * FROM with_key WHERE (cluster_id, ca, number) = ($2, $3, $4)), moved AS (
			UPDATE certificates SET cluster_id = $2, generation_id = (SELECT id FROM new), ca = $3, node_id = NULL
			WHERE EXISTS (SELECT FROM old) AND serial = ANY(ARRAY(
				SELECT serial FROM certificates WHERE not_after > $5 AND cluster_id = ANY(ARRAY(SELECT cluster_id FROM old))
			)) AND generation_id = ANY(ARRAY(SELECT id FROM old))
			RETURNING serial, key_hash
		), revocations_moved AS (
			UPDATE revocations SET cluster_id = $2, generation_id = (SELECT id FROM new), ca = $3, node_id = NULL
			WHERE serial = ANY(ARRAY(SELECT serial FROM moved))
		), keys_moved AS (
			UPDATE keys SET cluster = (SELECT cluster FROM new)
			WHERE hash = ANY(ARRAY(SELECT key_hash FROM moved)) AND cluster IN (SELECT cluster FROM old)
		)
		INSERT INTO revoked_nodes SELECT $2, name FROM revoked_nodes WHERE cluster_id = ANY(ARRAY(SELECT cluster_id FROM old)) ON CONFLICT DO NOTHING`,
		publicKey, tx.clusterID, g.CA, g.Number, tx.Now)
	if err := tx.send(ctx, &batch); err != nil || len(rivals) == 0 {
		return err
	}
	return ca.KeyOfLiveCluster(g.CA, rivals[0])
}

// SetChain gives a pending generation its certificates.
func (tx *Tx) SetChain(ctx context.Context, g *ca.Generation, chain, cross []*x509.Certificate) error {
	var batch pgx.Batch
	batch.Queue("UPDATE generations SET chain = $2, cross_chain = $3, csr = '' WHERE id = $1", g.ID, joinDER(chain), joinDER(cross))
	return tx.revise(ctx, &batch)
}

// SaveRotation stores a CA's rotation, which may be nil, with the new states of its generations by number.
// Retiring a generation destroys its key.
func (tx *Tx) SaveRotation(ctx context.Context, authority *ca.CA, r *ca.Rotation, states map[int]ca.GenerationState) error {
	var batch pgx.Batch
	// The index allows one active generation at any moment, so the one that becomes active goes last.
	for _, active := range []bool{false, true} {
		for number, state := range states {
			if (state == ca.GenerationActive) == active {
				batch.Queue(`
					UPDATE generations SET state = $3, sealed_key = CASE WHEN $3 <> 'retired' THEN sealed_key END,
						master_key_id = CASE WHEN $3 <> 'retired' THEN master_key_id END
					WHERE ca_id = $1 AND number = $2`, authority.ID, number, state)
			}
		}
	}
	if r != nil && r.Compromised {
		from := authority.Generation(r.From)
		batch.Queue("UPDATE generations SET compromised = true WHERE id = ANY($1)", authority.Lineage(from))
		batch.Queue("UPDATE keys SET compromised = true WHERE hash = $1", from.KeyHash[:])
	}
	batch.Queue("UPDATE cas SET rotation = $2, crl_version = nextval('revisions') WHERE id = $1", authority.ID, r)
	return tx.revise(ctx, &batch)
}
