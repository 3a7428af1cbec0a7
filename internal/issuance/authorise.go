package issuance

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/duration"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// records is the state that a request is decided on: the store's cache, or one moment of the database.
type records interface {
	Cluster(ctx context.Context, name string) (*ca.Cluster, error)
	Node(ctx context.Context, c *ca.Cluster, name string) (*ca.Node, error)
	NameOwners(ctx context.Context, c *ca.Cluster, names []string) ([]ca.NameOwner, error)
	UsedBy(ctx context.Context, singleUse string) (*ca.Certificate, error)
	Latest(ctx context.Context, c *ca.Cluster, holder, profile string, fingerprint []byte) (*ca.Certificate, error)
	Holdings(ctx context.Context, c *ca.Cluster, node string) (store.Holdings, error)
	WasRevoked(ctx context.Context, c *ca.Cluster, node string) (bool, error)
}

// A grant is what a caller may have for one request, and on which terms.
type grant struct {
	// records may be read only until authorise returns.
	records records
	caller  *access.Caller
	request Request
	csr     *pki.CSR
	now     time.Time

	cluster *ca.Cluster
	profile *ca.Profile
	// node is nil where the request names none.
	node       *ca.Node
	ttl        time.Duration
	class      ca.Class
	onBehalfOf string
	// parent is the certificate that the requester showed, to this service or to Kubernetes.
	parent pki.Serial
	// singleUse names what allows one certificate only. If that was issued for this same key, earlier is it.
	singleUse string
	earlier   *ca.Certificate
	// joins says that node is not registered yet, and bootstraps that the requester has not proved to be the node.
	joins, bootstraps bool
	// A token that obtains a node's identity enrols it, either for the first time or again.
	enrolsFirst, enrolsAgain bool
	// approvalReason is why the request must wait for an operator, or "".
	approvalReason string
}

func (g *grant) requester() string { return cmp.Or(g.onBehalfOf, g.caller.Name) }

// authorise is step 1: whether this caller may have the profile for this node.
func authorise(ctx context.Context, records records, caller *access.Caller, r Request, csr *pki.CSR, now time.Time) (g *grant, err error) {
	g = &grant{records: records, caller: caller, request: r, csr: csr, now: now, parent: caller.Serial}
	if g.cluster, err = records.Cluster(ctx, r.Cluster); err != nil {
		return nil, err
	}
	if caller.ClusterID != 0 && caller.ClusterID != g.cluster.ID {
		return nil, ca.NoCluster(r.Cluster)
	}
	if r.Cluster == ca.SystemCluster && caller.Kind != access.KindService {
		return nil, forbidden("every client of the service trusts the CA of cluster %q, so it signs only for the service itself. Use a CA of another cluster.", r.Cluster)
	}
	// Only the cluster's revision tells the commit check that a certificate's issuer is still trusted, or that a
	// token still has its profiles.
	if caller.ClusterID != 0 && caller.ClusterRevision != g.cluster.Revision {
		return nil, store.ErrStale
	}
	if g.profile, err = g.cluster.Profile(r.Profile); err != nil {
		return nil, err
	}
	if g.ttl, err = policy.ParseDuration("ttl", r.TTL); err != nil {
		return nil, err
	}
	if err := g.byRole(ctx); err != nil {
		return nil, err
	}
	if g.profile.Name == ca.NodeProfile && caller.Kind == access.KindToken && g.node != nil {
		identity, err := records.Latest(ctx, g.cluster, g.node.Name, ca.NodeProfile, nil)
		if err != nil {
			return nil, err
		}
		g.enrolsFirst, g.enrolsAgain = identity == nil, identity != nil
	}
	g.guardAPIServerName()
	return g, g.applyAdmission()
}

