package agent

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"software.sslmate.com/src/go-pkcs12"

	"caserver/openapi"
)

// A daemon is a shell that goes by the name of one of kubeadm's programs, and is started again whenever it ends.
// It has no health port unless its arguments name one.
type daemon struct {
	pidFile string
	pid     atomic.Int64
	starts  atomic.Int64
}

func (m *machine) launch(program string, args ...string) *daemon {
	// By the agent's clock it has already run for long enough to count.
	m.ahead.Add(int64(stableAfter))
	args = append([]string{"--secure-port=0", "--healthz-port=0"}, args...)
	d := &daemon{pidFile: m.t.TempDir() + "/pid"}
	started, ended := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		for m.ctx.Err() == nil {
			cmd := exec.CommandContext(m.ctx, "/bin/sh")
			cmd.Args = append([]string{program, "-c", "read -r line", "sh"}, args...)
			must(cmd.StdinPipe())
			count := d.starts.Add(1)
			if cmd.Start() != nil {
				return
			}
			d.pid.Store(int64(cmd.Process.Pid))
			os.WriteFile(d.pidFile, fmt.Append(nil, cmd.Process.Pid), 0o600)
			if count == 1 {
				close(started)
			}
			cmd.Wait()
		}
	}()
	m.t.Cleanup(func() { <-ended })
	<-started
	return d
}

func (d *daemon) restartCommand() string { return "kill $(cat " + d.pidFile + ")" }

// restart is someone else's restart.
func (d *daemon) restart(t *testing.T) {
	old := d.pid.Load()
	check(t, syscall.Kill(int(old), syscall.SIGKILL))
	eventually(t, "a new process", func() bool { return d.pid.Load() != old })
}

// manifest writes that of a static pod.
func (m *machine) manifest(program string, args ...string) {
	m.write("manifests/"+program+".yaml", fmt.Appendf(nil, "metadata: {name: %s}\nspec: {containers: [{name: %[1]s, command: [%[1]s, --secure-port=0, %s]}]}", program, strings.Join(args, ", ")))
}

func TestStaticPodIsLeftRunningWhereItCouldNotBeStartedAgain(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane)
	m.manifest("kube-scheduler")
	scheduler := m.launch("/usr/local/bin/kube-scheduler", "--kubeconfig="+m.path("scheduler.conf"))
	old := serialOf(m.leaf("scheduler.conf"))
	m.setProfile("scheduler", openapi.ProfileSpec{TTL: "30d"})

	wantText(t, m.try(true), "no kubelet runs")
	m.write("kubelet.yaml", []byte("containerRuntimeEndpoint: unix://"+m.path("none.sock")))
	m.launch("kubelet", "--config="+m.path("kubelet.yaml"))
	wantText(t, m.try(true), "asking the container runtime at unix://"+m.path("none.sock"))
	m.write("manifests/kube-scheduler.yaml", []byte("spec: ["))
	wantText(t, m.try(true), "its YAML is damaged")
	if scheduler.starts.Load() != 1 || m.reported().Certificates["scheduler"] != old || len(m.open().state.Leases) > 0 {
		t.Fatal("nothing may restart, the old certificate is the one in use, and no lease may be kept")
	}

	scheduler.restart(t)
	if m.run(); m.reported().Certificates["scheduler"] != serialOf(m.leaf("scheduler.conf")) {
		t.Error("a restart by hand must count")
	}
}

func TestOtherProgramsRestartThroughSystemd(t *testing.T) {
	m := newWorld(t).enrolled("worker1", openapi.Worker)
	kubelet := m.launch("kubelet", "--kubeconfig", m.path("kubelet.conf"))
	bin := t.TempDir()
	check(t, os.WriteFile(bin+"/systemctl", []byte("#!/bin/sh\n[ \"$*\" = 'restart kubelet' ] && "+kubelet.restartCommand()), 0o700))
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	m.setProfile("kubelet", openapi.ProfileSpec{TTL: "30d"})
	m.reload()
	m.reload()
	if got := kubelet.starts.Load(); got != 2 {
		t.Errorf("the kubelet had %d starts", got)
	}
}

// A broker is a node whose TLS port serves running.pem, which its restart command copies from tls.pem.
// It is unhealthy while the file sick exists, and its restart fails while the file broken does.
type broker struct{ *machine }

const brokerConfig = `
certificates:
  - {profile: broker, certificate: tls.pem, key: tls.pem, ca: ca.pem, service: kafka}
services:
  kafka:
    restart: cd %[1]s && test ! -e broken && cp tls.pem running.pem && echo >> restarts
    health: test ! -e %[1]s/sick
    address: %[2]s
`

