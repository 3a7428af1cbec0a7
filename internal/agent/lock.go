package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
)

// Two locks guard a folder. Each pass locks the file caserver/lock, so a manual run and a resident agent (one that
// stays running) never overlap. The resident agent also locks the folder itself, so there is only one.

// ErrRunning means that another agent has the folder.
var ErrRunning = errors.New("another agent is running on this folder; stop it first, or let it do the work with --once")

// lockTimeout is how long a pass waits for the pass of another manual run.
const lockTimeout = 30 * time.Second

// tryLock returns ErrRunning if another has the lock.
func tryLock(path string) (unlock func(), err error) {
	open, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(open.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		open.Close()
		if errors.Is(err, syscall.EWOULDBLOCK) {
			return nil, ErrRunning
		}
		return nil, fmt.Errorf("locking %s: %w", path, err)
	}
	return func() {
		// A command that is just being started shares the descriptor, so closing it may not release the lock.
		syscall.Flock(int(open.Fd()), syscall.LOCK_UN)
		open.Close()
	}, nil
}

// hasResident reports whether an agent stays running on the folder.
func (a *Agent) hasResident() bool {
	unlock, err := tryLock(a.home())
	if err == nil {
		unlock()
	}
	return errors.Is(err, ErrRunning)
}

// lockPass waits until no other pass runs on the folder.
func (a *Agent) lockPass(ctx context.Context) (unlock func(), err error) {
	lock, err := os.OpenFile(a.home("lock"), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return nil, err
	}
	lock.Close()
	for began := time.Now(); ; sleep(ctx, 50*time.Millisecond) {
		unlock, err = tryLock(lock.Name())
		// A resident agent's pass may be in a long restart, but always ends, so that wait has no timeout.
		timedOut := ctx.Err() != nil || time.Since(began) > lockTimeout && !a.hasResident()
		if !errors.Is(err, ErrRunning) || timedOut {
			return unlock, err
		}
	}
}
