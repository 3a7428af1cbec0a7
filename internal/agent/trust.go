package agent

import (
	"context"
	"crypto"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/openapi"
)

// An authority is one of the node's CAs, and the places that keep its bundle.
type authority struct {
	openapi.AssignedCA
	// bundle is the service's, active first.
	bundle   []*x509.Certificate
	stores   []trustStore
	crls     []file
	holdings []*holding
	// onDisk is what the first store holds.
	onDisk []*x509.Certificate
}

func (a *authority) addStore(store trustStore) {
	if !slices.ContainsFunc(a.stores, func(s trustStore) bool { return s.files()[0].path == store.files()[0].path }) {
		a.stores = append(a.stores, store)
	}
}

func (a *authority) read() {
	for _, store := range a.stores {
		if a.onDisk = store.loadTrust(); a.onDisk != nil {
			return
		}
	}
}

func (a *authority) fingerprint() string { return pki.Fingerprint(a.bundle[0].Raw) }

func (a *authority) issued(leaf *x509.Certificate) bool { return signerAmong(a.bundle, leaf) != nil }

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
func (a *authority) wanted() []*x509.Certificate {
	if sameCertificates(a.onDisk, a.bundle) && len(a.bundle) == 1 {
		return a.bundle
	}
	var older []*x509.Certificate
	for _, h := range a.holdings {
		if h.current == nil || h.TokenOnly {
			continue
		}
		if signer := signerAmong(slices.Concat(a.bundle, a.onDisk), h.current.leaf()); signer != nil && signer != a.bundle[0] {
			older = appendCertificates(older, signer)
		}
	}
	return appendCertificates(older, a.bundle...)
}

// checkOwnership stops a first run from replacing the PKI of a cluster that the service does not know.
func (p *pass) checkOwnership() error {
	for _, assigned := range p.assignment.CAs {
		ca := p.authorities[assigned.Name]
		if !p.state.Owned && len(ca.onDisk) > 0 && !kubeadm.Overlap(ca.onDisk, ca.bundle) {
			return fmt.Errorf("%s holds a CA that is not CA %q of cluster %q, so no certificate was replaced. To keep a running cluster, adopt it with 'caserver cluster import'; to replace its PKI, move that file away",
				ca.stores[0].files()[0].path, ca.Name, p.state.Cluster)
		}
	}
	p.state.Owned, p.state.Kept = true, nil
	for _, h := range p.holdings {
		if !h.TokenOnly {
			p.state.Kept = append(p.state.Kept, h.Name)
		}
	}
	return nil
}

func (p *pass) writeBundles() error {
	for _, ca := range p.authorities {
		wanted := ca.wanted()
		for _, store := range ca.stores {
			if !sameCertificates(store.loadTrust(), wanted) {
				if err := store.saveTrust(wanted); err != nil {
					return err
				}
			}
			if err := mendAttributes(store.files()); err != nil {
				return err
			}
		}
		if len(ca.stores) == 0 {
			continue
		}
		for _, dropped := range appendCertificates(slices.Clone(wanted), ca.onDisk...)[len(wanted):] {
			p.log.Info("no longer trusted", "ca", ca.Name, "subject", dropped.Subject.String(), "fingerprint", pki.Fingerprint(dropped.Raw))
		}
		ca.onDisk = wanted
	}
	return nil
}

