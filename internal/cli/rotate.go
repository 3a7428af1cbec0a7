package cli

import (
	"context"
	"errors"
	"fmt"

	"caserver/client"
	"caserver/openapi"
)

type rotationCmd struct {
	Status   rotationStatusCmd   `cmd:"" help:"Show the latest rotation and what blocks it."`
	Advance  rotationAdvanceCmd  `cmd:"" help:"Take the next step."`
	Abort    rotationAbortCmd    `cmd:"" help:"Drop the new generation, while it is pending or staged."`
	Rollback rotationRollbackCmd `cmd:"" help:"Make the retiring generation active again, and retire the new one by the same steps."`
}

func (c caArg) rotationCommand(verb string) string {
	return fmt.Sprintf("caserver ca rotation %s %s -c %s", verb, c.Name, c.Cluster)
}

// rotationFlags are shared by every command that starts a rotation.
type rotationFlags struct {
	DryRun      bool `help:"Make the checks, list the restarts, who would block and who would be cut off, and change nothing."`
	Compromised bool `help:"The old key is stolen: make no cross-certificate, and wait only for nodes that are reporting. Needs --acknowledge."`
	Acknowledge bool `help:"Accept that whatever knows only the old key stops working."`
	Detach      bool `help:"Start the rotation and return."`
}

// singleRotationFlags are those of one CA's rotation, or the service-account key's.
type singleRotationFlags struct {
	Manual bool `help:"Take each step only on request."`
	rotationFlags
}

func (f singleRotationFlags) start(ctx context.Context, a *app, api *client.Client, ca caArg, spec openapi.RotationSpec) error {
	spec.Manual, spec.Compromised, spec.Acknowledge = f.Manual, f.Compromised, f.Acknowledge
	if f.DryRun {
		return showPlan(a)(api.PlanRotation(ctx, ca.Cluster, ca.Name, spec))
	}
	rotation, err := api.StartRotation(ctx, ca.Cluster, ca.Name, spec)
	return ca.report(ctx, a, api, !f.Detach, rotation, err)
}

type caRotateCmd struct {
	caArg
	Renew bool `help:"Keep the key and subject, and take new dates."`
	newCAFlags
	Certificate string `and:"pair" placeholder:"FILE" help:"Rotate to this CA of your own."`
	Key         string `and:"pair" placeholder:"FILE" help:"Its key."`
	singleRotationFlags
}

func (caRotateCmd) Help() string {
	return `The new generation is first trusted everywhere, then signs, and then the old one is dropped. The service takes each step when the nodes report that it is safe, so the rotation goes on if this command ends. The command returns when the rotation is done or needs you.

	caserver ca rotate etcd -c prod --dry-run
	caserver ca rotate etcd -c prod
	caserver ca rotate kubernetes -c prod --renew
	caserver ca rotate kubernetes -c prod --external
	caserver ca rotate kubernetes -c prod --compromised --acknowledge`
}

func (c *caRotateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	spec := openapi.RotationSpec{KeyType: c.KeyType, TTL: c.TTL, External: c.External}
	if c.Renew {
		spec.Mode = openapi.RotationModeRenew
	}
	if c.Certificate != "" || c.Key != "" {
		pair, err := a.readKeyPair(c.Certificate, c.Key)
		if err != nil {
			return err
		}
		spec.Certificate, spec.Key = pair.Certificate, pair.Key
	}
	return c.start(ctx, a, api, c.caArg, spec)
}

type watchedRotation struct {
	caArg
	Watch bool `short:"w" help:"Show progress until the rotation is done or needs you."`
}

type rotationStatusCmd struct{ watchedRotation }

func (c *rotationStatusCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	rotation, err := api.GetRotation(ctx, c.Cluster, c.Name)
	return c.report(ctx, a, api, c.Watch, rotation, err)
}

type rotationAdvanceCmd struct {
	watchedRotation
	From  openapi.Phase `placeholder:"PHASE" help:"Advance only from this phase, so that a repeated command cannot take a second step."`
	Force bool          `help:"Step past whatever blocks, which may lock those nodes out. Needs --from. The audit trail names them."`
}

