package service

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"caserver/openapi"
)

func TestPutIsIdempotentAndNeverReplacesAKey(t *testing.T) {
	c := onShared(t)
	replicas := []*cluster{c, c.viaPeer()}
	for _, put := range [][2]string{
		{"~", `{"endpoint": "k8s.example.com"}`},
		{"~/nodes/w1", `{"roles": ["worker"]}`},
		{"~/cas/db", `{"key_type": "ecdsa-p384"}`},
		{"~/cas/outside", `{"external": true}`},
		{"~/profiles/db", `{"ca": "db", "usages": ["server"], "roles": ["worker"]}`},
	} {
		replies, errs := together(4, func(i int) (reply, error) { return replicas[i%2].send("PUT "+put[0], put[1]) })
		var statuses []int
		for i, err := range errs {
			statuses = append(statuses, must(replies[i], err)(t).status)
			equal(t, put[0], replies[i].body, replies[0].body)
		}
		equal(t, put[0], slices.Sorted(slices.Values(statuses)), []int{http.StatusOK, http.StatusOK, http.StatusOK, http.StatusCreated})
	}
	equal(t, "events", len(c.audit("")), 5)

	before := must(c.ListCAs(ctx, c.name))(t)
	changed := must(c.PutCluster(ctx, c.name, openapi.ClusterSpec{Endpoint: "https://API.example.com:443/", ServiceCIDRs: []string{"172.20.0.0/16", "fd00::/108"}, DNSDomain: "corp.internal"}))(t)
	sameSet(t, "names", changed.APIServerNames, "api.example.com", "api", "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.corp.internal", "172.20.0.1", "fd00::1")
	refused(c.PutCluster(ctx, c.name, openapi.ClusterSpec{Endpoint: "api.example.com", KeyType: openapi.KeyTypeP384}))(t, "conflict", "rotate")
	refused(c.PutCluster(ctx, c.name, openapi.ClusterSpec{Kind: openapi.ClusterKindGeneric}))(t, "conflict", "kind")
	refused(c.PutCA(ctx, c.name, "db", openapi.CASpec{KeyType: openapi.KeyTypeP256}))(t, "conflict", "Rotate")
	equal(t, "CAs", must(c.ListCAs(ctx, c.name))(t), before)
}

func TestDeletingAClusterNeedsItsName(t *testing.T) {
	c := onShared(t).generic()
	l := c.host("a", "")
	refused(c.DeleteCluster(ctx, c.name, openapi.DeleteClusterParams{}))(t, "invalid", "confirm="+c.name)
	refused(c.DeleteCluster(ctx, "system", openapi.DeleteClusterParams{Confirm: "system"}))(t, "invalid", "own")
	succeed(t, c.DeleteCluster(ctx, c.name, openapi.DeleteClusterParams{Confirm: c.name}))
	refused(c.viaPeer().GetBundle(ctx, c.name, "db"))(t, "not_found")
	refused(c.GetCertificate(ctx, l.serial))(t, "not_found")
	equal(t, "the last event", c.audit("")[0].Action, "cluster.delete")
	equal(t, "a cluster of the same name trusts the old leaf", c.trusts(l, c.generic().bundle("db")...), false)
	inOrder(t, "its inventory", c.inventory(openapi.ListCertificatesParams{}))
}

func TestProfilesCannotWidenWhatIsReserved(t *testing.T) {
	c := onShared(t).kubernetes()
	names := openapi.Allow{DNSNames: []string{"*.example.com"}}
	for _, spec := range []openapi.ProfileSpec{
		{CA: "node", Usages: clientOnly, Allow: names}, {CA: "service-account", Usages: clientOnly, Allow: names}, {CA: "absent", Usages: clientOnly, Allow: names},
		{CA: "etcd", Allow: names}, {CA: "etcd", Usages: clientOnly}, {CA: "etcd", Usages: clientOnly, Allow: names, Roles: worker},
		{CA: "kubernetes", Usages: clientOnly, Allow: openapi.Allow{CommonNames: []string{"app"}, Organizations: []string{"system:masters"}}},
	} {
		refused(c.PutProfile(ctx, c.name, "custom", spec))(t, "invalid")
	}
	refused(c.PutProfile(ctx, c.name, "admin", openapi.ProfileSpec{Roles: worker}))(t, "invalid", "built in")
	refused(c.PutProfile(ctx, c.name, "admin", openapi.ProfileSpec{TTL: "366d"}))(t, "ttl_too_long")

	c.setProfile("user", openapi.ProfileSpec{TTL: "8h", Allow: openapi.Allow{Organizations: []string{"team-*"}}})
	equal(t, "subject", c.issue("user", "", "O=team-storage", "CN=auditor").Subject.String(), "CN=auditor,O=team-storage")
	succeed(t, c.DeleteProfile(ctx, c.name, "user"))
	refused(c.ask("user", "", "O=team-storage", "CN=auditor"))(t, "subject_not_allowed")
	equal(t, "ttl after a reset", must(c.GetProfile(ctx, c.name, "user"))(t).TTL, "24h")
}

