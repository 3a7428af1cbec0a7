// Package kubesigner serves a Kubernetes cluster's certificates.k8s.io API from caserver.
//
// It judges what only Kubernetes knows: approval, signer name, usages and the requester's groups. Whether the
// requester may have the certificate is decided by the service, in the transaction that records it. The service
// signs one request once however often it is sent, so copies need no leader and any step can be cut short.
package kubesigner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"
)

// Config is the command line.
type Config struct {
	Kubeconfig   string        `required:"" env:"CASERVER_KUBECONFIG" placeholder:"FILE" help:"How to reach the API server; 'caserver agent --kube-signer' writes kube-signer.conf."`
	Cluster      string        `required:"" env:"CASERVER_CLUSTER" placeholder:"NAME" help:"The cluster's name in caserver."`
	URL          string        `required:"" env:"CASERVER_URL" help:"Where caserver is, such as https://ca.example.com:8443."`
	Trust        string        `env:"CASERVER_TRUST" placeholder:"FILE" help:"The CAs that verify caserver. Default: the system's."`
	TokenFile    string        `env:"CASERVER_TOKEN_FILE" placeholder:"FILE" help:"A file that holds a kube-signer token."`
	Token        string        `env:"CASERVER_TOKEN" help:"The token itself, where no file is given. Use the variable, since other users can read flags."`
	Listen       string        `env:"CASERVER_SIGNER_LISTEN" default:"127.0.0.1:8444" help:"Where to serve /healthz, /readyz and /metrics, over HTTP."`
	SyncInterval time.Duration `env:"CASERVER_SYNC_INTERVAL" default:"10s" help:"How often to read the files, the cluster's settings and cluster-info again."`
}

// Run works until ctx ends. It returns an error only for a configuration that it cannot start with;
// an outage of either side is retried.
func Run(ctx context.Context, config Config, log *slog.Logger) error {
	if config.SyncInterval <= 0 {
		return errors.New("--sync-interval must be positive, such as 10s")
	}
	first, err := connect(config)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	log.Info("started", "cluster", config.Cluster, "listen", listener.Addr().String())

	status := newStatus(log)
	server := &http.Server{Handler: status.handler(), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return server.Serve(listener) })
	group.Go(func() error {
		for current := first; current != nil; {
			current = serve(ctx, config, current, status, log)
		}
		return server.Close()
	})
	if err := group.Wait(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// serve runs a controller on one set of credentials. It returns the next set once the files have changed,
// or nil once ctx has ended. Starting afresh is what moves the long-lived watch to a renewed certificate.
func serve(ctx context.Context, config Config, current *connection, status *status, log *slog.Logger) *connection {
	ctx, cancel := context.WithCancel(ctx)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		newController(config, current, status, log).run(ctx)
	}()
	defer func() {
		cancel()
		<-stopped
		current.close()
	}()

	for sleep(ctx, config.SyncInterval) {
		// A file may be caught half replaced, so the working credentials stay until all of the new ones load.
		next, err := connect(config)
		status.report(partFiles, err)
		if err == nil && next.digest != current.digest {
			log.Info("credentials or trust changed on disk; reconnecting")
			return next
		}
	}
	return nil
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
