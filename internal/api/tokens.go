package api

import (
	"net/http"

	"caserver/internal/access"
	"caserver/openapi"
)

func (a *API) GetIdentity(w http.ResponseWriter, r *http.Request) {
	reply(a, w, r, toIdentity)(callerOf(r), nil)
}

func (a *API) ListTokens(w http.ResponseWriter, r *http.Request, params openapi.ListTokensParams) {
	reply(a, w, r, toTokenList)(a.Tokens.List(r.Context(), callerOf(r), params.Cluster, page(params.Limit, params.Cursor)))
}

func (a *API) CreateToken(w http.ResponseWriter, r *http.Request) {
	spec, ok := decode[openapi.TokenSpec](a, w, r)
	if !ok {
		return
	}
	roots, _, err := a.Trust(r.Context())
	if err != nil {
		a.fail(w, r, err)
		return
	}
	site := access.Site{URL: "https://" + r.Host}
	if len(roots) > 0 {
		site.Root = roots[0]
	}
	replyWith(a, w, r, http.StatusCreated, toNewToken)(a.Tokens.Create(r.Context(), callerOf(r), fromTokenSpec(spec), site))
}

func (a *API) DeleteToken(w http.ResponseWriter, r *http.Request, id string, params openapi.DeleteTokenParams) {
	answer := a.onlyWarnings(w, r)
	if params.Compromised || params.DryRun {
		answer = reply(a, w, r, toRevocation)
	}
	answer(a.Revocation.Token(r.Context(), callerOf(r), id, params.Compromised, params.DryRun))
}

func (a *API) RenewToken(w http.ResponseWriter, r *http.Request) {
	reply(a, w, r, toToken)(a.Tokens.Renew(r.Context(), callerOf(r)))
}
