// Package api is HTTP in and out. A handler decodes, calls one use case and encodes; it decides nothing.
// The generated types of package openapi end here: input.go and output.go convert them to and from the domain's.
package api

import (
	"context"
	"crypto/x509"
	"log/slog"
	"net/http"

	"github.com/go-chi/chi/v5"

	"caserver/internal/access"
	"caserver/internal/edge"
	"caserver/internal/inventory"
	"caserver/internal/issuance"
	"caserver/internal/problem"
	"caserver/internal/registry"
	"caserver/internal/revocation"
	"caserver/internal/rotation"
)

//go:generate go tool -modfile=../../tools/go.mod oapi-codegen -config codegen.yaml ../../openapi/openapi.yaml

// API holds what the handlers call.
type API struct {
	Authenticator *access.Authenticator
	Tokens        *access.Tokens
	Registry      *registry.Registry
	Issuance      *issuance.Service
	Revocation    *revocation.Service
	Rotation      *rotation.Service
	Inventory     *inventory.Inventory
	Metrics       *Metrics
	Failures      edge.Failures
	Log           *slog.Logger

	// Ready fails while signing cannot work.
	Ready func(context.Context) error
	// Trust returns the CAs that verify the service's HTTPS certificate, the one that signed it first, and then
	// those that did once. Both are empty where the system's CAs verify it.
	Trust func(context.Context) (present, past []*x509.Certificate, err error)

	operations  map[route]operation
	concurrency concurrency
}

// Router serves every route of the OpenAPI document, each behind the guard.
func (a *API) Router() (chi.Router, error) {
	var err error
	if a.operations, err = readOperations(); err != nil {
		return nil, err
	}
	a.concurrency = newConcurrency()
	router := chi.NewRouter()
	router.Use(a.observe)
	router.NotFound(func(w http.ResponseWriter, r *http.Request) {
		a.fail(w, r, problem.New(problem.NotFound, "there is no such route. /openapi.yaml lists them all."))
	})
	router.MethodNotAllowed(func(w http.ResponseWriter, r *http.Request) {
		for _, method := range []string{http.MethodGet, http.MethodPut, http.MethodPost, http.MethodDelete} {
			if router.Match(chi.NewRouteContext(), method, r.URL.Path) {
				w.Header().Add("Allow", method)
			}
		}
		a.fail(w, r, problem.New(problem.MethodNotAllowed, "this route does not take %.10s. Use one of %v; with curl, add -X METHOD.", r.Method, w.Header().Values("Allow")))
	})
	HandlerWithOptions(a, ChiServerOptions{
		BaseRouter:       router.With(a.guard),
		ErrorHandlerFunc: func(w http.ResponseWriter, r *http.Request, err error) { a.fail(w, r, explainParameter(err)) },
	})
	return router, nil
}
