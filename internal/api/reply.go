package api

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"log/slog"
	"net/http"
	"slices"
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
	c := callOf(r)
	// A cached credential may have ended, and its holder must then learn only that.
	if c.credential != nil && problem.IsRefusal(err) {
		caller, ended := a.Authenticator.Authenticate(r.Context(), Presented(r))
		c.caller, c.credential, err = caller, nil, cmp.Or(ended, err)
	}
	c.code = problem.CodeOf(err)
	status, detail := a.Failures.Explain(r, c.caller, c.cluster, err)
	switch status {
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	}
	send(w, status, "application/problem+json", marshal(openapi.Problem{Title: http.StatusText(status), Status: status, Code: string(c.code), Detail: detail}))
}

// record counts a finished request, and logs it. Reads, certificates and reports come in floods and leave
// their own records, so they are logged only for debugging.
func (a *API) record(r *http.Request, pattern string, status int, took time.Duration) {
	c, method := callOf(r), r.Method
	if pattern == "" || status == http.StatusMethodNotAllowed {
		pattern, method = "unknown", "other"
	}
	a.Metrics.observe(pattern, method, status, c.code, took)
	frequent := method == http.MethodGet || slices.ContainsFunc([]string{"/sign/{profile}", "/report", "/lease"}, func(end string) bool { return strings.HasSuffix(pattern, end) })
	repeated := c.code == problem.RateLimited || c.code == problem.ApprovalPending || status == http.StatusServiceUnavailable
	level := slog.LevelInfo
	if frequent && c.code == "" || repeated {
		level = slog.LevelDebug
	}
	if !a.Log.Enabled(r.Context(), level) {
		return
	}
	var actor string
	if presenter := c.presenter(); presenter != nil {
		actor = presenter.Name
	}
	a.Log.Log(r.Context(), level, "request", "method", method, "route", pattern, "cluster", edge.Redact(c.cluster), "status", status, "code", c.code,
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

// replyWith returns what takes a use case's results, and answers with them as JSON in the API's form.
func replyWith[T, Out any](a *API, w http.ResponseWriter, r *http.Request, status int, convert func(T) Out) func(T, error) {
	return func(value T, err error) {
		if err != nil {
			a.fail(w, r, err)
			return
		}
		send(w, status, jsonType, marshal(convert(value)))
	}
}

func reply[T, Out any](a *API, w http.ResponseWriter, r *http.Request, convert func(T) Out) func(T, error) {
	return replyWith(a, w, r, http.StatusOK, convert)
}

// replyToPut is reply for a use case that also says whether it created the thing.
func replyToPut[T, Out any](a *API, w http.ResponseWriter, r *http.Request, convert func(T) Out) func(T, bool, error) {
	return func(value T, created bool, err error) {
		status := http.StatusOK
		if created {
			status = http.StatusCreated
		}
		replyWith(a, w, r, status, convert)(value, err)
	}
}

func (a *API) noContent(w http.ResponseWriter, r *http.Request, err error) {
	if err != nil {
		a.fail(w, r, err)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

// publish is reply for bytes that a client may already have.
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

func addWarnings(w http.ResponseWriter, warnings []string) {
	for _, warning := range warnings {
		w.Header().Add("Caserver-Warning", warning)
	}
}
