package console

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/rotation"
)

const shownGenerations = 10

type authorityPage struct {
	Name string
	// Keys says that this is the service-account key set, which has no certificates.
	Keys bool
	// Generations are the newest, and Older counts the rest.
	Generations []rotation.GenerationStatus
	Older       int
	// Rotation is nil if there never was one.
	Rotation      *rotation.Status
	Running       bool
	Steps         []step
	BlockerGroups []blockerGroup
}

// A step is a phase of a rotation. Its state is past, present or future.
type step struct{ Name, Meaning, State string }

// A blockerGroup is one reason that blocks a step, with the holders to whom it applies.
type blockerGroup struct {
	Reason  string
	Holders []remark
}

func (c *Console) authority(ctx context.Context, v *visit) (*view, error) {
	if err := v.may("getCA", "getRotation"); err != nil {
		return nil, err
	}
	authority, r, err := c.Rotation.Inspect(ctx, v.cluster, v.caName)
	if err != nil {
		return nil, err
	}
	p := authorityPage{Name: authority.Name, Keys: authority.Name == ca.ServiceAccount, Rotation: r, Older: max(0, len(authority.Generations)-shownGenerations)}
	p.Generations = authority.Generations[p.Older:]
	slices.Reverse(p.Generations)
	if r != nil && r.Phase != ca.PhaseAborted {
		p.Running, p.Steps, p.BlockerGroups = r.Phase != ca.PhaseDone, stepsOf(r), groupBlockers(v.cluster, r)
	}
	return &view{template: "authority", Title: v.caName + " · " + v.cluster, Section: "overview", Page: p}, nil
}

func stepsOf(r *rotation.Status) []step {
	steps := []step{
		{Name: string(ca.PhasePending), Meaning: fmt.Sprintf("An outside root signs generation %d.", r.To)},
		{Name: string(ca.PhaseStaged), Meaning: fmt.Sprintf("Nodes come to trust generation %d.", r.To)},
		{Name: string(ca.PhaseActive), Meaning: fmt.Sprintf("Generation %d signs; holders renew.", r.To)},
		{Name: string(ca.PhaseRetired), Meaning: fmt.Sprintf("Nodes drop generation %d.", r.From)},
		{Name: string(ca.PhaseDone), Meaning: fmt.Sprintf("Only generation %d is left.", r.To)},
	}
	if r.Phase != ca.PhasePending {
		steps = steps[1:]
	}
	state := "past"
	for i := range steps {
		if steps[i].State = state; steps[i].Name == string(r.Phase) && r.Phase != ca.PhaseDone {
			steps[i].State, state = "present", "future"
		}
	}
	return steps
}

// groupBlockers groups a rotation's blockers by reason. The rarest comes first, so that a stuck node is not hidden
// among those that are only slow.
func groupBlockers(cluster string, r *rotation.Status) (groups []blockerGroup) {
	for i, b := range r.Blockers {
		// Nodes come before other holders, and for the system cluster are named with their own.
		to := link("/certificates", "cluster", cluster, "ca", r.CA, "q", b.Name, "state", "current")
		if i < r.Nodes-r.NodesDone {
			own, node, elsewhere := strings.Cut(b.Name, "/")
			if !elsewhere {
				own, node = cluster, b.Name
			}
			to = link("/clusters/" + own + "/nodes/" + node)
		}
		at := slices.IndexFunc(groups, func(o blockerGroup) bool { return o.Reason == b.Reason })
		if at < 0 {
			at, groups = len(groups), append(groups, blockerGroup{Reason: b.Reason})
		}
		groups[at].Holders = append(groups[at].Holders, remark{b.Name, to})
	}
	slices.SortStableFunc(groups, func(a, b blockerGroup) int { return len(a.Holders) - len(b.Holders) })
	return groups
}
