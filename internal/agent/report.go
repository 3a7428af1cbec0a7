package agent

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/openapi"
)

const (
	// heartbeat is the interval between reports. The service expects one from a resident agent every five minutes.
	heartbeat = 4 * time.Minute

	maxRemarks      = 10
	maxRemarkLength = 400
)

// A reporter sends reports, and remembers the last.
type reporter struct {
	last   *openapi.Report
	sentAt time.Time
}

// due reports whether a heartbeat is due. It is true somewhat early, so that the report goes with a poll and needs no
// connection of its own.
func (r *reporter) due(now time.Time, pace time.Duration) bool {
	since := now.Sub(r.sentAt)
	return r.last == nil || since >= heartbeat-pace/2 || since < 0
}

// send posts the report only if it has changed or is wanted, so that thousands of agents can share a service.
func (r *reporter) send(ctx context.Context, c *client.Client, node *state, now time.Time, report *openapi.Report, wanted bool) error {
	if !wanted && reflect.DeepEqual(report, r.last) {
		return nil
	}
	if err := c.PostReport(ctx, node.Cluster, node.Node, *report); err != nil {
		return fmt.Errorf("reporting: %w", fromService(err))
	}
	r.last, r.sentAt = report, now
	return nil
}

// sendFailure repeats the last report with the error of a pass that could not finish, since what is on disk is then
// unknown. It reports no service as healthy.
func (r *reporter) sendFailure(ctx context.Context, c *client.Client, node *state, now time.Time, cause error) error {
	if r.last == nil {
		return nil
	}
	report := *r.last
	report.Problems, report.Health = shorten([]string{cause.Error()}), map[string]bool{}
	for name := range r.last.Health {
		report.Health[name] = false
	}
	return r.send(ctx, c, node, now, &report, true)
}

// A reportBuilder says what the node's running processes use and trust.
type reportBuilder struct {
	*plan
	probes map[string]*probeResult
}

func (b *reportBuilder) build(m mode, serviceTrust []byte) *openapi.Report {
	report := &openapi.Report{Certificates: map[string]string{}, Health: map[string]bool{}, SigningKeyID: b.accountKeys.signingKeyID()}
	if m.resident {
		report.Agent = cmp.Or(b.options.Version, "unknown")
	}
	serviceCAs, _ := pki.ParseCertificates(serviceTrust)
	report.Trusts = fingerprints(serviceCAs)
	for _, assigned := range b.assignment.CAs {
		switch ca := b.cas[assigned.Name]; {
		case len(ca.stores) > 0:
			report.Trusts = append(report.Trusts, b.trustInUse(ca.Name, fingerprints(ca.bundle))...)
		case len(ca.leaves) > 0:
			// The node only presents this CA's certificates, so no process of its own can be left behind.
			report.Trusts = append(report.Trusts, fingerprints(ca.bundle)...)
		case ca.Rotating && b.stage != wasReset:
			b.result.note("CA %s is rotating, and the agent keeps no file for it; add its profile to the config file", ca.Name)
		}
	}
	if b.accountKeys != nil {
		assigned, _ := pki.ParsePublicKeys([]byte(b.assignment.ServiceAccount.PublicKeys))
		report.Trusts = append(report.Trusts, b.trustInUse(accountKeysName, keyIDs(assigned))...)
	}
	for _, l := range b.leaves {
		if serial := b.serialInUse(l); serial != "" && !l.TokenOnly {
			report.Certificates[l.Name] = serial
		}
	}
	for _, s := range b.services {
		r := b.state.Services[s.name]
		if s.signs && r.Loaded.SigningKey != b.accountKeys.signingKeyID() {
			report.SigningKeyID = r.Loaded.SigningKey
		}
		// Reporting a user-defined service makes other nodes wait for its health, so one that never ran is left out.
		known := s.program != "" || r.SeenHealthy
		if s.quorum && known {
			report.Health[s.name] = b.probes[s.name].healthy
		}
		if b.probes[s.name].installed && known {
			report.Programs = append(report.Programs, b.describe(s))
		}
	}
	report.Problems = shorten(b.result.remarks())
	return report
}

// describe says what a rotation would do to a program.
func (b *reportBuilder) describe(s *service) openapi.Program {
	program := openapi.Program{Name: s.name, Healthy: b.probes[s.name].healthy, Restarts: b.restartPhases(s), Prevents: map[string]string{}}
	for name, ca := range b.cas {
		if s.name == managerService && b.signing.uses(ca) {
			program.Prevents[name] = b.signing.advice() + "."
		}
	}
	if running := b.processes.of(s.program); s.name == apiServerService && len(running) > 0 && shutdownDelay(running) == 0 {
		program.Warning = "it has no --shutdown-delay-duration, so it closes its port before a load balancer can know, and a connection made in that instant fails"
	}
	return program
}

// trustInUse errs towards blocking a rotation: what the service assigns counts once the files and every process
// have it, and what it has dropped counts while any of them has it.
func (b *reportBuilder) trustInUse(ca string, assigned []string) (trusted []string) {
	readers := [][]string{b.trustOnDisk(ca)}
	for _, s := range b.services {
		if slices.Contains(s.trusts, ca) {
			readers = append(readers, b.state.Services[s.name].Loaded.Trusts[ca])
		}
	}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(readers...)))) {
		lacking := slices.ContainsFunc(readers, func(ids []string) bool { return !slices.Contains(ids, id) })
		if !lacking || !slices.Contains(assigned, id) {
			trusted = append(trusted, id)
		}
	}
	return trusted
}

// serialInUse prefers the oldest evidence: a port that shows another certificate, then a process that has not read the file.
func (b *reportBuilder) serialInUse(l *managedLeaf) string {
	serial := l.current.serial()
	for _, s := range b.services {
		if leaf := b.probes[s.name].leaf; s.serves == l.Name && leaf != nil && serialOf(leaf) != l.current.serial() {
			return serialOf(leaf)
		}
		if need, reads := s.leaves[l.Name]; reads && l.current != nil {
			if loaded := b.state.Services[s.name].Loaded.Leaves[l.Name]; loaded.Stamp != b.stamp(l, need) {
				serial = loaded.Serial
			}
		}
	}
	return serial
}

func shorten(remarks []string) (short []string) {
	for _, remark := range remarks[:min(len(remarks), maxRemarks)] {
		remark = strings.Join(strings.Fields(remark), " ")
		short = append(short, strings.ToValidUTF8(remark[:min(len(remark), maxRemarkLength)], ""))
	}
	return short
}
