package service

import (
	"crypto/x509"
	"net/http"
	"strings"
	"testing"
	"time"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

func TestAWorkerObtainsOnlyItsOwn(t *testing.T) {
	c := onShared(t).kubernetes()
	for _, w1 := range []*cluster{c.as(c.enrolment("w1")), c.asNode("w1"), c.showing(c.issue("kubelet", "w1"))} {
		refused(w1.ask("kubelet", "w2"))(t, "forbidden", "w1")
		refused(w1.ask("apiserver", "cp1"))(t, "forbidden")
		refused(w1.ask("kubelet", "", "CN=system:node:w2"))(t, "subject_not_allowed")
		refused(w1.ask("kubelet", "", "O=system:masters"))(t, "subject_not_allowed")
		for _, name := range []string{"DNS=w2", "IP=192.0.2.22", "DNS=k8s.example.com", "DNS=kubernetes.default.svc", "IP=10.96.0.1"} {
			refused(w1.ask("kubelet-serving", "", name))(t, "name_not_allowed")
		}
		for _, p := range must(c.ListProfiles(ctx, c.name))(t).Items {
			if p.Name == "node" || strings.HasPrefix(p.Name, "kubelet") {
				continue
			}
			if _, err := w1.ask(p.Name, ""); client.Code(err) != "forbidden" {
				refused(err)(t, "role_not_allowed")
			}
		}
		refused(w1.Sign(ctx, c.name, "kubelet", openapi.SignRequest{CSR: csrFor(t, newKey(t)), Holder: "w2"}))(t, "invalid", "holder")
		refused(w1.GetServiceAccountKey(ctx, c.name))(t, "forbidden")
		refused(w1.PutNode(ctx, c.name, "w1", openapi.NodeSpec{Roles: member}))(t, "forbidden")
		sameSet(t, "names", w1.issue("kubelet-serving", "").names(), "w1", "192.0.2.21")
	}
}

func TestOnlyANodeOrKubeletCertificateIsACredential(t *testing.T) {
	c := onShared(t).kubernetes()
	for _, profile := range []string{"admin", "super-admin", "kubelet-serving", "etcd-peer"} {
		refused(c.showing(c.issue(profile, "cp1")).ask("admin", "cp1"))(t, "unauthenticated", "not a credential")
	}
	refused(c.showing(c.issue("kubelet", "cp1")).ask("node", ""))(t, "forbidden")
	refused(c.asNode("cp1").ask("super-admin", ""))(t, "forbidden", "token")
	equal(t, "lifetime of super-admin", time.Until(c.as(c.enrolment("cp1")).issue("super-admin", "").NotAfter).Round(time.Hour), day)
}

func TestALookalikeSignedWithTheCAKeyIsNoCredential(t *testing.T) {
	c, cas := onShared(t), newKubeadm(t)
	must(c.ImportCluster(ctx, c.name, cas.request(t, openapi.ImportedNode{Name: "w1", Roles: worker})))(t)
	genuine := c.issue("kubelet", "w1")
	must(c.showing(genuine).GetIdentity(ctx))(t)

	sameSerial := &x509.Certificate{SerialNumber: genuine.SerialNumber, RawSubject: genuine.RawSubject, ExtKeyUsage: genuine.ExtKeyUsage}
	for _, lookalike := range []*leaf{cas.kubelet(t, "w1"), outsider(t, sameSerial, cas["kubernetes"])} {
		equal(t, "the API server would accept it", c.trusts(lookalike, c.bundle("kubernetes")...), true)
		refused(c.showing(lookalike).ask("kubelet", "w1"))(t, "unauthenticated", "not a credential")
	}
	refused(c.as(&openapi.Token{Token: pki.Fingerprint(genuine.Raw)}).ask("kubelet", "w1"))(t, "unauthenticated")
}

func TestRevokingACredentialBindsTheOtherReplicaAtTheNextRequest(t *testing.T) {
	c := onShared(t).kubernetes()
	for _, next := range []func(*cluster) error{
		func(holder *cluster) error { _, err := holder.ask("kubelet", "w1"); return err },
		func(holder *cluster) error { _, err := holder.GetIdentity(ctx); return err },
		func(holder *cluster) error { _, err := holder.send("POST ~/sign/kubelet", "{", sendJSON); return err },
	} {
		token, certificate := c.token(openapi.TokenSpec{Role: openapi.RoleOperator}), c.issue("node", "w1")
		holders := []*cluster{c.as(token).viaPeer(), c.showing(certificate).viaPeer()}
		for _, holder := range holders {
			holder.issue("kubelet", "w1")
		}
		must(c.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{}))(t)
		c.revoke(certificate, "")
		for _, holder := range holders {
			refused(next(holder))(t, "unauthenticated", "revoked")
		}
	}
}

