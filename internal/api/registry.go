package api

import (
	"net/http"

	"caserver/internal/registry"
	"caserver/openapi"
)

func (a *API) ListClusters(w http.ResponseWriter, r *http.Request, params openapi.ListClustersParams) {
	reply(a, w, r, toClusterList)(a.Registry.Clusters(r.Context(), callerOf(r), page(params.Limit, params.Cursor)))
}

func (a *API) GetCluster(w http.ResponseWriter, r *http.Request, cluster string) {
	reply(a, w, r, toCluster)(a.Registry.Cluster(r.Context(), cluster))
}

func (a *API) PutCluster(w http.ResponseWriter, r *http.Request, cluster string) {
	if spec, ok := decode[openapi.ClusterSpec](a, w, r); ok {
		replyToPut(a, w, r, toCluster)(a.Registry.PutCluster(r.Context(), callerOf(r).Actor, cluster, FromClusterSpec(spec)))
	}
}

func (a *API) DeleteCluster(w http.ResponseWriter, r *http.Request, cluster string, params openapi.DeleteClusterParams) {
	a.noContent(w, r, a.Registry.DeleteCluster(r.Context(), callerOf(r).Actor, cluster, params.Confirm))
}

func (a *API) ImportCluster(w http.ResponseWriter, r *http.Request, cluster string) {
	if in, ok := decode[openapi.ClusterImport](a, w, r); ok {
		replyWith(a, w, r, http.StatusCreated, toImportResult)(a.Registry.ImportCluster(r.Context(), callerOf(r).Actor, cluster, fromClusterImport(in)))
	}
}

func (a *API) ImportNodes(w http.ResponseWriter, r *http.Request, cluster string) {
	if in, ok := decode[openapi.NodeImport](a, w, r); ok {
		reply(a, w, r, toImportResult)(a.Registry.ImportNodes(r.Context(), callerOf(r).Actor, cluster, each(in.Nodes, fromImportedNode)))
	}
}

func (a *API) PutAdmission(w http.ResponseWriter, r *http.Request, cluster string) {
	if change, ok := decode[openapi.AdmissionChange](a, w, r); ok {
		reply(a, w, r, toCluster)(a.Registry.PutAdmission(r.Context(), callerOf(r).Actor, cluster, fromAdmissionChange(change)))
	}
}

func (a *API) ListNodes(w http.ResponseWriter, r *http.Request, cluster string, params openapi.ListNodesParams) {
	reply(a, w, r, toNodeList)(a.Registry.Nodes(r.Context(), cluster, registry.NodeFilter{}, page(params.Limit, params.Cursor)))
}

func (a *API) GetNode(w http.ResponseWriter, r *http.Request, cluster, node string) {
	reply(a, w, r, toReportedNode)(a.Registry.Node(r.Context(), cluster, node))
}

func (a *API) PutNode(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if spec, ok := decode[openapi.NodeSpec](a, w, r); ok {
		replyToPut(a, w, r, toSavedNode)(a.Registry.PutNode(r.Context(), callerOf(r).Actor, cluster, node, FromNodeSpec(spec)))
	}
}

func (a *API) ReadmitNode(w http.ResponseWriter, r *http.Request, cluster, node string) {
	reply(a, w, r, toNode)(a.Registry.ReadmitNode(r.Context(), callerOf(r).Actor, cluster, node))
}

func (a *API) PutNodeAdmission(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if admission, ok := decode[openapi.NodeAdmission](a, w, r); ok {
		reply(a, w, r, toNode)(a.Registry.PutNodeAdmission(r.Context(), callerOf(r).Actor, cluster, node, fromNodeAdmission(admission)))
	}
}

func (a *API) GetAssignment(w http.ResponseWriter, r *http.Request, cluster, node string) {
	assignment, err := a.Registry.Assignment(r.Context(), cluster, node)
	if err != nil {
		a.fail(w, r, err)
		return
	}
	a.publish(w, r, jsonType)(marshal(toAssignment(assignment)), nil)
}

func (a *API) PostReport(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if report, ok := decode[openapi.Report](a, w, r); ok {
		a.noContent(w, r, a.Registry.Report(r.Context(), cluster, node, fromReport(report), report.Certificates))
	}
}

func (a *API) PostLease(w http.ResponseWriter, r *http.Request, cluster, node string) {
	if request, ok := decode[openapi.LeaseRequest](a, w, r); ok {
		reply(a, w, r, toLease)(a.Registry.Lease(r.Context(), callerOf(r).Actor, cluster, node, registry.LeaseRequest(request)))
	}
}

func (a *API) ListProfiles(w http.ResponseWriter, r *http.Request, cluster string) {
	reply(a, w, r, toProfileList)(a.Registry.Profiles(r.Context(), cluster))
}

func (a *API) GetProfile(w http.ResponseWriter, r *http.Request, cluster, profile string) {
	reply(a, w, r, toProfile)(a.Registry.Profile(r.Context(), cluster, profile))
}

func (a *API) PutProfile(w http.ResponseWriter, r *http.Request, cluster, profile string) {
	if spec, ok := decode[openapi.ProfileSpec](a, w, r); ok {
		replyToPut(a, w, r, toProfile)(a.Registry.PutProfile(r.Context(), callerOf(r).Actor, cluster, profile, FromProfileSpec(spec)))
	}
}

func (a *API) DeleteProfile(w http.ResponseWriter, r *http.Request, cluster, profile string) {
	a.noContent(w, r, a.Registry.DeleteProfile(r.Context(), callerOf(r).Actor, cluster, profile))
}
