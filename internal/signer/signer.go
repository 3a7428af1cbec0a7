// Package signer is the only code that touches the service's private keys. It seals them for the database,
// and signs leaves only from a policy.Plan.
package signer

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"fmt"
	"sync"
	"sync/atomic"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

// Signer holds the master keys, and is safe for concurrent use.
type Signer struct {
	file string
	// ring is the file as last read.
	ring atomic.Pointer[[]masterKey]
	// seen holds by ID every key that the file has held, so that a bad edit does not stop a running replica.
	seen sync.Map
}

// Open reads the master key file.
func Open(masterKeyFile string) (*Signer, error) {
	s := &Signer{file: masterKeyFile}
	_, err := s.Reload()
	return s, err
}

// A Key is a private key that other packages can pass around but not read.
type Key struct{ private crypto.Signer }

// GenerateKey makes a key. An RSA key takes a while, so make it before taking a lock.
func GenerateKey(keyType openapi.KeyType) (Key, error) {
	private, err := pki.GenerateKey(keyType)
	return Key{private}, err
}

// ImportKey reads a key that was made elsewhere.
func ImportKey(text string) (Key, error) {
	private, err := pki.ParsePrivateKey([]byte(text))
	if err == nil {
		err = pki.CheckKeyStrength(private.Public())
	}
	if err != nil {
		return Key{}, problem.New(problem.CAInvalid, "key: %v", err)
	}
	return Key{private}, nil
}

// Public returns the key's public half.
func (k Key) Public() crypto.PublicKey { return k.private.Public() }

// place binds a sealed key to its row, so that it cannot be moved to another CA or cluster.
func place(g *store.Generation) []byte {
	return fmt.Appendf(nil, "caserver key/%s/%s/%d/%s", g.Cluster, g.CA, g.Number, g.KeyHash)
}

func (master masterKey) seal(g *store.Generation, key Key) error {
	der, err := x509.MarshalPKCS8PrivateKey(key.private)
	if err != nil {
		return err
	}
	defer clear(der)
	g.PublicKey, g.KeyHash = key.Public(), pki.HashKey(key.Public())
	g.MasterKeyID, g.SealedKey = master.id, master.aead.Seal(nil, nil, der, place(g))
	return nil
}

// KeyOf opens a generation's key.
func (s *Signer) KeyOf(g *store.Generation) (Key, error) {
	if key, ok := g.Unsealed.Load().(Key); ok {
		return key, nil
	}
	master, err := s.masterKey(g.MasterKeyID)
	if err != nil {
		return Key{}, err
	}
	der, err := master.aead.Open(nil, nil, g.SealedKey, place(g))
	if err != nil {
		return Key{}, fmt.Errorf("the sealed key of CA %q in cluster %q was changed or moved; restore the database from a backup", g.CA, g.Cluster)
	}
	private, err := x509.ParsePKCS8PrivateKey(der)
	if err != nil {
		return Key{}, err
	}
	key := Key{private.(crypto.Signer)}
	g.Unsealed.Store(key)
	return key, nil
}

// Sign makes the planned certificate, if its key is proved. It is not issued until it is committed.
func (s *Signer) Sign(g *store.Generation, plan *policy.Plan, serial pki.Serial) ([]byte, error) {
	if err := plan.Prove(); err != nil {
		return nil, err
	}
	key, err := s.KeyOf(g)
	if err != nil {
		return nil, err
	}
	template, issuer, public := plan.Template(serial)
	return x509.CreateCertificate(rand.Reader, template, issuer, public, key.private)
}

// SignCRL signs a revocation list.
func (s *Signer) SignCRL(g *store.Generation, list *x509.RevocationList) ([]byte, error) {
	key, err := s.KeyOf(g)
	if err != nil {
		return nil, err
	}
	// kubeadm's CAs lack cRLSign. etcd reads only the serials, so their lists are still of use.
	issuer := *g.Chain[0]
	issuer.KeyUsage |= x509.KeyUsageCRLSign
	if len(issuer.SubjectKeyId) == 0 {
		issuer.SubjectKeyId = g.KeyHash[:20]
	}
	return x509.CreateRevocationList(rand.Reader, list, &issuer, key.private)
}

// ServiceAccountKey returns the one kind of private key that leaves the service, as PEM.
func (s *Signer) ServiceAccountKey(g *store.Generation) ([]byte, error) {
	if g.CA != policy.ServiceAccount {
		return nil, fmt.Errorf("the key of CA %q never leaves the service", g.CA)
	}
	key, err := s.KeyOf(g)
	if err != nil {
		return nil, err
	}
	return pki.EncodePrivateKey(key.private)
}
