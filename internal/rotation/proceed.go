package rotation

import (
	"context"
	"errors"
	"slices"
	"time"

	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

// Proceed takes every automatic step that the evidence allows. Of several replicas one does so in each period.
func (s *Service) Proceed(ctx context.Context, period time.Duration) error {
	clusters, err := s.Store.RotatingClusters(ctx)
	if err != nil || len(clusters) == 0 {
		return err
	}
	if mine, err := s.Store.TakeTurn(ctx, "rotation", period); !mine {
		return err
	}
	var failures []error
	for _, c := range clusters {
		for _, ca := range c.CAs {
			if group := groupOf(c, ca); len(group) == 0 || group[0] != ca {
				continue
			}
			// The first look is without the lock, which signing needs.
			ready, err := s.ready(ctx, &s.Store.Reader, c, ca)
			if len(ready) > 0 {
				err = s.proceed(ctx, c.Name, ca.Name)
			}
			if !problem.IsRefusal(err) {
				failures = append(failures, err)
			}
		}
	}
	return errors.Join(failures...)
}

// groupOf lists the CAs that step together with one, itself included, and whose rotations have not ended.
func groupOf(c *store.Cluster, ca *store.CA) []*store.CA {
	if !ca.Rotation.Running() {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(c.CAs), func(other *store.CA) bool {
		r := other.Rotation
		together := r.Running() && r.Together && ca.Rotation.Together && r.StartedAt.Equal(ca.Rotation.StartedAt)
		return other != ca && !together
	})
}

// ready lists the CAs of a group that take a step now. None does while any is blocked, so that each phase reaches
// a node as one change, and costs it one restart.
func (s *Service) ready(ctx context.Context, r *store.Reader, c *store.Cluster, ca *store.CA) ([]*store.CA, error) {
	group := groupOf(c, ca)
	var ready []*store.CA
	// Where an operator has advanced some by hand, the others catch up first.
	for _, phase := range []openapi.Phase{openapi.PhaseStaged, openapi.PhaseActive, openapi.PhaseRetired} {
		ready = slices.DeleteFunc(slices.Clone(group), func(ca *store.CA) bool {
			return ca.Rotation.Phase != phase || inquiry{ca: ca, system: c.Name == policy.SystemCluster}.manual()
		})
		if len(ready) == 0 {
			continue
		}
		for _, ca := range group {
			if ca.Rotation.Phase != phase {
				continue
			}
			if q, err := s.inquire(ctx, r, c, ca); err != nil || q.progress().blocked > 0 {
				return nil, err
			}
		}
		break
	}
	return ready, nil
}

func (s *Service) proceed(ctx context.Context, cluster, name string) error {
	return s.Store.Change(ctx, store.Service, cluster, func(tx *store.Tx, c *store.Cluster) error {
		ca, err := c.CA(name)
		if err != nil {
			return err
		}
		ready, err := s.ready(ctx, &tx.Reader, c, ca)
		if err != nil {
			return err
		}
		for _, ca := range ready {
			if err := takeStep(ctx, tx, ca, progress{}); err != nil {
				return err
			}
		}
		return nil
	})
}
