package registry

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/go-jose/go-jose/v4"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// published finds a CA that has something to publish, even while the database is down.
func (r *Registry) published(ctx context.Context, cluster, name string) (*ca.CA, *ca.Generation, error) {
	c, err := r.Store.LastKnownCluster(ctx, cluster)
	if err != nil {
		return nil, nil, err
	}
	return c.Signing(name)
}

// Bundle returns every trusted generation of a CA as PEM, the active one first.
func (r *Registry) Bundle(ctx context.Context, cluster, name string) ([]byte, error) {
	authority, _, err := r.published(ctx, cluster, name)
	if err != nil {
		return nil, err
	}
	return authority.Bundle(), nil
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

func (r *Registry) serviceAccount(ctx context.Context, cluster string) (*ca.CA, error) {
	c, err := r.Store.LastKnownCluster(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return c.CA(ca.ServiceAccount)
}

// ServiceAccountPublicKeys returns the content of sa.pub.
func (r *Registry) ServiceAccountPublicKeys(ctx context.Context, cluster string) ([]byte, error) {
	authority, err := r.serviceAccount(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return authority.Bundle(), nil
}

var tokenAlgorithms = map[string]jose.SignatureAlgorithm{"ecdsa-p256": jose.ES256, "ecdsa-p384": jose.ES384, "ecdsa-p521": jose.ES512}

// JWKS returns the same keys as the API server publishes them.
func (r *Registry) JWKS(ctx context.Context, cluster string) ([]byte, error) {
	authority, err := r.serviceAccount(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return json.Marshal(jose.JSONWebKeySet{Keys: store.Map(authority.Trusted(), func(g *ca.Generation) jose.JSONWebKey {
		algorithm, isECDSA := tokenAlgorithms[g.KeyType()]
		if !isECDSA {
			algorithm = jose.RS256
		}
		return jose.JSONWebKey{Key: g.PublicKey, KeyID: g.KeyHash.KeyID(), Algorithm: string(algorithm), Use: "sig"}
	})})
}

// ServiceAccountKey returns the content of sa.key, once the read is in the audit trail.
func (r *Registry) ServiceAccountKey(ctx context.Context, caller *access.Caller, cluster string) (key []byte, err error) {
	err = r.Store.Change(ctx, caller.Actor, cluster, func(tx *store.Tx, c *ca.Cluster) error {
		// Under the lock, a credential that is being ended is either refused here or found to have read the key.
		caller, err := r.Authenticator.Recheck(ctx, &tx.Reader, caller)
		if err != nil {
			return err
		}
		if caller.Spent {
			return caller.ErrSpent()
		}
		if caller.Role != ca.RoleAdmin {
			if err := checkKeyHolder(ctx, tx, c, caller); err != nil {
				return err
			}
		}
		authority, err := c.CA(ca.ServiceAccount)
		if err != nil {
			return err
		}
		g, err := authority.Active()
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

func checkKeyHolder(ctx context.Context, tx *store.Tx, c *ca.Cluster, caller *access.Caller) error {
	n, err := tx.Node(ctx, c, caller.Node)
	if err != nil {
		return err
	}
	if n == nil || n.Revoked || !n.Has(ca.ServiceAccountRoles...) {
		return problem.New(problem.Forbidden, "sa.key can sign a token for any service account, so only a control-plane node gets it. Others need only sa.pub.")
	}
	if caller.Role == ca.RoleNode && n.Renewal == ca.RenewalBlocked {
		return problem.New(problem.RenewalBlocked, "an operator has stopped node %q from renewing, so it gets no sa.key. To undo that: caserver node admission %s --cluster %s --renewal auto", n.Name, n.Name, c.Name)
	}
	needsApproval := c.Admission.NeedsApproval(ca.ClassNodeClient) || slices.ContainsFunc(c.Profiles, func(p *ca.Profile) bool {
		return p.Name == ca.NodeProfile && p.Approval == ca.ApprovalManual
	})
	if caller.Role != ca.RoleEnroll || !needsApproval {
		return nil
	}
	// The key is as strong as any certificate, so it must not be a way round approval.
	approved, err := tx.HasUsed(ctx, n, caller.Name+"/")
	if err == nil && !approved {
		err = problem.New(problem.Forbidden, "enrolment needs approval in cluster %q. Ask for a certificate first, and for sa.key once that is approved.", c.Name)
	}
	return err
}
