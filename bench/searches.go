package main

import (
	"crypto/tls"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"strings"

	"caserver/openapi"
)

// The searches name things that both sizes have. Some match nearly everything, some little, and some nothing,
// which is the hard case for a query that stops at a page.
var (
	inventoryFilters = []string{
		"", "cluster=prod", "cluster=system", "ca=etcd", "ca=serving", "profile=kubelet", "profile=user", "holder=prod-node-5",
		"name=prod-node-5", "name=10.0.0.5", "name=kubernetes", "name=nothing.example.com", "cluster=prod&profile=apiserver", "cluster=prod&ca=etcd",
		"cluster=system&profile=kubelet", "ca=node&profile=kubelet", "ca=services", "cluster=prod&ca=services", "ca=kubernetes", "name=localhost", "name=10.0.0.2", "name=10.0.0.90", "holder=cp1", "name=cp1", "cluster=system&holder=cp1",
		"name=localhost&cluster=prod", "name=10.0.0.5&ca=kubernetes&profile=kubelet-serving",
	}
	inventoryStates = []string{"", "state=current", "state=superseded", "state=revoked", "state=expired", "expires_within=30d", "state=current&expires_within=60d", "state=revoked&expires_within=40d"}
	expiryFilters   = []string{"", "within=30d", "cluster=prod", "cluster=system", "cluster=prod&within=90d"}
	auditFilters    = []string{
		"", "cluster=prod", "cluster=system", "actor=node:prod-node-5", "action=certificate.issue", "action=node.create", "action=certificate.import",
		"since=24h", "until=200d", "cluster=system&action=node.create", "cluster=prod&actor=token:seed",
	}
	consolePages = []string{
		"", "?span=1y", "/expiry", "/clusters/prod", "/clusters/prod/nodes", "/clusters/prod/nodes?show=attention", "/clusters/prod/nodes/prod-node-0",
		"/clusters/prod/requests", "/clusters/prod/cas/kubernetes", "/certificates", "/certificates?q=prod-node-5", "/certificates?state=current&cluster=prod",
	}
)

// A browser fetches URLs, with the administrator's token and any cookie that it is given.
type browser struct {
	*http.Client
	service *service
}

func (s *service) browser() browser {
	return browser{&http.Client{Jar: must(cookiejar.New(nil)), Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: s.trust}}}, s}
}

func (b browser) get(path string) (body []byte, err error) {
	request := must(http.NewRequestWithContext(b.service.lab.ctx, http.MethodGet, b.service.url()+path, nil))
	request.Header.Set("Authorization", "Bearer "+b.service.token)
	err = attempt(func() {
		response := must(b.Do(request))
		defer response.Body.Close()
		if body = must(io.ReadAll(response.Body)); response.StatusCode != http.StatusOK {
			fail("%s: %.300s", response.Status, body)
		}
	})
	return body, err
}

func (t *tour) walkSearches() {
	b := t.browser()
	defer b.CloseIdleConnections()
	must(b.get("/healthz"))
	search := func(step, path, filters string) {
		t.time(strings.TrimSpace(step + " " + filters))(b.get(path + "?" + filters))
	}
	for _, filter := range inventoryFilters {
		for _, state := range inventoryStates {
			search(inventoryStep, "/v1/certificates", strings.Trim(filter+"&"+state, "&"))
		}
	}
	for _, filter := range expiryFilters {
		search(inventoryStep+", expiry", "/v1/expiry", filter)
	}
	for _, filter := range auditFilters {
		search("audit", "/v1/audit", filter)
	}

	// All lists in order of time share one form of cursor, so one from long ago in the audit trail is a deep one
	// in the inventory too.
	for _, deep := range []struct{ age, filters string }{{"280d", ""}, {"280d", "cluster=prod"}, {"190d", "state=expired"}, {"50d", "state=revoked"}} {
		page := decode[openapi.AuditList](must(b.get("/v1/audit?action=certificate.issue&limit=1&until=" + deep.age)))
		t.time(strings.TrimSpace(inventoryStep + ", from a cursor " + deep.age + " deep " + deep.filters))(b.get("/v1/certificates?cursor=" + page.NextCursor + "&" + deep.filters))
	}
}

func (t *tour) walkConsole() {
	b := t.browser()
	defer b.CloseIdleConnections()
	must(b.PostForm(t.url()+"/ui/sign-in", url.Values{"token": {t.token}})).Body.Close()
	for _, page := range consolePages {
		t.time(consoleStep + " /ui" + page)(b.get("/ui" + page))
	}
	serial := must(t.ListCertificates(t.lab.ctx, openapi.ListCertificatesParams{Holder: nodeName(mainCluster, 5)})).Items[0].Serial
	t.time(consoleStep + " /ui/certificates/SERIAL")(b.get("/ui/certificates/" + serial))
}
