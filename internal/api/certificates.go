package api

import (
	"net/http"
	"slices"
	"strconv"

	"caserver/internal/problem"
	"caserver/internal/revocation"
	"caserver/openapi"
)

func (a *API) ListCertificates(w http.ResponseWriter, r *http.Request, params openapi.ListCertificatesParams) {
	reply(a, w, r, toCertificateList)(a.Inventory.Certificates(r.Context(), callerOf(r), fromSearch(params), page(params.Limit, params.Cursor)))
}

func (a *API) GetCertificate(w http.ResponseWriter, r *http.Request, serial string) {
	reply(a, w, r, toCertificateWithPEM)(a.Inventory.Certificate(r.Context(), callerOf(r), serial))
}

func (a *API) ListExpiry(w http.ResponseWriter, r *http.Request, params openapi.ListExpiryParams) {
	reply(a, w, r, toExpiryList)(a.Inventory.Expiry(r.Context(), callerOf(r), params.Cluster, params.Within, page(params.Limit, params.Cursor)))
}

func (a *API) ListAudit(w http.ResponseWriter, r *http.Request, params openapi.ListAuditParams) {
	reply(a, w, r, toAuditList)(a.Inventory.Audit(r.Context(), callerOf(r), fromAuditSearch(params), page(params.Limit, params.Cursor)))
}

func (a *API) RevokeCertificate(w http.ResponseWriter, r *http.Request, serial string) {
	if request, ok := decode[openapi.RevokeRequest](a, w, r); ok {
		reply(a, w, r, toRevocation)(a.Revocation.Certificate(r.Context(), callerOf(r), serial, revocation.Options{Reason: request.Reason, DryRun: request.DryRun}))
	}
}

func (a *API) Revoke(w http.ResponseWriter, r *http.Request) {
	if selection, ok := decode[openapi.RevokeSelection](a, w, r); ok {
		reply(a, w, r, toRevocation)(a.Revocation.Selection(r.Context(), callerOf(r), fromSelection(selection), revocation.Options{Reason: selection.Reason, DryRun: selection.DryRun}))
	}
}

func (a *API) RevokeNode(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if request, ok := decode[openapi.RevokeRequest](a, w, r); ok {
		reply(a, w, r, toRevocation)(a.Revocation.Node(r.Context(), callerOf(r).Actor, cluster, node, revocation.Options{Reason: request.Reason, DryRun: request.DryRun}))
	}
}

func (a *API) DeleteNode(w http.ResponseWriter, r *http.Request, cluster, node string, params openapi.DeleteNodeParams) {
	a.onlyWarnings(w, r)(a.Revocation.DeleteNode(r.Context(), callerOf(r).Actor, cluster, node, params.Confirm))
}

// onlyWarnings answers with no content, and a revocation's warnings as headers.
func (a *API) onlyWarnings(w http.ResponseWriter, r *http.Request) func(*revocation.Result, error) {
	return func(result *revocation.Result, err error) {
		if err == nil {
			addWarnings(w, result.Warnings)
		}
		a.noContent(w, r, err)
	}
}

func (a *API) GetCRL(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	crl, err := a.Revocation.CRL(r.Context(), cluster, ca, revocation.Combined)
	a.sendCRLs(w, r, crlType, err, crl)
}

func (a *API) GetCRLPEM(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	crls, err := a.Revocation.CRLOfEachIssuer(r.Context(), cluster, ca)
	a.sendCRLs(w, r, pemType, err, crls...)
}

func (a *API) GetGenerationCRL(w http.ResponseWriter, r *http.Request, cluster, ca string, generation int) {
	a.sendGenerationCRL(w, r, crlType, cluster, ca, generation)
}

func (a *API) GetGenerationCRLPEM(w http.ResponseWriter, r *http.Request, cluster, ca string, generation int) {
	a.sendGenerationCRL(w, r, pemType, cluster, ca, generation)
}

func (a *API) sendGenerationCRL(w http.ResponseWriter, r *http.Request, contentType, cluster, ca string, generation int) {
	if generation == revocation.Combined {
		a.fail(w, r, problem.New(problem.NotFound, "there is no generation %d; they are numbered from 1", generation))
		return
	}
	crl, err := a.Revocation.CRL(r.Context(), cluster, ca, generation)
	a.sendCRLs(w, r, contentType, err, crl)
}

const crlType = "application/pkix-crl"

// sendCRLs tags them by their numbers, since hashing a large one would cost more than sending it. DER holds only one.
func (a *API) sendCRLs(w http.ResponseWriter, r *http.Request, contentType string, err error, crls ...*revocation.CRL) {
	if err != nil {
		a.fail(w, r, err)
		return
	}
	tag, body := "der", crls[0].DER
	if contentType == pemType {
		tag, body = "pem", crls[0].PEM()
		for _, crl := range crls[1:] {
			body = slices.Concat(body, crl.PEM())
		}
	}
	for _, crl := range crls {
		tag += "-" + strconv.FormatInt(crl.Number, 10)
	}
	sendTagged(w, r, contentType, tag, body)
}
