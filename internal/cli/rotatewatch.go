package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"caserver/client"
	"caserver/openapi"
)

// followRotations logs each change of progress until all the rotations are over or need the operator. Lines are
// appended and never redrawn, so they read the same in a CI log.
func followRotations(ctx context.Context, a *app, api *client.Client, cluster string, rotations []openapi.Rotation) ([]openapi.Rotation, error) {
	began, previous := time.Now(), ""
	log := func(lines ...string) {
		if text := strings.Join(lines, "\n"); text != previous {
			previous = text
			a.note("%7s  %s", time.Since(began).Round(time.Second), lines[0])
			for _, line := range lines[1:] {
				a.note("%9s  waits for %s", "", line)
			}
		}
	}
	var outage error
	for first := true; ; first = false {
		// Of rotations that step together, the one with the most left to do stands for all.
		var slowest *openapi.Rotation
		for i, r := range rotations {
			waits := !isOver(&r) && (caArg{r.CA, inCluster{cluster}}).operatorCommands(&r) == ""
			if waits && (slowest == nil || r.Blocked > slowest.Blocked) {
				slowest = &rotations[i]
			}
		}
		if slowest == nil {
			return rotations, nil
		}
		if first {
			a.warn(warningsOf(rotations))
		}
		if outage == nil {
			status := fmt.Sprintf("%s: %d of %s done", slowest.Phase, slowest.NodesDone, count(slowest.Nodes, "node"))
			log(append([]string{status + when(len(rotations) > 1, " for "+slowest.CA)}, holderLines(slowest.Blockers, slowest.Blocked, blockersLogged)...)...)
		}
		if pause(ctx) != nil {
			return nil, fmt.Errorf("stopped watching; the rotation goes on. Follow it with: %s --watch", caArg{slowest.CA, inCluster{cluster}}.rotationCommand("status"))
		}
		switch outage = refreshRotations(ctx, api, cluster, rotations); {
		case outage == nil || ctx.Err() != nil:
		case !client.Temporary(outage) || isUntrusted(outage):
			return nil, outage
		default:
			log("the service does not answer; the rotation resumes when it does")
		}
	}
}

func refreshRotations(ctx context.Context, api *client.Client, cluster string, rotations []openapi.Rotation) error {
	for i := range rotations {
		latest, err := api.GetRotation(ctx, cluster, rotations[i].CA)
		if err != nil {
			return err
		}
		rotations[i] = *latest
	}
	return nil
}

func warningsOf(rotations []openapi.Rotation) (warnings []string) {
	for _, r := range rotations {
		for _, warning := range r.Warnings {
			if !slices.Contains(warnings, warning) {
				warnings = append(warnings, warning)
			}
		}
	}
	return warnings
}
