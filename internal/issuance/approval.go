package issuance

import (
	"context"
	"crypto/x509"
	"encoding/hex"
	"slices"
	"strings"
	"time"

	"caserver/internal/access"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

const (
	// requestLifetime is how long a request waits, and how long its decision is kept for the requester to collect.
	requestLifetime = 24 * time.Hour
	// mostPending is the most requests that one requester may have waiting.
	mostPending = 200
)

// wait answers a request that needs approval: with the decision on the same request, else by queueing it.
func wait(ctx context.Context, tx *store.Tx, d *decision) (*openapi.SignResult, error) {
	q := &store.Request{
		ID: access.NewID(), State: openapi.RequestStatePending, Actor: d.caller.Name, OnBehalfOf: d.onBehalfOf,
		Profile: d.profile.Name, Holder: d.plan.Holder(), KeyHash: d.csr.KeyHash[:], CreatedAt: tx.Now, ExpiresAt: tx.Now.Add(requestLifetime),
		Wish: store.Wish{Request: d.request.SignRequest, TokenID: d.caller.TokenID, Credential: d.caller.Serial, Source: d.caller.Source, Class: d.class, Reason: d.waits},
	}
	earlier, err := tx.SameRequest(ctx, d.cluster, q)
	switch {
	case err != nil:
		return nil, err
	case earlier == nil:
	case earlier.State == openapi.RequestStatePending:
		return pending(earlier), nil
	case earlier.State == openapi.RequestStateDenied:
		return nil, problem.New(problem.RequestDenied, "request %s was denied by %s: %s. To ask again before %s, use a new key.",
			earlier.ID, earlier.DecidedBy, earlier.Denial, earlier.ExpiresAt.Format(time.RFC3339))
	default:
		if approved, err := tx.Certificate(ctx, earlier.Serial); err != nil {
			return nil, err
		} else if d.satisfiedBy(approved) {
			return d.result(approved), nil
		}
	}

	q.Wish.Request.CSR = string(pki.Encode("CERTIFICATE REQUEST", d.csr.DER))
	if end := d.caller.ExpiresAt; !end.IsZero() && end.Before(q.ExpiresAt) {
		q.ExpiresAt = end
	}
	if d.joins {
		q.Wish.NewNode = &openapi.NodeSpec{Roles: d.node.Roles, DNSNames: d.node.DNSNames[1:], IPs: policy.Texts(d.node.IPs)}
	}
	if added, err := tx.AddRequest(ctx, q, mostPending); err != nil {
		return nil, err
	} else if !added {
		return nil, problem.New(problem.QueueFull, "%d requests of this requester already wait for approval. Have an operator decide them, then try again.", mostPending)
	}
	tx.Record("request.queue", q.ID, "profile %s, holder %s: %s", q.Profile, q.Holder, d.waits)
	return pending(q), nil
}

func pending(q *store.Request) *openapi.SignResult {
	return &openapi.SignResult{Status: openapi.SignStatusPending, Request: new(describeRequest(q))}
}

// satisfiedBy tells a poll for an approved certificate from a renewal that keeps the key, and needs approval anew.
func (d *decision) satisfiedBy(c *store.Certificate) bool {
	if c == nil || c.State(d.now) != openapi.CertificateStateCurrent || c.GenerationID != d.generation.ID || d.now.Sub(c.IssuedAt) > c.NotAfter.Sub(d.now) {
		return false
	}
	leaf, err := x509.ParseCertificate(c.DER)
	if err != nil {
		return false
	}
	plan := d.plan.Describe()
	sameLifetime := plan.NotAfter.Equal(c.NotAfter) || (plan.NotAfter.Sub(plan.NotBefore)-c.NotAfter.Sub(c.NotBefore)).Abs() <= time.Second
	return sameLifetime && leaf.Subject.CommonName == plan.Subject.CommonName && slices.Equal(leaf.Subject.Organization, plan.Subject.Organizations) &&
		slices.Equal(policy.NamesOf(leaf).All(), slices.Concat(plan.DNSNames, plan.IPs, plan.URIs))
}

func describeRequest(q *store.Request) openapi.Request {
	return openapi.Request{
		ID: q.ID, State: q.State, Profile: q.Profile, Holder: q.Holder, Class: q.Wish.Class, Requester: q.Actor, OnBehalfOf: q.OnBehalfOf,
		Source: q.Wish.Source, Reason: q.Wish.Reason, KeySHA256: hex.EncodeToString(q.KeyHash), NewNode: q.Wish.NewNode,
		CreatedAt: q.CreatedAt, ExpiresAt: q.ExpiresAt, DecidedBy: q.DecidedBy, Denial: q.Denial, Serial: pki.Serial(q.Serial).String(),
	}
}

// Requests lists a cluster's approval queue.
func (s *Service) Requests(ctx context.Context, cluster string, params openapi.ListRequestsParams) (*openapi.RequestList, error) {
	const all = "all"
	state, err := policy.ParseChoice("state", openapi.RequestState(params.State), openapi.RequestStatePending,
		openapi.RequestStatePending, openapi.RequestStateApproved, openapi.RequestStateDenied, openapi.RequestStateExpired, all)
	if err != nil {
		return nil, err
	}
	if state == all {
		state = ""
	}
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	requests, cursor, err := s.Store.Requests(ctx, c, state, store.Page{Limit: params.Limit, Cursor: params.Cursor})
	return &openapi.RequestList{Items: store.Map(requests, describeRequest), NextCursor: cursor}, err
}

func findRequest(ctx context.Context, r *store.Reader, c *store.Cluster, id string) (*store.Request, error) {
	q, err := r.Request(ctx, c, strings.ToLower(id))
	if err == nil && q == nil {
		err = problem.New(problem.NotFound, "cluster %q has no such request. Find its ID with: caserver request list --cluster %s", c.Name, c.Name)
	}
	return q, err
}

// reconsider decides a queued request as if it were sent now, with the credential that sent it.
func (s *Service) reconsider(ctx context.Context, r *store.Reader, c *store.Cluster, q *store.Request) (*decision, error) {
	csr, err := pki.ParseCSR([]byte(q.Wish.Request.CSR))
	if err != nil {
		return nil, refuseCSR(err)
	}
	requester := &access.Caller{Actor: store.Actor{Name: q.Actor, Source: q.Wish.Source}, TokenID: q.Wish.TokenID, Serial: q.Wish.Credential}
	d, err := s.redecide(ctx, r, c, requester, Request{Cluster: c.Name, Profile: q.Profile, SignRequest: q.Wish.Request}, csr)
	if code := problem.CodeOf(err); code == problem.Unauthenticated || code == problem.Forbidden {
		err = problem.New(problem.Conflict, "the requester's credential no longer allows this: %v", err)
	}
	return d, err
}

// Request shows a request, and for one that waits what approving it now would do.
func (s *Service) Request(ctx context.Context, cluster, id string) (*openapi.Request, error) {
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	q, err := findRequest(ctx, &s.Store.Reader, c, id)
	if err != nil {
		return nil, err
	}
	described := describeRequest(q)
	if q.State != openapi.RequestStatePending {
		return &described, nil
	}
	switch d, err := s.reconsider(ctx, &s.Store.Reader, c, q); {
	case problem.IsRefusal(err):
		described.Refusal = err.Error()
	case err != nil:
		return nil, err
	default:
		described.Plan = d.describe()
	}
	return &described, nil
}

// settle runs decide on a request that waits. Deciding it the same way again changes nothing.
func (s *Service) settle(ctx context.Context, by *access.Caller, cluster, id string, state openapi.RequestState, decide func(*store.Tx, *store.Cluster, *store.Request) error) (*openapi.Request, error) {
	var q *store.Request
	err := s.Store.Change(ctx, by.Actor, cluster, func(tx *store.Tx, c *store.Cluster) (err error) {
		if q, err = findRequest(ctx, &tx.Reader, c, id); err != nil || q.State == state {
			return err
		}
		if q.State != openapi.RequestStatePending {
			remedy := "The requester must ask again."
			if q.State == openapi.RequestStateApproved {
				remedy = "Revoke its certificate instead."
			}
			return problem.New(problem.Conflict, "request %s is %s, so it cannot be %s. %s", q.ID, q.State, state, remedy)
		}
		if err := decide(tx, c, q); err != nil {
			return err
		}
		q.State, q.ExpiresAt = state, tx.Now.Add(requestLifetime)
		return tx.DecideRequest(ctx, q)
	})
	if err != nil {
		return nil, err
	}
	return new(describeRequest(q)), nil
}

// Approve runs policy again, and issues the certificate for the requester to collect.
func (s *Service) Approve(ctx context.Context, by *access.Caller, cluster, id string) (*openapi.Request, error) {
	var issued *store.Certificate
	approved, err := s.settle(ctx, by, cluster, id, openapi.RequestStateApproved, func(tx *store.Tx, c *store.Cluster, q *store.Request) error {
		if q.Actor == by.Name {
			return problem.New(problem.SelfApproval, "request %s was made with this same token. Someone else must approve it.", q.ID)
		}
		d, err := s.reconsider(ctx, &tx.Reader, c, q)
		if err != nil {
			return err
		}
		certificate := d.repeat
		if certificate == nil {
			if issued, err = s.issueIn(ctx, tx, d); err != nil {
				return err
			}
			certificate = issued
		}
		q.Serial = certificate.Serial
		tx.Record("request.approve", q.ID, "profile %s, holder %s, serial %s, asked by %s", q.Profile, q.Holder, certificate.Serial, d.requester())
		return nil
	})
	if err == nil && issued != nil {
		s.OnIssue(issued.Cluster, issued.Profile)
	}
	return approved, err
}

// Deny refuses a request, with a reason that the requester sees.
func (s *Service) Deny(ctx context.Context, by *access.Caller, cluster, id string, denial openapi.Denial) (*openapi.Request, error) {
	reason := strings.TrimSpace(denial.Reason)
	if reason == "" {
		return nil, problem.New(problem.Invalid, "reason is required; the requester sees it")
	}
	if err := policy.CheckText("reason", reason, 500); err != nil {
		return nil, err
	}
	return s.settle(ctx, by, cluster, id, openapi.RequestStateDenied, func(tx *store.Tx, _ *store.Cluster, q *store.Request) error {
		q.Denial = reason
		tx.Record("request.deny", q.ID, "profile %s, holder %s: %s", q.Profile, q.Holder, reason)
		return nil
	})
}
