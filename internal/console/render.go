package console

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"embed"
	"fmt"
	"html/template"
	"io/fs"
	"net/http"
	"net/url"
	"path"
	"strings"
	"time"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/inventory"
	"caserver/internal/pki"
)

//go:embed templates assets
var files embed.FS

// A view is what a template gets.
type view struct {
	template string
	status   int

	Title string
	// Section is the entry of the navigation that the page belongs to.
	Section string
	Page    any

	Caller *access.Caller
	// Cluster is the one in the path.
	Cluster string
	address *url.URL
}

// Param is a parameter of the page's query.
func (v *view) Param(name string) string { return v.address.Query().Get(name) }

// With is the page's address with one parameter changed, or with an empty value left out.
func (v *view) With(name, value string) string {
	query := v.address.Query()
	if query.Set(name, value); value == "" {
		query.Del(name)
	}
	return (&url.URL{Path: v.address.Path, RawQuery: query.Encode()}).String()
}

// link builds an address from a path and pairs of parameter and value. Empty values are left out.
func link(path string, pairs ...string) string {
	query := url.Values{}
	for i := 0; i+1 < len(pairs); i += 2 {
		if pairs[i+1] != "" {
			query.Set(pairs[i], pairs[i+1])
		}
	}
	return (&url.URL{Path: home + path, RawQuery: query.Encode()}).String()
}

// parseTemplates makes one set for each page, since each defines its own "main".
func parseTemplates(now func() time.Time) map[string]*template.Template {
	shared := template.Must(template.New("").Funcs(template.FuncMap{
		"link": link, "command": command, "number": number, "count": count, "sentence": sentence, "join": strings.Join, "split": strings.Split,
		"date": date, "moment": moment, "stamp": stamp, "finding": describeFinding, "trust": describeTrust, "keyType": pki.DescribeKey,
		"list":     func(values ...any) []any { return values },
		"relative": func(t time.Time) string { return relative(t, now()) },
		"urgency": func(profile string, from, to time.Time) inventory.Level {
			return inventory.Urgency(profile, from, to, now())
		},
		"elapsed":   func(from, to time.Time) string { return share(now().Sub(from).Seconds(), to.Sub(from).Seconds()) },
		"due":       func(c inventory.Record) bool { return inventory.Due(c, now()) },
		"condition": func(n ca.ReportedNode) inventory.Condition { return inventory.ConditionOf(n, now()) },
	}).ParseFS(files, "templates/shared/*.html"))
	pages := map[string]*template.Template{}
	names, _ := fs.Glob(files, "templates/*.html")
	for _, name := range names {
		pages[strings.TrimSuffix(path.Base(name), ".html")] = template.Must(template.Must(shared.Clone()).ParseFS(files, name))
	}
	return pages
}

// render sends nothing unless the whole page could be made.
func (c *Console) render(v *visit, shown *view) error {
	shown.Caller, shown.Cluster, shown.address = v.caller, v.cluster, v.URL
	var body bytes.Buffer
	if err := c.templates()[shown.template].ExecuteTemplate(&body, "layout", shown); err != nil {
		return err
	}
	v.reply.Header().Set("Content-Type", "text/html; charset=utf-8")
	v.reply.WriteHeader(cmp.Or(shown.status, http.StatusOK))
	v.reply.Write(body.Bytes())
	return nil
}

// serveAssets has browsers ask whether each file is still right, so that an upgrade shows at once.
func serveAssets(mux *http.ServeMux) {
	names, _ := fs.Glob(files, "assets/*")
	for _, name := range names {
		content, _ := files.ReadFile(name)
		sum := sha256.Sum256(content)
		mux.HandleFunc("GET "+home+"/"+name, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Cache-Control", "no-cache")
			w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sum[:12]))
			http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(content))
		})
	}
}
