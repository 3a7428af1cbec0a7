package agent

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"caserver/client"
	"caserver/deployments"
	"caserver/internal/problem"
	"caserver/openapi"
)

const signerTokenFile = "kube-signer.token"

// signerSetup is how far the agent has given the node's kube-signer what it needs besides its kubeconfig: a token
// for the service, and its rights in Kubernetes.
type signerSetup struct {
	tokenCheckedAt time.Time
	// rightsFrom is the API server's process that last confirmed them. The next may serve a new cluster.
	rightsFrom []string
}

// writeSignerToken keeps a token that works. kube-signer renews it, so a new one is needed only after a revocation
// or a long absence.
func (w *writer) writeSignerToken(ctx context.Context) {
	const step = "keeping kube-signer's token"
	kept, setup := file{path: w.agent.home(signerTokenFile), private: true}, &w.agent.signer
	checked := w.now.Sub(setup.tokenCheckedAt) < heartbeat
	if w.leaf(kubeSignerLeaf.Profile) == nil || checked || w.backingOff(step) {
		return
	}
	err := w.replaceSignerToken(ctx, kept)
	if client.Code(err) == string(problem.RenewalBlocked) {
		// Its kube-signer may well have a token that an admin made.
		w.agent.log.Warn("no token for kube-signer was made", "cause", err)
		err = nil
	}
	if w.succeeded(step, err) {
		setup.tokenCheckedAt = w.now
	}
}

func (w *writer) replaceSignerToken(ctx context.Context, kept file) error {
	if secret := strings.Fields(string(kept.read())); len(secret) == 1 {
		c, err := w.agent.dial(w.agent.link.trust, secret[0], nil)
		if err != nil {
			return err
		}
		defer c.Close()
		if _, err := c.GetIdentity(ctx); client.Code(err) != string(problem.Unauthenticated) {
			return fromService(err)
		}
	}
	// This pass may just have replaced the identity that the connection was made with.
	if err := w.agent.connect(ctx); err != nil {
		return err
	}
	token, err := w.agent.link.CreateToken(ctx, openapi.TokenSpec{Role: openapi.RoleKubeSigner})
	if err != nil {
		return fromService(err)
	}
	w.agent.log.Info("installed kube-signer's token", "id", token.ID)
	return kept.write([]byte(token.Token + "\n"))
}

// grantRights creates kube-signer's RBAC objects, as the cluster's administrator, once the node's API server is up.
// It leaves alone any that exists.
func (s *signerSetup) grantRights(ctx context.Context, p *plan, api *probeResult, log *slog.Logger) {
	const step = "creating kube-signer's RBAC objects"
	signer, admin := p.leaf(kubeSignerLeaf.Profile), p.leaf("admin")
	hasCredentials := signer != nil && signer.kubeconfig != nil && admin != nil
	apiServerUp := api != nil && api.healthy
	if !hasCredentials || !apiServerUp {
		return
	}
	running := p.processes.of("kube-apiserver").ids()
	if slices.Equal(running, s.rightsFrom) {
		return
	}
	// kubeadm init binds the administrator's group a moment after its API server is ready.
	if wait := stableAfter - p.options.Now().Sub(api.since); wait > 0 {
		p.result.wakeBy(p.options.Now().Add(wait))
		return
	}
	if p.result.backingOff(step) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{*admin.current.tls()}, ServerName: signer.kubeconfig.wanted.ServerName}
	for _, ca := range admin.ca.onDisk {
		config.RootCAs.AddCert(ca)
	}
	transport := &http.Transport{TLSClientConfig: config}
	defer transport.CloseIdleConnections()
	for document := range strings.SplitSeq(deployments.SignerRBAC, "\n---\n") {
		if !p.result.succeeded(step, createObject(ctx, transport, signer.kubeconfig.wanted.Server, document)) {
			return
		}
	}
	s.rightsFrom = running
	log.Info("kube-signer has its RBAC objects")
}

func createObject(ctx context.Context, transport http.RoundTripper, server, document string) error {
	var object struct {
		APIVersion string `yaml:"apiVersion"`
		Kind       string
		Metadata   struct{ Namespace string }
	}
	if err := yaml.Unmarshal([]byte(document), &object); err != nil {
		return err
	}
	collection := strings.ToLower(object.Kind) + "s"
	if namespace := object.Metadata.Namespace; namespace != "" {
		collection = path.Join("namespaces", namespace, collection)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, strings.TrimSuffix(server, "/")+path.Join("/apis", object.APIVersion, collection), strings.NewReader(document))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/yaml")
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	response.Body.Close()
	if response.StatusCode != http.StatusCreated && response.StatusCode != http.StatusConflict {
		return fmt.Errorf("the API server answers %s for %s; admin.conf must have the rights of cluster-admin", response.Status, collection)
	}
	return nil
}
