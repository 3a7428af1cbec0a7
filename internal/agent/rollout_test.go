package agent

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

// A healthPort answers for a daemon.
type healthPort struct {
	*httptest.Server
	sick atomic.Bool
}

func newHealthPort(t testing.TB, secure bool) *healthPort {
	p := &healthPort{}
	p.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if p.sick.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	if secure {
		p.StartTLS()
	} else {
		p.Start()
	}
	t.Cleanup(p.Close)
	return p
}

func (p *healthPort) port() string { return must(url.Parse(p.URL)).Port() }

// A runner is a node with one program that has a health port, and an agent that takes one pass at a time.
type runner struct {
	*machine
	*daemon
	health *healthPort
	agent  *Agent
}

func (m *machine) running(service string, d *daemon, health *healthPort) *runner {
	m.configure("services: {" + service + ": {restart: '" + d.restartCommand() + "'}}")
	r := &runner{m, d, health, m.open()}
	r.pass()
	return r
}

func (w *world) kubelet(name string) *runner {
	m, health := w.enrolled(name, openapi.Worker), newHealthPort(w.t, false)
	return m.running(kubeletService, m.launch("kubelet", "--kubeconfig="+m.path("kubelet.conf"), "--healthz-port="+health.port()), health)
}

func (r *runner) pass() string { return r.step(r.agent) }

// restartsNow takes passes until the program has a new process.
func (r *runner) restartsNow(t *testing.T) {
	t.Helper()
	old := r.pid.Load()
	eventually(t, "a restart on "+r.Node, func() bool { r.pass(); return r.pid.Load() != old })
}

func TestKubeletsStopRestartingAtTheFirstThatDoesNotComeBack(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	first, second := w.kubelet("worker1"), w.kubelet("worker2")
	w.begin("kubernetes", openapi.RotationSpec{})
	first.health.sick.Store(true)
	first.restartsNow(t)
	// However long it takes, and however often the agent tries again, the lease stays with the first.
	for range 3 {
		first.ahead.Add(int64(restartTimeout + time.Minute))
		first.pass()
		first.pass()
		wantText(t, second.pass(), "node worker1 has the lease")
	}
	if second.starts.Load() != 1 || w.rotation("kubernetes").NodesDone != 0 {
		t.Fatalf("the second had %d starts, and the rotation is %+v", second.starts.Load(), w.rotation("kubernetes"))
	}
	first.health.sick.Store(false)
	eventually(t, "both to run with the new bundle", func() bool {
		first.ahead.Add(int64(time.Second))
		return first.pass()+second.pass() == "" && w.rotation("kubernetes").Blocked == 0
	})
}

func TestKubeletWhoseCertificateIsAboutToEndWaitsForNobody(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	dead, waiting := w.enrolled("worker1", openapi.Worker), w.kubelet("worker2")
	must(w.admin.PostLease(w.ctx, cluster, dead.Node, openapi.LeaseRequest{Service: kubeletService}))
	waiting.ahead.Add(int64(80 * day))
	wantText(t, waiting.pass(), "node worker1 has the lease")
	waiting.ahead.Add(int64(7 * day))
	waiting.restartsNow(t)
}

func TestProgramThatCrashesAfterAMomentDoesNotCount(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.kubelet("worker1")
	r.ahead.Store(0)
	w.begin("kubernetes", openapi.RotationSpec{})
	for range 3 {
		r.restart(t)
		if r.pass(); w.rotation("kubernetes").NodesDone != 0 {
			t.Fatal("a process that has only just started was counted")
		}
	}
}

