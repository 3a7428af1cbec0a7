//go:build e2e

package agent_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/internal/seed"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

// No agent stays running on the third member, so each phase lasts until the test lets that member take its step.
func TestARotationResumesWhenTheServiceOrAnAgentIsKilledAtEachStep(t *testing.T) {
	t.Parallel()
	f := newFleet(t, harness.ClusterSpec{Nodes: []harness.NodeSpec{harness.EtcdOnly("etcd1"), harness.EtcdOnly("etcd2"), harness.EtcdOnly("etcd3")}})
	f.server.Register(f.Cluster)
	f.enrolAll()
	f.Start()
	last := f.Node("etcd3")
	oldCA := harness.ReadCertificate(t, last.Path("pki/etcd/ca.crt"))

	// A trap is a file whose presence makes the agent's own command kill it, once.
	traps := t.TempDir()
	trap := func(name string) string {
		return fmt.Sprintf(`if rm %q 2>/dev/null; then kill -9 $PPID; exit 1; fi`, filepath.Join(traps, name))
	}
	control := f.services[last]["etcd"]
	control["restart"] = trap("holding-the-lease") + "; " + control["restart"] + "; " + trap("after-the-restart")
	control["health"] = trap("after-the-files")

	f.startAgent(f.Node("etcd1"))
	harassed := f.startAgent(f.Node("etcd2"))
	random := seed.Random(t, 1)
	stopKilling := repeat(t, func() {
		time.Sleep(time.Duration(20+random.IntN(1500)) * time.Millisecond)
		harassed.Kill()
		harassed.Launch()
	})
	writes := 0
	stopWriting := repeat(t, func() {
		if err := putThroughAnyMember(f); err != nil {
			t.Errorf("no member took a write: %v", err)
		}
		writes++
		time.Sleep(100 * time.Millisecond)
	})

	f.cli("ca", "rotate", "etcd", "--detach")
	restartTraps := []string{"after-the-files", "holding-the-lease", "after-the-restart"}
	for _, step := range []struct {
		phase openapi.Phase
		traps []string
	}{
		{openapi.PhaseStaged, restartTraps},
		{openapi.PhaseActive, restartTraps[:1]},
		{openapi.PhaseRetired, restartTraps},
	} {
		awaitPhase(f, "etcd", step.phase)
		for _, name := range step.traps {
			harness.WriteFile(t, filepath.Join(traps, name), "")
			harness.Refused(t, f.once(last, "--reload"), "killed")
			if name == "holding-the-lease" || len(step.traps) == 1 {
				f.server.Kill()
				f.server.Start()
			}
			if got := f.rotation("etcd").Phase; got != step.phase {
				t.Fatalf("killed %s in phase %s, the rotation is in phase %s", name, step.phase, got)
			}
		}
		harness.Output(t, f.once(last, "--reload"))
	}
	awaitPhase(f, "etcd", openapi.PhaseDone)
	stopKilling()
	stopWriting()

	t.Logf("%d writes while the agent of etcd2 was killed %d times", writes, harassed.Starts()-1)
	// The restart that was made just before the kill is recognised, not repeated.
	wantStarts(t, 3, last.Etcd)
	f.check()
	for _, n := range f.Nodes {
		if pki.SignedBy(harness.ReadCertificate(t, n.Path("pki/etcd/peer.crt")), oldCA) {
			t.Errorf("%s still has a certificate of the old CA", n.Name)
		}
		n.Etcd.WaitReady()
	}
}

func awaitPhase(f *fleet, ca string, phase openapi.Phase) {
	f.t.Helper()
	harness.Within(f.t, rotationTimeout, "phase "+string(phase), func() error {
		if rotation := f.rotation(ca); rotation.Phase != phase {
			return fmt.Errorf("it is in phase %s, blocked by %v", rotation.Phase, rotation.Blockers)
		}
		return nil
	})
}

// repeat calls step until the test ends or stop is called.
func repeat(t *testing.T, step func()) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var loop sync.WaitGroup
	loop.Go(func() {
		for ctx.Err() == nil {
			step()
		}
	})
	stop = func() {
		cancel()
		loop.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func putThroughAnyMember(f *fleet) (failures error) {
	for _, n := range f.Nodes {
		pair, pairErr := tls.LoadX509KeyPair(n.Path("pki/etcd/healthcheck-client.crt"), n.Path("pki/etcd/healthcheck-client.key"))
		roots, rootsErr := pki.ParsePool(harness.ReadFile(f.t, n.Path("pki/etcd/ca.crt")))
		_, err := harness.Fetch(&tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}, "POST", n.EtcdURL()+"/v3/kv/put", `{"key": "aw==", "value": "dg=="}`)
		if err == nil {
			return nil
		}
		failures = errors.Join(failures, pairErr, rootsErr, err)
	}
	return failures
}

// No agent stays running here, so a node's own look at its peers is the only evidence for a lease.
func TestNoMemberRestartsWhileAnotherIsDown(t *testing.T) {
	t.Parallel()
	f := newFleet(t, harness.ClusterSpec{Nodes: []harness.NodeSpec{harness.EtcdOnly("etcd1"), harness.EtcdOnly("etcd2"), harness.EtcdOnly("etcd3")}})
	f.server.Register(f.Cluster)
	f.enrolAll()
	f.Start()
	first, dead := f.Node("etcd1"), f.Node("etcd3")
	dead.Etcd.Kill()
	f.cli("ca", "rotate", "etcd", "--detach")

	waiting := f.startAgent(first)
	harness.Eventually(t, "the agent to name the dead member", func() error {
		if !strings.Contains(waiting.Log(), `etcd is not known to be healthy on etcd3"`) {
			return errors.New(waiting.Log())
		}
		return nil
	})
	waiting.Stop()
	wantStarts(t, 1, first.Etcd)

	// The dead member needs no lease, although the first has claimed the next.
	harness.Output(t, f.once(dead, "--reload"))
	harness.Output(t, f.once(first, "--reload"))
	wantStarts(t, 2, first.Etcd, dead.Etcd)
}
