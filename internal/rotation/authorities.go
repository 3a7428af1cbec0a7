package rotation

import (
	"context"
	"crypto/x509"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// A CASpec describes a CA. Its fields are those of a Spec.
type CASpec struct {
	KeyType               pki.KeyType
	TTL, Certificate, Key string
	External              bool
}

// PutCA creates a CA, or starts rotating one to an imported certificate or an outside root. What it has done once
// it does not do again. It reports whether the CA is new.
func (s *Service) PutCA(ctx context.Context, by ca.Actor, cluster, name string, spec CASpec) (described *CAStatus, created bool, err error) {
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, false, err
	}
	wanted := Spec{KeyType: spec.KeyType, TTL: spec.TTL, Certificate: spec.Certificate, Key: spec.Key, External: spec.External}
	if authority, missing := c.CA(name); missing != nil {
		if created, err = s.create(ctx, by, c, name, wanted); err == nil && !created {
			return s.PutCA(ctx, by, cluster, name, spec)
		}
	} else if has, refusal := alreadyHas(authority, spec); refusal != nil {
		err = refusal
	} else if !has {
		err = s.start(ctx, by, cluster, name, wanted)
	}
	if err != nil {
		return nil, false, err
	}
	described, err = s.CA(ctx, cluster, name)
	return described, created, err
}

// alreadyHas reports whether an earlier PUT of the same description would have led to this CA.
func alreadyHas(authority *ca.CA, spec CASpec) (bool, error) {
	latest := authority.Generations[0]
	for _, g := range authority.Generations {
		if g.State != ca.GenerationRetired {
			latest = g
		}
	}
	switch {
	case spec.Certificate != "" || spec.Key != "":
		key, err := signer.ImportKey(spec.Key)
		if err != nil {
			// Starting a rotation says best what is wrong with it.
			return false, nil
		}
		given, _ := pki.ParseCertificates([]byte(spec.Certificate))
		retired := 0
		for _, g := range authority.Generations {
			sameChain := len(g.Chain) > 0 && slices.ContainsFunc(given, g.Chain[0].Equal) &&
				!slices.ContainsFunc(given, func(other *x509.Certificate) bool { return !slices.ContainsFunc(g.Chain, other.Equal) })
			switch {
			case !pki.SameKey(g.PublicKey, key.Public()) || !sameChain && authority.Name != ca.ServiceAccount:
			case g.State != ca.GenerationRetired:
				return true, nil
			default:
				retired = g.Number
			}
		}
		// A provisioning script that runs again must not undo a rotation.
		if retired != 0 {
			err = problem.New(problem.Conflict, "that is generation %d of CA %q, which is retired, so importing it would undo a rotation. If that is meant, start a rotation to it.", retired, authority.Name)
		}
		return false, err
	case spec.External:
		return len(latest.CSR) > 0 || len(latest.Chain) > 0 && !pki.IsRoot(latest.Chain[0]), nil
	}
	keyType, err := policy.ParseKeyType(spec.KeyType, "")
	if present := latest.KeyType(); err == nil && keyType != "" && string(keyType) != present {
		err = problem.New(problem.Conflict, "CA %q has a %s key, and PUT never replaces a key. Rotate it to the new type.", authority.Name, present)
	}
	return true, err
}

// create reports false if someone else has created the CA meanwhile.
func (s *Service) create(ctx context.Context, by ca.Actor, c *ca.Cluster, name string, spec Spec) (created bool, err error) {
	if c.Name == ca.SystemCluster || name == ca.ServiceAccount {
		return false, problem.New(problem.Invalid, "cluster %q cannot have a CA %q; choose another name or cluster", c.Name, name)
	}
	material, err := s.prepare(c, name, nil, spec)
	if err != nil {
		return false, err
	}
	g := &ca.Generation{Cluster: c.Name, CA: name, Number: 1, State: ca.GenerationActive}
	if material.External {
		g.State = ca.GenerationPending
	}
	if err := signer.InitGeneration(g, material, s.Store.Now()); err != nil {
		return false, err
	}
	err = s.Store.Change(ctx, by, c.Name, func(tx *store.Tx, c *ca.Cluster) error {
		if _, missing := c.CA(name); missing == nil {
			return nil
		}
		created = true
		tx.Record("ca.create", name, "%s, %s, imported: %t", g.KeyType(), g.State, material.Chain != nil)
		return s.addGeneration(ctx, tx, c, g, material.Key)
	})
	return created, err
}

