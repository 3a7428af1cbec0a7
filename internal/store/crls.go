package store

import (
	"context"
	"crypto/x509"
	"math/big"
	"time"

	"github.com/jackc/pgx/v5"
)

// A CRL is a signed revocation list.
type CRL struct {
	// Version is the CA's list version that it was built at.
	Version   int64
	Number    int64
	BuiltAt   time.Time
	RefreshAt time.Time
	DER       []byte
}

// CRLVersion returns a value that changes whenever the CA's lists must.
func (r *Reader) CRLVersion(ctx context.Context, ca *CA) (int64, error) {
	return first(ctx, r, pgx.RowTo[int64], "SELECT crl_version FROM cas WHERE id = $1", ca.ID)
}

// A CRLState is a CA's present list version, and when its combined list was last built.
type CRLState struct {
	Version int64
	BuiltAt time.Time
}

// CRLStates returns the state of every CA by ID.
func (r *Reader) CRLStates(ctx context.Context) (map[int64]CRLState, error) {
	states := map[int64]CRLState{}
	_, err := all(ctx, r, func(row pgx.CollectableRow) (id int64, err error) {
		var version int64
		var builtAt *time.Time
		err = row.Scan(&id, &version, &builtAt)
		states[id] = CRLState{version, utc(builtAt)}
		return id, err
	}, "SELECT a.id, a.crl_version, l.built_at FROM cas a LEFT JOIN crls l ON l.ca_id = a.id AND l.generation = 0")
	return states, err
}

// UpdateCRL returns a CA's stored list, after having build replace it if it is out of date. Replicas take turns,
// so one builds and the others read. Signing and revoking go on meanwhile; the version is read before the entries,
// so a list holds at least what its version promises. Build gets the previous list's number.
func (s *Store) UpdateCRL(ctx context.Context, ca *CA, generation int, build func(tx *Tx, previous int64) (*CRL, error)) (crl *CRL, err error) {
	var opening pgx.Batch
	opening.Queue(begin)
	opening.Queue("SELECT begin_change('{}'), pg_advisory_xact_lock(1667330918, $1)", ca.ID)
	err = s.transact(ctx, Service, &opening, func(tx *Tx) error {
		version, err := tx.CRLVersion(ctx, ca)
		if err != nil {
			return err
		}
		stored, err := first(ctx, &tx.Reader, pgx.RowToStructByPos[CRL], `
			SELECT version, number, built_at, refresh_at, CASE WHEN version = $3 AND built_at <= $4::timestamptz + '1 minute' AND refresh_at > $4 THEN der END
			FROM crls WHERE ca_id = $1 AND generation = $2`, ca.ID, generation, version, tx.Now)
		if crl = &stored; err != nil || stored.DER != nil {
			return err
		}
		if crl, err = build(tx, stored.Number); err != nil {
			return err
		}
		crl.Version = version
		_, err = tx.exec(ctx, `
			INSERT INTO crls VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (ca_id, generation)
			DO UPDATE SET version = $3, number = $4, built_at = $5, refresh_at = $6, der = $7`,
			ca.ID, generation, crl.Version, crl.Number, crl.BuiltAt, crl.RefreshAt, crl.DER)
		return err
	})
	return crl, err
}

// CRLEntries lists the generations' revoked certificates that have not expired.
func (tx *Tx) CRLEntries(ctx context.Context, generations []int64) ([]x509.RevocationListEntry, error) {
	var serial []byte
	var entry x509.RevocationListEntry
	fields := []any{&serial, &entry.RevocationTime, &entry.ReasonCode}
	return all(ctx, &tx.Reader, func(row pgx.CollectableRow) (x509.RevocationListEntry, error) {
		err := row.Scan(fields...)
		entry.SerialNumber = new(big.Int).SetBytes(serial)
		return entry, err
	}, "SELECT serial, revoked_at, reason FROM revocations WHERE generation_id = ANY($1) AND not_after >= $2", generations, tx.Now)
}
