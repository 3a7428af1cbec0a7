package store

import (
	"context"
	"crypto/x509"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

// ReplicaTimeout is how long a replica counts as running after it last announced itself.
const ReplicaTimeout = 30 * time.Second

const selectMasterKeyIDs = "SELECT DISTINCT master_key_id FROM generations WHERE master_key_id IS NOT NULL ORDER BY 1"

// MasterKeyIDs lists the master keys that stored keys are sealed under. A database that holds a CA has exactly one.
func (r *Reader) MasterKeyIDs(ctx context.Context) ([]string, error) {
	return all(ctx, r, pgx.RowTo[string], selectMasterKeyIDs)
}

// Reseal has seal replace every stored key that is not under the given master key, and returns their number.
// It needs the lock of the whole service.
func (tx *Tx) Reseal(ctx context.Context, masterKeyID string, seal func(*ca.Generation) error) (int, error) {
	generations, err := all(ctx, &tx.Reader, scanSealed, `
		SELECT g.id, c.name, a.name, g.number, g.public_key, g.sealed_key, g.master_key_id
		FROM generations g JOIN cas a ON a.id = g.ca_id JOIN clusters c ON c.id = a.cluster_id WHERE g.master_key_id <> $1`, masterKeyID)
	if err != nil || len(generations) == 0 {
		return 0, err
	}
	var batch pgx.Batch
	for _, g := range generations {
		if err := seal(g); err != nil {
			return 0, err
		}
		batch.Queue("UPDATE generations SET sealed_key = $2, master_key_id = $3 WHERE id = $1", g.ID, g.SealedKey, g.MasterKeyID)
	}
	tx.uncommitted = true
	batch.Queue("UPDATE clusters SET revision = nextval('revisions')")
	return len(generations), tx.send(ctx, &batch)
}

func scanSealed(row pgx.CollectableRow) (_ *ca.Generation, err error) {
	g := &ca.Generation{}
	var publicKey []byte
	if err := row.Scan(&g.ID, &g.Cluster, &g.CA, &g.Number, &publicKey, &g.SealedKey, &g.MasterKeyID); err != nil {
		return nil, err
	}
	if g.PublicKey, err = x509.ParsePKIXPublicKey(publicKey); err != nil {
		return nil, damagedRow(fmt.Sprintf("generation %d of CA %q in cluster %q", g.Number, g.CA, g.Cluster))
	}
	g.KeyHash = pki.HashKey(g.PublicKey)
	return g, nil
}

// A Replica is a running process of the service, and the master keys in its file.
type Replica struct {
	Name         string
	MasterKeyIDs []string
}

// Announce says that a replica runs.
func (s *Store) Announce(ctx context.Context, r Replica) error {
	_, err := s.exec(ctx, `
		WITH gone AS (DELETE FROM replicas WHERE seen_at < now() - interval '1 day' AND name <> $1)
		INSERT INTO replicas VALUES ($1, $2, now()) ON CONFLICT (name) DO UPDATE SET master_key_ids = $2, seen_at = now()`, r.Name, list(r.MasterKeyIDs))
	return err
}

// RemoveReplica says that a replica has stopped.
func (s *Store) RemoveReplica(ctx context.Context, name string) error {
	_, err := s.exec(ctx, "DELETE FROM replicas WHERE name = $1", name)
	return err
}

// Replicas lists those that run.
func (r *Reader) Replicas(ctx context.Context) ([]Replica, error) {
	return all(ctx, r, pgx.RowToStructByPos[Replica], "SELECT name, master_key_ids FROM replicas WHERE seen_at > now() - $1::interval ORDER BY name", ReplicaTimeout)
}
