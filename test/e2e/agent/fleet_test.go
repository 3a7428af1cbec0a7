//go:build e2e

// Package agent_test runs caserver agent on every node of real clusters.
package agent_test

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"caserver/internal/kubeadm"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

// rotationTimeout only matters when a rotation is stuck.
const rotationTimeout = 5 * time.Minute

// A fleet is a cluster, its service, and what each node's agent is told.
type fleet struct {
	*harness.Cluster
	t      *testing.T
	server *harness.Server
	// services is the section of that name in each node's config file.
	services map[*harness.Node]map[string]map[string]string
}

func newFleet(t *testing.T, spec harness.ClusterSpec) *fleet {
	f := &fleet{t: t, server: harness.StartServer(t), Cluster: harness.NewCluster(t, spec), services: map[*harness.Node]map[string]map[string]string{}}
	for _, n := range f.Nodes {
		f.services[n] = map[string]map[string]string{}
		f.restartWith(n, "etcd", n.Etcd)
		f.restartWith(n, "apiserver", n.APIServer)
		f.restartWith(n, "controller-manager", n.ControllerManager)
	}
	return f
}

func (f *fleet) restartWith(n *harness.Node, service string, p *harness.Process) {
	if p != nil {
		f.services[n][service] = map[string]string{"restart": p.RestartCommand()}
	}
}

func (f *fleet) arguments(n *harness.Node, more ...string) []string {
	config, err := json.Marshal(map[string]any{"services": f.services[n]})
	harness.Check(f.t, err)
	path := harness.WriteFile(f.t, filepath.Join(f.t.TempDir(), "agent.yaml"), config)
	return append([]string{"agent", "--layout", "kubeadm", "--dir", n.Dir, "--config", path}, more...)
}

// once prepares a run that has no token and knows the service only from the node's folder.
func (f *fleet) once(n *harness.Node, flags ...string) *exec.Cmd {
	return harness.Command(f.t, "caserver", f.arguments(n, append(flags, "--once")...)...)
}

// enrol runs the agent once with a new token.
func (f *fleet) enrol(n *harness.Node, flags ...string) {
	f.t.Helper()
	cmd := f.once(n, append(flags, "--cluster", f.Name, "--node", n.Name, "--api-port", strconv.Itoa(f.APIPort))...)
	cmd.Env = append(cmd.Env, f.server.ClientEnv(f.server.EnrollToken(f.Name, n.Name))...)
	harness.Output(f.t, cmd)
}

func (f *fleet) enrolAll(flags ...string) {
	f.t.Helper()
	for _, n := range f.Nodes {
		f.enrol(n, flags...)
	}
}

func (f *fleet) startAgent(n *harness.Node) *harness.Process {
	return harness.NewProcess(f.t, "the agent of "+n.Name, "caserver", f.arguments(n)...).Start()
}

func (f *fleet) startAgents() {
	for _, n := range f.Nodes {
		f.startAgent(n)
	}
}

// setLifetime changes every profile that the agents renew.
func (f *fleet) setLifetime(ttl string) {
	f.t.Helper()
	profiles := []string{"node"}
	for _, leaf := range kubeadm.Leaves {
		if leaf.Profile != "super-admin" {
			profiles = append(profiles, leaf.Profile)
		}
	}
	for _, profile := range profiles {
		_, err := f.server.Client.PutProfile(f.t.Context(), f.Name, profile, openapi.ProfileSpec{TTL: ttl})
		harness.Check(f.t, err)
	}
}

// cli runs a command of the administrator's, which may follow a whole rotation.
func (f *fleet) cli(args ...string) {
	f.t.Helper()
	began := time.Now()
	p := harness.NewProcess(f.t, fmt.Sprint(args), "caserver", append(args, "--cluster", f.Name)...)
	p.Env = f.server.ClientEnv(f.server.Token)
	p.Launch()
	harness.Within(f.t, rotationTimeout, p.Name, func() error {
		if p.Running() {
			return fmt.Errorf("it still runs:\n%s", p.Log())
		}
		return nil
	})
	if code := p.Stop(); code != 0 {
		f.t.Fatalf("%s ended with %d", p.Name, code)
	}
	f.t.Logf("%s took %s", p.Name, time.Since(began).Round(100*time.Millisecond))
}

func (f *fleet) rotation(ca string) *openapi.Rotation {
	f.t.Helper()
	rotation, err := f.server.Client.GetRotation(f.t.Context(), f.Name, ca)
	harness.Check(f.t, err)
	return rotation
}

// reported returns the serial in use by profile.
func (f *fleet) reported(n *harness.Node) map[string]string {
	f.t.Helper()
	node, err := f.server.Client.GetNode(f.t.Context(), f.Name, n.Name)
	harness.Check(f.t, err)
	if node.Report == nil {
		return nil
	}
	return node.Report.Certificates
}

// check runs caserver check on the trees of all nodes together.
func (f *fleet) check() {
	f.t.Helper()
	args := []string{"check"}
	for _, n := range f.Nodes {
		args = append(args, n.Dir)
	}
	harness.Run(f.t, "caserver", args...)
}

func wantStarts(t *testing.T, want int, processes ...*harness.Process) {
	t.Helper()
	for _, p := range processes {
		if p != nil && p.Starts() != want {
			t.Errorf("%s was started %d times, want %d", p.Name, p.Starts(), want)
		}
	}
}