func newBrokerWorld(t *testing.T) *world {
	w := newWorld(t)
	must(w.admin.PutCA(w.ctx, cluster, "kafka", openapi.CASpec{}))
	w.renewBrokers("90d")
	return w
}

func (w *world) renewBrokers(ttl string) {
	w.setProfile("broker", openapi.ProfileSpec{CA: "kafka", Roles: []string{"broker"}, Usages: []openapi.Usage{openapi.UsageServer}, TTL: ttl})
}

func (w *world) broker(name string) broker {
	b := broker{w.register(name, "broker")}
	listener := must(tls.Listen("tcp", "127.0.0.1:0", &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(b.path("running.pem"), b.path("running.pem"))
		return &pair, err
	}}))
	w.t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conn.(*tls.Conn).Handshake()
			conn.Close()
		}
	}()
	b.configure(fmt.Sprintf(brokerConfig, b.Dir, listener.Addr().(*net.TCPAddr)))
	b.reload()
	return b
}

// restarts leaves out the first start.
func (b broker) restarts() int { return len(b.read("restarts")) - 1 }

func (b broker) mark(name string)   { b.write(name, nil) }
func (b broker) unmark(name string) { check(b.t, os.Remove(b.path(name))) }

func TestRestartWaitsForTheOthersHealthAndKeepsTheLeaseUntilItsOwn(t *testing.T) {
	t.Parallel()
	w := newBrokerWorld(t)
	one, two := w.broker("broker1"), w.broker("broker2")
	first, second := one.open(), two.open()
	two.mark("sick")
	w.renewBrokers("30d")
	for range 2 {
		wantText(t, one.step(first), "kafka is not known to be healthy on broker2")
		// Being unhealthy for a moment is not being down.
		wantText(t, two.step(second), "node broker1 has the lease")
	}
	if got := one.reported().Certificates["broker"]; got != serialOf(one.leaf("running.pem")) || one.restarts()+two.restarts() != 0 {
		t.Fatalf("nothing may restart yet, and %s is not what the port serves", got)
	}

	two.unmark("sick")
	two.step(second)
	one.mark("sick")
	wantText(t, one.step(first), "kafka is restarting")
	first.Close()
	first = one.open()
	wantText(t, one.step(first), "kafka is restarting")
	wantText(t, two.step(second), "node broker1 has the lease")

	one.unmark("sick")
	eventually(t, "both restarts", func() bool { return one.step(first)+two.step(second) == "" })
	for _, b := range []broker{one, two} {
		if b.restarts() != 1 || b.reported().Certificates["broker"] != serialOf(b.leaf("tls.pem")) {
			t.Errorf("%s had %d restarts and reports %v", b.Node, b.restarts(), b.reported())
		}
	}
}

func TestEtcdsHealthIsAskedWhereItSpeaksHTTP(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("etcd1", openapi.Etcd)
	grpcOnly := httptest.NewTLSServer(http.NotFoundHandler())
	defer grpcOnly.Close()
	health := newHealthPort(t, false)
	m.launch("etcd", "--listen-client-urls="+grpcOnly.URL, "--listen-client-http-urls="+health.URL, "--trusted-ca-file="+m.path("pki/etcd/ca.crt"))
	a := m.open()
	for _, healthy := range []bool{false, true} {
		health.sick.Store(!healthy)
		if m.step(a); m.reported().Health["etcd"] != healthy {
			t.Errorf("healthy must be %t", healthy)
		}
	}
}

func TestMemberThatStaysUnhealthyNeedsNoLease(t *testing.T) {
	t.Parallel()
	w := newBrokerWorld(t)
	one, two := w.broker("broker1"), w.broker("broker2")
	one.mark("sick")
	two.mark("sick")
	w.renewBrokers("30d")
	a := one.open()
	wantText(t, one.step(a), "waits to restart")
	one.ahead.Store(int64(downAfter))
	if left := one.step(a); one.restarts() != 1 {
		t.Errorf("%d restarts: %s", one.restarts(), left)
	}
	one.ahead.Add(int64(2 * downAfter))
	wantText(t, one.step(a), "kafka is not healthy after its restart")
	one.unmark("sick")
	if left := one.step(a); left != "" || one.restarts() != 1 {
		t.Errorf("%d restarts: %s", one.restarts(), left)
	}
}

