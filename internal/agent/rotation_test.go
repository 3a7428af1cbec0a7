package agent

import (
	"crypto/x509"
	"slices"
	"testing"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

func (w *world) begin(ca string, spec openapi.RotationSpec) {
	spec.Manual = true
	must(w.admin.StartRotation(w.ctx, cluster, ca, spec))
}

func (w *world) rotation(ca string) *openapi.Rotation {
	return must(w.admin.GetRotation(w.ctx, cluster, ca))
}

func (w *world) advance(ca string, force bool) {
	w.t.Helper()
	_, err := w.admin.AdvanceRotation(w.ctx, cluster, ca, openapi.Advance{Force: force})
	check(w.t, err)
}

// finish lets the machines follow each step, none of which may then be blocked.
func (w *world) finish(ca string, machines ...*machine) {
	w.t.Helper()
	for {
		for _, m := range machines {
			m.reload()
		}
		if w.rotation(ca).Phase == openapi.PhaseDone {
			return
		}
		// The service may take the last step by itself.
		if _, err := w.admin.AdvanceRotation(w.ctx, cluster, ca, openapi.Advance{}); err != nil && w.rotation(ca).Phase != openapi.PhaseDone {
			w.t.Fatal(err)
		}
	}
}

func (w *world) rotate(ca string, spec openapi.RotationSpec, machines ...*machine) {
	w.t.Helper()
	w.begin(ca, spec)
	w.finish(ca, machines...)
}

func (w *world) bundle(ca string) []*x509.Certificate {
	return must(pki.ParseCertificates(must(w.admin.GetBundle(w.ctx, cluster, ca))))
}

func (m *machine) trusts(ca *x509.Certificate) bool {
	return slices.Contains(m.reported().Trusts, pki.Fingerprint(ca.Raw))
}

func TestTrustIsReportedOnlyAsTheProcessesHaveIt(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("worker1", openapi.Worker)
	kubelet := m.launch("kubelet", "--kubeconfig="+m.path("kubelet.conf"))
	m.begin("kubernetes", openapi.RotationSpec{})
	old, next := m.bundle("kubernetes")[0], m.bundle("kubernetes")[1]
	// Each step blocks until the kubelet has been restarted by hand.
	step := func(wantFile []*x509.Certificate, trustedBefore, trustedAfter [2]bool) {
		t.Helper()
		m.run()
		if !sameCertificates(m.certificates("pki/ca.crt"), wantFile) || string(m.kubeconfig("kubelet.conf").CA) != string(m.read("pki/ca.crt")) {
			t.Error("the CA files do not lead with the CA of the node's leaves")
		}
		if got := [2]bool{m.trusts(old), m.trusts(next)}; got != trustedBefore || m.rotation("kubernetes").Blocked != 1 {
			t.Errorf("before the restart it trusts %v", got)
		}
		kubelet.restart(t)
		m.run()
		if got := [2]bool{m.trusts(old), m.trusts(next)}; got != trustedAfter || m.rotation("kubernetes").Blocked != 0 {
			t.Errorf("after the restart it trusts %v", got)
		}
		m.wantSound()
	}
	before := m.leaf("kubelet.conf")
	step([]*x509.Certificate{old, next}, [2]bool{true, false}, [2]bool{true, true})
	m.advance("kubernetes", false)
	step([]*x509.Certificate{next, old}, [2]bool{true, true}, [2]bool{true, true})
	m.advance("kubernetes", false)
	step([]*x509.Certificate{next}, [2]bool{true, true}, [2]bool{false, true})
	if sameKey(before, m.leaf("kubelet.conf")) {
		t.Error("the key outlived its CA")
	}
}

func TestCAFileKeepsTheCAThatALeafStillNeeds(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("etcd1", openapi.Etcd)
	old := m.bundle("etcd")[0]
	m.setProfile("etcd-peer", openapi.ProfileSpec{Approval: openapi.ApprovalManual})
	m.begin("etcd", openapi.RotationSpec{})
	m.advance("etcd", true)
	m.advance("etcd", true)
	a := m.open()
	wantText(t, m.step(a), "waits for approval")
	if file := m.certificates("pki/etcd/ca.crt"); len(file) != 2 || !file[0].Equal(old) || !m.trusts(old) {
		t.Fatal("the old CA must stay first, and reported, while the peer certificate is from it")
	}
	must(m.admin.ApproveRequest(m.ctx, cluster, must(m.admin.ListRequests(m.ctx, cluster, openapi.ListRequestsParams{})).Items[0].ID))
	m.step(a)
	if !sameCertificates(m.certificates("pki/etcd/ca.crt"), m.bundle("etcd")) || m.trusts(old) {
		t.Error("the old CA must go with its last leaf")
	}
}

func TestNodesThatJoinMidwayOrWereOffThroughoutEndUpRight(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	off := w.enrolled("cp1", openapi.ControlPlane, openapi.Etcd)
	cas := []string{"kubernetes", "etcd", "front-proxy", "node", accountKeysName}
	machines := []*machine{off}
	for _, ca := range cas {
		w.begin(ca, openapi.RotationSpec{})
	}
	for _, name := range []string{"joins-staged", "joins-active"} {
		machines = append(machines, w.enrolled(name, openapi.ControlPlane, openapi.Etcd))
		machines[len(machines)-1].wantSound()
		for _, ca := range cas {
			w.advance(ca, true)
		}
	}
	for _, ca := range cas {
		w.finish(ca, machines...)
	}
	for _, m := range machines {
		if !sameCertificates(m.certificates("pki/ca.crt"), w.bundle("kubernetes")) || !pki.SignedBy(m.leaf("caserver/node.crt"), w.bundle("node")[0]) {
			t.Errorf("%s is not under the new CAs", m.Node)
		}
		if string(m.read("pki/sa.pub")) != string(must(w.admin.GetServiceAccountPublicKeys(w.ctx, cluster))) {
			t.Errorf("%s has another sa.pub", m.Node)
		}
		m.wantSound()
	}
}

func TestRenewedCAKeepsTheLeafKeys(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane)
	ca, leaf := m.leaf("pki/ca.crt"), m.leaf("pki/apiserver.crt")
	m.rotate("kubernetes", openapi.RotationSpec{Mode: openapi.RotationModeRenew}, m)
	if file := m.certificates("pki/ca.crt"); len(file) != 1 || file[0].Equal(ca) || !sameKey(file[0], ca) || !sameKey(leaf, m.leaf("pki/apiserver.crt")) {
		t.Error("a renewal must change the CA's certificate and no key")
	}
	m.wantSound()
}

