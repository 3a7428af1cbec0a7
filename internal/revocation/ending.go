package revocation

import (
	"context"
	"fmt"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// Revoked is one certificate of a Result.
type Revoked = store.Revoked

// A Result says what a revocation has ended.
type Result struct {
	// Revoked are the certificates that were not revoked before.
	Revoked        []Revoked
	AlreadyRevoked int
	TokenIDs       []string
	// Warnings say who will go on accepting the certificates, and what else is to be done.
	Warnings []string
	DryRun   bool
}

// An ending is the revocations of one transaction.
type ending struct {
	Result
	tx *store.Tx
	// cluster is nil where the whole service is locked.
	cluster *ca.Cluster
	// seen has the serials that are in the result.
	seen map[string]bool
	// expiredToo has the selected certificates revoked even if they have expired.
	expiredToo bool
	// keys are those of the selected certificates.
	keys [][]byte
}

func newEnding(tx *store.Tx, c *ca.Cluster) *ending {
	return &ending{tx: tx, cluster: c, seen: map[string]bool{}}
}

func (e *ending) warn(warning string) {
	if warning != "" && !slices.Contains(e.Warnings, warning) {
		e.Warnings = append(e.Warnings, warning)
	}
}

// selected revokes the certificates that an operator has named. For keyCompromise it also bans their keys, and ends
// every certificate for those keys with all that descends from any of them, even from one that has expired.
func (e *ending) selected(ctx context.Context, serials []pki.Serial, reason pki.Reason) error {
	revoked, err := e.certificates(ctx, serials, reason, "")
	if err != nil {
		return err
	}
	if e.expiredToo = false; reason != pki.KeyCompromise {
		return e.warnOfDescendants(ctx, revoked, reason)
	}
	for _, r := range revoked {
		e.keys = append(e.keys, r.KeyHash)
	}
	if err := e.tx.BanKeys(ctx, e.cluster, e.keys); err != nil {
		return err
	}
	sameKey, err := e.tx.SerialsOfKeys(ctx, e.keys)
	if err != nil {
		return err
	}
	if _, err := e.certificates(ctx, sameKey, reason, ""); err != nil {
		return err
	}
	return e.descendants(ctx, nil, append(sameKey, serials...), "it descends from a compromised key")
}

// warnOfDescendants is for a credential that is revoked for no stated reason, while its node goes on.
func (e *ending) warnOfDescendants(ctx context.Context, revoked []store.Revoked, reason pki.Reason) error {
	var credentials []pki.Serial
	for _, r := range revoked {
		if ca.IsCredential(r.Profile) {
			credentials = append(credentials, r.Serial)
		}
	}
	if reason != pki.Unspecified || len(credentials) == 0 {
		return nil
	}
	obtained, err := e.tx.HasObtained(ctx, "", credentials)
	if obtained {
		e.warn("What was obtained with this certificate stays valid. If its key may have leaked, revoke it again with reason keyCompromise, which ends all of that.")
	}
	return err
}

// descendants ends some tokens and certificates with all that descends from them. The keys of the descendants are not
// banned, since many are in honest hands.
func (e *ending) descendants(ctx context.Context, tokenIDs []string, serials []pki.Serial, cause string) error {
	found, err := e.tx.Descendants(ctx, tokenIDs, serials)
	if err != nil {
		return err
	}
	if err := e.tokens(ctx, found.TokenIDs, cause); err != nil {
		return err
	}
	if _, err := e.certificates(ctx, store.Map(found.Certificates, func(c store.Descendant) pki.Serial { return c.Serial }), pki.PrivilegeWithdrawn, cause); err != nil {
		return err
	}
	if slices.ContainsFunc(e.Revoked, func(r store.Revoked) bool { return r.Profile == ca.NodeProfile }) {
		e.warn("A node whose identity has ended replaces nothing until it is enrolled again: caserver token create enroll --cluster CLUSTER --node NODE")
	}
	var clusterID int64
	if e.cluster != nil {
		clusterID = e.cluster.ID
	}
	clusters, err := e.tx.ClustersWhoseKeyWasRead(ctx, clusterID, found.Actors)
	for _, cluster := range clusters {
		e.warn(serviceAccountWarning(cluster))
	}
	return err
}

func serviceAccountWarning(cluster string) string {
	return "The service-account key, which signs a token for any account, went out with this access. If it may be in other hands: caserver service-account rotate --cluster " + cluster
}

func (e *ending) tokens(ctx context.Context, ids []string, cause string) error {
	if len(ids) == 0 {
		return nil
	}
	ended, err := e.tx.RevokeTokens(ctx, ids, cause)
	e.TokenIDs = append(e.TokenIDs, ended...)
	return err
}

// certificates revokes those of some certificates that this ending has not, and returns them.
func (e *ending) certificates(ctx context.Context, serials []pki.Serial, reason pki.Reason, cause string) ([]store.Revoked, error) {
	serials = slices.DeleteFunc(slices.Clone(serials), func(serial pki.Serial) bool { return e.seen[string(serial)] })
	revoked, err := e.tx.Revoke(ctx, serials, reason, cause, e.expiredToo)
	if err != nil {
		return nil, err
	}
	type consumer struct{ cluster, ca, profile string }
	consumers := map[consumer]bool{}
	var identities []string
	for _, r := range revoked {
		if e.seen[string(r.Serial)] = true; r.Already {
			e.AlreadyRevoked++
		} else if e.Revoked = append(e.Revoked, r); r.Profile == ca.NodeProfile {
			identities = append(identities, r.Holder)
		}
		if key := (consumer{r.Cluster, r.CA, r.Profile}); !consumers[key] && len(e.Warnings) < maxWarnings {
			consumers[key] = true
			c, err := e.tx.Cluster(ctx, r.Cluster)
			if problem.CodeOf(err) == problem.NotFound {
				continue
			} else if err != nil {
				return nil, err
			}
			e.warn(consumerWarning(c, r))
		}
	}
	// A node's kube-signer token was made with one of its identities, and lies beside the others. Where the whole
	// service is locked, descent finds it.
	if len(identities) > 0 && e.cluster != nil {
		ended, err := e.tx.RevokeSignerTokens(ctx, "its node's identity was revoked", identities...)
		e.TokenIDs = append(e.TokenIDs, ended...)
		return revoked, err
	}
	return revoked, nil
}

// maxWarnings bounds those about consumers, of which an admin's token could cause some for every cluster.
const maxWarnings = 20

// consumerWarning says in plain words when the certificate's consumer will go on accepting it.
func consumerWarning(c *ca.Cluster, r store.Revoked) string {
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
