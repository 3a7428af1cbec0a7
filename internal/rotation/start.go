package rotation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// A Spec describes a rotation in an admin's own words.
type Spec struct {
	Mode    ca.RotationMode
	KeyType pki.KeyType
	TTL     string
	// Certificate and Key are the PEM of a generation that was made elsewhere.
	Certificate, Key string
	// External has an outside root sign the new generation.
	External bool
	// Manual has each step wait for a request.
	Manual      bool
	Compromised bool
	// Acknowledge accepts that the rotation will break some clients.
	Acknowledge bool
}

// Start begins a rotation.
func (s *Service) Start(ctx context.Context, by ca.Actor, cluster, name string, spec Spec) (*Status, error) {
	if err := s.start(ctx, by, cluster, name, spec); err != nil {
		return nil, err
	}
	return s.Status(ctx, cluster, name)
}

func (s *Service) start(ctx context.Context, by ca.Actor, cluster, name string, spec Spec) error {
	c, change, err := s.proposeOne(ctx, cluster, name, spec)
	if err != nil {
		return err
	}
	return s.begin(ctx, by, c, change)
}

// Plan makes the checks of Start, says what the rotation would do, and changes nothing.
func (s *Service) Plan(ctx context.Context, by ca.Actor, cluster, name string, spec Spec) (*Plan, error) {
	c, change, err := s.proposeOne(ctx, cluster, name, spec)
	if err != nil {
		return nil, err
	}
	return s.dryRun(ctx, by, c, change)
}

// A proposal is one CA's rotation before it starts, with all that had to be signed for it.
type proposal struct {
	authority *ca.CA
	// old goes, and next comes with its key.
	old, next *ca.Generation
	key       signer.Key
	rotation  ca.Rotation
	spec      Spec
}

func (p proposal) keepsKey() bool { return p.rotation.Mode == ca.ModeRenew }

func (s *Service) proposeOne(ctx context.Context, cluster, name string, spec Spec) (*ca.Cluster, proposal, error) {
	c, authority, err := s.find(ctx, cluster, name)
	if err != nil {
		return nil, proposal{}, err
	}
	p, err := s.propose(ctx, c, authority, spec)
	return c, p, err
}

// propose signs, so it comes before the lock.
func (s *Service) propose(ctx context.Context, c *ca.Cluster, authority *ca.CA, spec Spec) (p proposal, err error) {
	p = proposal{authority: authority, spec: spec}
	if p.old, err = checkIdle(c, authority); err != nil {
		return p, err
	}
	material, err := s.prepare(c, authority.Name, p.old, spec)
	if err != nil {
		return p, err
	}
	p.key, p.next = material.Key, &ca.Generation{Cluster: c.Name, CA: authority.Name, Number: len(authority.Generations) + 1, State: ca.GenerationStaged}
	if err := signer.InitGeneration(p.next, material, s.Store.Now()); err != nil {
		return p, err
	}
	p.rotation = ca.Rotation{Mode: ca.ModeReplace, Phase: ca.PhaseStaged, From: p.old.Number, To: p.next.Number, Manual: spec.Manual, Compromised: spec.Compromised}
	if p.next.KeyHash == p.old.KeyHash {
		p.rotation.Mode = ca.ModeRenew
	}
	if material.External {
		p.rotation.Phase, p.next.State = ca.PhasePending, ca.GenerationPending
		return p, nil
	}
	p.next.Cross, err = s.crossCertificates(ctx, &p.rotation, p.old, p.next.Chain)
	return p, err
}

// begin starts all the rotations or none.
func (s *Service) begin(ctx context.Context, by ca.Actor, c *ca.Cluster, proposals ...proposal) error {
	f, err := s.forecast(ctx, c, proposals)
	if err != nil {
		return err
	}
	if len(f.refusals) > 0 {
		return f.refusals[0]
	}
	return s.Store.Change(ctx, by, c.Name, func(tx *store.Tx, c *ca.Cluster) error {
		for _, p := range proposals {
			if _, err := s.stage(ctx, tx, c, p, len(proposals) > 1, f.summary()); err != nil {
				return err
			}
		}
		return nil
	})
}

var errDryRun = problem.New(problem.Conflict, "the dry run is over")

// dryRun takes the steps of begin in a transaction that it rolls back, so the two cannot come to differ.
func (s *Service) dryRun(ctx context.Context, by ca.Actor, c *ca.Cluster, proposals ...proposal) (*Plan, error) {
	f, err := s.forecast(ctx, c, proposals)
	if err != nil {
		return nil, err
	}
	err = s.Store.Change(ctx, by, c.Name, func(tx *store.Tx, c *ca.Cluster) error {
		for _, p := range proposals {
			switch r, err := s.stage(ctx, tx, c, p, len(proposals) > 1, nil); {
			case problem.IsRefusal(err):
				f.refusals = append(f.refusals, err)
			case err != nil:
				return err
			default:
				f.warn(r.Warnings...)
			}
		}
		return errDryRun
	})
	if !errors.Is(err, errDryRun) {
		return nil, err
	}
	return f.describe(), nil
}

