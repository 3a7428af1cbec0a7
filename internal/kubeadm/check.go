package kubeadm

import (
	"cmp"
	"crypto"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"caserver/internal/pki"
)

// A Code is the stable name of a kind of finding.
type Code string

// docs/adopting.md says what each code means.
const (
	Missing        Code = "missing"
	Unreadable     Code = "unreadable"
	Unchecked      Code = "unchecked"
	KeyMismatch    Code = "key_mismatch"
	KeyWeak        Code = "key_weak"
	KeyExposed     Code = "key_exposed"
	KeyShared      Code = "key_shared"
	Expired        Code = "expired"
	Expiring       Code = "expiring"
	NotYetValid    Code = "not_yet_valid"
	WrongCA        Code = "wrong_ca"
	CAOrder        Code = "ca_order"
	WrongUsage     Code = "wrong_usage"
	WrongSubject   Code = "wrong_subject"
	NameMissing    Code = "name_missing"
	Revoked        Code = "revoked"
	ServiceAccount Code = "service_account_keys_differ"
)

// A Finding is one thing that is wrong with one file.
type Finding struct {
	// Fault means that something fails or is unsafe. Otherwise the finding is a warning.
	Fault  bool   `json:"fault"`
	Code   Code   `json:"code"`
	Path   string `json:"path"`
	Detail string `json:"detail"`
}

func fault(code Code, path, format string, args ...any) Finding {
	return Finding{true, code, path, fmt.Sprintf(format, args...)}
}

func warning(code Code, path, format string, args ...any) Finding {
	return Finding{false, code, path, fmt.Sprintf(format, args...)}
}

// CheckOptions holds what the files cannot say.
type CheckOptions struct {
	Now time.Time
	// Within makes a fault of a certificate that ends this soon.
	Within time.Duration
	// Names are further names at which clients dial the API servers.
	Names []string
}

// Check examines each tree, and then whether they work together as nodes of one cluster. Faults come first.
func Check(trees []*Tree, options CheckOptions) []Finding {
	c := &checker{CheckOptions: options, trees: trees, seen: map[Finding]bool{}}
	for _, t := range trees {
		c.add(t.findings...)
		c.checkComplete(t)
		c.checkCAs(t)
		for _, leaf := range Leaves {
			c.checkLeaf(t, leaf)
		}
		c.checkRevocations(t)
		if t.serviceAccountKey != nil && t.publicKeys != nil && !hasKey(t.publicKeys, t.serviceAccountKey.Public()) {
			c.add(fault(KeyMismatch, t.Path(ServiceAccountPublicKeys), "it lacks the public half of sa.key, so this API server refuses its own tokens"))
		}
	}
	c.checkTogether()
	rank := map[bool]int{true: 0, false: 1}
	slices.SortStableFunc(c.findings, func(a, b Finding) int { return rank[a.Fault] - rank[b.Fault] })
	return c.findings
}

type checker struct {
	CheckOptions
	trees    []*Tree
	findings []Finding
	seen     map[Finding]bool
}

func (c *checker) add(findings ...Finding) {
	for _, finding := range findings {
		if !c.seen[finding] {
			c.seen[finding] = true
			c.findings = append(c.findings, finding)
		}
	}
}

func hasKey(keys []crypto.PublicKey, key crypto.PublicKey) bool {
	return slices.ContainsFunc(keys, func(other crypto.PublicKey) bool { return pki.SameKey(key, other) })
}

func certifies(certificates []*x509.Certificate, key crypto.PublicKey) bool {
	return slices.ContainsFunc(certificates, func(c *x509.Certificate) bool { return pki.SameKey(key, c.PublicKey) })
}

// Overlap reports whether two bundles have a CA's key in common.
func Overlap(a, b []*x509.Certificate) bool {
	return slices.ContainsFunc(a, func(c *x509.Certificate) bool { return certifies(b, c.PublicKey) })
}

// checkComplete looks for the files that the node's roles need.
func (c *checker) checkComplete(t *Tree) {
	for _, leaf := range Leaves {
		path, held := t.Path(leaf.CertificatePath()), t.leaves[leaf.Profile] != nil
		if ca := CAByName(leaf.CA); held && t.cas[ca.Name] == nil {
			c.add(fault(Missing, t.Path(ca.CertificatePath()), "the file is missing"))
		}
		elsewhere := leaf.Profile == "etcd-client" && t.apiServer != nil && !strings.HasSuffix(t.apiServer["etcd-certfile"], "apiserver-etcd-client.crt")
		switch {
		case held || elsewhere || !slices.ContainsFunc(leaf.Roles, t.Has):
		// Only the first node has the one, and the kubelet makes the other when it joins.
		case leaf.Profile == "super-admin", leaf.Profile == "kubelet" && t.has("bootstrap-kubelet.conf"):
		case path == "":
			c.add(warning(Unchecked, t.Dir, "a pki folder alone does not show which names clients dial; give the folder that holds it and the kubeconfigs"))
		case leaf.Profile == "admin":
			c.add(warning(Missing, path, "the file is missing, and kubeadm needs it to upgrade this node"))
		default:
			c.add(fault(Missing, path, "the file is missing"))
		}
	}
}

