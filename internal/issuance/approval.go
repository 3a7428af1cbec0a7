package issuance

import (
	"cmp"
	"context"
	"crypto/x509"
	"slices"
	"strings"
	"time"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

const (
	// requestLifetime is how long a request waits, and how long its decision is kept for the requester to collect.
	requestLifetime = 24 * time.Hour
	// maxPending is the most requests that one requester may have waiting.
	maxPending = 200
)

// enqueue answers a request that needs approval: with the decision on the same request, else by queueing it.
// Approving decides it again, so it does not matter if its state has changed since it was read.
func (s *Service) enqueue(ctx context.Context, d *decision) (result *Result, err error) {
	err = s.Store.Change(ctx, d.caller.Actor, d.cluster.Name, func(tx *store.Tx, c *ca.Cluster) (err error) {
		if c.ID != d.cluster.ID {
			return store.ErrStale
		}
		q := d.newRequest(tx.Now)
		if result, err = d.earlierAnswer(ctx, tx, q); result != nil || err != nil {
			return err
		}
		if added, err := tx.AddRequest(ctx, q, maxPending); err != nil {
			return err
		} else if !added {
			return problem.New(problem.QueueFull, "%d requests of this requester already wait for approval. Have an operator decide them, then try again.", maxPending)
		}
		tx.Record("request.queue", q.ID, "profile %s, holder %s: %s", q.Profile, q.Holder, d.approvalReason)
		result = &Result{Pending: q}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return result, nil
}

func (d *decision) newRequest(now time.Time) *ca.Request {
	q := &ca.Request{
		ID: access.NewID(), State: ca.RequestPending, Actor: d.caller.Name, OnBehalfOf: d.onBehalfOf,
		Profile: d.profile.Name, Holder: d.plan.Holder(), KeyHash: d.csr.KeyHash[:], CreatedAt: now, ExpiresAt: now.Add(requestLifetime),
		Requested: ca.Requested{
			Request: d.request.SignRequest, TokenID: d.caller.TokenID, Credential: d.caller.Serial, Source: d.caller.Source,
			Class: d.class, Reason: d.approvalReason,
		},
	}
	q.Requested.Request.CSR = string(pki.Encode("CERTIFICATE REQUEST", d.csr.DER))
	if end := d.caller.ExpiresAt; !end.IsZero() && end.Before(q.ExpiresAt) {
		q.ExpiresAt = end
	}
	if d.joins {
		q.Requested.NewNode = &ca.NewNode{Roles: d.node.Roles, DNSNames: d.node.DNSNames[1:], IPs: d.node.IPs}
	}
	return q
}

// earlierAnswer returns what has become of an earlier copy of the request, or nil if it must be queued.
func (d *decision) earlierAnswer(ctx context.Context, tx *store.Tx, q *ca.Request) (*Result, error) {
	same, err := tx.SameRequest(ctx, d.cluster, q)
	switch {
	case err != nil || same == nil:
		return nil, err
	case same.State == ca.RequestPending:
		return &Result{Pending: same}, nil
	case same.State == ca.RequestDenied:
		return nil, problem.New(problem.RequestDenied, "request %s was denied by %s: %s. To ask again before %s, use a new key.",
			same.ID, same.DecidedBy, same.Denial, same.ExpiresAt.Format(time.RFC3339))
	}
	approved, err := tx.Certificate(ctx, same.Serial)
	if err != nil || !d.satisfiedBy(approved) {
		return nil, err
	}
	return d.result(approved), nil
}

// satisfiedBy tells a poll for an approved certificate from a renewal that keeps the key, and needs approval anew.
func (d *decision) satisfiedBy(c *ca.Certificate) bool {
	if c == nil || c.State(d.now) != ca.CertificateCurrent || c.GenerationID != d.generation.ID {
		return false
	}
	if halfUsed := d.now.Sub(c.IssuedAt) > c.NotAfter.Sub(d.now); halfUsed {
		return false
	}
	leaf, err := x509.ParseCertificate(c.DER)
	if err != nil {
		return false
	}
	subject, names := d.plan.Identity()
	notBefore, notAfter := d.plan.Validity()
	sameLifetime := notAfter.Equal(c.NotAfter) || (notAfter.Sub(notBefore)-c.NotAfter.Sub(c.NotBefore)).Abs() <= time.Second
	sameSubject := leaf.Subject.CommonName == subject.CommonName && slices.Equal(leaf.Subject.Organization, subject.Organizations)
	return sameLifetime && sameSubject && slices.Equal(policy.NamesOf(leaf).All(), names.All())
}

// Requests lists a cluster's requests that are in a state, which is "pending" if left out and may be "all".
func (s *Service) Requests(ctx context.Context, cluster string, state ca.RequestState, page ca.Page) (list ca.List[*ca.Request], err error) {
	const all = "all"
	state, err = policy.ParseChoice("state", state, ca.RequestPending, ca.RequestPending, ca.RequestApproved, ca.RequestDenied, ca.RequestExpired, all)
	if err != nil {
		return list, err
	}
	if state == all {
		state = ""
	}
	c, err := s.Store.Cluster(ctx, cluster)
	if err == nil {
		list.Items, list.NextCursor, err = s.Store.Requests(ctx, c, state, page)
	}
	return list, err
}

func findRequest(ctx context.Context, r *store.Reader, c *ca.Cluster, id string) (*ca.Request, error) {
	q, err := r.Request(ctx, c, strings.ToLower(id))
	if err == nil && q == nil {
		err = problem.New(problem.NotFound, "cluster %q has no such request. Find its ID with: caserver request list --cluster %s", c.Name, c.Name)
	}
	return q, err
}

func (s *Service) request(ctx context.Context, cluster, id string) (*ca.Request, error) {
	c, err := s.Store.Cluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return findRequest(ctx, &s.Store.Reader, c, id)
}

// decideQueued decides a queued request as if it were sent now, with the credential that sent it.
func (s *Service) decideQueued(ctx context.Context, cluster string, q *ca.Request) (*decision, error) {
	csr, err := parseCSR(q.Requested.Request.CSR)
	if err != nil {
		return nil, err
	}
	d, err := s.decideAfresh(ctx, access.Requester(q), Request{Cluster: cluster, Profile: q.Profile, SignRequest: q.Requested.Request}, csr)
	if code := problem.CodeOf(err); code == problem.Unauthenticated || code == problem.Forbidden {
		err = problem.New(problem.Conflict, "the requester's credential no longer allows this: %v", err)
	}
	return d, err
}

// A Review is a queued request. One that waits has either what approving it now would issue, or why that would fail.
type Review struct {
	*ca.Request
	Preview *Preview
	Refusal error
}

// Review shows a queued request.
func (s *Service) Review(ctx context.Context, cluster, id string) (Review, error) {
	q, err := s.request(ctx, cluster, id)
	if err != nil || q.State != ca.RequestPending {
		return Review{Request: q}, err
	}
	switch d, err := s.decideQueued(ctx, cluster, q); {
	case problem.IsRefusal(err):
		return Review{Request: q, Refusal: err}, nil
	case err != nil:
		return Review{}, err
	default:
		return Review{Request: q, Preview: &Preview{d.plan, d.approvalReason}}, nil
	}
}

// checkPending refuses to decide a request that no longer waits, unless it was decided that same way.
func checkPending(q *ca.Request, verdict ca.RequestState) error {
	if q.State == ca.RequestPending || q.State == verdict {
		return nil
	}
	remedy := "The requester must ask again."
	if q.State == ca.RequestApproved {
		remedy = "Revoke its certificate instead."
	}
	return problem.New(problem.Conflict, "request %s is %s, so it cannot be %s. %s", q.ID, q.State, verdict, remedy)
}

// Approve takes a queued request through the four steps, and keeps the certificate for the requester to collect.
// Approving it again changes nothing.
func (s *Service) Approve(ctx context.Context, by *access.Caller, cluster, id string) (*ca.Request, error) {
	return retryWhileStale(func(bool) (*ca.Request, error) {
		q, err := s.request(ctx, cluster, id)
		switch {
		case err != nil:
			return nil, err
		case q.State != ca.RequestPending:
			return q, checkPending(q, ca.RequestApproved)
		case q.Actor == by.Name:
			return nil, problem.New(problem.SelfApproval, "request %s was made with this same token. Someone else must approve it.", q.ID)
		}
		d, err := s.decideQueued(ctx, cluster, q)
		if err != nil {
			return nil, err
		}
		if err := s.checkIndependent(ctx, by, q, d); err != nil {
			return nil, err
		}
		approve := func(tx *store.Tx, c *ca.Cluster, certificate *ca.Certificate) error {
			if _, err := s.Authenticator.Recheck(ctx, &tx.Reader, by); err != nil {
				return err
			}
			// Another operator may have decided it meanwhile.
			if now, err := findRequest(ctx, &tx.Reader, c, id); err != nil || now.State != ca.RequestPending {
				return cmp.Or(err, store.ErrStale)
			}
			q.State, q.Serial, q.ExpiresAt = ca.RequestApproved, certificate.Serial, tx.Now.Add(requestLifetime)
			tx.Record("request.approve", q.ID, "profile %s, holder %s, serial %s, asked by %s", q.Profile, q.Holder, certificate.Serial, d.requester())
			return tx.DecideRequest(ctx, q)
		}
		if d.earlier != nil {
			return q, s.Store.Change(ctx, by.Actor, cluster, func(tx *store.Tx, c *ca.Cluster) error { return approve(tx, c, d.earlier) })
		}
		_, err = s.signAndCommit(ctx, d, by.Actor, approve)
		return q, err
	})
}

// checkIndependent keeps an operator from being its own second person, by asking with a token that it made. Where the
// profile itself needs approval, the same goes for a node that it enrolled. An admin could switch approval off anyway.
func (s *Service) checkIndependent(ctx context.Context, by *access.Caller, q *ca.Request, d *decision) error {
	if by.Role == ca.RoleAdmin {
		return nil
	}
	var certificate pki.Serial
	if d.profile.Approval == ca.ApprovalManual {
		certificate = d.parent
	}
	ancestors, err := s.Store.Ancestors(ctx, q.Requested.TokenID, certificate)
	if slices.Contains(ancestors, by.Name) {
		return problem.New(problem.SelfApproval, "request %s was made with a credential that comes from this same token. Another operator or an admin must approve it.", q.ID)
	}
	return err
}

// Deny refuses a queued request, with a reason that the requester sees. Denying it again changes nothing.
func (s *Service) Deny(ctx context.Context, by *access.Caller, cluster, id, reason string) (q *ca.Request, err error) {
	if reason = strings.TrimSpace(reason); reason == "" {
		return nil, problem.New(problem.Invalid, "reason is required; the requester sees it")
	}
	if err := policy.CheckText("reason", reason, 500); err != nil {
		return nil, err
	}
	err = s.Store.Change(ctx, by.Actor, cluster, func(tx *store.Tx, c *ca.Cluster) (err error) {
		if q, err = findRequest(ctx, &tx.Reader, c, id); err != nil {
			return err
		}
		if q.State != ca.RequestPending {
			return checkPending(q, ca.RequestDenied)
		}
		q.State, q.Denial, q.ExpiresAt = ca.RequestDenied, reason, tx.Now.Add(requestLifetime)
		tx.Record("request.deny", q.ID, "profile %s, holder %s: %s", q.Profile, q.Holder, reason)
		return tx.DecideRequest(ctx, q)
	})
	return q, err
}
