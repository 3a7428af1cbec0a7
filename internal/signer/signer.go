// Package signer is the only code that touches the service's private keys. It seals them for the database,
// and signs leaves only from a policy.Plan.
package signer

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"fmt"
	"sync"
	"sync/atomic"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
)

// A KeyStore holds the private keys of generations. It may be slow, so it is never called under a lock or in a transaction.
type KeyStore interface {
	// Open returns a signer for the generation's key, which may be used until the context ends.
	Open(context.Context, *ca.Generation) (crypto.Signer, error)
}

// Signer holds the master keys, and is safe for concurrent use.
type Signer struct {
	// Keys makes every signature of a stored generation. It starts as the store of sealed keys.
	Keys KeyStore

	file string
	// ring is the file as last read.
	ring atomic.Pointer[[]masterKey]
	// seen holds by ID every key that the file has held, so that a bad edit does not stop a running replica.
	seen sync.Map
}

// Open reads the master key file.
func Open(masterKeyFile string) (*Signer, error) {
	s := &Signer{file: masterKeyFile}
	s.Keys = &sealedKeys{signer: s}
	_, err := s.Reload()
	return s, err
}

// A Key is a private key that other packages can pass around but not read.
type Key struct{ private crypto.Signer }

// GenerateKey makes a key. An RSA key takes a while, so make it before taking a lock.
func GenerateKey(keyType pki.KeyType) (Key, error) {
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

// Sign makes the planned certificate. It is not issued until it is committed.
func (s *Signer) Sign(ctx context.Context, g *ca.Generation, plan *policy.Plan, serial pki.Serial) ([]byte, error) {
	key, err := s.Keys.Open(ctx, g)
	if err != nil {
		return nil, err
	}
	template, issuer, public := plan.Template(serial)
	return x509.CreateCertificate(rand.Reader, template, issuer, public, key)
}

// SignCRL signs a CRL.
func (s *Signer) SignCRL(ctx context.Context, g *ca.Generation, crl *x509.RevocationList) ([]byte, error) {
	key, err := s.Keys.Open(ctx, g)
	if err != nil {
		return nil, err
	}
	// kubeadm's CAs lack cRLSign. etcd reads only the serials, so their CRLs are still of use.
	issuer := *g.Chain[0]
	issuer.KeyUsage |= x509.KeyUsageCRLSign
	if len(issuer.SubjectKeyId) == 0 {
		issuer.SubjectKeyId = g.KeyHash[:20]
	}
	return x509.CreateRevocationList(rand.Reader, crl, &issuer, key)
}

// ServiceAccountKey returns the one kind of private key that leaves the service, as PEM.
func (s *Signer) ServiceAccountKey(g *ca.Generation) ([]byte, error) {
	if g.CA != ca.ServiceAccount {
		return nil, fmt.Errorf("the key of CA %q never leaves the service", g.CA)
	}
	key, err := s.KeyOf(g)
	if err != nil {
		return nil, err
	}
	return pki.EncodePrivateKey(key.private)
}
