//go:build e2e

package agent_test

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func TestKubeadmAcceptsTheTreesAndTheClusterRunsThroughThreeRenewals(t *testing.T) {
	t.Parallel()
	f := newFleet(t, harness.ClusterSpec{CRL: "pki/etcd/crl.der", Nodes: []harness.NodeSpec{
		harness.Stacked("cp1"), harness.Stacked("cp2"), harness.Stacked("cp3"), harness.EtcdOnly("etcd4"), harness.Worker("worker1"),
	}})
	f.server.Register(f.Cluster)
	f.enrolAll()
	f.check()
	for _, n := range f.WithRole(openapi.ControlPlane) {
		kubeadmAccepts(t, n)
	}
	member := f.Node("etcd4")
	for _, phase := range []string{"etcd-server", "etcd-peer", "etcd-healthcheck-client"} {
		if out := harness.Output(t, member.Kubeadm("init", "phase", "certs", phase)); !strings.Contains(out, "Using existing") {
			t.Errorf("kubeadm did not take %s: %s", phase, out)
		}
	}

	f.Start()
	first, worker := f.Node("cp1"), f.Node("worker1")
	first.ControllerManager.Start()
	kubelet := worker.NewKubelet()
	kubelet.Start()
	f.restartWith(worker, "kubelet", kubelet.Process)
	writer := f.StartWriter(first.Path("admin.conf"))
	key := harness.ReadFile(t, member.Path("pki/etcd/peer.key"))

	// The first short certificates replace the long ones at once; three renewals follow.
	const generations = 5
	seen := map[string]map[string]bool{}
	f.setLifetime("1m")
	f.startAgents()
	harness.Within(t, rotationPatience, "three renewals of everything", func() (err error) {
		for _, n := range f.Nodes {
			for profile, serial := range f.reported(n) {
				name := n.Name + " " + profile
				if seen[name] == nil {
					seen[name] = map[string]bool{}
				}
				if seen[name][serial] = true; len(seen[name]) < generations {
					err = fmt.Errorf("%s has had %d certificates in use", name, len(seen[name]))
				}
			}
		}
		time.Sleep(400 * time.Millisecond)
		return err
	})
	writer.StopAndCheck()

	if want := 3*12 + 4 + 2; len(seen) != want {
		t.Errorf("%d certificates were reported, want %d", len(seen), want)
	}
	for _, n := range f.Nodes {
		wantStarts(t, 1, n.Etcd, n.APIServer)
	}
	if first.ControllerManager.Starts() < generations || kubelet.Starts() < generations {
		t.Errorf("the controller manager had %d starts and the kubelet %d, want one for each certificate", first.ControllerManager.Starts(), kubelet.Starts())
	}
	if string(key) != string(harness.ReadFile(t, member.Path("pki/etcd/peer.key"))) {
		t.Error("a routine renewal changed a key")
	}
	harness.Output(t, first.Kubectl("--kubeconfig", worker.Path("kubelet.conf"), "auth", "whoami"))
}

// kubeadmAccepts runs the phases of external-CA mode, which must find all that they need and change nothing.
func kubeadmAccepts(t *testing.T, n *harness.Node) {
	t.Helper()
	before := digestTree(t, n.Dir)
	if strings.Contains(before, "ca.key") {
		t.Errorf("%s has a CA key:\n%s", n.Name, before)
	}
	harness.Output(t, n.Kubeadm("init", "phase", "certs", "all"))
	if out := harness.Output(t, n.Kubeadm("init", "phase", "kubeconfig", "all")); strings.Count(out, "External CA mode") != 5 {
		t.Errorf("kubeadm did not take five kubeconfigs:\n%s", out)
	}
	// Without a kubeconfig, kubeadm does not ask a cluster for its settings.
	if out := harness.Output(t, n.Kubeadm("certs", "check-expiration", "--kubeconfig", "/etc/kubernetes/none")); strings.Contains(out, "MISSING") {
		t.Errorf("kubeadm misses files:\n%s", out)
	}
	if after := digestTree(t, n.Dir); after != before {
		t.Errorf("kubeadm changed the tree of %s from\n%s\nto\n%s", n.Name, before, after)
	}
}

func digestTree(t *testing.T, dir string) (digest string) {
	t.Helper()
	harness.Check(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			digest += path + " " + pki.Fingerprint(harness.ReadFile(t, path)) + "\n"
		}
		return err
	}))
	return digest
}

func TestOneTokenAndOneCommandRestoreAnExpiredNode(t *testing.T) {
	t.Parallel()
	f := newFleet(t, harness.ClusterSpec{Nodes: []harness.NodeSpec{harness.Stacked("cp1")}})
	n := f.Node("cp1")
	f.server.Register(f.Cluster)
	f.enrol(n)
	f.Start()
	harness.Output(t, n.Kubectl("create", "configmap", "kept", "--from-literal", "from=before"))
	f.Stop()

	f.setLifetime("10s")
	harness.Output(t, f.once(n))
	harness.Eventually(t, "every certificate to expire", func() error {
		current, err := f.server.Client.ListCertificates(t.Context(), openapi.ListCertificatesParams{Cluster: f.Name, State: openapi.CertificateStateCurrent})
		if err == nil && len(current.Items) > 1 {
			err = fmt.Errorf("%d are valid besides super-admin's", len(current.Items)-1)
		}
		time.Sleep(time.Second)
		return err
	})
	f.setLifetime("90d")
	harness.Refused(t, harness.Command(t, "caserver", "check", n.Dir), "expired")
	harness.Refused(t, f.once(n, "--reload"), "caserver token create enroll")

	f.enrol(n, "--reload")
	f.check()
	n.Etcd.WaitReady()
	n.APIServer.WaitReady()
	if out := harness.Output(t, n.Kubectl("get", "configmap", "kept", "-o", "jsonpath={.data.from}")); out != "before" {
		t.Errorf("the restored cluster holds %q", out)
	}
}
