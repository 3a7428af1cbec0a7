package agent

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"

	"caserver/internal/kubeadm"
	"caserver/openapi"
)

// probePeers probes other members at this node's ports. It returns those that are healthy and show a certificate
// of the cluster's CA for that member.
func (p *prober) probePeers(ctx context.Context, s *service, peers []openapi.Peer) map[string]*probeResult {
	e, l := p.endpointOf(s), p.leaf(s.serves)
	if s.program == "" || e.address == "" || l == nil {
		return nil
	}
	var mu sync.Mutex
	healthy := map[string]*probeResult{}
	each(peers, func(peer openapi.Peer) {
		host := hostOf(peer.Name, peer.IPs)
		seen := p.probe(ctx, s, e.at(host))
		if seen.healthy && l.ca.issued(seen.leaf) && seen.leaf.VerifyHostname(host) == nil && serialOf(seen.leaf) != l.current.serial() {
			mu.Lock()
			defer mu.Unlock()
			healthy[peer.Name] = seen
		}
	})
	return healthy
}

// leadsAhead reports whether this node's etcd member is the leader, while another has yet to restart with the
// trust that is on disk here. etcd drops a write that reaches it in the instant of a change of leader, and a leader
// that goes last makes one such change in place of up to one for each member.
func (p *prober) leadsAhead(ctx context.Context, etcd *service) bool {
	e := p.endpointOf(etcd)
	if e.health == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	metrics, _ := p.fetch(ctx, etcd, e.health.JoinPath("../metrics"), &probeResult{})
	if !bytes.Contains(metrics, []byte("\netcd_server_is_leader 1\n")) {
		return false
	}
	members := slices.DeleteFunc(slices.Clone(p.assignment.Peers), func(peer openapi.Peer) bool { return !slices.Contains(peer.Roles, openapi.Etcd) })
	healthy := slices.Collect(maps.Values(p.probePeers(ctx, etcd, members)))
	behind := func(seen *probeResult) bool { return len(seen.clientCAs) > 0 && !p.advertises(seen, kubeadm.EtcdCA) }
	// While a member is away the lease holds this one back, and names that member.
	return len(healthy) == len(members) && slices.ContainsFunc(healthy, behind)
}
