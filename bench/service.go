package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"caserver/client"
	"caserver/internal/ca"
	"caserver/internal/localpg"
	"caserver/internal/pki"
	"caserver/internal/server"
	"caserver/openapi"
)

const (
	// mainCluster is where the measurements are made; any others only add rows to the database.
	mainCluster   = "prod"
	customCA      = "services"
	customProfile = "service"
	customDomain  = "svc.example.com"
)

// A service is a running caserver serve, with a client that calls it as its administrator.
type service struct {
	*client.Client
	lab          *lab
	dir, address string
	token        string
	trust        *x509.CertPool
	process      process
	stop         func()
	db           *database
	// startUp is the time from starting the process to its first good answer on /readyz.
	startUp time.Duration
}

// launch starts caserver serve with no setting but its address, its data directory and the given flags.
func (l *lab) launch(dir string, flags ...string) *service {
	s := &service{lab: l, dir: dir, address: freeAddress()}
	began := time.Now()
	s.process, s.stop = l.start(nil, l.binary, append([]string{"serve", "--listen", s.address, "--data-dir", dir}, flags...)...)
	l.await("caserver", func() error {
		return attempt(func() {
			s.trust = must(pki.ParsePool(must(os.ReadFile(s.path(server.TrustFile)))))
			probe := s.as(client.Config{})
			defer probe.Close()
			must(probe.GetReadiness(l.ctx))
		})
	})
	s.startUp = time.Since(began)
	return s
}

// serve starts a service on its private Postgres.
func (l *lab) serve(dir string) *service {
	s := l.launch(dir)
	s.token = strings.TrimSpace(string(must(os.ReadFile(s.path(server.AdminTokenFile)))))
	s.Client = s.as(client.Config{Token: s.token})
	url, _ := localpg.RunningURL(dir)
	s.db = l.connect(url)
	return s
}

func (s *service) path(name string) string { return filepath.Join(s.dir, name) }

func (s *service) url() string { return "https://" + s.address }

// as returns a client with the credential in config.
func (s *service) as(config client.Config) *client.Client {
	config.URL, config.Trust = s.url(), s.trust
	return must(client.New(config))
}

func (s *service) newToken(spec openapi.TokenSpec) string {
	return must(s.CreateToken(s.lab.ctx, spec)).Token
}

// addCluster makes a Kubernetes cluster that also has a CA and a profile of the user's own.
func (s *service) addCluster(name string, keyType openapi.KeyType) {
	must(s.PutCluster(s.lab.ctx, name, openapi.ClusterSpec{Endpoint: "k8s.example.com:6443", KeyType: keyType}))
	must(s.PutCA(s.lab.ctx, name, customCA, openapi.CASpec{KeyType: keyType}))
	must(s.PutProfile(s.lab.ctx, name, customProfile, customSpec(customCA)))
}

func customSpec(ca string) openapi.ProfileSpec {
	hosts := []string{"*." + customDomain}
	return openapi.ProfileSpec{CA: ca, Usages: []openapi.Usage{openapi.UsageServer, openapi.UsageClient}, Allow: openapi.Allow{CommonNames: hosts, DNSNames: hosts}}
}

func nodeName(cluster string, i int) string { return fmt.Sprintf("%s-node-%d", cluster, i) }

func hostName(i int) string { return fmt.Sprintf("host-%d.%s", i, customDomain) }

func (s *service) addWorkers(cluster string, count int) time.Duration {
	return s.lab.each(count, 16, func(i int) {
		spec := openapi.NodeSpec{Roles: []string{openapi.Worker}, IPs: []string{fmt.Sprintf("10.0.%d.%d", i/256, i%256)}}
		must(s.PutNode(s.lab.ctx, cluster, nodeName(cluster, i), spec))
	})
}

// signingAPI takes PEM in and out, as curl would.
func (s *service) signingAPI(issuers *x509.CertPool, order func(int) order) signingAPI {
	return signingAPI{
		address: s.address, server: s.process, db: s.db, order: order, issuers: issuers,
		certificate: func(body []byte) []byte { return body },
		stored:      "SELECT count(*) FROM certificates WHERE serial IN (SELECT unnest($1::bytea[]))",
	}
}

func (s *service) issuers(ca string, clusters ...string) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, cluster := range clusters {
		pool.AppendCertsFromPEM(must(s.GetBundle(s.lab.ctx, cluster, ca)))
	}
	return pool
}

// newOrder sends no token if that is empty.
func (s *service) newOrder(cluster, profileAndQuery, host, token string) order {
	if token != "" {
		token = "Authorization: Bearer " + token + "\r\n"
	}
	csr, key := newCSR(host)
	return order{wire: post("/v1/clusters/"+cluster+"/sign/"+profileAndQuery, token, csr), key: key.Public(), tls: &tls.Config{RootCAs: s.trust}}
}

const forNode = ca.KubeletServingProfile + "?node="

// builtIn asks with a signer token for the serving certificates of a cluster's nodes, in turn.
func (s *service) builtIn(cluster string, nodes int) signingAPI {
	token := s.newToken(openapi.TokenSpec{Role: openapi.RoleSigner, Cluster: cluster, Profiles: []string{ca.KubeletServingProfile}})
	return s.signingAPI(s.issuers(ca.KubernetesCA, cluster), func(i int) order {
		return s.newOrder(cluster, forNode+nodeName(cluster, i%nodes), "", token)
	})
}

// custom asks for a new host name each time, as the peers are asked.
func (s *service) custom() signingAPI {
	token := s.newToken(openapi.TokenSpec{Role: openapi.RoleSigner, Cluster: mainCluster, Profiles: []string{customProfile}})
	return s.signingAPI(s.issuers(customCA, mainCluster), func(i int) order { return s.newOrder(mainCluster, customProfile, hostName(i), token) })
}

// byCertificate has each node ask for itself, with its own certificate as the only credential.
func (s *service) byCertificate(nodes int) signingAPI {
	identities := make([]tls.Certificate, nodes)
	s.lab.each(nodes, 16, func(i int) {
		csr, key := newCSR("")
		result := must(s.Sign(s.lab.ctx, mainCluster, ca.NodeProfile, openapi.SignRequest{CSR: string(csr), Node: nodeName(mainCluster, i)}))
		identities[i] = identity(result, key)
	})
	return s.signingAPI(s.issuers(ca.KubernetesCA, mainCluster), func(i int) order {
		o := s.newOrder(mainCluster, ca.KubeletServingProfile, "", "")
		o.tls.Certificates = identities[i%nodes:][:1]
		return o
	})
}

func identity(result *openapi.SignResult, key any) tls.Certificate {
	leaf := must(pki.ParseCertificates([]byte(result.Certificate)))[0]
	return tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: key, Leaf: leaf}
}
