package service

import (
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"caserver/openapi"
)

// walk follows a list's cursors to its end, and returns one field of each item.
func (c *cluster) walk(path, field string, betweenPages ...func()) (values []string) {
	c.t.Helper()
	for cursor := ""; ; {
		var page struct {
			Items []map[string]any
			Next  string `json:"next_cursor"`
		}
		succeed(c.t, json.Unmarshal([]byte(must(c.send("GET "+path+"&cursor="+url.QueryEscape(cursor), ""))(c.t).body), &page))
		values = append(values, each(page.Items, func(item map[string]any) string { return fmt.Sprint(item[field]) })...)
		if cursor = page.Next; cursor == "" {
			return values
		}
		for _, change := range betweenPages {
			change()
		}
	}
}

func TestEveryInventoryFilterAtEveryPageSize(t *testing.T) {
	c := onOwn(t).generic()
	c.addCA("cache", openapi.CASpec{})
	lapsed, lapsedLater := c.host("a", "1h"), c.host("b", "2h")
	replaced, current := c.host("c", "20d"), c.host("c", "60d")
	revoked, revokedLater := c.host("d", "5d"), c.host("d", "")
	cache := c.issueWith(newKey(t), "cache", openapi.SignRequest{Holder: "Session Store", TTL: "10d"},
		"DNS=c.db.example.com", "IP=2001:db8::7", "URI=spiffe://example.com/db/Cache")
	c.revoke(revoked, "")
	c.revoke(revokedLater, "")
	c.another().generic().host("c", "")
	c.service.Advance(day)

	for query, want := range map[string][]*leaf{
		"":                                       {cache, revokedLater, revoked, current, replaced, lapsedLater, lapsed},
		"ca=cache":                               {cache},
		"profile=CACHE":                          {cache},
		"holder=C.db.example.com.":               {current, replaced},
		"holder=Session+Store":                   {cache},
		"name=C.DB.example.com":                  {cache, current, replaced},
		"name=2001:DB8:0::7":                     {cache},
		"name=spiffe://example.com/db/Cache":     {cache},
		"name=db.example.com":                    {},
		"state=current":                          {cache, current},
		"state=superseded":                       {replaced},
		"state=revoked":                          {revokedLater, revoked},
		"state=expired":                          {lapsedLater, lapsed},
		"expires_within=30d":                     {revoked, cache, replaced},
		"expires_within=30d&state=current":       {cache},
		"expires_within=365d&state=revoked":      {revoked, revokedLater},
		"name=c.db.example.com&ca=db":            {current, replaced},
		"name=c.db.example.com&state=current":    {cache, current},
		"holder=d.db.example.com&state=revoked":  {revokedLater, revoked},
		"holder=d.db.example.com&state=expired":  {},
		"profile=db&state=current&ca=db&holder=": {current},
	} {
		for _, limit := range []int{1, 2, 100} {
			inOrder(t, query, c.walk(fmt.Sprintf("/v1/certificates?cluster=%s&limit=%d&%s", c.name, limit, query), "serial"), serials(want...)...)
		}
	}
	equal(t, "in all clusters", len(c.walk("/v1/certificates?holder=c.db.example.com", "serial")), 3)
	inOrder(t, "due", c.walk("/v1/expiry?limit=1&cluster="+c.name, "serial"), serials(lapsed, lapsedLater)...)
	inOrder(t, "ending within 30 days", c.walk("/v1/expiry?limit=1&within=30d&cluster="+c.name, "serial"), serials(lapsed, lapsedLater, cache)...)
}

func TestCursorsAreStableWhileListsChange(t *testing.T) {
	c := onShared(t).generic()
	var issued, nodes, tokens []string
	grow := func() {
		name := fmt.Sprint("n", 99-len(nodes))
		issued, nodes = append(issued, c.host(name, "").serial), append(nodes, c.addNode(name, nil).Name)
		tokens = append(tokens, c.enrolment(name).ID)
	}
	for range 5 {
		grow()
	}
	for path, list := range map[[2]string]*[]string{
		{"/v1/certificates?limit=2&cluster=" + c.name, "serial"}: &issued, {"~/nodes?limit=2", "name"}: &nodes, {"/v1/tokens?limit=2&cluster=" + c.name, "id"}: &tokens,
	} {
		want := slices.Clone(*list)
		slices.Reverse(want)
		inOrder(t, path[0], c.viaPeer().walk(path[0], path[1], grow), want...)
	}
	// These end in the same second, or nearly.
	sameSet(t, "current", c.walk("/v1/certificates?limit=2&state=current&cluster="+c.name, "serial"), issued...)
	names := c.walk("/v1/clusters?limit=3", "name")
	equal(t, "clusters are sorted and complete", slices.IsSorted(names) && slices.Contains(names, c.name) && slices.Contains(names, "system"), true)
}

