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
	g.onBehalfOf, g.ttl = requester.Username, min(g.ttl, g.profile.MaxTTL)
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
	// Where the request names no certificate on record, the node's latest stands for it.
	case self && held != nil && !held.RevokedAt.IsZero():
		return refuseRequester("node %q asks with a revoked certificate (serial %s). Bootstrap its kubelet again with a new token.", name, held.Serial)
	case self && held != nil && sha256.Sum256(held.DER) == fingerprint:
		g.credential = held.Serial
	case !self && !serving:
		g.class, g.bootstraps = ca.ClassNodeClient, true
	}

	switch {
	case g.node == nil && serving:
		return refuseRequester("cluster %q has no node %q, so its names and addresses are not known. Register the node.", g.cluster.Name, name)
	case g.node == nil:
		g.class = ca.ClassNodeClient
		return g.join(ctx, proposed, policy.JoinRule{Names: g.cluster.Admission.JoinNames})
	case !g.bootstraps || g.now.Sub(g.node.BootstrapAllowedAt) < bootstrapWindow:
		return nil
	}
	return g.checkVacant(ctx, held)
}

// checkVacant refuses to give a name that some machine may already answer to.
func (g *grant) checkVacant(ctx context.Context, latest *ca.Certificate) (err error) {
	holds := latest != nil
	if holds && !latest.RevokedAt.IsZero() {
		// The kubelet may still run on an earlier one.
		if holds, err = g.records.HoldsValid(ctx, g.cluster, g.node.Name, ca.KubeletProfile); err != nil {
			return err
		}
	}
	var why string
	switch {
	case g.node.IsMember():
		why = "is a control-plane or etcd node"
	case g.node.Imported:
		why = "was imported"
	case holds:
		why = "already holds a kubelet certificate"
	default:
		return nil
	}
	return refuseRequester("%.100q cannot take the name of node %q, which %s. If this is that machine, allow it once with: caserver node admission %s --cluster %s --allow-bootstrap",
		g.onBehalfOf, g.node.Name, why, g.node.Name, g.cluster.Name)
}
