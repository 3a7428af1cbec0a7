package api

import (
	"cmp"
	"net/http"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/issuance"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

func mentionsJSON(header string) bool { return strings.Contains(strings.ToLower(header), jsonType) }

// Sign never gives a PEM caller a 2xx that is not a certificate, since curl would save it as one.
func (a *API) Sign(w http.ResponseWriter, r *http.Request, cluster, profile string, params openapi.SignParams) {
	asJSON := mentionsJSON(r.Header.Get("Accept"))
	body, err := readSignRequest(w, r, params)
	if err == nil && body.DryRun && !asJSON {
		err = problem.New(problem.BadRequest, "a dry run has no certificate to send as PEM. Add the header Accept: application/json")
	}
	if err != nil {
		a.fail(w, r, err)
		return
	}
	credential, request := *callOf(r).credential, issuance.Request{Cluster: cluster, Profile: profile, SignRequest: fromSignRequest(body)}
	if body.DryRun {
		reply(a, w, r, toDryRun)(a.Issuance.Preview(r.Context(), credential, request))
		return
	}
	switch result, err := a.Issuance.Sign(r.Context(), credential, request); {
	case err != nil:
		a.fail(w, r, err)
	case result.Pending != nil && asJSON:
		send(w, http.StatusAccepted, jsonType, marshal(openapi.SignResult{Status: openapi.SignStatusPending, Request: new(toRequest(result.Pending))}))
	case result.Pending != nil:
		a.fail(w, r, problem.New(problem.ApprovalPending, "request %[1]s waits for approval: %[2]s. Send the same CSR again once an operator has run: caserver request approve %[1]s --cluster %[3]s",
			result.Pending.ID, result.Pending.Requested.Reason, cluster))
	case asJSON:
		send(w, http.StatusOK, jsonType, marshal(toIssued(result)))
	default:
		addWarnings(w, result.Warnings)
		send(w, http.StatusOK, pemType, append(pki.EncodeCertificates(result.Certificate.DER), pki.EncodeChain(result.Intermediates)...))
	}
}

func readSignRequest(w http.ResponseWriter, r *http.Request, params openapi.SignParams) (request openapi.SignRequest, err error) {
	body, err := readBody(w, r, maxBodyBytes)
	switch {
	case err != nil:
		return request, err
	case mentionsJSON(r.Header.Get("Content-Type")):
		if err := parseJSON(body, &request); err != nil {
			return request, err
		}
	// The CSR would be found inside it, and its other fields lost.
	case strings.HasPrefix(strings.TrimSpace(pki.Text(body[:min(len(body), 64)])), "{"):
		return request, problem.New(problem.BadRequest, "the body looks like JSON. Add the header Content-Type: application/json, or send the CSR on its own.")
	default:
		request.CSR = string(body)
	}
	for _, field := range []struct {
		name    string
		inBody  *string
		inQuery string
	}{{"node", &request.Node, params.Node}, {"holder", &request.Holder, params.Holder}, {"ttl", &request.TTL, params.TTL}} {
		if *field.inBody = cmp.Or(*field.inBody, field.inQuery); field.inQuery != "" && field.inQuery != *field.inBody {
			return request, problem.New(problem.BadRequest, "the query and the body give different values for %s; give it once", field.name)
		}
	}
	request.DryRun = request.DryRun || params.DryRun
	return request, nil
}

func (a *API) ListRequests(w http.ResponseWriter, r *http.Request, cluster string, params openapi.ListRequestsParams) {
	reply(a, w, r, toRequestList)(a.Issuance.Requests(r.Context(), cluster, ca.RequestState(params.State), page(params.Limit, params.Cursor)))
}

func (a *API) GetRequest(w http.ResponseWriter, r *http.Request, cluster, id string) {
	reply(a, w, r, toReview)(a.Issuance.Review(r.Context(), cluster, id))
}

func (a *API) ApproveRequest(w http.ResponseWriter, r *http.Request, cluster, id string) {
	reply(a, w, r, toRequest)(a.Issuance.Approve(r.Context(), callerOf(r), cluster, id))
}

func (a *API) DenyRequest(w http.ResponseWriter, r *http.Request, cluster, id string) {
	if denial, ok := decode[openapi.Denial](a, w, r); ok {
		reply(a, w, r, toRequest)(a.Issuance.Deny(r.Context(), callerOf(r), cluster, id, denial.Reason))
	}
}
