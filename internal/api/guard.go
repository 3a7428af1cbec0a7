package api

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"runtime/debug"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/go-chi/chi/v5"
	"sigs.k8s.io/yaml"

	"caserver/internal/access"
	"caserver/internal/edge"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

type route struct{ method, pattern string }

// An operation is what the OpenAPI document says about a route.
type operation struct {
	id    string
	query []string
}

func readOperations() (map[route]operation, error) {
	type parameter struct {
		Name string
		Ref  string `json:"$ref"`
	}
	type described struct {
		OperationID string
		Parameters  []parameter
	}
	var spec struct {
		Paths      map[string]struct{ Get, Put, Post, Delete described }
		Components struct{ Parameters map[string]parameter }
	}
	if err := yaml.Unmarshal(openapi.Spec, &spec); err != nil {
		return nil, err
	}
	operations := map[route]operation{}
	for pattern, path := range spec.Paths {
		for method, d := range map[string]described{http.MethodGet: path.Get, http.MethodPut: path.Put, http.MethodPost: path.Post, http.MethodDelete: path.Delete} {
			op := operation{id: d.OperationID}
			for _, p := range d.Parameters {
				if p.Ref != "" {
					p = spec.Components.Parameters[strings.TrimPrefix(p.Ref, "#/components/parameters/")]
				}
				op.query = append(op.query, p.Name)
			}
			operations[route{method, pattern}] = op
		}
	}
	return operations, nil
}

// An exchange is one request's reply, and what has been learnt about the request.
type exchange struct {
	http.ResponseWriter
	status int
	code   problem.Code
	caller *access.Caller
	// unconfirmed says that the caller is from memory, and that its credential may have ended since.
	unconfirmed bool
	cluster     string
}

func (e *exchange) WriteHeader(status int) {
	e.status = status
	e.ResponseWriter.WriteHeader(status)
}

func (e *exchange) Unwrap() http.ResponseWriter { return e.ResponseWriter }

// callerOf returns who the guard let through. It is nil on a public route.
func callerOf(w http.ResponseWriter) *access.Caller { return w.(*exchange).caller }

// observe times and logs every request. It logs the route and not the URL, which holds users' text.
func (a *API) observe(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		began, e := time.Now(), &exchange{ResponseWriter: w, status: http.StatusOK}
		routing := chi.RouteContext(r.Context())
		if r.Method == http.MethodHead {
			routing.RouteMethod = http.MethodGet
		}
		defer func() {
			if cause := recover(); cause != nil {
				a.fail(e, r, fmt.Errorf("panic: %v\n%s", cause, debug.Stack()))
			}
			a.account(e, r, routing.RoutePattern(), time.Since(began))
		}()
		next.ServeHTTP(e, r)
	})
}

// guard lets a request reach its handler only with a credential that the operation's rule allows.
func (a *API) guard(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), edge.RequestTimeout)
		defer cancel()
		r = r.WithContext(ctx)
		routing := chi.RouteContext(ctx)
		op := a.operations[route{routing.RouteMethod, routing.RoutePattern()}]
		if err := a.admit(w.(*exchange), r, op); err != nil {
			a.fail(w, r, err)
			return
		}
		done, err := a.turns.take(ctx, op.id)
		if err != nil {
			a.fail(w, r, err)
			return
		}
		defer done()
		next.ServeHTTP(w, r)
	})
}

