package main

import (
	"crypto/x509"
	"fmt"

	"caserver/client"
	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/openapi"
)

// walkRoutes calls every route but the searches.
func (t *tour) walkRoutes() {
	ctx := t.lab.ctx
	t.time("health")(t.GetHealth(ctx))
	t.time("readiness")(t.GetReadiness(ctx))
	t.time("OpenAPI document")(t.GetSpec(ctx))
	t.time("trust.pem")(t.GetTrust(ctx, openapi.GetTrustParams{}))
	t.time("identity")(t.GetIdentity(ctx))
	t.time(scrapeStep)(t.GetMetrics(ctx))
	t.walkClusters()
	t.walkNodes()
	t.walkTokens()
	t.walkApprovals()
	t.walkRevocations()
	t.walkAuthorities()
	t.walkRotations()
}

// ownCAs makes the three CAs of a kubeadm cluster.
func ownCAs() map[string]openapi.KeyPair {
	pairs := map[string]openapi.KeyPair{}
	for _, name := range []string{ca.KubernetesCA, ca.EtcdCA, ca.FrontProxyCA} {
		ca := newAuthority(name, openapi.KeyTypeP256)
		pairs[name] = openapi.KeyPair{Certificate: string(ca.certificatePEM()), Key: string(ca.keyPEM())}
	}
	return pairs
}

func newImport() openapi.ClusterImport {
	return openapi.ClusterImport{
		Cluster: openapi.ClusterSpec{Endpoint: "k8s.example.com:6443"}, CAs: ownCAs(),
		ServiceAccountKey: string(must(pki.EncodePrivateKey(must(pki.GenerateKey(pki.KeyTypeP256))))),
	}
}

func (t *tour) walkClusters() {
	ctx, made, adopted := t.lab.ctx, "made-"+t.id, "adopted-"+t.id
	t.time("create a cluster, with its RSA service-account key")(t.PutCluster(ctx, made, openapi.ClusterSpec{Endpoint: "k8s.example.com:6443"}))
	t.time("list clusters")(t.ListClusters(ctx, openapi.ListClustersParams{}))
	t.time("get a cluster")(t.GetCluster(ctx, mainCluster))
	t.time("change a cluster")(t.PutCluster(ctx, mainCluster, openapi.ClusterSpec{Endpoint: "k8s.example.com:6443", ExtraNames: []string{t.id + ".example.com"}}))
	t.time("change its admission")(t.PutAdmission(ctx, mainCluster, openapi.AdmissionChange{JoinNames: &[]string{t.id + "-*"}}))
	adoption := newImport()
	t.time("import a cluster")(t.ImportCluster(ctx, adopted, adoption))
	var nodes openapi.NodeImport
	for i := range 100 {
		nodes.Nodes = append(nodes.Nodes, openapi.ImportedNode{Name: nodeName(adopted, i), Roles: []string{openapi.Worker}})
	}
	t.time("import 100 nodes")(t.ImportNodes(ctx, adopted, nodes))
	t.time("delete a cluster of 100 nodes")(nil, t.DeleteCluster(ctx, adopted, openapi.DeleteClusterParams{Confirm: adopted}))
	check(t.DeleteCluster(ctx, made, openapi.DeleteClusterParams{Confirm: made}))
}

func (t *tour) walkNodes() {
	ctx, name := t.lab.ctx, "node-"+t.id
	t.time("register a node")(t.PutNode(ctx, mainCluster, name, openapi.NodeSpec{Roles: []string{openapi.ControlPlane}}))
	t.time("get a node")(t.GetNode(ctx, mainCluster, name))
	t.time("list nodes")(t.ListNodes(ctx, mainCluster, openapi.ListNodesParams{}))
	t.time("change a node's admission")(t.PutNodeAdmission(ctx, mainCluster, name, openapi.NodeAdmission{Renewal: openapi.RenewalAuto, AllowBootstrap: true}))
	csr, key := newCSR("")
	t.time("dry run")(t.Sign(ctx, mainCluster, ca.NodeProfile, openapi.SignRequest{CSR: string(csr), Node: name, DryRun: true}))
	issued := timed[*openapi.SignResult](t, "sign")(t.Sign(ctx, mainCluster, ca.NodeProfile, openapi.SignRequest{CSR: string(csr), Node: name}))

	own := t.as(client.Config{Certificate: new(identity(issued, key))})
	defer own.Close()
	t.time("assignment, on a new connection")(own.GetAssignment(ctx, mainCluster, name))
	_, etag, err := own.PollAssignment(ctx, mainCluster, name, "")
	check(err)
	poll := t.time("assignment, unchanged")
	_, _, err = own.PollAssignment(ctx, mainCluster, name, etag)
	poll(nil, err)
	t.time("report")(nil, own.PostReport(ctx, mainCluster, name, openapi.Report{Agent: "bench", Certificates: map[string]string{ca.NodeProfile: issued.Serial}}))
	t.time("ask for a lease")(own.PostLease(ctx, mainCluster, name, openapi.LeaseRequest{Service: "apiserver"}))
	t.time("sa.key")(own.GetServiceAccountKey(ctx, mainCluster))
	t.time("revoke a node")(t.RevokeNode(ctx, mainCluster, name, openapi.RevokeRequest{}))
	t.time("readmit a node")(t.ReadmitNode(ctx, mainCluster, name))
	t.time("delete a node")(nil, t.DeleteNode(ctx, mainCluster, name, openapi.DeleteNodeParams{Confirm: name}))
}

