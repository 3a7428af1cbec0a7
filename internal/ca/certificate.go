package ca

import (
	"time"

	"caserver/internal/pki"
	"caserver/internal/problem"
)

// A Class is what a node's request is for, as Kubernetes tells them apart. Other requests have none.
type Class string

const (
	// ClassNodeClient is a first certificate, by a token.
	ClassNodeClient Class = "nodeclient"
	// ClassSelfNodeClient and ClassSelfNodeServer are asked for with the node's own certificate.
	ClassSelfNodeClient Class = "selfnodeclient"
	ClassSelfNodeServer Class = "selfnodeserver"
)

// A CertificateState is what a certificate is at some time.
type CertificateState string

const (
	CertificateCurrent    CertificateState = "current"
	CertificateSuperseded CertificateState = "superseded"
	CertificateRevoked    CertificateState = "revoked"
	CertificateExpired    CertificateState = "expired"
)

// A Certificate is the record of one that was issued or imported.
type Certificate struct {
	Serial                          pki.Serial
	ClusterID, GenerationID, NodeID int64
	Cluster, CA, Profile, Holder    string
	KeyHash                         pki.KeyHash
	NotBefore, NotAfter, IssuedAt   time.Time
	By                              Actor
	// Parent is the certificate that the requester showed, to this service or to Kubernetes, if that is known.
	Parent pki.Serial
	// OnBehalfOf is the Kubernetes user for whom kube-signer asked.
	OnBehalfOf string
	Class      Class
	Imported   bool
	DER        []byte

	// Names are written for searching, and not read back.
	Names []string

	// The rest is only read. Newest says that the holder has no later certificate of this profile.
	Generation int
	Newest     bool
	RevokedAt  time.Time
	Reason     pki.Reason
}

// State says what the certificate is at a time.
func (c *Certificate) State(now time.Time) CertificateState {
	switch {
	case !c.RevokedAt.IsZero():
		return CertificateRevoked
	case !c.NotAfter.After(now):
		return CertificateExpired
	case c.Newest:
		return CertificateCurrent
	}
	return CertificateSuperseded
}

// An Expiry is the certificate that a holder uses: the one that its node reports, else its newest.
type Expiry struct {
	Cluster, Profile, Holder string
	Serial                   pki.Serial
	NotBefore, NotAfter      time.Time
	// NotInstalled says that the holder has a newer one.
	NotInstalled bool
}

// A Tally holds one cluster's totals.
type Tally struct {
	// InUse counts certificates in use; Due and Expired are separate parts of it.
	InUse, Due, Expired int
	// Agents counts those that stay running; Silent and Failing are separate parts of it.
	Agents, Silent, Failing int
	Pending                 int
	OldestPending           time.Time
}

// A KeyConflict is why a key cannot be used for a holder or a CA.
type KeyConflict struct {
	Cause KeyConflictCause
	// Holder is who has the key.
	Holder string
}

// A KeyConflictCause is one of the words of the SQL function key_conflict.
type KeyConflictCause string

const (
	KeyOfCA           KeyConflictCause = "ca"
	KeyCompromised    KeyConflictCause = "compromised"
	KeyOfOtherCluster KeyConflictCause = "cluster"
	KeyOfOtherHolder  KeyConflictCause = "holder"
)

// Refusal words the conflict for one who sent a CSR.
func (k KeyConflict) Refusal() error {
	const remedy = "Make a new key on the machine that will use it."
	switch k.Cause {
	case KeyOfCA:
		return problem.New(problem.KeyInUse, "the CSR's key is that of a CA or a service account. %s", remedy)
	case KeyCompromised:
		return problem.New(problem.KeyCompromised, "the CSR's key was revoked as compromised. %s", remedy)
	case KeyOfOtherCluster:
		return problem.New(problem.KeyInUse, "the CSR's key belongs to a holder in another cluster, and a key has one holder. %s", remedy)
	}
	return problem.New(problem.KeyInUse, "the CSR's key belongs to %.100q, and a key has one holder. %s", k.Holder, remedy)
}

// KeyOfLiveCluster is the refusal of a key that is, or was, that of a CA in another cluster.
func KeyOfLiveCluster(caName, cluster string) error {
	return problem.New(problem.CAInvalid, "the key for CA %q is a key of cluster %q too, so whoever can sign in one cluster could act in the other. Rotate it in one of them first, or use a new key.", caName, cluster)
}

// IsCredential reports whether a profile's certificates authenticate to this service.
func IsCredential(profile string) bool { return profile == NodeProfile || profile == KubeletProfile }

// KeyTaken is the refusal of a key that has a conflict as the key of a CA.
func KeyTaken(caName string) error {
	return problem.New(problem.CAInvalid, "the key for CA %q belongs to an issued certificate, or was declared compromised. Use a new key.", caName)
}
