package agent

import (
	"crypto/x509"
	"os"
	"slices"
	"strings"

	"caserver/internal/pki"
)

// signingFlags are the files with which the controller manager signs certificate requests, as stock kubeadm has it do.
// It takes exactly one certificate from each certificate file: given a bundle, a running one stops signing and a
// new one exits.
type signingFlags struct{ certificates, keys []string }

// signingFlagsOf reads --cluster-signing-cert-file, --cluster-signing-key-file and their forms for single signers.
func signingFlagsOf(commands ...process) (found signingFlags) {
	for _, command := range commands {
		controllers := strings.Split(command.flag("controllers"), ",")
		if slices.Contains(controllers, "-csrsigning") || slices.Contains(controllers, "-certificatesigningrequest-signing-controller") {
			continue
		}
		for _, signer := range []string{"", "kubelet-client-", "kubelet-serving-", "kube-apiserver-client-", "legacy-unknown-"} {
			certificate, key := command.flag("cluster-signing-"+signer+"cert-file"), command.flag("cluster-signing-"+signer+"key-file")
			if key != "" {
				found.certificates, found.keys = append(found.certificates, certificate), append(found.keys, key)
			}
		}
	}
	return found
}

// readSigningFlags takes those of the controller manager that runs, and of the one that its manifest would start.
func (p *plan) readSigningFlags() signingFlags {
	manager := p.service(managerService)
	if manager == nil {
		return signingFlags{}
	}
	commands := p.processes.of(manager.program)
	if manager.manifest != nil {
		commands = append(commands, process{args: manager.manifest.Args})
	}
	return signingFlagsOf(commands...)
}

// readsFileOf reports whether one of the certificate files is a bundle that the agent keeps for a CA.
func (f signingFlags) readsFileOf(ca *managedCA) bool {
	for _, path := range f.certificates {
		signs, _ := os.Stat(path)
		for _, store := range ca.stores {
			if kept, _ := os.Stat(store.files()[0].path); os.SameFile(signs, kept) {
				return true
			}
		}
	}
	return false
}

// hasKeyOf reports whether one of the key files belongs to one of the certificates.
func (f signingFlags) hasKeyOf(certificates []*x509.Certificate) bool {
	return slices.ContainsFunc(f.keys, func(path string) bool {
		key, err := pki.ParsePrivateKey(file{path: path}.read())
		return err == nil && slices.ContainsFunc(certificates, func(c *x509.Certificate) bool { return pki.SameKey(key.Public(), c.PublicKey) })
	})
}

// worksWith reports whether the controller manager could sign with this bundle in its certificate file.
func (f signingFlags) worksWith(bundle []*x509.Certificate) bool {
	return len(bundle) == 1 && f.hasKeyOf(bundle)
}

// uses reports whether the controller manager signs as a CA, from the agent's file or from a copy.
func (f signingFlags) uses(ca *managedCA) bool { return f.readsFileOf(ca) || f.hasKeyOf(ca.bundle) }

func (f signingFlags) advice() string {
	return "it signs with " + f.keys[0] + ". Start kube-signer, and blank the controller manager's --cluster-signing flags"
}
