package store

import (
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/pgtest"
	"caserver/internal/pki"
	"caserver/migrations"
)

func openEmpty(t *testing.T) *Store {
	s, err := Open(t.Context(), Config{URL: pgtest.URL(t), Now: time.Now, Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

// A ledger is what the gate must have stored, worked out one certificate at a time. Each set has a table's rows as text.
type ledger struct {
	owners                                  map[pki.KeyHash]string
	newest                                  map[string]string
	certificates, superseded, claims, names map[string]bool
}

// Cluster N has the ID and the revision N, and "good" is the only token.
func (l *ledger) enter(c *Candidate) error {
	owner, holding := c.Cluster+" "+c.Holder, fmt.Sprint(c.ClusterID, " ", c.Holder, " ", c.Profile)
	switch {
	case c.ClusterRevision != c.ClusterID || c.TokenID == "gone" || l.claims[c.Claim]:
		return ErrStale
	case l.owners[c.KeyHash] != "" && l.owners[c.KeyHash] != owner:
		return ErrKey
	}
	if older := l.newest[holding]; older != "" {
		l.superseded[older] = true
	}
	l.owners[c.KeyHash], l.newest[holding] = owner, fmt.Sprint(holding, " ", c.CA, " ", c.Serial)
	l.certificates[l.newest[holding]] = true
	if c.Claim != "" {
		l.claims[c.Claim] = true
	}
	for _, name := range c.Names {
		l.names[holding+" "+c.CA+" "+name] = true
	}
	return nil
}

func TestABatchIsStoredAsItsCandidatesWouldBeOneByOne(t *testing.T) {
	s, random := openEmpty(t), rand.New(rand.NewPCG(3, 4))
	_, err := s.exec(t.Context(), `
		INSERT INTO clusters (id, name, spec, revision, created_at) VALUES (1, 'c1', '{}', 1, now()), (2, 'c2', '{}', 2, now());
		INSERT INTO tokens (id, secret_hash, role, scope, created_by, created_at) VALUES ('good', '', 'signer', '{}', '', now())`)
	if err != nil {
		t.Fatal(err)
	}
	oneOf := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	// Holders, keys and claims recur within a round, and in the next few.
	draw := func(round int) *Candidate {
		cluster, holder := 1+random.Int64N(2), round/3+random.IntN(3)
		c := &Candidate{done: make(chan error, 1), Certificate: &Certificate{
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
			c.Claim = fmt.Sprint(round / 2)
		}
		return c
	}

	l := &ledger{map[pki.KeyHash]string{}, map[string]string{}, map[string]bool{}, map[string]bool{}, map[string]bool{}, map[string]bool{}}
	verdicts := map[error]int{}
	for round := range 120 {
		var batch, waiting []*Candidate
		for range 1 + random.IntN(14) {
			waiting = append(waiting, draw(round))
		}
		for len(waiting) > 0 {
			batch, waiting = separateRivals(waiting)
			s.commitShared(t.Context(), batch)
			for _, c := range batch {
				got, want := <-c.done, l.enter(c)
				if verdicts[got]++; got != want {
					t.Fatalf("round %d: %+v %+v: got %v, want %v", round, *c.Certificate, c.Conditions, got, want)
				}
			}
		}
	}
	if min(verdicts[nil], verdicts[ErrStale], verdicts[ErrKey]) < 20 {
		t.Errorf("some verdict was hardly tried: %v", verdicts)
	}

	const certificate = "concat_ws(' ', cluster_id, holder, profile, ca, encode(serial, 'hex'))"
	for rows, want := range map[string][]string{
		certificate + " FROM certificates WHERE kind = kind_of(ca, profile)":      slices.Sorted(maps.Keys(l.certificates)),
		certificate + " FROM holders WHERE kind = kind_of(ca, profile)":           slices.Sorted(maps.Values(l.newest)),
		certificate + " FROM superseded WHERE kind = kind_of(ca, profile)":        slices.Sorted(maps.Keys(l.superseded)),
		"concat_ws(' ', cluster_id, holder, profile, ca, name) FROM search_names": slices.Sorted(maps.Keys(l.names)),
		"cluster || ' ' || holder FROM keys":                                      slices.Sorted(maps.Values(l.owners)),
		"claim FROM claims":                                                       slices.Sorted(maps.Keys(l.claims)),
	} {
		got, err := all(t.Context(), &s.Reader, pgx.RowTo[string], "SELECT "+rows)
		if slices.Sort(got); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: %v\ngot  %q\nwant %q", rows, err, got, want)
		}
	}
}

func TestTheGateWorksAgainAfterItsTypeChangesNumber(t *testing.T) {
	s := openEmpty(t)
	migration, err := migrations.Files.ReadFile("0003_gate.up.sql")
	if err != nil {
		t.Fatal(err)
	}
	add := func() error {
		c := &Candidate{Certificate: &Certificate{Serial: pki.NewSerial()}, Sign: func() ([]byte, error) { return nil, nil }}
		return s.ChangeService(t.Context(), Service, func(tx *Tx) error { return tx.AddCertificate(t.Context(), c) })
	}
	if err := add(); err != ErrStale {
		t.Fatalf("a certificate of no cluster: %v", err)
	}
	if _, err := s.exec(t.Context(), "DROP TYPE gate_candidate CASCADE; DROP FUNCTION names_hash;"+string(migration)); err != nil {
		t.Fatal(err)
	}
	if first, second := add(), add(); first != errUnavailable || second != ErrStale {
		t.Errorf("the first try gave %v, and the second %v", first, second)
	}
}
