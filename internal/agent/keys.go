package agent

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

// A nextKey is a key that waits for its certificate. It is on disk before its CSR is sent, because a token and an
// approval are each valid for one key only. While the file exists, a pass renews the certificate with this key.
type nextKey struct{ file }

const nextKeySuffix = ".next.key"

func nextKeyIn(dir, profile string) nextKey {
	return nextKey{file{path: homePath(dir, profile+nextKeySuffix), private: true}}
}

func (a *Agent) nextKey(profile string) nextKey { return nextKeyIn(a.options.Dir, profile) }

func (n nextKey) load() crypto.Signer {
	key, _ := pki.ParsePrivateKey(n.read())
	return key
}

func (n nextKey) loadOrCreate(keyType openapi.KeyType) (crypto.Signer, error) {
	if key := n.load(); key != nil {
		return key, nil
	}
	key, err := pki.GenerateKey(pki.KeyType(keyType))
	if err != nil {
		return nil, err
	}
	data, err := pki.EncodePrivateKey(key)
	if err != nil {
		return nil, err
	}
	return key, n.write(data)
}

// isWaiting reports whether the key still needs a certificate. It deletes a key that was installed just before the
// agent was killed.
func (n nextKey) isWaiting(installed *credential) bool {
	return n.discardIfUsedBy(installed) == nil && n.exists()
}

func (n nextKey) discardIfUsedBy(c *credential) error {
	if key := n.load(); key != nil && pki.SameKey(key.Public(), c.key.Public()) {
		return n.discard()
	}
	return nil
}

func (n nextKey) discard() error {
	if err := os.Remove(n.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// AskForNewKeys makes the next pass on a folder give new keys to some profiles, or to "all". It works while an agent runs.
func AskForNewKeys(dir string, profiles []string, keyType openapi.KeyType) error {
	s, err := loadState(homePath(dir, "state.json"))
	if err != nil {
		return err
	}
	if len(s.Kept) == 0 {
		return fmt.Errorf("the agent keeps no key in %s yet; check --dir, or run it without --new-key", dir)
	}
	chosen := map[string]bool{}
	for _, profile := range profiles {
		switch profile = label(profile); {
		case profile == "all":
			for _, kept := range s.Kept {
				chosen[kept] = true
			}
		case slices.Contains(s.Kept, profile):
			chosen[profile] = true
		default:
			return fmt.Errorf("the agent renews no profile %.64q here; name all, or some of: %s", profile, strings.Join(s.Kept, ", "))
		}
	}
	for profile := range maps.Keys(chosen) {
		if _, err := nextKeyIn(dir, profile).loadOrCreate(keyType); err != nil {
			return err
		}
	}
	return nil
}

// awaitsApproval is the answer to a request that a person must approve.
type awaitsApproval struct{ *openapi.Request }

func (w awaitsApproval) Error() string {
	return fmt.Sprintf("request %s for profile %s waits for approval: %s", w.ID, w.Profile, w.Reason)
}

// obtain gets a certificate for the key of keep, or for a new key where keep is nil or the service refuses its key.
func (a *Agent) obtain(ctx context.Context, caller *client.Client, profile string, keep *credential) (*credential, error) {
	requested := &x509.CertificateRequest{}
	if keep != nil {
		if issued, err := a.sign(ctx, caller, profile, keep.key, requested); !keyRefused(err) {
			return issued, err
		}
	}
	return a.obtainFor(ctx, caller, profile, a.nextKey(profile), requested)
}

// obtainFor gets a certificate for a waiting key, which it makes if need be.
func (a *Agent) obtainFor(ctx context.Context, caller *client.Client, profile string, next nextKey, requested *x509.CertificateRequest) (*credential, error) {
	key, err := next.loadOrCreate(a.options.KeyType)
	if err != nil {
		return nil, err
	}
	issued, err := a.sign(ctx, caller, profile, key, requested)
	if keyRefused(err) {
		err = errors.Join(err, next.discard())
	} else if client.Code(err) == string(problem.RequestDenied) {
		err = fmt.Errorf("%w (to ask again with another key, delete %s)", err, next.path)
	}
	return issued, err
}

func keyRefused(err error) bool {
	return slices.Contains([]problem.Code{problem.KeyInUse, problem.KeyCompromised, problem.KeyNotAllowed}, problem.Code(client.Code(err)))
}

func (a *Agent) sign(ctx context.Context, caller *client.Client, profile string, key crypto.Signer, requested *x509.CertificateRequest) (*credential, error) {
	csr, err := pki.NewCSR(key, requested)
	if err != nil {
		return nil, err
	}
	result, err := caller.Sign(ctx, a.state.Cluster, profile, openapi.SignRequest{CSR: string(csr), Node: a.state.Node})
	if err != nil {
		return nil, fromService(err)
	}
	if result.Status == openapi.SignStatusPending && result.Request != nil {
		return nil, awaitsApproval{result.Request}
	}
	for _, warning := range result.Warnings {
		a.log.Warn(warning, "profile", profile)
	}
	chain, err := pki.ParseCertificates([]byte(result.Certificate + "\n" + result.Chain))
	if err != nil {
		return nil, fmt.Errorf("the service's certificate: %w", err)
	}
	issued := newCredential(key, chain)
	if issued == nil {
		return nil, errors.New("the service's certificate is for another key")
	}
	return issued, nil
}
