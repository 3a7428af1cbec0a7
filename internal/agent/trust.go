package agent

import (
	"crypto/x509"
	"slices"

	"caserver/internal/pki"
	"caserver/openapi"
)

// A managedCA is one of the node's CAs, and the places that keep its bundle.
type managedCA struct {
	openapi.AssignedCA
	// bundle is the service's, active first.
	bundle []*x509.Certificate
	stores []trustStore
	crls   []file
	leaves []*managedLeaf
	// onDisk is what the first store holds.
	onDisk []*x509.Certificate
}

func (a *managedCA) addStore(store trustStore) {
	if !slices.ContainsFunc(a.stores, func(s trustStore) bool { return s.files()[0].path == store.files()[0].path }) {
		a.stores = append(a.stores, store)
	}
}

func (a *managedCA) read() {
	for _, store := range a.stores {
		if a.onDisk = store.loadTrust(); a.onDisk != nil {
			return
		}
	}
}

func (a *managedCA) fingerprint() string { return pki.Fingerprint(a.bundle[0].Raw) }

func (a *managedCA) issued(leaf *x509.Certificate) bool { return signerAmong(a.bundle, leaf) != nil }

func signerAmong(cas []*x509.Certificate, leaf *x509.Certificate) *x509.Certificate {
	if i := slices.IndexFunc(cas, func(ca *x509.Certificate) bool { return pki.SignedBy(leaf, ca) }); i >= 0 {
		return cas[i]
	}
	return nil
}

func appendCertificates(list []*x509.Certificate, more ...*x509.Certificate) []*x509.Certificate {
	for _, certificate := range more {
		if !slices.ContainsFunc(list, certificate.Equal) {
			list = append(list, certificate)
		}
	}
	return list
}

// wanted is the bundle, led by any older CA that one of the node's leaves still needs. kubeadm reads only the
// first CA of a file; new leaves verify under the older one through their cross-certificate.
func (a *managedCA) wanted() []*x509.Certificate {
	if sameCertificates(a.onDisk, a.bundle) && len(a.bundle) == 1 {
		return a.bundle
	}
	var older []*x509.Certificate
	for _, l := range a.leaves {
		if l.current == nil || l.TokenOnly {
			continue
		}
		if signer := signerAmong(slices.Concat(a.bundle, a.onDisk), l.current.leaf()); signer != nil && signer != a.bundle[0] {
			older = appendCertificates(older, signer)
		}
	}
	return appendCertificates(older, a.bundle...)
}

// trustOnDisk identifies what a CA's files hold, in no particular order: reordering restarts nothing.
func (p *plan) trustOnDisk(name string) []string {
	if name == accountKeysName && p.accountKeys != nil {
		return keyIDs(p.accountKeys.trusted)
	}
	if ca := p.cas[name]; ca != nil {
		return fingerprints(ca.onDisk)
	}
	return nil
}

func fingerprints(certificates []*x509.Certificate) (ids []string) {
	for _, certificate := range certificates {
		ids = append(ids, pki.Fingerprint(certificate.Raw))
	}
	slices.Sort(ids)
	return ids
}
