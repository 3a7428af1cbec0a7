package agent

import (
	"cmp"
	"fmt"
	"strings"
)

// planOutputs lays out the files that the config file names.
func (p *plan) planOutputs() error {
	trustFiles := map[string]string{}
	for _, o := range p.options.Config.Certificates {
		l := p.addLeaf(o.Profile)
		if l == nil && p.state.wasHeld(o.Profile) {
			p.result.note("the config file names profile %q, which the node is no longer assigned. Remove the entry, or give the node the role again", o.Profile)
			continue
		} else if l == nil {
			p.result.fail("the config file names profile %q, which is not for this node's roles (%s). Give the profile one of these roles, or the node one of the profile's",
				o.Profile, strings.Join(p.assignment.Roles, ", "))
			continue
		}
		who, ownerErr := o.lookUpOwner()
		password, passwordErr := o.password()
		if err := cmp.Or(ownerErr, passwordErr); err != nil {
			return fmt.Errorf("profile %s in the config file: %w", o.Profile, err)
		}
		for _, path := range []string{o.CA, o.CRL, o.Truststore} {
			if other := cmp.Or(trustFiles[path], l.CA); path != "" && other != l.CA {
				return fmt.Errorf("the config file gives %s to CAs %q and %q; give each its own file", path, other, l.CA)
			}
			trustFiles[path] = l.CA
		}
		l.stores = append(l.stores, o.keyStores(who, password)...)
		if o.CA != "" {
			l.ca.addStore(bundlePEM{file{o.CA, false, who}})
		}
		if o.Truststore != "" {
			l.ca.addStore(pkcs12File{file{o.Truststore, false, who}, password})
		}
		if o.CRL != "" {
			l.ca.crls = append(l.ca.crls, file{o.CRL, false, who})
		}
	}
	return nil
}

func (o *Output) keyStores(who *owner, password string) (stores []keyStore) {
	if o.Certificate != "" {
		stores = append(stores, pemStore(o.Certificate, o.Key, who))
	}
	if o.Keystore != "" {
		stores = append(stores, pkcs12File{file{o.Keystore, true, who}, password})
	}
	return stores
}
