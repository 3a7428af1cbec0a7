package agent

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"
)

// leaderTimeout is how long etcd's leader waits for the other members to restart first.
const leaderTimeout = 3 * time.Minute

// A batch is the services that restart at one time, under the same leases, in the order of the plan.
type batch []*service

func (b batch) String() string {
	var names []string
	for _, s := range b {
		names = append(names, s.name)
	}
	return strings.Join(names, ", ")
}

func (b batch) leases() (names []string) {
	for _, s := range b {
		names = append(names, s.leases...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// find returns nil for a service that is not in the batch.
func (b batch) find(name string) *service {
	if i := slices.IndexFunc(b, func(s *service) bool { return s.name == name }); i >= 0 {
		return b[i]
	}
	return nil
}

func restartStep(s *service) string { return "restarting " + s.name }

// restartPending makes every restart that costs no availability, and the first of the others that gets its leases.
func (r *restarter) restartPending(ctx context.Context) error {
	var queued []*service
	for _, s := range r.services {
		record := r.record(s)
		if record.Restart == nil || !record.Restart.At.IsZero() || !r.mayRestart(s) {
			continue
		}
		down := r.isDown(s)
		needsRestart := s.Restart != "" && (down || !record.Loaded.hasTrustOf(record.Restart.Target))
		inPlace := s.Reload != "" && !needsRestart
		// A dead node elsewhere must not keep this node's controller manager, scheduler or kubelet on a certificate
		// that is about to be refused.
		urgent := !s.quorum && r.losesCertificate(record)
		if !down && !inPlace && !urgent {
			queued = append(queued, s)
			continue
		}
		record.Restart.WasDown, record.Restart.InPlace = down, inPlace
		if err := r.restart(ctx, batch{s}); err != nil {
			return err
		}
	}
	for _, b := range r.batches(queued) {
		if err := r.restartUnderLease(ctx, b); err != nil {
			return err
		}
	}
	return nil
}

// losesCertificate reports whether a service runs with a certificate that is about to expire, or whose CA is retired.
func (r *restarter) losesCertificate(record *record) bool {
	for profile, loaded := range record.Loaded.Leaves {
		l := r.leaf(profile)
		if l == nil || loaded.Stamp == record.Restart.Target.Leaves[profile].Stamp {
			continue
		}
		issued := func(ca *x509.Certificate) bool { return bytes.Equal(ca.SubjectKeyId, loaded.Issuer) }
		expiring, retired := !loaded.Deadline.IsZero() && r.now.After(loaded.Deadline), len(loaded.Issuer) > 0 && !slices.ContainsFunc(l.ca.bundle, issued)
		if expiring || retired {
			return true
		}
	}
	return false
}

// mayRestart reports whether a service can be restarted now. It clears a pending restart that is no longer needed, and
// records why one that is needed cannot be made.
func (r *restarter) mayRestart(s *service) bool {
	// A program that has run before is started again where the user has said how.
	startable := s.Restart != "" && !r.record(s).Loaded.empty()
	switch {
	case r.hasNoProcess(s) && r.isDown(s) && r.record(s).Loaded.empty():
		// These are its first files, so it has never run with others.
		r.settle(s)
	case r.isRemoved(s) && r.isDown(s) && !startable:
		r.settle(s)
	case !r.reload:
		r.note("%s runs with older files until it is restarted; --reload does that", s.name)
	case !r.backingOff(restartStep(s)):
		err := r.checkRestartable(s)
		if err == nil {
			return true
		}
		r.abandon(batch{s}, err)
	}
	return false
}

// checkRestartable refuses a restart that the agent could not watch, or that the service would not survive.
func (r *restarter) checkRestartable(s *service) error {
	running := r.processes.of(s.program)
	hidden := s.program != "" && len(running) == 0 && !r.isDown(s)
	switch {
	case hidden && s.Restart == "" && s.Reload == "":
		return fmt.Errorf("its port answers but no %s process names %s. Run the agent on the host, or set services.%s.restart in the config file", s.program, r.options.Dir, s.name)
	case s.isPod() && s.manifestErr != nil:
		return fmt.Errorf("it would not start from %s: %w", r.manifestPath(s), s.manifestErr)
	case s.isPod() && len(r.processes.of(kubeletProgram)) == 0:
		return fmt.Errorf("no kubelet runs that would start it from %s", r.manifestPath(s))
	case s.name != managerService || s.Restart != "" && s.manifest == nil:
		return nil
	}
	if s.manifest != nil {
		running = processList{{args: s.manifest.Args}}
	}
	signing := signingFlagsOf(running...)
	if l := r.leaf(managerService); l != nil && signing.readsFileOf(l.ca) && !signing.worksWith(l.ca.onDisk) {
		return fmt.Errorf("it would not start, since %s", signing.advice())
	}
	return nil
}

// batches groups the control plane's programs with their dependents, so that one restart serves all that has
// changed on the node. The kubelet and the user's own services each go alone.
func (r *restarter) batches(queued []*service) (all []batch) {
	var controlPlane batch
	for _, s := range queued {
		// An API server that is restarted by a command cannot be held down meanwhile, so it waits for its etcd.
		followsEtcd := controlPlane.find(etcdService) != nil && !s.isPod()
		if s.program == "" || s.name == kubeletService {
			all = append(all, batch{s})
		} else if followsEtcd {
			r.wait("%s restarts next", s.name)
		} else if controlPlane = append(controlPlane, s); s.isPod() || r.backoffs[restartStep(s)] == nil {
			// A command that has failed must not take its dependents down again at every attempt.
			controlPlane = append(controlPlane, r.dependents(s)...)
		}
	}
	if len(controlPlane) == 0 {
		return all
	}
	inOrder := slices.DeleteFunc(slices.Clone(r.services), func(s *service) bool { return !slices.Contains(controlPlane, s) })
	return slices.Insert(all, 0, inOrder)
}

func (r *restarter) restartUnderLease(ctx context.Context, b batch) error {
	if r.busy {
		r.wait("%s restarts next", b)
		return nil
	}
	// A dependent is checked too, since it must come back like the rest.
	for _, s := range b {
		if err := r.checkRestartable(s); err != nil {
			r.abandon(b, fmt.Errorf("%s restarts with it: %w", s.name, err))
			return nil
		}
	}
	if etcd := b.find(etcdService); etcd != nil && r.resident {
		pending := r.record(etcd).Restart
		if len(pending.Leases) == 0 && r.now.Sub(pending.Since) < leaderTimeout && r.prober.leaderShouldWait(ctx, etcd) {
			r.wait("%s waits to restart: etcd's leader goes last", b)
			return nil
		}
	}
	if granted, err := r.takeLeases(ctx, b); err != nil || !granted {
		return err
	}
	for _, s := range b {
		r.need(s)
		r.record(s).Restart.Leases = b.leases()
	}
	return r.restart(ctx, b)
}

// restart restarts a batch, and probes it once.
func (r *restarter) restart(ctx context.Context, b batch) error {
	if err := r.state.save(); err != nil {
		return err
	}
	first := r.record(b[0]).Restart
	r.log.Info("restarting", "services", b.String(), "in_place", first.InPlace, "was_down", first.WasDown)
	err := r.invoke(ctx, b)
	if err == nil {
		for _, s := range b {
			r.succeeded(restartStep(s), nil)
			r.record(s).Restart.At = r.options.Now()
		}
	}
	if err := r.state.save(); err != nil {
		return err
	}
	r.observe(ctx, b)
	if err != nil {
		r.abandon(b, err)
		return nil
	}
	r.unclaim(b)
	for _, s := range b {
		r.review(s)
	}
	return nil
}

// abandon postpones a batch's restart after a failure.
func (r *restarter) abandon(b batch, cause error) {
	for _, s := range b {
		if pending := r.record(s).Restart; pending != nil && pending.At.IsZero() {
			r.succeeded(restartStep(s), cause)
		}
	}
	r.unclaim(b)
}