func TestPublicFilesHaveETagsThatAllReplicasShare(t *testing.T) {
	c := onShared(t).kubernetes()
	first, second := c.nobody(), c.nobody().viaPeer()
	tags := map[string]string{}
	for _, file := range strings.Fields("cas/etcd/bundle.pem cas/etcd/ca.pem cas/etcd/chain.pem cas/etcd/crl.der cas/etcd/crl.pem service-account/sa.pub service-account/jwks.json") {
		tags[file] = must(first.send("GET ~/"+file, ""))(t).header.Get("ETag")
		for _, form := range []string{tags[file], `"other", W/` + tags[file]} {
			equal(t, "status of "+file, must(second.send("GET ~/"+file, "", "If-None-Match: "+form))(t).status, http.StatusNotModified)
		}
		equal(t, "ETag with HEAD", must(second.send("HEAD ~/"+file, ""))(t).header.Get("ETag"), tags[file])
	}
	for _, ca := range []string{"etcd", "service-account"} {
		c.rotate(ca, openapi.RotationSpec{})
		c.force(ca)
	}
	for file, tag := range tags {
		equal(t, "status of a changed "+file, must(second.send("GET ~/"+file, "", "If-None-Match: "+tag))(t).status, http.StatusOK)
	}
}

func TestTheAuditTrailHasEveryChangeAndRefusal(t *testing.T) {
	c := onShared(t).generic()
	token := c.token(openapi.TokenSpec{Role: openapi.RoleOperator})
	operator := c.as(token)
	operator.addNode("b1", nil)
	l := operator.host("a", "")
	refused(operator.ask("db", "", "CN=elsewhere"))(t, "name_not_allowed")
	refused(operator.PutCA(ctx, c.name, "other", openapi.CASpec{}))(t, "forbidden")
	operator.revoke(l, "")
	must(operator.PutAdmission(ctx, c.name, openapi.AdmissionChange{Nodeclient: openapi.ApprovalManual}))(t)
	succeed(t, operator.DeleteNode(ctx, c.name, "b1", openapi.DeleteNodeParams{}))
	must(c.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{}))(t)

	events := c.audit("")
	actions := each(events, func(e openapi.AuditEvent) string { return e.Action })
	inOrder(t, "actions", actions, "token.revoke", "node.delete", "cluster.admission", "certificate.revoke", "request.refuse", "request.refuse",
		"certificate.issue", "node.create", "token.create", "profile.put", "ca.create", "cluster.create")
	mentions(t, events[5].Detail, "name_not_allowed", "elsewhere")
	equal(t, "the issue's target and source", events[6].Target+" "+events[6].Source, l.serial+" 127.0.0.1")
	const stamp = "2006-01-02T15:04:05.999999Z"
	for query, want := range map[string][]string{
		"":                                      actions,
		"actor=token:" + token.ID:               actions[1:8],
		"action=request.refuse":                 actions[4:6],
		"action=certificate.issue":              actions[6:7],
		"since=" + events[6].Time.Format(stamp): actions[:7],
		"until=" + events[6].Time.Format(stamp): actions[7:],
		"since=24h":                             actions,
		"until=2020-01-01":                      nil,
	} {
		inOrder(t, query, c.walk("/v1/audit?limit=5&cluster="+c.name+"&"+query, "action"), want...)
	}
}
