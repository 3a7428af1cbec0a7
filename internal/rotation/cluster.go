package rotation

import (
	"context"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
)

// A ClusterSpec describes the rotation of a whole cluster. But for Except, its fields are those of a Spec.
type ClusterSpec struct {
	// Except names the CAs to leave alone.
	Except                   []string
	KeyType                  pki.KeyType
	TTL                      string
	Compromised, Acknowledge bool
}

// StartCluster begins replacing every CA of a cluster and its service-account key. The rotations step together.
func (s *Service) StartCluster(ctx context.Context, by ca.Actor, cluster string, spec ClusterSpec) ([]*Status, error) {
	c, proposals, err := s.proposeAll(ctx, cluster, spec)
	if err != nil {
		return nil, err
	}
	if err := s.begin(ctx, by, c, proposals...); err != nil {
		return nil, err
	}
	var list []*Status
	for _, p := range proposals {
		status, err := s.Status(ctx, cluster, p.authority.Name)
		if err != nil {
			return nil, err
		}
		list = append(list, status)
	}
	return list, nil
}

// PlanCluster makes the checks of StartCluster, says what the rotations would do, and changes nothing.
func (s *Service) PlanCluster(ctx context.Context, by ca.Actor, cluster string, spec ClusterSpec) (*Plan, error) {
	c, proposals, err := s.proposeAll(ctx, cluster, spec)
	if err != nil {
		return nil, err
	}
	return s.dryRun(ctx, by, c, proposals...)
}

func (s *Service) proposeAll(ctx context.Context, cluster string, spec ClusterSpec) (*ca.Cluster, []proposal, error) {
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
	for _, authority := range c.CAs {
		if slices.Contains(except, authority.Name) {
			continue
		}
		one := Spec{Compromised: spec.Compromised, Acknowledge: spec.Acknowledge}
		// Not every consumer of tokens takes every type of key, so that key keeps its own.
		if authority.Name != ca.ServiceAccount {
			one.KeyType, one.TTL = spec.KeyType, spec.TTL
		}
		p, err := s.propose(ctx, c, authority, one)
		if err != nil {
			return nil, nil, err
		}
		if len(p.old.Chain) > 0 && !pki.IsRoot(p.old.Chain[0]) {
			return nil, nil, problem.New(problem.RotationBlocked, "CA %q is under an outside root, and its replacement would not be. Name it under except, and rotate it with: caserver ca rotate %s --cluster %s --external", authority.Name, authority.Name, cluster)
		}
		proposals = append(proposals, p)
	}
	if len(proposals) == 0 {
		return nil, nil, problem.New(problem.Invalid, "cluster %q has no CA left to rotate; name fewer under except", cluster)
	}
	return c, proposals, nil
}
