package revocation

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// Node revokes a node: its certificates and tokens end, and it gets no more until it is readmitted.
func (s *Service) Node(ctx context.Context, by ca.Actor, cluster, node string, o Options) (*Result, error) {
	return s.change(ctx, by, cluster, o, func(e *ending, reason pki.Reason) error {
		n, err := e.findNode(ctx, node)
		if err != nil {
			return err
		}
		return e.node(ctx, n, "node.revoke", reason)
	})
}

// DeleteNode revokes a node and forgets it. For a control-plane or etcd node that is in use, confirm must be its name.
func (s *Service) DeleteNode(ctx context.Context, by ca.Actor, cluster, node, confirm string) (*Result, error) {
	return s.change(ctx, by, cluster, Options{}, func(e *ending, _ pki.Reason) error {
		n, err := e.findNode(ctx, node)
		if err != nil {
			return err
		}
		holdings, err := e.tx.Holdings(ctx, e.cluster, n.Name)
		if err != nil {
			return err
		}
		inUse := !n.Revoked && (holdings.Valid || n.Imported)
		if confirmed, _ := policy.ParseNodeName(confirm); confirmed != n.Name && n.IsMember() && inUse {
			return problem.New(problem.NeedsAcknowledgement, "node %q is in use as a control-plane or etcd node, and deleting it revokes its certificates. Take it out of Kubernetes and etcd first, and then add confirm=%s", n.Name, n.Name)
		}
		if err := e.node(ctx, n, "node.delete", pki.CessationOfOperation); err != nil {
			return err
		}
		return e.tx.DeleteNode(ctx, e.cluster, n)
	})
}

func (e *ending) findNode(ctx context.Context, name string) (*ca.Node, error) {
	n, err := e.tx.Node(ctx, e.cluster, name)
	if err == nil && n == nil {
		err = e.cluster.NoNode(name)
	}
	return n, err
}

func (e *ending) node(ctx context.Context, n *ca.Node, action string, reason pki.Reason) error {
	serials, err := e.tx.RevokeNode(ctx, e.cluster, n)
	if err != nil {
		return err
	}
	tokens, err := e.tx.NodeTokens(ctx, "", n.Name)
	if err != nil {
		return err
	}
	if err := e.tokens(ctx, tokens, "its node was revoked"); err != nil {
		return err
	}
	if reason == pki.KeyCompromise {
		err = e.selected(ctx, serials, reason)
	} else {
		_, err = e.certificates(ctx, serials, reason, "")
	}
	e.tx.Record(action, n.Name, "%d certificates and %d tokens revoked", len(e.Revoked), len(e.TokenIDs))
	if e.cluster.Kind == ca.KindKubernetes && n.Has(ca.ServiceAccountRoles...) {
		e.warn(serviceAccountWarning(e.cluster.Name))
	}
	return err
}

// EndEarlierIdentities is for a node that has just enrolled again. It revokes the node's other identities, and the
// kubelet certificates that were obtained with them or with its earlier tokens, since those too would renew themselves.
func EndEarlierIdentities(ctx context.Context, tx *store.Tx, c *ca.Cluster, identity *ca.Certificate) error {
	serials, err := tx.SerialsOfHolder(ctx, identity.Holder, ca.NodeProfile)
	if err != nil {
		return err
	}
	earlier := slices.DeleteFunc(serials, func(serial pki.Serial) bool { return bytes.Equal(serial, identity.Serial) })
	tokens, err := tx.OtherEnrolmentTokens(ctx, identity.NodeID, identity.By.Name)
	if err != nil {
		return err
	}
	found, err := tx.Descendants(ctx, tokens, earlier)
	if err != nil {
		return err
	}
	var credentials []pki.Serial
	for _, d := range found.Certificates {
		if d.Holder == identity.Holder && ca.IsCredential(d.Profile) && !bytes.Equal(d.Serial, identity.Serial) {
			credentials = append(credentials, d.Serial)
		}
	}
	const cause = "its node enrolled again"
	if _, err := newEnding(tx, c).certificates(ctx, credentials, pki.Superseded, cause); err != nil {
		return err
	}
	_, err = tx.RevokeSignerTokens(ctx, cause, identity.Holder)
	return err
}

// Reconcile revokes what a node holds and its record no longer grants: for a role at once, and for a name once the
// node uses a certificate without it. Until then the node is marked as outdated, and each of its reports and new
// certificates brings it here again.
func Reconcile(ctx context.Context, tx *store.Tx, c *ca.Cluster, n *ca.Node) (*Result, error) {
	held, err := tx.HeldBy(ctx, c, n)
	if err != nil {
		return nil, err
	}
	var lostRole, lostName []pki.Serial
	waiting, replaced := map[string][]pki.Serial{}, map[string]bool{}
	for _, h := range held {
		switch policy.StillGranted(c, n, h.Profile, h.Names) {
		case policy.RoleLost:
			lostRole = append(lostRole, h.Serial)
		case policy.NameLost:
			waiting[h.Profile] = append(waiting[h.Profile], h.Serial)
		default:
			replaced[h.Profile] = replaced[h.Profile] || h.InUse
		}
	}
	for profile, serials := range waiting {
		if replaced[profile] {
			lostName = append(lostName, serials...)
			delete(waiting, profile)
		}
	}

	e := newEnding(tx, c)
	if _, err := e.certificates(ctx, lostRole, pki.PrivilegeWithdrawn, "its node lost the role"); err != nil {
		return nil, err
	}
	if _, err := e.certificates(ctx, lostName, pki.AffiliationChanged, "its node lost a name"); err != nil {
		return nil, err
	}
	if !n.Has(ca.ControlPlane) {
		if e.TokenIDs, err = tx.RevokeSignerTokens(ctx, "its node lost the role", n.Name); err != nil {
			return nil, err
		}
	}
	if len(waiting) > 0 {
		e.warn(fmt.Sprintf("The node's certificates for %s have a name that it has lost. Each is revoked once its replacement is in use. To end them now: caserver revoke --holder %s --cluster %s --profile PROFILE",
			problem.List(slices.Sorted(maps.Keys(waiting))), n.Name, c.Name))
	}
	return &e.Result, tx.SetOutdated(ctx, n, len(waiting) > 0)
}

// WarnOfServiceAccountKey adds the warning for a node that had the key, and no longer should.
func (r *Result) WarnOfServiceAccountKey(cluster string) {
	r.Warnings = append(r.Warnings, serviceAccountWarning(cluster))
}
