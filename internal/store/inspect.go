package store

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// Contents say what a database holds. The zero value stands for one without the service's tables.
type Contents struct {
	Schema       uint
	MasterKeyIDs []string
}

// HasCA is false also for tables without rows, which an interrupted init leaves.
func (c Contents) HasCA() bool { return len(c.MasterKeyIDs) > 0 }

// CheckMigrated fails if Open would migrate the database.
func (c Contents) CheckMigrated() error {
	if c.Schema < schemaVersion() {
		return fmt.Errorf("the database has schema %d, and only caserver serve migrates it to this release's (schema %d). "+
			"Run this command with the release that the service runs, or upgrade the service first", c.Schema, schemaVersion())
	}
	return nil
}

// Inspect reads a database of any schema that this release can use or migrate, and changes nothing.
// It waits for a migration or restore that is under way.
func Inspect(ctx context.Context, url string) (Contents, error) {
	conn, err := dial(ctx, url)
	if err != nil {
		return Contents{}, err
	}
	defer conn.Close(ctx)
	var c Contents
	var oldestReader uint
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted, AccessMode: pgx.ReadOnly}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, noTimeouts+"; SELECT pg_advisory_xact_lock_shared("+schemaLock+")"); err != nil {
			return err
		}
		// Many programs have a table named schema_migrations, so that one proves nothing.
		var ours bool
		if err := tx.QueryRow(ctx, "SELECT to_regclass('schema_compatibility') IS NOT NULL").Scan(&ours); err != nil || !ours {
			return err
		}
		const selectVersions = "SELECT (SELECT max(version) FROM schema_migrations), oldest_reader FROM schema_compatibility"
		if err := tx.QueryRow(ctx, selectVersions).Scan(&c.Schema, &oldestReader); err != nil || oldestReader > schemaVersion() {
			return err
		}
		return tx.QueryRow(ctx, "SELECT ARRAY("+selectMasterKeyIDs+")").Scan(&c.MasterKeyIDs)
	})
	if err != nil {
		return Contents{}, fmt.Errorf("cannot read the database: %s", cause(err))
	}
	return c, checkReadable(c.Schema, oldestReader)
}
