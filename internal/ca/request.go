package ca

import (
	"net/netip"
	"time"

	"caserver/internal/pki"
)

// Approval says whether a request waits for an operator.
type Approval string

const (
	ApprovalAuto   Approval = "auto"
	ApprovalManual Approval = "manual"
)

// A SignRequest asks for a certificate, in the requester's own words.
type SignRequest struct {
	// CSR may be in any form that pki.ParseCSR reads.
	CSR        string               `json:"csr"`
	Node       string               `json:"node,omitempty"`
	Holder     string               `json:"holder,omitempty"`
	TTL        string               `json:"ttl,omitempty"`
	Kubernetes *KubernetesRequester `json:"kubernetes,omitempty"`
}

// A KubernetesRequester is who made the CertificateSigningRequest that kube-signer passes on.
type KubernetesRequester struct {
	// UID is that of the CertificateSigningRequest.
	UID      string `json:"uid"`
	Username string `json:"username"`
	// CredentialID has the fingerprint of the certificate that the requester showed the API server, if any.
	CredentialID string `json:"credential_id,omitempty"`
}

// A RequestState is what has become of a request that needed approval.
type RequestState string

const (
	RequestPending  RequestState = "pending"
	RequestApproved RequestState = "approved"
	RequestDenied   RequestState = "denied"
	RequestExpired  RequestState = "expired"
)

// A Request is a signing request in the approval queue.
type Request struct {
	ID                   string
	State                RequestState
	Actor, OnBehalfOf    string
	Profile, Holder      string
	KeyHash              []byte
	Requested            Requested
	CreatedAt, ExpiresAt time.Time
	DecidedBy, Denial    string
	// Serial is that of the certificate, once approved.
	Serial pki.Serial
}

// Requested is what is needed to decide a request again, and to show it.
type Requested struct {
	// Request has the CSR as canonical PEM.
	Request SignRequest `json:"request"`
	// TokenID or Credential, the serial of a client certificate, says who asked.
	TokenID    string     `json:"token_id,omitempty"`
	Credential pki.Serial `json:"credential,omitempty"`
	Source     string     `json:"source"`
	Class      Class      `json:"class,omitempty"`
	// Reason is why it waits.
	Reason  string   `json:"reason"`
	NewNode *NewNode `json:"new_node,omitempty"`
}

// A NewNode is what approving a request would register, besides the holder's name.
type NewNode struct {
	Roles    []string     `json:"roles,omitempty"`
	DNSNames []string     `json:"dns_names,omitempty"`
	IPs      []netip.Addr `json:"ips,omitempty"`
}
