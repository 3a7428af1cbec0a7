package service

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"caserver/openapi"
)

func TestALostRoleTakesItsCertificatesAtOnce(t *testing.T) {
	c := onShared(t).kubernetes()
	cp1 := c.boot("cp1")
	signer := cp1.token(openapi.TokenSpec{Role: openapi.RoleKubeSigner})
	var lost []string
	for profile, l := range cp1.leaves {
		if !slices.Contains([]string{"node", "kubelet", "kubelet-serving"}, profile) {
			lost = append(lost, l.serial)
		}
	}
	inOrder(t, "revoked by an edit that takes nothing", c.addNode("cp1", append([]string{"broker"}, member...), "192.0.2.10", "192.0.2.99").CertificatesRevoked)

	saved := c.addNode("cp1", worker, "192.0.2.10")
	sameSet(t, "the reply", saved.CertificatesRevoked, lost...)
	sameSet(t, "revoked", c.revoked(), lost...)
	mentions(t, fmt.Sprint(saved.Warnings), "service-account rotate", "ca rotate kubernetes", "etcd refuses")
	refused(cp1.viaPeer().GetServiceAccountKey(ctx, c.name))(t, "forbidden")
	refused(c.as(signer).GetIdentity(ctx))(t, "unauthenticated")
}

func TestALostNameTakesItsCertificateOnceTheReplacementIsInUse(t *testing.T) {
	c := onShared(t).generic()
	c.setProfile("broker", openapi.ProfileSpec{CA: "db", Usages: bothUsages, Roles: []string{"broker"}})
	for _, name := range []string{"agent", "bare"} {
		must(c.PutNode(ctx, c.name, name, openapi.NodeSpec{Roles: []string{"broker"}, DNSNames: []string{name + "-old.example.com"}}))(t)
	}
	m, bare := c.boot("agent"), c.issue("broker", "bare")
	old := m.leaves["broker"]
	mentions(t, fmt.Sprint(c.addNode("agent", []string{"broker"}).Warnings), "broker", "replacement is in use")
	c.addNode("bare", []string{"broker"})

	replacement := m.issue("broker", "")
	m.catchUp()
	inOrder(t, "revoked while the old ones are in use", c.revoked())
	m.leaves["broker"] = replacement
	m.catchUp()
	inOrder(t, "revoked once the agent reports the new one", c.revoked(), old.serial)
	c.viaPeer().issue("broker", "bare")
	sameSet(t, "revoked once a node with no agent has a new one", c.revoked(), serials(old, bare)...)
}

func TestANameThatTheClusterLosesLeavesItsAPIServers(t *testing.T) {
	c := onShared(t).kubernetes()
	old := c.issue("apiserver", "cp1")
	must(c.PutCluster(ctx, c.name, openapi.ClusterSpec{Endpoint: "api.example.com:6443"}))(t)
	inOrder(t, "revoked before there is another", c.revoked())
	c.issue("apiserver", "cp1")
	inOrder(t, "revoked", c.revoked(), old.serial)
}

func TestABlockedNodeGetsNoServiceAccountKey(t *testing.T) {
	c := onShared(t).kubernetes()
	cp1 := c.asNode("cp1")
	must(c.PutNodeAdmission(ctx, c.name, "cp1", openapi.NodeAdmission{Renewal: openapi.RenewalBlocked}))(t)
	refused(cp1.GetServiceAccountKey(ctx, c.name))(t, "renewal_blocked", "--renewal auto")
}

func TestATokenDoesNotFollowADeletedProfilesName(t *testing.T) {
	c := onShared(t).generic()
	c.addCA("cache", openapi.CASpec{})
	both := c.as(c.token(openapi.TokenSpec{Role: openapi.RoleSigner, Profiles: []string{"db", "cache"}}))
	only := c.as(c.token(openapi.TokenSpec{Role: openapi.RoleSigner, Profiles: []string{"db"}}))
	both.host("a", "")
	succeed(t, c.viaPeer().DeleteProfile(ctx, c.name, "db"))
	c.viaPeer().setProfile("db", openapi.ProfileSpec{CA: "cache", Usages: bothUsages, Allow: openapi.Allow{DNSNames: []string{"*.db.example.com"}}})
	c.host("b", "")
	refused(both.ask("db", "", "CN=a.db.example.com"))(t, "forbidden", "only: cache")
	refused(only.GetIdentity(ctx))(t, "unauthenticated")
	both.issue("cache", "", "CN=a.db.example.com")
}

