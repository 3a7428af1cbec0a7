// Package access says who a caller is and what it may do, and manages tokens.
package access

import (
	"context"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// A Kind is what a caller proved itself with. The zero value is none, and is refused.
type Kind int

const (
	KindToken Kind = iota + 1
	KindCertificate
	// KindService is the service itself, which no request can claim to be.
	KindService
)

// A Caller is an authenticated credential, and where it was presented from.
type Caller struct {
	Kind Kind
	ca.Actor
	Role ca.Role
	// ClusterID and Cluster are zero for a credential of the whole service.
	ClusterID int64
	Cluster   string
	// Node is set for a certificate, and for an enrolment token of one node.
	Node      string
	ExpiresAt time.Time

	TokenID string
	Scope   ca.Scope
	// Spent says that a node's enrolment token has obtained the node's identity, and comes without it.
	Spent bool

	// Serial is that of the certificate, or of the identity that comes with an enrolment token.
	Serial pki.Serial
	// ClusterRevision is that at which a certificate's generation was found trusted, or a token's profiles were read.
	ClusterRevision int64

	// proof is the hash of the token's secret, or of the certificate.
	proof [32]byte
}

func (c *Caller) enrolsNode() bool { return c.Role == enroll && c.Node != "" }

// Service is the caller when the service needs a certificate of its own.
func Service() *Caller { return &Caller{Kind: KindService, Actor: ca.ServiceActor, Role: ca.RoleAdmin} }

// A CachedCredential was good when it was last checked, and may have been revoked since. It is a type of its own so
// that it cannot be passed for a Caller.
type CachedCredential struct{ caller *Caller }

// Cached returns the caller as a credential to be checked again.
func (c *Caller) Cached() CachedCredential { return CachedCredential{c} }

// Requester returns the credential that sent a queued request. It has only what Recheck reads.
func Requester(q *ca.Request) CachedCredential {
	c := &Caller{Actor: ca.Actor{Name: q.Actor, Source: q.Requested.Source}, TokenID: q.Requested.TokenID, Serial: q.Requested.Credential}
	switch {
	case c.TokenID != "":
		c.Kind = KindToken
	case c.Serial != nil:
		c.Kind = KindCertificate
	}
	return c.Cached()
}

// Unconfirmed returns the caller as it was. What is decided for it counts only after Recheck, or the commit check.
func (c CachedCredential) Unconfirmed() *Caller { return c.caller }

// Sees reports whether the cluster is within the caller's scope.
func (c *Caller) Sees(cluster string) bool { return c.Cluster == "" || c.Cluster == cluster }

func (c *Caller) checkCluster(cluster string) error {
	if !c.Sees(cluster) {
		return problem.New(problem.Forbidden, "this credential is for cluster %q. Use one for cluster %.60q.", c.Cluster, cluster)
	}
	return nil
}

// Narrow turns the cluster filter of a search into a cluster ID, or zero for all. A credential of one cluster
// always gets its own.
func (c *Caller) Narrow(ctx context.Context, r *store.Reader, filter string) (int64, error) {
	if filter == "" {
		return c.ClusterID, nil
	}
	name, err := policy.ParseLabel("cluster", filter)
	if err != nil {
		return 0, err
	}
	if err := c.checkCluster(name); err != nil || c.ClusterID != 0 {
		return c.ClusterID, err
	}
	cluster, err := r.Cluster(ctx, name)
	if err != nil {
		return 0, err
	}
	return cluster.ID, nil
}

// FindCertificate returns the record of a serial in any spelling. To the caller, another cluster's does not exist.
func (c *Caller) FindCertificate(ctx context.Context, r *store.Reader, text string) (*ca.Certificate, error) {
	serial, err := pki.ParseSerial(text)
	if err != nil {
		return nil, problem.New(problem.NotFound, "%v", err)
	}
	certificate, err := r.Certificate(ctx, serial)
	if err == nil && (certificate == nil || !c.Sees(certificate.Cluster)) {
		return nil, problem.New(problem.NotFound, "no certificate has serial %s. Check it with: openssl x509 -noout -serial -in FILE", serial)
	}
	return certificate, err
}
