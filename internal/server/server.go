// Package server wires the service together, and runs its listener and background jobs.
package server

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"caserver/internal/access"
	"caserver/internal/api"
	"caserver/internal/console"
	"caserver/internal/edge"
	"caserver/internal/inventory"
	"caserver/internal/issuance"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/internal/registry"
	"caserver/internal/revocation"
	"caserver/internal/rotation"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// The limits on a connection.
const (
	headerTimeout   = 5 * time.Second
	readTimeout     = 10 * time.Second
	writeTimeout    = 90 * time.Second
	idleTimeout     = 30 * time.Second
	maxHeaderBytes  = 16 << 10
	shutdownTimeout = 20 * time.Second
)

// Config is all that a server is told.
type Config struct {
	Storage Storage
	HTTPS   HTTPS
	Listen  string
	Log     *slog.Logger
	Now     func() time.Time
	// KeyStore, unless nil, returns the key store to sign with in place of the one of sealed keys.
	KeyStore func(sealed signer.KeyStore) signer.KeyStore
}

// Server is a running replica.
type Server struct {
	// URL reaches this very process from its own machine.
	URL string

	*backend
	config   Config
	api      *api.API
	identity *identity
	http     *http.Server
	failed   chan error

	// lacksKey says that this replica cannot open some key although its database is there.
	lacksKey atomic.Bool
	presence presence
	stopJobs context.CancelFunc
	jobs     sync.WaitGroup
}

// Start returns once the service answers. The context bounds the start only.
func Start(ctx context.Context, config Config) (_ *Server, err error) {
	if err := errors.Join(config.Storage.check(), config.HTTPS.check()); err != nil {
		return nil, err
	}
	if err := config.Storage.makeDataDir(); err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return nil, fmt.Errorf("cannot listen; choose another address with --listen HOST:PORT: %w", err)
	}
	s := &Server{config: config, failed: make(chan error, 1)}
	defer func() {
		if err != nil {
			listener.Close()
			if s.backend != nil {
				s.close()
			}
		}
	}()
	metrics := api.NewMetrics(func() int { return s.store.QueueLength() }, func() *x509.Certificate { return s.identity.present.Load().Leaf })
	if s.backend, err = config.Storage.open(ctx, store.Config{Now: config.Now, Log: config.Log, OnCommit: metrics.Committed}, true); err != nil {
		return nil, err
	}
	if config.KeyStore != nil {
		s.signer.Keys = config.KeyStore(s.signer.Keys)
	}
	handler, err := s.wire(metrics)
	if err != nil {
		return nil, err
	}
	if err := s.establish(ctx, listener.Addr().(*net.TCPAddr)); err != nil {
		return nil, err
	}
	s.join(ctx, listener.Addr())
	s.serve(listener, handler)
	s.startJobs()
	return s, nil
}

func (s *Server) wire(metrics *api.Metrics) (http.Handler, error) {
	s.identity = &identity{server: s}
	authenticator := access.NewAuthenticator(s.store, s.store.Now)
	s.api = &api.API{
		Authenticator: authenticator,
		Tokens:        &access.Tokens{Store: s.store, Authenticator: authenticator},
		Registry:      &registry.Registry{Store: s.store, Signer: s.signer, Authenticator: authenticator, OwnHTTPS: s.config.HTTPS.own()},
		Issuance:      &issuance.Service{Store: s.store, Signer: s.signer, Authenticator: authenticator, OnIssue: metrics.Issued},
		Revocation:    &revocation.Service{Store: s.store, Signer: s.signer},
		Rotation:      &rotation.Service{Store: s.store, Signer: s.signer},
		Inventory:     &inventory.Inventory{Store: s.store},
		Metrics:       metrics, Log: s.config.Log,
		Ready: s.ready, Trust: s.identity.trust, Failures: edge.Failures{Log: s.config.Log, RecordRefusal: s.store.RecordRefusal},
	}
	router, err := s.api.Router()
	pages := &console.Console{
		Authenticator: authenticator, Registry: s.api.Registry, Issuance: s.api.Issuance, Rotation: s.api.Rotation, Inventory: s.api.Inventory,
		Sessions: s.signer.Sessions(), Failures: s.api.Failures, Now: s.store.Now,
	}
	return pages.Before(router), err
}

// establish gets the HTTPS certificate, and writes the files that clients on this machine read.
func (s *Server) establish(ctx context.Context, address *net.TCPAddr) error {
	storage := s.config.Storage
	host := address.IP.String()
	if address.IP.IsUnspecified() {
		host = "127.0.0.1"
	}
	names := slices.Concat(s.config.HTTPS.Names, []string{"localhost", "127.0.0.1", "::1", host})
	if machine, err := os.Hostname(); err == nil && !address.IP.IsLoopback() && len(s.config.HTTPS.Names) == 0 {
		names = append(names, machine)
	}
	for _, name := range names {
		if name, err := pki.ParseHost(name); err == nil && !slices.Contains(s.identity.names, name) {
			s.identity.names = append(s.identity.names, name)
		}
	}
	if err := s.identity.refresh(ctx); err != nil {
		return err
	}
	if leaf := s.identity.present.Load().Leaf; leaf.VerifyHostname(host) != nil && len(leaf.DNSNames) > 0 && !strings.HasPrefix(leaf.DNSNames[0], "*") {
		host = leaf.DNSNames[0]
	}
	s.URL = "https://" + net.JoinHostPort(host, strconv.Itoa(address.Port))
	return storage.write(URLFile, []byte(s.URL+"\n"), 0o644)
}

// serve speaks HTTP/1.1 only. With one request to a connection, the limits on connections bound everything.
func (s *Server) serve(listener net.Listener, handler http.Handler) {
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	s.http = &http.Server{
		Handler: handler, Protocols: &protocols,
		// A client's certificate is judged by package access, which knows each one that was issued.
		TLSConfig:         &tls.Config{GetCertificate: s.identity.forHandshake, ClientAuth: tls.RequestClientCert, MinVersion: tls.VersionTLS12},
		ReadHeaderTimeout: headerTimeout, ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		// What net/http logs is failed handshakes, which anyone can cause.
		ErrorLog: slog.NewLogLogger(s.config.Log.Handler(), slog.LevelDebug),
	}
	limited := limit(listener, s.config.Log)
	limited.attach(s.http)
	go func() { s.failed <- s.http.ServeTLS(limited, "", "") }()
}

func (s *Server) ready(ctx context.Context) error {
	if s.lacksKey.Load() {
		return problem.New(problem.Unavailable, "this replica lacks a master key that the database needs; see its log")
	}
	return s.store.Check(ctx)
}

// Failed delivers the error that ends the listener.
func (s *Server) Failed() <-chan error { return s.failed }

// Stop lets the requests in progress finish, and then closes the database.
func (s *Server) Stop() error {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	if s.http.Shutdown(ctx) != nil {
		s.http.Close()
	}
	s.stopJobs()
	// Building a CRL outlasts its caller, and its commit may be waiting for a standby that is down.
	defer time.AfterFunc(2*time.Second, s.store.Interrupt).Stop()
	s.jobs.Wait()
	s.leave()
	return s.close()
}
