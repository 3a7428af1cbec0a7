package api

import (
	"net/http"

	"caserver/openapi"
)

func (a *API) ListCAs(w http.ResponseWriter, r *http.Request, cluster string) {
	reply(a, w, r, toCAList)(a.Rotation.CAs(r.Context(), cluster))
}

func (a *API) GetCA(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	reply(a, w, r, toCA)(a.Rotation.CA(r.Context(), cluster, ca))
}

func (a *API) PutCA(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if spec, ok := decode[openapi.CASpec](a, w, r); ok {
		replyToPut(a, w, r, toCA)(a.Rotation.PutCA(r.Context(), callerOf(r).Actor, cluster, ca, fromCASpec(spec)))
	}
}

func (a *API) CompleteCA(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if in, ok := decode[openapi.CACertificate](a, w, r); ok {
		reply(a, w, r, toCA)(a.Rotation.Complete(r.Context(), callerOf(r).Actor, cluster, ca, in.Certificate))
	}
}

func (a *API) GetRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	reply(a, w, r, toRotation)(a.Rotation.Status(r.Context(), cluster, ca))
}

func (a *API) StartRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if spec, ok := decode[openapi.RotationSpec](a, w, r); ok {
		replyWith(a, w, r, http.StatusCreated, toRotation)(a.Rotation.Start(r.Context(), callerOf(r).Actor, cluster, ca, fromRotationSpec(spec)))
	}
}

func (a *API) PlanRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if spec, ok := decode[openapi.RotationSpec](a, w, r); ok {
		reply(a, w, r, toRotationPlan)(a.Rotation.Plan(r.Context(), callerOf(r).Actor, cluster, ca, fromRotationSpec(spec)))
	}
}

func (a *API) StartClusterRotation(w http.ResponseWriter, r *http.Request, cluster string) {
	if spec, ok := decode[openapi.ClusterRotationSpec](a, w, r); ok {
		replyWith(a, w, r, http.StatusCreated, toRotationList)(a.Rotation.StartCluster(r.Context(), callerOf(r).Actor, cluster, fromClusterRotationSpec(spec)))
	}
}

func (a *API) PlanClusterRotation(w http.ResponseWriter, r *http.Request, cluster string) {
	if spec, ok := decode[openapi.ClusterRotationSpec](a, w, r); ok {
		reply(a, w, r, toRotationPlan)(a.Rotation.PlanCluster(r.Context(), callerOf(r).Actor, cluster, fromClusterRotationSpec(spec)))
	}
}

func (a *API) AdvanceRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	if request, ok := decode[openapi.Advance](a, w, r); ok {
		reply(a, w, r, toRotation)(a.Rotation.Advance(r.Context(), callerOf(r).Actor, cluster, ca, fromAdvance(request)))
	}
}

func (a *API) AbortRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	reply(a, w, r, toRotation)(a.Rotation.Abort(r.Context(), callerOf(r).Actor, cluster, ca))
}

func (a *API) RollBackRotation(w http.ResponseWriter, r *http.Request, cluster, ca string) {
	reply(a, w, r, toRotation)(a.Rotation.RollBack(r.Context(), callerOf(r).Actor, cluster, ca))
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
	key, err := a.Registry.ServiceAccountKey(r.Context(), callerOf(r), cluster)
	if err != nil {
		a.fail(w, r, err)
		return
	}
	send(w, http.StatusOK, pemType, key)
}
