package service

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"caserver/client"
	"caserver/internal/servertest"
	"caserver/openapi"
)

// A cluster is one test's own, as one credential sees it through one replica.
type cluster struct {
	*client.Client
	t    *testing.T
	name string

	service, peer *servertest.Service
	config        client.Config
	transport     http.RoundTripper
}

var (
	worker     = []string{openapi.Worker}
	member     = []string{openapi.ControlPlane, openapi.Etcd}
	serverOnly = []openapi.Usage{openapi.UsageServer}
	clientOnly = []openapi.Usage{openapi.UsageClient}
	bothUsages = []openapi.Usage{openapi.UsageServer, openapi.UsageClient}

	clusters atomic.Int64
)

// onShared makes the test parallel, and gives it an admin of the shared replicas.
func onShared(t *testing.T) *cluster {
	replicas := shared.join(t)
	t.Parallel()
	return (&cluster{t: t, service: replicas[0], peer: replicas[1]}).admin().another()
}

// onOwn is onShared for a test that moves the clock, or that sees the whole service.
func onOwn(t *testing.T) *cluster {
	t.Parallel()
	return (&cluster{t: t, service: servertest.Start(t)}).admin().another()
}

// another names a cluster that does not exist yet.
func (c *cluster) another() *cluster { return c.named(fmt.Sprint("prod-", clusters.Add(1))) }

func (c cluster) named(name string) *cluster {
	c.name = name
	return &c
}

// kubernetes creates the cluster with a control-plane and etcd node cp1, and the workers w1 and w2.
func (c *cluster) kubernetes() *cluster {
	must(c.PutCluster(ctx, c.name, openapi.ClusterSpec{Endpoint: "k8s.example.com:6443"}))(c.t)
	c.addNode("cp1", member, "192.0.2.10")
	c.addNode("w1", worker, "192.0.2.21")
	c.addNode("w2", worker, "192.0.2.22")
	return c
}

// generic creates the cluster with a CA db, and a profile db for names under db.example.com.
func (c *cluster) generic() *cluster {
	must(c.PutCluster(ctx, c.name, openapi.ClusterSpec{Kind: openapi.ClusterKindGeneric}))(c.t)
	c.addCA("db", openapi.CASpec{})
	return c
}

// addCA creates a CA, and a profile of the same name.
func (c *cluster) addCA(name string, spec openapi.CASpec) *openapi.CA {
	c.t.Helper()
	ca := must(c.PutCA(ctx, c.name, name, spec))(c.t)
	c.setProfile(name, openapi.ProfileSpec{CA: name, Usages: bothUsages, Allow: openapi.Allow{
		DNSNames: []string{"*.db.example.com"}, IPRanges: []string{"198.51.100.0/24", "2001:db8::/32"},
		Organizations: []string{"readers", "writers"}, URIs: []string{"spiffe://example.com/db/*"},
	}})
	return ca
}

func (c *cluster) addNode(name string, roles []string, ips ...string) *openapi.Node {
	c.t.Helper()
	return must(c.PutNode(ctx, c.name, name, openapi.NodeSpec{Roles: roles, IPs: ips}))(c.t)
}

func (c *cluster) setProfile(name string, spec openapi.ProfileSpec) {
	c.t.Helper()
	must(c.PutProfile(ctx, c.name, name, spec))(c.t)
}

func (c cluster) connect(config client.Config) *cluster {
	c.t.Helper()
	config.URL, config.Trust, config.Now = c.service.URL, c.service.Trust(), c.service.Now
	config.Wrap = func(next http.RoundTripper) http.RoundTripper {
		c.transport = checked{c.t, next}
		return c.transport
	}
	c.config, c.Client = config, must(client.New(config))(c.t)
	c.t.Cleanup(c.Close)
	return &c
}

func (c *cluster) admin() *cluster  { return c.connect(client.Config{Token: c.service.AdminToken}) }
func (c *cluster) nobody() *cluster { return c.connect(client.Config{}) }

func (c *cluster) as(token *openapi.Token) *cluster {
	return c.connect(client.Config{Token: token.Token})
}

func (c *cluster) showing(l *leaf) *cluster {
	return c.asShowing(&openapi.Token{}, l)
}

// asShowing presents a token together with a certificate.
func (c *cluster) asShowing(token *openapi.Token, l *leaf) *cluster {
	return c.connect(client.Config{Token: token.Token, Certificate: &tls.Certificate{Certificate: [][]byte{l.Raw}, PrivateKey: l.key}})
}

// withPeer starts a second replica, unless there is one. Clients that are made afterwards share it.
func (c *cluster) withPeer() *cluster {
	if c.peer == nil {
		c.peer = c.service.Replica()
	}
	return c
}

// viaPeer is the same credential on the other replica.
func (c *cluster) viaPeer() *cluster {
	other := *c.withPeer()
	other.service, other.peer = c.peer, c.service
	return other.connect(c.config)
}

// token makes a token of the cluster.
func (c *cluster) token(spec openapi.TokenSpec) *openapi.Token {
	c.t.Helper()
	spec.Cluster = c.name
	return must(c.CreateToken(ctx, spec))(c.t)
}

func (c *cluster) asRole(role openapi.Role) *cluster {
	return c.as(c.token(openapi.TokenSpec{Role: role}))
}

func (c *cluster) enrolment(node string) *openapi.Token {
	return c.token(openapi.TokenSpec{Role: openapi.RoleEnroll, Node: node})
}

// asNode enrols a node, and calls with its own certificate.
func (c *cluster) asNode(node string) *cluster {
	return c.showing(c.as(c.enrolment(node)).issue("node", ""))
}

// audit returns the cluster's events of one action, or with "" all, newest first.
func (c *cluster) audit(action string) []openapi.AuditEvent {
	c.t.Helper()
	return must(c.ListAudit(ctx, openapi.ListAuditParams{Cluster: c.name, Action: action, Limit: 1000}))(c.t).Items
}

// inventory returns the serials of the cluster's certificates that pass a filter.
func (c *cluster) inventory(filter openapi.ListCertificatesParams) []string {
	c.t.Helper()
	filter.Cluster = c.name
	return each(must(c.ListCertificates(ctx, filter))(c.t).Items, func(c openapi.Certificate) string { return c.Serial })
}

func (c *cluster) record(l *leaf) *openapi.Certificate {
	c.t.Helper()
	return must(c.GetCertificate(ctx, l.serial))(c.t)
}

func (c *cluster) revoke(l *leaf, reason string) *openapi.Revocation {
	c.t.Helper()
	return must(c.RevokeCertificate(ctx, l.serial, openapi.RevokeRequest{Reason: reason}))(c.t)
}

func (c *cluster) database() *pgx.Conn {
	conn := must(pgx.Connect(ctx, c.service.Storage.DatabaseURL))(c.t)
	c.t.Cleanup(func() { conn.Close(ctx) })
	return conn
}

// runHourlyJobs has the background jobs due at once, by restarting with no record of their last runs.
func (c *cluster) runHourlyJobs() {
	c.service.Stop()
	must(c.database().Exec(ctx, "DELETE FROM jobs"))(c.t)
	c.service.Restart()
}
