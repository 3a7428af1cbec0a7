package agent

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	"caserver/openapi"
)

// takeLeases asks for the node's turn. The lease of etcd comes last, so that the proof of its quorum is the freshest.
func (p *pass) takeLeases(ctx context.Context, s *service) (granted bool, err error) {
	for _, name := range s.leases {
		p.leases[s.name] = append(p.leases[s.name], name)
		if !slices.Contains(p.state.Leases, name) {
			p.state.Leases = append(p.state.Leases, name)
			if err := p.state.save(); err != nil {
				return false, err
			}
		}
		request := openapi.LeaseRequest{Service: name}
		lease, err := p.link.PostLease(ctx, p.state.Cluster, p.state.Node, request)
		if err == nil && !lease.Granted && lease.Holder == p.state.Node {
			if request.SeenHealthy = p.healthyPeers(ctx, p.service(name), lease.WaitingFor); len(request.SeenHealthy) > 0 {
				lease, err = p.link.PostLease(ctx, p.state.Cluster, p.state.Node, request)
			}
		}
		switch {
		case err != nil && !passing(fromService(err)):
			delete(p.leases, s.name)
			p.attempted("restarting "+s.name, err)
		case err != nil:
			return false, fmt.Errorf("asking for the lease of %s: %w", name, fromService(err))
		case lease.Granted:
			continue
		case lease.Holder != p.state.Node:
			p.wait("%s waits to restart: node %s has the turn for %s", s.name, lease.Holder, name)
		default:
			p.wait("%s waits to restart: %s is not known to be healthy on %s", s.name, name, strings.Join(lease.WaitingFor, ", "))
		}
		p.busy = true
		return false, nil
	}
	return true, nil
}

func (p *pass) releaseLeases(ctx context.Context) {
	p.state.Leases = slices.DeleteFunc(p.state.Leases, func(name string) bool {
		for _, needed := range p.leases {
			if slices.Contains(needed, name) {
				return false
			}
		}
		_, err := p.link.PostLease(ctx, p.state.Cluster, p.state.Node, openapi.LeaseRequest{Service: name, Release: true})
		if passing(fromService(err)) {
			p.wait("giving back the lease of %s: %v", name, err)
			return false
		}
		return true
	})
}

// healthyPeers probes other members at this node's port, so that a lease needs no agent running on them.
// An answer counts only with a certificate of the cluster's CA for that member.
func (p *pass) healthyPeers(ctx context.Context, s *service, names []string) (healthy []string) {
	if s == nil {
		return nil
	}
	_, port, err := net.SplitHostPort(p.addressOf(s))
	h := p.holding(s.serves)
	if err != nil || h == nil || s.healthPath == "" {
		return nil
	}
	var mu sync.Mutex
	each(p.assignment.Peers, func(peer openapi.Peer) {
		if !slices.Contains(names, peer.Name) {
			return
		}
		host := hostOf(peer.Name, peer.IPs)
		seen := p.probe(ctx, s, net.JoinHostPort(host, port))
		if seen.healthy && h.authority.issued(seen.leaf) && seen.leaf.VerifyHostname(host) == nil && serialOf(seen.leaf) != h.current.serial() {
			mu.Lock()
			defer mu.Unlock()
			healthy = append(healthy, peer.Name)
		}
	})
	return healthy
}
