package cli

import (
	"context"
	"errors"
	"fmt"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

type nodeReportCmd struct {
	nodeArg
	Trusts     []string          `placeholder:"FILE" sep:"none" help:"A CA file or sa.pub that the running processes have loaded."`
	Uses       map[string]string `placeholder:"PROFILE=FILE" mapsep:"none" help:"A certificate that the running processes present."`
	SigningKey string            `placeholder:"FILE" help:"The sa.key that the running processes sign with. Only its ID is sent."`
	Health     map[string]bool   `placeholder:"SERVICE=BOOL" mapsep:"," help:"Whether a service of the node is healthy now."`
}

func (nodeReportCmd) Help() string {
	return `A rotation advances on these reports, so send one only after the processes have restarted with the files. It replaces the node's previous report.

	caserver node report db1 -c data --trusts ca.crt --uses postgres=server.crt`
}

func (c *nodeReportCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	if len(c.Trusts)+len(c.Uses)+len(c.Health) == 0 && c.SigningKey == "" {
		return errors.New("an empty report would erase the node's last one; give --trusts, --uses or --health")
	}
	report := openapi.Report{Certificates: map[string]string{}, Health: c.Health}
	for _, path := range c.Trusts {
		ids, err := parseInput(a, path, trustIDs)
		if err != nil {
			return err
		}
		report.Trusts = extend(report.Trusts, ids)
	}
	for profile, path := range c.Uses {
		chain, err := parseInput(a, path, pki.ParseCertificates)
		if err != nil {
			return err
		}
		report.Certificates[profile] = pki.SerialOf(chain[0].SerialNumber).String()
	}
	if c.SigningKey != "" {
		key, err := parseInput(a, c.SigningKey, pki.ParsePrivateKey)
		if err != nil {
			return err
		}
		report.SigningKeyID = pki.HashKey(key.Public()).KeyID()
	}
	return a.confirm(api.PostReport(ctx, c.Cluster, c.Name, report), "Recorded the report of node %s.", c.Name)
}

// trustIDs names the CAs of a bundle, or the keys of an sa.pub, as a report does.
func trustIDs(data []byte) (ids []string, err error) {
	if certificates, err := pki.ParseCertificates(data); err == nil {
		for _, certificate := range certificates {
			ids = append(ids, pki.Fingerprint(certificate.Raw))
		}
		return ids, nil
	}
	keys, err := pki.ParsePublicKeys(data)
	for _, key := range keys {
		ids = append(ids, pki.HashKey(key).KeyID())
	}
	return ids, err
}

type nodeLeaseCmd struct {
	nodeArg
	Service     string   `required:"" placeholder:"NAME" help:"etcd, apiserver, kubelet, or a service that the nodes report the health of."`
	Release     bool     `help:"Release the lease, also for a node that died while it held it."`
	SeenHealthy []string `placeholder:"NODE" help:"A member that you found healthy since the previous call."`
}

func (nodeLeaseCmd) Help() string {
	return `Exits with 3 while the lease is not granted; ask again within 30 seconds to keep the claim. A granted lease never times out.

	until caserver node lease cp1 -c prod --service etcd; do sleep 1; done
	caserver node lease cp1 -c prod --service etcd --release`
}

func (c *nodeLeaseCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	lease, err := api.PostLease(ctx, c.Cluster, c.Name, openapi.LeaseRequest{Service: c.Service, Release: c.Release, SeenHealthy: c.SeenHealthy})
	err = show(a, func(l *openapi.Lease) record {
		return record{{"Granted", l.Granted}, {"Released", c.Release}, {"Holder", l.Holder}, {"Waits for", l.WaitingFor}, {"Detail", l.Detail}}
	})(lease, err)
	if err == nil && !lease.Granted && !c.Release {
		return exitError{exitWaiting, fmt.Errorf("node %s does not have the lease yet", c.Name)}
	}
	return err
}
