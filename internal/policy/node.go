package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// A NodeSpec describes a node in an operator's own words.
type NodeSpec struct{ Roles, DNSNames, IPs []string }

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
func NewNode(name string, spec NodeSpec) (n *ca.Node, err error) {
	n = &ca.Node{Renewal: ca.RenewalAuto}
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

// JoinRule says which new nodes need no approval.
type JoinRule struct {
	Names  []string
	Ranges []netip.Prefix
}

// ApprovalReason returns why the node needs approval to join, or "".
func (r JoinRule) ApprovalReason(n *ca.Node) string {
	if n.IsMember() {
		return "a new control-plane or etcd node always needs approval"
	}
	for _, name := range n.DNSNames {
		if slices.Contains(strings.Split(name, "."), "localhost") {
			return fmt.Sprintf("the new node's name %q means every machine", name)
		}
	}
	nameFits := func(pattern, name string) bool { return matchesAny([]string{pattern}, name) }
	return cmp.Or(fitEachOnce("name %q", n.DNSNames, r.Names, nameFits), fitEachOnce("address %s", n.IPs, r.Ranges, netip.Prefix.Contains))
}

// fitEachOnce returns why some values do not each have a pattern to themselves, or "". Otherwise one machine could
// take all the names or addresses of its group.
func fitEachOnce[Value, Pattern any](format string, values []Value, patterns []Pattern, fits func(Pattern, Value) bool) string {
	unused := slices.Clone(patterns)
	for _, value := range values {
		fitsValue := func(pattern Pattern) bool { return fits(pattern, value) }
		if i := slices.IndexFunc(unused, fitsValue); i >= 0 {
			unused = slices.Delete(unused, i, i+1)
			continue
		}
		what := fmt.Sprintf(format, value)
		if slices.ContainsFunc(patterns, fitsValue) {
			return fmt.Sprintf("the new node's %s is its second in one pattern or range, and only one may join unasked", what)
		}
		var texts []string
		for _, pattern := range patterns {
			texts = append(texts, fmt.Sprint(pattern))
		}
		return fmt.Sprintf("the new node's %s is not among those that may join unasked (%s)", what, problem.List(texts))
	}
	return ""
}
