package console_test

import (
	"fmt"
	"net/http"
	"net/url"
	"os/exec"
	"strings"
	"testing"
	"time"

	"caserver/internal/servertest"
	"caserver/openapi"
)

const day = 24 * time.Hour

func TestEmptyPagesSayWhatToRunNext(t *testing.T) {
	t.Parallel()
	s := site{servertest.Start(t), t}
	b := s.signIn(s.AdminToken)
	b.get("/ui").says("caserver cluster create prod")
	b.crawl()
	s.addCluster("data")
	b.get("/ui/clusters/data").says("No nodes yet", "caserver node create NAME --role ROLE --ip ADDRESS -c data")
	b.get("/ui/clusters/data/cas/db").says("Never rotated", "caserver ca rotate db -c data")
	b.get("/ui/clusters/data/requests").says("Nothing is waiting")
	s.addNodes("data", "n1")
	b.get("/ui/clusters/data/nodes/n1").says("never reported", "caserver token create enroll -c data --node n1")
	must(s.Admin.PutCA(t.Context(), "data", "outer", openapi.CASpec{External: true}))
	b.get(b.get("/ui").link("outer CA awaits its root")).says("caserver ca csr outer -c data")
}

func TestOverviewPutsTheWorstFirstAndLeadsToTheCause(t *testing.T) {
	s := newSite(t)
	s.addCluster("late")
	s.addNodes("data", "quiet", "broken", "fine")
	s.sign("late", "service", "lapsed", "1d")
	s.sign("data", "service", "ageing", "10d")
	s.sign("data", "service", "young", "60d")
	must(s.Admin.PutCA(t.Context(), "data", "brief", openapi.CASpec{TTL: "10d"}))
	s.report("quiet", openapi.Report{Agent: "1"})
	s.Advance(8 * day)
	s.report("broken", openapi.Report{Agent: "1", Problems: []string{"the disk is full"}})
	s.report("fine", openapi.Report{Agent: "1"})
	waiting := s.sign("data", "guarded", "patient", "").Request

	b := s.signIn(s.AdminToken)
	overview := b.get("/ui").says("2 of 3 clusters need attention", "Due for renewal 1 Expired 1 Nodes 3 Agents in trouble 2 of 3 To approve 1",
		"late 1 expired 0 1 data 1 due 1 silent agent 1 failing agent brief CA due 1 to approve 3 2 system Healthy", "The brief CA of data, on")
	expired := b.get(overview.link("1 expired")).hides("ageing")
	b.get(expired.link("lapsed")).says("Expired 7 days ago, and was not replaced")
	b.get(overview.link("1 due")).says("ageing").hides("young", "lapsed")
	b.get(overview.link("1 silent agent")).says("broken the disk is full", "Failing", "Silent").hides("fine")
	b.get(overview.link("1 to approve")).says("patient", "caserver request approve "+waiting.ID+" -c data")
	b.get(overview.link("1 certificate on")).says("ageing").hides("young", "lapsed")
	b.get("/ui/clusters/data?span=30d").says("1 certificate in the next 30 days", ", 1 due", "caserver request approve "+waiting.ID)
	b.get("/ui/clusters/data?span=1y").says("2 certificates in the next 12 months")
}

func TestCertificateIsFoundByHolderNameOrSerial(t *testing.T) {
	s := newSite(t)
	old := s.sign("data", "service", "orders", "")
	current := s.sign("data", "service", "orders", "20d")
	must(s.Admin.RevokeCertificate(t.Context(), old.Serial, openapi.RevokeRequest{Reason: "superseded"}))
	b := s.signIn(s.AdminToken)
	for _, query := range []string{"q=orders", "q=+DB.Example.COM.", "cluster=Data&state=current", "expires_within=21d"} {
		if found := b.get("/ui/certificates?" + query).link("orders"); found != "/ui/certificates/"+current.Serial {
			t.Errorf("%s finds %s", query, found)
		}
	}
	to := b.get("/ui/certificates?q=serial%3D" + strings.ToUpper(old.Serial)).is(http.StatusSeeOther).Header.Get("Location")
	b.get(to).says("Revoked just now", "Reason: superseded", "db.example.com", "db, generation 1", "CA · until", "Current", "BEGIN CERTIFICATE").hides("caserver revoke")
	b.get("/ui/certificates/"+current.Serial).says("Expires in 20 days", "serverAuth", "caserver revoke "+current.Serial)
}

