package server_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"caserver/internal/server"
	"caserver/internal/signer"
	"caserver/openapi"
)

func TestTheMasterKeyRotatesOnlyOnceEveryReplicaHoldsTheNewOne(t *testing.T) {
	t.Parallel()
	first, ctx := startWithNode(t), t.Context()
	storage := first.Storage
	old, next := must(os.ReadFile(storage.MasterKeyFile)), signer.NewMasterKey()
	first.Storage.MasterKeyFile = writeFile(filepath.Join(t.TempDir(), "key"), old)
	second := first.Replica()
	first.Storage = storage
	bundle := must(first.Admin.GetBundle(ctx, "data", "node"))
	if result := must(server.RotateMasterKey(ctx, storage, 0)); result.Resealed != 0 {
		t.Errorf("with no new key: %+v", result)
	}

	writeFile(storage.MasterKeyFile, next, old)
	eventually(t, "the first replica to read its file", func() bool { return len(must(server.MasterKeys(ctx, storage))[0].Lacking) == 1 })
	_, err := server.RotateMasterKey(ctx, storage, 0)
	if !errors.Is(err, server.ErrReplicasLackKey) || !strings.Contains(err.Error(), strings.TrimPrefix(second.URL, "https://")) {
		t.Fatalf("while the second replica lacks the key: %v", err)
	}
	// A CA made now must not be sealed under the key that only one replica has.
	must(first.Admin.PutCA(ctx, "data", "early", openapi.CASpec{}))
	must(second.Admin.GetCRL(ctx, "data", "early"))

	writeFile(second.Storage.MasterKeyFile, old, next)
	if result := must(server.RotateMasterKey(ctx, storage, time.Minute)); result.Resealed != 3 {
		t.Errorf("the rotation gave %+v", result)
	}
	// Nor may the old key come back because it is first in some file.
	must(second.Admin.PutCA(ctx, "data", "late", openapi.CASpec{}))
	sign(t, first)
	sign(t, second)

	writeFile(storage.MasterKeyFile, next)
	first.Restart()
	sign(t, first)
	must(first.Admin.StartRotation(ctx, "data", "late", openapi.RotationSpec{}))
	if !bytes.Equal(must(first.Admin.GetBundle(ctx, "data", "node")), bundle) {
		t.Error("the CA changed")
	}
	writeFile(second.Storage.MasterKeyFile, old)
	_, err = start(t, second.Storage, server.HTTPS{})
	wantError(t, err, "does not hold")
	// The replica that runs survives that edit, and says so.
	eventually(t, "the warning", func() bool { return strings.Contains(second.Log(), "could not start again") })
	sign(t, second)
}

func TestAnInterruptedMasterKeyRotationChangesNothingAndRunsAgain(t *testing.T) {
	t.Parallel()
	s, ctx := startWithNode(t), t.Context()
	writeFile(s.Storage.MasterKeyFile, signer.NewMasterKey(), must(os.ReadFile(s.Storage.MasterKeyFile)))
	// A lock on the last key stops the rotation when it has replaced others.
	obstacle, db := must(connect(t, s.Storage).Begin(ctx)), connect(t, s.Storage)
	must(obstacle.Exec(ctx, "SELECT FROM generations ORDER BY id DESC LIMIT 1 FOR UPDATE"))
	interruptible, interrupt := context.WithCancel(ctx)
	ended := make(chan error)
	go func() {
		_, err := server.RotateMasterKey(interruptible, s.Storage, time.Minute)
		ended <- err
	}()
	eventually(t, "the rotation to wait", func() bool {
		return queryOne[bool](t, db, "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid')")
	})
	if interrupt(); <-ended == nil {
		t.Fatal("the rotation was not interrupted")
	}
	check(obstacle.Rollback(ctx))
	if keys := must(server.MasterKeys(ctx, s.Storage)); keys[0].InUse || !keys[1].InUse {
		t.Errorf("after the interruption: %+v", keys)
	}
	sign(t, s)

	must(server.RotateMasterKey(ctx, s.Storage, time.Minute))
	if keys := must(server.MasterKeys(ctx, s.Storage)); !keys[0].InUse || keys[1].InUse {
		t.Errorf("after the second run: %+v", keys)
	}
	sign(t, s)
}
