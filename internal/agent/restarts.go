package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"caserver/client"
)

const (
	// reloadGrace is how long a program that watches its files gets to notice a change, before it is restarted.
	reloadGrace = 20 * time.Second
	// restartTimeout is how long a service gets to come back, before its restart counts as failed.
	restartTimeout = 5 * time.Minute
	// downAfter is how long a service must be unhealthy to count as down. An etcd member is unhealthy for a
	// moment whenever another restarts, and must not then restart without a lease.
	downAfter = time.Minute
	// stableAfter is how long a new process must have run for its health to count. A kubelet or controller manager
	// answers on its port a moment before it finds that it cannot work.
	stableAfter = 5 * time.Second
	// balancerGrace is how long an API server must have been ready before the next may stop, so that a load
	// balancer has taken it back.
	balancerGrace = 2 * time.Second
	// downServiceTimeout is how long a run waits for a service that was down before its restart. It may depend on other
	// nodes that are still down.
	downServiceTimeout = 20 * time.Second
)

// A record is the saved state of one service: which files it has loaded, and any pending restart.
type record struct {
	// Loaded is what its running process is known to have read, and to be healthy with.
	Loaded view `json:"loaded"`
	// Restart is the restart that it still needs, or is coming back from.
	Restart *restart `json:"restart,omitempty"`
	// SeenHealthy tells a service that is down from a health check that never worked.
	SeenHealthy bool `json:"seen_healthy,omitempty"`
	// TriedFor is the certificate for which it last had a restart, so that a port that shows another gets only one.
	TriedFor string `json:"tried_for,omitempty"`
}

type restart struct {
	Target view      `json:"target"`
	Since  time.Time `json:"since"`
	// Stale are the processes that ran just after the files were written. Any other has read the new ones.
	Stale []string `json:"stale,omitempty"`
	// At is when it was made, and zero until then.
	At time.Time `json:"at,omitzero"`
	// InPlace marks a reload, which keeps the process.
	InPlace bool `json:"in_place,omitempty"`
	// WasDown marks the restart of a service that was already down. It costs no availability, so it blocks no other.
	WasDown bool `json:"was_down,omitempty"`
	// Leases were granted for it. They are kept until the service is healthy, however many attempts that takes.
	Leases []string `json:"leases,omitempty"`
}

// replaced reports whether new processes have replaced the stale ones, whoever restarted them.
func (r *restart) replaced(running processList) bool {
	return len(running) > 0 && !slices.ContainsFunc(running, func(p process) bool { return slices.Contains(r.Stale, p.id) })
}

// A restarter takes the node's services one step towards running with the files on disk.
type restarter struct {
	*plan
	*result
	mode
	prober *prober
	client *client.Client
	log    *slog.Logger

	// claimed are the leases that this pass has asked for, or still has use for.
	claimed []string
	// busy is set while a service comes back from a restart, and holds back the next.
	busy bool
}

func (r *restarter) run(ctx context.Context, probe bool) error {
	behind := func(s *service) bool { return r.prober.probes[s.name] == nil || !r.record(s).Loaded.has(r.viewOf(s)) }
	if probe || slices.ContainsFunc(r.services, behind) {
		r.observe(ctx, r.services)
	}
	for _, s := range r.services {
		r.review(s)
	}
	if err := r.state.save(); err != nil {
		return err
	}
	if err := r.restartPending(ctx); err != nil {
		return err
	}
	r.releaseLeases(ctx)
	return r.state.save()
}

func (r *restarter) record(s *service) *record { return r.state.Services[s.name] }

func (r *restarter) seen(s *service) *probeResult { return r.prober.probes[s.name] }

// observe looks for processes anew, since any that started before the files were written has the old ones.
func (r *restarter) observe(ctx context.Context, services []*service) {
	r.findProcesses()
	for _, s := range services {
		r.prober.observe(ctx, s)
	}
}

// unsettled reports whether the next pass must probe again.
func (r *restarter) unsettled() bool {
	return slices.ContainsFunc(r.services, func(s *service) bool {
		return r.record(s).Restart != nil || r.seen(s).installed && !r.seen(s).healthy
	})
}

// review brings a service's record up to date with its processes and the files.
func (r *restarter) review(s *service) {
	record := r.record(s)
	if pending := record.Restart; pending != nil {
		if pending.At.IsZero() && pending.replaced(r.processes.of(s.program)) {
			pending.At, pending.WasDown = r.now, len(pending.Stale) == 0 && len(pending.Leases) == 0
		}
		// A restart that is under way ends first, unless the service may be failing for want of the newer files.
		stuck := !r.seen(s).healthy && (pending.WasDown || r.now.Sub(pending.At) > downAfter)
		if !pending.Target.has(r.viewOf(s)) && (pending.At.IsZero() || stuck) {
			r.need(s)
		} else if !pending.At.IsZero() {
			r.follow(s)
		}
	}
	if record.Restart == nil {
		r.compare(s)
	}
}

// need records that a service must restart, to read the files as they are now.
func (r *restarter) need(s *service) {
	record := r.record(s)
	leases := cmp.Or(record.Restart, &restart{}).Leases
	record.Restart = &restart{Target: r.viewOf(s), Since: r.now, Stale: r.processes.of(s.program).ids(), Leases: leases}
}

