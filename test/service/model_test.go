package service

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"caserver/internal/seed"
	"caserver/openapi"
)

// A held is a token or a certificate in the model.
type held struct {
	token *openapi.Token
	leaf  *leaf
	// parents are the credentials that obtained it.
	parents       []*held
	profile, node string
	// mustEnd says why an invariant forbids it, and mayEnd that the service has some other cause to end it.
	mustEnd string
	mayEnd  bool
}

// A ledger is the model. It knows, without asking the service, what each credential has obtained and what each node's record grants.
type ledger struct {
	*cluster
	random  *rand.Rand
	all     []*held
	records map[string]openapi.NodeSpec
	// inUse has, by node and profile, the certificate that the node is known to use.
	inUse   map[[2]string]*held
	reports map[[2]string]bool
	counts  map[string]int
}

var (
	modelNodes = []string{"n1", "n2", "n3"}
	// modelProfiles has the roles of which each needs one.
	modelProfiles = map[string][]string{
		"node": {openapi.ControlPlane, openapi.Etcd, openapi.Worker}, "kubelet": {openapi.ControlPlane, openapi.Worker},
		"kubelet-serving": {openapi.ControlPlane, openapi.Worker}, "admin": {openapi.ControlPlane}, "etcd-peer": {openapi.Etcd},
	}
)

func pick[T any](m *ledger, from ...T) T { return from[m.random.IntN(len(from))] }

func TestNoCertificateOutlivesItsAncestorsCompromiseOrItsNodesRecord(t *testing.T) {
	c := onShared(t)
	must(c.PutCluster(ctx, c.name, openapi.ClusterSpec{Endpoint: "k8s.example.com:6443"}))(t)
	m := &ledger{
		cluster: c, random: seed.Random(t, 1), records: map[string]openapi.NodeSpec{},
		inUse: map[[2]string]*held{}, reports: map[[2]string]bool{}, counts: map[string]int{},
	}
	for _, node := range modelNodes {
		m.edit(node)
	}
	for step := 0; step < 500 && !t.Failed(); step++ {
		switch n := m.random.IntN(100); {
		case n < 18:
			m.makeToken()
		case n < 80:
			m.obtain()
		case n < 86:
			m.edit(pick(m, modelNodes...))
		case n < 94:
			m.report(pick(m, modelNodes...))
		default:
			m.compromiseOne()
		}
		m.check(step)
	}
	t.Log(m.counts)
	for _, why := range []string{"descent", "role", "name"} {
		if m.counts[why] == 0 {
			t.Errorf("no certificate had to end for its %s, so the run shows too little", why)
		}
	}
}

// replica returns a client of either replica, with a credential or with nil as the admin.
func (m *ledger) replica(h *held) *cluster {
	c := pick(m, m.cluster, m.viaPeer())
	switch {
	case h == nil:
		return c
	case h.token != nil:
		return c.as(h.token)
	}
	return c.showing(h.leaf)
}

// credential picks one, mostly of the latest that should work. Nil is the admin.
func (m *ledger) credential() *held {
	anyAtAll := m.random.IntN(8) == 0
	credentials := slices.DeleteFunc(slices.Clone(m.all), func(h *held) bool {
		return h.token == nil && h.profile != "node" && h.profile != "kubelet" || !anyAtAll && (h.mustEnd != "" || h.mayEnd)
	})
	if !anyAtAll {
		credentials = credentials[max(0, len(credentials)-8):]
	}
	return pick(m, append(credentials, nil)...)
}

func (m *ledger) add(h *held, parents ...*held) {
	h.parents = slices.DeleteFunc(parents, func(p *held) bool { return p == nil })
	for _, p := range h.parents {
		if p.mustEnd != "" {
			m.t.Errorf("a credential that had to end for its %s has obtained another", p.mustEnd)
		}
	}
	m.all = append(m.all, h)
}

func (m *ledger) makeToken() {
	maker, spec := m.credential(), pick(m,
		openapi.TokenSpec{Role: openapi.RoleOperator},
		openapi.TokenSpec{Role: openapi.RoleSigner, Profiles: []string{"kubelet", "admin"}},
		openapi.TokenSpec{Role: openapi.RoleKubeSigner},
		openapi.TokenSpec{Role: openapi.RoleEnroll, Node: pick(m, modelNodes...)},
		openapi.TokenSpec{Role: openapi.RoleEnroll, Node: pick(m, modelNodes...)})
	spec.Cluster = m.name
	token, err := m.replica(maker).CreateToken(ctx, spec)
	if isRefusal(m.t, err) {
		maker, token = nil, m.token(spec)
	}
	m.add(&held{token: token, node: token.Node}, maker)
}

