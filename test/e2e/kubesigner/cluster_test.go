//go:build e2e

// Package kubesigner tests kube-signer between a real caserver and a real control plane that holds no CA key.
package kubesigner

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"caserver/openapi"
	"caserver/test/e2e/harness"
)

// A cluster has one control-plane node, set up by the steps of docs/kubeadm.md, and the registered worker w1.
type cluster struct {
	*harness.Cluster
	t      testing.TB
	server *harness.Server
	cp1    *harness.Node
	// admin is the holder of admin.conf, and joiner of a bootstrap token such as kubeadm makes.
	admin, joiner *user
	signerToken   string
}

const joinToken = "joiner.0123456789abcdef"

func startCluster(t testing.TB) *cluster {
	c := &cluster{t: t, server: harness.StartServer(t)}
	c.Cluster = harness.NewCluster(t, harness.ClusterSpec{Nodes: []harness.NodeSpec{harness.Stacked("cp1"), harness.Worker("w1")}})
	c.cp1 = c.Node("cp1")
	c.server.Register(c.Cluster)
	c.runAgent(c.cp1.Name, c.cp1.Dir, c.server.EnrollToken(c.Name, c.cp1.Name), "--kube-signer", "--api-port", fmt.Sprint(c.APIPort))
	for _, pattern := range []string{"pki/*ca.key", "pki/etcd/ca.key"} {
		if keys, _ := filepath.Glob(c.cp1.Path(pattern)); len(keys) > 0 {
			t.Fatalf("the control plane holds a CA key: %v", keys)
		}
	}
	// Without NodeRestriction a node's request for another's name gets as far as kube-signer.
	c.cp1.APIServer.Args = slices.DeleteFunc(c.cp1.APIServer.Args, func(arg string) bool { return strings.HasSuffix(arg, "=NodeRestriction") })
	c.Start()
	c.admin = c.userFrom(c.cp1.Path("admin.conf"))

	harness.Output(t, c.cp1.Kubeadm("init", "phase", "bootstrap-token", "--skip-token-print"))
	c.joiner = c.bootstrapUser(joinToken, "system:bootstrappers:kubeadm:default-node-token")
	c.applyShipped("rbac.yaml")
	c.signerToken = c.server.CreateToken(openapi.TokenSpec{Role: openapi.RoleKubeSigner, Cluster: c.Name}).Token
	return c
}

// in returns the cluster for the use of a subtest.
func (c *cluster) in(t testing.TB) *cluster {
	copied := *c
	copied.t = t
	return &copied
}

func (c *cluster) runAgent(node, dir, token string, args ...string) {
	c.t.Helper()
	agent := harness.Command(c.t, "caserver", append([]string{"agent", "--once", "--cluster", c.Name, "--node", node, "--layout", "kubeadm", "--dir", dir}, args...)...)
	agent.Env = append(agent.Env, c.server.ClientEnv(token)...)
	harness.Output(c.t, agent)
}

func (c *cluster) applyShipped(name string) {
	c.t.Helper()
	c.cp1.Apply(string(harness.ReadFile(c.t, harness.RepositoryPath("deployments/kube-signer/"+name))))
}

// startControllerManager runs the named controllers in place of the harness's.
func (c *cluster) startControllerManager(controllers string, args ...string) {
	c.t.Helper()
	manager := c.cp1.ControllerManager
	manager.Args = slices.DeleteFunc(manager.Args, func(arg string) bool { return strings.HasPrefix(arg, "--controllers=") })
	manager.Args = slices.Concat(manager.Args, args, []string{"--controllers=" + controllers})
	manager.Start()
}

// A signer is one copy of kube-signer.
type signer struct {
	*harness.Process
	url string
}

func (c *cluster) newSigner(name string, args ...string) *signer {
	c.t.Helper()
	address := harness.FreeAddress(c.t)
	s := &signer{url: "http://" + address}
	s.Process = harness.NewProcess(c.t, name, "kube-signer",
		append([]string{"--kubeconfig", c.cp1.Path("kube-signer.conf"), "--cluster", c.Name, "--listen", address}, args...)...)
	s.Env = c.server.ClientEnv(c.signerToken)
	s.Ready = func() error {
		_, err := s.get("/readyz")
		return err
	}
	return s
}

func (s *signer) get(path string) (string, error) { return harness.Fetch(nil, "GET", s.url+path, "") }

// awaitProblem waits until /readyz fails with a text.
func (s *signer) awaitProblem(t testing.TB, text string) {
	t.Helper()
	harness.Eventually(t, s.Name+" to report a problem", func() error { return contains(fmt.Sprint(s.Ready()), text) })
}

// register adds a worker to caserver's registry.
func (c *cluster) register(name string, ips ...string) {
	c.t.Helper()
	_, err := c.server.Client.PutNode(c.t.Context(), c.Name, name, openapi.NodeSpec{Roles: []string{openapi.Worker}, IPs: ips})
	harness.Check(c.t, err)
}

func (c *cluster) setProfile(name string, spec openapi.ProfileSpec) {
	c.t.Helper()
	_, err := c.server.Client.PutProfile(c.t.Context(), c.Name, name, spec)
	harness.Check(c.t, err)
}

func (c *cluster) setAdmission(change openapi.AdmissionChange) {
	c.t.Helper()
	_, err := c.server.Client.PutAdmission(c.t.Context(), c.Name, change)
	harness.Check(c.t, err)
}

func (c *cluster) bundle() []byte {
	c.t.Helper()
	bundle, err := c.server.Client.GetBundle(c.t.Context(), c.Name, "kubernetes")
	harness.Check(c.t, err)
	return bundle
}

// inventory lists what caserver has issued to a holder, newest first.
func (c *cluster) inventory(profile, holder string) []openapi.Certificate {
	c.t.Helper()
	list, err := c.server.Client.ListCertificates(c.t.Context(), openapi.ListCertificatesParams{Cluster: c.Name, Profile: profile, Holder: holder})
	harness.Check(c.t, err)
	return list.Items
}

func contains(text, want string) error {
	if !strings.Contains(text, want) {
		return fmt.Errorf("%q is not in: %.2000s", want, text)
	}
	return nil
}
