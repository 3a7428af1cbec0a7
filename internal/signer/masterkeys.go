package signer

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"

	"caserver/internal/pki"
	"caserver/internal/store"
)

// Reload reads the master key file again, and returns the IDs of its keys in order.
func (s *Signer) Reload() ([]string, error) {
	ring, err := readKeyring(s.file)
	if err != nil {
		return nil, err
	}
	for _, key := range ring {
		s.seen.LoadOrStore(key.id, key)
	}
	s.ring.Store(&ring)
	return store.Map(ring, func(key masterKey) string { return key.id }), nil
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

// sealingKey is the one that the database already uses, whatever comes first in this replica's file. So only a
// rotation, which waits for every replica, brings a new key into use.
func (s *Signer) sealingKey(ctx context.Context, tx *store.Tx) (masterKey, error) {
	ids, err := tx.MasterKeyIDs(ctx)
	if err != nil || len(ids) == 0 {
		return (*s.ring.Load())[0], err
	}
	return s.masterKey(ids[0])
}

// Reseal seals a generation's key under another master key.
func (s *Signer) Reseal(g *store.Generation, masterKeyID string) error {
	master, err := s.masterKey(masterKeyID)
	if err != nil {
		return err
	}
	key, err := s.KeyOf(g)
	if err != nil {
		return err
	}
	return master.seal(g, key)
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
