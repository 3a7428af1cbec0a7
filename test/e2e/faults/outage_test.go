//go:build e2e

package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"caserver/client"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func awaitUnready(t *testing.T, r *harness.Server) {
	t.Helper()
	harness.Eventually(t, "/readyz to fail", func() error {
		if _, err := r.Client.GetReadiness(t.Context()); client.Code(err) != "unavailable" {
			return fmt.Errorf("it gave: %v", err)
		}
		return nil
	})
}

func TestWhilePostgresIsDownSigningIsRefusedAndPublicFilesAreServed(t *testing.T) {
	t.Parallel()
	p := startPostgres(t)
	network := startProxy(t, p.address)
	r := startService(t, databaseURL(databaseName, network.address), 1).replicas[0]
	_, err := r.Client.RevokeCertificate(t.Context(), r.Sign("prod", "etcd-peer", newRequest()).Serial, openapi.RevokeRequest{})
	harness.Check(t, err)
	public := map[string]string{}
	for _, path := range []string{"/healthz", "/v1/trust.pem", "/v1/clusters/prod/cas/kubernetes/bundle.pem", "/v1/clusters/prod/cas/etcd/crl.der", "/v1/clusters/prod/service-account/jwks.json"} {
		public[path] = harness.Output(t, r.Curl(path))
	}

	for name, outage := range map[string]struct{ begin, end func() }{
		"dead":   {p.kill, func() { p.Start() }},
		"silent": {func() { network.silent.Store(true) }, func() { network.silent.Store(false) }},
	} {
		outage.begin()
		// This request is already waiting when the service finds out.
		if _, err := r.Client.ListClusters(t.Context(), openapi.ListClustersParams{}); client.Code(err) != "unavailable" {
			t.Errorf("with a %s Postgres, a CRL gave: %v", name, err)
		}
		awaitUnready(t, r)
		reply, _ := harness.Try(r.Curl("/v1/clusters/prod/sign/etcd-peer?node=cp1", "--include", "-H", "Authorization: Bearer "+r.Token, "-d", newRequest().CSR))
		if !strings.HasPrefix(reply, "HTTP/1.1 503") || !strings.Contains(reply, "Retry-After: 1") {
			t.Errorf("with a %s Postgres, signing gave:\n%s", name, reply)
		}
		wantNoDatabaseDetail(t, reply)
		for path, want := range public {
			if harness.Output(t, r.Curl(path)) != want {
				t.Errorf("with a %s Postgres, %s changed", name, path)
			}
		}
		outage.end()
		r.WaitReady()
		r.Sign("prod", "etcd-peer", newRequest())
	}
	if strings.Count(r.Log(), "the database is back") < 2 {
		t.Error("the log does not say when each outage ended")
	}
}

// A commit whose wait for the standby was interrupted is visible on the primary alone. A client that then tries
// again must not be told that all is done.
func TestARepeatedRequestIsAcknowledgedOnlyOnceTheStandbyHasIt(t *testing.T) {
	t.Parallel()
	primary := startPostgres(t)
	standby := primary.addStandby()
	r := startService(t, databaseURL(databaseName, primary.address), 1).replicas[0]
	serial := r.Sign("prod", "etcd-peer", newRequest()).Serial
	node, request := r.ClientFor(r.EnrollToken("prod", "cp1")), newRequest()
	calls := map[string]func(context.Context) error{
		"a revocation": func(ctx context.Context) error {
			_, err := r.Client.RevokeCertificate(ctx, serial, openapi.RevokeRequest{})
			return err
		},
		"an enrolment": func(ctx context.Context) error {
			_, err := node.Sign(ctx, "prod", "node", request)
			return err
		},
	}

	standby.kill()
	for name, call := range calls {
		ctx, cancel := context.WithCancel(t.Context())
		answer := make(chan error, 1)
		go func() { answer <- call(ctx) }()
		// Such a commit holds its cluster's lock, which CRL builds and other background work never take.
		primary.await(`SELECT EXISTS (SELECT FROM pg_stat_activity JOIN pg_locks USING (pid)
			WHERE wait_event = 'SyncRep' AND classid = 1667330917 AND mode = 'ExclusiveLock')`)
		primary.kill()
		cancel()
		if <-answer == nil {
			t.Fatalf("%s was acknowledged with no standby", name)
		}
		primary.Start()
		r.WaitReady()
		// The second try outlasts any connection that the kill left behind.
		for range 2 {
			ctx, cancel = context.WithTimeout(t.Context(), 500*time.Millisecond)
			if err := call(ctx); err == nil {
				t.Errorf("%s was acknowledged, when repeated, with no standby", name)
			}
			cancel()
		}
		standby.Start()
		harness.Eventually(t, name, func() error { return call(t.Context()) })
		standby.kill()
	}
	if _, err := r.Client.Sign(t.Context(), "prod", "etcd-peer", newRequest()); client.Code(err) != "unavailable" {
		t.Errorf("signing with no standby gave: %v", err)
	}
	awaitUnready(t, r)
	if code := r.Stop(); code != 0 {
		t.Errorf("with no standby, SIGTERM ended the service with %d", code)
	}
}

