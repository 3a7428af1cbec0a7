package cli

import (
	"fmt"
	"slices"
	"strings"

	"caserver/internal/problem"
	"caserver/openapi"
)

func describePlanOfRotation(p *openapi.RotationPlan) record {
	lines := record{{"Rotates", p.CAs}, {"Restarts", when(len(p.Restarts) == 0, "nothing that an agent has reported")}}
	for _, r := range p.Restarts {
		names := r.NodeNames[:min(len(r.NodeNames), blockersLogged)]
		more := when(r.Nodes > len(names), fmt.Sprintf(" and %d more", r.Nodes-len(names)))
		lines = append(lines, field{"Restarts", fmt.Sprintf("%s, %s on %s%s", r.Program, count(r.Times, "time"), strings.Join(names, ", "), more)})
	}
	lines = slices.Concat(lines,
		each("Blocked by", holderLines(p.Blockers, p.Blocked, maxBlockersListed)),
		each("Cuts off", holderLines(p.CutOff, p.CutOffCount, maxBlockersListed)),
		each("Warning", p.Warnings))
	for _, refusal := range p.Refusals {
		lines = append(lines, field{"Refused", strings.TrimSpace(refusal.Detail + " " + flagHints[problem.Code(refusal.Code)])})
	}
	return lines
}

// showPlan prints the reply to a dry run, and fails if the rotation would not start.
func showPlan(a *app) func(*openapi.RotationPlan, error) error {
	return func(p *openapi.RotationPlan, err error) error {
		if err := show(a, describePlanOfRotation)(p, err); err != nil {
			return err
		}
		if len(p.Refusals) > 0 {
			return fmt.Errorf("the rotation would not start, for %s; nothing was changed", count(len(p.Refusals), "reason"))
		}
		a.note("This was a dry run; nothing was changed.")
		return nil
	}
}