func TestACAThatIsImportedAgainKeepsItsRevocations(t *testing.T) {
	c, cas := onShared(t), newKubeadm(t)
	request := cas.request(t, openapi.ImportedNode{Name: "w1", Roles: worker})
	must(c.ImportCluster(ctx, c.name, request))(t)
	stolen, later := c.issue("kubelet", "w1"), c.issue("user", "", "CN=someone")
	must(c.RevokeNode(ctx, c.name, "w1", openapi.RevokeRequest{}))(t)
	succeed(t, c.DeleteCluster(ctx, c.name, openapi.DeleteClusterParams{Confirm: c.name}))

	again := c.another()
	must(again.ImportCluster(ctx, again.name, request))(t)
	inOrder(t, "listed", listed(again.crl("kubernetes")), stolen.serial)
	refused(again.asRole(openapi.RoleKubeSigner).relay("kubelet", "system:node:w1", "w1"))(t, "requester_refused")
	inOrder(t, "revoked afterwards", must(again.Revoke(ctx, openapi.RevokeSelection{Cluster: again.name, Key: later.pem(), Reason: "keyCompromise"}))(t).Revoked, later.serial)
}

func TestDeletingAMemberThatIsInUseNeedsItsNameAndWarns(t *testing.T) {
	c := onShared(t).kubernetes()
	c.boot("cp1")
	refused(c.DeleteNode(ctx, c.name, "cp1", openapi.DeleteNodeParams{}))(t, "acknowledgement_required", "confirm=cp1")
	refused(c.DeleteNode(ctx, c.name, "cp1", openapi.DeleteNodeParams{Confirm: "w1"}))(t, "acknowledgement_required")
	inOrder(t, "revoked", c.revoked())
	warnings := must(c.RevokeNode(ctx, c.name, "cp1", openapi.RevokeRequest{DryRun: true}))(t).Warnings
	deleted := must(c.send("DELETE ~/nodes/cp1?confirm=CP1", ""))(t)
	equal(t, "status", deleted.status, http.StatusNoContent)
	sameSet(t, "warnings", deleted.header.Values("Caserver-Warning"), warnings...)
	mentions(t, fmt.Sprint(warnings), "service-account rotate")
}

func TestARoleThatLeavesAProfileTakesItsCertificates(t *testing.T) {
	c := onShared(t).generic()
	fleet := c.brokers("b1", "b2")
	c.addNode("b2", []string{"broker", "cache"})
	c.setProfile("broker", openapi.ProfileSpec{CA: "db", Usages: bothUsages, Roles: []string{"cache"}})
	inOrder(t, "revoked", c.revoked(), fleet[0].leaves["broker"].serial)
}

func TestADemotedMemberKeepsNoLeaseAndIsNeverDemotedByOmission(t *testing.T) {
	c := onShared(t).kubernetes()
	cp1, restart := c.boot("cp1"), openapi.LeaseRequest{Service: "etcd"}
	refused(c.PutNode(ctx, c.name, "cp1", openapi.NodeSpec{IPs: []string{"192.0.2.10"}}))(t, "invalid", "roles that it keeps")
	equal(t, "granted", must(cp1.PostLease(ctx, c.name, "cp1", restart))(t).Granted, true)
	c.addNode("cp2", member)
	c.addNode("cp1", worker)
	equal(t, "granted to the member that is left", must(c.PostLease(ctx, c.name, "cp2", restart))(t).Granted, true)
}

func TestWhatAnEarlierSchemaLeftOnAnEditedNodeIsRevoked(t *testing.T) {
	c := onOwn(t).kubernetes()
	admin := c.issue("admin", "cp1")
	must(c.database().Exec(ctx, "UPDATE nodes SET roles = '{worker}', outdated = true, revision = nextval('revisions') WHERE name = 'cp1'"))(t)
	c.runHourlyJobs()
	eventually(t, "it is revoked", func() bool { return slices.Equal(c.revoked(), serials(admin)) })
}
