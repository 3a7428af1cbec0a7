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

	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

// Reserved names.
const (
	// SystemCluster holds the CA of the service's own HTTPS certificate.
	SystemCluster = "system"

	KubernetesCA = "kubernetes"
	EtcdCA       = "etcd"
	FrontProxyCA = "front-proxy"
	NodeCA       = "node"
	ServingCA    = "serving"
	// ServiceAccount is kept as a CA without certificates, so that it rotates by the same steps.
	ServiceAccount = "service-account"
)

// KubeadmCAs are the CAs whose certificates Kubernetes and etcd consume.
var KubeadmCAs = []string{KubernetesCA, EtcdCA, FrontProxyCA}

// A Cluster is a trust domain. Its JSON form is what the database stores.
type Cluster struct {
	Name         string              `json:"-"`
	Kind         openapi.ClusterKind `json:"kind"`
	Endpoint     string              `json:"endpoint,omitempty"`
	ServiceCIDRs []netip.Prefix      `json:"service_cidrs,omitempty"`
	DNSDomain    string              `json:"dns_domain,omitempty"`
	ExtraNames   []string            `json:"extra_names,omitempty"`
	KeyType      openapi.KeyType     `json:"key_type"`
	Admission    openapi.Admission   `json:"admission"`
	// NodesUnconfirmed holds back rotation, which would strand a worker that the registry does not know.
	NodesUnconfirmed bool `json:"nodes_unconfirmed,omitempty"`
}

// ParseKeyType reads the type of a CA's key.
func ParseKeyType(text, fallback openapi.KeyType) (openapi.KeyType, error) {
	return ParseChoice("key_type", text, fallback,
		openapi.KeyTypeP256, openapi.KeyTypeP384, openapi.KeyTypeRSA2048, openapi.KeyTypeRSA3072, openapi.KeyTypeRSA4096)
}

// NewCluster checks a description and fills in the defaults.
func NewCluster(name string, spec openapi.ClusterSpec) (c Cluster, err error) {
	if c.Name, err = ParseLabel("cluster", name); err != nil {
		return c, err
	}
	c.Admission = openapi.Admission{Nodeclient: openapi.ApprovalAuto, Selfnodeclient: openapi.ApprovalAuto, Selfnodeserver: openapi.ApprovalAuto}
	if c.Kind, err = ParseChoice("kind", spec.Kind, openapi.ClusterKindKubernetes, openapi.ClusterKindKubernetes, openapi.ClusterKindGeneric); err != nil {
		return c, err
	}
	if c.KeyType, err = ParseKeyType(spec.KeyType, openapi.KeyTypeP256); err != nil {
		return c, err
	}
	if c.Kind == openapi.ClusterKindGeneric {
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

// CANames lists what a new cluster comes with.
func (c *Cluster) CANames() []string {
	switch {
	case c.Name == SystemCluster:
		return []string{ServingCA}
	case c.Kind == openapi.ClusterKindGeneric:
		return []string{NodeCA}
	}
	return []string{KubernetesCA, EtcdCA, FrontProxyCA, NodeCA, ServiceAccount}
}

// APIServerNames lists the DNS names and addresses that every API server of the cluster answers to.
func (c *Cluster) APIServerNames() []string {
	if c.Kind != openapi.ClusterKindKubernetes {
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

// Admit applies a change to the cluster's admission rules.
func (c *Cluster) Admit(change openapi.AdmissionChange) (err error) {
	a := &c.Admission
	for _, class := range []struct {
		name   openapi.Class
		value  *openapi.Approval
		wanted openapi.Approval
	}{
		{openapi.ClassNodeClient, &a.Nodeclient, change.Nodeclient},
		{openapi.ClassSelfNodeClient, &a.Selfnodeclient, change.Selfnodeclient},
		{openapi.ClassSelfNodeServer, &a.Selfnodeserver, change.Selfnodeserver},
	} {
		if *class.value, err = ParseChoice(string(class.name), class.wanted, *class.value, openapi.ApprovalAuto, openapi.ApprovalManual); err != nil {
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

// Holds reports whether requests of the class wait for approval.
func (c *Cluster) Holds(class openapi.Class) bool {
	switch class {
	case openapi.ClassNodeClient:
		return c.Admission.Nodeclient == openapi.ApprovalManual
	case openapi.ClassSelfNodeClient:
		return c.Admission.Selfnodeclient == openapi.ApprovalManual
	case openapi.ClassSelfNodeServer:
		return c.Admission.Selfnodeserver == openapi.ApprovalManual
	}
	return false
}
