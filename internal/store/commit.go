package store

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/pki"
	"caserver/internal/problem"
)

const (
	// QueueBound is the most certificates that may be between signing and their commit.
	QueueBound = 2048
	// largestBatch bounds how long one commit keeps a cluster's lock.
	largestBatch  = 512
	commitTimeout = 10 * time.Second
	// calmAfter is how many candidates in a row must have been alone before the next is expected to be.
	calmAfter = 2
)

// ErrOverloaded is the refusal of a request that finds the queue full.
var ErrOverloaded = problem.New(problem.Overloaded, "the service has %d signing requests in progress. Try again in a second.", QueueBound)

// traffic is the candidates that are being signed or committed.
type traffic struct {
	queue chan *Candidate
	// committing is held for each commit, so that a replica has one at a time.
	committing sync.Mutex
	present    atomic.Int64
	loners     atomic.Int64
}

// arrive reports whether the candidate is likely to have its commit to itself.
func (t *traffic) arrive() bool {
	if t.present.Add(1) > 1 {
		t.loners.Store(0)
		return false
	}
	return t.loners.Add(1) > calmAfter
}

// Commit signs a certificate, and returns nil once it is durable. Certificates that arrive during one commit share
// the next. After any other result the certificate must not leave the process, though a lost connection may have
// stored it.
func (s *Store) Commit(ctx context.Context, c *Candidate) error {
	if s.away.Load() {
		return errUnavailable
	}
	alone := s.traffic.arrive()
	defer s.traffic.present.Add(-1)
	if alone && !s.pooled && s.traffic.committing.TryLock() {
		defer s.traffic.committing.Unlock()
		return s.commitAlone(context.WithoutCancel(ctx), c)
	}
	if err := c.sign(); err != nil {
		return err
	}
	c.done = make(chan error, 1)
	select {
	case s.traffic.queue <- c:
	default:
		return ErrOverloaded
	}
	select {
	case err := <-c.done:
		return err
	case <-ctx.Done():
		return errUnavailable
	}
}

// QueueLength is the number of certificates that wait for the next commit.
func (s *Store) QueueLength() int { return len(s.traffic.queue) }

// commitAlone saves a lone request the handover to the writer, and signs while the database works.
func (s *Store) commitAlone(ctx context.Context, c *Candidate) error {
	sign := sync.OnceValue(c.sign)
	var unsigned error
	refused, err := s.commitThrough(ctx, 1, func(ctx context.Context, conn *pgx.Conn) (refusals, error) {
		return commitInHalves(ctx, conn, c, func() error { unsigned = sign(); return unsigned })
	})
	return cmp.Or(unsigned, err, refused.of(0))
}

func (s *Store) write(ctx context.Context) {
	queue := s.traffic.queue
	var waiting []*Candidate
	for {
		if len(waiting) == 0 {
			select {
			case c := <-queue:
				waiting = append(waiting, c)
				// The writer is woken ahead of requests that are ready to sign, and would spend a commit on this one alone.
				runtime.Gosched()
			case <-ctx.Done():
				return
			}
		}
		s.traffic.committing.Lock()
		for len(waiting) < largestBatch && len(queue) > 0 {
			waiting = append(waiting, <-queue)
		}
		var batch []*Candidate
		batch, waiting = separateRivals(waiting)
		s.commitShared(ctx, batch)
		s.traffic.committing.Unlock()
	}
}

// separateRivals holds back a certificate that wants the same claim or key as an earlier one. The gate judges
// each row by what was committed before, so rivals need a commit each.
func separateRivals(waiting []*Candidate) (batch, later []*Candidate) {
	claims, keys := map[string]bool{}, make(map[pki.KeyHash]*Candidate, len(waiting))
	for _, c := range waiting {
		if rival := keys[c.KeyHash]; claims[c.Claim] || rival != nil && (rival.Cluster != c.Cluster || rival.Holder != c.Holder) {
			later = append(later, c)
			continue
		}
		claims[c.Claim], keys[c.KeyHash] = c.Claim != "", c
		batch = append(batch, c)
	}
	return batch, later
}

// commitShared answers every candidate of a batch. What is wrong with one never fails another.
func (s *Store) commitShared(ctx context.Context, batch []*Candidate) {
	refused, err := s.commitThrough(ctx, len(batch), func(ctx context.Context, conn *pgx.Conn) (refusals, error) {
		return commitWhole(ctx, conn, batch)
	})
	if err != nil && problem.CodeOf(err) != problem.Unavailable && len(batch) > 1 {
		// The database rejects some row, and does not say which.
		s.commitShared(ctx, batch[:len(batch)/2])
		s.commitShared(ctx, batch[len(batch)/2:])
		return
	}
	var blameless []*Candidate
	for i, c := range batch {
		if verdict := cmp.Or(err, refused.of(i)); verdict == nil && len(refused) > 0 {
			blameless = append(blameless, c)
		} else {
			c.done <- verdict
		}
	}
	if len(blameless) > 0 {
		s.commitShared(ctx, blameless)
	}
}

// commitThrough runs a transaction that takes a number of certificates through the gate.
func (s *Store) commitThrough(ctx context.Context, certificates int, transaction func(context.Context, *pgx.Conn) (refusals, error)) (refused refusals, err error) {
	try := func() error {
		if s.away.Load() {
			return errUnavailable
		}
		ctx, cancel := context.WithTimeout(ctx, commitTimeout)
		defer cancel()
		conn, err := s.reserved.Acquire(ctx)
		if err != nil {
			return err
		}
		defer conn.Release()
		if err = learnCandidates(ctx, conn.Conn()); err == nil {
			refused, err = transaction(ctx, conn.Conn())
		}
		return err
	}
	began := time.Now()
	if err = try(); misfit(err) {
		s.reconnect()
		err = try()
	}
	// Another cluster's commit can take a key at the same moment. The next try sees it, and refuses only that row.
	for tries := 0; (sqlState(err) == "23505" || sqlState(err) == "40P01") && tries < 3; tries++ {
		err = try()
	}
	if errors.Is(err, context.DeadlineExceeded) {
		s.cannotStore("a commit did not end in time; check the synchronous standby, the disk, and what holds locks")
	}
	if err == nil && s.config.OnCommit != nil {
		s.config.OnCommit(certificates, time.Since(began))
	}
	return refused, s.fault(err)
}
