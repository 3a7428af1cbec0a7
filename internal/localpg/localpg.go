// Package localpg runs the private Postgres of a service that was given no database: the real
// server, from the machine's own binaries, reachable only through a socket in the data directory.
//
// Inside the service's data directory it keeps:
//
//	postgres.lock   locked by the one process that runs this Postgres
//	postgres.log    what Postgres has said since that process started
//	postgres/       the socket; locked for as long as any Postgres process lives
//	postgres/data/  the database, which appears only once initdb has finished
package localpg

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// ErrInUse means that another process already runs the Postgres of this data directory.
var ErrInUse = errors.New("the data directory is in use by another caserver")

const restartPause = time.Second

// Server is a running private Postgres. It is started again whenever it dies, until Stop.
type Server struct {
	instance *instance
	stop     context.CancelFunc
	stopped  chan struct{}
	stopErr  error
}

// Start runs the Postgres kept under dir, creating it on first use, and returns once it accepts
// connections. ctx bounds the start only.
func Start(ctx context.Context, dir string) (*Server, error) {
	inst, err := openInstance(dir)
	if err != nil {
		return nil, fmt.Errorf("private Postgres: %w", err)
	}
	postgres, err := inst.launch(ctx)
	if err != nil {
		inst.close()
		return nil, fmt.Errorf("private Postgres: %w", err)
	}
	running, stop := context.WithCancel(context.Background())
	s := &Server{instance: inst, stop: stop, stopped: make(chan struct{})}
	go func() {
		defer close(s.stopped)
		defer inst.close()
		s.stopErr = s.supervise(running, postgres)
	}()
	return s, nil
}

// URL is the connection string. It holds no secret, since file permissions guard the socket,
// and it stays the same when Postgres restarts.
func (s *Server) URL() string { return s.instance.socket.url() }

// Stop shuts Postgres down cleanly and frees the data directory. It may be called more than once.
func (s *Server) Stop() error {
	s.stop()
	<-s.stopped
	return s.stopErr
}

// RunningURL gives the connection string of the Postgres that another process runs under dir,
// or false if none answers there. The string is good for the life of the calling process.
func RunningURL(dir string) (string, bool) {
	home, err := filepath.Abs(filepath.Join(dir, homeName))
	if err != nil {
		return "", false
	}
	sock, err := openSocket(home)
	if err != nil {
		return "", false
	}
	if !sock.answers() {
		sock.release()
		return "", false
	}
	return sock.url(), true
}

func (s *Server) supervise(ctx context.Context, postgres *process) error {
	for {
		select {
		case <-ctx.Done():
			return postgres.shutDown()
		case <-postgres.exited:
			slog.Error("the private Postgres stopped; starting it again", "cause", postgres.err, "log", s.instance.log.Name())
		}
		if postgres = s.relaunch(ctx); postgres == nil {
			return nil
		}
	}
}

// relaunch tries until Postgres is back, and returns nil if ctx ends first.
func (s *Server) relaunch(ctx context.Context) *process {
	for {
		postgres, err := s.instance.launch(ctx)
		if err == nil {
			return postgres
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(restartPause):
			slog.Error("the private Postgres did not start; trying again", "cause", err)
		}
	}
}

// tryLock takes an exclusive lock that the kernel drops when the last copy of f's descriptor
// closes. Unlike a pid file, it cannot go stale.
func tryLock(f *os.File) (bool, error) {
	err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("lock %s: %w", f.Name(), err)
	}
	return true, nil
}
