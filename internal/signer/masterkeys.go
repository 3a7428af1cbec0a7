package signer

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"

	"caserver/internal/pki"
)

// Reload reads the master key file again, and returns the IDs of its keys in order.
func (s *Signer) Reload() ([]string, error) {
	ring, err := readKeyring(s.file)
	if err != nil {
		return nil, err
	}
	var ids []string
	for _, key := range ring {
		s.seen.LoadOrStore(key.id, key)
		ids = append(ids, key.id)
	}
	s.ring.Store(&ring)
	return ids, nil
}

// masterKey reads the file again for an unknown ID, so that a key added to it needs no restart.
func (s *Signer) masterKey(id string) (masterKey, error) {
	if key, ok := s.seen.Load(id); ok {
		return key.(masterKey), nil
	}
	if _, err := s.Reload(); err != nil {
		return masterKey{}, err
	}
	if key, ok := s.seen.Load(id); ok {
		return key.(masterKey), nil
	}
	return masterKey{}, fmt.Errorf("the database's keys are sealed under a master key that %s does not hold (its ID is %s); give the file that belongs to this database", s.file, id)
}

// CheckMasterKeys fails unless every one of the master keys is at hand.
func (s *Signer) CheckMasterKeys(ids []string) error {
	for _, id := range ids {
		if _, err := s.masterKey(id); err != nil {
			return err
		}
	}
	return nil
}

// AddMasterKey puts a new key first in the file. The file keeps its other lines, its owner and its mode, and is
// durable on return, so nothing is ever sealed under a key that a crash could lose.
func (s *Signer) AddMasterKey() error {
	if err := prepend(s.file, NewMasterKey()); err != nil {
		return fmt.Errorf("cannot add a key to the master key file; put a new one first in it by hand, and run this again: %w", err)
	}
	return nil
}

func prepend(link string, line []byte) error {
	path, err := filepath.EvalSymlinks(link)
	if err != nil {
		return err
	}
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	old, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(info.Mode().Perm()))
	if err != nil {
		return err
	}
	defer file.Cleanup()
	owner := info.Sys().(*syscall.Stat_t)
	_, err = file.Write(append(line, pki.Text(old)...))
	if err := errors.Join(err, file.Chown(int(owner.Uid), int(owner.Gid))); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(file.CloseAtomicallyReplace(), dir.Sync(), dir.Close())
}
