package issuance

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
)

const (
	bootstrapPrefix = "system:bootstrap:"
	// bootstrapWindow is how long an operator's permission to take a node's name lasts.
	bootstrapWindow = time.Hour
)

func refuseRequester(format string, args ...any) error {
	return problem.New(problem.RequesterRefused, format, args...)
}

// forKubernetes judges the requester behind a CertificateSigningRequest. Approval in Kubernetes proves little:
// the controller manager approves a bootstrap token's request for any node's name.
func (g *grant) forKubernetes(ctx context.Context) error {
	requester, profile := g.request.Kubernetes, g.profile.Name
	if requester.UID == "" || requester.Username == "" || g.request.Node != "" || g.request.Holder != "" {
		return problem.New(problem.Invalid, "a Kubernetes request needs uid and username, and takes its node or holder from the CSR")
	}
	if err := policy.CheckText("the requester", requester.UID+requester.Username, 500); err != nil {
		return err
	}
	asked := g.ttl
	g.onBehalfOf, g.ttl = requester.Username, min(g.ttl, g.profile.TTL)
	if profile == ca.UserProfile {
		g.ttl = min(asked, g.profile.MaxTTL)
	}
	// Until the old generation is gone, whoever has its key or an administrator's certificate can be any requester.
	if g.cluster.TrustsCompromised(ca.KubernetesCA) {
		g.approvalReason = "the API server still trusts a compromised CA, so anyone may be behind this request"
	}
	switch {
	case profile == ca.UserProfile && !g.cluster.Admission.SignUsers:
		return refuseRequester("cluster %q does not sign user certificates through Kubernetes. To switch that on: caserver cluster admission %s --sign-users", g.cluster.Name, g.cluster.Name)
	case profile != ca.UserProfile && profile != ca.KubeletProfile && profile != ca.KubeletServingProfile:
		return forbidden("a kube-signer token signs only profiles %q, %q and %q", ca.KubeletProfile, ca.KubeletServingProfile, ca.UserProfile)
	}
	if err := g.useOnce(ctx, fmt.Sprintf("csr:%d/%s", g.cluster.ID, requester.UID)); err != nil || profile == ca.UserProfile {
		return err
	}

	if len(g.csr.CommonNames) != 1 || !strings.HasPrefix(g.csr.CommonNames[0], ca.NodeUserPrefix) {
		return problem.New(problem.SubjectNotAllowed, "a kubelet's CSR has the one CN %sNAME", ca.NodeUserPrefix)
	}
	proposed, err := policy.NewNode(strings.TrimPrefix(g.csr.CommonNames[0], ca.NodeUserPrefix), policy.NodeSpec{Roles: []string{ca.Worker}})
	if err != nil {
		return err
	}
	if g.node, err = g.records.Node(ctx, g.cluster, proposed.Name); err != nil {
		return err
	}
	if g.node != nil || g.earlier != nil {
		if err := g.cluster.CheckActive(proposed.Name, g.node); err != nil || g.earlier != nil {
			return err
		}
	}
	return g.forKubelet(ctx, proposed)
}

func (g *grant) forKubelet(ctx context.Context, proposed *ca.Node) error {
	requester, name := g.request.Kubernetes, proposed.Name
	fingerprint, _ := pki.ParseDigest(requester.CredentialID)
	held, err := g.records.Latest(ctx, g.cluster, name, ca.KubeletProfile, fingerprint[:])
	if err != nil {
		return err
	}
	serving, self := g.profile.Name == ca.KubeletServingProfile, requester.Username == ca.NodeUserPrefix+name
	g.class = selfClass(g.profile)
	switch {
	case !self && strings.HasPrefix(requester.Username, ca.NodeUserPrefix):
		return refuseRequester("%.100q asks for the certificate of node %q, and a node renews only its own name", requester.Username, name)
	case serving && strings.HasPrefix(requester.Username, bootstrapPrefix):
		return refuseRequester("a bootstrap token obtains no serving certificate; the kubelet asks for one once it has its client certificate")
	case self:
		if err := g.checkKubeletCertificate(ctx, name, held, fingerprint); err != nil {
			return err
		}
	case !self && !serving:
		g.class, g.bootstraps = ca.ClassNodeClient, true
	}

	switch {
	case g.node == nil && serving:
		return refuseRequester("cluster %q has no node %q, so its names and addresses are not known. Register the node.", g.cluster.Name, name)
	case g.node == nil:
		g.class = ca.ClassNodeClient
		return g.join(ctx, proposed, policy.JoinRule{Names: g.cluster.Admission.JoinNames})
	case !g.bootstraps || g.bootstrapAllowed():
		return nil
	}
	return g.checkVacant(ctx, held)
}

// bootstrapAllowed reports whether an operator has just let a bootstrap token take the node's name.
func (g *grant) bootstrapAllowed() bool {
	return g.now.Sub(g.node.BootstrapAllowedAt) < bootstrapWindow
}

// checkKubeletCertificate judges the certificate with which a kubelet authenticated to the API server, which checks no revocation.
// Held is the one with that fingerprint, or else the node's latest. The fingerprint is zero where Kubernetes gave none.
func (g *grant) checkKubeletCertificate(ctx context.Context, name string, held *ca.Certificate, fingerprint [sha256.Size]byte) error {
	const remedy = "Bootstrap its kubelet again with a new token."
	if held != nil && !held.RevokedAt.IsZero() {
		return refuseRequester("node %q asks with a revoked certificate (serial %s). %s", name, held.Serial, remedy)
	}
	if held != nil && sha256.Sum256(held.DER) == fingerprint {
		g.parent = held.Serial
		return nil
	}
	// A certificate that is not on record is kubeadm's, from before the cluster was imported. It could not be revoked
	// with the rest, so it is good only while nothing of the node's was.
	wasRevoked, err := g.records.WasRevoked(ctx, g.cluster, name)
	if err != nil {
		return err
	}
	holdings, err := g.records.Holdings(ctx, g.cluster, name)
	switch unnamed := fingerprint == [sha256.Size]byte{}; {
	case err != nil || !wasRevoked && !holdings.RevokedKubelet:
		return err
	case unnamed && held != nil:
		g.approvalReason = fmt.Sprintf("node %q has had a certificate revoked, and Kubernetes does not say which one it shows", name)
		return nil
	}
	return refuseRequester("node %q has been revoked before, and asks with a certificate that is not on record. %s", name, remedy)
}

// checkVacant refuses to give a name that some machine may already answer to.
func (g *grant) checkVacant(ctx context.Context, latest *ca.Certificate) error {
	holdings, err := g.records.Holdings(ctx, g.cluster, g.node.Name)
	if err != nil {
		return err
	}
	identity, err := g.records.Latest(ctx, g.cluster, g.node.Name, ca.NodeProfile, nil)
	var why string
	switch {
	case err != nil:
		return err
	case g.node.IsMember():
		why = "is a control-plane or etcd node"
	case g.node.Imported:
		why = "was imported"
	// These two count even when expired, since the machine may only be switched off.
	case identity != nil && identity.RevokedAt.IsZero():
		why = "has enrolled"
	case holdings.Valid || latest != nil && latest.RevokedAt.IsZero():
		why = "already holds a certificate"
	default:
		return nil
	}
	return refuseRequester("%.100q cannot take the name of node %q, which %s. If this is that machine, allow it once with: caserver node admission %s --cluster %s --allow-bootstrap",
		g.onBehalfOf, g.node.Name, why, g.node.Name, g.cluster.Name)
}
