package store

import (
	"context"
	"time"

	"caserver/internal/problem"
)

const (
	checkTimeout = 3 * time.Second
	// unreadyFor is how long a write that found no space, or never ended, keeps the service unready.
	unreadyFor = 5 * time.Second
)

var errUnavailable = problem.New(problem.Unavailable, "the service cannot use its database now. Try again shortly; if this lasts, see the service's log.")

// Check fails unless a certificate could be stored now. Callers share one query, since anyone can ask for
// /readyz and the shared commit uses the same connections.
func (s *Store) Check(ctx context.Context) error {
	_, err, _ := s.checking.Do("", func() (any, error) { return nil, s.check(ctx) })
	return err
}

func (s *Store) check(ctx context.Context) error {
	// The outcome is shared, so one impatient caller must not decide it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), checkTimeout)
	defer cancel()
	var oldestReader uint
	var readOnly bool
	err := s.reserved.QueryRow(ctx, "SELECT oldest_reader, current_setting('transaction_read_only')::boolean FROM schema_compatibility").Scan(&oldestReader, &readOnly)
	var why string
	switch {
	case err != nil:
		why = cause(err)
	case readOnly:
		why = "it is read-only"
	case oldestReader > schemaVersion():
		why = "its schema needs a newer caserver; upgrade this replica"
	}
	// What was opened during a silence may be waiting still when it ends.
	if silent := err != nil && ctx.Err() != nil; silent || why == "" && s.databaseDown.Load() {
		s.reconnect()
		s.sockets.closeAll()
	}
	if why != "" {
		s.upSince.Store(s.Now().UnixNano())
	}
	if down := why != ""; s.databaseDown.Swap(down) != down {
		s.reconnect()
		if down {
			s.config.Log.Error("the database cannot be used", "cause", why)
		} else {
			s.config.Log.Info("the database is back")
		}
	}
	if readOnly {
		s.reconnect()
	}
	if why != "" || time.Now().UnixNano() < s.unreadyUntil.Load() {
		return errUnavailable
	}
	return nil
}

// Uptime is how long this replica has been able to take reports without a break.
func (s *Store) Uptime() time.Duration { return s.Now().Sub(time.Unix(0, s.upSince.Load())) }

// watch keeps databaseDown current, so that a request is refused at once instead of waiting for a database that is silent.
func (s *Store) watch(ctx context.Context) {
	for {
		pause := time.Second
		if s.Check(ctx) != nil {
			pause = 100 * time.Millisecond
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// reconnect drops the pooled connections, since what broke one has most likely broken all.
func (s *Store) reconnect() {
	s.pool.Reset()
	s.reserved.Reset()
}

// cannotStore notes a failure that the health check, which only reads, would not see.
func (s *Store) cannotStore(why string) {
	if now := time.Now(); s.unreadyUntil.Swap(now.Add(unreadyFor).UnixNano()) < now.UnixNano() {
		s.config.Log.Error("the database cannot store a change", "cause", why)
	}
}
