package service

import (
	"crypto/rand"
	"testing"
	"time"

	"caserver/openapi"
)

const bootstrap = "system:bootstrap:abcdef"

// kubeletRequest is a new CertificateSigningRequest for a node, as kube-signer passes it on.
func kubeletRequest(t *testing.T, username, node string, items ...string) openapi.SignRequest {
	return openapi.SignRequest{
		CSR:        csrFor(t, newKey(t), append(items, "O=system:nodes", "CN=system:node:"+node)...),
		Kubernetes: &openapi.KubernetesRequester{UID: rand.Text(), Username: username},
	}
}

func (c *cluster) relay(profile, username, node string, items ...string) (*openapi.SignResult, error) {
	return c.Sign(ctx, c.name, profile, kubeletRequest(c.t, username, node, items...))
}

func TestAKubernetesRequestIsSignedOnceAndRecordedWithItsRequester(t *testing.T) {
	c := onShared(t).kubernetes()
	signer := c.asRole(openapi.RoleKubeSigner)
	copies, request := []*cluster{signer, signer.viaPeer()}, kubeletRequest(t, bootstrap, "w1")
	request.TTL = "3650d"
	results, errs := together(8, func(i int) (*openapi.SignResult, error) { return copies[i%2].Sign(ctx, c.name, "kubelet", request) })
	for i, err := range errs {
		inOrder(t, "stored", c.inventory(openapi.ListCertificatesParams{}), must(results[i], err)(t).Serial)
	}
	record := must(c.GetCertificate(ctx, results[0].Serial))(t)
	equal(t, "on behalf of", record.OnBehalfOf, bootstrap)
	equal(t, "class", record.Class, openapi.ClassNodeClient)
	equal(t, "lifetime", record.NotAfter.Sub(record.NotBefore).Truncate(day), 90*day)
	mentions(t, c.audit("certificate.issue")[0].Detail, bootstrap)
}

func TestABootstrapTokenTakesNoNameThatIsInUse(t *testing.T) {
	c := onShared(t).kubernetes()
	signer := c.asRole(openapi.RoleKubeSigner)
	must(c.ImportNodes(ctx, c.name, openapi.NodeImport{Nodes: []openapi.ImportedNode{{Name: "adopted", Roles: worker}}}))(t)
	running := c.issue("kubelet", "w1")
	c.revoke(c.issue("kubelet", "w1"), "")
	c.issue("kubelet", "w2")
	for node, why := range map[string]string{"cp1": "control-plane", "adopted": "imported", "w1": "already holds", "W2": "already holds"} {
		refused(signer.relay("kubelet", bootstrap, node))(t, "requester_refused", why, "--allow-bootstrap")
	}
	c.revoke(running, "")
	must(signer.relay("kubelet", bootstrap, "w1"))(t)

	must(c.PutNodeAdmission(ctx, c.name, "cp1", openapi.NodeAdmission{AllowBootstrap: true}))(t)
	must(signer.relay("kubelet", bootstrap, "cp1"))(t)
	refused(signer.relay("kubelet", bootstrap, "cp1"))(t, "requester_refused")
}

func TestAnUnknownKubeletWaitsUnlessTheClusterLetsItJoin(t *testing.T) {
	c := onShared(t).kubernetes()
	signer := c.asRole(openapi.RoleKubeSigner)
	must(c.PutAdmission(ctx, c.name, openapi.AdmissionChange{JoinNames: &[]string{"pool-*", "kubernetes"}}))(t)
	equal(t, "status", must(signer.relay("kubelet", bootstrap, "pool-1"))(t).Status, openapi.SignStatusIssued)
	inOrder(t, "roles", must(signer.GetNode(ctx, c.name, "pool-1"))(t).Roles, worker...)
	refused(signer.relay("kubelet", bootstrap, "kubernetes"))(t, "name_taken")

	request := kubeletRequest(t, bootstrap, "stranger")
	waiting := must(signer.Sign(ctx, c.name, "kubelet", request))(t).Request
	equal(t, "on behalf of", waiting.OnBehalfOf, bootstrap)
	approved := must(c.ApproveRequest(ctx, c.name, waiting.ID))(t)
	equal(t, "serial", must(signer.Sign(ctx, c.name, "kubelet", request))(t).Serial, approved.Serial)
}

