package rotation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"caserver/internal/ca"
	"caserver/internal/problem"
)

// overdueAfter is the longest that a running agent promises to leave between reports.
const overdueAfter = 5 * time.Minute

// A forecast is what some rotations would do to a cluster as its nodes have last reported it.
type forecast struct {
	cas []string
	// restarts holds, by program and node, the phases in which it restarts. Rotations that step together share those.
	restarts         map[string]map[string][]ca.Phase
	blockers, cutOff holderList
	warnings         []string
	refusals         []error
}

// A holderList has the first reason for each node or other holder, and a count of those that it cannot name.
type holderList struct {
	reasons map[string]string
	unnamed int
}

func (l *holderList) add(name, reason string) {
	if l.reasons == nil {
		l.reasons = map[string]string{}
	}
	l.reasons[name] = cmp.Or(l.reasons[name], reason)
}

// addHolders takes the first of some certificates that no agent renews, of which there are count in all.
func (l *holderList) addHolders(first []ca.Holder, count int, outcome string) {
	for _, s := range first {
		l.add(s.Name+" ("+s.Profile+")", outcome)
	}
	l.unnamed += count - len(first)
}

func (l *holderList) count() int { return len(l.reasons) + l.unnamed }

func (l *holderList) first(maxCount int) []Blocker {
	names := slices.Sorted(maps.Keys(l.reasons))
	list := []Blocker{}
	for _, name := range names[:min(len(names), maxCount)] {
		list = append(list, Blocker{Name: name, Reason: l.reasons[name]})
	}
	return list
}

func (s *Service) forecast(ctx context.Context, c *ca.Cluster, proposals []proposal) (*forecast, error) {
	f := &forecast{restarts: map[string]map[string][]ca.Phase{}}
	for _, p := range proposals {
		f.cas = append(f.cas, p.authority.Name)
		evidence, err := s.Store.EvidenceForReplacement(ctx, c, p.authority)
		if err != nil {
			return nil, err
		}
		f.refusals = append(f.refusals, checkPrograms(p.authority, evidence, p.spec.Compromised)...)
		for _, n := range evidence.Nodes {
			f.addNode(p, n, s.Store.Now())
		}
		for _, m := range c.Members {
			if p.authority.Name == ca.EtcdCA && m.Revoked && m.Has(ca.Etcd) {
				f.blockers.add(m.Name, "was revoked, and counts in etcd's quorum; remove the member and delete the node")
			}
		}
		if p.keepsKey() {
			continue
		}
		others := 0
		for _, count := range evidence.Others {
			others += count
		}
		if p.spec.Compromised {
			f.cutOff.addHolders(evidence.Unrenewed, others, "no agent renews its certificate")
		} else {
			f.blockers.addHolders(evidence.Unrenewed, others, "no agent renews its certificate; sign it again in phase active, or revoke it")
		}
		unwatched, count, err := s.Store.UnwatchedHolders(ctx, c, p.authority)
		if err != nil {
			return nil, err
		}
		f.cutOff.addHolders(unwatched, count, "its certificate ends with the old CA, and needs a new one")
	}
	f.checkRedundancy()
	return f, nil
}

// checkPrograms refuses a rotation that would break a program, such as a controller manager that signs with the CA's key.
func checkPrograms(authority *ca.CA, evidence *ca.Evidence, compromised bool) (refusals []error) {
	nodes := slices.SortedFunc(slices.Values(evidence.Nodes), func(a, b *ca.NodeStatus) int { return cmp.Compare(a.Name, b.Name) })
	active, _ := authority.Active()
	// The first generation of an imported CA is kubeadm's own, whose key the controller managers started with.
	keyOnNodes := authority.Name == ca.KubernetesCA && active != nil && active.KeyHash == authority.Generations[0].KeyHash
	for _, n := range nodes {
		// A worker's word must not stop the rotation that would end a stolen key.
		if !slices.Contains(n.Roles, ca.ControlPlane) {
			continue
		}
		for _, p := range n.Programs {
			if reason := p.Prevents[authority.Name]; reason != "" {
				refusals = append(refusals, problem.New(problem.RotationBlocked, "rotating CA %q would break %s on node %q: %s", authority.Name, p.Name, n.Name, reason))
			}
		}
		switch {
		case !keyOnNodes || !n.Imported:
		case n.HasAgent && len(n.Programs) == 0:
			refusals = append(refusals, problem.New(problem.RotationBlocked, "node %q was imported and its agent does not say what runs there, so its controller manager may still sign with the key of CA %q. Upgrade that agent.", n.Name, authority.Name))
		case n.ReportedAt.IsZero() && !compromised:
			refusals = append(refusals, problem.New(problem.RotationBlocked, "node %q was imported and has never reported, so its controller manager may still sign with the key of CA %q, and a rotation would stop that. Start its agent, or delete the node.", n.Name, authority.Name))
		}
	}
	return refusals
}

