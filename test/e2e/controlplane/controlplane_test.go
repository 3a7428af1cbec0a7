//go:build e2e

package controlplane

import (
	"crypto/tls"
	"path/filepath"
	"strings"
	"testing"

	"caserver/internal/pki"
	"caserver/test/e2e/harness"
)

func TestControlPlaneRunsOnCertificatesFromCurlAndOpenSSL(t *testing.T) {
	c := harness.NewCluster(t, harness.ClusterSpec{Nodes: []harness.NodeSpec{
		harness.Stacked("cp1"), harness.Stacked("cp2"), harness.EtcdOnly("etcd3"),
	}})
	server := harness.StartServer(t)
	c.FillWithCurl(server)
	user := signUser(t, server, "on-call@example.com")
	// A cluster depends on the service only to renew.
	server.Stop()
	c.Start()
	cp1, cp2 := c.Node("cp1"), c.Node("cp2")
	cp1.ControllerManager.Start()

	for from, to := range map[*harness.Node]*harness.Node{cp1: cp2, cp2: cp1} {
		harness.Output(t, from.Kubectl("create", "configmap", from.Name, "--from-literal", "via="+from.Name))
		if got := harness.Output(t, to.Kubectl("get", "configmap", from.Name, "-o", "jsonpath={.data.via}")); got != from.Name {
			t.Errorf("%s read %q of what %s wrote", to.Name, got, from.Name)
		}

		harness.Output(t, from.Kubectl("create", "serviceaccount", from.Name))
		token := strings.TrimSpace(harness.Output(t, from.Kubectl("create", "token", from.Name)))
		if got := whoAmI(t, to, nil, "Authorization", "Bearer "+token); !strings.Contains(got, "system:serviceaccount:default:"+from.Name) {
			t.Errorf("%s takes a token from %s as: %s", to.Name, from.Name, got)
		}
	}

	const etcdClient = "pki/apiserver-etcd-client.crt"
	if pki.SameKey(harness.ReadCertificate(t, cp1.Path(etcdClient)).PublicKey, harness.ReadCertificate(t, cp2.Path(etcdClient)).PublicKey) {
		t.Error("the API servers share an etcd-client key")
	}
	if err := cp1.EtcdHealth(cp1.Path("pki/apiserver-kubelet-client")); err == nil {
		t.Error("etcd accepts a client of the kubernetes CA")
	}

	for file, name := range map[string]string{
		"admin.conf": "kubernetes-admin", "kubelet.conf": "system:node:cp1", "scheduler.conf": "system:kube-scheduler",
	} {
		got := harness.Output(t, cp2.Kubectl("--kubeconfig", cp1.Path(file), "auth", "whoami", "-o", "jsonpath={.status.userInfo.username}"))
		if got != name {
			t.Errorf("%s logs in as %q, want %q", file, got, name)
		}
	}

	if got := whoAmI(t, cp1, []tls.Certificate{user}); !strings.Contains(got, `"on-call@example.com"`) {
		t.Errorf("a user certificate is taken as: %s", got)
	}

	proxy, err := tls.LoadX509KeyPair(cp1.Path("pki/front-proxy-client.crt"), cp1.Path("pki/front-proxy-client.key"))
	harness.Check(t, err)
	if got := whoAmI(t, cp2, []tls.Certificate{proxy}, "X-Remote-User", "proxied-user"); !strings.Contains(got, "proxied-user") {
		t.Errorf("the front proxy's user is taken as: %s", got)
	}
}

func signUser(t *testing.T, server *harness.Server, name string) tls.Certificate {
	t.Helper()
	keyFile := filepath.Join(t.TempDir(), "user.key")
	csr := harness.Run(t, "openssl", "req", "-new", "-newkey", "ed25519", "-nodes", "-subj", "/CN="+name, "-keyout", keyFile)
	certificate := harness.Output(t, server.Curl("/v1/clusters/prod/sign/user", "--oauth2-bearer", server.Token, "--data-raw", csr))
	pair, err := tls.X509KeyPair([]byte(certificate), harness.ReadFile(t, keyFile))
	harness.Check(t, err)
	return pair
}

func whoAmI(t *testing.T, n *harness.Node, certificates []tls.Certificate, headers ...string) string {
	t.Helper()
	roots, err := pki.ParsePool(harness.ReadFile(t, n.Path("pki/ca.crt")))
	harness.Check(t, err)
	reply, err := harness.Fetch(&tls.Config{RootCAs: roots, Certificates: certificates},
		"POST", n.APIURL()+"/apis/authentication.k8s.io/v1/selfsubjectreviews",
		`{"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}`, append(headers, "Content-Type", "application/json")...)
	harness.Check(t, err)
	return reply
}
