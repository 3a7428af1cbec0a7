package service

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"caserver/openapi"
)

const (
	anyone    = "anyone"
	adminOnly = ""
	operators = "operator"
	readers   = "operator viewer global-viewer"
	// Those with a prefix are for a second cluster. They pass a route that names no cluster, and get only their own from it.
	allOperators = operators + " foreign-operator"
	allReaders   = readers + " foreign-operator foreign-viewer"
	nodeItself   = " node"
)

// mayCall says who besides an admin gets past the guard of each route. In a path, the node is cp1; "enroll", "node"
// and "kubelet" are its credentials, and those with "worker" another node's.
var mayCall = map[string]string{
	"GET /healthz": anyone, "GET /readyz": anyone, "GET /openapi.yaml": anyone, "GET /v1/trust.pem": anyone,
	"GET /metrics": allReaders,
	"GET /v1/whoami": allReaders + " signer kube-signer group enroll node kubelet worker-enroll worker-node worker-kubelet" +
		" foreign-signer foreign-kube-signer foreign-enroll foreign-node foreign-kubelet",

	"GET /v1/clusters":    allReaders,
	"GET ~":               readers + " kube-signer node worker-node",
	"PUT ~":               adminOnly,
	"DELETE ~":            adminOnly,
	"POST ~/import":       adminOnly,
	"POST ~/import/nodes": operators,
	"PUT ~/admission":     operators,

	"GET ~/nodes":                   readers + " kube-signer",
	"GET ~/nodes/{node}":            readers + nodeItself + " kube-signer",
	"PUT ~/nodes/{node}":            operators,
	"DELETE ~/nodes/{node}":         operators,
	"POST ~/nodes/{node}/revoke":    operators,
	"POST ~/nodes/{node}/readmit":   operators,
	"PUT ~/nodes/{node}/admission":  operators,
	"GET ~/nodes/{node}/assignment": readers + nodeItself + " enroll",
	"POST ~/nodes/{node}/report":    operators + nodeItself,
	"POST ~/nodes/{node}/lease":     operators + nodeItself,

	"GET ~/profiles":              readers + " signer",
	"GET ~/profiles/{profile}":    readers + " signer",
	"PUT ~/profiles/{profile}":    adminOnly,
	"DELETE ~/profiles/{profile}": adminOnly,
	"POST ~/sign/{profile}":       operators + nodeItself + " signer enroll kubelet",

	"GET ~/requests":               readers,
	"GET ~/requests/{id}":          readers,
	"POST ~/requests/{id}/approve": operators,
	"POST ~/requests/{id}/deny":    operators,

	"GET ~/cas":                                       readers,
	"GET ~/cas/{ca}":                                  readers,
	"PUT ~/cas/{ca}":                                  adminOnly,
	"POST ~/cas/{ca}/certificate":                     adminOnly,
	"GET ~/cas/{ca}/bundle.pem":                       anyone,
	"GET ~/cas/{ca}/ca.pem":                           anyone,
	"GET ~/cas/{ca}/chain.pem":                        anyone,
	"GET ~/cas/{ca}/crl.der":                          anyone,
	"GET ~/cas/{ca}/crl.pem":                          anyone,
	"GET ~/cas/{ca}/generations/{generation}/crl.der": anyone,
	"GET ~/cas/{ca}/generations/{generation}/crl.pem": anyone,
	"GET ~/cas/{ca}/rotation":                         readers,
	"POST ~/cas/{ca}/rotation":                        adminOnly,
	"POST ~/cas/{ca}/rotation/plan":                   adminOnly,
	"POST ~/rotation":                                 adminOnly,
	"POST ~/rotation/plan":                            adminOnly,
	"POST ~/cas/{ca}/rotation/advance":                adminOnly,
	"POST ~/cas/{ca}/rotation/abort":                  adminOnly,
	"POST ~/cas/{ca}/rotation/rollback":               adminOnly,

	"GET ~/service-account/sa.key":    "enroll node",
	"GET ~/service-account/sa.pub":    anyone,
	"GET ~/service-account/jwks.json": anyone,

	"GET /v1/tokens":             allOperators,
	"POST /v1/tokens":            allOperators + " node worker-node foreign-node",
	"DELETE /v1/tokens/{id}":     allOperators,
	"POST /v1/tokens/self/renew": "kube-signer foreign-kube-signer",

	"GET /v1/certificates":                  allReaders,
	"GET /v1/certificates/{serial}":         allReaders,
	"POST /v1/certificates/{serial}/revoke": allOperators,
	"POST /v1/revocations":                  allOperators,
	"GET /v1/expiry":                        allReaders,
	"GET /v1/audit":                         allOperators,
}

// credentials makes one of each kind for the cluster, which all end in an hour if brief is set.
func (c *cluster) credentials(prefix string, brief bool) map[string]*cluster {
	ttl := map[bool]string{true: "1h", false: "30d"}[brief]
	all := map[string]*cluster{}
	for _, spec := range []openapi.TokenSpec{
		{Role: openapi.RoleOperator}, {Role: openapi.RoleViewer}, {Role: openapi.RoleKubeSigner},
		{Role: openapi.RoleSigner, Profiles: []string{"kubelet"}}, {Role: openapi.RoleEnroll, Node: "cp1"},
	} {
		spec.TTL = ttl
		all[prefix+string(spec.Role)] = c.as(c.token(spec))
	}
	for _, profile := range []string{"node", "kubelet"} {
		all[prefix+profile] = c.showing(c.issueWith(newKey(c.t), profile, openapi.SignRequest{Node: "cp1", TTL: ttl}))
	}
	return all
}

