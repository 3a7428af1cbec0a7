package localpg

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	homeName    = "postgres"
	dataName    = "data"
	stagingName = "data.unfinished"
	pidName     = "postmaster.pid"

	pollInterval  = 10 * time.Millisecond
	orphanTimeout = 30 * time.Second
)

// settings go on the command line, where no edit of postgresql.conf can weaken them.
var settings = []string{
	"listen_addresses=",
	"port=" + port,
	"unix_socket_permissions=0700",
	"fsync=on",
	"synchronous_commit=on",
	"full_page_writes=on",
	"shared_buffers=256MB",
	"max_wal_size=4GB",
	"max_connections=300",
	"jit=off",
	// The default is for spinning disks, and has searches read whole tables.
	"random_page_cost=1.1",
	// Failed statements quote rows, which have no place in a log.
	"log_min_messages=log",
	"log_min_error_statement=panic",
	"log_checkpoints=off",
}

// instance is the files of one private Postgres, held exclusively from openInstance to close.
type instance struct {
	home    string
	account *syscall.Credential
	lock    *os.File
	log     *os.File
	socket  socket
}

func openInstance(dir string) (_ *instance, err error) {
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	inst := &instance{home: filepath.Join(dir, homeName)}
	if err := os.MkdirAll(inst.home, 0o700); err != nil {
		return nil, err
	}
	if inst.lock, err = os.OpenFile(inst.home+".lock", os.O_CREATE|os.O_RDWR, 0o600); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			inst.lock.Close()
			inst.log.Close()
		}
	}()
	locked, err := tryLock(inst.lock)
	if err != nil {
		return nil, err
	}
	if !locked {
		return nil, fmt.Errorf("%w: stop the one that serves %s, or choose another --data-dir", ErrInUse, dir)
	}
	// Connections need no password, so this mode is what keeps other users out.
	if err := os.Chmod(inst.home, 0o700); err != nil {
		return nil, err
	}
	if inst.account, err = accountFor(inst.home); err != nil {
		return nil, err
	}
	if inst.log, err = os.OpenFile(inst.home+".log", os.O_CREATE|os.O_WRONLY|os.O_TRUNC|os.O_APPEND, 0o600); err != nil {
		return nil, err
	}
	if inst.socket, err = openSocket(inst.home); err != nil {
		return nil, err
	}
	return inst, nil
}

func (i *instance) close() {
	i.socket.release()
	i.log.Close()
	// Closing is not enough while a child that is between fork and exec shares the descriptor.
	_ = syscall.Flock(int(i.lock.Fd()), syscall.LOCK_UN)
	i.lock.Close()
}

// launch starts Postgres from whatever state the last run left, and waits until it is ready.
func (i *instance) launch(ctx context.Context) (*process, error) {
	home, err := os.Open(i.home)
	if err != nil {
		return nil, err
	}
	defer home.Close()
	if err := i.waitForOrphans(ctx, home); err != nil {
		return nil, err
	}
	bin, err := i.ensureDatabase(ctx, home)
	if err != nil {
		return nil, err
	}
	// No Postgres lives here now, but it would refuse to start if the pid in either file has
	// since gone to another process or a zombie.
	for _, stale := range []string{filepath.Join(dataName, pidName), socketName + ".lock"} {
		if err := os.RemoveAll(filepath.Join(i.home, stale)); err != nil {
			return nil, err
		}
	}
	args := []string{"-D", filepath.Join(i.childHome(), dataName), "-k", i.childHome()}
	for _, setting := range settings {
		args = append(args, "-c", setting)
	}
	postgres, err := startProcess(i.command(home, filepath.Join(bin, "postgres"), args...))
	if err != nil {
		return nil, err
	}
	if err := i.awaitReady(ctx, postgres); err != nil {
		return nil, errors.Join(err, postgres.shutDown())
	}
	return postgres, nil
}

