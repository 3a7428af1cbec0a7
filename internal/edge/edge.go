// Package edge holds what the API and the console must do alike: say where a request is from, and answer a failure.
package edge

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"time"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/problem"
)

// RequestTimeout is far above what any request needs, and frees what one that hangs holds.
const RequestTimeout = 60 * time.Second

// Source is the connection's peer, since a header could be forged.
func Source(r *http.Request) string {
	host, _, _ := net.SplitHostPort(r.RemoteAddr)
	return host
}

// statuses holds every code's status but 422, which is that of a request that policy refuses.
var statuses = map[problem.Code]int{
	problem.BadRequest:           http.StatusBadRequest,
	problem.CSRInvalid:           http.StatusBadRequest,
	problem.PrivateKeySent:       http.StatusBadRequest,
	problem.CertificateSent:      http.StatusBadRequest,
	problem.Unauthenticated:      http.StatusUnauthorized,
	problem.Forbidden:            http.StatusForbidden,
	problem.NodeRevoked:          http.StatusForbidden,
	problem.RenewalBlocked:       http.StatusForbidden,
	problem.RequesterRefused:     http.StatusForbidden,
	problem.TokenSpent:           http.StatusForbidden,
	problem.RequestDenied:        http.StatusForbidden,
	problem.SelfApproval:         http.StatusForbidden,
	problem.NotFound:             http.StatusNotFound,
	problem.MethodNotAllowed:     http.StatusMethodNotAllowed,
	problem.Conflict:             http.StatusConflict,
	problem.NameTaken:            http.StatusConflict,
	problem.KeyInUse:             http.StatusConflict,
	problem.CAUnusable:           http.StatusConflict,
	problem.ApprovalPending:      http.StatusConflict,
	problem.RotationBlocked:      http.StatusConflict,
	problem.NeedsAcknowledgement: http.StatusConflict,
	problem.TooLarge:             http.StatusRequestEntityTooLarge,
	problem.RateLimited:          http.StatusTooManyRequests,
	problem.QueueFull:            http.StatusTooManyRequests,
	problem.Internal:             http.StatusInternalServerError,
	problem.Overloaded:           http.StatusServiceUnavailable,
	problem.Unavailable:          http.StatusServiceUnavailable,
}

// StatusOf returns the HTTP status of a code.
func StatusOf(code problem.Code) int { return cmp.Or(statuses[code], http.StatusUnprocessableEntity) }

// Failures keeps the record of requests that did not succeed.
type Failures struct {
	Log *slog.Logger
	// RecordRefusal writes to the audit trail.
	RecordRefusal func(ctx context.Context, by ca.Actor, cluster, target, detail string) error
}

// Explain returns what to answer, once a fault is in the log or a known caller's refusal in the audit trail.
// The caller is nil until it is authenticated.
func (f Failures) Explain(r *http.Request, caller *access.Caller, cluster string, err error) (status int, detail string) {
	code, detail := problem.CodeOf(err), err.Error()
	switch {
	case code == problem.Internal:
		f.Log.Error("a request failed", "error", err)
		detail = "the service failed, and has logged why. Nothing that it did not acknowledge can be relied on; try again."
	case code == problem.NotFound && r.Method == http.MethodGet:
	case caller != nil && problem.IsRefusal(err) && code != problem.ApprovalPending:
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), 5*time.Second)
		defer cancel()
		// The event goes under the caller's own cluster if it has one, so that no caller writes in another's trail.
		err := f.RecordRefusal(ctx, caller.Actor, cmp.Or(caller.Cluster, cluster), Redact(r.Method+" "+r.URL.Path), Redact(string(code)+": "+detail))
		if err != nil {
			f.Log.Error("a refusal is missing from the audit trail", "actor", caller.Name, "code", code, "error", err)
		}
	}
	return StatusOf(code), detail
}

// Redact hides a token's secret or a private key that was sent where a name belongs.
func Redact(text string) string { return secret.ReplaceAllString(text, "${1}${2}…") }

var secret = regexp.MustCompile(`(?i)(cas_[a-z2-7]{12}_)[a-z2-7]+|(PRIVATE KEY-----)[^"]*`)
