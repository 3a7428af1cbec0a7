package kubesigner

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"caserver/internal/pki"
	"caserver/openapi"
)

const (
	clusterCA       = "kubernetes"
	kubeconfigKey   = "kubeconfig"
	signaturePrefix = "jws-kubeconfig-"
)

// keepToken renews the token at once, which also tells its lifetime, and then whenever a third of that has passed.
func (c *controller) keepToken(ctx context.Context) {
	for {
		wait := c.interval
		call, cancel := context.WithTimeout(ctx, callTimeout)
		token, err := c.service.RenewToken(call)
		cancel()
		if err != nil {
			err = fmt.Errorf("renewing the token: %w", err)
		}
		c.status.report(partToken, err)
		if err == nil {
			if token.ExpiresAt.IsZero() {
				return
			}
			c.status.tokenExpiry.Set(float64(token.ExpiresAt.Unix()))
			wait = max(time.Until(token.ExpiresAt)/3, time.Second)
		}
		if !sleep(ctx, wait) {
			return
		}
	}
}

// check probes both sides and brings cluster-info up to date. It reports whether requests can be served.
func (c *controller) check(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	// cluster-info is read before the bundle and written only if unchanged, so that a slow copy of the
	// signer cannot put an older bundle over a newer one.
	info, infoErr := c.kubernetes.clusterInfo(ctx)
	kubernetesErr := c.kubernetes.ping(ctx)
	c.status.report(partKubernetes, kubernetesErr)
	bundle, serviceErr := c.readCluster(ctx)
	c.status.report(partService, serviceErr)
	if kubernetesErr != nil || serviceErr != nil {
		return false
	}

	if infoErr == nil {
		infoErr = c.publish(ctx, info, bundle)
	}
	// A cluster that kubeadm did not make has no cluster-info, and needs none.
	if isConflictOrGone(infoErr) {
		infoErr = nil
	}
	c.status.report(partClusterInfo, infoErr)
	return true
}

// readCluster takes in the cluster's settings, and returns its bundle.
func (c *controller) readCluster(ctx context.Context) ([]byte, error) {
	identity, err := c.service.GetIdentity(ctx)
	if err != nil {
		return nil, fmt.Errorf("checking the token: %w", err)
	}
	if identity.Role != openapi.RoleKubeSigner {
		return nil, fmt.Errorf("the token has role %s; create one with role kube-signer for cluster %q", identity.Role, c.cluster)
	}
	cluster, err := c.service.GetCluster(ctx, c.cluster)
	if err != nil {
		return nil, fmt.Errorf("reading cluster %q: %w", c.cluster, err)
	}
	bundle, err := c.service.GetBundle(ctx, c.cluster, clusterCA)
	if err != nil {
		return nil, fmt.Errorf("reading the bundle: %w", err)
	}
	cas, err := pki.ParseCertificates(bundle)
	if err != nil {
		return nil, fmt.Errorf("reading the bundle: %w", err)
	}
	if !related(cas, c.clusterCAs) {
		return nil, fmt.Errorf("the kubeconfig trusts no CA of cluster %q, so it leads to another cluster or is out of date; check --cluster and --kubeconfig", c.cluster)
	}
	c.signUsers.Store(cluster.Admission.SignUsers)
	return bundle, nil
}

// related reports whether trusting one of trusted means trusting one of cas. Keys are compared,
// since renewing a CA changes its certificate.
func related(cas, trusted []*x509.Certificate) bool {
	for _, ca := range cas {
		for _, anchor := range trusted {
			if pki.SameKey(ca.PublicKey, anchor.PublicKey) || pki.SignedBy(ca, anchor) {
				return true
			}
		}
	}
	return false
}

func (c *controller) publish(ctx context.Context, info *core.ConfigMap, bundle []byte) error {
	changed, err := setBundle(info, bundle)
	if err != nil {
		return fmt.Errorf("cluster-info: %w; delete it and run 'kubeadm init phase bootstrap-token'", err)
	}
	if !changed {
		return nil
	}
	if err := c.kubernetes.updateClusterInfo(ctx, info); err != nil {
		return err
	}
	c.log.Info("wrote the bundle to cluster-info")
	return nil
}

// setBundle makes bundle the CA of cluster-info's kubeconfig, and reports whether that changed anything.
func setBundle(info *core.ConfigMap, bundle []byte) (changed bool, err error) {
	config, err := clientcmd.Load([]byte(info.Data[kubeconfigKey]))
	if err != nil {
		return false, fmt.Errorf("its kubeconfig cannot be read: %w", err)
	}
	if len(config.Clusters) == 0 {
		return false, errors.New("its kubeconfig names no cluster")
	}
	for _, cluster := range config.Clusters {
		if string(cluster.CertificateAuthorityData) != string(bundle) {
			cluster.CertificateAuthority, cluster.CertificateAuthorityData, changed = "", bundle, true
		}
	}
	if !changed {
		return false, nil
	}
	text, err := clientcmd.Write(*config)
	if err != nil {
		return false, err
	}
	info.Data[kubeconfigKey] = string(text)
	// kubeadm join gives up on a wrong signature but waits for a missing one, which the controller manager then makes.
	for key := range info.Data {
		if strings.HasPrefix(key, signaturePrefix) {
			delete(info.Data, key)
		}
	}
	return true, nil
}
