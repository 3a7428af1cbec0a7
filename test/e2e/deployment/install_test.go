//go:build e2e

package deployment

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"caserver/test/e2e/harness"
)

// runIn has no time limit of its own, since a build may start from an empty cache.
func runIn(t *testing.T, dir string, command ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir = dir
	return harness.Output(t, cmd)
}

// It tests what is committed, as that is what a user gets.
func TestInstalledProgramIssuesWithoutTheCheckout(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	clone, unpacked, installed := filepath.Join(dir, "clone"), t.TempDir(), t.TempDir()
	runIn(t, dir, "git", "clone", "--quiet", "--depth", "1", "file://"+harness.RepositoryPath("."), clone)

	runIn(t, clone, "env", "GOBIN="+installed, "go", "install", "./cmd/caserver")
	runIn(t, clone, "make", "dist", "VERSION=v1.2.3", "PLATFORMS="+runtime.GOOS+"/"+runtime.GOARCH)
	runIn(t, clone+"/dist", "sha256sum", "--check", "SHA256SUMS")
	runIn(t, unpacked, "tar", "--strip-components=1", "-xzf", clone+"/dist/caserver_v1.2.3_"+runtime.GOOS+"_"+runtime.GOARCH+".tar.gz")
	harness.Check(t, os.RemoveAll(clone))

	for _, name := range []string{"caserver", "kube-signer"} {
		program, err := elf.Open(filepath.Join(unpacked, name))
		harness.Check(t, err)
		if program.Section(".interp") != nil {
			t.Errorf("%s is not static", name)
		}
		program.Close()
	}
	if version := harness.Run(t, unpacked+"/caserver", "version") + harness.Run(t, unpacked+"/kube-signer", "--version"); version != "caserver v1.2.3\nkube-signer v1.2.3\n" {
		t.Errorf("the version is %q", version)
	}
	harness.Output(t, helm(t, everyOption, "template", unpacked+"/deployments/helm/caserver"))
	t.Run("archive", func(t *testing.T) { issue(t, unpacked+"/caserver") })
	t.Run("go install", func(t *testing.T) { issue(t, installed+"/caserver") })
}

func issue(t *testing.T, program string) {
	work, state := t.TempDir(), t.TempDir()
	caserver := func(line string) *exec.Cmd {
		cmd := harness.Command(t, program, append(strings.Fields(line), "--data-dir", state)...)
		cmd.Dir = work
		return cmd
	}
	server := harness.NewProcess(t, "caserver", "env", "--chdir", work, program, "serve", "--listen", harness.FreeAddress(t), "--data-dir", state)
	server.Ready = func() error { return caserver("service status").Run() }
	defer server.Stop()
	server.Start()
	for _, line := range []string{
		"cluster create prod --endpoint k8s.example.com:6443",
		"node create cp1 -c prod --role control-plane --ip 192.0.2.10",
		"sign apiserver -c prod --node cp1 --key apiserver.key --out apiserver.crt",
		"ca bundle kubernetes -c prod --out ca.crt",
	} {
		harness.Output(t, caserver(line))
	}
	runIn(t, work, "openssl", "verify", "-CAfile", "ca.crt", "-purpose", "sslserver", "-verify_hostname", "k8s.example.com", "apiserver.crt")
}

func TestServerDoesNotCompileKubernetesLibraries(t *testing.T) {
	for _, line := range strings.Fields(runIn(t, harness.RepositoryPath("."), "go", "list", "-deps", "./cmd/caserver")) {
		// The container runtime's interface depends on nothing else of Kubernetes.
		if strings.HasPrefix(line, "k8s.io/") && !strings.HasPrefix(line, "k8s.io/cri-api/") {
			t.Errorf("caserver imports %s", line)
		}
	}
}
