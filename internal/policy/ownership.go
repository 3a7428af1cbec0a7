package policy

import (
	"slices"

	"caserver/internal/ca"
	"caserver/internal/problem"
)

// Each name and address belongs to one node of a cluster. A node with a dotted name also gets its first label, as a
// short name, while no other node has that. The functions here decide on the present owners, which the caller looks up.

// WantedNames lists all the names and addresses that a node could have.
func WantedNames(c *ca.Cluster, n *ca.Node) []string {
	return append(n.Hosts(), wantedShortNames(c, n, nil)...)
}

// wantedShortNames lists the short names that the node has, and those of its names that are not among the earlier ones.
// So a node that joined by itself, and got none, does not gain one from an edit of something else.
func wantedShortNames(c *ca.Cluster, n *ca.Node, earlier []string) (wanted []string) {
	reserved := APIServerNames(c)
	for _, name := range n.DNSNames {
		short := shortForm(name)
		free := short != "" && !slices.Contains(n.DNSNames, short) && !slices.Contains(reserved, short)
		if free && (slices.Contains(n.ShortNames, short) || !slices.Contains(earlier, name)) {
			wanted = appendNew(wanted, short)
		}
	}
	return wanted
}

// AssignNames sets a node's short names, given its earlier DNS names and the owners of its WantedNames.
// It refuses a name or address that
// another node has in full, and returns the short names that others must give up because this node has them in full.
func AssignNames(c *ca.Cluster, n *ca.Node, earlier []string, owners []ca.NameOwner) (displaced []ca.NameOwner, err error) {
	if err := checkNotAPIServer(c, n); err != nil {
		return nil, err
	}
	hosts := n.Hosts()
	n.ShortNames = wantedShortNames(c, n, earlier)
	for _, owner := range owners {
		switch {
		case owner.NodeID == n.ID:
		case !slices.Contains(hosts, owner.Name):
			n.ShortNames = slices.DeleteFunc(n.ShortNames, func(name string) bool { return name == owner.Name })
		case owner.Short:
			displaced = append(displaced, owner)
		default:
			return nil, nameTaken(c, owner)
		}
	}
	return displaced, nil
}

// AssignFreeNames is AssignNames for a node that asks to join, which takes nothing from one that is registered.
// It gets no short name, since the patterns that let it in say nothing about those.
func AssignFreeNames(c *ca.Cluster, n *ca.Node, owners []ca.NameOwner) error {
	displaced, err := AssignNames(c, n, n.DNSNames, owners)
	if len(displaced) > 0 {
		return nameTaken(c, displaced[0])
	}
	return err
}

func nameTaken(c *ca.Cluster, owner ca.NameOwner) error {
	return problem.New(problem.NameTaken, "%q belongs to node %q of cluster %q, and a name or address has one owner. Correct it, or take it from that node first.", owner.Name, owner.Node, c.Name)
}

// checkNotAPIServer refuses a name of the API server on a node that does not run one.
func checkNotAPIServer(c *ca.Cluster, n *ca.Node) error {
	if n.Has(ca.ControlPlane) {
		return nil
	}
	reserved := APIServerNames(c)
	for _, name := range n.Hosts() {
		if overlap(name, reserved) != "" {
			return problem.New(problem.NameTaken, "%q is a name of cluster %q's API server, and node %q is not a control-plane node. Give the node or the API server another name.", name, c.Name, n.Name)
		}
	}
	return nil
}

// ReserveAPIServerNames takes the owners of the names that a cluster's API server is to have. It refuses where a node
// outside the control plane has one in full, and returns the short names that such nodes must give up.
func ReserveAPIServerNames(owners []ca.NameOwner) (displaced []ca.NameOwner, err error) {
	for _, owner := range owners {
		switch {
		case owner.ControlPlane:
		case owner.Short:
			displaced = append(displaced, owner)
		default:
			return nil, problem.New(problem.NameTaken, "%q belongs to node %q, which is not a control-plane node, so it cannot be a name of the API server. Take it from that node first.", owner.Name, owner.Node)
		}
	}
	return displaced, nil
}
