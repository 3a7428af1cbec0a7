package api

import (
	"net/http"

	"caserver/openapi"
)

func (a *API) ListCAs(w http.ResponseWriter, r *http.Request, cluster string) {
	a.ok(w, r)(a.Rotation.CAs(r.Context(), cluster))
}

func (a *API) GetCA(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	a.ok(w, r)(a.Rotation.CA(r.Context(), cluster, ca))
}

func (a *API) PutCA(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if spec, ok := decode[openapi.CASpec](a, w, r); ok {
		a.put(w, r)(a.Rotation.PutCA(r.Context(), callerOf(w).Actor, cluster, ca, spec))
	}
}

func (a *API) CompleteCA(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if in, ok := decode[openapi.CACertificate](a, w, r); ok {
		a.ok(w, r)(a.Rotation.Complete(r.Context(), callerOf(w).Actor, cluster, ca, in))
	}
}

func (a *API) GetRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	a.ok(w, r)(a.Rotation.Status(r.Context(), cluster, ca))
}

func (a *API) StartRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if spec, ok := decode[openapi.RotationSpec](a, w, r); ok {
		a.answer(w, r, http.StatusCreated)(a.Rotation.Start(r.Context(), callerOf(w).Actor, cluster, ca, spec))
	}
}

func (a *API) PlanRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if spec, ok := decode[openapi.RotationSpec](a, w, r); ok {
		a.ok(w, r)(a.Rotation.Plan(r.Context(), callerOf(w).Actor, cluster, ca, spec))
	}
}

func (a *API) StartClusterRotation(w http.ResponseWriter, r *http.Request, cluster string) {
	if spec, ok := decode[openapi.ClusterRotationSpec](a, w, r); ok {
		a.answer(w, r, http.StatusCreated)(a.Rotation.StartCluster(r.Context(), callerOf(w).Actor, cluster, spec))
	}
}

func (a *API) PlanClusterRotation(w http.ResponseWriter, r *http.Request, cluster string) {
	if spec, ok := decode[openapi.ClusterRotationSpec](a, w, r); ok {
		a.ok(w, r)(a.Rotation.PlanCluster(r.Context(), callerOf(w).Actor, cluster, spec))
	}
}

func (a *API) AdvanceRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if request, ok := decode[openapi.Advance](a, w, r); ok {
		a.ok(w, r)(a.Rotation.Advance(r.Context(), callerOf(w).Actor, cluster, ca, request))
	}
}

func (a *API) AbortRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	a.ok(w, r)(a.Rotation.Abort(r.Context(), callerOf(w).Actor, cluster, ca))
}

func (a *API) RollBackRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	a.ok(w, r)(a.Rotation.RollBack(r.Context(), callerOf(w).Actor, cluster, ca))
}

func (a *API) GetBundle(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	a.publish(w, r, pemType)(a.Registry.Bundle(r.Context(), cluster, ca))
}

func (a *API) GetCACertificate(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	a.publish(w, r, pemType)(a.Registry.Chain(r.Context(), cluster, ca, false))
}

func (a *API) GetChain(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	a.publish(w, r, pemType)(a.Registry.Chain(r.Context(), cluster, ca, true))
}

func (a *API) GetServiceAccountPublicKeys(w http.ResponseWriter, r *http.Request, cluster string) {
	a.publish(w, r, pemType)(a.Registry.ServiceAccountPublicKeys(r.Context(), cluster))
}

func (a *API) GetJWKS(w http.ResponseWriter, r *http.Request, cluster string) {
	a.publish(w, r, "application/jwk-set+json")(a.Registry.JWKS(r.Context(), cluster))
}

func (a *API) GetServiceAccountKey(w http.ResponseWriter, r *http.Request, cluster string) {
	key, err := a.Registry.ServiceAccountKey(r.Context(), callerOf(w), cluster)
	if err != nil {
		a.fail(w, r, err)
		return
	}
	send(w, http.StatusOK, pemType, key)
}
