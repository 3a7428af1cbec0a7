package console_test

import (
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"caserver/openapi"
)

const secret = "vault"

// paths lists one page of each kind that is about a cluster.
func paths(cluster string) []string {
	at := "/ui/clusters/" + cluster
	return []string{at, at + "/nodes", at + "/nodes/n1", at + "/requests", at + "/cas/db", "/ui/certificates?cluster=" + cluster, "/ui/expiry?cluster=" + cluster}
}

func TestNoPageShowsAnythingWithoutASession(t *testing.T) {
	s := newSite(t)
	s.addNodes("data", "n1")
	serial := s.sign("data", "service", secret, "").Serial
	b := visit(t, s.Service)
	for _, path := range append(paths("data"), "/ui", "/ui/certificates/"+serial, "/ui/nowhere") {
		b.get(path, "Authorization", "Bearer "+s.AdminToken).is(http.StatusUnauthorized).says("Sign in to the console").hides(secret)
	}
	if to := b.get("/").is(http.StatusSeeOther).Header.Get("Location"); to != "/ui" {
		t.Errorf("/ leads to %q", to)
	}
	// A link from another site comes without the cookie, and must neither end the session nor strand the visitor.
	arrival := b.get("/ui/clusters/data", "Sec-Fetch-Site", "cross-site")
	if arrival.link("Continue") != "/ui/clusters/data" || len(arrival.Cookies()) > 0 {
		t.Errorf("an arrival from elsewhere gets %v and %s", arrival.Cookies(), arrival.source)
	}
}

func TestTokenOfOneClusterSeesNoOther(t *testing.T) {
	s := newSite(t)
	s.addNodes("data", "n1")
	s.sign("data", "service", "own", "")
	s.addCluster(secret, "n1")
	hidden := s.sign(secret, "service", "other", "").Serial
	s.sign(secret, "guarded", "other", "")
	for _, role := range []openapi.Role{openapi.RoleViewer, openapi.RoleOperator} {
		b := s.signIn(s.token(openapi.TokenSpec{Role: role, Cluster: "data"}).Token)
		b.get("/ui").says("data is healthy", "Certificates in use 1 ", "Nodes 1 ", "To approve 0", "1 certificate in the next 90 days")
		for _, p := range b.crawl() {
			p.hides(secret, hidden, "system")
		}
		for _, path := range append(paths(secret), "/ui/clusters/VAULT", "/ui/clusters/absent") {
			b.get(path).is(http.StatusForbidden).says(`This credential is for cluster "data"`).hides(hidden)
		}
		b.get("/ui/certificates/" + hidden).is(http.StatusNotFound)
		b.get("/ui/certificates?q=" + hidden).is(http.StatusOK).says("No certificate matches")
		b.get("/ui/certificates?q=other").is(http.StatusOK).says("No certificate matches")
	}
	trail := must(s.Admin.ListAudit(t.Context(), openapi.ListAuditParams{Cluster: "data", Action: "request.refuse", Limit: 1}))
	if len(trail.Items) == 0 || !strings.HasPrefix(trail.Items[0].Target, "GET /ui/") {
		t.Errorf("the refusals are not in the audit trail: %v", trail.Items)
	}
}

func TestOnlyATokenThatMayReadSignsIn(t *testing.T) {
	s := newSite(t)
	s.addNodes("data", "n1")
	b := visit(t, s.Service)
	for token, want := range map[string]string{
		s.token(openapi.TokenSpec{Role: openapi.RoleSigner, Cluster: "data", Profiles: []string{"service"}}).Token: "role signer may not",
		s.token(openapi.TokenSpec{Role: openapi.RoleEnroll, Cluster: "data", Node: "n1"}).Token:                    "role enroll may not",
		s.AdminToken + "a": "The token is unknown",
		"my-password":      "That is not a caserver token",
	} {
		if p := b.post("/ui/sign-in", url.Values{"token": {token}}).says(want, "Sign in to the console").hides(token); len(p.Cookies()) > 0 {
			t.Errorf("a refusal sets %v", p.Cookies())
		}
	}
	s.signIn("\ufeff " + s.AdminToken + "\r\n").get("/ui").is(http.StatusOK)
	if strings.Contains(s.Log(), s.AdminToken) {
		t.Error("the log holds the token")
	}
}

