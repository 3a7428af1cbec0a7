package access

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

const idLength = 12

var defaultLifetimes = map[ca.Role]time.Duration{enroll: time.Hour, kubeSigner: 90 * 24 * time.Hour}

// Tokens makes, lists and renews tokens. Package revocation ends them.
type Tokens struct {
	Store         *store.Store
	Authenticator *Authenticator
}

// A TokenSpec describes a token in its maker's own words.
type TokenSpec struct {
	Role                             ca.Role
	Cluster, Node, Description, TTL  string
	Profiles, Roles, Names, IPRanges []string
	// URL is where the snippet reaches the service, if not where the request did.
	URL string
}

// A NewToken has the secret, which is shown only once.
type NewToken struct {
	*ca.Token
	Secret string
	// Snippet enrols a node with curl and openssl. TrustSHA256 is the fingerprint by which it knows the service's CA.
	// Only an enrolment token has them.
	Snippet, TrustSHA256 string
}

// NewID returns a random name for a token or a request.
func NewID() string { return strings.ToLower(rand.Text()[:idLength]) }

// create stores a token, and returns it with its secret.
func create(ctx context.Context, tx *store.Tx, by ca.Actor, t *ca.Token) (*NewToken, error) {
	t.ID, t.CreatedBy, t.CreatedAt = NewID(), by.Name, tx.Now
	t.ExpiresAt = expiry(t, tx.Now)
	secret := tokenPrefix + t.ID + "_" + strings.ToLower(rand.Text())
	hash := hashToken(secret)
	t.SecretHash = hash[:]
	if err := tx.CreateToken(ctx, t); err != nil {
		return nil, err
	}
	tx.Record("token.create", t.ID, "%s", summarise(t))
	return &NewToken{Token: t, Secret: secret}, nil
}

// expiry is when a token that starts or is renewed now ends, or zero for never.
func expiry(t *ca.Token, now time.Time) time.Time {
	end := now.Add(t.Scope.Lifetime)
	if t.Scope.Lifetime == 0 || !t.Scope.NotAfter.IsZero() && end.After(t.Scope.NotAfter) {
		return t.Scope.NotAfter
	}
	return end
}

// CreateAdminToken makes an admin token for someone who has the database and the master key.
func CreateAdminToken(ctx context.Context, tx *store.Tx, description string) (string, error) {
	t, err := create(ctx, tx, ca.ServiceActor, &ca.Token{Role: admin, Scope: ca.Scope{Description: description}})
	if err != nil {
		return "", err
	}
	return t.Secret, nil
}

// Create makes a token. An operator makes only enrolment tokens, for its own cluster. No token lasts longer than
// the one that made it.
func (s *Tokens) Create(ctx context.Context, caller *Caller, spec TokenSpec, site Site) (created *NewToken, err error) {
	spec.Cluster = cmp.Or(spec.Cluster, caller.Cluster)
	if caller.Role == node {
		return s.createSignerToken(ctx, caller, spec)
	}
	t, err := parseToken(spec)
	if caller.Role != admin && t != nil && t.Role != enroll {
		return nil, problem.New(problem.Forbidden, "an operator makes only enroll tokens. Ask an admin for this one.")
	}
	if err != nil {
		return nil, err
	}
	t.Scope.NotAfter = caller.ExpiresAt
	createChecked := func(tx *store.Tx) error {
		// Under the lock, a maker that is being ended as compromised is either refused here or finds this token.
		if _, err := s.Authenticator.Recheck(ctx, &tx.Reader, caller); err != nil {
			return err
		}
		created, err = create(ctx, tx, caller.Actor, t)
		return err
	}
	if t.Cluster == "" {
		err = s.Store.ChangeService(ctx, caller.Actor, createChecked)
		return created, err
	}
	if err := caller.checkCluster(t.Cluster); err != nil {
		return nil, err
	}
	if site.URL, err = parseURL(cmp.Or(spec.URL, site.URL)); err != nil {
		return nil, err
	}
	err = s.Store.Change(ctx, caller.Actor, t.Cluster, func(tx *store.Tx, c *ca.Cluster) error {
		if err := bind(ctx, tx, c, t); err != nil {
			return err
		}
		if err := createChecked(tx); err != nil || t.Role != enroll {
			return err
		}
		return site.addSnippet(created)
	})
	return created, err
}

