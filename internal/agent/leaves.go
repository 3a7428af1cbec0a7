package agent

import (
	"encoding/json"
	"slices"
	"time"

	"caserver/internal/duration"
	"caserver/internal/pki"
	"caserver/openapi"
)

// A managedLeaf is one profile's credential, and the places that keep it.
type managedLeaf struct {
	openapi.AssignedProfile
	ca *managedCA
	// The first store is the original, and the others are copies.
	stores     []keyStore
	kubeconfig *kubeconfig
	// selfRenewing marks a certificate that the kubelet rotates itself.
	selfRenewing bool
	// current is nil where the node has none.
	current *credential
	// replacedExpired is set in the pass that replaces an expired certificate.
	replacedExpired bool
}

func (l *managedLeaf) read() error {
	for _, store := range l.stores {
		if files, ok := store.(pair); ok {
			if err := files.finishSwap(); err != nil {
				return err
			}
		}
		if l.current == nil {
			l.current = store.load()
		}
	}
	return nil
}

// install writes a credential to every store. If one fails, the next pass copies it from the first store.
func (l *managedLeaf) install(c *credential) error {
	for _, store := range l.stores {
		if !c.equal(store.load()) {
			if err := store.save(c); err != nil {
				return err
			}
		}
		l.current = c
		if err := fixAttributes(store.files()); err != nil {
			return err
		}
	}
	return nil
}

func fixAttributes(files []file) error {
	for _, f := range files {
		if err := f.fixAttributes(); err != nil {
			return err
		}
	}
	return nil
}

func (l *managedLeaf) terms() string {
	data, _ := json.Marshal(l.AssignedProfile)
	return pki.Fingerprint(data)[:16]
}

// matchesProfile reports whether a certificate that the agent did not obtain has the profile's subject, names, usages
// and lifetime.
func (l *managedLeaf) matchesProfile() bool {
	leaf := l.current.leaf()
	var ips []string
	for _, ip := range leaf.IPAddresses {
		ips = append(ips, ip.String())
	}
	var usages []openapi.Usage
	for usage, extended := range pki.ExtendedUsage {
		if slices.Contains(leaf.ExtKeyUsage, extended) {
			usages = append(usages, openapi.Usage(usage))
		}
	}
	ttl, _ := duration.Parse(l.TTL)
	backdated := leaf.NotAfter.Sub(leaf.NotBefore) - ttl
	sameSubject := leaf.Subject.CommonName == l.Subject.CommonName && sameSet(leaf.Subject.Organization, l.Subject.Organizations)
	sameNames := sameSet(leaf.DNSNames, l.DNSNames) && sameSet(ips, l.IPs)
	sameLifetime := backdated >= 0 && backdated <= 5*time.Minute
	sameIdentity := sameSubject && sameNames
	return sameIdentity && sameSet(usages, l.Usages) && sameLifetime
}

func sameSet[T ~string](a, b []T) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

// renewalTime lies between 62% and 70% of the lifetime. The jitter is derived from the signature, so it is the same at
// every pass and differs between nodes. A kubelet renews by 90%, so the agent renews its certificate only after that.
func (l *managedLeaf) renewalTime(last issue) time.Time {
	leaf := l.current.leaf()
	life := leaf.NotAfter.Sub(leaf.NotBefore)
	if l.selfRenewing {
		return leaf.NotAfter.Add(-life / 100 * 9)
	}
	spread := time.Duration(leaf.Signature[len(leaf.Signature)-1] % 80)
	due := leaf.NotBefore.Add(life / 1000 * (620 + spread))
	// On a clock that runs far ahead, every new certificate would be due at once.
	if soonest := last.At.Add(life / 10); last.Serial == l.current.serial() && soonest.After(due) {
		return soonest
	}
	return due
}
