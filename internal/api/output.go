package api

import (
	"encoding/hex"
	"strconv"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/duration"
	"caserver/internal/inventory"
	"caserver/internal/issuance"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/registry"
	"caserver/internal/revocation"
	"caserver/internal/rotation"
	"caserver/openapi"
)

// These functions turn what a use case returns into what a reply holds.

func toIssued(result *issuance.Result) openapi.SignResult {
	c := result.Certificate
	return openapi.SignResult{
		Status: openapi.SignStatusIssued, Certificate: string(pki.EncodeCertificates(c.DER)), Chain: string(pki.EncodeChain(result.Intermediates)),
		Serial: c.Serial.String(), NotAfter: c.NotAfter, RenewAfter: pki.RenewAfter(c.NotBefore, c.NotAfter), Warnings: result.Warnings,
	}
}

func toDryRun(preview *issuance.Preview) openapi.SignResult {
	return openapi.SignResult{Status: openapi.SignStatusDryRun, Plan: toPlan(preview), Warnings: preview.Plan.Warnings()}
}

func toPlan(preview *issuance.Preview) *openapi.Plan {
	profile := preview.Plan.Profile()
	subject, names := preview.Plan.Identity()
	plan := &openapi.Plan{
		CA: profile.CA, Holder: preview.Plan.Holder(), Subject: openapi.Subject(subject), Usages: words[openapi.Usage](profile.Usages),
		DNSNames: names.DNS, IPs: pki.Texts(names.IPs), URIs: names.URIs, Waits: preview.ApprovalReason,
	}
	plan.NotBefore, plan.NotAfter = preview.Plan.Validity()
	return plan
}

func toRequest(q *ca.Request) openapi.Request {
	out := openapi.Request{
		ID: q.ID, State: openapi.RequestState(q.State), Profile: q.Profile, Holder: q.Holder, Class: openapi.Class(q.Requested.Class),
		Requester: q.Actor, OnBehalfOf: q.OnBehalfOf, Source: q.Requested.Source, Reason: q.Requested.Reason, KeySHA256: hex.EncodeToString(q.KeyHash),
		CreatedAt: q.CreatedAt, ExpiresAt: q.ExpiresAt, DecidedBy: q.DecidedBy, Denial: q.Denial, Serial: q.Serial.String(),
	}
	if n := q.Requested.NewNode; n != nil {
		out.NewNode = &openapi.NodeSpec{Roles: n.Roles, DNSNames: n.DNSNames, IPs: pki.Texts(n.IPs)}
	}
	return out
}

func toReview(review issuance.Review) openapi.Request {
	out := toRequest(review.Request)
	if review.Preview != nil {
		out.Plan = toPlan(review.Preview)
	}
	if review.Refusal != nil {
		out.Refusal = review.Refusal.Error()
	}
	return out
}

func toRequestList(list ca.List[*ca.Request]) openapi.RequestList {
	return openapi.RequestList{Items: each(list.Items, toRequest), NextCursor: list.NextCursor}
}

func toCluster(c *ca.Cluster) openapi.Cluster {
	a := c.Admission
	return openapi.Cluster{
		Name: c.Name, Kind: openapi.ClusterKind(c.Kind), Endpoint: c.Endpoint, ServiceCIDRs: pki.Texts(c.ServiceCIDRs), DNSDomain: c.DNSDomain,
		ExtraNames: c.ExtraNames, KeyType: openapi.KeyType(c.KeyType), APIServerNames: policy.APIServerNames(c),
		CAs: each(c.CAs, func(authority *ca.CA) string { return authority.Name }), NodesUnconfirmed: c.NodesUnconfirmed, CreatedAt: c.CreatedAt,
		Admission: openapi.Admission{
			JoinNames: a.JoinNames, SignUsers: a.SignUsers, Nodeclient: openapi.Approval(a.NodeClient),
			Selfnodeclient: openapi.Approval(a.SelfNodeClient), Selfnodeserver: openapi.Approval(a.SelfNodeServer),
		},
	}
}

func toClusterList(list ca.List[*ca.Cluster]) openapi.ClusterList {
	return openapi.ClusterList{Items: each(list.Items, toCluster), NextCursor: list.NextCursor}
}

