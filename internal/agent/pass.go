package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

type mode struct {
	// reload allows restarts.
	reload bool
	// resident promises the service further reports.
	resident bool
}

// An outcome is what a pass left undone.
type outcome struct {
	// waits end by themselves or by another's act, such as an approval.
	waits []string
	// notes need a person but are no failure, such as a restart that was not allowed.
	notes    []string
	problems []string
	// wake is when something next falls due, or zero.
	wake time.Time
}

func (o *outcome) wait(format string, args ...any) { o.waits = appendRemark(o.waits, format, args...) }
func (o *outcome) note(format string, args ...any) { o.notes = appendRemark(o.notes, format, args...) }
func (o *outcome) fail(format string, args ...any) {
	o.problems = appendRemark(o.problems, format, args...)
}

func appendRemark(remarks []string, format string, args ...any) []string {
	if remark := fmt.Sprintf(format, args...); !slices.Contains(remarks, remark) {
		return append(remarks, remark)
	}
	return remarks
}

func (o *outcome) wakeBy(t time.Time) {
	if o.wake.IsZero() || t.Before(o.wake) {
		o.wake = t
	}
}

func (o *outcome) remarks() []string { return slices.Concat(o.problems, o.notes, o.waits) }

func (o *outcome) err() error {
	if len(o.problems) == 0 {
		return nil
	}
	return errors.New(strings.Join(o.problems, "\n"))
}

// A pass is one comparison of the node with its assignment.
type pass struct {
	*Agent
	mode
	outcome
	now time.Time

	authorities map[string]*authority
	holdings    []*holding
	accountKeys *accountKeys
	services    []*service

	// leases holds, by service, those still needed; the pass gives back the others.
	leases map[string][]string
	// busy is set once a service waits for a lease or comes back from a restart, and holds back the next.
	busy bool
}

// runPass returns an error only where it could not even begin, or not report.
func (a *Agent) runPass(ctx context.Context, m mode) (*outcome, error) {
	changed, err := a.fetchAssignment(ctx)
	p := &pass{Agent: a, mode: m, now: a.options.Now(), leases: map[string][]string{}}
	if waiting, ok := errors.AsType[awaitsApproval](err); ok {
		p.wait("%v", waiting)
		a.announce(&p.outcome)
		return &p.outcome, nil
	} else if err != nil {
		return nil, err
	}
	if err := a.rememberService(); err != nil {
		return nil, err
	}
	if changed {
		// The change may be what lifts a refusal.
		maps.DeleteFunc(a.setbacks, func(_ string, s *setback) bool { return client.Code(s.err) != "" })
	}
	// Looking at processes and ports costs more than all the rest, so an idle pass relies on the last look.
	look := changed || a.unsettled || a.assignment.HealthWanted || p.heartbeatDue()
	a.unsettled = true
	if look {
		a.processes = findProcesses(a.options.Dir)
	}
	if err := p.prepare(); err != nil {
		return nil, errors.Join(err, p.reportFailure(ctx, err))
	}
	before := p.inventory()
	if err := p.writeFiles(ctx); err != nil {
		return nil, errors.Join(err, p.reportFailure(ctx, err))
	}
	if err := a.connect(ctx); err != nil {
		return nil, err
	}
	look = look || !slices.Equal(before, p.inventory())
	if err := p.tendServices(ctx, look); err != nil {
		return nil, err
	}
	if !m.resident {
		// Once returns its problems.
		a.announce(&outcome{waits: p.waits, notes: p.notes})
	} else {
		a.announce(&p.outcome)
	}
	a.unsettled = len(p.waits) > 0 || p.servicesUnsettled()
	return &p.outcome, p.sendReport(ctx, changed)
}

