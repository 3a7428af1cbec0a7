package agent

import (
	"crypto/x509"
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"caserver/openapi"
)

func (m *machine) setRoles(roles ...string) {
	node := must(m.admin.GetNode(m.ctx, cluster, m.Node))
	must(m.admin.PutNode(m.ctx, cluster, m.Node, openapi.NodeSpec{Roles: roles, IPs: node.IPs}))
}

func (m *machine) wantFiles(present bool, names ...string) {
	m.t.Helper()
	for _, name := range names {
		if m.has(name) != present {
			m.t.Errorf("%s is there: %t", name, !present)
		}
	}
}

func (m *machine) leaves(names []string) (leaves []*x509.Certificate) {
	for _, name := range names {
		leaves = append(leaves, m.leaf(name))
	}
	return leaves
}

func (m *machine) wantNewKeys(names []string, before []*x509.Certificate) {
	m.t.Helper()
	for i, name := range names {
		if sameKey(before[i], m.leaf(name)) {
			m.t.Errorf("%s has its old key", name)
		}
	}
}

// forget takes fields out of state.json.
func (m *machine) forget(fields ...string) {
	var stored map[string]json.RawMessage
	check(m.t, json.Unmarshal(m.read("caserver/state.json"), &stored))
	for _, field := range fields {
		delete(stored, field)
	}
	m.write("caserver/state.json", must(json.Marshal(stored)))
}

// wantWorkerTree demands that no credential is left but a worker's.
func (m *machine) wantWorkerTree(more ...string) {
	m.t.Helper()
	want := append(more, strings.Fields(`caserver/lock caserver/node.crt caserver/node.key caserver/state.json caserver/trust.pem
		kubelet.conf pki/ca.crt pki/etcd/ca.crt pki/etcd/crl.der pki/front-proxy-ca.crt password`)...)
	if got := slices.Sorted(maps.Keys(m.snapshot())); !sameSet(got, want) {
		m.t.Errorf("the node has %v", got)
	}
}

// member is a stacked control-plane node with kube-signer and a config file, after its first run.
func (w *world) member() *machine {
	m := w.register("cp1", openapi.ControlPlane, openapi.Etcd)
	m.write("password", []byte("long enough\n"))
	m.configure("certificates: [{profile: etcd-client, certificate: out.crt, key: out.key, keystore: out.p12, password_file: password}]")
	m.KubeSigner = true
	m.run()
	m.Token, m.KubeSigner = "", false
	return m
}

func TestRemovedRolesTakeTheirFilesAlongAndComeBackWithNewKeys(t *testing.T) {
	t.Parallel()
	m := newWorld(t).member()
	names := []string{"admin.conf", "kube-signer.conf", "pki/etcd/peer.crt", "out.crt"}
	before := m.leaves(names)
	check(t, AskForNewKeys(m.Dir, []string{"admin"}, openapi.KeyTypeP256))
	m.write("pki/.apiserver.key.swap/new/key", m.read("pki/apiserver.key"))
	m.write("pki/.sa.key123456789", m.read("pki/sa.key"))
	m.write("admin.conf", append(m.read("admin.conf"), "# edited\n"...))

	m.setRoles(openapi.Worker)
	m.run()
	m.wantWorkerTree()
	m.run()
	wantText(t, m.reported().Problems, `"etcd-client", which the node is no longer assigned`)

	m.setRoles(openapi.ControlPlane, openapi.Etcd)
	m.newToken()
	m.run()
	m.wantNewKeys(names, before)
	m.wantFiles(true, "pki/sa.key", "out.p12", "caserver/kube-signer.token")
	m.wantSound()
}

func TestFilesAreWithdrawnFromAFolderWithNoRecordOfThem(t *testing.T) {
	t.Parallel()
	for name, fields := range map[string][]string{
		"obtained":                 {"files"},
		"taken over":               {"files", "issued"},
		"role gone before upgrade": {"files", "kept", "services"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newWorld(t).member()
			m.forget(fields...)
			m.setRoles(openapi.Worker)
			m.run()
			m.wantWorkerTree()
		})
	}
}

func TestWithdrawalThatWasCutShortIsFinishedWithOtherFlags(t *testing.T) {
	t.Parallel()
	m := newWorld(t).member()
	m.setRoles(openapi.Worker)
	for _, name := range []string{"pki/apiserver.crt", "pki/etcd/peer.key", "pki/sa.pub"} {
		check(t, os.Remove(m.path(name)))
	}
	m.Layout, m.Config = "none", Config{}
	m.run()
	m.wantWorkerTree()
}

func TestFileThatSomeoneElseReplacedIsNotDeleted(t *testing.T) {
	t.Parallel()
	m := newWorld(t).member()
	foreign := selfSigned(t)
	m.write("pki/etcd/peer.crt", foreign.chainPEM())
	m.write("pki/etcd/peer.key", foreign.keyPEM)
	m.write("out.p12", []byte("another program's"))
	m.setRoles(openapi.Worker)
	m.run()
	m.wantWorkerTree("pki/etcd/peer.crt", "pki/etcd/peer.key", "out.p12")
}

func TestTreeThatTheAgentNeverKeptIsNotDeleted(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	tree, m := w.member(), w.register("cp2", openapi.ControlPlane)
	m.write("admin.conf", tree.read("admin.conf"))
	m.write("pki/sa.key", tree.read("pki/sa.key"))
	m.Layout = "none"
	m.configure("certificates: [{profile: admin, certificate: own.pem, key: own.pem}]")
	m.run()
	m.forget("files")
	m.setRoles(openapi.Worker)
	m.run()
	m.wantFiles(true, "admin.conf", "pki/sa.key")
	m.wantFiles(false, "own.pem")
}

func TestNothingIsDeletedWhileTheNodeHasItsRoles(t *testing.T) {
	t.Parallel()
	m := newWorld(t).member()
	before := slices.Sorted(maps.Keys(m.snapshot()))
	m.Layout, m.Config = "none", Config{}
	m.run()
	m.run()
	m.revoke(m.leaf("caserver/node.crt"))
	wantText(t, m.try(false), "must enrol")
	if after := slices.Sorted(maps.Keys(m.snapshot())); !slices.Equal(before, after) {
		t.Errorf("the tree went from %v to %v", before, after)
	}
}

func TestCustomProfileIsWithdrawnWithItsRoleAndNotWhileItsCAWaits(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	must(w.admin.PutCA(w.ctx, cluster, "kafka", openapi.CASpec{}))
	must(w.admin.PutCA(w.ctx, cluster, "outside", openapi.CASpec{External: true}))
	signWith := func(ca string) {
		w.setProfile("broker", openapi.ProfileSpec{CA: ca, Roles: []string{"kafka"}, Usages: []openapi.Usage{"client"}})
	}
	signWith("kafka")
	m := w.register("k1", "kafka")
	m.configure("certificates: [{profile: broker, certificate: broker.pem, key: broker.pem}]")
	m.run()

	signWith("outside")
	wantText(t, m.try(false), "waits for its outside root")
	m.wantFiles(true, "broker.pem")
	signWith("kafka")

	for _, renewal := range []openapi.Renewal{openapi.RenewalAuto, openapi.RenewalBlocked} {
		m.setRoles("kafka")
		m.run()
		m.wantFiles(true, "broker.pem")
		must(w.admin.PutNodeAdmission(w.ctx, cluster, m.Node, openapi.NodeAdmission{Renewal: renewal}))
		m.setRoles()
		m.run()
		m.wantFiles(false, "broker.pem")
	}
}