func (f *forecast) addNode(p proposal, n *ca.NodeStatus, now time.Time) {
	authority := p.authority.Name
	for _, program := range n.Programs {
		if len(program.Restarts[authority]) == 0 {
			continue
		}
		if f.restarts[program.Name] == nil {
			f.restarts[program.Name] = map[string][]ca.Phase{}
		}
		phases := slices.Concat(f.restarts[program.Name][n.Name], program.Restarts[authority])
		f.restarts[program.Name][n.Name] = slices.Compact(slices.Sorted(slices.Values(phases)))
		if program.Warning != "" && len(f.warnings) < maxNamedBlockers {
			f.warn(fmt.Sprintf("%s on %s: %s", program.Name, n.Name, program.Warning))
		}
	}
	member := slices.Contains(n.Roles, ca.ControlPlane) || slices.Contains(n.Roles, ca.Etcd)
	if member && n.HasAgent && len(n.Programs) == 0 && len(f.warnings) < maxNamedBlockers {
		f.warn(fmt.Sprintf("The agent on %s reports no running program. If some run there, upgrade it: an older agent's restarts fail requests.", n.Name))
	}
	// Only the service relies on the node CA, so a node with nothing to renew is not waited for.
	if authority == ca.NodeCA && (len(n.Leaves) == 0 || p.keepsKey()) {
		return
	}
	switch age := now.Sub(n.ReportedAt); {
	case p.spec.Compromised && age > ca.SilentAfter:
		f.cutOff.add(n.Name, "is not reporting, and works again only once its agent has run")
	case n.ReportedAt.IsZero():
		f.blockers.add(n.Name, "has never reported; start its agent, or delete the node")
	case !n.HasAgent:
		f.blockers.add(n.Name, "has no running agent, so it must take each step by hand")
	case age > overdueAfter:
		f.blockers.add(n.Name, "last reported at "+n.ReportedAt.Format(time.RFC3339))
	case unhealthy(n, authority) != "":
		f.blockers.add(n.Name, unhealthy(n, authority))
	case n.Problem != "":
		f.blockers.add(n.Name, "says: "+n.Problem)
	}
}

// checkRedundancy warns where no order of restarts can keep the cluster serving.
func (f *forecast) checkRedundancy() {
	if members := len(f.restarts["etcd"]); members == 1 || members == 2 {
		f.warn("Fewer than three etcd members are known to run, so writes stop during each restart of one.")
	}
	if len(f.restarts["apiserver"]) == 1 {
		f.warn("Only one API server is known to run, so the API is down during each of its restarts.")
	}
}

func (f *forecast) warn(warnings ...string) {
	for _, warning := range warnings {
		if !slices.Contains(f.warnings, warning) {
			f.warnings = append(f.warnings, warning)
		}
	}
}

// summary is what a rotation that does start keeps of its forecast.
func (f *forecast) summary() []string {
	const named = 5
	summary := slices.Clone(f.warnings[:min(len(f.warnings), named)])
	if count := f.blockers.count(); count > 0 {
		summary = append(summary, "At its start it was going to wait for "+listHolders(f.blockers.first(named), count)+".")
	}
	if count := f.cutOff.count(); count > 0 {
		summary = append(summary, "It cuts off "+listHolders(f.cutOff.first(named), count)+".")
	}
	return summary
}

// A Plan says what starting some rotations would do.
type Plan struct {
	CAs      []string
	Restarts []Restart
	// Blockers are the first of the Blocked holders that the rotations would wait for.
	Blocked  int
	Blockers []Blocker
	// CutOff are the first of the CutOffCount holders that would stop working.
	CutOffCount int
	CutOff      []Blocker
	Warnings    []string
	// Refusals are why they would not start.
	Refusals []problem.Problem
}

// A Restart is a program that would restart, at most some Times on each of some Nodes. NodeNames has the first.
type Restart struct {
	NodeNames []string
	Nodes     int
	Program   string
	Times     int
}

func (f *forecast) describe() *Plan {
	plan := &Plan{
		CAs: f.cas, Warnings: f.warnings,
		Blocked: f.blockers.count(), Blockers: f.blockers.first(maxNamedBlockers), CutOffCount: f.cutOff.count(), CutOff: f.cutOff.first(maxNamedBlockers),
	}
	for _, program := range slices.Sorted(maps.Keys(f.restarts)) {
		nodes := slices.Sorted(maps.Keys(f.restarts[program]))
		restart := Restart{Program: program, Nodes: len(nodes), NodeNames: nodes[:min(len(nodes), maxNamedBlockers)]}
		for _, phases := range f.restarts[program] {
			restart.Times = max(restart.Times, len(phases))
		}
		plan.Restarts = append(plan.Restarts, restart)
	}
	for _, err := range f.refusals {
		if p, _ := errors.AsType[*problem.Problem](err); !slices.Contains(plan.Refusals, *p) {
			plan.Refusals = append(plan.Refusals, *p)
		}
	}
	return plan
}
