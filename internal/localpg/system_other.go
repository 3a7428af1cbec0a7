//go:build !linux

package localpg

import (
	"os"
	"path/filepath"
	"syscall"
)

func (i *instance) childHome() string { return i.socket.dir }

// dieWithParent has no means here; the next start ends an orphan instead.
func dieWithParent(*syscall.SysProcAttr) {}

func alias(home string) (socket, error) {
	dir, err := os.MkdirTemp("", "caserver")
	if err != nil {
		return socket{}, err
	}
	link := filepath.Join(dir, homeName)
	return socket{dir: link, release: func() { os.RemoveAll(dir) }}, os.Symlink(home, link)
}