func TestRotationShowsItsPhaseAndWhoBlocksIt(t *testing.T) {
	s := newSite(t)
	s.addNodes("data", "n1", "n2")
	s.sign("data", "service", "orders", "")
	must(s.Admin.StartRotation(t.Context(), "data", "db", openapi.RotationSpec{Manual: true}))
	fresh := openapi.Report{Trusts: []string{must(s.Admin.GetCA(t.Context(), "data", "db")).Generations[1].Fingerprint}}
	s.report("n1", fresh)
	b := s.signIn(s.AdminToken)
	path := b.get("/ui").link("db rotating")
	staged := b.get(path).says("from generation 1 to 2", "1 of 2 nodes ready", "never reported", "caserver ca rotation advance db -c data --from staged").hides("nodes/n1")
	b.get(staged.link("n2")).is(http.StatusOK).says("Last report")

	s.report("n2", fresh)
	must(s.Admin.AdvanceRotation(t.Context(), "data", "db", openapi.Advance{}))
	active := b.get(path).says("2 of 2 nodes ready", "--from active", "Holds a service certificate from the old generation")
	b.get(active.link("orders")).is(http.StatusOK).says("orders", "Current")

	s.Advance(2 * day)
	s.signIn(s.AdminToken).get("/ui").says("db rotation stalled", "1 of 2 clusters needs attention")
}

func TestRotationOfTheServicesOwnCALeadsToNodesOfOtherClusters(t *testing.T) {
	s := newSite(t)
	s.addNodes("data", "n1", "n2")
	must(s.Admin.StartRotation(t.Context(), "system", "serving", openapi.RotationSpec{}))
	s.report("n1", openapi.Report{Trusts: []string{must(s.Admin.GetCA(t.Context(), "system", "serving")).Generations[1].Fingerprint}})
	s.report("n2", openapi.Report{})
	b := s.signIn(s.AdminToken)
	b.get(b.get("/ui/clusters/system/cas/serving").says("1 of 2 nodes ready").link("data/n2")).is(http.StatusOK).says("n2")
}

func TestLongListsComeInPages(t *testing.T) {
	s := newSite(t)
	for i := range 51 {
		s.addNodes("data", fmt.Sprintf("n%02d", i))
	}
	for i := range 20 {
		must(s.Admin.PutCluster(t.Context(), fmt.Sprintf("edge%02d", i), openapi.ClusterSpec{Kind: openapi.ClusterKindGeneric}))
	}
	s.report("n50", openapi.Report{Agent: "1", Problems: []string{"stuck"}})
	b := s.signIn(s.AdminToken)
	first := b.get("/ui/clusters/data/nodes?name=KAFKA").says("n49").hides("n50")
	b.get(first.link("Next page")).says("n50", "First page").hides("n49", "Next page")
	b.get("/ui/clusters/data/nodes?name=n4").says("n40", "n49").hides("n39")
	b.get("/ui/clusters/data").says("n50 stuck", "n08", "See all 51").hides("n09")
	b.get(b.get("/ui").says("1–20 of 22").link("Next")).says("21–22 of 22", "edge19").hides("edge18")
	b.get("/ui?page=99").says("21–22 of 22")
	b.get("/ui?name=nothing&page=2").says("No cluster has that in its name")
}

