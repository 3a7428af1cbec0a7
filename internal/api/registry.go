package api

import (
	"net/http"

	"caserver/internal/store"
	"caserver/openapi"
)

func (a *API) ListClusters(w http.ResponseWriter, r *http.Request, params openapi.ListClustersParams) {
	a.ok(w, r)(a.Registry.Clusters(r.Context(), callerOf(w), params))
}

func (a *API) GetCluster(w http.ResponseWriter, r *http.Request, cluster string) {
	a.ok(w, r)(a.Registry.Cluster(r.Context(), cluster))
}

func (a *API) PutCluster(w http.ResponseWriter, r *http.Request, cluster string) {
	if spec, ok := decode[openapi.ClusterSpec](a, w, r); ok {
		a.put(w, r)(a.Registry.PutCluster(r.Context(), callerOf(w).Actor, cluster, spec))
	}
}

func (a *API) DeleteCluster(w http.ResponseWriter, r *http.Request, cluster string, params openapi.DeleteClusterParams) {
	a.noContent(w, r, a.Registry.DeleteCluster(r.Context(), callerOf(w).Actor, cluster, params.Confirm))
}

func (a *API) ImportCluster(w http.ResponseWriter, r *http.Request, cluster string) {
	if in, ok := decode[openapi.ClusterImport](a, w, r); ok {
		a.answer(w, r, http.StatusCreated)(a.Registry.ImportCluster(r.Context(), callerOf(w).Actor, cluster, in))
	}
}

func (a *API) ImportNodes(w http.ResponseWriter, r *http.Request, cluster string) {
	if in, ok := decode[openapi.NodeImport](a, w, r); ok {
		a.ok(w, r)(a.Registry.ImportNodes(r.Context(), callerOf(w).Actor, cluster, in))
	}
}

func (a *API) PutAdmission(w http.ResponseWriter, r *http.Request, cluster string) {
	if change, ok := decode[openapi.AdmissionChange](a, w, r); ok {
		a.ok(w, r)(a.Registry.PutAdmission(r.Context(), callerOf(w).Actor, cluster, change))
	}
}

func (a *API) ListNodes(w http.ResponseWriter, r *http.Request, cluster string, params openapi.ListNodesParams) {
	a.ok(w, r)(a.Registry.Nodes(r.Context(), cluster, params))
}

func (a *API) GetNode(w http.ResponseWriter, r *http.Request, cluster, node string) {
	a.ok(w, r)(a.Registry.Node(r.Context(), cluster, node))
}

func (a *API) PutNode(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if spec, ok := decode[openapi.NodeSpec](a, w, r); ok {
		a.put(w, r)(a.Registry.PutNode(r.Context(), callerOf(w).Actor, cluster, node, spec))
	}
}

func (a *API) ReadmitNode(w http.ResponseWriter, r *http.Request, cluster, node string) {
	a.ok(w, r)(a.Registry.ReadmitNode(r.Context(), callerOf(w).Actor, cluster, node))
}

func (a *API) PutNodeAdmission(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if admission, ok := decode[openapi.NodeAdmission](a, w, r); ok {
		a.ok(w, r)(a.Registry.PutNodeAdmission(r.Context(), callerOf(w).Actor, cluster, node, admission))
	}
}

func (a *API) GetAssignment(w http.ResponseWriter, r *http.Request, cluster, node string) {
	var assignment *openapi.Assignment
	err := a.confirming(w, r, func(by store.Remembered) (err error) {
		assignment, err = a.Registry.Assignment(r.Context(), by, cluster, node)
		return err
	})
	a.publish(w, r, jsonType)(marshal(assignment), err)
}

func (a *API) PostReport(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if report, ok := decode[openapi.Report](a, w, r); ok {
		a.noContent(w, r, a.confirming(w, r, func(by store.Remembered) error { return a.Registry.Report(r.Context(), by, cluster, node, report) }))
	}
}

func (a *API) PostLease(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if request, ok := decode[openapi.LeaseRequest](a, w, r); ok {
		a.ok(w, r)(a.Registry.Lease(r.Context(), callerOf(w).Actor, cluster, node, request))
	}
}

func (a *API) ListProfiles(w http.ResponseWriter, r *http.Request, cluster string) {
	a.ok(w, r)(a.Registry.Profiles(r.Context(), cluster))
}

func (a *API) GetProfile(w http.ResponseWriter, r *http.Request, cluster, profile string) {
	a.ok(w, r)(a.Registry.Profile(r.Context(), cluster, profile))
}

func (a *API) PutProfile(w http.ResponseWriter, r *http.Request, cluster, profile string) {
	if spec, ok := decode[openapi.ProfileSpec](a, w, r); ok {
		a.put(w, r)(a.Registry.PutProfile(r.Context(), callerOf(w).Actor, cluster, profile, spec))
	}
}

func (a *API) DeleteProfile(w http.ResponseWriter, r *http.Request, cluster, profile string) {
	a.noContent(w, r, a.Registry.DeleteProfile(r.Context(), callerOf(w).Actor, cluster, profile))
}
