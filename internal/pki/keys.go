package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
)

// A KeyType is an algorithm and size of key that can be generated.
type KeyType string

const (
	KeyTypeP256    KeyType = "ecdsa-p256"
	KeyTypeP384    KeyType = "ecdsa-p384"
	KeyTypeRSA2048 KeyType = "rsa-2048"
	KeyTypeRSA3072 KeyType = "rsa-3072"
	KeyTypeRSA4096 KeyType = "rsa-4096"
)

// GenerateKey makes a key of the given type.
func GenerateKey(keyType KeyType) (crypto.Signer, error) {
	switch keyType {
	case KeyTypeP256:
		return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case KeyTypeP384:
		return ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	case KeyTypeRSA2048:
		return rsa.GenerateKey(rand.Reader, 2048)
	case KeyTypeRSA3072:
		return rsa.GenerateKey(rand.Reader, 3072)
	case KeyTypeRSA4096:
		return rsa.GenerateKey(rand.Reader, 4096)
	}
	return nil, fmt.Errorf("key type %.40q is unknown; use ecdsa-p256, ecdsa-p384, rsa-2048, rsa-3072 or rsa-4096", keyType)
}

// DescribeKey names a public key's algorithm and size, such as "rsa-2048".
func DescribeKey(key crypto.PublicKey) string {
	switch key := key.(type) {
	case *rsa.PublicKey:
		return fmt.Sprintf("rsa-%d", key.N.BitLen())
	case *ecdsa.PublicKey:
		return fmt.Sprintf("ecdsa-p%d", key.Params().BitSize)
	case ed25519.PublicKey:
		return "ed25519"
	}
	return "of an unsupported algorithm"
}

// CheckKeyStrength accepts RSA from 2048 to 8192 bits, ECDSA P-256, P-384 and P-521, and Ed25519.
func CheckKeyStrength(key crypto.PublicKey) error {
	ok := false
	switch key := key.(type) {
	case *rsa.PublicKey:
		ok = key.N.BitLen() >= 2048 && key.N.BitLen() <= 8192
	case *ecdsa.PublicKey:
		ok = key.Params().BitSize >= 256
	case ed25519.PublicKey:
		ok = true
	}
	if !ok {
		return fmt.Errorf("the key is %s; use RSA from 2048 to 8192 bits, ECDSA P-256, P-384 or P-521, or Ed25519", DescribeKey(key))
	}
	return nil
}

// ParsePrivateKey reads the one PKCS#1, SEC1 or PKCS#8 key in data, and skips certificates and parameters.
func ParsePrivateKey(data []byte) (crypto.Signer, error) {
	blocks, err := readBlocks(data)
	if err != nil {
		return nil, err
	}
	var found crypto.Signer
	for _, b := range blocks {
		if b.label != "" && !b.isKey() {
			continue
		}
		if b.label == "ENCRYPTED PRIVATE KEY" {
			return nil, errors.New("the key is encrypted; remove the passphrase with: openssl pkey -in FILE")
		}
		if found != nil {
			return nil, errors.New("it holds more than one private key; keep only the one that is meant")
		}
		if found = parseKey(b.der); found == nil {
			return nil, errors.New("the key is damaged, or is not RSA, ECDSA on a named curve or Ed25519 as PKCS#1, SEC1 or PKCS#8")
		}
	}
	if found == nil {
		return nil, fmt.Errorf("it holds %s, not a private key", describe(blocks[0]))
	}
	return found, nil
}

func parseKey(der []byte) crypto.Signer {
	if key, err := x509.ParsePKCS8PrivateKey(der); err == nil {
		signer, _ := key.(crypto.Signer)
		return signer
	}
	if key, err := x509.ParsePKCS1PrivateKey(der); err == nil {
		return key
	}
	if key, err := x509.ParseECPrivateKey(der); err == nil {
		return key
	}
	return nil
}

// EncodePrivateKey writes a key as PKCS#8 PEM.
func EncodePrivateKey(key crypto.Signer) ([]byte, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return Encode("PRIVATE KEY", der), nil
}

// ParsePublicKeys reads the public keys, certificates and requests in data, and returns the key of each.
func ParsePublicKeys(data []byte) ([]crypto.PublicKey, error) {
	blocks, err := readBlocks(data)
	if err != nil {
		return nil, err
	}
	var keys []crypto.PublicKey
	for _, b := range blocks {
		if key, err := x509.ParsePKIXPublicKey(b.der); err == nil {
			keys = append(keys, key)
		} else if key, err := x509.ParsePKCS1PublicKey(b.der); err == nil {
			keys = append(keys, key)
		} else if certificate, err := x509.ParseCertificate(b.der); err == nil {
			keys = append(keys, certificate.PublicKey)
		} else if request, err := x509.ParseCertificateRequest(b.der); err == nil {
			keys = append(keys, request.PublicKey)
		} else {
			return nil, fmt.Errorf("it holds %s, from which no public key is taken", describe(b))
		}
	}
	return keys, nil
}

// A KeyHash is the SHA-256 of a SubjectPublicKeyInfo. It identifies a key whatever encoding it arrived in.
type KeyHash [sha256.Size]byte

// HashKey returns the hash of a public key, or the zero hash if its algorithm is unsupported.
func HashKey(key crypto.PublicKey) KeyHash {
	der, err := x509.MarshalPKIXPublicKey(key)
	if err != nil {
		return KeyHash{}
	}
	return sha256.Sum256(der)
}

func (h KeyHash) String() string { return hex.EncodeToString(h[:]) }

// KeyID is the kid that Kubernetes gives a service-account key.
func (h KeyHash) KeyID() string { return base64.RawURLEncoding.EncodeToString(h[:]) }

// SameKey reports whether two public keys are equal.
func SameKey(a, b crypto.PublicKey) bool {
	key, ok := a.(interface{ Equal(crypto.PublicKey) bool })
	return ok && key.Equal(b)
}

// ParseDigest reads a SHA-256 in hex, with or without colons and a label such as "sha256 Fingerprint=".
func ParseDigest(text string) (digest [sha256.Size]byte, ok bool) {
	text = strings.ToLower(text[strings.LastIndexByte(text, '=')+1:])
	raw, err := hex.DecodeString(strings.ReplaceAll(strings.TrimPrefix(strings.TrimSpace(text), "sha256:"), ":", ""))
	if err != nil || len(raw) != sha256.Size {
		return digest, false
	}
	return [sha256.Size]byte(raw), true
}
