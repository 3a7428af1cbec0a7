package server

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/issuance"
	"caserver/internal/pki"
	"caserver/internal/store"
)

// HTTPS says where the service's own certificate comes from.
type HTTPS struct {
	// Names are added to the loopback names in a certificate from the system cluster.
	Names []string
	// CertFile and KeyFile hold an operator's certificate instead, and TrustFile the CAs that verify it.
	CertFile, KeyFile, TrustFile string
}

func (h HTTPS) own() bool { return h.CertFile == "" }

func (h HTTPS) check() error {
	if (h.CertFile == "") != (h.KeyFile == "") || h.own() && h.TrustFile != "" {
		return errors.New("--tls-cert-file and --tls-key-file go together, and --tls-trust-file only with them")
	}
	for _, name := range h.Names {
		if _, err := pki.ParseHost(name); err != nil {
			return fmt.Errorf("--tls-name: %w; give a name or address without https:// or a port", err)
		}
	}
	return nil
}

// identity is the certificate that the service presents, which it keeps current.
type identity struct {
	server *Server
	names  []string

	present  atomic.Pointer[tls.Certificate]
	supplied atomic.Pointer[[]*x509.Certificate]

	refreshing sync.Mutex
	issuer     int64
	written    []byte
}

// forHandshake looks at the wall clock, since no timer runs while the machine sleeps.
func (i *identity) forHandshake(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if i.server.config.HTTPS.own() && !validAt(i.present.Load().Leaf, i.server.store.Now()) {
		ctx, cancel := context.WithTimeout(hello.Context(), 5*time.Second)
		defer cancel()
		// The background job reports a failure, and the old certificate tells the client what is wrong.
		i.refresh(ctx)
	}
	return i.present.Load(), nil
}

func validAt(leaf *x509.Certificate, now time.Time) bool {
	return !now.Before(leaf.NotBefore) && now.Before(leaf.NotAfter)
}

// refresh renews or rereads the certificate if need be, and keeps trust.pem in step.
func (i *identity) refresh(ctx context.Context) (err error) {
	i.refreshing.Lock()
	defer i.refreshing.Unlock()
	if i.server.config.HTTPS.own() {
		err = i.renew(ctx)
	} else {
		err = i.reread()
	}
	if err != nil {
		return err
	}
	roots, _, err := i.trust(ctx)
	bundle, storage := pki.EncodeChain(roots), i.server.config.Storage
	switch {
	case err != nil:
	case len(roots) == 0:
		if err = os.Remove(storage.path(TrustFile)); errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
	case !bytes.Equal(bundle, i.written):
		if err = storage.write(TrustFile, bundle, 0o644); err == nil {
			i.written = bundle
		}
	}
	return err
}

func (i *identity) servingCA(ctx context.Context) (*ca.CA, *ca.Generation, error) {
	system, err := i.server.store.LastKnownCluster(ctx, ca.SystemCluster)
	if err != nil {
		return nil, nil, err
	}
	return system.Signing(ca.ServingCA)
}

func (i *identity) trust(ctx context.Context) (present, past []*x509.Certificate, err error) {
	if supplied := i.supplied.Load(); supplied != nil {
		return *supplied, nil, nil
	}
	authority, _, err := i.servingCA(ctx)
	if err != nil {
		return nil, nil, err
	}
	for _, g := range authority.Generations {
		if g.State == ca.GenerationRetired && len(g.Chain) > 0 && !g.Compromised {
			past = append(past, g.Chain[0])
		}
	}
	return store.Map(authority.Trusted(), func(g *ca.Generation) *x509.Certificate { return g.Chain[0] }), past, nil
}

