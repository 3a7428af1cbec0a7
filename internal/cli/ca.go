package cli

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

type caCmd struct {
	Create      caCreateCmd      `cmd:"" help:"Create a CA, on its own or under an outside root."`
	Import      caImportCmd      `cmd:"" help:"Import a CA's certificate and key."`
	CSR         caCSRCmd         `cmd:"" help:"Print the request that an outside root must sign."`
	Complete    caCompleteCmd    `cmd:"" help:"Hand back the certificate that an outside root made."`
	List        caListCmd        `cmd:"" help:"List a cluster's CAs and their generations."`
	Show        caShowCmd        `cmd:"" help:"Show a CA's generations and how far each is trusted."`
	Bundle      caBundleCmd      `cmd:"" help:"Print what peers should trust: every trusted generation, active first."`
	Certificate caCertificateCmd `cmd:"" help:"Print the active generation's certificate."`
	CRL         caCRLCmd         `cmd:"" help:"Print the revocation list."`
	Rotate      caRotateCmd      `cmd:"" help:"Replace or renew a CA with no outage, showing progress."`
	Rotation    rotationCmd      `cmd:"" help:"Follow, advance, abort or roll back a rotation."`
}

type caArg struct {
	Name string `arg:"" name:"ca" help:"The CA's name."`
	inCluster
}

func describeCA(ca *openapi.CA) record {
	r := record{{"CA", ca.Name}}
	for _, g := range ca.Generations {
		r = append(r, record{
			{fmt.Sprint("Generation ", g.Number), present(string(g.State), string(g.TrustState), g.KeyType, when(g.Compromised, "compromised"))},
			{"  Subject", g.Subject}, {"  Issuer", when(g.Issuer != g.Subject, g.Issuer)}, {"  Not after", moment(g.NotAfter)}, {"  Fingerprint", g.Fingerprint},
			{"  Next", when(g.State == openapi.GenerationStatePending, "have the outside root sign what `caserver ca csr` prints, then run `caserver ca complete`")},
		}...)
	}
	return r
}

// newCAFlags describe a CA whose key the service makes.
type newCAFlags struct {
	keyTypeFlag
	TTL      string `placeholder:"DURATION" help:"The CA's lifetime. Default: 3650d."`
	External bool   `help:"Hand out a CSR for an outside root to sign."`
}

type caCreateCmd struct {
	caArg
	newCAFlags
}

func (caCreateCmd) Help() string {
	return `A CA that exists is left as it is; to replace one, rotate it.

	caserver ca create db -c data
	caserver ca create db -c data --external`
}

func (c *caCreateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	// On a CA that exists, the same call would start a rotation.
	if existing, err := api.GetCA(ctx, c.Cluster, c.Name); err == nil && c.External && pendingRequest(existing) == "" {
		return fmt.Errorf("CA %q exists. To move it under an outside root: caserver ca rotate %[1]s -c %s --external", c.Name, c.Cluster)
	} else if err != nil && !isMissing(err) {
		return err
	}
	return show(a, describeCA)(api.PutCA(ctx, c.Cluster, c.Name, openapi.CASpec{KeyType: c.KeyType, TTL: c.TTL, External: c.External}))
}

// readKeyPair returns clean PEM. Both paths may name one file.
func (a *app) readKeyPair(certificatePath, keyPath string) (pair openapi.KeyPair, err error) {
	chain, err := parseInput(a, certificatePath, pki.ParseCertificates)
	if err != nil {
		return pair, err
	}
	key, err := parseInput(a, keyPath, pki.ParsePrivateKey)
	if err != nil {
		return pair, err
	}
	pair.Certificate = string(pki.EncodeChain(chain))
	pair.Key, err = keyPEM(key)
	return pair, err
}

type caImportCmd struct {
	caArg
	Certificate string `required:"" placeholder:"FILE" help:"The CA's certificate, with any chain, in any order."`
	Key         string `required:"" placeholder:"FILE" help:"Its key: PKCS#1, SEC1 or PKCS#8."`
}

func (caImportCmd) Help() string {
	return `If a CA of that name exists, this starts a rotation to the imported one.

	caserver ca import db -c data --certificate ca.crt --key ca.key`
}

func (c *caImportCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	pair, err := a.readKeyPair(c.Certificate, c.Key)
	if err != nil {
		return err
	}
	return c.showChanged(a)(api.PutCA(ctx, c.Cluster, c.Name, openapi.CASpec{Certificate: pair.Certificate, Key: pair.Key}))
}

