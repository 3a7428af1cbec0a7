package api

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"time"

	"caserver/internal/edge"
	"caserver/internal/problem"
	"caserver/openapi"
)

const (
	jsonType = "application/json"
	pemType  = "application/x-pem-file"
)

// fail answers with a problem document, once a refusal of a known caller is in the audit trail.
func (a *API) fail(w http.ResponseWriter, r *http.Request, err error) {
	e := w.(*exchange)
	e.code = problem.CodeOf(err)
	status, detail := a.Failures.Explain(r, e.caller, e.cluster, err)
	switch status {
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	}
	send(w, status, "application/problem+json", marshal(openapi.Problem{Title: http.StatusText(status), Status: status, Code: string(e.code), Detail: detail}))
}

// account counts a finished request, and logs it. Reads, certificates and reports come in floods and leave
// their own records, so they are logged only for debugging.
func (a *API) account(e *exchange, r *http.Request, pattern string, took time.Duration) {
	method := r.Method
	if pattern == "" || e.status == http.StatusMethodNotAllowed {
		pattern, method = "unknown", "other"
	}
	a.Metrics.observe(pattern, method, e.status, e.code, took)
	level := slog.LevelInfo
	routine := method == http.MethodGet || strings.HasSuffix(pattern, "/sign/{profile}") || strings.HasSuffix(pattern, "/report") || strings.HasSuffix(pattern, "/lease")
	if routine && e.code == "" || e.code == problem.RateLimited || e.code == problem.ApprovalPending || e.status == http.StatusServiceUnavailable {
		level = slog.LevelDebug
	}
	if !a.Log.Enabled(r.Context(), level) {
		return
	}
	var actor string
	if e.caller != nil {
		actor = e.caller.Name
	}
	a.Log.Log(r.Context(), level, "request", "method", method, "route", pattern, "cluster", edge.Redact(e.cluster), "status", e.status, "code", e.code,
		"actor", actor, "source", edge.Source(r), "ms", float64(took.Microseconds())/1000)
}

func marshal(value any) []byte {
	// The API's own types always encode.
	body, _ := json.Marshal(value)
	return append(body, '\n')
}

func send(w http.ResponseWriter, status int, contentType string, body []byte) {
	header := w.Header()
	header["Content-Type"] = []string{contentType}
	header["Content-Length"] = []string{strconv.Itoa(len(body))}
	header["X-Content-Type-Options"] = []string{"nosniff"}
	if header["Etag"] == nil {
		header["Cache-Control"] = []string{"no-store"}
	}
	w.WriteHeader(status)
	w.Write(body)
}

// answer returns what takes a use case's results and replies with them as JSON.
func (a *API) answer(w http.ResponseWriter, r *http.Request, status int) func(any, error) {
	return func(value any, err error) {
		if err != nil {
			a.fail(w, r, err)
			return
		}
		send(w, status, jsonType, marshal(value))
	}
}

func (a *API) ok(w http.ResponseWriter, r *http.Request) func(any, error) {
	return a.answer(w, r, http.StatusOK)
}

// put is answer for a use case that also says whether it created the thing.
func (a *API) put(w http.ResponseWriter, r *http.Request) func(any, bool, error) {
	return func(value any, created bool, err error) {
		if created {
			a.answer(w, r, http.StatusCreated)(value, err)
		} else {
			a.ok(w, r)(value, err)
		}
	}
}

func (a *API) noContent(w http.ResponseWriter, r *http.Request, err error) {
	if err != nil {
		a.fail(w, r, err)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

// publish is answer for bytes that a client may already have.
func (a *API) publish(w http.ResponseWriter, r *http.Request, contentType string) func([]byte, error) {
	return func(body []byte, err error) {
		if err != nil {
			a.fail(w, r, err)
			return
		}
		sum := sha256.Sum256(body)
		sendTagged(w, r, contentType, base64.RawURLEncoding.EncodeToString(sum[:16]), body)
	}
}

// sendTagged lets a cache keep the body, but only to ask whether it is still right.
func sendTagged(w http.ResponseWriter, r *http.Request, contentType, tag string, body []byte) {
	tag = `"` + tag + `"`
	w.Header().Set("ETag", tag)
	w.Header().Set("Cache-Control", "no-cache")
	if strings.Contains(r.Header.Get("If-None-Match"), tag) {
		w.WriteHeader(http.StatusNotModified)
		return
	}
	send(w, http.StatusOK, contentType, body)
}
