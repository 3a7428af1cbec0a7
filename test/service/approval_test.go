package service

import (
	"net/http"
	"testing"

	"caserver/openapi"
)

// manual makes a profile wait for approval, and returns a signer for it.
func (c *cluster) manual(profile string) *cluster {
	c.setProfile(profile, openapi.ProfileSpec{Approval: openapi.ApprovalManual})
	return c.as(c.token(openapi.TokenSpec{Role: openapi.RoleSigner, Profiles: []string{profile}}))
}

func (c *cluster) queue(state string) []string {
	list := must(c.ListRequests(ctx, c.name, openapi.ListRequestsParams{State: state}))(c.t)
	return each(list.Items, func(r openapi.Request) string { return r.ID })
}

func TestARequestWaitsUntilItIsApproved(t *testing.T) {
	c, key := onShared(t).kubernetes(), newKey(t)
	signer := c.manual("kubelet-serving")
	r, err := signer.send("POST ~/sign/kubelet-serving?node=w1", csrFor(t, key))
	refused(err)(t, "approval_pending", "caserver request approve")
	equal(t, "status for PEM", r.status, http.StatusConflict)
	equal(t, "status for JSON", must(signer.send("POST ~/sign/kubelet-serving?node=w1", csrFor(t, key), acceptJSON))(t).status, http.StatusAccepted)
	id := must(signer.viaPeer().askWith(key, "kubelet-serving", "w1"))(t).Request.ID
	inOrder(t, "queue", c.queue(""), id)

	c.addNode("w1", worker, "192.0.2.31")
	shown := must(c.GetRequest(ctx, c.name, id))(t)
	mentions(t, shown.Reason, "needs approval")
	inOrder(t, "planned addresses", shown.Plan.IPs, "192.0.2.31")

	replicas := []*cluster{c, c.viaPeer()}
	approvals, errs := together(4, func(i int) (*openapi.Request, error) { return replicas[i%2].ApproveRequest(ctx, c.name, id) })
	collected := signer.issueWith(key, "kubelet-serving", openapi.SignRequest{Node: "w1"})
	for i, err := range errs {
		equal(t, "serial", must(approvals[i], err)(t).Serial, collected.serial)
	}
	sameSet(t, "names", collected.names(), "w1", "192.0.2.31")
	inOrder(t, "issued", c.inventory(openapi.ListCertificatesParams{}), collected.serial)
	inOrder(t, "approved", c.queue("approved"), id)
	refused(c.DenyRequest(ctx, c.name, id, openapi.Denial{Reason: "too late"}))(t, "conflict", "approved")

	// The approval was for that certificate alone.
	longer := openapi.SignRequest{CSR: csrFor(t, key), Node: "w1", TTL: "365d"}
	equal(t, "status", must(signer.Sign(ctx, c.name, "kubelet-serving", longer))(t).Status, openapi.SignStatusPending)
}

func TestADenialReachesTheRequester(t *testing.T) {
	c, key := onShared(t).kubernetes(), newKey(t)
	signer := c.manual("kubelet")
	id := must(signer.askWith(key, "kubelet", "w1"))(t).Request.ID
	refused(c.DenyRequest(ctx, c.name, id, openapi.Denial{}))(t, "invalid", "reason")
	refused(c.another().generic().send("POST ~/requests/"+id+"/approve", ""))(t, "not_found")
	must(c.DenyRequest(ctx, c.name, id, openapi.Denial{Reason: "not in the change window"}))(t)
	refused(signer.askWith(key, "kubelet", "w1"))(t, "request_denied", "not in the change window")
	refused(c.ApproveRequest(ctx, c.name, id))(t, "conflict", "denied")
}

