package signer

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"caserver/internal/pki"
)

const masterKeySize = 32

// A masterKey seals the service's private keys with AES-256-GCM.
type masterKey struct {
	// id names the key in the database, and tells nothing about it.
	id   string
	aead cipher.AEAD
	// sessions seals the console's cookies.
	sessions cipher.AEAD
}

func newAEAD(secret []byte) (cipher.AEAD, error) {
	block, err := aes.NewCipher(secret)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// NewMasterKey returns the text of a new master key file.
func NewMasterKey() []byte {
	key := make([]byte, masterKeySize)
	rand.Read(key)
	return []byte(base64.StdEncoding.EncodeToString(key) + "\n")
}

// readKeyring reads a master key file: one key a line. A new database, or a rotation, takes the first.
func readKeyring(path string) ([]masterKey, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the master key file %s is missing. Put your copy there, or name it with --master-key-file. A new key opens no existing database or backup; for a new service, make one with: openssl rand -base64 32", path)
	} else if err != nil {
		return nil, fmt.Errorf("the master key file cannot be read: %w", err)
	}
	var ring []masterKey
	for i, line := range strings.Split(pki.Text(data), "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
			continue
		}
		secret, err := base64.StdEncoding.DecodeString(line)
		if err != nil || len(secret) != masterKeySize {
			return nil, fmt.Errorf("line %d of the master key file %s is not 32 bytes in base64, as openssl rand -base64 32 writes them", i+1, path)
		}
		aead, err := newAEAD(secret)
		if err != nil {
			return nil, err
		}
		sessions, err := sessionAEAD(secret)
		if err != nil {
			return nil, err
		}
		id := sha256.Sum256(append([]byte("caserver master key id\x00"), secret...))
		ring = append(ring, masterKey{id: hex.EncodeToString(id[:8]), aead: aead, sessions: sessions})
	}
	if len(ring) == 0 {
		return nil, fmt.Errorf("the master key file %s is empty; restore it from its backup", path)
	}
	return ring, nil
}
