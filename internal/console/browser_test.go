package console_test

import (
	"crypto/x509"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/html"

	"caserver/internal/pgtest"
	"caserver/internal/pki"
	"caserver/internal/servertest"
	"caserver/openapi"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// must is for the steps that set a test up.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A site is a service with a generic cluster, data, whose profile service signs for any holder.
type site struct {
	*servertest.Service
	t *testing.T
}

func newSite(t *testing.T) site {
	t.Parallel()
	s := site{servertest.Start(t), t}
	s.addCluster("data")
	return s
}

func (s site) addCluster(name string, nodes ...string) {
	ctx := s.t.Context()
	must(s.Admin.PutCluster(ctx, name, openapi.ClusterSpec{Kind: openapi.ClusterKindGeneric}))
	must(s.Admin.PutCA(ctx, name, "db", openapi.CASpec{}))
	for profile, approval := range map[string]openapi.Approval{"service": openapi.ApprovalAuto, "guarded": openapi.ApprovalManual} {
		must(s.Admin.PutProfile(ctx, name, profile, openapi.ProfileSpec{
			CA: "db", Usages: []openapi.Usage{openapi.UsageServer}, Approval: approval, Allow: openapi.Allow{DNSNames: []string{"*.example.com"}},
		}))
	}
	must(s.Admin.PutProfile(ctx, name, "broker", openapi.ProfileSpec{CA: "db", Usages: []openapi.Usage{openapi.UsageServer}, Roles: []string{"kafka"}}))
	s.addNodes(name, nodes...)
}

func (s site) addNodes(cluster string, nodes ...string) {
	for _, node := range nodes {
		must(s.Admin.PutNode(s.t.Context(), cluster, node, openapi.NodeSpec{Roles: []string{"kafka"}}))
	}
}

func (s site) sign(cluster, profile, holder, ttl string) *openapi.SignResult {
	csr := must(pki.NewCSR(must(pki.GenerateKey(pki.KeyTypeP256)), &x509.CertificateRequest{DNSNames: []string{"db.example.com"}}))
	return must(s.Admin.Sign(s.t.Context(), cluster, profile, openapi.SignRequest{CSR: string(csr), Holder: holder, TTL: ttl}))
}

func (s site) report(node string, report openapi.Report) {
	if err := s.Admin.PostReport(s.t.Context(), "data", node, report); err != nil {
		s.t.Fatal(err)
	}
}

func (s site) token(spec openapi.TokenSpec) *openapi.Token {
	return must(s.Admin.CreateToken(s.t.Context(), spec))
}

// A browser keeps cookies, and does not follow redirects.
type browser struct {
	t      *testing.T
	url    string
	client *http.Client
}

func visit(t *testing.T, s *servertest.Service) *browser {
	b := &browser{t, s.URL, s.HTTP()}
	b.client.Jar = must(cookiejar.New(nil))
	b.client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return b
}

func (s site) signIn(token string) *browser {
	s.t.Helper()
	b := visit(s.t, s.Service)
	b.post("/ui/sign-in", url.Values{"token": {token}}).is(http.StatusSeeOther)
	return b
}

func (b *browser) get(path string, header ...string) *page {
	return b.send(http.MethodGet, path, "", header...)
}

func (b *browser) post(path string, form url.Values, header ...string) *page {
	return b.send(http.MethodPost, path, form.Encode(), append(header, "Content-Type", "application/x-www-form-urlencoded")...)
}

func (b *browser) send(method, path, body string, header ...string) *page {
	request := must(http.NewRequestWithContext(b.t.Context(), method, b.url+path, strings.NewReader(body)))
	for pair := range slices.Chunk(header, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	reply := must(b.client.Do(request))
	defer reply.Body.Close()
	source := string(must(io.ReadAll(reply.Body)))
	return &page{reply, b.t, source, must(html.Parse(strings.NewReader(source)))}
}

type page struct {
	*http.Response
	t      *testing.T
	source string
	root   *html.Node
}

func textOf(n *html.Node) string {
	var parts []string
	for d := range n.Descendants() {
		if d.Type == html.TextNode {
			parts = append(parts, strings.Fields(d.Data)...)
		}
	}
	return strings.Join(parts, " ")
}

func (p *page) is(status int) *page {
	p.t.Helper()
	if p.StatusCode != status {
		p.t.Fatalf("%s is %s, not %d: %s", p.Request.URL, p.Status, status, textOf(p.root))
	}
	return p
}

func (p *page) says(texts ...string) *page {
	p.t.Helper()
	for _, text := range texts {
		if !strings.Contains(textOf(p.root), text) {
			p.t.Errorf("%s does not say %q: %s", p.Request.URL, text, textOf(p.root))
		}
	}
	return p
}

// hides looks at the source, since what is only in an attribute is shown all the same.
func (p *page) hides(texts ...string) *page {
	p.t.Helper()
	for _, text := range texts {
		if strings.Contains(p.source, text) {
			p.t.Errorf("%s holds %q: %s", p.Request.URL, text, textOf(p.root))
		}
	}
	return p
}

func (p *page) all(tag string) (found []*html.Node) {
	for n := range p.root.Descendants() {
		if n.Type == html.ElementNode && (tag == "*" || n.Data == tag) {
			found = append(found, n)
		}
	}
	return found
}

func attribute(n *html.Node, name string) string {
	for _, a := range n.Attr {
		if a.Key == name {
			return a.Val
		}
	}
	return ""
}

// link is the address of the first link whose text starts so.
func (p *page) link(text string) string {
	p.t.Helper()
	for _, a := range p.all("a") {
		if strings.HasPrefix(textOf(a), text) {
			return attribute(a, "href")
		}
	}
	p.t.Fatalf("%s has no link %q: %s", p.Request.URL, text, textOf(p.root))
	return ""
}

// crawl gives every page that links lead to from the overview.
func (b *browser) crawl() (pages []*page) {
	b.t.Helper()
	for paths := []string{"/ui"}; len(pages) < len(paths); {
		p := b.get(paths[len(pages)]).is(http.StatusOK)
		pages = append(pages, p)
		for _, a := range p.all("a") {
			// A bar's link holds the present time, so such links never run out.
			path, _, _ := strings.Cut(attribute(a, "href"), "#")
			if path != "" && !slices.Contains(paths, path) && !strings.Contains(path, "from=") {
				paths = append(paths, path)
			}
		}
	}
	return pages
}
