package rotation

import (
	"crypto/x509"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/store"
)

// The seed is fixed so that a run is repeatable; -rapid.seed and -rapid.checks explore further.
func init() {
	flag.Set("rapid.seed", "1")
	flag.Set("rapid.checks", "400")
	flag.Set("rapid.steps", "300")
	flag.Set("rapid.nofailfile", "true")
}

// files are a node's trust bundle and leaf, on its disk or in its running processes.
type files struct {
	trusts []*ca.Generation
	leaf   *ca.Generation
}

// A peer is a node that downloads, restarts and reports in separate steps, any of which may come late or never.
type peer struct {
	name          string
	alive         bool
	issued        *ca.Generation
	disk, running files
	// sent are reports on their way, and heard the last that arrived.
	sent  []files
	heard *files
}

type world struct {
	authority *ca.CA
	peers     []*peer
	now       time.Time
	done      int
}

func (w *world) addGeneration(state ca.GenerationState, key byte) *ca.Generation {
	number := len(w.authority.Generations) + 1
	g := &ca.Generation{ID: int64(number), Number: number, State: state, KeyHash: pki.KeyHash{key}, Chain: []*x509.Certificate{{Raw: []byte{byte(number)}}}}
	w.authority.Generations = append(w.authority.Generations, g)
	return g
}

func (w *world) active() *ca.Generation {
	g, _ := w.authority.Active()
	return g
}

func (w *world) apply(r *ca.Rotation, changed states) {
	w.authority.Rotation = r
	for number, state := range changed {
		w.authority.Generation(number).State = state
	}
}

func (w *world) download(p *peer) {
	p.disk.trusts = w.authority.Trusted()
	if p.issued == nil || p.issued.KeyHash != w.active().KeyHash {
		p.issued = w.active()
	}
	p.disk.leaf = p.issued
}

func (w *world) join() {
	p := &peer{name: fmt.Sprint("n", len(w.peers)), alive: true}
	w.download(p)
	p.running, w.peers = p.disk, append(w.peers, p)
}

// proceed is what the service does by itself.
func (w *world) proceed() {
	evidence := &ca.Evidence{}
	for _, p := range w.peers {
		status := &ca.NodeStatus{Name: p.name, Leaves: []ca.Leaf{{Profile: "etcd-peer", Issued: p.issued.ID}}}
		if p.heard != nil {
			status.ReportedAt, status.Trusts = w.now, store.Map(p.heard.trusts, (*ca.Generation).Fingerprint)
			status.Leaves[0].Reported, status.Leaves[0].InUse = pki.Serial{1}, p.heard.leaf.ID
		}
		evidence.Nodes = append(evidence.Nodes, status)
	}
	if w.authority.Rotation.Running() && (evaluation{authority: w.authority, evidence: evidence, now: w.now}).progress().blocked == 0 {
		if w.apply(advance(w.authority, w.now)); !w.authority.Rotation.Running() {
			w.done++
		}
	}
}

func (w *world) check(t *rapid.T) {
	// A dead node counts too: it comes back with what it last ran, or with what is on its disk.
	for _, holder := range w.peers {
		for _, verifier := range w.peers {
			for _, leaf := range []*ca.Generation{holder.running.leaf, holder.disk.leaf} {
				for _, trusts := range [][]*ca.Generation{verifier.running.trusts, verifier.disk.trusts} {
					if !slices.ContainsFunc(trusts, func(g *ca.Generation) bool { return g.KeyHash == leaf.KeyHash }) {
						t.Fatalf("in %+v, %s uses a leaf of generation %d, which %s does not trust", w.authority.Rotation, holder.name, leaf.Number, verifier.name)
					}
				}
			}
		}
	}
}

