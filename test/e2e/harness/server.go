//go:build e2e

package harness

import (
	"crypto/x509"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

// A Server is a real caserver serve. Its URL stays the same when it restarts.
type Server struct {
	*Process
	URL, Dir, TrustFile string
	// Token is the admin token. It is empty for a further replica, which writes none.
	Token string
	// Client calls with Token, and trusts what TrustFile held at the first start.
	Client *client.Client
}

// StartServer starts caserver serve with any further arguments, on its private Postgres unless they name a database.
// That one gets caserver init first, which leaves any CA there as it is.
func StartServer(t testing.TB, args ...string) *Server {
	t.Helper()
	address, dir := FreeAddress(t), t.TempDir()
	s := &Server{URL: "https://" + address, Dir: dir, TrustFile: filepath.Join(dir, "trust.pem")}
	if url := slices.Index(args, "--database-url"); url >= 0 {
		key := slices.Index(args, "--master-key-file")
		Run(t, "caserver", "init", "--data-dir", dir, "--database-url", args[url+1], "--master-key-file", args[key+1])
	}
	s.Process = NewProcess(t, "caserver", "caserver", append([]string{"serve", "--listen", address, "--data-dir", dir}, args...)...)
	s.Ready = func() error {
		c, err := s.connect("")
		if err != nil {
			return err
		}
		defer c.Close()
		_, err = c.GetReadiness(t.Context())
		return err
	}
	// A clean stop ends Postgres before its folder is removed.
	t.Cleanup(func() { s.Stop() })
	s.Start()
	token, _ := os.ReadFile(filepath.Join(dir, "admin.token"))
	s.Token = strings.TrimSpace(string(token))
	s.Client = s.ClientFor(s.Token)
	return s
}

// ClientFor returns a client that calls with another token.
func (s *Server) ClientFor(token string) *client.Client {
	s.t.Helper()
	c, err := s.connect(token)
	Check(s.t, err)
	s.t.Cleanup(c.Close)
	return c
}

func (s *Server) connect(token string) (*client.Client, error) {
	data, err := os.ReadFile(s.TrustFile)
	if err != nil {
		return nil, err
	}
	trust, err := pki.ParsePool(data)
	if err != nil {
		return nil, err
	}
	return client.New(client.Config{URL: s.URL, Token: token, Trust: trust})
}

// ClientEnv gives the variables that point caserver or kube-signer at this server with a token.
func (s *Server) ClientEnv(token string) []string {
	return []string{"CASERVER_URL=" + s.URL, "CASERVER_TRUST=" + s.TrustFile, "CASERVER_TOKEN=" + token}
}

// CLI prepares a caserver command that calls this server as its administrator.
func (s *Server) CLI(args ...string) *exec.Cmd {
	s.t.Helper()
	cmd := Command(s.t, "caserver", args...)
	cmd.Env = append(cmd.Env, s.ClientEnv(s.Token)...)
	return cmd
}

// CreateToken makes a token as the administrator.
func (s *Server) CreateToken(spec openapi.TokenSpec) *openapi.Token {
	s.t.Helper()
	token, err := s.Client.CreateToken(s.t.Context(), spec)
	Check(s.t, err)
	return token
}

// EnrollToken makes the secret with which a registered node enrols.
func (s *Server) EnrollToken(cluster, node string) string {
	s.t.Helper()
	return s.CreateToken(openapi.TokenSpec{Role: "enroll", Cluster: cluster, Node: node}).Token
}

// Register tells the server about a cluster and its nodes.
func (s *Server) Register(c *Cluster) {
	s.t.Helper()
	_, err := s.Client.PutCluster(s.t.Context(), c.Name, openapi.ClusterSpec{Endpoint: c.Endpoint})
	Check(s.t, err)
	for _, n := range c.Nodes {
		_, err := s.Client.PutNode(s.t.Context(), c.Name, n.Name, openapi.NodeSpec{Roles: n.Roles, IPs: strings.Fields(n.IP)})
		Check(s.t, err)
	}
}

// Curl prepares curl for a path of this server. It sends no credential unless the arguments give one.
func (s *Server) Curl(path string, args ...string) *exec.Cmd {
	s.t.Helper()
	return Command(s.t, "curl", append([]string{"-sS", "--fail-with-body", "--cacert", s.TrustFile, s.URL + path}, args...)...)
}

// Download saves a public file of this server in a new folder and returns its path.
func (s *Server) Download(path string) string {
	s.t.Helper()
	return WriteFile(s.t, filepath.Join(s.t.TempDir(), filepath.Base(path)), Output(s.t, s.Curl(path)))
}

// AddCluster registers cluster prod, with endpoint k8s.example.com, and nodes that have no address.
func (s *Server) AddCluster(nodes ...NodeSpec) {
	s.t.Helper()
	c := &Cluster{Name: "prod", Endpoint: "k8s.example.com:6443"}
	for _, node := range nodes {
		c.Nodes = append(c.Nodes, &Node{NodeSpec: node})
	}
	s.Register(c)
}

// NewCSR returns a request, as PEM, for a new key and no name.
func NewCSR() (string, error) {
	key, err := pki.GenerateKey(pki.KeyTypeP256)
	if err != nil {
		return "", err
	}
	csr, err := pki.NewCSR(key, &x509.CertificateRequest{})
	return string(csr), err
}

// Sign asks as the administrator, for a new key.
func (s *Server) Sign(cluster, profile string, request openapi.SignRequest) *openapi.SignResult {
	s.t.Helper()
	var err error
	request.CSR, err = NewCSR()
	Check(s.t, err)
	result, err := s.Client.Sign(s.t.Context(), cluster, profile, request)
	Check(s.t, err)
	return result
}
