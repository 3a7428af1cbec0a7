// Package revocation ends certificates and nodes, and publishes the revocation lists.
package revocation

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"sync"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// Service is safe for concurrent use.
type Service struct {
	Store  *store.Store
	Signer *signer.Signer

	// crls has a *cachedCRL for each crlKey.
	crls sync.Map
}

// A Selection names certificates by exactly one of Certificate, Holder and Key. Cluster, and with Holder also
// Profile, narrow it.
type Selection struct {
	// Certificate is PEM.
	Certificate string
	Cluster     string
	Holder      string
	// Key is a public key, a certificate, a CSR or a key's hash.
	Key     string
	Profile string
	Reason  string
}

// A Result says what a revocation has ended.
type Result struct {
	Revoked        []pki.Serial
	AlreadyRevoked int
	TokensRevoked  int
	// Warnings say who will go on accepting the certificates.
	Warnings []string
}

// Certificate revokes one serial.
func (s *Service) Certificate(ctx context.Context, caller *access.Caller, serial, reason string) (*Result, error) {
	certificate, err := caller.FindCertificate(ctx, &s.Store.Reader, serial)
	if err != nil {
		return nil, err
	}
	return s.bySerial(ctx, caller, certificate, reason)
}

func (s *Service) bySerial(ctx context.Context, caller *access.Caller, certificate *ca.Certificate, reason string) (*Result, error) {
	return s.revoke(ctx, caller, certificate.Cluster, reason, func(tx *store.Tx, reason pki.Reason) ([]store.Revoked, error) {
		return tx.RevokeSerial(ctx, certificate.Serial, reason)
	})
}

// Selection revokes by certificate file, by holder or by key.
func (s *Service) Selection(ctx context.Context, caller *access.Caller, sel Selection) (*Result, error) {
	given := slices.DeleteFunc([]string{sel.Certificate, sel.Holder, sel.Key}, func(text string) bool { return text == "" })
	if len(given) != 1 || sel.Profile != "" && sel.Holder == "" {
		return nil, problem.New(problem.Invalid, "give exactly one of certificate, holder and key; profile goes only with holder")
	}
	// A cluster that is named narrows the search, as a credential's own does.
	scoped := *caller
	if _, err := caller.Narrow(ctx, &s.Store.Reader, sel.Cluster); err != nil {
		return nil, err
	} else if sel.Cluster != "" {
		scoped.Cluster, _ = policy.ParseLabel("cluster", sel.Cluster)
	}
	switch {
	case sel.Holder != "":
		return s.byHolder(ctx, &scoped, sel)
	case sel.Key != "":
		return s.byKey(ctx, &scoped, sel)
	}
	chain, err := pki.ParseCertificates([]byte(sel.Certificate))
	if err != nil {
		return nil, problem.New(problem.Invalid, "certificate: %v", err)
	}
	if slices.ContainsFunc(chain[1:], func(c *x509.Certificate) bool { return !c.IsCA }) {
		return nil, problem.New(problem.Invalid, "certificate holds several leaves; revoke them one at a time")
	}
	certificate, err := scoped.FindCertificate(ctx, &s.Store.Reader, pki.SerialOf(chain[0].SerialNumber).String())
	if problem.CodeOf(err) == problem.NotFound || err == nil && !bytes.Equal(certificate.DER, chain[0].Raw) {
		return nil, problem.New(problem.NotFound, "the certificate for %.200q is not one that this service issued or imported. A CA's own certificate is ended by rotating the CA.", chain[0].Subject)
	} else if err != nil {
		return nil, err
	}
	return s.bySerial(ctx, caller, certificate, sel.Reason)
}

func (s *Service) byHolder(ctx context.Context, caller *access.Caller, sel Selection) (*Result, error) {
	if caller.Cluster == "" {
		return nil, problem.New(problem.Invalid, "a holder belongs to a cluster; give cluster")
	}
	holder, err := policy.ParseHolder(sel.Holder)
	if err != nil {
		return nil, err
	}
	if sel.Profile != "" {
		if sel.Profile, err = policy.ParseLabel("profile", sel.Profile); err != nil {
			return nil, err
		}
	}
	return s.revoke(ctx, caller, caller.Cluster, sel.Reason, func(tx *store.Tx, reason pki.Reason) ([]store.Revoked, error) {
		revoked, err := tx.RevokeHolder(ctx, holder, sel.Profile, reason)
		if err == nil && len(revoked) == 0 {
			err = problem.New(problem.NotFound, "%.100q holds no such certificate in cluster %q. Check the holder with: caserver certificate list --cluster %s", holder, caller.Cluster, caller.Cluster)
		}
		return revoked, err
	})
}

func (s *Service) byKey(ctx context.Context, caller *access.Caller, sel Selection) (*Result, error) {
	hash, isDigest := pki.ParseDigest(sel.Key)
	if !isDigest {
		keys, err := pki.ParsePublicKeys([]byte(sel.Key))
		if err != nil {
			return nil, problem.New(problem.Invalid, "key: %v. Give a public key, a certificate, a CSR or key_sha256.", err)
		}
		hash = pki.HashKey(keys[0])
	}
	owner, err := s.Store.Key(ctx, hash)
	if err != nil {
		return nil, err
	}
	if owner == nil || owner.Holder == "" || !caller.Sees(owner.Cluster) {
		return nil, problem.New(problem.NotFound, "no certificate was issued for the key %s. A CA's own key is ended by rotating the CA as compromised.", pki.KeyHash(hash))
	}
	return s.revoke(ctx, caller, owner.Cluster, sel.Reason, func(tx *store.Tx, reason pki.Reason) ([]store.Revoked, error) {
		return tx.RevokeKeys(ctx, [][]byte{hash[:]}, reason)
	})
}

