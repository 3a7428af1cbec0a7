package kubeadm

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"

	"caserver/internal/pki"
	"caserver/openapi"
)

// defaultServiceCIDR is kubeadm's.
const defaultServiceCIDR = "10.96.0.0/12"

// An Adoption is a running cluster, described so that the service's certificates will work wherever the present ones do.
type Adoption struct {
	openapi.ClusterImport
	// Warnings say what could not be carried over.
	Warnings []string

	trees  []*Tree
	roster *roster
	// nodes names the node of each tree.
	nodes map[*Tree]string
}

// Adopt describes a cluster from the trees of some of its nodes, at least one of the control plane, and from
// Kubernetes' list of all of them if there is one. What given holds takes precedence over the files.
func Adopt(trees []*Tree, listed []ListedNode, given openapi.ClusterSpec) (*Adoption, error) {
	a := &Adoption{trees: trees, roster: newRoster(), nodes: map[*Tree]string{}}
	a.Cluster, a.CAs = given, map[string]openapi.KeyPair{}
	i := slices.IndexFunc(trees, func(t *Tree) bool { return t.leaves["apiserver"] != nil })
	if i < 0 {
		return nil, fmt.Errorf("no folder holds pki/apiserver.crt; give %s of a control-plane node", StandardDir)
	}
	// A file that cannot be read may hold a name that the next certificate would then lack.
	for _, t := range trees {
		for _, finding := range t.findings {
			if finding.Code == Unreadable {
				return nil, fmt.Errorf("%s: %s", finding.Path, finding.Detail)
			}
		}
	}
	first := trees[i]
	if first.leaves["apiserver"].certificate() == nil {
		return nil, fmt.Errorf("%s is missing, and the cluster's names are read from it", first.leaves["apiserver"].path)
	}
	for _, ca := range CAs {
		if err := a.takeCA(ca); err != nil {
			return nil, err
		}
	}
	if err := cmp.Or(a.takeServiceAccountKey(first), a.takeEndpoint(first), a.takeServiceNames(first)); err != nil {
		return nil, err
	}
	if err := a.takeNodes(listed); err != nil {
		return nil, err
	}
	a.takeExtraNames()
	return a, nil
}

func (a *Adoption) warn(format string, args ...any) {
	a.Warnings = appendNew(a.Warnings, fmt.Sprintf(format, args...))
}

func (a *Adoption) takeCA(layout CA) error {
	i := slices.IndexFunc(a.trees, func(t *Tree) bool { return t.cas[layout.Name].certificate() != nil && t.cas[layout.Name].key != nil })
	if i < 0 {
		return fmt.Errorf("no folder holds both %s and %s; add the folder of the machine that has the %s CA's key", layout.CertificatePath(), layout.KeyPath(), layout.Name)
	}
	ca := a.trees[i].cas[layout.Name]
	if !certifies(ca.chain, ca.key.Public()) {
		return fmt.Errorf("%s is not the key of %s; find the key that belongs to it", ca.keyPath, ca.path)
	}
	for _, t := range a.trees {
		if other := t.cas[layout.Name]; other.certificate() != nil && !certifies(other.chain, ca.key.Public()) {
			return fmt.Errorf("%s and %s are different CAs; give the folders of one cluster", ca.path, other.path)
		}
	}
	key, err := pki.EncodePrivateKey(ca.key)
	a.CAs[layout.Name] = openapi.KeyPair{Certificate: string(pki.EncodeChain(ca.chain)), Key: string(key)}
	return err
}

func (a *Adoption) takeServiceAccountKey(first *Tree) error {
	key, path := first.serviceAccountKey, first.Path(ServiceAccountKey)
	if key == nil {
		return fmt.Errorf("%s is missing; without it every service-account token would stop working", path)
	}
	for _, t := range a.trees {
		switch {
		case t.serviceAccountKey != nil && !pki.SameKey(key.Public(), t.serviceAccountKey.Public()):
			return fmt.Errorf("%s and %s differ; give every API server the same key first", path, t.Path(ServiceAccountKey))
		case t.publicKeys != nil && !hasKey(t.publicKeys, key.Public()):
			return fmt.Errorf("%s is not the key of %s; find the key that belongs to it", path, t.Path(ServiceAccountPublicKeys))
		case len(t.publicKeys) > 1:
			a.warn("%s has other keys besides that of sa.key. They are not imported, so their tokens stop working once an agent writes the file", t.Path(ServiceAccountPublicKeys))
		}
	}
	encoded, err := pki.EncodePrivateKey(key)
	a.ServiceAccountKey = string(encoded)
	return err
}

func (a *Adoption) takeEndpoint(first *Tree) error {
	if a.Cluster.Endpoint != "" {
		return nil
	}
	for _, profile := range []string{"admin", "super-admin"} {
		if c := first.leaves[profile]; c != nil && c.config != nil {
			server, err := url.Parse(c.config.Server)
			if err != nil || server.Hostname() == "" {
				break
			}
			a.Cluster.Endpoint = net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443"))
			return nil
		}
	}
	return errors.New("there is no admin.conf to read the cluster's endpoint from; give it with --endpoint HOST:PORT")
}

func (a *Adoption) takeServiceNames(first *Tree) error {
	server := first.leaves["apiserver"]
	hosts := hostsIn(server.certificate())
	for _, host := range hosts {
		if domain, found := strings.CutPrefix(host, servicePrefix); found && a.Cluster.DNSDomain == "" {
			a.Cluster.DNSDomain = domain
		}
	}
	if len(a.Cluster.ServiceCIDRs) == 0 {
		a.Cluster.ServiceCIDRs = first.apiServer.list("service-cluster-ip-range")
	}
	if len(a.Cluster.ServiceCIDRs) == 0 {
		if !slices.Contains(hosts, serviceAddress(defaultServiceCIDR)) {
			return fmt.Errorf("%s shows that the Service range is not %s, and there is no manifest to read it from; give it with --service-cidr", server.path, defaultServiceCIDR)
		}
		a.Cluster.ServiceCIDRs = []string{defaultServiceCIDR}
	}
	return nil
}