func toImportResult(result *registry.ImportResult) openapi.ImportResult {
	return openapi.ImportResult{Cluster: toCluster(result.Cluster), Nodes: result.Nodes, Certificates: result.Certificates, Warnings: result.Warnings}
}

func toNode(n *ca.Node) openapi.Node {
	return openapi.Node{
		Name: n.Name, Roles: words[string](n.Roles), DNSNames: n.DNSNames, ShortNames: n.ShortNames, IPs: pki.Texts(n.IPs),
		Renewal: openapi.Renewal(n.Renewal), CutOff: n.Revoked, Imported: n.Imported, CreatedAt: n.CreatedAt,
	}
}

func toSavedNode(saved registry.SavedNode) openapi.Node {
	out := toNode(saved.Node)
	out.CertificatesRevoked, out.Warnings = revokedSerials(&saved.Lost), saved.Lost.Warnings
	return out
}

func toReportedNode(n ca.ReportedNode) openapi.Node {
	out := toNode(n.Node)
	if r := n.Report; r != nil {
		out.ReportedAt, out.Report = n.ReportedAt, &openapi.Report{
			Agent: r.Agent, Trusts: r.Trusts, Certificates: map[string]string{}, SigningKeyID: r.SigningKeyID, Health: r.Health, Problems: r.Problems,
			Programs: each(r.Programs, func(p ca.Program) openapi.Program {
				return openapi.Program{Name: p.Name, Healthy: p.Healthy, Prevents: p.Prevents, Restarts: wordsByKey[openapi.Phase](p.Restarts), Warning: p.Warning}
			}),
		}
		for profile, serial := range r.Certificates {
			out.Report.Certificates[profile] = serial.String()
		}
	}
	return out
}

func toNodeList(list ca.List[ca.ReportedNode]) openapi.NodeList {
	return openapi.NodeList{Items: each(list.Items, toReportedNode), NextCursor: list.NextCursor}
}

func toAssignment(a *registry.Assignment) openapi.Assignment {
	out := openapi.Assignment{
		Cluster: a.Cluster.Name, Endpoint: a.Cluster.Endpoint, Node: a.Node.Name, Roles: words[string](a.Node.Roles), IPs: pki.Texts(a.Node.IPs),
		Revoked: pki.Texts(a.Revoked), HealthWanted: a.HealthWanted, PollSeconds: a.PollSeconds,
		Profiles: each(a.Profiles, func(p registry.AssignedProfile) openapi.AssignedProfile {
			return openapi.AssignedProfile{
				Name: p.Name, CA: p.CA, Usages: words[openapi.Usage](p.Usages), Subject: openapi.Subject(p.Subject),
				DNSNames: p.SANs.DNS, IPs: pki.Texts(p.SANs.IPs), TTL: duration.Format(p.TTL), TokenOnly: p.TokenOnly,
			}
		}),
		CAs: each(a.CAs, func(c registry.AssignedCA) openapi.AssignedCA {
			return openapi.AssignedCA{Name: c.Name, Bundle: string(c.Bundle()), CRLVersion: strconv.FormatInt(c.CRLVersion, 10), Rotating: c.Rotation.Running()}
		}),
		Peers: each(a.Peers, func(n *ca.Node) openapi.Peer {
			return openapi.Peer{Name: n.Name, Roles: n.Roles, IPs: pki.Texts(n.IPs)}
		}),
	}
	if keys := a.ServiceAccount; keys != nil {
		out.ServiceAccount = &openapi.AssignedKeys{PublicKeys: string(keys.Bundle()), SigningKeyID: keys.Trusted()[0].Fingerprint()}
	}
	if a.Trust != nil {
		out.Trust = string(a.Trust.Bundle())
	}
	return out
}

func toLease(lease *registry.Lease) openapi.Lease { return openapi.Lease(*lease) }

