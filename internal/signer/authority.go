package signer

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"time"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

const defaultLifetime = 3650 * 24 * time.Hour

const caUsage = x509.KeyUsageCertSign | x509.KeyUsageCRLSign | x509.KeyUsageDigitalSignature

// identity is the template of a generation's certificate: that of the one it renews, else a new one. Each new
// generation has a subject of its own, so that no verifier must tell two apart by key identifier. It has no
// path length, or it could not vouch for its successor.
func identity(g *store.Generation, renews *x509.Certificate) x509.Certificate {
	if renews != nil {
		return *renews
	}
	return x509.Certificate{
		Subject: pkix.Name{Organization: []string{g.Cluster}, CommonName: fmt.Sprintf("%s CA %d", g.CA, g.Number)},
		IsCA:    true, BasicConstraintsValid: true, MaxPathLen: -1,
	}
}

// An Authority is what a new generation is made from.
type Authority struct {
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

// ImportAuthority checks a CA that was made elsewhere.
func ImportAuthority(pair openapi.KeyPair, now time.Time) (a Authority, err error) {
	if a.Key, err = ImportKey(pair.Key); err != nil {
		return a, err
	}
	a.Chain, err = policy.Authority(pair.Certificate, a.Key.Public(), now)
	return a, err
}

// Equip gives a generation its sealed key, and its certificate or CSR. Its cluster, CA and number must be set.
func (s *Signer) Equip(ctx context.Context, tx *store.Tx, g *store.Generation, a Authority) (err error) {
	switch {
	case g.CA == policy.ServiceAccount:
	case a.External:
		g.CSR, err = request(g, a.Key, a.Renews)
	case a.Chain != nil:
		g.Chain = a.Chain
	default:
		template := identity(g, a.Renews)
		template.NotBefore, template.NotAfter = tx.Now.Add(-policy.Backdate), tx.Now.Add(cmp.Or(a.Lifetime, defaultLifetime))
		g.Chain = make([]*x509.Certificate, 1)
		g.Chain[0], err = create(&template, &template, a.Key.Public(), a.Key)
	}
	if err != nil {
		return err
	}
	master, err := s.sealingKey(ctx, tx)
	if err != nil {
		return err
	}
	return master.seal(g, a.Key)
}

// CrossSign lets those who trust only an old generation verify the leaves of its successor.
func (s *Signer) CrossSign(old *store.Generation, successor *x509.Certificate, now time.Time) (*x509.Certificate, error) {
	key, err := s.KeyOf(old)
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

func create(template, issuer *x509.Certificate, public any, key Key) (*x509.Certificate, error) {
	template.SerialNumber, template.SignatureAlgorithm = pki.NewSerial().Int(), x509.UnknownSignatureAlgorithm
	template.KeyUsage |= caUsage
	der, err := x509.CreateCertificate(rand.Reader, template, issuer, public, key.private)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// request makes the DER CSR that an outside root signs for a generation.
func request(g *store.Generation, key Key, renews *x509.Certificate) ([]byte, error) {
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
