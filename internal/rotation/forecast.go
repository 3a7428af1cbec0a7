package rotation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

// overdueAfter is the longest that a running agent promises to leave between reports.
const overdueAfter = 5 * time.Minute

// A forecast is what some rotations would do to a cluster as its nodes have last reported it.
type forecast struct {
	cas []string
	// restarts holds, by program and node, the phases in which it restarts. Rotations that step together share those.
	restarts         map[string]map[string][]openapi.Phase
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
func (l *holderList) addHolders(first []store.Straggler, count int, outcome string) {
	for _, s := range first {
		l.add(s.Holder+" ("+s.Profile+")", outcome)
	}
	l.unnamed += count - len(first)
}

func (l *holderList) count() int { return len(l.reasons) + l.unnamed }

func (l *holderList) first(most int) []openapi.Blocker {
	names := slices.Sorted(maps.Keys(l.reasons))
	list := []openapi.Blocker{}
	for _, name := range names[:min(len(names), most)] {
		list = append(list, openapi.Blocker{Name: name, Reason: l.reasons[name]})
	}
	return list
}

func (s *Service) forecast(ctx context.Context, c *store.Cluster, proposals []proposal) (*forecast, error) {
	f := &forecast{restarts: map[string]map[string][]openapi.Phase{}}
	for _, p := range proposals {
		f.cas = append(f.cas, p.ca.Name)
		evidence, err := s.Store.EvidenceForReplacement(ctx, c, p.ca)
		if err != nil {
			return nil, err
		}
		f.refusals = append(f.refusals, checkPrograms(p.ca, evidence, p.spec.Compromised)...)
		for _, w := range evidence.Nodes {
			f.addNode(p, w, s.Store.Now())
		}
		for _, m := range c.Members {
			if p.ca.Name == policy.EtcdCA && m.CutOff && m.Has(openapi.Etcd) {
				f.blockers.add(m.Name, "was cut off, and counts in etcd's quorum; remove the member and delete the node")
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
			f.cutOff.addHolders(evidence.Stragglers, others, "no agent renews its certificate")
		} else {
			f.blockers.addHolders(evidence.Stragglers, others, "no agent renews its certificate; sign it again in phase active, or revoke it")
		}
		unwatched, count, err := s.Store.UnwatchedHolders(ctx, c, p.ca)
		if err != nil {
			return nil, err
		}
		f.cutOff.addHolders(unwatched, count, "its certificate ends with the old CA, and needs a new one")
	}
	f.checkRedundancy()
	return f, nil
}

// checkPrograms refuses a rotation that would break a program, such as a controller manager that signs with the CA's key.
func checkPrograms(ca *store.CA, evidence *store.Evidence, compromised bool) (refusals []error) {
	nodes := slices.SortedFunc(slices.Values(evidence.Nodes), func(a, b *store.Witness) int { return cmp.Compare(a.Name, b.Name) })
	active, _ := ca.Active()
	// The first generation of an imported CA is kubeadm's own, whose key the controller managers started with.
	keyOnNodes := ca.Name == policy.KubernetesCA && active != nil && active.KeyHash == ca.Generations[0].KeyHash
	for _, w := range nodes {
		// A worker's word must not stop the rotation that would end a stolen key.
		if !slices.Contains(w.Roles, openapi.ControlPlane) {
			continue
		}
		for _, p := range w.Programs {
			if reason := p.Prevents[ca.Name]; reason != "" {
				refusals = append(refusals, problem.New(problem.RotationBlocked, "rotating CA %q would break %s on node %q: %s", ca.Name, p.Name, w.Name, reason))
			}
		}
		switch {
		case !keyOnNodes || !w.Imported:
		case w.Resident && len(w.Programs) == 0:
			refusals = append(refusals, problem.New(problem.RotationBlocked, "node %q was imported and its agent does not say what runs there, so its controller manager may still sign with the key of CA %q. Upgrade that agent.", w.Name, ca.Name))
		case w.ReportedAt.IsZero() && !compromised:
			refusals = append(refusals, problem.New(problem.RotationBlocked, "node %q was imported and has never reported, so its controller manager may still sign with the key of CA %q, and a rotation would stop that. Start its agent, or delete the node.", w.Name, ca.Name))
		}
	}
	return refusals
}

func (f *forecast) addNode(p proposal, w *store.Witness, now time.Time) {
	ca := p.ca.Name
	for _, program := range w.Programs {
		if len(program.Restarts[ca]) == 0 {
			continue
		}
		if f.restarts[program.Name] == nil {
			f.restarts[program.Name] = map[string][]openapi.Phase{}
		}
		phases := slices.Concat(f.restarts[program.Name][w.Name], program.Restarts[ca])
		f.restarts[program.Name][w.Name] = slices.Compact(slices.Sorted(slices.Values(phases)))
		if program.Warning != "" && len(f.warnings) < namedBlockers {
			f.warn(fmt.Sprintf("%s on %s: %s", program.Name, w.Name, program.Warning))
		}
	}
	member := slices.Contains(w.Roles, openapi.ControlPlane) || slices.Contains(w.Roles, openapi.Etcd)
	if member && w.Resident && len(w.Programs) == 0 && len(f.warnings) < namedBlockers {
		f.warn(fmt.Sprintf("The agent on %s reports no running program. If some run there, upgrade it: an older agent's restarts fail requests.", w.Name))
	}
	// Only the service relies on the node CA, so a node with nothing to renew is not waited for.
	if ca == policy.NodeCA && (len(w.Leaves) == 0 || p.keepsKey()) {
		return
	}
	switch age := now.Sub(w.ReportedAt); {
	case p.spec.Compromised && age > store.SilentAfter:
		f.cutOff.add(w.Name, "is not reporting, and works again only once its agent has run")
	case w.ReportedAt.IsZero():
		f.blockers.add(w.Name, "has never reported; start its agent, or delete the node")
	case !w.Resident:
		f.blockers.add(w.Name, "has no running agent, so it must take each step by hand")
	case age > overdueAfter:
		f.blockers.add(w.Name, "last reported at "+w.ReportedAt.Format(time.RFC3339))
	case unhealthy(w, ca) != "":
		f.blockers.add(w.Name, unhealthy(w, ca))
	case w.Problem != "":
		f.blockers.add(w.Name, "says: "+w.Problem)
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

func (f *forecast) describe() *openapi.RotationPlan {
	plan := &openapi.RotationPlan{
		CAs: f.cas, Restarts: []openapi.Restart{}, Warnings: append([]string{}, f.warnings...), Refusals: []openapi.Refusal{},
		Blocked: f.blockers.count(), Blockers: f.blockers.first(namedBlockers), CutOffCount: f.cutOff.count(), CutOff: f.cutOff.first(namedBlockers),
	}
	for _, program := range slices.Sorted(maps.Keys(f.restarts)) {
		nodes := slices.Sorted(maps.Keys(f.restarts[program]))
		restart := openapi.Restart{Program: program, Nodes: len(nodes), NodeNames: nodes[:min(len(nodes), namedBlockers)]}
		for _, phases := range f.restarts[program] {
			restart.Times = max(restart.Times, len(phases))
		}
		plan.Restarts = append(plan.Restarts, restart)
	}
	for _, err := range f.refusals {
		p, _ := errors.AsType[*problem.Problem](err)
		if refusal := (openapi.Refusal{Code: string(p.Code), Detail: p.Detail}); !slices.Contains(plan.Refusals, refusal) {
			plan.Refusals = append(plan.Refusals, refusal)
		}
	}
	return plan
}
