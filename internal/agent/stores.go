package agent

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"software.sslmate.com/src/go-pkcs12"

	"caserver/internal/pki"
)

// A credential is a key and the certificate that matches it, followed by any intermediates.
type credential struct {
	key    crypto.Signer
	keyPEM []byte
	chain  []*x509.Certificate
}

// newCredential returns nil unless the key is that of the first certificate.
func newCredential(key crypto.Signer, chain []*x509.Certificate) *credential {
	keyPEM, err := pki.EncodePrivateKey(key)
	if err != nil || !pki.SameKey(key.Public(), chain[0].PublicKey) {
		return nil
	}
	return &credential{key, keyPEM, chain}
}

// parseCredential returns nil for files that are missing, damaged or mismatched.
func parseCredential(certificatePEM, keyPEM []byte) *credential {
	chain, err := pki.ParseCertificates(certificatePEM)
	if err != nil {
		return nil
	}
	key, err := pki.ParsePrivateKey(keyPEM)
	if err != nil {
		return nil
	}
	return newCredential(key, chain)
}

func (c *credential) leaf() *x509.Certificate { return c.chain[0] }

func (c *credential) chainPEM() []byte { return pki.EncodeChain(c.chain) }

// serial is empty for a nil credential.
func (c *credential) serial() string {
	if c == nil {
		return ""
	}
	return serialOf(c.leaf())
}

func (c *credential) equal(other *credential) bool {
	return other != nil && sameCertificates(c.chain, other.chain)
}

func (c *credential) tls() *tls.Certificate {
	if c == nil {
		return &tls.Certificate{}
	}
	return &tls.Certificate{Certificate: rawCertificates(c.chain), PrivateKey: c.key, Leaf: c.leaf()}
}

func serialOf(certificate *x509.Certificate) string {
	return pki.SerialOf(certificate.SerialNumber).String()
}

func sameCertificates(a, b []*x509.Certificate) bool {
	return slices.EqualFunc(a, b, (*x509.Certificate).Equal)
}

func rawCertificates(certificates []*x509.Certificate) (ders [][]byte) {
	for _, certificate := range certificates {
		ders = append(ders, certificate.Raw)
	}
	return ders
}

// A keyStore is one place and format in which a program finds its credential.
type keyStore interface {
	// load returns nil unless the store holds a whole credential.
	load() *credential
	save(*credential) error
	files() []file
}

// A trustStore is one place and format in which a program finds the CAs that it trusts.
type trustStore interface {
	loadTrust() []*x509.Certificate
	saveTrust([]*x509.Certificate) error
	files() []file
}

func (f file) files() []file { return []file{f} }

// pemStore chooses between one file and two.
func pemStore(certificate, key string, who *owner) keyStore {
	combined := combinedPEM{file{key, true, who}}
	switch {
	case certificate != key:
		return newPair(certificate, key, who)
	case strings.HasPrefix(filepath.Base(key), "kubelet-") && strings.HasSuffix(key, kubeletLinkSuffix):
		return kubeletPEM{combined}
	}
	return combined
}

// combinedPEM holds the chain and then the key in one file.
type combinedPEM struct{ file }

func (s combinedPEM) load() *credential {
	data := s.read()
	return parseCredential(data, data)
}

func (s combinedPEM) save(c *credential) error { return s.write(append(c.chainPEM(), c.keyPEM...)) }

const kubeletLinkSuffix = "current.pem"

// kubeletPEM is a link to a dated file. The kubelet stops rotating if it finds a plain file there.
type kubeletPEM struct{ combinedPEM }

func (s kubeletPEM) save(c *credential) error {
	dated := strings.TrimSuffix(s.path, kubeletLinkSuffix) + time.Now().Format("2006-01-02-15-04-05") + ".pem"
	if err := s.writeAt(dated, append(c.chainPEM(), c.keyPEM...)); err != nil {
		return err
	}
	resolved, err := filepath.EvalSymlinks(dated)
	if err != nil {
		return err
	}
	return pointAt(s.path, resolved)
}

type bundlePEM struct{ file }

func (s bundlePEM) loadTrust() []*x509.Certificate {
	certificates, _ := pki.ParseCertificates(s.read())
	return certificates
}

func (s bundlePEM) saveTrust(certificates []*x509.Certificate) error {
	return s.write(pki.EncodeChain(certificates))
}

// pkcs12File is a Java key store or trust store. One that its password does not open is written anew.
type pkcs12File struct {
	file
	password string
}

func (s pkcs12File) load() *credential {
	key, leaf, intermediates, err := pkcs12.DecodeChain(s.read(), s.password)
	signer, ok := key.(crypto.Signer)
	if err != nil || !ok {
		return nil
	}
	return newCredential(signer, append([]*x509.Certificate{leaf}, intermediates...))
}

func (s pkcs12File) save(c *credential) error {
	data, err := pkcs12.Modern2023.Encode(c.key, c.leaf(), c.chain[1:], s.password)
	if err != nil {
		return err
	}
	return s.write(data)
}

func (s pkcs12File) loadTrust() []*x509.Certificate {
	certificates, _ := pkcs12.DecodeTrustStore(s.read(), s.password)
	return certificates
}

// saveTrust names each entry by its fingerprint, since Java keeps one entry for a name and two generations may share a subject.
func (s pkcs12File) saveTrust(certificates []*x509.Certificate) error {
	var entries []pkcs12.TrustStoreEntry
	for _, certificate := range certificates {
		entries = append(entries, pkcs12.TrustStoreEntry{Cert: certificate, FriendlyName: "ca-" + pki.Fingerprint(certificate.Raw)[:16]})
	}
	data, err := pkcs12.Modern2023.EncodeTrustStoreEntries(entries, s.password)
	if err != nil {
		return err
	}
	return s.write(data)
}
