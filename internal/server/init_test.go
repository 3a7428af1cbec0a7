package server_test

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"caserver/internal/server"
	"caserver/internal/servertest"
)

const countRelations = "SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace"

// commands are those that need this release's schema.
func commands(t *testing.T, storage server.Storage) map[string]error {
	failures := map[string]error{}
	_, failures["master-key list"] = server.MasterKeys(t.Context(), storage)
	_, failures["master-key rotate"] = server.RotateMasterKey(t.Context(), storage, time.Second)
	_, failures["recover-admin"] = server.RecoverAdmin(t.Context(), storage)
	return failures
}

func TestOnlyInitCreatesAnythingInAnEmptyDatabase(t *testing.T) {
	t.Parallel()
	storage := newStorage(t)
	_, err := start(t, storage, server.HTTPS{})
	for _, remedy := range []string{"--database-url", "caserver restore", "caserver init"} {
		wantError(t, err, remedy)
	}
	_, err = server.Backup(t.Context(), storage, io.Discard)
	wantError(t, err, "holds no CA")
	for _, err := range commands(t, storage) {
		wantError(t, err, "holds no CA")
	}
	keyless := storage
	keyless.MasterKeyFile += ".absent"
	_, err = server.Init(t.Context(), keyless)
	wantError(t, err, "is missing")
	if made := queryOne[int](t, connect(t, storage), countRelations); made != 0 {
		t.Fatalf("the refusals left %d relations", made)
	}
	must(server.Init(t.Context(), storage))
	must(start(t, storage, server.HTTPS{}))
}

func TestAnEmptiedDatabaseGetsNoFreshCAAndCanBeRestored(t *testing.T) {
	t.Parallel()
	s := startWithNode(t)
	file := backUp(t, s)
	s.Stop()
	must(connect(t, s.Storage).Exec(t.Context(), "DROP SCHEMA public CASCADE; CREATE SCHEMA public"))

	pod := s.Storage
	pod.DataDir = t.TempDir()
	_, err := start(t, pod, server.HTTPS{})
	wantError(t, err, "holds no CA")
	_, err = server.Init(t.Context(), s.Storage)
	wantError(t, err, "has run before")

	check(restore(t, pod, file))
	sign(t, s.Replica())
}

func TestInitsThatRunTogetherMakeOneCAAndOneToken(t *testing.T) {
	t.Parallel()
	storage := newStorage(t)
	tokens := make([]string, 4)
	var running sync.WaitGroup
	for i := range tokens {
		running.Go(func() {
			var err error
			if tokens[i], err = server.Init(t.Context(), storage); err != nil {
				t.Error(err)
			}
		})
	}
	running.Wait()
	tokens = slices.DeleteFunc(tokens, func(token string) bool { return token == "" })
	if stored := queryOne[int](t, connect(t, storage), "SELECT count(*) FROM tokens"); len(tokens) != 1 || stored != 1 {
		t.Fatalf("%d tokens were returned, and %d stored", len(tokens), stored)
	}
	if kept := must(os.ReadFile(filepath.Join(storage.DataDir, server.AdminTokenFile))); string(kept) != tokens[0]+"\n" {
		t.Error("admin.token is not the token that was returned")
	}
	storage.MasterKeyFile = newStorage(t).MasterKeyFile
	_, err := server.Init(t.Context(), storage)
	wantError(t, err, "does not hold")
}

func TestAnInitThatCannotKeepItsTokenMakesNoCA(t *testing.T) {
	t.Parallel()
	storage := newStorage(t)
	obstacle := filepath.Join(storage.DataDir, server.AdminTokenFile)
	check(os.Mkdir(obstacle, 0o700))
	_, err := server.Init(t.Context(), storage)
	wantError(t, err, "cannot write to the data directory")
	_, err = start(t, storage, server.HTTPS{})
	wantError(t, err, "holds no CA")

	check(os.Remove(obstacle))
	if must(server.Init(t.Context(), storage)) == "" {
		t.Error("the second init made no token")
	}
}

func TestOnlyAReplicaWithTheMasterKeyMigrates(t *testing.T) {
	t.Parallel()
	s := servertest.Start(t)
	s.Stop()
	db := connect(t, s.Storage)
	older := queryOne[int](t, db, "UPDATE schema_migrations SET version = version - 1 RETURNING version")

	for _, err := range commands(t, s.Storage) {
		wantError(t, err, "only caserver serve migrates")
	}
	if must(server.Init(t.Context(), s.Storage)) != "" {
		t.Error("init made a token in a database that has a CA")
	}
	stranger := s.Storage
	stranger.MasterKeyFile = newStorage(t).MasterKeyFile
	_, err := start(t, stranger, server.HTTPS{})
	wantError(t, err, "does not hold")
	if schema := must(server.Backup(t.Context(), s.Storage, io.Discard)).Schema; int(schema) != older {
		t.Errorf("the schema went from %d to %d", older, schema)
	}
}
