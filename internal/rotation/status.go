package rotation

import (
	"context"
	"fmt"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// A Status is a CA's latest rotation, and what blocks its present step.
type Status struct {
	ca.Rotation
	CA string
	// WaitsForRequest says that the step is taken only when asked for, even if nothing blocks it.
	WaitsForRequest bool
	// Nodes counts those that the CA concerns, and NodesDone those that are ready for the step.
	Nodes, NodesDone int
	// Blocked counts the nodes and other holders that are not, and Blockers names the first.
	Blocked  int
	Blockers []Blocker
	// Next says in words what happens next.
	Next string
	// CSR is what an outside root must sign, in phase pending.
	CSR []byte
}

// A Blocker is a node or other holder, and why it matters.
type Blocker struct{ Name, Reason string }

// A CAStatus is a CA with the trust state of each generation.
type CAStatus struct {
	Name        string
	Generations []GenerationStatus
}

// A GenerationStatus is a generation with its trust state.
type GenerationStatus struct {
	*ca.Generation
	TrustState ca.TrustState
}

// Status shows a CA's latest rotation and what blocks it.
func (s *Service) Status(ctx context.Context, cluster, name string) (*Status, error) {
	c, authority, err := s.find(ctx, cluster, name)
	if err != nil {
		return nil, err
	}
	if authority.Rotation == nil {
		return nil, problem.New(problem.NotFound, "CA %q was never rotated. Start with: caserver ca rotate %s --cluster %s", name, name, cluster)
	}
	e, err := s.evaluate(ctx, &s.Store.Reader, c, authority)
	if err != nil {
		return nil, err
	}
	return e.status(), nil
}

// Inspect is CA and Status on the same evidence. The rotation is nil if there never was one.
func (s *Service) Inspect(ctx context.Context, cluster, name string) (described *CAStatus, status *Status, err error) {
	c, authority, err := s.find(ctx, cluster, name)
	if err != nil {
		return described, nil, err
	}
	e, err := s.evaluate(ctx, &s.Store.Reader, c, authority)
	if err != nil {
		return described, nil, err
	}
	if authority.Rotation != nil {
		status = e.status()
	}
	return e.describe(), status, nil
}

// CA shows a CA with the trust state of each generation.
func (s *Service) CA(ctx context.Context, cluster, name string) (*CAStatus, error) {
	c, authority, err := s.find(ctx, cluster, name)
	if err != nil {
		return nil, err
	}
	return s.describe(ctx, c, authority)
}

// CAs lists a cluster's CAs.
func (s *Service) CAs(ctx context.Context, cluster string) ([]*CAStatus, error) {
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	list := make([]*CAStatus, len(c.CAs))
	for i, authority := range c.CAs {
		if list[i], err = s.describe(ctx, c, authority); err != nil {
			return nil, err
		}
	}
	return list, nil
}

func (s *Service) describe(ctx context.Context, c *ca.Cluster, authority *ca.CA) (*CAStatus, error) {
	e, err := s.evaluate(ctx, &s.Store.Reader, c, authority)
	if err != nil {
		return nil, err
	}
	return e.describe(), nil
}

func (e evaluation) describe() *CAStatus {
	return &CAStatus{e.authority.Name, store.Map(e.authority.Generations, func(g *ca.Generation) GenerationStatus {
		return GenerationStatus{g, e.trustState(g)}
	})}
}

func (e evaluation) status() *Status {
	r, p := e.authority.Rotation, e.progress()
	status := &Status{
		Rotation: *r, CA: e.authority.Name, WaitsForRequest: e.manual(),
		Nodes: p.nodes, NodesDone: p.done, Blocked: p.blocked, Blockers: p.blockers, Next: next(e, p),
	}
	if r.Phase == ca.PhasePending {
		status.CSR = e.authority.Generation(r.To).CSR
	}
	return status
}

func next(e evaluation, p progress) string {
	r, keys := e.authority.Rotation, e.authority.Name == ca.ServiceAccount
	var wait, then string
	switch r.Phase {
	case ca.PhasePending:
		return "Have the outside root sign the CSR as an intermediate CA, and hand the certificate back with: caserver ca complete"
	case ca.PhaseDone:
		return fmt.Sprintf("Nothing; generation %d is the only one.", r.To)
	case ca.PhaseAborted:
		return fmt.Sprintf("Nothing; generation %d was dropped.", r.To)
	case ca.PhaseStaged:
		wait, then = fmt.Sprintf("every node trusts generation %d", r.To), "it starts signing"
		if e.system {
			then += ", so first give the new trust.pem to all else that dials the service: CLIs, Prometheus, kube-signer"
		}
	case ca.PhaseActive:
		wait, then = fmt.Sprintf("every holder uses generation %d", r.To), fmt.Sprintf("generation %d is retired and its key destroyed", r.From)
		if keys {
			if len(retiring(e.authority)) > 1 {
				then += ", with the earlier ones that are still trusted"
			}
			then += ", which ends every token that it signed, so first replace Secret-based and other long-lived tokens"
		}
	default:
		wait, then = fmt.Sprintf("every node has dropped generation %d", r.From), "the rotation is done"
	}
	switch {
	case !e.manual() && len(e.partners) > 0:
		return fmt.Sprintf("Once %s, and nothing blocks the rotations that it steps together with (%s), %s.", wait, strings.Join(e.partners, ", "), then)
	case !e.manual():
		return fmt.Sprintf("Once %s, %s.", wait, then)
	case p.blocked > 0:
		return fmt.Sprintf("Once %s, advance the rotation. Then %s.", wait, then)
	}
	return fmt.Sprintf("Advance the rotation when you are ready. Then %s.", then)
}
