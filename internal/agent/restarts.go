package agent

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"
)

const (
	// reloadGrace is how long a program that watches its files gets to notice a change, before it is restarted.
	reloadGrace = 20 * time.Second
	// restartPatience is how long a service gets to come back, before its restart counts as failed.
	restartPatience = 5 * time.Minute
	// downAfter is how long a service must be unhealthy to count as down. An etcd member is unhealthy for a
	// moment whenever another restarts, and must not then restart without a lease.
	downAfter = time.Minute
	// etcdDrain outlasts etcd's request timeout. A write that was in flight when the leader stopped fails only
	// then, and its client needs every API server up to try again.
	etcdDrain = 7500 * time.Millisecond
	// queuePatience is how long a service that needs no lease stays behind one that waits. Its certificate may be running out.
	queuePatience = 2 * time.Minute
)

// A record is how far a service has followed the files.
type record struct {
	// Loaded is what its running process is known to have read.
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
	// At is when the command returned.
	At time.Time `json:"at,omitzero"`
	// InPlace marks a reload, which keeps the process.
	InPlace bool `json:"in_place,omitempty"`
	// WasDown excuses it from being healthy afterwards, which may need other nodes that are still down.
	WasDown bool `json:"was_down,omitempty"`
}

// replaced reports whether the stale processes have given way to new ones, by whoever's hand.
func (r *restart) replaced(running []process) bool {
	return len(r.Stale) > 0 && len(running) > 0 && !slices.ContainsFunc(running, func(p process) bool { return slices.Contains(r.Stale, p.id) })
}

// tendServices takes each service one step towards running with the files on disk.
func (p *pass) tendServices(ctx context.Context, look bool) error {
	look = look || slices.ContainsFunc(p.services, func(s *service) bool { return !p.state.Services[s.name].Loaded.has(p.viewOf(s)) })
	if look {
		p.processes = findProcesses(p.options.Dir)
	}
	for _, s := range p.services {
		if look || p.sightings[s.name] == nil {
			p.observe(ctx, s)
		}
		r := p.state.Services[s.name]
		p.compare(s, r)
		if err := p.state.save(); err != nil {
			return err
		}
		if r.Restart != nil && !p.follow(s, r) {
			if err := p.restart(ctx, s, r); err != nil {
				return err
			}
		}
	}
	p.releaseLeases(ctx)
	return p.state.save()
}

func (p *pass) servicesUnsettled() bool {
	return slices.ContainsFunc(p.services, func(s *service) bool {
		seen := p.sightings[s.name]
		return p.state.Services[s.name].Restart != nil || seen.probed && !seen.healthy
	})
}

// compare decides whether a service needs a restart.
func (p *pass) compare(s *service, r *record) {
	want, running, seen := p.viewOf(s), p.running(s.program), p.sightings[s.name]
	begin := func() {
		r.Restart = &restart{Target: want, Since: p.now}
		for _, process := range running {
			r.Restart.Stale = append(r.Restart.Stale, process.id)
		}
	}
	if r.Restart != nil {
		if !r.Restart.Target.has(want) {
			if !r.Restart.At.IsZero() || r.Restart.replaced(running) {
				r.Loaded = r.Restart.Target
			}
			begin()
		}
		return
	}
	// A program that has stopped over an expired certificate should not have to sit out its crash back-off.
	if h := p.holding(s.serves); !r.Loaded.has(want, s.watches...) || h != nil && h.revived && s.program != "" && len(running) == 0 {
		begin()
		return
	}
	served := p.servedSerial(s)
	showsOther := seen.leaf != nil && served != "" && serialOf(seen.leaf) != served
	hasTrust := r.Loaded.has(want) || p.advertisesTrust(seen)
	if hasTrust {
		r.Loaded = want
	}
	if hasTrust && !showsOther {
		seen.laggingSince = time.Time{}
		return
	}
	seen.laggingSince = cmp.Or(seen.laggingSince, p.now)
	switch {
	case seen.leaf != nil && p.now.Sub(seen.laggingSince) < reloadGrace:
		p.wait("%s has yet to read its new files", s.name)
	case hasTrust && r.TriedFor == served:
		p.fail("%s presents certificate %s at %s, not the one of profile %s, even after a restart; check which file it reads", s.name, serialOf(seen.leaf), seen.address, s.serves)
	default:
		begin()
	}
}

