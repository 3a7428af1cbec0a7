package kubeadm

import (
	"cmp"
	"crypto/x509"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"caserver/internal/pki"
	"caserver/openapi"
)

const (
	nodeUserPrefix = "system:node:"
	// servicePrefix is followed by the cluster's DNS domain.
	servicePrefix = "kubernetes.default.svc."
)

// serviceNames are the API server's names in every cluster.
var serviceNames = []string{"kubernetes", "kubernetes.default", "kubernetes.default.svc"}

// normalHost returns "" for text that is neither a DNS name nor an address.
func normalHost(text string) string {
	host, err := pki.ParseHost(text)
	if err != nil {
		return ""
	}
	return host
}

// hostOf takes a URL or HOST:PORT.
func hostOf(address string) string {
	if !strings.Contains(address, "://") {
		address = "https://" + address
	}
	parsed, err := url.Parse(address)
	if err != nil {
		return ""
	}
	return normalHost(parsed.Hostname())
}

// isLocalhost reports whether every machine answers to the host.
func isLocalhost(host string) bool {
	return host == "localhost" || host == "127.0.0.1" || host == "::1"
}

// hostsIn lists a certificate's addresses and then its DNS names. A nil certificate has none.
func hostsIn(certificate *x509.Certificate) (hosts []string) {
	if certificate == nil {
		return nil
	}
	for _, ip := range certificate.IPAddresses {
		hosts = appendNew(hosts, normalHost(ip.String()))
	}
	for _, name := range certificate.DNSNames {
		hosts = appendNew(hosts, normalHost(name))
	}
	return hosts
}

// appendNew appends the values that are neither empty nor already in the list.
func appendNew(list []string, values ...string) []string {
	for _, value := range values {
		if value != "" && !slices.Contains(list, value) {
			list = append(list, value)
		}
	}
	return list
}

// dialled is the name that the profile's kubeconfig verifies the API server by, or "".
func (t *Tree) dialled(profile string) string {
	c := t.leaves[profile]
	if c == nil || c.config == nil {
		return ""
	}
	return cmp.Or(normalHost(c.config.ServerName), hostOf(c.config.Server))
}

// endpointProfile names the kubeconfig that points at the cluster's endpoint.
func (t *Tree) endpointProfile() string {
	for _, profile := range []string{"admin", "super-admin"} {
		if t.dialled(profile) != "" {
			return profile
		}
	}
	return "kubelet"
}

// ownAddresses lists the addresses at which others dial this very node.
func (t *Tree) ownAddresses() []string {
	own := appendNew(nil, normalHost(t.apiServer["advertise-address"]))
	own = appendNew(own, slices.Concat(t.etcd.hosts("initial-advertise-peer-urls"), t.etcd.hosts("advertise-client-urls"))...)
	// Older releases of kubeadm point this kubeconfig at the endpoint.
	if local := t.dialled("controller-manager"); local != t.dialled(t.endpointProfile()) && pki.IsIP(local) {
		own = appendNew(own, local)
	}
	// kubeadm puts the node's address first, before any that all members share.
	if hosts := hostsIn(t.leaves["etcd-peer"].certificate()); t.etcd == nil && len(hosts) > 0 && pki.IsIP(hosts[0]) {
		own = appendNew(own, hosts[0])
	}
	return slices.DeleteFunc(own, isLocalhost)
}

// nodeName returns "" where no file says it.
func (t *Tree) nodeName() string {
	if kubelet := t.leaves["kubelet"]; kubelet != nil && kubelet.config != nil {
		user := kubelet.config.User
		if certificate := kubelet.certificate(); certificate != nil {
			user = certificate.Subject.CommonName
		}
		if name, found := strings.CutPrefix(user, nodeUserPrefix); found {
			return normalHost(name)
		}
	}
	for _, profile := range []string{"etcd-peer", "etcd-server"} {
		if certificate := t.leaves[profile].certificate(); certificate != nil && !pki.IsIP(certificate.Subject.CommonName) {
			return normalHost(certificate.Subject.CommonName)
		}
	}
	return ""
}

// serviceAddress is the address of the kubernetes Service in a range, or "".
func serviceAddress(cidr string) string {
	prefix, err := netip.ParsePrefix(strings.TrimSpace(cidr))
	if err != nil {
		return ""
	}
	return prefix.Masked().Addr().Next().String()
}

// mayBeServiceAddress reports whether host can be the first address of a range of 16 or more, and is not known to be something else.
func (t *Tree) mayBeServiceAddress(host string) bool {
	ip, err := netip.ParseAddr(host)
	firstOfRange := err == nil && ip.As16()[15]%16 == 1 && !ip.IsLoopback()
	return firstOfRange && host != t.dialled(t.endpointProfile()) && !slices.Contains(t.ownAddresses(), host)
}

// A need is a name that a certificate must have, and who dials it.
type need struct{ host, by string }

func needs(by string, hosts ...string) (list []need) {
	for _, host := range appendNew(nil, hosts...) {
		list = append(list, need{host, by})
	}
	return list
}

// needs lists what the tree itself says that clients dial.
func (t *Tree) needs(profile string) (list []need) {
	switch profile {
	case "apiserver":
		for _, leaf := range Leaves {
			list = append(list, needs(leaf.Path+" dials", t.dialled(leaf.Profile))...)
		}
		list = append(list, needs("pods dial", serviceNames...)...)
		if issuer := hostOf(t.apiServer["service-account-issuer"]); strings.HasPrefix(issuer, servicePrefix) {
			list = append(list, needs("pods dial", issuer)...)
		}
		// The kubernetes Service has an address in the first range only.
		if ranges := t.apiServer.list("service-cluster-ip-range"); len(ranges) > 0 {
			list = append(list, needs("pods dial", serviceAddress(ranges[0]))...)
		}
		return append(list, needs("the API server advertises", normalHost(t.apiServer["advertise-address"]))...)
	case "etcd-server":
		list = needs("this member advertises", t.etcd.hosts("advertise-client-urls")...)
		local := slices.DeleteFunc(t.apiServer.hosts("etcd-servers"), func(host string) bool { return !isLocalhost(host) })
		if t.apiServer == nil && t.Has(openapi.ControlPlane) {
			local = []string{"127.0.0.1"}
		}
		list = append(list, needs("the API server dials", local...)...)
	case "etcd-peer":
		list = needs("other members dial", t.etcd.hosts("initial-advertise-peer-urls")...)
	default:
		return nil
	}
	if t.etcd == nil {
		list = append(list, needs("this node advertises", t.ownAddresses()...)...)
	}
	return list
}
