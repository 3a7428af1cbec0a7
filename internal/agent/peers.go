package agent

import (
	"context"
	"sync"

	"caserver/openapi"
)

// probePeers probes other members at an endpoint like this node's. It returns those that are healthy and show a certificate
// of the cluster's CA for that member.
func (p *prober) probePeers(ctx context.Context, s *service, e endpoint, peers []openapi.Peer) map[string]*probeResult {
	l := p.leaf(s.serves)
	if s.program == "" || e.address == "" || l == nil {
		return nil
	}
	var mu sync.Mutex
	healthy := map[string]*probeResult{}
	each(peers, func(peer openapi.Peer) {
		host := hostOf(peer.Name, peer.IPs)
		seen := p.probe(ctx, s, e.at(host))
		verified := seen.healthy && l.ca.issued(seen.leaf) && seen.leaf.VerifyHostname(host) == nil
		if verified && serialOf(seen.leaf) != l.current.serial() {
			mu.Lock()
			defer mu.Unlock()
			healthy[peer.Name] = seen
		}
	})
	return healthy
}
