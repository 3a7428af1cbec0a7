package pki

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"strings"
	"time"
)

// A Usage is the side of a TLS connection that a certificate is for.
type Usage string

const (
	UsageServer Usage = "server"
	UsageClient Usage = "client"
)

// ExtendedUsage is how a certificate states each usage.
var ExtendedUsage = map[Usage]x509.ExtKeyUsage{
	UsageServer: x509.ExtKeyUsageServerAuth,
	UsageClient: x509.ExtKeyUsageClientAuth,
}

// ParseCertificates returns the certificates in data, in order, and skips keys. It fails if there is none.
func ParseCertificates(data []byte) ([]*x509.Certificate, error) {
	blocks, err := readBlocks(data)
	if err != nil {
		return nil, err
	}
	var certificates []*x509.Certificate
	for _, b := range blocks {
		if b.label != "" && !strings.HasSuffix(b.label, "CERTIFICATE") {
			continue
		}
		certificate, err := x509.ParseCertificate(b.der)
		if err != nil {
			return nil, fmt.Errorf("certificate %d cannot be read: %w", len(certificates)+1, err)
		}
		certificates = append(certificates, certificate)
	}
	if len(certificates) == 0 {
		return nil, fmt.Errorf("it holds %s, not a certificate", describe(blocks[0]))
	}
	return certificates, nil
}

// ParsePool reads a trust bundle.
func ParsePool(data []byte) (*x509.CertPool, error) {
	certificates, err := ParseCertificates(data)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	for _, certificate := range certificates {
		pool.AddCert(certificate)
	}
	return pool, nil
}

// Fingerprint is the SHA-256 of a DER certificate, in lower-case hex.
func Fingerprint(der []byte) string {
	sum := sha256.Sum256(der)
	return hex.EncodeToString(sum[:])
}

// SignedBy reports whether issuer's name and key made the certificate.
func SignedBy(certificate, issuer *x509.Certificate) bool {
	return bytes.Equal(certificate.RawIssuer, issuer.RawSubject) &&
		issuer.CheckSignature(certificate.SignatureAlgorithm, certificate.RawTBSCertificate, certificate.Signature) == nil
}

// RenewAfter is the time at two thirds of a certificate's life.
func RenewAfter(notBefore, notAfter time.Time) time.Time {
	return notBefore.Add(notAfter.Sub(notBefore) / 3 * 2).Truncate(time.Second)
}

// Notice is how long before its end a certificate counts as due: a quarter of its life, and a year at most.
// A kubelet rotates its own with as little as a tenth left, so only then is it late. A CA has no profile.
func Notice(profile string, notBefore, notAfter time.Time) time.Duration {
	if profile == "kubelet" || profile == "kubelet-serving" {
		return notAfter.Sub(notBefore) / 10
	}
	return min(notAfter.Sub(notBefore)/4, 365*24*time.Hour)
}

// IsRoot reports whether a certificate is self-signed.
func IsRoot(certificate *x509.Certificate) bool { return SignedBy(certificate, certificate) }

// EncodeChain writes certificates as PEM, in order.
func EncodeChain(chain []*x509.Certificate) []byte {
	var out []byte
	for _, certificate := range chain {
		out = append(out, EncodeCertificates(certificate.Raw)...)
	}
	return out
}

// ChainEnd is when the first certificate of a chain expires.
func ChainEnd(chain []*x509.Certificate) time.Time {
	end := chain[0].NotAfter
	for _, certificate := range chain[1:] {
		if certificate.NotAfter.Before(end) {
			end = certificate.NotAfter
		}
	}
	return end
}
