package store

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/migrations"
)

// A Manifest describes a snapshot. Its JSON form is in every backup, so fields may be added but never changed.
type Manifest struct {
	Schema       uint      `json:"schema"`
	TakenAt      time.Time `json:"taken_at"`
	MasterKeyIDs []string  `json:"master_key_ids"`
	Certificates int64     `json:"certificates"`
	// Sequences holds the last value of each.
	Sequences map[string]int64 `json:"sequences"`
	Tables    []Table          `json:"tables"`
}

// A Table's rows travel in the binary form of COPY, which does not depend on the server's version or settings.
type Table struct {
	Name    string   `json:"name"`
	Columns []string `json:"columns"`
}

func (t Table) target() string {
	return quote(t.Name) + " (" + strings.Join(Map(t.Columns, quote), ", ") + ")"
}

func quote(name string) string { return pgx.Identifier{name}.Sanitize() }

// ownTables are those that some migration creates. Others may share the database.
var ownTables = sync.OnceValue(func() (names []string) {
	files, _ := fs.Glob(migrations.Files, "*.up.sql")
	for _, file := range files {
		sql, _ := migrations.Files.ReadFile(file)
		for _, match := range regexp.MustCompile(`(?im)^CREATE TABLE (\w+)`).FindAllSubmatch(sql, -1) {
			names = append(names, string(match[1]))
		}
	}
	return names
})

// ErrNoCA is the refusal of a command that was pointed at an empty database.
var ErrNoCA = errors.New("the database holds no CA; check its URL")

// noTimeouts lifts the limits that a long transaction would meet, and fixes the encoding of its text.
const noTimeouts = `SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL lock_timeout = 0;
	SET LOCAL client_encoding = 'UTF8'; SELECT set_config(name, '0', true) FROM pg_settings WHERE name = 'transaction_timeout'`

// A Snapshot is the whole database at one moment. It holds up no change but a migration.
type Snapshot struct {
	Manifest
	conn *pgx.Conn
}

// dial opens a connection of its own, and leaves the schema as it finds it.
func dial(ctx context.Context, url string) (*pgx.Conn, error) {
	config, err := connection(ctx, url)
	if err != nil {
		return nil, err
	}
	conn, err := pgx.ConnectConfig(ctx, config.ConnConfig)
	if err != nil {
		return nil, fmt.Errorf("cannot connect to the database: %s", cause(err))
	}
	return conn, nil
}

// TakeSnapshot reads any schema up to this release's, without migrating it.
func TakeSnapshot(ctx context.Context, url string) (*Snapshot, error) {
	conn, err := dial(ctx, url)
	if err != nil {
		return nil, err
	}
	s := &Snapshot{conn: conn}
	switch err = s.begin(ctx); {
	case err != nil:
		err = fmt.Errorf("cannot read the database: %s", cause(err))
	case len(s.MasterKeyIDs) == 0:
		err = ErrNoCA
	case s.Schema > schemaVersion():
		err = fmt.Errorf("the database has schema %d, of which this caserver (schema %d) may not know every table; take the backup with the newer release", s.Schema, schemaVersion())
	default:
		return s, nil
	}
	s.Close()
	return nil, err
}

func (s *Snapshot) begin(ctx context.Context) error {
	tables, err := describeTables(ctx, s.conn)
	if err != nil || len(tables) == 0 {
		return err
	}
	// The locks come before the first query, which fixes the moment, because a table that a migration rewrites
	// looks empty from an earlier one.
	names := strings.Join(Map(tables, func(t Table) string { return quote(t.Name) }), ", ")
	if _, err := s.conn.Exec(ctx, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; LOCK "+names+" IN ACCESS SHARE MODE; "+noTimeouts); err != nil {
		return err
	}
	if s.Tables, err = describeTables(ctx, s.conn); err != nil {
		return err
	}
	return s.conn.QueryRow(ctx, `
		SELECT (SELECT max(version) FROM schema_migrations), now(), ARRAY(`+selectMasterKeyIDs+`), (SELECT count(*) FROM certificates),
			(SELECT jsonb_object_agg(sequencename, last_value) FROM pg_sequences WHERE schemaname = current_schema() AND last_value IS NOT NULL)`,
	).Scan(&s.Schema, &s.TakenAt, &s.MasterKeyIDs, &s.Certificates, &s.Sequences)
}

func describeTables(ctx context.Context, conn *pgx.Conn) ([]Table, error) {
	rows, _ := conn.Query(ctx, `
		SELECT name, array_agg(attname::text ORDER BY attnum) FROM unnest($1::text[]) name
		JOIN pg_attribute ON attrelid = to_regclass(name) AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
		GROUP BY name ORDER BY name`, slices.Compact(slices.Sorted(slices.Values(ownTables()))))
	return pgx.CollectRows(rows, pgx.RowToStructByPos[Table])
}

// Copy streams a table's rows.
func (s *Snapshot) Copy(ctx context.Context, t Table, to io.Writer) error {
	if _, err := s.conn.PgConn().CopyTo(ctx, to, "COPY "+t.target()+" TO STDOUT (FORMAT binary)"); err != nil {
		return fmt.Errorf("cannot read the database: %s", cause(err))
	}
	return nil
}

// Close ends the snapshot.
func (s *Snapshot) Close() { s.conn.Close(context.Background()) }