// prepare reads the node as it is, and records what its services run with before any file changes.
func (p *pass) prepare() error {
	p.authorities = map[string]*authority{}
	for _, ca := range p.assignment.CAs {
		bundle, err := pki.ParseCertificates([]byte(ca.Bundle))
		if err != nil {
			return fmt.Errorf("the service's bundle of CA %q: %w", ca.Name, err)
		}
		p.authorities[ca.Name] = &authority{AssignedCA: ca, bundle: bundle}
	}
	if h := p.hold(identityProfile); h != nil {
		h.stores = []keyStore{p.identityFiles()}
	}
	if p.options.Layout == LayoutKubeadm {
		p.planKubeadm()
	}
	if err := p.planOutputs(); err != nil {
		return err
	}
	if len(p.holdings) == 1 && p.report == nil {
		p.log.Warn("keeping only the node's identity; check its roles, or give --config, which is not remembered", "roles", strings.Join(p.assignment.Roles, ","))
	}
	for _, h := range p.holdings {
		if err := h.read(); err != nil {
			return err
		}
	}
	for _, ca := range p.authorities {
		ca.read()
	}
	p.accountKeys.read()
	if err := p.checkOwnership(); err != nil {
		return err
	}
	p.planServices()
	return p.state.save()
}

// hold starts keeping a profile. It returns nil for one that the node is not assigned.
func (p *pass) hold(profile string) *holding {
	if h := p.holding(profile); h != nil {
		return h
	}
	i := slices.IndexFunc(p.assignment.Profiles, func(assigned openapi.AssignedProfile) bool { return assigned.Name == profile })
	if i < 0 || p.authorities[p.assignment.Profiles[i].CA] == nil {
		return nil
	}
	h := &holding{AssignedProfile: p.assignment.Profiles[i], authority: p.authorities[p.assignment.Profiles[i].CA]}
	h.authority.holdings = append(h.authority.holdings, h)
	p.holdings = append(p.holdings, h)
	return h
}

func (p *pass) holding(profile string) *holding {
	if i := slices.IndexFunc(p.holdings, func(h *holding) bool { return h.Name == profile }); i >= 0 {
		return p.holdings[i]
	}
	return nil
}

// inventory changes whenever a pass writes something that a process reads.
func (p *pass) inventory() []string {
	var items []string
	for _, h := range p.holdings {
		items = append(items, h.current.serial())
	}
	for _, ca := range p.assignment.CAs {
		items = append(items, p.trustOnDisk(ca.Name)...)
	}
	return append(append(items, p.trustOnDisk(accountKeysName)...), p.accountKeys.signingKeyID())
}

// writeFiles widens trust, replaces leaves, and only then narrows trust, so the tree verifies at every step.
func (p *pass) writeFiles(ctx context.Context) error {
	if err := p.keepServiceTrust(); err != nil {
		return err
	}
	if err := p.writeBundles(); err != nil {
		return err
	}
	if err := p.renewLeaves(ctx); err != nil {
		return err
	}
	if err := p.writeBundles(); err != nil {
		return err
	}
	p.finishKubeconfigs()
	if err := p.writeAccountKeys(ctx); err != nil {
		return err
	}
	// A list may name a certificate of this node, which had to be replaced first.
	p.writeCRLs(ctx)
	return p.state.save()
}

const (
	firstRetry   = 2 * time.Second
	longestRetry = 5 * time.Minute
)

// A setback keeps a step that failed from being repeated at every pass.
type setback struct {
	err   error
	delay time.Duration
	until time.Time
}

// heldBack repeats the problem of a step whose next try is not yet due.
func (p *pass) heldBack(step string) bool {
	s := p.setbacks[step]
	if s == nil || !p.now.Before(s.until) {
		return false
	}
	p.fail("%s: %v", step, s.err)
	p.wakeBy(s.until)
	return true
}

// attempted records how a step went, and reports whether it worked.
func (p *pass) attempted(step string, err error) bool {
	if err == nil {
		delete(p.setbacks, step)
		return true
	}
	delay := firstRetry
	if previous := p.setbacks[step]; previous != nil && !passing(err) {
		delay = min(2*previous.delay, longestRetry)
	}
	p.setbacks[step] = &setback{err, delay, p.now.Add(delay)}
	p.heldBack(step)
	return false
}
