package main

import (
	"bytes"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/procfs"
)

// A process is a running program, by its ID.
type process int

// start runs a program until stop is called or the scope ends. It inherits no setting but PATH.
func (l *lab) start(env []string, program string, args ...string) (p process, stop func()) {
	dir := l.folder()
	log := must(os.Create(filepath.Join(dir, "log")))
	defer log.Close()
	cmd := exec.Command(program, args...)
	cmd.Env = append(env, "PATH="+os.Getenv("PATH"), "HOME="+dir)
	cmd.Stdout, cmd.Stderr = log, log
	check(cmd.Start())
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		if cmd.Wait(); cmd.ProcessState.ExitCode() > 0 {
			said, _ := os.ReadFile(log.Name())
			os.Stderr.Write(said[max(0, len(said)-2000):])
		}
	}()
	stop = sync.OnceFunc(func() {
		cmd.Process.Signal(syscall.SIGTERM)
		<-exited
	})
	l.later(stop)
	return process(cmd.Process.Pid), stop
}

func output(cmd *exec.Cmd) string {
	var complaint bytes.Buffer
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		fail("%s: %w\n%s%s", cmd, err, out, &complaint)
	}
	return strings.TrimSpace(string(out))
}

func writeFile(dir, name string, content []byte) string {
	path := filepath.Join(dir, name)
	check(os.MkdirAll(filepath.Dir(path), 0o700))
	check(os.WriteFile(path, content, 0o600))
	return path
}

func freeAddress() string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return listener.Addr().String()
}

// tick is the unit of the processor times in /proc.
const tick = 10 * time.Millisecond

func (p process) stat() procfs.ProcStat { return must(must(procfs.NewProc(int(p))).Stat()) }

// cpu is the processor time of this process alone.
func (p process) cpu() time.Duration {
	stat := p.stat()
	return time.Duration(stat.UTime+stat.STime) * tick
}

// familyCPU adds the time of its children, living and dead.
func (p process) familyCPU() (total time.Duration) {
	for _, other := range must(procfs.AllProcs()) {
		// A process may end while the list is read.
		if stat, err := other.Stat(); err == nil && (stat.PID == int(p) || stat.PPID == int(p)) {
			total += time.Duration(int(stat.UTime+stat.STime)+stat.CUTime+stat.CSTime) * tick
		}
	}
	return total
}

// megabytes is its resident memory.
func (p process) megabytes() int { return p.stat().ResidentMemory() / 1e6 }

// A database is a connection to a Postgres on this machine.
type database struct {
	*pgx.Conn
	postmaster process
}

func (l *lab) connect(url string) *database {
	db := &database{Conn: must(pgx.Connect(l.ctx, url))}
	l.later(func() { db.Close(l.ctx) })
	pid := query[string](l, db, `SELECT split_part(pg_read_file('postmaster.pid'), E'\n', 1)`)
	db.postmaster = process(must(strconv.Atoi(pid)))
	return db
}

func query[T any](l *lab, db *database, sql string, args ...any) (value T) {
	check(db.QueryRow(l.ctx, sql, args...).Scan(&value))
	return value
}

// A cost is processor time, by who spent it.
type cost struct{ server, postgres, generator time.Duration }

// meter returns what adds the cost from now on to a total.
func meter(server process, db *database, total *cost) func() {
	read := func() cost { return cost{server.cpu(), db.postmaster.familyCPU(), process(os.Getpid()).cpu()} }
	before := read()
	return func() {
		after := read()
		total.server += after.server - before.server
		total.postgres += after.postgres - before.postgres
		total.generator += after.generator - before.generator
	}
}
