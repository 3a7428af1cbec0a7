// Package revocation ends certificates, tokens and nodes, with what descends from them, and publishes the revocation lists.
package revocation

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"sync"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// Service is safe for concurrent use.
type Service struct {
	Store  *store.Store
	Signer *signer.Signer

	// crls has a *cachedCRL for each crlKey.
	crls sync.Map
}

// A Selection names certificates by exactly one of Certificate, Holder and Key. Cluster, and with Holder also
// Profile, narrow it.
type Selection struct {
	// Certificate is PEM.
	Certificate string
	Cluster     string
	Holder      string
	// Key is a public key, a certificate, a CSR or a key's hash.
	Key     string
	Profile string
}

// Options say why certificates are revoked.
type Options struct {
	Reason string
	// DryRun lists what would end, and changes nothing.
	DryRun bool
}

// Certificate revokes one serial.
func (s *Service) Certificate(ctx context.Context, caller *access.Caller, serial string, o Options) (*Result, error) {
	certificate, err := caller.FindCertificate(ctx, &s.Store.Reader, serial)
	if err != nil {
		return nil, err
	}
	return s.bySerial(ctx, caller, certificate, o)
}

func (s *Service) bySerial(ctx context.Context, caller *access.Caller, certificate *ca.Certificate, o Options) (*Result, error) {
	return s.change(ctx, caller.Actor, certificate.Cluster, o, func(e *ending, reason pki.Reason) error {
		e.expiredToo = true
		return e.selected(ctx, []pki.Serial{certificate.Serial}, reason)
	})
}

// Selection revokes by certificate file, by holder or by key.
func (s *Service) Selection(ctx context.Context, caller *access.Caller, sel Selection, o Options) (*Result, error) {
	given := slices.DeleteFunc([]string{sel.Certificate, sel.Holder, sel.Key}, func(text string) bool { return text == "" })
	if len(given) != 1 || sel.Profile != "" && sel.Holder == "" {
		return nil, problem.New(problem.Invalid, "give exactly one of certificate, holder and key; profile goes only with holder")
	}
	// A cluster that is named narrows the search, as a credential's own does.
	scoped := *caller
	if _, err := caller.Narrow(ctx, &s.Store.Reader, sel.Cluster); err != nil {
		return nil, err
	} else if sel.Cluster != "" {
		scoped.Cluster, _ = policy.ParseLabel("cluster", sel.Cluster)
	}
	switch {
	case sel.Holder != "":
		return s.byHolder(ctx, &scoped, sel, o)
	case sel.Key != "":
		return s.byKey(ctx, &scoped, sel, o)
	}
	chain, err := pki.ParseCertificates([]byte(sel.Certificate))
	if err != nil {
		return nil, problem.New(problem.Invalid, "certificate: %v", err)
	}
	if slices.ContainsFunc(chain[1:], func(c *x509.Certificate) bool { return !c.IsCA }) {
		return nil, problem.New(problem.Invalid, "certificate holds several leaves; revoke them one at a time")
	}
	certificate, err := scoped.FindCertificate(ctx, &s.Store.Reader, pki.SerialOf(chain[0].SerialNumber).String())
	if problem.CodeOf(err) == problem.NotFound || err == nil && !bytes.Equal(certificate.DER, chain[0].Raw) {
		return nil, problem.New(problem.NotFound, "the certificate for %.200q is not one that this service issued or imported. A CA's own certificate is ended by rotating the CA.", chain[0].Subject)
	} else if err != nil {
		return nil, err
	}
	return s.bySerial(ctx, caller, certificate, o)
}

func (s *Service) byHolder(ctx context.Context, caller *access.Caller, sel Selection, o Options) (*Result, error) {
	if caller.Cluster == "" {
		return nil, problem.New(problem.Invalid, "a holder belongs to a cluster; give cluster")
	}
	holder, err := policy.ParseHolder(sel.Holder)
	if err != nil {
		return nil, err
	}
	if sel.Profile != "" {
		if sel.Profile, err = policy.ParseLabel("profile", sel.Profile); err != nil {
			return nil, err
		}
	}
	return s.change(ctx, caller.Actor, caller.Cluster, o, func(e *ending, reason pki.Reason) error {
		serials, err := e.tx.SerialsOfHolder(ctx, holder, sel.Profile)
		if err == nil {
			err = e.selected(ctx, serials, reason)
		}
		if err == nil && len(e.seen) == 0 {
			err = problem.New(problem.NotFound, "%.100q holds no such certificate in cluster %q. Check the holder with: caserver certificate list --cluster %s", holder, caller.Cluster, caller.Cluster)
		}
		return err
	})
}

