package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"caserver/internal/pki"
)

// A renewal is a certificate that a pass asks for.
type renewal struct {
	*managedLeaf
	reason string
	newKey bool

	issued *credential
	err    error
}

// due returns nil for a certificate that can stay.
func (w *writer) due(l *managedLeaf) *renewal {
	because := func(reason string, newKey bool) *renewal {
		return &renewal{managedLeaf: l, reason: reason, newKey: newKey}
	}
	if l.TokenOnly {
		// An expired certificate stays in its file until there is a token, since kubeadm requires the file.
		works := l.current != nil && w.now.Before(l.current.leaf().NotAfter) && l.ca.issued(l.current.leaf())
		works = works && !slices.Contains(w.assignment.Revoked, l.current.serial())
		if w.agent.tokenTried || w.options.Token == "" || works {
			return nil
		}
		return because("a token allows it", true)
	}
	last := w.state.Issued[l.Name]
	ours := last.Serial == l.current.serial()
	profileChanged := func() bool {
		if ours {
			return last.Terms != l.terms()
		}
		return !l.matchesProfile()
	}
	switch {
	case l.current == nil:
		return because("there was none", true)
	case slices.Contains(w.assignment.Revoked, l.current.serial()):
		return because("it was revoked", true)
	case !pki.SignedBy(l.current.leaf(), l.ca.bundle[0]):
		return because("its CA was replaced", true)
	case w.agent.nextKey(l.Name).isWaiting(l.current):
		return because("a new key was asked for", true)
	case ours && last.CA != l.ca.fingerprint():
		return because("its CA was renewed", false)
	case !l.selfRenewing && profileChanged():
		return because("its names or its profile changed", false)
	case !w.now.Before(l.renewalTime(last)):
		return because("it was due", false)
	}
	return nil
}

// renewLeaves asks for all that is due at once, so the service commits it together.
func (w *writer) renewLeaves(ctx context.Context) error {
	var renewals []*renewal
	for _, l := range w.leaves {
		if l.current != nil && !w.backingOff("writing "+l.Name) {
			w.succeeded("writing "+l.Name, l.install(l.current))
		}
		if r := w.due(l); r != nil && !w.backingOff("renewing "+l.Name) {
			renewals = append(renewals, r)
		}
	}
	each(renewals, func(r *renewal) { r.issued, r.err = w.request(ctx, r) })
	for _, r := range renewals {
		if r.err == nil {
			w.state.Issued[r.Name] = issue{r.issued.serial(), r.terms(), r.ca.fingerprint(), w.now.UTC().Truncate(time.Second)}
		}
	}
	// This comes first, since it is how a later run knows that the agent changed a kubelet's certificate.
	if err := w.state.save(); err != nil {
		return err
	}
	each(renewals, func(r *renewal) {
		if r.err == nil {
			r.replacedExpired = r.current != nil && w.now.After(r.current.leaf().NotAfter)
			r.err = r.install(r.issued)
		}
		if r.err == nil {
			r.err = w.agent.nextKey(r.Name).discardIfUsedBy(r.issued)
		}
	})
	for _, r := range renewals {
		w.conclude(r)
	}
	if !w.agent.enrolled && usedToken(renewals) {
		if err := w.agent.revokeToken(ctx); err != nil {
			w.agent.log.Warn("the token was not revoked; if it is an enrolment token, end it with 'caserver token revoke'", "cause", err)
		}
	}
	for _, l := range w.leaves {
		if l.current != nil && !l.TokenOnly {
			if due := l.renewalTime(w.state.Issued[l.Name]); due.After(w.now) {
				w.wakeBy(due)
			}
		}
	}
	return nil
}

// usedToken reports whether the token obtained something, and has nothing left to obtain.
func usedToken(renewals []*renewal) (used bool) {
	for _, r := range renewals {
		if r.TokenOnly && r.err != nil {
			return false
		}
		used = used || r.TokenOnly
	}
	return used
}

func each[T any](items []T, do func(T)) {
	var all sync.WaitGroup
	for _, item := range items {
		all.Go(func() { do(item) })
	}
	all.Wait()
}

func (w *writer) request(ctx context.Context, r *renewal) (*credential, error) {
	caller, keep := w.agent.link.Client, r.current
	if r.newKey {
		keep = nil
	}
	if r.TokenOnly {
		var err error
		if caller, err = w.agent.dialWithToken(); err != nil {
			return nil, err
		}
		defer caller.Close()
	}
	issued, err := w.agent.obtain(ctx, caller, r.Name, keep)
	if err == nil && !r.ca.issued(issued.leaf()) {
		return nil, outage{fmt.Errorf("CA %q changed during the request", r.CA)}
	}
	return issued, err
}

func (w *writer) conclude(r *renewal) {
	if waiting, ok := errors.AsType[awaitsApproval](r.err); ok {
		w.wait("%v", waiting)
		return
	}
	if r.TokenOnly && !isTransient(r.err) {
		w.agent.tokenTried = true
		if r.err != nil {
			// An expired token that is left in the environment is not a failure.
			w.agent.log.Info("not written: it needs an unused token", "profile", r.Name, "cause", r.err)
			w.agent.nextKey(r.Name).discard()
			return
		}
	}
	if w.succeeded("renewing "+r.Name, r.err) {
		w.agent.log.Info("installed", "profile", r.Name, "serial", r.issued.serial(), "not_after", r.issued.leaf().NotAfter, "reason", r.reason)
	}
}
