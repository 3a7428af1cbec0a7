package agent

import (
	"crypto/x509"
	"reflect"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
)

// A kubeconfig is a key store and a trust store in one file, which is not written until it has both.
type kubeconfig struct {
	file
	wanted kubeadm.Kubeconfig
	// written is nil where the file is missing or damaged.
	written *kubeadm.Kubeconfig
	// ownServer is false where the file came with another address than the agent would choose.
	ownServer bool
}

func (k *kubeconfig) load() *credential { return parseCredential(k.wanted.Certificate, k.wanted.Key) }

func (k *kubeconfig) save(c *credential) error {
	k.wanted.Certificate, k.wanted.Key = c.chainPEM(), c.keyPEM
	return k.flush()
}

func (k *kubeconfig) loadTrust() []*x509.Certificate {
	certificates, _ := pki.ParseCertificates(k.wanted.CA)
	return certificates
}

func (k *kubeconfig) saveTrust(certificates []*x509.Certificate) error {
	k.wanted.CA = pki.EncodeChain(certificates)
	return k.flush()
}

func (k *kubeconfig) flush() error {
	next := k.wanted
	if len(next.Certificate) == 0 && next.CertificateFile == "" || reflect.DeepEqual(k.written, &next) {
		return nil
	}
	data, err := next.Marshal()
	if err != nil {
		return err
	}
	if err := k.write(data); err != nil {
		return err
	}
	k.written = &next
	return nil
}
