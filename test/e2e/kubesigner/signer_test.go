//go:build e2e

package kubesigner

import (
	"crypto/x509"
	"fmt"
	"os"
	"slices"
	"testing"

	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

// The steps share one control plane, which takes longer to start than most of them take to run.
func TestKubeSigner(t *testing.T) {
	c := startCluster(t)
	first := c.newSigner("kube-signer", "--sync-interval", "300ms")
	first.Launch()
	c.startControllerManager("csrapproving,bootstrapsigner")
	first.WaitReady()
	step := func(name string, test func(*cluster)) { t.Run(name, func(t *testing.T) { test(c.in(t)) }) }

	// While the kubelet's first certificate ages, the steps that disturb nothing run.
	kubelet, firstCertificate := bootstrapKubelet(c)
	step("own serving names are approved and issued", servingOwnNames)
	step("foreign serving names are not approved", servingForeignNames)
	step("only approved client requests are signed", unapprovedRequests)
	step("a bootstrap token cannot take over a node", takeovers)
	step("a node renews only itself and only in good standing", renewals)
	step("an unknown node waits for an operator or a rule", unknownNodes)
	step("users are signed only when switched on", users)
	step("the shipped RBAC allows no more than is needed", leastPrivilege)
	step("a real kubelet rotates its certificate", func(c *cluster) { kubeletRotates(c, kubelet, firstCertificate) })

	step("two copies sign each request once", func(c *cluster) { twoCopies(c, first) })
	step("renewed credentials are picked up", func(c *cluster) { renewedCredentials(c, first) })
	step("a wrong token or cluster is named", wrongSetups)
	step("an outage of caserver is ridden out", func(c *cluster) { serviceOutage(c, first) })
	step("cluster-info follows a rotation", clusterInfoFollowsRotation)
	step("an outage of the API server is ridden out", func(c *cluster) { apiServerOutage(c, first) })
	if code := first.Stop(); code != 0 {
		t.Errorf("kube-signer left with code %d on SIGTERM", code)
	}
}

// bootstrapKubelet starts a real kubelet that has only a token. It rotates at 70 to 90% of its certificate's
// lifetime, so 30 s leave it at least three to do so.
func bootstrapKubelet(c *cluster) (*harness.Kubelet, *x509.Certificate) {
	w1 := c.Node("w1")
	harness.WriteFile(c.t, w1.Path("pki/ca.crt"), c.bundle())
	c.setProfile("kubelet", openapi.ProfileSpec{TTL: "30s"})
	kubelet := w1.NewBootstrappingKubelet(joinToken)
	kubelet.Start()
	certificate := nextCertificate(c, kubelet, nil)
	harness.Check(c.t, c.server.Client.DeleteProfile(c.t.Context(), c.Name, "kubelet"))
	return kubelet, certificate
}

// nextCertificate waits until the kubelet holds another certificate than previous.
func nextCertificate(c *cluster, kubelet *harness.Kubelet, previous *x509.Certificate) (leaf *x509.Certificate) {
	harness.Eventually(c.t, "the kubelet's certificate", func() error {
		data, err := os.ReadFile(kubelet.CurrentCertificate)
		if err != nil {
			return err
		}
		chain, err := pki.ParseCertificates(data)
		if err != nil {
			return err
		}
		if leaf = chain[0]; leaf.Equal(previous) {
			return fmt.Errorf("it still has the one that ends at %v", leaf.NotAfter)
		}
		return nil
	})
	return leaf
}

func kubeletRotates(c *cluster, kubelet *harness.Kubelet, first *x509.Certificate) {
	if second := nextCertificate(c, kubelet, first); pki.SameKey(first.PublicKey, second.PublicKey) {
		c.t.Error("the new certificate has the old key")
	}
	current := harness.ReadFile(c.t, kubelet.CurrentCertificate)
	if who := c.whoIs(c.userWith(current, current)); who.Username != "system:node:w1" || !slices.Contains(who.Groups, "system:nodes") {
		c.t.Errorf("the API server takes the kubelet for %+v", who)
	}
	var history []string
	for _, record := range c.inventory("kubelet", "w1") {
		history = append(history, fmt.Sprintf("%s for %s", record.Class, record.OnBehalfOf))
	}
	if want := []string{"selfnodeclient for system:node:w1", "nodeclient for system:bootstrap:joiner"}; !slices.Equal(history, want) {
		c.t.Errorf("the inventory has %q, want %q", history, want)
	}
	kubelet.Kill()
}
