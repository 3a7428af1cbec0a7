package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"caserver/client"
	"caserver/openapi"
)

type clusterRotateCmd struct {
	clusterArg
	keyTypeFlag
	TTL    string   `placeholder:"DURATION" help:"The lifetime of the new CAs. Default: 3650d."`
	Except []string `placeholder:"CA" help:"A CA to leave as it is, or service-account."`
	rotationFlags
}

func (clusterRotateCmd) Help() string {
	return `The rotations take their steps together, so they share their restarts. The old service-account key stays trusted until you advance its rotation. The commands of caserver ca rotation steer each one.

	caserver cluster rotate prod --dry-run
	caserver cluster rotate prod`
}

func (c *clusterRotateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	spec := openapi.ClusterRotationSpec{KeyType: c.KeyType, TTL: c.TTL, Except: c.Except, Compromised: c.Compromised, Acknowledge: c.Acknowledge}
	if c.DryRun {
		return showPlan(a)(api.PlanClusterRotation(ctx, c.Name, spec))
	}
	list, err := api.StartClusterRotation(ctx, c.Name, spec)
	if err == nil && !c.Detach {
		list.Items, err = followRotations(ctx, a, api, c.Name, list.Items)
	}
	if err := show(a, c.describe)(list, err); err != nil {
		return err
	}
	if slices.ContainsFunc(list.Items, func(r openapi.Rotation) bool { return r.Phase == openapi.PhaseAborted }) {
		return errors.New("a rotation was aborted")
	}
	return nil
}

func (c *clusterRotateCmd) describe(list *openapi.RotationList) (lines record) {
	var next record
	for _, r := range list.Items {
		lines = append(lines, field{r.CA, fmt.Sprintf("generation %d to %d, %s", r.From, r.To, r.Phase)})
		if move := (caArg{r.CA, inCluster{c.Name}}).operatorCommands(&r); move != "" {
			next = append(next, field{"Next, for " + r.CA, r.Next}, field{"Run", move})
		}
	}
	return slices.Concat(lines, next, each("Warning", warningsOf(list.Items)))
}
