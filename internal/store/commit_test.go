package store

import (
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/pgtest"
	"caserver/internal/pki"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// Postgres ends a frozen replica's transaction only if it counts as idle, which it does not in the middle of a pipeline.
func TestALoneCandidateHoldsItsLockOnlyInAnIdleTransaction(t *testing.T) {
	s := openEmpty(t)
	commit := func(sign func() ([]byte, error)) error {
		return s.Commit(t.Context(), &Candidate{Certificate: &Certificate{Serial: pki.NewSerial(), ClusterID: 1}, Conditions: Conditions{ClusterRevision: 1}, Sign: sign})
	}
	// lockHolder returns the state of the session that has cluster 1's lock, or "".
	lockHolder := func() string {
		state, err := first(t.Context(), &s.Reader, pgx.RowTo[string], `
			SELECT state FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND objid = 1 AND datname = current_database()`)
		if err != nil {
			t.Fatal(err)
		}
		return state
	}
	for range calmAfter {
		if err := commit(func() ([]byte, error) { return nil, nil }); !errors.Is(err, ErrStale) {
			t.Fatalf("a certificate of no cluster: %v", err)
		}
	}
	refusal := errors.New("not signed")
	// The writer answers before it lets go.
	for !s.traffic.committing.TryLock() {
		time.Sleep(time.Millisecond)
	}
	s.traffic.committing.Unlock()

	err := commit(func() ([]byte, error) {
		for deadline := time.Now().Add(5 * time.Second); lockHolder() != "idle in transaction"; time.Sleep(5 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("while the certificate is signed, the lock's holder is %q", lockHolder())
			}
		}
		return nil, refusal
	})
	if state := lockHolder(); err != refusal || state != "" {
		t.Errorf("signing failed, and the commit gave %v with the lock's holder %q", err, state)
	}
}
