package issuance

import (
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

var now = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// memory is cluster prod in place of the database, with a control-plane node cp1 and the workers w1 and w2.
type memory struct {
	cluster *ca.Cluster
	nodes   map[string]*ca.Node
	// used is by single use, and the others by node.
	used, kubelets, identities map[string]*ca.Certificate
	revokedBefore              string
}

func newMemory(t *testing.T) *memory {
	c, err := policy.NewCluster("prod", policy.ClusterSpec{Endpoint: "k8s.example.com"})
	if err != nil {
		t.Fatal(err)
	}
	c.ID, c.Revision = 1, 10
	c.SetProfiles(nil)
	for _, name := range c.CANames() {
		c.CAs = append(c.CAs, &ca.CA{Name: name, Generations: []*ca.Generation{{State: ca.GenerationActive, Chain: []*x509.Certificate{{NotAfter: now.AddDate(9, 0, 0)}}}}})
	}
	m := &memory{c, map[string]*ca.Node{}, map[string]*ca.Certificate{}, map[string]*ca.Certificate{}, map[string]*ca.Certificate{}, ""}
	for name, role := range map[string]string{"cp1": ca.ControlPlane, "w1": ca.Worker, "w2": ca.Worker} {
		m.nodes[name] = &ca.Node{ID: int64(len(m.nodes) + 1), Name: name, DNSNames: []string{name}, Roles: []string{role}, Renewal: ca.RenewalAuto}
	}
	return m
}

func (m *memory) Cluster(context.Context, string) (*ca.Cluster, error) { return m.cluster, nil }

func (m *memory) Node(_ context.Context, _ *ca.Cluster, name string) (*ca.Node, error) {
	return m.nodes[name], nil
}

func (m *memory) NameOwners(_ context.Context, _ *ca.Cluster, names []string) (owners []ca.NameOwner, err error) {
	for _, name := range names {
		if n := m.nodes[name]; n != nil {
			owners = append(owners, ca.NameOwner{Name: name, NodeID: n.ID, Node: name})
		}
	}
	return owners, nil
}

func (m *memory) UsedBy(_ context.Context, singleUse string) (*ca.Certificate, error) {
	return m.used[singleUse], nil
}

func (m *memory) Latest(_ context.Context, _ *ca.Cluster, holder, profile string, _ []byte) (*ca.Certificate, error) {
	if profile == ca.NodeProfile {
		return m.identities[holder], nil
	}
	return m.kubelets[holder], nil
}

func (m *memory) Holdings(_ context.Context, _ *ca.Cluster, node string) (store.Holdings, error) {
	held := m.kubelets[node]
	return store.Holdings{Valid: held != nil && held.RevokedAt.IsZero(), RevokedKubelet: held != nil && !held.RevokedAt.IsZero()}, nil
}

func (m *memory) WasRevoked(_ context.Context, _ *ca.Cluster, node string) (bool, error) {
	return m.revokedBefore == node, nil
}

func token(role ca.Role, node string, scope ca.Scope) *access.Caller {
	return &access.Caller{Kind: access.KindToken, Actor: ca.Actor{Name: "token:t"}, TokenID: "t", Role: role, ClusterID: 1, Cluster: "prod", ClusterRevision: 10, Node: node, Scope: scope}
}

func certificate(role ca.Role, node string) *access.Caller {
	return &access.Caller{Kind: access.KindCertificate, Serial: pki.Serial{1}, Role: role, ClusterID: 1, Cluster: "prod", ClusterRevision: 10, Node: node}
}

// A scenario is one request, made after a change to the cluster if there is one.
type scenario struct {
	caller        *access.Caller
	profile, node string
	// user, with the CN, makes it a request from Kubernetes.
	user, commonName string
	change           func(*memory)
	// want is the refusal's code, or the outcome as describe writes it.
	want string
}

func describe(d *decision, err error) string {
	switch {
	case errors.Is(err, store.ErrStale):
		return "stale"
	case err != nil:
		return string(problem.CodeOf(err))
	}
	words := []string{d.plan.Holder()}
	for word, applies := range map[string]bool{
		"once": d.singleUse != "", "repeated": d.earlier != nil, "joins": d.joins, "bootstraps": d.bootstraps, "waits": d.approvalReason != "",
	} {
		if applies {
			words = append(words, word)
		}
	}
	slices.Sort(words[1:])
	return strings.Join(words, " ")
}

func run(t *testing.T, scenarios map[string]scenario) {
	for name, s := range scenarios {
		m, csr := newMemory(t), &pki.CSR{KeyHash: pki.KeyHash{1}}
		request := Request{Cluster: "prod", Profile: s.profile, SignRequest: ca.SignRequest{Node: s.node}}
		if s.commonName != "" {
			csr.CommonNames = []string{s.commonName}
		}
		if s.user != "" {
			request.Kubernetes = &ca.KubernetesRequester{UID: "uid", Username: s.user}
		}
		if s.change != nil {
			s.change(m)
		}
		if d, err := decide(t.Context(), m, s.caller, request, csr, now); describe(d, err) != s.want {
			t.Errorf("%s: got %q (%v), want %q", name, describe(d, err), err, s.want)
		}
	}
}

func TestATokenGetsOnlyWhatItsRoleAndScopeGive(t *testing.T) {
	operator, signer := token(ca.RoleOperator, "", ca.Scope{}), token(ca.RoleSigner, "", ca.Scope{Profiles: []string{"kubelet"}})
	run(t, map[string]scenario{
		"an operator":           {caller: operator, profile: "admin", node: "cp1", want: "cp1"},
		"a role that is lacked": {caller: operator, profile: "admin", node: "w1", want: "role_not_allowed"},
		"an unknown node":       {caller: operator, profile: "kubelet", node: "w9", want: "not_found"},
		"a revoked node":        {caller: operator, profile: "kubelet", node: "w1", change: func(m *memory) { m.nodes["w1"].Revoked = true }, want: "node_cut_off"},
		"a cluster made anew":   {caller: operator, profile: "kubelet", node: "w1", change: func(m *memory) { m.cluster.ID++ }, want: "not_found"},
		"a signer":              {caller: signer, profile: "kubelet", node: "w1", want: "w1"},
		"an unlisted profile":   {caller: signer, profile: "admin", node: "cp1", want: "forbidden"},
		"a signer as relay":     {caller: signer, profile: "kubelet", user: "system:node:w1", want: "forbidden"},
		"a viewer":              {caller: token(ca.RoleViewer, "", ca.Scope{}), profile: "kubelet", node: "w1", want: "forbidden"},
		"a profile with approval": {
			caller: operator, profile: "admin", node: "cp1", want: "cp1 waits",
			change: func(m *memory) {
				m.cluster.SetProfiles(map[string]ca.ProfileSettings{"admin": {Approval: ca.ApprovalManual}})
			},
		},
	})
}

func TestANodeRenewsOnlyItself(t *testing.T) {
	w1, kubelet := certificate(ca.RoleNode, "w1"), certificate(ca.RoleKubelet, "w1")
	renewal := func(r ca.Renewal) func(*memory) { return func(m *memory) { m.nodes["w1"].Renewal = r } }
	run(t, map[string]scenario{
		"its own profile":         {caller: w1, profile: "kubelet", want: "w1"},
		"another node":            {caller: w1, profile: "kubelet", node: "w2", want: "forbidden"},
		"a person's":              {caller: w1, profile: "user", commonName: "alice", want: "forbidden"},
		"super-admin":             {caller: certificate(ca.RoleNode, "cp1"), profile: "super-admin", want: "forbidden"},
		"a kubelet's serving":     {caller: kubelet, profile: "kubelet-serving", want: "w1"},
		"a kubelet as node":       {caller: kubelet, profile: "node", want: "forbidden"},
		"blocked":                 {caller: w1, profile: "kubelet", change: renewal(ca.RenewalBlocked), want: "renewal_blocked"},
		"manual":                  {caller: w1, profile: "kubelet", change: renewal(ca.RenewalManual), want: "w1 waits"},
		"checked before a change": {caller: w1, profile: "kubelet", change: func(m *memory) { m.cluster.Revision++ }, want: "stale"},
	})
}

func TestAnEnrolmentTokenGetsEachCertificateOnce(t *testing.T) {
	own, group := token(ca.RoleEnroll, "w1", ca.Scope{}), token(ca.RoleEnroll, "", ca.Scope{Roles: []string{ca.Worker}, Names: []string{"pool-*"}})
	used := func(key byte, notAfter time.Time) func(*memory) {
		return func(m *memory) {
			m.used["token:t/node/w1"] = &ca.Certificate{Profile: "node", KeyHash: pki.KeyHash{key}, NotAfter: notAfter}
		}
	}
	run(t, map[string]scenario{
		"the first time":       {caller: own, profile: "node", want: "w1 once"},
		"after a lost reply":   {caller: own, profile: "node", change: used(1, now.Add(time.Hour)), want: "w1 once repeated"},
		"with another key":     {caller: own, profile: "node", change: used(2, now.Add(time.Hour)), want: "token_spent"},
		"after it expired":     {caller: own, profile: "node", change: used(1, now), want: "token_spent"},
		"another node":         {caller: own, profile: "node", node: "w2", want: "forbidden"},
		"a name in the group":  {caller: group, profile: "node", node: "pool-1", want: "pool-1 joins once"},
		"a name outside it":    {caller: group, profile: "node", node: "w3", want: "w3 joins once waits"},
		"a name that is taken": {caller: group, profile: "node", node: "w1", want: "name_taken"},
		"a group's kubelet":    {caller: group, profile: "kubelet", node: "pool-1", want: "forbidden"},
	})
}

func TestKubeSignerIsHeldToItsRequester(t *testing.T) {
	relay := token(ca.RoleKubeSigner, "", ca.Scope{})
	const bootstrap = "system:bootstrap:abcdef"
	kubelet := func(user, node, want string, change func(*memory)) scenario {
		return scenario{caller: relay, profile: "kubelet", user: user, commonName: "system:node:" + node, change: change, want: want}
	}
	holds := func(m *memory) { m.kubelets["w1"] = &ca.Certificate{} }
	run(t, map[string]scenario{
		"a renewal":           kubelet("system:node:w1", "w1", "w1 once", holds),
		"another node's name": kubelet("system:node:w2", "w1", "requester_refused", nil),
		"a revoked kubelet":   kubelet("system:node:w1", "w1", "requester_refused", func(m *memory) { m.kubelets["w1"] = &ca.Certificate{RevokedAt: now} }),
		"a vacant name":       kubelet(bootstrap, "w1", "w1 bootstraps once", nil),
		"a name in use":       kubelet(bootstrap, "w1", "requester_refused", holds),
		"an enrolled worker":  kubelet(bootstrap, "w1", "requester_refused", func(m *memory) { m.identities["w1"] = &ca.Certificate{} }),
		"a blocked worker":    kubelet(bootstrap, "w1", "renewal_blocked", func(m *memory) { m.nodes["w1"].Renewal = ca.RenewalBlocked }),
		"a readmitted node":   kubelet("system:node:w1", "w1", "requester_refused", func(m *memory) { m.revokedBefore = "w1" }),
		"a compromised CA":    kubelet("system:node:w1", "w1", "w1 once waits", func(m *memory) { m.cluster.CAs[0].Generations[0].Compromised = true }),
		"the control plane":   kubelet(bootstrap, "cp1", "requester_refused", nil),
		"a new node":          kubelet(bootstrap, "w3", "w3 bootstraps joins once waits", nil),
		"with permission": kubelet(bootstrap, "cp1", "cp1 bootstraps once", func(m *memory) {
			m.nodes["cp1"].BootstrapAllowedAt = now.Add(-time.Minute)
		}),
		"with old permission": kubelet(bootstrap, "cp1", "requester_refused", func(m *memory) {
			m.nodes["cp1"].BootstrapAllowedAt = now.Add(-bootstrapWindow)
		}),
		"no requester": {caller: relay, profile: "kubelet", node: "w1", want: "forbidden"},
		"a user":       {caller: relay, profile: "user", user: "alice", commonName: "alice", want: "requester_refused"},
		"an admin":     {caller: relay, profile: "admin", user: "alice", want: "forbidden"},
	})
}

func TestOnlyStaleStateIsTriedAgainAndNotForEver(t *testing.T) {
	var firsts []bool
	attempts := func(outcomes ...error) (*int, error) {
		firsts = nil
		return retryWhileStale(func(first bool) (*int, error) {
			firsts = append(firsts, first)
			return new(len(firsts)), outcomes[min(len(firsts), len(outcomes))-1]
		})
	}
	if count, err := attempts(store.ErrStale, store.ErrStale, nil); err != nil || *count != 3 || !slices.Equal(firsts, []bool{true, false, false}) {
		t.Errorf("got %v after %v", err, firsts)
	}
	if _, err := attempts(store.ErrOverloaded); err != store.ErrOverloaded || len(firsts) != 1 {
		t.Errorf("got %v after %v", err, firsts)
	}
	if _, err := attempts(store.ErrStale); problem.CodeOf(err) != problem.Unavailable || len(firsts) != maxAttempts {
		t.Errorf("got %v after %v", err, firsts)
	}
}