// waitForOrphans locks home. Every Postgres process inherits that descriptor, so getting the lock
// proves that none from an earlier run is left.
func (i *instance) waitForOrphans(ctx context.Context, home *os.File) error {
	ctx, cancel := context.WithTimeout(ctx, orphanTimeout)
	defer cancel()
	for {
		if locked, err := tryLock(home); locked || err != nil {
			return err
		}
		// The recorded pid is surely Postgres's own only while its socket answers.
		if pid, ok := i.recordedPID(); ok && i.socket.answers() {
			_ = syscall.Kill(pid, syscall.SIGQUIT)
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("processes of an earlier run still use %s; end them and start again: %w", i.home, ctx.Err())
		case <-time.After(pollInterval):
		}
	}
}

func (i *instance) recordedPID() (int, bool) {
	content, err := os.ReadFile(filepath.Join(i.home, dataName, pidName))
	if err != nil {
		return 0, false
	}
	first, _, _ := strings.Cut(string(content), "\n")
	pid, err := strconv.Atoi(first)
	return pid, err == nil && pid > 1
}

// ensureDatabase creates the database if there is none, and returns the binaries that fit it.
func (i *instance) ensureDatabase(ctx context.Context, home *os.File) (bin string, err error) {
	data := filepath.Join(i.home, dataName)
	if _, err := os.Lstat(data); errors.Is(err, fs.ErrNotExist) {
		if bin, err = binariesForNew(i.account); err != nil {
			return "", err
		}
		return bin, i.initialise(ctx, home, bin)
	}
	version, err := os.ReadFile(filepath.Join(data, "PG_VERSION"))
	if err != nil {
		return "", fmt.Errorf("%s is not a whole database and is left untouched; restore it from a backup: %w", data, err)
	}
	return binariesFor(strings.TrimSpace(string(version)), i.account)
}

// initialise runs initdb beside the final place and renames the result, so that an interrupted
// run can be told from a database and thrown away.
func (i *instance) initialise(ctx context.Context, home *os.File, bin string) error {
	staging := filepath.Join(i.home, stagingName)
	if err := os.RemoveAll(staging); err != nil {
		return err
	}
	initdb, err := startProcess(i.command(home, filepath.Join(bin, "initdb"),
		"-D", filepath.Join(i.childHome(), stagingName), "--username", role,
		"--auth-local=trust", "--auth-host=reject", "--encoding=UTF8", "--locale=C",
		// Commits stand still while a segment is made, which for the default of 16 MB takes up to 60 ms.
		"--wal-segsize=2"))
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return errors.Join(ctx.Err(), initdb.shutDown())
	case <-initdb.exited:
	}
	if initdb.err != nil {
		return fmt.Errorf("initdb failed (%w): %s", initdb.err, i.logTail())
	}
	if err := os.Rename(staging, filepath.Join(i.home, dataName)); err != nil {
		return err
	}
	return home.Sync()
}

func (i *instance) command(home *os.File, program string, args ...string) *exec.Cmd {
	cmd := commandAs(i.account, program, args...)
	cmd.ExtraFiles = []*os.File{home}
	cmd.Stdout, cmd.Stderr = i.log, i.log
	return cmd
}

// awaitReady has no limit of its own, because recovery after a crash takes as long as it takes.
func (i *instance) awaitReady(ctx context.Context, postgres *process) error {
	for pause := pollInterval; ; pause = min(pause+pollInterval, time.Second) {
		if conn, err := pgconn.Connect(ctx, i.socket.url()); err == nil {
			return conn.Close(ctx)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-postgres.exited:
			return fmt.Errorf("it stopped while starting (%v): %s", postgres.err, i.logTail())
		case <-time.After(pause):
		}
	}
}

func (i *instance) logTail() string {
	content, _ := os.ReadFile(i.log.Name())
	lines := strings.Split(strings.TrimSpace(string(content)), "\n")
	return fmt.Sprintf("%s ends with:\n%s", i.log.Name(), strings.Join(lines[max(0, len(lines)-5):], "\n"))
}
