//go:build e2e

package faults

import (
	"errors"
	"flag"
	"testing"
	"time"

	"caserver/internal/seed"
	"caserver/test/e2e/harness"
)

var faultCount = flag.Int("faults", 12, "how many faults TestRandomFaultsLoseNothingThatWasAcknowledged causes")

func TestRandomFaultsLoseNothingThatWasAcknowledged(t *testing.T) {
	t.Parallel()
	primary := startPostgres(t)
	standby := primary.addStandby()
	network := map[*postgres]*proxy{primary: startProxy(t, primary.address), standby: startProxy(t, standby.address)}
	s := startService(t, databaseURL(databaseName, network[standby].address, network[primary].address), 2)
	l := s.startLoad()

	killReplica := func(i int) func() {
		return func() {
			s.replicas[i].Kill()
			l.progress()
			s.replicas[i].Start()
		}
	}
	faults := []struct {
		name  string
		cause func()
	}{
		{"kill -9 of the first replica", killReplica(0)},
		{"kill -9 of the second replica", killReplica(1)},
		{"kill -9 of Postgres", func() {
			primary.kill()
			primary.Start()
		}},
		{"every connection cut", func() { network[primary].cutAll() }},
		{"connections cut between a commit and its reply", func() {
			network[primary].lostReplies.Store(10)
			harness.Eventually(t, "ten commits", func() error {
				if network[primary].lostReplies.Load() > 0 {
					return errors.New("there were fewer")
				}
				return nil
			})
		}},
		{"failover", func() {
			primary.kill()
			standby.promote()
			primary, standby = standby, primary
			standby.follow(primary)
		}},
	}

	random, caused := seed.Random(t, 1), map[string]int{}
	l.progress()
	for i := range *faultCount {
		// Shuffled rounds let even a short run meet every kind.
		if i%len(faults) == 0 {
			random.Shuffle(len(faults), func(a, b int) { faults[a], faults[b] = faults[b], faults[a] })
		}
		fault := faults[i%len(faults)]
		time.Sleep(time.Duration(random.IntN(200)) * time.Millisecond)
		fault.cause()
		caused[fault.name]++
		l.progress()
		if t.Failed() {
			t.Fatalf("after fault %d, %s", i+1, fault.name)
		}
	}
	t.Logf("caused: %v", caused)
	l.verify()
}
