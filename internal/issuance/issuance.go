// Package issuance is the one way to a certificate: for REST, approvals, kube-signer and the service's own HTTPS.
//
// A request goes through four steps:
//
//  1. Authorise: the kind of credential gives a grant (authorise.go, kubernetes.go).
//  2. Plan: policy builds the certificate from the profile.
//  3. Sign, outside every lock and transaction.
//  4. Commit: the store checks that the credential is not revoked, that the cluster and node are unchanged and that
//     the key is free, and makes the certificate durable.
//
// They run first on cached state. If that turns out to be stale, they run again on the database's.
package issuance

import (
	"context"
	"crypto/x509"
	"errors"
	"sync/atomic"
	"time"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/revocation"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// maxAttempts bounds how often a request is decided. Each repeat means that its cluster, node or credential changed
// during the few milliseconds of the attempt before.
const maxAttempts = 8

// Service signs requests and keeps the approval queue.
type Service struct {
	Store         *store.Store
	Signer        *signer.Signer
	Authenticator *access.Authenticator
	// OnIssue is told of each certificate once it is durable.
	OnIssue func(cluster, profile string)

	inProgress atomic.Int64
}

// A Request asks one of a cluster's profiles for a certificate.
type Request struct {
	Cluster, Profile string
	ca.SignRequest
}

// A Result has either a certificate, or the queued request that waits for approval.
type Result struct {
	Certificate *ca.Certificate
	// Intermediates are what the holder sends after the certificate.
	Intermediates []*x509.Certificate
	Warnings      []string

	Pending *ca.Request
}

// A Preview is what a request would be given.
type Preview struct {
	Plan *policy.Plan
	// ApprovalReason is why it would wait for an operator first, or "".
	ApprovalReason string
}

// A decision is the outcome of the first two steps.
type decision struct {
	*grant
	generation *ca.Generation
	plan       *policy.Plan
}

// Sign issues a certificate, queues the request for approval, or refuses it.
func (s *Service) Sign(ctx context.Context, credential access.CachedCredential, r Request) (*Result, error) {
	defer s.inProgress.Add(-1)
	if s.inProgress.Add(1) > store.MaxQueued {
		return nil, store.ErrOverloaded
	}
	csr, err := parseCSR(r.CSR)
	if err != nil {
		return nil, err
	}
	return retryWhileStale(func(first bool) (*Result, error) {
		var d *decision
		if first {
			// Only a commit confirms what the cache says, so no other outcome counts.
			if d, err = decide(ctx, s.Store.Cache(), credential.Unconfirmed(), r, csr, s.Store.Now()); err != nil || d.earlier != nil || d.approvalReason != "" {
				return nil, store.ErrStale
			}
		} else if d, err = s.decideAfresh(ctx, credential, r, csr); err != nil {
			return nil, err
		}
		switch {
		case d.earlier != nil:
			return s.repeat(ctx, d)
		case d.approvalReason != "":
			return s.enqueue(ctx, d)
		}
		certificate, err := s.signAndCommit(ctx, d, d.caller.Actor, nil)
		if err != nil {
			return nil, err
		}
		return d.result(certificate), nil
	})
}

// repeat answers with the certificate that the same request got before. That commit may be visible and still be waiting
// for a standby, so this waits for one of its own.
func (s *Service) repeat(ctx context.Context, d *decision) (*Result, error) {
	if err := s.Store.Change(ctx, d.caller.Actor, d.cluster.Name, func(*store.Tx, *ca.Cluster) error { return nil }); err != nil {
		return nil, err
	}
	return d.result(d.earlier), nil
}

// Preview takes the first two steps, and changes nothing.
func (s *Service) Preview(ctx context.Context, credential access.CachedCredential, r Request) (*Preview, error) {
	csr, err := parseCSR(r.CSR)
	if err != nil {
		return nil, err
	}
	d, err := s.decideAfresh(ctx, credential, r, csr)
	if err != nil {
		return nil, err
	}
	return &Preview{d.plan, d.approvalReason}, nil
}

func retryWhileStale[T any](attempt func(first bool) (*T, error)) (*T, error) {
	for i := range maxAttempts {
		if result, err := attempt(i == 0); !errors.Is(err, store.ErrStale) {
			return result, err
		}
	}
	return nil, problem.New(problem.Unavailable, "the cluster or node changed each time that this request was about to be stored. Try again.")
}

// decide is steps 1 and 2.
func decide(ctx context.Context, records records, caller *access.Caller, r Request, csr *pki.CSR, now time.Time) (*decision, error) {
	g, err := authorise(ctx, records, caller, r, csr, now)
	if err != nil {
		return nil, err
	}
	d := &decision{grant: g}
	if _, d.generation, err = g.cluster.Signing(g.profile.CA); err != nil {
		return nil, err
	}
	d.plan, err = policy.Decide(policy.Request{
		Cluster: g.cluster, Profile: g.profile, Node: g.node, Issuer: d.generation.Chain, CSR: g.csr, Holder: r.Holder, TTL: g.ttl, Now: now,
	})
	return d, err
}

// decideAfresh decides on one moment of the database. Were it to read at several, a copy of the same request could
// be signed between two reads, and its node would look taken.
func (s *Service) decideAfresh(ctx context.Context, credential access.CachedCredential, r Request, csr *pki.CSR) (d *decision, err error) {
	err = s.Store.Read(ctx, func(reader *store.Reader) error {
		caller, err := s.Authenticator.Recheck(ctx, reader, credential.Unconfirmed())
		if err != nil {
			return err
		}
		if d, err = decide(ctx, reader, caller, r, csr, s.Store.Now()); err != nil {
			return err
		}
		// The commit would find this too, but a request that is only previewed or queued has none.
		conflict, err := reader.KeyConflict(ctx, csr.KeyHash, d.cluster.Name, d.plan.Holder())
		if conflict != nil {
			return conflict.Refusal()
		}
		return err
	})
	return d, err
}

// signAndCommit is steps 3 and 4. The commit also makes the grant's changes to the node, and then runs also, unless
// that is nil. Both are recorded as done by the given actor.
func (s *Service) signAndCommit(ctx context.Context, d *decision, by ca.Actor, also func(*store.Tx, *ca.Cluster, *ca.Certificate) error) (_ *ca.Certificate, err error) {
	c := &ca.Certificate{
		Serial: pki.NewSerial(), ClusterID: d.cluster.ID, Cluster: d.cluster.Name, GenerationID: d.generation.ID,
		CA: d.profile.CA, Profile: d.profile.Name, Holder: d.plan.Holder(), KeyHash: d.csr.KeyHash, Names: d.plan.SearchNames(),
		IssuedAt: d.now, By: d.caller.Actor, Parent: d.parent, OnBehalfOf: d.onBehalfOf, Class: d.class,
	}
	c.NotBefore, c.NotAfter = d.plan.Validity()
	if c.DER, err = s.Signer.Sign(ctx, d.generation, d.plan, c.Serial); err != nil {
		return nil, err
	}

	candidate := &store.Candidate{Certificate: c, Conditions: store.Conditions{
		ClusterRevision: d.cluster.Revision, TokenID: d.caller.TokenID, SingleUse: d.singleUse, First: d.enrolsFirst,
	}}
	if d.joins {
		if d.node.ID, err = s.Store.NewNodeID(ctx); err != nil {
			return nil, err
		}
	}
	if d.node != nil {
		c.NodeID, candidate.NodeRevision = d.node.ID, d.node.Revision
	}
	if d.changesNode() || also != nil {
		candidate.ChangeBy, candidate.Change = by, func(tx *store.Tx, cluster *ca.Cluster) error {
			if err := d.changeNode(ctx, tx, cluster, c); err != nil || also == nil {
				return err
			}
			return also(tx, cluster, c)
		}
	}
	if err := s.Store.Commit(ctx, candidate); err != nil {
		return nil, err
	}
	s.OnIssue(c.Cluster, c.Profile)
	return c, nil
}

func (d *decision) changesNode() bool {
	return d.node != nil && (d.joins || d.bootstraps || d.enrolsAgain || d.node.Outdated)
}

// changeNode saves the node, and revokes what its new certificate has replaced.
func (d *decision) changeNode(ctx context.Context, tx *store.Tx, c *ca.Cluster, certificate *ca.Certificate) error {
	if err := d.saveNode(ctx, tx, c); err != nil {
		return err
	}
	if d.enrolsAgain {
		if err := revocation.EndEarlierIdentities(ctx, tx, c, certificate); err != nil {
			return err
		}
	}
	if d.node != nil && d.node.Outdated {
		_, err := revocation.Reconcile(ctx, tx, c, d.node)
		return err
	}
	return nil
}

// saveNode registers a node that joins. For one whose name a bootstrap token takes, it uses up the operator's
// permission, and the new revision fails any other request that found the name vacant.
func (d *decision) saveNode(ctx context.Context, tx *store.Tx, c *ca.Cluster) error {
	switch {
	case d.joins:
		if err := assignFreeNames(ctx, tx, c, d.node); problem.IsRefusal(err) {
			return store.ErrStale
		} else if err != nil {
			return err
		}
		tx.Record("node.join", d.node.Name, "%s, asked by %s", d.node.Summary(), d.requester())
	case d.bootstraps:
		d.node.BootstrapAllowedAt = time.Time{}
	default:
		return nil
	}
	return tx.SaveNode(ctx, c, d.node)
}

func (d *decision) result(c *ca.Certificate) *Result {
	result := &Result{Certificate: c, Warnings: d.plan.Warnings()}
	if _, g := d.cluster.Generation(c.GenerationID); g != nil {
		for _, intermediate := range g.Intermediates {
			if intermediate.NotAfter.After(d.now) {
				result.Intermediates = append(result.Intermediates, intermediate)
			}
		}
	}
	return result
}

// parseCSR gives each reason for refusing a CSR its code.
func parseCSR(text string) (*pki.CSR, error) {
	csr, err := pki.ParseCSR([]byte(text))
	switch {
	case err == nil:
		return csr, nil
	case errors.Is(err, pki.ErrPrivateKey):
		return nil, problem.New(problem.PrivateKeySent, "%v", err)
	case errors.Is(err, pki.ErrCertificate):
		return nil, problem.New(problem.CertificateSent, "%v", err)
	case errors.Is(err, pki.ErrKey):
		return nil, problem.New(problem.KeyNotAllowed, "%v", err)
	case errors.Is(err, pki.ErrSignature):
		return nil, problem.New(problem.CSRSignature, "%v", err)
	}
	return nil, problem.New(problem.CSRInvalid, "the CSR cannot be read: %v", err)
}
