package agent

import (
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"caserver/internal/pki"
	"caserver/openapi"
)

func TestEachRoleGetsItsFilesAndNoOthers(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	own := "caserver/lock caserver/node.crt caserver/node.key caserver/state.json caserver/trust.pem "
	for role, want := range map[string]string{
		openapi.Worker: own + "kubelet.conf pki/ca.crt",
		openapi.Etcd: own + `pki/etcd/ca.crt pki/etcd/crl.der pki/etcd/healthcheck-client.crt pki/etcd/healthcheck-client.key
			pki/etcd/peer.crt pki/etcd/peer.key pki/etcd/server.crt pki/etcd/server.key`,
		openapi.ControlPlane: own + `admin.conf super-admin.conf controller-manager.conf scheduler.conf kubelet.conf
			pki/ca.crt pki/etcd/ca.crt pki/front-proxy-ca.crt pki/sa.key pki/sa.pub pki/apiserver.crt pki/apiserver.key
			pki/apiserver-kubelet-client.crt pki/apiserver-kubelet-client.key pki/apiserver-etcd-client.crt pki/apiserver-etcd-client.key
			pki/front-proxy-client.crt pki/front-proxy-client.key`,
	} {
		m := w.enrolled(role+"1", role)
		if got := slices.Sorted(maps.Keys(m.snapshot())); !sameSet(got, strings.Fields(want)) {
			t.Errorf("%s has %v", role, got)
		}
		for name := range m.snapshot() {
			if strings.Contains(string(m.read(name)), "PRIVATE KEY") || strings.HasSuffix(name, ".conf") {
				wantMode(t, m.path(name), 0o600)
			} else if strings.HasPrefix(name, "pki/") {
				wantMode(t, m.path(name), 0o644)
			}
		}
		m.wantSound()
	}
}

func TestSecondRunNeedsOnlyTheFolderAndChangesNothing(t *testing.T) {
	t.Parallel()
	m := newWorld(t).register("cp1", openapi.ControlPlane, openapi.Etcd)
	m.APIPort, m.KubeSigner = 7443, true
	m.run()
	before := m.snapshot()
	for name, want := range map[string]string{"admin.conf": "https://k8s.example.com:6443", "scheduler.conf": "https://127.77.0.1:7443", "kube-signer.conf": "https://127.77.0.1:7443"} {
		if got := m.kubeconfig(name).Server; got != want {
			t.Errorf("%s points at %s, want %s", name, got, want)
		}
	}
	m.run()
	m.Options = Options{Dir: m.Dir, Layout: LayoutKubeadm, Log: m.Log}
	m.reload()
	m.Node = "cp1"
	if after := m.snapshot(); !maps.Equal(before, after) {
		t.Errorf("the tree went from %v to %v", before, after)
	}
	if got := m.reported().Certificates["kube-signer"]; got != serialOf(m.leaf("kube-signer.conf")) {
		t.Errorf("kube-signer.conf is no longer kept: %q is reported", got)
	}
}

func TestFirstRunThatFailsAfterEnrollingIsRepeatedWithoutItsFlags(t *testing.T) {
	t.Parallel()
	m := newWorld(t).register("w1", openapi.Worker)
	m.configure("certificates: [{profile: kubelet-serving, keystore: keys.p12, password_file: password}]")
	wantText(t, m.try(false), "password_file")
	m.write("password", []byte("long enough\n"))
	m.Options = Options{Dir: m.Dir, Layout: LayoutKubeadm, Config: m.Config, Log: m.Log}
	m.run()
	if !m.has("keys.p12") {
		t.Error("the second run wrote no keystore")
	}
}

func TestTokenAndHashAloneEnrol(t *testing.T) {
	t.Parallel()
	m := newWorld(t).register("worker1", openapi.Worker)
	token := must(m.admin.CreateToken(m.ctx, openapi.TokenSpec{Role: openapi.RoleEnroll, Cluster: cluster, Node: m.Node}))
	m.Token, m.Cluster, m.Node, m.Trust = token.Token, "", "", nil

	wantText(t, m.try(false), "give the service's present trust.pem")
	m.TrustSHA256 = strings.Repeat("0", 64)
	wantText(t, m.try(false), "--trust-sha256")
	m.TrustSHA256 = token.TrustSHA256
	m.run()
	wantText(t, m.leaf("kubelet.conf").Subject, "system:node:worker1")
}

func TestAgentTakesOverAnIdentityThatItDidNotMake(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	m := w.register("worker1", openapi.Worker)
	key := must(pki.GenerateKey(pki.KeyTypeP256))
	signed := must(w.admin.Sign(w.ctx, cluster, "node", openapi.SignRequest{Node: m.Node, CSR: string(must(pki.NewCSR(key, &x509.CertificateRequest{})))}))
	m.write("caserver/node.key", must(pki.EncodePrivateKey(key)))
	m.write("caserver/node.crt", []byte(signed.Certificate))
	m.write("caserver/trust.pem", m.Trust)

	m.Token, m.Cluster, m.Node, m.Trust = "", "", "", nil
	m.run()
	if serialOf(m.leaf("caserver/node.crt")) != signed.Serial || !m.has("kubelet.conf") {
		t.Error("the agent must keep the identity and write the rest")
	}
}