func (t *tour) walkTokens() {
	ctx := t.lab.ctx
	token := timed[*openapi.Token](t, "create a token")(t.CreateToken(ctx, openapi.TokenSpec{Role: openapi.RoleKubeSigner, Cluster: mainCluster, TTL: "1h"}))
	signer := t.as(client.Config{Token: token.Token})
	defer signer.Close()
	t.time("renew a token, on a new connection")(signer.RenewToken(ctx))
	t.time("list tokens")(t.ListTokens(ctx, openapi.ListTokensParams{}))
	t.time("list a cluster's tokens")(t.ListTokens(ctx, openapi.ListTokensParams{Cluster: mainCluster}))
	t.time("revoke a token")(t.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{}))
}

// queueRequests makes two requests that wait for approval, under a new profile.
func (t *tour) queueRequests(profile string) (ids [2]string) {
	ctx, spec := t.lab.ctx, customSpec(customCA)
	spec.Approval = openapi.ApprovalManual
	t.time("create a profile")(t.PutProfile(ctx, mainCluster, profile, spec))
	asker := t.as(client.Config{Token: t.newToken(openapi.TokenSpec{Role: openapi.RoleSigner, Cluster: mainCluster, Profiles: []string{profile}})})
	defer asker.Close()
	must(asker.GetIdentity(ctx))
	for i := range ids {
		csr, _ := newCSR(hostName(i))
		ids[i] = timed[*openapi.SignResult](t, "queue a request")(asker.Sign(ctx, mainCluster, profile, openapi.SignRequest{CSR: string(csr)})).Request.ID
	}
	return ids
}

func (t *tour) walkApprovals() {
	ctx, profile := t.lab.ctx, "manual-"+t.id
	ids := t.queueRequests(profile)
	t.time("list profiles")(t.ListProfiles(ctx, mainCluster))
	t.time("get a profile")(t.GetProfile(ctx, mainCluster, profile))
	t.time("list requests")(t.ListRequests(ctx, mainCluster, openapi.ListRequestsParams{}))
	t.time("get a request")(t.GetRequest(ctx, mainCluster, ids[0]))
	t.time("approve")(t.ApproveRequest(ctx, mainCluster, ids[0]))
	t.time("deny")(t.DenyRequest(ctx, mainCluster, ids[1], openapi.Denial{Reason: "not known"}))
	t.time("delete a profile")(nil, t.DeleteProfile(ctx, mainCluster, profile))
}

// walkRevocations uses the CA with the long CRL.
func (t *tour) walkRevocations() {
	ctx, host := t.lab.ctx, t.id+"."+customDomain
	for range 20 {
		serial := t.issue(customProfile, "", host).Serial
		t.time("get a certificate")(t.GetCertificate(ctx, serial))
		t.time(revokeStep)(t.RevokeCertificate(ctx, serial, openapi.RevokeRequest{Reason: "superseded"}))
	}
	t.issue(customProfile, "", host)
	t.time("revoke by holder")(t.Revoke(ctx, openapi.RevokeSelection{Cluster: mainCluster, Holder: host}))
	last := t.issue(customProfile, "", host)
	t.time("revoke a compromised key")(t.Revoke(ctx, openapi.RevokeSelection{Certificate: last.Certificate, Reason: "keyCompromise"}))

	der := timed[[]byte](t, rebuildStep)(t.GetCRL(ctx, mainCluster, customCA))
	t.time(unchangedStep)(t.GetCRL(ctx, mainCluster, customCA))
	t.time("CRL as PEM")(t.GetCRLPEM(ctx, mainCluster, customCA))
	t.time("a generation's CRL, rebuilt")(t.GetGenerationCRL(ctx, mainCluster, customCA, 1))
	t.time("a generation's CRL as PEM")(t.GetGenerationCRLPEM(ctx, mainCluster, customCA, 1))
	listed := len(must(x509.ParseRevocationList(der)).RevokedCertificateEntries)
	if revoked := query[int](t.lab, t.db, "SELECT count(*) FROM revocations WHERE ca = $1", customCA); listed != revoked {
		fail("the CRL has %d of %d revoked certificates", listed, revoked)
	}
}