func TestFailedRestartIsReportedAndTriedAgainLater(t *testing.T) {
	t.Parallel()
	w := newBrokerWorld(t)
	b := w.broker("broker1")
	b.mark("broken")
	w.renewBrokers("30d")
	a := b.open()
	b.step(a)
	wantText(t, b.reported().Problems, "the restart command failed (exit status 1)")
	expiry := must(w.admin.ListExpiry(w.ctx, openapi.ListExpiryParams{Cluster: cluster, Within: "100d"})).Items
	if !slices.ContainsFunc(expiry, func(e openapi.Expiry) bool { return e.NotInstalled && e.Serial == serialOf(b.leaf("running.pem")) }) {
		t.Errorf("expiry must follow the certificate in use: %+v", expiry)
	}
	if len(a.state.Leases) > 0 {
		t.Error("the lease was kept, though the service is up")
	}
	b.unmark("broken")
	b.ahead.Store(int64(time.Minute))
	if left := b.step(a); left != "" || b.restarts() != 1 {
		t.Errorf("%d restarts: %s", b.restarts(), left)
	}
}

func TestPortThatKeepsAnOldCertificateGetsOneRestartAndIsReported(t *testing.T) {
	t.Parallel()
	w := newBrokerWorld(t)
	b := w.broker("broker1")
	control := b.Config.Services["kafka"]
	control.Reload, control.Restart = "echo >> "+b.path("restarts"), ""
	b.Config.Services["kafka"] = control
	w.renewBrokers("30d")
	a := b.open()
	for range 4 {
		b.step(a)
		b.ahead.Add(int64(heartbeat))
	}
	if report := b.reported(); b.restarts() != 1 || report.Certificates["broker"] != serialOf(b.leaf("running.pem")) {
		t.Errorf("%d reloads, and the report is %+v", b.restarts(), report)
	}
	wantText(t, b.reported().Problems, "check which file it reads")
}

func TestStoresOfOneProfileHoldOneKeyAndFollowThePassword(t *testing.T) {
	t.Parallel()
	m := newBrokerWorld(t).register("broker1", "broker")
	m.configure(`certificates:
  - {profile: broker, certificate: a.crt, key: a.key, crl: crl.pem, reload: 'echo >> ` + m.path("reloads") + `'}
  - {profile: broker, keystore: keys.p12, truststore: trust.p12, password_file: password}`)
	wantText(t, m.try(true), "password_file")
	for _, password := range []string{"first password", "second password"} {
		m.write("password", []byte(password+"\n"))
		m.reload()
		_, leaf, _, err := pkcs12.DecodeChain(m.read("keys.p12"), password)
		check(t, err)
		if trusted := must(pkcs12.DecodeTrustStore(m.read("trust.p12"), password)); !leaf.Equal(m.leaf("a.crt")) || leaf.CheckSignatureFrom(trusted[0]) != nil {
			t.Error("the stores differ from the PEM files")
		}
	}
	wantMode(t, m.path("keys.p12"), 0o600)
	wantText(t, string(m.read("crl.pem")), "BEGIN X509 CRL")
	if got := len(m.read("reloads")); got != 1 {
		t.Errorf("%d reloads", got)
	}

	m.configure("certificates: [{profile: apiserver, certificate: b.crt, key: b.key}]")
	wantText(t, m.try(true), "not for this node's roles (broker)")
}

func TestEtcdIsFoundByItsVariablesOrConfigFile(t *testing.T) {
	t.Parallel()
	dir, config := t.TempDir(), t.TempDir()+"/etcd.yaml"
	check(t, os.WriteFile(config, []byte("listen-client-urls: 'https://127.77.0.1:12379'\nclient-transport-security:\n  cert-file: "+dir+"/server.crt\n"), 0o600))
	for _, environment := range [][]string{
		{"ETCD_CERT_FILE=" + dir + "/server.crt", "ETCD_LISTEN_CLIENT_URLS=https://127.77.0.1:12379"},
		{"ETCD_CONFIG_FILE=" + config},
		{"ETCD_CERT_FILE=" + dir + "-other/server.crt"},
	} {
		cmd := exec.CommandContext(t.Context(), "/bin/sh")
		cmd.Args, cmd.Env = []string{"/opt/etcd-v3.6.1", "-c", "echo; read -r line"}, environment
		must(cmd.StdinPipe())
		ready := must(cmd.StdoutPipe())
		check(t, cmd.Start())
		must(ready.Read(make([]byte, 1)))
		t.Cleanup(func() { cmd.Wait() })
	}
	found := findProcesses(dir)
	if len(found) != 2 || found[0].flag("listen-client-urls") != "https://127.77.0.1:12379" || found[1].flag("listen-client-urls") != "https://127.77.0.1:12379" {
		t.Errorf("found %+v", found)
	}
}
