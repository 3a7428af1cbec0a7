package service

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"caserver/openapi"
)

func TestRacingUsesOfOneTokenGiveOneCertificateAProfile(t *testing.T) {
	c := onShared(t).kubernetes()
	node := c.as(c.enrolment("w1"))
	replicas, profiles := []*cluster{node, node.viaPeer()}, []string{"kubelet", "kubelet-serving"}
	requests := make([]openapi.SignRequest, 100)
	for i := range requests {
		requests[i].CSR = csrFor(t, newKey(t))
	}
	results, errs := together(len(requests), func(i int) (*openapi.SignResult, error) {
		return replicas[i%2].Sign(ctx, c.name, profiles[i/2%2], requests[i])
	})
	var won, issued []string
	for i, err := range errs {
		if err != nil {
			refused(err)(t, "token_spent")
			continue
		}
		won, issued = append(won, profiles[i/2%2]), append(issued, results[i].Serial)
		retry := must(replicas[(i+1)%2].Sign(ctx, c.name, profiles[i/2%2], requests[i]))(t)
		equal(t, "the reply to a retry", retry, results[i])
	}
	sameSet(t, "profiles", won, profiles...)
	sameSet(t, "stored", c.inventory(openapi.ListCertificatesParams{}), issued...)
}

func TestRacingRetriesAllGetTheSameCertificate(t *testing.T) {
	c := onShared(t).kubernetes()
	for name, token := range map[string]*openapi.Token{"w1": c.enrolment("w1"), "pool-1": c.group(worker)} {
		key, replicas := newKey(t), []*cluster{c.as(token), c.as(token).viaPeer()}
		results, errs := together(16, func(i int) (*openapi.SignResult, error) { return replicas[i%2].askWith(key, "node", name) })
		stored := c.inventory(openapi.ListCertificatesParams{Holder: name})
		for i, err := range errs {
			inOrder(t, "stored", stored, must(results[i], err)(t).Serial)
		}
	}
}

func TestARefusalSpendsNothing(t *testing.T) {
	c := onShared(t).kubernetes()
	node := c.as(c.enrolment("w1"))
	refused(node.ask("kubelet", "", "DNS=elsewhere"))(t, "name_not_allowed")
	refused(node.askWith(c.issue("kubelet", "w2").key, "kubelet", ""))(t, "key_in_use")
	l := node.issue("kubelet", "")

	c.revoke(l, "")
	refused(node.askWith(l.key, "kubelet", ""))(t, "token_spent", "revoked")
}

func TestEachRequestIsRecordedWithItsClass(t *testing.T) {
	c := onShared(t).kubernetes()
	token := c.enrolment("w1")
	first := c.as(token).issue("kubelet", "")
	for l, want := range map[*leaf]string{
		first:                                 "nodeclient by token:" + token.ID,
		c.showing(first).issue("kubelet", ""): "selfnodeclient by kubelet:w1",
		c.showing(first).issue("kubelet-serving", ""): "selfnodeserver by kubelet:w1",
		c.asNode("cp1").issue("etcd-peer", ""):        "selfnodeserver by node:cp1",
	} {
		record := c.record(l)
		equal(t, "class and requester", fmt.Sprintf("%s by %s", record.Class, record.Requester), want)
		equal(t, "source", record.Source, "127.0.0.1")
	}
}

func TestEachClassCanBeMadeManualOnItsOwn(t *testing.T) {
	c := onShared(t).kubernetes()
	node, auto, manual := c.asNode("w1").viaPeer(), openapi.ApprovalAuto, openapi.ApprovalManual
	for want, change := range map[string]openapi.AdmissionChange{
		"pending issued issued": {Nodeclient: manual, Selfnodeclient: auto, Selfnodeserver: auto},
		"issued pending issued": {Nodeclient: auto, Selfnodeclient: manual, Selfnodeserver: auto},
		"issued issued pending": {Nodeclient: auto, Selfnodeclient: auto, Selfnodeserver: manual},
	} {
		must(c.PutAdmission(ctx, c.name, change))(t)
		equal(t, "statuses", fmt.Sprintf("%s %s %s", must(c.as(c.enrolment("w1")).ask("kubelet", ""))(t).Status,
			must(node.ask("kubelet", ""))(t).Status, must(node.ask("kubelet-serving", ""))(t).Status), want)
	}
}

func TestOneNodeCanBeStoppedFromRenewing(t *testing.T) {
	c := onShared(t).kubernetes()
	w1, w2 := c.asNode("w1").viaPeer(), c.asNode("w2").viaPeer()
	w1.issue("kubelet", "")
	must(c.PutNodeAdmission(ctx, c.name, "w1", openapi.NodeAdmission{Renewal: openapi.RenewalBlocked}))(t)
	c.addNode("w1", worker, "192.0.2.31")
	refused(w1.ask("kubelet", ""))(t, "renewal_blocked", "--renewal auto")
	w2.issue("kubelet", "")
	must(c.PutNodeAdmission(ctx, c.name, "w1", openapi.NodeAdmission{Renewal: openapi.RenewalManual}))(t)
	equal(t, "status", must(w1.ask("kubelet", ""))(t).Status, openapi.SignStatusPending)
}

func (c *cluster) group(roles []string) *openapi.Token {
	return c.token(openapi.TokenSpec{Role: openapi.RoleEnroll, Roles: roles, Names: []string{"pool-*", "k8s", "w1"}, IPRanges: []string{"192.0.2.0/24"}})
}