// stage stores the new generation, and the rotation to it.
func (s *Service) stage(ctx context.Context, tx *store.Tx, c *ca.Cluster, p proposal, together bool, warnings []string) (*ca.Rotation, error) {
	authority, err := c.CA(p.authority.Name)
	if err != nil {
		return nil, err
	}
	if active, err := checkIdle(c, authority); err != nil || active.ID != p.old.ID || len(authority.Generations) >= p.next.Number {
		return nil, cmp.Or(err, changedMeanwhile(authority.Name))
	}
	r := &p.rotation
	r.Together, r.StartedAt, r.PhaseSince = together, tx.Now, tx.Now
	if r.Warnings, err = consequences(r, p.old, p.next, p.spec.Acknowledge, tx.Now); err != nil {
		return nil, err
	}
	r.Warnings = append(r.Warnings, warnings...)
	if err := checkChain(ctx, tx, c, r, p.old, p.next.Chain); err != nil {
		return nil, err
	}
	if err := s.addGeneration(ctx, tx, c, p.next, p.key); err != nil {
		return nil, err
	}
	tx.Record("rotation.start", authority.Name, "%s generation %d by %d (%s), phase %s, compromised: %t", r.Mode, r.From, r.To, p.next.KeyType(), r.Phase, r.Compromised)
	return r, tx.SaveRotation(ctx, authority, r, nil)
}

func changedMeanwhile(name string) error {
	return problem.New(problem.Conflict, "CA %q was rotated meanwhile. Look at it, and start again if need be.", name)
}

// checkIdle returns the active generation of a CA that may start rotating.
func checkIdle(c *ca.Cluster, authority *ca.CA) (*ca.Generation, error) {
	switch {
	// Old service-account keys stay trusted for as long as an operator wants, which must not stop the next rotation.
	case authority.Rotation.Running() && !awaitsOldTokens(authority):
		return nil, problem.New(problem.Conflict, "CA %q is already rotating, in phase %s. Let that finish, force it on, or abort it.", authority.Name, authority.Rotation.Phase)
	case c.NodesUnconfirmed:
		return nil, problem.New(problem.RotationBlocked, "cluster %q was imported without its node list, and a rotation would strand any node that is missing. Give or confirm the list with: caserver cluster import-nodes %s", c.Name, c.Name)
	}
	return authority.Active()
}

// consequences lists what the rotation will break, and refuses the worst of it unless that was acknowledged.
func consequences(r *ca.Rotation, old, g *ca.Generation, acknowledged bool, now time.Time) (warnings []string, err error) {
	const oldClients = "clients that know only the old CA (running pods, people's kubeconfigs) will fail to verify the servers as soon as those use new certificates"
	var severe string
	switch {
	case r.Compromised && old.CA == ca.ServiceAccount:
		severe = "Nodes that are not reporting will not be waited for. The old key's tokens, forged ones too, work until you advance past phase active."
	case r.Compromised:
		severe = "A compromised CA makes no cross-certificate, so " + oldClients + ". Nodes that are not reporting and holders without a node will not be waited for, and their certificates stop working."
	case r.Mode == ca.ModeRenew || old.CA == ca.ServiceAccount || old.CA == ca.NodeCA:
	case policy.CannotCrossSign(old.Chain[0], now) != "":
		severe = fmt.Sprintf("The old CA %s and cannot cross-sign, so %s.", policy.CannotCrossSign(old.Chain[0], now), oldClients)
	}
	crossSigns := severe == "" && r.Mode == ca.ModeReplace && old.CA != ca.NodeCA
	if crossSigns && len(old.Intermediates) >= maxCrossCertificates && old.Intermediates[maxCrossCertificates-1].NotAfter.After(now) {
		warnings = append(warnings, fmt.Sprintf("A certificate carries at most %d cross-certificates, so clients that know only %s will fail to verify the servers. Restart pods of that age first.",
			maxCrossCertificates, old.Intermediates[maxCrossCertificates-1].Issuer))
	}
	if severe != "" && !acknowledged {
		return nil, problem.New(problem.NeedsAcknowledgement, "%s To accept that, set acknowledge.", severe)
	} else if severe != "" {
		warnings = append(warnings, severe)
	}
	if len(g.Chain) > 0 && !pki.IsRoot(old.Chain[0]) && pki.IsRoot(g.Chain[0]) {
		warnings = append(warnings, "The old generation is under an outside root and the new one is not. To stay under one, abort and start again with external.")
	}
	return warnings, nil
}