func (a *Adoption) takeNodes(listed []ListedNode) error {
	stacked := false
	for _, t := range a.trees {
		if len(t.Roles()) == 0 {
			continue
		}
		name := cmp.Or(t.nodeName(), t.nameAmong(listed))
		if name == "" {
			return fmt.Errorf("nothing in %s says which node it is; add --nodes, or run this on that node", t.Dir)
		}
		node := a.roster.node(name)
		if node.Roles != nil {
			return fmt.Errorf("%s is a second folder of node %q; give each node's once", t.Dir, name)
		}
		a.nodes[t], node.Roles, node.Certificates = name, t.Roles(), a.certificates(t)
		stacked = stacked || t.Has(openapi.ControlPlane) && t.Has(openapi.Etcd)
		a.roster.addHosts(name, advertised, t.ownAddresses()...)
		inEtcd := slices.Concat(hostsIn(t.leaves["etcd-server"].certificate()), hostsIn(t.leaves["etcd-peer"].certificate()))
		a.roster.addHosts(name, inCertificate, slices.DeleteFunc(inEtcd, a.isDerived)...)
		if t.leaves["kubelet"] != nil && listed != nil && !slices.ContainsFunc(listed, func(n ListedNode) bool { return n.Name == name }) {
			return fmt.Errorf("the node list lacks %q, the node of %s; check that kubectl talked to this cluster and listed all nodes", name, t.Dir)
		}
	}
	a.roster.addListed(listed, stacked)
	nodes, warnings := a.roster.finish()
	a.Nodes, a.Warnings = nodes, append(a.Warnings, warnings...)
	for _, n := range nodes {
		if n.Certificates == nil && slices.Contains(n.Roles, openapi.ControlPlane) {
			a.warn("node %s is described by Kubernetes alone, without its folder; check that it has the address that its API server and etcd advertise", n.Name)
		}
	}
	a.NodesComplete = a.knowsEtcd() && listed != nil
	return nil
}

// nameAmong finds the one control-plane node whose name the tree's API server has.
func (t *Tree) nameAmong(listed []ListedNode) string {
	var found []string
	hosts, own := hostsIn(t.leaves["apiserver"].certificate()), t.ownAddresses()
	for _, n := range listed {
		if slices.ContainsFunc(n.Hosts, func(host string) bool { return slices.Contains(own, host) }) && slices.Contains(hosts, n.Name) {
			return n.Name
		}
		if n.ControlPlane && slices.Contains(hosts, n.Name) {
			found = append(found, n.Name)
		}
	}
	if len(found) != 1 {
		return ""
	}
	return found[0]
}

// certificates lists those of the tree that belong in the inventory.
func (a *Adoption) certificates(t *Tree) map[string]string {
	found := map[string]string{}
	for _, leaf := range Leaves {
		certificate := t.leaves[leaf.Profile].certificate()
		if certificate == nil || !slices.ContainsFunc(leaf.Roles, t.Has) {
			continue
		}
		issuers, _ := pki.ParseCertificates([]byte(a.CAs[leaf.CA].Certificate))
		if pathTo([]*x509.Certificate{certificate}, issuers) == nil {
			a.warn("%s is not signed by the cluster's %s CA, so it is left out of the inventory", t.leaves[leaf.Profile].path, leaf.CA)
			continue
		}
		found[leaf.Profile] = string(pki.EncodeCertificates(certificate.Raw))
	}
	return found
}

// knowsEtcd reports whether every etcd member is among the nodes. Kubernetes does not list external ones.
func (a *Adoption) knowsEtcd() bool {
	isMember := func(n *openapi.ImportedNode) bool { return n != nil && slices.Contains(n.Roles, openapi.Etcd) }
	var unknown []string
	for _, t := range a.trees {
		for _, host := range t.apiServer.hosts("etcd-servers") {
			if !isLocalhost(host) && !isMember(a.roster.owner(host)) {
				unknown = appendNew(unknown, host)
			}
		}
	}
	if len(unknown) == 0 && slices.ContainsFunc(a.roster.nodes, isMember) {
		return true
	}
	a.warn("etcd runs on machines whose folders were not given (%s); register each with: caserver node create --role etcd", cmp.Or(strings.Join(unknown, ", "), "all of it"))
	return false
}

// isDerived reports whether the service gives a name to every API server without being told.
func (a *Adoption) isDerived(host string) bool {
	isServiceName := slices.Contains(serviceNames, host) || host == servicePrefix+a.Cluster.DNSDomain
	return host == hostOf(a.Cluster.Endpoint) || isServiceName ||
		slices.ContainsFunc(a.Cluster.ServiceCIDRs, func(cidr string) bool { return serviceAddress(cidr) == host })
}

// takeExtraNames keeps every name that an API server answers to now.
func (a *Adoption) takeExtraNames() {
	for _, t := range a.trees {
		for _, host := range hostsIn(t.leaves["apiserver"].certificate()) {
			switch owner := a.roster.owner(host); {
			case a.isDerived(host), owner != nil && owner.Name == a.nodes[t]:
			case owner != nil && !slices.Contains(owner.Roles, openapi.ControlPlane):
				a.warn("the API server has the name %s, which is node %s's; its next certificate will not", host, owner.Name)
			default:
				a.Cluster.ExtraNames = appendNew(a.Cluster.ExtraNames, host)
			}
		}
	}
}
