package localpg

import (
	"fmt"
	"os"
	"syscall"
)

// childHome names the home folder by the descriptor that Postgres inherits. That name is short,
// and it works for an account that may not enter the folders above.
func (*instance) childHome() string { return "/proc/self/fd/3" }

// dieWithParent asks for Postgres's immediate shutdown when the service is killed.
func dieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGQUIT }

// alias uses a bare descriptor, since the garbage collector would close an os.File.
func alias(home string) (socket, error) {
	fd, err := syscall.Open(home, syscall.O_RDONLY|syscall.O_DIRECTORY|syscall.O_CLOEXEC, 0)
	if err != nil {
		return socket{}, &os.PathError{Op: "open", Path: home, Err: err}
	}
	return socket{dir: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd), release: func() { syscall.Close(fd) }}, nil
}
