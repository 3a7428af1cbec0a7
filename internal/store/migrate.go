package store

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"

	"github.com/golang-migrate/migrate/v4"
	"github.com/golang-migrate/migrate/v4/database"
	"github.com/golang-migrate/migrate/v4/source/iofs"
	"github.com/jackc/pgx/v5"

	"caserver/migrations"
)

// schemaVersion is the number of the last migration. They are numbered from 1 without gaps.
var schemaVersion = sync.OnceValue(func() uint {
	files, _ := fs.Glob(migrations.Files, "*.up.sql")
	return uint(len(files))
})

// migrate applies all pending migrations in one transaction, so a kill leaves the schema as it was.
// Replicas that start together wait for each other.
func (s *Store) migrate(ctx context.Context) error {
	var version int
	var oldestReader uint
	err := pgx.BeginTxFunc(ctx, s.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		target, err := lockSchema(ctx, tx)
		if err != nil {
			return err
		}
		version = target.version
		if err := target.upTo(schemaVersion()); err != nil {
			return err
		}
		return tx.QueryRow(ctx, "SELECT oldest_reader FROM schema_compatibility").Scan(&oldestReader)
	})
	if err != nil {
		return fmt.Errorf("cannot migrate the database, which is unchanged: %s", cause(err))
	}
	return checkReadable(uint(version), oldestReader)
}

func checkReadable(version, oldestReader uint) error {
	if oldestReader > schemaVersion() {
		return fmt.Errorf("the database has schema %d, which this caserver (schema %d) cannot use; run the newer release", version, schemaVersion())
	}
	return nil
}

// migrationTarget is a golang-migrate driver over one transaction. The stock driver commits each step and holds
// a session lock, so it is left dirty by a kill, and fails behind a pooler in transaction mode.
type migrationTarget struct {
	ctx     context.Context
	tx      pgx.Tx
	version int
}

// schemaLock is the key of the advisory lock that a migration or restore holds.
const schemaLock = "1667330919, 0"

// lockSchema waits until no other transaction migrates or restores.
func lockSchema(ctx context.Context, tx pgx.Tx) (*migrationTarget, error) {
	_, err := tx.Exec(ctx, noTimeouts+`; SELECT pg_advisory_xact_lock(`+schemaLock+`);
		CREATE TABLE IF NOT EXISTS schema_migrations (version bigint NOT NULL)`)
	if err != nil {
		return nil, err
	}
	m := &migrationTarget{ctx: ctx, tx: tx}
	return m, tx.QueryRow(ctx, "SELECT coalesce(max(version), $1) FROM schema_migrations", database.NilVersion).Scan(&m.version)
}

// upTo leaves a later schema as it is.
func (m *migrationTarget) upTo(version uint) error {
	if m.version >= int(version) {
		return nil
	}
	source, err := iofs.New(migrations.Files, ".")
	if err != nil {
		return err
	}
	runner, err := migrate.NewWithInstance("embedded", source, "postgres", m)
	if err != nil {
		return err
	}
	return runner.Migrate(version)
}

func (m *migrationTarget) Run(migration io.Reader) error {
	sql, err := io.ReadAll(migration)
	if err == nil {
		_, err = m.tx.Exec(m.ctx, string(sql))
	}
	return err
}

// SetVersion is called with dirty set before a migration runs, and without it afterwards.
func (m *migrationTarget) SetVersion(version int, dirty bool) error {
	if convert := conversions[version]; convert != nil && !dirty {
		if err := convert(m.ctx, m.tx); err != nil {
			return err
		}
	}
	m.version = version
	_, err := m.tx.Exec(m.ctx, "WITH old AS (DELETE FROM schema_migrations) INSERT INTO schema_migrations VALUES ($1)", version)
	return err
}

func (m *migrationTarget) Version() (int, bool, error)          { return m.version, false, nil }
func (m *migrationTarget) Lock() error                          { return nil }
func (m *migrationTarget) Unlock() error                        { return nil }
func (m *migrationTarget) Close() error                         { return nil }
func (m *migrationTarget) Drop() error                          { return errors.ErrUnsupported }
func (m *migrationTarget) Open(string) (database.Driver, error) { return nil, errors.ErrUnsupported }
