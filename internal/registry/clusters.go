// Package registry keeps what the service is told about clusters, nodes and profiles, and tells nodes what to hold.
package registry

import (
	"cmp"
	"context"
	"encoding/json"
	"reflect"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"caserver/internal/access"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
	"caserver/openapi"
)

// Registry is safe for concurrent use.
type Registry struct {
	Store  *store.Store
	Signer *signer.Signer
	// OwnHTTPS says that the service's HTTPS certificate comes from the system cluster, so that nodes must follow its CA.
	OwnHTTPS bool

	agents atomic.Int64
}

var errSystem = problem.New(problem.Invalid, "cluster %q is the service's own; only its CA can be rotated. Choose another name.", policy.SystemCluster)

// Initialise gives an empty database the system cluster and a first admin token. Keep gets the token before the
// commit, so that no crash leaves a service that nobody can enter.
func (r *Registry) Initialise(ctx context.Context, keep func(adminToken string) error) error {
	system, err := policy.NewCluster(policy.SystemCluster, openapi.ClusterSpec{Kind: openapi.ClusterKindGeneric})
	if err != nil {
		return err
	}
	keys, err := generateKeys(system, nil)
	if err != nil {
		return err
	}
	return r.Store.ChangeService(ctx, store.Service, func(tx *store.Tx) error {
		if _, err := tx.Cluster(ctx, system.Name); problem.CodeOf(err) != problem.NotFound {
			return err
		}
		token, err := access.MintAdmin(ctx, tx, "first start")
		if err != nil {
			return err
		}
		if _, err := r.create(ctx, tx, system, keys); err != nil {
			return err
		}
		return keep(token)
	})
}

// generateKeys adds to the given authorities a key for each other one that the cluster needs.
func generateKeys(c policy.Cluster, given map[string]signer.Authority) ([]signer.Authority, error) {
	names := c.CANames()
	authorities := make([]signer.Authority, len(names))
	var work errgroup.Group
	for i, name := range names {
		var found bool
		if authorities[i], found = given[name]; found {
			continue
		}
		keyType := c.KeyType
		if name == policy.ServiceAccount {
			keyType = policy.ServiceAccountKeyType
		}
		work.Go(func() (err error) {
			authorities[i].Key, err = signer.GenerateKey(keyType)
			return err
		})
	}
	return authorities, work.Wait()
}

// create stores a cluster with the first generation of each of its CAs, which are in the order of CANames.
func (r *Registry) create(ctx context.Context, tx *store.Tx, c policy.Cluster, authorities []signer.Authority) (*store.Cluster, error) {
	if err := tx.CreateCluster(ctx, c); err != nil {
		return nil, err
	}
	for i, name := range c.CANames() {
		g := &store.Generation{Cluster: c.Name, CA: name, Number: 1, State: openapi.GenerationStateActive}
		if err := r.Signer.Equip(ctx, tx, g, authorities[i]); err != nil {
			return nil, err
		}
		if err := tx.AddGeneration(ctx, g); err != nil {
			return nil, err
		}
	}
	tx.Record("cluster.create", c.Name, "%s", asJSON(c))
	return tx.Cluster(ctx, c.Name)
}

// asJSON writes settings for the audit trail.
func asJSON(settings any) string {
	text, _ := json.Marshal(settings)
	return string(text)
}

// PutCluster creates a cluster or changes its names. It reports whether it created one.
func (r *Registry) PutCluster(ctx context.Context, by store.Actor, name string, spec openapi.ClusterSpec) (cluster *openapi.Cluster, created bool, err error) {
	if name == policy.SystemCluster {
		return nil, false, errSystem
	}
	existing, err := r.Store.Cluster(ctx, name)
	if problem.CodeOf(err) == problem.NotFound {
		if cluster, err = r.createCluster(ctx, by, name, spec); cluster != nil || err != nil {
			return cluster, true, err
		}
	} else if err != nil {
		return nil, false, err
	} else {
		spec.Kind = cmp.Or(spec.Kind, existing.Kind)
	}
	wanted, err := policy.NewCluster(name, spec)
	if err != nil {
		return nil, false, err
	}
	cluster, err = r.changeCluster(ctx, by, name, "cluster.update", func(tx *store.Tx, c *store.Cluster, next *policy.Cluster) error {
		switch {
		case wanted.Kind != c.Kind:
			return problem.New(problem.Conflict, "cluster %q is of kind %s, which cannot change. Create another cluster.", name, c.Kind)
		case spec.KeyType != "" && wanted.KeyType != c.KeyType:
			return problem.New(problem.Conflict, "cluster %q was made with key type %s, and PUT never replaces a key. Leave key_type out, and rotate each CA to the new type.", name, c.KeyType)
		}
		next.Endpoint, next.ServiceCIDRs, next.DNSDomain, next.ExtraNames = wanted.Endpoint, wanted.ServiceCIDRs, wanted.DNSDomain, wanted.ExtraNames
		return tx.ReserveNames(ctx, c, next.APIServerNames())
	})
	return cluster, false, err
}

