package rotation

import (
	"bytes"
	"context"
	"crypto/x509"
	"slices"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// maxCrossCertificates bounds the cross-certificates that a leaf carries, however often its CA is rotated. Java's servers
// refuse a chain of more than eight.
const maxCrossCertificates = 7

// prepare makes or reads the key of the generation that follows old, which is nil for a new CA.
func (s *Service) prepare(c *ca.Cluster, name string, old *ca.Generation, spec Spec) (m signer.Material, err error) {
	mode, err := policy.ParseChoice("mode", spec.Mode, "", ca.ModeReplace, ca.ModeRenew)
	if err != nil {
		return m, err
	}
	renew, imported, keys := mode == ca.ModeRenew, spec.Certificate != "" || spec.Key != "", name == ca.ServiceAccount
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
		return m, problem.New(problem.Invalid, "%s", fault)
	}
	switch {
	case imported && keys:
		m.Key, err = signer.ImportServiceAccountKey(spec.Key)
	case imported:
		m, err = signer.ImportCA(spec.Certificate, spec.Key, s.Store.Now())
	case renew:
		// Only its issuer can renew an intermediate.
		m.Renews, m.External = old.Chain[0], spec.External || !pki.IsRoot(old.Chain[0])
		m.Key, err = s.Signer.KeyOf(old)
	default:
		m.External = spec.External
		m.Key, err = generateKey(c, old, spec.KeyType)
	}
	if err != nil {
		return m, err
	}
	if same := old != nil && pki.SameKey(old.PublicKey, m.Key.Public()); same && (keys || spec.Compromised || mode == ca.ModeReplace) || !same && renew {
		return m, problem.New(problem.CAInvalid, "renewing keeps the present key, and replacing needs another. Check the key and the mode.")
	}
	if m.Lifetime, err = policy.ParseDuration("ttl", spec.TTL); m.Lifetime > 100*365*24*time.Hour {
		err = problem.New(problem.TTLTooLong, "a CA lasts 100 years at most; shorten ttl")
	}
	return m, err
}

// generateKey keeps the old generation's type of key unless another is asked for.
func generateKey(c *ca.Cluster, old *ca.Generation, asked pki.KeyType) (signer.Key, error) {
	fallback := c.KeyType
	if old != nil {
		if same, err := policy.ParseKeyType(pki.KeyType(old.KeyType()), ""); err == nil {
			fallback = same
		}
	}
	keyType, err := policy.ParseKeyType(asked, fallback)
	if err != nil {
		return signer.Key{}, err
	}
	return signer.GenerateKey(keyType)
}

// crossCertificates returns what leads from a new generation's chain to the generations before it.
func (s *Service) crossCertificates(ctx context.Context, r *ca.Rotation, old *ca.Generation, chain []*x509.Certificate) ([]*x509.Certificate, error) {
	now := s.Store.Now()
	switch {
	case r.Mode == ca.ModeRenew:
		return old.Cross, nil
	case r.Compromised || old.CA == ca.NodeCA || old.CA == ca.ServiceAccount:
		return nil, nil
	case policy.CannotCrossSign(old.Chain[0], now) != "":
		return nil, nil
	}
	cross, err := s.Signer.CrossSign(ctx, old, chain[0], now)
	chain = slices.Concat([]*x509.Certificate{cross}, old.Intermediates)
	return chain[:min(len(chain), maxCrossCertificates)], err
}

// addGeneration seals and stores a generation. Its key may be no other CA's, or the two would not be separate trust anchors.
func (s *Service) addGeneration(ctx context.Context, tx *store.Tx, c *ca.Cluster, g *ca.Generation, key signer.Key) error {
	for _, other := range c.CAs {
		if other.Name != g.CA && len(other.Lineage(g)) > 0 {
			return problem.New(problem.CAInvalid, "that is the key of CA %q, and trusting one would mean trusting the other. Use a new key.", other.Name)
		}
	}
	masterKeys, err := tx.MasterKeyIDs(ctx)
	if err != nil {
		return err
	}
	if err := s.Signer.Seal(g, key, masterKeys); err != nil {
		return err
	}
	return tx.AddGeneration(ctx, g)
}

// checkChain holds a new generation's chain, if it has one yet, to what it must sign and verify.
func checkChain(ctx context.Context, tx *store.Tx, c *ca.Cluster, r *ca.Rotation, old *ca.Generation, chain []*x509.Certificate) error {
	if len(chain) == 0 {
		return nil
	}
	if err := checkConstraints(ctx, tx, c, old.CA, chain); err != nil || r.Mode != ca.ModeRenew {
		return err
	}
	present, renewal := old.Chain[0], chain[0]
	sameSubject := bytes.Equal(renewal.RawSubject, present.RawSubject)
	sameKeyID := len(present.SubjectKeyId) == 0 || bytes.Equal(renewal.SubjectKeyId, present.SubjectKeyId)
	if !sameSubject || !sameKeyID || renewal.Equal(present) {
		return problem.New(problem.CAInvalid, "a renewal is a new certificate with the present subject (%s) and key identifier, or the present leaves would not verify under it. Have it signed so, or replace the key.", present.Subject)
	}
	return nil
}

// checkConstraints refuses a CA whose name constraints forbid some node's certificate now, rather than halfway
// through the rotation.
func checkConstraints(ctx context.Context, tx *store.Tx, c *ca.Cluster, caName string, chain []*x509.Certificate) error {
	if !slices.ContainsFunc(chain, policy.Constrained) {
		return nil
	}
	for page := (ca.Page{Limit: 1000}); ; {
		nodes, cursor, err := tx.FindNodes(ctx, c, store.NodeFilter{}, page)
		if err != nil {
			return err
		}
		for _, n := range nodes {
			for _, p := range c.Profiles {
				if p.CA != caName || n.Revoked || !p.Serves(n.Node) {
					continue
				}
				if err := policy.CheckIssuer(c, p, n.Node, chain); err != nil {
					return problem.New(problem.CAInvalid, "for node %q, %v", n.Name, err)
				}
			}
		}
		if page.Cursor = cursor; cursor == "" {
			return nil
		}
	}
}
