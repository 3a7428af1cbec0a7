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

// AddGeneration stores a sealed generation, creating its CA with the first. It refuses a key that is a holder's or is compromised.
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
	}
	return err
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
