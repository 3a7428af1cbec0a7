package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"

	"caserver/internal/kubeadm"
	"caserver/openapi"
)

// Raft drops a write that reaches etcd's leader during a leadership transfer, and the API server answers it with 500
// after 7 s. Every member must restart, so one transfer is unavoidable. The agent makes sure that there is only one,
// and that it is short.

// callEtcd calls the node's own member through its JSON gateway.
func (p *prober) callEtcd(ctx context.Context, etcd *service, path, request string, reply any) error {
	health := p.endpointOf(etcd).health
	if health == nil {
		return errors.New("its port is not known")
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	body, err := p.fetch(ctx, etcd, &url.URL{Scheme: health.Scheme, Host: health.Host, Path: path}, request, &probeResult{})
	if err != nil {
		return err
	}
	return json.Unmarshal(body, reply)
}

// leaderID returns the ID of the node's member if it is known to lead, or "".
func (p *prober) leaderID(ctx context.Context, etcd *service) string {
	var status struct {
		Header struct {
			MemberID string `json:"member_id"`
		}
		Leader string
	}
	if p.callEtcd(ctx, etcd, "/v3/maintenance/status", "{}", &status) != nil || status.Leader != status.Header.MemberID {
		return ""
	}
	return status.Leader
}

// leaderShouldWait reports whether the node's member is the leader, while another has yet to restart with the trust
// that is on disk here. If the leader restarted first, leadership could move to that member and need a second transfer.
func (p *prober) leaderShouldWait(ctx context.Context, etcd *service) bool {
	if p.leaderID(ctx, etcd) == "" {
		return false
	}
	members := slices.DeleteFunc(slices.Clone(p.assignment.Peers), func(peer openapi.Peer) bool { return !slices.Contains(peer.Roles, openapi.Etcd) })
	answering := slices.Collect(maps.Values(p.probePeers(ctx, etcd, endpoint{address: p.endpointOf(etcd).address}, members)))
	behind := func(seen *probeResult) bool { return len(seen.clientCAs) > 0 && !p.advertises(seen, kubeadm.EtcdCA) }
	// While a member is down, the lease already blocks this restart, and names that member.
	return len(answering) == len(members) && slices.ContainsFunc(answering, behind)
}

// transferLeadership moves the leadership to another member, and reports whether the node's member had it. etcd would
// do that itself as it stops, but then it is busy closing every connection, and takes several times as long.
func (p *prober) transferLeadership(ctx context.Context, etcd *service) (moved bool, err error) {
	own := p.leaderID(ctx, etcd)
	if own == "" {
		return false, nil
	}
	var list struct {
		Members []struct {
			ID        string
			IsLearner bool
		}
	}
	if err := p.callEtcd(ctx, etcd, "/v3/cluster/member/list", "{}", &list); err != nil {
		return false, err
	}
	for _, member := range list.Members {
		if member.ID != own && !member.IsLearner {
			err := p.callEtcd(ctx, etcd, "/v3/maintenance/transfer-leadership", fmt.Sprintf(`{"targetID": %q}`, member.ID), &struct{}{})
			return err == nil, err
		}
	}
	return false, nil
}
