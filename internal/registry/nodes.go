package registry

import (
	"context"
	"errors"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/revocation"
	"caserver/internal/store"
)

// A SavedNode is a node after a PUT, with what it has lost by it.
type SavedNode struct {
	*ca.Node
	Lost revocation.Result
}

// PutNode registers a node or replaces its roles and names. It reports whether the node is new.
func (r *Registry) PutNode(ctx context.Context, by ca.Actor, cluster, name string, spec policy.NodeSpec) (saved SavedNode, created bool, err error) {
	if cluster == ca.SystemCluster {
		return saved, false, errSystem
	}
	wanted, err := policy.NewNode(name, spec)
	if err != nil {
		return saved, false, err
	}
	err = r.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *ca.Cluster) error {
		old, err := tx.Node(ctx, c, name)
		if err != nil {
			return err
		}
		if created = old == nil; created {
			saved.Node = wanted
			tx.Record("node.create", name, "%s", wanted.Summary())
			return saveNode(ctx, tx, c, wanted, nil)
		}
		n := new(*old)
		saved.Node, n.Roles, n.DNSNames, n.IPs = n, wanted.Roles, wanted.DNSNames, wanted.IPs
		// Roles that were left out by mistake would take a control plane down.
		if old.IsMember() && len(n.Roles) == 0 {
			return problem.New(problem.Invalid, "node %q is a control-plane or etcd node, and with no roles it would lose its certificates. Give the roles that it keeps, or delete it.", name)
		}
		if !slices.Equal(old.Roles, n.Roles) || !slices.Equal(old.Hosts(), n.Hosts()) {
			tx.Record("node.update", name, "%s", n.Summary())
			if err := saveNode(ctx, tx, c, n, old.DNSNames); err != nil {
				return err
			}
		}
		if err := releaseLostLeases(ctx, tx, old, n); err != nil {
			return err
		}
		lost, err := revocation.Reconcile(ctx, tx, c, n)
		if err != nil {
			return err
		}
		if c.Kind == ca.KindKubernetes && old.Has(ca.ServiceAccountRoles...) && !n.Has(ca.ServiceAccountRoles...) {
			lost.WarnOfServiceAccountKey(c.Name)
		}
		saved.Lost = *lost
		return nil
	})
	return saved, created, err
}

// saveNode stores a node under names that are its own. One that it has in full wins over another node's short form.
func saveNode(ctx context.Context, tx *store.Tx, c *ca.Cluster, n *ca.Node, earlierNames []string) error {
	owners, err := tx.NameOwners(ctx, c, policy.WantedNames(c, n))
	if err != nil {
		return err
	}
	displaced, err := policy.AssignNames(c, n, earlierNames, owners)
	if err != nil {
		return err
	}
	if err := dropShortNames(ctx, tx, c, displaced); err != nil {
		return err
	}
	return tx.SaveNode(ctx, c, n)
}

func dropShortNames(ctx context.Context, tx *store.Tx, c *ca.Cluster, owners []ca.NameOwner) error {
	if err := tx.DropShortNames(ctx, owners); err != nil {
		return err
	}
	return reconcile(ctx, tx, c, store.Map(owners, func(o ca.NameOwner) string { return o.Node })...)
}

// reconcile holds some nodes' certificates to their records as they are now.
func reconcile(ctx context.Context, tx *store.Tx, c *ca.Cluster, names ...string) error {
	for _, name := range names {
		n, err := tx.Node(ctx, c, name)
		if err == nil && n != nil {
			_, err = revocation.Reconcile(ctx, tx, c, n)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// ReconcileOutdated visits the nodes that are marked as outdated. It is for those that neither report nor renew.
func (r *Registry) ReconcileOutdated(ctx context.Context) error {
	outdated, err := r.Store.OutdatedNodes(ctx)
	for cluster, names := range outdated {
		for _, name := range names {
			err = errors.Join(err, r.reconcileNode(ctx, cluster, name))
		}
	}
	return err
}

func (r *Registry) reconcileNode(ctx context.Context, cluster, name string) error {
	return r.Store.Change(ctx, ca.ServiceActor, cluster, func(tx *store.Tx, c *ca.Cluster) error { return reconcile(ctx, tx, c, name) })
}

// changeNode stores a node as edit leaves it.
func (r *Registry) changeNode(ctx context.Context, by ca.Actor, cluster, name string, edit func(*store.Tx, *ca.Cluster, *ca.Node) error) (node *ca.Node, err error) {
	err = r.Store.ChangeNode(ctx, by, cluster, name, func(tx *store.Tx, c *ca.Cluster, n *ca.Node) error {
		if err := edit(tx, c, n); err != nil {
			return err
		}
		node = n
		return tx.SaveNode(ctx, c, n)
	})
	return node, err
}

// ReadmitNode lets a node that was revoked enrol again. Nothing that was revoked comes back.
func (r *Registry) ReadmitNode(ctx context.Context, by ca.Actor, cluster, name string) (*ca.Node, error) {
	return r.changeNode(ctx, by, cluster, name, func(tx *store.Tx, _ *ca.Cluster, n *ca.Node) error {
		if n.Revoked {
			tx.Record("node.readmit", name, "it may enrol again")
		}
		n.Revoked = false
		return nil
	})
}

// A NodeAdmission changes how one node is let in. Its JSON form is what the audit trail shows.
type NodeAdmission struct {
	AllowBootstrap bool       `json:"allow_bootstrap,omitempty"`
	Renewal        ca.Renewal `json:"renewal,omitempty"`
}

// PutNodeAdmission sets how one node renews, or lets a bootstrap token take its name.
func (r *Registry) PutNodeAdmission(ctx context.Context, by ca.Actor, cluster, name string, admission NodeAdmission) (*ca.Node, error) {
	return r.changeNode(ctx, by, cluster, name, func(tx *store.Tx, c *ca.Cluster, n *ca.Node) (err error) {
		if n.Renewal, err = policy.ParseChoice("renewal", admission.Renewal, n.Renewal, ca.RenewalAuto, ca.RenewalManual, ca.RenewalBlocked); err != nil {
			return err
		}
		tx.Record("node.admission", name, "%s", asJSON(admission))
		if n.Renewal == ca.RenewalBlocked {
			if _, err := tx.RevokeSignerTokens(ctx, "its node may no longer renew", name); err != nil {
				return err
			}
		}
		if !admission.AllowBootstrap {
			return nil
		}
		n.BootstrapAllowedAt = tx.Now
		return c.CheckActive(name, n)
	})
}

// Node shows a node with its last report.
func (r *Registry) Node(ctx context.Context, cluster, name string) (ca.ReportedNode, error) {
	c, err := r.Store.Cluster(ctx, cluster)
	if err != nil {
		return ca.ReportedNode{}, err
	}
	return r.Store.ReportedNode(ctx, c, name)
}

// A NodeFilter narrows a list of nodes.
type NodeFilter = store.NodeFilter

// Nodes lists those of a cluster's nodes that match.
func (r *Registry) Nodes(ctx context.Context, cluster string, f NodeFilter, page ca.Page) (list ca.List[ca.ReportedNode], err error) {
	c, err := r.Store.Cluster(ctx, cluster)
	if err == nil {
		list.Items, list.NextCursor, err = r.Store.FindNodes(ctx, c, f, page)
	}
	return list, err
}
