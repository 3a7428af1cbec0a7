package cli

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"caserver/client"
	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/openapi"
)

type reasonFlag struct {
	Reason string `placeholder:"REASON" help:"unspecified (the default), keyCompromise, affiliationChanged, superseded, cessationOfOperation or privilegeWithdrawn."`
}

type dryRevokeFlag struct {
	DryRun bool `help:"List what would end, and change nothing."`
}

type revokeCmd struct {
	Serial  string `arg:"" optional:"" help:"The serial, in any spelling that openssl prints."`
	File    string `short:"f" placeholder:"FILE" help:"The certificate in this file or kubeconfig."`
	Holder  string `placeholder:"NAME" help:"All certificates of this holder."`
	Cluster string `short:"c" placeholder:"NAME" env:"CASERVER_CLUSTER" help:"With --holder: the cluster."`
	Profile string `placeholder:"NAME" help:"With --holder: only this profile's."`
	Key     string `placeholder:"FILE|SHA256" help:"All certificates with this key, given as a key, certificate or CSR. Only its hash is sent."`
	reasonFlag
	dryRevokeFlag
}

func (revokeCmd) Help() string {
	return `With keyCompromise every certificate with the same key is revoked, with all that was obtained with them, and the key is never signed again. Read the warnings: etcd honours a revocation list, and kube-apiserver does not.

	caserver revoke 4f1c09a2d7e8b35566f0c1d2e3a4b5c6d7 --reason superseded
	caserver revoke --file apiserver-etcd-client.crt
	caserver revoke --holder db1.db.example.com -c data
	caserver revoke --key leaked.key --reason keyCompromise --dry-run`
}

func (c *revokeCmd) Validate() error {
	switch {
	case len(present(c.Serial, c.File, c.Holder, c.Key)) != 1:
		return errors.New("give one of a serial, --file, --holder and --key")
	case c.Holder != "" && c.Cluster == "":
		return errors.New("--holder needs --cluster")
	case c.Holder == "" && c.Profile != "":
		return errors.New("--profile narrows only --holder")
	}
	return nil
}

func (c *revokeCmd) Run(ctx context.Context, a *app, api *client.Client) (err error) {
	selection := openapi.RevokeSelection{Reason: c.Reason, DryRun: c.DryRun}
	switch _, isHash := pki.ParseDigest(c.Key); {
	case c.Serial != "":
		if _, err := pki.ParseSerial(c.Serial); err != nil {
			return fmt.Errorf("%w, or name a certificate with --file", err)
		}
		return a.showRevocation(api.RevokeCertificate(ctx, c.Serial, openapi.RevokeRequest{Reason: c.Reason, DryRun: c.DryRun}))
	case c.Holder != "":
		selection.Cluster, selection.Holder, selection.Profile = c.Cluster, c.Holder, c.Profile
	case isHash:
		selection.Key = c.Key
	case c.Key != "":
		if selection.Key, err = parseInput(a, c.Key, hashAnyKey); err != nil {
			return err
		}
	default:
		leaf, err := parseInput(a, c.File, parseLeaf)
		if err != nil {
			return err
		}
		selection.Certificate = string(pki.EncodeCertificates(leaf.Raw))
	}
	return a.showRevocation(api.Revoke(ctx, selection))
}

var kubeconfigField = regexp.MustCompile(`\bcontexts"?\s*:`)

// parseLeaf finds the one certificate that is not a CA's in a certificate file or kubeconfig.
func parseLeaf(data []byte) (*x509.Certificate, error) {
	if kubeconfigField.MatchString(pki.Text(data)) {
		config, err := kubeadm.ParseKubeconfig(data)
		if err != nil {
			return nil, err
		}
		if data = config.Certificate; len(data) == 0 {
			return nil, errors.New("this kubeconfig has no certificate inside it; name the certificate's own file")
		}
	}
	certificates, err := pki.ParseCertificates(data)
	if err != nil {
		return nil, err
	}
	switch leaves := slices.DeleteFunc(certificates, func(c *x509.Certificate) bool { return c.IsCA }); len(leaves) {
	case 0:
		return nil, errors.New("it is a CA's certificate; see: caserver ca --help")
	case 1:
		return leaves[0], nil
	default:
		return nil, fmt.Errorf("it holds %d certificates besides CAs; give them one at a time", len(leaves))
	}
}

func hashAnyKey(data []byte) (string, error) {
	if key, err := pki.ParsePrivateKey(data); err == nil {
		return pki.HashKey(key.Public()).String(), nil
	}
	if leaf, err := parseLeaf(data); err == nil {
		return pki.HashKey(leaf.PublicKey).String(), nil
	}
	keys, err := pki.ParsePublicKeys(data)
	if err != nil {
		return "", err
	}
	if len(keys) > 1 {
		return "", fmt.Errorf("it holds %d keys; give them one at a time", len(keys))
	}
	return pki.HashKey(keys[0]).String(), nil
}

var revokedCertificates = table[openapi.RevokedCertificate]{header: "SERIAL CLUSTER PROFILE HOLDER", row: func(c openapi.RevokedCertificate) []any {
	return []any{c.Serial, c.Cluster, c.Profile, c.Holder}
}}

// showRevocation takes the results of a call, and prints what it ended or would end.
func (a *app) showRevocation(r *openapi.Revocation, err error) error {
	switch {
	case err != nil:
		return err
	case a.wantsJSON():
		return a.printJSON(r)
	}
	ended := count(len(r.Revoked), "certificate") + when(r.TokensRevoked > 0, " and "+count(r.TokensRevoked, "token"))
	summary := record{{"Revoked", ended}}
	if r.DryRun {
		summary = record{{"Dry run", "nothing was changed"}, {"Would revoke", ended}}
	}
	summary = append(summary, field{"Already revoked", when(r.AlreadyRevoked > 0, count(r.AlreadyRevoked, "certificate"))})
	if err := summary.write(a.stdout); err != nil {
		return err
	}
	revokedCertificates.writeRows(a.stdout, r.Certificates, true)
	// The reply describes only the first certificates, and has the serials of all.
	undescribed := r.Revoked[min(len(r.Certificates), len(r.Revoked)):]
	return slices.Concat(each("Serial", undescribed), each("Token", r.Tokens), each("Warning", r.Warnings)).write(a.stdout)
}