func TestNamesStayTextOnEveryPage(t *testing.T) {
	const name = `-"><img src=x> it's $(echo run) & {{.}}`
	s := newSite(t)
	s.addNodes("data", "n1")
	s.report("n1", openapi.Report{Agent: name, Problems: []string{name}})
	serial := s.sign("data", "service", name, "").Serial
	s.sign("data", "guarded", name, "")
	must(s.Admin.StartRotation(t.Context(), "data", "db", openapi.RotationSpec{Manual: true}))
	must(s.Admin.AdvanceRotation(t.Context(), "data", "db", openapi.Advance{From: openapi.PhaseStaged, Force: true}))
	must(s.Admin.PutCluster(t.Context(), "prod", openapi.ClusterSpec{Endpoint: "k8s.example.com"}))

	b, escaped := s.signIn(s.AdminToken), url.QueryEscape(name)
	pages := b.crawl()
	for _, path := range append(paths("data"), "/ui") {
		pages = append(pages, b.get(strings.TrimSuffix(path, "?cluster=data")+"?name="+escaped+"&q="+escaped+"&profile="+escaped))
		if !strings.HasSuffix(path, "=data") {
			b.get(path).says(name)
		}
	}
	pages = append(pages, b.get("/ui/expiry?cluster="+escaped), visit(t, s.Service).get("/ui?"+escaped))
	for _, p := range pages {
		p.hides("<img src=x", "ZgotmplZ", "<style", "http://")
		for _, n := range p.all("*") {
			if source := attribute(n, "src"); attribute(n, "style") != "" || source != "" && !strings.HasPrefix(source, "/ui/assets/") || n.Data == "script" && source == "" {
				t.Errorf("%s has a %s that the content security policy forbids: %v", p.Request.URL, n.Data, n.Attr)
			}
		}
	}

	var heard string
	for _, code := range b.get("/ui/certificates/" + serial).all("code") {
		if line := textOf(code); strings.HasPrefix(line, "caserver certificate list") {
			heard = string(must(exec.Command("sh", "-c", `caserver() { printf '%s\n' "$@"; }; `+line).Output()))
		}
	}
	if !strings.HasSuffix(heard, "\nservice\n--holder="+name+"\n") {
		t.Errorf("a shell reads the command as %q", heard)
	}
}

func TestBadAddressesNameTheirFault(t *testing.T) {
	s := newSite(t)
	b := s.signIn(s.AdminToken)
	for path, want := range map[string]string{
		"/ui/nowhere":                         "no such page",
		"/ui?span=week":                       "48h",
		"/ui/clusters/absent":                 `no cluster "absent"`,
		"/ui/clusters/a%2Fb":                  "cannot name a cluster",
		"/ui/clusters/data/cas/absent":        `has no CA "absent"`,
		"/ui/clusters/data/nodes/absent":      `has no node "absent"`,
		"/ui/clusters/data/nodes?cursor=x":    "Cursor is not one",
		"/ui/clusters/data/nodes?name=%00":    "NUL",
		"/ui/certificates/zz":                 "is not a serial",
		"/ui/certificates?expires_within=x":   "expires_within",
		"/ui/certificates?q=%00":              "cannot be printed",
		"/ui/expiry?from=soon":                "is not a time",
		"/ui/expiry?show=all&cluster=nothing": "upcoming",
	} {
		if p := b.get(path).says(want); p.StatusCode/100 != 4 {
			t.Errorf("%s is %s", path, p.Status)
		}
	}
}

func TestEveryReplyCarriesTheSecurityHeaders(t *testing.T) {
	s := newSite(t)
	b := s.signIn(s.AdminToken)
	style := b.get("/ui/assets/base.css").is(http.StatusOK)
	b.get("/ui/assets/base.css", "If-None-Match", style.Header.Get("ETag")).is(http.StatusNotModified)
	for _, p := range []*page{b.get("/"), b.get("/ui"), b.get("/ui/nowhere"), b.post("/ui/sign-out", nil), b.get("/ui"), style} {
		policy := p.Header.Get("Content-Security-Policy")
		if !strings.HasPrefix(policy, "default-src 'none'") || !strings.Contains(policy, "frame-ancestors 'none'") || strings.Contains(policy, "unsafe") ||
			p.Header.Get("X-Content-Type-Options") != "nosniff" || p != style && p.Header.Get("Cache-Control") != "no-store" {
			t.Errorf("%s has the headers %v", p.Request.URL, p.Header)
		}
	}
}
