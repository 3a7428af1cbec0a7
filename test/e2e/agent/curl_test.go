//go:build e2e

package agent_test

import (
	"strings"
	"testing"

	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func TestANodeWithOnlyCurlTakesPartAsDocumented(t *testing.T) {
	t.Parallel()
	f := newFleet(t, harness.ClusterSpec{Nodes: []harness.NodeSpec{harness.EtcdOnly("etcd1")}})
	n := f.Node("etcd1")
	f.server.Register(f.Cluster)
	f.enrol(n)
	f.Start()

	_, section, _ := strings.Cut(string(harness.ReadFile(t, harness.RepositoryPath("docs/rotation.md"))), "## A node with only curl")
	script := strings.NewReplacer("cd /etc/kubernetes", `cd "$1"`, "systemctl restart etcd", n.Etcd.RestartCommand()).
		Replace(strings.TrimPrefix(strings.Split(section, "```")[1], "sh"))
	f.cli("ca", "rotate", "etcd", "--detach")
	for _, phase := range []openapi.Phase{openapi.PhaseStaged, openapi.PhaseActive, openapi.PhaseRetired} {
		awaitPhase(f, "etcd", phase)
		cmd := harness.Command(t, "sh", "-ec", script, "sh", n.Dir)
		cmd.Env = append(cmd.Env, "CASERVER_URL="+f.server.URL)
		harness.Output(t, cmd)
	}
	awaitPhase(f, "etcd", openapi.PhaseDone)
	n.Etcd.WaitReady()
}
