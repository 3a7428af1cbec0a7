package service

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"testing"
	"time"

	"caserver/openapi"
)

// kubeadm is the CAs of a cluster that was made elsewhere, by name.
type kubeadm map[string]*leaf

func newKubeadm(t *testing.T) kubeadm {
	cas := kubeadm{}
	for _, name := range []string{"kubernetes", "etcd", "front-proxy"} {
		cas[name] = outsider(t, authority(name), nil)
	}
	return cas
}

func (k kubeadm) request(t *testing.T, nodes ...openapi.ImportedNode) openapi.ClusterImport {
	request := openapi.ClusterImport{
		Cluster: openapi.ClusterSpec{Endpoint: "k8s.example.com:6443"}, CAs: map[string]openapi.KeyPair{},
		ServiceAccountKey: keyPEM(t, newKey(t)), Nodes: nodes,
	}
	for name, ca := range k {
		request.CAs[name] = ca.pair(t)
	}
	return request
}

func (k kubeadm) kubelet(t *testing.T, node string) *leaf {
	subject := pkix.Name{CommonName: "system:node:" + node, Organization: []string{"system:nodes"}}
	return outsider(t, &x509.Certificate{Subject: subject, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}, k["kubernetes"])
}

func holding(name string, kubelet *leaf) openapi.ImportedNode {
	return openapi.ImportedNode{Name: name, Roles: worker, Certificates: map[string]string{"kubelet": kubelet.pem()}}
}

func TestAnImportedClusterKeepsItsKeysAndCertificates(t *testing.T) {
	c, cas := onShared(t), newKubeadm(t)
	old := cas.kubelet(t, "w1")
	request := cas.request(t, holding("w1", old), openapi.ImportedNode{Name: "cp1", Roles: member})
	result := must(c.ImportCluster(ctx, c.name, request))(t)
	equal(t, "nodes and certificates", [2]int{result.Nodes, result.Certificates}, [2]int{2, 1})
	refused(c.ImportCluster(ctx, c.name, request))(t, "conflict", "exists")

	equal(t, "sa.key", string(must(c.GetServiceAccountKey(ctx, c.name))(t)), request.ServiceAccountKey)
	equal(t, "bundle", string(must(c.GetBundle(ctx, c.name, "etcd"))(t)), cas["etcd"].pem())
	equal(t, "imported", c.record(old).Imported, true)
	equal(t, "its expiry", c.scrape().expiry("kubelet", "w1"), old.NotAfter)
	refused(c.showing(old).GetIdentity(ctx))(t, "unauthenticated")
	refused(c.askWith(old.key, "kubelet", "cp1"))(t, "key_in_use")
	equal(t, "a new leaf verifies under the old CA", c.trusts(c.issueWith(old.key, "kubelet", openapi.SignRequest{Node: "w1"}), cas["kubernetes"].Certificate), true)
	equal(t, "state", c.record(old).State, openapi.CertificateStateSuperseded)

	// These CAs lack cRLSign, which a renewal gives them.
	c.revoke(old, "")
	inOrder(t, "listed", listed(c.crl("kubernetes")), old.serial)
	refused(c.StartRotation(ctx, c.name, "kubernetes", openapi.RotationSpec{}))(t, "rotation_blocked", "import-nodes")
	more := openapi.NodeImport{Nodes: []openapi.ImportedNode{holding("w1", old), {Name: "cp1", IPs: []string{"192.0.2.10"}, Roles: []string{}}}}
	equal(t, "certificates added again", must(c.ImportNodes(ctx, c.name, more))(t).Certificates, 0)
	inOrder(t, "roles kept", must(c.GetNode(ctx, c.name, "cp1"))(t).Roles, member...)
	refused(c.StartRotation(ctx, c.name, "kubernetes", openapi.RotationSpec{}))(t, "rotation_blocked", `"cp1"`, "may still sign")
	succeed(t, c.PostReport(ctx, c.name, "cp1", openapi.Report{}))
	c.rotate("kubernetes", openapi.RotationSpec{Mode: openapi.RotationModeRenew})
	c.force("kubernetes")
	succeed(t, c.crl("kubernetes").CheckSignatureFrom(c.bundle("kubernetes")[0]))
	inOrder(t, "listed after the renewal", listed(c.crl("kubernetes")), old.serial)
}

func TestAnImportedNodeBlocksARotationUntilItShowsANewCertificate(t *testing.T) {
	c := onShared(t)
	request := newKubeadm(t).request(t, openapi.ImportedNode{Name: "w1", Roles: worker})
	request.NodesComplete = true
	must(c.ImportCluster(ctx, c.name, request))(t)
	c.rotate("kubernetes", openapi.RotationSpec{})
	succeed(t, c.PostReport(ctx, c.name, "w1", openapi.Report{Trusts: each(c.bundle("kubernetes"), fingerprint)}))
	c.advance("kubernetes")
	c.blockedBy("kubernetes", "w1")
	c.boot("w1")
	c.advance("kubernetes")
}

func TestAFaultyImportLeavesNothing(t *testing.T) {
	c, cas := onShared(t), newKubeadm(t)
	expired, notCA := authority("etcd"), authority("etcd")
	expired.NotBefore, expired.NotAfter = time.Now().Add(-2*day), time.Now().Add(-day)
	notCA.IsCA = false
	for word, etcd := range map[string]openapi.KeyPair{
		"does not match": {Certificate: cas["etcd"].pem(), Key: keyPEM(t, newKey(t))},
		"expired":        outsider(t, expired, nil).pair(t),
		"CA:TRUE":        outsider(t, notCA, nil).pair(t),
		"same key":       cas["kubernetes"].pair(t),
	} {
		request := cas.request(t)
		request.CAs["etcd"] = etcd
		refused(c.ImportCluster(ctx, c.name, request))(t, "ca_invalid", "etcd", word)
	}
	w1 := holding("w1", cas.kubelet(t, "w1"))
	refused(c.ImportCluster(ctx, c.name, cas.request(t, w1, holding("w2", newKubeadm(t).kubelet(t, "w2")))))(t, "invalid", "w2")
	refused(c.ImportCluster(ctx, c.name, cas.request(t, w1, openapi.ImportedNode{Name: "w2", DNSNames: []string{"w1"}})))(t, "name_taken", "w2")
	refused(c.GetBundle(ctx, c.name, "etcd"))(t, "not_found")
	equal(t, "certificates", must(c.ImportCluster(ctx, c.name, cas.request(t, w1)))(t).Certificates, 1)
}

func TestAnImportSaysWhenASerialIsAnotherCertificates(t *testing.T) {
	c, cas := onShared(t), newKubeadm(t)
	first := cas.kubelet(t, "w1")
	second := outsider(t, &x509.Certificate{SerialNumber: first.SerialNumber}, cas["kubernetes"])
	result := must(c.ImportCluster(ctx, c.name, cas.request(t, holding("w1", first), holding("w1", first), holding("w2", second))))(t)
	equal(t, "certificates and warnings", [2]int{result.Certificates, len(result.Warnings)}, [2]int{1, 1})
	mentions(t, fmt.Sprint(result.Warnings), "w2", first.serial)
}
