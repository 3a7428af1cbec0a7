package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
)

// Two locks guard a folder. Each pass holds that of the file caserver/lock, so a run by hand takes turns with an
// agent that stays running. That agent also holds the lock of the folder itself, so there is only one.

// ErrRunning means that another agent has the folder.
var ErrRunning = errors.New("another agent is running on this folder; stop it first, or let it do the work with --once")

// lockPatience is how long a pass waits for that of another run by hand.
const lockPatience = 30 * time.Second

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
		// The pass of an agent that stays running may be in a long restart, and is sure to end.
		givesUp := ctx.Err() != nil || time.Since(began) > lockPatience && !a.hasResident()
		if !errors.Is(err, ErrRunning) || givesUp {
			return unlock, err
		}
	}
}