func TestEveryRouteWithEveryKindOfCredential(t *testing.T) {
	c := onOwn(t).kubernetes()
	ended := c.credentials("revoked-", false)
	ended["revoked-admin"] = c.as(must(c.CreateToken(ctx, openapi.TokenSpec{Role: openapi.RoleAdmin}))(t))
	for _, holder := range ended {
		if actor := must(holder.GetIdentity(ctx))(t).Actor; strings.HasPrefix(actor, "token:") {
			must(c.DeleteToken(ctx, actor, openapi.DeleteTokenParams{}))(t)
		}
	}
	must(c.Revoke(ctx, openapi.RevokeSelection{Cluster: c.name, Holder: "cp1"}))(t)
	for name, holder := range c.credentials("expired-", true) {
		must(holder.GetIdentity(ctx))(t)
		ended[name] = holder
	}
	c.service.Advance(time.Hour)
	ended["none"] = c.nobody()
	ended["guessed"] = c.as(&openapi.Token{Token: c.service.AdminToken[:len(c.service.AdminToken)-8] + "aaaaaaaa"})
	ended["admin.conf"] = c.showing(c.issue("admin", "cp1"))

	live := c.credentials("", false)
	maps.Copy(live, c.another().kubernetes().credentials("foreign-", false))
	live["admin"] = c
	live["global-viewer"] = c.as(must(c.CreateToken(ctx, openapi.TokenSpec{Role: openapi.RoleViewer}))(t))
	live["group"] = c.as(c.token(openapi.TokenSpec{Role: openapi.RoleEnroll, Roles: member}))
	live["worker-enroll"], live["worker-node"], live["worker-kubelet"] = c.as(c.enrolment("w1")), c.asNode("w1"), c.showing(c.issue("kubelet", "w1"))

	var routes []string
	for path, item := range document().Paths.Map() {
		for method := range item.Operations() {
			routes = append(routes, method+" "+strings.Replace(path, "/v1/clusters/{cluster}", "~", 1))
		}
	}
	sameSet(t, "routes with a rule", slices.Collect(maps.Keys(mayCall)), routes...)

	var calls sync.WaitGroup
	for name, holder := range live {
		calls.Go(func() {
			for route, allowed := range mayCall {
				wanted := allowed == anyone || name == "admin" || slices.Contains(strings.Fields(allowed), name)
				if r := holder.named(c.name).probe(route); (r.status != http.StatusForbidden) != wanted || rejected(r) {
					t.Errorf("%s with %s, for which allowed is %t: %d %.200s", route, name, wanted, r.status, r.body)
				}
			}
		})
	}
	for name, holder := range ended {
		calls.Go(func() {
			for route, allowed := range mayCall {
				if r := holder.probe(route); rejected(r) == (allowed == anyone) {
					t.Errorf("%s with %s: %d %.200s", route, name, r.status, r.body)
				}
			}
		})
	}
	calls.Wait()
}

func rejected(r reply) bool {
	return r.status == http.StatusUnauthorized || r.status == http.StatusTooManyRequests
}

// probe calls a route so that it changes nothing that another probe depends on: with a body that its handler refuses,
// or for something that does not exist.
func (c *cluster) probe(route string) reply {
	node, body := "cp1", `{"probe": true}`
	switch route {
	case "DELETE ~/nodes/{node}":
		node = "absent"
	case "POST ~/sign/{profile}":
		route, body = route+"?node=cp1&dry_run=true", csrFor(c.t, newKey(c.t))
	}
	line := strings.NewReplacer("{node}", node, "{profile}", "kubelet", "{ca}", "etcd", "{generation}", "1", "{id}", "absent", "{serial}", "01").Replace(route)
	r, err := c.send(line, body, acceptJSON)
	if r.status == 0 || r.status > 500 {
		c.t.Errorf("%s: %v", line, err)
	}
	return r
}

func TestACredentialOfOneClusterSeesNothingOfAnother(t *testing.T) {
	c := onShared(t).generic()
	l, token := c.host("secret", ""), c.token(openapi.TokenSpec{Role: openapi.RoleEnroll, Roles: worker})
	foreign := c.another().generic().asRole(openapi.RoleOperator)
	for _, path := range []string{"/metrics", "/v1/clusters", "/v1/certificates", "/v1/expiry?within=365d", "/v1/tokens", "/v1/audit"} {
		if body := must(foreign.send("GET "+path, ""))(t).body; strings.Contains(body, `"`+c.name+`"`) || strings.Contains(body, "secret") {
			t.Errorf("%s shows the other cluster: %s", path, body)
		}
	}
	for _, path := range []string{"/v1/certificates", "/v1/expiry", "/v1/tokens", "/v1/audit"} {
		refused(foreign.send("GET "+path+"?cluster="+c.name, ""))(t, "forbidden")
	}
	refused(foreign.GetCertificate(ctx, l.serial))(t, "not_found")
	refused(foreign.RevokeCertificate(ctx, l.serial, openapi.RevokeRequest{}))(t, "not_found")
	refused(foreign.Revoke(ctx, openapi.RevokeSelection{Certificate: l.pem()}))(t, "not_found")
	refused(foreign.Revoke(ctx, openapi.RevokeSelection{Key: l.pem()}))(t, "not_found")
	refused(foreign.Revoke(ctx, openapi.RevokeSelection{Cluster: c.name, Holder: "secret.db.example.com"}))(t, "forbidden")
	refused(foreign.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{}))(t, "not_found")
	refused(foreign.CreateToken(ctx, openapi.TokenSpec{Role: openapi.RoleEnroll, Cluster: c.name, Roles: worker}))(t, "forbidden")
	equal(t, "state", c.record(l).State, openapi.CertificateStateCurrent)
}
