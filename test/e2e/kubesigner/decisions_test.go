//go:build e2e

package kubesigner

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	certificates "k8s.io/api/certificates/v1"

	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func servingOwnNames(c *cluster) {
	node := c.join("serves", "192.0.2.21")
	leaf := c.issued(c.submit(node, c.servingRequest("serves", "serves", "192.0.2.21")))
	if names := fmt.Sprint(leaf.DNSNames, leaf.IPAddresses); names != "[serves] [192.0.2.21]" {
		c.t.Errorf("the certificate is for %s", names)
	}

	records := c.inventory("kubelet-serving", "serves")
	if len(records) != 1 || records[0].OnBehalfOf != "system:node:serves" {
		c.t.Fatalf("the inventory has %+v", records)
	}
	audit, err := c.server.Client.ListAudit(c.t.Context(), openapi.ListAuditParams{Cluster: c.Name, Action: "certificate.issue"})
	harness.Check(c.t, err)
	i := slices.IndexFunc(audit.Items, func(event openapi.AuditEvent) bool { return contains(fmt.Sprint(event), records[0].Serial) == nil })
	if i < 0 {
		c.t.Fatalf("the audit trail lacks %s", records[0].Serial)
	}
	harness.Check(c.t, contains(fmt.Sprint(audit.Items[i]), "system:node:serves"))
	harness.Eventually(c.t, "the expiry metric", func() error {
		metrics, err := c.server.Client.GetMetrics(c.t.Context())
		harness.Check(c.t, err)
		return contains(string(metrics), `caserver_certificate_expiry_timestamp_seconds{cluster="prod",holder="serves",profile="kubelet-serving"}`)
	})
}

func servingForeignNames(c *cluster) {
	node := c.join("greedy", "192.0.2.22")
	c.register("neighbour", "192.0.2.23")
	for want, r := range map[string]*request{
		"192.0.2.23":             c.servingRequest("greedy", "greedy", "192.0.2.23"),
		"kubernetes.default.svc": c.servingRequest("greedy", "greedy", "kubernetes.default.svc"),
		"10.96.0.1":              c.servingRequest("greedy", "10.96.0.1"),
	} {
		if c.waits(c.submit(node, r), want); len(r.Status.Conditions) > 0 {
			c.t.Errorf("a request for %s has conditions %+v", want, r.Status.Conditions)
		}
		// An administrator's approval in Kubernetes does not overrule the registry.
		c.failed(c.approve(r), want)
	}
	c.waits(c.submit(c.joiner, c.servingRequest("neighbour", "neighbour")), "RequesterNotAllowed")
	if records := slices.Concat(c.inventory("kubelet-serving", "greedy"), c.inventory("kubelet-serving", "neighbour")); len(records) > 0 {
		c.t.Errorf("the inventory has %+v", records)
	}

	moved := c.submit(node, c.servingRequest("greedy", "greedy", "192.0.2.24"))
	c.waits(moved, "192.0.2.24")
	c.register("greedy", "192.0.2.24")
	c.issued(moved)
}

