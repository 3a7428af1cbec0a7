package registry

import (
	"context"
	"reflect"

	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

// PutProfile defines a custom profile or adjusts a built-in one. It reports whether the profile is new.
func (r *Registry) PutProfile(ctx context.Context, by store.Actor, cluster, name string, spec openapi.ProfileSpec) (profile *openapi.Profile, created bool, err error) {
	err = r.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *store.Cluster) error {
		p, err := policy.NewProfile(&c.Cluster, name, spec)
		if err != nil {
			return err
		}
		if cluster == policy.SystemCluster && (!p.BuiltIn || p.Approval != openapi.ApprovalAuto) {
			return errSystem
		}
		if _, err := c.CA(p.CA); err != nil {
			return problem.New(problem.Invalid, "%v Create the CA first.", err)
		}
		old, err := c.Profile(name)
		profile, created = new(p.Describe()), err != nil
		if !created && reflect.DeepEqual(old, p) {
			return nil
		}
		tx.Record("profile.put", name, "%s", asJSON(spec))
		return tx.SaveProfile(ctx, name, spec)
	})
	return profile, created, err
}

// DeleteProfile removes a custom profile, or resets a built-in one. What it signed stays valid.
func (r *Registry) DeleteProfile(ctx context.Context, by store.Actor, cluster, name string) error {
	return r.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *store.Cluster) error {
		p, err := c.Profile(name)
		if err != nil {
			return err
		}
		tx.Record("profile.delete", name, "was %s", asJSON(p.Describe()))
		return tx.DeleteProfile(ctx, name)
	})
}

// Profile shows a profile.
func (r *Registry) Profile(ctx context.Context, cluster, name string) (*openapi.Profile, error) {
	c, err := r.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	p, err := c.Profile(name)
	if err != nil {
		return nil, err
	}
	return new(p.Describe()), nil
}

// Profiles lists a cluster's profiles, the built-in ones first.
func (r *Registry) Profiles(ctx context.Context, cluster string) (*openapi.ProfileList, error) {
	c, err := r.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return &openapi.ProfileList{Items: store.Map(c.Profiles, (*policy.Profile).Describe)}, nil
}
