//go:build e2e

package faults

import (
	"context"
	"crypto/x509"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/internal/signer"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

// A service is the replicas over one database, with cluster prod and its node cp1.
type service struct {
	t        *testing.T
	replicas []*harness.Server
	keyFile  string
}

func newKeyFile(t *testing.T) string {
	return harness.WriteFile(t, filepath.Join(t.TempDir(), "master.key"), signer.NewMasterKey())
}

func startService(t *testing.T, url string, replicas int) *service {
	s := &service{t: t, keyFile: newKeyFile(t)}
	for range replicas {
		r := harness.StartServer(t, "--database-url", url, "--master-key-file", s.keyFile, "--log-level", "debug")
		s.replicas = append(s.replicas, r)
		r.Token = s.replicas[0].Token
		r.Client = r.ClientFor(r.Token)
		t.Cleanup(func() { wantNoDatabaseDetail(t, r.Log()) })
	}
	s.replicas[0].AddCluster(harness.Stacked("cp1"))
	return s
}

// wantNoDatabaseDetail also looks for the words of the driver's and the server's own messages.
func wantNoDatabaseDetail(t *testing.T, text string) {
	t.Helper()
	for _, detail := range []string{databaseUser, databasePassword, databaseName, "dial tcp", "ERROR:", "FATAL:", "SELECT ", "INSERT "} {
		if _, after, found := strings.Cut(text, detail); found {
			t.Errorf("a detail of the database got out: %s%.200s", detail, after)
		}
	}
}

func newRequest() openapi.SignRequest {
	csr, _ := harness.NewCSR()
	return openapi.SignRequest{CSR: csr, Node: "cp1"}
}

// A load signs, revokes and enrols on every replica, and remembers what was acknowledged.
type load struct {
	*service
	ctx      context.Context
	stop     func()
	requests atomic.Int64
	failures atomic.Int64

	mu      sync.Mutex
	issued  map[string]bool
	revoked []string
	// enrolled holds by token ID the serial that it obtained.
	enrolled map[string]string
}

func (s *service) startLoad() *load {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	l := &load{service: s, ctx: ctx, issued: map[string]bool{}, enrolled: map[string]string{}}
	l.stop = func() {
		cancel()
		running.Wait()
	}
	s.t.Cleanup(l.stop)
	for _, step := range []func(){func() { l.sign() }, func() { l.sign() }, func() { l.sign() }, l.revoke, l.enrol} {
		running.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
				step()
			}
		})
	}
	return l
}

