package store

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/problem"
)

// ErrOccupied is the refusal to restore over anything.
var ErrOccupied = problem.New(problem.Conflict, "the database already holds a CA, and a restore never overwrites one")

// A Source delivers the rows of a snapshot.
type Source interface {
	// Next returns the rows of the manifest's next table.
	Next() (io.Reader, error)
	// Finish fails unless the snapshot was whole.
	Finish() error
}

// Restorable fails for a snapshot that only a later release can read.
func (m *Manifest) Restorable() error {
	if m.Schema > schemaVersion() {
		return fmt.Errorf("the backup has schema %d, which this caserver (schema %d) cannot read; restore it with the newer release", m.Schema, schemaVersion())
	}
	return nil
}

// Restore fills an empty database in one transaction, so any failure leaves it empty. It loads the rows into the
// schema that they came from, and then migrates them like those of any old database.
func Restore(ctx context.Context, url string, m *Manifest, source Source, now time.Time) error {
	conn, err := dial(ctx, url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	committing := false
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		target, err := prepareRestore(ctx, tx, m)
		if err != nil {
			return err
		}
		if err := load(ctx, tx, m, source); err != nil {
			return err
		}
		if err := target.upTo(schemaVersion()); err != nil {
			return err
		}
		err = invalidateCaches(ctx, tx, m, now)
		committing = err == nil
		return err
	})
	switch {
	case err == nil || problem.IsRefusal(err):
		return err
	case committing:
		return fmt.Errorf("the database did not confirm the restore: %s. Run this again; if it then finds a CA, the restore is complete", cause(err))
	}
	return fmt.Errorf("cannot restore into the database, which is unchanged: %s", cause(err))
}

// prepareRestore accepts tables without rows, which an interrupted init may have left.
func prepareRestore(ctx context.Context, tx pgx.Tx, m *Manifest) (*migrationTarget, error) {
	target, err := lockSchema(ctx, tx)
	if err != nil {
		return nil, err
	}
	if err := target.upTo(m.Schema); err != nil {
		return nil, err
	}
	// An init that is about to give the database its first CA waits here, and then finds the restored one.
	if _, err := tx.Exec(ctx, "SELECT begin_change('{0}'); "+noTimeouts); err != nil {
		return nil, err
	}
	var occupied bool
	switch err := tx.QueryRow(ctx, "SELECT EXISTS (SELECT FROM clusters)").Scan(&occupied); {
	case err != nil:
		return nil, err
	case occupied:
		return nil, ErrOccupied
	case target.version > int(m.Schema):
		return nil, problem.New(problem.Conflict, "the database has the empty tables of a later schema than the backup's")
	}
	return target, nil
}

// selectIndexes lists the statements that drop and create each key and index. Foreign keys, which need the
// others, come first.
const selectIndexes = `
	WITH own AS (SELECT to_regclass(name) FROM unnest($1::text[]) name)
	SELECT remove, rebuild FROM (
		SELECT contype = 'f' AS dependent, format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname) AS remove,
			format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(oid)) AS rebuild
		FROM pg_constraint WHERE contype IN ('f', 'p', 'u') AND conrelid IN (TABLE own)
		UNION ALL
		SELECT false, format('DROP INDEX %s', indexrelid::regclass), pg_get_indexdef(indexrelid)
		FROM pg_index WHERE indrelid IN (TABLE own) AND indexrelid NOT IN (SELECT conindid FROM pg_constraint)
	) s ORDER BY dependent DESC, remove`

// load builds the indexes after the rows, which is many times faster and lets the tables come in any order.
func load(ctx context.Context, tx pgx.Tx, m *Manifest, source Source) error {
	rows, _ := tx.Query(ctx, selectIndexes, Map(m.Tables, func(t Table) string { return t.Name }))
	indexes, err := pgx.CollectRows(rows, pgx.RowToStructByPos[struct{ Remove, Rebuild string }])
	if err != nil {
		return err
	}
	for _, index := range indexes {
		if _, err := tx.Exec(ctx, index.Remove); err != nil {
			return err
		}
	}
	for _, t := range m.Tables {
		if err := loadTable(ctx, tx, t, source); err != nil {
			return err
		}
	}
	if err := source.Finish(); err != nil {
		return err
	}
	for _, index := range slices.Backward(indexes) {
		if _, err := tx.Exec(ctx, index.Rebuild); err != nil {
			return err
		}
	}
	for _, t := range m.Tables {
		if _, err := tx.Exec(ctx, "ANALYZE "+quote(t.Name)); err != nil {
			return err
		}
	}
	_, err = tx.Exec(ctx, "SELECT setval(to_regclass(quote_ident(key)), value::bigint) FROM jsonb_each_text($1)", m.Sequences)
	return err
}

// loadTable truncates first, which removes what a migration put there and lets the rows be written frozen.
func loadTable(ctx context.Context, tx pgx.Tx, t Table, source Source) error {
	rows, err := source.Next()
	if err != nil {
		return err
	}
	if _, err := tx.Exec(ctx, "TRUNCATE "+quote(t.Name)); err != nil {
		return err
	}
	_, err = tx.Conn().PgConn().CopyFrom(ctx, rows, "COPY "+t.target()+" FROM STDIN (FORMAT binary, FREEZE)")
	return err
}

// invalidateCaches makes stale whatever the service handed out or cached after the snapshot. Revisions jump to the clock,
// past any that were used since; the CRLs are built again, and take their numbers from the clock too.
func invalidateCaches(ctx context.Context, tx pgx.Tx, m *Manifest, now time.Time) error {
	var batch pgx.Batch
	batch.Queue("SELECT setval('revisions', greatest(nextval('revisions'), $1))", now.UnixMicro())
	batch.Queue("UPDATE clusters SET revision = nextval('revisions')")
	batch.Queue("UPDATE nodes SET revision = nextval('revisions')")
	batch.Queue("UPDATE cas SET crl_version = nextval('revisions')")
	batch.Queue("DELETE FROM replicas")
	batch.Queue(insertEvent, eventRow(now, 0, ca.ServiceActor, "service.restore", "", "from the backup of "+m.TakenAt.UTC().Format(time.RFC3339))...)
	return tx.SendBatch(ctx, &batch).Close()
}
