package kubeadm

import (
	"crypto/x509"
	"maps"
	"slices"

	"caserver/internal/pki"
	"caserver/openapi"
)

// checkTogether finds what is wrong between trees, each of which may be right on its own.
func (c *checker) checkTogether() {
	keys := map[pki.KeyHash]*credential{}
	// Trees with the same file are checked as one, so the work is linear in the number of trees.
	var bundles []*credential
	for _, ca := range CAs {
		bundles = bundles[:0]
		for _, t := range c.trees {
			if own := t.cas[ca.Name]; own.certificate() != nil && !slices.ContainsFunc(bundles, own.sameChain) {
				bundles = append(bundles, own)
			}
		}
		for _, t := range c.trees {
			c.checkAccepted(t, ca, bundles)
		}
	}
	for _, t := range c.trees {
		c.checkOwnKeys(t, keys)
		if t.serviceAccountKey != nil {
			c.checkTokens(t)
		}
	}
}

func (c *credential) sameChain(other *credential) bool {
	return slices.EqualFunc(c.chain, other.chain, (*x509.Certificate).Equal)
}

// checkAccepted examines whether the other nodes trust the certificates of this one.
func (c *checker) checkAccepted(t *Tree, ca CA, bundles []*credential) {
	own := t.cas[ca.Name]
	if own.certificate() == nil {
		return
	}
	for _, bundle := range slices.DeleteFunc(slices.Clone(bundles), own.sameChain) {
		for _, leaf := range Leaves {
			held := t.leaves[leaf.Profile]
			inUse := leaf.CA == ca.Name && held.certificate() != nil && !c.isStaleSuperAdmin(t, leaf, held)
			if inUse && pathTo(held.chain, own.chain) != nil && pathTo(held.chain, bundle.chain) == nil {
				c.add(fault(WrongCA, bundle.path, "it lacks the CA that signed %s, so these nodes refuse each other", held.path))
				break
			}
		}
	}
}

// checkOwnKeys notes the tree's keys in earlier, after looking for them there.
func (c *checker) checkOwnKeys(t *Tree, earlier map[pki.KeyHash]*credential) {
	own := map[pki.KeyHash]*credential{}
	for _, leaf := range Leaves {
		if held := t.leaves[leaf.Profile]; held.certificate() != nil {
			hash := pki.HashKey(held.certificate().PublicKey)
			if first := earlier[hash]; first != nil {
				c.add(fault(KeyShared, held.keyPath, "it has the same key as %s, so neither node can be revoked without the other; give each a key of its own", first.keyPath))
			} else {
				own[hash] = held
			}
		}
	}
	maps.Copy(earlier, own)
}

// checkTokens examines whether the other API servers accept the tokens that this one signs.
func (c *checker) checkTokens(t *Tree) {
	key := t.serviceAccountKey.Public()
	for _, other := range c.trees {
		switch {
		case other.serviceAccountKey == nil || other.publicKeys == nil || pki.SameKey(key, other.serviceAccountKey.Public()):
		case !hasKey(other.publicKeys, key):
			c.add(fault(ServiceAccount, t.Path(ServiceAccountKey), "%s lacks its public half, so that API server answers 401 to this one's tokens", other.Path(ServiceAccountPublicKeys)))
		default:
			c.add(warning(ServiceAccount, t.Path(ServiceAccountKey), "it differs from %s, which is right only during a rotation", other.Path(ServiceAccountKey)))
		}
	}
}

// neededByOthers lists the names at which other nodes dial one of this tree's servers.
func (c *checker) neededByOthers(t *Tree, profile string) (list []need) {
	if profile != "apiserver" && profile != "etcd-server" {
		return nil
	}
	// kubeadm makes both of a member's certificates with the same names, so one shows what the other lacks.
	member := slices.Concat(t.ownAddresses(), hostsIn(t.leaves["etcd-peer"].certificate()))
	var direct []string
	for _, other := range c.trees {
		if other.Has(openapi.ControlPlane) {
			direct = appendNew(appendNew(direct, other.ownAddresses()...), other.nodeName())
		}
	}
	for _, other := range c.trees {
		if profile == "etcd-server" {
			for _, host := range other.apiServer.hosts("etcd-servers") {
				if !isLocalhost(host) && slices.Contains(member, host) {
					list = append(list, need{host, other.Path(manifestPath("kube-apiserver")) + " dials"})
				}
			}
			continue
		}
		// A host that is not one node's address is a load balancer, which may pick any API server.
		via := other.endpointProfile()
		host := other.dialled(via)
		remote := host != "" && !isLocalhost(host)
		if remote && (!slices.Contains(direct, host) || slices.Contains(t.ownAddresses(), host)) {
			list = append(list, need{host, other.leaves[via].path + " dials"})
		}
	}
	return list
}