// createSignerToken gives a control-plane node the token for its own kube-signer. The node is an administrator of
// its cluster already, and so could have any kube-signer sign the same requests.
func (s *Tokens) createSignerToken(ctx context.Context, caller *Caller, spec TokenSpec) (created *NewToken, err error) {
	if !reflect.DeepEqual(spec, TokenSpec{Role: kubeSigner, Cluster: caller.Cluster}) {
		return nil, problem.New(problem.Forbidden, "a node makes only the token for its own kube-signer. Give role kube-signer and nothing else, or ask an admin.")
	}
	t, err := parseToken(spec)
	if err != nil {
		return nil, err
	}
	t.Node, t.Parent = caller.Node, caller.Serial
	err = s.Store.ChangeNode(ctx, caller.Actor, t.Cluster, t.Node, func(tx *store.Tx, c *ca.Cluster, n *ca.Node) error {
		if _, err := s.Authenticator.Recheck(ctx, &tx.Reader, caller); err != nil {
			return err
		}
		switch {
		case !n.Has(ca.ControlPlane):
			return problem.New(problem.Forbidden, "kube-signer runs on control-plane nodes, and node %q is not one. Ask an admin for a token.", n.Name)
		case n.Renewal != ca.RenewalAuto:
			return problem.New(problem.RenewalBlocked, "node %q may not renew by itself, so it makes no token. To allow that: caserver node admission %s --cluster %s --renewal auto", n.Name, n.Name, c.Name)
		}
		if err := bind(ctx, tx, c, t); err != nil {
			return err
		}
		if _, err := tx.RevokeSignerTokens(ctx, "its node made another", n.Name); err != nil {
			return err
		}
		created, err = create(ctx, tx, caller.Actor, t)
		return err
	})
	return created, err
}

// parseToken returns the token even with an error, once its role is known.
func parseToken(spec TokenSpec) (t *ca.Token, err error) {
	role, err := policy.ParseChoice("role", cmp.Or(spec.Role, `""`), "", admin, operator, signer, viewer, enroll, kubeSigner)
	if err != nil {
		return nil, err
	}
	t = &ca.Token{Role: role, Scope: ca.Scope{Description: spec.Description}}
	group := len(spec.Roles)+len(spec.Names)+len(spec.IPRanges) > 0
	var fault string
	switch {
	case role == admin && spec.Cluster != "":
		fault = "an admin token is for all clusters; leave out cluster, or make an operator token"
	case role != admin && role != viewer && spec.Cluster == "":
		fault = fmt.Sprintf("a token with role %s is for one cluster; give cluster", role)
	case (role == signer) != (len(spec.Profiles) > 0):
		fault = "a signer token needs profiles, and no other role takes them"
	case role != enroll && (group || spec.Node != "" || spec.URL != ""):
		fault = "node, roles, names, ip_ranges and url are only for enroll tokens; leave them out"
	case role == enroll && (spec.Node != "") == group || group && len(spec.Roles) == 0:
		fault = "an enroll token is either for one registered node (give node) or for new nodes of a group (give roles, and names and ip_ranges if they may join unasked)"
	}
	if fault != "" {
		return t, problem.New(problem.Invalid, "%s", fault)
	}
	if err := policy.CheckText("description", spec.Description, 200); err != nil {
		return t, err
	}
	if spec.Cluster != "" {
		if t.Cluster, err = policy.ParseLabel("cluster", spec.Cluster); err != nil {
			return t, err
		}
	}
	if spec.Node != "" {
		if t.Node, err = policy.ParseNodeName(spec.Node); err != nil {
			return t, err
		}
	}
	return t, parseScope(spec, role, &t.Scope)
}

func parseScope(spec TokenSpec, role ca.Role, scope *ca.Scope) (err error) {
	if scope.Lifetime, err = policy.ParseDuration("ttl", spec.TTL); err != nil {
		return err
	}
	scope.Lifetime = cmp.Or(scope.Lifetime, defaultLifetimes[role])
	if scope.Profiles, err = policy.ParseLabels("profile", spec.Profiles); err != nil {
		return err
	}
	if scope.Roles, err = policy.ParseLabels("role", spec.Roles); err != nil {
		return err
	}
	if scope.Names, err = policy.ParseNamePatterns("names", spec.Names); err != nil {
		return err
	}
	scope.Ranges, err = policy.ParseRanges("ip_ranges", spec.IPRanges)
	return err
}

