package issuance

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

const (
	bootstrapPrefix = "system:bootstrap:"
	// bootstrapWindow is how long an operator's permission to take a node's name lasts.
	bootstrapWindow = time.Hour
)

func refuseRequester(format string, args ...any) error {
	return problem.New(problem.RequesterRefused, format, args...)
}

// entitleKubernetes judges the requester behind a CertificateSigningRequest. Approval in Kubernetes proves little:
// the controller manager approves a bootstrap token's request for any node's name.
func (d *decision) entitleKubernetes(ctx context.Context) error {
	requester, profile := d.request.Kubernetes, d.profile.Name
	if requester.UID == "" || requester.Username == "" || d.request.Node != "" || d.request.Holder != "" {
		return problem.New(problem.Invalid, "a Kubernetes request needs uid and username, and takes its node or holder from the CSR")
	}
	if err := policy.CheckText("the requester", requester.UID+requester.Username, 500); err != nil {
		return err
	}
	d.onBehalfOf, d.ttl = requester.Username, min(d.ttl, d.profile.MaxTTL)
	switch {
	case profile == policy.UserProfile && !d.cluster.Admission.SignUsers:
		return refuseRequester("cluster %q does not sign user certificates through Kubernetes. To switch that on: caserver cluster admission %s --sign-users", d.cluster.Name, d.cluster.Name)
	case profile != policy.UserProfile && profile != policy.KubeletProfile && profile != policy.KubeletServingProfile:
		return forbidden("a kube-signer token signs only profiles %q, %q and %q", policy.KubeletProfile, policy.KubeletServingProfile, policy.UserProfile)
	}
	if err := d.claimOnce(ctx, fmt.Sprintf("csr:%d/%s", d.cluster.ID, requester.UID)); err != nil || profile == policy.UserProfile {
		return err
	}

	if len(d.csr.CommonNames) != 1 || !strings.HasPrefix(d.csr.CommonNames[0], policy.NodeUserPrefix) {
		return problem.New(problem.SubjectNotAllowed, "a kubelet's CSR has the one CN %sNAME", policy.NodeUserPrefix)
	}
	proposed, err := policy.NewNode(strings.TrimPrefix(d.csr.CommonNames[0], policy.NodeUserPrefix), openapi.NodeSpec{Roles: []string{openapi.Worker}})
	if err != nil {
		return err
	}
	if d.node, err = d.nodes.Node(ctx, d.cluster, proposed.Name); err != nil {
		return err
	}
	if d.node != nil || d.repeat != nil {
		if err := store.CheckAdmitted(d.cluster, proposed.Name, d.node); err != nil || d.repeat != nil {
			return err
		}
	}
	return d.entitleKubelet(ctx, proposed)
}

func (d *decision) entitleKubelet(ctx context.Context, proposed policy.Node) error {
	requester, name := d.request.Kubernetes, proposed.Name
	fingerprint, _ := pki.ParseDigest(requester.CredentialID)
	held, err := d.reader.Latest(ctx, d.cluster, name, policy.KubeletProfile, fingerprint[:])
	if err != nil {
		return err
	}
	serving, self := d.profile.Name == policy.KubeletServingProfile, requester.Username == policy.NodeUserPrefix+name
	d.class = selfClass(d.profile)
	switch {
	case !self && strings.HasPrefix(requester.Username, policy.NodeUserPrefix):
		return refuseRequester("%.100q asks for the certificate of node %q, and a node renews only its own name", requester.Username, name)
	case serving && strings.HasPrefix(requester.Username, bootstrapPrefix):
		return refuseRequester("a bootstrap token obtains no serving certificate; the kubelet asks for one once it has its client certificate")
	// Where the request names no certificate on record, the node's latest stands for it.
	case self && held != nil && !held.RevokedAt.IsZero():
		return refuseRequester("node %q asks with a revoked certificate (serial %s). Bootstrap its kubelet again with a new token.", name, held.Serial)
	case self && held != nil && sha256.Sum256(held.DER) == fingerprint:
		d.credential = held.Serial
	case !self && !serving:
		d.class, d.bootstraps = openapi.ClassNodeClient, true
	}

	switch {
	case d.node == nil && serving:
		return refuseRequester("cluster %q has no node %q, so its names and addresses are not known. Register the node.", d.cluster.Name, name)
	case d.node == nil:
		d.class = openapi.ClassNodeClient
		return d.join(ctx, proposed, policy.JoinRule{Names: d.cluster.Admission.JoinNames})
	case !d.bootstraps || d.now.Sub(d.node.BootstrapAllowedAt) < bootstrapWindow:
		return nil
	}
	return d.checkVacant(ctx, held)
}

// checkVacant refuses to give a name that some machine may already answer to.
func (d *decision) checkVacant(ctx context.Context, latest *store.Certificate) (err error) {
	holds := latest != nil
	if holds && !latest.RevokedAt.IsZero() {
		// The kubelet may still run on an earlier one.
		if holds, err = d.reader.HoldsValid(ctx, d.cluster, d.node.Name, policy.KubeletProfile); err != nil {
			return err
		}
	}
	var why string
	switch {
	case d.node.IsMember():
		why = "is a control-plane or etcd node"
	case d.node.Imported:
		why = "was imported"
	case holds:
		why = "already holds a kubelet certificate"
	default:
		return nil
	}
	return refuseRequester("%.100q cannot take the name of node %q, which %s. If this is that machine, allow it once with: caserver node admission %s --cluster %s --allow-bootstrap",
		d.onBehalfOf, d.node.Name, why, d.node.Name, d.cluster.Name)
}
