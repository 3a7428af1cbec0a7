package agent

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"caserver/client"
)

type mode struct {
	// reload allows restarts.
	reload bool
	// resident promises the service further reports.
	resident bool
}

// runPass compares the node with its assignment once. It returns an error only where it could not even begin, or
// not report.
func (a *Agent) runPass(ctx context.Context, m mode) (*result, error) {
	unlock, err := a.lockPass(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if err := a.readState(); err != nil {
		return nil, err
	}
	defer func() { a.stateFile = a.state.file.read() }()
	if err := a.identityFiles().finishSwap(); err != nil {
		return nil, err
	}

	changed, err := a.fetchAssignment(ctx)
	res := &result{now: a.options.Now(), backoffs: a.backoffs}
	if waiting, ok := errors.AsType[awaitsApproval](err); ok {
		res.wait("%v", waiting)
		a.announce(res)
		return res, nil
	} else if err != nil {
		return nil, err
	}
	if err := a.rememberService(); err != nil {
		return nil, err
	}
	if changed {
		// The change may be what ends kube-signer's token, or lifts a refusal.
		a.signer.tokenCheckedAt = time.Time{}
		maps.DeleteFunc(a.backoffs, func(_ string, b *backoff) bool { return client.Code(b.err) != "" })
	}
	return res, a.converge(ctx, m, res, changed)
}

func (a *Agent) converge(ctx context.Context, m mode, res *result, assignmentChanged bool) error {
	heartbeatDue := a.reporter.due(res.now, a.pace())
	reportRequired := heartbeatDue || a.assignment.HealthWanted
	// Probing costs more than all the rest, so an idle pass relies on the last probes.
	probe := assignmentChanged || a.unsettled || reportRequired
	a.unsettled = true
	fail := func(err error) error {
		return errors.Join(err, a.reporter.sendFailure(ctx, a.link.Client, a.state, res.now, err))
	}

	// 1. Plan, which records what the programs run with before any file changes.
	p := &plan{options: &a.options, assignment: a.assignment, state: a.state, result: res, besideResident: !m.resident && a.hasResident()}
	if err := p.build(m); err != nil {
		return fail(err)
	}
	if len(p.leaves) == 1 && p.stage != wasReset && a.reporter.last == nil {
		a.log.Warn("keeping only the node's identity; check its roles, or give --config, which is not remembered", "roles", strings.Join(a.assignment.Roles, ","))
	}

	if !m.resident || !p.mayBeMidReset() {
		a.missingSince = time.Time{}
	} else if a.missingSince = cmp.Or(a.missingSince, res.now); res.now.Sub(a.missingSince) < resetGrace {
		res.wait("files are missing while the kubelet is stopped; they are written again unless this is kubeadm reset")
		return nil
	}

	// 2. Write. The node's identity may be among what changes.
	before := p.inventory()
	if err := (&writer{p, res, a}).write(ctx); err != nil {
		return fail(err)
	}
	if err := a.connect(ctx); err != nil {
		return err
	}

	// 3. Restart.
	probe = probe || !slices.Equal(before, p.inventory()) || !slices.Equal(a.processes.ids(), p.processes.ids())
	r := &restarter{plan: p, result: res, mode: m, prober: &prober{p, a.probes}, client: a.link.Client, log: a.log}
	if err := r.run(ctx, probe); err != nil {
		return err
	}
	if m.resident {
		a.signer.grantRights(ctx, p, a.probes[apiServerService], a.log)
		a.announce(res)
	} else {
		// Once returns its problems.
		a.announce(&result{waits: res.waits, notes: res.notes})
	}
	a.processes, a.unsettled = p.processes, len(res.waits) > 0 || r.unsettled()

	// 4. Report, unless an agent that stays running will: a report from this run would say that there is none.
	if p.besideResident {
		return nil
	}
	report := (&reportBuilder{p, a.probes}).build(m, a.link.trust)
	rotationMoved := assignmentChanged && p.rotating()
	wanted := heartbeatDue || a.assignment.HealthWanted || rotationMoved
	return a.reporter.send(ctx, a.link.Client, a.state, res.now, report, wanted)
}
