package agent

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

// A holding is one profile's credential, and the places that keep it.
type holding struct {
	openapi.AssignedProfile
	authority *authority
	// The first store is the original, and the others are copies.
	stores     []keyStore
	kubeconfig *kubeconfig
	// selfRenewing marks a certificate that the kubelet rotates itself.
	selfRenewing bool
	// current is nil where the node has none.
	current *credential
	// revived is set in the pass that replaces an expired certificate.
	revived bool
}

func (h *holding) read() error {
	for _, store := range h.stores {
		if files, ok := store.(pair); ok {
			if err := files.finishSwap(); err != nil {
				return err
			}
		}
		if h.current == nil {
			h.current = store.load()
		}
	}
	return nil
}

// install brings every store up to a credential. Should one fail, the next pass goes on from the first.
func (h *holding) install(c *credential) error {
	for _, store := range h.stores {
		if !c.equal(store.load()) {
			if err := store.save(c); err != nil {
				return err
			}
		}
		h.current = c
		if err := mendAttributes(store.files()); err != nil {
			return err
		}
	}
	return nil
}

func mendAttributes(files []file) error {
	for _, f := range files {
		if err := f.mendAttributes(); err != nil {
			return err
		}
	}
	return nil
}

func (h *holding) terms() string {
	data, _ := json.Marshal(h.AssignedProfile)
	return pki.Fingerprint(data)[:16]
}

// matchesProfile judges a certificate that the agent did not obtain itself.
func (h *holding) matchesProfile() bool {
	leaf := h.current.leaf()
	var ips []string
	for _, ip := range leaf.IPAddresses {
		ips = append(ips, ip.String())
	}
	var usages []openapi.Usage
	for usage, extended := range pki.ExtendedUsage {
		if slices.Contains(leaf.ExtKeyUsage, extended) {
			usages = append(usages, usage)
		}
	}
	ttl, _ := openapi.ParseDuration(h.TTL)
	backdated := leaf.NotAfter.Sub(leaf.NotBefore) - ttl
	return leaf.Subject.CommonName == h.Subject.CommonName && sameSet(leaf.Subject.Organization, h.Subject.Organizations) &&
		sameSet(leaf.DNSNames, h.DNSNames) && sameSet(ips, h.IPs) && sameSet(usages, h.Usages) &&
		backdated >= 0 && backdated <= 5*time.Minute
}

func sameSet[T ~string](a, b []T) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

// renewalTime lies between 62% and 70% of the lifetime, by the signature, so that it is the same at every pass
// and differs between nodes. A kubelet renews by 90%, so the agent steps in only after that.
func (h *holding) renewalTime(last issue) time.Time {
	leaf := h.current.leaf()
	life := leaf.NotAfter.Sub(leaf.NotBefore)
	if h.selfRenewing {
		return leaf.NotAfter.Add(-life / 100 * 9)
	}
	spread := time.Duration(leaf.Signature[len(leaf.Signature)-1] % 80)
	due := leaf.NotBefore.Add(life / 1000 * (620 + spread))
	// On a clock that runs far ahead, every new certificate would be due at once.
	if soonest := last.At.Add(life / 10); last.Serial == h.current.serial() && soonest.After(due) {
		return soonest
	}
	return due
}

// A renewal is a certificate that a pass asks for.
type renewal struct {
	*holding
	reason string
	newKey bool

	issued *credential
	err    error
}

// due returns nil for a certificate that can stay.
func (p *pass) due(h *holding) *renewal {
	because := func(reason string, newKey bool) *renewal { return &renewal{holding: h, reason: reason, newKey: newKey} }
	if h.TokenOnly {
		if p.tokenTried || p.options.Token == "" || h.current != nil && p.now.Before(h.current.leaf().NotAfter) {
			return nil
		}
		return because("a token allows it", true)
	}
	last := p.state.Issued[h.Name]
	ours := last.Serial == h.current.serial()
	switch {
	case h.current == nil:
		return because("there was none", true)
	case slices.Contains(p.assignment.Revoked, h.current.serial()):
		return because("it was revoked", true)
	case !pki.SignedBy(h.current.leaf(), h.authority.bundle[0]):
		return because("its CA was replaced", true)
	case p.nextKey(h.Name).isWaiting(h.current):
		return because("a new key was asked for", true)
	case ours && last.CA != h.authority.fingerprint():
		return because("its CA was renewed", false)
	case !h.selfRenewing && (ours && last.Terms != h.terms() || !ours && !h.matchesProfile()):
		return because("its names or its profile changed", false)
	case !p.now.Before(h.renewalTime(last)):
		return because("it was due", false)
	}
	return nil
}

