// Package issuance is the one signing path. REST, approvals, the Kubernetes signer and the service's own
// certificate all end in Service.issue.
package issuance

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"caserver/internal/access"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
	"caserver/openapi"
)

// Service signs requests and keeps the approval queue.
type Service struct {
	Store  *store.Store
	Signer *signer.Signer
	Access *access.Authority
	// OnIssue is told of each certificate once it is durable.
	OnIssue func(cluster, profile string)

	inProgress atomic.Int64
}

// A Request asks for a certificate. Its CSR may be in any form that pki.ParseCSR reads.
type Request struct {
	Cluster, Profile string
	openapi.SignRequest
}

// Sign issues a certificate, queues the request for approval, or refuses it. The caller may come from a cache.
//
// The usual request is decided on cached state, and shares a commit that confirms that state. Any other outcome
// is decided again on the database's state, so a cache never causes a refusal. A request that changes more than
// the inventory, or that keeps losing races, is decided a last time under the cluster's lock.
func (s *Service) Sign(ctx context.Context, caller *access.Caller, r Request) (*openapi.SignResult, error) {
	defer s.inProgress.Add(-1)
	if s.inProgress.Add(1) > store.QueueBound {
		return nil, store.ErrOverloaded
	}
	// Signing checks the CSR's signature, so that a lone request's database work can start before that.
	csr, csrErr := pki.ReadCSR([]byte(r.CSR))
	if csrErr == nil && !r.DryRun {
		if d := s.decideOnHints(ctx, caller, r, csr); d != nil {
			if result, err := s.share(ctx, d); !errors.Is(err, store.ErrStale) && !errors.Is(err, pki.ErrSignature) {
				return result, err
			}
		}
	}
	if csrErr == nil {
		csrErr = csr.Prove()
	}

	caller, err := s.Access.Recheck(ctx, &s.Store.Reader, caller)
	if err != nil {
		return nil, err
	}
	c, err := s.Store.Cluster(ctx, r.Cluster)
	if err != nil {
		return nil, err
	}
	if csrErr != nil {
		return nil, refuseCSR(csrErr)
	}
	current := view{cluster: c, nodes: s.Store, reader: &s.Store.Reader}
	d, err := s.decide(ctx, current, caller, r, csr)
	switch {
	case mayRegister(caller) && problem.IsRefusal(err) && !r.DryRun:
		// A retry, or another copy of kube-signer, may have had this very request signed between two reads, which
		// makes the node look taken. A refusal fails the request for good, so only one made under the lock counts.
	case err != nil:
		return nil, err
	case r.DryRun:
		return &openapi.SignResult{Status: openapi.SignStatusDryRun, Plan: d.describe(), Warnings: d.plan.Warnings()}, nil
	case d.plain():
		if result, err := s.share(ctx, d); !errors.Is(err, store.ErrStale) {
			return result, err
		}
	}
	return s.signAlone(ctx, caller, r, csr)
}

// mayRegister reports whether the caller's requests can bring in a node that is not known yet.
func mayRegister(caller *access.Caller) bool {
	return caller.Role == openapi.RoleKubeSigner || caller.Role == openapi.RoleEnroll && caller.Node == ""
}

// decideOnHints returns nil unless the caches say that the request can simply be signed.
func (s *Service) decideOnHints(ctx context.Context, caller *access.Caller, r Request, csr *pki.CSR) *decision {
	if mayRegister(caller) {
		return nil
	}
	c, err := s.Store.Hints().Cluster(ctx, r.Cluster)
	if err != nil || caller.Serial != nil && caller.ClusterRevision != c.Revision {
		return nil
	}
	d, err := s.decide(ctx, view{cluster: c, nodes: s.Store.Hints()}, caller, r, csr)
	if err != nil || !d.plain() {
		return nil
	}
	return d
}

// share issues through the shared commit.
func (s *Service) share(ctx context.Context, d *decision) (*openapi.SignResult, error) {
	if d.caller.Serial != nil && d.caller.ClusterRevision != d.cluster.Revision {
		return nil, store.ErrStale
	}
	certificate, err := s.issue(ctx, d, s.Store.Commit)
	if errors.Is(err, store.ErrKey) {
		err = store.ErrStale
	}
	if err != nil {
		return nil, err
	}
	s.OnIssue(certificate.Cluster, certificate.Profile)
	return d.result(certificate), nil
}