// guardAPIServerName has an operator decide where a credential that cannot get the API server's certificate asks for
// one that would pass for it, as happens when the cluster's endpoint is a node's own address.
func (g *grant) guardAPIServerName() {
	role := g.caller.Role
	weaker := role == ca.RoleKubelet || role == ca.RoleKubeSigner || role == ca.RoleSigner && !slices.Contains(g.caller.Scope.Profiles, ca.APIServerProfile)
	if !weaker || g.node == nil || g.earlier != nil {
		return
	}
	if name := policy.PosesAsAPIServer(g.cluster, g.profile, g.node); name != "" {
		g.approvalReason = fmt.Sprintf("the certificate would have the name %q, and so pass for the API server", name)
	}
}

func forbidden(format string, args ...any) error {
	return problem.New(problem.Forbidden, format, args...)
}

// byRole holds the request to what its kind of credential may ask for, and finds the node.
func (g *grant) byRole(ctx context.Context) (err error) {
	caller, profile := g.caller, g.profile
	if (caller.Role == ca.RoleKubeSigner) != (g.request.Kubernetes != nil) {
		return forbidden("a kube-signer token must name the Kubernetes requester, and no other credential may")
	}
	name := caller.Node
	if g.request.Node != "" {
		if name, err = policy.ParseNodeName(g.request.Node); err != nil {
			return err
		}
	}
	switch caller.Role {
	case ca.RoleAdmin, ca.RoleOperator:
		return g.findNode(ctx, name)
	case ca.RoleSigner:
		if !slices.Contains(caller.Scope.Profiles, profile.Name) {
			return forbidden("this token signs only: %s. Use one that lists profile %q.", problem.List(caller.Scope.Profiles), profile.Name)
		}
		return g.findNode(ctx, name)
	case ca.RoleKubeSigner:
		return g.forKubernetes(ctx)
	case ca.RoleEnroll:
		g.class = ca.ClassNodeClient
		if caller.Node == "" {
			return g.forGroup(ctx, name)
		}
	case ca.RoleNode, ca.RoleKubelet:
		g.class = selfClass(profile)
		if caller.Role == ca.RoleKubelet && profile.Name != ca.KubeletProfile && profile.Name != ca.KubeletServingProfile {
			return forbidden("a kubelet's certificate obtains only profiles %q and %q. Use the node's own certificate.", ca.KubeletProfile, ca.KubeletServingProfile)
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
	if caller.Spent && profile.Name != ca.NodeProfile {
		return caller.ErrSpent()
	}
	if err := g.checkNodeTTL(); err != nil {
		return err
	}
	if err := g.findNode(ctx, name); err != nil || caller.Role != ca.RoleEnroll {
		return err
	}
	return g.useOnce(ctx, tokenUse(caller, profile.Name, name))
}

// checkNodeTTL keeps a stolen node from outlasting its usual certificates. A longer max_ttl is for operators.
func (g *grant) checkNodeTTL() error {
	if g.ttl > g.profile.TTL {
		return problem.New(problem.TTLTooLong, "ttl %s is above the %s that profile %q gives a node. Ask for less, or raise the profile's ttl.",
			duration.Format(g.ttl), duration.Format(g.profile.TTL), g.profile.Name)
	}
	return nil
}

// selfClass is the class of a node's request for itself, as Kubernetes tells them apart.
func selfClass(p *ca.Profile) ca.Class {
	if p.Has(pki.UsageServer) {
		return ca.ClassSelfNodeServer
	}
	return ca.ClassSelfNodeClient
}

// tokenUse names an enrolment token's one use of a profile for a node.
func tokenUse(caller *access.Caller, profile, node string) string {
	return caller.Name + "/" + profile + "/" + node
}

func (g *grant) findNode(ctx context.Context, name string) (err error) {
	if name == "" {
		return nil
	}
	if g.node, err = g.records.Node(ctx, g.cluster, name); err != nil {
		return err
	}
	return g.cluster.CheckActive(name, g.node)
}

// useOnce allows one certificate for what it names. The same key again gets the same certificate, so a lost reply costs nothing.
func (g *grant) useOnce(ctx context.Context, singleUse string) error {
	g.singleUse = singleUse
	used, err := g.records.UsedBy(ctx, singleUse)
	switch {
	case err != nil || used == nil:
		return err
	case used.KeyHash != g.csr.KeyHash || used.Profile != g.profile.Name:
		return problem.New(problem.TokenSpent, "this token already obtained profile %q for %q with another key, from %s at %s. Renew with the node's certificate, or ask for a new token; if that was not this node, revoke the node.",
			used.Profile, used.Holder, used.By.Source, used.IssuedAt.Format(time.RFC3339))
	case !used.RevokedAt.IsZero() || !used.NotAfter.After(g.now):
		return problem.New(problem.TokenSpent, "the certificate that this token obtained for profile %q is %s. Ask for a new token.", used.Profile, used.State(g.now))
	}
	g.earlier = used
	return nil
}

// forGroup lets a group's token ask to join as a new node, whose further names are the CSR's SANs.
func (g *grant) forGroup(ctx context.Context, name string) error {
	if g.profile.Name != ca.NodeProfile {
		return g.caller.CheckNode(cmp.Or(name, "?"))
	}
	if name == "" && len(g.csr.CommonNames) > 0 {
		name = g.csr.CommonNames[0]
	}
	if name == "" {
		return problem.New(problem.Invalid, "a group's token does not know the new node's name; give it with node=NAME")
	}
	if err := g.checkNodeTTL(); err != nil {
		return err
	}
	scope := g.caller.Scope
	proposed, err := policy.ProposedNode(name, scope.Roles, g.csr)
	if err != nil {
		return err
	}
	g.csr = new(*g.csr)
	g.csr.DNSNames, g.csr.IPs = nil, nil
	if err := g.useOnce(ctx, tokenUse(g.caller, g.profile.Name, proposed.Name)); problem.CodeOf(err) == problem.TokenSpent {
		return problem.New(problem.NameTaken, "a node %q has already joined with this token. Give this machine another name, or have an operator delete that node.", proposed.Name)
	} else if err != nil {
		return err
	}
	if g.earlier != nil {
		return g.findNode(ctx, proposed.Name)
	}
	return g.join(ctx, proposed, policy.JoinRule{Names: scope.Names, Ranges: scope.Ranges})
}

// join proposes a node, which takes nothing from one that is registered.
func (g *grant) join(ctx context.Context, proposed *ca.Node, rule policy.JoinRule) error {
	g.node, g.joins, g.approvalReason = proposed, true, cmp.Or(g.approvalReason, rule.ApprovalReason(proposed))
	return assignFreeNames(ctx, g.records, g.cluster, g.node)
}

func assignFreeNames(ctx context.Context, records records, c *ca.Cluster, n *ca.Node) error {
	owners, err := records.NameOwners(ctx, c, policy.WantedNames(c, n))
	if err != nil {
		return err
	}
	return policy.AssignFreeNames(c, n, owners)
}

// applyAdmission applies what operators have set about who renews and which requests wait.
func (g *grant) applyAdmission() error {
	renews := g.class == ca.ClassSelfNodeClient || g.class == ca.ClassSelfNodeServer || g.bootstraps && !g.bootstrapAllowed()
	switch {
	case g.earlier != nil:
	case renews && g.node.Renewal == ca.RenewalBlocked:
		return problem.New(problem.RenewalBlocked, "an operator has stopped node %q from renewing. To undo that: caserver node admission %s --cluster %s --renewal auto", g.node.Name, g.node.Name, g.cluster.Name)
	case g.approvalReason != "":
	case renews && g.node.Renewal == ca.RenewalManual:
		g.approvalReason = fmt.Sprintf("node %q renews only with approval", g.node.Name)
	case g.cluster.Admission.NeedsApproval(g.class):
		g.approvalReason = fmt.Sprintf("requests of class %s need approval in this cluster", g.class)
	case g.profile.Approval == ca.ApprovalManual:
		g.approvalReason = fmt.Sprintf("profile %q needs approval", g.profile.Name)
	}
	return nil
}
