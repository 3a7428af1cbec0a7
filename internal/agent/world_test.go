package agent

import (
	"context"
	"crypto/x509"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"caserver/client"
	"caserver/internal/kubeadm"
	"caserver/internal/pgtest"
	"caserver/internal/pki"
	"caserver/internal/servertest"
	"caserver/openapi"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const cluster = "prod"

// A world is a real service with one Kubernetes cluster.
type world struct {
	t      testing.TB
	ctx    context.Context
	server *servertest.Service
	admin  *client.Client
	nodes  int
}

func newWorld(t testing.TB) *world {
	server := servertest.Start(t)
	w := &world{t: t, ctx: t.Context(), server: server, admin: server.Admin}
	must(w.admin.PutCluster(w.ctx, cluster, openapi.ClusterSpec{Endpoint: "k8s.example.com:6443"}))
	return w
}

// A machine is a node's folder, and the options of its next run.
type machine struct {
	*world
	Options
	// ahead moves the agent's clock.
	ahead atomic.Int64
}

// machine has a folder and knows the service, and is neither registered nor enrolled.
func (w *world) machine(name string) *machine {
	m := &machine{world: w}
	m.Options = Options{
		Dir: w.t.TempDir(), URL: w.server.URL, Trust: must(os.ReadFile(w.server.TrustFile())), Cluster: cluster, Node: name, Layout: LayoutKubeadm,
		Log: slog.New(slog.NewTextHandler(w.t.Output(), nil)).With("node", name),
		Now: func() time.Time { return time.Now().Add(time.Duration(m.ahead.Load())) },
	}
	return m
}

// register gives the machine a record and a token.
func (w *world) register(name string, roles ...string) *machine {
	w.nodes++
	must(w.admin.PutNode(w.ctx, cluster, name, openapi.NodeSpec{Roles: roles, IPs: []string{fmt.Sprintf("127.77.%d.%d", w.nodes/250, w.nodes%250)}}))
	m := w.machine(name)
	m.newToken()
	return m
}

// enrolled is a machine after its first run, with its token gone.
func (w *world) enrolled(name string, roles ...string) *machine {
	w.t.Helper()
	m := w.register(name, roles...)
	m.run()
	m.Token = ""
	return m
}

func (m *machine) newToken() {
	m.Token = must(m.admin.CreateToken(m.ctx, openapi.TokenSpec{Role: openapi.RoleEnroll, Cluster: cluster, Node: m.Node})).Token
}

func (m *machine) try(reload bool) error {
	a, err := Open(m.Options)
	if err != nil {
		return err
	}
	defer a.Close()
	ctx, cancel := context.WithTimeout(m.ctx, timeout)
	defer cancel()
	return a.Once(ctx, reload)
}

// run is --once, and reload is --once --reload.
func (m *machine) run()    { m.t.Helper(); check(m.t, m.try(false)) }
func (m *machine) reload() { m.t.Helper(); check(m.t, m.try(true)) }

// open returns an agent for tests that take one pass at a time.
func (m *machine) open() *Agent {
	a := must(Open(m.Options))
	m.t.Cleanup(a.Close)
	return a
}

// step takes one pass of a running agent, and returns what it left undone.
func (m *machine) step(a *Agent) string {
	m.t.Helper()
	result, err := a.runPass(m.ctx, mode{reload: true, resident: true})
	check(m.t, err)
	return strings.Join(result.remarks(), "\n")
}

// start leaves an agent running until the test ends.
func (m *machine) start() {
	a, ended := m.open(), make(chan error)
	go func() { ended <- a.Run(m.ctx) }()
	m.t.Cleanup(func() { check(m.t, <-ended) })
}

func (m *machine) configure(text string) { m.Config = must(parseConfig([]byte(text), m.Dir)) }

func (m *machine) path(name string) string { return filepath.Join(m.Dir, name) }

func (m *machine) read(name string) []byte { return must(os.ReadFile(m.path(name))) }

func (m *machine) write(name string, data []byte) {
	m.t.Helper()
	check(m.t, file{path: m.path(name), private: true}.write(data))
}

func (m *machine) has(name string) bool { return file{path: m.path(name)}.exists() }

func (m *machine) certificates(name string) []*x509.Certificate {
	if strings.HasSuffix(name, ".conf") {
		return must(pki.ParseCertificates(m.kubeconfig(name).Certificate))
	}
	return must(pki.ParseCertificates(m.read(name)))
}

func (m *machine) leaf(name string) *x509.Certificate { return m.certificates(name)[0] }

func (m *machine) kubeconfig(name string) *kubeadm.Kubeconfig {
	return must(kubeadm.ParseKubeconfig(m.read(name)))
}

func (m *machine) reported() *openapi.Report {
	return must(m.admin.GetNode(m.ctx, cluster, m.Node)).Report
}

// snapshot changes with any file's content or time of writing.
func (m *machine) snapshot() map[string]string {
	files := map[string]string{}
	check(m.t, filepath.WalkDir(m.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[must(filepath.Rel(m.Dir, path))] = pki.Fingerprint(must(os.ReadFile(path))) + must(entry.Info()).ModTime().String()
		}
		return err
	}))
	return files
}

// wantSound applies caserver check to the tree.
func (m *machine) wantSound() {
	m.t.Helper()
	for _, finding := range kubeadm.Check([]*kubeadm.Tree{must(kubeadm.ReadTree(m.Dir))}, kubeadm.CheckOptions{Now: time.Now()}) {
		m.t.Errorf("%s: %+v", m.Node, finding)
	}
}

func (w *world) setProfile(name string, spec openapi.ProfileSpec) {
	must(w.admin.PutProfile(w.ctx, cluster, name, spec))
}

func (w *world) revoke(certificate *x509.Certificate) {
	must(w.admin.RevokeCertificate(w.ctx, serialOf(certificate), openapi.RevokeRequest{}))
}

// timeout only matters when a test fails.
const timeout = time.Minute

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

func wantText(t *testing.T, got any, want string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(got), want) {
		t.Fatalf("want %q in: %v", want, got)
	}
}

func sameKey(a, b *x509.Certificate) bool { return pki.SameKey(a.PublicKey, b.PublicKey) }