func toProfile(p *ca.Profile) openapi.Profile {
	out := openapi.Profile{
		Name: p.Name, BuiltIn: p.BuiltIn, CA: p.CA, Usages: words[openapi.Usage](p.Usages), Approval: openapi.Approval(p.Approval),
		Roles: p.Roles, Wildcards: p.Wildcards, TTL: duration.Format(p.TTL), MaxTTL: duration.Format(p.MaxTTL),
		Allow: openapi.Allow{Organizations: p.Allow.Organizations},
	}
	if p.ForNodes() {
		out.Subject = openapi.Subject(policy.SubjectFor(p, &ca.Node{Name: "NODE"}))
	} else if p.Name != ca.UserProfile {
		out.Allow.CommonNames, out.Allow.DNSNames, out.Allow.URIs = p.Allow.CommonNames, p.Allow.DNSNames, p.Allow.URIs
		out.Allow.IPRanges = pki.Texts(p.Allow.IPRanges)
	}
	return out
}

func toProfileList(profiles []*ca.Profile) openapi.ProfileList {
	return openapi.ProfileList{Items: each(profiles, toProfile)}
}

func toIdentity(c *access.Caller) openapi.Identity {
	return openapi.Identity{Actor: c.Name, Role: openapi.Role(c.Role), Cluster: c.Cluster, Node: c.Node, ExpiresAt: c.ExpiresAt}
}

func toToken(t *ca.Token) openapi.Token {
	return openapi.Token{
		ID: t.ID, Role: openapi.Role(t.Role), Cluster: t.Cluster, Node: t.Node, Description: t.Scope.Description, Profiles: t.Scope.Profiles,
		Roles: t.Scope.Roles, Names: t.Scope.Names, IPRanges: pki.Texts(t.Scope.Ranges),
		CreatedAt: t.CreatedAt, CreatedBy: t.CreatedBy, ExpiresAt: t.ExpiresAt,
	}
}

func toNewToken(t *access.NewToken) openapi.Token {
	out := toToken(t.Token)
	out.Token, out.Snippet, out.TrustSHA256 = t.Secret, t.Snippet, t.TrustSHA256
	return out
}

func toTokenList(list ca.List[*ca.Token]) openapi.TokenList {
	return openapi.TokenList{Items: each(list.Items, toToken), NextCursor: list.NextCursor}
}

func toCertificate(c inventory.Record) openapi.Certificate {
	out := openapi.Certificate{
		Serial: c.Serial.String(), Cluster: c.Cluster, CA: c.CA, Generation: c.Generation, Profile: c.Profile, Holder: c.Holder,
		State: openapi.CertificateState(c.State), KeySHA256: c.KeyHash.String(), NotBefore: c.NotBefore, NotAfter: c.NotAfter, IssuedAt: c.IssuedAt,
		Requester: c.By.Name, Parent: c.Parent.String(), OnBehalfOf: c.OnBehalfOf, Source: c.By.Source, Class: openapi.Class(c.Class), Imported: c.Imported, RevokedAt: c.RevokedAt,
		Subject: c.Subject, DNSNames: c.SANs.DNS, IPs: pki.Texts(c.SANs.IPs), URIs: c.SANs.URIs,
	}
	if !c.RevokedAt.IsZero() {
		out.RevocationReason = c.Reason.String()
	}
	return out
}

func toCertificateWithPEM(c *inventory.Record) openapi.Certificate {
	out := toCertificate(*c)
	out.Certificate, out.Chain = string(pki.EncodeCertificates(c.DER)), string(pki.EncodeChain(c.Chain))
	return out
}

func toCertificateList(list ca.List[inventory.Record]) openapi.CertificateList {
	return openapi.CertificateList{Items: each(list.Items, toCertificate), NextCursor: list.NextCursor}
}

func toExpiryList(list inventory.Expiries) openapi.ExpiryList {
	return openapi.ExpiryList{
		NextCursor: list.NextCursor,
		Items: each(list.Items, func(e ca.Expiry) openapi.Expiry {
			return openapi.Expiry{
				Cluster: e.Cluster, Profile: e.Profile, Holder: e.Holder, Serial: e.Serial.String(),
				NotBefore: e.NotBefore, NotAfter: e.NotAfter, NotInstalled: e.NotInstalled,
			}
		}),
		CAs: each(list.CAs, func(g *ca.Generation) openapi.CAExpiry {
			return openapi.CAExpiry{Cluster: g.Cluster, CA: g.CA, NotAfter: g.NotAfter()}
		}),
	}
}

