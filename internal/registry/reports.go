package registry

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"strings"
	"unicode"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/store"
	"caserver/openapi"
)

// The limits of a report.
const (
	mostEntries    = 256
	mostProblems   = 20
	longestProblem = 500
)

// Report records what a node's running processes use and trust. It fails unless it can confirm the credential.
func (r *Registry) Report(ctx context.Context, by store.Remembered, cluster, node string, report openapi.Report) error {
	serials, err := normaliseReport(&report)
	if err != nil {
		return err
	}
	find := r.Store.Cluster
	if by.Serial != nil {
		// Confirming the credential confirms its cluster too.
		find = r.Store.Hints().Cluster
	}
	c, err := find(ctx, cluster)
	if err != nil {
		return err
	}
	if saved, err := r.Store.SaveReport(ctx, by, c, node, report, serials); saved || err != nil {
		return err
	}
	n, err := r.Store.Node(ctx, c, node)
	return cmp.Or(err, store.CheckAdmitted(c, node, n), store.NoNode(c, node))
}

func normaliseReport(report *openapi.Report) (serials map[string]pki.Serial, err error) {
	if max(len(report.Trusts), len(report.Certificates), len(report.Health), len(report.Programs)) > mostEntries {
		return nil, problem.New(problem.Invalid, "a report has at most %d entries in each of trusts, certificates, health and programs", mostEntries)
	}
	if err := policy.CheckText("agent", report.Agent, 100); err != nil {
		return nil, err
	}
	for i, text := range report.Trusts {
		if digest, ok := pki.ParseDigest(text); ok {
			report.Trusts[i] = hex.EncodeToString(digest[:])
		} else if !isKeyID(text) {
			return nil, problem.New(problem.Invalid, "trusts: entry %d is neither a key ID nor a fingerprint, as from: openssl x509 -noout -fingerprint -sha256", i+1)
		}
	}
	if report.SigningKeyID != "" && !isKeyID(report.SigningKeyID) {
		return nil, problem.New(problem.Invalid, "signing_key_id must be the key's kid, as in jwks.json")
	}
	serials = map[string]pki.Serial{}
	for text, serial := range report.Certificates {
		profile, err := policy.ParseLabel("profile", text)
		if err != nil {
			return nil, err
		}
		if serials[profile], err = pki.ParseSerial(serial); err != nil {
			return nil, problem.New(problem.Invalid, "certificates.%s: %v", profile, err)
		}
	}
	health := map[string]bool{}
	for text, healthy := range report.Health {
		service, err := policy.ParseLabel("service", text)
		if err != nil {
			return nil, err
		}
		health[service] = healthy
	}
	for i := range report.Programs {
		if err := normaliseProgram(&report.Programs[i]); err != nil {
			return nil, err
		}
	}
	report.Health, report.Problems = health, store.Map(report.Problems[:min(len(report.Problems), mostProblems)], tidy)
	return serials, nil
}

func normaliseProgram(p *openapi.Program) (err error) {
	if p.Name, err = policy.ParseLabel("program", p.Name); err != nil {
		return err
	}
	restarts, prevents := map[string][]openapi.Phase{}, map[string]string{}
	for text, phases := range p.Restarts {
		ca, err := policy.ParseLabel("CA", text)
		if err != nil {
			return err
		}
		for _, phase := range phases {
			if phase, err = policy.ParseChoice("phase", phase, "", openapi.PhaseStaged, openapi.PhaseActive, openapi.PhaseRetired); err != nil {
				return err
			}
			restarts[ca] = append(restarts[ca], phase)
		}
	}
	for text, reason := range p.Prevents {
		ca, err := policy.ParseLabel("CA", text)
		if err != nil {
			return err
		}
		prevents[ca] = tidy(reason)
	}
	p.Restarts, p.Prevents, p.Warning = restarts, prevents, tidy(p.Warning)
	return nil
}

// tidy makes a node's text one short, printable line. A node in trouble must get its report through, so such text
// is never refused.
func tidy(text string) string {
	words := strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) })
	return fmt.Sprintf("%.*s", longestProblem, strings.Join(words, " "))
}

func isKeyID(text string) bool {
	raw, err := base64.RawURLEncoding.DecodeString(text)
	return err == nil && len(raw) == len(pki.KeyHash{})
}
