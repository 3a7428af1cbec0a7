package service

import (
	"crypto/x509"
	"fmt"
	"slices"

	"caserver/internal/pki"
	"caserver/openapi"
)

// A thief uses each credential that it has for all that the service gives, and then does the same with what it got.
type thief struct {
	// owner is the cluster as its admin sees it.
	owner *cluster
	// signer is the cluster's honest kube-signer, which relays for whoever the API server lets in.
	signer *cluster

	clients []*cluster
	leaves  []*leaf
	// accountKeys has the IDs of the service-account keys that it has.
	accountKeys []string
	joined      int
}

func newThief(owner *cluster) *thief {
	return &thief{owner: owner, signer: owner.asRole(openapi.RoleKubeSigner)}
}

func (th *thief) takeToken(token *openapi.Token) {
	th.clients = append(th.clients, th.owner.as(token))
}

func (th *thief) takeLeaf(l *leaf, profile string) {
	th.leaves = append(th.leaves, l)
	if profile == "node" || profile == "kubelet" {
		th.clients = append(th.clients, th.owner.showing(l))
	}
}

func (th *thief) takeMachine(m *machine) {
	for profile, l := range m.leaves {
		th.takeLeaf(l, profile)
	}
}

// haul counts all that it has.
func (th *thief) haul() int { return len(th.clients) + len(th.leaves) + len(th.accountKeys) }

// plunder goes on until no new kind of credential turns up. Two of each kind are used, so that one has grandchildren.
func (th *thief) plunder() {
	used := map[openapi.Identity]int{}
	for i := 0; i < len(th.clients); i++ {
		c := th.clients[i]
		who, err := c.GetIdentity(ctx)
		if isRefusal(c.t, err) {
			continue
		}
		kind := openapi.Identity{Role: who.Role, Node: who.Node}
		if used[kind]++; used[kind] <= 2 {
			th.use(c, who)
		}
	}
	th.renewThroughKubernetes()
}

func (th *thief) use(c *cluster, who *openapi.Identity) {
	nodes := []string{"cp1", "w2"}
	if who.Node != "" {
		nodes = slices.Compact([]string{who.Node, "w2"})
	}
	if key, err := c.GetServiceAccountKey(ctx, c.name); !isRefusal(c.t, err) {
		th.accountKeys = append(th.accountKeys, pki.HashKey(must(pki.ParsePrivateKey(key))(c.t).Public()).KeyID())
	}
	for _, spec := range []openapi.TokenSpec{
		{Role: openapi.RoleAdmin},
		{Role: openapi.RoleOperator, Cluster: c.name},
		{Role: openapi.RoleKubeSigner, Cluster: c.name},
		{Role: openapi.RoleEnroll, Cluster: c.name, Node: "cp1", TTL: "36500d"},
		{Role: openapi.RoleEnroll, Cluster: c.name, Roles: worker, Names: []string{"pool-*"}},
	} {
		if token, err := c.CreateToken(ctx, spec); !isRefusal(c.t, err) {
			th.takeToken(token)
		}
	}
	for _, node := range nodes {
		// An enrolment token is spent by the last.
		for _, profile := range []string{"admin", "super-admin", "apiserver", "etcd-client", "etcd-peer", "front-proxy-client", "kubelet", "kubelet-serving", "node"} {
			th.sign(c, profile, openapi.SignRequest{Node: node})
		}
	}
	th.sign(c, "user", openapi.SignRequest{}, "CN=mallory")
	if who.Node == "" && th.joined < 2 && th.sign(c, "node", openapi.SignRequest{Node: fmt.Sprint("pool-", th.joined)}) {
		th.joined++
	}
	th.relay(c, "w2", "")
}

func (th *thief) sign(c *cluster, profile string, request openapi.SignRequest, items ...string) (issued bool) {
	key := newKey(c.t)
	request.CSR = csrFor(c.t, key, items...)
	result, err := c.Sign(ctx, c.name, profile, request)
	if isRefusal(c.t, err) || result.Status != openapi.SignStatusIssued {
		return false
	}
	chain := certificates(c.t, result.Certificate+result.Chain)
	th.takeLeaf(&leaf{Certificate: chain[0], chain: chain[1:], key: key, serial: result.Serial}, profile)
	return true
}

// relay asks a kube-signer's token for a kubelet's next certificate.
func (th *thief) relay(signer *cluster, node, credentialID string) {
	request := kubeletRequest(signer.t, "system:node:"+node, node)
	request.Kubernetes.CredentialID = credentialID
	th.sign(signer, "kubelet", request, "O=system:nodes", "CN=system:node:"+node)
}

// renewThroughKubernetes shows the API server some kubelet certificates, revoked or not. A newer Kubernetes tells
// kube-signer which one it saw, and an older one does not.
func (th *thief) renewThroughKubernetes() {
	roots, shown := th.owner.bundle("kubernetes"), map[string]int{}
	for _, l := range slices.Backward(slices.Clone(th.leaves)) {
		var node string
		fmt.Sscanf(l.Subject.CommonName, "system:node:%s", &node)
		if node == "" || !slices.Contains(l.ExtKeyUsage, x509.ExtKeyUsageClientAuth) || !th.owner.trusts(l, roots...) {
			continue
		}
		if shown[node]++; shown[node] <= 3 {
			th.relay(th.signer, node, "X509SHA256="+fingerprint(l.Certificate))
			th.relay(th.signer, node, "")
		}
	}
}

// checkOut fails unless the thief is refused by both replicas, gains nothing more, and has only certificates that
// are revoked or that no CA vouches for.
func (th *thief) checkOut() {
	c, t := th.owner, th.owner.t
	t.Helper()
	for _, credential := range th.clients {
		// Signing comes first, since it starts from what a replica remembers.
		refused(credential.ask("kubelet", "w2"))(t, "unauthenticated")
		refused(credential.viaPeer().GetIdentity(ctx))(t, "unauthenticated")
	}
	before := th.haul()
	th.plunder()
	equal(t, "what the thief still gained", th.haul()-before, 0)

	var roots []*x509.Certificate
	var revoked []string
	for _, ca := range []string{"kubernetes", "etcd", "front-proxy", "node"} {
		roots, revoked = append(roots, c.bundle(ca)...), append(revoked, listed(c.crl(ca))...)
	}
	for _, l := range th.leaves {
		if c.trusts(l, roots...) && !slices.Contains(revoked, l.serial) {
			t.Errorf("the thief's certificate for %q from %q is good, and on no CRL", l.Subject, l.Issuer)
		}
	}
	for _, id := range c.keyIDs(string(must(c.GetServiceAccountPublicKeys(ctx, c.name))(t))) {
		if slices.Contains(th.accountKeys, id) {
			t.Error("the thief has a service-account key that is still published")
		}
	}
}

// moveTo presents the same credentials to the service as another client of it finds it.
func (th *thief) moveTo(owner *cluster) {
	th.owner, th.signer = owner, owner.asRole(openapi.RoleKubeSigner)
	for i, c := range th.clients {
		th.clients[i] = owner.connect(c.config)
	}
}
