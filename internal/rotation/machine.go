package rotation

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"caserver/internal/policy"
	"caserver/internal/store"
	"caserver/openapi"
)

// This file is the state machine. It is pure, so that a property test can drive it.

const (
	namedBlockers = 100
	// returnTime is how long agents need to report again after an outage of the service. They try once a minute.
	returnTime = 3 * time.Minute
)

// states are the new states of generations, by number.
type states = map[int]openapi.GenerationState

// advance returns the rotation after its next step.
func advance(ca *store.CA, now time.Time) (*store.Rotation, states) {
	r := *ca.Rotation
	r.PhaseSince = now
	switch r.Phase {
	case openapi.PhasePending:
		r.Phase = openapi.PhaseStaged
		return &r, states{r.To: openapi.GenerationStateStaged}
	case openapi.PhaseStaged:
		r.Phase = openapi.PhaseActive
		return &r, states{r.To: openapi.GenerationStateActive, r.From: openapi.GenerationStateRetiring}
	case openapi.PhaseActive:
		r.Phase = openapi.PhaseRetired
		retired := states{}
		for _, g := range retiring(ca) {
			retired[g.Number] = openapi.GenerationStateRetired
		}
		return &r, retired
	}
	r.Phase = openapi.PhaseDone
	return &r, nil
}

// abort drops a generation that has signed nothing.
func abort(ca *store.CA, now time.Time) (*store.Rotation, states) {
	r := *ca.Rotation
	dropped := states{r.To: openapi.GenerationStateRetired}
	r.Phase, r.PhaseSince = openapi.PhaseAborted, now
	// An earlier rotation of the service-account key has yet to drop its old key, and goes on from where it was.
	if earlier := retiring(ca); len(earlier) > 0 {
		from := earlier[len(earlier)-1]
		r.Phase, r.From, r.To, r.Compromised, r.Together = openapi.PhaseActive, from.Number, r.From, from.Compromised, false
	}
	return &r, dropped
}

// retiring lists the generations that are trusted and no longer sign. Only service-account keys can have several.
func retiring(ca *store.CA) []*store.Generation {
	return slices.DeleteFunc(ca.Trusted(), func(g *store.Generation) bool { return g.State != openapi.GenerationStateRetiring })
}

// awaitsOldTokens reports whether this is a rotation of the service-account key in which the new key signs.
func awaitsOldTokens(ca *store.CA) bool {
	return ca.Name == policy.ServiceAccount && ca.Rotation.Running() && ca.Rotation.Phase == openapi.PhaseActive
}

// rollBack swaps the generations' parts. Every node still trusts both, and the new one has leaves in use, so it
// must leave by the same steps.
func rollBack(ca *store.CA, now time.Time) (*store.Rotation, states) {
	r := *ca.Rotation
	r.From, r.To, r.RolledBack, r.PhaseSince = r.To, r.From, !r.RolledBack, now
	return &r, states{r.To: openapi.GenerationStateActive, r.From: openapi.GenerationStateRetiring}
}

// An inquiry weighs the evidence about one CA.
type inquiry struct {
	ca       *store.CA
	evidence *store.Evidence
	// system says that the CA is the service's own.
	system bool
	// partners are the CAs that take the present step together with it.
	partners []string
	now      time.Time
	uptime   time.Duration
}

// manual reports whether the present step waits for a request even when nothing blocks it. Nothing can prove that
// old service-account tokens are gone, or that whoever dials the service trusts its new CA.
func (q inquiry) manual() bool {
	r := q.ca.Rotation
	if r.Phase != openapi.PhaseStaged && r.Phase != openapi.PhaseActive {
		return false
	}
	return r.Manual || q.system || awaitsOldTokens(q.ca)
}

// progress is how far the present step is.
type progress struct {
	nodes, done, blocked int
	blockers             []openapi.Blocker
}

