package inventory

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/store"
)

// A Span is the time that a survey looks ahead, in equal steps.
type Span struct {
	Step  time.Duration
	Steps int
}

// A Survey is the health of some clusters, and what ends when.
type Survey struct {
	// Clusters come worst first, and then by name.
	Clusters []Standing
	// Slots has one for each step of the span. The first holds the present moment.
	Slots []store.Slot
	// Next are the valid certificates in use that end first.
	Next []ca.Expiry
	// Authorities are the trusted generations of all CAs, soonest to end first.
	Authorities []AuthorityEnd
}

// A Standing is a cluster with what is to be said about it, the gravest first.
type Standing struct {
	ClusterHealth
	Nodes    int
	Findings []Finding
}

// Level is that of the gravest finding.
func (s Standing) Level() Level {
	if len(s.Findings) == 0 {
		return Good
	}
	return s.Findings[0].Level
}

// An AuthorityEnd is when a generation of a CA, or a CA above it, expires.
type AuthorityEnd struct {
	*ca.Generation
	NotAfter time.Time
	Level    Level
}

func authorityEnds(authority *ca.CA, now time.Time) (ends []AuthorityEnd) {
	for _, g := range authority.Trusted() {
		if len(g.Chain) > 0 {
			end := pki.ChainEnd(g.Chain)
			ends = append(ends, AuthorityEnd{g, end, Urgency("", g.Chain[0].NotBefore, end, now)})
		}
	}
	return ends
}

// Survey looks at one cluster, or with "" at all that the caller sees. It names at most maxNext certificates.
func (i *Inventory) Survey(ctx context.Context, caller *access.Caller, cluster string, span Span, maxNext int) (_ *Survey, err error) {
	scope := *caller
	if scope.ClusterID, err = caller.Narrow(ctx, &i.Store.Reader, cluster); err != nil {
		return nil, err
	}
	if cluster != "" {
		scope.Cluster = fold(cluster)
	}
	survey, now := &Survey{}, i.Store.Now()
	var overview *Overview
	var nodes map[int64]int
	work, ctx := errgroup.WithContext(ctx)
	work.Go(func() (err error) {
		overview, err = i.Overview(ctx, &scope, 0)
		return err
	})
	work.Go(func() (err error) {
		if survey.Slots, err = i.slots(ctx, scope.ClusterID, span, now); err != nil {
			return err
		}
		if nodes, err = i.Store.CountNodes(ctx, scope.ClusterID); err != nil {
			return err
		}
		survey.Next, _, err = i.Store.Ending(ctx, scope.ClusterID, now, time.Time{}, ca.Page{Limit: maxNext})
		return err
	})
	if err := work.Wait(); err != nil {
		return nil, err
	}
	// The cluster may have been deleted since its name was looked up.
	if cluster != "" && len(overview.Clusters) == 0 {
		return nil, ca.NoCluster(cluster)
	}
	for _, c := range overview.Clusters {
		survey.Clusters = append(survey.Clusters, Standing{c, nodes[c.ID], c.findings(now)})
		for _, authority := range c.CAs {
			survey.Authorities = append(survey.Authorities, authorityEnds(authority, now)...)
		}
	}
	slices.SortStableFunc(survey.Clusters, func(a, b Standing) int { return int(b.Level() - a.Level()) })
	slices.SortStableFunc(survey.Authorities, func(a, b AuthorityEnd) int { return a.NotAfter.Compare(b.NotAfter) })
	return survey, nil
}

// slots are aligned in UTC: to the hour, to midnight, or to a Monday.
func (i *Inventory) slots(ctx context.Context, clusterID int64, span Span, now time.Time) ([]store.Slot, error) {
	start := now.UTC().Truncate(span.Step)
	at := func(step int) time.Time { return start.Add(time.Duration(step) * span.Step) }
	counted, err := i.Store.Slots(ctx, clusterID, start, at(span.Steps), span.Step)
	if err != nil {
		return nil, err
	}
	slots := make([]store.Slot, span.Steps)
	for step := range slots {
		slots[step].Start = at(step)
	}
	for _, found := range counted {
		slot := &slots[max(0, found.Start.Sub(start)/span.Step)]
		slot.Count, slot.Due = found.Count, found.Due
	}
	return slots, nil
}