func (rotationAdvanceCmd) Help() string {
	return `The phases are staged, active, retired and done.

	caserver ca rotation advance etcd -c prod --watch
	caserver ca rotation advance etcd -c prod --from staged --force`
}

func (c *rotationAdvanceCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	// The blocker may have come back meanwhile, and forcing the following step would lock out healthy nodes.
	if c.Force && c.From == "" {
		return fmt.Errorf("--force needs --from PHASE, so that it forces only the step that you looked at: %s", c.rotationCommand("status"))
	}
	rotation, err := api.AdvanceRotation(ctx, c.Cluster, c.Name, openapi.Advance{From: c.From, Force: c.Force})
	return c.report(ctx, a, api, c.Watch, rotation, err)
}

type rotationAbortCmd struct{ caArg }

func (c *rotationAbortCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, c.describeRotation)(api.AbortRotation(ctx, c.Cluster, c.Name))
}

type rotationRollbackCmd struct{ watchedRotation }

func (c *rotationRollbackCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	rotation, err := api.RollBackRotation(ctx, c.Cluster, c.Name)
	return c.report(ctx, a, api, c.Watch, rotation, err)
}

func isOver(r *openapi.Rotation) bool {
	return r.Phase == openapi.PhaseDone || r.Phase == openapi.PhaseAborted
}

// operatorCommands returns the commands that a rotation waits for, or "" if it waits for nodes or nothing.
func (c caArg) operatorCommands(r *openapi.Rotation) string {
	switch {
	case r.Phase == openapi.PhasePending:
		return fmt.Sprintf("caserver ca csr %s -c %s, and with the signed certificate: caserver ca complete %[1]s -c %[2]s FILE", c.Name, c.Cluster)
	case r.Manual && r.Blocked == 0 && !isOver(r):
		return fmt.Sprintf("%s --from %s", c.rotationCommand("advance"), r.Phase)
	}
	return ""
}

func (c caArg) describeRotation(r *openapi.Rotation) record {
	lines := record{
		{"CA", r.CA},
		{"Rotation", present(fmt.Sprintf("%s generation %d with %d", r.Mode, r.From, r.To), when(r.Compromised, "compromised"), when(r.RolledBack, "rolled back"))},
		{"Phase", r.Phase}, {"Since", moment(r.PhaseSince)}, {"Nodes done", when(!isOver(r), fmt.Sprintf("%d of %d", r.NodesDone, r.Nodes))},
	}
	lines = append(lines, each("Blocked by", holderLines(r.Blockers, r.Blocked, maxBlockersListed))...)
	lines = append(lines, field{"Next", r.Next}, field{"Run", c.operatorCommands(r)})
	return append(lines, each("Warning", r.Warnings)...)
}

// How many blockers people are shown, in a status and in each line of progress. JSON has all that the service names.
const maxBlockersListed, blockersLogged = 20, 5

// holderLines names the most of the first of count holders.
func holderLines(first []openapi.Blocker, count, most int) (lines []string) {
	for _, b := range first[:min(most, len(first))] {
		lines = append(lines, b.Name+": "+b.Reason)
	}
	if count > len(lines) {
		lines = append(lines, fmt.Sprintf("%d more", count-len(lines)))
	}
	return lines
}

// report prints the reply to a call, after following the rotation if that is wanted.
func (c caArg) report(ctx context.Context, a *app, api *client.Client, watch bool, r *openapi.Rotation, err error) error {
	if err == nil && watch {
		var latest []openapi.Rotation
		if latest, err = followRotations(ctx, a, api, c.Cluster, []openapi.Rotation{*r}); err == nil {
			r = &latest[0]
		}
	}
	if err = show(a, c.describeRotation)(r, err); err == nil && watch && r.Phase == openapi.PhaseAborted {
		return errors.New("the rotation was aborted")
	}
	return err
}
