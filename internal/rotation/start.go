package rotation

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
	"caserver/openapi"
)

// longestCross bounds the cross-certificates that a leaf carries, however often its CA is rotated. Java's servers
// refuse a chain of more than eight.
const longestCross = 7

// Start begins a rotation.
func (s *Service) Start(ctx context.Context, by store.Actor, cluster, name string, spec openapi.RotationSpec) (*openapi.Rotation, error) {
	if err := s.start(ctx, by, cluster, name, spec); err != nil {
		return nil, err
	}
	return s.Status(ctx, cluster, name)
}

func (s *Service) start(ctx context.Context, by store.Actor, cluster, name string, spec openapi.RotationSpec) error {
	c, change, err := s.proposeOne(ctx, cluster, name, spec)
	if err != nil {
		return err
	}
	return s.begin(ctx, by, c, change)
}

// Plan makes the checks of Start, says what the rotation would do, and changes nothing.
func (s *Service) Plan(ctx context.Context, by store.Actor, cluster, name string, spec openapi.RotationSpec) (*openapi.RotationPlan, error) {
	c, change, err := s.proposeOne(ctx, cluster, name, spec)
	if err != nil {
		return nil, err
	}
	return s.rehearse(ctx, by, c, change)
}

// A proposal is one CA's rotation before it starts: the generation that goes, and the key of the one that comes.
type proposal struct {
	ca        *store.CA
	old       *store.Generation
	authority signer.Authority
	spec      openapi.RotationSpec
}

func (p proposal) keepsKey() bool { return pki.SameKey(p.old.PublicKey, p.authority.Key.Public()) }

func (s *Service) proposeOne(ctx context.Context, cluster, name string, spec openapi.RotationSpec) (*store.Cluster, proposal, error) {
	c, ca, err := s.find(ctx, cluster, name)
	if err != nil {
		return nil, proposal{}, err
	}
	p, err := s.propose(c, ca, spec)
	return c, p, err
}

func (s *Service) propose(c *store.Cluster, ca *store.CA, spec openapi.RotationSpec) (p proposal, err error) {
	p = proposal{ca: ca, spec: spec}
	if p.old, err = checkIdle(c, ca); err == nil {
		p.authority, err = s.prepare(c, ca.Name, p.old, spec)
	}
	return p, err
}

// begin starts all the rotations or none.
func (s *Service) begin(ctx context.Context, by store.Actor, c *store.Cluster, proposals ...proposal) error {
	f, err := s.forecast(ctx, c, proposals)
	if err != nil {
		return err
	}
	if len(f.refusals) > 0 {
		return f.refusals[0]
	}
	return s.Store.Change(ctx, by, c.Name, func(tx *store.Tx, c *store.Cluster) error {
		for _, p := range proposals {
			if _, err := s.stage(ctx, tx, c, p, len(proposals) > 1, f.summary()); err != nil {
				return err
			}
		}
		return nil
	})
}

var errRehearsed = problem.New(problem.Conflict, "the rehearsal is over")

// rehearse takes the steps of begin in a transaction that it rolls back, so the two cannot come to differ.
func (s *Service) rehearse(ctx context.Context, by store.Actor, c *store.Cluster, proposals ...proposal) (*openapi.RotationPlan, error) {
	f, err := s.forecast(ctx, c, proposals)
	if err != nil {
		return nil, err
	}
	err = s.Store.Change(ctx, by, c.Name, func(tx *store.Tx, c *store.Cluster) error {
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
		return errRehearsed
	})
	if !errors.Is(err, errRehearsed) {
		return nil, err
	}
	return f.describe(), nil
}

// stage stores the new generation, and the rotation to it.
func (s *Service) stage(ctx context.Context, tx *store.Tx, c *store.Cluster, p proposal, together bool, warnings []string) (*store.Rotation, error) {
	name, old := p.ca.Name, p.old
	ca, err := c.CA(name)
	if err != nil {
		return nil, err
	}
	if active, err := checkIdle(c, ca); err != nil || active.ID != old.ID {
		return nil, cmp.Or(err, problem.New(problem.Conflict, "CA %q was rotated meanwhile. Look at it, and start again if need be.", name))
	}
	g := &store.Generation{Cluster: c.Name, CA: name, Number: len(ca.Generations) + 1, State: openapi.GenerationStateStaged}
	if err := s.Signer.Equip(ctx, tx, g, p.authority); err != nil {
		return nil, err
	}
	r := &store.Rotation{
		Mode: openapi.RotationModeReplace, Phase: openapi.PhaseStaged, From: old.Number, To: g.Number,
		Manual: p.spec.Manual, Compromised: p.spec.Compromised, Together: together, StartedAt: tx.Now, PhaseSince: tx.Now,
	}
	if p.keepsKey() {
		r.Mode = openapi.RotationModeRenew
	}
	if r.Warnings, err = consequences(r, old, g, p.spec.Acknowledge, tx.Now); err != nil {
		return nil, err
	}
	r.Warnings = append(r.Warnings, warnings...)
	if err := checkKeyIsFree(c, g); err != nil {
		return nil, err
	}
	if p.authority.External {
		r.Phase, g.State = openapi.PhasePending, openapi.GenerationStatePending
	} else if g.Cross, err = s.admit(ctx, tx, c, r, old, g.Chain); err != nil {
		return nil, err
	}
	if err := tx.AddGeneration(ctx, g); err != nil {
		return nil, err
	}
	tx.Record("rotation.start", name, "%s generation %d by %d (%s), phase %s, compromised: %t", r.Mode, r.From, r.To, pki.KeyType(g.PublicKey), r.Phase, r.Compromised)
	return r, tx.SaveRotation(ctx, ca, r, nil)
}

