package api

import (
	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/inventory"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/registry"
	"caserver/internal/revocation"
	"caserver/internal/rotation"
	"caserver/openapi"
)

// These functions turn what a request holds into what a use case takes. The use case checks it.

// each converts every item of a list. The result is never nil, so it is never written as null.
func each[T, Out any](items []T, convert func(T) Out) []Out {
	converted := make([]Out, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

// words converts a list from one type of word to another.
func words[Out, T ~string](list []T) []Out { return each(list, func(word T) Out { return Out(word) }) }

// wordsByKey is words for each list of a map.
func wordsByKey[Out, T ~string](lists map[string][]T) map[string][]Out {
	converted := make(map[string][]Out, len(lists))
	for key, list := range lists {
		converted[key] = words[Out](list)
	}
	return converted
}

func page(limit int, cursor string) ca.Page { return ca.Page{Limit: limit, Cursor: cursor} }

func fromSignRequest(in openapi.SignRequest) ca.SignRequest {
	request := ca.SignRequest{CSR: in.CSR, Node: in.Node, Holder: in.Holder, TTL: in.TTL}
	if k := in.Kubernetes; k != nil {
		request.Kubernetes = &ca.KubernetesRequester{UID: k.UID, Username: k.Username, CredentialID: k.CredentialID}
	}
	return request
}

// FromClusterSpec is also how the CLI tells whether two descriptions mean the same.
func FromClusterSpec(in openapi.ClusterSpec) policy.ClusterSpec {
	return policy.ClusterSpec{
		Kind: ca.ClusterKind(in.Kind), Endpoint: in.Endpoint, ServiceCIDRs: in.ServiceCIDRs, DNSDomain: in.DNSDomain,
		ExtraNames: in.ExtraNames, KeyType: pki.KeyType(in.KeyType),
	}
}

func fromAdmissionChange(in openapi.AdmissionChange) policy.AdmissionChange {
	return policy.AdmissionChange{
		NodeClient: ca.Approval(in.Nodeclient), SelfNodeClient: ca.Approval(in.Selfnodeclient), SelfNodeServer: ca.Approval(in.Selfnodeserver),
		SignUsers: in.SignUsers, JoinNames: in.JoinNames,
	}
}

func fromClusterImport(in openapi.ClusterImport) registry.ClusterImport {
	cas := map[string]registry.KeyPair{}
	for name, pair := range in.CAs {
		cas[name] = registry.KeyPair(pair)
	}
	return registry.ClusterImport{
		Cluster: FromClusterSpec(in.Cluster), CAs: cas, ServiceAccountKey: in.ServiceAccountKey,
		Nodes: each(in.Nodes, fromImportedNode), NodesComplete: in.NodesComplete,
	}
}

func fromImportedNode(in openapi.ImportedNode) registry.ImportedNode {
	return registry.ImportedNode{Name: in.Name, NodeSpec: policy.NodeSpec{Roles: in.Roles, DNSNames: in.DNSNames, IPs: in.IPs}, Certificates: in.Certificates}
}

// FromNodeSpec is also how the CLI tells whether two descriptions mean the same.
func FromNodeSpec(in openapi.NodeSpec) policy.NodeSpec {
	return policy.NodeSpec{Roles: in.Roles, DNSNames: in.DNSNames, IPs: in.IPs}
}

func fromNodeAdmission(in openapi.NodeAdmission) registry.NodeAdmission {
	return registry.NodeAdmission{AllowBootstrap: in.AllowBootstrap, Renewal: ca.Renewal(in.Renewal)}
}

// fromReport leaves out the certificates, whose serials are still text.
func fromReport(in openapi.Report) ca.Report {
	return ca.Report{
		Agent: in.Agent, Trusts: in.Trusts, SigningKeyID: in.SigningKeyID, Health: in.Health, Problems: in.Problems,
		Programs: each(in.Programs, func(p openapi.Program) ca.Program {
			return ca.Program{Name: p.Name, Healthy: p.Healthy, Prevents: p.Prevents, Restarts: wordsByKey[ca.Phase](p.Restarts), Warning: p.Warning}
		}),
	}
}

// FromProfileSpec is also how the CLI tells whether two descriptions mean the same.
func FromProfileSpec(in openapi.ProfileSpec) policy.ProfileSpec {
	return policy.ProfileSpec{
		CA: in.CA, Usages: words[pki.Usage](in.Usages), Roles: in.Roles, Allow: policy.AllowSpec(in.Allow), Wildcards: in.Wildcards,
		Approval: ca.Approval(in.Approval), TTL: in.TTL, MaxTTL: in.MaxTTL,
	}
}

func fromTokenSpec(in openapi.TokenSpec) access.TokenSpec {
	return access.TokenSpec{
		Role: ca.Role(in.Role), Cluster: in.Cluster, Node: in.Node, Description: in.Description, TTL: in.TTL,
		Profiles: in.Profiles, Roles: in.Roles, Names: in.Names, IPRanges: in.IPRanges, URL: in.URL,
	}
}

func fromCASpec(in openapi.CASpec) rotation.CASpec {
	return rotation.CASpec{KeyType: pki.KeyType(in.KeyType), TTL: in.TTL, Certificate: in.Certificate, Key: in.Key, External: in.External}
}

func fromRotationSpec(in openapi.RotationSpec) rotation.Spec {
	return rotation.Spec{
		Mode: ca.RotationMode(in.Mode), KeyType: pki.KeyType(in.KeyType), TTL: in.TTL, Certificate: in.Certificate, Key: in.Key,
		External: in.External, Manual: in.Manual, Compromised: in.Compromised, Acknowledge: in.Acknowledge,
	}
}

func fromClusterRotationSpec(in openapi.ClusterRotationSpec) rotation.ClusterSpec {
	return rotation.ClusterSpec{Except: in.Except, KeyType: pki.KeyType(in.KeyType), TTL: in.TTL, Compromised: in.Compromised, Acknowledge: in.Acknowledge}
}

func fromAdvance(in openapi.Advance) rotation.Advance {
	return rotation.Advance{Force: in.Force, From: ca.Phase(in.From)}
}

func fromSearch(in openapi.ListCertificatesParams) inventory.Search {
	return inventory.Search{
		Cluster: in.Cluster, CA: in.CA, Profile: in.Profile, Holder: in.Holder, Name: in.Name,
		State: ca.CertificateState(in.State), ExpiresWithin: in.ExpiresWithin,
	}
}

func fromAuditSearch(in openapi.ListAuditParams) inventory.AuditSearch {
	return inventory.AuditSearch{Cluster: in.Cluster, Actor: in.Actor, Action: in.Action, Since: in.Since, Until: in.Until}
}

func fromSelection(in openapi.RevokeSelection) revocation.Selection {
	return revocation.Selection{Certificate: in.Certificate, Cluster: in.Cluster, Holder: in.Holder, Key: in.Key, Profile: in.Profile}
}
