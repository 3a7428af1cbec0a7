package localpg

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"time"
)

const shutdownTimeout = time.Minute

// process is a child whose err is set by the time exited closes.
type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
	err    error
}

func startProcess(cmd *exec.Cmd) (*process, error) {
	p := &process{cmd: cmd, exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// Linux sends the parent-death signal when the starting thread ends, so that thread is kept.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			p.err = cmd.Wait()
			close(p.exited)
		}
	}()
	return p, <-started
}

// shutDown asks for Postgres's fast shutdown, which ends sessions and writes a checkpoint.
func (p *process) shutDown() error {
	_ = p.cmd.Process.Signal(syscall.SIGINT)
	select {
	case <-p.exited:
		return nil
	case <-time.After(shutdownTimeout):
		_ = p.cmd.Process.Kill()
		<-p.exited
		return errors.New("the private Postgres did not shut down in time and was killed; it recovers at the next start")
	}
}

func commandAs(account *syscall.Credential, program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Dir = "/"
	// The service's environment holds its secrets, and PG* variables would change Postgres.
	cmd.Env = []string{"LC_ALL=C", "TZ=UTC", "PATH=/usr/bin:/bin"}
	// In a group of its own, Postgres outlasts a Ctrl-C until the service has drained.
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: account, Setpgid: true}
	dieWithParent(cmd.SysProcAttr)
	return cmd
}

// accountFor says whom Postgres runs as; nil is the current user. Postgres refuses root, so root
// runs it as the owner of home, and first gives a home of its own to the postgres account.
func accountFor(home string) (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	info, err := os.Stat(home)
	if err != nil {
		return nil, err
	}
	if owner := info.Sys().(*syscall.Stat_t); owner.Uid != 0 {
		return &syscall.Credential{Uid: owner.Uid, Gid: owner.Gid}, nil
	}
	postgres, err := user.Lookup("postgres")
	if err != nil {
		return nil, fmt.Errorf("it cannot run as root; run caserver as another user, or add a postgres account: %w", err)
	}
	uid, uidErr := strconv.Atoi(postgres.Uid)
	gid, gidErr := strconv.Atoi(postgres.Gid)
	if err := errors.Join(uidErr, gidErr); err != nil {
		return nil, err
	}
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, chownTree(home, uid, gid)
}

// chownTree changes the top last: until then the new owner cannot enter to swap a path, and an
// interrupted run is repeated.
func chownTree(top string, uid, gid int) error {
	var paths []string
	err := filepath.WalkDir(top+"/", func(path string, _ fs.DirEntry, err error) error {
		paths = append(paths, path)
		return err
	})
	if err != nil {
		return err
	}
	for _, path := range slices.Backward(paths) {
		if err := os.Lchown(path, uid, gid); err != nil {
			return err
		}
	}
	return nil
}
