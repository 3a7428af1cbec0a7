// Package rotation creates CAs and replaces their generations, step by step, on evidence from the nodes.
package rotation

import (
	"context"
	"fmt"
	"strings"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
	"caserver/openapi"
)

// Service keeps no state of its own, so any replica goes on from any step.
type Service struct {
	Store  *store.Store
	Signer *signer.Signer
}

func (s *Service) inquire(ctx context.Context, r *store.Reader, c *store.Cluster, ca *store.CA) (inquiry, error) {
	evidence, err := r.Evidence(ctx, c, ca)
	q := inquiry{ca: ca, evidence: evidence, system: c.Name == policy.SystemCluster, now: s.Store.Now(), uptime: s.Store.Uptime()}
	for _, other := range groupOf(c, ca) {
		if other != ca && other.Rotation.Phase == ca.Rotation.Phase {
			q.partners = append(q.partners, other.Name)
		}
	}
	return q, err
}

func (s *Service) find(ctx context.Context, cluster, name string) (*store.Cluster, *store.CA, error) {
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, nil, err
	}
	ca, err := c.CA(name)
	return c, ca, err
}

// Status shows a CA's latest rotation and what blocks it.
func (s *Service) Status(ctx context.Context, cluster, name string) (*openapi.Rotation, error) {
	c, ca, err := s.find(ctx, cluster, name)
	if err != nil {
		return nil, err
	}
	if ca.Rotation == nil {
		return nil, problem.New(problem.NotFound, "CA %q was never rotated. Start with: caserver ca rotate %s --cluster %s", name, name, cluster)
	}
	q, err := s.inquire(ctx, &s.Store.Reader, c, ca)
	if err != nil {
		return nil, err
	}
	return q.status(), nil
}

// Inspect is CA and Status on the same evidence. The rotation is nil if there never was one.
func (s *Service) Inspect(ctx context.Context, cluster, name string) (described openapi.CA, status *openapi.Rotation, err error) {
	c, ca, err := s.find(ctx, cluster, name)
	if err != nil {
		return described, nil, err
	}
	q, err := s.inquire(ctx, &s.Store.Reader, c, ca)
	if err != nil {
		return described, nil, err
	}
	if ca.Rotation != nil {
		status = q.status()
	}
	return q.describe(), status, nil
}

func (q inquiry) status() *openapi.Rotation {
	r, p := q.ca.Rotation, q.progress()
	status := &openapi.Rotation{
		CA: q.ca.Name, Mode: r.Mode, Phase: r.Phase, From: r.From, To: r.To, Manual: q.manual(), Compromised: r.Compromised, RolledBack: r.RolledBack,
		Nodes: p.nodes, NodesDone: p.done, Blocked: p.blocked, Blockers: p.blockers, Next: next(q, p), Warnings: r.Warnings,
		StartedAt: r.StartedAt, PhaseSince: r.PhaseSince,
	}
	if r.Phase == openapi.PhasePending {
		status.CSR = string(pki.Encode("CERTIFICATE REQUEST", q.ca.Generation(r.To).CSR))
	}
	return status
}

func next(q inquiry, p progress) string {
	r, keys := q.ca.Rotation, q.ca.Name == policy.ServiceAccount
	var wait, then string
	switch r.Phase {
	case openapi.PhasePending:
		return "Have the outside root sign the CSR as an intermediate CA, and hand the certificate back with: caserver ca complete"
	case openapi.PhaseDone:
		return fmt.Sprintf("Nothing; generation %d is the only one.", r.To)
	case openapi.PhaseAborted:
		return fmt.Sprintf("Nothing; generation %d was dropped.", r.To)
	case openapi.PhaseStaged:
		wait, then = fmt.Sprintf("every node trusts generation %d", r.To), "it starts signing"
		if q.system {
			then += ", so first give the new trust.pem to all else that dials the service: CLIs, Prometheus, kube-signer"
		}
	case openapi.PhaseActive:
		wait, then = fmt.Sprintf("every holder uses generation %d", r.To), fmt.Sprintf("generation %d is retired and its key destroyed", r.From)
		if keys {
			if len(retiring(q.ca)) > 1 {
				then += ", with the earlier ones that are still trusted"
			}
			then += ", which ends every token that it signed, so first replace Secret-based and other long-lived tokens"
		}
	default:
		wait, then = fmt.Sprintf("every node has dropped generation %d", r.From), "the rotation is done"
	}
	switch {
	case !q.manual() && len(q.partners) > 0:
		return fmt.Sprintf("Once %s, and nothing blocks the rotations that it steps together with (%s), %s.", wait, strings.Join(q.partners, ", "), then)
	case !q.manual():
		return fmt.Sprintf("Once %s, %s.", wait, then)
	case p.blocked > 0:
		return fmt.Sprintf("Once %s, advance the rotation. Then %s.", wait, then)
	}
	return fmt.Sprintf("Advance the rotation when you are ready. Then %s.", then)
}

// step changes a running rotation under the cluster's lock, and then shows it.
func (s *Service) step(ctx context.Context, by store.Actor, cluster, name string, change func(*store.Tx, *store.Cluster, *store.CA) error) (*openapi.Rotation, error) {
	err := s.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *store.Cluster) error {
		ca, err := c.CA(name)
		if err != nil {
			return err
		}
		if !ca.Rotation.Running() {
			return problem.New(problem.Conflict, "CA %q is not rotating. Start with: caserver ca rotate %s --cluster %s", name, name, cluster)
		}
		return change(tx, c, ca)
	})
	if err != nil {
		return nil, err
	}
	return s.Status(ctx, cluster, name)
}

