package service

import (
	"fmt"
	"testing"
	"time"

	"pgregory.net/rapid"

	"caserver/openapi"
)

func (c *cluster) kubeletLease(node string, request openapi.LeaseRequest) bool {
	c.t.Helper()
	request.Service = "kubelet"
	return must(c.PostLease(ctx, c.name, node, request))(c.t).Granted
}

// workers registers more of them, until the cluster has this many kubelets.
func (c *cluster) workers(kubelets int) (names []string) {
	for i := 3; i < kubelets; i++ {
		names = append(names, c.addNode(fmt.Sprint("pool-", i), worker).Name)
	}
	return names
}

func TestKubeletsRestartOneFirstAndThenATenthAtATime(t *testing.T) {
	c := onOwn(t).kubernetes()
	pool := c.workers(30)
	// wave has all the nodes that are left ask at once, through both replicas, and returns those that are let in.
	wave := func(want int) (granted []string) {
		t.Helper()
		replicas := []*cluster{c, c.viaPeer()}
		leases, errs := together(len(pool), func(i int) (*openapi.Lease, error) {
			return replicas[i%2].PostLease(ctx, c.name, pool[i], openapi.LeaseRequest{Service: "kubelet"})
		})
		var left []string
		for i, node := range pool {
			if succeed(t, errs[i]); leases[i].Granted {
				granted = append(granted, node)
			} else {
				left = append(left, node)
			}
		}
		pool = left
		equal(t, "nodes in the wave", len(granted), want)
		return granted
	}
	finish := func(healthy bool, nodes ...string) {
		for _, node := range nodes {
			c.kubeletLease(node, openapi.LeaseRequest{Release: true, Healthy: healthy})
		}
	}

	c.addNode("member", []string{openapi.Etcd})
	refused(c.PostLease(ctx, c.name, "member", openapi.LeaseRequest{Service: "kubelet"}))(t, "role_not_allowed")

	// An operator's release of a dead node proves nothing.
	finish(false, wave(1)...)
	finish(true, wave(1)...)
	three := wave(3)
	finish(true, three[1:]...)
	wave(0)
	equal(t, "the holder is granted again", c.kubeletLease(three[0], openapi.LeaseRequest{}), true)
	succeed(t, c.DeleteNode(ctx, c.name, three[0], openapi.DeleteNodeParams{}))
	finish(true, wave(3)...)

	// Other files, or a long pause, make it another change.
	c.rotate("kubernetes", openapi.RotationSpec{})
	finish(true, wave(1)...)
	finish(true, wave(3)...)
	c.service.Advance(11 * time.Minute)
	finish(true, wave(1)...)

	// A dead holder stops the others until a step is forced past it, or for a minute after a compromise.
	wave(3)
	c.service.Advance(time.Hour)
	wave(0)
	c.force("kubernetes")
	wave(1)
	c.force("kubernetes")
	c.force("kubernetes")
	c.rotate("kubernetes", openapi.RotationSpec{Compromised: true, Acknowledge: true})
	wave(1)
	wave(0)
	c.service.Advance(2 * time.Minute)
	wave(1)
}

func TestNoMoreThanAWaveOfKubeletsRestartsAfterOneThatStaysDown(t *testing.T) {
	c := onShared(t).kubernetes()
	pool := c.workers(20)
	rapid.Check(t, func(r *rapid.T) {
		// For each node that is down, how many others have been let in since.
		down := map[string]int{}
		for range 12 {
			node := rapid.SampledFrom(pool[:5]).Draw(r, "node")
			if _, isDown := down[node]; isDown && rapid.Bool().Draw(r, "comes back") {
				c.kubeletLease(node, openapi.LeaseRequest{Release: true, Healthy: true})
				delete(down, node)
			} else if !isDown && c.kubeletLease(node, openapi.LeaseRequest{}) {
				for other := range down {
					if down[other]++; down[other] >= 2 {
						r.Errorf("%d restarted after %s went down", down[other], other)
					}
				}
				down[node] = 0
			}
		}
		for node := range down {
			c.kubeletLease(node, openapi.LeaseRequest{Release: true, Healthy: true})
		}
	})
}

func TestAControlPlaneNodeMakesATokenForItsOwnKubeSignerAlone(t *testing.T) {
	c := onShared(t).kubernetes()
	cp1, own := c.asNode("cp1"), openapi.TokenSpec{Role: openapi.RoleKubeSigner}
	refused(c.asNode("w1").CreateToken(ctx, own))(t, "forbidden", "control-plane")
	for _, spec := range []openapi.TokenSpec{
		{Role: openapi.RoleOperator}, {Role: openapi.RoleEnroll, Node: "w1"}, {Role: openapi.RoleKubeSigner, TTL: "3650d"}, {Role: openapi.RoleKubeSigner, Cluster: "other"},
	} {
		refused(cp1.CreateToken(ctx, spec))(t, "forbidden")
	}
	works := func(token *openapi.Token) bool {
		_, err := c.as(token).viaPeer().GetIdentity(ctx)
		return err == nil
	}
	first, second := must(cp1.CreateToken(ctx, own))(t), must(cp1.CreateToken(ctx, own))(t)
	equal(t, "the first and the second work", [2]bool{works(first), works(second)}, [2]bool{false, true})

	must(c.PutNodeAdmission(ctx, c.name, "cp1", openapi.NodeAdmission{Renewal: openapi.RenewalBlocked}))(t)
	refused(cp1.CreateToken(ctx, own))(t, "renewal_blocked")
	equal(t, "it outlasts the block", works(second), false)
	must(c.PutNodeAdmission(ctx, c.name, "cp1", openapi.NodeAdmission{Renewal: openapi.RenewalAuto}))(t)

	byAdmin := c.token(own)
	for _, end := range []struct {
		what  string
		cause func(identity *leaf)
	}{
		{"the role", func(*leaf) { c.addNode("cp1", worker); c.addNode("cp1", member) }},
		{"the identity", func(identity *leaf) { c.revoke(identity, "") }},
		{"a compromise", func(*leaf) {
			c.rotate("etcd", openapi.RotationSpec{Compromised: true, Acknowledge: true})
			c.force("etcd")
		}},
		{"the node", func(*leaf) { must(c.RevokeNode(ctx, c.name, "cp1", openapi.RevokeRequest{}))(t) }},
	} {
		identity := c.issue("node", "cp1")
		token := must(c.showing(identity).CreateToken(ctx, own))(t)
		end.cause(identity)
		equal(t, "it outlasts "+end.what, works(token), false)
	}
	equal(t, "an admin's token works", works(byAdmin), true)
}
