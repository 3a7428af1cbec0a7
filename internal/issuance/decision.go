package issuance

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"caserver/internal/access"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

// A view is the state that a decision is made on.
type view struct {
	cluster *store.Cluster
	nodes   interface {
		Node(context.Context, *store.Cluster, string) (*store.Node, error)
	}
	// reader is nil in a view of the caches, which leaves claims and keys to the gate.
	reader *store.Reader
}

// A decision is what one request may have, and on which terms.
type decision struct {
	view
	caller  *access.Caller
	request Request
	csr     *pki.CSR
	now     time.Time

	profile    *policy.Profile
	node       *store.Node
	ttl        time.Duration
	class      openapi.Class
	onBehalfOf string
	// credential is the certificate that the requester showed, to this service or to Kubernetes.
	credential pki.Serial
	// claim names what can be done only once. Repeat is the certificate that did it, for the same key.
	claim  string
	repeat *store.Certificate
	// joins says that node is not registered yet, and bootstraps that the requester has not proved to be the node.
	joins, bootstraps bool
	// waits is why the request needs approval.
	waits string

	generation *store.Generation
	plan       *policy.Plan
}

// plain reports whether the certificate is all there is to store, and the gate can check all that it rests on.
func (d *decision) plain() bool { return d.waits == "" && !d.joins && !d.bootstraps && d.repeat == nil }

func (d *decision) requester() string { return cmp.Or(d.onBehalfOf, d.caller.Name) }

func (d *decision) describe() *openapi.Plan {
	plan := d.plan.Describe()
	plan.Waits = d.waits
	return plan
}

// decide first asks whether this caller may have the profile for this node, and then what policy makes of the CSR.
func (s *Service) decide(ctx context.Context, v view, caller *access.Caller, r Request, csr *pki.CSR) (d *decision, err error) {
	d = &decision{view: v, caller: caller, request: r, csr: csr, now: s.Store.Now(), credential: caller.Serial}
	if caller.ClusterID != 0 && caller.ClusterID != v.cluster.ID {
		return nil, store.NoCluster(r.Cluster)
	}
	if d.profile, err = v.cluster.Profile(r.Profile); err != nil {
		return nil, err
	}
	if d.ttl, err = policy.ParseDuration("ttl", r.TTL); err != nil {
		return nil, err
	}
	if err := d.entitle(ctx); err != nil {
		return nil, err
	}
	if err := d.applyAdmission(); err != nil {
		return nil, err
	}
	if err := d.applyPolicy(); err != nil {
		return nil, err
	}
	if v.reader == nil {
		return d, nil
	}
	return d, d.checkKey(ctx)
}

func forbidden(format string, args ...any) error {
	return problem.New(problem.Forbidden, format, args...)
}

// entitle holds the request to what its kind of credential may ask for, and finds the node.
func (d *decision) entitle(ctx context.Context) (err error) {
	caller, profile := d.caller, d.profile
	if (caller.Role == openapi.RoleKubeSigner) != (d.request.Kubernetes != nil) {
		return forbidden("a kube-signer token must name the Kubernetes requester, and no other credential may")
	}
	name := caller.Node
	if d.request.Node != "" {
		if name, err = policy.ParseNodeName(d.request.Node); err != nil {
			return err
		}
	}
	switch caller.Role {
	case openapi.RoleAdmin, openapi.RoleOperator:
		return d.findNode(ctx, name)
	case openapi.RoleSigner:
		if !slices.Contains(caller.Scope.Profiles, profile.Name) {
			return forbidden("this token signs only: %s. Use one that lists profile %q.", policy.Summary(caller.Scope.Profiles), profile.Name)
		}
		return d.findNode(ctx, name)
	case openapi.RoleKubeSigner:
		return d.entitleKubernetes(ctx)
	case openapi.RoleEnroll:
		d.class = openapi.ClassNodeClient
		if caller.Node == "" {
			return d.entitleGroup(ctx, name)
		}
	case openapi.RoleNode, openapi.RoleKubelet:
		d.class = selfClass(profile)
		if caller.Role == openapi.RoleKubelet && profile.Name != policy.KubeletProfile && profile.Name != policy.KubeletServingProfile {
			return forbidden("a kubelet's certificate obtains only profiles %q and %q. Use the node's own certificate.", policy.KubeletProfile, policy.KubeletServingProfile)
		}
		if profile.TokenOnly {
			return forbidden("profile %q is never renewed by a certificate. Use a token.", profile.Name)
		}
	default:
		return forbidden("a credential with role %s signs nothing", caller.Role)
	}

	if err := caller.CheckNode(name); err != nil {
		return err
	}
	if !profile.ForNodes() {
		return forbidden("a node's credential obtains only the profiles of the node's roles, and %q is not for nodes. Use a signer token.", profile.Name)
	}
	if err := d.findNode(ctx, name); err != nil || caller.Role != openapi.RoleEnroll {
		return err
	}
	return d.claimOnce(ctx, tokenClaim(caller, profile.Name, name))
}

// selfClass is the class of a node's request for itself, as Kubernetes tells them apart.
func selfClass(p *policy.Profile) openapi.Class {
	if p.Has(openapi.UsageServer) {
		return openapi.ClassSelfNodeServer
	}
	return openapi.ClassSelfNodeClient
}

func tokenClaim(caller *access.Caller, profile, node string) string {
	return caller.Name + "/" + profile + "/" + node
}