// progress finds who blocks the present step.
func (q inquiry) progress() progress {
	r := q.ca.Rotation
	p := progress{nodes: len(q.evidence.Nodes), blockers: []openapi.Blocker{}}
	if r.Phase == openapi.PhaseDone {
		p.done = p.nodes
	}
	if !r.Running() || r.Phase == openapi.PhasePending {
		return p
	}
	from, to := q.ca.Generation(r.From), q.ca.Generation(r.To)
	goal := goal{phase: r.Phase, ca: q.ca.Name, from: from.Fingerprint(), to: to.Fingerprint(), current: q.ca.Lineage(to), renews: from.KeyHash == to.KeyHash}
	// Nodes that need a person come first, or in a large cluster they would hide behind those that are only slow.
	var stuck, slow []openapi.Blocker
	for _, w := range q.evidence.Nodes {
		reason := goal.unmet(w)
		if reason == "" && !r.Compromised {
			reason = unhealthy(w, q.ca.Name)
		}
		silent := q.now.Sub(w.ReportedAt) > store.SilentAfter
		switch {
		case reason == "":
			p.done++
		case r.Compromised && silent && (q.uptime > returnTime || w.ReportedAt.IsZero()):
			// A thief does not wait for a node that is switched off. Just after an outage, though, every node seems to be.
		case aside(w, silent) != "":
			stuck = append(stuck, openapi.Blocker{Name: w.Name, Reason: reason + aside(w, silent)})
		default:
			slow = append(slow, openapi.Blocker{Name: w.Name, Reason: reason})
		}
	}
	for _, nodes := range [][]openapi.Blocker{stuck, slow} {
		slices.SortFunc(nodes, func(a, b openapi.Blocker) int { return strings.Compare(a.Name, b.Name) })
		p.blocked, p.blockers = p.blocked+len(nodes), append(p.blockers, nodes...)
	}
	if r.Phase == openapi.PhaseActive && !r.Compromised {
		for generation, count := range q.evidence.Others {
			if !slices.Contains(goal.current, generation) {
				p.blocked += count
			}
		}
		for _, s := range q.evidence.Stragglers {
			p.blockers = append(p.blockers, openapi.Blocker{Name: s.Holder, Reason: fmt.Sprintf("holds a %s certificate from the old generation; renew or revoke it", s.Profile)})
		}
	}
	p.blockers = p.blockers[:min(len(p.blockers), namedBlockers)]
	return p
}

// unhealthy names a program of the node that the CA's rotation restarts and that does not work, or returns "".
func unhealthy(w *store.Witness, ca string) string {
	for _, p := range w.Programs {
		if !p.Healthy && len(p.Restarts[ca]) > 0 {
			return "its " + p.Name + " is not healthy"
		}
	}
	return ""
}

func aside(w *store.Witness, silent bool) string {
	switch {
	case w.ReportedAt.IsZero():
		return "; it has never reported, so start its agent or delete the node"
	case silent:
		return "; its last report was at " + w.ReportedAt.Format(time.RFC3339)
	case w.Problem != "":
		return "; it says: " + w.Problem
	}
	return ""
}

// A goal is what every node must show before a step.
type goal struct {
	phase    openapi.Phase
	ca       string
	from, to string
	// current lists the generations whose leaves stay good.
	current []int64
	renews  bool
}

// unmet says what a node has yet to show, or "".
func (g goal) unmet(w *store.Witness) string {
	// Only the service relies on the node CA, and it knows each certificate by heart.
	trustMatters := g.ca != policy.NodeCA
	switch {
	case g.phase == openapi.PhaseRetired && trustMatters && slices.Contains(w.Trusts, g.from):
		return "still trusts the old generation"
	case g.phase == openapi.PhaseRetired && trustMatters && w.ReportedAt.IsZero():
		return "has not reported that the old generation is gone"
	case g.phase == openapi.PhaseRetired:
		return ""
	case trustMatters && !slices.Contains(w.Trusts, g.to):
		return "has not reported that it trusts the new generation"
	case g.phase == openapi.PhaseStaged || g.renews:
		return ""
	case g.ca == policy.ServiceAccount && w.SigningKeyID != g.to:
		return "has not reported that it signs with the new key"
	case w.Imported && len(w.Leaves) == 0 && slices.Contains(policy.KubeadmCAs, g.ca):
		return "was imported, and has not reported which certificate it uses"
	}
	for _, leaf := range w.Leaves {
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
func (q inquiry) trustState(g *store.Generation) openapi.TrustState {
	fingerprint, lineage := g.Fingerprint(), q.ca.Lineage(g)
	var trusting, using, others int
	count := func(ours bool, n int) {
		if ours {
			using += n
		} else {
			others += n
		}
	}
	for _, w := range q.evidence.Nodes {
		if slices.Contains(w.Trusts, fingerprint) {
			trusting++
		}
		if q.ca.Name == policy.ServiceAccount && w.SigningKeyID != "" {
			count(w.SigningKeyID == fingerprint, 1)
		}
		for _, leaf := range w.Leaves {
			if leaf.InUse != 0 {
				count(slices.Contains(lineage, leaf.InUse), 1)
			} else if leaf.Issued != 0 {
				count(slices.Contains(lineage, leaf.Issued), 1)
			}
		}
	}
	for generation, n := range q.evidence.Others {
		count(slices.Contains(lineage, generation), n)
	}
	active, _ := q.ca.Active()
	replaced := active != nil && active != g
	switch {
	case g.State == openapi.GenerationStatePending, g.State == openapi.GenerationStateRetired && trusting == 0:
		return openapi.TrustStateUntrusted
	case g.State == openapi.GenerationStateStaged && trusting < len(q.evidence.Nodes) && q.ca.Name != policy.NodeCA:
		return openapi.TrustStateUntrusted
	case g.State == openapi.GenerationStateStaged, !replaced && using == 0:
		return openapi.TrustStateUnused
	case replaced && (using == 0 || active.KeyHash == g.KeyHash || g.State == openapi.GenerationStateRetired):
		return openapi.TrustStatePhaseOut
	case others > 0:
		return openapi.TrustStateInUseAny
	}
	return openapi.TrustStateInUseAll
}
