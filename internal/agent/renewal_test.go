package agent

import (
	"crypto/x509"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

const day = 24 * time.Hour

func TestRenewalComesAtTwoThirdsAndKeepsTheKey(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane, openapi.Etcd)
	before := m.snapshot()
	m.ahead.Store(int64(55 * day))
	m.run()
	for name, state := range m.snapshot() {
		if state != before[name] && !strings.HasSuffix(name, "crl.der") {
			t.Errorf("%s changed at 61%% of the lifetime", name)
		}
	}

	m.ahead.Store(int64(64 * day))
	m.run()
	after := m.snapshot()
	for name, state := range after {
		leaf := strings.HasSuffix(name, ".crt") && !strings.HasSuffix(name, "ca.crt") || strings.HasSuffix(name, ".conf") && name != "super-admin.conf"
		if changed := state != before[name]; changed != leaf && name != "caserver/state.json" && !strings.HasSuffix(name, "crl.der") {
			t.Errorf("%s: changed is %v at 71%% of the lifetime", name, changed)
		}
	}
	// By this clock the new certificates are due as well, which must not start a loop.
	m.run()
	if m.snapshot()["pki/apiserver.crt"] != after["pki/apiserver.crt"] {
		t.Error("a fresh certificate was renewed")
	}
}

func TestChangedNamesOrProfileRenewAtOnce(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane)
	old, scheduler := m.leaf("pki/apiserver.crt"), m.leaf("scheduler.conf")
	own := m.kubeconfig("controller-manager.conf")
	own.Server = "https://localhost:16443"
	m.write("controller-manager.conf", must(own.Marshal()))

	must(m.admin.PutNode(m.ctx, cluster, m.Node, openapi.NodeSpec{Roles: []string{openapi.ControlPlane}, IPs: []string{"127.77.9.9"}}))
	must(m.admin.PutCluster(m.ctx, cluster, openapi.ClusterSpec{Endpoint: "new.example.com:443"}))
	m.setProfile("admin", openapi.ProfileSpec{TTL: "200d"})
	m.run()

	renewed := m.leaf("pki/apiserver.crt")
	if renewed.VerifyHostname("127.77.9.9") != nil || renewed.VerifyHostname("new.example.com") != nil || !sameKey(old, renewed) {
		t.Errorf("the API server's certificate has %v and %v", renewed.DNSNames, renewed.IPAddresses)
	}
	if admin := m.leaf("admin.conf"); admin.NotAfter.Sub(admin.NotBefore) < 200*day || !scheduler.Equal(m.leaf("scheduler.conf")) {
		t.Error("exactly the profile that changed must be renewed")
	}
	for name, want := range map[string]string{"admin.conf": "https://new.example.com:443", "scheduler.conf": "https://127.77.9.9:6443", "controller-manager.conf": own.Server} {
		if got := m.kubeconfig(name).Server; got != want {
			t.Errorf("%s points at %s, want %s", name, got, want)
		}
	}
}

func TestRevokedCertificateGetsANewKeyAndEntersTheCRL(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("etcd1", openapi.Etcd)
	old := m.leaf("pki/etcd/peer.crt")
	m.start()
	m.revoke(old)
	eventually(t, "the CRL", func() bool {
		return len(must(x509.ParseRevocationList(m.read("pki/etcd/crl.der"))).RevokedCertificateEntries) == 1
	})
	if sameKey(old, m.leaf("pki/etcd/peer.crt")) {
		t.Error("the CRL was written before the certificate that it names was replaced")
	}
}

func TestNewKeyOnRequest(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("etcd1", openapi.Etcd)
	peer, server, identity := m.leaf("pki/etcd/peer.crt"), m.leaf("pki/etcd/server.crt"), m.leaf("caserver/node.crt")
	wantText(t, AskForNewKeys(m.Dir, []string{"../admin"}, openapi.KeyTypeP256), "etcd-healthcheck-client")

	check(t, AskForNewKeys(m.Dir, []string{"Etcd-Peer"}, openapi.KeyTypeP384))
	m.run()
	if pki.DescribeKey(m.leaf("pki/etcd/peer.crt").PublicKey) != "ecdsa-p384" || sameKey(peer, m.leaf("pki/etcd/peer.crt")) || !server.Equal(m.leaf("pki/etcd/server.crt")) {
		t.Error("exactly the key that was named must change")
	}
	check(t, AskForNewKeys(m.Dir, []string{"all"}, openapi.KeyTypeP256))
	m.run()
	before := m.snapshot()
	m.run()
	if sameKey(server, m.leaf("pki/etcd/server.crt")) || sameKey(identity, m.leaf("caserver/node.crt")) || !maps.Equal(before, m.snapshot()) {
		t.Error("every key must change, once")
	}
}

func TestKeyCopiedFromAnotherNodeIsReplaced(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	first, second := w.enrolled("etcd1", openapi.Etcd), w.enrolled("etcd2", openapi.Etcd)
	for _, name := range []string{"pki/etcd/peer.crt", "pki/etcd/peer.key"} {
		second.write(name, first.read(name))
	}
	second.run()
	if leaf := second.leaf("pki/etcd/peer.crt"); leaf.Subject.CommonName != "etcd2" || sameKey(leaf, first.leaf("pki/etcd/peer.crt")) {
		t.Errorf("etcd2 has a certificate of %s", leaf.Subject)
	}
}

