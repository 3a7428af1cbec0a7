package server

import (
	"context"
	"time"

	"caserver/internal/problem"
)

const rotationPeriod = 500 * time.Millisecond

// startJobs runs each job on every replica. Those that change shared state hold a lease in the database;
// the others keep the replica's own memory current.
func (s *Server) startJobs() {
	var ctx context.Context
	ctx, s.stopJobs = context.WithCancel(context.Background())
	s.every(ctx, rotationPeriod, "advancing rotations", func(ctx context.Context) error { return s.api.Rotation.Proceed(ctx, rotationPeriod*9/10) })
	s.every(ctx, time.Second, "renewing the HTTPS certificate", s.identity.refresh)
	s.every(ctx, 5*time.Second, "refreshing bundles and revocation lists", s.warm)
	s.every(ctx, time.Second, "checking the master key", s.watchMasterKeys)
	s.every(ctx, 10*time.Second, "counting agents", s.api.Registry.CountAgents)
	s.every(ctx, 2*time.Second, "analysing tables", s.store.AnalyseOutgrown)
	s.every(ctx, time.Minute, "revoking what nodes have lost", func(ctx context.Context) error {
		if mine, err := s.store.LeaseJob(ctx, "reconcile", time.Hour); !mine {
			return err
		}
		return s.api.Registry.ReconcileOutdated(ctx)
	})
	s.every(ctx, 10*time.Minute, "pruning", func(ctx context.Context) error {
		if mine, err := s.store.LeaseJob(ctx, "prune", time.Hour); !mine {
			return err
		}
		return s.store.Prune(ctx)
	})
}

// warm keeps in memory what must be served while the database is down.
func (s *Server) warm(ctx context.Context) error {
	clusters, err := s.store.AllClusters(ctx)
	if err != nil {
		return err
	}
	return s.api.Revocation.Refresh(ctx, clusters)
}

// every runs a job now and then repeatedly, and logs a failure when it first appears. The pause grows with the job's
// duration, so that no job takes more than about a twentieth of a core.
func (s *Server) every(ctx context.Context, period time.Duration, name string, job func(context.Context) error) {
	s.jobs.Go(func() {
		var logged string
		for {
			began := time.Now()
			run, cancel := context.WithTimeout(ctx, 2*time.Minute)
			err := job(run)
			cancel()
			rest := max(period, min(20*time.Since(began), 20*period))
			switch {
			case err == nil:
				logged = ""
			case problem.CodeOf(err) == problem.Unavailable:
				// The store has logged it.
				rest = period
			case err.Error() != logged && ctx.Err() == nil:
				logged = err.Error()
				s.config.Log.Error("a background job failed", "job", name, "error", err)
			}
			select {
			case <-ctx.Done():
				return
			case <-time.After(rest):
			}
		}
	})
}
