package store

import (
	"context"
	"crypto"
	"crypto/x509"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

// A CA is a named authority, or a cluster's service-account keys.
type CA struct {
	ID   int64
	Name string
	// Generations are in the order of their numbers, which start at 1.
	Generations []*Generation
	// Rotation is the latest one, or nil.
	Rotation *Rotation
}

// A Generation is one key of a CA, with its certificate.
type Generation struct {
	ID          int64
	Cluster, CA string
	Number      int
	State       openapi.GenerationState
	PublicKey   crypto.PublicKey
	KeyHash     pki.KeyHash
	SealedKey   []byte
	MasterKeyID string
	// Chain is the certificate and then its issuers. It is empty while pending, and for a service-account key.
	Chain []*x509.Certificate
	// Cross leads from this generation to its predecessors.
	Cross       []*x509.Certificate
	CSR         []byte
	Compromised bool
	CreatedAt   time.Time
	// Intermediates are what a holder sends after its leaf, expired ones included.
	Intermediates []*x509.Certificate
	// Unsealed is where package signer keeps the open key, so that it is forgotten with this copy of the cluster.
	Unsealed atomic.Value
}

// A Rotation is the state of one change of generation. Its JSON form is what the database stores.
type Rotation struct {
	Mode        openapi.RotationMode `json:"mode"`
	Phase       openapi.Phase        `json:"phase"`
	From        int                  `json:"from"`
	To          int                  `json:"to"`
	Manual      bool                 `json:"manual,omitempty"`
	Compromised bool                 `json:"compromised,omitempty"`
	RolledBack  bool                 `json:"rolled_back,omitempty"`
	// Together marks the rotations of a cluster that started at the same moment, and step together.
	Together   bool      `json:"together,omitempty"`
	Warnings   []string  `json:"warnings,omitempty"`
	StartedAt  time.Time `json:"started_at"`
	PhaseSince time.Time `json:"phase_since"`
}

// Running reports whether there is a rotation that has not ended.
func (r *Rotation) Running() bool {
	return r != nil && r.Phase != openapi.PhaseDone && r.Phase != openapi.PhaseAborted
}

// Generation returns nil for a number that the CA does not have.
func (ca *CA) Generation(number int) *Generation {
	if number < 1 || number > len(ca.Generations) {
		return nil
	}
	return ca.Generations[number-1]
}

// Active returns the generation that signs. There is none until an outside root has signed a new CA's first one.
func (ca *CA) Active() (*Generation, error) {
	for _, g := range ca.Generations {
		if g.State == openapi.GenerationStateActive {
			return g, nil
		}
	}
	return nil, problem.New(problem.CAUnusable, "CA %q waits for its outside root's signature. Hand the certificate back with: caserver ca complete", ca.Name)
}

// Trusted lists the generations in the bundle, the active one first.
func (ca *CA) Trusted() []*Generation {
	var trusted []*Generation
	for _, g := range ca.Generations {
		switch g.State {
		case openapi.GenerationStateActive:
			trusted = slices.Insert(trusted, 0, g)
		case openapi.GenerationStateStaged, openapi.GenerationStateRetiring:
			trusted = append(trusted, g)
		}
	}
	return trusted
}

// Lineage lists the IDs of the generations that have the key of one of the given. A renewal keeps the key,
// so the leaves of all of them stand or fall together.
func (ca *CA) Lineage(of ...*Generation) []int64 {
	ids := []int64{}
	for _, g := range ca.Generations {
		if slices.ContainsFunc(of, func(other *Generation) bool { return other.KeyHash == g.KeyHash }) {
			ids = append(ids, g.ID)
		}
	}
	return ids
}

// Bundle is the PEM of every trusted generation: its certificate, or a service-account key's public half.
func (ca *CA) Bundle() []byte {
	var bundle []byte
	for _, g := range ca.Trusted() {
		if len(g.Chain) > 0 {
			bundle = append(bundle, pki.EncodeChain(g.Chain[:1])...)
		} else {
			der, _ := x509.MarshalPKIXPublicKey(g.PublicKey)
			bundle = append(bundle, pki.Encode("PUBLIC KEY", der)...)
		}
	}
	return bundle
}

// Fingerprint is how a report names the generation. It is empty while pending.
func (g *Generation) Fingerprint() string {
	switch {
	case len(g.Chain) > 0:
		return pki.Fingerprint(g.Chain[0].Raw)
	case len(g.CSR) > 0:
		return ""
	}
	return g.KeyHash.KeyID()
}

const selectGenerations = `
	SELECT a.id, a.name, a.rotation, g.id, g.number, g.state, g.public_key, g.sealed_key, coalesce(g.master_key_id, ''),
		g.chain, g.cross_chain, g.csr, g.compromised, g.created_at
	FROM cas a JOIN generations g ON g.ca_id = a.id WHERE a.cluster_id = $1 ORDER BY a.id, g.number`

func (c *Cluster) scanGenerations(rows pgx.Rows) (err error) {
	for rows.Next() {
		ca, g := &CA{}, &Generation{Cluster: c.Name}
		var publicKey, chain, cross []byte
		if err := rows.Scan(&ca.ID, &ca.Name, &ca.Rotation, &g.ID, &g.Number, &g.State, &publicKey, &g.SealedKey, &g.MasterKeyID,
			&chain, &cross, &g.CSR, &g.Compromised, &g.CreatedAt); err != nil {
			return err
		}
		if g.PublicKey, err = x509.ParsePKIXPublicKey(publicKey); err != nil {
			return err
		}
		if g.Chain, err = x509.ParseCertificates(chain); err != nil {
			return err
		}
		if g.Cross, err = x509.ParseCertificates(cross); err != nil {
			return err
		}
		g.CA, g.KeyHash, g.CreatedAt = ca.Name, pki.HashKey(g.PublicKey), g.CreatedAt.UTC()
		// OpenSSL follows the first issuer that it finds in what was sent, so the way to the old CA comes first.
		g.Intermediates = slices.Concat(g.Cross, slices.DeleteFunc(slices.Clone(g.Chain), pki.IsRoot))
		if g.Number == 1 {
			c.CAs = append(c.CAs, ca)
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

// AddGeneration stores a sealed generation, creating its CA with the first.
func (tx *Tx) AddGeneration(ctx context.Context, g *Generation) error {
	owner, err := tx.Key(ctx, g.KeyHash)
	if err != nil {
		return err
	}
	if owner != nil && (owner.Holder != "" || owner.Compromised) {
		return problem.New(problem.CAInvalid, "the key for CA %q belongs to an issued certificate, or was declared compromised. Use a new key.", g.CA)
	}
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
	return tx.revise(ctx, &batch)
}

// SetChain gives a pending generation its certificates.
func (tx *Tx) SetChain(ctx context.Context, g *Generation, chain, cross []*x509.Certificate) error {
	var batch pgx.Batch
	batch.Queue("UPDATE generations SET chain = $2, cross_chain = $3, csr = '' WHERE id = $1", g.ID, joinDER(chain), joinDER(cross))
	return tx.revise(ctx, &batch)
}

// SaveRotation stores a CA's rotation, which may be nil, with the new states of its generations by number.
// Retiring a generation destroys its key.
func (tx *Tx) SaveRotation(ctx context.Context, ca *CA, r *Rotation, states map[int]openapi.GenerationState) error {
	var batch pgx.Batch
	// The index allows one active generation at any moment, so the one that becomes active goes last.
	for _, active := range []bool{false, true} {
		for number, state := range states {
			if (state == openapi.GenerationStateActive) == active {
				batch.Queue(`
					UPDATE generations SET state = $3, sealed_key = CASE WHEN $3 <> 'retired' THEN sealed_key END,
						master_key_id = CASE WHEN $3 <> 'retired' THEN master_key_id END
					WHERE ca_id = $1 AND number = $2`, ca.ID, number, state)
			}
		}
	}
	if r != nil && r.Compromised {
		from := ca.Generation(r.From)
		batch.Queue("UPDATE generations SET compromised = true WHERE id = ANY($1)", ca.Lineage(from))
		batch.Queue("UPDATE keys SET compromised = true WHERE hash = $1", from.KeyHash[:])
	}
	batch.Queue("UPDATE cas SET rotation = $2, crl_version = nextval('revisions') WHERE id = $1", ca.ID, r)
	return tx.revise(ctx, &batch)
}