// insist repeats a call on one replica after another until it is answered, or the load stops.
func insist[T any](l *load, call func(*harness.Server) (*T, error)) (*T, error) {
	for {
		reply, err := call(l.replicas[int(l.requests.Add(1))%len(l.replicas)])
		if err == nil || !client.Temporary(err) || l.ctx.Err() != nil {
			return reply, err
		}
		l.failures.Add(1)
		if code := client.Code(err); code == "internal" {
			l.t.Errorf("a fault of the database was answered as one of the service: %v", err)
		} else if code != "" {
			wantNoDatabaseDetail(l.t, err.Error())
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// granted fails the test on a refusal.
func (l *load) granted(err error) bool {
	if err != nil && !client.Temporary(err) {
		l.t.Errorf("an honest request was refused: %v", err)
	}
	return err == nil
}

func (l *load) note(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

func (l *load) sign() (serial string) {
	request := newRequest()
	result, err := insist(l, func(r *harness.Server) (*openapi.SignResult, error) {
		return r.Client.Sign(l.ctx, "prod", "etcd-peer", request)
	})
	if !l.granted(err) {
		return ""
	}
	l.note(func() {
		if l.issued[result.Serial] {
			l.t.Errorf("serial %s was handed out twice", result.Serial)
		}
		l.issued[result.Serial] = true
	})
	return result.Serial
}

func (l *load) revoke() {
	serial := l.sign()
	_, err := insist(l, func(r *harness.Server) (*openapi.Revocation, error) {
		return r.Client.RevokeCertificate(l.ctx, serial, openapi.RevokeRequest{})
	})
	if l.granted(err) {
		l.note(func() { l.revoked = append(l.revoked, serial) })
	}
}

// enrol has two rivals spend one token at once, each for its own key.
func (l *load) enrol() {
	token, err := insist(l, func(r *harness.Server) (*openapi.Token, error) {
		return r.Client.CreateToken(l.ctx, openapi.TokenSpec{Role: "enroll", Cluster: "prod", Node: "cp1"})
	})
	if !l.granted(err) {
		return
	}
	var rivals sync.WaitGroup
	for range 2 {
		rivals.Go(func() {
			request := newRequest()
			result, err := insist(l, func(r *harness.Server) (*openapi.SignResult, error) {
				node := r.ClientFor(token.Token)
				defer node.Close()
				return node.Sign(l.ctx, "prod", "node", request)
			})
			if client.Code(err) == "token_spent" || !l.granted(err) {
				return
			}
			l.note(func() {
				if l.enrolled[token.ID] != "" {
					l.t.Errorf("token %s was spent twice", token.ID)
				}
				l.enrolled[token.ID], l.issued[result.Serial] = result.Serial, true
			})
		})
	}
	rivals.Wait()
}

func (l *load) counts() (counts [3]int) {
	l.note(func() { counts = [3]int{len(l.issued), len(l.revoked), len(l.enrolled)} })
	return counts
}

// progress waits until each kind of request has been acknowledged again.
func (l *load) progress() {
	l.t.Helper()
	before := l.counts()
	harness.Eventually(l.t, "the load to go on", func() error {
		for i, count := range l.counts() {
			if count < before[i]+2 {
				return fmt.Errorf("it went from %v to %v", before, l.counts())
			}
		}
		return nil
	})
}

// verify stops the load, and looks on every replica for all that was acknowledged.
func (l *load) verify() {
	l.t.Helper()
	l.stop()
	for _, r := range l.replicas {
		r.WaitReady()
		l.wantAllOn(r.Client)
	}
	l.t.Logf("%d certificates, %d revocations and %d enrolments were acknowledged and kept; %d requests had to be repeated",
		len(l.issued), len(l.revoked), len(l.enrolled), l.failures.Load())
}

func (l *load) wantAllOn(c *client.Client) {
	l.t.Helper()
	stored, spent := inventory(l.t, c), map[string]int{}
	for _, certificate := range stored {
		if certificate.Profile == "node" {
			if spent[certificate.Requester]++; spent[certificate.Requester] > 1 {
				l.t.Errorf("%s obtained two certificates", certificate.Requester)
			}
		}
	}
	for serial := range l.issued {
		if _, found := stored[serial]; !found {
			l.t.Fatalf("certificate %s was acknowledged and is lost", serial)
		}
	}
	listed := map[string]bool{}
	for _, entry := range revocationList(l.t, c).RevokedCertificateEntries {
		listed[pki.SerialOf(entry.SerialNumber).String()] = true
	}
	for _, serial := range l.revoked {
		if stored[serial].State != "revoked" || !listed[serial] {
			l.t.Fatalf("the revocation of %s was acknowledged and is lost", serial)
		}
	}
}

// inventory returns every certificate of cluster prod by serial.
func inventory(t *testing.T, c *client.Client) map[string]openapi.Certificate {
	t.Helper()
	stored := map[string]openapi.Certificate{}
	for params := (openapi.ListCertificatesParams{Cluster: "prod", Limit: 1000}); ; {
		page, err := c.ListCertificates(t.Context(), params)
		harness.Check(t, err)
		for _, certificate := range page.Items {
			stored[certificate.Serial] = certificate
		}
		if params.Cursor = page.NextCursor; params.Cursor == "" {
			return stored
		}
	}
}

func revocationList(t *testing.T, c *client.Client) *x509.RevocationList {
	t.Helper()
	der, err := c.GetCRL(t.Context(), "prod", "etcd")
	harness.Check(t, err)
	list, err := x509.ParseRevocationList(der)
	harness.Check(t, err)
	return list
}
