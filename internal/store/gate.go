package store

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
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
)

// The verdicts of the gate.
var (
	// ErrStale means that something on which the decision rested has changed, so it must be made again.
	ErrStale = errors.New("the decision rests on state that has changed")
	// ErrKey means that the key is another holder's or is compromised.
	ErrKey = errors.New("the key may not be used")
)

// ErrOverloaded is the refusal of a request that finds the queue full.
var ErrOverloaded = problem.New(problem.Overloaded, "the service has %d signing requests in progress. Try again in a second.", QueueBound)

// Conditions must still hold when a certificate is committed.
type Conditions struct {
	ClusterRevision int64
	NodeRevision    int64
	// TokenID must exist, and Credential must not be revoked.
	TokenID    string
	Credential pki.Serial
	// Claim, unless empty, must be unused, and is used up.
	Claim string
}

type queued struct {
	certificate *Certificate
	conditions  Conditions
	verdict     error
	done        chan error
}

// Commit returns nil once the certificate is durable. Certificates that arrive during one commit share the next.
// After any other result the certificate must not leave the process, though a lost connection may have stored it.
func (s *Store) Commit(ctx context.Context, certificate *Certificate, conditions Conditions) error {
	if s.away.Load() {
		return errUnavailable
	}
	q := &queued{certificate: certificate, conditions: conditions, done: make(chan error, 1)}
	select {
	case s.queue <- q:
	default:
		return ErrOverloaded
	}
	select {
	case err := <-q.done:
		return err
	case <-ctx.Done():
		return errUnavailable
	}
}

// QueueLength is the number of certificates that wait for the next commit.
func (s *Store) QueueLength() int { return len(s.queue) }

// AddCertificate passes one certificate through the same gate, as part of a larger change.
func (tx *Tx) AddCertificate(ctx context.Context, certificate *Certificate, conditions Conditions) error {
	q := &queued{certificate: certificate, conditions: conditions}
	var batch pgx.Batch
	queueGate(&batch, []*queued{q})
	if err := tx.send(ctx, &batch); err != nil {
		return err
	}
	return q.verdict
}

func (s *Store) write(ctx context.Context) {
	var waiting []*queued
	for {
		if len(waiting) == 0 {
			select {
			case q := <-s.queue:
				waiting = append(waiting, q)
				// The writer is woken ahead of requests that are ready to sign, and would spend a commit on this one alone.
				runtime.Gosched()
			case <-ctx.Done():
				return
			}
		}
		for len(waiting) < largestBatch && len(s.queue) > 0 {
			waiting = append(waiting, <-s.queue)
		}
		var batch []*queued
		batch, waiting = separateRivals(waiting)
		s.commit(ctx, batch)
	}
}

// separateRivals holds back a certificate that wants the same claim or key as an earlier one. The gate judges
// each row by what was committed before, so rivals need a commit each.
func separateRivals(waiting []*queued) (batch, later []*queued) {
	if len(waiting) == 1 {
		return waiting, nil
	}
	claims, keys := map[string]bool{}, make(map[pki.KeyHash]*Certificate, len(waiting))
	for _, q := range waiting {
		c, claim := q.certificate, q.conditions.Claim
		if rival := keys[c.KeyHash]; claims[claim] || rival != nil && (rival.Cluster != c.Cluster || rival.Holder != c.Holder) {
			later = append(later, q)
			continue
		}
		claims[claim], keys[c.KeyHash] = claim != "", c
		batch = append(batch, q)
	}
	return batch, later
}

func (s *Store) commit(ctx context.Context, rows []*queued) {
	began := time.Now()
	err := s.tryCommit(ctx, rows)
	// Another cluster's commit can take a key at the same moment. The next try sees it, and refuses only that row.
	for tries := 0; (sqlState(err) == "23505" || sqlState(err) == "40P01") && tries < 3; tries++ {
		err = s.tryCommit(ctx, rows)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		s.cannotStore("a commit did not end in time; check the synchronous standby, the disk, and what holds locks")
	}
	err = s.fault(err)
	if err != nil && problem.CodeOf(err) != problem.Unavailable && len(rows) > 1 {
		// The database rejects some row, which must not fail the others.
		s.commit(ctx, rows[:len(rows)/2])
		s.commit(ctx, rows[len(rows)/2:])
		return
	}
	if err == nil && s.config.OnCommit != nil {
		s.config.OnCommit(len(rows), time.Since(began))
	}
	for _, q := range rows {
		if err != nil {
			q.verdict = err
		}
		q.done <- q.verdict
	}
}

func (s *Store) tryCommit(ctx context.Context, rows []*queued) error {
	if s.away.Load() {
		return errUnavailable
	}
	ctx, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	var batch pgx.Batch
	batch.Queue(begin)
	queueGate(&batch, rows)
	batch.Queue("COMMIT")
	return s.reserved.SendBatch(ctx, &batch).Close()
}

// queueGate adds the call that stores the rows and sets their verdicts.
func queueGate(batch *pgx.Batch, rows []*queued) {
	clusters := Map(rows, func(q *queued) int64 { return q.certificate.ClusterID })
	batch.Queue("SELECT * FROM store_certificates($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24)",
		slices.Compact(slices.Sorted(slices.Values(clusters))),
		Map(rows, func(q *queued) []byte { return q.certificate.Serial }),
		clusters,
		Map(rows, func(q *queued) string { return q.certificate.Cluster }),
		Map(rows, func(q *queued) int64 { return q.conditions.ClusterRevision }),
		Map(rows, func(q *queued) int64 { return q.certificate.GenerationID }),
		Map(rows, func(q *queued) int64 { return q.certificate.NodeID }),
		Map(rows, func(q *queued) int64 { return q.conditions.NodeRevision }),
		Map(rows, func(q *queued) string { return q.conditions.TokenID }),
		Map(rows, func(q *queued) []byte { return q.conditions.Credential }),
		Map(rows, func(q *queued) string { return q.conditions.Claim }),
		Map(rows, func(q *queued) string { return q.certificate.CA }),
		Map(rows, func(q *queued) string { return q.certificate.Profile }),
		Map(rows, func(q *queued) string { return q.certificate.Holder }),
		Map(rows, func(q *queued) []byte { return q.certificate.KeyHash[:] }),
		Map(rows, func(q *queued) string { return strings.Join(q.certificate.Names, "\n") }),
		Map(rows, func(q *queued) time.Time { return q.certificate.NotBefore }),
		Map(rows, func(q *queued) time.Time { return q.certificate.NotAfter }),
		Map(rows, func(q *queued) time.Time { return q.certificate.IssuedAt }),
		Map(rows, func(q *queued) string { return q.certificate.By.Name }),
		Map(rows, func(q *queued) string { return q.certificate.OnBehalfOf }),
		Map(rows, func(q *queued) string { return q.certificate.By.Source }),
		Map(rows, func(q *queued) string { return string(q.certificate.Class) }),
		Map(rows, func(q *queued) []byte { return q.certificate.DER }),
	).Query(func(refusals pgx.Rows) error {
		for _, q := range rows {
			q.verdict = nil
		}
		var place int
		var cause string
		_, err := pgx.ForEachRow(refusals, []any{&place, &cause}, func() error {
			rows[place-1].verdict = ErrStale
			if cause == "key" {
				rows[place-1].verdict = ErrKey
			}
			return nil
		})
		return err
	})
}
