//go:build e2e

// Package harness runs the real programs of the end-to-end tests on loopback: caserver, etcd, the
// Kubernetes control plane, kubeadm and the kubelet. A missing program fails the test, and no
// process outlives it.
package harness

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"caserver/internal/pki"
)

// Timeout bounds every wait. It is generous because it only matters when a test fails.
const Timeout = 90 * time.Second

var programsDir = sync.OnceValues(func() (string, error) {
	out, err := exec.Command(RepositoryPath("scripts/programs-dir.sh")).Output()
	return strings.TrimSpace(string(out)), err
})

// ProgramsDir is the folder that scripts/install.sh fills.
func ProgramsDir(t testing.TB) string {
	t.Helper()
	dir, err := programsDir()
	Check(t, err)
	return dir
}

var builds sync.Map

// repository relies on go test, which starts each test in its own folder under test/e2e.
var repository, _ = filepath.Abs("../../..")

// RepositoryPath makes a path that is relative to the repository's root absolute.
func RepositoryPath(path string) string { return filepath.Join(repository, path) }

// Program returns the path of a program. The project's own commands are built once for each test
// binary; others come from scripts/install.sh or the PATH.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := findProgram(name)
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func findProgram(name string) (string, error) {
	if filepath.IsAbs(name) {
		return name, nil
	}
	if _, err := os.Stat(RepositoryPath("cmd/" + name)); err == nil {
		once, _ := builds.LoadOrStore(name, sync.OnceValues(func() (string, error) { return build(name) }))
		return once.(func() (string, error))()
	}
	dir, err := programsDir()
	if err != nil {
		return "", err
	}
	for _, candidate := range []string{filepath.Join(dir, "bin", name), name, "/usr/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed; run scripts/install.sh e2e", name)
}

// build writes to a lasting place, so that go build has nothing to do for later test packages.
func build(name string) (string, error) {
	path := RepositoryPath("bin/e2e/" + name)
	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", path, "./cmd/"+name)
	cmd.Dir = RepositoryPath(".")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building %s: %w\n%s", name, err, out)
	}
	return path, nil
}

// environment leaves out whatever would point a program at the developer's own service, cluster or proxy.
func environment() []string {
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(entry), "=")
		return strings.HasSuffix(name, "_PROXY") || slices.ContainsFunc([]string{"CASERVER_", "KUBE", "ETCD", "VAULT_"},
			func(prefix string) bool { return strings.HasPrefix(name, prefix) })
	})
}

// Command prepares a short-lived program, which is killed once Timeout runs out. Append to its Env to add variables.
func Command(t testing.TB, name string, args ...string) *exec.Cmd {
	t.Helper()
	path := Program(t, name)
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Env = environment()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.WaitDelay = time.Second
	return cmd
}

// Try runs a command and returns its standard output. The error carries both of its streams.
func Try(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w\n%s%s", filepath.Base(cmd.Path), err, &stdout, &stderr)
	}
	return stdout.String(), nil
}

// Output runs a command that must succeed and returns its standard output.
func Output(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	out, err := Try(cmd)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

// Run runs a program that must succeed and returns its standard output.
func Run(t testing.TB, name string, args ...string) string {
	t.Helper()
	return Output(t, Command(t, name, args...))
}

// Eventually repeats check until it returns nil, and fails with its last error once Timeout runs out.
func Eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	Within(t, Timeout, what, check)
}

// Within is Eventually for what needs longer than Timeout.
func Within(t testing.TB, limit time.Duration, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("waiting for %s: %v", what, err)
		}
		time.Sleep(100 * time.Millisecond)
	}
}

// Check fails the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ReadFile reads a file that must exist.
func ReadFile(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	Check(t, err)
	return data
}

// WriteFile replaces a private file atomically, making its folders, and returns its path.
func WriteFile[T string | []byte](t testing.TB, path string, data T) string {
	t.Helper()
	Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	Check(t, os.WriteFile(path+".new", []byte(data), 0o600))
	Check(t, os.Rename(path+".new", path))
	return path
}

// ReadCertificate returns the first certificate of a file.
func ReadCertificate(t testing.TB, path string) *x509.Certificate {
	t.Helper()
	certificates, err := pki.ParseCertificates(ReadFile(t, path))
	Check(t, err)
	return certificates[0]
}

// Refused runs a command that must fail and say why.
func Refused(t testing.TB, cmd *exec.Cmd, why string) {
	t.Helper()
	if _, err := Try(cmd); err == nil || !strings.Contains(err.Error(), why) {
		t.Errorf("%s: want a failure with %q, got: %v", filepath.Base(cmd.Path), why, err)
	}
}
