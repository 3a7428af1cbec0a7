package api

import (
	"net/http"

	"caserver/internal/access"
	"caserver/openapi"
)

func (a *API) GetIdentity(w http.ResponseWriter, r *http.Request) {
	a.ok(w, r)(callerOf(w).Describe(), nil)
}

func (a *API) ListTokens(w http.ResponseWriter, r *http.Request, params openapi.ListTokensParams) {
	a.ok(w, r)(a.Access.Tokens(r.Context(), callerOf(w), params))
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
	a.answer(w, r, http.StatusCreated)(a.Access.CreateToken(r.Context(), callerOf(w), spec, site))
}

func (a *API) DeleteToken(w http.ResponseWriter, r *http.Request, id string) {
	a.noContent(w, r, a.Access.DeleteToken(r.Context(), callerOf(w), id))
}

func (a *API) RenewToken(w http.ResponseWriter, r *http.Request) {
	a.ok(w, r)(a.Access.RenewToken(r.Context(), callerOf(w)))
}
