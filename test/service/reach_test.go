package service

import (
	"slices"
	"testing"

	"caserver/openapi"
)

func TestOneCAKeyServesOneCluster(t *testing.T) {
	production, cas := onShared(t), newKubeadm(t)
	must(production.ImportCluster(ctx, production.name, cas.request(t)))(t)
	staging := production.another()
	refused(staging.ImportCluster(ctx, staging.name, cas.request(t)))(t, "ca_invalid", production.name)
	pair := cas["etcd"].pair(t)
	refused(staging.generic().PutCA(ctx, staging.name, "etcd", openapi.CASpec{Certificate: pair.Certificate, Key: pair.Key}))(t, "ca_invalid", production.name)

	racing, both := newKubeadm(t), []*cluster{production.another(), production.another().viaPeer()}
	_, errs := together(2, func(i int) (*openapi.ImportResult, error) {
		return both[i].ImportCluster(ctx, both[i].name, racing.request(t))
	})
	equal(t, "imports that succeeded together", len(slices.DeleteFunc(errs, func(err error) bool { return err != nil })), 1)
}

func TestAnOperatorCannotBanAnotherClustersKey(t *testing.T) {
	production := onShared(t).kubernetes()
	victim := production.issue("kubelet", "w1")
	staging, cas := production.another(), newKubeadm(t)
	must(staging.ImportCluster(ctx, staging.name, cas.request(t)))(t)
	operator := staging.asRole(openapi.RoleOperator)
	refused(operator.Revoke(ctx, openapi.RevokeSelection{Key: victim.pem(), Reason: "keyCompromise"}))(t, "not_found")

	// Staging's CA key is outside the service too, and vouches for the victim's public key.
	template := cas.kubelet(t, "w1").Certificate
	template.PublicKey = victim.PublicKey
	planted := cas["kubernetes"].certify(t, template, victim.PublicKey)
	must(staging.ImportNodes(ctx, staging.name, openapi.NodeImport{Nodes: []openapi.ImportedNode{holding("w1", planted)}}))(t)
	inOrder(t, "revoked", operator.revoke(planted, "keyCompromise").Revoked, planted.serial)
	inOrder(t, "revoked in production", production.revoked())
	production.issueWith(victim.key, "kubelet", openapi.SignRequest{Node: "w1"})
}

func TestAJoinTakesOnlyWhatItsGroupNames(t *testing.T) {
	c := onShared(t).kubernetes()
	group := func(names ...string) *cluster {
		return c.as(c.token(openapi.TokenSpec{Role: openapi.RoleEnroll, Roles: worker, Names: names, IPRanges: []string{"198.51.100.0/24"}}))
	}
	workers := group("*.workers.example.com")
	joined := c.showing(workers.issue("node", "cp2.workers.example.com", "IP=198.51.100.1"))
	want := []string{"198.51.100.1", "cp2.workers.example.com"}
	inOrder(t, "names", joined.issue("kubelet-serving", "").names(), want...)
	c.addNode("cp2.workers.example.com", []string{openapi.Worker, "broker"}, "198.51.100.1")
	inOrder(t, "names after an edit", joined.issue("kubelet-serving", "").names(), want...)

	for reason, result := range map[string]*openapi.SignResult{
		"every machine": must(group("*").ask("node", "localhost"))(t),
		"address":       must(workers.ask("node", "a.workers.example.com", "IP=198.51.100.2", "IP=198.51.100.3"))(t),
		"name":          must(workers.ask("node", "b.workers.example.com", "DNS=c.workers.example.com"))(t),
	} {
		equal(t, "status", result.Status, openapi.SignStatusPending)
		mentions(t, result.Request.Reason, reason)
	}
}

func TestAWorkerHoldsUpNoRestartOfAnotherRole(t *testing.T) {
	c := onShared(t).kubernetes()
	w1, cp1 := c.asNode("w1"), c.asNode("cp1")
	for _, service := range []string{"etcd", "apiserver", "controller-manager", "scheduler"} {
		refused(w1.PostLease(ctx, c.name, "w1", openapi.LeaseRequest{Service: service}))(t, "role_not_allowed")
	}
	for node, client := range map[string]*cluster{"w1": w1, "cp1": cp1} {
		equal(t, "granted", must(client.PostLease(ctx, c.name, node, openapi.LeaseRequest{Service: "haproxy"}))(t).Granted, true)
	}
	equal(t, "the holder for another worker", must(c.asNode("w2").PostLease(ctx, c.name, "w2", openapi.LeaseRequest{Service: "haproxy"}))(t).Holder, "w1")
}