func (p *pass) servedSerial(s *service) string {
	if h := p.holding(s.serves); h != nil {
		return h.current.serial()
	}
	return ""
}

// follow watches a restart that has been made, by the agent or by anyone else. It returns false where one is still to be made.
func (p *pass) follow(s *service, r *record) bool {
	made, running, seen := r.Restart, p.running(s.program), p.sightings[s.name]
	replaced := made.replaced(running)
	if made.At.IsZero() && !replaced {
		return false
	}
	if made.At.IsZero() {
		made.At = p.now
	}
	fresh := replaced || made.InPlace || len(made.Stale) == 0
	draining := p.reload && s.name == etcdService && slices.Contains(s.leases, apiServerService) && !made.WasDown && p.now.Sub(made.At) < etcdDrain
	if fresh && !draining && (seen.healthy || !seen.probed && (len(running) > 0 || len(made.Stale) == 0) || made.WasDown) {
		p.log.Info("runs with the new files", "service", s.name)
		p.settle(s, r)
		return true
	}
	switch {
	case p.now.Sub(made.At) > restartPatience:
		// The next attempt starts from the processes of now.
		r.Restart = nil
		p.attempted("restarting "+s.name, fmt.Errorf("it was not back and healthy after %s: %s", restartPatience, seen.describe(fresh)))
	case !p.reload:
		p.note("%s has been restarted and is not healthy yet", s.name)
	default:
		p.wait("%s is restarting", s.name)
	}
	// Lacking proof that it is back, its turn is not over.
	p.leases[s.name] = s.leases
	p.busy = p.busy || !made.WasDown
	return true
}

func (p *pass) settle(s *service, r *record) {
	r.Loaded, r.Restart, r.TriedFor = r.Restart.Target, nil, ""
	seen := p.sightings[s.name]
	seen.laggingSince = time.Time{}
	if seen.leaf != nil && serialOf(seen.leaf) != p.servedSerial(s) {
		r.TriedFor = p.servedSerial(s)
		p.compare(s, r)
	}
	delete(p.leases, s.name)
}

// isDown reports whether a restart can take nothing away.
func (p *pass) isDown(s *service, r *record) bool {
	seen := p.sightings[s.name]
	switch {
	case seen.healthy:
		return false
	case s.program != "" && len(p.running(s.program)) == 0 && (seen.refused || seen.address == "" || seen.leaf == nil && r.Loaded.empty()):
		return true
	case s.program == "" && (r.Loaded.empty() || r.SeenHealthy && seen.refused):
		return true
	}
	return r.SeenHealthy && seen.probed && p.now.Sub(seen.unhealthySince) >= downAfter
}

// restart makes the restart that a service needs, once it may.
func (p *pass) restart(ctx context.Context, s *service, r *record) error {
	step := "restarting " + s.name
	down, absent := p.isDown(s, r), s.program != "" && len(p.running(s.program)) == 0
	inPlace := s.Reload != "" && !(s.Restart != "" && (down || !r.Loaded.hasTrustOf(r.Restart.Target)))
	// A program that does not run will read the files when it starts. It is started only if it ran before and the agent knows how.
	if absent && down && (r.Loaded.empty() || s.Restart == "" && (!p.reload || !p.manifest(s).exists())) {
		p.settle(s, r)
		return nil
	}
	if !p.reload {
		p.note("%s runs with older files until it is restarted; --reload does that", s.name)
		return nil
	}
	if p.heldBack(step) {
		return nil
	}
	if err := p.checkRestartable(s, absent && !down); err != nil {
		p.attempted(step, err)
		return nil
	}
	if !down && !inPlace {
		if p.busy && (len(s.leases) > 0 || p.now.Sub(r.Restart.Since) < queuePatience) {
			p.wait("%s restarts next", s.name)
			return nil
		}
		if granted, err := p.takeLeases(ctx, s); err != nil || !granted {
			return err
		}
	}
	p.log.Info("restarting", "service", s.name, "in_place", inPlace, "was_down", down)
	if !p.attempted(step, p.invoke(ctx, s, inPlace)) {
		delete(p.leases, s.name)
		return nil
	}
	r.Restart.At, r.Restart.InPlace, r.Restart.WasDown = p.options.Now(), inPlace, down
	if err := p.state.save(); err != nil {
		return err
	}
	p.processes = findProcesses(p.options.Dir)
	p.observe(ctx, s)
	p.follow(s, r)
	return nil
}
