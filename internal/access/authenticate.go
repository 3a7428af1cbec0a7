package access

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/x509"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

const maxCachedCredentials = 1 << 14

// Records are the stored credentials. Each method returns nil for one that does not exist.
type Records interface {
	Token(ctx context.Context, id string) (*ca.Token, error)
	ClientCertificate(ctx context.Context, serial pki.Serial) (*ca.ClientCertificate, error)
}

// An Authenticator says who a caller is. It is safe for concurrent use.
type Authenticator struct {
	records Records
	now     func() time.Time
	// cache holds, by proof, the credentials that were good when last checked.
	cache    *lru.Cache[[32]byte, *Caller]
	failures *throttle
}

// NewAuthenticator makes one with an empty cache.
func NewAuthenticator(records Records, now func() time.Time) *Authenticator {
	cache, _ := lru.New[[32]byte, *Caller](maxCachedCredentials)
	return &Authenticator{records: records, now: now, cache: cache, failures: newThrottle()}
}

// Presented is what a request came with. With a token, a certificate counts only if the token has
// enrolled that certificate's node. What they obtain then descends from both.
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

// Cached returns a credential as it was when last checked, if that is known and it has not expired.
func (a *Authenticator) Cached(p Presented) (CachedCredential, bool) {
	known, ok := a.cache.Get(p.proof())
	// What a node's enrolment token may do changes with its use, and with the certificate that comes with it.
	if !ok || known.enrolsNode() || !known.ExpiresAt.IsZero() && !known.ExpiresAt.After(a.now()) {
		return CachedCredential{}, false
	}
	caller := *known
	caller.Source = p.Source
	return caller.Cached(), true
}

// Authenticate checks a credential against the database.
func (a *Authenticator) Authenticate(ctx context.Context, p Presented) (*Caller, error) {
	proof := p.proof()
	if !a.cache.Contains(proof) {
		done, err := a.failures.wait(ctx, p.Source)
		if err != nil {
			return nil, err
		}
		defer done()
	}
	caller, err := a.check(ctx, p, proof)
	if problem.CodeOf(err) == problem.Unauthenticated {
		a.cache.Remove(proof)
		return nil, a.failures.count(p.Source, err)
	}
	if err != nil {
		return nil, err
	}
	a.cache.Add(proof, new(*caller))
	caller.Source = p.Source
	return caller, nil
}

func (a *Authenticator) check(ctx context.Context, p Presented, proof [32]byte) (*Caller, error) {
	switch {
	case p.Token != "":
		id, ok := tokenID(p.Token)
		if !ok {
			return nil, unauthenticated("the Authorization header does not hold a caserver token. Send the whole token, as: Authorization: Bearer cas_…")
		}
		caller, err := a.token(ctx, a.records, id, &proof)
		if err != nil || p.Certificate == nil {
			return caller, err
		}
		return caller, a.addIdentity(ctx, a.records, caller, pki.SerialOf(p.Certificate.SerialNumber), new(sha256.Sum256(p.Certificate.Raw)))
	case p.Certificate != nil:
		return a.certificate(ctx, a.records, pki.SerialOf(p.Certificate.SerialNumber), &proof)
	}
	return nil, unauthenticated("the request has no credential. Send a token as: Authorization: Bearer TOKEN, or present a node's certificate.")
}