func TestAGroupTokenJoinsOnlyNewNodesThatFitItsPatterns(t *testing.T) {
	c := onShared(t).kubernetes()
	group := c.as(c.group(worker))
	joined := c.showing(group.issue("node", "", "CN=pool-1", "IP=192.0.2.101"))
	sameSet(t, "names", joined.issue("kubelet-serving", "").names(), "pool-1", "192.0.2.101")
	equal(t, "joins in the audit trail", len(c.audit("node.join")), 1)

	for _, taken := range [][]string{{"CN=pool-1"}, {"CN=w1"}, {"CN=k8s"}, {"CN=pool-2", "DNS=w1"}, {"CN=pool-2", "IP=192.0.2.10"}, {"CN=pool-2", "IP=10.96.0.1"}} {
		refused(group.ask("node", "", taken...))(t, "name_taken")
	}
	refused(group.ask("kubelet", "pool-1"))(t, "forbidden")
	for _, unfit := range [][]string{{"CN=other"}, {"CN=pool-2", "DNS=other"}, {"CN=pool-2", "IP=203.0.113.1"}} {
		equal(t, fmt.Sprint("status for ", unfit), must(group.ask("node", "", unfit...))(t).Status, openapi.SignStatusPending)
	}
	for _, role := range member {
		mentions(t, must(c.as(c.group([]string{role})).ask("node", "pool-2"))(t).Request.Reason, "always needs approval")
	}
	refused(c.GetNode(ctx, c.name, "pool-2"))(t, "not_found")
}

func TestRevokingANode(t *testing.T) {
	c := onShared(t).kubernetes()
	token, bystander := c.enrolment("cp1"), c.issue("kubelet", "w1")
	identity := c.as(token).issue("node", "")
	node := c.showing(identity).viaPeer()
	held := serials(identity, node.issue("etcd-peer", ""), node.issue("etcd-peer", ""), node.issue("admin", ""))
	namesake := c.issue("user", "", "CN=cp1")

	result := must(c.RevokeNode(ctx, c.name, "cp1", openapi.RevokeRequest{}))(t)
	sameSet(t, "revoked", result.Revoked, held...)
	equal(t, "tokens revoked", result.TokensRevoked, 1)
	mentions(t, fmt.Sprint(result.Warnings), "service-account rotate", "kube-apiserver")
	sameSet(t, "current", c.inventory(openapi.ListCertificatesParams{State: openapi.CertificateStateCurrent}), serials(bystander, namesake)...)

	refused(node.ask("admin", ""))(t, "unauthenticated")
	refused(c.as(token).ask("admin", ""))(t, "unauthenticated")
	c.addNode("cp1", member)
	refused(c.ask("admin", "cp1"))(t, "node_cut_off", "readmit")
	refused(c.CreateToken(ctx, openapi.TokenSpec{Role: openapi.RoleEnroll, Cluster: c.name, Node: "cp1"}))(t, "node_cut_off")
	refused(c.as(c.group(worker)).ask("node", "cp1"))(t, "name_taken")

	must(c.ReadmitNode(ctx, c.name, "cp1"))(t)
	refused(node.ask("admin", ""))(t, "unauthenticated", "revoked")
	c.asNode("cp1").issue("admin", "")
}

func TestNothingIssuedDuringANodeRevocationEscapesIt(t *testing.T) {
	c := onShared(t).kubernetes()
	node := c.asNode("w1").viaPeer()
	node.issue("kubelet", "")
	together(9, func(i int) (_ any, err error) {
		if i == 4 {
			return c.RevokeNode(ctx, c.name, "w1", openapi.RevokeRequest{})
		}
		for tries := 0; err == nil && tries < 50; tries++ {
			_, err = node.ask("kubelet", "")
		}
		return nil, err
	})
	for _, state := range []openapi.CertificateState{openapi.CertificateStateCurrent, openapi.CertificateStateSuperseded} {
		inOrder(t, string(state), c.inventory(openapi.ListCertificatesParams{State: state}))
	}
}

func TestANewTokenRecoversANodeWhenEverythingHasExpired(t *testing.T) {
	c := onOwn(t).kubernetes()
	unused, old := c.as(c.enrolment("cp1")), c.issue("node", "cp1")
	c.showing(old).issue("etcd-peer", "")
	c.service.Advance(time.Hour)
	refused(unused.ask("node", ""))(t, "unauthenticated", "expired")

	c.service.Advance(400 * day)
	// The first handshake after this long sleep finds the service's own certificate expired.
	equal(t, "health", must(c.nobody().send("GET /healthz", ""))(t).status, http.StatusOK)
	refused(c.showing(old).ask("etcd-peer", ""))(t, "unauthenticated", "expired", "new token")
	renewed := c.as(c.enrolment("cp1")).issueWith(old.key, "node", openapi.SignRequest{})
	equal(t, "verifies", c.trusts(c.showing(renewed).issue("etcd-peer", ""), c.bundle("etcd")...), true)
}

func TestTheServiceAccountKeyIsAuditedAndNoWayRoundApproval(t *testing.T) {
	c := onShared(t).kubernetes()
	must(c.PutAdmission(ctx, c.name, openapi.AdmissionChange{Nodeclient: openapi.ApprovalManual}))(t)
	token := c.enrolment("cp1")
	refused(c.as(token).GetServiceAccountKey(ctx, c.name))(t, "forbidden", "approval")
	key := newKey(t)
	must(c.ApproveRequest(ctx, c.name, must(c.as(token).askWith(key, "node", ""))(t).Request.ID))(t)
	identity := c.as(token).issueWith(key, "node", openapi.SignRequest{})
	r := must(c.asShowing(token, identity).send("GET ~/service-account/sa.key", ""))(t)
	equal(t, "Cache-Control", r.header.Get("Cache-Control"), "no-store")
	inOrder(t, "readers", each(c.audit("service-account.read"), func(e openapi.AuditEvent) string { return e.Actor }), "token:"+token.ID)
}