func TestAKubeletRenewsOnlyItsOwnNamesAndNotOnceRevoked(t *testing.T) {
	c := onShared(t).kubernetes()
	signer, self := c.asRole(openapi.RoleKubeSigner), "system:node:w1"
	must(signer.relay("kubelet-serving", self, "w1", "DNS=w1", "IP=192.0.2.21"))(t)
	refused(signer.relay("kubelet-serving", self, "w1", "IP=192.0.2.22"))(t, "name_not_allowed")
	refused(signer.relay("kubelet-serving", self, "w1", "DNS=k8s.example.com"))(t, "name_not_allowed")
	refused(signer.relay("kubelet-serving", bootstrap, "w2"))(t, "requester_refused")
	refused(signer.relay("kubelet-serving", "system:node:stranger", "stranger"))(t, "requester_refused", "Register")
	refused(signer.relay("kubelet", self, "w2"))(t, "requester_refused", "own name")
	refused(signer.relay("kubelet", self, "w1", "O=system:masters"))(t, "subject_not_allowed")

	renewWith := func(l *leaf) (*openapi.SignResult, error) {
		request := kubeletRequest(t, self, "w1")
		request.Kubernetes.CredentialID = "X509SHA256=" + fingerprint(l.Certificate)
		return signer.Sign(ctx, c.name, "kubelet", request)
	}
	stolen, good := c.issue("kubelet", "w1"), c.issue("kubelet", "w1")
	c.revoke(stolen, "")
	refused(renewWith(stolen))(t, "requester_refused", "revoked")
	must(renewWith(good))(t)

	must(c.RevokeNode(ctx, c.name, "w1", openapi.RevokeRequest{}))(t)
	refused(signer.relay("kubelet", self, "w1"))(t, "node_cut_off")
	refused(signer.relay("kubelet", bootstrap, "w1"))(t, "node_cut_off")
	succeed(t, c.DeleteNode(ctx, c.name, "w1", openapi.DeleteNodeParams{}))
	refused(signer.relay("kubelet", self, "w1"))(t, "requester_refused", "revoked")
}

func TestAKubeSignerTokenSignsUsersOnlyWhereSwitchedOnAndNothingElse(t *testing.T) {
	c := onShared(t).kubernetes()
	signer := c.asRole(openapi.RoleKubeSigner)
	user := func(items ...string) (*openapi.SignResult, error) {
		return signer.Sign(ctx, c.name, "user", openapi.SignRequest{CSR: csrFor(t, newKey(t), items...), Kubernetes: &openapi.KubernetesRequester{UID: rand.Text(), Username: "auditor"}})
	}
	refused(user("CN=auditor"))(t, "requester_refused", "--sign-users")
	must(c.PutAdmission(ctx, c.name, openapi.AdmissionChange{SignUsers: new(true)}))(t)
	must(user("CN=auditor"))(t)
	refused(user("CN=system:node:cp1"))(t, "subject_not_allowed")
	refused(user("CN=auditor", "O=system:masters"))(t, "subject_not_allowed")
	for _, profile := range []string{"node", "admin", "etcd-client"} {
		refused(signer.relay(profile, "system:node:cp1", "cp1"))(t, "forbidden")
	}
	refused(signer.ask("kubelet", "w1"))(t, "forbidden", "requester")
	refused(c.relay("kubelet", bootstrap, "w1"))(t, "forbidden", "requester")
}

func TestAKubeSignerTokenRenewsItselfAndLeaveToBootstrapLapses(t *testing.T) {
	c := onOwn(t).kubernetes()
	renewing, idle := c.asRole(openapi.RoleKubeSigner), c.asRole(openapi.RoleKubeSigner)
	must(c.PutNodeAdmission(ctx, c.name, "cp1", openapi.NodeAdmission{AllowBootstrap: true}))(t)
	c.service.Advance(time.Hour)
	refused(renewing.relay("kubelet", bootstrap, "cp1"))(t, "requester_refused")
	c.service.Advance(60 * day)
	must(renewing.RenewToken(ctx))(t)
	c.service.Advance(60 * day)
	must(renewing.relay("kubelet", bootstrap, "w1"))(t)
	refused(idle.RenewToken(ctx))(t, "unauthenticated", "expired")
}