// bind ties a token to what it names in the cluster.
func bind(ctx context.Context, tx *store.Tx, c *ca.Cluster, t *ca.Token) error {
	t.ClusterID = c.ID
	switch {
	case c.Name == ca.SystemCluster:
		return problem.New(problem.Invalid, "cluster %q is the service's own, and only an admin token acts on it", c.Name)
	case t.Role == kubeSigner && c.Kind != ca.KindKubernetes:
		return problem.New(problem.Invalid, "cluster %q is generic, so it has no kubelets to sign for", c.Name)
	// With it a signer could become any node, and so get every profile.
	case slices.Contains(t.Scope.Profiles, ca.NodeProfile):
		return problem.New(problem.Invalid, "a \"node\" certificate can obtain all of that node's profiles, so a signer token cannot list it. Use an enroll or operator token.")
	}
	for _, profile := range t.Scope.Profiles {
		if _, err := c.Profile(profile); err != nil {
			return err
		}
	}
	if t.Node == "" {
		return nil
	}
	n, err := tx.Node(ctx, c, t.Node)
	if err != nil {
		return err
	}
	if err := c.CheckActive(t.Node, n); err != nil {
		return err
	}
	t.NodeID = n.ID
	return nil
}

// List lists the tokens that the caller manages, of one cluster unless that is empty.
func (s *Tokens) List(ctx context.Context, caller *Caller, cluster string, page ca.Page) (list ca.List[*ca.Token], err error) {
	clusterID, err := caller.Narrow(ctx, &s.Store.Reader, cluster)
	if err != nil {
		return list, err
	}
	var role ca.Role
	if caller.Role != admin {
		role = enroll
	}
	list.Items, list.NextCursor, err = s.Store.Tokens(ctx, clusterID, role, page)
	return list, err
}

// Renew gives a kube-signer's token its whole lifetime again.
func (s *Tokens) Renew(ctx context.Context, caller *Caller) (renewed *ca.Token, err error) {
	if caller.Role != kubeSigner {
		return nil, problem.New(problem.Invalid, "only a kube-signer token renews itself. Create a new token instead.")
	}
	err = s.Store.Change(ctx, caller.Actor, caller.Cluster, func(tx *store.Tx, _ *ca.Cluster) error {
		t, err := tx.Token(ctx, caller.TokenID)
		if err != nil || t == nil || t.Revoked {
			return cmp.Or(err, errUnknownToken)
		}
		t.ExpiresAt = expiry(t, tx.Now)
		renewed = t
		tx.Record("token.renew", t.ID, "until %s", t.ExpiresAt.Format(time.RFC3339))
		return tx.ExtendToken(ctx, t.ID, t.ExpiresAt)
	})
	return renewed, err
}

func summarise(t *ca.Token) string {
	text := "role " + string(t.Role)
	for _, part := range [][2]string{
		{"node", t.Node}, {"profiles", strings.Join(t.Scope.Profiles, " ")}, {"roles", strings.Join(t.Scope.Roles, " ")},
		{"names", strings.Join(t.Scope.Names, " ")}, {"ip_ranges", strings.Join(pki.Texts(t.Scope.Ranges), " ")}, {"description", t.Scope.Description},
	} {
		if part[1] != "" {
			text += ", " + part[0] + " " + part[1]
		}
	}
	return text
}

// FindToken returns a token that the caller manages, whether or not it has ended. A node's enrolment token manages itself.
func (c *Caller) FindToken(ctx context.Context, r Records, id string) (*ca.Token, error) {
	t, err := r.Token(ctx, strings.TrimPrefix(strings.ToLower(id), ca.TokenActor("")))
	switch {
	case err != nil:
		return nil, err
	case c.Role == enroll && (t == nil || t.ID != c.TokenID || !c.enrolsNode()):
		return nil, problem.New(problem.Forbidden, "only the enrolment token of one node revokes a token, and only itself. Use an operator's token.")
	case t != nil && (c.Role == admin || t.Role == enroll && t.ClusterID == c.ClusterID):
		return t, nil
	}
	return nil, ErrNoToken
}

// ErrNoToken does not quote the ID, since that may be a whole token pasted by mistake.
var ErrNoToken = problem.New(problem.NotFound, "there is no such token among those that this credential manages. Give its ID, the 12 characters after cas_, as in: caserver token list")