// renewLeaves asks for all that is due at once, so the service commits it together.
func (p *pass) renewLeaves(ctx context.Context) error {
	var renewals []*renewal
	for _, h := range p.holdings {
		if err := p.dropIfDead(h); err != nil {
			return err
		}
		if h.current != nil && !p.heldBack("writing "+h.Name) {
			p.attempted("writing "+h.Name, h.install(h.current))
		}
		if r := p.due(h); r != nil && !p.heldBack("renewing "+h.Name) {
			renewals = append(renewals, r)
		}
	}
	each(renewals, func(r *renewal) { r.issued, r.err = p.request(ctx, r) })
	for _, r := range renewals {
		if r.err == nil {
			p.state.Issued[r.Name] = issue{r.issued.serial(), r.terms(), r.authority.fingerprint(), p.now.UTC().Truncate(time.Second)}
		}
	}
	// This comes first, since it is how a later run knows that the agent changed a kubelet's certificate.
	if err := p.state.save(); err != nil {
		return err
	}
	each(renewals, func(r *renewal) {
		if r.err == nil {
			r.revived = r.current != nil && p.now.After(r.current.leaf().NotAfter)
			r.err = r.install(r.issued)
		}
		if r.err == nil {
			r.err = p.nextKey(r.Name).discardIfUsedBy(r.issued)
		}
	})
	for _, r := range renewals {
		p.conclude(r)
	}
	for _, h := range p.holdings {
		if h.current != nil && !h.TokenOnly {
			if due := h.renewalTime(p.state.Issued[h.Name]); due.After(p.now) {
				p.wakeBy(due)
			}
		}
	}
	return nil
}

// dropIfDead removes super-admin.conf once its CA is retired, since it cannot be renewed and only misleads.
func (p *pass) dropIfDead(h *holding) error {
	if !h.TokenOnly || h.kubeconfig == nil || h.current == nil || h.authority.issued(h.current.leaf()) {
		return nil
	}
	p.log.Info("removed: its CA is retired, and a new one needs a token", "profile", h.Name)
	h.current = nil
	return h.kubeconfig.remove()
}

func each[T any](items []T, do func(T)) {
	var all sync.WaitGroup
	for _, item := range items {
		all.Go(func() { do(item) })
	}
	all.Wait()
}

func (p *pass) request(ctx context.Context, r *renewal) (*credential, error) {
	caller, keep := p.link.Client, r.current
	if r.newKey {
		keep = nil
	}
	if r.TokenOnly {
		var err error
		if caller, err = p.dial(p.link.trust, p.options.Token, nil); err != nil {
			return nil, err
		}
		defer caller.Close()
	}
	issued, err := p.obtain(ctx, caller, r.Name, keep, &x509.CertificateRequest{})
	if err == nil && !r.authority.issued(issued.leaf()) {
		return nil, outage{fmt.Errorf("CA %q changed during the request", r.CA)}
	}
	return issued, err
}

func (p *pass) conclude(r *renewal) {
	if waiting, ok := errors.AsType[awaitsApproval](r.err); ok {
		p.wait("%v", waiting)
		return
	}
	if r.TokenOnly && !passing(r.err) {
		p.tokenTried = true
		if r.err != nil {
			// A token that is left in the environment after its hour is no failure.
			p.log.Info("not written: it needs an unused token", "profile", r.Name, "cause", r.err)
			p.nextKey(r.Name).discard()
			return
		}
	}
	if p.attempted("renewing "+r.Name, r.err) {
		p.log.Info("installed", "profile", r.Name, "serial", r.issued.serial(), "not_after", r.issued.leaf().NotAfter, "reason", r.reason)
	}
}
