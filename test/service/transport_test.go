package service

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/go-chi/chi/v5"

	"caserver/openapi"
)

var document = sync.OnceValue(func() *openapi3.T {
	doc, err := openapi3.NewLoader().LoadFromData(openapi.Spec)
	if err == nil {
		err = doc.Validate(ctx)
	}
	if err != nil {
		panic(err)
	}
	return doc
})

var documentedRoutes = sync.OnceValue(func() *chi.Mux {
	routes := chi.NewMux()
	for path, item := range document().Paths.Map() {
		for method := range item.Operations() {
			routes.Method(method, path, http.NotFoundHandler())
		}
	}
	return routes
})

// checked fails the test on any reply that the OpenAPI document does not describe, and on any failure of the service.
type checked struct {
	t    *testing.T
	next http.RoundTripper
}

func (c checked) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := c.next.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(response.Body)
	response.Body.Close()
	if err != nil {
		return nil, err
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	if response.StatusCode == http.StatusInternalServerError {
		c.t.Errorf("%s %s made the service fail", request.Method, request.URL.Path)
	}
	path := documentedRoutes().Find(chi.NewRouteContext(), request.Method, request.URL.EscapedPath())
	if path == "" {
		return response, nil
	}
	item := document().Paths.Value(path)
	route := &routers.Route{Spec: document(), Path: path, PathItem: item, Method: request.Method, Operation: item.GetOperation(request.Method)}
	if err := openapi3filter.ValidateResponse(ctx, &openapi3filter.ResponseValidationInput{
		RequestValidationInput: &openapi3filter.RequestValidationInput{Request: request, Route: route},
		Status:                 response.StatusCode, Header: response.Header, Body: io.NopCloser(bytes.NewReader(body)),
		Options: &openapi3filter.Options{IncludeResponseStatus: true},
	}); err != nil {
		c.t.Errorf("the reply to %s %s departs from the OpenAPI document: %v", request.Method, path, err)
	}
	return response, nil
}

type reply struct {
	status int
	header http.Header
	body   string
}

const (
	sendJSON   = "Content-Type: application/json"
	acceptJSON = "Accept: application/json"
)

// send makes a request as curl would. In the line, as in "GET ~/nodes", a tilde stands for the cluster's path.
// A problem document is also returned as the error.
func (c *cluster) send(line, body string, headers ...string) (reply, error) {
	return c.stream(line, strings.NewReader(body), headers...)
}

func (c *cluster) stream(line string, body io.Reader, headers ...string) (reply, error) {
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequest(method, c.service.URL+strings.Replace(path, "~", "/v1/clusters/"+c.name, 1), body)
	if err != nil {
		return reply{}, err
	}
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	if c.config.Token != "" {
		request.Header.Set("Authorization", "Bearer "+c.config.Token)
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return reply{}, err
	}
	text, err := io.ReadAll(response.Body)
	r := reply{response.StatusCode, response.Header, string(text)}
	if err != nil || r.status < 400 {
		return r, err
	}
	problem := &openapi.Problem{}
	return r, cmp.Or(json.Unmarshal(text, problem), error(problem))
}

func TestAScrapeGivesTheEndOfTheHTTPSCertificate(t *testing.T) {
	c := onShared(t)
	reply := must(c.service.HTTP().Get(c.service.URL + "/healthz"))(t)
	defer reply.Body.Close()
	equal(t, "its expiry", c.scrape().value("https_expiry_timestamp_seconds"), int(reply.TLS.PeerCertificates[0].NotAfter.Unix()))
}
