package access

import (
	"crypto/x509"
	_ "embed"
	"net/url"
	"strings"
	"text/template"

	"al.essio.dev/pkg/shellescape"

	"caserver/internal/pki"
	"caserver/internal/problem"
)

// A Site is how nodes reach and recognise the service.
type Site struct {
	URL string
	// Root verifies the service's HTTPS certificate. It is nil where the system's CAs do.
	Root *x509.Certificate
}

//go:embed snippet.tmpl
var snippetText string

var snippet = template.Must(template.New("snippet").Funcs(template.FuncMap{"quote": shellescape.Quote}).Parse(snippetText))

func parseURL(text string) (string, error) {
	u, err := url.Parse(strings.TrimRight(strings.TrimSpace(text), "/"))
	if err != nil || u.Scheme != "https" || u.Host == "" || u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return "", problem.New(problem.Invalid, "url must be where nodes reach this service, such as https://ca.example.com:8443")
	}
	return u.String(), nil
}

func (s Site) addSnippet(t *NewToken) error {
	if s.Root != nil {
		t.TrustSHA256 = pki.Fingerprint(s.Root.Raw)
	}
	var script strings.Builder
	err := snippet.Execute(&script, map[string]any{"URL": s.URL, "Token": t})
	t.Snippet = script.String()
	return err
}
