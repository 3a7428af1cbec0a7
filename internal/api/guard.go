package api

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"runtime/debug"
	"strings"
	"time"

	"github.com/go-chi/chi/v5"

	"caserver/internal/access"
	"caserver/internal/edge"
	"caserver/internal/problem"
)

// A call is what has been learnt about one request. It travels in the request's context.
type call struct {
	cluster string
	// caller was checked against the database for this very request. Otherwise it is nil.
	caller *access.Caller
	// credential is set instead on the two routes that may go on from the cache; see authenticate.
	credential *access.CachedCredential
	// code is that of the failure, if any.
	code problem.Code
}

type callKey struct{}

func callOf(r *http.Request) *call { return r.Context().Value(callKey{}).(*call) }

// callerOf returns who the guard let through. It is nil on a public route, and on those that take a cached credential.
func callerOf(r *http.Request) *access.Caller { return callOf(r).caller }

type statusRecorder struct {
	http.ResponseWriter
	status int
}

func (w *statusRecorder) WriteHeader(status int) {
	w.status = status
	w.ResponseWriter.WriteHeader(status)
}

func (w *statusRecorder) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// observe starts a call, and times and logs it. It logs the route and not the URL, which holds users' text.
func (a *API) observe(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		began, recorder := time.Now(), &statusRecorder{w, http.StatusOK}
		ctx, cancel := context.WithTimeout(r.Context(), edge.RequestTimeout)
		defer cancel()
		r = r.WithContext(context.WithValue(ctx, callKey{}, &call{}))
		routing := chi.RouteContext(ctx)
		if r.Method == http.MethodHead {
			routing.RouteMethod = http.MethodGet
		}
		defer func() {
			if cause := recover(); cause != nil {
				a.fail(recorder, r, fmt.Errorf("panic: %v\n%s", cause, debug.Stack()))
			}
			a.record(r, routing.RoutePattern(), recorder.status, time.Since(began))
		}()
		next.ServeHTTP(recorder, r)
	})
}

// guard lets a request reach its handler only with a credential that the operation's rule allows.
func (a *API) guard(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		routing := chi.RouteContext(r.Context())
		op := a.operations[route{routing.RouteMethod, routing.RoutePattern()}]
		if err := a.checkRequest(r, op, routing); err != nil {
			a.fail(w, r, err)
			return
		}
		release, err := a.concurrency.acquire(r.Context(), op.id)
		if err != nil {
			a.fail(w, r, err)
			return
		}
		defer release()
		next.ServeHTTP(w, r)
	})
}

// checkRequest tells a stranger only that it is one, whatever else is wrong with the request.
func (a *API) checkRequest(r *http.Request, op operation, routing *chi.Context) error {
	c := callOf(r)
	malformed := normalisePath(r, &routing.URLParams)
	if malformed == nil {
		c.cluster, malformed = routing.URLParam("cluster"), checkQuery(r, op.query)
	}
	if access.Public(op.id) {
		return malformed
	}
	if err := a.authenticate(r, c, op.id); err != nil || malformed != nil {
		return cmp.Or(err, malformed)
	}
	return c.presenter().Authorize(op.id, c.cluster, routing.URLParam("node"))
}

// authenticate sets a call's caller. Two operations get a cached credential instead: signing, whose commit checks it,
// and a scrape while the database is down, which is told no more than that and this replica's counters.
func (a *API) authenticate(r *http.Request, c *call, operation string) (err error) {
	presented := Presented(r)
	if operation == "sign" {
		if credential, ok := a.Authenticator.Cached(presented); ok {
			c.credential = &credential
			return nil
		}
	}
	c.caller, err = a.Authenticator.Authenticate(r.Context(), presented)
	switch {
	case operation == "sign" && err == nil:
		c.caller, c.credential = nil, new(c.caller.Cached())
	case operation == "getMetrics" && problem.CodeOf(err) == problem.Unavailable:
		if credential, ok := a.Authenticator.Cached(presented); ok {
			c.credential, err = &credential, nil
		}
	}
	return err
}

// presenter returns whose credential the call came with, checked now or not, or nil. A credential's role and scope never change.
func (c *call) presenter() *access.Caller {
	if c.credential != nil {
		return c.credential.Unconfirmed()
	}
	return c.caller
}

// Presented reads a request's credentials.
func Presented(r *http.Request) access.Presented {
	p := access.Presented{Source: edge.Source(r)}
	if p.Token = r.Header.Get("Authorization"); len(p.Token) > 7 && strings.EqualFold(p.Token[:7], "Bearer ") {
		p.Token = strings.TrimSpace(p.Token[7:])
	}
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		p.Certificate = r.TLS.PeerCertificates[0]
	}
	return p
}
