package policy

import (
	"crypto/x509"
	"flag"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// The seed is fixed so that a run is repeatable; -rapid.seed and -rapid.checks explore further.
func init() {
	flag.Set("rapid.seed", "1")
	flag.Set("rapid.checks", "3000")
	flag.Set("rapid.nofailfile", "true")
}

var now = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func some(t *rapid.T, label string, maxCount int, from ...string) []string {
	return rapid.SliceOfN(rapid.SampledFrom(from), 0, maxCount).Draw(t, label)
}

// drawRequest makes a request that is often allowed, and often nearly so.
func drawRequest(t *rapid.T, c *ca.Cluster, p *ca.Profile) Request {
	csr := &pki.CSR{
		CommonNames: some(t, "CN", 1, "n1.example.com", "N1", "alice", "kube-apiserver", "Kubernetes-Admin", "system:node:n1.example.com", "system:node:n2", "a.db.example.com", "k8s"),
		DNSNames: some(t, "DNS", 2, "n1.example.com", "N1.Example.com.", "n2.example.com", "a.db.example.com", "*.db.example.com", "*.example.com",
			"k8s.example.com", "KUBERNETES", "localhost", "192.0.2.1", "10.96.0.1"),
		Organizations: some(t, "O", 1, "system:masters", "system:nodes", "kubeadm:cluster-admins", "team"),
	}
	for _, text := range some(t, "IP", 1, "192.0.2.1", "192.0.2.2", "10.96.0.1", "127.0.0.1") {
		csr.IPs = append(csr.IPs, netip.MustParseAddr(text))
	}
	return Request{
		Cluster: c, Profile: p, CSR: csr, Now: now, TTL: time.Duration(rapid.SampledFrom([]int{0, 0, 1, 90, 86400, 400 * 86400}).Draw(t, "ttl")) * time.Second,
		Issuer: []*x509.Certificate{{NotAfter: now.Add(3650 * 24 * time.Hour)}, {NotAfter: now.Add(time.Duration(rapid.SampledFrom([]int{-1, 1, 9000, 9000}).Draw(t, "root hours")) * time.Hour)}},
	}
}

// granted checks what holds for every plan, and returns nil for a refusal.
func granted(t *rapid.T, r Request) *Plan {
	plan, err := Decide(r)
	if err != nil {
		if !problem.IsRefusal(err) {
			t.Fatalf("not a refusal: %v", err)
		}
		return nil
	}
	for _, asked := range slices.Concat(r.CSR.DNSNames, pki.Texts(r.CSR.IPs)) {
		if !slices.Contains(plan.names.All(), must(pki.ParseHost(asked))) {
			t.Fatalf("the request for %q was dropped in silence", asked)
		}
	}
	for _, organization := range r.CSR.Organizations {
		if r.Profile.Has(pki.UsageClient) && !slices.Contains(plan.subject.Organizations, organization) {
			t.Fatalf("the request for O %q was dropped in silence", organization)
		}
	}
	if slices.ContainsFunc(plan.names.DNS, pki.IsIP) {
		t.Fatalf("an address is among the DNS names %v", plan.names.DNS)
	}
	life, early := plan.notAfter.Sub(now), now.Sub(plan.notBefore)
	if life <= 0 || life > r.Profile.MaxTTL || plan.notAfter.After(pki.ChainEnd(r.Issuer)) || early < 0 || early > min(Backdate, life/10) {
		t.Fatalf("valid from %v to %v", plan.notBefore, plan.notAfter)
	}
	if template, _, _ := plan.Template(pki.NewSerial()); template.IsCA || len(template.ExtraExtensions) > 0 {
		t.Fatal("the template is not a plain leaf")
	}
	return plan
}

// check fails if so few requests are granted that the property says little.
func check(t *testing.T, property func(*rapid.T, *ca.Cluster) (wasGranted bool)) {
	c := must(NewCluster("prod", ClusterSpec{Endpoint: "k8s.example.com"}))
	grants := 0
	rapid.Check(t, func(t *rapid.T) {
		if property(t, c) {
			grants++
		}
	})
	if grants < 50 {
		t.Errorf("only %d requests were granted", grants)
	}
}

func TestACSRNeverChangesANodesIdentity(t *testing.T) {
	check(t, func(t *rapid.T, c *ca.Cluster) bool {
		r := drawRequest(t, c, rapid.SampledFrom(slices.DeleteFunc(c.BuiltIns(), func(p *ca.Profile) bool { return !p.ForNodes() })).Draw(t, "profile"))
		r.Node = must(NewNode("n1.example.com", NodeSpec{Roles: some(t, "roles", 3, ca.ControlPlane, ca.Etcd, ca.Worker), IPs: []string{"192.0.2.1"}}))
		plan := granted(t, r)
		if plan == nil {
			return false
		}
		r.CSR = &pki.CSR{}
		blank := must(Decide(r))
		if !slices.Equal(plan.names.All(), blank.names.All()) || plan.subject.CommonName != blank.subject.CommonName || !slices.Equal(plan.subject.Organizations, blank.subject.Organizations) {
			t.Fatalf("got %+v, but an empty CSR gets %+v", plan, blank)
		}
		if !r.Node.Has(ca.ControlPlane) && (slices.ContainsFunc(plan.names.All(), func(name string) bool { return slices.Contains(APIServerNames(c), name) }) ||
			slices.ContainsFunc(plan.subject.Organizations, func(group string) bool { return group != "system:nodes" })) {
			t.Fatalf("a node with roles %v got %+v", r.Node.Roles, plan)
		}
		if !r.Node.IsMember() && r.Profile.CA == ca.EtcdCA {
			t.Fatalf("a node with roles %v got an etcd certificate", r.Node.Roles)
		}
		return true
	})
}

func TestNoPatternReachesTheAPIServerOrABuiltInSubject(t *testing.T) {
	check(t, func(t *rapid.T, c *ca.Cluster) bool {
		p := c.NewProfile("wide", must(NewProfile(c, "wide", ProfileSpec{
			CA: ca.KubernetesCA, Usages: rapid.SampledFrom([][]pki.Usage{{pki.UsageServer}, {pki.UsageClient}, {pki.UsageServer, pki.UsageClient}}).Draw(t, "usages"), Wildcards: rapid.Bool().Draw(t, "wildcards"),
			Allow: AllowSpec{CommonNames: []string{"**"}, DNSNames: []string{"**"}, IPRanges: []string{"0.0.0.0/0"}, Organizations: []string{"*"}},
		})))
		plan := granted(t, drawRequest(t, c, p))
		if plan == nil {
			return false
		}
		leaf, _, _ := plan.Template(pki.NewSerial())
		for _, name := range APIServerNames(c) {
			if leaf.VerifyHostname(name) == nil {
				t.Fatalf("%v verifies as the API server's %q", plan.names.All(), name)
			}
		}
		for _, name := range append(plan.subject.Organizations, plan.subject.CommonName) {
			if regexp.MustCompile(`(?i)^(system:|kubeadm:|kube-apiserver|kubernetes-admin)`).MatchString(name) {
				t.Fatalf("the subject has %q", name)
			}
		}
		if !p.Wildcards && strings.Contains(strings.Join(plan.names.DNS, ""), "*") {
			t.Fatalf("wildcards are off, and it has %v", plan.names.DNS)
		}
		return true
	})
}

func TestPatternsAgreeWithARegularExpression(t *testing.T) {
	translate := strings.NewReplacer(".", `\.`, "**", `[^.]+(\.[^.]+)*`, "a*", `a[^.]*`, "*", `[^.]+`)
	rapid.Check(t, func(t *rapid.T) {
		pattern := strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "*", "**", "a*"}), 1, 4).Draw(t, "pattern"), ".")
		name := strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "ab"}), 1, 5).Draw(t, "name"), ".")
		if got, want := matchesAny([]string{pattern}, name), regexp.MustCompile("^"+translate.Replace(pattern)+"$").MatchString(name); got != want {
			t.Fatalf("%q against %q: got %t", name, pattern, got)
		}
	})
}
