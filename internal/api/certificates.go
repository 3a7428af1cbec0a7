package api

import (
	"net/http"
	"strconv"

	"caserver/internal/problem"
	"caserver/internal/revocation"
	"caserver/openapi"
)

func (a *API) ListCertificates(w http.ResponseWriter, r *http.Request, params openapi.ListCertificatesParams) {
	a.ok(w, r)(a.Inventory.Certificates(r.Context(), callerOf(w), params))
}

func (a *API) GetCertificate(w http.ResponseWriter, r *http.Request, serial string) {
	a.ok(w, r)(a.Inventory.Certificate(r.Context(), callerOf(w), serial))
}

func (a *API) ListExpiry(w http.ResponseWriter, r *http.Request, params openapi.ListExpiryParams) {
	a.ok(w, r)(a.Inventory.Expiry(r.Context(), callerOf(w), params))
}

func (a *API) ListAudit(w http.ResponseWriter, r *http.Request, params openapi.ListAuditParams) {
	a.ok(w, r)(a.Inventory.Audit(r.Context(), callerOf(w), params))
}

func (a *API) RevokeCertificate(w http.ResponseWriter, r *http.Request, serial string) {
	if request, ok := decode[openapi.RevokeRequest](a, w, r); ok {
		a.ok(w, r)(a.Revocation.Certificate(r.Context(), callerOf(w), serial, request))
	}
}

func (a *API) Revoke(w http.ResponseWriter, r *http.Request) {
	if selection, ok := decode[openapi.RevokeSelection](a, w, r); ok {
		a.ok(w, r)(a.Revocation.Selection(r.Context(), callerOf(w), selection))
	}
}

func (a *API) RevokeNode(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if request, ok := decode[openapi.RevokeRequest](a, w, r); ok {
		a.ok(w, r)(a.Revocation.Node(r.Context(), callerOf(w).Actor, cluster, node, request))
	}
}

func (a *API) DeleteNode(w http.ResponseWriter, r *http.Request, cluster, node string) {
	a.noContent(w, r, a.Revocation.DeleteNode(r.Context(), callerOf(w).Actor, cluster, node))
}

func (a *API) GetCRL(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	a.sendList(w, r, cluster, ca, revocation.Combined, false)
}

func (a *API) GetCRLPEM(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	a.sendList(w, r, cluster, ca, revocation.Combined, true)
}

func (a *API) GetGenerationCRL(w http.ResponseWriter, r *http.Request, cluster, ca string, generation int) {
	a.sendGenerationList(w, r, cluster, ca, generation, false)
}

func (a *API) GetGenerationCRLPEM(w http.ResponseWriter, r *http.Request, cluster, ca string, generation int) {
	a.sendGenerationList(w, r, cluster, ca, generation, true)
}

func (a *API) sendGenerationList(w http.ResponseWriter, r *http.Request, cluster, ca string, generation int, asPEM bool) {
	if generation == revocation.Combined {
		a.fail(w, r, problem.New(problem.NotFound, "there is no generation %d; they are numbered from 1", generation))
		return
	}
	a.sendList(w, r, cluster, ca, generation, asPEM)
}

// sendList tags a list by its number, since hashing a large one would cost more than sending it.
func (a *API) sendList(w http.ResponseWriter, r *http.Request, cluster, ca string, generation int, asPEM bool) {
	switch list, err := a.Revocation.List(r.Context(), cluster, ca, generation); {
	case err != nil:
		a.fail(w, r, err)
	case asPEM:
		sendTagged(w, r, pemType, "pem-"+strconv.FormatInt(list.Number, 10), list.PEM())
	default:
		sendTagged(w, r, "application/pkix-crl", "der-"+strconv.FormatInt(list.Number, 10), list.DER)
	}
}
