package api

import (
	"crypto/sha256"
	"crypto/x509"
	"net/http"
	"slices"

	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

const textType = "text/plain; charset=utf-8"

func (a *API) GetHealth(w http.ResponseWriter, _ *http.Request) {
	send(w, http.StatusOK, textType, []byte("ok\n"))
}

func (a *API) GetReadiness(w http.ResponseWriter, r *http.Request) {
	if err := a.Ready(r.Context()); err != nil {
		a.fail(w, r, err)
		return
	}
	a.GetHealth(w, r)
}

func (a *API) GetSpec(w http.ResponseWriter, r *http.Request) {
	a.publish(w, r, "application/yaml")(openapi.Spec, nil)
}

// GetTrust also finds a past root by its hash, since that still verifies the service through a cross-certificate.
func (a *API) GetTrust(w http.ResponseWriter, r *http.Request, params openapi.GetTrustParams) {
	roots, past, err := a.Trust(r.Context())
	if digest, _ := pki.ParseDigest(params.SHA256); params.SHA256 != "" {
		roots = slices.DeleteFunc(slices.Concat(roots, past), func(c *x509.Certificate) bool { return sha256.Sum256(c.Raw) != digest })
	}
	if err == nil && len(roots) == 0 {
		err = problem.New(problem.NotFound, "the service publishes no such root. Check the hash; a service with an operator's HTTPS certificate publishes only what --tls-trust-file holds.")
	}
	a.publish(w, r, pemType)(pki.EncodeChain(roots), err)
}