// signCA stands for an outside root.
func signCA(csr string) string {
	root, request := newAuthority("root", openapi.KeyTypeP256), must(pki.ParseCSR([]byte(csr)))
	template := *root.certificate
	template.SerialNumber, template.SubjectKeyId, template.PublicKey = nil, nil, nil
	template.RawSubject = must(x509.ParseCertificateRequest(request.DER)).RawSubject
	return string(pki.EncodeCertificates(root.sign(&template, request.PublicKey).Raw, root.certificate.Raw))
}

func (t *tour) walkAuthorities() {
	ctx, name := t.lab.ctx, "outside-"+t.id
	t.time("list CAs, with their trust states")(t.ListCAs(ctx, mainCluster))
	t.time("get a CA")(t.GetCA(ctx, mainCluster, ca.KubernetesCA))
	t.time("get the service's own CA")(t.GetCA(ctx, ca.SystemCluster, ca.ServingCA))
	t.time("bundle")(t.GetBundle(ctx, mainCluster, ca.KubernetesCA))
	t.time("CA certificate")(t.GetCACertificate(ctx, mainCluster, ca.KubernetesCA))
	t.time("chain")(t.GetChain(ctx, mainCluster, ca.KubernetesCA))
	t.time("sa.pub")(t.GetServiceAccountPublicKeys(ctx, mainCluster))
	t.time("jwks.json")(t.GetJWKS(ctx, mainCluster))

	// A CA cannot be deleted, so this one gets a cluster that can.
	must(t.PutCluster(ctx, name, openapi.ClusterSpec{Kind: openapi.ClusterKindGeneric}))
	ca := timed[*openapi.CA](t, "create a CA")(t.PutCA(ctx, name, name, openapi.CASpec{External: true}))
	chain := signCA(ca.Generations[0].CSR)
	t.time("complete a CA")(t.CompleteCA(ctx, name, name, openapi.CACertificate{Certificate: chain}))
	check(t.DeleteCluster(ctx, name, openapi.DeleteClusterParams{Confirm: name}))
}

// walkRotations forces its steps, since the seeded nodes never answer, and ends on the generation that it began with.
func (t *tour) walkRotations() {
	ctx, ca, force := t.lab.ctx, ca.KubernetesCA, openapi.Advance{Force: true}
	t.time("plan a rotation")(t.PlanRotation(ctx, mainCluster, ca, openapi.RotationSpec{}))
	t.time("plan a cluster's rotation")(t.PlanClusterRotation(ctx, mainCluster, openapi.ClusterRotationSpec{}))
	t.time("start a rotation")(t.StartRotation(ctx, mainCluster, ca, openapi.RotationSpec{Manual: true}))
	t.time("rotation status")(t.GetRotation(ctx, mainCluster, ca))
	t.time("abort a rotation")(t.AbortRotation(ctx, mainCluster, ca))
	must(t.StartRotation(ctx, mainCluster, ca, openapi.RotationSpec{Manual: true}))
	t.time("advance a rotation")(t.AdvanceRotation(ctx, mainCluster, ca, force))
	t.time("roll a rotation back")(t.RollBackRotation(ctx, mainCluster, ca))
	wave := openapi.LeaseRequest{Service: "kubelet"}
	worker := must(t.ListNodes(ctx, mainCluster, openapi.ListNodesParams{Limit: 10})).Items[9].Name
	t.time("open a wave of kubelets")(t.PostLease(ctx, mainCluster, worker, wave))
	wave.Release = true
	must(t.PostLease(ctx, mainCluster, worker, wave))
	t.finishRotation(ca)
}

func (t *tour) finishRotation(ca string) {
	t.lab.await("the end of a rotation", func() error {
		// The service may take the last step first.
		t.AdvanceRotation(t.lab.ctx, mainCluster, ca, openapi.Advance{Force: true})
		if status := must(t.GetRotation(t.lab.ctx, mainCluster, ca)); status.Phase != openapi.PhaseDone {
			return fmt.Errorf("it is in phase %s", status.Phase)
		}
		return nil
	})
}
