package rotation

import (
	"context"
	"crypto/x509"
	"slices"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
	"caserver/openapi"
)

// PutCA creates a CA, or starts rotating one to an imported certificate or an outside root. What it has done once
// it does not do again. It reports whether the CA is new.
func (s *Service) PutCA(ctx context.Context, by store.Actor, cluster, name string, spec openapi.CASpec) (described *openapi.CA, created bool, err error) {
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, false, err
	}
	wanted := openapi.RotationSpec{KeyType: spec.KeyType, TTL: spec.TTL, Certificate: spec.Certificate, Key: spec.Key, External: spec.External}
	if ca, missing := c.CA(name); missing != nil {
		if created, err = s.create(ctx, by, c, name, wanted); err == nil && !created {
			return s.PutCA(ctx, by, cluster, name, spec)
		}
	} else if has, refusal := alreadyHas(ca, spec); refusal != nil {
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
func alreadyHas(ca *store.CA, spec openapi.CASpec) (bool, error) {
	latest := ca.Generations[0]
	for _, g := range ca.Generations {
		if g.State != openapi.GenerationStateRetired {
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
		for _, g := range ca.Generations {
			sameChain := len(g.Chain) > 0 && slices.ContainsFunc(given, g.Chain[0].Equal) &&
				!slices.ContainsFunc(given, func(other *x509.Certificate) bool { return !slices.ContainsFunc(g.Chain, other.Equal) })
			switch {
			case !pki.SameKey(g.PublicKey, key.Public()) || !sameChain && ca.Name != policy.ServiceAccount:
			case g.State != openapi.GenerationStateRetired:
				return true, nil
			default:
				retired = g.Number
			}
		}
		// A provisioning script that runs again must not undo a rotation.
		if retired != 0 {
			err = problem.New(problem.Conflict, "that is generation %d of CA %q, which is retired, so importing it would undo a rotation. If that is meant, start a rotation to it.", retired, ca.Name)
		}
		return false, err
	case spec.External:
		return len(latest.CSR) > 0 || len(latest.Chain) > 0 && !pki.IsRoot(latest.Chain[0]), nil
	}
	keyType, err := policy.ParseKeyType(spec.KeyType, "")
	if present := pki.KeyType(latest.PublicKey); err == nil && keyType != "" && string(keyType) != present {
		err = problem.New(problem.Conflict, "CA %q has a %s key, and PUT never replaces a key. Rotate it to the new type.", ca.Name, present)
	}
	return true, err
}

// create reports false if someone else has created the CA meanwhile.
func (s *Service) create(ctx context.Context, by store.Actor, c *store.Cluster, name string, spec openapi.RotationSpec) (created bool, err error) {
	if c.Name == policy.SystemCluster || name == policy.ServiceAccount {
		return false, problem.New(problem.Invalid, "cluster %q cannot have a CA %q; choose another name or cluster", c.Name, name)
	}
	authority, err := s.prepare(c, name, nil, spec)
	if err != nil {
		return false, err
	}
	err = s.Store.Change(ctx, by, c.Name, func(tx *store.Tx, c *store.Cluster) error {
		if _, missing := c.CA(name); missing == nil {
			return nil
		}
		created = true
		g := &store.Generation{Cluster: c.Name, CA: name, Number: 1, State: openapi.GenerationStateActive}
		if authority.External {
			g.State = openapi.GenerationStatePending
		}
		if err := s.Signer.Equip(ctx, tx, g, authority); err != nil {
			return err
		}
		if err := checkKeyIsFree(c, g); err != nil {
			return err
		}
		tx.Record("ca.create", name, "%s, %s, imported: %t", pki.KeyType(g.PublicKey), g.State, authority.Chain != nil)
		return tx.AddGeneration(ctx, g)
	})
	return created, err
}

// Complete takes back the certificate that an outside root made for the pending generation.
func (s *Service) Complete(ctx context.Context, by store.Actor, cluster, name string, in openapi.CACertificate) (*openapi.CA, error) {
	err := s.Store.Change(ctx, by, cluster, func(tx *store.Tx, c *store.Cluster) error {
		ca, err := c.CA(name)
		if err != nil {
			return err
		}
		g := ca.Generations[len(ca.Generations)-1]
		chain, err := policy.Authority(in.Certificate, g.PublicKey, tx.Now)
		switch waiting := g.State == openapi.GenerationStatePending; {
		case !waiting && err == nil && len(g.Chain) > 0 && g.Chain[0].Equal(chain[0]):
			return nil
		case !waiting:
			return problem.New(problem.Conflict, "CA %q waits for no certificate. Get a CSR first with: caserver ca rotate %s --cluster %s --external", name, name, cluster)
		case err != nil:
			return err
		}
		var r *store.Rotation
		var cross []*x509.Certificate
		changed := states{g.Number: openapi.GenerationStateActive}
		if ca.Rotation.Running() {
			// Days may have passed since the start checked this.
			evidence, err := tx.Evidence(ctx, c, ca)
			if err != nil {
				return err
			}
			if refusals := checkPrograms(ca, evidence, ca.Rotation.Compromised); len(refusals) > 0 {
				return refusals[0]
			}
			r, changed = advance(ca, tx.Now)
			if cross, err = s.admit(ctx, tx, c, r, ca.Generation(r.From), chain); err != nil {
				return err
			}
		}
		if err := tx.SetChain(ctx, g, chain, cross); err != nil {
			return err
		}
		tx.Record("ca.complete", name, "generation %d is signed by %s", g.Number, chain[0].Issuer)
		return tx.SaveRotation(ctx, ca, r, changed)
	})
	if err != nil {
		return nil, err
	}
	return s.CA(ctx, cluster, name)
}

// ReviveServing renews the service's own CA at once if it has expired, since nobody could reach the service to do it.
func (s *Service) ReviveServing(ctx context.Context) error {
	const cluster, name = policy.SystemCluster, policy.ServingCA
	// At worst a running rotation must end, and then another run its three steps.
	for range 8 {
		_, ca, err := s.find(ctx, cluster, name)
		if err != nil {
			return err
		}
		active, err := ca.Active()
		if err != nil || policy.ChainEnd(active.Chain).After(s.Store.Now()) {
			return err
		}
		spec := openapi.RotationSpec{Acknowledge: true}
		if pki.IsRoot(active.Chain[0]) {
			spec.Mode = openapi.RotationModeRenew
		}
		if !ca.Rotation.Running() {
			err = s.start(ctx, store.Service, cluster, name, spec)
		} else if _, err = s.Advance(ctx, store.Service, cluster, name, openapi.Advance{Force: true}); problem.IsRefusal(err) {
			_, err = s.Abort(ctx, store.Service, cluster, name)
		}
		if err != nil && !problem.IsRefusal(err) {
			return err
		}
	}
	return nil
}

// CA shows a CA with the trust state of each generation.
func (s *Service) CA(ctx context.Context, cluster, name string) (*openapi.CA, error) {
	c, ca, err := s.find(ctx, cluster, name)
	if err != nil {
		return nil, err
	}
	described, err := s.describe(ctx, c, ca)
	return &described, err
}

// CAs lists a cluster's CAs.
func (s *Service) CAs(ctx context.Context, cluster string) (*openapi.CAList, error) {
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	list := &openapi.CAList{Items: make([]openapi.CA, len(c.CAs))}
	for i, ca := range c.CAs {
		if list.Items[i], err = s.describe(ctx, c, ca); err != nil {
			return nil, err
		}
	}
	return list, nil
}

func (s *Service) describe(ctx context.Context, c *store.Cluster, ca *store.CA) (openapi.CA, error) {
	q, err := s.inquire(ctx, &s.Store.Reader, c, ca)
	if err != nil {
		return openapi.CA{}, err
	}
	return q.describe(), nil
}

func (q inquiry) describe() openapi.CA {
	return openapi.CA{Name: q.ca.Name, Generations: store.Map(q.ca.Generations, func(g *store.Generation) openapi.Generation {
		described := openapi.Generation{
			Number: g.Number, State: g.State, TrustState: q.trustState(g), KeyType: pki.KeyType(g.PublicKey),
			Fingerprint: g.Fingerprint(), Compromised: g.Compromised, CreatedAt: g.CreatedAt,
		}
		if len(g.Chain) > 0 {
			certificate := g.Chain[0]
			described.Subject, described.Issuer = certificate.Subject.String(), certificate.Issuer.String()
			described.NotBefore, described.NotAfter = certificate.NotBefore, policy.ChainEnd(g.Chain)
		}
		if g.State == openapi.GenerationStatePending {
			described.CSR = string(pki.Encode("CERTIFICATE REQUEST", g.CSR))
		}
		return described
	})}
}
