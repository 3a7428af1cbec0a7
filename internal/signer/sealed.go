package signer

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"runtime"
	"sync"
	"weak"

	"caserver/internal/ca"
)

// sealedKeys is the key store whose keys are in their generations' rows, sealed under a master key.
type sealedKeys struct {
	signer *Signer
	// unsealed has a key for as long as the loaded generation that it came from is in use. A cluster is loaded
	// anew when it changes, so a retired key leaves memory too.
	unsealed sync.Map
}

func (k *sealedKeys) Open(_ context.Context, g *ca.Generation) (crypto.Signer, error) {
	loaded := weak.Make(g)
	if key, ok := k.unsealed.Load(loaded); ok {
		return key.(crypto.Signer), nil
	}
	key, err := k.signer.KeyOf(g)
	if err != nil {
		return nil, err
	}
	if _, known := k.unsealed.LoadOrStore(loaded, key.private); !known {
		runtime.AddCleanup(g, func(loaded weak.Pointer[ca.Generation]) { k.unsealed.Delete(loaded) }, loaded)
	}
	return key.private, nil
}

// associatedData binds a sealed key to its row, so that it cannot be moved to another CA or cluster.
func associatedData(g *ca.Generation) []byte {
	return fmt.Appendf(nil, "caserver key/%s/%s/%d/%s", g.Cluster, g.CA, g.Number, g.KeyHash)
}

// Seal gives a generation its key, sealed under the master key that the database already uses. Only for a database
// that uses none does it take the first of this replica's file. So only a rotation, which waits for every replica,
// brings a new master key into use.
func (s *Signer) Seal(g *ca.Generation, key Key, masterKeysInUse []string) (err error) {
	master := (*s.ring.Load())[0]
	if len(masterKeysInUse) > 0 {
		if master, err = s.masterKey(masterKeysInUse[0]); err != nil {
			return err
		}
	}
	der, err := x509.MarshalPKCS8PrivateKey(key.private)
	if err != nil {
		return err
	}
	defer clear(der)
	g.MasterKeyID, g.SealedKey = master.id, master.aead.Seal(nil, nil, der, associatedData(g))
	return nil
}

// Reseal seals a generation's key under another master key.
func (s *Signer) Reseal(g *ca.Generation, masterKeyID string) error {
	key, err := s.KeyOf(g)
	if err != nil {
		return err
	}
	return s.Seal(g, key, []string{masterKeyID})
}

// KeyOf unseals a generation's key.
func (s *Signer) KeyOf(g *ca.Generation) (Key, error) {
	master, err := s.masterKey(g.MasterKeyID)
	if err != nil {
		return Key{}, err
	}
	der, err := master.aead.Open(nil, nil, g.SealedKey, associatedData(g))
	if err != nil {
		return Key{}, fmt.Errorf("the sealed key of CA %q in cluster %q was changed or moved; restore the database from a backup", g.CA, g.Cluster)
	}
	private, err := x509.ParsePKCS8PrivateKey(der)
	if err != nil {
		return Key{}, err
	}
	return Key{private.(crypto.Signer)}, nil
}
