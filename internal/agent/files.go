package agent

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"
)

// A file is a path that the agent keeps, and who may read it.
type file struct {
	path    string
	private bool
	// owner is nil where the file keeps the owner that it has, since etcd and others often run as their own user.
	owner *owner
}

type owner struct {
	uid, gid int
	// shared lets the group read private files.
	shared bool
}

// read returns nil for a file that is missing or unreadable. In both cases the caller writes it again.
func (f file) read() []byte {
	data, _ := os.ReadFile(f.path)
	return data
}

func (f file) exists() bool {
	_, err := os.Stat(f.path)
	return err == nil
}

// attributes are those that the file should have, given those that it has; info is nil for a new file.
func (f file) attributes(info fs.FileInfo) (fs.FileMode, owner) {
	who := owner{uid: os.Geteuid(), gid: os.Getegid()}
	if f.owner != nil {
		who = *f.owner
	} else if info != nil {
		who = ownerOf(info)
	}
	switch {
	case !f.private:
		return 0o644, who
	case who.shared:
		return 0o640, who
	}
	return 0o600, who
}

// ownerOf returns a file's owner. A key that its group can read, and nobody else, counts as shared on purpose.
func ownerOf(info fs.FileInfo) owner {
	stat := info.Sys().(*syscall.Stat_t)
	return owner{uid: int(stat.Uid), gid: int(stat.Gid), shared: info.Mode()&0o047 == 0o040}
}

// write replaces the file in one rename, and returns once that is durable.
func (f file) write(data []byte) error { return f.writeAt(f.path, data) }

// writeAt gives another path this file's attributes.
func (f file) writeAt(path string, data []byte) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	removeLeftovers(path)
	info, _ := os.Stat(f.path)
	mode, who := f.attributes(info)
	pending, err := renameio.NewPendingFile(path, renameio.WithTempDir(dir), renameio.WithStaticPermissions(0o600))
	if err != nil {
		return err
	}
	defer pending.Cleanup()
	if err := setAttributes(pending.File, mode, who); err != nil {
		return err
	}
	if _, err := pending.Write(data); err != nil {
		return err
	}
	if err := pending.CloseAtomicallyReplace(); err != nil {
		return err
	}
	return syncDir(dir)
}

// keep writes the file unless it has this content.
func (f file) keep(data []byte) error {
	if bytes.Equal(f.read(), data) {
		return f.fixAttributes()
	}
	return f.write(data)
}

// remove deletes the file if it is there, and returns once that is durable. It does not follow a link.
func (f file) remove() error {
	if err := os.Remove(f.path); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return syncDir(filepath.Dir(f.path))
}

// fixAttributes corrects the mode and owner. It never follows a symlink, with which a user who can write to the folder
// could take ownership of another file.
func (f file) fixAttributes() error {
	open, err := os.OpenFile(f.path, os.O_RDONLY|syscall.O_NOFOLLOW, 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ELOOP) {
		return nil
	} else if err != nil {
		return err
	}
	defer open.Close()
	info, err := open.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return err
	}
	mode, who := f.attributes(info)
	return setAttributes(open, mode, who)
}

func setAttributes(open *os.File, mode fs.FileMode, who owner) error {
	info, err := open.Stat()
	if err != nil {
		return err
	}
	if has := ownerOf(info); has.uid != who.uid || has.gid != who.gid {
		if err := open.Chown(who.uid, who.gid); err != nil {
			return fmt.Errorf("%w; only root can give a file to another user", err)
		}
	}
	if info.Mode().Perm() == mode {
		return nil
	}
	return open.Chmod(mode)
}

// removeLeftovers deletes the temporary files of a write that was killed, which may hold a key.
func removeLeftovers(path string) {
	dir, base := filepath.Split(path)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if digits, found := strings.CutPrefix(entry.Name(), "."+base); found && len(digits) > 5 && strings.Trim(digits, "0123456789") == "" {
			os.RemoveAll(filepath.Join(dir, entry.Name()))
		}
	}
}

// pointAt makes path a link to target in one rename. The link is relative, so it also works inside a container.
func pointAt(path, target string) error {
	dir, err := filepath.EvalSymlinks(filepath.Dir(path))
	if err != nil {
		return err
	}
	relative, err := filepath.Rel(dir, target)
	if err != nil {
		return err
	}
	if err := renameio.Symlink(relative, path); err != nil {
		return err
	}
	return syncDir(dir)
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
