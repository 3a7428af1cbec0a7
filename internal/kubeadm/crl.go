package kubeadm

import (
	"crypto/x509"
	"slices"
)

// maxCRLBytes is enough for a CRL of a million entries.
const maxCRLBytes = 64 << 20

// checkRevocations checks the CRLs that the tree's etcd reads, against the etcd certificates of all trees.
func (c *checker) checkRevocations(t *Tree) {
	var paths []string
	for _, flag := range []string{"client-crl-file", "peer-crl-file"} {
		if path, reachable := t.locate(t.etcd[flag]); t.etcd[flag] != "" && reachable {
			paths = appendNew(paths, path)
		}
	}
	if t.etcd == nil && t.has(EtcdRevocationList) {
		paths = append(paths, t.Path(EtcdRevocationList))
	}
	for _, path := range paths {
		data, err := readFile(path, maxCRLBytes)
		if err != nil {
			c.add(fault(Unreadable, path, "%v, and without its revocation list etcd refuses every client", err))
			continue
		}
		crl, err := x509.ParseRevocationList(data)
		if err != nil {
			c.add(fault(Unreadable, path, "it is not one DER revocation list, so etcd refuses every client; fetch it with: caserver ca crl etcd --der"))
			continue
		}
		for _, holder := range c.trees {
			for _, leaf := range Leaves {
				if held := holder.leaves[leaf.Profile]; leaf.CA == EtcdCA && held.certificate() != nil && isRevoked(crl, held.certificate()) {
					c.add(fault(Revoked, held.path, "it is revoked in %s", path))
				}
			}
		}
	}
}

// isRevoked reports whether the CRL has the certificate. It compares serials only, as etcd does.
func isRevoked(crl *x509.RevocationList, certificate *x509.Certificate) bool {
	return slices.ContainsFunc(crl.RevokedCertificateEntries, func(entry x509.RevocationListEntry) bool {
		return entry.SerialNumber.Cmp(certificate.SerialNumber) == 0
	})
}
