// Package problem names the ways in which a request is refused. A Problem's text is written for the caller;
// any other error is the service's own fault, and its text stays inside.
package problem

import (
	"errors"
	"fmt"
	"strings"
)

// A Code is the stable name of a cause. The HTTP status of each is chosen at the edge.
type Code string

// docs/errors.md says what each code means and what to do.
const (
	BadRequest       Code = "bad_request"
	Unauthenticated  Code = "unauthenticated"
	Forbidden        Code = "forbidden"
	NotFound         Code = "not_found"
	MethodNotAllowed Code = "method_not_allowed"
	Conflict         Code = "conflict"
	Invalid          Code = "invalid"
	TooLarge         Code = "too_large"
	RateLimited      Code = "rate_limited"
	Overloaded       Code = "overloaded"
	Unavailable      Code = "unavailable"
	Internal         Code = "internal"

	CSRInvalid        Code = "csr_invalid"
	CSRSignature      Code = "csr_signature_invalid"
	PrivateKeySent    Code = "private_key_sent"
	CertificateSent   Code = "certificate_sent"
	KeyNotAllowed     Code = "key_not_allowed"
	KeyInUse          Code = "key_in_use"
	KeyCompromised    Code = "key_compromised"
	NameNotAllowed    Code = "name_not_allowed"
	SubjectNotAllowed Code = "subject_not_allowed"
	CANotAllowed      Code = "ca_not_allowed"
	RoleNotAllowed    Code = "role_not_allowed"
	TTLTooLong        Code = "ttl_too_long"
	CAUnusable        Code = "ca_unusable"
	CAInvalid         Code = "ca_invalid"

	NameTaken        Code = "name_taken"
	NodeRevoked      Code = "node_cut_off"
	RenewalBlocked   Code = "renewal_blocked"
	RequesterRefused Code = "requester_refused"
	TokenSpent       Code = "token_spent"
	ApprovalPending  Code = "approval_pending"
	RequestDenied    Code = "request_denied"
	SelfApproval     Code = "self_approval"
	QueueFull        Code = "approval_queue_full"

	RotationBlocked      Code = "rotation_blocked"
	NeedsAcknowledgement Code = "acknowledgement_required"
)

// A Problem is a refusal with its cause and remedy.
type Problem struct {
	Code   Code
	Detail string
}

// New formats a refusal.
func New(code Code, format string, args ...any) error {
	return &Problem{Code: code, Detail: fmt.Sprintf(format, args...)}
}

func (p *Problem) Error() string { return p.Detail }

// CodeOf returns "" for nil, and Internal for an error that is not a Problem.
func CodeOf(err error) Code {
	if err == nil {
		return ""
	}
	if p, ok := errors.AsType[*Problem](err); ok {
		return p.Code
	}
	return Internal
}

// IsRefusal reports whether err is a decision about the request, as opposed to a failure to reach one.
func IsRefusal(err error) bool {
	code := CodeOf(err)
	return code != "" && code != Internal && code != Unavailable && code != Overloaded
}

// List joins names for a message, cutting a long list short.
func List(names []string) string {
	const maxShown = 12
	switch {
	case len(names) == 0:
		return "none"
	case len(names) > maxShown:
		return strings.Join(names[:maxShown], ", ") + ", …"
	}
	return strings.Join(names, ", ")
}
