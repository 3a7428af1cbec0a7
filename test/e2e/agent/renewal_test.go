//go:build e2e

package agent_test

import (
	"fmt"
	"testing"
	"time"

	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func TestTheClusterRunsThroughThreeRenewals(t *testing.T) {
	t.Parallel()
	f := newFleet(t, harness.ClusterSpec{CRL: "pki/etcd/crl.der", Nodes: []harness.NodeSpec{
		harness.Stacked("cp1"), harness.Stacked("cp2"), harness.Stacked("cp3"), harness.EtcdOnly("etcd4"), harness.Worker("worker1"),
	}})
	f.server.Register(f.Cluster)
	f.enrolAll()
	f.check()
	f.Start()
	first, member, worker := f.Node("cp1"), f.Node("etcd4"), f.Node("worker1")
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
	harness.Within(t, rotationTimeout, "three renewals of everything", func() (err error) {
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
