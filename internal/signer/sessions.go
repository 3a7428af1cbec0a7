package signer

import (
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
)

// Sessions seals what a browser keeps for the service, so that every replica can read it and nobody else.
type Sessions struct{ signer *Signer }

// Sessions gives no way to the CA keys.
func (s *Signer) Sessions() Sessions { return Sessions{s} }

// sessionAEAD derives a key, so that nothing a browser sends is ever tried against the master key itself.
func sessionAEAD(master []byte) (cipher.AEAD, error) {
	secret, err := hkdf.Expand(sha256.New, master, "caserver console sessions", masterKeySize)
	if err != nil {
		return nil, err
	}
	return newAEAD(secret)
}

// Seal encrypts and authenticates a session.
func (s Sessions) Seal(session []byte) []byte {
	return (*s.signer.ring.Load())[0].sessions.Seal(nil, nil, session, nil)
}

// Open returns nil unless one of the master keys sealed exactly these bytes.
func (s Sessions) Open(sealed []byte) []byte {
	for _, key := range *s.signer.ring.Load() {
		if session, err := key.sessions.Open(nil, nil, sealed, nil); err == nil {
			return session
		}
	}
	return nil
}
