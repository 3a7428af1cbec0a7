package service

import (
	"crypto/x509"
	"slices"

	"caserver/internal/pki"
	"caserver/openapi"
)

// A machine is a simulated node. It follows its assignment as an agent does, but only when told to.
type machine struct {
	*cluster
	node   string
	leaves map[string]*leaf
	roots  map[string][]*x509.Certificate
	// programs are what it says that it runs.
	programs []openapi.Program
}

// boot enrols a registered node, and lets it catch up.
func (c *cluster) boot(node string) *machine {
	m := &machine{cluster: c.as(c.enrolment(node)), node: node, leaves: map[string]*leaf{}, roots: map[string][]*x509.Certificate{}}
	m.catchUp()
	return m
}

// catchUp loads the bundles, renews each leaf that the first CA of its bundle did not sign, and reports.
func (m *machine) catchUp() {
	t := m.t
	t.Helper()
	assignment := must(m.GetAssignment(ctx, m.name, m.node))(t)
	report := openapi.Report{Agent: "simulated", Certificates: map[string]string{}, Programs: m.programs}
	for _, ca := range append(assignment.CAs, openapi.AssignedCA{Name: "serving", Bundle: assignment.Trust}) {
		m.roots[ca.Name] = certificates(t, ca.Bundle)
		report.Trusts = append(report.Trusts, each(m.roots[ca.Name], fingerprint)...)
	}
	if keys := assignment.ServiceAccount; keys != nil {
		report.Trusts, report.SigningKeyID = append(report.Trusts, m.keyIDs(keys.PublicKeys)...), keys.SigningKeyID
	}
	for _, p := range slices.DeleteFunc(assignment.Profiles, func(p openapi.AssignedProfile) bool { return p.TokenOnly }) {
		if held := m.leaves[p.Name]; held == nil || !pki.SignedBy(held.Certificate, m.roots[p.CA][0]) {
			m.leaves[p.Name] = m.issue(p.Name, "")
			if p.Name == "node" {
				m.cluster = m.showing(m.leaves["node"])
			}
		}
		report.Certificates[p.Name] = m.leaves[p.Name].serial
	}
	succeed(t, m.PostReport(ctx, m.name, m.node, report))
}

func fingerprint(c *x509.Certificate) string { return pki.Fingerprint(c.Raw) }

func (c *cluster) keyIDs(publicKeys string) (ids []string) {
	for _, key := range must(pki.ParsePublicKeys([]byte(publicKeys)))(c.t) {
		ids = append(ids, pki.HashKey(key).KeyID())
	}
	return ids
}

// brokers gives a generic cluster nodes whose profile broker is signed by CA db.
func (c *cluster) brokers(names ...string) (fleet []*machine) {
	c.setProfile("broker", openapi.ProfileSpec{CA: "db", Usages: bothUsages, Roles: []string{"broker"}})
	for _, name := range names {
		c.addNode(name, []string{"broker"})
		fleet = append(fleet, c.boot(name))
	}
	return fleet
}

// checkPeers fails unless every broker accepts every broker's certificate.
func (c *cluster) checkPeers(fleet []*machine) {
	c.t.Helper()
	for _, holder := range fleet {
		for _, peer := range fleet {
			// The chain is left out, so that no cross-certificate hides a step that came too early.
			if !c.trusts(&leaf{Certificate: holder.leaves["broker"].Certificate}, peer.roots["db"]...) {
				c.t.Errorf("%s does not trust the certificate that %s uses", peer.node, holder.node)
			}
		}
	}
}

// rotate starts a rotation that takes its first two steps only on request.
func (c *cluster) rotate(ca string, spec openapi.RotationSpec) *openapi.Rotation {
	c.t.Helper()
	spec.Manual = true
	return must(c.StartRotation(ctx, c.name, ca, spec))(c.t)
}

func (c *cluster) advance(ca string) *openapi.Rotation {
	c.t.Helper()
	return must(c.AdvanceRotation(ctx, c.name, ca, openapi.Advance{}))(c.t)
}

func (c *cluster) force(ca string) *openapi.Rotation {
	c.t.Helper()
	return must(c.AdvanceRotation(ctx, c.name, ca, openapi.Advance{Force: true}))(c.t)
}

// blockedBy expects the next step to be refused because of exactly these nodes and holders.
func (c *cluster) blockedBy(ca string, names ...string) {
	c.t.Helper()
	inOrder(c.t, "blockers", each(must(c.GetRotation(ctx, c.name, ca))(c.t).Blockers, func(b openapi.Blocker) string { return b.Name }), names...)
	refused(c.AdvanceRotation(ctx, c.name, ca, openapi.Advance{}))(c.t, "rotation_blocked", names...)
}

// awaitPhase lets the machines follow until the service has reached a phase by itself.
func (c *cluster) awaitPhase(ca string, phase openapi.Phase, fleet ...*machine) {
	c.t.Helper()
	var seen openapi.Phase
	eventually(c.t, ca+" is in phase "+string(phase), func() bool {
		if now := must(c.GetRotation(ctx, c.name, ca))(c.t).Phase; now != seen {
			seen = now
			for _, m := range fleet {
				m.catchUp()
			}
		}
		return seen == phase
	})
}

// generations expects each generation's state and trust state, as in "active TRUSTED_UNUSED".
func (c *cluster) generations(ca string, want ...string) {
	c.t.Helper()
	inOrder(c.t, "generations", each(must(c.GetCA(ctx, c.name, ca))(c.t).Generations, func(g openapi.Generation) string {
		return string(g.State) + " " + string(g.TrustState)
	}), want...)
}
