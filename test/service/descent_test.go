package service

import (
	"fmt"
	"testing"
	"time"

	"caserver/openapi"
)

// revoked lists the serials of the cluster's revoked certificates.
func (c *cluster) revoked() []string {
	return c.inventory(openapi.ListCertificatesParams{State: openapi.CertificateStateRevoked})
}

func (c *cluster) compromise(token *openapi.Token) *openapi.Revocation {
	c.t.Helper()
	return must(c.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{Compromised: true}))(c.t)
}

func TestAnEnrolmentTokenIsWorthNothingWithoutTheIdentityThatItObtained(t *testing.T) {
	c := onShared(t).kubernetes()
	token, key := c.enrolment("cp1"), newKey(t)
	// The peer has seen the token while it was still good.
	copied := c.as(token).viaPeer()
	must(copied.GetIdentity(ctx))(t)
	identity := c.as(token).issueWith(key, "node", openapi.SignRequest{})

	for _, profile := range []string{"admin", "etcd-client", "super-admin", "node"} {
		refused(copied.ask(profile, ""))(t, "token_spent")
		refused(c.asShowing(token, c.issue("kubelet", "cp1")).ask(profile, ""))(t, "token_spent")
	}
	refused(copied.GetServiceAccountKey(ctx, c.name))(t, "token_spent", "node.crt")
	refused(c.asShowing(token, c.as(c.enrolment("w1")).issue("node", "")).ask("admin", ""))(t, "token_spent")
	equal(t, "a lost reply, asked for again", copied.issueWith(key, "node", openapi.SignRequest{}).serial, identity.serial)

	equal(t, "parent", c.record(c.asShowing(token, identity).issue("super-admin", "")).Parent, identity.serial)
	refused(copied.DeleteToken(ctx, c.enrolment("w2").ID, openapi.DeleteTokenParams{}))(t, "forbidden", "itself")
	refused(copied.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{Compromised: true}))(t, "forbidden")
	must(copied.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{}))(t)
	refused(c.asShowing(token, identity).GetIdentity(ctx))(t, "unauthenticated")
	must(c.showing(identity).GetIdentity(ctx))(t)
}

func TestADryRunListsWhatACompromiseEndsAndEndsNothing(t *testing.T) {
	c := onShared(t).kubernetes()
	operator, bystander := c.token(openapi.TokenSpec{Role: openapi.RoleOperator}), c.asNode("w2")
	enrolment := c.as(operator).enrolment("cp1")
	identity := c.as(enrolment).issue("node", "")
	admin, signer := c.showing(identity).issue("admin", ""), c.showing(identity).token(openapi.TokenSpec{Role: openapi.RoleKubeSigner})
	relayed := must(c.as(signer).relay("kubelet", bootstrap, "w1"))(t)
	want := append(serials(identity, admin), relayed.Serial)

	dry := must(c.DeleteToken(ctx, operator.ID, openapi.DeleteTokenParams{Compromised: true, DryRun: true}))(t)
	sameSet(t, "certificates", dry.Revoked, want...)
	sameSet(t, "tokens", dry.Tokens, operator.ID, enrolment.ID, signer.ID)
	sameSet(t, "holders", each(dry.Certificates, func(r openapi.RevokedCertificate) string { return r.Profile + " " + r.Holder }), "node cp1", "admin cp1", "kubelet w1")
	inOrder(t, "revoked by the dry run", c.revoked())
	equal(t, "its events", len(c.audit("token.compromise"))+len(c.audit("certificate.revoke")), 0)
	must(c.as(signer).GetIdentity(ctx))(t)

	// The leak comes to light only after the token was revoked in the usual way.
	must(c.DeleteToken(ctx, operator.ID, openapi.DeleteTokenParams{}))(t)
	inOrder(t, "revoked with the token alone", c.revoked())
	sameSet(t, "certificates", c.compromise(operator).Revoked, want...)
	sameSet(t, "revoked", c.revoked(), want...)
	equal(t, "reason", c.record(admin).RevocationReason, "privilegeWithdrawn")
	refused(c.as(signer).GetIdentity(ctx))(t, "unauthenticated")
	bystander.issue("kubelet", "")
}

func TestAKeyThatLeakedLongAgoStillEndsItsDescendants(t *testing.T) {
	c := onOwn(t).kubernetes()
	first := c.as(c.enrolment("w1")).issueWith(newKey(t), "node", openapi.SignRequest{TTL: "1h"})
	second := c.showing(first).issue("node", "")
	c.service.Advance(2 * time.Hour)
	result := must(c.Revoke(ctx, openapi.RevokeSelection{Key: first.pem(), Reason: "keyCompromise"}))(t)
	inOrder(t, "revoked", result.Revoked, second.serial)
	refused(c.showing(second).ask("kubelet", ""))(t, "unauthenticated", "revoked")
}

