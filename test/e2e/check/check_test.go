//go:build e2e

package check

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/test/e2e/harness"
)

var cp1 = harness.KubeadmConfig{Node: "cp1", Endpoint: "k8s.example.com:6443", Advertise: "192.0.2.10", ExtraName: "cp1.example.com", Algorithm: "ECDSA-P256"}

// runPhases has kubeadm write, or accept, the node's certificates, kubeconfigs and manifests.
func runPhases(t *testing.T, dir string, config harness.KubeadmConfig) (output string) {
	t.Helper()
	for _, phase := range []string{"certs all", "kubeconfig all", "control-plane apiserver"} {
		output += harness.Output(t, harness.Kubeadm(t, dir, config, strings.Fields("init phase "+phase)...))
	}
	return output
}

// check returns the exit code, and each finding as "CODE PATH" relative to base.
func check(t *testing.T, base string, dirs ...string) (code int, findings []string) {
	t.Helper()
	cmd := harness.Command(t, "caserver", append([]string{"check", "-o", "json"}, dirs...)...)
	cmd.Dir = base
	out, failure := cmd.Output()
	var list struct{ Items []kubeadm.Finding }
	if err := json.Unmarshal(out, &list); err != nil {
		t.Fatalf("check printed %q and ended with %v", out, failure)
	}
	for _, finding := range list.Items {
		findings = append(findings, string(finding.Code)+" "+finding.Path)
	}
	return cmd.ProcessState.ExitCode(), findings
}

func copyTree(t *testing.T, from, to string) string {
	harness.Run(t, "cp", "-a", from, to)
	return to
}

func copyFile(t *testing.T, from, to string) { harness.WriteFile(t, to, harness.ReadFile(t, from)) }

// resign changes one certificate of a tree, and signs it again with one of the tree's CAs.
func resign(t *testing.T, dir, path, ca string, change func(*x509.Certificate)) {
	leaf, err := pki.ParseCertificates(harness.ReadFile(t, filepath.Join(dir, path)))
	harness.Check(t, err)
	issuer, err := pki.ParseCertificates(harness.ReadFile(t, filepath.Join(dir, ca+".crt")))
	harness.Check(t, err)
	key, err := pki.ParsePrivateKey(harness.ReadFile(t, filepath.Join(dir, ca+".key")))
	harness.Check(t, err)
	change(leaf[0])
	der, err := x509.CreateCertificate(rand.Reader, leaf[0], issuer[0], leaf[0].PublicKey, key)
	harness.Check(t, err)
	harness.WriteFile(t, filepath.Join(dir, path), pki.EncodeCertificates(der))
}