func TestDamagedFilesAreMended(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane, openapi.Etcd)
	m.write("pki/apiserver.key", selfSigned(t).keyPEM)
	m.write("pki/etcd/server.crt", m.read("pki/etcd/server.crt")[:200])
	for _, name := range []string{"scheduler.conf", "pki/ca.crt", "pki/sa.key", "pki/sa.pub", "pki/etcd/crl.der"} {
		m.write(name, []byte("\x00damaged"))
	}
	check(t, os.Chmod(m.path("admin.conf"), 0o666))
	m.run()
	m.wantSound()
	wantMode(t, m.path("admin.conf"), 0o600)
}

func TestOneRefusalHoldsUpNothingElseAndIsReported(t *testing.T) {
	t.Parallel()
	m := newWorld(t).register("etcd1", openapi.Etcd)
	m.setProfile("etcd-peer", openapi.ProfileSpec{Approval: openapi.ApprovalManual})
	a := m.open()
	wantText(t, m.step(a), "for profile etcd-peer waits for approval")
	if m.has("pki/etcd/peer.key") || !m.has("pki/etcd/server.crt") {
		t.Errorf("the tree holds %v", slices.Collect(maps.Keys(m.snapshot())))
	}
	request := must(m.admin.ListRequests(m.ctx, cluster, openapi.ListRequestsParams{})).Items[0]
	must(m.admin.DenyRequest(m.ctx, cluster, request.ID, openapi.Denial{Reason: "not this week"}))
	m.step(a)
	wantText(t, m.reported().Problems, "not this week")
}

func TestAgentRidesOutAnOutage(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("worker1", openapi.Worker)
	old := m.leaf("kubelet.conf")
	m.setProfile("kubelet", openapi.ProfileSpec{TTL: "30d"})
	m.server.Stop()
	if err := m.try(false); !isTransient(err) {
		t.Fatalf("--once during an outage: %v", err)
	}
	log := must(os.Create(m.path("log")))
	m.Log = slog.New(slog.NewTextHandler(log, nil))
	m.start()
	eventually(t, "a failed attempt", func() bool { return strings.Contains(string(m.read("log")), "connection refused") })
	m.server.Restart()
	eventually(t, "the renewal", func() bool { return !old.Equal(m.leaf("kubelet.conf")) })
}

// rotateOwnCertificate does what a kubelet does with a certificate that it has obtained.
func (m *machine) rotateOwnCertificate(profile, link string) *x509.Certificate {
	key := must(pki.GenerateKey(pki.KeyTypeP256))
	signed := must(m.admin.Sign(m.ctx, cluster, profile, openapi.SignRequest{Node: m.Node, TTL: "30d", CSR: string(must(pki.NewCSR(key, &x509.CertificateRequest{})))}))
	m.write("kubelet/"+signed.Serial, append([]byte(signed.Certificate), must(pki.EncodePrivateKey(key))...))
	os.Remove(m.path(link))
	check(m.t, os.Symlink(m.path("kubelet/"+signed.Serial), m.path(link)))
	return m.leaf(link)
}

func TestKubeletsOwnCertificatesAreLeftAloneUntilItFailsOrTheCAChanges(t *testing.T) {
	t.Parallel()
	const client, serving = "kubelet/kubelet-client-current.pem", "kubelet/kubelet-server-current.pem"
	m := newWorld(t).enrolled("worker1", openapi.Worker)
	m.rotateOwnCertificate("kubelet", client)
	m.rotateOwnCertificate("kubelet-serving", serving)
	kubelet := m.launch("kubelet", "--cert-dir", m.path("kubelet"), "--kubeconfig="+m.path("kubelet.conf"))
	m.configure("services: {kubelet: {restart: '" + kubelet.restartCommand() + "'}}")
	m.reload()
	if got := m.kubeconfig("kubelet.conf").CertificateFile; got != m.path(client) {
		t.Fatalf("kubelet.conf names %q", got)
	}

	own := m.rotateOwnCertificate("kubelet", client)
	m.ahead.Store(int64(27 * day))
	m.reload()
	if !own.Equal(m.leaf(client)) || kubelet.starts.Load() != 1 || m.reported().Certificates["kubelet"] != serialOf(own) {
		t.Fatal("the kubelet's own rotation must be reported and cause nothing")
	}

	m.ahead.Store(int64(29 * day))
	m.reload()
	if own.Equal(m.leaf(client)) || kubelet.starts.Load() != 2 {
		t.Fatal("a certificate that the kubelet failed to renew must be replaced, with a restart")
	}

	m.ahead.Store(0)
	m.rotate("kubernetes", openapi.RotationSpec{}, m)
	for _, link := range []string{client, serving} {
		if !pki.SignedBy(m.leaf(link), m.leaf("pki/ca.crt")) || must(os.Lstat(m.path(link))).Mode().IsRegular() {
			t.Errorf("%s must be a link to a certificate of the new CA", link)
		}
	}
}