// Recheck returns a caller that was authenticated earlier as it is now, and fails if its credential has ended.
// Only its kind, its source and its token ID or serial are read. A kind that is not known is refused.
func (a *Authenticator) Recheck(ctx context.Context, r Records, c *Caller) (fresh *Caller, err error) {
	switch c.Kind {
	case KindToken:
		if fresh, err = a.token(ctx, r, c.TokenID, nil); err == nil && c.Serial != nil {
			err = a.addIdentity(ctx, r, fresh, c.Serial, nil)
		}
	case KindCertificate:
		fresh, err = a.certificate(ctx, r, c.Serial, nil)
	case KindService:
		return Service(), nil
	default:
		return nil, unauthenticated("the credential is of a kind that this service does not know. Send a token, or present a node's certificate.")
	}
	if problem.CodeOf(err) == problem.Unauthenticated {
		a.cache.Remove(c.proof)
	}
	if err != nil {
		return nil, err
	}
	if a.cache.Contains(fresh.proof) {
		a.cache.Add(fresh.proof, new(*fresh))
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
func (a *Authenticator) token(ctx context.Context, r Records, id string, proof *[32]byte) (*Caller, error) {
	t, err := r.Token(ctx, id)
	switch {
	case err != nil:
		return nil, err
	case t == nil || t.Revoked || proof != nil && subtle.ConstantTimeCompare(proof[:], t.SecretHash) != 1:
		return nil, errUnknownToken
	case !t.ExpiresAt.IsZero() && !t.ExpiresAt.After(a.now()):
		return nil, unauthenticated("the token expired on %s. Ask for a new one.", t.ExpiresAt.Format(time.RFC3339))
	}
	return &Caller{
		Kind: KindToken, Actor: ca.Actor{Name: ca.TokenActor(t.ID)}, Role: t.Role, ClusterID: t.ClusterID, Cluster: t.Cluster, Node: t.Node,
		ExpiresAt: t.ExpiresAt, TokenID: t.ID, Scope: t.Scope, ClusterRevision: t.ClusterRevision, Spent: t.Enrolled, proof: [32]byte(t.SecretHash),
	}, nil
}

// addIdentity lets a spent enrolment token be used on, if the certificate that comes with it is that node's identity.
// Any other certificate is ignored.
func (a *Authenticator) addIdentity(ctx context.Context, r Records, caller *Caller, serial pki.Serial, proof *[32]byte) error {
	if !caller.Spent {
		return nil
	}
	identity, err := a.certificate(ctx, r, serial, proof)
	switch {
	case problem.IsRefusal(err):
		return nil
	case err != nil:
		return err
	case identity.Role == node && identity.ClusterID == caller.ClusterID && identity.Node == caller.Node:
		caller.Serial, caller.Spent = serial, false
	}
	return nil
}

// certificate recognises a certificate by being the very bytes that were issued, so neither its subject nor a
// CA's signature counts for anything. The TLS handshake has proved its key.
func (a *Authenticator) certificate(ctx context.Context, r Records, serial pki.Serial, proof *[32]byte) (*Caller, error) {
	c, err := r.ClientCertificate(ctx, serial)
	if err != nil {
		return nil, err
	}
	if c == nil || proof != nil && *proof != sha256.Sum256(c.DER) {
		return nil, errUnknownCertificate
	}
	if !ca.IsCredential(c.Profile) {
		return nil, errUnknownCertificate
	}
	const remedy = "Enrol the node again with a new token."
	switch {
	case c.Revoked:
		return nil, unauthenticated("the client certificate was revoked. %s", remedy)
	case !c.NotAfter.After(a.now()):
		return nil, unauthenticated("the client certificate expired on %s. %s", c.NotAfter.UTC().Format(time.RFC3339), remedy)
	// Whoever had the CA's key may have had this certificate signed through Kubernetes, and must not carry it over.
	case c.Compromised && c.Profile == ca.KubeletProfile:
		return nil, unauthenticated("the kubelet's certificate is from a generation of its CA that is compromised. Get a new one with the node's own certificate.")
	// A node that was switched off during a routine rotation must be able to come back.
	case c.Retired && (c.Compromised || c.Profile != ca.NodeProfile):
		return nil, unauthenticated("the client certificate is from a retired generation of its CA. %s", remedy)
	}
	caller := &Caller{
		Kind: KindCertificate, Actor: ca.Actor{Name: "node:" + c.Node}, Role: node, ClusterID: c.ClusterID, Cluster: c.Cluster, Node: c.Node,
		ExpiresAt: c.NotAfter.UTC(), Serial: serial, ClusterRevision: c.ClusterRevision, proof: sha256.Sum256(c.DER),
	}
	if c.Profile == ca.KubeletProfile {
		caller.Name, caller.Role = "kubelet:"+c.Node, kubelet
	}
	return caller, nil
}
