package policy

import (
	"cmp"
	"crypto"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"caserver/internal/ca"
	"caserver/internal/duration"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// Backdate is the most by which a certificate starts early, for clocks that run behind.
const Backdate = 5 * time.Minute

// A Request is all that the decision depends on.
type Request struct {
	Cluster *ca.Cluster
	Profile *ca.Profile
	// Node is nil where the request names none.
	Node *ca.Node
	// Issuer is the signing generation's certificate, and then the CAs above it.
	Issuer []*x509.Certificate
	CSR    *pki.CSR
	Holder string
	TTL    time.Duration
	Now    time.Time
}

// A Plan is a certificate that policy allows. Only Decide makes one, and only a Plan can be signed.
type Plan struct {
	profile   *ca.Profile
	issuer    *x509.Certificate
	csr       *pki.CSR
	holder    string
	subject   Subject
	names     Names
	notBefore time.Time
	notAfter  time.Time
	warnings  []string
}

// Decide builds the certificate from the profile, and refuses a CSR that asks for anything else.
func Decide(r Request) (*Plan, error) {
	plan := &Plan{profile: r.Profile, issuer: r.Issuer[0], csr: r.CSR}
	asked, err := readRequested(r.CSR)
	if err != nil {
		return nil, err
	}
	if r.Profile.ForNodes() {
		err = plan.fromNode(r, asked)
	} else {
		err = plan.fromRequest(r, asked)
	}
	if err != nil {
		return nil, err
	}
	if err := plan.setHolder(r); err != nil {
		return nil, err
	}
	if err := plan.setValidity(r); err != nil {
		return nil, err
	}
	return plan, plan.checkConstraints(r.Issuer)
}

// ParseHolder normalises a holder, so that one machine or person is one holder however it is typed.
func ParseHolder(text string) (string, error) {
	if host, err := pki.ParseHost(text); err == nil {
		return host, nil
	}
	text = strings.TrimSpace(text)
	return text, CheckText("holder", text, 1024)
}

func (p *Plan) setHolder(r Request) (err error) {
	if r.Holder != "" {
		if p.holder, err = ParseHolder(r.Holder); err != nil {
			return err
		}
	}
	switch {
	case r.Node != nil && p.holder != "" && p.holder != r.Node.Name:
		return problem.New(problem.Invalid, "the holder of a node's certificate is the node; leave out holder")
	case r.Node != nil:
		p.holder = r.Node.Name
	case p.holder == "" && p.subject.CommonName != "":
		p.holder, err = ParseHolder(p.subject.CommonName)
	case p.holder == "":
		p.holder = p.names.All()[0]
	}
	if err == nil && len(p.holder) > 1024 {
		return problem.New(problem.Invalid, "holder is longer than 1024 bytes; shorten it")
	}
	return err
}

func (p *Plan) setValidity(r Request) error {
	ttl := cmp.Or(r.TTL, r.Profile.TTL)
	if ttl > r.Profile.MaxTTL {
		return problem.New(problem.TTLTooLong, "ttl %s is above profile %q's maximum of %s. Ask for less, or raise the profile's max_ttl.",
			duration.Format(ttl), r.Profile.Name, duration.Format(r.Profile.MaxTTL))
	}
	now := r.Now.UTC().Truncate(time.Second)
	p.notAfter = now.Add(ttl)
	if end := pki.ChainEnd(r.Issuer); !end.After(now) {
		return problem.New(problem.CAUnusable, "CA %q expired on %s. Renew or replace it: caserver ca rotate %s --cluster %s",
			r.Profile.CA, end.Format(time.RFC3339), r.Profile.CA, r.Cluster.Name)
	} else if end.Before(p.notAfter) {
		p.notAfter = end
		p.warnings = append(p.warnings, fmt.Sprintf("the lifetime is capped at %s, when CA %q expires; rotate the CA", end.Format(time.RFC3339), r.Profile.CA))
	}
	// A kubelet renews at a fraction of notBefore..notAfter, so a short certificate must not start long ago.
	p.notBefore = now.Add(-min(Backdate, p.notAfter.Sub(now)/10).Truncate(time.Second))
	return nil
}

// Holder is who the certificate belongs to.
func (p *Plan) Holder() string { return p.holder }

// Validity is the certificate's period.
func (p *Plan) Validity() (notBefore, notAfter time.Time) { return p.notBefore, p.notAfter }

// Warnings says where the certificate differs from what was asked.
func (p *Plan) Warnings() []string { return p.warnings }

// SearchNames are what the inventory finds the certificate by.
func (p *Plan) SearchNames() []string { return SearchNames(p.subject.CommonName, p.names.All()) }

// SearchNames folds a CN and SANs to lower case.
func SearchNames(commonName string, names []string) []string {
	var folded []string
	for _, name := range append(names, commonName) {
		if name != "" {
			folded = appendNew(folded, strings.ToLower(name))
		}
	}
	return folded
}

// Profile is the one that the certificate is of.
func (p *Plan) Profile() *ca.Profile { return p.profile }

// Identity is the certificate's subject and SANs.
func (p *Plan) Identity() (Subject, Names) { return p.subject, p.names }

// Template returns the arguments of x509.CreateCertificate.
func (p *Plan) Template(serial pki.Serial) (template, issuer *x509.Certificate, key crypto.PublicKey) {
	template = &x509.Certificate{
		SerialNumber: serial.Int(), NotBefore: p.notBefore, NotAfter: p.notAfter, DNSNames: p.names.DNS,
		KeyUsage: x509.KeyUsageDigitalSignature, BasicConstraintsValid: true,
		SubjectKeyId: p.csr.KeyHash[:20], AuthorityKeyId: p.issuer.SubjectKeyId,
	}
	// ExtraNames gives each value an RDN of its own. Subject.Organization would merge them, which GnuTLS rejects.
	add := func(attribute pkix.AttributeTypeAndValue) {
		if attribute.Value != "" {
			template.Subject.ExtraNames = append(template.Subject.ExtraNames, attribute)
		}
	}
	for _, organization := range p.subject.Organizations {
		add(pkix.AttributeTypeAndValue{Type: pki.OIDOrganization, Value: organization})
	}
	add(pkix.AttributeTypeAndValue{Type: pki.OIDUnit, Value: p.subject.Unit})
	add(pkix.AttributeTypeAndValue{Type: pki.OIDCommonName, Value: p.subject.CommonName})
	// Only a server's key ever enciphers, and RFC 5280 4.2.1.12 does not list that use for clientAuth.
	if _, ok := p.csr.PublicKey.(*rsa.PublicKey); ok && slices.Contains(p.profile.Usages, pki.UsageServer) {
		template.KeyUsage |= x509.KeyUsageKeyEncipherment
	}
	for _, usage := range p.profile.Usages {
		template.ExtKeyUsage = append(template.ExtKeyUsage, pki.ExtendedUsage[usage])
	}
	for _, ip := range p.names.IPs {
		template.IPAddresses = append(template.IPAddresses, ip.AsSlice())
	}
	for _, text := range p.names.URIs {
		uri, _ := url.Parse(text)
		template.URIs = append(template.URIs, uri)
	}
	return template, p.issuer, p.csr.PublicKey
}
