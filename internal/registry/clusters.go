// Package registry keeps what the service is told about clusters, nodes and profiles, and tells nodes what to hold.
package registry

import (
	"cmp"
	"context"
	"encoding/json"
	"reflect"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// Registry is safe for concurrent use.
type Registry struct {
	Authenticator *access.Authenticator
	Store         *store.Store
	Signer        *signer.Signer
	// OwnHTTPS says that the service's HTTPS certificate comes from the system cluster, so that nodes must follow its CA.
	OwnHTTPS bool

	agents atomic.Int64
}

var errSystem = problem.New(problem.Invalid, "cluster %q is the service's own; only its CA can be rotated. Choose another name.", ca.SystemCluster)

// Initialise gives an empty database the system cluster and a first admin token. Keep gets the token before the
// commit, so that no crash leaves a service that nobody can enter.
func (r *Registry) Initialise(ctx context.Context, keep func(adminToken string) error) error {
	system, err := policy.NewCluster(ca.SystemCluster, policy.ClusterSpec{Kind: ca.KindGeneric})
	if err != nil {
		return err
	}
	cas, err := r.newCAs(system, nil)
	if err != nil {
		return err
	}
	return r.Store.ChangeService(ctx, ca.ServiceActor, func(tx *store.Tx) error {
		if _, err := tx.Cluster(ctx, system.Name); problem.CodeOf(err) != problem.NotFound {
			return err
		}
		token, err := access.CreateAdminToken(ctx, tx, "first start")
		if err != nil {
			return err
		}
		if _, err := r.create(ctx, tx, system, cas); err != nil {
			return err
		}
		return keep(token)
	})
}

// A newCA is the first generation of one of a new cluster's CAs, with its key.
type newCA struct {
	*ca.Generation
	key signer.Key
}

// newCAs makes all that a cluster comes with, from the given material or else a new key. That takes a while, so it
// comes before the lock.
func (r *Registry) newCAs(c *ca.Cluster, given map[string]signer.Material) ([]newCA, error) {
	names := c.CANames()
	cas := make([]newCA, len(names))
	var work errgroup.Group
	for i, name := range names {
		work.Go(func() (err error) {
			material, found := given[name]
			keyType := c.KeyType
			if name == ca.ServiceAccount {
				keyType = ca.ServiceAccountKeyType
			}
			if !found {
				if material.Key, err = signer.GenerateKey(keyType); err != nil {
					return err
				}
			}
			cas[i] = newCA{&ca.Generation{Cluster: c.Name, CA: name, Number: 1, State: ca.GenerationActive}, material.Key}
			return signer.InitGeneration(cas[i].Generation, material, r.Store.Now())
		})
	}
	return cas, work.Wait()
}

// create stores a cluster with its CAs.
func (r *Registry) create(ctx context.Context, tx *store.Tx, c *ca.Cluster, cas []newCA) (*ca.Cluster, error) {
	masterKeys, err := tx.MasterKeyIDs(ctx)
	if err != nil {
		return nil, err
	}
	if err := tx.CreateCluster(ctx, c.Name, c.ClusterSettings); err != nil {
		return nil, err
	}
	for _, one := range cas {
		if err := r.Signer.Seal(one.Generation, one.key, masterKeys); err != nil {
			return nil, err
		}
		if err := tx.AddGeneration(ctx, one.Generation); err != nil {
			return nil, err
		}
		// The first keys of an empty database must all be under one master key, though its file be edited meanwhile.
		masterKeys = []string{one.MasterKeyID}
	}
	tx.Record("cluster.create", c.Name, "%s", asJSON(c.ClusterSettings))
	return tx.Cluster(ctx, c.Name)
}

// asJSON writes settings for the audit trail.
func asJSON(settings any) string {
	text, _ := json.Marshal(settings)
	return string(text)
}

// PutCluster creates a cluster or changes its names. It reports whether it created one.
func (r *Registry) PutCluster(ctx context.Context, by ca.Actor, name string, spec policy.ClusterSpec) (cluster *ca.Cluster, created bool, err error) {
	if name == ca.SystemCluster {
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
	cluster, err = r.changeCluster(ctx, by, name, "cluster.update", func(tx *store.Tx, c *ca.Cluster) error {
		switch {
		case wanted.Kind != c.Kind:
			return problem.New(problem.Conflict, "cluster %q is of kind %s, which cannot change. Create another cluster.", name, c.Kind)
		case spec.KeyType != "" && wanted.KeyType != c.KeyType:
			return problem.New(problem.Conflict, "cluster %q was made with key type %s, and PUT never replaces a key. Leave key_type out, and rotate each CA to the new type.", name, c.KeyType)
		}
		before := policy.APIServerNames(c)
		c.Endpoint, c.ServiceCIDRs, c.DNSDomain, c.ExtraNames = wanted.Endpoint, wanted.ServiceCIDRs, wanted.DNSDomain, wanted.ExtraNames
		owners, err := tx.NameOwners(ctx, c, policy.APIServerNames(c))
		if err != nil {
			return err
		}
		displaced, err := policy.ReserveAPIServerNames(owners)
		if err != nil {
			return err
		}
		if err := dropShortNames(ctx, tx, c, displaced); err != nil || slices.Equal(before, policy.APIServerNames(c)) {
			return err
		}
		return reconcile(ctx, tx, c, store.Map(c.Members, func(n *ca.Node) string { return n.Name })...)
	})
	return cluster, false, err
}

// createCluster returns nil if someone else has created the cluster meanwhile.
func (r *Registry) createCluster(ctx context.Context, by ca.Actor, name string, spec policy.ClusterSpec) (cluster *ca.Cluster, err error) {
	wanted, err := policy.NewCluster(name, spec)
	if err != nil {
		return nil, err
	}
	cas, err := r.newCAs(wanted, nil)
	if err != nil {
		return nil, err
	}
	err = r.Store.ChangeService(ctx, by, func(tx *store.Tx) error {
		if _, err := tx.Cluster(ctx, name); problem.CodeOf(err) != problem.NotFound {
			return err
		}
		cluster, err = r.create(ctx, tx, wanted, cas)
		return err
	})
	if err == nil {
		// This puts the bundles in memory, for the case that the database goes down.
		r.Store.Cluster(ctx, name)
	}
	return cluster, err
}

// changeCluster lets edit change the settings of a copy of the cluster, and stores them if they differ.
func (r *Registry) changeCluster(ctx context.Context, by ca.Actor, name, action string, edit func(*store.Tx, *ca.Cluster) error) (next *ca.Cluster, err error) {
	err = r.Store.Change(ctx, by, name, func(tx *store.Tx, c *ca.Cluster) error {
		next = new(*c)
		if err := edit(tx, next); err != nil || reflect.DeepEqual(next.ClusterSettings, c.ClusterSettings) {
			return err
		}
		tx.Record(action, name, "%s", asJSON(next.ClusterSettings))
		return tx.UpdateCluster(ctx, next.ClusterSettings)
	})
	return next, err
}

// PutAdmission sets which requests wait for approval.
func (r *Registry) PutAdmission(ctx context.Context, by ca.Actor, name string, change policy.AdmissionChange) (*ca.Cluster, error) {
	return r.changeCluster(ctx, by, name, "cluster.admission", func(_ *store.Tx, c *ca.Cluster) error { return change.Apply(&c.Admission) })
}

// Cluster shows a cluster.
func (r *Registry) Cluster(ctx context.Context, name string) (*ca.Cluster, error) {
	return r.Store.Cluster(ctx, name)
}

// Clusters lists the clusters that the caller sees.
func (r *Registry) Clusters(ctx context.Context, caller *access.Caller, page ca.Page) (list ca.List[*ca.Cluster], err error) {
	list.Items, list.NextCursor, err = r.Store.Clusters(ctx, caller.ClusterID, page)
	return list, err
}

// DeleteCluster destroys a cluster's keys.
func (r *Registry) DeleteCluster(ctx context.Context, by ca.Actor, name, confirm string) error {
	if name == ca.SystemCluster {
		return errSystem
	}
	return r.Store.Change(ctx, by, name, func(tx *store.Tx, _ *ca.Cluster) error {
		if confirmed, _ := policy.ParseLabel("cluster", confirm); confirmed != name {
			return problem.New(problem.Invalid, "deleting destroys the cluster's CA keys for good. If that is meant, add confirm=%s", name)
		}
		tx.Record("cluster.delete", name, "its keys are destroyed")
		return tx.DeleteCluster(ctx)
	})
}
