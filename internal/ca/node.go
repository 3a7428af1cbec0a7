package ca

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"caserver/internal/pki"
)

// The node roles that built-in profiles name. A custom profile may name any other label.
const (
	ControlPlane = "control-plane"
	Etcd         = "etcd"
	Worker       = "worker"
)

// Renewal says whether a node's own certificate obtains new ones.
type Renewal string

const (
	RenewalAuto    Renewal = "auto"
	RenewalManual  Renewal = "manual"
	RenewalBlocked Renewal = "blocked"
)

// A Node is a machine's record at one revision, from which all its certificates are derived. A loaded one may be
// shared between requests; change a copy.
type Node struct {
	// ID and Revision are zero until the node is saved.
	ID, Revision int64
	Name         string
	Roles        []string
	// DNSNames starts with Name.
	DNSNames []string
	// ShortNames are those short forms of DNSNames that nobody else had.
	ShortNames []string
	IPs        []netip.Addr
	Renewal    Renewal
	// Revoked says that the node gets nothing until it is readmitted.
	Revoked  bool
	Imported bool
	// Outdated says that it may hold a valid certificate that the record no longer grants, such as one with a lost name.
	Outdated bool
	// BootstrapAllowedAt is when an operator let a Kubernetes bootstrap token take the node's name.
	BootstrapAllowedAt time.Time
	CreatedAt          time.Time
}

// Has reports whether the node has one of the roles.
func (n *Node) Has(roles ...string) bool {
	return slices.ContainsFunc(roles, func(role string) bool { return slices.Contains(n.Roles, role) })
}

// IsMember reports whether the node runs an API server or an etcd member.
func (n *Node) IsMember() bool { return n.Has(ControlPlane, Etcd) }

// Summary describes the node for the audit trail.
func (n *Node) Summary() string {
	return fmt.Sprintf("roles %s, names %s", cmp.Or(strings.Join(n.Roles, " "), "none"), strings.Join(n.Hosts(), " "))
}

// Hosts lists the names and addresses that no other node of the cluster may have.
func (n *Node) Hosts() []string { return slices.Concat(n.DNSNames, pki.Texts(n.IPs)) }

// A NameOwner is the node that has a name or address.
type NameOwner struct {
	Name string
	// Short says that the node has the name only as the short form of another.
	Short        bool
	NodeID       int64
	Node         string
	ControlPlane bool
}

// SilentAfter is how long an agent may go without a report.
const SilentAfter = 15 * time.Minute

// A ReportedNode is a node with its last report, which is nil if it never made one.
type ReportedNode struct {
	*Node
	Report     *Report
	ReportedAt time.Time
}

// A Report is what a node's running processes use and trust.
type Report struct {
	// Agent is the version of the agent, and is empty unless that stays running.
	Agent string
	// Trusts has the fingerprints of generations.
	Trusts []string
	// Certificates has the serial in use for each profile.
	Certificates map[string]pki.Serial
	// SigningKeyID names the service-account key that the node signs tokens with.
	SigningKeyID string
	// Health says, by service, whether the node's member works.
	Health   map[string]bool
	Problems []string
	Programs []Program
}

// A Program reads a node's files.
type Program struct {
	Name    string `json:"name"`
	Healthy bool   `json:"healthy"`
	// Prevents says, by CA, why a rotation would break the program.
	Prevents map[string]string `json:"prevents,omitempty"`
	// Restarts lists, by CA, the phases of a rotation in which it restarts.
	Restarts map[string][]Phase `json:"restarts,omitempty"`
	Warning  string             `json:"warning,omitempty"`
}
