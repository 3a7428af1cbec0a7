//go:build e2e

// Package faults runs replicas of caserver on a Postgres that is killed, partitioned, failed over, pooled and filled.
package faults

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"caserver/internal/localpg"
	"caserver/test/e2e/harness"
)

// No log or error of the service may hold any of these.
const (
	databaseUser     = "keeper"
	databasePassword = "hunter2hunter2"
	databaseName     = "ledger"
)

// settings make asynchronous commits the default and slow to reach the disk, so that a kill loses any that the
// service lets happen. Only processes are killed, so fsync would change nothing.
const settings = `
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
dynamic_shared_memory_type = mmap
shared_buffers = 32MB
fsync = off
synchronous_commit = off
wal_writer_delay = 10s
wal_retrieve_retry_interval = 100ms
`

// unprivileged runs a program that refuses root. Killing it kills all of its processes, as a power cut would.
var unprivileged = []string{"unshare", "--map-user=1", "--map-group=1", "--pid", "--ipc", "--fork", "--kill-child"}

// A postgres is a server on TCP whose process the test controls.
type postgres struct {
	*harness.Process
	t                 *testing.T
	bin, dir, address string
	// inside is the command that enters the namespace of its disk, if it has one.
	inside []string
}

// newPostgres prepares a server with no data. Bin is empty for the system's version.
func newPostgres(t *testing.T, bin, dir string, inside ...string) *postgres {
	if bin == "" {
		var err error
		bin, err = localpg.Binaries()
		harness.Check(t, err)
	}
	p := &postgres{t: t, bin: bin, dir: filepath.Join(dir, "data"), address: harness.FreeAddress(t), inside: inside}
	_, port, _ := net.SplitHostPort(p.address)
	args := p.command("postgres", "-D", p.dir, "-p", port)
	for setting := range strings.Lines(strings.TrimSpace(settings)) {
		args = append(args, "-c", strings.NewReplacer(" ", "", "'", "", "\n", "").Replace(setting))
	}
	p.Process = harness.NewProcess(t, "postgres", args[0], args[1:]...)
	p.Ready = func() error { return p.try("postgres", "SELECT") }
	return p
}

func startPostgres(t *testing.T) *postgres { return newPostgres(t, "", t.TempDir()).initialise() }

func (p *postgres) command(program string, args ...string) []string {
	return slices.Concat(p.inside, unprivileged, []string{filepath.Join(p.bin, program)}, args)
}

func (p *postgres) run(program string, args ...string) {
	p.t.Helper()
	command := p.command(program, args...)
	harness.Run(p.t, command[0], command[1:]...)
}

// initialise gives the service a user that owns its database and has no other privilege.
func (p *postgres) initialise() *postgres {
	p.run("initdb", "-D", p.dir, "-U", "postgres", "--auth=trust", "--no-sync", "--wal-segsize=1", "--encoding=UTF8", "--locale=C")
	p.Start()
	p.exec("postgres", "CREATE USER "+databaseUser)
	p.createDatabase(databaseName)
	return p
}

func (p *postgres) createDatabase(name string) {
	p.exec("postgres", "CREATE DATABASE "+name+" OWNER "+databaseUser)
	p.exec("postgres", "CHECKPOINT")
}

func (p *postgres) connect(database string) (*pgx.Conn, error) {
	return pgx.Connect(context.Background(), "postgres://postgres@"+p.address+"/"+database+"?sslmode=disable")
}

// try runs a statement as the superuser, and scans its one row if there is anywhere to put it.
func (p *postgres) try(database, sql string, into ...any) error {
	ctx := context.Background()
	conn, err := p.connect(database)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	if len(into) > 0 {
		return conn.QueryRow(ctx, sql).Scan(into...)
	}
	_, err = conn.Exec(ctx, sql)
	return err
}

func (p *postgres) exec(database, sql string, into ...any) {
	p.t.Helper()
	harness.Check(p.t, p.try(database, sql, into...))
}

// await waits until a query returns true.
func (p *postgres) await(sql string) {
	p.t.Helper()
	harness.Eventually(p.t, sql, func() error {
		var holds bool
		if err := p.try("postgres", sql, &holds); err != nil || holds {
			return err
		}
		return fmt.Errorf("it is false")
	})
}

// kill returns once the server is gone.
func (p *postgres) kill() {
	p.Kill()
	harness.Eventually(p.t, "Postgres to die", func() error {
		conn, err := net.Dial("tcp", p.address)
		if err != nil {
			return nil
		}
		conn.Close()
		return fmt.Errorf("it still listens")
	})
}

// addStandby makes every commit that asks for it wait for a new, streaming standby.
func (p *postgres) addStandby() *postgres {
	p.exec("postgres", "ALTER SYSTEM SET synchronous_standby_names = '*'")
	p.exec("postgres", "ALTER SYSTEM SET wal_keep_size = '256MB'")
	p.exec("postgres", "SELECT pg_reload_conf()")
	standby := newPostgres(p.t, p.bin, p.t.TempDir())
	standby.follow(p)
	return standby
}

// follow replaces the data of a server that is down with a copy of the primary's.
func (p *postgres) follow(primary *postgres) {
	harness.Check(p.t, os.RemoveAll(p.dir))
	p.run("pg_basebackup", "-D", p.dir, "-d", "postgres://postgres@"+primary.address, "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest")
	p.Start()
	primary.await("SELECT EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync')")
}

func (p *postgres) promote() { p.exec("postgres", "SELECT pg_promote()") }

func databaseURL(database string, addresses ...string) string {
	return fmt.Sprintf("postgres://%s:%s@%s/%s?sslmode=disable", databaseUser, databasePassword, strings.Join(addresses, ","), database)
}