func (s *Service) byKey(ctx context.Context, caller *access.Caller, sel Selection, o Options) (*Result, error) {
	hash, isDigest := pki.ParseDigest(sel.Key)
	if !isDigest {
		keys, err := pki.ParsePublicKeys([]byte(sel.Key))
		if err != nil {
			return nil, problem.New(problem.Invalid, "key: %v. Give a public key, a certificate, a CSR or key_sha256.", err)
		}
		hash = pki.HashKey(keys[0])
	}
	owner, err := s.Store.Key(ctx, hash)
	if err != nil {
		return nil, err
	}
	if owner == nil || owner.Holder == "" || !caller.Sees(owner.Cluster) {
		return nil, problem.New(problem.NotFound, "no certificate was issued for the key %s. A CA's own key is ended by rotating the CA as compromised.", pki.KeyHash(hash))
	}
	return s.change(ctx, caller.Actor, owner.Cluster, o, func(e *ending, reason pki.Reason) error {
		e.keys = [][]byte{hash[:]}
		serials, err := e.tx.SerialsOfKeys(ctx, e.keys)
		if err != nil {
			return err
		}
		return e.selected(ctx, serials, reason)
	})
}

// Token revokes a token, and the enrolment tokens that an operator's made. As compromised it ends all that descends
// from it, even if the token itself has ended already.
func (s *Service) Token(ctx context.Context, caller *access.Caller, id string, compromised, dryRun bool) (*Result, error) {
	t, err := caller.FindToken(ctx, s.Store, id)
	switch {
	case err != nil:
		return nil, err
	case compromised && caller.Role == ca.RoleEnroll:
		return nil, problem.New(problem.Forbidden, "a token cannot declare itself compromised. Use an operator's token.")
	case t.Revoked && !compromised:
		return nil, access.ErrNoToken
	}
	return s.change(ctx, caller.Actor, t.Cluster, Options{DryRun: dryRun}, func(e *ending, _ pki.Reason) error {
		if compromised {
			e.tx.Record("token.compromise", t.ID, "role %s; all that descends from it is revoked", t.Role)
			return e.descendants(ctx, []string{t.ID}, nil, "token "+t.ID+" is compromised")
		}
		if err := e.tokens(ctx, []string{t.ID}, ""); err != nil {
			return err
		}
		// An admin's tokens stay, or the admin's own could never be replaced.
		if t.Role == ca.RoleOperator {
			made, err := e.tx.TokensMadeBy(ctx, t.ID)
			if err == nil {
				err = e.tokens(ctx, made, "token "+t.ID+", which made it, was revoked")
			}
			if err != nil {
				return err
			}
		}
		obtained, err := e.tx.HasObtained(ctx, t.ID, nil)
		if obtained && t.ID != caller.TokenID {
			e.warn("What the token obtained stays valid, and a node or kubelet certificate among that renews itself. If the token may have leaked: caserver token revoke " + t.ID + " --compromised")
		}
		return err
	})
}

var errDryRun = problem.New(problem.Conflict, "the dry run is over")

// change runs end under the lock of a cluster, or with "" of the whole service. A dry run takes the same steps and
// rolls them back, so the two cannot come to differ.
func (s *Service) change(ctx context.Context, by ca.Actor, cluster string, o Options, end func(*ending, pki.Reason) error) (result *Result, err error) {
	reason, err := pki.ParseReason(o.Reason)
	if err != nil {
		return nil, problem.New(problem.Invalid, "%v", err)
	}
	run := func(tx *store.Tx, c *ca.Cluster) error {
		e := newEnding(tx, c)
		result, e.DryRun = &e.Result, o.DryRun
		if err := end(e, reason); err != nil || !o.DryRun {
			return err
		}
		return errDryRun
	}
	if cluster == "" {
		err = s.Store.ChangeService(ctx, by, func(tx *store.Tx) error { return run(tx, nil) })
	} else {
		err = s.Store.Change(ctx, by, cluster, run)
	}
	if err != nil && !errors.Is(err, errDryRun) {
		return nil, err
	}
	return result, nil
}
