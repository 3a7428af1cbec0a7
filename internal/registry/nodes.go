package registry

import (
	"context"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/policy"
	"caserver/internal/store"
)

// PutNode registers a node or replaces its roles and names. It reports whether the node is new.
func (r *Registry) PutNode(ctx context.Context, by ca.Actor, cluster, name string, spec policy.NodeSpec) (node *ca.Node, created bool, err error) {
	if cluster == ca.SystemCluster {
		return nil, false, errSystem
	}
	wanted, err := policy.NewNode(name, spec)
	if err != nil {
		return nil, false, err
	}
	err = r.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *ca.Cluster) error {
		old, err := tx.Node(ctx, c, name)
		if err != nil {
			return err
		}
		n, action := wanted, "node.create"
		if created = old == nil; !created {
			n, action = new(*old), "node.update"
		}
		if created || !slices.Equal(old.Roles, wanted.Roles) || !slices.Equal(old.Hosts(), wanted.Hosts()) {
			n.Roles, n.DNSNames, n.IPs = wanted.Roles, wanted.DNSNames, wanted.IPs
			if err := saveNode(ctx, tx, c, n); err != nil {
				return err
			}
			tx.Record(action, name, "%s", n.Summary())
		}
		if !created && old.Has(ca.ControlPlane) && !n.Has(ca.ControlPlane) {
			if err := tx.DeleteSignerTokens(ctx, name); err != nil {
				return err
			}
		}
		node = n
		return nil
	})
	return node, created, err
}

// saveNode stores a node under names that are its own. One that it has in full wins over another node's short form.
func saveNode(ctx context.Context, tx *store.Tx, c *ca.Cluster, n *ca.Node) error {
	owners, err := tx.NameOwners(ctx, c, policy.WantedNames(c, n))
	if err != nil {
		return err
	}
	displaced, err := policy.AssignNames(c, n, owners)
	if err != nil {
		return err
	}
	if err := tx.DropShortNames(ctx, displaced); err != nil {
		return err
	}
	return tx.SaveNode(ctx, c, n)
}

// changeNode stores a node as edit leaves it.
func (r *Registry) changeNode(ctx context.Context, by ca.Actor, cluster, name string, edit func(*store.Tx, *ca.Cluster, *ca.Node) error) (node *ca.Node, err error) {
	err = r.Store.ChangeNode(ctx, by, cluster, name, func(tx *store.Tx, c *ca.Cluster, n *ca.Node) error {
		if err := edit(tx, c, n); err != nil {
			return err
		}
		node = n
		return saveNode(ctx, tx, c, n)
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
			if err := tx.DeleteSignerTokens(ctx, name); err != nil {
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
