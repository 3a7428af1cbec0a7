//go:build e2e

package harness

import (
	_ "embed"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"caserver/internal/kubeadm"
)

//go:embed provision.sh
var provisionScript string

// bareTools are what a script may count on before anything is installed: curl, openssl and some of POSIX.
const bareTools = "curl openssl sh cat chmod cp cut grep head mkdir mktemp mv rm sed sleep tr uname"

// BareShell prepares sh with a script, no environment, and only bareTools on its PATH.
func BareShell(t testing.TB, script string, args ...string) *exec.Cmd {
	t.Helper()
	bin := t.TempDir()
	for tool := range strings.FieldsSeq(bareTools) {
		Check(t, os.Symlink(Program(t, tool), filepath.Join(bin, tool)))
	}
	cmd := Command(t, "sh", append([]string{"-c", script, "sh"}, args...)...)
	cmd.Env, cmd.Dir = []string{"PATH=" + bin}, t.TempDir()
	return cmd
}

// FillWithCurl registers the cluster and gives each node its tree, using its enrolment token, curl and openssl alone.
func (c *Cluster) FillWithCurl(s *Server) {
	c.t.Helper()
	s.Register(c)
	for _, n := range c.Nodes {
		args := []string{s.URL + "/v1/clusters/" + c.Name, "https://" + c.Endpoint, n.Dir}
		for _, leaf := range kubeadm.Leaves {
			if n.Holds(leaf) {
				args = append(args, strings.Join([]string{leaf.Path, leaf.Profile, leaf.CA, kubeadm.CAByName(leaf.CA).CertificatePath()}, ":"))
			}
		}
		cmd := BareShell(c.t, provisionScript, args...)
		cmd.Env = append(cmd.Env, s.ClientEnv(s.EnrollToken(c.Name, n.Name))...)
		Output(c.t, cmd)
	}
}