func TestCheckPassesStockTreesAndNamesEachPlantedFault(t *testing.T) {
	stock := t.TempDir()
	first, second, foreign := filepath.Join(stock, "cp1"), filepath.Join(stock, "cp2"), t.TempDir()
	harness.Check(t, os.Mkdir(first, 0o700))
	runPhases(t, first, cp1)
	for _, path := range []string{"ca.crt", "ca.key", "front-proxy-ca.crt", "front-proxy-ca.key", "etcd/ca.crt", "etcd/ca.key", "sa.key", "sa.pub"} {
		copyFile(t, filepath.Join(first, "pki", path), filepath.Join(second, "pki", path))
	}
	cp2 := cp1
	cp2.Node, cp2.Advertise, cp2.Algorithm = "cp2", "192.0.2.11", "RSA-2048"
	runPhases(t, second, cp2)
	runPhases(t, foreign, cp1)
	if code, findings := check(t, stock, "cp1", "cp2"); code != 0 || len(findings) > 0 {
		t.Fatalf("stock trees gave exit code %d and %q", code, findings)
	}

	replace := func(from string, paths ...string) func(*testing.T, string) {
		return func(t *testing.T, dir string) {
			for _, path := range paths {
				copyFile(t, filepath.Join(from, path), filepath.Join(dir, path))
			}
		}
	}
	changed := func(path, ca string, change func(*x509.Certificate)) func(*testing.T, string) {
		return func(t *testing.T, dir string) { resign(t, dir, path, ca, change) }
	}
	for name, test := range map[string]struct {
		plant func(t *testing.T, dir string)
		want  []string
	}{
		"endpoint": {changed("pki/apiserver.crt", "pki/ca", func(c *x509.Certificate) {
			c.DNSNames = slices.DeleteFunc(c.DNSNames, func(name string) bool { return name == "k8s.example.com" })
		}), []string{"name_missing cp1/pki/apiserver.crt"}},
		"service address": {changed("pki/apiserver.crt", "pki/ca", func(c *x509.Certificate) { c.IPAddresses = c.IPAddresses[1:] }), []string{"name_missing cp1/pki/apiserver.crt"}},
		"peer address":    {changed("pki/etcd/peer.crt", "pki/etcd/ca", func(c *x509.Certificate) { c.IPAddresses = nil }), []string{"name_missing cp1/pki/etcd/peer.crt"}},
		"usage": {changed("pki/etcd/server.crt", "pki/etcd/ca", func(c *x509.Certificate) {
			c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
		}), []string{"wrong_usage cp1/pki/etcd/server.crt"}},
		"CA":                 {changed("pki/apiserver-etcd-client.crt", "pki/ca", func(*x509.Certificate) {}), []string{"wrong_ca cp1/pki/apiserver-etcd-client.crt"}},
		"expiry":             {changed("pki/front-proxy-client.crt", "pki/front-proxy-ca", func(c *x509.Certificate) { c.NotAfter = c.NotBefore.Add(time.Second) }), []string{"expired cp1/pki/front-proxy-client.crt"}},
		"key":                {replace(foreign, "pki/apiserver.key"), []string{"key_mismatch cp1/pki/apiserver.key"}},
		"foreign kubeconfig": {replace(foreign, "scheduler.conf"), []string{"wrong_ca cp1/scheduler.conf", "wrong_ca cp1/scheduler.conf"}},
		"service account":    {replace(foreign, "pki/sa.key", "pki/sa.pub"), []string{"service_account_keys_differ cp1/pki/sa.key", "service_account_keys_differ cp2/pki/sa.key"}},
		"shared client key":  {replace(second, "pki/apiserver-etcd-client.crt", "pki/apiserver-etcd-client.key"), []string{"key_shared cp2/pki/apiserver-etcd-client.key"}},
	} {
		t.Run(name, func(t *testing.T) {
			base := copyTree(t, stock, filepath.Join(t.TempDir(), "nodes"))
			test.plant(t, filepath.Join(base, "cp1"))
			if code, findings := check(t, base, "cp1", "cp2"); code != 1 || !slices.Equal(findings, test.want) {
				t.Errorf("got exit code %d and %q, want 1 and %q", code, findings, test.want)
			}
		})
	}
}

func TestKubeadmAcceptsASignedFolder(t *testing.T) {
	server := harness.StartServer(t)
	for _, algorithm := range []string{"ECDSA-P256", "RSA-2048"} {
		cluster, dir, config := strings.ToLower(algorithm), t.TempDir(), cp1
		config.Algorithm = algorithm
		harness.Output(t, server.CLI("cluster", "create", cluster, "--endpoint", config.Endpoint))
		harness.Output(t, server.CLI("node", "create", config.Node, "-c", cluster, "--role", "control-plane,etcd", "--ip", config.Advertise, "--dns-name", config.ExtraName))
		harness.Output(t, harness.Kubeadm(t, dir, config, "certs", "generate-csr"))
		harness.Output(t, server.CLI("sign-folder", dir, "-c", cluster))

		if output := runPhases(t, dir, config); strings.Contains(output, "Generating") || strings.Contains(output, "[kubeconfig] Writing") {
			t.Errorf("kubeadm made files of its own:\n%s", output)
		}
		if output := harness.Output(t, harness.Kubeadm(t, dir, config, "certs", "check-expiration")); strings.Contains(output, "MISSING") || strings.Contains(output, "invalid") {
			t.Errorf("kubeadm misses certificates:\n%s", output)
		}
		if code, findings := check(t, dir, "."); code != 0 || len(findings) > 0 {
			t.Errorf("the %s folder gave exit code %d and %q", algorithm, code, findings)
		}
	}
}