func (d *decision) findNode(ctx context.Context, name string) (err error) {
	if name == "" {
		return nil
	}
	if d.node, err = d.nodes.Node(ctx, d.cluster, name); err != nil {
		return err
	}
	return store.CheckAdmitted(d.cluster, name, d.node)
}

// claimOnce lets the claim be used once. The same key again gets the same certificate, so a lost reply costs nothing.
func (d *decision) claimOnce(ctx context.Context, claim string) error {
	if d.claim = claim; d.reader == nil {
		return nil
	}
	used, err := d.reader.Claimed(ctx, claim)
	switch {
	case err != nil || used == nil:
		return err
	case used.KeyHash != d.csr.KeyHash || used.Profile != d.profile.Name:
		return problem.New(problem.TokenSpent, "this token already obtained profile %q for %q with another key, from %s at %s. Renew with the node's certificate, or ask for a new token; if that was not this node, cut the node off.",
			used.Profile, used.Holder, used.By.Source, used.IssuedAt.Format(time.RFC3339))
	case !used.RevokedAt.IsZero() || !used.NotAfter.After(d.now):
		return problem.New(problem.TokenSpent, "the certificate that this token obtained for profile %q is %s. Ask for a new token.", used.Profile, used.State(d.now))
	}
	d.repeat = used
	return nil
}

// entitleGroup lets a group's token ask to join as a new node, whose further names are the CSR's SANs.
func (d *decision) entitleGroup(ctx context.Context, name string) error {
	if d.profile.Name != policy.NodeProfile {
		return d.caller.CheckNode(cmp.Or(name, "?"))
	}
	if name == "" && len(d.csr.CommonNames) > 0 {
		name = d.csr.CommonNames[0]
	}
	if name == "" {
		return problem.New(problem.Invalid, "a group's token does not know the new node's name; give it with node=NAME")
	}
	scope := d.caller.Scope
	proposed, err := policy.ProposedNode(name, scope.Roles, d.csr)
	if err != nil {
		return err
	}
	d.csr = new(*d.csr)
	d.csr.DNSNames, d.csr.IPs = nil, nil
	if err := d.claimOnce(ctx, tokenClaim(d.caller, d.profile.Name, proposed.Name)); problem.CodeOf(err) == problem.TokenSpent {
		return problem.New(problem.NameTaken, "a node %q has already joined with this token. Give this machine another name, or have an operator delete that node.", proposed.Name)
	} else if err != nil {
		return err
	}
	if d.repeat != nil {
		return d.findNode(ctx, proposed.Name)
	}
	return d.join(ctx, proposed, policy.JoinRule{Names: scope.Names, Ranges: scope.Ranges})
}

// join proposes a node, which takes nothing from one that is registered.
func (d *decision) join(ctx context.Context, proposed policy.Node, rule policy.JoinRule) error {
	d.node, d.joins, d.waits = &store.Node{Node: proposed, Renewal: openapi.RenewalAuto}, true, rule.Waits(&proposed)
	return d.reader.PlaceNode(ctx, d.cluster, d.node, false)
}

// applyAdmission applies the operator's say on who renews and what waits.
func (d *decision) applyAdmission() error {
	renews := d.class == openapi.ClassSelfNodeClient || d.class == openapi.ClassSelfNodeServer
	switch {
	case d.repeat != nil || d.waits != "":
	case renews && d.node.Renewal == openapi.RenewalBlocked:
		return problem.New(problem.RenewalBlocked, "an operator has stopped node %q from renewing. To undo that: caserver node admission %s --cluster %s --renewal auto", d.node.Name, d.node.Name, d.cluster.Name)
	case renews && d.node.Renewal == openapi.RenewalManual:
		d.waits = fmt.Sprintf("node %q renews only with approval", d.node.Name)
	case d.cluster.Holds(d.class):
		d.waits = fmt.Sprintf("requests of class %s need approval in this cluster", d.class)
	case d.profile.Approval == openapi.ApprovalManual:
		d.waits = fmt.Sprintf("profile %q needs approval", d.profile.Name)
	}
	return nil
}

func (d *decision) applyPolicy() (err error) {
	if _, d.generation, err = d.cluster.Signing(d.profile.CA); err != nil {
		return err
	}
	request := policy.Request{
		Cluster: &d.cluster.Cluster, Profile: d.profile, MemberNames: d.cluster.MemberNames, Issuer: d.generation.Chain,
		CSR: d.csr, Holder: d.request.Holder, TTL: d.ttl, Now: d.now,
	}
	if d.node != nil {
		request.Node = &d.node.Node
	}
	d.plan, err = policy.Decide(request)
	return err
}

// checkKey says in words what the gate would find.
func (d *decision) checkKey(ctx context.Context) error {
	const remedy = "Make a new key on the machine that will use it."
	owner, err := d.reader.Key(ctx, d.csr.KeyHash)
	switch {
	case err != nil || owner == nil:
		return err
	case owner.Holder == "":
		return problem.New(problem.KeyInUse, "the CSR's key is that of a CA or a service account. %s", remedy)
	case owner.Compromised:
		return problem.New(problem.KeyCompromised, "the CSR's key was revoked as compromised. %s", remedy)
	case owner.Cluster != d.cluster.Name:
		return problem.New(problem.KeyInUse, "the CSR's key belongs to a holder in another cluster, and a key has one holder. %s", remedy)
	case owner.Holder != d.plan.Holder():
		return problem.New(problem.KeyInUse, "the CSR's key belongs to %.100q, and a key has one holder. %s", owner.Holder, remedy)
	}
	return nil
}
