//go:build e2e

package revocation

import (
	"errors"
	"os/exec"
	"strings"
	"testing"

	"caserver/openapi"
	"caserver/test/e2e/harness"
)

const (
	crlFile    = "pki/etcd/crl.der"
	etcdClient = "pki/apiserver-etcd-client"
)

func TestEtcdRefusesOneRevokedAPIServerAndServesTheOthers(t *testing.T) {
	for _, version := range []string{"etcd-3.4", "etcd-3.7"} {
		t.Run(version, func(t *testing.T) {
			s := harness.StartServer(t)
			c := harness.NewCluster(t, harness.ClusterSpec{Etcd: version, CRL: crlFile, Nodes: []harness.NodeSpec{
				harness.EtcdOnly("etcd1"), harness.ControlPlane("cp1"), harness.ControlPlane("cp2"), harness.ControlPlane("cp3"),
			}})
			c.FillWithCurl(s)
			member, cp1, revoked, cp3 := c.Nodes[0], c.Nodes[1], c.Nodes[2], c.Nodes[3]
			installList := func() {
				harness.WriteFile(t, member.Path(crlFile), harness.Output(t, s.Curl("/v1/clusters/prod/cas/etcd/crl.der")))
			}
			verify := func(n *harness.Node) *exec.Cmd {
				return harness.Command(t, "openssl", "verify", "-x509_strict", "-crl_check", "-trusted", member.Path("pki/etcd/ca.crt"),
					"-CRLfile", s.Download("/v1/clusters/prod/cas/etcd/crl.pem"), n.Path(etcdClient+".crt"))
			}

			installList()
			member.Etcd.Start()
			harness.Output(t, put(t, member, revoked))
			harness.Output(t, verify(revoked))

			_, err := s.Client.Revoke(t.Context(), openapi.RevokeSelection{
				Certificate: string(harness.ReadFile(t, revoked.Path(etcdClient+".crt"))), Reason: "keyCompromise",
			})
			harness.Check(t, err)
			installList()

			harness.Refused(t, verify(revoked), "certificate revoked")
			for _, n := range []*harness.Node{cp1, cp3} {
				harness.Output(t, verify(n))
				harness.Output(t, put(t, member, n))
			}

			revoked.APIServer.Launch()
			harness.Eventually(t, "etcd to refuse the API server of cp2", func() error {
				if !strings.Contains(member.Etcd.Log(), "revoked") {
					return errors.New("its log names no revoked certificate")
				}
				return nil
			})
			harness.Start(cp1.APIServer, cp3.APIServer)
			harness.Output(t, cp1.Kubectl("--kubeconfig", cp1.Path("super-admin.conf"), "create", "namespace", "still-served"))
			harness.Output(t, cp3.Kubectl("--kubeconfig", cp3.Path("super-admin.conf"), "get", "namespace", "still-served"))
			// An API server without etcd accepts connections and never answers, so only its log tells.
			if serves(revoked) || !serves(cp1) {
				t.Errorf("cp2, which is revoked, serves: %t; cp1 serves: %t", serves(revoked), serves(cp1))
			}
			if member.EtcdHealth(revoked.Path(etcdClient)) == nil {
				t.Error("etcd answers the revoked certificate")
			}
		})
	}
}

func serves(n *harness.Node) bool { return strings.Contains(n.APIServer.Log(), "Serving securely") }

func put(t *testing.T, member, client *harness.Node) *exec.Cmd {
	return harness.Command(t, "etcdctl", "--endpoints", member.EtcdURL(), "--dial-timeout", "20s", "--command-timeout", "20s",
		"--cacert", client.Path("pki/etcd/ca.crt"), "--cert", client.Path(etcdClient+".crt"), "--key", client.Path(etcdClient+".key"),
		"put", "written-by", client.Name)
}
