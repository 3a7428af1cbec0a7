package policy

import (
	"crypto"
	"crypto/x509"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// maxChain bounds the certificates in one imported file.
const maxChain = 16

// ParseCAChain checks a CA certificate made elsewhere. It finds the key's certificate among the given ones, and
// returns it followed by its issuers in order.
func ParseCAChain(text string, key crypto.PublicKey, now time.Time) ([]*x509.Certificate, error) {
	given, err := pki.ParseCertificates([]byte(text))
	if err != nil {
		return nil, problem.New(problem.CAInvalid, "certificate: %v", err)
	}
	if len(given) > maxChain {
		return nil, problem.New(problem.CAInvalid, "certificate holds %d certificates; give only the CA's and those above it, %d at most", len(given), maxChain)
	}
	if err := pki.CheckKeyStrength(key); err != nil {
		return nil, problem.New(problem.CAInvalid, "%v", err)
	}
	// Where a file holds a CA and its renewal, the one that lasts longer is meant.
	slices.SortStableFunc(given, func(a, b *x509.Certificate) int { return b.NotAfter.Compare(a.NotAfter) })
	i := slices.IndexFunc(given, func(c *x509.Certificate) bool { return pki.SameKey(c.PublicKey, key) })
	if i < 0 {
		return nil, problem.New(problem.CAInvalid, "the key does not match the certificate for %q. Give the certificate that was made for this key.", given[0].Subject)
	}
	chain := []*x509.Certificate{given[i]}
	for top := given[i]; !pki.IsRoot(top); chain = append(chain, top) {
		i := slices.IndexFunc(given, func(c *x509.Certificate) bool { return !slices.Contains(chain, c) && pki.SignedBy(top, c) })
		if i < 0 {
			break
		}
		top = given[i]
	}
	for _, certificate := range given {
		if !slices.ContainsFunc(chain, func(c *x509.Certificate) bool { return pki.SameKey(c.PublicKey, certificate.PublicKey) }) {
			return nil, problem.New(problem.CAInvalid, "the certificate for %q is neither this CA's nor one above it, and would no longer be trusted. Remove it, or add the missing link of the chain.", certificate.Subject)
		}
	}
	for depth, certificate := range chain {
		if fault := authorityFault(certificate, depth, now); fault != "" {
			return nil, problem.New(problem.CAInvalid, "the certificate for %q %s", certificate.Subject, fault)
		}
	}
	return chain, nil
}

func authorityFault(c *x509.Certificate, below int, now time.Time) string {
	switch {
	case !c.BasicConstraintsValid || !c.IsCA:
		return "lacks CA:TRUE. Have it signed as an intermediate CA; openssl x509 -req needs -copy_extensions copy."
	case c.KeyUsage != 0 && c.KeyUsage&x509.KeyUsageCertSign == 0:
		return "lacks the key usage keyCertSign. Have it signed as an intermediate CA."
	case !c.NotAfter.After(now):
		return fmt.Sprintf("expired on %s. Renew it where it was made, or start a new CA.", c.NotAfter.Format(time.RFC3339))
	case c.NotBefore.After(now.Add(time.Minute)):
		return fmt.Sprintf("is not valid before %s. Check both clocks, or try again then.", c.NotBefore.Format(time.RFC3339))
	case c.MaxPathLen >= 0 && c.MaxPathLen < below:
		return fmt.Sprintf("has path length %d, which forbids the CA below it. Have the CA signed higher up.", c.MaxPathLen)
	case len(c.UnhandledCriticalExtensions) > 0:
		return fmt.Sprintf("has a critical extension (%s) that Kubernetes and etcd reject. Have it signed without.", c.UnhandledCriticalExtensions[0])
	}
	return ""
}

// CannotCrossSign returns why an old CA cannot vouch for its successor, or "".
func CannotCrossSign(old *x509.Certificate, now time.Time) string {
	switch {
	case !old.NotAfter.After(now):
		return "has expired"
	case old.MaxPathLen == 0 && old.MaxPathLenZero:
		return "has path length 0"
	}
	return ""
}

// CheckIssuer refuses a chain under which the profile could not sign for the node.
func CheckIssuer(c *ca.Cluster, p *ca.Profile, n *ca.Node, chain []*x509.Certificate) error {
	plan := Plan{profile: p}
	plan.subject, plan.names = Identity(c, p, n)
	return plan.checkConstraints(chain)
}

// checkConstraints refuses what verifiers would reject under RFC 5280, section 4.2.1.10.
func (p *Plan) checkConstraints(chain []*x509.Certificate) error {
	for _, issuer := range chain {
		if item := p.violation(issuer); item != "" {
			return problem.New(problem.NameNotAllowed, "the constraints in the CA certificate %q forbid %s, which profile %q would give. Have the CA signed with wider constraints, or use another CA.", issuer.Subject, item, p.profile.Name)
		}
	}
	return nil
}

func (p *Plan) violation(issuer *x509.Certificate) string {
	for _, usage := range p.profile.Usages {
		if len(issuer.ExtKeyUsage)+len(issuer.UnknownExtKeyUsage) > 0 && !slices.Contains(issuer.ExtKeyUsage, x509.ExtKeyUsageAny) && !slices.Contains(issuer.ExtKeyUsage, pki.ExtendedUsage[usage]) {
			return "usage " + string(usage)
		}
	}
	dnsNames := p.names.DNS
	// OpenSSL holds a CN that looks like a host name to the DNS constraints, where there is no DNS SAN.
	if len(dnsNames) == 0 && strings.Contains(p.subject.CommonName, ".") {
		if name, err := pki.ParseDNSName(p.subject.CommonName); err == nil {
			dnsNames = []string{name}
		}
	}
	for _, name := range dnsNames {
		within := func(domain string) bool { return underDomain(name, domain, true) }
		if violates(issuer.PermittedDNSDomains, issuer.ExcludedDNSDomains, within) || overlap(name, issuer.ExcludedDNSDomains) != "" {
			return describeName(name)
		}
	}
	for _, ip := range p.names.IPs {
		if violates(issuer.PermittedIPRanges, issuer.ExcludedIPRanges, func(r *net.IPNet) bool { return r.Contains(ip.AsSlice()) }) {
			return describeName(ip.String())
		}
	}
	for _, text := range p.names.URIs {
		uri, _ := url.Parse(text)
		if violates(issuer.PermittedURIDomains, nil, func(domain string) bool { return underDomain(uri.Hostname(), domain, false) }) ||
			violates(nil, issuer.ExcludedURIDomains, func(domain string) bool { return underDomain(uri.Hostname(), domain, true) }) {
			return describeName(text)
		}
	}
	return ""
}

func violates[T any](permitted, excluded []T, within func(T) bool) bool {
	return len(permitted) > 0 && !slices.ContainsFunc(permitted, within) || slices.ContainsFunc(excluded, within)
}

// underDomain reads a leading dot as "subdomains only".
func underDomain(name, domain string, subdomains bool) bool {
	domain = strings.ToLower(domain)
	if domain == "" || domain[0] == '.' {
		return strings.HasSuffix(name, domain)
	}
	return name == domain || subdomains && strings.HasSuffix(name, "."+domain)
}

// Constrained reports whether a CA's certificate limits the names or usages that it may sign.
func Constrained(issuer *x509.Certificate) bool {
	return len(issuer.PermittedDNSDomains)+len(issuer.ExcludedDNSDomains)+len(issuer.PermittedIPRanges)+len(issuer.ExcludedIPRanges)+
		len(issuer.ExtKeyUsage)+len(issuer.UnknownExtKeyUsage) > 0
}
