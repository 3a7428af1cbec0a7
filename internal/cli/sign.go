package cli

import (
	"cmp"
	"context"
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

// signingFlags are those of every command that obtains certificates.
type signingFlags struct {
	inCluster
	TTL  string `placeholder:"DURATION" help:"The lifetime, such as 24h or 30d. Default: the profile's."`
	Wait bool   `help:"If the request needs approval, wait for the decision."`
}

// pollInterval is how often a command asks again while it waits on people or nodes.
const pollInterval = 500 * time.Millisecond

func pause(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(pollInterval):
		return nil
	}
}

// sign returns a pending result only without --wait. An outage of the service does not end the wait.
func (f signingFlags) sign(ctx context.Context, a *app, api *client.Client, profile string, request openapi.SignRequest) (*openapi.SignResult, error) {
	request.TTL = f.TTL
	result, err := api.Sign(ctx, f.Cluster, profile, request)
	if err == nil && f.Wait && result.Status == openapi.SignStatusPending {
		waiting := *result.Request
		a.note("%s", f.pendingText(&waiting))
		for err == nil && result.Status == openapi.SignStatusPending || client.Temporary(err) {
			// Asking after that would open a new request.
			if time.Until(waiting.ExpiresAt) < 2*pollInterval {
				return nil, fmt.Errorf("request %s expired before anyone decided it", waiting.ID)
			}
			if err := pause(ctx); err != nil {
				return nil, fmt.Errorf("stopped waiting; request %s stays in the queue", waiting.ID)
			}
			answered := err == nil
			if result, err = api.Sign(ctx, f.Cluster, profile, request); answered && client.Temporary(err) && ctx.Err() == nil {
				a.note("The service does not answer; still waiting.")
			}
		}
	}
	if err != nil {
		return nil, err
	}
	a.warn(result.Warnings)
	return result, nil
}

func (f signingFlags) pendingText(r *openapi.Request) string {
	return fmt.Sprintf("Request %s waits for approval: %s. Someone else approves it with: caserver request approve %[1]s -c %[3]s", r.ID, strings.TrimSuffix(r.Reason, "."), f.Cluster)
}

type signCmd struct {
	Profile string `arg:"" help:"The profile that builds the certificate."`
	CSR     string `arg:"" optional:"" help:"The request, as PEM, DER or base64. Default: standard input, unless --key is given."`
	signingFlags
	Node       string   `placeholder:"NAME" help:"The node that the certificate is for, unless the credential names it."`
	Holder     string   `placeholder:"NAME" help:"Who holds a certificate that belongs to no node. Default: its CN or first name."`
	Key        string   `placeholder:"FILE" help:"Make the request from this private key, which is created if it is missing."`
	CommonName string   `name:"cn" placeholder:"NAME" help:"With --key: the common name to ask for."`
	Org        []string `sep:"none" placeholder:"GROUP" help:"With --key: an O to ask for."`
	SAN        []string `placeholder:"NAME" help:"With --key: a DNS name, address or URI to ask for."`
	DryRun     bool     `help:"Show what would be issued, and change nothing."`
	outFlag
}

func (signCmd) Help() string {
	return `Prints the certificate and then its intermediates as PEM. A profile for nodes knows the names, so an empty request will do. If the request waits for approval the exit code is 3, and the same command fetches the certificate later.

	caserver sign apiserver -c prod --node cp1 --key apiserver.key --out apiserver.crt
	caserver sign postgres db1.csr -c data --dry-run
	caserver sign postgres -c data --key db1.key --san db1.db.example.com --out db1.crt --wait`
}

func (c *signCmd) Validate() error {
	switch {
	case c.Key != "" && c.CSR != "":
		return errors.New("give a CSR or --key, not both")
	case c.Key == "" && (c.CommonName != "" || len(c.Org)+len(c.SAN) > 0):
		return errors.New("--cn, --org and --san need --key, since a CSR has its own names")
	case c.Key != "" && filepath.Clean(c.Key) == filepath.Clean(c.Out):
		return errors.New("--key and --out must be different files")
	}
	return nil
}

