//go:build e2e

// Package limits holds one caserver process to 256 MB, whatever its clients do.
package limits

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

const memoryCap = 256_000_000

type service struct {
	*harness.Server
	t     *testing.T
	trust *x509.CertPool
}

// start runs a service with cluster prod, and judges its peak memory when the test ends.
func start(t *testing.T) *service {
	s := &service{Server: harness.StartServer(t), t: t}
	s.AddCluster(harness.Worker("worker1"))
	var err error
	s.trust, err = pki.ParsePool(harness.ReadFile(t, s.TrustFile))
	harness.Check(t, err)
	t.Cleanup(func() {
		status := harness.ReadFile(t, fmt.Sprintf("/proc/%d/status", s.PID()))
		peak, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)[1]))
		harness.Check(t, err)
		if t.Logf("the server's peak was %d MB", peak<<10/1e6); peak<<10 > memoryCap {
			t.Error("that is over the cap")
		}
	})
	return s
}

// keepSigning signs on a new connection each time until the test ends. None may fail.
func (s *service) keepSigning() {
	done := make(chan struct{})
	s.t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		var slowest time.Duration
		count := 0
		for ; count == 0 || s.t.Context().Err() == nil; count++ {
			csr, _ := harness.NewCSR()
			began := time.Now()
			if _, err := s.post("/v1/clusters/prod/sign/kubelet?node=worker1", csr); err != nil {
				s.t.Errorf("an honest request failed: %v", err)
			}
			slowest = max(slowest, time.Since(began))
			time.Sleep(50 * time.Millisecond)
		}
		s.t.Logf("%d honest requests, of which the slowest took %s", count, slowest.Round(time.Millisecond))
	}()
}

func (s *service) post(path, body string, headers ...string) (string, error) {
	return harness.Fetch(&tls.Config{RootCAs: s.trust}, "POST", s.URL+path, body, append(headers, "Authorization", "Bearer "+s.Token)...)
}

// stall opens a connection and sends a start of a request. With no text it does not even shake hands.
func (s *service) stall(text string) (net.Conn, error) {
	conn, err := net.Dial("tcp", strings.TrimPrefix(s.URL, "https://"))
	if err != nil {
		return nil, err
	}
	conn.SetDeadline(time.Now().Add(harness.Timeout))
	if text != "" {
		conn = tls.Client(conn, &tls.Config{RootCAs: s.trust, ServerName: "localhost"})
		// The server may drop it at any point.
		io.WriteString(conn, text)
	}
	return conn, nil
}

func (s *service) head(path string, length int) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n", path, s.Token, length)
}

func shortHeaders(count int) string {
	var text strings.Builder
	for i := range count {
		text.WriteString(strconv.FormatInt(int64(i), 36) + ":\n")
	}
	return text.String()
}

const importPath = "/v1/clusters/prod/import/nodes"

func TestOversizedAndDeeplyNestedRequestsAreRefused(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.keepSigning()
	const chunked = "POST /v1/tokens HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\nAuthorization: Bearer %s\r\n\r\n%x\r\n%s"
	request := func(path, body string) string { return s.head(path, len(body)) + body }
	cases := map[string]struct {
		request string
		status  int
	}{
		"a terabyte announced":  {s.head("/v1/clusters/prod/sign/kubelet", 1<<40), 413},
		"an import too large":   {s.head(importPath, 17<<20), 413},
		"a body with no length": {fmt.Sprintf(chunked, s.Token, 1<<30, strings.Repeat(" ", 80<<10)), 413},
		"a long header":         {"GET /healthz HTTP/1.1\r\nHost: localhost\r\nX: " + strings.Repeat("x", 30<<10), 431},
		"nested lists":          {request("/v1/tokens", `{"profiles": `+strings.Repeat("[", 60_000)), 400},
		"nested objects":        {request(importPath, strings.Repeat(`{"nodes":`, 200_000)), 400},
		"nested DER":            {request("/v1/clusters/prod/sign/kubelet", strings.Repeat("\x30\x80", 30_000)), 400},
		"millions of nodes":     {request(importPath, `{"nodes": [`+strings.Repeat("{},", 5<<20)+"{}]}"), 413},
		"the most empty nodes":  {request(importPath, `{"nodes": [`+strings.Repeat("{},"+strings.Repeat("\n", 130), 120_000)+"{}]}"), 422},
		"one enormous name":     {request(importPath, `{"nodes": [{"name": "`+strings.Repeat("x", 15<<20)+`"}]}`), 422},
	}
	var all errgroup.Group
	for name, c := range cases {
		for range 2 {
			all.Go(func() error {
				// A large request that had to wait too long for its turn is told to come again.
				for range 10 {
					conn, err := s.stall(c.request)
					if err != nil {
						return err
					}
					line := make([]byte, len("HTTP/1.1 200"))
					_, err = io.ReadFull(conn, line)
					conn.Close()
					if string(line) == fmt.Sprint("HTTP/1.1 ", c.status) {
						return nil
					} else if string(line) != "HTTP/1.1 503" {
						t.Errorf("%s: %q, %v", name, line, err)
						return nil
					}
				}
				return fmt.Errorf("%s never had its turn", name)
			})
		}
	}
	harness.Check(t, all.Wait())
}