// checkIdle returns the active generation of a CA that may start rotating.
func checkIdle(c *store.Cluster, ca *store.CA) (*store.Generation, error) {
	switch {
	// Old service-account keys stay trusted for as long as an operator wants, which must not stop the next rotation.
	case ca.Rotation.Running() && !awaitsOldTokens(ca):
		return nil, problem.New(problem.Conflict, "CA %q is already rotating, in phase %s. Let that finish, force it on, or abort it.", ca.Name, ca.Rotation.Phase)
	case c.NodesUnconfirmed:
		return nil, problem.New(problem.RotationBlocked, "cluster %q was imported without its node list, and a rotation would strand any node that is missing. Give or confirm the list with: caserver cluster import-nodes %s", c.Name, c.Name)
	}
	return ca.Active()
}

// prepare makes or reads the key of the generation that follows old, which is nil for a new CA.
func (s *Service) prepare(c *store.Cluster, name string, old *store.Generation, spec openapi.RotationSpec) (a signer.Authority, err error) {
	mode, err := policy.ParseChoice("mode", spec.Mode, "", openapi.RotationModeReplace, openapi.RotationModeRenew)
	if err != nil {
		return a, err
	}
	renew, imported, keys := mode == openapi.RotationModeRenew, spec.Certificate != "" || spec.Key != "", name == policy.ServiceAccount
	var fault string
	switch {
	case keys && (renew || spec.External || spec.Certificate != "" || spec.TTL != ""):
		fault = "a service-account key has no certificate, so it can only be replaced; leave out mode, external, certificate and ttl"
	case imported && !keys && (spec.Certificate == "" || spec.Key == ""):
		fault = "importing needs both certificate and key. To keep the key in the service, use external."
	case imported && (spec.External || spec.KeyType != "" || spec.TTL != ""):
		fault = "an imported CA brings its own key and dates; leave out external, key_type and ttl"
	case spec.External && spec.TTL != "":
		fault = "the outside root sets the lifetime; leave out ttl"
	case renew && (spec.KeyType != "" || spec.Compromised):
		fault = "renewing keeps the key; to change or end it, use mode replace"
	}
	if fault != "" {
		return a, problem.New(problem.Invalid, "%s", fault)
	}
	switch {
	case imported && keys:
		a.Key, err = signer.ImportServiceAccountKey(spec.Key)
	case imported:
		a, err = signer.ImportAuthority(openapi.KeyPair{Certificate: spec.Certificate, Key: spec.Key}, s.Store.Now())
	case renew:
		// Only its issuer can renew an intermediate.
		a.Renews, a.External = old.Chain[0], spec.External || !pki.IsRoot(old.Chain[0])
		a.Key, err = s.Signer.KeyOf(old)
	default:
		a.External = spec.External
		a.Key, err = generateKey(c, old, spec.KeyType)
	}
	if err != nil {
		return a, err
	}
	if same := old != nil && pki.SameKey(old.PublicKey, a.Key.Public()); same && (keys || spec.Compromised || mode == openapi.RotationModeReplace) || !same && renew {
		return a, problem.New(problem.CAInvalid, "renewing keeps the present key, and replacing needs another. Check the key and the mode.")
	}
	if a.Lifetime, err = policy.ParseDuration("ttl", spec.TTL); a.Lifetime > 100*365*24*time.Hour {
		err = problem.New(problem.TTLTooLong, "a CA lasts 100 years at most; shorten ttl")
	}
	return a, err
}

// generateKey keeps the old generation's type of key unless another is asked for.
func generateKey(c *store.Cluster, old *store.Generation, asked openapi.KeyType) (signer.Key, error) {
	fallback := c.KeyType
	if old != nil {
		if same, err := policy.ParseKeyType(openapi.KeyType(pki.KeyType(old.PublicKey)), ""); err == nil {
			fallback = same
		}
	}
	keyType, err := policy.ParseKeyType(asked, fallback)
	if err != nil {
		return signer.Key{}, err
	}
	return signer.GenerateKey(keyType)
}

