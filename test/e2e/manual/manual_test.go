//go:build e2e

// Package manual runs the shell examples of the manual as they stand.
package manual

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"caserver/test/e2e/harness"
)

// examples joins a page's sh blocks, but for those that start the service or the tests.
func examples(t *testing.T, page string) (script string) {
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(harness.ReadFile(t, harness.RepositoryPath(page)), -1) {
		if !strings.HasPrefix(string(block[1]), "make ") {
			script += string(block[1])
		}
	}
	return script
}

// run runs a script in a folder that has bin/caserver, as a checkout does, and stops at the first failure.
func run(t *testing.T, s *harness.Server, script string, env ...string) (dir, output string) {
	dir = t.TempDir()
	bin := filepath.Join(dir, "bin")
	harness.Check(t, os.Mkdir(bin, 0o755))
	harness.Check(t, os.Symlink(harness.Program(t, "caserver"), filepath.Join(bin, "caserver")))
	cmd := harness.Command(t, "sh", "-eu", "-c", script)
	cmd.Dir, cmd.Env = dir, append(env, "PATH="+bin+":"+os.Getenv("PATH"), "CASERVER_DATA_DIR="+s.Dir)
	return dir, harness.Output(t, cmd)
}

func checkFirstCertificate(t *testing.T, dir string) {
	t.Helper()
	certificate := harness.ReadCertificate(t, filepath.Join(dir, "apiserver.crt"))
	for _, name := range []string{"k8s.example.com", "k8s", "kubernetes.default", "10.96.0.1", "cp1", "192.0.2.10"} {
		harness.Check(t, certificate.VerifyHostname(name))
	}
}

func TestREADMEGetsACertificateAndATree(t *testing.T) {
	dir, _ := run(t, harness.StartServer(t), examples(t, "README.md"))
	checkFirstCertificate(t, dir)
	harness.Check(t, harness.ReadCertificate(t, filepath.Join(dir, "demo/pki/etcd/peer.crt")).VerifyHostname("cp1"))
}

func TestCommandsPrintedAtStartGetACertificate(t *testing.T) {
	s := harness.StartServer(t)
	var printed []string
	harness.Eventually(t, "the commands are printed", func() error {
		if printed = regexp.MustCompile(`(?m)^  \S.*$`).FindAllString(s.Log(), -1); printed == nil {
			return os.ErrNotExist
		}
		return nil
	})
	dir, _ := run(t, s, strings.Join(printed, "\n"))
	checkFirstCertificate(t, dir)
}

func TestBringUpPageEnrolsRenewsAndRevokes(t *testing.T) {
	s := harness.StartServer(t)
	dir, output := run(t, s, examples(t, "docs/node-bring-up.md"), "CASERVER_URL="+s.URL, "CASERVER_DIR="+t.TempDir())
	harness.Check(t, harness.ReadCertificate(t, filepath.Join(dir, "server.crt")).VerifyHostname("etcd1.example.com"))
	for _, want := range []string{"peer.crt: OK", "enrolled worker-7", "node.revoke"} {
		if !strings.Contains(output, want) {
			t.Errorf("the output lacks %q:\n%s", want, output)
		}
	}
}