func TestAKubeletGetsNothingThatPassesForTheAPIServer(t *testing.T) {
	c := onShared(t).kubernetes()
	must(c.PutCluster(ctx, c.name, openapi.ClusterSpec{Endpoint: "192.0.2.10:6443"}))(t)
	signer := c.as(c.token(openapi.TokenSpec{Role: openapi.RoleSigner, Profiles: []string{"kubelet-serving"}}))
	for _, result := range []*openapi.SignResult{
		must(c.showing(c.issue("kubelet", "cp1")).ask("kubelet-serving", ""))(t),
		must(c.asRole(openapi.RoleKubeSigner).relay("kubelet-serving", "system:node:cp1", "cp1"))(t),
		must(signer.ask("kubelet-serving", "cp1"))(t),
	} {
		equal(t, "status", result.Status, openapi.SignStatusPending)
		mentions(t, result.Request.Reason, "192.0.2.10", "API server")
	}
	// The node's identity gets the API server's own certificate anyway.
	c.asNode("cp1").issue("kubelet-serving", "")
	signer.issue("kubelet-serving", "w1")
}

func TestTheCAThatClientsTrustSignsOnlyForTheService(t *testing.T) {
	system := onOwn(t).named("system")
	_, err := system.PutProfile(ctx, system.name, "any", openapi.ProfileSpec{CA: "serving", Usages: serverOnly, Allow: openapi.Allow{DNSNames: []string{"*.example.com"}}})
	if err == nil {
		refused(system.ask("any", "", "CN=bank.example.com"))(t, "forbidden", "only for the service")
	}
	for _, p := range must(system.ListProfiles(ctx, system.name))(t).Items {
		refused(system.ask(p.Name, "", "CN=localhost"))(t, "forbidden", "only for the service")
	}
}

func TestABootstrapTokenTakesNoWorkerThatHasEnrolledOrIsBlocked(t *testing.T) {
	c := onShared(t).kubernetes()
	signer := c.asRole(openapi.RoleKubeSigner)
	c.asNode("w1")
	refused(signer.relay("kubelet", bootstrap, "w1"))(t, "requester_refused", "has enrolled")
	must(c.PutNodeAdmission(ctx, c.name, "w2", openapi.NodeAdmission{Renewal: openapi.RenewalBlocked}))(t)
	refused(signer.relay("kubelet", bootstrap, "w2"))(t, "renewal_blocked")
}

func TestKubeadmsOldCertificateDoesNotComeBackWithAReadmittedNode(t *testing.T) {
	c, cas := onShared(t), newKubeadm(t)
	must(c.ImportCluster(ctx, c.name, cas.request(t, openapi.ImportedNode{Name: "w1", Roles: worker}, openapi.ImportedNode{Name: "w2", Roles: worker})))(t)
	signer := c.asRole(openapi.RoleKubeSigner)
	renew := func(node, credentialID string) (*openapi.SignResult, error) {
		request := kubeletRequest(t, "system:node:"+node, node)
		request.Kubernetes.CredentialID = credentialID
		return signer.Sign(ctx, c.name, "kubelet", request)
	}
	must(c.RevokeNode(ctx, c.name, "w1", openapi.RevokeRequest{}))(t)
	must(c.ReadmitNode(ctx, c.name, "w1"))(t)
	old := "X509SHA256=" + fingerprint(cas.kubelet(t, "w1").Certificate)
	refused(renew("w1", old))(t, "requester_refused", "not on record")
	refused(renew("w1", ""))(t, "requester_refused", "not on record")

	honest := c.issue("kubelet", "w1")
	refused(renew("w1", old))(t, "requester_refused", "not on record")
	equal(t, "with no word of which it showed", must(renew("w1", ""))(t).Status, openapi.SignStatusPending)
	equal(t, "with the new one", must(renew("w1", "X509SHA256="+fingerprint(honest.Certificate)))(t).Status, openapi.SignStatusIssued)
	equal(t, "a node that was never revoked", must(renew("w2", ""))(t).Status, openapi.SignStatusIssued)
}