func TestRunThatDiedAfterSpendingTheTokenIsRepeated(t *testing.T) {
	t.Parallel()
	m := newWorld(t).register("worker1", openapi.Worker)
	// The certificate is issued and then cannot be written.
	check(t, os.MkdirAll(m.path("caserver/node.crt/in-the-way"), 0o755))
	wantText(t, m.try(false), "node.crt")
	check(t, os.RemoveAll(m.path("caserver/node.crt")))
	m.run()
	m.wantSound()
}

func TestGroupTokenJoinsWithinItsPatternsAndWaitsOutsideThem(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	token := must(w.admin.CreateToken(w.ctx, openapi.TokenSpec{
		Role: openapi.RoleEnroll, Cluster: cluster, Roles: []string{openapi.Worker}, Names: []string{"pool-*"}, IPRanges: []string{"127.78.0.0/24"},
	})).Token

	inside := w.machine("pool-1")
	inside.Token, inside.IPs = token, []netip.Addr{netip.MustParseAddr("127.78.0.1")}
	inside.run()
	wantText(t, must(w.admin.GetNode(w.ctx, cluster, "pool-1")).IPs, "127.78.0.1")

	outside := w.machine("stray")
	outside.Token = token
	a := outside.open()
	wantText(t, outside.step(a), "waits for approval")
	a.Close()
	// A restarted agent asks with the same key, so it does not queue a second request.
	a = outside.open()
	wantText(t, outside.step(a), "waits for approval")
	requests := must(w.admin.ListRequests(w.ctx, cluster, openapi.ListRequestsParams{})).Items
	if len(requests) != 1 {
		t.Fatalf("%d requests wait", len(requests))
	}
	must(w.admin.ApproveRequest(w.ctx, cluster, requests[0].ID))
	outside.step(a)
	outside.wantSound()
}

func TestRevokedIdentityNeedsANewToken(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("worker1", openapi.Worker)
	old := m.leaf("caserver/node.crt")
	m.revoke(old)
	wantText(t, m.try(false), "caserver token create enroll --cluster prod --node worker1")
	a := m.open()
	wantText(t, a.Run(m.ctx), "must enrol")
	a.Close()

	m.newToken()
	m.run()
	if sameKey(old, m.leaf("caserver/node.crt")) {
		t.Error("the revoked identity's key is in use again")
	}
}

func TestAnotherClustersTreeIsLeftAlone(t *testing.T) {
	t.Parallel()
	m := newWorld(t).register("worker1", openapi.Worker)
	foreign := selfSigned(t).chainPEM()
	m.write("pki/ca.crt", foreign)
	wantText(t, m.try(false), "caserver cluster import")
	wantText(t, m.try(false), "caserver cluster import")
	if string(m.read("pki/ca.crt")) != string(foreign) || m.has("kubelet.conf") {
		t.Error("the tree was changed")
	}
	check(t, os.Remove(m.path("pki/ca.crt")))
	m.run()
}

func TestFolderServesOneAgentAndOneNode(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("worker1", openapi.Worker)
	m.Node = "worker2"
	wantText(t, m.try(false), `belongs to node "worker1"`)
	m.Node = "Worker1."
	m.start()
	eventually(t, "a report from the running agent", func() bool { return m.reported().Agent != "" })
	if err := m.open().Run(m.ctx); !errors.Is(err, ErrRunning) {
		t.Errorf("a second agent: %v", err)
	}
}

func TestRunWithATokenRestoresTheIdentityOfAnAgentThatIsRunning(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("worker1", openapi.Worker)
	m.start()
	eventually(t, "a report from the running agent", func() bool { return m.reported().Agent != "" })
	m.revoke(m.leaf("caserver/node.crt"))
	m.newToken()
	m.reload()
	if m.reported().Agent == "" {
		t.Error("the run told the service that no agent is running")
	}
	old := m.leaf("kubelet.conf")
	m.setProfile("kubelet", openapi.ProfileSpec{TTL: "30d"})
	eventually(t, "the running agent to renew with the new identity", func() bool { return !old.Equal(m.leaf("kubelet.conf")) })
}

func TestKubeSignersTokenIsKeptWorking(t *testing.T) {
	t.Parallel()
	m := newWorld(t).register("cp1", openapi.ControlPlane)
	m.KubeSigner = true
	tokens := func() []openapi.Token {
		m.run()
		all := must(m.admin.ListTokens(m.ctx, openapi.ListTokensParams{Cluster: cluster})).Items
		return slices.DeleteFunc(all, func(t openapi.Token) bool { return t.Role != openapi.RoleKubeSigner })
	}
	first := tokens()[0]
	wantMode(t, m.path("caserver/kube-signer.token"), 0o600)
	if again := tokens(); len(again) != 1 || again[0].ID != first.ID {
		t.Errorf("a token that works was replaced: %+v", again)
	}
	_, err := m.admin.DeleteToken(m.ctx, first.ID, openapi.DeleteTokenParams{})
	check(t, err)
	wantText(t, tokens()[0].Node, "cp1")
	wantText(t, string(m.read("caserver/kube-signer.token")), tokens()[0].ID)
}

func BenchmarkControlPlaneTree(b *testing.B) {
	w := newWorld(b)
	for i := 0; b.Loop(); i++ {
		b.StopTimer()
		m := w.register(fmt.Sprintf("cp%d", i), openapi.ControlPlane, openapi.Etcd)
		m.Log = slog.New(slog.DiscardHandler)
		b.StartTimer()
		m.run()
	}
}
