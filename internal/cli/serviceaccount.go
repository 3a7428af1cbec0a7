package cli

import (
	"context"
	"errors"

	"caserver/client"
	"caserver/internal/ca"
	"caserver/openapi"
)

type serviceAccountCmd struct {
	Key        serviceAccountKeyCmd    `cmd:"" help:"Fetch sa.key, which signs tokens. Every read is audited."`
	PublicKeys serviceAccountPublicCmd `cmd:"" help:"Print sa.pub: every trusted public key, active first."`
	Rotate     serviceAccountRotateCmd `cmd:"" help:"Publish a new key everywhere, and then sign with it."`
}

type serviceAccountKeyCmd struct {
	inCluster
	outFlag
}

func (c *serviceAccountKeyCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	if c.Out == "" && isTerminal(a.stdout) {
		return errors.New("this private key can impersonate any service account, so it is not shown on a terminal; give --out FILE")
	}
	return a.save(c.Out, privateMode, func() ([]byte, error) { return api.GetServiceAccountKey(ctx, c.Cluster) })
}

type serviceAccountPublicCmd struct {
	inCluster
	JWKS bool `name:"jwks" help:"Print a JSON Web Key Set in place of PEM."`
	outFlag
}

func (c *serviceAccountPublicCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	get := api.GetServiceAccountPublicKeys
	if c.JWKS {
		get = api.GetJWKS
	}
	return a.save(c.Out, publicMode, func() ([]byte, error) { return get(ctx, c.Cluster) })
}

type serviceAccountRotateCmd struct {
	inCluster
	keyTypeFlag
	singleRotationFlags
}

func (serviceAccountRotateCmd) Help() string {
	return `Nothing can prove that old tokens are gone, so the old public key stays until you advance the rotation. The commands of caserver ca rotation know this key as service-account.

	caserver service-account rotate -c prod
	caserver ca rotation advance service-account -c prod --from active`
}

func (c *serviceAccountRotateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return c.start(ctx, a, api, caArg{ca.ServiceAccount, c.inCluster}, openapi.RotationSpec{KeyType: c.KeyType})
}