func unapprovedRequests(c *cluster) {
	// Tokens of this group may ask, and the controller manager does not approve what they ask for.
	c.cp1.Apply(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: manual},
roleRef: {kind: ClusterRole, name: "system:node-bootstrapper"}, subjects: [{kind: Group, name: "system:bootstrappers:manual"}]}`)
	token := c.bootstrapUser("manual.0123456789abcdef", "system:bootstrappers:manual")
	c.register("patient")
	unapproved, denied := c.submit(token, c.clientRequest("patient")), c.submit(token, c.clientRequest("patient"))
	harness.Check(c.t, c.decide(c.admin, denied, certificates.CertificateDenied))

	// The watch is in order, so kube-signer has seen both by the time that it signs a later request.
	c.join("later")
	for _, r := range []*request{unapproved, denied} {
		if c.refresh(r); len(r.Status.Certificate) > 0 {
			c.t.Errorf("signed with conditions %+v", r.Status.Conditions)
		}
	}
	if records := c.inventory("kubelet", "patient"); len(records) > 0 {
		c.t.Errorf("the inventory has %+v", records)
	}
	c.issued(c.approve(unapproved))
}

func takeovers(c *cluster) {
	c.join("joined")
	c.register("enrolled")
	c.runAgent("enrolled", c.t.TempDir(), c.server.EnrollToken(c.Name, "enrolled"))
	_, err := c.server.Client.PutNode(c.t.Context(), c.Name, "cp2", openapi.NodeSpec{Roles: []string{openapi.ControlPlane}})
	harness.Check(c.t, err)
	for _, name := range []string{"cp1", "cp2", "joined", "enrolled"} {
		before := len(c.inventory("kubelet", name))
		c.failed(c.submit(c.joiner, c.clientRequest(name)), "RequesterRefused")
		if len(c.inventory("kubelet", name)) != before {
			c.t.Errorf("%s has a new certificate", name)
		}
	}

	_, err = c.server.Client.PutNodeAdmission(c.t.Context(), c.Name, "joined", openapi.NodeAdmission{AllowBootstrap: true})
	harness.Check(c.t, err)
	c.issued(c.submit(c.joiner, c.clientRequest("joined")))
	c.failed(c.submit(c.joiner, c.clientRequest("joined")), "RequesterRefused")
}

func renewals(c *cluster) {
	node := c.join("renews")
	short := c.clientRequest("renews")
	short.Spec.ExpirationSeconds = new(int32(3600))
	expectLifetime(c, c.submit(node, short), time.Hour)
	long := c.clientRequest("renews")
	long.Spec.ExpirationSeconds = new(int32(1<<31 - 1))
	expectLifetime(c, c.submit(node, long), 90*24*time.Hour)

	// The API server knows nothing of revocation, so it lets these requests in and the controller manager approves them.
	records := c.inventory("kubelet", "renews")
	_, err := c.server.Client.RevokeCertificate(c.t.Context(), records[len(records)-1].Serial, openapi.RevokeRequest{})
	harness.Check(c.t, err)
	c.failed(c.submit(node, c.clientRequest("renews")), "revoked")
	renewed := c.userWith(long.Status.Certificate, long.key)
	c.issued(c.submit(renewed, c.clientRequest("renews")))

	c.register("other")
	c.failed(c.approve(c.submit(renewed, c.clientRequest("other"))), "RequesterRefused")

	_, err = c.server.Client.RevokeNode(c.t.Context(), c.Name, "renews", openapi.RevokeRequest{})
	harness.Check(c.t, err)
	c.failed(c.submit(renewed, c.clientRequest("renews")), "caserver: ")
	c.failed(c.submit(c.joiner, c.clientRequest("renews")), "NodeCutOff")
	c.waits(c.submit(renewed, c.servingRequest("renews", "renews")), "caserver: ")
}

func expectLifetime(c *cluster, r *request, want time.Duration) {
	c.t.Helper()
	const backdating = 5 * time.Minute
	if leaf := c.issued(r); leaf.NotAfter.Sub(leaf.NotBefore) != want+backdating {
		c.t.Errorf("the certificate runs from %v to %v, want %v", leaf.NotBefore, leaf.NotAfter, want)
	}
}

func unknownNodes(c *cluster) {
	welcome, unwelcome := c.submit(c.joiner, c.clientRequest("welcome")), c.submit(c.joiner, c.clientRequest("unwelcome"))
	c.waits(welcome, "ApprovalPending")
	c.waits(unwelcome, "ApprovalPending")
	queue, err := c.server.Client.ListRequests(c.t.Context(), c.Name, openapi.ListRequestsParams{})
	if err != nil || len(queue.Items) != 2 {
		c.t.Fatalf("the approval queue is %+v (%v)", queue, err)
	}
	for _, waiting := range queue.Items {
		if waiting.Holder == "welcome" {
			_, err = c.server.Client.ApproveRequest(c.t.Context(), c.Name, waiting.ID)
		} else {
			_, err = c.server.Client.DenyRequest(c.t.Context(), c.Name, waiting.ID, openapi.Denial{Reason: "not one of ours"})
		}
		harness.Check(c.t, err)
	}
	c.issued(welcome)
	c.failed(unwelcome, "not one of ours")

	c.setAdmission(openapi.AdmissionChange{JoinNames: &[]string{"pool-*"}})
	c.issued(c.submit(c.joiner, c.clientRequest("pool-1")))
	for _, name := range []string{"welcome", "pool-1"} {
		if node, err := c.server.Client.GetNode(c.t.Context(), c.Name, name); err != nil || !slices.Equal(node.Roles, []string{openapi.Worker}) {
			c.t.Errorf("%s is registered as %+v (%v)", name, node, err)
		}
	}
}

func users(c *cluster) {
	r := c.approve(c.submit(c.admin, c.userRequest("on-call", time.Hour, "developers")))
	c.waits(r, "SignerOff")

	c.applyShipped("rbac-users.yaml")
	c.setProfile("user", openapi.ProfileSpec{Allow: openapi.Allow{Organizations: []string{"developers"}}})
	c.setAdmission(openapi.AdmissionChange{SignUsers: new(true)})
	expectLifetime(c, r, time.Hour)
	if who := c.whoIs(c.userWith(r.Status.Certificate, r.key)); who.Username != "on-call" || !slices.Contains(who.Groups, "developers") {
		c.t.Errorf("the API server takes the user for %+v", who)
	}
	c.failed(c.approve(c.submit(c.admin, c.userRequest("on-call", time.Hour, "kubeadm:cluster-admins"))), "SubjectNotAllowed")
}

func leastPrivilege(c *cluster) {
	signer := c.userFrom(c.cp1.Path("kube-signer.conf"))
	forbidden := func(what string, err error) {
		if refusal, ok := errors.AsType[*harness.StatusError](err); !ok || refusal.Status != http.StatusForbidden {
			c.t.Errorf("%s: %v", what, err)
		}
	}
	for _, path := range []string{"/api/v1/secrets", "/api/v1/nodes", "/api/v1/namespaces/kube-public/configmaps/another"} {
		forbidden("reading "+path, signer.call(c.t.Context(), "GET", path, nil, &struct{}{}))
	}
	forbidden("making a request", signer.call(c.t.Context(), "POST", requestsPath, c.clientRequest("w1"), &struct{}{}))

	r := c.submit(c.admin, c.userRequest("on-call", time.Hour))
	r.Status.Conditions = []certificates.CertificateSigningRequestCondition{{Type: certificates.CertificateApproved, Status: "True"}}
	forbidden("approving a client request", signer.call(c.t.Context(), "PUT", r.path()+"/approval", r, &struct{}{}))
}