func TestNobodyApprovesTheirOwnRequest(t *testing.T) {
	c := onShared(t).kubernetes()
	c.manual("admin")
	operator := c.asRole(openapi.RoleOperator)
	for requester, other := range map[*cluster]*cluster{c: operator, operator: c} {
		id := must(requester.ask("admin", "cp1"))(t).Request.ID
		refused(requester.ApproveRequest(ctx, c.name, id))(t, "self_approval")
		must(other.ApproveRequest(ctx, c.name, id))(t)
	}
}

func TestPolicyRunsAgainAtApproval(t *testing.T) {
	c := onShared(t).kubernetes()
	signer, token := c.manual("kubelet-serving"), c.enrolment("w2")
	moved := must(signer.ask("kubelet-serving", "w1", "IP=192.0.2.21"))(t).Request.ID
	c.addNode("w1", worker, "192.0.2.31")
	mentions(t, must(c.GetRequest(ctx, c.name, moved))(t).Refusal, "192.0.2.21")
	refused(c.ApproveRequest(ctx, c.name, moved))(t, "name_not_allowed")

	orphaned := must(c.as(token).ask("kubelet-serving", ""))(t).Request.ID
	must(c.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{}))(t)
	refused(c.ApproveRequest(ctx, c.name, orphaned))(t, "conflict", "credential")

	ofRevokedNode := must(signer.ask("kubelet-serving", "cp1"))(t).Request.ID
	must(c.RevokeNode(ctx, c.name, "cp1", openapi.RevokeRequest{}))(t)
	must(c.ReadmitNode(ctx, c.name, "cp1"))(t)
	refused(c.ApproveRequest(ctx, c.name, ofRevokedNode))(t, "conflict", "denied")
	inOrder(t, "issued", c.inventory(openapi.ListCertificatesParams{}))
}

func TestApprovalRegistersTheFirstToAskForANewName(t *testing.T) {
	c, key := onShared(t).kubernetes(), newKey(t)
	group := c.as(c.group(member))
	first := must(group.askWith(key, "node", "cp2", "IP=192.0.2.11"))(t).Request
	rival := must(group.ask("node", "cp2"))(t).Request
	equal(t, "the new node", *first.NewNode, openapi.NodeSpec{Roles: member, IPs: []string{"192.0.2.11"}})
	must(c.ApproveRequest(ctx, c.name, first.ID))(t)
	refused(c.ApproveRequest(ctx, c.name, rival.ID))(t, "name_taken")
	node := c.showing(group.issueWith(key, "node", openapi.SignRequest{Node: "cp2"}, "IP=192.0.2.11"))
	succeed(t, node.issue("apiserver", "").VerifyHostname("192.0.2.11"))
}

func TestRequestsExpireAndOneTokenCannotFloodTheQueue(t *testing.T) {
	c := onOwn(t).kubernetes()
	flooder, key := c.manual("kubelet"), newKey(t)
	first := must(flooder.askWith(key, "kubelet", "w1"))(t).Request.ID
	for range 199 {
		must(flooder.ask("kubelet", "w1"))(t)
	}
	refused(flooder.ask("kubelet", "w1"))(t, "approval_queue_full")
	equal(t, "a poll", must(flooder.askWith(key, "kubelet", "w1"))(t).Request.ID, first)
	must(c.manual("kubelet").ask("kubelet", "w2"))(t)
	equal(t, "waiting", c.scrape().value("requests_pending"), 201)
	equal(t, "listed", len(c.walk("~/requests?limit=70", "id")), 201)

	c.service.Advance(day)
	inOrder(t, "queue", c.queue(""))
	equal(t, "the oldest expired", c.queue("expired")[0], first)
	refused(c.ApproveRequest(ctx, c.name, first))(t, "conflict", "expired")
	again := must(flooder.askWith(key, "kubelet", "w1"))(t).Request.ID
	must(c.ApproveRequest(ctx, c.name, again))(t)

	// A renewal that keeps the key needs approval anew.
	c.service.Advance(60 * day)
	equal(t, "status", must(flooder.askWith(key, "kubelet", "w1"))(t).Status, openapi.SignStatusPending)
}