func TestControllerManagerThatFailsBlocksTheRotation(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	m, health := w.enrolled("cp1", openapi.ControlPlane), newHealthPort(t, true)
	r := m.running(managerService, m.launch("kube-controller-manager", "--kubeconfig="+m.path("controller-manager.conf"), "--secure-port="+health.port()), health)
	w.begin("kubernetes", openapi.RotationSpec{})
	health.sick.Store(true)
	r.restartsNow(t)
	m.ahead.Add(int64(2 * downAfter))
	wantText(t, r.pass(), "controller-manager is not healthy after its restart")
	wantText(t, w.rotation("kubernetes").Blockers, "/healthz answers 500")
	if lease := must(w.admin.PostLease(w.ctx, cluster, w.enrolled("cp2", openapi.ControlPlane).Node, openapi.LeaseRequest{Service: apiServerService})); lease.Holder != "cp1" {
		t.Errorf("the next node must wait: %+v", lease)
	}

	// Once it has counted, it still blocks the step if it fails again.
	health.sick.Store(false)
	eventually(t, "the restart to count", func() bool { return r.pass() == "" })
	health.sick.Store(true)
	r.restart(t)
	r.pass()
	wantText(t, w.rotation("kubernetes").Blockers, "its controller-manager is not healthy")
}

func TestNoBundleReachesAControllerManagerThatSigns(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	m := w.enrolled("cp1", openapi.ControlPlane)
	signs := []string{"--cluster-signing-cert-file=" + m.path("pki/ca.crt"), "--cluster-signing-key-file=" + m.path("pki/ca.key")}
	m.manifest("kube-controller-manager", signs...)
	m.run()
	for _, spec := range []openapi.RotationSpec{{}, {Mode: openapi.RotationModeRenew}, {Compromised: true, Acknowledge: true}} {
		_, err := w.admin.StartRotation(w.ctx, cluster, "kubernetes", spec)
		if wantText(t, err, "blank the controller manager's --cluster-signing flags"); client.Code(err) != "rotation_blocked" {
			t.Error(err)
		}
	}
	w.rotate("front-proxy", openapi.RotationSpec{}, m)

	for _, off := range [][]string{{"--cluster-signing-cert-file=", "--cluster-signing-key-file="}, append(signs, `"--controllers=*,-csrsigning"`)} {
		m.manifest("kube-controller-manager", off...)
		m.run()
		if plan := must(w.admin.PlanRotation(w.ctx, cluster, "kubernetes", openapi.RotationSpec{})); len(plan.Refusals) > 0 {
			t.Errorf("with %v: %+v", off, plan.Refusals)
		}
	}

	// The flags come back after the start, as kubeadm upgrade does where it finds a ca.key.
	w.begin("kubernetes", openapi.RotationSpec{})
	m.manifest("kube-controller-manager", signs...)
	wantText(t, m.try(false), "the bundle of CA kubernetes is not written")
	if len(m.certificates("pki/ca.crt")) != 1 || w.rotation("kubernetes").Blocked != 1 {
		t.Error("the signing file must keep its one certificate, and the rotation must wait")
	}
}

func TestSuperAdminsKubeconfigFollowsTheCAAndOutlastsItsCertificate(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane)
	old := m.leaf("super-admin.conf")
	m.rotate("kubernetes", openapi.RotationSpec{}, m)
	if string(m.kubeconfig("super-admin.conf").CA) != string(m.read("pki/ca.crt")) || !old.Equal(m.leaf("super-admin.conf")) {
		t.Error("it must have the new CA, and get no certificate without a token")
	}
	m.wantSound()
	m.newToken()
	if m.run(); !pki.SignedBy(m.leaf("super-admin.conf"), m.leaf("pki/ca.crt")) {
		t.Error("a token must renew it")
	}
}