func (c *checker) checkCAs(t *Tree) {
	for i, layout := range CAs {
		ca := t.cas[layout.Name]
		first := ca.certificate()
		if first == nil {
			continue
		}
		if slices.ContainsFunc(ca.chain, func(c *x509.Certificate) bool { return !c.IsCA }) {
			c.add(fault(WrongUsage, ca.path, "it holds a certificate that is not a CA's"))
		}
		if ca.key != nil && !pki.SameKey(ca.key.Public(), first.PublicKey) {
			c.add(fault(KeyMismatch, ca.keyPath, "it is not the key of the first certificate in %s", layout.CertificatePath()))
		}
		c.checkDates(ca.path, "the CA", "", first)
		for _, other := range CAs[:i] {
			if earlier := t.cas[other.Name]; earlier != nil && Overlap(ca.chain, earlier.chain) {
				c.add(warning(KeyShared, ca.path, "it has a CA of %s too, so the clients of either pass as clients of the other", other.CertificatePath()))
			}
		}
	}
}

func (c *checker) checkDates(path, what, profile string, certificate *x509.Certificate) {
	end, left := certificate.NotAfter.UTC().Format(time.RFC3339), certificate.NotAfter.Sub(c.Now)
	switch {
	case left < 0:
		c.add(fault(Expired, path, "%s expired on %s", what, end))
	case c.Now.Before(certificate.NotBefore):
		c.add(fault(NotYetValid, path, "%s is not valid before %s; check the clocks", what, certificate.NotBefore.UTC().Format(time.RFC3339)))
	case left < c.Within:
		c.add(fault(Expiring, path, "%s expires on %s", what, end))
	case left < pki.Notice(profile, certificate.NotBefore, certificate.NotAfter):
		c.add(warning(Expiring, path, "%s expires on %s", what, end))
	}
}

func (c *checker) checkLeaf(t *Tree, leaf Leaf) {
	held := t.leaves[leaf.Profile]
	if held == nil || c.isStaleSuperAdmin(t, leaf, held) {
		return
	}
	c.checkTrusts(t, held)
	certificate := held.certificate()
	if certificate == nil {
		return
	}
	if leaf.Profile != "super-admin" {
		c.checkDates(held.path, "the certificate", leaf.Profile, certificate)
	}
	if held.key != nil && !pki.SameKey(held.key.Public(), certificate.PublicKey) {
		c.add(fault(KeyMismatch, held.keyPath, "the key does not belong to the certificate"))
	}
	if err := pki.CheckKeyStrength(certificate.PublicKey); err != nil {
		c.add(fault(KeyWeak, held.path, "%v", err))
	}
	if certificate.IsCA {
		c.add(fault(WrongUsage, held.path, "it is a CA's certificate, so whoever holds its key can issue others"))
	}
	for _, usage := range leaf.Usages {
		given := certificate.ExtKeyUsage
		if len(given)+len(certificate.UnknownExtKeyUsage) > 0 && !slices.Contains(given, pki.ExtendedUsage[pki.Usage(usage)]) && !slices.Contains(given, x509.ExtKeyUsageAny) {
			c.add(fault(WrongUsage, held.path, "it is used as a %s, and lacks the %[1]sAuth usage", usage))
		}
	}
	c.checkIssuer(t, leaf, held)
	c.checkSubject(t, leaf, held)
	c.checkNames(t, leaf, held)
}

// isStaleSuperAdmin reports whether this is a super-admin.conf that has expired or outlived its CA. That is expected,
// and kubeadm still requires the file.
func (c *checker) isStaleSuperAdmin(t *Tree, leaf Leaf, held *credential) bool {
	if leaf.Profile != "super-admin" || held.certificate() == nil {
		return false
	}
	ca := t.cas[leaf.CA]
	caReplaced := ca != nil && len(ca.chain) > 0 && !pki.SignedBy(held.certificate(), ca.chain[0])
	return c.Now.After(held.certificate().NotAfter) || caReplaced
}

// pathTo returns the certificates above a leaf up to one of the CAs, or nil. It prefers the shortest path,
// since a cross-certificate that is not needed may have expired. Dates are not its concern.
func pathTo(chain, cas []*x509.Certificate) []*x509.Certificate {
	var path []*x509.Certificate
	for current, rest := chain[0], slices.Clone(chain[1:]); ; {
		signed := func(issuer *x509.Certificate) bool { return pki.SignedBy(current, issuer) }
		if i := slices.IndexFunc(cas, signed); i >= 0 {
			return append(path, cas[i])
		}
		i := slices.IndexFunc(rest, signed)
		if i < 0 {
			return nil
		}
		current = rest[i]
		path, rest = append(path, current), slices.Delete(rest, i, i+1)
	}
}

