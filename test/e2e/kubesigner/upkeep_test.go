//go:build e2e

package kubesigner

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"

	core "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func twoCopies(c *cluster, first *signer) {
	second := c.newSigner("second kube-signer")
	second.Start()
	burst := func(prefix string, midway func()) {
		const size = 20
		requests := map[string]*request{}
		for i := range size {
			if i == size/2 {
				midway()
			}
			name := fmt.Sprint(prefix, i)
			c.register(name)
			requests[name] = c.submit(c.joiner, c.clientRequest(name))
		}
		for name, r := range requests {
			leaf, records := c.issued(r), c.inventory("kubelet", name)
			if len(records) != 1 || strings.TrimLeft(records[0].Serial, "0") != leaf.SerialNumber.Text(16) {
				c.t.Errorf("%s holds %x, and the inventory has %+v", name, leaf.SerialNumber, records)
			}
		}
	}
	burst("both-", func() {})
	burst("survivor-", first.Kill)
	metrics, err := second.get("/metrics")
	harness.Check(c.t, err)
	const issued = `caserver_kube_signer_requests_total{outcome="issued",signer="kubernetes.io/kube-apiserver-client-kubelet"} `
	if contains(metrics, issued) != nil || contains(metrics, issued+"0\n") == nil {
		c.t.Errorf("the second copy counts no certificate:\n%s", metrics)
	}
	first.Start()
}

func renewedCredentials(c *cluster, s *signer) {
	path := c.cp1.Path("kube-signer.conf")
	before := harness.ReadFile(c.t, path)
	_, err := c.server.Client.RevokeCertificate(c.t.Context(), c.inventory("kube-signer", "cp1")[0].Serial, openapi.RevokeRequest{})
	harness.Check(c.t, err)
	c.runAgent(c.cp1.Name, c.cp1.Dir, "", "--kube-signer", "--api-port", fmt.Sprint(c.APIPort))
	if bytes.Equal(before, harness.ReadFile(c.t, path)) {
		c.t.Fatal("the agent kept the revoked certificate")
	}
	harness.Eventually(c.t, "kube-signer to reconnect", func() error { return contains(s.Log(), "reconnecting") })
	c.join("after-renewal")

	token := c.server.CreateToken(openapi.TokenSpec{Role: openapi.RoleKubeSigner, Cluster: c.Name, TTL: "1h"})
	holder := c.server.ClientFor(token.Token)
	withToken := c.newSigner("kube-signer with a new token", "--token-file", harness.WriteFile(c.t, c.t.TempDir()+"/token", token.Token))
	withToken.Start()
	if identity, err := holder.GetIdentity(c.t.Context()); err != nil || !identity.ExpiresAt.After(token.ExpiresAt) {
		c.t.Errorf("the token that was to end at %v is now %+v (%v)", token.ExpiresAt, identity, err)
	}
}

func wrongSetups(c *cluster) {
	_, err := c.server.Client.PutCluster(c.t.Context(), "staging", openapi.ClusterSpec{Endpoint: "staging.example.com"})
	harness.Check(c.t, err)
	for want, spec := range map[string]openapi.TokenSpec{
		"create one with role kube-signer": {Role: openapi.RoleOperator, Cluster: c.Name},
		"leads to another cluster":         {Role: openapi.RoleKubeSigner, Cluster: "staging"},
	} {
		s := c.newSigner("misconfigured kube-signer", "--cluster", spec.Cluster)
		s.Env = c.server.ClientEnv(c.server.CreateToken(spec).Token)
		s.Launch()
		s.awaitProblem(c.t, want)
		s.Kill()
	}
	harness.Check(c.t, c.clusterInfoIsCurrent())
}

func serviceOutage(c *cluster, s *signer) {
	c.register("during-outage")
	r := c.clientRequest("during-outage")
	c.server.Stop()
	c.submit(c.joiner, r)
	s.awaitProblem(c.t, r.Name)
	if _, err := s.get("/healthz"); err != nil {
		c.t.Errorf("an outage of caserver would have kube-signer restarted: %v", err)
	}
	c.server.Start()
	c.issued(r)
	s.WaitReady()
}

func apiServerOutage(c *cluster, s *signer) {
	c.cp1.APIServer.Kill()
	s.awaitProblem(c.t, "kubernetes: ")
	c.cp1.APIServer.Start()
	// The controller manager is slower to come back than kube-signer, so the request is approved here.
	c.cp1.ControllerManager.Kill()
	c.register("after-outage")
	c.whoIs(c.joiner)
	c.issued(c.approve(c.submit(c.joiner, c.clientRequest("after-outage"))))
	s.WaitReady()
}

func (c *cluster) clusterInfoIsCurrent() error {
	var info core.ConfigMap
	harness.Check(c.t, c.admin.call(c.t.Context(), "GET", "/api/v1/namespaces/kube-public/configmaps/cluster-info", nil, &info))
	config, err := clientcmd.Load([]byte(info.Data["kubeconfig"]))
	harness.Check(c.t, err)
	if published := config.Clusters[""].CertificateAuthorityData; !bytes.Equal(published, c.bundle()) {
		return fmt.Errorf("cluster-info has:\n%s", published)
	}
	if info.Data["jws-kubeconfig-joiner"] == "" {
		return errors.New("cluster-info is not signed")
	}
	return nil
}

func clusterInfoFollowsRotation(c *cluster) {
	_, err := c.server.Client.StartRotation(c.t.Context(), c.Name, "kubernetes", openapi.RotationSpec{Manual: true})
	harness.Check(c.t, err)
	cas, err := pki.ParseCertificates(c.bundle())
	if err != nil || len(cas) != 2 {
		c.t.Fatalf("the bundle has %d CAs (%v)", len(cas), err)
	}
	harness.Eventually(c.t, "both CAs in cluster-info", c.clusterInfoIsCurrent)

	harness.Output(c.t, c.cp1.Kubeadm("init", "phase", "upload-config", "all"))
	for _, ca := range cas {
		harness.Check(c.t, c.discover(sha256.Sum256(ca.RawSubjectPublicKeyInfo)))
	}

	_, err = c.server.Client.AbortRotation(c.t.Context(), c.Name, "kubernetes")
	harness.Check(c.t, err)
	harness.Eventually(c.t, "one CA in cluster-info", c.clusterInfoIsCurrent)
	harness.Check(c.t, contains(fmt.Sprint(c.discover(sha256.Sum256(cas[1].RawSubjectPublicKeyInfo))), "pinned"))
}

const joinConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery:
  bootstrapToken: {apiServerEndpoint: %q, token: %s, caCertHashes: ["sha256:%x"]}
nodeRegistration: {name: cp1, criSocket: "unix:///etc/kubernetes/no-runtime.sock"}
controlPlane: {localAPIEndpoint: {advertiseAddress: %s}}
`

// discover runs a phase of kubeadm join that finds the cluster by token and hash, and changes nothing but files.
func (c *cluster) discover(pin [sha256.Size]byte) error {
	join := c.cp1.Kubeadm("join", "phase", "control-plane-prepare", "certs")
	config := join.Args[len(join.Args)-1]
	harness.WriteFile(c.t, config, fmt.Sprintf(joinConfig, c.Endpoint, joinToken, pin, c.cp1.KubeadmConfig().Advertise))
	_, err := harness.Try(join)
	return err
}
