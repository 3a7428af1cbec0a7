// Package servertest runs the real service inside a test, over TLS and on a real Postgres.
// The test's package must call pgtest.Main from its TestMain.
package servertest

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"caserver/client"
	"caserver/internal/pgtest"
	"caserver/internal/pki"
	"caserver/internal/server"
	"caserver/internal/signer"
)

// A Service is one replica. It stops when the test ends.
type Service struct {
	URL        string
	AdminToken string
	// Admin calls the service with AdminToken.
	Admin *client.Client
	// Storage has the data directory, which holds url and trust.pem, and for the first replica admin.token.
	Storage server.Storage

	// KeyStore is given to the replica at its next start.
	KeyStore func(sealed signer.KeyStore) signer.KeyStore

	t      testing.TB
	skew   *atomic.Int64
	log    *logBuffer
	server *server.Server
}

// Start runs a service on a new database.
func Start(t testing.TB) *Service {
	t.Helper()
	storage := server.Storage{DatabaseURL: pgtest.URL(t), MasterKeyFile: filepath.Join(t.TempDir(), server.MasterKeyFile)}
	if err := os.WriteFile(storage.MasterKeyFile, signer.NewMasterKey(), 0o600); err != nil {
		t.Fatal(err)
	}
	storage.DataDir = t.TempDir()
	token, err := server.Init(t.Context(), storage)
	if err != nil {
		t.Fatal(err)
	}
	return (&Service{t: t, Storage: storage, AdminToken: token, skew: new(atomic.Int64)}).replicaIn(storage.DataDir)
}

// Restore runs a service on the content of a backup, with its clock set to a moment.
func Restore(t testing.TB, backupFile, masterKeyFile string, now time.Time) *Service {
	t.Helper()
	storage := server.Storage{DatabaseURL: pgtest.URL(t), MasterKeyFile: masterKeyFile}
	s := &Service{t: t, Storage: storage, skew: new(atomic.Int64)}
	s.Advance(time.Until(now))
	backup, err := os.ReadFile(backupFile)
	if err == nil {
		_, err = server.Restore(t.Context(), storage, bytes.NewReader(backup), false)
	}
	if err == nil {
		s.AdminToken, err = server.RecoverAdmin(t.Context(), storage)
	}
	if err != nil {
		t.Fatal(err)
	}
	return s.Replica()
}

// Replica runs another replica on the same database and clock.
func (s *Service) Replica() *Service {
	s.t.Helper()
	return s.replicaIn(s.t.TempDir())
}

func (s *Service) replicaIn(dataDir string) *Service {
	s.t.Helper()
	r := &Service{t: s.t, Storage: s.Storage, AdminToken: s.AdminToken, skew: s.skew, log: &logBuffer{}}
	r.Storage.DataDir = dataDir
	s.t.Cleanup(func() {
		r.Stop()
		if s.t.Failed() {
			s.t.Logf("the log of %s ends:\n%s", r.URL, r.Log()[max(0, len(r.Log())-4000):])
		}
	})
	r.listen("127.0.0.1:0")
	r.Admin = r.Client(r.AdminToken)
	return r
}

func (s *Service) listen(address string) {
	s.t.Helper()
	var err error
	s.server, err = server.Start(s.t.Context(), server.Config{Storage: s.Storage, Listen: address, Now: s.Now, KeyStore: s.KeyStore, Log: slog.New(slog.NewTextHandler(s.log, nil))})
	if err != nil {
		s.t.Fatal(err)
	}
	s.URL = s.server.URL
}

func (s *Service) read(name string) []byte {
	s.t.Helper()
	data, err := os.ReadFile(filepath.Join(s.Storage.DataDir, name))
	if err != nil {
		s.t.Fatal(err)
	}
	return data
}

// Stop ends the replica, if it runs.
func (s *Service) Stop() {
	if s.server == nil {
		return
	}
	if err := s.server.Stop(); err != nil {
		s.t.Error(err)
	}
	s.server = nil
}

// Restart stops the replica if it runs, and starts it again at the same address.
func (s *Service) Restart() {
	s.t.Helper()
	s.Stop()
	s.listen(strings.TrimPrefix(s.URL, "https://"))
}

// Now is the service's clock.
func (s *Service) Now() time.Time { return time.Now().Add(time.Duration(s.skew.Load())) }

// Advance moves the clock of every replica, and of the clients made here.
func (s *Service) Advance(d time.Duration) { s.skew.Add(int64(d)) }

// Log is all that the replica has logged.
func (s *Service) Log() string {
	s.log.Lock()
	defer s.log.Unlock()
	return s.log.text.String()
}

// TrustFile is the path of the replica's trust.pem.
func (s *Service) TrustFile() string { return filepath.Join(s.Storage.DataDir, server.TrustFile) }

// Trust reads trust.pem as it is now.
func (s *Service) Trust() *x509.CertPool {
	s.t.Helper()
	pool, err := pki.ParsePool(s.read(server.TrustFile))
	if err != nil {
		s.t.Fatal(err)
	}
	return pool
}

// Client calls the replica with a token, or with "" as nobody.
func (s *Service) Client(token string) *client.Client {
	s.t.Helper()
	c, err := client.New(client.Config{URL: s.URL, Token: token, Trust: s.Trust(), Now: s.Now})
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(c.Close)
	return c
}

// HTTP returns a plain client that trusts the replica, and presents the certificates if there are any.
func (s *Service) HTTP(certificates ...tls.Certificate) *http.Client {
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: s.Trust(), Time: s.Now, Certificates: certificates}}
	s.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

type logBuffer struct {
	sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.text.Write(p)
}
