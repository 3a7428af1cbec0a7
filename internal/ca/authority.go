package ca

import (
	"crypto"
	"crypto/x509"
	"slices"
	"time"

	"caserver/internal/pki"
	"caserver/internal/problem"
)

// The CAs that a cluster comes with.
const (
	KubernetesCA = "kubernetes"
	EtcdCA       = "etcd"
	FrontProxyCA = "front-proxy"
	NodeCA       = "node"
	ServingCA    = "serving"
	// ServiceAccount is kept as a CA without certificates, so that it rotates by the same steps.
	ServiceAccount = "service-account"
)

// KubeadmCAs are the CAs whose certificates Kubernetes and etcd consume.
var KubeadmCAs = []string{KubernetesCA, EtcdCA, FrontProxyCA}

// ServiceAccountKeyType is the default, since not every consumer of a key set takes ECDSA.
const ServiceAccountKeyType = pki.KeyTypeRSA2048

// ServiceAccountRoles are the roles whose nodes hold the service-account key.
var ServiceAccountRoles = []string{ControlPlane}

// A CA is a named authority, or a cluster's service-account keys.
type CA struct {
	ID   int64
	Name string
	// Generations are in the order of their numbers, which start at 1.
	Generations []*Generation
	// Rotation is the latest one, or nil.
	Rotation *Rotation
}

// A GenerationState is how far a generation has come in its life.
type GenerationState string

const (
	// GenerationPending waits for an outside root's signature.
	GenerationPending GenerationState = "pending"
	// GenerationStaged is in the bundle, and does not sign yet.
	GenerationStaged GenerationState = "staged"
	GenerationActive GenerationState = "active"
	// GenerationRetiring is still in the bundle, and signs only its own CRL.
	GenerationRetiring GenerationState = "retiring"
	// GenerationRetired has left the bundle, and its key is destroyed.
	GenerationRetired GenerationState = "retired"
)

// A Generation is one key of a CA, with its certificate.
type Generation struct {
	ID          int64
	Cluster, CA string
	Number      int
	State       GenerationState
	PublicKey   crypto.PublicKey
	KeyHash     pki.KeyHash
	SealedKey   []byte
	MasterKeyID string
	// Chain is the certificate and then its issuers. It is empty while pending, and for a service-account key.
	Chain []*x509.Certificate
	// Cross leads from this generation to its predecessors.
	Cross       []*x509.Certificate
	CSR         []byte
	Compromised bool
	CreatedAt   time.Time
	// Intermediates are what a holder sends after its leaf, expired ones included.
	Intermediates []*x509.Certificate
}

// Generation returns nil for a number that the CA does not have.
func (a *CA) Generation(number int) *Generation {
	if number < 1 || number > len(a.Generations) {
		return nil
	}
	return a.Generations[number-1]
}

// Active returns the generation that signs. There is none until an outside root has signed a new CA's first one.
func (a *CA) Active() (*Generation, error) {
	for _, g := range a.Generations {
		if g.State == GenerationActive {
			return g, nil
		}
	}
	return nil, problem.New(problem.CAUnusable, "CA %q waits for its outside root's signature. Hand the certificate back with: caserver ca complete", a.Name)
}

// Trusted lists the generations in the bundle, the active one first.
func (a *CA) Trusted() []*Generation {
	var trusted []*Generation
	for _, g := range a.Generations {
		switch g.State {
		case GenerationActive:
			trusted = slices.Insert(trusted, 0, g)
		case GenerationStaged, GenerationRetiring:
			trusted = append(trusted, g)
		}
	}
	return trusted
}

// Lineage lists the IDs of the generations that have the key of one of the given. A renewal keeps the key,
// so the leaves of all of them stand or fall together.
func (a *CA) Lineage(of ...*Generation) []int64 {
	ids := []int64{}
	for _, g := range a.Generations {
		if slices.ContainsFunc(of, func(other *Generation) bool { return other.KeyHash == g.KeyHash }) {
			ids = append(ids, g.ID)
		}
	}
	return ids
}

// Bundle is the PEM of every trusted generation: its certificate, or a service-account key's public half.
func (a *CA) Bundle() []byte {
	var bundle []byte
	for _, g := range a.Trusted() {
		if len(g.Chain) > 0 {
			bundle = append(bundle, pki.EncodeChain(g.Chain[:1])...)
		} else {
			der, _ := x509.MarshalPKIXPublicKey(g.PublicKey)
			bundle = append(bundle, pki.Encode("PUBLIC KEY", der)...)
		}
	}
	return bundle
}

// Fingerprint is how a report names the generation. It is empty while pending.
func (g *Generation) Fingerprint() string {
	switch {
	case len(g.Chain) > 0:
		return pki.Fingerprint(g.Chain[0].Raw)
	case len(g.CSR) > 0:
		return ""
	}
	return g.KeyHash.KeyID()
}

// KeyType names the algorithm and size of the generation's key.
func (g *Generation) KeyType() string { return pki.DescribeKey(g.PublicKey) }

// NotAfter is when the generation's certificate, or one above it, expires. It is zero if there is none.
func (g *Generation) NotAfter() time.Time {
	if len(g.Chain) == 0 {
		return time.Time{}
	}
	return pki.ChainEnd(g.Chain)
}
