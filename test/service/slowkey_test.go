package service

import (
	"context"
	"crypto"
	"io"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"caserver/internal/ca"
	"caserver/internal/signer"
	"caserver/openapi"
)

// heldKeys is a key store in which every signature of one CA waits until the test lets it go, which is slower than any real one.
type heldKeys struct {
	signer.KeyStore
	ca      string
	waiting atomic.Int64
	release chan struct{}
}

type heldKey struct {
	crypto.Signer
	store *heldKeys
}

func (k *heldKeys) Open(ctx context.Context, g *ca.Generation) (crypto.Signer, error) {
	key, err := k.KeyStore.Open(ctx, g)
	if g.CA == k.ca && err == nil {
		key = heldKey{key, k}
	}
	return key, err
}

func (k heldKey) Sign(random io.Reader, digest []byte, options crypto.SignerOpts) ([]byte, error) {
	k.store.waiting.Add(1)
	<-k.store.release
	return k.Signer.Sign(random, digest, options)
}

// holdKeys restarts the service with one CA's signatures held.
func (c *cluster) holdKeys(ca string) (keys *heldKeys, release func()) {
	keys = &heldKeys{ca: ca, release: make(chan struct{})}
	c.service.KeyStore = func(sealed signer.KeyStore) signer.KeyStore {
		keys.KeyStore = sealed
		return keys
	}
	c.service.Restart()
	return keys, sync.OnceFunc(func() { close(keys.release) })
}

func TestARenewalThatNamesNoParentDoesNotSlipPastItsRevocation(t *testing.T) {
	c := onOwn(t).kubernetes()
	stolen, token := c.issue("kubelet", "w1"), c.token(openapi.TokenSpec{Role: openapi.RoleKubeSigner})
	c.crl("kubernetes")
	keys, release := c.holdKeys("kubernetes")
	defer release()
	renewal := make(chan error, 1)
	go func() { _, err := c.as(token).relay("kubelet", "system:node:w1", "w1"); renewal <- err }()
	eventually(t, "the renewal is being signed", func() bool { return keys.waiting.Load() > 0 })
	c.admin().revoke(stolen, "keyCompromise")
	release()
	refused(<-renewal)(t, "requester_refused", "revoked")
}

// All that the key signs is under way at once, and more of it than the database has connections. Nothing else waits,
// and what changes meanwhile binds the signatures when they come.
func TestASlowKeyDelaysOnlyItsOwnSignatures(t *testing.T) {
	c := onOwn(t).kubernetes()
	etcdPeer, kubelet := c.issue("etcd-peer", "cp1"), c.issue("kubelet", "w1")
	c.setProfile("admin", openapi.ProfileSpec{Approval: openapi.ApprovalManual})
	queued := must(c.asRole(openapi.RoleOperator).ask("admin", "cp1"))(t).Request
	must(c.PutAdmission(ctx, c.name, openapi.AdmissionChange{JoinNames: &[]string{"new*"}}))(t)
	relay := c.asRole(openapi.RoleKubeSigner)
	c.crl("kubernetes")

	keys, release := c.holdKeys("kubernetes")
	defer release()
	c, relay = c.admin(), relay.connect(relay.config)

	const leaves = 40
	var slow errgroup.Group
	for range leaves {
		slow.Go(func() error { _, err := c.ask("kubelet", "w1"); return err })
	}
	slow.Go(func() error { _, err := c.ApproveRequest(ctx, c.name, queued.ID); return err })
	slow.Go(func() error { _, err := relay.relay("kubelet", bootstrap, "new1"); return err })
	slow.Go(func() error {
		_, err := c.StartRotation(ctx, c.name, "kubernetes", openapi.RotationSpec{Manual: true})
		return err
	})
	ofRevokedNode := make(chan error, 1)
	go func() { _, err := c.ask("kubelet", "w2"); ofRevokedNode <- err }()
	c.revoke(kubelet, "")
	slow.Go(func() error { _, err := c.GetCRL(ctx, c.name, "kubernetes"); return err })
	eventually(t, "every signature waits for the key", func() bool { return keys.waiting.Load() >= leaves+5 })

	c.issue("etcd-server", "cp1")
	c.revoke(etcdPeer, "")
	equal(t, "entries on the other CA's CRL", len(c.crl("etcd").RevokedCertificateEntries), 1)
	must(c.RevokeNode(ctx, c.name, "w2", openapi.RevokeRequest{}))(t)
	c.another().generic().host("a", "")
	c.bundle("kubernetes")

	release()
	succeed(t, slow.Wait())
	refused(<-ofRevokedNode)(t, "node_cut_off")
}
