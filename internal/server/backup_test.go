package server_test

import (
	"bytes"
	"crypto/x509"
	"errors"
	"io"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"caserver/client"
	"caserver/internal/backup"
	"caserver/internal/pgtest"
	"caserver/internal/server"
	"caserver/internal/servertest"
	"caserver/internal/store"
	"caserver/openapi"
)

func backUp(t *testing.T, s *servertest.Service) []byte {
	var file bytes.Buffer
	must(server.Backup(t.Context(), s.Storage, &file))
	return file.Bytes()
}

func emptyBeside(t *testing.T, s *servertest.Service) server.Storage {
	return server.Storage{DataDir: t.TempDir(), DatabaseURL: pgtest.URL(t), MasterKeyFile: s.Storage.MasterKeyFile}
}

func restore(t *testing.T, storage server.Storage, file []byte) error {
	_, err := server.Restore(t.Context(), storage, bytes.NewReader(file), false)
	return err
}

const selectTables = "SELECT coalesce(array_agg(tablename::text), '{}') FROM pg_tables WHERE schemaname = 'public'"

// fill adds rows that do not compress, so that the file has many blocks.
func fill(t *testing.T, db *pgx.Conn) {
	must(db.Exec(t.Context(), `
		INSERT INTO audit (at, actor, source, action, target, detail)
		SELECT now(), 'test', '', 'fill', E'tab\t, line\r\n--, \\. and é', md5(i::text) || md5((-i)::text) FROM generate_series(1, 20000) i`))
}

func TestARestoredDatabaseHasEveryRowIndexAndConstraint(t *testing.T) {
	t.Parallel()
	s, ctx := startWithNode(t), t.Context()
	must(s.Admin.RevokeCertificate(ctx, sign(t, s).Serial, openapi.RevokeRequest{}))
	s.Stop()
	source, target := connect(t, s.Storage), emptyBeside(t, s)
	fill(t, source)
	tables := queryOne[[]string](t, source, selectTables)
	must(source.Exec(ctx, "CREATE TABLE someone_elses ()"))
	// A command that meets an empty database leaves its tables there.
	_, err := server.RecoverAdmin(ctx, target)
	wantError(t, err, "holds no CA")
	file := backUp(t, s)
	if bytes.Contains(file, []byte("certificates")) {
		t.Error("the file is not encrypted")
	}
	check(restore(t, target, file))

	queries := []string{
		"SELECT string_agg(indexdef, '; ' ORDER BY indexdef) FROM pg_indexes WHERE schemaname = 'public'",
		"SELECT string_agg(conname || pg_get_constraintdef(oid), '; ' ORDER BY conname) FROM pg_constraint WHERE connamespace = 'public'::regnamespace",
		"SELECT string_agg(sequencename || last_value, '; ' ORDER BY sequencename) FROM pg_sequences WHERE sequencename NOT IN ('revisions', 'audit_id_seq')",
	}
	for _, table := range slices.DeleteFunc(tables, func(name string) bool { return name == "replicas" }) {
		queries = append(queries, `SELECT coalesce(md5(string_agg(r::text, '' ORDER BY r::text)), '')
			FROM (SELECT to_jsonb(t) - 'revision' - 'crl_version' AS r FROM `+table+` t) s WHERE r->>'action' IS DISTINCT FROM 'service.restore'`)
	}
	restored := connect(t, target)
	for _, query := range queries {
		if was, is := queryOne[string](t, source, query), queryOne[string](t, restored, query); was != is {
			t.Errorf("%s\nwas %s\n is %s", query, was, is)
		}
	}
	if err := restore(t, target, file); !errors.Is(err, store.ErrOccupied) {
		t.Errorf("a second restore gave: %v", err)
	}
}

