package store

import (
	"context"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"

	"caserver/internal/ca"
)

// maxCachedNodes bounds the memory of the cached nodes at about 40 MB.
const maxCachedNodes = 1 << 16

// Cache is a Reader that takes clusters and nodes from memory, as this replica last read them. They may be out of
// date, so a decision made on them counts only once its revisions have passed the commit check.
type Cache struct {
	*Reader
	clusters sync.Map
	nodes    *lru.Cache[nodeKey, *ca.Node]
}

type nodeKey struct {
	cluster int64
	name    string
}

func newCache(r *Reader) *Cache {
	nodes, _ := lru.New[nodeKey, *ca.Node](maxCachedNodes)
	return &Cache{Reader: r, nodes: nodes}
}

// Cache returns the replica's cache.
func (s *Store) Cache() *Cache { return s.cache }

// cluster returns nil for one that is not in memory.
func (c *Cache) cluster(name string) *ca.Cluster {
	value, _ := c.clusters.Load(name)
	cluster, _ := value.(*ca.Cluster)
	return cluster
}

// Cluster reads the database only for a cluster that is not in memory.
func (c *Cache) Cluster(ctx context.Context, name string) (*ca.Cluster, error) {
	if cluster := c.cluster(name); cluster != nil {
		return cluster, nil
	}
	return c.Reader.Cluster(ctx, name)
}

// Node reads the database only for a node that is not in memory. It returns nil if there is none.
func (c *Cache) Node(ctx context.Context, cluster *ca.Cluster, name string) (*ca.Node, error) {
	if n, ok := c.nodes.Get(nodeKey{cluster.ID, name}); ok {
		return new(*n), nil
	}
	return c.Reader.Node(ctx, cluster, name)
}

// setNode keeps a copy of a node. It takes nil for one that does not exist.
func (c *Cache) setNode(cluster *ca.Cluster, name string, n *ca.Node) {
	if n == nil {
		c.nodes.Remove(nodeKey{cluster.ID, name})
	} else {
		c.nodes.Add(nodeKey{cluster.ID, n.Name}, new(*n))
	}
}
