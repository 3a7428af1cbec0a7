// Package ca is the domain: clusters with their CAs, profiles and nodes, and the certificates, tokens and requests
// that belong to them. It holds values and look-ups. The rules are in package policy, and the SQL in package store.
//
// Where a type has JSON tags, that form is what the database stores, so a tag never changes without a migration.
package ca

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"caserver/internal/pki"
	"caserver/internal/problem"
)

// SystemCluster holds the CA of the service's own HTTPS certificate.
const SystemCluster = "system"

// A ClusterKind says whether a cluster has kubeadm's CAs and profiles.
type ClusterKind string

const (
	KindKubernetes ClusterKind = "kubernetes"
	KindGeneric    ClusterKind = "generic"
)

// A Cluster is a trust domain at one revision: all that signing depends on but the node and the credential.
// A loaded one is shared between requests, so it is never changed.
type Cluster struct {
	ClusterSettings
	ID        int64
	Name      string
	Revision  int64
	CreatedAt time.Time
	CAs       []*CA
	Profiles  []*Profile
	// Members are the control-plane and etcd nodes, and MemberNames all their names and addresses.
	Members     []*Node
	MemberNames []string
}

// ClusterSettings are what an admin says about a cluster.
type ClusterSettings struct {
	Kind         ClusterKind    `json:"kind"`
	Endpoint     string         `json:"endpoint,omitempty"`
	ServiceCIDRs []netip.Prefix `json:"service_cidrs,omitempty"`
	DNSDomain    string         `json:"dns_domain,omitempty"`
	ExtraNames   []string       `json:"extra_names,omitempty"`
	KeyType      pki.KeyType    `json:"key_type"`
	Admission    Admission      `json:"admission"`
	// NodesUnconfirmed holds back rotation, which would strand a worker that the registry does not know.
	NodesUnconfirmed bool `json:"nodes_unconfirmed,omitempty"`
}

// Admission says which of a cluster's requests wait for an operator.
type Admission struct {
	// JoinNames are patterns for the names of new kubelets that need no approval.
	JoinNames      []string `json:"join_names,omitempty"`
	NodeClient     Approval `json:"nodeclient"`
	SelfNodeClient Approval `json:"selfnodeclient"`
	SelfNodeServer Approval `json:"selfnodeserver"`
	// SignUsers lets kube-signer obtain certificates for people.
	SignUsers bool `json:"sign_users"`
}

// NeedsApproval reports whether requests of the class wait for an operator.
func (a Admission) NeedsApproval(class Class) bool {
	switch class {
	case ClassNodeClient:
		return a.NodeClient == ApprovalManual
	case ClassSelfNodeClient:
		return a.SelfNodeClient == ApprovalManual
	case ClassSelfNodeServer:
		return a.SelfNodeServer == ApprovalManual
	}
	return false
}

// NoCluster is the refusal for a name that no cluster has.
func NoCluster(name string) error {
	return problem.New(problem.NotFound, "there is no cluster %.60q. Check the name with: caserver cluster list", name)
}

// CA finds a CA by name.
func (c *Cluster) CA(name string) (*CA, error) {
	var names []string
	for _, authority := range c.CAs {
		if authority.Name == name {
			return authority, nil
		}
		names = append(names, authority.Name)
	}
	return nil, problem.New(problem.NotFound, "cluster %q has no CA %.60q. It has: %s.", c.Name, name, problem.List(names))
}

// Signing finds a CA that has certificates, and its active generation.
func (c *Cluster) Signing(name string) (*CA, *Generation, error) {
	authority, err := c.CA(name)
	if err != nil {
		return nil, nil, err
	}
	if name == ServiceAccount {
		return nil, nil, problem.New(problem.NotFound, "service-account keys have no certificates or revocation lists. Fetch service-account/sa.pub.")
	}
	g, err := authority.Active()
	return authority, g, err
}

// Profile finds a profile by name.
func (c *Cluster) Profile(name string) (*Profile, error) {
	if i := slices.IndexFunc(c.Profiles, func(p *Profile) bool { return p.Name == name }); i >= 0 {
		return c.Profiles[i], nil
	}
	var names []string
	for _, p := range c.Profiles {
		names = append(names, p.Name)
	}
	return nil, problem.New(problem.NotFound, "cluster %q has no profile %.60q. It has: %s.", c.Name, name, strings.Join(names[:min(len(names), 40)], ", "))
}

// Generation finds a generation of any of the cluster's CAs, or returns nil.
func (c *Cluster) Generation(id int64) (*CA, *Generation) {
	for _, authority := range c.CAs {
		for _, g := range authority.Generations {
			if g.ID == id {
				return authority, g
			}
		}
	}
	return nil, nil
}

// CANames lists what a new cluster comes with.
func (c *Cluster) CANames() []string {
	switch {
	case c.Name == SystemCluster:
		return []string{ServingCA}
	case c.Kind == KindGeneric:
		return []string{NodeCA}
	}
	return []string{KubernetesCA, EtcdCA, FrontProxyCA, NodeCA, ServiceAccount}
}

// NoNode is the refusal for a name that no node of the cluster has.
func (c *Cluster) NoNode(name string) error {
	return problem.New(problem.NotFound, "cluster %q has no node %q. Check the name, or register the node with its roles and addresses first.", c.Name, name)
}

// CheckActive refuses the result of a search for a node if that is nil or was revoked.
func (c *Cluster) CheckActive(name string, n *Node) error {
	switch {
	case n == nil:
		return c.NoNode(name)
	case n.Revoked:
		return problem.New(problem.NodeRevoked, "node %q was revoked. If it is safe again, an operator lets it back with: caserver node readmit %s --cluster %s", name, name, c.Name)
	}
	return nil
}

// TrustsCompromised reports whether a CA's bundle has a compromised generation, or had one that some node may still trust.
func (c *Cluster) TrustsCompromised(name string) bool {
	authority, err := c.CA(name)
	if err != nil {
		return false
	}
	return authority.Rotation.Running() && authority.Rotation.Compromised || slices.ContainsFunc(authority.Trusted(), func(g *Generation) bool { return g.Compromised })
}
