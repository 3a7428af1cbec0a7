package registry

import (
	"context"
	"reflect"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/duration"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// PutProfile defines a custom profile or adjusts a built-in one. It reports whether the profile is new.
func (r *Registry) PutProfile(ctx context.Context, by ca.Actor, cluster, name string, spec policy.ProfileSpec) (profile *ca.Profile, created bool, err error) {
	err = r.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *ca.Cluster) error {
		settings, err := policy.NewProfile(c, name, spec)
		if err != nil {
			return err
		}
		p := c.NewProfile(name, settings)
		if cluster == ca.SystemCluster && (!p.BuiltIn || p.Approval != ca.ApprovalAuto) {
			return errSystem
		}
		if _, err := c.CA(p.CA); err != nil {
			return problem.New(problem.Invalid, "%v Create the CA first.", err)
		}
		old, err := c.Profile(name)
		profile, created = p, err != nil
		if !created && reflect.DeepEqual(old, p) {
			return nil
		}
		tx.Record("profile.put", name, "%s", summarise(p))
		if err := tx.SaveProfile(ctx, name, settings); err != nil || created || !p.ForNodes() || slices.Equal(old.Roles, p.Roles) {
			return err
		}
		// A role that leaves the profile is the same to its nodes as losing the role.
		holders, err := tx.HoldersWithoutRole(ctx, name, p.Roles)
		if err != nil {
			return err
		}
		if c, err = tx.Cluster(ctx, cluster); err != nil {
			return err
		}
		return reconcile(ctx, tx, c, holders...)
	})
	return profile, created, err
}

// DeleteProfile removes a custom profile, or resets a built-in one. What it signed stays valid.
func (r *Registry) DeleteProfile(ctx context.Context, by ca.Actor, cluster, name string) error {
	return r.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *ca.Cluster) error {
		p, err := c.Profile(name)
		if err != nil {
			return err
		}
		tx.Record("profile.delete", name, "was %s", summarise(p))
		if err := tx.DeleteProfile(ctx, name); err != nil || p.BuiltIn {
			return err
		}
		// A later profile of this name may be under another CA, and nobody was given that.
		emptied, err := tx.ForgetProfile(ctx, name)
		if err == nil {
			_, err = tx.RevokeTokens(ctx, emptied, "its last profile was deleted")
		}
		return err
	})
}

// Profile shows a profile.
func (r *Registry) Profile(ctx context.Context, cluster, name string) (*ca.Profile, error) {
	c, err := r.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return c.Profile(name)
}

// Profiles lists a cluster's profiles, the built-in ones first.
func (r *Registry) Profiles(ctx context.Context, cluster string) ([]*ca.Profile, error) {
	c, err := r.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return c.Profiles, nil
}

// summarise writes a profile for the audit trail, in the fields that put it back.
func summarise(p *ca.Profile) string {
	fields := map[string]any{"ca": p.CA, "usages": p.Usages, "approval": p.Approval, "ttl": duration.Format(p.TTL), "max_ttl": duration.Format(p.MaxTTL)}
	switch {
	case p.ForNodes():
		fields["roles"] = p.Roles
	case p.BuiltIn:
		fields["allow"] = ca.Allow{Organizations: p.Allow.Organizations}
	default:
		fields["allow"], fields["wildcards"] = p.Allow, p.Wildcards
	}
	return asJSON(fields)
}