func TestIdleAndSlowConnectionsAreDropped(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.keepSigning()
	const get = "GET /openapi.yaml HTTP/1.1\r\nHost: localhost\r\n"
	var dropped errgroup.Group
	opening := make(chan struct{}, 16)
	for _, kind := range []struct {
		name, text string
		count      int
	}{
		{"half a request line", "GET /", 2000},
		{"silent", "", 2000},
		{"endless header", get + shortHeaders(3500), 700},
		{"slow body", s.head("/v1/clusters/prod/sign/kubelet", 64<<10) + strings.Repeat("x", 60<<10), 700},
		{"slow body of a stranger", get + "Content-Length: 100\r\nConnection: close\r\n" + shortHeaders(3000) + "\r\n", 300},
	} {
		for range kind.count {
			opening <- struct{}{}
			dropped.Go(func() error {
				conn, err := s.stall(kind.text)
				if <-opening; err != nil {
					return err
				}
				defer conn.Close()
				if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
					return fmt.Errorf("a connection (%s) was kept", kind.name)
				}
				return nil
			})
		}
	}
	began := time.Now()
	harness.Check(t, dropped.Wait())
	t.Logf("the last was dropped %s after the last was opened", time.Since(began).Round(100*time.Millisecond))
}

// Each agent and each signing client has a connection of its own, and keeps it.
func TestFiveThousandAgentsAndAThousandSignersAreServed(t *testing.T) {
	// All clients share this process, which could not answer thousands of handshakes in time.
	const agents, signers, handshakes = 5000, 1024, 64
	s := &crowd{service: start(t)}
	var fleet openapi.NodeImport
	for i := range agents {
		fleet.Nodes = append(fleet.Nodes, openapi.ImportedNode{Name: fmt.Sprint("node", i), Roles: []string{"worker"}})
	}
	_, err := s.Client.ImportNodes(t.Context(), "prod", fleet)
	harness.Check(t, err)
	clients := make([]*client.Client, signers)
	harness.Check(t, each(signers, handshakes, func(i int) error {
		clients[i] = s.ClientFor(s.Token)
		_, err := clients[i].GetHealth(t.Context())
		return err
	}))
	identities := make([]*tls.Certificate, agents)
	harness.Check(t, each(signers, signers, func(first int) (err error) {
		for i := first; i < agents && err == nil; i += signers {
			identities[i], err = s.sign(clients[first], "node", fleet.Nodes[i].Name)
		}
		return err
	}))

	// The signing clients take turns meanwhile, which keeps their connections in use.
	harness.Check(t, each(agents, handshakes, func(i int) error {
		_, err := s.sign(clients[i%signers], "kubelet", fleet.Nodes[i].Name)
		return errors.Join(err, s.poll(fleet.Nodes[i].Name, identities[i]))
	}))
	if t.Logf("%d of %d requests had to be repeated", s.repeated.Load(), 4*agents); s.repeated.Load() > 4*agents/100 {
		t.Error("that is more than one in a hundred")
	}
}

func each(count, atOnce int, do func(i int) error) error {
	var all errgroup.Group
	all.SetLimit(atOnce)
	for i := range count {
		all.Go(func() error { return do(i) })
	}
	return all.Wait()
}

type crowd struct {
	*service
	repeated atomic.Int64
}

// try repeats a call once, since a client cannot tell that its idle connection is being closed.
func (s *crowd) try(call func() error) error {
	if err := call(); !client.Temporary(err) {
		return err
	}
	s.repeated.Add(1)
	return call()
}

func (s *crowd) sign(signer *client.Client, profile, node string) (*tls.Certificate, error) {
	key, err := pki.GenerateKey(pki.KeyTypeP256)
	if err != nil {
		return nil, err
	}
	csr, err := pki.NewCSR(key, &x509.CertificateRequest{})
	if err != nil {
		return nil, err
	}
	var result *openapi.SignResult
	if err := s.try(func() (err error) {
		result, err = signer.Sign(s.t.Context(), "prod", profile, openapi.SignRequest{CSR: string(csr), Node: node})
		return err
	}); err != nil {
		return nil, err
	}
	leaf, _ := pem.Decode([]byte(result.Certificate))
	return &tls.Certificate{Certificate: [][]byte{leaf.Bytes}, PrivateKey: key}, nil
}

func (s *crowd) poll(node string, identity *tls.Certificate) error {
	agent, err := client.New(client.Config{URL: s.URL, Trust: s.trust, Certificate: identity})
	if err != nil {
		return err
	}
	s.t.Cleanup(agent.Close)
	return errors.Join(s.try(func() error {
		_, err := agent.GetAssignment(s.t.Context(), "prod", node)
		return err
	}), s.try(func() error { return agent.PostReport(s.t.Context(), "prod", node, openapi.Report{}) }))
}
