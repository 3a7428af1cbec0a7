package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
)

// A lab holds what the parts of one run share.
type lab struct {
	options
	ctx      context.Context
	temp     string
	binary   string
	cleanups []func()
	verdicts table
	// seeded is the data directory with the million certificates, once a part has needed it.
	seeded string
}

func (l *lab) open() {
	l.temp = must(os.MkdirTemp("", "caserver-bench-"))
	l.later(func() { os.RemoveAll(l.temp) })
	// Under root, Postgres runs as another user.
	check(os.Chmod(l.temp, 0o711))
	l.binary = filepath.Join(l.temp, "caserver")
	output(exec.CommandContext(l.ctx, "go", "build", "-o", l.binary, "caserver/cmd/caserver"))

	machine := must(procfs.NewDefaultFS())
	fmt.Printf("%d cores of %s, %d GB, %s\n", runtime.NumCPU(), must(machine.CPUInfo())[0].ModelName, *must(machine.Meminfo()).MemTotal>>20, runtime.Version())
}

func (l *lab) runPart(p part) {
	defer l.scope()()
	p.run(l)
}

// later adds something to undo when the present scope ends.
func (l *lab) later(cleanup func()) { l.cleanups = append(l.cleanups, cleanup) }

// scope returns what undoes, in reverse, all that is begun from now on.
func (l *lab) scope() func() {
	mark := len(l.cleanups)
	return func() {
		for _, cleanup := range slices.Backward(l.cleanups[mark:]) {
			cleanup()
		}
		l.cleanups = l.cleanups[:mark]
	}
}

func (l *lab) folder() string {
	dir := must(os.MkdirTemp(l.temp, ""))
	check(os.Chmod(dir, 0o711))
	return dir
}

func (l *lab) sleep(d time.Duration) {
	select {
	case <-l.ctx.Done():
		check(l.ctx.Err())
	case <-time.After(d):
	}
}

// await returns once try succeeds.
func (l *lab) await(what string, try func() error) {
	deadline := time.Now().Add(time.Minute)
	for err := try(); err != nil; err = try() {
		if time.Now().After(deadline) {
			fail("waiting for %s: %w", what, err)
		}
		l.sleep(5 * time.Millisecond)
	}
}

// each calls do for every number below count, from several goroutines, and returns how long that took.
func (l *lab) each(count, goroutines int, do func(i int)) time.Duration {
	began := time.Now()
	var next atomic.Int64
	group, ctx := errgroup.WithContext(l.ctx)
	for range goroutines {
		group.Go(func() error {
			return attempt(func() {
				for i := int(next.Add(1)) - 1; i < count; i = int(next.Add(1)) - 1 {
					check(ctx.Err())
					do(i)
				}
			})
		})
	}
	check(group.Wait())
	return time.Since(began)
}

// A failure ends the run, since no figure counts after one. It travels as a panic, up to attempt.
type failure struct{ error }

func fail(format string, args ...any) { panic(failure{fmt.Errorf(format, args...)}) }

func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func attempt(do func()) (err error) {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case failure:
			err = cause.error
		default:
			panic(cause)
		}
	}()
	do()
	return nil
}