func toAuditList(list ca.List[ca.AuditEvent]) openapi.AuditList {
	return openapi.AuditList{NextCursor: list.NextCursor, Items: each(list.Items, func(e ca.AuditEvent) openapi.AuditEvent {
		return openapi.AuditEvent{Time: e.Time, Cluster: e.Cluster, Actor: e.Actor, Source: e.Source, Action: e.Action, Target: e.Target, Detail: e.Detail}
	})}
}

// maxDescribed bounds the certificates that a revocation's answer says more about than their serials.
const maxDescribed = 1000

func revokedSerials(result *revocation.Result) []string {
	return each(result.Revoked, func(r revocation.Revoked) string { return r.Serial.String() })
}

func toRevocation(result *revocation.Result) openapi.Revocation {
	return openapi.Revocation{
		Revoked: revokedSerials(result), AlreadyRevoked: result.AlreadyRevoked, TokensRevoked: len(result.TokenIDs), Tokens: result.TokenIDs,
		Warnings: result.Warnings, DryRun: result.DryRun,
		Certificates: each(result.Revoked[:min(len(result.Revoked), maxDescribed)], func(r revocation.Revoked) openapi.RevokedCertificate {
			return openapi.RevokedCertificate{Serial: r.Serial.String(), Cluster: r.Cluster, Profile: r.Profile, Holder: r.Holder}
		}),
	}
}

func toCA(status *rotation.CAStatus) openapi.CA {
	return openapi.CA{Name: status.Name, Generations: each(status.Generations, toGeneration)}
}

func toGeneration(g rotation.GenerationStatus) openapi.Generation {
	out := openapi.Generation{
		Number: g.Number, State: openapi.GenerationState(g.State), TrustState: openapi.TrustState(g.TrustState), KeyType: g.KeyType(),
		Fingerprint: g.Fingerprint(), Compromised: g.Compromised, CreatedAt: g.CreatedAt, NotAfter: g.NotAfter(),
	}
	if len(g.Chain) > 0 {
		out.Subject, out.Issuer, out.NotBefore = g.Chain[0].Subject.String(), g.Chain[0].Issuer.String(), g.Chain[0].NotBefore
	}
	if g.State == ca.GenerationPending {
		out.CSR = string(pki.Encode("CERTIFICATE REQUEST", g.CSR))
	}
	return out
}

func toCAList(list []*rotation.CAStatus) openapi.CAList {
	return openapi.CAList{Items: each(list, toCA)}
}

func toBlocker(b rotation.Blocker) openapi.Blocker { return openapi.Blocker(b) }

func toRotation(s *rotation.Status) openapi.Rotation {
	out := openapi.Rotation{
		CA: s.CA, Mode: openapi.RotationMode(s.Mode), Phase: openapi.Phase(s.Phase), From: s.From, To: s.To,
		Manual: s.WaitsForRequest, Compromised: s.Compromised, RolledBack: s.RolledBack,
		Nodes: s.Nodes, NodesDone: s.NodesDone, Blocked: s.Blocked, Blockers: each(s.Blockers, toBlocker), Next: s.Next, Warnings: s.Warnings,
		StartedAt: s.StartedAt, PhaseSince: s.PhaseSince,
	}
	if s.CSR != nil {
		out.CSR = string(pki.Encode("CERTIFICATE REQUEST", s.CSR))
	}
	return out
}

func toRotationList(list []*rotation.Status) openapi.RotationList {
	return openapi.RotationList{Items: each(list, toRotation)}
}

func toRotationPlan(plan *rotation.Plan) openapi.RotationPlan {
	return openapi.RotationPlan{
		CAs: plan.CAs, Warnings: words[string](plan.Warnings),
		Blocked: plan.Blocked, Blockers: each(plan.Blockers, toBlocker), CutOffCount: plan.CutOffCount, CutOff: each(plan.CutOff, toBlocker),
		Restarts: each(plan.Restarts, func(r rotation.Restart) openapi.Restart { return openapi.Restart(r) }),
		Refusals: each(plan.Refusals, func(p problem.Problem) openapi.Refusal {
			return openapi.Refusal{Code: string(p.Code), Detail: p.Detail}
		}),
	}
}
