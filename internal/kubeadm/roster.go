package kubeadm

import (
	"fmt"
	"slices"
	"strings"

	"caserver/internal/pki"
	"caserver/openapi"
)

// evidence ranks the sources that tie a name or address to a node, weakest first.
type evidence int

const (
	// inCertificate may be a name that kubeadm's configuration gives to every member.
	inCertificate evidence = iota
	// reported may be an address that several nodes have behind a NAT.
	reported
	advertised
	named
)

// A roster collects a cluster's nodes, and gives each name and address to one of them, as the service demands.
type roster struct {
	nodes  []*openapi.ImportedNode
	byName map[string]*openapi.ImportedNode
	// hosts is in the order of arrival, so that results do not vary.
	hosts  []string
	byHost map[string]*candidates
}

// candidates are the nodes with the strongest evidence for one host.
type candidates struct {
	evidence evidence
	nodes    []string
}

func newRoster() *roster {
	return &roster{byName: map[string]*openapi.ImportedNode{}, byHost: map[string]*candidates{}}
}

func (r *roster) node(name string) *openapi.ImportedNode {
	if r.byName[name] == nil {
		r.byName[name] = &openapi.ImportedNode{Name: name}
		r.nodes = append(r.nodes, r.byName[name])
		r.addHosts(name, named, name)
	}
	return r.byName[name]
}

func (r *roster) addHosts(node string, e evidence, hosts ...string) {
	for _, host := range hosts {
		switch best := r.byHost[host]; {
		case isLocalhost(host) || strings.HasPrefix(host, "*"):
		case best == nil:
			r.hosts, r.byHost[host] = append(r.hosts, host), &candidates{e, []string{node}}
		case e > best.evidence:
			*best = candidates{e, []string{node}}
		case e == best.evidence && len(best.nodes) < 2:
			best.nodes = appendNew(best.nodes, node)
		}
	}
}

// owner returns nil for a host that no node has, or several.
func (r *roster) owner(host string) *openapi.ImportedNode {
	if best := r.byHost[host]; best != nil && len(best.nodes) == 1 {
		return r.byName[best.nodes[0]]
	}
	return nil
}

// addListed adds the nodes of Kubernetes' node list. With stacked etcd, a control-plane node also gets role etcd. Roles
// that a node's own files showed are kept.
func (r *roster) addListed(listed []ListedNode, stacked bool) {
	for _, n := range listed {
		node := r.node(n.Name)
		switch r.addHosts(n.Name, reported, n.Hosts...); {
		case slices.Contains(node.Roles, openapi.ControlPlane):
		case !n.ControlPlane:
			node.Roles = appendNew(node.Roles, openapi.Worker)
		case stacked:
			node.Roles = appendNew(node.Roles, openapi.ControlPlane, openapi.Etcd)
		default:
			node.Roles = appendNew(node.Roles, openapi.ControlPlane)
		}
	}
}

func (r *roster) finish() (nodes []openapi.ImportedNode, warnings []string) {
	for _, host := range r.hosts {
		switch owner := r.owner(host); {
		case owner == nil:
			warnings = append(warnings, fmt.Sprintf("nodes %s both have %s, which can belong to one node only, so it is left out; give it to one with: caserver node update",
				strings.Join(r.byHost[host].nodes, " and "), host))
		case pki.IsIP(host):
			owner.IPs = append(owner.IPs, host)
		case host != owner.Name:
			owner.DNSNames = append(owner.DNSNames, host)
		}
	}
	for _, node := range r.nodes {
		nodes = append(nodes, *node)
	}
	return nodes, warnings
}

// DescribeNodes returns the listed nodes that are not registered, or that have a new role, name or address. Each
// warning names a host that was left out because several nodes have it.
func DescribeNodes(listed []ListedNode, registered []openapi.Node) (nodes []openapi.ImportedNode, warnings []string) {
	r, stacked, known := newRoster(), false, map[string][]string{}
	for _, n := range registered {
		known[n.Name] = slices.Concat(n.Roles, n.DNSNames, n.IPs)
		r.node(n.Name).Roles = slices.Clone(n.Roles)
		r.addHosts(n.Name, advertised, slices.Concat(n.DNSNames, n.IPs)...)
		stacked = stacked || slices.Contains(n.Roles, openapi.ControlPlane) && slices.Contains(n.Roles, openapi.Etcd)
	}
	r.addListed(listed, stacked)
	nodes, warnings = r.finish()
	return slices.DeleteFunc(nodes, func(n openapi.ImportedNode) bool {
		isNew := func(value string) bool { return !slices.Contains(known[n.Name], value) }
		return !slices.ContainsFunc(slices.Concat(n.Roles, n.DNSNames, n.IPs), isNew)
	}), warnings
}
