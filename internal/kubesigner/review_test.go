package kubesigner

import (
	"context"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"testing"
	"time"

	certificates "k8s.io/api/certificates/v1"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"caserver/internal/duration"
	"caserver/internal/pki"
	"caserver/openapi"
)

const (
	clientSigner  = certificates.KubeAPIServerClientKubeletSignerName
	servingSigner = certificates.KubeletServingSignerName
	userSigner    = certificates.KubeAPIServerClientSignerName
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// kubeletRequest is what the kubelet of w1 sends, after change has had its way.
func kubeletRequest(signerName string, change func(*request, *x509.CertificateRequest)) *request {
	r := &request{Spec: certificates.CertificateSigningRequestSpec{
		SignerName: signerName, Username: "system:node:w1", Groups: []string{"system:nodes", "system:authenticated"},
		Usages: []certificates.KeyUsage{certificates.UsageDigitalSignature, signers[signerName].usage},
	}}
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:w1", Organization: []string{"system:nodes"}}}
	if signerName == servingSigner {
		template.DNSNames = []string{"w1"}
	}
	if change != nil {
		change(r, template)
	}
	if r.Spec.Request == nil {
		r.Spec.Request = must(pki.NewCSR(must(pki.GenerateKey(pki.KeyTypeP256)), template))
	}
	return r
}

func TestOnlyApprovedRequestsAreSigned(t *testing.T) {
	type conditions = []certificates.CertificateSigningRequestCondition
	approved := conditions{{Type: certificates.CertificateApproved, Status: core.ConditionTrue}}[0]
	denied := conditions{{Type: certificates.CertificateDenied, Status: core.ConditionTrue}}[0]
	failed := conditions{{Type: certificates.CertificateFailed, Status: core.ConditionTrue}}[0]
	for name, test := range map[string]struct {
		signer          string
		conditions      conditions
		issued, deleted bool
		want            step
	}{
		"approved client":          {signer: clientSigner, conditions: conditions{approved}, want: sign},
		"approved serving":         {signer: servingSigner, conditions: conditions{approved}, want: sign},
		"approved user":            {signer: userSigner, conditions: conditions{approved}, want: sign},
		"unapproved serving":       {signer: servingSigner, want: approve},
		"unapproved client":        {signer: clientSigner, want: leave},
		"unapproved user":          {signer: userSigner, want: leave},
		"approval that is false":   {signer: clientSigner, conditions: conditions{{Type: certificates.CertificateApproved, Status: core.ConditionFalse}}, want: leave},
		"another kind of approval": {signer: clientSigner, conditions: conditions{{Type: "Reviewed", Status: core.ConditionTrue}}, want: leave},
		"denied serving":           {signer: servingSigner, conditions: conditions{denied}, want: leave},
		"approved and denied":      {signer: clientSigner, conditions: conditions{approved, denied}, want: leave},
		"failed and approved":      {signer: clientSigner, conditions: conditions{failed, approved}, want: leave},
		"issued":                   {signer: clientSigner, conditions: conditions{approved}, issued: true, want: leave},
		"being deleted":            {signer: clientSigner, conditions: conditions{approved}, deleted: true, want: leave},
		"legacy signer":            {signer: "kubernetes.io/legacy-unknown", conditions: conditions{approved}, want: leave},
		"foreign signer":           {signer: "example.com/kubelet-serving", conditions: conditions{approved}, want: leave},
	} {
		r := &request{}
		r.Spec.SignerName, r.Status.Conditions = test.signer, test.conditions
		if test.issued {
			r.Status.Certificate = []byte("certificate")
		}
		if test.deleted {
			r.DeletionTimestamp = new(meta.Now())
		}
		if got := nextStep(r); got != test.want {
			t.Errorf("%s: step %d, want %d", name, got, test.want)
		}
	}
}

func TestRequestsAreHeldToTheirSignersContract(t *testing.T) {
	type csr = x509.CertificateRequest
	usages := func(usages ...certificates.KeyUsage) func(*request, *csr) {
		return func(r *request, _ *csr) { r.Spec.Usages = usages }
	}
	from := func(username string, groups ...string) func(*request, *csr) {
		return func(r *request, _ *csr) { r.Spec.Username, r.Spec.Groups = username, groups }
	}
	subject := func(commonName string, groups ...string) func(*request, *csr) {
		return func(_ *request, c *csr) { c.Subject = pkix.Name{CommonName: commonName, Organization: groups} }
	}
	for name, test := range map[string]struct {
		signer string
		change func(*request, *csr)
		want   string
	}{
		"renewal":         {clientSigner, nil, ""},
		"serving":         {servingSigner, nil, ""},
		"bootstrap":       {clientSigner, from("system:bootstrap:abcdef", "system:bootstrappers"), ""},
		"RSA usages":      {clientSigner, usages("key encipherment", "digital signature", "client auth"), ""},
		"user":            {userSigner, subject("jo", "developers"), ""},
		"address only":    {servingSigner, func(_ *request, c *csr) { c.DNSNames, c.IPAddresses = nil, []net.IP{{192, 0, 2, 1}} }, ""},
		"client as both":  {clientSigner, usages("client auth", "server auth"), "UsageNotAllowed"},
		"serving as both": {servingSigner, usages("client auth", "server auth"), "UsageNotAllowed"},
		"user as a CA":    {userSigner, usages("client auth", "cert sign"), "UsageNotAllowed"},
		"no purpose":      {clientSigner, usages("digital signature"), "UsageNotAllowed"},
		"not a CSR":       {clientSigner, func(r *request, _ *csr) { r.Spec.Request = []byte("text") }, "InvalidRequest"},
		"no subject":      {clientSigner, subject(""), "SubjectNotAllowed"},
		"no node name":    {clientSigner, subject("system:node:", "system:nodes"), "SubjectNotAllowed"},
		"not a node":      {clientSigner, subject("kubernetes-admin", "system:nodes"), "SubjectNotAllowed"},
		"no group":        {clientSigner, subject("system:node:w1"), "SubjectNotAllowed"},
		"a second group":  {clientSigner, subject("system:node:w1", "system:nodes", "system:masters"), "SubjectNotAllowed"},
		"two CNs": {clientSigner, func(_ *request, c *csr) {
			c.Subject.ExtraNames = []pkix.AttributeTypeAndValue{{Type: pki.OIDCommonName, Value: "system:node:w1"}, {Type: pki.OIDCommonName, Value: "system:node:w2"}}
		}, "SubjectNotAllowed"},
		"client with a SAN":       {clientSigner, func(_ *request, c *csr) { c.DNSNames = []string{"w1"} }, "NameNotAllowed"},
		"serving without names":   {servingSigner, func(_ *request, c *csr) { c.DNSNames = nil }, "NameNotAllowed"},
		"serving with an e-mail":  {servingSigner, func(_ *request, c *csr) { c.EmailAddresses = []string{"w1@example.com"} }, "NameNotAllowed"},
		"node outside its group":  {clientSigner, from("system:node:w1", "developers"), "RequesterNotAllowed"},
		"token outside its group": {clientSigner, from("system:bootstrap:abcdef"), "RequesterNotAllowed"},
		"serving for another":     {servingSigner, from("system:node:w2", "system:nodes"), "RequesterNotAllowed"},
		"serving by a token":      {servingSigner, from("system:bootstrap:abcdef", "system:bootstrappers"), "RequesterNotAllowed"},
	} {
		var got reason
		if why := review(kubeletRequest(test.signer, test.change)); why != nil {
			got = *why
		}
		if got.code != test.want {
			t.Errorf("%s: got %+v, want %q", name, got, test.want)
		}
	}
}

func TestServiceIsToldTheRequesterAndLifetime(t *testing.T) {
	r := kubeletRequest(clientSigner, nil)
	if body := signRequest(r); body.TTL != "" || body.Kubernetes.CredentialID != "" {
		t.Errorf("invented a lifetime or a credential: %q, %+v", body.TTL, body.Kubernetes)
	}
	r.UID = "1234"
	r.Spec.Extra = map[string]certificates.ExtraValue{credentialIDKey: {"X509SHA256=ab"}}
	for _, seconds := range []int32{600, 601, 86400, 1<<31 - 1} {
		r.Spec.ExpirationSeconds = &seconds
		body := signRequest(r)
		if want := (openapi.KubernetesRequester{UID: "1234", Username: "system:node:w1", CredentialID: "X509SHA256=ab"}); *body.Kubernetes != want {
			t.Errorf("requester %+v, want %+v", *body.Kubernetes, want)
		}
		if ttl, err := duration.Parse(body.TTL); err != nil || ttl != time.Duration(seconds)*time.Second {
			t.Errorf("%d seconds became %q (%v)", seconds, body.TTL, err)
		}
	}
}

func TestOnlyAVerdictOnTheRequestFailsIt(t *testing.T) {
	for _, err := range []error{
		nil,
		context.DeadlineExceeded,
		&openapi.Problem{Status: 503, Code: "overloaded"},
		&openapi.Problem{Status: 429, Code: "rate_limited"},
		&openapi.Problem{Status: 400, Code: "bad_request"},
		&openapi.Problem{Status: 401, Code: "unauthenticated"},
		&openapi.Problem{Status: 403, Code: "forbidden"},
		&openapi.Problem{Status: 404, Code: "not_found"},
		&openapi.Problem{Status: 409, Code: "ca_unusable"},
		&openapi.Problem{Status: 409, Code: "approval_queue_full"},
		&openapi.Problem{Status: 400, Code: "unexpected_reply"},
	} {
		if why := refusal(err); why != nil {
			t.Errorf("%v would fail a request: %+v", err, why)
		}
	}
	why := refusal(fmt.Errorf("signing: %w", &openapi.Problem{Status: 422, Code: "name_not_allowed", Detail: "Add the name."}))
	if want := (reason{"NameNotAllowed", "caserver: Add the name."}); why == nil || *why != want {
		t.Errorf("got %+v, want %+v", why, want)
	}
}

func TestWaitingRequestsAreLookedAtLessAsTheyAge(t *testing.T) {
	for age, want := range map[time.Duration]time.Duration{
		-time.Hour: time.Second, 0: time.Second, time.Minute: 3 * time.Second, 14 * time.Minute: 15 * time.Second, time.Hour: 5 * time.Minute,
	} {
		if got := recheckAfter(sign, age); got != want {
			t.Errorf("at age %v: %v, want %v", age, got, want)
		}
	}
}

func TestAnUnapprovableRequestDoesNotFloodTheAuditTrail(t *testing.T) {
	looks := 0
	for age := time.Duration(0); age < 24*time.Hour; age += recheckAfter(approve, age) {
		looks++
	}
	if looks > 40 {
		t.Errorf("%d looks in the day that Kubernetes keeps it", looks)
	}
}
