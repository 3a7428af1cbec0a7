package agent

import (
	"slices"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/openapi"
)

// An ownedFile is the record of a file in which the agent keeps a credential. It outlasts runs with another layout or
// config file, so the file can be deleted once its profile is withdrawn.
type ownedFile struct {
	// Profile is accountKeysOwner for sa.key and sa.pub.
	Profile string `json:"profile"`
	// IDs are the values of contentID by which the file is still the agent's, and not one that was put in its place.
	IDs []string `json:"ids"`
}

// accountKeysOwner is not a valid name for a profile.
const accountKeysOwner = "sa.key"

// contentID identifies a file by its public key, which outlasts a renewal and an edit of a kubeconfig, or else by its
// content. It is empty for a file that is missing.
func contentID(path string) string {
	data := file{path: path}.read()
	if len(data) == 0 {
		return ""
	}
	if chain, err := pki.ParseCertificates(data); err == nil {
		return pki.HashKey(chain[0].PublicKey).KeyID()
	}
	if key, err := pki.ParsePrivateKey(data); err == nil {
		return pki.HashKey(key.Public()).KeyID()
	}
	if c := credentialInKubeconfig(data); c != nil {
		return pki.HashKey(c.key.Public()).KeyID()
	}
	return pki.Fingerprint(data)
}

func credentialInKubeconfig(data []byte) *credential {
	config, err := kubeadm.ParseKubeconfig(data)
	if err != nil {
		return nil
	}
	return parseCredential(config.Certificate, config.Key)
}

// own records files as they are now.
func (s *state) own(profile string, files ...file) {
	for _, f := range files {
		if id := contentID(f.path); id != "" {
			s.Files[f.path] = ownedFile{profile, []string{id}}
		}
	}
}

// recordFiles notes where this pass keeps each credential. The node's identity is never withdrawn, and the files in
// the kubelet's own folder are the kubelet's.
func (p *plan) recordFiles() {
	for _, l := range p.leaves {
		if l.current == nil || l.Name == identityProfile {
			continue
		}
		p.state.Withdrawn = slices.DeleteFunc(p.state.Withdrawn, func(name string) bool { return name == l.Name })
		for _, store := range l.stores {
			if _, kubelets := store.(kubeletPEM); !kubelets {
				p.state.own(l.Name, store.files()...)
			}
		}
		if l.kubeconfig != nil {
			p.state.own(l.Name, l.kubeconfig.file)
		}
	}
	if k := p.accountKeys; k != nil {
		p.state.own(accountKeysOwner, k.private, k.public)
	}
}

// recoverFiles completes the record from the serials that the agent obtained. It lacks the files of a pass that was
// killed, and all files in a folder of a release that kept no such record.
func (p *plan) recoverFiles() {
	// Such a release also lists in Kept the certificates that it took over and has yet to renew.
	var adopted []string
	unrecorded := p.state.Files == nil
	if unrecorded {
		p.state.Files, adopted = map[string]ownedFile{}, slices.Clone(p.state.Kept)
	}
	if slices.Contains(adopted, "admin") {
		adopted = append(adopted, "super-admin")
	}
	mayLack := func(profile string) bool {
		_, issued := p.state.Issued[profile]
		return unrecorded || issued && !p.isAssigned(profile)
	}
	obtained := func(profile string, c *credential) bool {
		last, issued := p.state.Issued[profile]
		return issued && c.serial() == last.Serial
	}

	// A node on which the agent follows none of kubeadm's programs may have a tree that is someone else's.
	keptTree := slices.ContainsFunc(builtIns, func(s service) bool { return p.state.Services[s.name] != nil })
	for _, leaf := range append(slices.Clone(kubeadm.Leaves), kubeSignerLeaf) {
		if !mayLack(leaf.Profile) {
			continue
		}
		files := newPair(p.path(leaf.CertificatePath()), p.path(leaf.KeyPath()), nil)
		c := files.load()
		if leaf.IsKubeconfig() {
			c = credentialInKubeconfig(files.key.read())
		}
		if !obtained(leaf.Profile, c) && !(keptTree && slices.Contains(adopted, leaf.Profile)) {
			continue
		}
		p.state.own(leaf.Profile, files.files()...)
		if unrecorded && slices.Equal(leaf.Roles, []string{openapi.ControlPlane}) {
			p.state.own(accountKeysOwner, file{path: p.path(kubeadm.ServiceAccountKey)}, file{path: p.path(kubeadm.ServiceAccountPublicKeys)})
		}
	}

	for _, o := range p.options.Config.Certificates {
		if !mayLack(o.Profile) {
			continue
		}
		// Without its password a keystore does not load, and so is left alone.
		password, _ := o.password()
		for _, store := range o.keyStores(nil, password) {
			if c := store.load(); obtained(o.Profile, c) || c != nil && slices.Contains(adopted, o.Profile) {
				p.state.own(o.Profile, store.files()...)
			}
		}
	}
}