// trustOnDisk identifies what a CA's files hold, in no particular order: reordering restarts nothing.
func (p *pass) trustOnDisk(name string) []string {
	if name == accountKeysName && p.accountKeys != nil {
		return keyIDs(p.accountKeys.trusted)
	}
	if ca := p.authorities[name]; ca != nil {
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

func (p *pass) writeCRLs(ctx context.Context) {
	for _, ca := range p.authorities {
		step := "fetching the revocation list of " + ca.Name
		if p.state.CRLs[ca.Name] == ca.CRLVersion && !slices.ContainsFunc(ca.crls, p.crlIsStale) || len(ca.crls) == 0 || p.heldBack(step) {
			continue
		}
		if p.attempted(step, p.fetchCRL(ctx, ca)) {
			p.state.CRLs[ca.Name] = ca.CRLVersion
		}
	}
}

// crlIsStale asks for a list again in the last quarter of its validity, for programs that check its dates.
func (p *pass) crlIsStale(f file) bool {
	der := f.read()
	if block, _ := pem.Decode(der); block != nil && !isDER(f) {
		der = block.Bytes
	}
	list, err := x509.ParseRevocationList(der)
	return err != nil || list.NextUpdate.Sub(p.now) < list.NextUpdate.Sub(list.ThisUpdate)/4
}

func isDER(f file) bool { return strings.HasSuffix(strings.ToLower(f.path), ".der") }

func (p *pass) fetchCRL(ctx context.Context, ca *authority) error {
	der, err := p.link.GetCRL(ctx, p.state.Cluster, ca.Name)
	if err != nil {
		return fromService(err)
	}
	// etcd refuses every client while its list does not parse.
	if _, err := x509.ParseRevocationList(der); err != nil {
		return err
	}
	for _, f := range ca.crls {
		data := der
		if !isDER(f) {
			data = pki.Encode("X509 CRL", der)
		}
		if err := f.keep(data); err != nil {
			return err
		}
	}
	return nil
}

// accountKeysName stands for the service-account keys wherever a CA's name could.
const accountKeysName = "service-account"

// accountKeys are sa.key and sa.pub. A nil value is a node that has neither.
type accountKeys struct {
	private, public file
	signer          crypto.Signer
	trusted         []crypto.PublicKey
}

func (k *accountKeys) read() {
	if k != nil {
		k.signer, _ = pki.ParsePrivateKey(k.private.read())
		k.trusted, _ = pki.ParsePublicKeys(k.public.read())
	}
}

func (k *accountKeys) signingKeyID() string {
	if k == nil || k.signer == nil {
		return ""
	}
	return pki.HashKey(k.signer.Public()).KeyID()
}

func keyIDs(keys []crypto.PublicKey) (ids []string) {
	for _, key := range keys {
		ids = append(ids, pki.HashKey(key).KeyID())
	}
	slices.Sort(ids)
	return ids
}

// publish writes sa.pub with the assigned keys, and with that of sa.key for as long as it signs.
func (k *accountKeys) publish(assigned []crypto.PublicKey) error {
	if k.signer != nil && !slices.Contains(keyIDs(assigned), k.signingKeyID()) {
		assigned = append(slices.Clone(assigned), k.signer.Public())
	}
	var data []byte
	for _, key := range assigned {
		der, err := x509.MarshalPKIXPublicKey(key)
		if err != nil {
			return err
		}
		data = append(data, pki.Encode("PUBLIC KEY", der)...)
	}
	if err := k.public.keep(data); err != nil {
		return err
	}
	k.trusted = assigned
	return k.private.mendAttributes()
}

func (p *pass) writeAccountKeys(ctx context.Context) error {
	const step = "fetching sa.key"
	k := p.accountKeys
	if k == nil {
		return nil
	}
	assigned, err := pki.ParsePublicKeys([]byte(p.assignment.ServiceAccount.PublicKeys))
	if err != nil {
		return fmt.Errorf("the service's sa.pub: %w", err)
	}
	if err := k.publish(assigned); err != nil {
		return err
	}
	if k.signingKeyID() == p.assignment.ServiceAccount.SigningKeyID || p.heldBack(step) || !p.attempted(step, p.fetchAccountKey(ctx)) {
		return nil
	}
	p.log.Info("installed the service-account key", "kid", k.signingKeyID())
	return k.publish(assigned)
}

func (p *pass) fetchAccountKey(ctx context.Context) error {
	data, err := p.link.GetServiceAccountKey(ctx, p.state.Cluster)
	if err != nil {
		return fromService(err)
	}
	key, err := pki.ParsePrivateKey(data)
	if err != nil {
		return err
	}
	if pki.HashKey(key.Public()).KeyID() != p.assignment.ServiceAccount.SigningKeyID {
		return outage{errors.New("the key changed during the request")}
	}
	if err := p.accountKeys.private.write(data); err != nil {
		return err
	}
	p.accountKeys.signer = key
	return nil
}