// compare decides whether a service needs a restart.
func (r *restarter) compare(s *service) {
	record, want, seen := r.record(s), r.viewOf(s), r.seen(s)
	// A program that exited over an expired certificate is restarted at once, without its crash backoff.
	l := r.leaf(s.serves)
	replacedExpired := l != nil && l.replacedExpired && r.hasNoProcess(s)
	if replacedExpired || !record.Loaded.has(want, s.watches...) {
		r.need(s)
		return
	}
	served := r.servedSerial(s)
	showsOther := seen.leaf != nil && served != "" && serialOf(seen.leaf) != served
	hasTrust := record.Loaded.has(want) || r.prober.hasClientCAs(seen)
	if hasTrust {
		record.Loaded = want
	}
	if hasTrust && !showsOther {
		seen.laggingSince = time.Time{}
		return
	}
	seen.laggingSince = cmp.Or(seen.laggingSince, r.now)
	switch {
	case seen.leaf != nil && r.now.Sub(seen.laggingSince) < reloadGrace:
		r.wait("%s has yet to read its new files", s.name)
	case hasTrust && record.TriedFor == served:
		r.fail("%s presents certificate %s at %s, not the one of profile %s, even after a restart; check which file it reads", s.name, serialOf(seen.leaf), seen.address, s.serves)
	default:
		r.need(s)
	}
}

func (p *plan) servedSerial(s *service) string {
	if l := p.leaf(s.serves); l != nil {
		return l.current.serial()
	}
	return ""
}

// follow watches a restart that has been made, by the agent or by anyone else.
func (r *restarter) follow(s *service) {
	made := r.record(s).Restart
	missing, waited := r.checkRecovered(s), r.now.Sub(made.At)
	switch {
	case missing == nil:
		r.log.Info("runs with the new files", "service", s.name)
		r.settle(s)
		return
	case r.isRemoved(s):
		r.settle(s)
		return
	case waited > restartTimeout && r.shouldRetry(s):
		r.need(s)
		r.succeeded(restartStep(s), fmt.Errorf("it was not back and healthy after %s: %w", restartTimeout, missing))
	case waited > downAfter:
		r.fail("%s is not healthy after its restart: %v", s.name, missing)
		// A manual run keeps waiting for as long as it needs its lease.
		if r.reload && !made.WasDown && waited <= restartTimeout {
			r.wait("%s is restarting", s.name)
		}
	case !r.reload || made.WasDown && waited > downServiceTimeout:
		r.note("%s has been restarted and is not healthy yet", s.name)
	default:
		r.wait("%s is restarting", s.name)
	}
	if !made.WasDown {
		// Any lease of its own that the node has is kept, also where the restart was someone else's.
		r.busy, r.claimed = true, append(r.claimed, s.leases...)
	}
}

// shouldRetry reports whether to try again after a failed restart. A new process that is not healthy may only be slow,
// as etcd is with a large database, and repeated restarts would keep it from ever starting.
func (r *restarter) shouldRetry(s *service) bool {
	made := r.record(s).Restart
	if s.program == "" {
		return !made.WasDown
	}
	return !made.replaced(r.processes.of(s.program))
}

// checkRecovered returns nil once a service that was restarted is healthy with the new files.
func (r *restarter) checkRecovered(s *service) error {
	made, running, seen, now := r.record(s).Restart, r.processes.of(s.program), r.seen(s), r.options.Now()
	young := func(p process) bool { return now.Sub(p.started) < stableAfter }
	leasedAPIServer := s.name == apiServerService && len(made.Leases) > 0
	switch {
	case !seen.healthy:
		return seen.cause
	case !made.InPlace && len(made.Stale) > 0 && !made.replaced(running):
		return errors.New("no new process has taken the place of the old")
	case slices.ContainsFunc(running, young):
		return errors.New("its process has only just started")
	case leasedAPIServer && r.reload && now.Sub(seen.since) < balancerGrace:
		return errors.New("it has only just become ready")
	}
	return nil
}

// isRemoved reports whether a program is gone by someone's choice, and will read the files whenever it starts.
// One that the agent has stopped under a lease must come back.
func (r *restarter) isRemoved(s *service) bool {
	return !r.seen(s).installed && len(r.record(s).Restart.Leases) == 0
}

func (r *restarter) settle(s *service) {
	record, seen := r.record(s), r.seen(s)
	record.Loaded, record.Restart, record.TriedFor = record.Restart.Target, nil, ""
	seen.laggingSince = time.Time{}
	r.succeeded(restartStep(s), nil)
	if seen.leaf != nil && serialOf(seen.leaf) != r.servedSerial(s) {
		record.TriedFor = r.servedSerial(s)
	}
}

// hasNoProcess reports whether a service is one of kubeadm's programs and is not running.
func (r *restarter) hasNoProcess(s *service) bool {
	return s.program != "" && len(r.processes.of(s.program)) == 0
}

// isDown reports whether a service is already unavailable, so that restarting it interrupts nothing.
func (r *restarter) isDown(s *service) bool {
	record, seen := r.record(s), r.seen(s)
	neverLoaded := record.Loaded.empty()
	neverServed := seen.leaf == nil && neverLoaded
	portClosed := seen.refused || !seen.probed
	stoppedListening := record.SeenHealthy && seen.refused
	switch {
	case seen.healthy && seen.probed:
		return false
	case r.hasNoProcess(s) && (portClosed || neverServed):
		return true
	case s.program == "" && (neverLoaded || stoppedListening):
		return true
	}
	return record.SeenHealthy && !seen.healthy && r.now.Sub(seen.since) >= downAfter
}
