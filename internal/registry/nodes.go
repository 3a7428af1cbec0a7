package registry

import (
	"context"
	"slices"

	"caserver/internal/policy"
	"caserver/internal/store"
	"caserver/openapi"
)

// PutNode registers a node or replaces its roles and names. It reports whether the node is new.
func (r *Registry) PutNode(ctx context.Context, by store.Actor, cluster, name string, spec openapi.NodeSpec) (node *openapi.Node, created bool, err error) {
	if cluster == policy.SystemCluster {
		return nil, false, errSystem
	}
	wanted, err := policy.NewNode(name, spec)
	if err != nil {
		return nil, false, err
	}
	err = r.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *store.Cluster) error {
		old, err := tx.Node(ctx, c, name)
		if err != nil {
			return err
		}
		n, action := &store.Node{Renewal: openapi.RenewalAuto}, "node.create"
		if created = old == nil; !created {
			n, action = new(*old), "node.update"
		}
		if created || !slices.Equal(old.Roles, wanted.Roles) || !slices.Equal(old.Claims(), wanted.Claims()) {
			n.Node = wanted
			if err := tx.SaveNode(ctx, c, n); err != nil {
				return err
			}
			tx.Record(action, name, "%s", n.Summary())
		}
		if !created && old.Has(openapi.ControlPlane) && !n.Has(openapi.ControlPlane) {
			if err := tx.DeleteSignerTokens(ctx, name); err != nil {
				return err
			}
		}
		node = new(describeNode(store.ReportedNode{Node: n}))
		return nil
	})
	return node, created, err
}

// changeNode stores a node as edit leaves it.
func (r *Registry) changeNode(ctx context.Context, by store.Actor, cluster, name string, edit func(*store.Tx, *store.Cluster, *store.Node) error) (node *openapi.Node, err error) {
	err = r.Store.ChangeNode(ctx, by, cluster, name, func(tx *store.Tx, c *store.Cluster, n *store.Node) error {
		if err := edit(tx, c, n); err != nil {
			return err
		}
		err := tx.SaveNode(ctx, c, n)
		node = new(describeNode(store.ReportedNode{Node: n}))
		return err
	})
	return node, err
}

// ReadmitNode lets a node that was cut off enrol again. Nothing that was revoked comes back.
func (r *Registry) ReadmitNode(ctx context.Context, by store.Actor, cluster, name string) (*openapi.Node, error) {
	return r.changeNode(ctx, by, cluster, name, func(tx *store.Tx, _ *store.Cluster, n *store.Node) error {
		if n.CutOff {
			tx.Record("node.readmit", name, "it may enrol again")
		}
		n.CutOff = false
		return nil
	})
}

// PutNodeAdmission sets how one node renews, or lets a bootstrap token take its name.
func (r *Registry) PutNodeAdmission(ctx context.Context, by store.Actor, cluster, name string, admission openapi.NodeAdmission) (*openapi.Node, error) {
	return r.changeNode(ctx, by, cluster, name, func(tx *store.Tx, c *store.Cluster, n *store.Node) (err error) {
		if n.Renewal, err = policy.ParseChoice("renewal", admission.Renewal, n.Renewal, openapi.RenewalAuto, openapi.RenewalManual, openapi.RenewalBlocked); err != nil {
			return err
		}
		tx.Record("node.admission", name, "%s", asJSON(admission))
		if n.Renewal == openapi.RenewalBlocked {
			if err := tx.DeleteSignerTokens(ctx, name); err != nil {
				return err
			}
		}
		if !admission.AllowBootstrap {
			return nil
		}
		n.BootstrapAllowedAt = tx.Now
		return store.CheckAdmitted(c, name, n)
	})
}

// Node shows a node with its last report.
func (r *Registry) Node(ctx context.Context, cluster, name string) (*openapi.Node, error) {
	c, err := r.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	n, err := r.Store.ReportedNode(ctx, c, name)
	if err != nil {
		return nil, err
	}
	return new(describeNode(n)), nil
}

// Nodes lists a cluster's nodes.
func (r *Registry) Nodes(ctx context.Context, cluster string, params openapi.ListNodesParams) (*openapi.NodeList, error) {
	return r.FindNodes(ctx, cluster, store.NodeFilter{}, params)
}

// FindNodes lists those of a cluster's nodes that match.
func (r *Registry) FindNodes(ctx context.Context, cluster string, f store.NodeFilter, params openapi.ListNodesParams) (*openapi.NodeList, error) {
	c, err := r.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	nodes, cursor, err := r.Store.FindNodes(ctx, c, f, store.Page{Limit: params.Limit, Cursor: params.Cursor})
	return &openapi.NodeList{Items: store.Map(nodes, describeNode), NextCursor: cursor}, err
}

func describeNode(n store.ReportedNode) openapi.Node {
	return openapi.Node{
		Name: n.Name, Roles: append([]string{}, n.Roles...), DNSNames: n.DNSNames, ShortNames: n.ShortNames, IPs: policy.Texts(n.IPs),
		Renewal: n.Renewal, CutOff: n.CutOff, Imported: n.Imported, CreatedAt: n.CreatedAt, Report: n.Report, ReportedAt: n.ReportedAt,
	}
}
