package registry

import (
	"context"
	"fmt"
	"time"

	"caserver/internal/ca"
	"caserver/internal/store"
)

const (
	kubeletService = "kubelet"
	// waveShare is the part of a cluster's kubelets that may restart at once: one in this many.
	waveShare = 10
	// proofLifetime is how long a kubelet that came back vouches for the next wave, which may be for another change.
	proofLifetime = 10 * time.Minute
	// urgentWaveTimeout is how long a wave may last after a compromise, when neither a dead node nor a stolen one may hold up the rest.
	urgentWaveTimeout = time.Minute
)

// waveLease lets kubelets restart in waves: one node first, and then a bounded share. A wave starts only once every
// node of the last has released its lease, which an agent does when its kubelet is healthy, so the first kubelet
// that does not come back stops the rest.
func (r *Registry) waveLease(ctx context.Context, by ca.Actor, cluster, node string, request LeaseRequest) (*Lease, error) {
	c, err := r.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	// Most of a large fleet is waiting at any moment, and is told so without the lock that signing needs.
	wave, err := r.Store.Wave(ctx, c, node)
	if err != nil {
		return nil, err
	}
	if !request.Release && !mayJoin(c, wave, r.Store.Now()) {
		return waitFor(wave), nil
	}
	answer := &Lease{}
	err = r.Store.ChangeNode(ctx, by, cluster, node, func(tx *store.Tx, c *ca.Cluster, n *ca.Node) error {
		wave, err := tx.Wave(ctx, c, node)
		switch {
		case err != nil || request.Release && !wave.Holds:
			return err
		case request.Release:
			tx.Record("lease.release", node, "service %s", kubeletService)
			return tx.LeaveWave(ctx, node, request.Healthy)
		case !mayJoin(c, wave, tx.Now):
			answer = waitFor(wave)
			return nil
		}
		if err := checkRuns(c, n, kubeletService); err != nil {
			return err
		}
		if answer.Holder, answer.Granted = node, true; wave.Holds {
			return nil
		}
		size, isNew := wave.Size, isOver(c, wave, tx.Now)
		if isNew {
			if size, err = nextWaveSize(ctx, tx, c, wave); err != nil {
				return err
			}
		}
		tx.Record("lease.grant", node, "service %s, in a wave of %d", kubeletService, size)
		return tx.JoinWave(ctx, node, size, isNew)
	})
	return answer, err
}

// mayJoin reports whether the node that the wave was read for is in it, can join it, or can open the next.
func mayJoin(c *ca.Cluster, wave store.Wave, now time.Time) bool {
	hasRoom := wave.Admitted < wave.Size && !changedSince(c, wave.OpenedAt)
	return wave.Holds || hasRoom || isOver(c, wave, now)
}

func isOver(c *ca.Cluster, wave store.Wave, now time.Time) bool {
	authority, err := c.CA(ca.KubernetesCA)
	urgent := err == nil && authority.Rotation.Running() && authority.Rotation.Compromised
	return wave.Holder == "" || urgent && now.Sub(wave.OpenedAt) > urgentWaveTimeout
}

func waitFor(wave store.Wave) *Lease {
	return &Lease{Holder: wave.Holder, Detail: fmt.Sprintf("the wave in which node %q restarts its kubelet has not ended", wave.Holder)}
}

func nextWaveSize(ctx context.Context, tx *store.Tx, c *ca.Cluster, last store.Wave) (int, error) {
	if !last.Proven || changedSince(c, last.OpenedAt) || tx.Now.Sub(last.OpenedAt) > proofLifetime {
		return 1, nil
	}
	kubelets, err := tx.CountKubelets(ctx, c)
	return max(1, (kubelets+waveShare-1)/waveShare), err
}

// changedSince reports whether a rotation has given the kubelets other files since a moment.
func changedSince(c *ca.Cluster, moment time.Time) bool {
	authority, err := c.CA(ca.KubernetesCA)
	return err == nil && authority.Rotation != nil && authority.Rotation.PhaseSince.After(moment)
}
