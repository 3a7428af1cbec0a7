package registry

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"strings"
	"unicode"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
)

// The limits of a report.
const (
	maxEntries       = 256
	maxProblems      = 20
	maxProblemLength = 500
)

// Report records what a node's running processes use and trust. Serials has the text of the report's Certificates.
func (r *Registry) Report(ctx context.Context, cluster, node string, report ca.Report, serials map[string]string) error {
	if err := normaliseReport(&report, serials); err != nil {
		return err
	}
	c, err := r.Store.Cluster(ctx, cluster)
	if err != nil {
		return err
	}
	switch saved, outdated, err := r.Store.SaveReport(ctx, c, node, report); {
	case err == nil && saved && outdated:
		return r.reconcileNode(ctx, cluster, node)
	case err != nil || saved:
		return err
	}
	n, err := r.Store.Node(ctx, c, node)
	return cmp.Or(err, c.CheckActive(node, n), c.NoNode(node))
}

func normaliseReport(report *ca.Report, serials map[string]string) error {
	if max(len(report.Trusts), len(serials), len(report.Health), len(report.Programs)) > maxEntries {
		return problem.New(problem.Invalid, "a report has at most %d entries in each of trusts, certificates, health and programs", maxEntries)
	}
	if err := policy.CheckText("agent", report.Agent, 100); err != nil {
		return err
	}
	for i, text := range report.Trusts {
		if digest, ok := pki.ParseDigest(text); ok {
			report.Trusts[i] = hex.EncodeToString(digest[:])
		} else if !isKeyID(text) {
			return problem.New(problem.Invalid, "trusts: entry %d is neither a key ID nor a fingerprint, as from: openssl x509 -noout -fingerprint -sha256", i+1)
		}
	}
	if report.SigningKeyID != "" && !isKeyID(report.SigningKeyID) {
		return problem.New(problem.Invalid, "signing_key_id must be the key's kid, as in jwks.json")
	}
	report.Certificates = map[string]pki.Serial{}
	for text, serial := range serials {
		profile, err := policy.ParseLabel("profile", text)
		if err != nil {
			return err
		}
		if report.Certificates[profile] != nil {
			return problem.New(problem.Invalid, "certificates.%s is given twice; give it once", profile)
		}
		if report.Certificates[profile], err = pki.ParseSerial(serial); err != nil {
			return problem.New(problem.Invalid, "certificates.%s: %v", profile, err)
		}
	}
	health := map[string]bool{}
	for text, healthy := range report.Health {
		service, err := policy.ParseLabel("service", text)
		if err != nil {
			return err
		}
		health[service] = healthy
	}
	for i := range report.Programs {
		if err := normaliseProgram(&report.Programs[i]); err != nil {
			return err
		}
	}
	report.Health, report.Problems = health, store.Map(report.Problems[:min(len(report.Problems), maxProblems)], oneLine)
	return nil
}

func normaliseProgram(p *ca.Program) (err error) {
	if p.Name, err = policy.ParseLabel("program", p.Name); err != nil {
		return err
	}
	restarts, prevents := map[string][]ca.Phase{}, map[string]string{}
	for text, phases := range p.Restarts {
		caName, err := policy.ParseLabel("CA", text)
		if err != nil {
			return err
		}
		for _, phase := range phases {
			if phase, err = policy.ParseChoice("phase", phase, "", ca.PhaseStaged, ca.PhaseActive, ca.PhaseRetired); err != nil {
				return err
			}
			restarts[caName] = append(restarts[caName], phase)
		}
	}
	for text, reason := range p.Prevents {
		caName, err := policy.ParseLabel("CA", text)
		if err != nil {
			return err
		}
		prevents[caName] = oneLine(reason)
	}
	p.Restarts, p.Prevents, p.Warning = restarts, prevents, oneLine(p.Warning)
	return nil
}

// oneLine makes a node's text one short, printable line. A node in trouble must get its report through, so such text
// is never refused.
func oneLine(text string) string {
	words := strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) })
	return fmt.Sprintf("%.*s", maxProblemLength, strings.Join(words, " "))
}

func isKeyID(text string) bool {
	raw, err := base64.RawURLEncoding.DecodeString(text)
	return err == nil && len(raw) == len(pki.KeyHash{})
}