// Complete takes back the PEM certificates that an outside root made for the pending generation.
func (s *Service) Complete(ctx context.Context, by ca.Actor, cluster, name, certificates string) (*CAStatus, error) {
	_, seen, err := s.find(ctx, cluster, name)
	if err != nil {
		return nil, err
	}
	g := latestGeneration(seen)
	chain, err := policy.ParseCAChain(certificates, g.PublicKey, s.Store.Now())
	switch waiting := g.State == ca.GenerationPending; {
	case !waiting && err == nil && hasCertificate(g, chain[0]):
		return s.CA(ctx, cluster, name)
	case !waiting:
		return nil, problem.New(problem.Conflict, "CA %q waits for no certificate. Get a CSR first with: caserver ca rotate %s --cluster %s --external", name, name, cluster)
	case err != nil:
		return nil, err
	}
	var cross []*x509.Certificate
	if r := seen.Rotation; r.Running() {
		if cross, err = s.crossCertificates(ctx, r, seen.Generation(r.From), chain); err != nil {
			return nil, err
		}
	}
	err = s.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *ca.Cluster) error {
		authority, err := c.CA(name)
		if err != nil {
			return err
		}
		switch latest := latestGeneration(authority); {
		case hasCertificate(latest, chain[0]):
			return nil
		case latest.ID != g.ID || latest.State != ca.GenerationPending:
			return changedMeanwhile(name)
		}
		return complete(ctx, tx, c, authority, chain, cross)
	})
	if err != nil {
		return nil, err
	}
	return s.CA(ctx, cluster, name)
}

func latestGeneration(authority *ca.CA) *ca.Generation {
	return authority.Generation(len(authority.Generations))
}

func hasCertificate(g *ca.Generation, certificate *x509.Certificate) bool {
	return len(g.Chain) > 0 && g.Chain[0].Equal(certificate)
}

// complete makes the pending generation the first of its CA, or stages it in a rotation.
func complete(ctx context.Context, tx *store.Tx, c *ca.Cluster, authority *ca.CA, chain, cross []*x509.Certificate) error {
	g := latestGeneration(authority)
	var r *ca.Rotation
	changed := states{g.Number: ca.GenerationActive}
	if authority.Rotation.Running() {
		// Days may have passed since the start checked this.
		evidence, err := tx.Evidence(ctx, c, authority)
		if err != nil {
			return err
		}
		if refusals := checkPrograms(authority, evidence, authority.Rotation.Compromised); len(refusals) > 0 {
			return refusals[0]
		}
		r, changed = advance(authority, tx.Now)
		if err := checkChain(ctx, tx, c, r, authority.Generation(r.From), chain); err != nil {
			return err
		}
	}
	if err := tx.SetChain(ctx, g, chain, cross); err != nil {
		return err
	}
	tx.Record("ca.complete", authority.Name, "generation %d is signed by %s", g.Number, chain[0].Issuer)
	return tx.SaveRotation(ctx, authority, r, changed)
}

// ReviveServing renews the service's own CA at once if it has expired, since nobody could reach the service to do it.
func (s *Service) ReviveServing(ctx context.Context) error {
	const cluster, name = ca.SystemCluster, ca.ServingCA
	// At worst a running rotation must end, and then another run its three steps.
	for range 8 {
		_, authority, err := s.find(ctx, cluster, name)
		if err != nil {
			return err
		}
		active, err := authority.Active()
		if err != nil || pki.ChainEnd(active.Chain).After(s.Store.Now()) {
			return err
		}
		spec := Spec{Acknowledge: true}
		if pki.IsRoot(active.Chain[0]) {
			spec.Mode = ca.ModeRenew
		}
		if !authority.Rotation.Running() {
			err = s.start(ctx, ca.ServiceActor, cluster, name, spec)
		} else if _, err = s.Advance(ctx, ca.ServiceActor, cluster, name, Advance{Force: true}); problem.IsRefusal(err) {
			_, err = s.Abort(ctx, ca.ServiceActor, cluster, name)
		}
		if err != nil && !problem.IsRefusal(err) {
			return err
		}
	}
	return nil
}
