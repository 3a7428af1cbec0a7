package rotation

import (
	"context"
	"errors"
	"slices"
	"time"

	"caserver/internal/ca"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// Proceed takes every automatic step that the evidence allows. Of several replicas one does so in each period.
func (s *Service) Proceed(ctx context.Context, period time.Duration) error {
	clusters, err := s.Store.RotatingClusters(ctx)
	if err != nil || len(clusters) == 0 {
		return err
	}
	if mine, err := s.Store.LeaseJob(ctx, "rotation", period); !mine {
		return err
	}
	var failures []error
	for _, c := range clusters {
		for _, authority := range c.CAs {
			if group := groupOf(c, authority); len(group) == 0 || group[0] != authority {
				continue
			}
			// The first look is without the lock, which signing needs.
			ready, err := s.ready(ctx, &s.Store.Reader, c, authority)
			if len(ready) > 0 {
				err = s.proceed(ctx, c.Name, authority.Name)
			}
			if !problem.IsRefusal(err) {
				failures = append(failures, err)
			}
		}
	}
	return errors.Join(failures...)
}

// groupOf lists the CAs that step together with one, itself included, and whose rotations have not ended.
func groupOf(c *ca.Cluster, authority *ca.CA) []*ca.CA {
	if !authority.Rotation.Running() {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(c.CAs), func(other *ca.CA) bool {
		r := other.Rotation
		together := r.Running() && r.Together && authority.Rotation.Together && r.StartedAt.Equal(authority.Rotation.StartedAt)
		return other != authority && !together
	})
}

// ready lists the CAs of a group that take a step now. None does while any is blocked, so that each phase reaches
// a node as one change, and costs it one restart.
func (s *Service) ready(ctx context.Context, r *store.Reader, c *ca.Cluster, authority *ca.CA) ([]*ca.CA, error) {
	group := groupOf(c, authority)
	var ready []*ca.CA
	// Where an operator has advanced some by hand, the others catch up first.
	for _, phase := range []ca.Phase{ca.PhaseStaged, ca.PhaseActive, ca.PhaseRetired} {
		ready = slices.DeleteFunc(slices.Clone(group), func(authority *ca.CA) bool {
			return authority.Rotation.Phase != phase || evaluation{authority: authority, system: c.Name == ca.SystemCluster}.manual()
		})
		if len(ready) == 0 {
			continue
		}
		for _, authority := range group {
			if authority.Rotation.Phase != phase {
				continue
			}
			if e, err := s.evaluate(ctx, r, c, authority); err != nil || e.progress().blocked > 0 {
				return nil, err
			}
		}
		break
	}
	return ready, nil
}

func (s *Service) proceed(ctx context.Context, cluster, name string) error {
	return s.Store.Change(ctx, ca.ServiceActor, cluster, func(tx *store.Tx, c *ca.Cluster) error {
		authority, err := c.CA(name)
		if err != nil {
			return err
		}
		ready, err := s.ready(ctx, &tx.Reader, c, authority)
		if err != nil {
			return err
		}
		for _, authority := range ready {
			if err := takeStep(ctx, tx, authority, progress{}); err != nil {
				return err
			}
		}
		return nil
	})
}
