package access

import (
	"context"
	"crypto/x509"
	"fmt"
	"math/big"
	"strings"
	"testing"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// memory holds credentials in place of the database.
type memory struct {
	tokens       map[string]*ca.Token
	certificates map[string]*ca.ClientCertificate
	now          time.Time
}

func (m *memory) Token(_ context.Context, id string) (*ca.Token, error) { return m.tokens[id], nil }

func (m *memory) ClientCertificate(_ context.Context, serial pki.Serial) (*ca.ClientCertificate, error) {
	return m.certificates[serial.String()], nil
}

const (
	goodID    = "abcdefghijkl"
	goodToken = tokenPrefix + goodID + "_secret"
)

var nodeCertificate = &x509.Certificate{SerialNumber: big.NewInt(7), Raw: []byte("the very bytes")}

// start has a signer's token and a node's certificate, which both last an hour.
func start() (*memory, *Authenticator) {
	hash, now := hashToken(goodToken), time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	m := &memory{
		now:    now,
		tokens: map[string]*ca.Token{goodID: {ID: goodID, SecretHash: hash[:], Role: signer, ClusterID: 1, Cluster: "prod", ExpiresAt: now.Add(time.Hour)}},
		certificates: map[string]*ca.ClientCertificate{
			"07": {DER: nodeCertificate.Raw, ClusterID: 1, Cluster: "prod", Node: "w1", Profile: ca.NodeProfile, NotAfter: now.Add(time.Hour)},
		},
	}
	return m, NewAuthenticator(m, func() time.Time { return m.now })
}

func TestOnlyAWholeLiveCredentialAuthenticates(t *testing.T) {
	byToken, byCertificate := Presented{Token: goodToken}, Presented{Certificate: nodeCertificate}
	certificate := func(edit func(*ca.ClientCertificate)) func(*memory) {
		return func(m *memory) { edit(m.certificates["07"]) }
	}
	anHourPasses := func(m *memory) { m.now = m.now.Add(time.Hour) }
	for name, c := range map[string]struct {
		presented Presented
		change    func(*memory)
		// Either the actor's name, or words of the refusal.
		actor, refusal string
	}{
		"a token":                      {presented: byToken, actor: "token:" + goodID},
		"a token and a certificate":    {presented: Presented{Token: goodToken, Certificate: nodeCertificate}, actor: "token:" + goodID},
		"nothing":                      {refusal: "no credential"},
		"another secret":               {presented: Presented{Token: goodToken + "x"}, refusal: "unknown"},
		"a certificate's bytes":        {presented: Presented{Token: string(nodeCertificate.Raw)}, refusal: "does not hold a caserver token"},
		"a revoked token":              {presented: byToken, change: func(m *memory) { clear(m.tokens) }, refusal: "revoked"},
		"an expired token":             {presented: byToken, change: anHourPasses, refusal: "expired"},
		"another secret, once expired": {presented: Presented{Token: goodToken + "x"}, change: anHourPasses, refusal: "unknown"},

		"a node's certificate":    {presented: byCertificate, actor: "node:w1"},
		"a kubelet's certificate": {presented: byCertificate, change: certificate(func(c *ca.ClientCertificate) { c.Profile = ca.KubeletProfile }), actor: "kubelet:w1"},
		"an admin's certificate":  {presented: byCertificate, change: certificate(func(c *ca.ClientCertificate) { c.Profile = "admin" }), refusal: "not a credential"},
		"a copy of the serial":    {presented: Presented{Certificate: &x509.Certificate{SerialNumber: big.NewInt(7), Raw: []byte("forged")}}, refusal: "not a credential"},
		"a revoked certificate":   {presented: byCertificate, change: certificate(func(c *ca.ClientCertificate) { c.Revoked = true }), refusal: "revoked"},
		"an expired certificate":  {presented: byCertificate, change: anHourPasses, refusal: "expired"},
		"a node that missed a rotation": {
			presented: byCertificate, change: certificate(func(c *ca.ClientCertificate) { c.Retired = true }), actor: "node:w1",
		},
		"a node of a compromised CA": {
			presented: byCertificate, change: certificate(func(c *ca.ClientCertificate) { c.Retired, c.Compromised = true, true }), refusal: "retired",
		},
		"a kubelet that missed a rotation": {
			presented: byCertificate, change: certificate(func(c *ca.ClientCertificate) { c.Retired, c.Profile = true, ca.KubeletProfile }), refusal: "retired",
		},
	} {
		m, a := start()
		if c.change != nil {
			c.change(m)
		}
		caller, err := a.Authenticate(t.Context(), c.presented)
		if c.actor != "" && (err != nil || caller.Name != c.actor) {
			t.Errorf("%s: got %+v, %v", name, caller, err)
		}
		if c.actor == "" && (problem.CodeOf(err) != problem.Unauthenticated || !strings.Contains(err.Error(), c.refusal)) {
			t.Errorf("%s: got %+v, %v", name, caller, err)
		}
	}
}

func TestACachedCredentialEndsWhenItIsCheckedAgain(t *testing.T) {
	m, a := start()
	presented := Presented{Token: goodToken, Source: "192.0.2.1"}
	if _, ok := a.Cached(presented); ok {
		t.Fatal("a token is cached before it was checked")
	}
	if _, err := a.Authenticate(t.Context(), presented); err != nil {
		t.Fatal(err)
	}
	if _, ok := a.Cached(Presented{Token: goodToken + "x"}); ok {
		t.Error("another secret finds the cached token")
	}
	clear(m.tokens)
	presented.Source = "192.0.2.2"
	credential, ok := a.Cached(presented)
	if !ok || credential.Unconfirmed().Source != presented.Source {
		t.Fatalf("got %+v, %t", credential.Unconfirmed(), ok)
	}
	if _, err := a.Recheck(t.Context(), m, credential.Unconfirmed()); problem.CodeOf(err) != problem.Unauthenticated {
		t.Errorf("checking a revoked token again gave %v", err)
	}
	if _, ok := a.Cached(presented); ok {
		t.Error("it is still cached")
	}
}

func TestACachedCredentialExpires(t *testing.T) {
	m, a := start()
	if _, err := a.Authenticate(t.Context(), Presented{Token: goodToken}); err != nil {
		t.Fatal(err)
	}
	m.now = m.now.Add(time.Hour)
	if _, ok := a.Cached(Presented{Token: goodToken}); ok {
		t.Error("an expired token is still cached")
	}
}

func TestAKindOfCallerThatIsNotKnownIsRefused(t *testing.T) {
	m, a := start()
	for _, caller := range []*Caller{{Role: admin}, {Kind: KindService + 1, Role: admin, TokenID: goodID}, Requester(&ca.Request{Actor: "caserver"}).Unconfirmed()} {
		if _, err := a.Recheck(t.Context(), m, caller); problem.CodeOf(err) != problem.Unauthenticated {
			t.Errorf("%+v: got %v", caller, err)
		}
	}
	if caller, err := a.Recheck(t.Context(), m, Service()); err != nil || caller.Role != admin {
		t.Errorf("the service itself: got %+v, %v", caller, err)
	}
}

func TestFailuresThrottleOnlyBadCredentials(t *testing.T) {
	_, a := start()
	var err error
	for i := range 2 * failureBurst {
		_, err = a.Authenticate(t.Context(), Presented{Token: goodToken + "x", Source: fmt.Sprint("2001:db8::", i)})
	}
	if problem.CodeOf(err) != problem.RateLimited {
		t.Errorf("the last of many failures from one network gave %v", err)
	}
	if _, err := a.Authenticate(t.Context(), Presented{Token: goodToken, Source: "2001:db8::1"}); err != nil {
		t.Errorf("a good token from there gave %v", err)
	}
}

func TestACallerIsHeldToItsRoleClusterAndNode(t *testing.T) {
	w1 := &Caller{Role: node, Cluster: "prod", Node: "w1"}
	for _, c := range []struct {
		caller                   *Caller
		operation, cluster, node string
		allowed                  bool
	}{
		{Service(), "putCluster", "prod", "", true},
		{Service(), "anOperationWithoutARule", "", "", false},
		{&Caller{Role: operator, Cluster: "prod"}, "putNode", "prod", "w2", true},
		{&Caller{Role: operator, Cluster: "prod"}, "putNode", "test", "w2", false},
		{&Caller{Role: operator, Cluster: "prod"}, "putProfile", "prod", "", false},
		{&Caller{Role: viewer}, "sign", "prod", "", false},
		{&Caller{Role: "a role of a later release"}, "getIdentity", "", "", false},
		{w1, "postReport", "prod", "w1", true},
		{w1, "postReport", "prod", "w2", false},
		{&Caller{Role: enroll, Cluster: "prod"}, "getAssignment", "prod", "w1", false},
	} {
		if err := c.caller.Authorize(c.operation, c.cluster, c.node); (err == nil) != c.allowed {
			t.Errorf("%s calls %s on %q %q: got %v", c.caller.Role, c.operation, c.cluster, c.node, err)
		}
	}
}
