openapi: 3.0.3
info:
  title: caserver
  version: "1"
  description: |
    A certificate authority for Kubernetes and etcd clusters.

    Errors are RFC 9457 problem documents with a stable `code`. PUT is idempotent and never replaces a key.
    Unknown JSON fields and query parameters are refused by name. Durations read as `90d`, `24h` or `15m`.
    Besides a bearer token, a `node` or `kubelet` certificate presented in the TLS handshake is a credential.
security: [{token: []}]
paths:
  /healthz:
    get:
      operationId: getHealth
      summary: Say that the process is alive
      security: []
      responses: {"200": {$ref: "#/components/responses/TextReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /readyz:
    get:
      operationId: getReadiness
      summary: Say whether signing can work
      security: []
      responses: {"200": {$ref: "#/components/responses/TextReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /openapi.yaml:
    get:
      operationId: getSpec
      summary: This document
      security: []
      responses:
        "200": {description: The API description, content: {application/yaml: {}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /metrics:
    get:
      operationId: getMetrics
      summary: Prometheus metrics
      responses: {"200": {$ref: "#/components/responses/TextReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/trust.pem:
    get:
      operationId: getTrust
      summary: The CAs that verify this service's HTTPS certificate
      security: []
      parameters:
        - {name: sha256, in: query, description: "Return only the certificate with this SHA-256 fingerprint, so that a hash made before a rotation still matches.", schema: {type: string}}
      responses: {"200": {$ref: "#/components/responses/PEMReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/whoami:
    get:
      operationId: getIdentity
      summary: Describe the caller's credential
      responses:
        "200": {description: The caller, content: {application/json: {schema: {$ref: "#/components/schemas/Identity"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}

  /v1/clusters:
    get:
      operationId: listClusters
      summary: List clusters
      parameters: [{$ref: "#/components/parameters/limit"}, {$ref: "#/components/parameters/cursor"}]
      responses:
        "200": {description: A page, content: {application/json: {schema: {$ref: "#/components/schemas/ClusterList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/clusters/{cluster}:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    put:
      operationId: putCluster
      summary: Create a cluster with its CAs, or change its names
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ClusterSpec"}}}}
      responses: {"200": {$ref: "#/components/responses/ClusterReply"}, "201": {$ref: "#/components/responses/ClusterReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
    get:
      operationId: getCluster
      summary: Show a cluster
      responses: {"200": {$ref: "#/components/responses/ClusterReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
    delete:
      operationId: deleteCluster
      summary: Delete a cluster and destroy its keys
      parameters: [{name: confirm, in: query, description: The cluster's name again., schema: {type: string}}]
      responses: {"204": {description: Deleted}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/import:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    post:
      operationId: importCluster
      summary: Adopt a running kubeadm cluster, wholly or not at all
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ClusterImport"}}}}
      responses:
        "201": {description: Imported, content: {application/json: {schema: {$ref: "#/components/schemas/ImportResult"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/clusters/{cluster}/import/nodes:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    post:
      operationId: importNodes
      summary: Add an imported cluster's nodes, and confirm that the list is complete
      description: Roles, names and addresses are added to those that a node already has. An empty list only confirms.
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/NodeImport"}}}}
      responses:
        "200": {description: Imported, content: {application/json: {schema: {$ref: "#/components/schemas/ImportResult"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/clusters/{cluster}/admission:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    put:
      operationId: putAdmission
      summary: Set which requests wait for approval; fields left out keep their value
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/AdmissionChange"}}}}
      responses: {"200": {$ref: "#/components/responses/ClusterReply"}, default: {$ref: "#/components/responses/ProblemReply"}}

  /v1/clusters/{cluster}/nodes:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    get:
      operationId: listNodes
      summary: List nodes by name
      parameters: [{$ref: "#/components/parameters/limit"}, {$ref: "#/components/parameters/cursor"}]
      responses:
        "200": {description: A page, content: {application/json: {schema: {$ref: "#/components/schemas/NodeList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/clusters/{cluster}/nodes/{node}:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/nodeInPath"}]
    put:
      operationId: putNode
      summary: Register a node, or replace its roles, names and addresses
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/NodeSpec"}}}}
      responses: {"200": {$ref: "#/components/responses/NodeReply"}, "201": {$ref: "#/components/responses/NodeReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
    get:
      operationId: getNode
      summary: Show a node and its last report
      responses: {"200": {$ref: "#/components/responses/NodeReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
    delete:
      operationId: deleteNode
      summary: Delete a node, revoking its certificates and tokens
      description: Each `Caserver-Warning` header of the answer is a warning that revoking the node would give.
      parameters: [{name: confirm, in: query, description: The node's name again. A control-plane or etcd node that is in use needs it., schema: {type: string}}]
      responses: {"204": {description: Deleted}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/nodes/{node}/revoke:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/nodeInPath"}]
    post:
      operationId: revokeNode
      summary: Revoke a node, with its certificates and tokens
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/RevokeRequest"}}}}
      responses: {"200": {$ref: "#/components/responses/RevocationReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/nodes/{node}/readmit:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/nodeInPath"}]
    post:
      operationId: readmitNode
      summary: Let a revoked node enrol again
      responses: {"200": {$ref: "#/components/responses/NodeReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/nodes/{node}/admission:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/nodeInPath"}]
    put:
      operationId: putNodeAdmission
      summary: Stop one node from renewing, or let a bootstrap token take its name once
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/NodeAdmission"}}}}
      responses: {"200": {$ref: "#/components/responses/NodeReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/nodes/{node}/assignment:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/nodeInPath"}]
    get:
      operationId: getAssignment
      summary: Everything that a node should hold and trust now
      description: An agent polls this. With `If-None-Match` an unchanged assignment is 304.
      responses:
        "200": {description: The assignment, content: {application/json: {schema: {$ref: "#/components/schemas/Assignment"}}}}
        "304": {description: Unchanged}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/clusters/{cluster}/nodes/{node}/report:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/nodeInPath"}]
    post:
      operationId: postReport
      summary: Say what the node's running processes use and trust; it replaces the previous report
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Report"}}}}
      responses: {"204": {description: Recorded}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/nodes/{node}/lease:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/nodeInPath"}]
    post:
      operationId: postLease
      summary: Ask for the lease to restart a service, or release it
      description: |
        The first call claims the lease; repeat it about once a second, since a claim lapses after 30 s without a call.
        The lease is granted once every other member is known to be healthy since the claim: by its own report, or by the
        caller's `seen_healthy`. Members are the nodes with role `etcd` (service `etcd`) or `control-plane` (service `apiserver`);
        for any other service, the nodes whose last report names it under `health`. A granted lease never times out.
        An etcd member may also take `apiserver`, so that no API server restarts while it does.
        Asking again while holding it is granted, so a restarted agent goes on. An operator may release it for a dead node.
        Only a node with a role that runs one of kubeadm's programs gets that program's lease.

        Service `kubelet` has no claims, and goes in waves: one node first, and once it has released its lease as `healthy`,
        up to a tenth of the nodes. The next wave starts when every node of the last has released.
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/LeaseRequest"}}}}
      responses:
        "200": {description: The answer, content: {application/json: {schema: {$ref: "#/components/schemas/Lease"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}

  /v1/clusters/{cluster}/profiles:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    get:
      operationId: listProfiles
      summary: List built-in and custom profiles
      responses:
        "200": {description: All profiles, content: {application/json: {schema: {$ref: "#/components/schemas/ProfileList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/clusters/{cluster}/profiles/{profile}:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/profileInPath"}]
    put:
      operationId: putProfile
      summary: Define a custom profile, or change a built-in one's lifetime and approval
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ProfileSpec"}}}}
      responses: {"200": {$ref: "#/components/responses/ProfileReply"}, "201": {$ref: "#/components/responses/ProfileReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
    get:
      operationId: getProfile
      summary: Show a profile
      responses: {"200": {$ref: "#/components/responses/ProfileReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
    delete:
      operationId: deleteProfile
      summary: Delete a custom profile, or reset a built-in one
      responses: {"204": {description: Deleted}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/sign/{profile}:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/profileInPath"}]
    post:
      operationId: sign
      summary: Sign a CSR
      description: |
        Under any content type but `application/json` the body is the CSR itself. The reply is PEM (leaf, then intermediates),
        or JSON with `Accept: application/json`. A request that waits for approval is 202 for JSON and 409 `approval_pending`
        for PEM; sending a CSR for the same key again polls it. A dry run needs `Accept: application/json`, since a PEM caller
        never gets a 2xx that is not a certificate.
      parameters:
        - {name: node, in: query, description: May be left out where the credential names the node., schema: {type: string}}
        - {name: holder, in: query, description: Who holds a certificate that belongs to no node., schema: {type: string}}
        - {name: ttl, in: query, schema: {type: string}}
        - {name: dry_run, in: query, schema: {type: boolean}}
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: "#/components/schemas/SignRequest"}}
          "*/*": {schema: {type: string, format: binary}}
      responses:
        "200":
          description: The certificate, or the plan of a dry run
          content:
            application/json: {schema: {$ref: "#/components/schemas/SignResult"}}
            application/x-pem-file: {}
        "202": {description: Waits for approval, content: {application/json: {schema: {$ref: "#/components/schemas/SignResult"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}

  /v1/clusters/{cluster}/requests:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    get:
      operationId: listRequests
      summary: List signing requests, oldest first
      parameters:
        - {name: state, in: query, description: "`pending` (the default), `approved`, `denied`, `expired` or `all`.", schema: {type: string}}
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200": {description: A page, content: {application/json: {schema: {$ref: "#/components/schemas/RequestList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/clusters/{cluster}/requests/{id}:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/idInPath"}]
    get:
      operationId: getRequest
      summary: Show why a request waits, and what approving it now would issue
      responses: {"200": {$ref: "#/components/responses/RequestReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/requests/{id}/approve:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/idInPath"}]
    post:
      operationId: approveRequest
      summary: Run policy again and issue the certificate
      responses: {"200": {$ref: "#/components/responses/RequestReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/requests/{id}/deny:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/idInPath"}]
    post:
      operationId: denyRequest
      summary: Deny a request
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Denial"}}}}
      responses: {"200": {$ref: "#/components/responses/RequestReply"}, default: {$ref: "#/components/responses/ProblemReply"}}

  /v1/clusters/{cluster}/cas:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    get:
      operationId: listCAs
      summary: List a cluster's CAs
      responses:
        "200": {description: All CAs, content: {application/json: {schema: {$ref: "#/components/schemas/CAList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/clusters/{cluster}/cas/{ca}:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    put:
      operationId: putCA
      summary: Create a CA, import one, or start one under an outside root
      description: On a CA that exists, importing another certificate or `external` starts a rotation to it.
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/CASpec"}}}}
      responses: {"200": {$ref: "#/components/responses/CAReply"}, "201": {$ref: "#/components/responses/CAReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
    get:
      operationId: getCA
      summary: Show a CA, its generations and their trust states
      responses: {"200": {$ref: "#/components/responses/CAReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/certificate:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    post:
      operationId: completeCA
      summary: Hand back the certificate that an outside root made for the pending generation
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/CACertificate"}}}}
      responses: {"200": {$ref: "#/components/responses/CAReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/bundle.pem:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    get:
      operationId: getBundle
      summary: Every trusted generation, active first
      security: []
      responses: {"200": {$ref: "#/components/responses/PEMReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/ca.pem:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    get:
      operationId: getCACertificate
      summary: The active generation's certificate
      security: []
      responses: {"200": {$ref: "#/components/responses/PEMReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/chain.pem:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    get:
      operationId: getChain
      summary: The active generation's certificate and the outside CAs above it
      security: []
      responses: {"200": {$ref: "#/components/responses/PEMReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/crl.der:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    get:
      operationId: getCRL
      summary: The revocation list of all trusted generations, as etcd reads it
      security: []
      responses: {"200": {$ref: "#/components/responses/CRLReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/crl.pem:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    get:
      operationId: getCRLPEM
      summary: One revocation list from each trusted issuer, as OpenSSL needs them
      security: []
      responses: {"200": {$ref: "#/components/responses/PEMReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/generations/{generation}/crl.der:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}, {$ref: "#/components/parameters/generationInPath"}]
    get:
      operationId: getGenerationCRL
      summary: One generation's revocation list, signed by that generation
      security: []
      responses: {"200": {$ref: "#/components/responses/CRLReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/generations/{generation}/crl.pem:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}, {$ref: "#/components/parameters/generationInPath"}]
    get:
      operationId: getGenerationCRLPEM
      summary: One generation's revocation list, as PEM
      security: []
      responses: {"200": {$ref: "#/components/responses/PEMReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/rotation:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    post:
      operationId: startRotation
      summary: Start a rotation; the CA name `service-account` rotates the service-account key
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/RotationSpec"}}}}
      responses: {"201": {$ref: "#/components/responses/RotationReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
    get:
      operationId: getRotation
      summary: Show the latest rotation and what blocks it
      responses: {"200": {$ref: "#/components/responses/RotationReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/rotation/plan:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    post:
      operationId: planRotation
      summary: Say what starting a rotation would do, and change nothing
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/RotationSpec"}}}}
      responses: {"200": {$ref: "#/components/responses/RotationPlanReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/rotation/advance:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    post:
      operationId: advanceRotation
      summary: Take the next step; a blocked step is 409 and names what blocks it
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/Advance"}}}}
      responses: {"200": {$ref: "#/components/responses/RotationReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/rotation/abort:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    post:
      operationId: abortRotation
      summary: Drop a pending or staged generation
      responses: {"200": {$ref: "#/components/responses/RotationReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/cas/{ca}/rotation/rollback:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}, {$ref: "#/components/parameters/caInPath"}]
    post:
      operationId: rollBackRotation
      summary: Make the retiring generation active again, and retire the new one by the same steps
      responses: {"200": {$ref: "#/components/responses/RotationReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/rotation:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    post:
      operationId: startClusterRotation
      summary: Start rotating every CA and the service-account key; all start or none, and they step together
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/ClusterRotationSpec"}}}}
      responses:
        "201": {description: The rotations, content: {application/json: {schema: {$ref: "#/components/schemas/RotationList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/clusters/{cluster}/rotation/plan:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    post:
      operationId: planClusterRotation
      summary: Say what rotating the whole cluster would do, and change nothing
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/ClusterRotationSpec"}}}}
      responses: {"200": {$ref: "#/components/responses/RotationPlanReply"}, default: {$ref: "#/components/responses/ProblemReply"}}

  /v1/clusters/{cluster}/service-account/sa.key:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    get:
      operationId: getServiceAccountKey
      summary: The private key that signs service-account tokens; every read is audited
      responses: {"200": {$ref: "#/components/responses/PEMReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/service-account/sa.pub:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    get:
      operationId: getServiceAccountPublicKeys
      summary: Every trusted service-account public key, active first
      security: []
      responses: {"200": {$ref: "#/components/responses/PEMReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/clusters/{cluster}/service-account/jwks.json:
    parameters: [{$ref: "#/components/parameters/clusterInPath"}]
    get:
      operationId: getJWKS
      summary: The same keys as a JSON Web Key Set
      security: []
      responses:
        "200": {description: The key set, content: {application/jwk-set+json: {}}}
        default: {$ref: "#/components/responses/ProblemReply"}

  /v1/tokens:
    post:
      operationId: createToken
      summary: Create a token; its secret is shown this once
      description: A control-plane node's certificate may create a `kube-signer` token, which replaces the node's last and ends with the node or its role.
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/TokenSpec"}}}}
      responses: {"201": {$ref: "#/components/responses/TokenReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
    get:
      operationId: listTokens
      summary: List the tokens that still work, newest first
      parameters: [{$ref: "#/components/parameters/clusterFilter"}, {$ref: "#/components/parameters/limit"}, {$ref: "#/components/parameters/cursor"}]
      responses:
        "200": {description: A page, content: {application/json: {schema: {$ref: "#/components/schemas/TokenList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/tokens/{id}:
    parameters: [{$ref: "#/components/parameters/idInPath"}]
    delete:
      operationId: deleteToken
      summary: Revoke a token
      description: |
        The enrolment tokens that an operator's token made end with it. An enrolment token may revoke itself.
        With neither parameter the answer is 204, and a `Caserver-Warning` header says what stays valid.
      parameters:
        - {name: compromised, in: query, description: "Also end every token and certificate that descends from it. The token may have been revoked or have expired already.", schema: {type: boolean}}
        - {name: dry_run, in: query, description: "List what would end, and change nothing.", schema: {type: boolean}}
      responses: {"200": {$ref: "#/components/responses/RevocationReply"}, "204": {description: Revoked}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/tokens/self/renew:
    post:
      operationId: renewToken
      summary: Give the calling kube-signer token its whole lifetime again
      responses: {"200": {$ref: "#/components/responses/TokenReply"}, default: {$ref: "#/components/responses/ProblemReply"}}

  /v1/certificates:
    get:
      operationId: listCertificates
      summary: Search everything that was issued
      description: Newest first; with `expires_within`, `state=current` or `state=superseded`, soonest to expire first; with `state=expired`, latest to expire first.
      parameters:
        - {$ref: "#/components/parameters/clusterFilter"}
        - {name: ca, in: query, schema: {type: string}}
        - {name: profile, in: query, schema: {type: string}}
        - {name: holder, in: query, schema: {type: string}}
        - {name: name, in: query, description: "A CN, DNS name, IP address or URI in the certificate.", schema: {type: string}}
        - {name: state, in: query, schema: {$ref: "#/components/schemas/CertificateState"}}
        - {name: expires_within, in: query, description: Not yet expired and ending within this duration., schema: {type: string}}
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200": {description: A page, content: {application/json: {schema: {$ref: "#/components/schemas/CertificateList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/certificates/{serial}:
    parameters: [{$ref: "#/components/parameters/serialInPath"}]
    get:
      operationId: getCertificate
      summary: Show one certificate with its PEM and chain
      responses:
        "200": {description: The certificate, content: {application/json: {schema: {$ref: "#/components/schemas/Certificate"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/certificates/{serial}/revoke:
    parameters: [{$ref: "#/components/parameters/serialInPath"}]
    post:
      operationId: revokeCertificate
      summary: Revoke one certificate; `keyCompromise` also revokes all others with its key
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/RevokeRequest"}}}}
      responses: {"200": {$ref: "#/components/responses/RevocationReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/revocations:
    post:
      operationId: revoke
      summary: Revoke by certificate file, by holder or by key
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/RevokeSelection"}}}}
      responses: {"200": {$ref: "#/components/responses/RevocationReply"}, default: {$ref: "#/components/responses/ProblemReply"}}
  /v1/expiry:
    get:
      operationId: listExpiry
      summary: The certificates in use, soonest to expire first, with those that expired without renewal
      description: One item for each holder and profile, following the node's report. `user` and `super-admin` are left out.
      parameters:
        - {$ref: "#/components/parameters/clusterFilter"}
        - {name: within, in: query, description: "Ending within this duration. Without it, those with under a quarter of their lifetime left, or for a kubelet's a tenth.", schema: {type: string}}
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200": {description: A page, content: {application/json: {schema: {$ref: "#/components/schemas/ExpiryList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}
  /v1/audit:
    get:
      operationId: listAudit
      summary: Search the audit trail, newest first
      parameters:
        - {$ref: "#/components/parameters/clusterFilter"}
        - {name: actor, in: query, description: "Such as `token:ID` or `node:NAME`.", schema: {type: string}}
        - {name: action, in: query, description: "Such as `certificate.issue` or `request.refuse`.", schema: {type: string}}
        - {name: since, in: query, description: "An RFC 3339 time, a date, or a duration before now.", schema: {type: string}}
        - {name: until, in: query, description: "An RFC 3339 time, a date, or a duration before now.", schema: {type: string}}
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200": {description: A page, content: {application/json: {schema: {$ref: "#/components/schemas/AuditList"}}}}
        default: {$ref: "#/components/responses/ProblemReply"}

components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  parameters:
    clusterInPath: {name: cluster, in: path, required: true, schema: {type: string}}
    nodeInPath: {name: node, in: path, required: true, schema: {type: string}}
    profileInPath: {name: profile, in: path, required: true, schema: {type: string}}
    caInPath: {name: ca, in: path, required: true, schema: {type: string}}
    generationInPath: {name: generation, in: path, required: true, schema: {type: integer}}
    idInPath: {name: id, in: path, required: true, schema: {type: string}}
    serialInPath: {name: serial, in: path, required: true, description: In any spelling that openssl prints., schema: {type: string}}
    clusterFilter: {name: cluster, in: query, schema: {type: string}}
    limit: {name: limit, in: query, description: "Items a page: 100 by default, 1000 at most.", schema: {type: integer}}
    cursor: {name: cursor, in: query, description: The previous page's `next_cursor`., schema: {type: string}}
  responses:
    ProblemReply: {description: A refusal or a failure, content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}}
    TextReply: {description: Plain text, content: {text/plain: {}}}
    PEMReply: {description: "PEM, with an ETag where it is public", content: {application/x-pem-file: {}}}
    CRLReply: {description: "One DER revocation list, with an ETag", content: {application/pkix-crl: {}}}
    ClusterReply: {description: The cluster, content: {application/json: {schema: {$ref: "#/components/schemas/Cluster"}}}}
    NodeReply: {description: The node, content: {application/json: {schema: {$ref: "#/components/schemas/Node"}}}}
    ProfileReply: {description: The profile, content: {application/json: {schema: {$ref: "#/components/schemas/Profile"}}}}
    RequestReply: {description: The request, content: {application/json: {schema: {$ref: "#/components/schemas/Request"}}}}
    CAReply: {description: The CA, content: {application/json: {schema: {$ref: "#/components/schemas/CA"}}}}
    RotationReply: {description: The rotation, content: {application/json: {schema: {$ref: "#/components/schemas/Rotation"}}}}
    RotationPlanReply: {description: What would happen, content: {application/json: {schema: {$ref: "#/components/schemas/RotationPlan"}}}}
    TokenReply: {description: The token, content: {application/json: {schema: {$ref: "#/components/schemas/Token"}}}}
    RevocationReply: {description: What is revoked, content: {application/json: {schema: {$ref: "#/components/schemas/Revocation"}}}}
  schemas:
    Strings: {type: array, items: {type: string}}
    Problem:
      type: object
      required: [title, status, code, detail]
      properties:
        title: {type: string}
        status: {type: integer}
        code: {type: string, description: Stable; programs may branch on it.}
        detail: {type: string, description: The cause and what to do.}
    Identity:
      type: object
      required: [actor, role]
      properties:
        actor: {type: string, description: The caller's name in the audit trail.}
        role: {$ref: "#/components/schemas/Role"}
        cluster: {type: string}
        node: {type: string}
        expires_at: {type: string, format: date-time}

    ClusterKind: {type: string, enum: [kubernetes, generic]}
    KeyType: {type: string, enum: [ecdsa-p256, ecdsa-p384, rsa-2048, rsa-3072, rsa-4096], x-enum-varnames: [P256, P384, RSA2048, RSA3072, RSA4096]}
    Approval: {type: string, enum: [auto, manual]}
    ClusterSpec:
      type: object
      properties:
        kind: {$ref: "#/components/schemas/ClusterKind"}
        endpoint: {type: string, description: "HOST or HOST:PORT that clients dial. Required for kind `kubernetes`."}
        service_cidrs: {type: array, items: {type: string}, description: "Default: 10.96.0.0/12."}
        dns_domain: {type: string, description: "Default: cluster.local."}
        extra_names: {type: array, items: {type: string}, description: Further DNS names and addresses of the API server.}
        key_type: {$ref: "#/components/schemas/KeyType"}
    Cluster:
      type: object
      required: [name, kind, key_type, cas, admission, created_at]
      properties:
        name: {type: string}
        kind: {$ref: "#/components/schemas/ClusterKind"}
        endpoint: {type: string}
        service_cidrs: {$ref: "#/components/schemas/Strings"}
        dns_domain: {type: string}
        extra_names: {$ref: "#/components/schemas/Strings"}
        key_type: {$ref: "#/components/schemas/KeyType"}
        api_server_names: {$ref: "#/components/schemas/Strings"}
        cas: {$ref: "#/components/schemas/Strings"}
        admission: {$ref: "#/components/schemas/Admission"}
        nodes_unconfirmed: {type: boolean, description: "Imported without its node list, so it does not rotate yet."}
        created_at: {type: string, format: date-time}
    Admission:
      type: object
      required: [nodeclient, selfnodeclient, selfnodeserver, sign_users]
      properties:
        nodeclient: {$ref: "#/components/schemas/Approval"}
        selfnodeclient: {$ref: "#/components/schemas/Approval"}
        selfnodeserver: {$ref: "#/components/schemas/Approval"}
        join_names: {type: array, items: {type: string}, description: Patterns of unknown node names that kube-signer may register as workers without approval.}
        sign_users: {type: boolean, description: Whether kube-signer may sign the `user` profile.}
    AdmissionChange:
      type: object
      properties:
        nodeclient: {$ref: "#/components/schemas/Approval"}
        selfnodeclient: {$ref: "#/components/schemas/Approval"}
        selfnodeserver: {$ref: "#/components/schemas/Approval"}
        join_names: {type: array, items: {type: string}, x-go-type-skip-optional-pointer: false}
        sign_users: {type: boolean, x-go-type-skip-optional-pointer: false}
    ClusterImport:
      type: object
      required: [cluster, cas, service_account_key]
      properties:
        cluster: {$ref: "#/components/schemas/ClusterSpec"}
        cas:
          type: object
          description: "`kubernetes`, `etcd` and `front-proxy`."
          additionalProperties: {$ref: "#/components/schemas/KeyPair"}
        service_account_key: {type: string, description: PEM.}
        nodes: {type: array, items: {$ref: "#/components/schemas/ImportedNode"}}
        nodes_complete: {type: boolean, description: Whether `nodes` lists every node of the cluster.}
    KeyPair:
      type: object
      required: [certificate, key]
      properties:
        certificate: {type: string, description: "PEM, with any chain, in any order."}
        key: {type: string, description: "PEM: PKCS#1, SEC1 or PKCS#8."}
    ImportedNode:
      type: object
      required: [name, roles]
      properties:
        name: {type: string}
        roles: {$ref: "#/components/schemas/Strings"}
        dns_names: {$ref: "#/components/schemas/Strings"}
        ips: {$ref: "#/components/schemas/Strings"}
        certificates: {type: object, description: The node's existing certificates as PEM by profile., additionalProperties: {type: string}}
    NodeImport:
      type: object
      properties:
        nodes: {type: array, items: {$ref: "#/components/schemas/ImportedNode"}}
    ImportResult:
      type: object
      required: [cluster, nodes, certificates]
      properties:
        cluster: {$ref: "#/components/schemas/Cluster"}
        nodes: {type: integer}
        certificates: {type: integer}
        warnings: {type: array, items: {type: string}, description: "The certificates that were left out of the inventory, and why."}

    Renewal: {type: string, enum: [auto, manual, blocked]}
    NodeSpec:
      type: object
      properties:
        roles: {$ref: "#/components/schemas/Strings"}
        dns_names: {type: array, items: {type: string}, description: Names besides the node's own.}
        ips: {$ref: "#/components/schemas/Strings"}
    Node:
      type: object
      required: [name, roles, dns_names, ips, renewal, cut_off, created_at]
      properties:
        name: {type: string}
        roles: {$ref: "#/components/schemas/Strings"}
        dns_names: {type: array, items: {type: string}, description: The node's name and then its others.}
        short_names: {type: array, items: {type: string}, description: Short forms that its certificates also carry.}
        ips: {$ref: "#/components/schemas/Strings"}
        renewal: {$ref: "#/components/schemas/Renewal"}
        cut_off: {type: boolean}
        imported: {type: boolean}
        created_at: {type: string, format: date-time}
        reported_at: {type: string, format: date-time}
        report: {allOf: [{$ref: "#/components/schemas/Report"}], x-go-type-skip-optional-pointer: false}
        certificates_revoked: {type: array, items: {type: string}, description: "In the answer to a PUT: the serials that the record no longer grants, and that it revoked."}
        warnings: {type: array, items: {type: string}, description: "In the answer to a PUT: what the node still has of what was taken away."}
    NodeAdmission:
      type: object
      properties:
        renewal: {$ref: "#/components/schemas/Renewal"}
        allow_bootstrap: {type: boolean, description: "Let a Kubernetes bootstrap token take this node's name once, within an hour."}
    Assignment:
      type: object
      required: [cluster, node, roles, cas, profiles, poll_seconds]
      properties:
        cluster: {type: string}
        endpoint: {type: string, description: HOST:PORT of a Kubernetes cluster.}
        node: {type: string}
        roles: {$ref: "#/components/schemas/Strings"}
        ips: {$ref: "#/components/schemas/Strings"}
        cas: {type: array, items: {$ref: "#/components/schemas/AssignedCA"}}
        profiles: {type: array, items: {$ref: "#/components/schemas/AssignedProfile"}}
        revoked: {type: array, items: {type: string}, description: Serials of this node's revoked certificates that have not expired.}
        service_account: {allOf: [{$ref: "#/components/schemas/AssignedKeys"}], x-go-type-skip-optional-pointer: false}
        trust: {type: string, description: The service's own trust bundle; absent where an operator supplies the HTTPS certificate.}
        peers: {type: array, items: {$ref: "#/components/schemas/Peer"}, description: "For a control-plane or etcd node, the other such nodes."}
        health_wanted: {type: boolean, description: "Another node waits for a lease; check this node's services and report now."}
        poll_seconds: {type: integer, description: When to ask again; it grows with the number of agents.}
    AssignedCA:
      type: object
      required: [name, bundle, crl_version]
      properties:
        name: {type: string}
        bundle: {type: string, description: "Every trusted generation, active first. A leaf that the first did not sign is due, under a new key."}
        crl_version: {type: string, description: Changes whenever the CRL's entries or signer do.}
        rotating: {type: boolean}
    AssignedProfile:
      type: object
      required: [name, ca, usages, subject, ttl]
      properties:
        name: {type: string}
        ca: {type: string}
        usages: {type: array, items: {$ref: "#/components/schemas/Usage"}}
        subject: {$ref: "#/components/schemas/Subject"}
        dns_names: {$ref: "#/components/schemas/Strings"}
        ips: {$ref: "#/components/schemas/Strings"}
        ttl: {type: string, description: "From issue to expiry; a certificate also starts up to five minutes early, and ends no later than its CA."}
        token_only: {type: boolean, description: "Needs an enrolment token, and is never renewed."}
    AssignedKeys:
      type: object
      required: [public_keys, signing_key_id]
      properties:
        public_keys: {type: string, description: The content of `sa.pub`.}
        signing_key_id: {type: string, description: The `kid` of `sa.key`.}
    Peer:
      type: object
      required: [name, roles]
      properties:
        name: {type: string}
        roles: {$ref: "#/components/schemas/Strings"}
        ips: {$ref: "#/components/schemas/Strings"}
    Report:
      type: object
      properties:
        agent: {type: string, description: "The version of an agent that stays running and reports at least every five minutes; it alerts after 15 silent ones."}
        trusts:
          type: array
          items: {type: string}
          description: |
            What the node's running processes trust: the SHA-256 fingerprint of each CA certificate (hex, in any spelling that openssl prints),
            those of the service's own trust bundle included, and the `kid` of each service-account public key.
            Add one only when every process concerned has it; drop one only when none has.
        certificates: {type: object, description: The serial in use by profile., additionalProperties: {type: string}}
        signing_key_id: {type: string, description: The `kid` of the service-account key that the running processes sign with.}
        health: {type: object, description: "Whether each of the node's services (`etcd`, `apiserver` or the user's own) is healthy now.", additionalProperties: {type: boolean}}
        problems: {type: array, items: {type: string}, description: What the node tried and could not do.}
        programs: {type: array, items: {$ref: "#/components/schemas/Program"}, description: The programs that read the node's files.}
    Program:
      type: object
      required: [name, healthy]
      properties:
        name: {type: string}
        healthy: {type: boolean, description: "While it is not, it blocks the rotations that restart it."}
        restarts:
          type: object
          description: By CA, the phases of a rotation in which the program restarts.
          additionalProperties: {type: array, items: {$ref: "#/components/schemas/Phase"}}
        prevents: {type: object, description: "By CA, why a rotation would break the program and must not start.", additionalProperties: {type: string}}
        warning: {type: string, description: What its clients may notice of a restart.}
    LeaseRequest:
      type: object
      required: [service]
      properties:
        service: {type: string}
        release: {type: boolean}
        recheck: {type: boolean, description: "If the caller was granted the lease more than 30 s ago, make that a claim again, so that the others' health is proved anew."}
        healthy: {type: boolean, description: "With `release`: the service was restarted, and is healthy again."}
        seen_healthy: {type: array, items: {type: string}, description: Members that the caller found healthy since its previous call.}
    Lease:
      type: object
      required: [granted]
      properties:
        granted: {type: boolean}
        holder: {type: string, description: The node that holds or has claimed the lease.}
        waiting_for: {type: array, items: {type: string}, description: Members not yet known to be healthy.}
        detail: {type: string}

    Usage: {type: string, enum: [server, client]}
    Allow:
      type: object
      description: "In a pattern `*` is one label, or part of one as in `worker-*`, and `**` is one or more labels. A URI ending in `/*` allows every path below it."
      properties:
        common_names: {$ref: "#/components/schemas/Strings"}
        dns_names: {$ref: "#/components/schemas/Strings"}
        ip_ranges: {$ref: "#/components/schemas/Strings"}
        organizations: {$ref: "#/components/schemas/Strings"}
        uris: {$ref: "#/components/schemas/Strings"}
    ProfileSpec:
      type: object
      description: A built-in profile takes only `ttl`, `max_ttl` and `approval`, and `user` also `allow.organizations`.
      properties:
        ca: {type: string}
        usages: {type: array, items: {$ref: "#/components/schemas/Usage"}}
        ttl: {type: string, description: "The lifetime when none is asked for. Default: 90d."}
        max_ttl: {type: string, description: "The longest that may be asked for, a year at most. Default: `ttl` where that is set, else a year."}
        approval: {$ref: "#/components/schemas/Approval"}
        roles: {type: array, items: {type: string}, description: "Sign for nodes with one of these roles, taking the names from the node."}
        allow: {$ref: "#/components/schemas/Allow"}
        wildcards: {type: boolean}
    Profile:
      type: object
      required: [name, built_in, ca, usages, ttl, max_ttl, approval]
      properties:
        name: {type: string}
        built_in: {type: boolean}
        ca: {type: string}
        usages: {type: array, items: {$ref: "#/components/schemas/Usage"}}
        ttl: {type: string}
        max_ttl: {type: string}
        approval: {$ref: "#/components/schemas/Approval"}
        roles: {$ref: "#/components/schemas/Strings"}
        subject: {$ref: "#/components/schemas/Subject"}
        allow: {$ref: "#/components/schemas/Allow"}
        wildcards: {type: boolean}
    Subject:
      type: object
      properties:
        common_name: {type: string}
        organizations: {$ref: "#/components/schemas/Strings"}
        unit: {type: string}

    Class: {type: string, enum: [nodeclient, selfnodeclient, selfnodeserver], x-enum-varnames: [NodeClient, SelfNodeClient, SelfNodeServer]}
    SignRequest:
      type: object
      required: [csr]
      properties:
        csr: {type: string, description: "With a group enrolment token, its SANs are the new node's further names and addresses."}
        node: {type: string}
        holder: {type: string}
        ttl: {type: string}
        dry_run: {type: boolean}
        kubernetes: {allOf: [{$ref: "#/components/schemas/KubernetesRequester"}], x-go-type-skip-optional-pointer: false}
    KubernetesRequester:
      type: object
      description: |
        Who made a Kubernetes CertificateSigningRequest. A kube-signer token must give it, and no other credential may.
        The node is then read from the CSR's CN, `ttl` is cut to the profile's maximum, and one request is signed once however often it is sent.
      required: [uid, username]
      properties:
        uid: {type: string, description: The object's UID.}
        username: {type: string}
        credential_id: {type: string, description: "`authentication.kubernetes.io/credential-id`, such as `X509SHA256=…`."}
    SignStatus: {type: string, enum: [issued, pending, dry_run]}
    SignResult:
      type: object
      required: [status]
      properties:
        status: {$ref: "#/components/schemas/SignStatus"}
        certificate: {type: string, description: The leaf as PEM.}
        chain: {type: string, description: "The intermediates and cross-certificates to send after the leaf, as PEM; often empty.", x-omitzero: false, x-omitempty: false}
        serial: {type: string}
        not_after: {type: string, format: date-time}
        renew_after: {type: string, format: date-time}
        warnings: {$ref: "#/components/schemas/Strings"}
        plan: {allOf: [{$ref: "#/components/schemas/Plan"}], x-go-type-skip-optional-pointer: false}
        request: {allOf: [{$ref: "#/components/schemas/Request"}], x-go-type-skip-optional-pointer: false}
    Plan:
      type: object
      description: What would be issued.
      required: [ca, holder, subject, usages, not_before, not_after]
      properties:
        ca: {type: string}
        holder: {type: string}
        subject: {$ref: "#/components/schemas/Subject"}
        usages: {type: array, items: {$ref: "#/components/schemas/Usage"}}
        dns_names: {$ref: "#/components/schemas/Strings"}
        ips: {$ref: "#/components/schemas/Strings"}
        uris: {$ref: "#/components/schemas/Strings"}
        not_before: {type: string, format: date-time}
        not_after: {type: string, format: date-time}
        waits: {type: string, description: Why it needs approval.}
    RequestState: {type: string, enum: [pending, approved, denied, expired]}
    Request:
      type: object
      required: [id, state, profile, holder, requester, source, reason, key_sha256, created_at, expires_at]
      properties:
        id: {type: string}
        state: {$ref: "#/components/schemas/RequestState"}
        profile: {type: string}
        holder: {type: string}
        class: {$ref: "#/components/schemas/Class"}
        requester: {type: string}
        on_behalf_of: {type: string, description: The Kubernetes requester.}
        source: {type: string}
        reason: {type: string, description: Why it waits.}
        key_sha256: {type: string}
        new_node: {allOf: [{$ref: "#/components/schemas/NodeSpec"}], x-go-type-skip-optional-pointer: false, description: The node that approval would register.}
        plan: {allOf: [{$ref: "#/components/schemas/Plan"}], x-go-type-skip-optional-pointer: false}
        refusal: {type: string, description: Why policy would refuse it now.}
        created_at: {type: string, format: date-time}
        expires_at: {type: string, format: date-time}
        decided_by: {type: string}
        denial: {type: string}
        serial: {type: string}
    Denial:
      type: object
      required: [reason]
      properties:
        reason: {type: string}

    CASpec:
      type: object
      properties:
        key_type: {$ref: "#/components/schemas/KeyType"}
        ttl: {type: string, description: "Default: 3650d."}
        certificate: {type: string, description: "To import: PEM, with any chain, in any order."}
        key: {type: string, description: "To import: PKCS#1, SEC1 or PKCS#8 PEM."}
        external: {type: boolean, description: Make the key here and hand out a CSR for an outside root.}
    CACertificate:
      type: object
      required: [certificate]
      properties:
        certificate: {type: string, description: "PEM, with any chain, in any order."}
    GenerationState: {type: string, enum: [pending, staged, active, retiring, retired]}
    TrustState: {type: string, enum: [UNTRUSTED, TRUSTED_UNUSED, TRUSTED_IN_USE_ANY, TRUSTED_IN_USE_ALL, PHASE_OUT], x-enum-varnames: [Untrusted, Unused, InUseAny, InUseAll, PhaseOut]}
    CA:
      type: object
      required: [name, generations]
      properties:
        name: {type: string}
        generations: {type: array, items: {$ref: "#/components/schemas/Generation"}}
    Generation:
      type: object
      required: [number, state, trust_state, key_type, created_at]
      properties:
        number: {type: integer}
        state: {$ref: "#/components/schemas/GenerationState"}
        trust_state: {$ref: "#/components/schemas/TrustState"}
        key_type: {type: string}
        fingerprint: {type: string, description: "The certificate's SHA-256, or a service-account key's `kid`."}
        subject: {type: string}
        issuer: {type: string}
        not_before: {type: string, format: date-time}
        not_after: {type: string, format: date-time}
        csr: {type: string, description: What the outside root must sign while the generation is pending.}
        compromised: {type: boolean}
        created_at: {type: string, format: date-time}
    RotationMode: {type: string, enum: [replace, renew]}
    Phase: {type: string, enum: [pending, staged, active, retired, done, aborted]}
    RotationSpec:
      type: object
      properties:
        mode: {$ref: "#/components/schemas/RotationMode"}
        key_type: {$ref: "#/components/schemas/KeyType"}
        ttl: {type: string}
        certificate: {type: string, description: Rotate to this CA; needs `key`.}
        key: {type: string}
        external: {type: boolean, description: Hand out a CSR and wait for an outside root's signature.}
        manual: {type: boolean, description: Take each step only on request.}
        compromised: {type: boolean, description: "Make no cross-certificate, and wait only for nodes that are reporting. Needs `acknowledge`."}
        acknowledge: {type: boolean, description: Accept that clients which know only the old CA stop working.}
    ClusterRotationSpec:
      type: object
      properties:
        key_type: {$ref: "#/components/schemas/KeyType"}
        ttl: {type: string, description: "The lifetime of the new CAs. Default: 3650d."}
        except: {type: array, items: {type: string}, description: "CAs to leave as they are, or `service-account`."}
        compromised: {type: boolean}
        acknowledge: {type: boolean}
    RotationPlan:
      type: object
      required: [cas, restarts, blocked, blockers, cut_off_count, cut_off, warnings, refusals]
      properties:
        cas: {$ref: "#/components/schemas/Strings"}
        restarts: {type: array, items: {$ref: "#/components/schemas/Restart"}}
        blocked: {type: integer, description: How many nodes and other holders the rotation would wait for until someone acts.}
        blockers: {type: array, items: {$ref: "#/components/schemas/Blocker"}, description: The first 100.}
        cut_off_count: {type: integer, description: "How many would not be waited for, and would stop working."}
        cut_off: {type: array, items: {$ref: "#/components/schemas/Blocker"}, description: The first 100.}
        warnings: {$ref: "#/components/schemas/Strings"}
        refusals: {type: array, items: {$ref: "#/components/schemas/Refusal"}, description: Why it would not start. It would if this is empty.}
    Restart:
      type: object
      required: [program, times, nodes, node_names]
      properties:
        program: {type: string}
        times: {type: integer, description: "How often, at most, on each of the nodes."}
        nodes: {type: integer}
        node_names: {type: array, items: {type: string}, description: The first 100.}
    Refusal:
      type: object
      required: [code, detail]
      properties:
        code: {type: string}
        detail: {type: string}
    RotationList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Rotation"}}
    Advance:
      type: object
      properties:
        from: {$ref: "#/components/schemas/Phase"}
        force: {type: boolean, description: Step past whatever blocks; the audit trail names it.}
    Rotation:
      type: object
      required: [ca, mode, phase, from, to, manual, nodes, nodes_done, blocked, blockers, next, started_at, phase_since]
      properties:
        ca: {type: string}
        mode: {$ref: "#/components/schemas/RotationMode"}
        phase: {$ref: "#/components/schemas/Phase"}
        from: {type: integer, description: The generation that goes.}
        to: {type: integer, description: The generation that comes.}
        manual: {type: boolean, description: Whether the present step waits for `advance` even when nothing blocks it.}
        compromised: {type: boolean}
        rolled_back: {type: boolean}
        csr: {type: string, description: What the outside root must sign in phase `pending`.}
        nodes: {type: integer}
        nodes_done: {type: integer}
        blocked: {type: integer, description: How many nodes and other holders block the step.}
        blockers: {type: array, items: {$ref: "#/components/schemas/Blocker"}, description: The first 100.}
        next: {type: string, description: What happens next or what to do.}
        warnings: {$ref: "#/components/schemas/Strings"}
        started_at: {type: string, format: date-time}
        phase_since: {type: string, format: date-time}
    Blocker:
      type: object
      required: [name, reason]
      properties:
        name: {type: string}
        reason: {type: string}

    Role:
      type: string
      description: "`node` and `kubelet` are certificates; the others are tokens."
      enum: [admin, operator, signer, viewer, enroll, kube-signer, node, kubelet]
    TokenSpec:
      type: object
      required: [role]
      properties:
        role: {$ref: "#/components/schemas/Role"}
        cluster: {type: string}
        description: {type: string}
        ttl: {type: string, description: "Default: 1h for `enroll`, 90d for `kube-signer` (which renews itself), else no expiry."}
        profiles: {type: array, items: {type: string}, description: What a `signer` may sign.}
        node: {type: string, description: The one node of an `enroll` token.}
        roles: {type: array, items: {type: string}, description: The roles of the nodes that join with a group `enroll` token.}
        names: {type: array, items: {type: string}, description: Patterns of names that join without approval.}
        ip_ranges: {type: array, items: {type: string}, description: Addresses that join without approval.}
        url: {type: string, description: "Where nodes reach this service, for the snippet. Default: where this request was sent."}
    Token:
      type: object
      required: [id, role, created_at, created_by]
      properties:
        id: {type: string}
        token: {type: string, description: The secret; only in the reply that creates it.}
        role: {$ref: "#/components/schemas/Role"}
        cluster: {type: string}
        description: {type: string}
        profiles: {$ref: "#/components/schemas/Strings"}
        node: {type: string}
        roles: {$ref: "#/components/schemas/Strings"}
        names: {$ref: "#/components/schemas/Strings"}
        ip_ranges: {$ref: "#/components/schemas/Strings"}
        created_at: {type: string, format: date-time}
        created_by: {type: string}
        expires_at: {type: string, format: date-time}
        trust_sha256: {type: string, description: With a new `enroll` token the SHA-256 fingerprint of the service's root certificate.}
        snippet: {type: string, description: With a new `enroll` token a shell script that enrols the node with curl and openssl.}

    CertificateState: {type: string, enum: [current, superseded, revoked, expired]}
    Certificate:
      type: object
      required: [serial, cluster, ca, generation, profile, holder, state, subject, key_sha256, not_before, not_after, issued_at, requester]
      properties:
        serial: {type: string}
        cluster: {type: string}
        ca: {type: string}
        generation: {type: integer}
        profile: {type: string}
        holder: {type: string}
        state: {$ref: "#/components/schemas/CertificateState"}
        subject: {type: string}
        dns_names: {$ref: "#/components/schemas/Strings"}
        ips: {$ref: "#/components/schemas/Strings"}
        uris: {$ref: "#/components/schemas/Strings"}
        key_sha256: {type: string}
        not_before: {type: string, format: date-time}
        not_after: {type: string, format: date-time}
        issued_at: {type: string, format: date-time}
        requester: {type: string}
        parent: {type: string, description: "The serial of the certificate with which it was obtained, if any. A token is named by `requester`."}
        on_behalf_of: {type: string, description: The Kubernetes requester.}
        source: {type: string}
        class: {$ref: "#/components/schemas/Class"}
        imported: {type: boolean}
        revoked_at: {type: string, format: date-time}
        revocation_reason: {type: string}
        certificate: {type: string, description: PEM; not in lists.}
        chain: {type: string, description: The issuing generation and the CAs above it as PEM; not in lists.}
    RevokeRequest:
      type: object
      properties:
        reason: {type: string, description: "`unspecified` (the default), `keyCompromise`, `affiliationChanged`, `superseded`, `cessationOfOperation` or `privilegeWithdrawn`."}
        dry_run: {type: boolean, description: "List what would end, and change nothing."}
    RevokeSelection:
      type: object
      description: Give one of `certificate`, `holder` and `key`.
      properties:
        certificate: {type: string, description: PEM.}
        cluster: {type: string, description: Needed with `holder`.}
        holder: {type: string}
        profile: {type: string, description: Narrows `holder`.}
        key: {type: string, description: "A public key, certificate or CSR as PEM, or `key_sha256`."}
        reason: {type: string}
        dry_run: {type: boolean, description: "List what would end, and change nothing."}
    Revocation:
      type: object
      required: [revoked, already_revoked]
      properties:
        revoked: {type: array, items: {type: string}, description: The serials that this call revoked.}
        already_revoked: {type: integer}
        certificates: {type: array, items: {$ref: "#/components/schemas/RevokedCertificate"}, description: "The first 1,000 of `revoked`."}
        tokens_revoked: {type: integer}
        tokens: {type: array, items: {type: string}, description: The IDs of the tokens that this call revoked.}
        dry_run: {type: boolean, description: "Nothing was changed, and the rest says what would be."}
        warnings: {type: array, items: {type: string}, description: "Who will not honour the revocation, and what does help."}
    RevokedCertificate:
      type: object
      required: [serial, cluster, profile, holder]
      properties:
        serial: {type: string}
        cluster: {type: string}
        profile: {type: string}
        holder: {type: string}
    Expiry:
      type: object
      required: [cluster, profile, holder, serial, not_before, not_after]
      properties:
        cluster: {type: string}
        profile: {type: string}
        holder: {type: string}
        serial: {type: string}
        not_before: {type: string, format: date-time}
        not_after: {type: string, format: date-time}
        not_installed: {type: boolean, description: A newer certificate was issued and the node still reports this one.}
    AuditEvent:
      type: object
      required: [time, actor, action]
      properties:
        time: {type: string, format: date-time}
        cluster: {type: string}
        actor: {type: string}
        source: {type: string}
        action: {type: string}
        target: {type: string}
        detail: {type: string}

    ClusterList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Cluster"}}
        next_cursor: {type: string, description: Absent on the last page.}

    NodeList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Node"}}
        next_cursor: {type: string, description: Absent on the last page.}

    ProfileList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Profile"}}
        next_cursor: {type: string, description: Absent on the last page.}

    RequestList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Request"}}
        next_cursor: {type: string, description: Absent on the last page.}

    CAList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/CA"}}
        next_cursor: {type: string, description: Absent on the last page.}

    TokenList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Token"}}
        next_cursor: {type: string, description: Absent on the last page.}

    CertificateList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Certificate"}}
        next_cursor: {type: string, description: Absent on the last page.}

    ExpiryList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Expiry"}}
        next_cursor: {type: string, description: Absent on the last page.}
        cas:
          type: array
          description: On the first page, the CAs whose active generation is due, or ends within the time given.
          items: {$ref: "#/components/schemas/CAExpiry"}
    CAExpiry:
      type: object
      required: [cluster, ca, not_after]
      properties:
        cluster: {type: string}
        ca: {type: string}
        not_after: {type: string, format: date-time, description: When it or a CA above it expires.}

    AuditList:
      type: object
      required: [items]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/AuditEvent"}}
        next_cursor: {type: string, description: Absent on the last page.}
