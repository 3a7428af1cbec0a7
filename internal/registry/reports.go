package registry

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"slices"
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
	if max(len(report.Trusts), len(report.Certificates), len(report.Health)) > mostEntries {
		return nil, problem.New(problem.Invalid, "a report has at most %d entries in each of trusts, certificates and health", mostEntries)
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
	// A node in trouble must get its report through, so its problems are tidied and never refused.
	report.Health, report.Problems = health, store.Map(report.Problems[:min(len(report.Problems), mostProblems)], func(text string) string {
		return fmt.Sprintf("%.*s", longestProblem, strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }), " "))
	})
	return serials, nil
}

func isKeyID(text string) bool {
	raw, err := base64.RawURLEncoding.DecodeString(text)
	return err == nil && len(raw) == len(pki.KeyHash{})
}

// Lease gives a node its turn to restart a service once every other member is known to be healthy, or takes the
// turn back. Time alone never grants or ends a lease: a holder that is silent may be a member that is down.
func (r *Registry) Lease(ctx context.Context, by store.Actor, cluster, node string, request openapi.LeaseRequest) (*openapi.Lease, error) {
	service, err := policy.ParseLabel("service", request.Service)
	if err != nil {
		return nil, err
	}
	answer := &openapi.Lease{}
	err = r.Store.ChangeNode(ctx, by, cluster, node, func(tx *store.Tx, c *store.Cluster, n *store.Node) error {
		lease, err := tx.Lease(ctx, service)
		if err != nil {
			return err
		}
		live := lease != nil && (lease.Granted || tx.Now.Sub(lease.AskedAt) < store.ClaimLapse)
		switch {
		case request.Release && (lease == nil || lease.Node != node):
			return nil
		case request.Release:
			if lease.Granted {
				tx.Record("lease.release", node, "service %s", service)
			}
			return tx.ReleaseLease(ctx, service)
		case n.CutOff:
			return store.CheckAdmitted(c, node, n)
		case runByOthers(c, n, service):
			return problem.New(problem.RoleNotAllowed, "node %q does not run %s, so it cannot take the turn of those that do. Give it the role, or name its service otherwise.", node, service)
		case live && lease.Node != node:
			answer.Holder, answer.Detail = lease.Node, fmt.Sprintf("it is node %q's turn to restart %s", lease.Node, service)
			return nil
		case live && lease.Granted:
			answer.Holder, answer.Granted = node, true
			return nil
		}
		unproven, err := tx.ClaimLease(ctx, service, node, !live)
		if err != nil {
			return err
		}
		// What the caller saw before its claim may predate another's restart, so it counts from the second call.
		answer.Holder, answer.WaitingFor = node, slices.DeleteFunc(unproven, func(member string) bool { return live && slices.Contains(request.SeenHealthy, member) })
		if len(answer.WaitingFor) > 0 {
			answer.Detail = fmt.Sprintf("%s is not known to be healthy on: %s. Delete any node that has left for good.", service, policy.Summary(answer.WaitingFor))
			return nil
		}
		answer.Granted = true
		tx.Record("lease.grant", node, "service %s", service)
		return tx.GrantLease(ctx, service)
	})
	return answer, err
}

// runByOthers keeps a worker from holding the turn of etcd or the API server, which would stop their renewals.
// An etcd member may hold both, since the API servers must stay up while it restarts.
func runByOthers(c *store.Cluster, n *store.Node, service string) bool {
	role := map[string]string{"etcd": openapi.Etcd, "apiserver": openapi.ControlPlane}[service]
	return !n.Has(role, openapi.Etcd) && slices.ContainsFunc(c.Members, func(m *store.Node) bool { return m.Has(role) })
}
