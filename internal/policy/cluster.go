// Package policy decides what a certificate may say. It is pure: from a profile, a cluster, a node, a CSR and
// the time it makes a Plan or a refusal, and it turns users' descriptions of those things into checked values.
package policy

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// A ClusterSpec describes a cluster in an admin's own words.
type ClusterSpec struct {
	Kind         ca.ClusterKind
	Endpoint     string
	ServiceCIDRs []string
	DNSDomain    string
	ExtraNames   []string
	KeyType      pki.KeyType
}

// ParseKeyType reads the type of a CA's key.
func ParseKeyType(text, fallback pki.KeyType) (pki.KeyType, error) {
	return ParseChoice("key_type", text, fallback,
		pki.KeyTypeP256, pki.KeyTypeP384, pki.KeyTypeRSA2048, pki.KeyTypeRSA3072, pki.KeyTypeRSA4096)
}

// NewCluster checks a description and fills in the defaults. The result has only its name and settings.
func NewCluster(name string, spec ClusterSpec) (c *ca.Cluster, err error) {
	c = &ca.Cluster{}
	if c.Name, err = ParseLabel("cluster", name); err != nil {
		return c, err
	}
	c.Admission = ca.Admission{NodeClient: ca.ApprovalAuto, SelfNodeClient: ca.ApprovalAuto, SelfNodeServer: ca.ApprovalAuto}
	if c.Kind, err = ParseChoice("kind", spec.Kind, ca.KindKubernetes, ca.KindKubernetes, ca.KindGeneric); err != nil {
		return c, err
	}
	if c.KeyType, err = ParseKeyType(spec.KeyType, pki.KeyTypeP256); err != nil {
		return c, err
	}
	if c.Kind == ca.KindGeneric {
		if spec.Endpoint != "" || spec.DNSDomain != "" || len(spec.ServiceCIDRs)+len(spec.ExtraNames) > 0 {
			return c, problem.New(problem.Invalid, "a generic cluster has no API server; leave out endpoint, service_cidrs, dns_domain and extra_names")
		}
		return c, nil
	}
	if c.Endpoint, err = parseEndpoint(spec.Endpoint); err != nil {
		return c, err
	}
	if c.DNSDomain, err = parsePlainName(cmp.Or(spec.DNSDomain, "cluster.local")); err != nil {
		return c, problem.New(problem.Invalid, "dns_domain: %v", err)
	}
	if len(spec.ServiceCIDRs) == 0 {
		spec.ServiceCIDRs = []string{"10.96.0.0/12"}
	}
	if c.ServiceCIDRs, err = ParseRanges("service_cidrs", spec.ServiceCIDRs); err != nil {
		return c, err
	}
	if i := slices.IndexFunc(c.ServiceCIDRs, netip.Prefix.IsSingleIP); i >= 0 {
		return c, problem.New(problem.Invalid, "service_cidrs: %s is one address; give the whole range, such as 10.96.0.0/12", c.ServiceCIDRs[i].Addr())
	}
	c.ExtraNames, err = parseList("extra_names", spec.ExtraNames, pki.ParseHost)
	return c, err
}

func parseEndpoint(text string) (string, error) {
	address := strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "https://"), "/")
	if address == "" {
		return "", problem.New(problem.Invalid, `endpoint is required: the address that clients dial, such as "k8s.example.com:6443"`)
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		host, port = address, "6443"
	}
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return "", problem.New(problem.Invalid, "endpoint %.80q needs a port from 1 to 65535, as in k8s.example.com:6443", text)
	}
	if host, err = pki.ParseHost(host); err != nil {
		return "", problem.New(problem.Invalid, "endpoint: %v", err)
	}
	if strings.HasPrefix(host, "*") {
		return "", problem.New(problem.Invalid, "endpoint cannot be a wildcard; give the name that clients dial")
	}
	return net.JoinHostPort(host, port), nil
}

// APIServerNames lists the DNS names and addresses that every API server of the cluster answers to.
func APIServerNames(c *ca.Cluster) []string {
	if c.Kind != ca.KindKubernetes {
		return nil
	}
	host, _, _ := net.SplitHostPort(c.Endpoint)
	names := []string{host}
	if short := shortForm(host); short != "" {
		names = append(names, short)
	}
	names = appendNew(names, c.ExtraNames...)
	names = appendNew(names, "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc."+c.DNSDomain)
	for _, cidr := range c.ServiceCIDRs {
		names = appendNew(names, cidr.Addr().Next().String())
	}
	return names
}

// overlap returns a name of the list that a certificate for name would also be good for, or "".
func overlap(name string, list []string) string {
	covers := func(wildcard, name string) bool {
		_, parent, _ := strings.Cut(name, ".")
		return strings.HasPrefix(wildcard, "*.") && wildcard[2:] == parent
	}
	for _, other := range list {
		if other == name || covers(name, other) || covers(other, name) {
			return other
		}
	}
	return ""
}

// An AdmissionChange sets those of a cluster's admission rules that it gives.
type AdmissionChange struct {
	NodeClient, SelfNodeClient, SelfNodeServer ca.Approval
	SignUsers                                  *bool
	JoinNames                                  *[]string
}

// Apply checks the change and makes it.
func (change AdmissionChange) Apply(a *ca.Admission) (err error) {
	for _, class := range []struct {
		name   ca.Class
		value  *ca.Approval
		wanted ca.Approval
	}{
		{ca.ClassNodeClient, &a.NodeClient, change.NodeClient},
		{ca.ClassSelfNodeClient, &a.SelfNodeClient, change.SelfNodeClient},
		{ca.ClassSelfNodeServer, &a.SelfNodeServer, change.SelfNodeServer},
	} {
		if *class.value, err = ParseChoice(string(class.name), class.wanted, *class.value, ca.ApprovalAuto, ca.ApprovalManual); err != nil {
			return err
		}
	}
	if change.SignUsers != nil {
		a.SignUsers = *change.SignUsers
	}
	if change.JoinNames != nil {
		a.JoinNames, err = ParseNamePatterns("join_names", *change.JoinNames)
	}
	return err
}

// PosesAsAPIServer returns a name of the cluster's API server for which the profile's certificate for a node would pass, or "".
func PosesAsAPIServer(c *ca.Cluster, p *ca.Profile, n *ca.Node) string {
	// No other node can have such a name.
	if !n.Has(ca.ControlPlane) || p.CA != ca.KubernetesCA || p.Names != ca.NodeNames || !p.Has(pki.UsageServer) {
		return ""
	}
	reserved := APIServerNames(c)
	for _, name := range slices.Concat(n.Hosts(), n.ShortNames) {
		if overlap(name, reserved) != "" {
			return name
		}
	}
	return ""
}