// consequences lists what the rotation will break, and refuses the worst of it unless that was acknowledged.
func consequences(r *store.Rotation, old, g *store.Generation, acknowledged bool, now time.Time) (warnings []string, err error) {
	const strangers = "clients that know only the old CA (running pods, people's kubeconfigs) will fail to verify the servers as soon as those use new certificates"
	var grave string
	switch {
	case r.Compromised && old.CA == policy.ServiceAccount:
		grave = "Nodes that are not reporting will not be waited for. The old key's tokens, forged ones too, work until you advance past phase active."
	case r.Compromised:
		grave = "A compromised CA makes no cross-certificate, so " + strangers + ". Nodes that are not reporting and holders without a node will not be waited for, and their certificates stop working."
	case r.Mode == openapi.RotationModeRenew || old.CA == policy.ServiceAccount || old.CA == policy.NodeCA:
	case policy.CannotCrossSign(old.Chain[0], now) != "":
		grave = fmt.Sprintf("The old CA %s and cannot cross-sign, so %s.", policy.CannotCrossSign(old.Chain[0], now), strangers)
	}
	crossSigns := grave == "" && r.Mode == openapi.RotationModeReplace && old.CA != policy.NodeCA
	if crossSigns && len(old.Intermediates) >= longestCross && old.Intermediates[longestCross-1].NotAfter.After(now) {
		warnings = append(warnings, fmt.Sprintf("A certificate carries at most %d cross-certificates, so clients that know only %s will fail to verify the servers. Restart pods of that age first.",
			longestCross, old.Intermediates[longestCross-1].Issuer))
	}
	if grave != "" && !acknowledged {
		return nil, problem.New(problem.NeedsAcknowledgement, "%s To accept that, set acknowledge.", grave)
	} else if grave != "" {
		warnings = append(warnings, grave)
	}
	if len(g.Chain) > 0 && !pki.IsRoot(old.Chain[0]) && pki.IsRoot(g.Chain[0]) {
		warnings = append(warnings, "The old generation is under an outside root and the new one is not. To stay under one, abort and start again with external.")
	}
	return warnings, nil
}

// checkKeyIsFree keeps a cluster's CAs separate trust anchors.
func checkKeyIsFree(c *store.Cluster, g *store.Generation) error {
	for _, ca := range c.CAs {
		if ca.Name != g.CA && len(ca.Lineage(g)) > 0 {
			return problem.New(problem.CAInvalid, "that is the key of CA %q, and trusting one would mean trusting the other. Use a new key.", ca.Name)
		}
	}
	return nil
}

// admit checks a new generation's chain against what it must sign, and returns its cross-certificates.
func (s *Service) admit(ctx context.Context, tx *store.Tx, c *store.Cluster, r *store.Rotation, old *store.Generation, chain []*x509.Certificate) ([]*x509.Certificate, error) {
	if old.CA == policy.ServiceAccount {
		return nil, nil
	}
	if err := checkConstraints(ctx, tx, c, old.CA, chain); err != nil {
		return nil, err
	}
	if r.Mode == openapi.RotationModeRenew {
		if !bytes.Equal(chain[0].RawSubject, old.Chain[0].RawSubject) || chain[0].Equal(old.Chain[0]) ||
			len(old.Chain[0].SubjectKeyId) > 0 && !bytes.Equal(chain[0].SubjectKeyId, old.Chain[0].SubjectKeyId) {
			return nil, problem.New(problem.CAInvalid, "a renewal is a new certificate with the present subject (%s) and key identifier, or the present leaves would not verify under it. Have it signed so, or replace the key.", old.Chain[0].Subject)
		}
		return old.Cross, nil
	}
	if r.Compromised || old.CA == policy.NodeCA || policy.CannotCrossSign(old.Chain[0], tx.Now) != "" {
		return nil, nil
	}
	cross, err := s.Signer.CrossSign(old, chain[0], tx.Now)
	chain = slices.Concat([]*x509.Certificate{cross}, old.Intermediates)
	return chain[:min(len(chain), longestCross)], err
}

// checkConstraints refuses a CA whose name constraints forbid some node's certificate now, rather than halfway
// through the rotation.
func checkConstraints(ctx context.Context, tx *store.Tx, c *store.Cluster, ca string, chain []*x509.Certificate) error {
	if !slices.ContainsFunc(chain, policy.Constrained) {
		return nil
	}
	for page := (store.Page{Limit: 1000}); ; {
		nodes, cursor, err := tx.ReportedNodes(ctx, c, page)
		if err != nil {
			return err
		}
		for _, n := range nodes {
			for _, p := range c.Profiles {
				if p.CA != ca || n.CutOff || !p.Serves(&n.Node.Node) {
					continue
				}
				if err := p.CheckIssuer(&c.Cluster, &n.Node.Node, chain); err != nil {
					return problem.New(problem.CAInvalid, "for node %q, %v", n.Name, err)
				}
			}
		}
		if page.Cursor = cursor; cursor == "" {
			return nil
		}
	}
}