func (c *signCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	out, err := a.openOutput(c.Out, publicMode)
	if err != nil {
		return err
	}
	csr, madeKey, err := c.request(a)
	if err != nil {
		return err
	}
	result, err := c.sign(ctx, a, api, c.Profile, openapi.SignRequest{CSR: string(csr), Node: c.Node, Holder: c.Holder, DryRun: c.DryRun})
	if err != nil {
		// After any other failure a certificate may exist, and only this key can fetch it.
		if madeKey && !client.Temporary(err) {
			os.Remove(c.Key)
		}
		return err
	}
	if result.Status == openapi.SignStatusDryRun {
		return show(a, func(r *openapi.SignResult) record { return describePlan(r.Plan) })(result, nil)
	}
	if result.Status == openapi.SignStatusIssued && (out.isFile() || !a.wantsJSON()) {
		if err := out.commit([]byte(result.Certificate + result.Chain)); err != nil {
			return fmt.Errorf("certificate %s was issued, and not saved: %w", result.Serial, err)
		}
		if out.isFile() {
			a.note("Wrote %s: serial %s, expires %s.", c.Out, result.Serial, moment(result.NotAfter))
		}
	}
	if a.wantsJSON() {
		err = a.printJSON(result)
	}
	if result.Status == openapi.SignStatusPending {
		a.note("%s", c.pendingText(result.Request))
		return exitError{exitWaiting, errors.New("there is no certificate yet; run this again once it is approved, or add --wait")}
	}
	return err
}

// request returns the CSR as PEM, and whether it made the key file.
func (c *signCmd) request(a *app) (csr []byte, madeKey bool, err error) {
	if c.Key == "" {
		if c.CSR == "" && isTerminal(a.stdin) {
			return nil, false, errors.New("name a CSR file, or give --key FILE to make the request here")
		}
		parsed, err := parseInput(a, cmp.Or(c.CSR, "-"), pki.ParseCSR)
		if err != nil {
			return nil, false, err
		}
		return pki.Encode("CERTIFICATE REQUEST", parsed.DER), false, nil
	}
	key, err := parseInput(a, c.Key, pki.ParsePrivateKey)
	missing := errors.Is(err, fs.ErrNotExist)
	if missing {
		key, err = pki.GenerateKey(pki.KeyTypeP256)
	}
	if err != nil {
		return nil, false, err
	}
	if csr, err = newRequest(key, c.CommonName, c.Org, c.SAN); err != nil || !missing || c.DryRun {
		return csr, false, err
	}
	return csr, true, a.save(c.Key, privateMode, func() ([]byte, error) { return pki.EncodePrivateKey(key) })
}

func newRequest(key crypto.Signer, commonName string, organizations, names []string) ([]byte, error) {
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: commonName}}
	// Subject.Organization would sort the values.
	for _, organization := range organizations {
		template.Subject.ExtraNames = append(template.Subject.ExtraNames, pkix.AttributeTypeAndValue{Type: pki.OIDOrganization, Value: organization})
	}
	for _, name := range names {
		if ip, err := pki.ParseIP(name); err == nil {
			template.IPAddresses = append(template.IPAddresses, ip.AsSlice())
		} else if uri, err := url.Parse(name); err == nil && strings.Contains(name, "://") {
			template.URIs = append(template.URIs, uri)
		} else if host, err := pki.ParseDNSName(name); err == nil {
			template.DNSNames = append(template.DNSNames, host)
		} else {
			return nil, fmt.Errorf("--san: %w", err)
		}
	}
	return pki.NewCSR(key, template)
}

func describePlan(p *openapi.Plan) record {
	if p == nil {
		return nil
	}
	return record{
		{"CA", p.CA}, {"Holder", p.Holder}, {"Subject", p.Subject}, {"Usages", p.Usages}, {"DNS names", p.DNSNames}, {"IPs", p.IPs}, {"URIs", p.URIs},
		{"Not before", p.NotBefore}, {"Not after", moment(p.NotAfter)}, {"Needs approval", p.Waits},
	}
}