// A scrape is the samples of one cluster, and those that have none.
type scrape model.Vector

func (c *cluster) scrape() (own scrape) {
	c.t.Helper()
	decoder := expfmt.SampleDecoder{
		Dec:  expfmt.NewDecoder(strings.NewReader(must(c.send("GET /metrics", ""))(c.t).body), expfmt.NewFormat(expfmt.TypeTextPlain)),
		Opts: &expfmt.DecodeOptions{},
	}
	for samples := (model.Vector{}); decoder.Decode(&samples) == nil; {
		for _, sample := range samples {
			if cluster := string(sample.Metric["cluster"]); cluster == "" || cluster == c.name {
				own = append(own, sample)
			}
		}
	}
	if own.value("database_up") != 1 {
		c.t.Fatal("the scrape did not read the database")
	}
	return own
}

// series finds the samples of a metric that have the labels, each given as name=value.
func (s scrape) series(name string, labels ...string) scrape {
	return slices.DeleteFunc(slices.Clone(s), func(sample *model.Sample) bool {
		return string(sample.Metric[model.MetricNameLabel]) != "caserver_"+name || slices.ContainsFunc(labels, func(label string) bool {
			name, value, _ := strings.Cut(label, "=")
			return string(sample.Metric[model.LabelName(name)]) != value
		})
	})
}

func (s scrape) value(name string, labels ...string) (sum int) {
	for _, sample := range s.series(name, labels...) {
		sum += int(sample.Value)
	}
	return sum
}

// expiry is the zero time where the holder has no series.
func (s scrape) expiry(profile, holder string) time.Time {
	if seconds := s.value("certificate_expiry_timestamp_seconds", "profile="+profile, "holder="+holder); seconds != 0 {
		return time.Unix(int64(seconds), 0).UTC()
	}
	return time.Time{}
}

func TestEachHolderHasOneSeriesUntilItsCertificateIsEnded(t *testing.T) {
	c := onShared(t).kubernetes()
	c.addNode("cp2", member)
	brief := func(node string) *leaf {
		return c.issueWith(newKey(t), "etcd-client", openapi.SignRequest{Node: node, TTL: "1h"})
	}
	brief("cp1")
	sameCN, renewed := brief("cp2"), c.issue("etcd-client", "cp1")
	c.issue("super-admin", "cp1")
	c.issue("user", "", "CN=auditor")
	seen := c.viaPeer().scrape()
	equal(t, "series", len(seen.series("certificate_expiry_timestamp_seconds")), 2)
	equal(t, "cp1", seen.expiry("etcd-client", "cp1"), renewed.NotAfter)
	equal(t, "cp2", seen.expiry("etcd-client", "cp2"), sameCN.NotAfter)
	equal(t, "the CA", seen.value("ca_expiry_timestamp_seconds", "ca=etcd", "generation=1"), int(c.bundle("etcd")[0].NotAfter.Unix()))

	c.revoke(renewed, "")
	succeed(t, c.DeleteNode(ctx, c.name, "cp2", openapi.DeleteNodeParams{Confirm: "cp2"}))
	equal(t, "series at the end", len(c.scrape().series("certificate_expiry_timestamp_seconds")), 0)
}

