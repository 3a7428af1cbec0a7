package revocation

import (
	"context"
	"crypto/x509"
	"errors"
	"math/big"
	"sync"
	"sync/atomic"
	"time"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

const (
	// A list is rebuilt long before it expires, so that an outage of the service is not one of its consumers.
	listLifetime = 7 * 24 * time.Hour
	listRefresh  = 24 * time.Hour
	buildTimeout = time.Minute
)

// Combined stands for the list of all trusted generations.
const Combined = 0

// A List is a signed revocation list.
type List struct {
	*store.CRL
	// PEM encodes the list once, for those who ask.
	PEM func() []byte
	// checked is when the search for this list began; it holds every revocation that had returned by then.
	checked time.Time
}

type listKey struct {
	ca         int64
	generation int
}

// A slot holds the latest list, and lets one caller at a time fetch the next.
type slot struct {
	latest   atomic.Pointer[List]
	updating sync.Mutex
}

func (l *List) current(version int64, now time.Time) bool {
	return l != nil && l.Version == version && now.Before(l.RefreshAt) && l.BuiltAt.Sub(now) < time.Minute
}

// List returns a list that holds every revocation that has returned, on any replica. While the database is
// away it returns the last one known, for as long as that is valid.
func (s *Service) List(ctx context.Context, cluster, name string, generation int) (*List, error) {
	asked := time.Now()
	c, err := s.Store.LastKnownCluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	ca, _, err := listSigner(c, name, generation)
	if err != nil {
		return nil, err
	}
	slot := s.slot(ca, generation)
	version, err := s.Store.CRLVersion(ctx, ca)
	var list *List
	if err == nil {
		list, err = s.update(ctx, slot, c, ca, generation, version, asked)
	}
	if known := slot.latest.Load(); problem.CodeOf(err) == problem.Unavailable && known != nil && s.Store.Now().Sub(known.BuiltAt) < listLifetime && s.Store.Check(ctx) != nil {
		return known, nil
	}
	return list, err
}

func (s *Service) slot(ca *store.CA, generation int) *slot {
	key := listKey{ca.ID, generation}
	value, ok := s.lists.Load(key)
	if !ok {
		value, _ = s.lists.LoadOrStore(key, &slot{})
	}
	return value.(*slot)
}

func (s *Service) update(ctx context.Context, slot *slot, c *store.Cluster, ca *store.CA, generation int, version int64, asked time.Time) (*List, error) {
	if list := slot.latest.Load(); list.current(version, s.Store.Now()) {
		return list, nil
	}
	slot.updating.Lock()
	defer slot.updating.Unlock()
	if list := slot.latest.Load(); list.current(version, s.Store.Now()) || list != nil && list.checked.After(asked) {
		return list, nil
	}
	// Others wait for this list, so it does not end with the request that started it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), buildTimeout)
	defer cancel()
	checked := time.Now()
	crl, err := s.Store.UpdateCRL(ctx, ca, generation, func(tx *store.Tx, previous int64) (*store.CRL, error) {
		return s.build(ctx, tx, c.Name, ca.Name, generation, previous)
	})
	if err != nil {
		return nil, err
	}
	list := &List{CRL: crl, checked: checked, PEM: sync.OnceValue(func() []byte { return pki.Encode("X509 CRL", crl.DER) })}
	slot.latest.Store(list)
	return list, nil
}

// listSigner finds the generation that signs a list.
func listSigner(c *store.Cluster, name string, generation int) (*store.CA, *store.Generation, error) {
	ca, g, err := c.Signing(name)
	if err != nil || generation == Combined {
		return ca, g, err
	}
	if g = ca.Generation(generation); g == nil || g.State == openapi.GenerationStatePending || g.State == openapi.GenerationStateRetired {
		return nil, nil, problem.New(problem.NotFound, "CA %q has no trusted generation %d. Fetch its crl.der, which covers all that are.", name, generation)
	}
	return ca, g, nil
}

func (s *Service) build(ctx context.Context, tx *store.Tx, cluster, name string, generation int, previous int64) (*store.CRL, error) {
	c, err := tx.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	ca, g, err := listSigner(c, name, generation)
	if err != nil {
		return nil, err
	}
	covered := []*store.Generation{g}
	if generation == Combined {
		covered = ca.Trusted()
		// Until the rotation is done, some node may still trust the generation that it retired.
		if ca.Rotation.Running() {
			covered = append(covered, ca.Generation(ca.Rotation.From))
		}
	}
	entries, err := tx.CRLEntries(ctx, ca.Lineage(covered...))
	if err != nil {
		return nil, err
	}
	// The clock keeps numbers rising even after a restore from an old backup.
	crl := &store.CRL{Number: max(previous+1, tx.Now.UnixMilli()), BuiltAt: tx.Now, RefreshAt: tx.Now.Add(listRefresh)}
	crl.DER, err = s.Signer.SignCRL(g, &x509.RevocationList{
		Number: big.NewInt(crl.Number), ThisUpdate: tx.Now.Add(-policy.Backdate), NextUpdate: tx.Now.Add(listLifetime), RevokedCertificateEntries: entries,
	})
	return crl, err
}

// Refresh keeps every CA's combined list fresh and in memory, whether or not anyone fetches it.
func (s *Service) Refresh(ctx context.Context, clusters []*store.Cluster) error {
	asked := time.Now()
	states, err := s.Store.CRLStates(ctx)
	if err != nil {
		return err
	}
	live := map[int64]bool{}
	var failures []error
	for _, c := range clusters {
		for _, ca := range c.CAs {
			if _, _, err := c.Signing(ca.Name); err != nil || ctx.Err() != nil {
				continue
			}
			live[ca.ID] = true
			if _, err := s.update(ctx, s.slot(ca, Combined), c, ca, Combined, states[ca.ID].Version, asked); problem.CodeOf(err) == problem.Unavailable {
				return err
			} else if !problem.IsRefusal(err) {
				failures = append(failures, err)
			}
		}
	}
	for key, value := range s.lists.Range {
		if list := value.(*slot).latest.Load(); !live[key.(listKey).ca] && list != nil && list.checked.Before(asked.Add(-time.Hour)) {
			s.lists.Delete(key)
		}
	}
	return errors.Join(failures...)
}