func TestAgentKeepsOutOfKubeadmsWayBeforeAJoinAndAfterAReset(t *testing.T) {
	m := newWorld(t).register("worker1", openapi.Worker)
	m.write("bin/kubeadm", nil)
	check(t, os.Chmod(m.path("bin/kubeadm"), 0o700))
	t.Setenv("PATH", m.path("bin")+":"+os.Getenv("PATH"))
	m.configure("kubelet_cert_dir: kubelet/pki")
	wantFiles := func(when string, present string) {
		t.Helper()
		for _, name := range []string{"kubelet.conf", "pki/ca.crt", "caserver/join.conf", "kubelet/pki/" + kubeletClientFile} {
			if m.has(name) != strings.Contains(present, name) {
				t.Fatalf("%s, whether %s exists is %t", when, name, m.has(name))
			}
		}
	}
	join := func(ca []byte) {
		m.write("kubelet/kubeadm-flags.env", nil)
		m.write("pki/ca.crt", ca)
	}
	reset := func() {
		for _, name := range []string{"kubelet", "pki", "kubelet.conf"} {
			check(t, os.RemoveAll(m.path(name)))
		}
	}

	m.run()
	wantFiles("before the join", "caserver/join.conf kubelet/pki/"+kubeletClientFile)
	m.rotate("kubernetes", openapi.RotationSpec{}, m)
	ca := m.kubeconfig("caserver/join.conf").CA
	if !pki.SignedBy(m.leaf("kubelet/pki/"+kubeletClientFile), must(pki.ParseCertificates(ca))[0]) {
		t.Fatal("a node that has not joined must follow a rotation")
	}
	join(ca)
	a := m.open()
	m.step(a)
	wantFiles("after the join", "kubelet.conf pki/ca.crt kubelet/pki/"+kubeletClientFile)

	// A pass may fall between two of the reset's deletions.
	check(t, os.RemoveAll(m.path("kubelet/pki")))
	m.step(a)
	wantFiles("in the middle of the reset", "kubelet.conf pki/ca.crt")
	m.ahead.Add(int64(resetGrace))
	m.step(a)
	wantFiles("once it has proved to be damage", "kubelet.conf pki/ca.crt kubelet/pki/"+kubeletClientFile)

	reset()
	for _, agent := range []*Agent{a, m.open()} {
		wantText(t, m.step(agent), "kubeadm reset has emptied this node")
		wantFiles("after the reset", "")
	}
	foreign := selfSigned(t).chainPEM()
	join(foreign)
	_, err := a.runPass(m.ctx, mode{reload: true, resident: true})
	if wantText(t, err, "holds a CA that is not"); string(m.read("pki/ca.crt")) != string(foreign) {
		t.Error("the files of the cluster that it joined next were replaced")
	}
}

func TestEnvironmentFileKeepsTheUsersLinesAndQuotesOurs(t *testing.T) {
	got := mergeSettings([]byte("\ufeffHTTPS_PROXY=x\r\nCASERVER_URL=old\r\n# last"), [][2]string{{"CASERVER_URL", `a"$b`}})
	if want := "HTTPS_PROXY=x\n# last\nCASERVER_URL=\"a\\\"\\$b\"\n"; string(got) != want {
		t.Errorf("got %q", got)
	}
	for _, path := range []string{"/root/caserver", "/tmp", "/opt/my bin/caserver", "/opt/%h"} {
		wantText(t, checkVisible(path), fmt.Sprint(path))
	}
}

func TestKubeletWhoseCAIsRetiredWaitsForNobody(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	dead, waiting := w.enrolled("worker1", openapi.Worker), w.kubelet("worker2")
	w.begin("kubernetes", openapi.RotationSpec{})
	holdLease := func() {
		must(w.admin.PostLease(w.ctx, cluster, dead.Node, openapi.LeaseRequest{Service: kubeletService}))
	}
	w.advance("kubernetes", true)
	holdLease()
	wantText(t, waiting.pass(), "node worker1 has the lease")
	w.advance("kubernetes", true)
	holdLease()
	waiting.restartsNow(t)
}

func TestLeaseThatWasKeptStopsNothingHealthyWhileAnotherMemberIsDown(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.enrolled("cp2", openapi.ControlPlane)
	m := w.enrolled("cp1", openapi.ControlPlane)
	d := m.launch("kube-scheduler", "--kubeconfig="+m.path("scheduler.conf"))
	r := m.running(schedulerService, d, nil)
	for range 2 {
		must(w.admin.PostLease(w.ctx, cluster, m.Node, openapi.LeaseRequest{Service: apiServerService, SeenHealthy: []string{"cp2"}}))
	}
	w.server.Advance(time.Hour)
	w.setProfile("scheduler", openapi.ProfileSpec{TTL: "30d"})
	m.ahead.Add(int64(time.Hour))
	if wantText(t, r.pass(), "apiserver is not known to be healthy on cp2"); d.starts.Load() != 1 {
		t.Error("it restarted on an hour-old proof")
	}
}
