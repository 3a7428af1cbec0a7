package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/problem"
)

const (
	// MaxQueued is the most certificates that may wait for a commit.
	MaxQueued = 2048
	// maxBatch bounds how long one commit keeps a cluster's lock.
	maxBatch      = 512
	commitTimeout = 10 * time.Second
)

var (
	// ErrStale means that a candidate failed the commit check, so its request must be decided again on fresh state.
	ErrStale = errors.New("the decision rests on state that has changed")
	// ErrOverloaded is the refusal of a request that finds the queue full.
	ErrOverloaded = problem.New(problem.Overloaded, "the service has %d signing requests in progress. Try again in a second.", MaxQueued)
)

// Conditions are what the commit check holds a certificate to. Only ClusterRevision is checked when it is zero.
type Conditions struct {
	ClusterRevision int64
	NodeRevision    int64
	// TokenID must not be revoked. Nor must the certificate's parent be.
	TokenID string
	// SingleUse names something that allows one certificate only. It must be unused, and is used up.
	SingleUse string
	// First says that the holder must never have had a certificate of this profile.
	First bool
}

// A Candidate is a signed certificate that has yet to be committed.
type Candidate struct {
	*ca.Certificate
	Conditions
	// Change, unless nil, is made by ChangeBy in the certificate's transaction, once that has passed the check.
	// If it fails, neither is stored.
	Change   func(*Tx, *ca.Cluster) error
	ChangeBy ca.Actor

	done chan error
}

// Commit returns nil once the certificate is durable, ErrStale if its conditions no longer hold, and a refusal if its
// key is another's. After any error the certificate must not leave the process, though a lost connection may have
// stored it.
//
// Candidates that arrive during one commit share the next. One with a Change has a transaction to itself, since that
// may fail.
func (s *Store) Commit(ctx context.Context, c *Candidate) error {
	if c.Change != nil {
		return s.Change(ctx, c.ChangeBy, c.Cluster, func(tx *Tx, cluster *ca.Cluster) error {
			var batch pgx.Batch
			verdicts := queueCommit(&batch, []*Candidate{c})
			if err := tx.send(ctx, &batch); err != nil || verdicts[0] != nil {
				return cmp.Or(err, verdicts[0])
			}
			return c.Change(tx, cluster)
		})
	}
	if s.databaseDown.Load() {
		return errUnavailable
	}
	c.done = make(chan error, 1)
	select {
	case s.queue <- c:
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
func (s *Store) QueueLength() int { return len(s.queue) }

// runCommits is the one writer. It waits for nothing but the commit before, so a batch grows with the load.
func (s *Store) runCommits(ctx context.Context) {
	for {
		var batch []*Candidate
		select {
		case c := <-s.queue:
			batch = append(batch, c)
		case <-ctx.Done():
			return
		}
		for len(batch) < maxBatch && len(s.queue) > 0 {
			batch = append(batch, <-s.queue)
		}
		s.commitAndAnswer(ctx, batch)
	}
}

// commitAndAnswer answers every candidate of a batch. What is wrong with one never fails another.
func (s *Store) commitAndAnswer(ctx context.Context, batch []*Candidate) {
	verdicts, err := s.commitBatch(ctx, batch)
	if err != nil && problem.CodeOf(err) != problem.Unavailable && len(batch) > 1 {
		// The database rejects some row, and does not say which.
		s.commitAndAnswer(ctx, batch[:len(batch)/2])
		s.commitAndAnswer(ctx, batch[len(batch)/2:])
		return
	}
	for i, c := range batch {
		c.done <- cmp.Or(err, verdicts[i])
	}
}

// commitBatch is one transaction, in one round trip.
func (s *Store) commitBatch(ctx context.Context, candidates []*Candidate) ([]error, error) {
	var batch pgx.Batch
	batch.Queue(begin)
	verdicts := queueCommit(&batch, candidates)
	batch.Queue("COMMIT")
	if s.databaseDown.Load() {
		return verdicts, errUnavailable
	}
	ctx, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	began := time.Now()
	err := s.reserved.SendBatch(ctx, &batch).Close()
	if errors.Is(err, context.DeadlineExceeded) {
		s.cannotStore("a commit did not end in time; check the synchronous standby, the disk, and what holds locks")
	}
	if err == nil && s.config.OnCommit != nil {
		s.config.OnCommit(len(candidates), time.Since(began))
	}
	return verdicts, s.fault(err)
}

// queueCommit adds a call of the SQL function commit_certificates to a batch. The verdicts, one for each candidate,
// are filled in when the batch is sent.
func queueCommit(batch *pgx.Batch, candidates []*Candidate) []error {
	type c = *Candidate
	clusters := Map(candidates, func(c c) int64 { return c.ClusterID })
	verdicts := slices.Repeat([]error{ErrStale}, len(candidates))
	batch.Queue(`SELECT commit_certificates($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12,
		$13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24, $25)`,
		slices.Compact(slices.Sorted(slices.Values(clusters))),

		Map(candidates, func(c c) int64 { return c.ClusterRevision }),
		Map(candidates, func(c c) int64 { return c.NodeRevision }),
		Map(candidates, func(c c) string { return c.TokenID }),
		Map(candidates, func(c c) []byte { return c.Parent }),
		Map(candidates, func(c c) string { return c.SingleUse }),
		Map(candidates, func(c c) bool { return c.First }),

		Map(candidates, func(c c) []byte { return c.Serial }),
		clusters,
		Map(candidates, func(c c) string { return c.Cluster }),
		Map(candidates, func(c c) int64 { return c.GenerationID }),
		Map(candidates, func(c c) int64 { return c.NodeID }),
		Map(candidates, func(c c) string { return c.CA }),
		Map(candidates, func(c c) string { return c.Profile }),
		Map(candidates, func(c c) string { return c.Holder }),
		Map(candidates, func(c c) []byte { return c.KeyHash[:] }),
		// Postgres has no arrays of arrays of different lengths, and no name has a line end.
		Map(candidates, func(c c) string { return strings.Join(c.Names, "\n") }),
		Map(candidates, func(c c) time.Time { return c.NotBefore }),
		Map(candidates, func(c c) time.Time { return c.NotAfter }),
		Map(candidates, func(c c) time.Time { return c.IssuedAt }),
		Map(candidates, func(c c) string { return c.By.Name }),
		Map(candidates, func(c c) string { return c.OnBehalfOf }),
		Map(candidates, func(c c) string { return c.By.Source }),
		Map(candidates, func(c c) string { return string(c.Class) }),
		Map(candidates, func(c c) []byte { return c.DER }),
	).QueryRow(func(row pgx.Row) error {
		var words []string
		err := row.Scan(&words)
		copy(verdicts, Map(words, parseVerdict))
		return err
	})
	return verdicts
}

func parseVerdict(text string) error {
	switch text {
	case "":
		return nil
	case "stale":
		return ErrStale
	}
	cause, owner, _ := strings.Cut(text, " ")
	return ca.KeyConflict{Cause: ca.KeyConflictCause(cause), Holder: owner}.Refusal()
}