func (s *Service) signAlone(ctx context.Context, caller *access.Caller, r Request, csr *pki.CSR) (result *openapi.SignResult, err error) {
	var issued *store.Certificate
	err = s.Store.Change(ctx, caller.Actor, r.Cluster, func(tx *store.Tx, c *store.Cluster) error {
		d, err := s.redecide(ctx, &tx.Reader, c, caller, r, csr)
		switch {
		case err != nil:
		case d.repeat != nil:
			result = d.result(d.repeat)
		case d.waits != "":
			result, err = wait(ctx, tx, d)
		default:
			if issued, err = s.issueIn(ctx, tx, d); err == nil {
				result = d.result(issued)
			}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if issued != nil {
		s.OnIssue(issued.Cluster, issued.Profile)
	}
	return result, nil
}

// redecide checks the credential again before deciding.
func (s *Service) redecide(ctx context.Context, reader *store.Reader, c *store.Cluster, caller *access.Caller, r Request, csr *pki.CSR) (*decision, error) {
	caller, err := s.Access.Recheck(ctx, reader, caller)
	if err != nil {
		return nil, err
	}
	return s.decide(ctx, view{cluster: c, nodes: reader, reader: reader}, caller, r, csr)
}

// issueIn registers a joining node, or uses up an operator's permission, in the commit of the certificate.
func (s *Service) issueIn(ctx context.Context, tx *store.Tx, d *decision) (*store.Certificate, error) {
	if d.joins || d.bootstraps && !d.node.BootstrapAllowedAt.IsZero() {
		d.node.BootstrapAllowedAt = time.Time{}
		if err := tx.SaveNode(ctx, d.cluster, d.node); err != nil {
			return nil, err
		}
		if d.joins {
			tx.Record("node.join", d.node.Name, "%s, asked by %s", d.node.Summary(), d.requester())
		}
		var err error
		if d.cluster, err = tx.Cluster(ctx, d.cluster.Name); err != nil {
			return nil, err
		}
	}
	certificate, err := s.issue(ctx, d, tx.AddCertificate)
	if errors.Is(err, store.ErrKey) || errors.Is(err, store.ErrStale) {
		err = problem.New(problem.Unavailable, "another request took the same key at the same moment. Try again.")
	}
	return certificate, err
}

// issue returns the planned certificate only if the gate has taken it.
func (s *Service) issue(ctx context.Context, d *decision, gate func(context.Context, *store.Candidate) error) (*store.Certificate, error) {
	c := &store.Certificate{
		Serial: pki.NewSerial(), ClusterID: d.cluster.ID, Cluster: d.cluster.Name, GenerationID: d.generation.ID,
		CA: d.profile.CA, Profile: d.profile.Name, Holder: d.plan.Holder(), KeyHash: d.csr.KeyHash, Names: d.plan.SearchNames(),
		IssuedAt: d.now, By: d.caller.Actor, OnBehalfOf: d.onBehalfOf, Class: d.class,
	}
	c.NotBefore, c.NotAfter = d.plan.Validity()
	conditions := store.Conditions{ClusterRevision: d.cluster.Revision, TokenID: d.caller.TokenID, Credential: d.credential, Claim: d.claim}
	if d.node != nil {
		c.NodeID, conditions.NodeRevision = d.node.ID, d.node.Revision
	}
	sign := func() ([]byte, error) { return s.Signer.Sign(d.generation, d.plan, c.Serial) }
	if err := gate(ctx, &store.Candidate{Certificate: c, Conditions: conditions, Sign: sign}); err != nil {
		return nil, err
	}
	return c, nil
}

func (d *decision) result(c *store.Certificate) *openapi.SignResult {
	result := &openapi.SignResult{
		Status: openapi.SignStatusIssued, Certificate: string(pki.EncodeCertificates(c.DER)), Serial: c.Serial.String(),
		NotAfter: c.NotAfter, RenewAfter: pki.RenewAfter(c.NotBefore, c.NotAfter), Warnings: slices.Clone(d.plan.Warnings()),
	}
	if _, g := d.cluster.Generation(c.GenerationID); g != nil {
		for _, intermediate := range g.Intermediates {
			if intermediate.NotAfter.After(d.now) {
				result.Chain += string(pki.EncodeCertificates(intermediate.Raw))
			}
		}
	}
	return result
}

func refuseCSR(err error) error {
	switch {
	case errors.Is(err, pki.ErrPrivateKey):
		return problem.New(problem.PrivateKeySent, "%v", err)
	case errors.Is(err, pki.ErrCertificate):
		return problem.New(problem.CertificateSent, "%v", err)
	case errors.Is(err, pki.ErrKey):
		return problem.New(problem.KeyNotAllowed, "%v", err)
	case errors.Is(err, pki.ErrSignature):
		return problem.New(problem.CSRSignature, "%v", err)
	}
	return problem.New(problem.CSRInvalid, "the CSR cannot be read: %v", err)
}
