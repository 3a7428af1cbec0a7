package cli

import (
	"cmp"
	"context"
	"fmt"
	"runtime"

	"caserver/client"
	"caserver/openapi"
)

type serviceCmd struct {
	Status  serviceStatusCmd  `cmd:"" help:"Say whether the service is alive and can sign. Exits with 1 if not."`
	Trust   serviceTrustCmd   `cmd:"" help:"Print trust.pem, the CAs that verify the service."`
	Metrics serviceMetricsCmd `cmd:"" help:"Print the Prometheus metrics."`
	OpenAPI serviceOpenAPICmd `cmd:"" name:"openapi" help:"Print the description of the API."`
}

type serviceStatusCmd struct{}

func (serviceStatusCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	type status struct {
		Alive bool `json:"alive"`
		Ready bool `json:"ready"`
	}
	if _, err := api.GetHealth(ctx); err != nil {
		return err
	}
	_, unready := api.GetReadiness(ctx)
	err := show(a, func(s *status) record {
		return record{{"Alive", s.Alive}, {"Ready", cmp.Or(cell(s.Ready), "no")}}
	})(&status{true, unready == nil}, nil)
	return cmp.Or(unready, err)
}

type serviceTrustCmd struct {
	SHA256 string `name:"sha256" placeholder:"HASH" help:"On a machine that trusts nothing yet: accept the root with this hash, which comes with every enroll token."`
	outFlag
}

func (serviceTrustCmd) Help() string {
	return `With --sha256 no credential is sent, since only the hash vouches for the reply.

	caserver service trust --url https://ca.example.com:8443 --sha256 "$HASH" --out trust.pem`
}

func (c *serviceTrustCmd) Run(ctx context.Context, a *app) error {
	return a.save(c.Out, publicMode, func() ([]byte, error) {
		if c.SHA256 != "" {
			return client.FetchTrust(ctx, a.URL, c.SHA256)
		}
		api, err := a.connect()
		if err != nil {
			return nil, err
		}
		return api.GetTrust(ctx, openapi.GetTrustParams{})
	})
}

type serviceMetricsCmd struct{ outFlag }

func (c *serviceMetricsCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return a.save(c.Out, publicMode, func() ([]byte, error) { return api.GetMetrics(ctx) })
}

type serviceOpenAPICmd struct{ outFlag }

func (c *serviceOpenAPICmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return a.save(c.Out, publicMode, func() ([]byte, error) { return api.GetSpec(ctx) })
}

type whoamiCmd struct{}

func (whoamiCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, func(i *openapi.Identity) record {
		return record{{"Actor", i.Actor}, {"Role", i.Role}, {"Cluster", i.Cluster}, {"Node", i.Node}, {"Expires", moment(i.ExpiresAt)}}
	})(api.GetIdentity(ctx))
}

type versionCmd struct{}

func (versionCmd) Run(a *app) error {
	if a.wantsJSON() {
		return a.printJSON(map[string]string{"version": version, "go": runtime.Version()})
	}
	_, err := fmt.Fprintln(a.stdout, "caserver", version)
	return err
}
