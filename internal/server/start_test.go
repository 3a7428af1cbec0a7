package server_test

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/pgtest"
	"caserver/internal/pki"
	"caserver/internal/server"
	"caserver/internal/servertest"
	"caserver/internal/signer"
	"caserver/internal/store"
	"caserver/openapi"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// must is for steps that only prepare a test.
func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func wantError(t *testing.T, err error, cause string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("want an error with %q, got: %v", cause, err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

func writeFile(path string, parts ...[]byte) string {
	check(os.WriteFile(path+".new", bytes.Join(parts, nil), 0o600))
	check(os.Rename(path+".new", path))
	return path
}

func newStorage(t *testing.T) server.Storage {
	return server.Storage{DataDir: t.TempDir(), DatabaseURL: pgtest.URL(t), MasterKeyFile: writeFile(filepath.Join(t.TempDir(), "key"), signer.NewMasterKey())}
}

func connect(t *testing.T, storage server.Storage) *pgx.Conn {
	conn := must(pgx.Connect(t.Context(), storage.DatabaseURL))
	t.Cleanup(func() { conn.Close(context.Background()) })
	return conn
}

func queryOne[T any](t *testing.T, db *pgx.Conn, sql string) (value T) {
	check(db.QueryRow(t.Context(), sql).Scan(&value))
	return value
}

func start(t *testing.T, storage server.Storage, https server.HTTPS) (*server.Server, error) {
	s, err := server.Start(t.Context(), server.Config{Storage: storage, HTTPS: https, Listen: "127.0.0.1:0", Now: time.Now, Log: slog.New(slog.DiscardHandler)})
	if err == nil {
		t.Cleanup(func() { s.Stop() })
	}
	return s, err
}

// startWithNode gives a service the generic cluster "data" and its node "db1".
func startWithNode(t *testing.T) *servertest.Service {
	s := servertest.Start(t)
	must(s.Admin.PutCluster(t.Context(), "data", openapi.ClusterSpec{Kind: openapi.ClusterKindGeneric}))
	must(s.Admin.PutNode(t.Context(), "data", "db1", openapi.NodeSpec{Roles: []string{"db"}}))
	return s
}

func newCSR() string {
	return string(must(pki.NewCSR(must(pki.GenerateKey(pki.KeyTypeP256)), &x509.CertificateRequest{})))
}

func sign(t *testing.T, s *servertest.Service) *openapi.SignResult {
	t.Helper()
	result, err := s.Admin.Sign(t.Context(), "data", "node", openapi.SignRequest{CSR: newCSR(), Node: "db1"})
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func TestALostMasterKeyOrDatabaseStopsTheStartAndMakesNoFreshCA(t *testing.T) {
	t.Parallel()
	s := startWithNode(t)
	trust, key := must(os.ReadFile(s.TrustFile())), must(os.ReadFile(s.Storage.MasterKeyFile))
	s.Stop()
	refused := func(storage server.Storage, cause string) {
		t.Helper()
		_, err := start(t, storage, server.HTTPS{})
		wantError(t, err, cause)
	}

	for cause, content := range map[string][]byte{"does not hold": signer.NewMasterKey(), "is empty": nil, "not 32 bytes": key[:20]} {
		writeFile(s.Storage.MasterKeyFile, content)
		refused(s.Storage, cause)
	}
	check(os.Remove(s.Storage.MasterKeyFile))
	refused(s.Storage, "is missing")
	if _, err := os.Stat(s.Storage.MasterKeyFile); err == nil {
		t.Error("a new master key took the place of the missing one")
	}
	writeFile(s.Storage.MasterKeyFile, key)
	refused(server.Storage{DataDir: s.Storage.DataDir, DatabaseURL: pgtest.URL(t), MasterKeyFile: s.Storage.MasterKeyFile}, "fresh CA")
	refused(server.Storage{DataDir: t.TempDir(), NoPrivateDatabase: true}, "fresh CA")

	s.Restart()
	sign(t, s)
	if !bytes.Equal(must(os.ReadFile(s.TrustFile())), trust) {
		t.Error("trust.pem changed")
	}
}

func TestBackgroundWorkIsDoneOnceAcrossReplicas(t *testing.T) {
	t.Parallel()
	s, ctx := startWithNode(t), t.Context()
	second, third := s.Replica(), s.Replica()
	must(s.Admin.PutCA(ctx, "data", "unused", openapi.CASpec{}))
	must(s.Admin.StartRotation(ctx, "data", "unused", openapi.RotationSpec{}))
	eventually(t, "the rotation", func() bool { return must(third.Admin.GetRotation(ctx, "data", "unused")).Phase == openapi.PhaseDone })
	seen := map[string]bool{}
	for _, event := range must(s.Admin.ListAudit(ctx, openapi.ListAuditParams{Cluster: "data", Actor: ca.ServiceActor.Name})).Items {
		if seen[event.Action+event.Detail] {
			t.Errorf("done twice: %+v", event)
		}
		seen[event.Action+event.Detail] = true
	}
	if len(seen) == 0 {
		t.Error("no replica took a step")
	}
	if !bytes.Equal(must(s.Admin.GetCRL(ctx, "data", "unused")), must(second.Admin.GetCRL(ctx, "data", "unused"))) {
		t.Error("two replicas each built a CRL")
	}

	var runs atomic.Int64
	var asking sync.WaitGroup
	for range 4 {
		db := must(store.Open(ctx, store.Config{URL: s.Storage.DatabaseURL, Now: time.Now, Log: slog.New(slog.DiscardHandler)}))
		defer db.Close()
		asking.Go(func() {
			if must(db.LeaseJob(ctx, "hourly", time.Hour)) {
				runs.Add(1)
			}
		})
	}
	if asking.Wait(); runs.Load() != 1 {
		t.Errorf("%d replicas ran the job under one lease", runs.Load())
	}
}

func TestAReplicaRunsOnANewerCompatibleSchemaInTheMiddleOfARotation(t *testing.T) {
	t.Parallel()
	s, ctx := startWithNode(t), t.Context()
	sign(t, s)
	must(s.Admin.StartRotation(ctx, "data", "node", openapi.RotationSpec{Manual: true}))
	db := connect(t, s.Storage)
	// The next release adds a column to every table, and a field to the rotation.
	for _, table := range queryOne[[]string](t, db, "SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = 'public' AND tablename NOT LIKE 'schema%'") {
		must(db.Exec(ctx, "ALTER TABLE "+table+" ADD later integer NOT NULL DEFAULT 7"))
	}
	must(db.Exec(ctx, `UPDATE cas SET rotation = rotation || '{"later": 7}'; UPDATE schema_migrations SET version = version + 1`))

	// The first replica runs on through the upgrade, and the second stands for a rollback.
	for i, r := range []*servertest.Service{s, s.Replica()} {
		must(r.Admin.AdvanceRotation(ctx, "data", "node", openapi.Advance{Force: true}))
		must(r.Admin.PutNode(ctx, "data", fmt.Sprint("new", i), openapi.NodeSpec{Roles: []string{"db"}}))
		must(r.Admin.RevokeCertificate(ctx, sign(t, r).Serial, openapi.RevokeRequest{}))
		must(r.Admin.GetCRL(ctx, "data", "node"))
		if got := must(r.Admin.GetCertificate(ctx, sign(t, r).Serial)).Generation; got != 2 {
			t.Errorf("replica %d signs with generation %d", i, got)
		}
	}
	_, err := server.Backup(ctx, s.Storage, io.Discard)
	wantError(t, err, "newer release")

	must(db.Exec(ctx, "UPDATE schema_compatibility SET oldest_reader = (SELECT version FROM schema_migrations)"))
	eventually(t, "the replica to become unready", func() bool {
		_, err := s.Admin.GetReadiness(ctx)
		return err != nil
	})
	_, err = start(t, s.Storage, server.HTTPS{})
	wantError(t, err, "newer release")
}

func TestStoppingLetsARequestInProgressFinish(t *testing.T) {
	t.Parallel()
	s := startWithNode(t)
	body, send := io.Pipe()
	request := must(http.NewRequest(http.MethodPost, s.URL+"/v1/clusters/data/sign/node?node=db1", body))
	request.Header.Set("Authorization", "Bearer "+s.AdminToken)
	// The body is asked for only once the handler runs.
	request.Header.Set("Expect", "100-continue")
	caller := s.HTTP()
	caller.Transport.(*http.Transport).ExpectContinueTimeout = time.Minute
	var running sync.WaitGroup
	running.Go(func() {
		reply, err := caller.Do(request)
		if err != nil || reply.StatusCode != http.StatusOK {
			t.Errorf("the request ended with %v, %v", reply, err)
			return
		}
		reply.Body.Close()
	})
	must(send.Write([]byte("\n")))
	running.Go(s.Stop)
	eventually(t, "the listener to close", func() bool {
		conn, err := net.Dial("tcp", request.URL.Host)
		return err != nil || conn.Close() != nil
	})
	_, err := send.Write([]byte(newCSR()))
	check(errors.Join(err, send.Close()))
	running.Wait()
}

func TestRecoverAdminNeedsTheMasterKeyAndWorksWhileServing(t *testing.T) {
	t.Parallel()
	s, ctx := startWithNode(t), t.Context()
	stranger := s.Storage
	stranger.MasterKeyFile = newStorage(t).MasterKeyFile
	_, err := server.RecoverAdmin(ctx, stranger)
	wantError(t, err, "does not hold")
	_, err = server.RecoverAdmin(ctx, newStorage(t))
	wantError(t, err, "holds no CA")

	token := must(server.RecoverAdmin(ctx, s.Storage))
	if who := must(s.Client(token).GetIdentity(ctx)); who.Role != openapi.RoleAdmin {
		t.Errorf("the new token is %+v", who)
	}
	if kept := must(os.ReadFile(filepath.Join(s.Storage.DataDir, server.AdminTokenFile))); string(kept) != token+"\n" {
		t.Error("admin.token was not replaced")
	}
	if events := must(s.Admin.ListAudit(ctx, openapi.ListAuditParams{Action: "token.create"})).Items; !strings.Contains(events[0].Detail, "recover-admin") {
		t.Errorf("the audit trail has %+v", events)
	}
}