func (m *ledger) obtain() {
	by := m.credential()
	h := &held{node: pick(m, modelNodes...), profile: pick(m, "node", "node", "kubelet", "kubelet-serving", "admin", "etcd-peer")}
	var shown *held
	key := newKey(m.t)
	request := openapi.SignRequest{CSR: csrFor(m.t, key)}
	switch {
	case by != nil && by.token != nil && by.token.Role == openapi.RoleKubeSigner:
		if shown = m.inUse[[2]string{h.node, "kubelet"}]; shown == nil {
			return
		}
		h.profile, request = "kubelet", kubeletRequest(m.t, "system:node:"+h.node, h.node)
		request.CSR = csrFor(m.t, key, "O=system:nodes", "CN=system:node:"+h.node)
		request.Kubernetes.CredentialID = "X509SHA256=" + fingerprint(shown.leaf.Certificate)
	case by != nil && by.node != "":
		h.node = by.node
	default:
		request.Node = h.node
	}
	result, err := m.replica(by).Sign(ctx, m.name, h.profile, request)
	if isRefusal(m.t, err) || result.Status != openapi.SignStatusIssued {
		return
	}
	h.leaf = &leaf{Certificate: certificates(m.t, result.Certificate)[0], key: key, serial: result.Serial}
	if h.profile == "node" && (by == nil || by.token != nil) {
		m.enrolledAgain(h.node)
	}
	m.add(h, by, shown)
	if slot := [2]string{h.node, h.profile}; !m.reports[slot] {
		m.inUse[slot] = h
	}
	m.applyRecord(h.node)
}

func (m *ledger) enrolledAgain(node string) {
	for _, h := range m.all {
		switch {
		case h.node == node && h.profile == "node":
			m.end(h, "enrolment")
		case h.node == node && h.profile == "kubelet":
			h.mayEnd = true
		}
	}
}

func (m *ledger) edit(node string) {
	spec := openapi.NodeSpec{
		Roles: pick(m, worker, member, member, []string{openapi.ControlPlane}, []string{openapi.Etcd, openapi.Worker}),
		IPs:   []string{fmt.Sprintf("192.0.2.%s%d", node[1:], m.random.IntN(3))},
	}
	must(m.replica(nil).PutNode(ctx, m.name, node, spec))(m.t)
	m.records[node] = spec
	m.applyRecord(node)
}

// report has the node say that it uses its newest certificate of each profile.
func (m *ledger) report(node string) {
	report := openapi.Report{Agent: "simulated", Certificates: map[string]string{}}
	for _, h := range m.all {
		if slot := [2]string{node, h.profile}; h.leaf != nil && h.node == node && h.mustEnd == "" && !h.mayEnd {
			report.Certificates[h.profile], m.inUse[slot], m.reports[slot] = h.leaf.serial, h, true
		}
	}
	succeed(m.t, m.replica(nil).PostReport(ctx, m.name, node, report))
	m.applyRecord(node)
}

// applyRecord is the rule for what a record no longer grants.
func (m *ledger) applyRecord(node string) {
	record := m.records[node]
	lostName := func(h *held) bool {
		return slices.ContainsFunc(h.leaf.names(), func(name string) bool {
			return len(name) > 8 && name[:8] == "192.0.2." && name != record.IPs[0]
		})
	}
	for _, h := range m.all {
		if h.leaf == nil || h.node != node {
			continue
		}
		used := m.inUse[[2]string{node, h.profile}]
		switch {
		case !slices.ContainsFunc(modelProfiles[h.profile], func(role string) bool { return slices.Contains(record.Roles, role) }):
			m.end(h, "role")
		case lostName(h) && used != nil && !lostName(used) && used.mustEnd == "":
			m.end(h, "name")
		case lostName(h) && (used == nil || used.mustEnd != ""):
			// With the one in use gone, the service goes by the newest.
			h.mayEnd = true
		}
	}
}

func (m *ledger) compromiseOne() {
	root := m.credential()
	switch {
	case root == nil:
		return
	case root.token != nil:
		m.replica(nil).compromise(root.token)
	default:
		m.replica(nil).revoke(root.leaf, "keyCompromise")
	}
	m.end(root, "compromise")
	// Parents come before their children.
	descends := map[*held]bool{root: true}
	for _, h := range m.all {
		if slices.ContainsFunc(h.parents, func(p *held) bool { return descends[p] }) {
			descends[h] = true
			m.end(h, "descent")
		}
	}
}

func (m *ledger) end(h *held, why string) {
	if h.mustEnd == "" {
		h.mustEnd = why
		m.counts[why]++
	}
}

// check also fails for a certificate that was revoked with no cause.
func (m *ledger) check(step int) {
	c := m.replica(nil)
	revoked := c.inventory(openapi.ListCertificatesParams{State: openapi.CertificateStateRevoked, Limit: 1000})
	tokens := each(must(c.ListTokens(ctx, openapi.ListTokensParams{Cluster: m.name, Limit: 1000}))(m.t).Items, func(t openapi.Token) string { return t.ID })
	for _, h := range m.all {
		switch {
		case h.token != nil && h.mustEnd != "" && slices.Contains(tokens, h.token.ID):
			m.t.Errorf("step %d: a token of role %s is left, in spite of its %s", step, h.token.Role, h.mustEnd)
		case h.token != nil:
			h.mayEnd = !slices.Contains(tokens, h.token.ID)
		case !slices.Contains(revoked, h.leaf.serial):
			if h.mayEnd = false; h.mustEnd != "" {
				m.t.Errorf("step %d: %s of %s is valid, in spite of its %s", step, h.profile, h.node, h.mustEnd)
			}
		case h.mustEnd == "" && !h.mayEnd:
			m.t.Errorf("step %d: %s of %s was revoked with no cause", step, h.profile, h.node)
		default:
			m.end(h, "other cause")
		}
	}
}
