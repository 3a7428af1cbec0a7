package signer

import (
	"cmp"
	"context"
	"crypto"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
)

const defaultLifetime = 3650 * 24 * time.Hour

const caUsage = x509.KeyUsageCertSign | x509.KeyUsageCRLSign | x509.KeyUsageDigitalSignature

// identity is the template of a generation's certificate: that of the one it renews, else a new one. Each new
// generation has a subject of its own, so that no verifier must tell two apart by key identifier. It has no
// path length, or it could not vouch for its successor.
func identity(g *ca.Generation, renews *x509.Certificate) x509.Certificate {
	if renews != nil {
		return *renews
	}
	return x509.Certificate{
		Subject: pkix.Name{Organization: []string{g.Cluster}, CommonName: fmt.Sprintf("%s CA %d", g.CA, g.Number)},
		IsCA:    true, BasicConstraintsValid: true, MaxPathLen: -1,
	}
}

// Material is what a new generation is made from.
type Material struct {
	Key Key
	// Chain is set for one that was made elsewhere.
	Chain []*x509.Certificate
	// External asks for a CSR in place of a certificate.
	External bool
	// Renews is the certificate whose subject is kept, if any.
	Renews *x509.Certificate
	// Lifetime is zero for the default.
	Lifetime time.Duration
}

// ImportCA checks a CA that was made elsewhere.
func ImportCA(certificates, key string, now time.Time) (m Material, err error) {
	if m.Key, err = ImportKey(key); err != nil {
		return m, err
	}
	m.Chain, err = policy.ParseCAChain(certificates, m.Key.Public(), now)
	return m, err
}

// InitGeneration gives a generation its public key, and its certificate or CSR. Its cluster, CA and number must be
// set. It signs, so it comes before the transaction in which Seal completes the generation.
func InitGeneration(g *ca.Generation, m Material, now time.Time) (err error) {
	g.PublicKey, g.KeyHash = m.Key.Public(), pki.HashKey(m.Key.Public())
	switch {
	case g.CA == ca.ServiceAccount:
	case m.External:
		g.CSR, err = request(g, m.Key, m.Renews)
	case m.Chain != nil:
		g.Chain = m.Chain
	default:
		template := identity(g, m.Renews)
		template.NotBefore, template.NotAfter = now.Add(-policy.Backdate), now.Add(cmp.Or(m.Lifetime, defaultLifetime))
		g.Chain = make([]*x509.Certificate, 1)
		g.Chain[0], err = create(&template, &template, m.Key.Public(), m.Key.private)
	}
	return err
}

// CrossSign lets those who trust only an old generation verify the leaves of its successor.
func (s *Signer) CrossSign(ctx context.Context, old *ca.Generation, successor *x509.Certificate, now time.Time) (*x509.Certificate, error) {
	key, err := s.Keys.Open(ctx, old)
	if err != nil {
		return nil, err
	}
	template := *successor
	template.NotBefore, template.NotAfter = now.Add(-policy.Backdate), old.Chain[0].NotAfter
	template.AuthorityKeyId = old.Chain[0].SubjectKeyId
	// These describe the successor's outside issuer.
	template.CRLDistributionPoints, template.IssuingCertificateURL, template.OCSPServer = nil, nil, nil
	return create(&template, old.Chain[0], successor.PublicKey, key)
}

func create(template, issuer *x509.Certificate, public any, key crypto.Signer) (*x509.Certificate, error) {
	template.SerialNumber, template.SignatureAlgorithm = pki.NewSerial().Int(), x509.UnknownSignatureAlgorithm
	template.KeyUsage |= caUsage
	der, err := x509.CreateCertificate(rand.Reader, template, issuer, public, key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// request makes the DER CSR that an outside root signs for a generation.
func request(g *ca.Generation, key Key, renews *x509.Certificate) ([]byte, error) {
	template := identity(g, renews)
	isCA, err := asn1.Marshal(struct{ IsCA bool }{true})
	if err != nil {
		return nil, err
	}
	// The bits are digitalSignature, keyCertSign and cRLSign (RFC 5280, section 4.2.1.3).
	usage, err := asn1.Marshal(asn1.BitString{Bytes: []byte{0b1000_0110}, BitLength: 7})
	if err != nil {
		return nil, err
	}
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{
		Subject: template.Subject, RawSubject: template.RawSubject,
		ExtraExtensions: []pkix.Extension{
			{Id: pki.OIDBasicConstraints, Critical: true, Value: isCA},
			{Id: pki.OIDKeyUsage, Critical: true, Value: usage},
		},
	}, key.private)
}

// ImportServiceAccountKey reads a key that Kubernetes can sign tokens with.
func ImportServiceAccountKey(text string) (Key, error) {
	key, err := ImportKey(text)
	if err != nil {
		return key, err
	}
	if _, ok := key.Public().(ed25519.PublicKey); ok {
		return key, problem.New(problem.CAInvalid, "Kubernetes does not sign tokens with Ed25519; use an RSA or ECDSA key")
	}
	return key, nil
}
