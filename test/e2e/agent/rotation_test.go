//go:build e2e

package agent_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func TestEveryCAAndTheServiceAccountKeyRotateWithNoFailedWrite(t *testing.T) {
	t.Parallel()
	f := newFleet(t, harness.ClusterSpec{CRL: "pki/etcd/crl.der", Nodes: []harness.NodeSpec{
		harness.Stacked("cp1"), harness.Stacked("cp2"), harness.EtcdOnly("etcd3"), harness.Worker("worker1"),
	}})
	first, second, worker := f.Node("cp1"), f.Node("cp2"), f.Node("worker1")
	f.server.Register(f.Cluster)
	f.enrolAll()
	f.Start()
	first.ControllerManager.Start()
	kubelet := f.startKubelet(worker)
	f.startAgents()

	old, err := harness.KubeconfigTLS(first.Path("admin.conf"))
	harness.Check(t, err)
	oldEtcdClient := t.TempDir() + "/client"
	for _, extension := range []string{".crt", ".key"} {
		harness.WriteFile(t, oldEtcdClient+extension, harness.ReadFile(t, first.Path("pki/apiserver-etcd-client"+extension)))
	}
	harness.Output(t, first.Kubectl("create", "serviceaccount", "robot"))
	oldToken, oldKey := harness.Output(t, first.Kubectl("create", "token", "robot")), harness.ReadFile(t, first.Path("pki/sa.key"))

	writer := f.StartWriter(first.Path("admin.conf"))
	began := time.Now()
	for _, ca := range []string{"etcd", "kubernetes", "front-proxy"} {
		f.cli("ca", "rotate", ca)
		if rotation := f.rotation(ca); rotation.Phase != openapi.PhaseDone {
			t.Fatalf("the rotation of %s ended in phase %s", ca, rotation.Phase)
		}
	}
	f.cli("service-account", "rotate")
	t.Logf("all four rotations took %s", time.Since(began).Round(time.Second))
	writer.StopAndCheck()
	f.check()

	// Trust is read at start: once to add the new CA and once to drop the old.
	wantStarts(t, 3, first.Etcd, second.Etcd, f.Node("etcd3").Etcd)
	// Twice for etcd, once for kubernetes, never for front-proxy, and twice for the service-account key.
	wantStarts(t, 1+2+1+0+2, first.APIServer, second.APIServer)
	if string(oldKey) == string(harness.ReadFile(t, first.Path("pki/sa.key"))) {
		t.Error("sa.key is unchanged")
	}
	newToken := harness.Output(t, first.Kubectl("create", "token", "robot"))
	for _, n := range []*harness.Node{first, second} {
		onlyOldCA := &tls.Config{RootCAs: old.RootCAs}
		for _, token := range []string{oldToken, newToken} {
			if _, err := harness.Fetch(onlyOldCA, "GET", n.APIURL()+"/api", "", "Authorization", "Bearer "+strings.TrimSpace(token)); err != nil {
				t.Errorf("a pod that knows only the old CA cannot use %s: %v", n.Name, err)
			}
		}
		wantUnauthorized(t, old, n)
		if n.EtcdHealth(oldEtcdClient) == nil {
			t.Errorf("etcd on %s still accepts the retired CA", n.Name)
		}
	}

	ca := harness.ReadCertificate(t, worker.Path("pki/ca.crt"))
	if !pki.SignedBy(harness.ReadCertificate(t, kubelet.CurrentCertificate), ca) {
		t.Error("the kubelet's own certificate is not from the new CA")
	}
	kubelet.WaitReady()
	harness.Output(t, first.Kubectl("--kubeconfig", worker.Path("kubelet.conf"), "auth", "whoami"))
	harness.Eventually(t, "the controller manager to hand the new CA to pods", func() error {
		published, err := harness.Try(first.Kubectl("get", "configmap", "kube-root-ca.crt", "-o", `jsonpath={.data.ca\.crt}`))
		if err == nil && published != string(pki.EncodeCertificates(ca.Raw)) {
			err = fmt.Errorf("it publishes\n%s", published)
		}
		return err
	})
}

func wantUnauthorized(t *testing.T, client *tls.Config, n *harness.Node) {
	t.Helper()
	_, err := harness.Fetch(client, "GET", n.APIURL()+"/api", "")
	if status, ok := errors.AsType[*harness.StatusError](err); !ok || status.Status != http.StatusUnauthorized {
		t.Errorf("%s: want 401, got: %v", n.Name, err)
	}
}
