package store

import (
	"context"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
)

// cachedNodes bounds the memory of Hints at about 30 MB.
const cachedNodes = 1 << 16

// Hints are clusters and nodes as this replica last read them. They may be out of date, so a decision made on
// them counts only once a statement has confirmed what it rests on, as Store.Commit does with their revisions.
type Hints struct {
	store    *Store
	clusters sync.Map
	nodes    *lru.Cache[nodeKey, *Node]
}

type nodeKey struct {
	cluster int64
	name    string
}

func newHints(s *Store) *Hints {
	nodes, _ := lru.New[nodeKey, *Node](cachedNodes)
	return &Hints{store: s, nodes: nodes}
}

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

// Node reads the database only for a node that was not seen lately. It returns nil if there is none.
func (h *Hints) Node(ctx context.Context, c *Cluster, name string) (*Node, error) {
	if n, ok := h.nodes.Get(nodeKey{c.ID, name}); ok {
		return n, nil
	}
	return h.store.Node(ctx, c, name)
}