// Node revokes a node: its certificates and tokens end, and it gets no more until it is readmitted.
func (s *Service) Node(ctx context.Context, by ca.Actor, cluster, node, reasonText string) (result *Result, err error) {
	reason, err := parseReason(reasonText)
	if err != nil {
		return nil, err
	}
	err = s.Store.ChangeNode(ctx, by, cluster, node, func(tx *store.Tx, c *ca.Cluster, n *ca.Node) error {
		result, err = revokeNode(ctx, tx, c, n, "node.revoke", reason)
		return err
	})
	return result, err
}

// DeleteNode revokes a node and forgets it.
func (s *Service) DeleteNode(ctx context.Context, by ca.Actor, cluster, node string) error {
	return s.Store.ChangeNode(ctx, by, cluster, node, func(tx *store.Tx, c *ca.Cluster, n *ca.Node) error {
		if _, err := revokeNode(ctx, tx, c, n, "node.delete", pki.CessationOfOperation); err != nil {
			return err
		}
		return tx.DeleteNode(ctx, c, n)
	})
}

func revokeNode(ctx context.Context, tx *store.Tx, c *ca.Cluster, n *ca.Node, action string, reason pki.Reason) (*Result, error) {
	revoked, tokens, err := tx.RevokeNode(ctx, c, n, reason)
	if err != nil {
		return nil, err
	}
	result, err := finish(ctx, tx, c, revoked, reason)
	if err != nil {
		return nil, err
	}
	tx.Record(action, n.Name, "%d certificates and %d tokens revoked", len(result.Revoked), tokens)
	result.TokensRevoked = tokens
	if c.Kind == ca.KindKubernetes && n.Has(ca.ServiceAccountRoles...) {
		result.Warnings = append(result.Warnings, "The node had the service-account key, which signs a token for any account. If it may be in other hands: caserver service-account rotate --cluster "+c.Name)
	}
	return result, nil
}

func parseReason(text string) (pki.Reason, error) {
	reason, err := pki.ParseReason(text)
	if err != nil {
		return 0, problem.New(problem.Invalid, "%v", err)
	}
	return reason, nil
}

func (s *Service) revoke(ctx context.Context, caller *access.Caller, cluster, text string, choose func(*store.Tx, pki.Reason) ([]store.Revoked, error)) (result *Result, err error) {
	reason, err := parseReason(text)
	if err != nil {
		return nil, err
	}
	err = s.Store.Change(ctx, caller.Actor, cluster, func(tx *store.Tx, c *ca.Cluster) error {
		revoked, err := choose(tx, reason)
		if err == nil {
			result, err = finish(ctx, tx, c, revoked, reason)
		}
		return err
	})
	return result, err
}

// finish widens the revocation to all certificates of a compromised key, records it, and says who will ignore it.
func finish(ctx context.Context, tx *store.Tx, c *ca.Cluster, revoked []store.Revoked, reason pki.Reason) (*Result, error) {
	if reason == pki.KeyCompromise {
		more, err := tx.RevokeKeys(ctx, store.Map(revoked, func(r store.Revoked) []byte { return r.KeyHash }), reason)
		if err != nil {
			return nil, err
		}
		revoked = append(revoked, more...)
	}
	result := &Result{}
	seen := map[string]bool{}
	for _, r := range revoked {
		serial := pki.Serial(r.Serial).String()
		if seen[serial] {
			continue
		}
		if seen[serial] = true; r.Already {
			result.AlreadyRevoked++
		} else {
			result.Revoked = append(result.Revoked, r.Serial)
			tx.Record("certificate.revoke", serial, "profile %s, holder %s, reason %s", r.Profile, r.Holder, reason)
		}
		if warning := warn(c, r); warning != "" && !slices.Contains(result.Warnings, warning) {
			result.Warnings = append(result.Warnings, warning)
		}
	}
	return result, nil
}

// warn says in plain words when the certificate's consumer will go on accepting it.
func warn(c *ca.Cluster, r store.Revoked) string {
	kubernetes := c.Kind == ca.KindKubernetes
	switch {
	case r.CA == ca.NodeCA:
		return ""
	case kubernetes && r.Profile == ca.KubeletProfile:
		return "kube-apiserver checks no revocation list, so a kubelet certificate works there until it expires, though it can no longer be renewed. Delete the Node object to limit it; only replacing the CA ends it early."
	case kubernetes && (r.CA == ca.KubernetesCA || r.CA == ca.FrontProxyCA):
		return fmt.Sprintf("kube-apiserver and its clients check no revocation list, so a certificate from CA %[1]q works until it expires. Remove the RBAC bindings of its user and groups where you can (system:masters has none to remove); to end it now, run: caserver ca rotate %[1]s --cluster %[2]s", r.CA, c.Name)
	case kubernetes && r.CA == ca.EtcdCA:
		return "etcd refuses it only if started with --client-crl-file and --peer-crl-file, and once the new CRL is on its disk; the agent puts it there. Open connections stay open until etcd restarts."
	}
	return fmt.Sprintf("Only programs that check the revocation list of CA %q will refuse it, once they have fetched the new one. For others it works until it expires or the CA is replaced.", r.CA)
}
