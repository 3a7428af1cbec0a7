package inventory

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/store"
)

// An Overview is the health of the clusters that a caller sees.
type Overview struct {
	Clusters []ClusterHealth
	// Urgent are the certificates in use that fall due first.
	Urgent []ca.Expiry
}

// ClusterHealth is a cluster with its totals.
type ClusterHealth struct {
	*ca.Cluster
	ca.Tally
	// CRLBuiltAt says when each CA's CRL was built, by the CA's name.
	CRLBuiltAt map[string]time.Time
}

// Overview gathers complete totals, and at most the given number of single certificates.
func (i *Inventory) Overview(ctx context.Context, caller *access.Caller, maxUrgent int) (*Overview, error) {
	overview := &Overview{}
	var clusters []*ca.Cluster
	var tallies map[int64]ca.Tally
	var crls map[int64]store.CRLState
	work, ctx := errgroup.WithContext(ctx)
	work.Go(func() (err error) {
		tallies, err = i.Store.Tallies(ctx, caller.ClusterID)
		return err
	})
	work.Go(func() (err error) {
		if overview.Urgent, err = i.Store.MostUrgent(ctx, caller.ClusterID, maxUrgent); err != nil {
			return err
		}
		if crls, err = i.Store.CRLStates(ctx); err != nil {
			return err
		}
		clusters, err = i.Store.AllClusters(ctx)
		return err
	})
	if err := work.Wait(); err != nil {
		return nil, err
	}
	for _, c := range clusters {
		if !caller.Sees(c.Name) {
			continue
		}
		health := ClusterHealth{Cluster: c, Tally: tallies[c.ID], CRLBuiltAt: map[string]time.Time{}}
		for _, authority := range c.CAs {
			if builtAt := crls[authority.ID].BuiltAt; !builtAt.IsZero() {
				health.CRLBuiltAt[authority.Name] = builtAt
			}
		}
		overview.Clusters = append(overview.Clusters, health)
	}
	return overview, nil
}
