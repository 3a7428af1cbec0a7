package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

// A Node is a machine's record, from which all its certificates are derived.
type Node struct {
	Name  string
	Roles []string
	// DNSNames starts with Name.
	DNSNames []string
	// ShortNames are those short forms of DNSNames that nobody else had.
	ShortNames []string
	IPs        []netip.Addr
}

func parsePlainName(text string) (string, error) {
	if pki.IsIP(text) {
		return "", fmt.Errorf("%q is an address, not a DNS name; addresses go under ips", text)
	}
	name, err := pki.ParseDNSName(text)
	if err == nil && strings.HasPrefix(name, "*") {
		return "", fmt.Errorf("%.80q is a wildcard; list each name", text)
	}
	return name, err
}

// ParseNodeName normalises a node's name, which is a DNS name.
func ParseNodeName(text string) (string, error) {
	name, err := parsePlainName(text)
	if err != nil {
		return "", problem.New(problem.Invalid, "node: %v", err)
	}
	return name, nil
}

// NewNode checks a description.
func NewNode(name string, spec openapi.NodeSpec) (n Node, err error) {
	if n.Name, err = ParseNodeName(name); err != nil {
		return n, err
	}
	if n.Roles, err = ParseLabels("role", spec.Roles); err != nil {
		return n, err
	}
	others, err := parseList("dns_names", spec.DNSNames, parsePlainName)
	if err != nil {
		return n, err
	}
	n.DNSNames = appendNew([]string{n.Name}, others...)
	n.IPs, err = parseList("ips", spec.IPs, func(text string) (netip.Addr, error) {
		ip, err := pki.ParseIP(text)
		if err == nil && (ip.IsUnspecified() || ip.IsMulticast()) {
			err = fmt.Errorf("%s is no machine's address; give the one that others dial", ip)
		}
		return ip, err
	})
	return n, err
}

// Has reports whether the node has one of the roles.
func (n *Node) Has(roles ...string) bool {
	return slices.ContainsFunc(roles, func(role string) bool { return slices.Contains(n.Roles, role) })
}

// IsMember reports whether the node runs an API server or an etcd member.
func (n *Node) IsMember() bool { return n.Has(openapi.ControlPlane, openapi.Etcd) }

// Summary describes the node for the audit trail.
func (n *Node) Summary() string {
	return fmt.Sprintf("roles %s, names %s", cmp.Or(strings.Join(n.Roles, " "), "none"), strings.Join(n.Claims(), " "))
}

// Claims lists the names and addresses that no other node of the cluster may have.
func (n *Node) Claims() []string { return slices.Concat(n.DNSNames, Texts(n.IPs)) }

// WantedShortNames lists the short forms that the node gets unless another node has them.
func (n *Node) WantedShortNames(c *Cluster) []string {
	var wanted []string
	reserved := c.APIServerNames()
	for _, name := range n.DNSNames {
		if short := shortForm(name); short != "" && !slices.Contains(n.DNSNames, short) && !slices.Contains(reserved, short) {
			wanted = appendNew(wanted, short)
		}
	}
	return wanted
}

// CheckNode refuses a name of the API server on a node that does not run one.
func (c *Cluster) CheckNode(n *Node) error {
	if n.Has(openapi.ControlPlane) {
		return nil
	}
	reserved := c.APIServerNames()
	for _, name := range n.Claims() {
		if overlap(name, reserved) != "" {
			return problem.New(problem.NameTaken, "%q is a name of cluster %q's API server, and node %q is not a control-plane node. Give the node or the API server another name.", name, c.Name, n.Name)
		}
	}
	return nil
}

// JoinRule says which new nodes need no approval.
type JoinRule struct {
	Names  []string
	Ranges []netip.Prefix
}

// Waits returns why the node needs approval to join, or "".
func (r JoinRule) Waits(n *Node) string {
	if n.IsMember() {
		return "a new control-plane or etcd node always needs approval"
	}
	for _, name := range n.DNSNames {
		if !matchesAny(r.Names, name) {
			return fmt.Sprintf("the new node's name %q is not among those that may join unasked (%s)", name, Summary(r.Names))
		}
	}
	for _, ip := range n.IPs {
		if !inRanges(r.Ranges, ip) {
			return fmt.Sprintf("the new node's address %s is not among those that may join unasked (%s)", ip, Summary(Texts(r.Ranges)))
		}
	}
	return ""
}