func TestTokensAreShownOnceAndScoped(t *testing.T) {
	c := onShared(t).kubernetes()
	token := c.token(openapi.TokenSpec{Role: openapi.RoleSigner, Profiles: []string{"user"}, Description: "the login portal"})
	signer := c.as(token)
	signer.issue("user", "", "CN=auditor")
	refused(signer.ask("admin", "cp1"))(t, "forbidden", "user")

	operator := c.asRole(openapi.RoleOperator)
	enrolment := operator.enrolment("w1")
	equal(t, "lifetime", enrolment.ExpiresAt.Sub(enrolment.CreatedAt), time.Hour)
	equal(t, "trust hash", enrolment.TrustSHA256, pki.Fingerprint(c.named("system").bundle("serving")[0].Raw))
	mentions(t, enrolment.Snippet, enrolment.Token, enrolment.TrustSHA256, c.service.URL)
	inOrder(t, "an operator's tokens", each(must(operator.ListTokens(ctx, openapi.ListTokensParams{}))(t).Items, func(t openapi.Token) string { return t.ID + t.Token }), enrolment.ID)
	refused(operator.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{}))(t, "not_found")
	for _, role := range []openapi.Role{openapi.RoleAdmin, openapi.RoleOperator, openapi.RoleViewer, openapi.RoleKubeSigner} {
		refused(operator.CreateToken(ctx, openapi.TokenSpec{Role: role}))(t, "forbidden")
	}
	for _, spec := range []openapi.TokenSpec{
		{}, {Role: openapi.RoleNode, Cluster: c.name}, {Role: openapi.RoleOperator}, {Role: openapi.RoleAdmin, Cluster: c.name},
		{Role: openapi.RoleOperator, Cluster: "system"}, {Role: openapi.RoleSigner, Cluster: c.name},
		{Role: openapi.RoleSigner, Cluster: c.name, Profiles: []string{"node"}}, {Role: openapi.RoleViewer, Cluster: c.name, Node: "w1"},
		{Role: openapi.RoleEnroll, Cluster: c.name}, {Role: openapi.RoleEnroll, Cluster: c.name, Node: "w1", Roles: worker},
		{Role: openapi.RoleEnroll, Cluster: c.name, Node: "w1", URL: "http://ca.example.com"},
	} {
		refused(c.CreateToken(ctx, spec))(t, "invalid")
	}
}

func TestTokensEndWithTheirCluster(t *testing.T) {
	c := onShared(t).generic()
	operator := c.asRole(openapi.RoleOperator).viaPeer()
	operator.host("a", "")
	succeed(t, c.DeleteCluster(ctx, c.name, openapi.DeleteClusterParams{Confirm: c.name}))
	c.generic().viaPeer().host("a", "")
	refused(operator.ask("db", "", "CN=a.db.example.com"))(t, "unauthenticated")
}

func TestFailedAuthenticationIsLimitedWithoutHarmToOthersAtThatAddress(t *testing.T) {
	c := onOwn(t).generic()
	c.addNode("broker", nil)
	guesser := c.as(&openapi.Token{Token: "cas_aaaaaaaaaaaa_aaaaaaaaaaaaaaaaaaaaaaaaaa"})
	r, _ := guesser.send("GET /v1/whoami", "")
	equal(t, "the first failure", r.status, http.StatusUnauthorized)
	for tries := 0; r.status == http.StatusUnauthorized && tries < 1000; tries++ {
		r, _ = guesser.send("GET /v1/whoami", "", "X-Forwarded-For: "+r.header.Get("Date"))
	}
	equal(t, "a later failure", r.status, http.StatusTooManyRequests)
	equal(t, "Retry-After", r.header.Get("Retry-After"), "1")
	c.asNode("broker").issue("node", "")
}