func TestEnrollingAgainEndsTheNodesEarlierIdentities(t *testing.T) {
	c := onShared(t).kubernetes()
	token := c.as(c.enrolment("cp1"))
	early, first := token.issue("kubelet", ""), token.issue("node", "")
	second, kubelet, serving := c.showing(first).issue("node", ""), c.showing(first).issue("kubelet", ""), c.showing(first).issue("apiserver", "")
	renewed, signer := c.showing(kubelet).issue("kubelet", ""), c.showing(second).token(openapi.TokenSpec{Role: openapi.RoleKubeSigner})

	// A client may well present the old identity with the new token.
	fresh := c.viaPeer().asShowing(c.enrolment("cp1"), second).issue("node", "")
	sameSet(t, "revoked", c.revoked(), serials(first, second, early, kubelet, renewed)...)
	refused(c.showing(second).ask("admin", ""))(t, "unauthenticated")
	refused(c.as(signer).GetIdentity(ctx))(t, "unauthenticated")
	equal(t, "the certificate that the API server goes on serving", c.record(serving).State, openapi.CertificateStateCurrent)

	// Where Kubernetes does not say which certificate it saw, only a leak makes an operator decide.
	c.showing(fresh).issue("kubelet", "")
	relay := c.asRole(openapi.RoleKubeSigner)
	equal(t, "a renewal", must(relay.relay("kubelet-serving", "system:node:cp1", "cp1"))(t).Status, openapi.SignStatusIssued)
	c.revoke(first, "keyCompromise")
	equal(t, "a renewal after the leak", must(relay.relay("kubelet-serving", "system:node:cp1", "cp1"))(t).Status, openapi.SignStatusPending)
	c.showing(fresh).issue("admin", "")
}

func TestOfRacingEnrolmentsOneIdentityIsLeft(t *testing.T) {
	c := onShared(t).kubernetes()
	var tokens []*cluster
	for range 4 {
		tokens = append(tokens, c.as(c.enrolment("w1")), c.as(c.enrolment("w1")).viaPeer())
	}
	_, errs := together(len(tokens), func(i int) (*openapi.SignResult, error) { return tokens[i].ask("node", "") })
	for _, err := range errs {
		succeed(t, err)
	}
	equal(t, "revoked", len(c.revoked()), len(tokens)-1)
}

func TestNothingObtainedDuringACompromiseEscapesIt(t *testing.T) {
	c := onShared(t).kubernetes()
	token := c.token(openapi.TokenSpec{Role: openapi.RoleSigner, Profiles: []string{"kubelet"}})
	together(5, func(i int) (any, error) {
		if i == 0 {
			eventually(t, "the thief is at work", func() bool { return len(c.inventory(openapi.ListCertificatesParams{})) > 12 })
			return c.compromise(token), nil
		}
		// Each certificate obtains the next, on alternate replicas.
		for credential := c.as(token); ; credential = credential.viaPeer() {
			key := newKey(t)
			result, err := credential.askWith(key, "kubelet", "w1")
			if err != nil {
				return nil, err
			}
			credential = credential.showing(&leaf{Certificate: certificates(t, result.Certificate)[0], key: key})
		}
	})
	sameSet(t, "revoked", c.revoked(), c.inventory(openapi.ListCertificatesParams{})...)
}

func TestANodeGetsNoMoreThanItsProfilesTTL(t *testing.T) {
	c := onShared(t).kubernetes()
	long := openapi.SignRequest{CSR: csrFor(t, newKey(t)), Node: "w1", TTL: "91d"}
	for _, credential := range []*cluster{c.asNode("w1"), c.as(c.enrolment("w1")), c.showing(c.issue("kubelet", "w1"))} {
		refused(credential.Sign(ctx, c.name, "kubelet", long))(t, "ttl_too_long", "90d")
	}
	must(c.Sign(ctx, c.name, "kubelet", long))(t)
}

func TestAnOperatorsTokensEndWithItAndAreNoSecondPerson(t *testing.T) {
	c := onShared(t).kubernetes()
	operator := c.token(openapi.TokenSpec{Role: openapi.RoleOperator, TTL: "1h"})
	made := c.as(operator).token(openapi.TokenSpec{Role: openapi.RoleEnroll, Roles: member, TTL: "36500d"})
	equal(t, "the end of the token that it made", made.ExpiresAt.Unix(), operator.ExpiresAt.Unix())

	request := must(c.as(made).ask("node", "cp9"))(t).Request
	refused(c.as(operator).ApproveRequest(ctx, c.name, request.ID))(t, "self_approval", "Another operator")
	must(c.DeleteToken(ctx, operator.ID, openapi.DeleteTokenParams{}))(t)
	refused(c.as(made).GetIdentity(ctx))(t, "unauthenticated")
	refused(c.ApproveRequest(ctx, c.name, request.ID))(t, "conflict", "no longer")
}

func TestWhatACompromisedOperatorApprovedEndsWithIt(t *testing.T) {
	c := onOwn(t).kubernetes()
	operator := c.token(openapi.TokenSpec{Role: openapi.RoleOperator})
	request := must(c.as(c.group(member)).ask("node", "cp9"))(t).Request
	approved := must(c.as(operator).ApproveRequest(ctx, c.name, request.ID))(t)
	// A denied request shows when old ones have been pruned.
	must(c.DenyRequest(ctx, c.name, must(c.as(c.group(member)).ask("node", "cp8"))(t).Request.ID, openapi.Denial{Reason: "no"}))(t)
	c.service.Advance(40 * day)
	c.runHourlyJobs()
	eventually(t, "old requests are pruned", func() bool { return len(c.queue("denied")) == 0 })
	inOrder(t, "revoked", c.compromise(operator).Revoked, approved.Serial)
}

func TestAKubeletCertificateDoesNotCarryItselfThroughACompromisedRotation(t *testing.T) {
	c := onShared(t).kubernetes()
	stolen, node := c.issue("kubelet", "w1"), c.asNode("w2")
	c.rotate("kubernetes", openapi.RotationSpec{Compromised: true, Acknowledge: true})
	c.force("kubernetes")
	refused(c.showing(stolen).ask("kubelet", ""))(t, "unauthenticated", "compromised")
	relayed := must(c.asRole(openapi.RoleKubeSigner).relay("kubelet", "system:node:w1", "w1"))(t)
	mentions(t, fmt.Sprint(relayed.Status, relayed.Request), "pending", "compromised")
	node.issue("kubelet", "")
}
