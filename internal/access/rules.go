package access

import (
	"slices"

	"caserver/internal/ca"
	"caserver/internal/problem"
)

const (
	admin      = ca.RoleAdmin
	operator   = ca.RoleOperator
	signer     = ca.RoleSigner
	viewer     = ca.RoleViewer
	enroll     = ca.RoleEnroll
	kubeSigner = ca.RoleKubeSigner
	node       = ca.RoleNode
	kubelet    = ca.RoleKubelet
)

type roles = []ca.Role

var (
	adminOnly = roles{}
	operators = roles{operator}
	readers   = roles{operator, viewer}
)

// public lists the operations of the OpenAPI document that need no credential.
var public = []string{
	"getHealth", "getReadiness", "getSpec", "getTrust",
	"getBundle", "getCACertificate", "getChain", "getCRL", "getCRLPEM", "getGenerationCRL", "getGenerationCRLPEM",
	"getServiceAccountPublicKeys", "getJWKS",
}

// rules says who besides an admin may call each other operation. One that is missing is refused to all.
var rules = map[string]roles{
	"getIdentity": {operator, signer, viewer, enroll, kubeSigner, node, kubelet},
	"getMetrics":  readers,

	"listClusters":  readers,
	"getCluster":    {operator, viewer, kubeSigner, node},
	"putCluster":    adminOnly,
	"deleteCluster": adminOnly,
	"importCluster": adminOnly,
	"importNodes":   operators,
	"putAdmission":  operators,

	"listNodes":        {operator, viewer, kubeSigner},
	"getNode":          {operator, viewer, kubeSigner, node},
	"putNode":          operators,
	"deleteNode":       operators,
	"revokeNode":       operators,
	"readmitNode":      operators,
	"putNodeAdmission": operators,
	"getAssignment":    {operator, viewer, enroll, node},
	"postReport":       {operator, node},
	"postLease":        {operator, node},

	"listProfiles":  {operator, viewer, signer},
	"getProfile":    {operator, viewer, signer},
	"putProfile":    adminOnly,
	"deleteProfile": adminOnly,
	"sign":          {operator, signer, enroll, kubeSigner, node, kubelet},

	"listRequests":   readers,
	"getRequest":     readers,
	"approveRequest": operators,
	"denyRequest":    operators,

	"listCAs":              readers,
	"getCA":                readers,
	"putCA":                adminOnly,
	"completeCA":           adminOnly,
	"getRotation":          readers,
	"startRotation":        adminOnly,
	"planRotation":         adminOnly,
	"startClusterRotation": adminOnly,
	"planClusterRotation":  adminOnly,
	"advanceRotation":      adminOnly,
	"abortRotation":        adminOnly,
	"rollBackRotation":     adminOnly,
	"getServiceAccountKey": {enroll, node},

	"listTokens":  operators,
	"createToken": {operator, node},
	"deleteToken": {operator, enroll},
	"renewToken":  {kubeSigner},

	"listCertificates":  readers,
	"getCertificate":    readers,
	"listExpiry":        readers,
	"revokeCertificate": operators,
	"revoke":            operators,
	"listAudit":         operators,
}

// Public reports whether an operation needs no credential.
func Public(operation string) bool { return slices.Contains(public, operation) }

// Authorize holds a caller to an operation's rule, and to its own cluster and node where the operation names one.
// Signing, tokens and searches narrow it further.
func (c *Caller) Authorize(operation, cluster, nodeName string) error {
	allowed, known := rules[operation]
	if !known || c.Role != admin && !slices.Contains(allowed, c.Role) {
		needed := string(admin)
		for _, role := range allowed {
			needed += ", " + string(role)
		}
		return problem.New(problem.Forbidden, "a credential with role %s may not do this. Use one with a role among: %s.", c.Role, needed)
	}
	// Signing lets a spent token repeat the request whose reply it lost.
	if c.Spent && !slices.Contains([]string{"getIdentity", "deleteToken", "sign"}, operation) {
		return c.ErrSpent()
	}
	if cluster != "" {
		if err := c.checkCluster(cluster); err != nil {
			return err
		}
	}
	if nodeName != "" && (c.Role == enroll || c.Role == node || c.Role == kubelet) {
		return c.CheckNode(nodeName)
	}
	return nil
}

// ErrSpent is the refusal of an enrolment token that has done its work.
func (c *Caller) ErrSpent() error {
	return problem.New(problem.TokenSpent, "this token has enrolled node %q, and now works only together with that node's certificate. Present node.crt, or ask for a new token.", c.Node)
}

// CheckNode refuses any node but the credential's own.
func (c *Caller) CheckNode(name string) error {
	switch c.Node {
	case name:
		return nil
	case "":
		return problem.New(problem.Forbidden, "a group's enrolment token can only ask for a new node's \"node\" certificate. Get that first, and use it for this.")
	}
	return problem.New(problem.Forbidden, "this credential is for node %q, not %q. Use that node's own.", c.Node, name)
}