func (w *world) actions() map[string]func(*rapid.T) {
	onPeer := func(act func(*peer)) func(*rapid.T) {
		return func(t *rapid.T) {
			if p := w.peers[rapid.IntRange(0, len(w.peers)-1).Draw(t, "peer")]; p.alive {
				act(p)
			}
		}
	}
	inPhase := func(phase ca.Phase, step func(*ca.CA, time.Time) (*ca.Rotation, states)) func(*rapid.T) {
		return func(t *rapid.T) {
			if r := w.authority.Rotation; r != nil && r.Phase == phase && rapid.IntRange(0, 3).Draw(t, "dare") == 3 {
				w.apply(step(w.authority, w.now))
			}
		}
	}
	deliver := func(p *peer) {
		if len(p.sent) > 0 {
			p.heard, p.sent = &p.sent[0], p.sent[1:]
		}
	}
	return map[string]func(*rapid.T){
		"":         w.check,
		"download": onPeer(w.download),
		"restart":  onPeer(func(p *peer) { p.running = p.disk }),
		"report":   onPeer(func(p *peer) { p.sent = append(p.sent, p.running) }),
		"deliver":  onPeer(deliver),
		"catch up": onPeer(w.catchUp),
		"die":      onPeer(func(p *peer) { p.alive = false }),
		"revive": func(*rapid.T) {
			for _, p := range w.peers {
				p.alive = true
			}
		},
		"join": func(*rapid.T) {
			if len(w.peers) < 3 {
				w.join()
			}
		},
		"start": func(t *rapid.T) {
			if from := w.active(); !w.authority.Rotation.Running() {
				key := rapid.SampledFrom([]byte{byte(len(w.authority.Generations) + 1), from.KeyHash[0]}).Draw(t, "key")
				w.authority.Rotation = &ca.Rotation{Phase: ca.PhaseStaged, From: from.Number, To: w.addGeneration(ca.GenerationStaged, key).Number}
			}
		},
		"proceed":   func(*rapid.T) { w.proceed() },
		"abort":     inPhase(ca.PhaseStaged, abort),
		"roll back": inPhase(ca.PhaseActive, rollBack),
	}
}

func (w *world) catchUp(p *peer) {
	w.download(p)
	p.running, p.sent, p.heard = p.disk, nil, new(p.disk)
}

// The model has no cross-certificates, so the steps alone must keep every leaf trusted.
func TestNoLeafIsEverInUseThatAPeerDoesNotTrust(t *testing.T) {
	finished := 0
	rapid.Check(t, func(t *rapid.T) {
		w := &world{authority: &ca.CA{Name: ca.EtcdCA}, now: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)}
		w.addGeneration(ca.GenerationActive, 1)
		w.join()
		t.Repeat(w.actions())
		finished += w.done

		for range 3 {
			for _, p := range w.peers {
				w.catchUp(p)
			}
			w.proceed()
			w.check(t)
		}
		if w.authority.Rotation.Running() || len(w.authority.Trusted()) != 1 {
			t.Fatalf("every node has caught up, and the rotation is still in %+v", w.authority.Rotation)
		}
	})
	if finished < 100 {
		t.Errorf("only %d rotations finished amid the disorder, which proves little", finished)
	}
}

func TestAStuckNodeIsNamedAmongManySlowOnes(t *testing.T) {
	w := &world{authority: &ca.CA{Name: ca.EtcdCA, Rotation: &ca.Rotation{Phase: ca.PhaseStaged, From: 1, To: 2}}, now: time.Now()}
	w.addGeneration(ca.GenerationActive, 1)
	w.addGeneration(ca.GenerationStaged, 2)
	evidence := &ca.Evidence{Nodes: []*ca.NodeStatus{{Name: "z", ReportedAt: w.now, Problem: "the disk is full"}}}
	for i := range 2 * maxNamedBlockers {
		evidence.Nodes = append(evidence.Nodes, &ca.NodeStatus{Name: fmt.Sprint("n", i), ReportedAt: w.now})
	}
	if p := (evaluation{authority: w.authority, evidence: evidence, now: w.now}).progress(); p.blocked != len(evidence.Nodes) || len(p.blockers) != maxNamedBlockers || p.blockers[0].Name != "z" {
		t.Errorf("%d block, %d are named, and the first is %v", p.blocked, len(p.blockers), p.blockers[0])
	}
}
