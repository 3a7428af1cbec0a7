//go:build e2e

package agent_test

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"caserver/test/e2e/harness"
)

func TestOpenSSLAcceptsEveryPeerButARevokedOneThroughoutARotation(t *testing.T) {
	t.Parallel()
	s, root := harness.StartServer(t), t.TempDir()
	cli := func(command string) { harness.Output(t, s.CLI(strings.Fields(command)...)) }
	path := func(node, name string) string { return filepath.Join(root, node, name) }
	runAgent := func(node string, environment ...string) {
		config := harness.WriteFile(t, path(node, "agent.yaml"), "certificates: [{profile: db, certificate: db.crt, key: db.key, ca: ca.crt, crl: crl.pem}]")
		cmd := harness.Command(t, "caserver", "agent", "--once", "--layout", "none", "--dir", filepath.Dir(config), "--config", config)
		cmd.Env = append(cmd.Env, environment...)
		harness.Output(t, cmd)
	}
	verify := func(by, peer string) *exec.Cmd {
		return harness.Command(t, "openssl", "verify", "-crl_check", "-CAfile", path(by, "ca.crt"), "-CRLfile", path(by, "crl.pem"), path(peer, "db.crt"))
	}
	cli("cluster create data --kind generic")
	cli("ca create db -c data")
	cli("profile create db -c data --ca db --usage server,client --role db")
	for _, node := range []string{"ahead", "behind", "stolen"} {
		cli("node create " + node + " -c data --role db")
		runAgent(node, s.ClientEnv(s.EnrollToken("data", node))...)
	}

	cli("ca rotate db -c data --manual --detach")
	cli("node revoke stolen -c data")
	honest := []string{"ahead", "behind"}
	for _, node := range honest {
		runAgent(node)
	}
	cli("ca rotation advance db -c data")
	// Only one of them takes the second step, so their certificates have different issuers.
	runAgent("ahead")
	for _, by := range honest {
		for _, peer := range honest {
			harness.Output(t, verify(by, peer))
		}
		harness.Refused(t, verify(by, "stolen"), "certificate revoked")
	}
}
