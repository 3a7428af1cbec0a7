package ca

import (
	"net/netip"
	"time"

	"caserver/internal/pki"
)

// A Role is what a credential may do. Package access has the rules.
type Role string

// The roles of tokens, and then those of certificates.
const (
	RoleAdmin      Role = "admin"
	RoleOperator   Role = "operator"
	RoleSigner     Role = "signer"
	RoleViewer     Role = "viewer"
	RoleEnroll     Role = "enroll"
	RoleKubeSigner Role = "kube-signer"

	RoleNode    Role = "node"
	RoleKubelet Role = "kubelet"
)

// A Token is a bearer credential. Only the hash of its secret is kept.
type Token struct {
	ID         string
	SecretHash []byte
	Role       Role
	// ClusterID and NodeID are zero where the token is not bound to one.
	ClusterID, NodeID int64
	Cluster, Node     string
	Scope             Scope
	CreatedBy         string
	CreatedAt         time.Time
	// ExpiresAt is zero for a token that does not expire.
	ExpiresAt time.Time
	// Parent is the certificate that made it, if a node did.
	Parent pki.Serial

	// The rest is only read.
	Revoked         bool
	ClusterRevision int64
	// Enrolled says that it is one node's enrolment token, and has obtained that node's identity.
	Enrolled bool
}

// TokenActor is how a token is named in the audit trail, and in what it has obtained.
func TokenActor(id string) string { return "token:" + id }

// Scope holds what only some roles have.
type Scope struct {
	Description string         `json:"description,omitempty"`
	Profiles    []string       `json:"profiles,omitempty"`
	Roles       []string       `json:"roles,omitempty"`
	Names       []string       `json:"names,omitempty"`
	Ranges      []netip.Prefix `json:"ip_ranges,omitempty"`
	Lifetime    time.Duration  `json:"lifetime_ns,omitempty"`
	// NotAfter is when the token that made this one expires, if it does. No renewal goes past it.
	NotAfter time.Time `json:"not_after,omitzero"`
}

// A ClientCertificate is what decides whether a node's certificate authenticates it.
type ClientCertificate struct {
	DER             []byte
	ClusterID       int64
	ClusterRevision int64
	Cluster         string
	Node, Profile   string
	NotAfter        time.Time
	Revoked         bool
	// Retired says that no trusted generation has the issuing key.
	Retired     bool
	Compromised bool
}
