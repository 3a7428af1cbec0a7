//go:build e2e

package kubesigner

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"time"

	certificates "k8s.io/api/certificates/v1"
	core "k8s.io/api/core/v1"

	"caserver/internal/pki"
	"caserver/test/e2e/harness"
)

const requestsPath = "/apis/certificates.k8s.io/v1/certificatesigningrequests"

// A request is a CertificateSigningRequest as last seen, with its private key.
type request struct {
	certificates.CertificateSigningRequest
	key []byte
}

func (r *request) path() string { return requestsPath + "/" + r.Name }

func nodeSubject(node string) pkix.Name {
	return pkix.Name{CommonName: "system:node:" + node, Organization: []string{"system:nodes"}}
}

func (c *cluster) newRequest(signerName string, usage certificates.KeyUsage, template *x509.CertificateRequest) *request {
	c.t.Helper()
	key, err := pki.GenerateKey(pki.KeyTypeP256)
	harness.Check(c.t, err)
	r := &request{}
	r.GenerateName, r.Spec.SignerName = "csr-", signerName
	r.Spec.Usages = []certificates.KeyUsage{certificates.UsageDigitalSignature, usage}
	r.Spec.Request, err = pki.NewCSR(key, template)
	harness.Check(c.t, err)
	r.key, err = pki.EncodePrivateKey(key)
	harness.Check(c.t, err)
	return r
}

func (c *cluster) clientRequest(node string) *request {
	c.t.Helper()
	return c.newRequest(certificates.KubeAPIServerClientKubeletSignerName, certificates.UsageClientAuth, &x509.CertificateRequest{Subject: nodeSubject(node)})
}

func (c *cluster) servingRequest(node string, hosts ...string) *request {
	c.t.Helper()
	template := &x509.CertificateRequest{Subject: nodeSubject(node)}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return c.newRequest(certificates.KubeletServingSignerName, certificates.UsageServerAuth, template)
}

func (c *cluster) userRequest(name string, lifetime time.Duration, groups ...string) *request {
	c.t.Helper()
	r := c.newRequest(certificates.KubeAPIServerClientSignerName, certificates.UsageClientAuth, &x509.CertificateRequest{Subject: pkix.Name{CommonName: name, Organization: groups}})
	r.Spec.ExpirationSeconds = new(int32(lifetime.Seconds()))
	return r
}

func (c *cluster) submit(from *user, r *request) *request {
	c.t.Helper()
	harness.Check(c.t, from.call(c.t.Context(), "POST", requestsPath, r, r))
	return r
}

// decide is kubectl certificate approve or deny.
func (c *cluster) decide(by *user, r *request, decision certificates.RequestConditionType) error {
	patch := map[string]any{"status": map[string]any{"conditions": []map[string]any{{"type": decision, "status": "True"}}}}
	return by.call(c.t.Context(), "PATCH", r.path()+"/approval", patch, &struct{}{})
}

func (c *cluster) approve(r *request) *request {
	c.t.Helper()
	harness.Check(c.t, c.decide(c.admin, r, certificates.CertificateApproved))
	return r
}

func (c *cluster) refresh(r *request) {
	c.t.Helper()
	harness.Check(c.t, c.admin.call(c.t.Context(), "GET", r.path(), nil, r))
}

// settle waits for a certificate or a Failed condition, and returns the latter's reason and message.
func (c *cluster) settle(r *request) (failure string) {
	c.t.Helper()
	harness.Eventually(c.t, "an answer to "+r.Name, func() error {
		c.refresh(r)
		for _, condition := range r.Status.Conditions {
			if condition.Type == certificates.CertificateFailed {
				failure = condition.Reason + ": " + condition.Message
				return nil
			}
		}
		if len(r.Status.Certificate) == 0 {
			return fmt.Errorf("its conditions are %+v", r.Status.Conditions)
		}
		return nil
	})
	return failure
}

// issued waits for the request's certificate and verifies it against the bundle.
func (c *cluster) issued(r *request) *x509.Certificate {
	c.t.Helper()
	if failure := c.settle(r); failure != "" {
		c.t.Fatalf("%s failed: %s", r.Name, failure)
	}
	chain, err := pki.ParseCertificates(r.Status.Certificate)
	harness.Check(c.t, err)
	roots, err := pki.ParsePool(c.bundle())
	harness.Check(c.t, err)
	usage := x509.ExtKeyUsageClientAuth
	if r.Spec.SignerName == certificates.KubeletServingSignerName {
		usage = x509.ExtKeyUsageServerAuth
	}
	_, err = chain[0].Verify(x509.VerifyOptions{Roots: roots, KeyUsages: []x509.ExtKeyUsage{usage}})
	harness.Check(c.t, err)
	return chain[0]
}

// failed waits for a Failed condition with a text.
func (c *cluster) failed(r *request, want string) {
	c.t.Helper()
	harness.Check(c.t, contains(c.settle(r), want))
	if len(r.Status.Certificate) > 0 {
		c.t.Fatalf("%s failed and has a certificate", r.Name)
	}
}

// waits waits for an event with a text, which shows that kube-signer has judged the request and left it unsigned.
func (c *cluster) waits(r *request, want string) {
	c.t.Helper()
	harness.Eventually(c.t, "an event about "+r.Name, func() error {
		var events core.EventList
		harness.Check(c.t, c.admin.call(c.t.Context(), "GET", "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name="+r.Name, nil, &events))
		if c.refresh(r); len(r.Status.Certificate) > 0 {
			c.t.Fatalf("%s was signed", r.Name)
		}
		err := errors.New("there is none")
		for _, event := range events.Items {
			if err = contains(event.Reason+": "+event.Message, want); err == nil {
				break
			}
		}
		return err
	})
}

// join registers a worker and takes it through TLS bootstrapping. It returns the holder of its certificate.
func (c *cluster) join(name string, ips ...string) *user {
	c.t.Helper()
	c.register(name, ips...)
	r := c.submit(c.joiner, c.clientRequest(name))
	c.issued(r)
	return c.userWith(r.Status.Certificate, r.key)
}