func (a *API) admit(e *exchange, r *http.Request, op operation) error {
	routing := chi.RouteContext(r.Context())
	malformed := normalisePath(r, &routing.URLParams)
	if malformed == nil {
		e.cluster, malformed = routing.URLParam("cluster"), checkQuery(r, op.query)
	}
	if access.Public(op.id) {
		return malformed
	}
	presented := Presented(r)
	authorize := func() error { return e.caller.Authorize(op.id, e.cluster, routing.URLParam("node")) }
	// The calls that a whole fleet makes check the credential in their own query, so they need none here.
	if byAgent := presented.Token == "" && (op.id == "getAssignment" || op.id == "postReport"); (byAgent || op.id == "sign") && malformed == nil {
		if e.caller = a.Access.Remembered(presented); e.caller != nil && authorize() == nil {
			e.unconfirmed = true
			return nil
		}
	}
	var err error
	e.caller, err = a.Access.Authenticate(r.Context(), presented)
	// A scrape must be able to learn that the database is away.
	if op.id == "getMetrics" && problem.CodeOf(err) == problem.Unavailable {
		if e.caller = a.Access.Remembered(presented); e.caller != nil {
			err = nil
		}
	}
	switch {
	case err != nil:
		return err
	case malformed != nil:
		return malformed
	}
	return authorize()
}

// confirm checks a credential that the guard took from memory.
func (a *API) confirm(e *exchange, r *http.Request) (err error) {
	if e.unconfirmed {
		e.unconfirmed = false
		e.caller, err = a.Access.Authenticate(r.Context(), Presented(r))
	}
	return err
}

// confirming makes a call that confirms a remembered certificate itself. If that fails, the certificate is read
// afresh, since its cluster may merely have changed.
func (a *API) confirming(w http.ResponseWriter, r *http.Request, call func(store.Remembered) error) error {
	e := w.(*exchange)
	if e.unconfirmed && call(store.Remembered{Serial: e.caller.Serial, ClusterRevision: e.caller.ClusterRevision}) == nil {
		return nil
	}
	if err := a.confirm(e, r); err != nil {
		return err
	}
	return call(store.Remembered{})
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

func plainText(text string) bool {
	return utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) })
}

// normalisePath rewrites the route's parameters in place, so that the guard and the handler see the same names.
func normalisePath(r *http.Request, params *chi.RouteParams) (err error) {
	for i, key := range params.Keys {
		value := params.Values[i]
		if r.URL.RawPath != "" {
			value, _ = url.PathUnescape(value)
		}
		switch key {
		case "cluster", "profile":
			value, err = policy.ParseLabel(key, value)
		case "ca":
			value, err = policy.ParseLabel("CA", value)
		case "node":
			value, err = policy.ParseNodeName(value)
		default:
			if !plainText(value) || strings.Contains(value, "%") {
				err = problem.New(problem.BadRequest, "the %s in the path holds characters that it cannot have", key)
			}
		}
		if err != nil {
			return err
		}
		params.Values[i] = value
	}
	return nil
}

// checkQuery refuses what would otherwise be ignored, since a mistyped filter or ttl changes the result.
func checkQuery(r *http.Request, known []string) error {
	if r.URL.RawQuery == "" {
		return nil
	}
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return problem.New(problem.BadRequest, "the query cannot be read; join parameters with & and percent-encode their values")
	}
	changed := false
	for _, name := range slices.Sorted(maps.Keys(query)) {
		switch values := query[name]; {
		case !slices.Contains(known, name):
			return problem.New(problem.BadRequest, "query parameter %.30q is unknown. This route takes: %s.", name, policy.Summary(known))
		case len(values) > 1 || !plainText(values[0]):
			return problem.New(problem.BadRequest, "query parameter %q must be given once, as plain UTF-8 text", name)
		// A bare switch must not read as left out, which would issue for real.
		case name == "dry_run" && slices.Contains(strings.Split(r.URL.RawQuery, "&"), name):
			query.Set(name, "true")
			changed = true
		case values[0] == "":
			query.Del(name)
			changed = true
		}
	}
	if changed {
		r.URL.RawQuery = query.Encode()
	}
	return nil
}

func explainParameter(err error) error {
	if invalid, ok := errors.AsType[*InvalidParamFormatError](err); ok {
		want := "a whole number"
		if invalid.ParamName == "dry_run" {
			want = "true or false"
		}
		return problem.New(problem.BadRequest, "parameter %q must be %s", invalid.ParamName, want)
	}
	return problem.New(problem.BadRequest, "a parameter is missing or repeated; see /openapi.yaml")
}
