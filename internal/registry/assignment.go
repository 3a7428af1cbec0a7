package registry

import (
	"context"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
)

// An Assignment is all that a node should hold and trust now.
type Assignment struct {
	Cluster  *ca.Cluster
	Node     *ca.Node
	Profiles []AssignedProfile
	CAs      []AssignedCA
	// ServiceAccount is nil for a node that does not hold those keys.
	ServiceAccount *ca.CA
	// Trust verifies the service's HTTPS certificate. It is nil where that is an operator's.
	Trust *ca.CA
	// Peers are the other control-plane and etcd nodes, for a node that is one.
	Peers []*ca.Node
	// Revoked lists the node's certificates that are revoked and have not expired.
	Revoked []pki.Serial
	// HealthWanted says that another member waits for this node's report before it restarts.
	HealthWanted bool
	PollSeconds  int
}

// An AssignedProfile has what the profile's certificate says for the node.
type AssignedProfile struct {
	*ca.Profile
	Subject policy.Subject
	SANs    policy.Names
}

// An AssignedCA signs some of the node's profiles.
type AssignedCA struct {
	*ca.CA
	CRLVersion int64
}

// Assignment derives a node's assignment from its record.
func (r *Registry) Assignment(ctx context.Context, cluster, node string) (*Assignment, error) {
	state, err := r.Store.AssignmentState(ctx, cluster, node)
	if err != nil {
		return nil, err
	}
	c, n := state.Cluster, state.Node
	if err := c.CheckActive(node, n); err != nil {
		return nil, err
	}
	a := &Assignment{Cluster: c, Node: n, Revoked: state.Revoked, HealthWanted: state.HealthWanted}
	rotating := false
	for _, authority := range c.CAs {
		if _, err := authority.Active(); err != nil {
			// A CA that waits for its outside root has nothing to hand out yet.
			continue
		}
		switch profiles := assignedProfiles(c, n, authority.Name); {
		case authority.Name == ca.ServiceAccount && n.Has(ca.ServiceAccountRoles...):
			a.ServiceAccount = authority
		case len(profiles) > 0:
			a.Profiles, a.CAs = append(a.Profiles, profiles...), append(a.CAs, AssignedCA{authority, state.CRLVersions[authority.ID]})
		default:
			continue
		}
		rotating = rotating || authority.Rotation.Running() && authority.Rotation.Phase != ca.PhasePending
	}
	if r.OwnHTTPS {
		a.Trust = state.System.CAs[0]
	}
	if n.IsMember() {
		a.Peers = slices.DeleteFunc(slices.Clone(c.Members), func(m *ca.Node) bool { return m.ID == n.ID || m.Revoked })
	}
	a.PollSeconds = r.pollSeconds(n, rotating)
	return a, nil
}

func assignedProfiles(c *ca.Cluster, n *ca.Node, caName string) (assigned []AssignedProfile) {
	for _, p := range c.Profiles {
		if p.CA == caName && p.Serves(n) {
			subject, names := policy.Identity(c, p, n)
			assigned = append(assigned, AssignedProfile{p, subject, names})
		}
	}
	return assigned
}

// pollSeconds spreads the agents so that together they ask about 20 times a second. The few nodes that
// others wait for ask more often.
func (r *Registry) pollSeconds(n *ca.Node, rotating bool) int {
	const pollsPerSecond, slowest, slowestMember = 20, 240, 15
	seconds := min(int(r.agents.Load()/pollsPerSecond), slowest)
	if n.IsMember() {
		seconds = min(seconds, slowestMember)
	}
	if rotating {
		return max(1, seconds/4)
	}
	return max(2, seconds)
}

// CountAgents updates the number on which the agents' pace depends.
func (r *Registry) CountAgents(ctx context.Context) error {
	count, err := r.Store.CountAgents(ctx)
	if err == nil {
		r.agents.Store(int64(count))
	}
	return err
}
