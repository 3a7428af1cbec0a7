package rotation

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"caserver/internal/ca"
)

// This file is the state machine. It is pure, so that a property test can drive it.

const (
	maxNamedBlockers = 100
	// reportAgainWithin is how long agents need to report again after an outage of the service. They try once a minute.
	reportAgainWithin = 3 * time.Minute
)

// states are the new states of generations, by number.
type states = map[int]ca.GenerationState

// advance returns the rotation after its next step.
func advance(authority *ca.CA, now time.Time) (*ca.Rotation, states) {
	r := *authority.Rotation
	r.PhaseSince = now
	switch r.Phase {
	case ca.PhasePending:
		r.Phase = ca.PhaseStaged
		return &r, states{r.To: ca.GenerationStaged}
	case ca.PhaseStaged:
		r.Phase = ca.PhaseActive
		return &r, states{r.To: ca.GenerationActive, r.From: ca.GenerationRetiring}
	case ca.PhaseActive:
		r.Phase = ca.PhaseRetired
		retired := states{}
		for _, g := range retiring(authority) {
			retired[g.Number] = ca.GenerationRetired
		}
		return &r, retired
	}
	r.Phase = ca.PhaseDone
	return &r, nil
}

// abort drops a generation that has signed nothing.
func abort(authority *ca.CA, now time.Time) (*ca.Rotation, states) {
	r := *authority.Rotation
	dropped := states{r.To: ca.GenerationRetired}
	r.Phase, r.PhaseSince = ca.PhaseAborted, now
	// An earlier rotation of the service-account key has yet to drop its old key, and goes on from where it was.
	if earlier := retiring(authority); len(earlier) > 0 {
		from := earlier[len(earlier)-1]
		r.Phase, r.From, r.To, r.Compromised, r.Together = ca.PhaseActive, from.Number, r.From, from.Compromised, false
	}
	return &r, dropped
}

// retiring lists the generations that are trusted and no longer sign. Only service-account keys can have several.
func retiring(authority *ca.CA) []*ca.Generation {
	return slices.DeleteFunc(authority.Trusted(), func(g *ca.Generation) bool { return g.State != ca.GenerationRetiring })
}

// awaitsOldTokens reports whether this is a rotation of the service-account key in which the new key signs.
func awaitsOldTokens(authority *ca.CA) bool {
	return authority.Name == ca.ServiceAccount && authority.Rotation.Running() && authority.Rotation.Phase == ca.PhaseActive
}

// rollBack swaps the generations' parts. Every node still trusts both, and the new one has leaves in use, so it
// must leave by the same steps.
func rollBack(authority *ca.CA, now time.Time) (*ca.Rotation, states) {
	r := *authority.Rotation
	r.From, r.To, r.RolledBack, r.PhaseSince = r.To, r.From, !r.RolledBack, now
	return &r, states{r.To: ca.GenerationActive, r.From: ca.GenerationRetiring}
}

// An evaluation weighs the evidence about one CA.
type evaluation struct {
	authority *ca.CA
	evidence  *ca.Evidence
	// system says that the CA is the service's own.
	system bool
	// partners are the CAs that take the present step together with it.
	partners []string
	now      time.Time
	uptime   time.Duration
}

// manual reports whether the present step waits for a request even when nothing blocks it. Nothing can prove that
// old service-account tokens are gone, or that whoever dials the service trusts its new CA.
func (e evaluation) manual() bool {
	r := e.authority.Rotation
	if r.Phase != ca.PhaseStaged && r.Phase != ca.PhaseActive {
		return false
	}
	return r.Manual || e.system || awaitsOldTokens(e.authority)
}

// progress is how far the present step is.
type progress struct {
	nodes, done, blocked int
	blockers             []Blocker
}

// progress finds who blocks the present step.
func (e evaluation) progress() progress {
	r := e.authority.Rotation
	p := progress{nodes: len(e.evidence.Nodes), blockers: []Blocker{}}
	if r.Phase == ca.PhaseDone {
		p.done = p.nodes
	}
	if !r.Running() || r.Phase == ca.PhasePending {
		return p
	}
	from, to := e.authority.Generation(r.From), e.authority.Generation(r.To)
	goal := goal{phase: r.Phase, authority: e.authority.Name, from: from.Fingerprint(), to: to.Fingerprint(), current: e.authority.Lineage(to), renews: from.KeyHash == to.KeyHash}
	// Nodes that need a person come first, or in a large cluster they would hide behind those that are only slow.
	var stuck, slow []Blocker
	for _, n := range e.evidence.Nodes {
		reason := goal.unmet(n)
		if reason == "" && !r.Compromised {
			reason = unhealthy(n, e.authority.Name)
		}
		silent := e.now.Sub(n.ReportedAt) > ca.SilentAfter
		switch {
		case reason == "":
			p.done++
		case r.Compromised && silent && (e.uptime > reportAgainWithin || n.ReportedAt.IsZero()):
			// After a compromise, silent nodes do not block a step: each hour of waiting is an hour in which the stolen key
			// is trusted. Just after an outage of the service, though, every node is silent.
		case whyStuck(n, silent) != "":
			stuck = append(stuck, Blocker{Name: n.Name, Reason: reason + whyStuck(n, silent)})
		default:
			slow = append(slow, Blocker{Name: n.Name, Reason: reason})
		}
	}
	for _, nodes := range [][]Blocker{stuck, slow} {
		slices.SortFunc(nodes, func(a, b Blocker) int { return strings.Compare(a.Name, b.Name) })
		p.blocked, p.blockers = p.blocked+len(nodes), append(p.blockers, nodes...)
	}
	if r.Phase == ca.PhaseActive && !r.Compromised {
		for generation, count := range e.evidence.Others {
			if !slices.Contains(goal.current, generation) {
				p.blocked += count
			}
		}
		for _, s := range e.evidence.Unrenewed {
			p.blockers = append(p.blockers, Blocker{Name: s.Name, Reason: fmt.Sprintf("holds a %s certificate from the old generation; renew or revoke it", s.Profile)})
		}
	}
	p.blockers = p.blockers[:min(len(p.blockers), maxNamedBlockers)]
	return p
}

