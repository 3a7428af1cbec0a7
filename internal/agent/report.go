package agent

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

const (
	// heartbeat keeps within the five minutes that a resident agent promises.
	heartbeat = 4 * time.Minute

	maxRemarks      = 10
	maxRemarkLength = 400
)

// heartbeatDue holds somewhat early, so that a slow poll carries the report and no second visit is needed.
func (p *pass) heartbeatDue() bool {
	since := p.now.Sub(p.reportedAt)
	return p.report == nil || since >= heartbeat-p.pace()/2 || since < 0
}

// sendReport stays silent while there is nothing new, which is what lets thousands of agents share a service.
func (p *pass) sendReport(ctx context.Context, assignmentChanged bool) error {
	report := p.buildReport()
	rotating := slices.ContainsFunc(p.assignment.CAs, func(ca openapi.AssignedCA) bool { return ca.Rotating })
	if reflect.DeepEqual(report, p.report) && !p.heartbeatDue() && !p.assignment.HealthWanted && !(assignmentChanged && rotating) {
		return nil
	}
	return p.post(ctx, report)
}

// reportFailure repeats the last report with the cause of a pass that could not finish, since what is on disk
// is then unknown. It vouches for no health.
func (p *pass) reportFailure(ctx context.Context, cause error) error {
	if p.report == nil {
		return nil
	}
	report := *p.report
	report.Problems, report.Health = shorten([]string{cause.Error()}), map[string]bool{}
	for name := range p.report.Health {
		report.Health[name] = false
	}
	return p.post(ctx, &report)
}

func (p *pass) post(ctx context.Context, report *openapi.Report) error {
	if err := p.link.PostReport(ctx, p.state.Cluster, p.state.Node, *report); err != nil {
		return fmt.Errorf("reporting: %w", fromService(err))
	}
	p.report, p.reportedAt = report, p.now
	return nil
}

func (p *pass) buildReport() *openapi.Report {
	report := &openapi.Report{Certificates: map[string]string{}, Health: map[string]bool{}, SigningKeyID: p.accountKeys.signingKeyID()}
	if p.resident {
		report.Agent = cmp.Or(p.options.Version, "unknown")
	}
	serviceCAs, _ := pki.ParseCertificates(p.link.trust)
	report.Trusts = fingerprints(serviceCAs)
	for _, assigned := range p.assignment.CAs {
		switch ca := p.authorities[assigned.Name]; {
		case len(ca.stores) > 0:
			report.Trusts = append(report.Trusts, p.trustInUse(ca.Name, fingerprints(ca.bundle))...)
		case len(ca.holdings) > 0:
			// The node only presents this CA's certificates, so no process of its own can be left behind.
			report.Trusts = append(report.Trusts, fingerprints(ca.bundle)...)
		case ca.Rotating:
			p.note("CA %s is rotating, and the agent keeps no file for it; add its profile to the config file", ca.Name)
		}
	}
	if p.accountKeys != nil {
		assigned, _ := pki.ParsePublicKeys([]byte(p.assignment.ServiceAccount.PublicKeys))
		report.Trusts = append(report.Trusts, p.trustInUse(accountKeysName, keyIDs(assigned))...)
	}
	for _, h := range p.holdings {
		if serial := p.serialInUse(h); serial != "" && !h.TokenOnly {
			report.Certificates[h.Name] = serial
		}
	}
	for _, s := range p.services {
		r := p.state.Services[s.name]
		if s.signs && r.Loaded.SigningKey != p.accountKeys.signingKeyID() {
			report.SigningKeyID = r.Loaded.SigningKey
		}
		// Naming a service of the user's makes the node a member that others wait for, which one that never ran must not be.
		if len(s.leases) > 0 && (s.program != "" || r.SeenHealthy) {
			report.Health[s.name] = p.sightings[s.name].healthy
		}
	}
	report.Problems = shorten(p.remarks())
	return report
}

// trustInUse errs towards blocking a rotation: what the service assigns counts once the files and every process
// have it, and what it has dropped counts while any of them has it.
func (p *pass) trustInUse(ca string, assigned []string) (trusted []string) {
	readers := [][]string{p.trustOnDisk(ca)}
	for _, s := range p.services {
		if slices.Contains(s.trusts, ca) {
			readers = append(readers, p.state.Services[s.name].Loaded.Trusts[ca])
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
func (p *pass) serialInUse(h *holding) string {
	serial := h.current.serial()
	for _, s := range p.services {
		if leaf := p.sightings[s.name].leaf; s.serves == h.Name && leaf != nil && serialOf(leaf) != h.current.serial() {
			return serialOf(leaf)
		}
		if need, reads := s.leaves[h.Name]; reads && h.current != nil {
			if loaded := p.state.Services[s.name].Loaded.Leaves[h.Name]; loaded.Stamp != p.stamp(h, need) {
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
