package agent

import (
	"maps"
	"slices"
	"time"

	"caserver/internal/pki"
)

// A view is what a service gets from the files when it starts.
type view struct {
	// Trusts holds fingerprints or key IDs by CA.
	Trusts     map[string][]string `json:"trusts,omitempty"`
	Leaves     map[string]leafView `json:"leaves,omitempty"`
	CRLs       map[string]string   `json:"crls,omitempty"`
	SigningKey string              `json:"signing_key,omitempty"`
}

type leafView struct {
	Serial string `json:"serial"`
	// Stamp changes exactly when the service must read the certificate again.
	Stamp string `json:"stamp"`
	// Issuer is its authority key identifier, and Deadline is shortly before it expires.
	Issuer   []byte    `json:"issuer,omitempty"`
	Deadline time.Time `json:"deadline,omitzero"`
}

func (p *plan) viewOf(s *service) view {
	v := view{Trusts: map[string][]string{}, Leaves: map[string]leafView{}, CRLs: map[string]string{}}
	for _, ca := range s.trusts {
		if ids := p.trustOnDisk(ca); ids != nil {
			v.Trusts[ca] = ids
		}
	}
	for profile, need := range s.leaves {
		if l := p.leaf(profile); l != nil && l.current != nil {
			leaf := l.current.leaf()
			v.Leaves[profile] = leafView{l.current.serial(), p.stamp(l, need), leaf.AuthorityKeyId, leaf.NotAfter.Add(-leaf.NotAfter.Sub(leaf.NotBefore) / 20)}
		}
	}
	for _, ca := range s.crls {
		v.CRLs[ca] = ""
		if crls := p.cas[ca].crls; len(crls) > 0 {
			v.CRLs[ca] = pki.Fingerprint(crls[0].read())[:16]
		}
	}
	if s.signs {
		v.SigningKey = p.accountKeys.signingKeyID()
	}
	return v
}

func (p *plan) stamp(l *managedLeaf, need need) string {
	stamp := l.current.serial()
	switch {
	case need == newIssuer:
		stamp = pki.Fingerprint(slices.Concat(l.current.leaf().RawIssuer, l.current.leaf().AuthorityKeyId))[:16]
	case l.selfRenewing:
		stamp = p.state.Issued[l.Name].Serial
	}
	if k := l.kubeconfig; k != nil && k.written != nil {
		stamp += " " + k.written.Server
	}
	return stamp
}

func (v view) empty() bool { return len(v.Trusts) == 0 && len(v.Leaves) == 0 }

// hasTrustOf reports whether both views trust the same certificates, ignoring the given CAs.
func (v view) hasTrustOf(want view, except ...string) bool {
	for ca, ids := range want.Trusts {
		if !slices.Contains(except, ca) && !slices.Equal(v.Trusts[ca], ids) {
			return false
		}
	}
	return true
}

// has reports whether a service that started with v needs nothing of want, but for the trust in some CAs.
func (v view) has(want view, except ...string) bool {
	for profile, leaf := range want.Leaves {
		if v.Leaves[profile].Stamp != leaf.Stamp {
			return false
		}
	}
	return v.hasTrustOf(want, except...) && maps.Equal(v.CRLs, want.CRLs) && v.SigningKey == want.SigningKey
}
