package store

import (
	"context"
	"net/netip"
	"strings"
	"sync"
	"time"

	"caserver/internal/policy"
	"caserver/openapi"
)

// cachedNodes bounds the memory of the nodes in Hints at about 15 MB.
const cachedNodes = 1 << 16

// Hints are clusters and nodes as this replica last read them. They may be out of date, so a decision made on
// them counts only once a statement has confirmed what it rests on, as Store.Commit does with their revisions.
type Hints struct {
	store    *Store
	clusters sync.Map

	mu    sync.RWMutex
	nodes map[nodeKey]nodeHint
}

type nodeKey struct {
	cluster int64
	name    string
}

func newHints(s *Store) *Hints { return &Hints{store: s, nodes: map[nodeKey]nodeHint{}} }

// Hints returns the replica's caches.
func (s *Store) Hints() *Hints { return s.hints }

func (h *Hints) cached(name string) *Cluster {
	value, _ := h.clusters.Load(name)
	c, _ := value.(*Cluster)
	return c
}

// Cluster reads the database only for a cluster that was never seen.
func (h *Hints) Cluster(ctx context.Context, name string) (*Cluster, error) {
	if c := h.cached(name); c != nil {
		return c, nil
	}
	return h.store.Cluster(ctx, name)
}

// Node reads the database only for a node that is not in memory. It returns nil if there is none.
func (h *Hints) Node(ctx context.Context, c *Cluster, name string) (*Node, error) {
	h.mu.RLock()
	hint, ok := h.nodes[nodeKey{c.ID, name}]
	h.mu.RUnlock()
	if ok {
		return hint.unpack(), nil
	}
	return h.store.Node(ctx, c, name)
}

// noteNode takes nil for a node that does not exist. When memory is full, any one node makes room.
func (h *Hints) noteNode(c *Cluster, name string, n *Node) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if delete(h.nodes, nodeKey{c.ID, name}); n == nil {
		return
	}
	for other := range h.nodes {
		if len(h.nodes) < cachedNodes {
			break
		}
		delete(h.nodes, other)
	}
	hint := pack(n)
	h.nodes[nodeKey{c.ID, hint.text[:len(n.Name)]}] = hint
}

// A nodeHint is a Node in one allocation. The collector visits every cached object in every cycle, and at ten
// objects a node that slows signing for a large fleet.
type nodeHint struct {
	id, revision                  int64
	createdAt, bootstrapAllowedAt int64
	cutOff, imported              bool
	// text has a line for each of the other fields, the name first. No name or role has a space.
	text string
}

func pack(n *Node) nodeHint {
	words := func(list []string) string { return strings.Join(list, " ") }
	return nodeHint{
		n.ID, n.Revision, n.CreatedAt.UnixMicro(), n.BootstrapAllowedAt.UnixMicro(), n.CutOff, n.Imported,
		strings.Join([]string{n.Name, string(n.Renewal), words(n.Roles), words(n.DNSNames), words(n.ShortNames), words(policy.Texts(n.IPs))}, "\n"),
	}
}

func (h nodeHint) unpack() *Node {
	lines := strings.Split(h.text, "\n")
	return &Node{
		Node: policy.Node{
			Name: lines[0], Roles: strings.Fields(lines[2]), DNSNames: strings.Fields(lines[3]), ShortNames: strings.Fields(lines[4]),
			IPs: Map(strings.Fields(lines[5]), netip.MustParseAddr),
		},
		ID: h.id, Revision: h.revision, Renewal: openapi.Renewal(lines[1]), CutOff: h.cutOff, Imported: h.imported,
		BootstrapAllowedAt: time.UnixMicro(h.bootstrapAllowedAt).UTC(), CreatedAt: time.UnixMicro(h.createdAt).UTC(),
	}
}
