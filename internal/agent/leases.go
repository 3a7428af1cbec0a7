package agent

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"caserver/openapi"
)

// takeLeases asks for each lease that a batch needs. Every node asks in the same order, which prevents deadlock. etcd's
// lease comes last, so that the check of its quorum is the most recent.
func (r *restarter) takeLeases(ctx context.Context, b batch) (granted bool, err error) {
	for _, name := range b.leases() {
		r.claimed = append(r.claimed, name)
		if !slices.Contains(r.state.Leases, name) {
			r.state.Leases = append(r.state.Leases, name)
			if err := r.state.save(); err != nil {
				return false, err
			}
		}
		lease, err := r.requestLease(ctx, name)
		switch {
		case isTransient(err):
			return false, fmt.Errorf("asking for the lease of %s: %w", name, err)
		case err != nil:
			r.abandon(b, err)
		case lease.Granted:
			continue
		case name == kubeletService:
			r.waitQueued("%s waits to restart: node %s has the lease", b, lease.Holder)
		case lease.Holder != r.state.Node:
			r.wait("%s waits to restart: node %s has the lease of %s", b, lease.Holder, name)
		default:
			r.wait("%s waits to restart: %s is not known to be healthy on %s", b, name, strings.Join(lease.WaitingFor, ", "))
		}
		return false, nil
	}
	return true, nil
}

// requestLease asks for one lease. It reports the members that this node has probed as healthy, so that the lease can
// be granted without an agent running on them.
func (r *restarter) requestLease(ctx context.Context, name string) (*openapi.Lease, error) {
	// The node may have kept the lease for hours, for a program that did not come back.
	request := openapi.LeaseRequest{Service: name, Recheck: true}
	lease, err := r.client.PostLease(ctx, r.state.Cluster, r.state.Node, request)
	awaitsPeers := err == nil && !lease.Granted && lease.Holder == r.state.Node
	if s := r.service(name); awaitsPeers && s != nil {
		unproven := slices.DeleteFunc(slices.Clone(r.assignment.Peers), func(peer openapi.Peer) bool { return !slices.Contains(lease.WaitingFor, peer.Name) })
		healthy := r.prober.probePeers(ctx, s, r.prober.endpointOf(s), unproven)
		if request.SeenHealthy = slices.Sorted(maps.Keys(healthy)); len(healthy) > 0 {
			lease, err = r.client.PostLease(ctx, r.state.Cluster, r.state.Node, request)
		}
	}
	return lease, fromService(err)
}

// unclaim drops this pass's claims on a batch's leases. The leases of an unfinished restart are still kept.
func (r *restarter) unclaim(b batch) {
	leases := b.leases()
	r.claimed = slices.DeleteFunc(r.claimed, func(name string) bool { return slices.Contains(leases, name) })
}

// releaseLeases gives back all but those that this pass has claimed, and those of restarts that are not over.
func (r *restarter) releaseLeases(ctx context.Context) {
	// After a failure that has left everything healthy, the others need not wait for the next attempt.
	intact := !slices.ContainsFunc(r.services, func(s *service) bool { return r.seen(s).installed && !r.seen(s).healthy })
	for _, s := range r.services {
		pending := r.record(s).Restart
		notStarted := pending != nil && pending.At.IsZero()
		if intact && notStarted && r.backoffs[restartStep(s)] != nil {
			pending.Leases = nil
		}
	}
	needed := r.claimed
	for _, record := range r.state.Services {
		if record.Restart != nil {
			needed = append(needed, record.Restart.Leases...)
		}
	}
	r.state.Leases = slices.DeleteFunc(r.state.Leases, func(name string) bool {
		if slices.Contains(needed, name) {
			return false
		}
		record := r.state.Services[name]
		request := openapi.LeaseRequest{Service: name, Release: true, Healthy: record != nil && record.Restart == nil}
		if _, err := r.client.PostLease(ctx, r.state.Cluster, r.state.Node, request); isTransient(fromService(err)) {
			r.wait("giving back the lease of %s: %v", name, err)
			return false
		}
		return true
	})
}
