package service

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

func TestAnAssignmentSaysWhatSigningWillGive(t *testing.T) {
	c := onShared(t).kubernetes()
	c.addNode("etcd1.example.com", []string{openapi.Etcd}, "192.0.2.30")
	for node, cas := range map[string]string{"cp1": "kubernetes etcd front-proxy node", "etcd1.example.com": "etcd node", "w1": "kubernetes node"} {
		enrolling := c.as(c.enrolment(node))
		a := must(enrolling.GetAssignment(ctx, c.name, node))(t)
		sameSet(t, "CAs", each(a.CAs, func(ca openapi.AssignedCA) string { return ca.Name }), strings.Fields(cas)...)
		equal(t, "has service-account keys", a.ServiceAccount != nil, node == "cp1")
		equal(t, "has peers", len(a.Peers) > 0, node != "w1")
		for _, p := range a.Profiles {
			l := enrolling.issue(p.Name, "")
			equal(t, "subject", openapi.Subject{CommonName: l.Subject.CommonName, Organizations: l.Subject.Organization, Unit: strings.Join(l.Subject.OrganizationalUnit, "")}, p.Subject)
			sameSet(t, "names", l.names(), slices.Concat(p.DNSNames, p.IPs)...)
		}
	}
}

func TestAnAssignmentChangesExactlyWhenTheNodeMustAct(t *testing.T) {
	c := onShared(t).kubernetes()
	w1, kubelet := c.asNode("w1").viaPeer(), c.issue("kubelet", "w1")
	tag := must(w1.send("GET ~/nodes/w1/assignment", ""))(t).header.Get("ETag")
	changed := func(by string, want bool) {
		t.Helper()
		r := must(w1.send("GET ~/nodes/w1/assignment", "", "If-None-Match: "+tag))(t)
		equal(t, "changed by "+by, r.status != http.StatusNotModified, want)
		tag = r.header.Get("ETag")
	}
	c.addNode("cp2", member)
	c.revoke(c.issue("etcd-peer", "cp2"), "")
	c.rotate("etcd", openapi.RotationSpec{})
	changed("others' affairs", false)
	c.addNode("w1", worker, "192.0.2.31")
	changed("a new address", true)
	c.setProfile("kubelet", openapi.ProfileSpec{TTL: "1h"})
	changed("a profile", true)
	c.revoke(kubelet, "")
	changed("a revocation", true)
	inOrder(t, "revoked", must(w1.GetAssignment(ctx, c.name, "w1"))(t).Revoked, kubelet.serial)
	c.rotate("kubernetes", openapi.RotationSpec{})
	changed("a rotation", true)
}

func TestAReportIsReadAsOpenSSLPrintsIt(t *testing.T) {
	c := onShared(t).generic()
	b1, root := c.brokers("b1")[0], fingerprint(c.bundle("db")[0])
	serial := b1.leaves["broker"].serial
	succeed(t, b1.PostReport(ctx, c.name, "b1", openapi.Report{
		Trusts: []string{"sha256 Fingerprint=" + strings.ToUpper(root[:2]+":"+root[2:])}, Certificates: map[string]string{"Broker": "serial=" + strings.ToUpper(serial)},
		Problems: []string{"restart failed:\n\x00exit 1"},
	}))
	for _, bad := range []openapi.Report{{Trusts: []string{root[:40]}}, {Certificates: map[string]string{"broker": "broker.crt"}}, {SigningKeyID: "sa.key"}} {
		refused(b1.PostReport(ctx, c.name, "b1", bad))(t, "invalid")
	}
	equal(t, "report", *must(c.GetNode(ctx, c.name, "b1"))(t).Report,
		openapi.Report{Trusts: []string{root}, Certificates: map[string]string{"broker": serial}, Problems: []string{"restart failed: exit 1"}})

	// A serial that is not on record proves nothing to a rotation.
	c.rotate("db", openapi.RotationSpec{})
	c.force("db")
	b1.issue("broker", "")
	succeed(t, b1.PostReport(ctx, c.name, "b1", openapi.Report{Trusts: each(c.bundle("db"), fingerprint), Certificates: map[string]string{"broker": pki.NewSerial().String()}}))
	c.blockedBy("db", "b1")
}

