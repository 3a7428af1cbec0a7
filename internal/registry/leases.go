package registry

import (
	"context"
	"fmt"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// A LeaseRequest asks for the right to restart a service, or gives it back.
type LeaseRequest struct {
	// Healthy, on release, says that the program came back.
	Healthy bool
	// Recheck asks for new proof of the other members before a lease that was kept is used again.
	Recheck bool
	Release bool
	// SeenHealthy names members that the caller has itself found healthy.
	SeenHealthy []string
	Service     string
}

// A Lease is the answer to a LeaseRequest.
type Lease struct {
	// Detail says why it is not granted.
	Detail  string
	Granted bool
	Holder  string
	// WaitingFor names the members that are not known to be healthy.
	WaitingFor []string
}

// Lease lets a node restart a service once every other member is known to be healthy, or takes the lease
// back. Time alone never grants or ends a lease: a holder that is silent may be a member that is down.
func (r *Registry) Lease(ctx context.Context, by ca.Actor, cluster, node string, request LeaseRequest) (*Lease, error) {
	service, err := policy.ParseLabel("service", request.Service)
	if err != nil {
		return nil, err
	}
	if service == kubeletService {
		return r.waveLease(ctx, by, cluster, node, request)
	}
	answer := &Lease{}
	err = r.Store.ChangeNode(ctx, by, cluster, node, func(tx *store.Tx, c *ca.Cluster, n *ca.Node) error {
		lease, err := tx.Lease(ctx, service, n)
		if err != nil {
			return err
		}
		live := lease != nil && (lease.Granted || tx.Now.Sub(lease.AskedAt) < store.ClaimTimeout)
		switch {
		case request.Release && (lease == nil || lease.Node != node):
			return nil
		case request.Release:
			if lease.Granted {
				tx.Record("lease.release", node, "service %s", service)
			}
			return tx.ReleaseLease(ctx, service, node)
		}
		if err := checkRuns(c, n, service); err != nil {
			return err
		}
		switch {
		case live && lease.Node != node:
			answer.Holder, answer.Detail = lease.Node, fmt.Sprintf("node %q has the lease of %s", lease.Node, service)
			return nil
		case live && lease.Granted && request.Recheck && tx.Now.Sub(lease.AskedAt) > store.ClaimTimeout:
			live = false
		case live && lease.Granted:
			answer.Holder, answer.Granted = node, true
			return nil
		}
		unproven, err := tx.ClaimLease(ctx, service, node, !live)
		if err != nil {
			return err
		}
		// What the caller saw before its claim may predate another's restart, so it counts from the second call.
		answer.Holder, answer.WaitingFor = node, slices.DeleteFunc(unproven, func(member string) bool { return live && slices.Contains(request.SeenHealthy, member) })
		if len(answer.WaitingFor) > 0 {
			answer.Detail = fmt.Sprintf("%s is not known to be healthy on: %s. Delete any node that has left for good.", service, problem.List(answer.WaitingFor))
			return nil
		}
		answer.Granted = true
		tx.Record("lease.grant", node, "service %s", service)
		return tx.GrantLease(ctx, service, node)
	})
	return answer, err
}

// leaseRoles says who may hold the lease of each of kubeadm's programs. An etcd member may hold that of the API
// servers, to keep them all up while it restarts.
var leaseRoles = map[string][]string{
	"etcd":               {ca.Etcd},
	"apiserver":          {ca.ControlPlane, ca.Etcd},
	"controller-manager": {ca.ControlPlane},
	"scheduler":          {ca.ControlPlane},
	kubeletService:       {ca.ControlPlane, ca.Worker},
}

// checkRuns keeps a node from holding the lease of a program that others run, which would stop their renewals.
func checkRuns(c *ca.Cluster, n *ca.Node, service string) error {
	if err := c.CheckActive(n.Name, n); err != nil {
		return err
	}
	roles := leaseRoles[service]
	if !n.Has(roles...) && slices.ContainsFunc(c.Members, func(m *ca.Node) bool { return m.Has(roles...) }) {
		return problem.New(problem.RoleNotAllowed, "node %q does not run %s, so it cannot hold the lease of those that do. Give it the role, or name its service otherwise.", n.Name, service)
	}
	return nil
}

// releaseLostLeases frees the leases of programs that a node ran before an edit, and runs no longer.
func releaseLostLeases(ctx context.Context, tx *store.Tx, before, after *ca.Node) error {
	for service, roles := range leaseRoles {
		if before.Has(roles...) && !after.Has(roles...) {
			if err := tx.ReleaseLease(ctx, service, after.Name); err != nil {
				return err
			}
		}
	}
	return nil
}
