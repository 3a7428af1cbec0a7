// Package rotation creates CAs and replaces their generations, step by step, on evidence from the nodes.
package rotation

import (
	"context"
	"fmt"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// Service keeps no state of its own, so any replica goes on from any step.
type Service struct {
	Store  *store.Store
	Signer *signer.Signer
}

func (s *Service) evaluate(ctx context.Context, r *store.Reader, c *ca.Cluster, authority *ca.CA) (evaluation, error) {
	evidence, err := r.Evidence(ctx, c, authority)
	e := evaluation{authority: authority, evidence: evidence, system: c.Name == ca.SystemCluster, now: s.Store.Now(), uptime: s.Store.Uptime()}
	for _, other := range groupOf(c, authority) {
		if other != authority && other.Rotation.Phase == authority.Rotation.Phase {
			e.partners = append(e.partners, other.Name)
		}
	}
	return e, err
}

func (s *Service) find(ctx context.Context, cluster, name string) (*ca.Cluster, *ca.CA, error) {
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, nil, err
	}
	authority, err := c.CA(name)
	return c, authority, err
}

// step changes a running rotation under the cluster's lock, and then shows it.
func (s *Service) step(ctx context.Context, by ca.Actor, cluster, name string, change func(*store.Tx, *ca.Cluster, *ca.CA) error) (*Status, error) {
	err := s.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *ca.Cluster) error {
		authority, err := c.CA(name)
		if err != nil {
			return err
		}
		if !authority.Rotation.Running() {
			return problem.New(problem.Conflict, "CA %q is not rotating. Start with: caserver ca rotate %s --cluster %s", name, name, cluster)
		}
		return change(tx, c, authority)
	})
	if err != nil {
		return nil, err
	}
	return s.Status(ctx, cluster, name)
}

// An Advance asks for a rotation's next step.
type Advance struct {
	// Force takes it though something blocks it.
	Force bool
	// From, unless empty, is the phase that the rotation must be in.
	From ca.Phase
}

// Advance takes the next step, unless something blocks it and force is not set.
func (s *Service) Advance(ctx context.Context, by ca.Actor, cluster, name string, request Advance) (*Status, error) {
	from, err := policy.ParseChoice("from", request.From, "", ca.PhasePending, ca.PhaseStaged, ca.PhaseActive, ca.PhaseRetired)
	if err != nil {
		return nil, err
	}
	return s.step(ctx, by, cluster, name, func(tx *store.Tx, c *ca.Cluster, authority *ca.CA) error {
		r := authority.Rotation
		switch {
		case from != "" && from != r.Phase:
			return problem.New(problem.Conflict, "the rotation is in phase %s, not %s. Look at it again before advancing.", r.Phase, from)
		case r.Phase == ca.PhasePending:
			return problem.New(problem.RotationBlocked, "generation %d has no certificate yet. Hand back the outside root's with: caserver ca complete", r.To)
		}
		e, err := s.evaluate(ctx, &tx.Reader, c, authority)
		if err != nil {
			return err
		}
		p := e.progress()
		if p.blocked > 0 && !request.Force {
			return problem.New(problem.RotationBlocked, "%s. Wait for them, or advance with force, which may cut them off.", describeBlockers(p, 10))
		}
		return takeStep(ctx, tx, authority, p)
	})
}

func describeBlockers(p progress, maxCount int) string {
	return "the step is blocked by " + listHolders(p.blockers[:min(maxCount, len(p.blockers))], p.blocked)
}

// listHolders names the first of count holders, each with its reason.
func listHolders(first []Blocker, count int) string {
	named := store.Map(first, func(b Blocker) string { return fmt.Sprintf("%s (%s)", b.Name, b.Reason) })
	if more := count - len(named); more > 0 {
		named = append(named, fmt.Sprintf("%d more", more))
	}
	return strings.Join(named, ", ")
}

func takeStep(ctx context.Context, tx *store.Tx, authority *ca.CA, p progress) error {
	r, changed := advance(authority, tx.Now)
	if to := authority.Generation(r.To); r.Phase == ca.PhaseActive && len(to.Chain) > 0 && !pki.ChainEnd(to.Chain).After(tx.Now) {
		return problem.New(problem.CAUnusable, "generation %d has expired while staged. Abort the rotation and start another.", r.To)
	}
	if p.blocked > 0 {
		tx.Record("rotation.force", authority.Name, "to phase %s, though %s", r.Phase, describeBlockers(p, 20))
	} else {
		tx.Record("rotation.advance", authority.Name, "to phase %s, generation %d to %d", r.Phase, r.From, r.To)
	}
	// The node that is stepped past may be the one that all other kubelets wait for.
	if p.blocked > 0 && authority.Name == ca.KubernetesCA {
		if err := tx.EndWave(ctx); err != nil {
			return err
		}
	}
	// Whoever had a node's files has its kube-signer's token, and could make more until its identity was retired.
	// Honest agents make new ones.
	if r.Compromised {
		if _, err := tx.RevokeSignerTokens(ctx, "a compromised CA is being replaced"); err != nil {
			return err
		}
	}
	return tx.SaveRotation(ctx, authority, r, changed)
}

// Abort drops a generation that has not signed yet.
func (s *Service) Abort(ctx context.Context, by ca.Actor, cluster, name string) (*Status, error) {
	return s.step(ctx, by, cluster, name, func(tx *store.Tx, _ *ca.Cluster, authority *ca.CA) error {
		switch authority.Rotation.Phase {
		case ca.PhaseActive:
			return problem.New(problem.Conflict, "generation %d already signs, so dropping it would break its holders. Roll the rotation back instead.", authority.Rotation.To)
		case ca.PhaseRetired:
			return errRetired
		}
		r, changed := abort(authority, tx.Now)
		tx.Record("rotation.abort", name, "generation %d is dropped", authority.Rotation.To)
		return tx.SaveRotation(ctx, authority, r, changed)
	})
}

var errRetired = problem.New(problem.Conflict, "the old generation's key is destroyed, so there is no way back. Let this rotation finish, and start another.")

// RollBack makes the retiring generation sign again.
func (s *Service) RollBack(ctx context.Context, by ca.Actor, cluster, name string) (*Status, error) {
	return s.step(ctx, by, cluster, name, func(tx *store.Tx, _ *ca.Cluster, authority *ca.CA) error {
		switch old := authority.Generation(authority.Rotation.From); {
		case authority.Rotation.Phase == ca.PhaseRetired:
			return errRetired
		case authority.Rotation.Phase != ca.PhaseActive:
			return problem.New(problem.Conflict, "the old generation still signs, so there is nothing to roll back. Abort the rotation instead.")
		case old.Compromised || len(old.Chain) > 0 && !pki.ChainEnd(old.Chain).After(tx.Now):
			return problem.New(problem.Conflict, "generation %d is compromised or has expired, so it must not sign again. Finish this rotation, and start another.", old.Number)
		}
		r, changed := rollBack(authority, tx.Now)
		tx.Record("rotation.rollback", name, "generation %d signs again", r.To)
		return tx.SaveRotation(ctx, authority, r, changed)
	})
}