func TestAbortAndRollbackReturnToTheOldCA(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("etcd1", openapi.Etcd)
	old := m.bundle("etcd")
	m.begin("etcd", openapi.RotationSpec{})
	m.run()
	must(m.admin.AbortRotation(m.ctx, cluster, "etcd"))
	m.run()
	if !sameCertificates(m.certificates("pki/etcd/ca.crt"), old) {
		t.Error("the aborted generation is still trusted")
	}

	m.begin("etcd", openapi.RotationSpec{})
	m.run()
	m.advance("etcd", false)
	m.run()
	must(m.admin.RollBackRotation(m.ctx, cluster, "etcd"))
	m.finish("etcd", m)
	if !sameCertificates(m.certificates("pki/etcd/ca.crt"), old) || !pki.SignedBy(m.leaf("pki/etcd/peer.crt"), old[0]) {
		t.Error("the rollback did not reach the node")
	}
}

func TestServiceAccountKeyIsPublishedBeforeItSigns(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane)
	manager := m.launch("kube-controller-manager", "--service-account-private-key-file="+m.path("pki/sa.key"))
	oldKey, oldID := string(m.read("pki/sa.key")), m.reported().SigningKeyID
	m.begin(accountKeysName, openapi.RotationSpec{})
	m.run()
	if string(m.read("pki/sa.key")) != oldKey || len(must(pki.ParsePublicKeys(m.read("pki/sa.pub")))) != 2 {
		t.Fatal("the staged key must be trusted and must not sign")
	}
	m.advance(accountKeysName, false)
	m.run()
	if string(m.read("pki/sa.key")) == oldKey || m.reported().SigningKeyID != oldID {
		t.Fatal("the old key signs until the controller manager has restarted")
	}
	manager.restart(t)
	m.run()
	m.finish(accountKeysName, m)
	if report := m.reported(); report.SigningKeyID == oldID || slices.Contains(report.Trusts, oldID) {
		t.Errorf("the old key is still reported: %+v", report)
	}
}

func TestServicesOwnCARotatesWithoutLockingAnyoneOut(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	on, off := w.enrolled("worker1", openapi.Worker), w.enrolled("worker2", openapi.Worker)
	old := on.leaf("caserver/trust.pem")
	must(w.admin.StartRotation(w.ctx, "system", "serving", openapi.RotationSpec{}))
	on.run()
	_, err := w.admin.AdvanceRotation(w.ctx, "system", "serving", openapi.Advance{})
	if wantText(t, err, "worker2"); client.Code(err) != "rotation_blocked" || len(on.certificates("caserver/trust.pem")) != 2 {
		t.Fatalf("the staged step: %v", err)
	}
	for range 2 {
		must(w.admin.AdvanceRotation(w.ctx, "system", "serving", openapi.Advance{Force: true}))
		on.run()
		eventually(t, "the service to present a certificate of the new CA", func() bool {
			return must(w.admin.GetRotation(w.ctx, "system", "serving")).Blocked <= 1
		})
	}
	// Both still have the old trust.pem among their options, as in a unit file.
	for _, m := range []*machine{on, off, on, off} {
		m.run()
		if trust := m.certificates("caserver/trust.pem"); len(trust) != 1 || trust[0].Equal(old) || m.trusts(old) {
			t.Errorf("%s still trusts the old CA", m.Node)
		}
	}
}
