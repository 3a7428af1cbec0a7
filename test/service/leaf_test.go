package service

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"net/url"
	"strings"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

// A leaf is a certificate with its key, and what came with it.
type leaf struct {
	*x509.Certificate
	key    crypto.Signer
	serial string
	chain  []*x509.Certificate
	result *openapi.SignResult
}

func newKey(t *testing.T) crypto.Signer { return must(pki.GenerateKey(pki.KeyTypeP256))(t) }

// requested describes a CSR by items such as "CN=db", "O=readers", "DNS=db.example.com", "IP=192.0.2.1" and "URI=spiffe://x".
func requested(t *testing.T, items ...string) *x509.CertificateRequest {
	request := &x509.CertificateRequest{}
	for _, item := range items {
		switch kind, value, _ := strings.Cut(item, "="); kind {
		case "DNS":
			request.DNSNames = append(request.DNSNames, value)
		case "IP":
			request.IPAddresses = append(request.IPAddresses, net.ParseIP(value))
		case "URI":
			request.URIs = append(request.URIs, must(url.Parse(value))(t))
		case "email":
			request.EmailAddresses = append(request.EmailAddresses, value)
		default:
			attribute := map[string]int{"CN": 3, "C": 6, "L": 7, "ST": 8, "O": 10, "OU": 11}[kind]
			request.Subject.ExtraNames = append(request.Subject.ExtraNames, pkix.AttributeTypeAndValue{Type: []int{2, 5, 4, attribute}, Value: value})
		}
	}
	return request
}

func csrFor(t *testing.T, key crypto.Signer, items ...string) string {
	return string(must(pki.NewCSR(key, requested(t, items...)))(t))
}

// ask requests a certificate for a new key.
func (c *cluster) ask(profile, node string, items ...string) (*openapi.SignResult, error) {
	return c.askWith(newKey(c.t), profile, node, items...)
}

func (c *cluster) askWith(key crypto.Signer, profile, node string, items ...string) (*openapi.SignResult, error) {
	return c.Sign(ctx, c.name, profile, openapi.SignRequest{CSR: csrFor(c.t, key, items...), Node: node})
}

// issue is ask for a request that must be granted.
func (c *cluster) issue(profile, node string, items ...string) *leaf {
	c.t.Helper()
	return c.issueWith(newKey(c.t), profile, openapi.SignRequest{Node: node}, items...)
}

func (c *cluster) issueWith(key crypto.Signer, profile string, request openapi.SignRequest, items ...string) *leaf {
	c.t.Helper()
	if request.CSR == "" {
		request.CSR = csrFor(c.t, key, items...)
	}
	result := must(c.Sign(ctx, c.name, profile, request))(c.t)
	if result.Status != openapi.SignStatusIssued {
		c.t.Fatalf("the request for profile %s is %s", profile, result.Status)
	}
	chain := certificates(c.t, result.Certificate+result.Chain)
	return &leaf{Certificate: chain[0], key: key, serial: result.Serial, chain: chain[1:], result: result}
}

// host issues a certificate of profile db for a name under db.example.com.
func (c *cluster) host(name, ttl string) *leaf {
	c.t.Helper()
	return c.issueWith(newKey(c.t), "db", openapi.SignRequest{TTL: ttl}, "DNS="+name+".db.example.com")
}

func certificates[T string | []byte](t *testing.T, text T) []*x509.Certificate {
	t.Helper()
	return must(pki.ParseCertificates([]byte(text)))(t)
}

func (c *cluster) bundle(ca string) []*x509.Certificate {
	c.t.Helper()
	return certificates(c.t, must(c.GetBundle(ctx, c.name, ca))(c.t))
}

// trusts reports whether a peer that has only the roots would accept the leaf with its chain now.
func (c *cluster) trusts(l *leaf, roots ...*x509.Certificate) bool {
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), CurrentTime: c.service.Now(), KeyUsages: l.ExtKeyUsage}
	for _, root := range roots {
		options.Roots.AddCert(root)
	}
	for _, intermediate := range l.chain {
		options.Intermediates.AddCert(intermediate)
	}
	_, err := l.Verify(options)
	return err == nil
}

func (l *leaf) names() []string {
	return append(append(each(l.IPAddresses, net.IP.String), each(l.URIs, (*url.URL).String)...), l.DNSNames...)
}

func serials(leaves ...*leaf) []string { return each(leaves, func(l *leaf) string { return l.serial }) }

// outsider makes a certificate outside the service, for a new key. With no issuer it is self-signed.
func outsider(t *testing.T, template *x509.Certificate, issuer *leaf) *leaf {
	key := newKey(t)
	if issuer == nil {
		issuer = &leaf{Certificate: template, key: key}
	}
	made := issuer.certify(t, template, key.Public())
	made.key = key
	return made
}

// certify signs with a CA that the test holds. Dates that the template leaves out span a year.
func (l *leaf) certify(t *testing.T, template *x509.Certificate, key crypto.PublicKey) *leaf {
	if template.NotAfter.IsZero() {
		template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(365*day)
	}
	made := must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, l.Certificate, key, l.key))(t)))(t)
	return &leaf{Certificate: made, serial: pki.SerialOf(made.SerialNumber).String()}
}

// authority is the template of a CA like kubeadm's, which lacks cRLSign.
func authority(name string) *x509.Certificate {
	return &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature}
}

func (l *leaf) pem() string { return string(pki.EncodeCertificates(l.Raw)) }

func keyPEM(t *testing.T, key crypto.Signer) string {
	return string(must(pki.EncodePrivateKey(key))(t))
}

func (l *leaf) pair(t *testing.T) openapi.KeyPair {
	return openapi.KeyPair{Certificate: l.pem(), Key: keyPEM(t, l.key)}
}
