package registry

import (
	"context"
	"slices"
	"strconv"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/store"
	"caserver/openapi"
)

// Assignment derives all that a node should hold and trust now. It fails unless it can confirm the credential.
func (r *Registry) Assignment(ctx context.Context, by store.Remembered, cluster, node string) (*openapi.Assignment, error) {
	duties, err := r.Store.Duties(ctx, by, cluster, node)
	if err != nil {
		return nil, err
	}
	c, n := duties.Cluster, duties.Node
	if err := store.CheckAdmitted(c, node, n); err != nil {
		return nil, err
	}
	a := &openapi.Assignment{
		Cluster: c.Name, Endpoint: c.Endpoint, Node: n.Name, Roles: append([]string{}, n.Roles...), IPs: policy.Texts(n.IPs),
		Revoked: store.Map(duties.Revoked, func(serial []byte) string { return pki.Serial(serial).String() }), HealthWanted: duties.HealthWanted,
	}
	urgent := false
	for _, ca := range c.CAs {
		active, err := ca.Active()
		if err != nil {
			// A CA that waits for its outside root has nothing to hand out yet.
			continue
		}
		before := len(a.Profiles)
		a.Profiles = append(a.Profiles, assignedProfiles(c, n, ca.Name)...)
		switch {
		case ca.Name == policy.ServiceAccount && n.Has(policy.ServiceAccountRoles...):
			a.ServiceAccount = &openapi.AssignedKeys{PublicKeys: string(ca.Bundle()), SigningKeyID: active.Fingerprint()}
		case len(a.Profiles) > before:
			a.CAs = append(a.CAs, openapi.AssignedCA{
				Name: ca.Name, Bundle: string(ca.Bundle()), CRLVersion: strconv.FormatInt(duties.CRLVersions[ca.ID], 10), Rotating: ca.Rotation.Running(),
			})
		default:
			continue
		}
		urgent = urgent || ca.Rotation.Running() && ca.Rotation.Phase != openapi.PhasePending
	}
	if r.OwnHTTPS {
		a.Trust = string(duties.System.CAs[0].Bundle())
	}
	if n.IsMember() {
		for _, m := range c.Members {
			if m.ID != n.ID && !m.CutOff {
				a.Peers = append(a.Peers, openapi.Peer{Name: m.Name, Roles: m.Roles, IPs: policy.Texts(m.IPs)})
			}
		}
	}
	a.PollSeconds = r.pollSeconds(n, urgent)
	return a, nil
}

func assignedProfiles(c *store.Cluster, n *store.Node, ca string) (assigned []openapi.AssignedProfile) {
	for _, p := range c.Profiles {
		if p.CA == ca && p.Serves(&n.Node) {
			subject, names := p.Identity(&c.Cluster, &n.Node)
			assigned = append(assigned, openapi.AssignedProfile{
				Name: p.Name, CA: p.CA, Usages: slices.Clone(p.Usages), Subject: subject, DNSNames: names.DNS, IPs: policy.Texts(names.IPs),
				TTL: openapi.FormatDuration(p.TTL), TokenOnly: p.TokenOnly,
			})
		}
	}
	return assigned
}

// pollSeconds spreads the agents so that together they ask about 20 times a second. The few nodes that
// others wait for ask more often.
func (r *Registry) pollSeconds(n *store.Node, rotating bool) int {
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