// showChanged prints a CA, and points to the rotation that the change began.
func (c caArg) showChanged(a *app) func(*openapi.CA, error) error {
	return func(ca *openapi.CA, err error) error {
		err = show(a, describeCA)(ca, err)
		if err == nil && slices.ContainsFunc(ca.Generations, func(g openapi.Generation) bool { return g.State == openapi.GenerationStateStaged }) {
			a.note("A rotation is under way. Follow it with: %s --watch", c.rotationCommand("status"))
		}
		return err
	}
}

func pendingRequest(ca *openapi.CA) string {
	for _, g := range ca.Generations {
		if g.State == openapi.GenerationStatePending {
			return g.CSR
		}
	}
	return ""
}

type caCSRCmd struct {
	caArg
	outFlag
}

func (c *caCSRCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return a.save(c.Out, publicMode, func() ([]byte, error) {
		ca, err := orEmpty(api.GetCA(ctx, c.Cluster, c.Name))
		if err == nil && pendingRequest(ca) == "" {
			err = fmt.Errorf("CA %q waits for no signature. Start with: caserver ca rotate %[1]s -c %s --external", c.Name, c.Cluster)
		}
		return []byte(pendingRequest(ca)), err
	})
}

type caCompleteCmd struct {
	caArg
	Files []string `arg:"" name:"file" help:"The signed certificate and the CAs above it, in any order."`
}

func (caCompleteCmd) Help() string {
	return `The CA goes on signing with its present generation until then, however long that takes.

	caserver ca csr db -c data --out db.csr
	caserver ca complete db -c data db.crt root.crt`
}

func (c *caCompleteCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	var body openapi.CACertificate
	for _, path := range c.Files {
		certificates, err := parseInput(a, path, pki.ParseCertificates)
		if err != nil {
			return err
		}
		body.Certificate += string(pki.EncodeChain(certificates))
	}
	return c.showChanged(a)(api.CompleteCA(ctx, c.Cluster, c.Name, body))
}

type caListCmd struct{ inCluster }

func (c *caListCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	list, err := api.ListCAs(ctx, c.Cluster)
	if err != nil {
		return err
	}
	if a.wantsJSON() {
		return a.printJSON(list)
	}
	var rows [][]any
	for _, ca := range list.Items {
		for _, g := range ca.Generations {
			if g.State != openapi.GenerationStateRetired {
				rows = append(rows, []any{ca.Name, g.Number, g.State, g.TrustState, g.KeyType, g.NotAfter})
			}
		}
	}
	return table[[]any]{header: "NAME GENERATION STATE TRUST KEY EXPIRES", row: slices.Clone[[]any]}.print(a, 0, onePage(rows))
}

type caShowCmd struct{ caArg }

func (c *caShowCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeCA)(api.GetCA(ctx, c.Cluster, c.Name))
}

type caBundleCmd struct {
	caArg
	outFlag
}

func (c *caBundleCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return a.save(c.Out, publicMode, func() ([]byte, error) { return api.GetBundle(ctx, c.Cluster, c.Name) })
}

type caCertificateCmd struct {
	caArg
	Chain bool `help:"Add the outside CAs above it. Do not make peers trust those: they would accept sibling CAs too."`
	outFlag
}

func (c *caCertificateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	get := api.GetCACertificate
	if c.Chain {
		get = api.GetChain
	}
	return a.save(c.Out, publicMode, func() ([]byte, error) { return get(ctx, c.Cluster, c.Name) })
}

type caCRLCmd struct {
	caArg
	DER        bool `help:"Write DER, which etcd needs, in place of PEM. An --out that ends in .der implies it."`
	Generation int  `placeholder:"N" help:"Only this generation's CRL, signed by it. Default: one CRL for all trusted generations."`
	outFlag
}

func (caCRLCmd) Help() string {
	return `The file is replaced in one step, so etcd never reads half a CRL.

	caserver ca crl etcd -c prod --der --out /etc/kubernetes/pki/etcd/crl.der`
}

func (c *caCRLCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	combined, single := api.GetCRLPEM, api.GetGenerationCRLPEM
	if c.DER || strings.EqualFold(filepath.Ext(c.Out), ".der") {
		if c.Out == "" && isTerminal(a.stdout) {
			return errors.New("DER is not text; give --out FILE")
		}
		combined, single = api.GetCRL, api.GetGenerationCRL
	}
	return a.save(c.Out, publicMode, func() ([]byte, error) {
		if c.Generation != 0 {
			return single(ctx, c.Cluster, c.Name, c.Generation)
		}
		return combined(ctx, c.Cluster, c.Name)
	})
}
