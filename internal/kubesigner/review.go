package kubesigner

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	certificates "k8s.io/api/certificates/v1"
	core "k8s.io/api/core/v1"

	"caserver/client"
	"caserver/internal/duration"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

const (
	nodePrefix      = "system:node:"
	nodeGroup       = "system:nodes"
	bootstrapPrefix = "system:bootstrap:"
	bootstrapGroup  = "system:bootstrappers"
	credentialIDKey = "authentication.kubernetes.io/credential-id"
)

// A signer is one of the signer names of Kubernetes, and what serves it.
type signer struct {
	profile string
	usage   certificates.KeyUsage
	forNode bool
}

var signers = map[string]signer{
	certificates.KubeAPIServerClientKubeletSignerName: {profile: "kubelet", usage: certificates.UsageClientAuth, forNode: true},
	certificates.KubeletServingSignerName:             {profile: "kubelet-serving", usage: certificates.UsageServerAuth, forNode: true},
	certificates.KubeAPIServerClientSignerName:        {profile: "user", usage: certificates.UsageClientAuth},
}

// A reason tells a kubectl user why a request has no certificate.
type reason struct {
	// code is in CamelCase, as Kubernetes writes the reasons of conditions and events.
	code    string
	message string
}

func because(code, format string, args ...any) *reason {
	return &reason{code: code, message: fmt.Sprintf(format, args...)}
}

type step int

const (
	leave step = iota
	approve
	sign
)

// nextStep says what a request needs from us. The API server would accept a certificate for a request that
// nobody approved, so this is the only place where approval is enforced.
func nextStep(r *request) step {
	if _, ours := signers[r.Spec.SignerName]; !ours || len(r.Status.Certificate) > 0 || r.DeletionTimestamp != nil {
		return leave
	}
	approved := false
	for _, condition := range r.Status.Conditions {
		switch condition.Type {
		case certificates.CertificateDenied, certificates.CertificateFailed:
			return leave
		case certificates.CertificateApproved:
			approved = condition.Status == core.ConditionTrue
		}
	}
	switch {
	case approved:
		return sign
	case r.Spec.SignerName == certificates.KubeletServingSignerName:
		return approve
	}
	return leave
}

// review holds a request to the contract that Kubernetes documents for its signer name, and returns nil if it fits.
func review(r *request) *reason {
	s := signers[r.Spec.SignerName]
	for _, usage := range r.Spec.Usages {
		if usage != s.usage && usage != certificates.UsageDigitalSignature && usage != certificates.UsageKeyEncipherment {
			return because("UsageNotAllowed", "%s does not give usage %q. Ask for %q, with digital signature and key encipherment at most.", r.Spec.SignerName, usage, s.usage)
		}
	}
	if !slices.Contains(r.Spec.Usages, s.usage) {
		return because("UsageNotAllowed", "%s needs usage %q. Add it to spec.usages.", r.Spec.SignerName, s.usage)
	}
	csr, err := pki.ParseCSR(r.Spec.Request)
	if err != nil {
		return because("InvalidRequest", "spec.request cannot be used: %v", err)
	}
	if !s.forNode {
		return nil
	}

	namesNode := len(csr.CommonNames) == 1 && strings.HasPrefix(csr.CommonNames[0], nodePrefix) &&
		csr.CommonNames[0] != nodePrefix
	if !namesNode || !slices.Equal(csr.Organizations, []string{nodeGroup}) {
		return because("SubjectNotAllowed", "%s signs only the subject O=%s, CN=%sNAME. Make the request again with that subject.", r.Spec.SignerName, nodeGroup, nodePrefix)
	}
	hosts, others := len(csr.DNSNames)+len(csr.IPs), len(csr.URIs)+len(csr.OtherNames)
	if s.usage == certificates.UsageClientAuth && hosts+others > 0 {
		return because("NameNotAllowed", "A kubelet's client certificate has no subject alternative names. Make the request again without them.")
	}
	if s.usage == certificates.UsageServerAuth && (hosts == 0 || others > 0) {
		return because("NameNotAllowed", "A kubelet's serving certificate has at least one DNS name or IP address, and no other kind of name. Make the request again with the node's own.")
	}
	return reviewRequester(r, csr.CommonNames[0])
}

func reviewRequester(r *request, commonName string) *reason {
	// The service goes by the user name, but Kubernetes takes a name for a node's or a token's only with its group.
	for prefix, group := range map[string]string{nodePrefix: nodeGroup, bootstrapPrefix: bootstrapGroup} {
		if strings.HasPrefix(r.Spec.Username, prefix) && !slices.Contains(r.Spec.Groups, group) {
			return because("RequesterNotAllowed", "The requester %.300q is not in group %s. Send the request with the kubelet's own credential.", r.Spec.Username, group)
		}
	}
	if nextStep(r) == approve && r.Spec.Username != commonName {
		return because("RequesterNotAllowed", "%.300q asks for the serving certificate of %.300q. Only a node's request for itself is approved.", r.Spec.Username, commonName)
	}
	return nil
}

func signRequest(r *request) openapi.SignRequest {
	body := openapi.SignRequest{
		CSR:        string(r.Spec.Request),
		Kubernetes: &openapi.KubernetesRequester{UID: string(r.UID), Username: r.Spec.Username},
	}
	if ids := r.Spec.Extra[credentialIDKey]; len(ids) > 0 {
		body.Kubernetes.CredentialID = ids[0]
	}
	if seconds := r.Spec.ExpirationSeconds; seconds != nil {
		body.TTL = duration.Format(time.Duration(*seconds) * time.Second)
	}
	return body
}

// setupCodes are errors about the signer's token, its settings or the service's state. They affect every request and an
// operator can fix them, so they must not set a Failed condition, which is permanent.
var setupCodes = []problem.Code{
	problem.Unauthenticated, problem.Forbidden, problem.NotFound, problem.BadRequest, problem.CAUnusable, problem.QueueFull, "unexpected_reply",
}

// refusal returns the reason if err is the service's verdict on the request itself, and nil if it must be retried.
func refusal(err error) *reason {
	reply, ok := errors.AsType[*openapi.Problem](err)
	if !ok || client.Temporary(err) || slices.Contains(setupCodes, problem.Code(reply.Code)) {
		return nil
	}
	var code strings.Builder
	for word := range strings.FieldsFuncSeq(reply.Code, func(r rune) bool { return r == '_' }) {
		code.WriteString(strings.ToUpper(word[:1]) + word[1:])
	}
	return because(code.String(), "caserver: %s", reply.Detail)
}

// recheckAfter says when to look again at a request that waits for an operator. A kubelet abandons its
// request after 15 minutes and makes another, while the old one stays for a day. Each look at a request that
// is still to be approved is a refusal in the service's audit trail, so those thin out faster.
func recheckAfter(next step, age time.Duration) time.Duration {
	switch abandoned := age > 15*time.Minute; {
	case next == approve && abandoned:
		return age
	case next == approve:
		return min(max(age/2, time.Second), time.Minute)
	case abandoned:
		return 5 * time.Minute
	}
	return min(max(age/20, time.Second), 15*time.Second)
}
