//go:build e2e

package harness

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

const logLinesKept = 40

// A Process is a long-running program that can be stopped and started again. It is killed when the
// test ends, and the end of its log is shown if the test failed.
type Process struct {
	Name string
	// Args and Env (which adds to the test's) apply from the next start.
	Args, Env []string
	// Ready says whether the program serves. Nil means as soon as it runs.
	Ready func() error
	// Grace is how long it has to end after SIGTERM.
	Grace time.Duration

	t       testing.TB
	path    string
	logPath string

	mu     sync.Mutex
	cmd    *exec.Cmd
	exited chan struct{}
	starts int
}

// NewProcess prepares a program, found as by Program, without starting it. Make the folders that it
// writes to first, so that they are removed after it has ended.
func NewProcess(t testing.TB, name, program string, args ...string) *Process {
	t.Helper()
	p := &Process{Name: name, Args: args, Grace: 20 * time.Second, t: t, path: Program(t, program), logPath: filepath.Join(t.TempDir(), "log")}
	t.Cleanup(func() {
		p.Kill()
		if t.Failed() && p.Starts() > 0 {
			lines := strings.Split(strings.TrimSpace(p.Log()), "\n")
			t.Logf("the log of %s ends:\n%s", name, strings.Join(lines[max(0, len(lines)-logLinesKept):], "\n"))
		}
	})
	return p
}

// Start starts the processes that are not running, all at once, and waits until each is ready.
func Start(processes ...*Process) {
	for _, p := range processes {
		p.t.Helper()
		p.Launch()
	}
	for _, p := range processes {
		p.WaitReady()
	}
}

// Start starts the process unless it runs, and waits until it is ready.
func (p *Process) Start() *Process {
	p.t.Helper()
	Start(p)
	return p
}

// Launch starts the process unless it runs, and does not wait.
func (p *Process) Launch() {
	p.t.Helper()
	p.mu.Lock()
	defer p.mu.Unlock()
	Check(p.t, p.spawn())
}

// WaitReady fails at once if the process has ended.
func (p *Process) WaitReady() {
	p.t.Helper()
	Eventually(p.t, p.Name, func() error {
		if !p.Running() {
			p.t.Fatalf("%s ended before it was ready", p.Name)
		}
		if p.Ready == nil {
			return nil
		}
		return p.Ready()
	})
}

// Stop sends SIGTERM, and SIGKILL if that is not enough. It returns the exit code, or -1 after death by a signal.
func (p *Process) Stop() int { return p.end(syscall.SIGTERM) }

// Kill is kill -9 of the process alone, not of its children.
func (p *Process) Kill() { p.end(syscall.SIGKILL) }

// Restart stops the process and starts it again, and waits until it is ready.
func (p *Process) Restart() {
	p.t.Helper()
	p.Stop()
	p.Start()
}

// RestartCommand returns a shell command that restarts the process. Like a service manager, it
// returns once the new process runs, which is before it serves. It does nothing before the first start.
func (p *Process) RestartCommand() string {
	control := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.starts == 0 {
			return
		}
		p.signalAndWait(syscall.SIGTERM)
		if err := p.spawn(); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	}))
	p.t.Cleanup(control.Close)
	return fmt.Sprintf("%s -sS --fail-with-body -X POST %s", Program(p.t, "curl"), control.URL)
}

// Running reports whether the process is alive.
func (p *Process) Running() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.alive()
}

// Starts counts the starts so far, the first included.
func (p *Process) Starts() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.starts
}

// PID is the process ID of the latest start.
func (p *Process) PID() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.cmd.Process.Pid
}

// Log returns what the process has written to either stream, over all its starts.
func (p *Process) Log() string {
	data, _ := os.ReadFile(p.logPath)
	return string(data)
}

func (p *Process) end(signal syscall.Signal) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cmd == nil {
		return 0
	}
	p.signalAndWait(signal)
	return p.cmd.ProcessState.ExitCode()
}

func (p *Process) alive() bool {
	select {
	case <-p.exited:
		return false
	default:
		return p.cmd != nil
	}
}

func (p *Process) spawn() error {
	if p.alive() {
		return nil
	}
	log, err := os.OpenFile(p.logPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(p.path, p.Args...)
	cmd.Env = append(environment(), p.Env...)
	cmd.Stdout, cmd.Stderr = log, log
	// A test binary that times out or is killed runs no clean-up.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("starting %s: %w", p.Name, err)
	}
	exited := make(chan struct{})
	go func() {
		cmd.Wait()
		close(exited)
	}()
	p.cmd, p.exited = cmd, exited
	p.starts++
	return nil
}

func (p *Process) signalAndWait(signal syscall.Signal) {
	p.cmd.Process.Signal(signal)
	select {
	case <-p.exited:
	case <-time.After(p.Grace):
		p.cmd.Process.Kill()
		<-p.exited
	}
}