func (c *checker) checkIssuer(t *Tree, leaf Leaf, held *credential) {
	ca, file := t.cas[leaf.CA], CAByName(leaf.CA).CertificatePath()
	if ca.certificate() == nil {
		return
	}
	path := pathTo(held.chain, ca.chain)
	if path == nil {
		signer := fmt.Sprintf("an unknown CA named %q", held.certificate().Issuer)
		for _, other := range CAs {
			if known := t.cas[other.Name]; known != nil && pathTo(held.chain, known.chain) != nil {
				signer = other.CertificatePath()
			}
		}
		c.add(fault(WrongCA, held.path, "it must be signed by %s, and is signed by %s", file, signer))
		return
	}
	for _, above := range path {
		if above != ca.certificate() {
			c.checkDates(held.path, fmt.Sprintf("the CA %q above it", above.Subject), "", above)
		}
	}
	if !leaf.IsKubeconfig() && pathTo(held.chain, ca.chain[:1]) == nil {
		c.add(fault(CAOrder, ca.path, "kubeadm reads only its first certificate, which did not sign %s; put that one's CA first", leaf.CertificatePath()))
	}
}

// checkTrusts examines the CA with which a kubeconfig verifies the API server.
func (c *checker) checkTrusts(t *Tree, held *credential) {
	if held.trusts == nil {
		return
	}
	ca, server := t.cas[KubernetesCA], t.leaves["apiserver"]
	if ca.certificate() == nil {
		return
	}
	if server.certificate() != nil && pathTo(server.chain, ca.chain) != nil {
		if path := pathTo(server.chain, held.trusts); path == nil {
			c.add(fault(WrongCA, held.path, "the CA in it does not verify pki/apiserver.crt; embed pki/ca.crt"))
		} else if root := path[len(path)-1]; !root.Equal(ca.certificate()) {
			c.checkDates(held.path, "the CA in it", "", root)
		}
	} else if !Overlap(held.trusts, ca.chain) {
		c.add(fault(WrongCA, held.path, "the CA in it is not one of pki/ca.crt; embed that file"))
	}
}

// checkSubject examines the names that RBAC and the front proxy act on.
func (c *checker) checkSubject(t *Tree, leaf Leaf, held *credential) {
	subject := held.certificate().Subject
	inGroup := func(group string) bool { return slices.Contains(subject.Organization, group) }
	switch leaf.Profile {
	case "kubelet":
		if !strings.HasPrefix(subject.CommonName, nodeUserPrefix) || !inGroup(leaf.Organization) {
			c.add(fault(WrongSubject, held.path, "its subject is %q, and the API server knows a kubelet by CN=%s with O=%s", subject, leaf.CommonName, leaf.Organization))
		}
	case "controller-manager", "scheduler", "front-proxy-client":
		allowed := []string{leaf.CommonName}
		if leaf.Profile == "front-proxy-client" && t.apiServer != nil {
			allowed = t.apiServer.list("requestheader-allowed-names")
		}
		if len(allowed) > 0 && !slices.Contains(allowed, subject.CommonName) {
			c.add(fault(WrongSubject, held.path, "its CN is %q, and its rights belong to %s", subject.CommonName, strings.Join(allowed, " or ")))
		}
	case "admin", "super-admin":
		if !inGroup(leaf.Organization) && !inGroup("system:masters") {
			c.add(fault(WrongSubject, held.path, "its subject %q lacks O=%s, which gives it its rights", subject, leaf.Organization))
		}
	}
}

func (c *checker) checkNames(t *Tree, leaf Leaf, held *credential) {
	certificate, wanted := held.certificate(), t.needs(leaf.Profile)
	if leaf.Profile == "apiserver" {
		for _, name := range c.Names {
			wanted = append(wanted, need{cmp.Or(normalHost(name), hostOf(name), name), "clients dial"})
		}
		switch hosts, usual := hostsIn(certificate), serviceAddress(defaultServiceCIDR); {
		case t.apiServer["service-cluster-ip-range"] != "" || slices.Contains(hosts, usual):
		case slices.ContainsFunc(hosts, t.mayBeServiceAddress):
			c.add(warning(Unchecked, held.path, "it lacks %s, the usual address at which pods dial it, and there is no manifest to say which is right", usual))
		default:
			c.add(fault(NameMissing, held.path, "it lacks the first address of the Service range, such as %s, which pods dial", usual))
		}
	}
	var told []string
	for _, n := range append(wanted, c.neededByOthers(t, leaf.Profile)...) {
		if certificate.VerifyHostname(n.host) != nil && !slices.Contains(told, n.host) {
			told = append(told, n.host)
			c.add(fault(NameMissing, held.path, "it lacks the name %s, which %s", n.host, n.by))
		}
	}
}
