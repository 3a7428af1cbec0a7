package store

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/pgtest"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/internal/seed"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func openEmpty(t *testing.T) *Store {
	s, err := Open(t.Context(), Config{URL: pgtest.URL(t), Now: time.Now, Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

// A model is what commits must have stored, worked out one certificate at a time. Each set has a table's rows as text.
type model struct {
	owners                   map[pki.KeyHash]string
	newest                   map[string]string
	certificates, singleUses map[string]bool
}

// commit takes cluster N to have the ID and the revision N, and "good" to be the only token. Of the candidates of
// one batch that name the same single use, only the first is judged; the others are sent back to be decided again.
func (m *model) commit(c *Candidate, namedInBatch map[string]bool) (verdict string) {
	owner, holding := c.Cluster+" "+c.Holder, fmt.Sprint(c.ClusterID, " ", c.Holder, " ", c.Profile)
	spent := m.singleUses[c.SingleUse] || namedInBatch[c.SingleUse]
	namedInBatch[c.SingleUse] = c.SingleUse != ""
	switch {
	case c.ClusterRevision != c.ClusterID || c.TokenID == "gone" || spent:
		return "stale"
	case m.owners[c.KeyHash] != "" && m.owners[c.KeyHash] != owner:
		return string(problem.KeyInUse)
	}
	m.owners[c.KeyHash], m.newest[holding] = owner, fmt.Sprint(holding, " ", c.CA, " ", c.Serial)
	m.certificates[m.newest[holding]] = true
	if c.SingleUse != "" {
		m.singleUses[c.SingleUse] = true
	}
	return ""
}

// drawCandidate lets holders, keys and single uses recur within a round, and in the next few.
func drawCandidate(random *rand.Rand, round int) *Candidate {
	oneOf := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	cluster, holder := 1+random.Int64N(2), round/3+random.IntN(3)
	c := &Candidate{done: make(chan error, 1), Certificate: &ca.Certificate{
		Serial: pki.NewSerial(), ClusterID: cluster, Cluster: fmt.Sprint("c", cluster), CA: oneOf("a", "a", "b"), Profile: oneOf("p", "p", "q"),
		Holder: fmt.Sprint("h", holder), Names: []string{"x", oneOf("y", "z")}[:random.IntN(3)], DER: []byte{1},
		KeyHash: pki.KeyHash{byte(cluster), byte(holder), byte(round / 2), byte(random.IntN(3))},
	}}
	c.ClusterRevision, c.TokenID = cluster, oneOf("good", "")
	switch random.IntN(16) {
	case 0:
		c.ClusterRevision = 9
	case 1:
		c.TokenID = "gone"
	case 2, 3:
		c.KeyHash = pki.KeyHash{0, byte(round / 2)}
	case 4, 5:
		c.SingleUse = fmt.Sprint(round / 2)
	}
	return c
}

func withTwoClusters(t *testing.T) *Store {
	s := openEmpty(t)
	_, err := s.exec(t.Context(), `
		INSERT INTO clusters (id, name, spec, revision, created_at) VALUES (1, 'c1', '{}', 1, now()), (2, 'c2', '{}', 2, now());
		INSERT INTO tokens (id, secret_hash, role, scope, created_by, created_at) VALUES ('good', '', 'signer', '{}', '', now())`)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestABatchIsStoredAsItsCandidatesWouldBeOneByOne(t *testing.T) {
	s, random := withTwoClusters(t), seed.Random(t, 3)
	m := &model{map[pki.KeyHash]string{}, map[string]string{}, map[string]bool{}, map[string]bool{}}
	verdicts := map[string]int{}
	for round := range 120 {
		var batch []*Candidate
		for range 1 + random.IntN(14) {
			batch = append(batch, drawCandidate(random, round))
		}
		s.commitAndAnswer(t.Context(), batch)
		namedInBatch := map[string]bool{}
		for _, c := range batch {
			err := <-c.done
			got, want := string(problem.CodeOf(err)), m.commit(c, namedInBatch)
			if err == ErrStale {
				got = "stale"
			}
			if verdicts[got]++; got != want {
				t.Fatalf("round %d: %+v %+v: got %v, want %q", round, *c.Certificate, c.Conditions, err, want)
			}
		}
	}
	if min(verdicts[""], verdicts["stale"], verdicts[string(problem.KeyInUse)]) < 20 {
		t.Errorf("some verdict was hardly tried: %v", verdicts)
	}

	const certificate = "concat_ws(' ', cluster_id, holder, profile, ca, encode(serial, 'hex'))"
	for rows, want := range map[string][]string{
		certificate + " FROM certificates":   slices.Sorted(maps.Keys(m.certificates)),
		certificate + " FROM holders":        slices.Sorted(maps.Values(m.newest)),
		"cluster || ' ' || holder FROM keys": slices.Sorted(maps.Values(m.owners)),
		"id FROM single_uses":                slices.Sorted(maps.Keys(m.singleUses)),
	} {
		got, err := all(t.Context(), &s.Reader, pgx.RowTo[string], "SELECT "+rows)
		if slices.Sort(got); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: %v\ngot  %q\nwant %q", rows, err, got, want)
		}
	}
}

func TestACertificateAndItsChangeAreStoredTogetherOrNotAtAll(t *testing.T) {
	s, refusal := withTwoClusters(t), errors.New("refused")
	for _, attempt := range []struct {
		revision      int64
		change, want  error
		changed, rows int
	}{{9, nil, ErrStale, 0, 0}, {1, refusal, refusal, 1, 0}, {1, nil, nil, 1, 2}} {
		changed := 0
		err := s.Commit(t.Context(), &Candidate{
			Certificate: &ca.Certificate{Serial: pki.NewSerial(), ClusterID: 1, Cluster: "c1", Holder: "h", DER: []byte{1}},
			Conditions:  Conditions{ClusterRevision: attempt.revision},
			Change: func(tx *Tx, _ *ca.Cluster) error {
				changed++
				tx.Record("test", "", "")
				return attempt.change
			},
		})
		rows, _ := first(t.Context(), &s.Reader, pgx.RowTo[int], "SELECT (SELECT count(*) FROM certificates) + (SELECT count(*) FROM audit)")
		if err != attempt.want || changed != attempt.changed || rows != attempt.rows {
			t.Errorf("%+v: got %v, with the change run %d times and %d rows", attempt, err, changed, rows)
		}
	}
}