// renew goes through the one signing path, each time with a new key that never leaves memory.
func (i *identity) renew(ctx context.Context) error {
	_, active, err := i.servingCA(ctx)
	if err != nil {
		return err
	}
	now := i.server.store.Now()
	if present := i.present.Load(); present != nil && i.issuer == active.ID && validAt(present.Leaf, now) {
		// A certificate that ends with its CA would gain nothing.
		if leaf := present.Leaf; now.Before(pki.RenewAfter(leaf.NotBefore, leaf.NotAfter)) || leaf.NotAfter.Equal(pki.ChainEnd(active.Chain)) {
			if revoked, err := i.isRevoked(ctx, leaf); !revoked {
				return err
			}
		}
	}
	if err := i.server.api.Rotation.ReviveServing(ctx); err != nil {
		return err
	}
	key, err := pki.GenerateKey(pki.KeyTypeP256)
	if err != nil {
		return err
	}
	template := &x509.CertificateRequest{}
	for _, name := range i.names {
		if ip, err := netip.ParseAddr(name); err == nil {
			template.IPAddresses = append(template.IPAddresses, ip.AsSlice())
		} else {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	template.Subject.CommonName = template.DNSNames[0]
	csr, err := pki.NewCSR(key, template)
	if err != nil {
		return err
	}
	result, err := i.server.api.Issuance.Sign(ctx, access.Service().Cached(), issuance.Request{
		Cluster: ca.SystemCluster, Profile: ca.ServingProfile, SignRequest: ca.SignRequest{CSR: string(csr), Holder: ca.ServiceActor.Name},
	})
	if err != nil {
		return fmt.Errorf("the service's own certificate: %w", err)
	}
	leaf, err := x509.ParseCertificate(result.Certificate.DER)
	if err == nil {
		i.issuer = active.ID
		i.present.Store(keyPair(append([]*x509.Certificate{leaf}, result.Intermediates...), key))
	}
	return err
}

// isRevoked asks the database, since any replica may have taken the revocation. A certificate that a restore has
// forgotten counts too, because nobody could revoke it.
func (i *identity) isRevoked(ctx context.Context, leaf *x509.Certificate) (bool, error) {
	record, err := i.server.store.Certificate(ctx, pki.SerialOf(leaf.SerialNumber))
	if err != nil {
		return false, err
	}
	return record == nil || !record.RevokedAt.IsZero(), nil
}

func keyPair(chain []*x509.Certificate, key any) *tls.Certificate {
	return &tls.Certificate{Certificate: store.Map(chain, func(c *x509.Certificate) []byte { return c.Raw }), PrivateKey: key, Leaf: chain[0]}
}

func readAs[T any](flag, path string, parse func([]byte) (T, error)) (value T, err error) {
	data, err := os.ReadFile(path)
	if err == nil {
		value, err = parse(data)
	}
	if err != nil {
		err = fmt.Errorf("%s %s: %w", flag, path, err)
	}
	return value, err
}

// reread keeps the present certificate while the files are half replaced.
func (i *identity) reread() error {
	files := i.server.config.HTTPS
	chain, err := readAs("--tls-cert-file", files.CertFile, pki.ParseCertificates)
	if err != nil {
		return err
	}
	key, err := readAs("--tls-key-file", files.KeyFile, pki.ParsePrivateKey)
	if err != nil {
		return err
	}
	if !pki.SameKey(key.Public(), chain[0].PublicKey) {
		return errors.New("--tls-key-file is not the key of the first certificate in --tls-cert-file")
	}
	var roots []*x509.Certificate
	if files.TrustFile != "" {
		if roots, err = readAs("--tls-trust-file", files.TrustFile, pki.ParseCertificates); err != nil {
			return err
		}
		at := slices.IndexFunc(roots, func(root *x509.Certificate) bool {
			return slices.ContainsFunc(chain, func(c *x509.Certificate) bool { return pki.SignedBy(c, root) })
		})
		if at < 0 {
			return errors.New("no CA in --tls-trust-file signed the chain in --tls-cert-file; add the root, or the missing intermediate")
		}
		roots[0], roots[at] = roots[at], roots[0]
	}
	i.present.Store(keyPair(chain, key))
	i.supplied.Store(&roots)
	return nil
}