// unhealthy names a program of the node that the CA's rotation restarts and that does not work, or returns "".
func unhealthy(n *ca.NodeStatus, authority string) string {
	for _, p := range n.Programs {
		if !p.Healthy && len(p.Restarts[authority]) > 0 {
			return "its " + p.Name + " is not healthy"
		}
	}
	return ""
}

func whyStuck(n *ca.NodeStatus, silent bool) string {
	switch {
	case n.ReportedAt.IsZero():
		return "; it has never reported, so start its agent or delete the node"
	case silent:
		return "; its last report was at " + n.ReportedAt.Format(time.RFC3339)
	case n.Problem != "":
		return "; it says: " + n.Problem
	}
	return ""
}

// A goal is what every node must show before a step.
type goal struct {
	phase     ca.Phase
	authority string
	from, to  string
	// current lists the generations whose leaves stay good.
	current []int64
	renews  bool
}

// unmet says what a node has yet to show, or "".
func (g goal) unmet(n *ca.NodeStatus) string {
	// Only the service relies on the node CA, and it recognises each certificate by its stored bytes.
	trustMatters := g.authority != ca.NodeCA
	switch {
	case g.phase == ca.PhaseRetired && trustMatters && slices.Contains(n.Trusts, g.from):
		return "still trusts the old generation"
	case g.phase == ca.PhaseRetired && trustMatters && n.ReportedAt.IsZero():
		return "has not reported that the old generation is gone"
	case g.phase == ca.PhaseRetired:
		return ""
	case trustMatters && !slices.Contains(n.Trusts, g.to):
		return "has not reported that it trusts the new generation"
	case g.phase == ca.PhaseStaged || g.renews:
		return ""
	case g.authority == ca.ServiceAccount && n.SigningKeyID != g.to:
		return "has not reported that it signs with the new key"
	case n.Imported && len(n.Leaves) == 0 && slices.Contains(ca.KubeadmCAs, g.authority):
		return "was imported, and has not reported which certificate it uses"
	}
	for _, leaf := range n.Leaves {
		switch {
		case leaf.Issued != 0 && !slices.Contains(g.current, leaf.Issued):
			return fmt.Sprintf("has not renewed its %s certificate", leaf.Profile)
		case trustMatters && !slices.Contains(g.current, leaf.InUse):
			return fmt.Sprintf("has not reported its new %s certificate in use", leaf.Profile)
		}
	}
	return ""
}

// trustState sums up a generation. Where a node does not report, its newest certificate stands for the one in use.
func (e evaluation) trustState(g *ca.Generation) ca.TrustState {
	fingerprint, lineage := g.Fingerprint(), e.authority.Lineage(g)
	var trusting, using, others int
	count := func(ours bool, holders int) {
		if ours {
			using += holders
		} else {
			others += holders
		}
	}
	for _, n := range e.evidence.Nodes {
		if slices.Contains(n.Trusts, fingerprint) {
			trusting++
		}
		if e.authority.Name == ca.ServiceAccount && n.SigningKeyID != "" {
			count(n.SigningKeyID == fingerprint, 1)
		}
		for _, leaf := range n.Leaves {
			if leaf.InUse != 0 {
				count(slices.Contains(lineage, leaf.InUse), 1)
			} else if leaf.Issued != 0 {
				count(slices.Contains(lineage, leaf.Issued), 1)
			}
		}
	}
	for generation, n := range e.evidence.Others {
		count(slices.Contains(lineage, generation), n)
	}
	active, _ := e.authority.Active()
	replaced := active != nil && active != g
	switch {
	case g.State == ca.GenerationPending, g.State == ca.GenerationRetired && trusting == 0:
		return ca.TrustStateUntrusted
	case g.State == ca.GenerationStaged && trusting < len(e.evidence.Nodes) && e.authority.Name != ca.NodeCA:
		return ca.TrustStateUntrusted
	case g.State == ca.GenerationStaged, !replaced && using == 0:
		return ca.TrustStateUnused
	case replaced && (using == 0 || active.KeyHash == g.KeyHash || g.State == ca.GenerationRetired):
		return ca.TrustStatePhaseOut
	case others > 0:
		return ca.TrustStateInUseAny
	}
	return ca.TrustStateInUseAll
}
