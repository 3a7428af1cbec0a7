package agent

import (
	"context"
	"slices"

	"caserver/internal/pki"
)

// A writer brings the node's files up to its plan. It restarts nothing.
type writer struct {
	*plan
	*result
	agent *Agent
}

// write deletes what is withdrawn. It then widens trust, replaces leaves, and only then narrows trust, so the tree
// verifies at every step.
func (w *writer) write(ctx context.Context) error {
	if err := w.agent.keepServiceTrust(); err != nil {
		return err
	}
	if err := w.withdraw(ctx); err != nil {
		return err
	}
	if err := w.writeBundles(); err != nil {
		return err
	}
	if err := w.renewLeaves(ctx); err != nil {
		return err
	}
	if err := w.writeBundles(); err != nil {
		return err
	}
	w.finishKubeconfigs()
	if err := w.writeAccountKeys(ctx); err != nil {
		return err
	}
	// CRLs come after leaves: a new CRL may name a certificate of this node, which must be replaced first.
	w.writeCRLs(ctx)
	w.writeSignerToken(ctx)
	w.recordFiles()
	return w.state.save()
}

func (w *writer) writeBundles() error {
	for _, ca := range w.cas {
		wanted := ca.wanted()
		if signing := w.signing; signing.readsFileOf(ca) && !signing.worksWith(wanted) && ca.onDisk != nil {
			if !sameCertificates(ca.onDisk, wanted) {
				w.fail("the bundle of CA %s is not written, since the controller manager would stop signing: %s", ca.Name, signing.advice())
			}
			wanted = ca.onDisk
		}
		for _, store := range ca.stores {
			if !sameCertificates(store.loadTrust(), wanted) {
				if err := store.saveTrust(wanted); err != nil {
					return err
				}
			}
			if err := fixAttributes(store.files()); err != nil {
				return err
			}
		}
		if len(ca.stores) == 0 {
			continue
		}
		for _, dropped := range appendCertificates(slices.Clone(wanted), ca.onDisk...)[len(wanted):] {
			w.agent.log.Info("no longer trusted", "ca", ca.Name, "subject", dropped.Subject.String(), "fingerprint", pki.Fingerprint(dropped.Raw))
		}
		ca.onDisk = wanted
	}
	return nil
}

// finishKubeconfigs saves the kubeconfig changes that were not already written with a certificate or bundle.
func (w *writer) finishKubeconfigs() {
	for _, l := range w.leaves {
		if l.kubeconfig == nil {
			continue
		}
		if err := l.kubeconfig.flush(); err != nil {
			w.fail("%s: %v", l.Name, err)
		} else if l.kubeconfig.ownServer {
			w.state.Servers[l.Name] = l.kubeconfig.wanted.Server
		}
	}
}
