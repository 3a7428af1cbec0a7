package agent

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"caserver/internal/pki"
)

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
	return k.private.fixAttributes()
}

func (w *writer) writeAccountKeys(ctx context.Context) error {
	const step = "fetching sa.key"
	k := w.accountKeys
	if k == nil {
		return nil
	}
	assigned, err := pki.ParsePublicKeys([]byte(w.assignment.ServiceAccount.PublicKeys))
	if err != nil {
		return fmt.Errorf("the service's sa.pub: %w", err)
	}
	if err := k.publish(assigned); err != nil {
		return err
	}
	if k.signingKeyID() == w.assignment.ServiceAccount.SigningKeyID || w.backingOff(step) || !w.succeeded(step, w.fetchAccountKey(ctx)) {
		return nil
	}
	w.agent.log.Info("installed the service-account key", "kid", k.signingKeyID())
	return k.publish(assigned)
}

func (w *writer) fetchAccountKey(ctx context.Context) error {
	data, err := w.agent.link.GetServiceAccountKey(ctx, w.state.Cluster)
	if err != nil {
		return fromService(err)
	}
	key, err := pki.ParsePrivateKey(data)
	if err != nil {
		return err
	}
	if pki.HashKey(key.Public()).KeyID() != w.assignment.ServiceAccount.SigningKeyID {
		return outage{errors.New("the key changed during the request")}
	}
	// The record has the new key before the file does, so a pass that is killed leaves no key that it does not know.
	ids := []string{w.accountKeys.signingKeyID(), w.assignment.ServiceAccount.SigningKeyID}
	w.state.Files[w.accountKeys.private.path] = ownedFile{accountKeysOwner, ids}
	if err := w.state.save(); err != nil {
		return err
	}
	if err := w.accountKeys.private.write(data); err != nil {
		return err
	}
	w.accountKeys.signer = key
	return nil
}