func TestAFullDiskGivesErrorsAndNoDamage(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	disk := harness.NewProcess(t, "the small disk", "unshare", "--map-root-user", "--mount",
		"sh", "-c", `mount -t tmpfs -o size=96m small "$1" && touch "$1/mounted" && exec sleep 600`, "sh", dir)
	outside := func(name string) string { return filepath.Join("/proc", strconv.Itoa(disk.PID()), "root", dir, name) }
	disk.Ready = func() error {
		_, err := os.Stat(outside("mounted"))
		return err
	}
	disk.Start()
	p := newPostgres(t, "", dir, "nsenter", "--target", strconv.Itoa(disk.PID()), "--user", "--mount", "--preserve-credentials").initialise()
	s := startService(t, databaseURL(databaseName, p.address), 1)
	l := s.startLoad()
	l.progress()

	if err := os.WriteFile(outside("ballast"), make([]byte, 96<<20), 0o600); err == nil {
		t.Fatal("the disk did not fill")
	}
	awaitUnready(t, s.replicas[0])
	if l.failures.Load() == 0 && p.Running() {
		t.Error("no request failed")
	}
	harness.Check(t, os.Remove(outside("ballast")))
	// Postgres stops if it is its write-ahead log that finds no room.
	harness.Eventually(t, "Postgres", func() error {
		p.Launch()
		return p.Ready()
	})
	l.progress()
	l.verify()
	p.exec(databaseName, `CREATE EXTENSION amcheck;
		SELECT bt_index_check(c.oid, true) FROM pg_class c JOIN pg_am a ON a.oid = relam WHERE amname = 'btree' AND relnamespace = 'public'::regnamespace`)
}

func TestReplicasAndCommandsWorkBehindPgBouncerInTransactionMode(t *testing.T) {
	t.Parallel()
	p := startPostgres(t)
	p.createDatabase("restored")
	address, dir := harness.FreeAddress(t), t.TempDir()
	_, port, _ := net.SplitHostPort(address)
	_, target, _ := net.SplitHostPort(p.address)
	// So few connections to Postgres make every client meet the leftovers of the others.
	config := harness.WriteFile(t, filepath.Join(dir, "pgbouncer.ini"), fmt.Sprintf(`[databases]
* = host=127.0.0.1 port=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = scram-sha-256
auth_file = %s
pool_mode = transaction
default_pool_size = 4
`, target, port, harness.WriteFile(t, filepath.Join(dir, "users"), fmt.Sprintf("%q %q\n", databaseUser, databasePassword))))
	pooler := harness.NewProcess(t, "pgbouncer", unprivileged[0], append(unprivileged[1:], harness.Program(t, "pgbouncer"), config)...)
	pooler.Ready = func() error {
		if !strings.Contains(pooler.Log(), "process up") {
			return errors.New("it is starting")
		}
		return nil
	}
	pooler.Start()

	s := startService(t, databaseURL(databaseName, address), 2)
	command := func(database string, args ...string) {
		harness.Run(t, "caserver", append(args, "--database-url", databaseURL(database, address), "--master-key-file", s.keyFile)...)
	}
	l := s.startLoad()
	l.progress()
	harness.WriteFile(t, s.keyFile, bytes.Join([][]byte{harness.ReadFile(t, newKeyFile(t)), harness.ReadFile(t, s.keyFile)}, nil))
	command(databaseName, "master-key", "rotate")
	command(databaseName, "backup", filepath.Join(dir, "backup"))
	command("restored", "restore", filepath.Join(dir, "backup"))
	l.progress()
	l.verify()
	if failed := l.failures.Load(); failed != 0 {
		t.Errorf("%d requests failed", failed)
	}
}

func TestAKillDuringAMigrationLeavesNothingToRepair(t *testing.T) {
	t.Parallel()
	p := startPostgres(t)
	// An uncommitted table of the same name stops the migration when it is nearly done.
	obstacle, err := p.connect(databaseName)
	harness.Check(t, err)
	_, err = obstacle.Exec(t.Context(), "BEGIN; CREATE TABLE jobs ()")
	harness.Check(t, err)
	url := databaseURL(databaseName, p.address)
	first := harness.NewProcess(t, "caserver", "caserver", "init", "--data-dir", t.TempDir(),
		"--database-url", url, "--master-key-file", newKeyFile(t)).Start()
	p.await("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'transactionid')")
	first.Kill()
	harness.Check(t, obstacle.Close(t.Context()))

	startService(t, url, 1).replicas[0].Sign("prod", "etcd-peer", newRequest())
}

func TestAStartThatFailsNamesNoDetailOfTheDatabase(t *testing.T) {
	t.Parallel()
	p := startPostgres(t)
	good := databaseURL(databaseName, p.address)
	for url, cause := range map[string]string{
		databaseURL(databaseName+"2", p.address):                  "does not exist",
		databaseURL(databaseName, harness.FreeAddress(t)):         "does not answer",
		strings.Replace(good, databaseUser, databaseUser+"2", 1):  "refused the user",
		strings.Replace(good, "@", "%zz@", 1):                     "cannot be read",
		good + "&options=-c%20default_transaction_read_only%3Don": "read-only",
	} {
		for _, command := range [][]string{{"serve", "--listen", harness.FreeAddress(t)}, {"init"}, {"recover-admin"}} {
			_, err := harness.Try(harness.Command(t, "caserver", append(command, "--data-dir", t.TempDir(), "--database-url", url, "--master-key-file", newKeyFile(t))...))
			if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), p.address) {
				t.Fatalf("want a failure with %q and no address, got: %v", cause, err)
			}
			wantNoDatabaseDetail(t, err.Error())
		}
	}
	harness.Refused(t, harness.Command(t, "caserver", "init", "--data-dir", t.TempDir(),
		"--database-url", databaseURL("postgres", p.address), "--master-key-file", newKeyFile(t)), "lacks a privilege")
}
