package service

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"caserver/internal/duration"
	"caserver/internal/seed"
	"caserver/openapi"
)

// expected says what a search must list, from the records of all certificates.
func expected(records []openapi.Certificate, f openapi.ListCertificatesParams, now time.Time) []string {
	within, _ := duration.Parse(f.ExpiresWithin)
	differs := func(filter, value string) bool { return filter != "" && filter != value }
	records = slices.DeleteFunc(slices.Clone(records), func(r openapi.Certificate) bool {
		named := slices.Contains(slices.Concat(r.DNSNames, r.IPs, r.URIs), f.Name) || slices.Contains(strings.Split(r.Subject, ","), "CN="+f.Name)
		return differs(f.Cluster, r.Cluster) || differs(f.CA, r.CA) || differs(f.Profile, r.Profile) || differs(f.Holder, r.Holder) ||
			differs(string(f.State), string(r.State)) || f.Name != "" && !named ||
			within != 0 && (!r.NotAfter.After(now) || r.NotAfter.After(now.Add(within)))
	})
	slices.SortFunc(records, func(a, b openapi.Certificate) int {
		serial := strings.Compare(a.Serial, b.Serial)
		switch {
		case within != 0 || f.State == openapi.CertificateStateCurrent || f.State == openapi.CertificateStateSuperseded:
			return cmp.Or(a.NotAfter.Compare(b.NotAfter), serial)
		case f.State == openapi.CertificateStateExpired:
			return -cmp.Or(a.NotAfter.Compare(b.NotAfter), serial)
		case f.State == openapi.CertificateStateRevoked:
			return -cmp.Or(a.RevokedAt.Compare(b.RevokedAt), serial)
		}
		return -cmp.Or(a.IssuedAt.Compare(b.IssuedAt), serial)
	})
	return each(records, func(r openapi.Certificate) string { return r.Serial })
}

// checkSearches holds each filter, in each state, to what the certificates' own records say.
func (c *cluster) checkSearches(serials []string, limit int, filters ...openapi.ListCertificatesParams) {
	c.t.Helper()
	var records []openapi.Certificate
	for _, serial := range serials {
		records = append(records, *must(c.GetCertificate(ctx, serial))(c.t))
	}
	for _, f := range filters {
		for _, f.State = range []openapi.CertificateState{"", "current", "superseded", "revoked", "expired"} {
			for _, f.ExpiresWithin = range []string{"", "15d"} {
				query := url.Values{
					"cluster": {f.Cluster}, "ca": {f.CA}, "profile": {f.Profile}, "holder": {f.Holder}, "name": {f.Name},
					"state": {string(f.State)}, "expires_within": {f.ExpiresWithin}, "limit": {fmt.Sprint(limit)},
				}.Encode()
				inOrder(c.t, query, c.walk("/v1/certificates?"+query, "serial"), expected(records, f, c.service.Now())...)
			}
		}
	}
}

func TestSearchesAgreeWithTheRecordsAfterARandomHistory(t *testing.T) {
	const common, rare = "all.db.example.com", "198.51.100.1"
	long := "spiffe://example.com/db/" + strings.Repeat("x", 300)
	random, cas := seed.Random(t, 1), newKubeadm(t)
	db := onOwn(t).generic()
	db.addCA("cache", openapi.CASpec{})
	k8s, gone := db.another(), db.another().generic()
	issued := append(k8s.named("system").inventory(openapi.ListCertificatesParams{}), func() []string {
		first, second := cas.kubelet(t, "w1"), cas.kubelet(t, "w1")
		must(k8s.ImportCluster(ctx, k8s.name, cas.request(t, holding("w1", first), holding("w1", second))))(t)
		return serials(first, second)
	}()...)
	gone.issue("db", "", "DNS="+common)
	gone.issue("db", "", "DNS="+common)
	succeed(t, gone.DeleteCluster(ctx, gone.name, openapi.DeleteClusterParams{Confirm: gone.name}))

	ttl := func() string { return []string{"36h", "10d", "80d"}[random.IntN(3)] }
	// Some share a commit with their successors.
	burst := func(count int, holder func(i int) string) {
		requests := make([]openapi.SignRequest, count)
		for i := range requests {
			names := []string{"DNS=" + holder(i) + ".db.example.com", "DNS=" + common, "IP=" + rare, "URI=" + long + fmt.Sprint(i%2)}
			if count > 100 {
				names = names[:2]
			} else {
				names = names[:1+random.IntN(4)]
			}
			requests[i] = openapi.SignRequest{CSR: csrFor(t, newKey(t), names...), TTL: ttl()}
		}
		results, errs := together(count, func(i int) (*openapi.SignResult, error) {
			return db.Sign(ctx, db.name, []string{"db", "db", "cache"}[i%3], requests[i])
		})
		for i, result := range results {
			issued = append(issued, must(result, errs[i])(t).Serial)
		}
	}
	// One holder, and so the common name, has several pages of certificates.
	burst(150, func(i int) string { return fmt.Sprint("h", i) })
	for range 12 {
		burst(150, func(int) string { return "busy" })
	}
	// Its newest certificates lack that name.
	for range 3 {
		issued = append(issued, db.host("busy", "").serial)
	}
	burst(1, func(int) string { return "all" })
	for step := range 60 {
		switch random.IntN(4) {
		case 0:
			burst(8, func(int) string { return fmt.Sprint("h", random.IntN(4)) })
		case 1:
			must(db.RevokeCertificate(ctx, issued[len(issued)-1-random.IntN(20)], openapi.RevokeRequest{}))(t)
		case 2:
			// A node that has not installed a revoked certificate falls back on the one it uses.
			used := k8s.issueWith(newKey(t), "kubelet", openapi.SignRequest{Node: "w1", TTL: ttl()})
			succeed(t, k8s.PostReport(ctx, k8s.name, "w1", openapi.Report{Agent: "test", Certificates: map[string]string{"kubelet": used.serial}}))
			unused := k8s.issueWith(used.key, "kubelet", openapi.SignRequest{Node: "w1"})
			k8s.revoke([]*leaf{used, unused}[random.IntN(2)], []string{"", "keyCompromise"}[random.IntN(2)])
			issued = append(issued, used.serial, unused.serial)
		case 3:
			ca := []string{"db", "cache"}[random.IntN(2)]
			spec := must(db.GetProfile(ctx, db.name, "cache"))(t)
			db.setProfile("cache", openapi.ProfileSpec{CA: ca, Usages: bothUsages, Allow: spec.Allow})
		}
		if step == 40 {
			db.service.Advance(2 * day)
		}
	}
	db.checkSearches(issued, 700, []openapi.ListCertificatesParams{
		{}, {Cluster: db.name}, {Cluster: k8s.name}, {CA: "db"}, {Profile: "cache"}, {Cluster: db.name, CA: "db", Profile: "cache"},
		{Holder: "h1.db.example.com"}, {Holder: "h1.db.example.com", Name: rare}, {Holder: "w1", Profile: "kubelet"},
		{Holder: "busy.db.example.com", CA: "cache"}, {Name: "busy.db.example.com", Profile: "cache", Cluster: db.name},
		{Name: common}, {Name: common, Cluster: db.name}, {Name: common, CA: "cache"}, {Name: rare}, {Name: long + "1"}, {Name: "system:node:w1"},
	}...)
	sameSet(t, "audited", append(db.walk("/v1/audit?limit=700&action=certificate.issue", "target"), db.walk("/v1/audit?action=certificate.import", "target")...),
		append(issued, db.walk("/v1/audit?limit=1&action=certificate.issue&cluster="+gone.name, "target")...)...)
}