// Advance takes the next step, unless something blocks it and force is not set.
func (s *Service) Advance(ctx context.Context, by store.Actor, cluster, name string, request openapi.Advance) (*openapi.Rotation, error) {
	from, err := policy.ParseChoice("from", request.From, "", openapi.PhasePending, openapi.PhaseStaged, openapi.PhaseActive, openapi.PhaseRetired)
	if err != nil {
		return nil, err
	}
	return s.step(ctx, by, cluster, name, func(tx *store.Tx, c *store.Cluster, ca *store.CA) error {
		r := ca.Rotation
		switch {
		case from != "" && from != r.Phase:
			return problem.New(problem.Conflict, "the rotation is in phase %s, not %s. Look at it again before advancing.", r.Phase, from)
		case r.Phase == openapi.PhasePending:
			return problem.New(problem.RotationBlocked, "generation %d has no certificate yet. Hand back the outside root's with: caserver ca complete", r.To)
		}
		q, err := s.inquire(ctx, &tx.Reader, c, ca)
		if err != nil {
			return err
		}
		p := q.progress()
		if p.blocked > 0 && !request.Force {
			return problem.New(problem.RotationBlocked, "%s. Wait for them, or advance with force, which may cut them off.", describeBlockers(p, 10))
		}
		return takeStep(ctx, tx, ca, p)
	})
}

func describeBlockers(p progress, most int) string {
	return "the step is blocked by " + listHolders(p.blockers[:min(most, len(p.blockers))], p.blocked)
}

// listHolders names the first of count holders, each with its reason.
func listHolders(first []openapi.Blocker, count int) string {
	named := store.Map(first, func(b openapi.Blocker) string { return fmt.Sprintf("%s (%s)", b.Name, b.Reason) })
	if more := count - len(named); more > 0 {
		named = append(named, fmt.Sprintf("%d more", more))
	}
	return strings.Join(named, ", ")
}

func takeStep(ctx context.Context, tx *store.Tx, ca *store.CA, p progress) error {
	r, changed := advance(ca, tx.Now)
	if to := ca.Generation(r.To); r.Phase == openapi.PhaseActive && len(to.Chain) > 0 && !policy.ChainEnd(to.Chain).After(tx.Now) {
		return problem.New(problem.CAUnusable, "generation %d has expired while staged. Abort the rotation and start another.", r.To)
	}
	if p.blocked > 0 {
		tx.Record("rotation.force", ca.Name, "to phase %s, though %s", r.Phase, describeBlockers(p, 20))
	} else {
		tx.Record("rotation.advance", ca.Name, "to phase %s, generation %d to %d", r.Phase, r.From, r.To)
	}
	// The node that is stepped past may be the one that all other kubelets wait for.
	if p.blocked > 0 && ca.Name == policy.KubernetesCA {
		if err := tx.EndWave(ctx); err != nil {
			return err
		}
	}
	// Whoever had a node's files has its kube-signer's token, and could make more until its identity was retired.
	// Honest agents make new ones.
	if r.Compromised {
		if err := tx.DeleteSignerTokens(ctx); err != nil {
			return err
		}
	}
	return tx.SaveRotation(ctx, ca, r, changed)
}

// Abort drops a generation that has not signed yet.
func (s *Service) Abort(ctx context.Context, by store.Actor, cluster, name string) (*openapi.Rotation, error) {
	return s.step(ctx, by, cluster, name, func(tx *store.Tx, _ *store.Cluster, ca *store.CA) error {
		switch ca.Rotation.Phase {
		case openapi.PhaseActive:
			return problem.New(problem.Conflict, "generation %d already signs, so dropping it would break its holders. Roll the rotation back instead.", ca.Rotation.To)
		case openapi.PhaseRetired:
			return errRetired
		}
		r, changed := abort(ca, tx.Now)
		tx.Record("rotation.abort", name, "generation %d is dropped", ca.Rotation.To)
		return tx.SaveRotation(ctx, ca, r, changed)
	})
}

var errRetired = problem.New(problem.Conflict, "the old generation's key is destroyed, so there is no way back. Let this rotation finish, and start another.")

// RollBack makes the retiring generation sign again.
func (s *Service) RollBack(ctx context.Context, by store.Actor, cluster, name string) (*openapi.Rotation, error) {
	return s.step(ctx, by, cluster, name, func(tx *store.Tx, _ *store.Cluster, ca *store.CA) error {
		switch old := ca.Generation(ca.Rotation.From); {
		case ca.Rotation.Phase == openapi.PhaseRetired:
			return errRetired
		case ca.Rotation.Phase != openapi.PhaseActive:
			return problem.New(problem.Conflict, "the old generation still signs, so there is nothing to roll back. Abort the rotation instead.")
		case old.Compromised || len(old.Chain) > 0 && !policy.ChainEnd(old.Chain).After(tx.Now):
			return problem.New(problem.Conflict, "generation %d is compromised or has expired, so it must not sign again. Finish this rotation, and start another.", old.Number)
		}
		r, changed := rollBack(ca, tx.Now)
		tx.Record("rotation.rollback", name, "generation %d signs again", r.To)
		return tx.SaveRotation(ctx, ca, r, changed)
	})
}
