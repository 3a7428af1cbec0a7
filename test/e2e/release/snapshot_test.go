//go:build e2e

package release

import (
	"cmp"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"caserver/test/e2e/harness"
)

// A snapshot has every value that the read routes return, under a key such as "/v1/tokens .items.0.role".
type snapshot map[string]string

// searches use each filter of the inventory, since the schemas index them differently.
var searches = []string{
	"", "cluster=staging", "ca=etcd", "profile=postgres", "holder=cp1.example.com",
	"name=192.0.2.10", "name=pg.db.example.com", "name=spiffe://example.com/db/pg", "expires_within=2d",
	"state=current", "state=superseded", "state=revoked", "state=expired", "cluster=prod&ca=etcd&state=current",
}

// snapshot reads every route of the release but /openapi.yaml, /metrics and the probes, which describe the
// running program.
func (s *state) snapshot() snapshot {
	s.t.Helper()
	routes := []string{"/v1/trust.pem", "/v1/whoami", "/v1/tokens", "/v1/expiry", "/v1/expiry?within=4000d"}
	// items adds a list and its items to the routes, and returns the latter.
	items := func(list, query, field string) (found []string) {
		for _, name := range s.list(list+query, field) {
			found = append(found, list+"/"+name)
		}
		routes = slices.Concat(routes, []string{list + query}, found)
		return found
	}
	below := func(parent string, children ...string) {
		for _, child := range children {
			routes = append(routes, parent+"/"+child)
		}
	}
	for _, cluster := range items("/v1/clusters", "", "name") {
		items(cluster+"/profiles", "", "name")
		items(cluster+"/requests", "?state=all", "id")
		for _, node := range items(cluster+"/nodes", "", "name") {
			below(node, "assignment")
		}
		for _, ca := range items(cluster+"/cas", "", "name") {
			below(ca, "bundle.pem", "ca.pem", "chain.pem", "crl.der", "crl.pem", "rotation")
			below(ca+"/generations", "1/crl.der", "1/crl.pem", "2/crl.der", "2/crl.pem")
		}
		below(cluster+"/service-account", "sa.key", "sa.pub", "jwks.json")
	}
	for _, cluster := range []string{"prod", "data"} {
		items("/v1/certificates", "?cluster="+cluster, "serial")
	}
	for _, search := range searches {
		routes = append(routes, "/v1/certificates?"+search)
	}
	ofDeletedCluster := harness.ReadCertificate(s.t, s.path("staging.crt")).SerialNumber
	routes = append(routes, "/v1/clusters/staging", fmt.Sprintf("/v1/certificates/%x", ofDeletedCluster), auditRoute)

	values := snapshot{}
	for _, route := range routes {
		values.add(route+" ", s.read(route))
	}
	return values
}

const auditRoute = "/v1/audit?limit=1000"

// read decodes a route's reply. A 403 or 404 counts as one: a revoked node has no assignment, and most CAs no rotation.
func (s *site) read(route string) any {
	s.t.Helper()
	body, err := s.fetch(s.path("trust.pem"), route)
	var refusal *harness.StatusError
	if errors.As(err, &refusal) && (refusal.Status == http.StatusForbidden || refusal.Status == http.StatusNotFound) {
		return fmt.Sprint("status ", refusal.Status)
	}
	harness.Check(s.t, err)
	if strings.Contains(route, "/crl.") {
		return s.crlEntries([]byte(body))
	}
	var value map[string]any
	if json.Unmarshal([]byte(body), &value) != nil {
		return body
	}
	if items, isList := value["items"].([]any); route == auditRoute {
		// With the oldest first, later events do not move the earlier ones.
		slices.Reverse(items)
	} else if isList {
		value["items"] = slices.DeleteFunc(items, isServingCertificate)
	}
	return value
}

// isServingCertificate finds the service's own HTTPS certificates, of which each start issues another.
func isServingCertificate(item any) bool {
	fields := item.(map[string]any)
	return fields["cluster"] == "system" && fields["profile"] == "serving"
}

// crlEntries leaves out the number, dates and signature, which change whenever a list is signed again.
func (s *site) crlEntries(data []byte) []any {
	s.t.Helper()
	if block, _ := pem.Decode(data); block != nil {
		data = block.Bytes
	}
	crl, err := x509.ParseRevocationList(data)
	harness.Check(s.t, err)
	entries := []any{crl.AuthorityKeyId}
	for _, entry := range crl.RevokedCertificateEntries {
		entries = append(entries, fmt.Sprint(entry.SerialNumber, entry.RevocationTime, entry.ReasonCode))
	}
	return entries
}

func (values snapshot) add(key string, value any) {
	switch value := value.(type) {
	case map[string]any:
		for name, field := range value {
			values.add(key+"."+name, field)
		}
	case []any:
		for i, item := range value {
			values.add(fmt.Sprint(key, ".", i), item)
		}
	default:
		values[key] = fmt.Sprintf("%#v", value)
	}
}

func compare(t *testing.T, before, after snapshot) {
	t.Helper()
	all := maps.Clone(before)
	maps.Copy(all, after)
	for _, key := range slices.Sorted(maps.Keys(all)) {
		// The audit trail grows with each start, restore and reading of sa.key.
		isNewEvent := strings.HasPrefix(key, auditRoute) && before[eventOf.FindString(key)+"action"] == ""
		// A pending request shows what approving it at this moment would issue.
		followsClock := strings.HasSuffix(key, ".plan.not_before") || strings.HasSuffix(key, ".plan.not_after")
		if before[key] != after[key] && !isNewEvent && !followsClock {
			t.Errorf("%s was %.200s and is %.200s", key, cmp.Or(before[key], "absent"), cmp.Or(after[key], "absent"))
		}
	}
}

// eventOf matches the start that the keys of one audit event share.
var eventOf = regexp.MustCompile(`^\S+ \.items\.\d+\.`)