func TestALeaseNeedsFreshProofOfHealthAndNeverTimesOut(t *testing.T) {
	c := onOwn(t).kubernetes()
	c.addNode("cp2", member)
	c.addNode("cp3", member)
	ask := func(node string, seenHealthy ...string) *openapi.Lease {
		return must(c.PostLease(ctx, c.name, node, openapi.LeaseRequest{Service: "etcd", SeenHealthy: seenHealthy}))(t)
	}
	report := func(node string, healthy bool) {
		succeed(t, c.PostReport(ctx, c.name, node, openapi.Report{Health: map[string]bool{"etcd": healthy}}))
	}
	release := func(node string) {
		must(c.PostLease(ctx, c.name, node, openapi.LeaseRequest{Service: "etcd", Release: true}))(t)
	}
	report("cp2", true)
	inOrder(t, "with proof from before the claim", ask("cp1", "cp3").WaitingFor, "cp2", "cp3")
	equal(t, "cp2 is asked for its health", must(c.GetAssignment(ctx, c.name, "cp2"))(t).HealthWanted, true)
	equal(t, "the lease holder", ask("cp2").Holder, "cp1")
	report("cp2", true)
	report("cp3", false)
	inOrder(t, "with a member down", ask("cp1").WaitingFor, "cp3")
	equal(t, "granted", ask("cp1", "cp3").Granted, true)

	c.service.Advance(day)
	release("cp2")
	equal(t, "the lease holder a day later", ask("cp2", "cp1", "cp3").Holder, "cp1")
	equal(t, "granted to a restarted agent", ask("cp1").Granted, true)
	release("cp1")
	equal(t, "the lease holder once released", ask("cp2").Holder, "cp2")
	c.service.Advance(31 * time.Second)
	inOrder(t, "once that claim has lapsed", ask("cp3").WaitingFor, "cp1", "cp2")

	must(c.RevokeNode(ctx, c.name, "cp1", openapi.RevokeRequest{}))(t)
	inOrder(t, "with a member revoked, which etcd still counts", ask("cp3", "cp2").WaitingFor, "cp1")
	succeed(t, c.DeleteNode(ctx, c.name, "cp1", openapi.DeleteNodeParams{}))
	equal(t, "granted once it is deleted", ask("cp3", "cp2").Granted, true)
}

func TestOnlyOneOfRacingMembersGetsTheLease(t *testing.T) {
	c := onShared(t).kubernetes()
	members, replicas := []string{"cp1", "cp2", "cp3", "cp4"}, []*cluster{c, c.viaPeer()}
	for _, name := range members {
		c.addNode(name, member)
	}
	for _, service := range []string{"etcd", "apiserver"} {
		refused(c.asNode("w1").PostLease(ctx, c.name, "w1", openapi.LeaseRequest{Service: service}))(t, "role_not_allowed", service)
	}
	leases, errs := together(len(members), func(i int) (lease *openapi.Lease, err error) {
		for tries := 0; tries < 3 && err == nil; tries++ {
			lease, err = replicas[i%2].PostLease(ctx, c.name, members[i], openapi.LeaseRequest{Service: "apiserver", SeenHealthy: members})
		}
		return lease, err
	})
	holder := must(leases[0], errs[0])(t).Holder
	for i, err := range errs {
		equal(t, "granted to "+members[i], must(leases[i], err)(t).Granted, members[i] == holder)
	}
	must(c.RevokeNode(ctx, c.name, holder, openapi.RevokeRequest{}))(t)
	next := members[(slices.Index(members, holder)+1)%len(members)]
	equal(t, "members to wait for once the holder is revoked", len(must(c.PostLease(ctx, c.name, next, openapi.LeaseRequest{Service: "apiserver"}))(t).WaitingFor), 2)
}