func TestADamagedBackupIsRefusedWithNothingRestored(t *testing.T) {
	t.Parallel()
	s := startWithNode(t)
	fill(t, connect(t, s.Storage))
	file, target := backUp(t, s), emptyBeside(t, s)
	flipped := func(at int) []byte {
		changed := bytes.Clone(file)
		changed[at] ^= 1
		return changed
	}
	// The encrypted blocks start after the header's last line and a nonce.
	blocks, damaged := bytes.Index(file, []byte("\n--- "))+49+16, backup.ErrDamaged.Error()
	db := connect(t, target)
	for name, c := range map[string]struct {
		file  []byte
		cause string
	}{
		"empty":                {nil, "not a file that caserver backup wrote"},
		"another file":         {[]byte("-- PostgreSQL database dump\n"), "not a file that caserver backup wrote"},
		"a later format":       {bytes.Replace(file, []byte("backup 1"), []byte("backup 2"), 1), "newer release"},
		"sent as text":         {bytes.ReplaceAll(file, []byte("\n"), []byte("\r\n")), damaged},
		"cut in the header":    {file[:60], damaged},
		"cut between blocks":   {file[:blocks+3*(64<<10+16)], damaged},
		"cut in the middle":    {file[:len(file)/2], damaged},
		"without the last bit": {file[:len(file)-1], damaged},
		"with more at the end": {append(bytes.Clone(file), 0), damaged},
		"a bit early":          {flipped(blocks + 9), damaged},
		"a bit in the middle":  {flipped(len(file) / 2), damaged},
		"the last bit":         {flipped(len(file) - 1), damaged},
	} {
		for _, dryRun := range []bool{true, false} {
			if _, err := server.Restore(t.Context(), target, bytes.NewReader(c.file), dryRun); err == nil || !strings.Contains(err.Error(), c.cause) {
				t.Errorf("%s, dry run %t: %v", name, dryRun, err)
			}
		}
		if tables := queryOne[[]string](t, db, selectTables); len(tables) > 0 {
			t.Fatalf("%s left %v", name, tables)
		}
	}
	wantError(t, restore(t, newStorage(t), file), "master key")
	check(restore(t, target, file))
}

type fullDisk struct{ room int }

func (d *fullDisk) Write(p []byte) (int, error) {
	if d.room -= len(p); d.room < 0 {
		return 0, syscall.ENOSPC
	}
	return len(p), nil
}

func TestABackupThatCannotBeCompleteFailsAndSaysWhy(t *testing.T) {
	t.Parallel()
	s := startWithNode(t)
	fill(t, connect(t, s.Storage))
	for _, room := range []int{0, 100_000, len(backUp(t, s)) - 5000} {
		if _, err := server.Backup(t.Context(), s.Storage, &fullDisk{room}); !errors.Is(err, syscall.ENOSPC) {
			t.Errorf("with room for %d bytes: %v", room, err)
		}
	}
	empty := newStorage(t)
	_, err := server.Backup(t.Context(), empty, io.Discard)
	wantError(t, err, "holds no CA")
	empty.DatabaseURL = s.Storage.DatabaseURL
	_, err = server.Backup(t.Context(), empty, io.Discard)
	wantError(t, err, "does not hold")
}

func TestAReplicaThatOutlivesARestoreForgetsWhatTheBackupLacks(t *testing.T) {
	t.Parallel()
	s, ctx := startWithNode(t), t.Context()
	fetchCRL := func() *x509.RevocationList {
		return must(x509.ParseRevocationList(must(s.Admin.GetCRL(ctx, "data", "node"))))
	}
	fetchCRL()
	file := backUp(t, s)

	must(s.Admin.PutNode(ctx, "data", "db2", openapi.NodeSpec{Roles: []string{"db"}}))
	must(s.Admin.Sign(ctx, "data", "node", openapi.SignRequest{CSR: newCSR(), Node: "db2"}))
	must(s.Admin.RevokeCertificate(ctx, sign(t, s).Serial, openapi.RevokeRequest{}))
	before, db := fetchCRL(), connect(t, s.Storage)
	eventually(t, "the tables to be dropped", func() bool {
		_, err := db.Exec(ctx, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
		return err == nil
	})
	check(restore(t, s.Storage, file))
	eventually(t, "readiness", func() bool {
		_, err := s.Admin.GetReadiness(ctx)
		return err == nil
	})

	// This node takes the ID that the forgotten one had, and must not take its revision too.
	must(s.Admin.PutNode(ctx, "data", "db3", openapi.NodeSpec{Roles: []string{"db"}}))
	if _, err := s.Admin.Sign(ctx, "data", "node", openapi.SignRequest{CSR: newCSR(), Node: "db2"}); err == nil || client.Temporary(err) {
		t.Errorf("signing for a node that only memory has gave: %v", err)
	}
	if after := fetchCRL(); after.Number.Cmp(before.Number) <= 0 || len(after.RevokedCertificateEntries) != 0 {
		t.Errorf("CRL %v was followed by %v, with %d entries", before.Number, after.Number, len(after.RevokedCertificateEntries))
	}
}