// createCluster returns nil if someone else has created the cluster meanwhile.
func (r *Registry) createCluster(ctx context.Context, by store.Actor, name string, spec openapi.ClusterSpec) (cluster *openapi.Cluster, err error) {
	wanted, err := policy.NewCluster(name, spec)
	if err != nil {
		return nil, err
	}
	keys, err := generateKeys(wanted, nil)
	if err != nil {
		return nil, err
	}
	err = r.Store.ChangeService(ctx, by, func(tx *store.Tx) error {
		if _, err := tx.Cluster(ctx, name); problem.CodeOf(err) != problem.NotFound {
			return err
		}
		c, err := r.create(ctx, tx, wanted, keys)
		if err == nil {
			cluster = new(describeCluster(c))
		}
		return err
	})
	if err == nil {
		// This puts the bundles in memory, for the case that the database goes away.
		r.Store.Cluster(ctx, name)
	}
	return cluster, err
}

// changeCluster lets edit change a copy of the cluster's record, and stores it if it differs.
func (r *Registry) changeCluster(ctx context.Context, by store.Actor, name, action string, edit func(*store.Tx, *store.Cluster, *policy.Cluster) error) (cluster *openapi.Cluster, err error) {
	err = r.Store.Change(ctx, by, name, func(tx *store.Tx, c *store.Cluster) error {
		next := *c
		if err := edit(tx, c, &next.Cluster); err != nil {
			return err
		}
		if cluster = new(describeCluster(&next)); reflect.DeepEqual(next.Cluster, c.Cluster) {
			return nil
		}
		tx.Record(action, name, "%s", asJSON(next.Cluster))
		return tx.UpdateCluster(ctx, next.Cluster)
	})
	return cluster, err
}

// PutAdmission sets which requests wait for approval.
func (r *Registry) PutAdmission(ctx context.Context, by store.Actor, name string, change openapi.AdmissionChange) (*openapi.Cluster, error) {
	return r.changeCluster(ctx, by, name, "cluster.admission", func(_ *store.Tx, _ *store.Cluster, next *policy.Cluster) error { return next.Admit(change) })
}

// Cluster shows a cluster.
func (r *Registry) Cluster(ctx context.Context, name string) (*openapi.Cluster, error) {
	c, err := r.Store.Cluster(ctx, name)
	if err != nil {
		return nil, err
	}
	return new(describeCluster(c)), nil
}

// Clusters lists the clusters that the caller sees.
func (r *Registry) Clusters(ctx context.Context, caller *access.Caller, params openapi.ListClustersParams) (*openapi.ClusterList, error) {
	clusters, cursor, err := r.Store.Clusters(ctx, caller.ClusterID, store.Page{Limit: params.Limit, Cursor: params.Cursor})
	return &openapi.ClusterList{Items: store.Map(clusters, describeCluster), NextCursor: cursor}, err
}

// DeleteCluster destroys a cluster's keys.
func (r *Registry) DeleteCluster(ctx context.Context, by store.Actor, name, confirm string) error {
	if name == policy.SystemCluster {
		return errSystem
	}
	return r.Store.Change(ctx, by, name, func(tx *store.Tx, _ *store.Cluster) error {
		if confirmed, _ := policy.ParseLabel("cluster", confirm); confirmed != name {
			return problem.New(problem.Invalid, "deleting destroys the cluster's CA keys for good. If that is meant, add confirm=%s", name)
		}
		tx.Record("cluster.delete", name, "its keys are destroyed")
		return tx.DeleteCluster(ctx)
	})
}

func describeCluster(c *store.Cluster) openapi.Cluster {
	return openapi.Cluster{
		Name: c.Name, Kind: c.Kind, Endpoint: c.Endpoint, ServiceCIDRs: policy.Texts(c.ServiceCIDRs), DNSDomain: c.DNSDomain,
		ExtraNames: c.ExtraNames, KeyType: c.KeyType, APIServerNames: c.APIServerNames(), Admission: c.Admission,
		CAs: store.Map(c.CAs, func(ca *store.CA) string { return ca.Name }), NodesUnconfirmed: c.NodesUnconfirmed, CreatedAt: c.CreatedAt,
	}
}