func TestCookieIsNoCredentialForTheAPI(t *testing.T) {
	s := newSite(t)
	b := visit(t, s.Service)
	cookie := b.post("/ui/sign-in", url.Values{"token": {s.AdminToken}}).Cookies()[0]
	if !cookie.Secure || !cookie.HttpOnly || cookie.SameSite != http.SameSiteStrictMode || !strings.HasPrefix(cookie.Name, "__Host-") || strings.Contains(cookie.Value, "cas_") {
		t.Errorf("the cookie is %s", cookie)
	}
	b.get("/ui").is(http.StatusOK).hides(s.AdminToken, cookie.Value)
	b.get("/v1/clusters").is(http.StatusUnauthorized)
	b.get("/v1/clusters", "Authorization", "Bearer "+cookie.Value).is(http.StatusUnauthorized)
	for _, damaged := range []string{cookie.Value[4:], cookie.Value[:20], s.AdminToken, "!"} {
		visit(t, s.Service).get("/ui", "Cookie", cookie.Name+"="+damaged).is(http.StatusUnauthorized).says("Your session has ended")
	}
}

func TestSessionHoldsOnEveryReplicaUntilItsTokenIsRevoked(t *testing.T) {
	s := newSite(t)
	token := s.token(openapi.TokenSpec{Role: openapi.RoleViewer})
	b := s.signIn(token.Token)
	other := visit(t, s.Replica())
	other.client.Jar = b.client.Jar
	other.get("/ui").is(http.StatusOK)
	if _, err := s.Admin.DeleteToken(t.Context(), token.ID, openapi.DeleteTokenParams{}); err != nil {
		t.Fatal(err)
	}
	other.get("/ui").is(http.StatusUnauthorized).says("was revoked")
	b.get("/ui").is(http.StatusUnauthorized).hides("was revoked")
}

func TestSessionEndsBySigningOutOrWithTime(t *testing.T) {
	s := newSite(t)
	leaving, staying, brief := s.signIn(s.AdminToken), s.signIn(s.AdminToken), s.signIn(s.token(openapi.TokenSpec{Role: openapi.RoleViewer, TTL: "1h"}).Token)
	leaving.post("/ui/sign-out", nil).is(http.StatusSeeOther)
	leaving.get("/ui").is(http.StatusUnauthorized)
	s.Advance(11 * time.Hour)
	brief.get("/ui").is(http.StatusUnauthorized).says("The token expired")
	staying.get("/ui").is(http.StatusOK)
	s.Advance(time.Hour)
	staying.get("/ui").is(http.StatusUnauthorized).says("Your session has ended")
}

func TestFormsComeOnlyFromTheConsoleAndAreSmall(t *testing.T) {
	s := newSite(t)
	b, form := s.signIn(s.AdminToken), url.Values{"token": {s.AdminToken}}
	for _, path := range []string{"/ui/sign-in", "/ui/sign-out"} {
		for _, p := range []*page{
			b.post(path, form, "Sec-Fetch-Site", "cross-site").is(http.StatusForbidden),
			b.post(path, form, "Sec-Fetch-Site", "same-site").is(http.StatusForbidden),
			b.post(path, form, "Origin", "https://elsewhere.example").is(http.StatusForbidden),
			b.post(path, url.Values{"token": {s.AdminToken}, "rest": {strings.Repeat("x", 8<<10)}}).is(http.StatusBadRequest).says("8 KiB"),
		} {
			if len(p.Cookies()) > 0 {
				t.Errorf("a refused form sets %v", p.Cookies())
			}
		}
	}
	b.post("/ui/sign-in?token="+s.AdminToken, nil).is(http.StatusUnauthorized)
	b.post("/ui/sign-in", form, "Origin", s.URL).is(http.StatusSeeOther)
	b.post("/ui/clusters/data", nil).is(http.StatusMethodNotAllowed)
}

func TestSigningInLeadsOnlyIntoTheConsole(t *testing.T) {
	s := newSite(t)
	b := visit(t, s.Service)
	for next, want := range map[string]string{
		"/ui/certificates?q=a+b":              "/ui/certificates?q=a+b",
		"https://elsewhere.example/ui/expiry": "/ui/expiry",
		"//elsewhere.example":                 "/ui",
		`/ui/../\elsewhere.example`:           "/ui",
		"/v1/clusters":                        "/ui",
		"":                                    "/ui",
	} {
		if to := b.post("/ui/sign-in", url.Values{"token": {s.AdminToken}, "next": {next}}).Header.Get("Location"); to != want {
			t.Errorf("%q leads to %q, not %q", next, to, want)
		}
	}
}
