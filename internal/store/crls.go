package store

import (
	"context"
	"crypto/x509"
	"math/big"
	"time"

	"caserver/internal/ca"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// A CRL is a signed revocation list.
type CRL struct {
	// Version is the CA's CRL version that it was built at.
	Version   int64
	Number    int64
	BuiltAt   time.Time
	RefreshAt time.Time
	DER       []byte
}

// CRLVersion returns a value that changes whenever the CA's CRLs must.
func (r *Reader) CRLVersion(ctx context.Context, authority *ca.CA) (int64, error) {
	return first(ctx, r, pgx.RowTo[int64], "SELECT crl_version FROM cas WHERE id = $1", authority.ID)
}

// A CRLState is a CA's present CRL version, and when its combined CRL was last built.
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

// StoredCRL returns the zero value if there is none. It leaves out the DER of one that was built at another version.
func (r *Reader) StoredCRL(ctx context.Context, authority *ca.CA, generation int, version int64) (CRL, error) {
	return first(ctx, r, pgx.RowToStructByPos[CRL], `
		SELECT version, number, built_at, refresh_at, CASE WHEN version = $3 THEN der END
		FROM crls WHERE ca_id = $1 AND generation = $2`, authority.ID, generation, version)
}

// ReplaceCRL stores a CRL in place of the one with a number, which is zero for none. It reports false, and stores
// nothing, if another replica has replaced that one first. So no two CRLs that were served have the same number.
func (s *Store) ReplaceCRL(ctx context.Context, authority *ca.CA, generation int, previous int64, crl *CRL) (replaced bool, err error) {
	var batch pgx.Batch
	batch.Queue(begin)
	batch.Queue("SELECT begin_change('{}')")
	batch.Queue(`
		INSERT INTO crls VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (ca_id, generation)
		DO UPDATE SET version = $3, number = $4, built_at = $5, refresh_at = $6, der = $7 WHERE crls.number = $8`,
		authority.ID, generation, crl.Version, crl.Number, crl.BuiltAt, crl.RefreshAt, crl.DER, previous,
	).Exec(func(tag pgconn.CommandTag) error {
		replaced = tag.RowsAffected() == 1
		return nil
	})
	batch.Queue("COMMIT")
	err = s.send(ctx, &batch)
	return replaced, err
}

// CRLEntries lists the generations' revoked certificates that have not expired at a time.
func (r *Reader) CRLEntries(ctx context.Context, generations []int64, now time.Time) ([]x509.RevocationListEntry, error) {
	var serial []byte
	var entry x509.RevocationListEntry
	fields := []any{&serial, &entry.RevocationTime, &entry.ReasonCode}
	return all(ctx, r, func(row pgx.CollectableRow) (x509.RevocationListEntry, error) {
		err := row.Scan(fields...)
		entry.SerialNumber = new(big.Int).SetBytes(serial)
		return entry, err
	}, "SELECT serial, revoked_at, reason FROM revocations WHERE generation_id = ANY($1) AND not_after >= $2", generations, now)
}
