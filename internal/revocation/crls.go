package revocation

import (
	"context"
	"crypto/x509"
	"errors"
	"math/big"
	"sync"
	"sync/atomic"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

const (
	// A CRL is rebuilt long before it expires, so that an outage of the service is not one of its consumers.
	crlLifetime  = 7 * 24 * time.Hour
	crlRefresh   = 24 * time.Hour
	buildTimeout = time.Minute
)

// Combined stands for the CRL of all trusted generations.
const Combined = 0

// A CRL is a signed revocation list.
type CRL struct {
	*store.CRL
	// PEM encodes the CRL once, for those who ask.
	PEM func() []byte
	// checked is when the search for this CRL began; it holds every revocation that had returned by then.
	checked time.Time
}

type crlKey struct {
	caID       int64
	generation int
}

// A cachedCRL holds the latest CRL, and lets one caller at a time fetch the next.
type cachedCRL struct {
	latest   atomic.Pointer[CRL]
	updating sync.Mutex
}

// isCurrent is false for a CRL that is dated ahead too, as one is after the clock was put back.
func isCurrent(crl *store.CRL, version int64, now time.Time) bool {
	return crl.Version == version && now.Before(crl.RefreshAt) && crl.BuiltAt.Sub(now) < time.Minute
}

// CRL returns a CRL that holds every revocation that has returned, on any replica. While the database is
// down it returns the last one known, for as long as that is valid.
func (s *Service) CRL(ctx context.Context, cluster, name string, generation int) (*CRL, error) {
	asked := time.Now()
	c, err := s.Store.LastKnownCluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	authority, _, err := crlSigner(c, name, generation)
	if err != nil {
		return nil, err
	}
	cached := s.cached(authority, generation)
	version, err := s.Store.CRLVersion(ctx, authority)
	var crl *CRL
	if err == nil {
		crl, err = s.update(ctx, cached, c, authority, generation, version, asked)
	}
	known := cached.latest.Load()
	usable := known != nil && s.Store.Now().Sub(known.BuiltAt) < crlLifetime
	if problem.CodeOf(err) == problem.Unavailable && usable && s.Store.Check(ctx) != nil {
		return known, nil
	}
	return crl, err
}

// CRLOfEachIssuer returns the combined CRL, and that of every other trusted key. OpenSSL looks for a CRL from a
// certificate's own issuer, and refuses the certificate if it finds none.
func (s *Service) CRLOfEachIssuer(ctx context.Context, cluster, name string) ([]*CRL, error) {
	c, err := s.Store.LastKnownCluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	authority, _, err := c.Signing(name)
	if err != nil {
		return nil, err
	}
	var crls []*CRL
	for _, generation := range issuers(authority) {
		crl, err := s.CRL(ctx, cluster, name, generation)
		// A rotation may have retired it meanwhile.
		if generation != Combined && problem.CodeOf(err) == problem.NotFound {
			continue
		} else if err != nil {
			return nil, err
		}
		crls = append(crls, crl)
	}
	return crls, nil
}

// issuers names one CRL for each trusted key of a CA that signs. A renewal keeps the key.
func issuers(authority *ca.CA) []int {
	trusted, generations := authority.Trusted(), []int{Combined}
	for _, g := range trusted[1:] {
		if g.KeyHash != trusted[0].KeyHash {
			generations = append(generations, g.Number)
		}
	}
	return generations
}

func (s *Service) cached(authority *ca.CA, generation int) *cachedCRL {
	key := crlKey{authority.ID, generation}
	value, ok := s.crls.Load(key)
	if !ok {
		value, _ = s.crls.LoadOrStore(key, &cachedCRL{})
	}
	return value.(*cachedCRL)
}

func (s *Service) update(ctx context.Context, cached *cachedCRL, c *ca.Cluster, authority *ca.CA, generation int, version int64, asked time.Time) (*CRL, error) {
	if crl := cached.latest.Load(); crl != nil && isCurrent(crl.CRL, version, s.Store.Now()) {
		return crl, nil
	}
	cached.updating.Lock()
	defer cached.updating.Unlock()
	if crl := cached.latest.Load(); crl != nil && (isCurrent(crl.CRL, version, s.Store.Now()) || crl.checked.After(asked)) {
		return crl, nil
	}
	// Others wait for this CRL, so it does not end with the request that started it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), buildTimeout)
	defer cancel()
	checked := time.Now()
	stored, err := s.fetchOrBuild(ctx, c.Name, authority.Name, generation)
	if err != nil {
		return nil, err
	}
	crl := &CRL{CRL: stored, checked: checked, PEM: sync.OnceValue(func() []byte { return pki.Encode("X509 CRL", stored.DER) })}
	cached.latest.Store(crl)
	return crl, nil
}

// crlSigner finds the generation that signs a CRL.
func crlSigner(c *ca.Cluster, name string, generation int) (*ca.CA, *ca.Generation, error) {
	authority, g, err := c.Signing(name)
	if err != nil || generation == Combined {
		return authority, g, err
	}
	if g = authority.Generation(generation); g == nil || g.State == ca.GenerationPending || g.State == ca.GenerationRetired {
		return nil, nil, problem.New(problem.NotFound, "CA %q has no trusted generation %d. Fetch its crl.der, which covers all that are.", name, generation)
	}
	return authority, g, nil
}

// fetchOrBuild returns the stored CRL, and first replaces it if it is out of date. It signs outside any transaction,
// so two replicas may build at once. The one that stores second starts again, and usually finds the other's.
func (s *Service) fetchOrBuild(ctx context.Context, cluster, name string, generation int) (*store.CRL, error) {
	for {
		var authority *ca.CA
		var g *ca.Generation
		var stored store.CRL
		var version int64
		var entries []x509.RevocationListEntry
		now := s.Store.Now()
		err := s.Store.Read(ctx, func(r *store.Reader) error {
			c, err := r.Cluster(ctx, cluster)
			if err != nil {
				return err
			}
			if authority, g, err = crlSigner(c, name, generation); err != nil {
				return err
			}
			if version, err = r.CRLVersion(ctx, authority); err != nil {
				return err
			}
			if stored, err = r.StoredCRL(ctx, authority, generation, version); err != nil || isCurrent(&stored, version, now) {
				return err
			}
			entries, err = r.CRLEntries(ctx, authority.Lineage(covered(authority, g, generation)...), now)
			return err
		})
		if err != nil || isCurrent(&stored, version, now) {
			return &stored, err
		}
		// The clock keeps numbers rising even after a restore from an old backup.
		built := &store.CRL{Version: version, Number: max(stored.Number+1, now.UnixMilli()), BuiltAt: now, RefreshAt: now.Add(crlRefresh)}
		built.DER, err = s.Signer.SignCRL(ctx, g, &x509.RevocationList{
			Number: big.NewInt(built.Number), ThisUpdate: now.Add(-policy.Backdate), NextUpdate: now.Add(crlLifetime), RevokedCertificateEntries: entries,
		})
		if err != nil {
			return nil, err
		}
		if replaced, err := s.Store.ReplaceCRL(ctx, authority, generation, stored.Number, built); replaced || err != nil {
			return built, err
		}
	}
}

// covered lists the generations whose certificates are on a CRL that g signs.
func covered(authority *ca.CA, g *ca.Generation, generation int) []*ca.Generation {
	if generation != Combined {
		return []*ca.Generation{g}
	}
	// Until the rotation is done, some node may still trust the generation that it retired.
	if authority.Rotation.Running() {
		return append(authority.Trusted(), authority.Generation(authority.Rotation.From))
	}
	return authority.Trusted()
}

// Refresh keeps the CRL of each issuer fresh and in memory, whether or not anyone fetches it.
func (s *Service) Refresh(ctx context.Context, clusters []*ca.Cluster) error {
	asked := time.Now()
	states, err := s.Store.CRLStates(ctx)
	if err != nil {
		return err
	}
	live := map[int64]bool{}
	var failures []error
	for _, c := range clusters {
		for _, authority := range c.CAs {
			if _, _, err := c.Signing(authority.Name); err != nil || ctx.Err() != nil {
				continue
			}
			live[authority.ID] = true
			for _, generation := range issuers(authority) {
				if _, err := s.update(ctx, s.cached(authority, generation), c, authority, generation, states[authority.ID].Version, asked); problem.CodeOf(err) == problem.Unavailable {
					return err
				} else if !problem.IsRefusal(err) {
					failures = append(failures, err)
				}
			}
		}
	}
	for key, value := range s.crls.Range {
		if crl := value.(*cachedCRL).latest.Load(); !live[key.(crlKey).caID] && crl != nil && crl.checked.Before(asked.Add(-time.Hour)) {
			s.crls.Delete(key)
		}
	}
	return errors.Join(failures...)
}
