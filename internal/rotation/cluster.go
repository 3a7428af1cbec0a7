package rotation

import (
	"context"
	"slices"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

// StartCluster begins replacing every CA of a cluster and its service-account key. The rotations step together.
func (s *Service) StartCluster(ctx context.Context, by store.Actor, cluster string, spec openapi.ClusterRotationSpec) (*openapi.RotationList, error) {
	c, proposals, err := s.proposeAll(ctx, cluster, spec)
	if err != nil {
		return nil, err
	}
	if err := s.begin(ctx, by, c, proposals...); err != nil {
		return nil, err
	}
	list := &openapi.RotationList{}
	for _, p := range proposals {
		status, err := s.Status(ctx, cluster, p.ca.Name)
		if err != nil {
			return nil, err
		}
		list.Items = append(list.Items, *status)
	}
	return list, nil
}

// PlanCluster makes the checks of StartCluster, says what the rotations would do, and changes nothing.
func (s *Service) PlanCluster(ctx context.Context, by store.Actor, cluster string, spec openapi.ClusterRotationSpec) (*openapi.RotationPlan, error) {
	c, proposals, err := s.proposeAll(ctx, cluster, spec)
	if err != nil {
		return nil, err
	}
	return s.rehearse(ctx, by, c, proposals...)
}

func (s *Service) proposeAll(ctx context.Context, cluster string, spec openapi.ClusterRotationSpec) (*store.Cluster, []proposal, error) {
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, nil, err
	}
	except, err := policy.ParseLabels("except", spec.Except)
	if err != nil {
		return nil, nil, err
	}
	for _, name := range except {
		if _, err := c.CA(name); err != nil {
			return nil, nil, err
		}
	}
	var proposals []proposal
	for _, ca := range c.CAs {
		if slices.Contains(except, ca.Name) {
			continue
		}
		one := openapi.RotationSpec{Compromised: spec.Compromised, Acknowledge: spec.Acknowledge}
		// Not every consumer of tokens takes every type of key, so that key keeps its own.
		if ca.Name != policy.ServiceAccount {
			one.KeyType, one.TTL = spec.KeyType, spec.TTL
		}
		p, err := s.propose(c, ca, one)
		if err != nil {
			return nil, nil, err
		}
		if len(p.old.Chain) > 0 && !pki.IsRoot(p.old.Chain[0]) {
			return nil, nil, problem.New(problem.RotationBlocked, "CA %q is under an outside root, and its replacement would not be. Name it under except, and rotate it with: caserver ca rotate %s --cluster %s --external", ca.Name, ca.Name, cluster)
		}
		proposals = append(proposals, p)
	}
	if len(proposals) == 0 {
		return nil, nil, problem.New(problem.Invalid, "cluster %q has no CA left to rotate; name fewer under except", cluster)
	}
	return c, proposals, nil
}
