package access

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/x509"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

const cachedCallers = 1 << 14

// Authority authenticates callers and manages tokens.
type Authority struct {
	store *store.Store
	// known holds, by proof, the credentials that were good when last checked.
	known    *lru.Cache[[32]byte, *Caller]
	failures *throttle
}

// New makes an Authority.
func New(s *store.Store) *Authority {
	known, _ := lru.New[[32]byte, *Caller](cachedCallers)
	return &Authority{store: s, known: known, failures: newThrottle()}
}

// Presented is what a request came with. A token takes precedence over a certificate.
type Presented struct {
	Token       string
	Certificate *x509.Certificate
	Source      string
}

func unauthenticated(format string, args ...any) error {
	return problem.New(problem.Unauthenticated, format, args...)
}

var (
	errUnknownToken       = unauthenticated("the token is unknown or was revoked. Ask for a new one; a lost admin token is replaced with: caserver recover-admin")
	errUnknownCertificate = unauthenticated("the client certificate is not a credential. Only a \"node\" or \"kubelet\" certificate that this service issued to a registered node is one; otherwise send a token.")
)

// proof hashes a whole credential, so that equal proofs mean the same credential.
func (p Presented) proof() (proof [32]byte) {
	if p.Token != "" {
		return hashToken(p.Token)
	}
	if p.Certificate != nil {
		return sha256.Sum256(p.Certificate.Raw)
	}
	return proof
}

// hashToken needs no salt or stretching, since a token has 130 random bits. The prefix keeps the bytes of a
// certificate, which are public, from passing as a token.
func hashToken(token string) [32]byte { return sha256.Sum256([]byte("token\x00" + token)) }

// Remembered returns the caller as it was when last checked, or nil. It may have been revoked since, so this is
// only for calls whose own query checks again, and for reporting that the database is away.
func (a *Authority) Remembered(p Presented) *Caller {
	known, ok := a.known.Get(p.proof())
	if !ok || !known.ExpiresAt.IsZero() && !known.ExpiresAt.After(a.store.Now()) {
		return nil
	}
	caller := *known
	caller.Source = p.Source
	return &caller
}

// Authenticate checks a credential against the database.
func (a *Authority) Authenticate(ctx context.Context, p Presented) (*Caller, error) {
	proof := p.proof()
	if !a.known.Contains(proof) {
		done, err := a.failures.admit(ctx, p.Source)
		if err != nil {
			return nil, err
		}
		defer done()
	}
	caller, err := a.check(ctx, p, proof)
	if problem.CodeOf(err) == problem.Unauthenticated {
		a.known.Remove(proof)
		return nil, a.failures.count(p.Source, err)
	}
	if err != nil {
		return nil, err
	}
	a.known.Add(proof, new(*caller))
	caller.Source = p.Source
	return caller, nil
}

func (a *Authority) check(ctx context.Context, p Presented, proof [32]byte) (*Caller, error) {
	switch {
	case p.Token != "":
		id, ok := tokenID(p.Token)
		if !ok {
			return nil, unauthenticated("the Authorization header does not hold a caserver token. Send the whole token, as: Authorization: Bearer cas_…")
		}
		return a.token(ctx, &a.store.Reader, id, &proof)
	case p.Certificate != nil:
		return a.certificate(ctx, &a.store.Reader, pki.SerialOf(p.Certificate.SerialNumber), &proof)
	}
	return nil, unauthenticated("the request has no credential. Send a token as: Authorization: Bearer TOKEN, or present a node's certificate.")
}

// Recheck returns a caller that was authenticated earlier as it is now, and fails if its credential has ended.
// Only its source and its token ID or serial are read.
func (a *Authority) Recheck(ctx context.Context, r *store.Reader, c *Caller) (fresh *Caller, err error) {
	switch {
	case c.TokenID != "":
		fresh, err = a.token(ctx, r, c.TokenID, nil)
	case c.Serial != nil:
		fresh, err = a.certificate(ctx, r, c.Serial, nil)
	default:
		return c, nil
	}
	if problem.CodeOf(err) == problem.Unauthenticated {
		a.known.Remove(c.proof)
	}
	if err != nil {
		return nil, err
	}
	if a.known.Contains(fresh.proof) {
		a.known.Add(fresh.proof, new(*fresh))
	}
	fresh.Source = c.Source
	return fresh, nil
}

const tokenPrefix = "cas_"

// IsToken reports whether the text has the form of a token.
func IsToken(text string) bool {
	_, ok := tokenID(text)
	return ok
}

func tokenID(token string) (string, bool) {
	rest, ours := strings.CutPrefix(token, tokenPrefix)
	id, secret, _ := strings.Cut(rest, "_")
	return id, ours && len(id) == idLength && secret != "" && strings.Trim(id, "abcdefghijklmnopqrstuvwxyz234567") == ""
}

// token and certificate say why a credential has ended only to one who has it. Proof is nil where that was shown earlier.
func (a *Authority) token(ctx context.Context, r *store.Reader, id string, proof *[32]byte) (*Caller, error) {
	t, err := r.Token(ctx, id)
	switch {
	case err != nil:
		return nil, err
	case t == nil || proof != nil && subtle.ConstantTimeCompare(proof[:], t.SecretHash) != 1:
		return nil, errUnknownToken
	case !t.ExpiresAt.IsZero() && !t.ExpiresAt.After(a.store.Now()):
		return nil, unauthenticated("the token expired on %s. Ask for a new one.", t.ExpiresAt.Format(time.RFC3339))
	}
	return &Caller{
		Actor: store.Actor{Name: "token:" + t.ID}, Role: t.Role, ClusterID: t.ClusterID, Cluster: t.Cluster, Node: t.Node,
		ExpiresAt: t.ExpiresAt, TokenID: t.ID, Scope: t.Scope, proof: [32]byte(t.SecretHash),
	}, nil
}

// certificate recognises a certificate by being the very bytes that were issued, so neither its subject nor a
// CA's signature counts for anything. The TLS handshake has proved its key.
func (a *Authority) certificate(ctx context.Context, r *store.Reader, serial pki.Serial, proof *[32]byte) (*Caller, error) {
	c, err := r.Credential(ctx, serial)
	if err != nil {
		return nil, err
	}
	if c == nil || proof != nil && *proof != sha256.Sum256(c.DER) || c.Profile != policy.NodeProfile && c.Profile != policy.KubeletProfile {
		return nil, errUnknownCertificate
	}
	const remedy = "Enrol the node again with a new token."
	switch {
	case c.Revoked:
		return nil, unauthenticated("the client certificate was revoked. %s", remedy)
	case !c.NotAfter.After(a.store.Now()):
		return nil, unauthenticated("the client certificate expired on %s. %s", c.NotAfter.UTC().Format(time.RFC3339), remedy)
	// A node that was switched off during a routine rotation must be able to come back.
	case c.Retired && (c.Compromised || c.Profile != policy.NodeProfile):
		return nil, unauthenticated("the client certificate is from a retired generation of its CA. %s", remedy)
	}
	caller := &Caller{
		Actor: store.Actor{Name: "node:" + c.Node}, Role: node, ClusterID: c.ClusterID, Cluster: c.Cluster, Node: c.Node,
		ExpiresAt: c.NotAfter.UTC(), Serial: serial, ClusterRevision: c.ClusterRevision, proof: sha256.Sum256(c.DER),
	}
	if c.Profile == policy.KubeletProfile {
		caller.Name, caller.Role = "kubelet:"+c.Node, kubelet
	}
	return caller, nil
}