func TestExpiryFollowsWhatANodeReports(t *testing.T) {
	c := onOwn(t).kubernetes()
	inUse := func(l *leaf, problems ...string) {
		succeed(t, c.PostReport(ctx, c.name, "w1", openapi.Report{Agent: "1.0", Certificates: map[string]string{"kubelet": l.serial}, Problems: problems}))
	}
	old := c.issueWith(newKey(t), "kubelet", openapi.SignRequest{Node: "w1", TTL: "1h"})
	inUse(old)
	c.revoke(c.issue("kubelet", "w1"), "")
	equal(t, "once a renewal was revoked uninstalled", c.scrape().expiry("kubelet", "w1"), old.NotAfter)
	renewed := c.issue("kubelet", "w1")
	equal(t, "while the renewal is not installed", c.scrape().expiry("kubelet", "w1"), old.NotAfter)

	c.service.Advance(55 * time.Minute)
	equal(t, "due", c.scrape().value("certificates", "status=due"), 1)
	inOrder(t, "not installed", c.walk("/v1/expiry?cluster="+c.name, "not_installed"), "true")
	c.service.Advance(day)
	seen := c.scrape()
	equal(t, "once it has expired", seen.expiry("kubelet", "w1"), old.NotAfter)
	equal(t, "expired", seen.value("certificates", "status=expired"), 1)
	equal(t, "silent agents", seen.value("agents", "status=silent"), 1)

	inUse(renewed, "the kubelet does not restart")
	seen = c.scrape()
	equal(t, "once the renewal is in use", seen.expiry("kubelet", "w1"), renewed.NotAfter)
	equal(t, "certificates in order", seen.value("certificates", "status=ok"), 1)
	equal(t, "failing agents", seen.value("agents", "status=failing"), 1)

	// A report that is refused changes nothing, even where a holder has the name.
	c.addCA("db", openapi.CASpec{})
	first, second := c.host("a", "1h"), c.host("a", "")
	refused(c.PostReport(ctx, c.name, "a.db.example.com", openapi.Report{Certificates: map[string]string{"db": first.serial}}))(t, "not_found")
	seen = c.scrape()
	equal(t, "a holder that is no node", seen.expiry("db", "a.db.example.com"), second.NotAfter)
	equal(t, "refusals", seen.value("refusals_total", "code=not_found"), 1)
}

func TestAKubeletsCertificateIsDueOnlyOnceTheKubeletIsLate(t *testing.T) {
	c := onOwn(t).kubernetes()
	for _, profile := range []string{"node", "kubelet", "kubelet-serving"} {
		c.issue(profile, "w1")
	}
	c.service.Advance(80 * day)
	sameSet(t, "with 10 of 90 days left", c.walk("/v1/expiry?cluster="+c.name, "profile"), "node")
	c.service.Advance(2 * day)
	sameSet(t, "with 8 left", c.walk("/v1/expiry?cluster="+c.name, "profile"), "node", "kubelet", "kubelet-serving")
}

func TestSeriesAreCappedMostUrgentFirstWhileTotalsStayComplete(t *testing.T) {
	c, key := onOwn(t).generic(), newKey(t)
	const most, profiles, holders = 5000, 10, 501
	for i := range profiles {
		c.setProfile(fmt.Sprint("p", i), openapi.ProfileSpec{CA: "db", Usages: serverOnly, Allow: openapi.Allow{DNSNames: []string{"*"}}})
	}
	var requests []openapi.SignRequest
	for i := range holders {
		requests = append(requests, openapi.SignRequest{CSR: csrFor(t, newKey(t), fmt.Sprint("DNS=h", i))})
	}
	const callers = 30
	_, errs := together(callers, func(first int) (_ any, err error) {
		for i := first; i < profiles*holders && err == nil; i += callers {
			_, err = c.Sign(ctx, c.name, fmt.Sprint("p", i%profiles), requests[i/profiles])
		}
		return nil, err
	})
	for _, err := range errs {
		succeed(t, err)
	}
	urgent := c.issueWith(key, "db", openapi.SignRequest{TTL: "1h"}, "CN=urgent.db.example.com")
	seen := c.asRole(openapi.RoleViewer).scrape()
	equal(t, "series", len(seen.series("certificate_expiry_timestamp_seconds")), most)
	equal(t, "the most urgent", seen.expiry("db", "urgent.db.example.com"), urgent.NotAfter)
	equal(t, "total", seen.value("certificates"), profiles*holders+1)
	equal(t, "omitted", seen.value("certificate_series_omitted"), profiles*holders+1-most)
}
