package registry

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/go-jose/go-jose/v4"

	"caserver/internal/access"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

// published finds a CA that has something to publish, even while the database is away.
func (r *Registry) published(ctx context.Context, cluster, name string) (*store.CA, *store.Generation, error) {
	c, err := r.Store.LastKnownCluster(ctx, cluster)
	if err != nil {
		return nil, nil, err
	}
	return c.Signing(name)
}

// Bundle returns every trusted generation of a CA as PEM, the active one first.
func (r *Registry) Bundle(ctx context.Context, cluster, name string) ([]byte, error) {
	ca, _, err := r.published(ctx, cluster, name)
	if err != nil {
		return nil, err
	}
	return ca.Bundle(), nil
}

// Chain returns a CA's active certificate as PEM, followed if asked by the outside CAs above it.
func (r *Registry) Chain(ctx context.Context, cluster, name string, withIssuers bool) ([]byte, error) {
	_, g, err := r.published(ctx, cluster, name)
	if err != nil {
		return nil, err
	}
	if withIssuers {
		return pki.EncodeChain(g.Chain), nil
	}
	return pki.EncodeChain(g.Chain[:1]), nil
}

func (r *Registry) serviceAccount(ctx context.Context, cluster string) (*store.CA, error) {
	c, err := r.Store.LastKnownCluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return c.CA(policy.ServiceAccount)
}

// ServiceAccountPublicKeys returns the content of sa.pub.
func (r *Registry) ServiceAccountPublicKeys(ctx context.Context, cluster string) ([]byte, error) {
	ca, err := r.serviceAccount(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return ca.Bundle(), nil
}

var tokenAlgorithms = map[string]jose.SignatureAlgorithm{"ecdsa-p256": jose.ES256, "ecdsa-p384": jose.ES384, "ecdsa-p521": jose.ES512}

// JWKS returns the same keys as the API server publishes them.
func (r *Registry) JWKS(ctx context.Context, cluster string) ([]byte, error) {
	ca, err := r.serviceAccount(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return json.Marshal(jose.JSONWebKeySet{Keys: store.Map(ca.Trusted(), func(g *store.Generation) jose.JSONWebKey {
		algorithm, isECDSA := tokenAlgorithms[pki.KeyType(g.PublicKey)]
		if !isECDSA {
			algorithm = jose.RS256
		}
		return jose.JSONWebKey{Key: g.PublicKey, KeyID: g.KeyHash.KeyID(), Algorithm: string(algorithm), Use: "sig"}
	})})
}

// ServiceAccountKey returns the content of sa.key, once the read is in the audit trail.
func (r *Registry) ServiceAccountKey(ctx context.Context, caller *access.Caller, cluster string) (key []byte, err error) {
	err = r.Store.Change(ctx, caller.Actor, cluster, func(tx *store.Tx, c *store.Cluster) error {
		if caller.Role != openapi.RoleAdmin {
			if err := checkKeyHolder(ctx, tx, c, caller); err != nil {
				return err
			}
		}
		ca, err := c.CA(policy.ServiceAccount)
		if err != nil {
			return err
		}
		g, err := ca.Active()
		if err != nil {
			return err
		}
		tx.Record("service-account.read", g.Fingerprint(), "generation %d", g.Number)
		key, err = r.Signer.ServiceAccountKey(g)
		return err
	})
	if err != nil {
		return nil, err
	}
	return key, nil
}

func checkKeyHolder(ctx context.Context, tx *store.Tx, c *store.Cluster, caller *access.Caller) error {
	n, err := tx.Node(ctx, c, caller.Node)
	if err != nil {
		return err
	}
	if n == nil || n.CutOff || !n.Has(policy.ServiceAccountRoles...) {
		return problem.New(problem.Forbidden, "sa.key can sign a token for any service account, so only a control-plane node gets it. Others need only sa.pub.")
	}
	waits := c.Holds(openapi.ClassNodeClient) || slices.ContainsFunc(c.Profiles, func(p *policy.Profile) bool {
		return p.Name == policy.NodeProfile && p.Approval == openapi.ApprovalManual
	})
	if caller.Role != openapi.RoleEnroll || !waits {
		return nil
	}
	// The key is as strong as any certificate, so it must not be a way round approval.
	approved, err := tx.HasClaim(ctx, n, caller.Name+"/")
	if err == nil && !approved {
		err = problem.New(problem.Forbidden, "enrolment needs approval in cluster %q. Ask for a certificate first, and for sa.key once that is approved.", c.Name)
	}
	return err
}
