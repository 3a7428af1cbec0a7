// Package console serves the read-only pages under /ui. Like the API it is HTTP in and out, and decides nothing.
package console

import (
	"context"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"caserver/internal/access"
	"caserver/internal/edge"
	"caserver/internal/inventory"
	"caserver/internal/issuance"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/registry"
	"caserver/internal/rotation"
	"caserver/internal/signer"
)

const home = "/ui"

var securityHeaders = map[string]string{
	"Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
	"Cache-Control":                "no-store",
	"Cross-Origin-Opener-Policy":   "same-origin",
	"Cross-Origin-Resource-Policy": "same-origin",
	// With no-referrer, a browser would hide the origin of the console's own forms.
	"Referrer-Policy":        "same-origin",
	"X-Content-Type-Options": "nosniff",
}

// Console holds what the pages call.
type Console struct {
	Authenticator *access.Authenticator
	Registry      *registry.Registry
	Issuance      *issuance.Service
	Rotation      *rotation.Service
	Inventory     *inventory.Inventory
	Sessions      signer.Sessions
	Failures      edge.Failures
	Now           func() time.Time

	// templates are parsed for the first visitor. Until then the collector is spared their many small objects.
	templates func() map[string]*template.Template
}

// Before serves / and all under /ui, and leaves every other request to next.
func (c *Console) Before(next http.Handler) http.Handler {
	c.templates = sync.OnceValue(func() map[string]*template.Template { return parseTemplates(c.Now) })
	mux := http.NewServeMux()
	for pattern, p := range map[string]page{
		"/ui":                                 c.overview,
		"/ui/{$}":                             c.overview,
		"/ui/clusters/{cluster}":              c.cluster,
		"/ui/clusters/{cluster}/requests":     c.requests,
		"/ui/clusters/{cluster}/nodes":        c.nodes,
		"/ui/clusters/{cluster}/nodes/{node}": c.node,
		"/ui/clusters/{cluster}/cas/{ca}":     c.authority,
		"/ui/expiry":                          c.expiry,
		"/ui/certificates":                    c.search,
		"/ui/certificates/{serial}":           c.certificate,
		"/ui/":                                missing,
	} {
		mux.Handle("GET "+pattern, c.serve(c.signedIn(p)))
	}
	mux.Handle("POST /ui/sign-in", c.serve(posted(c.signIn)))
	mux.Handle("POST /ui/sign-out", c.serve(posted(signOut)))
	for _, pattern := range []string{"/{$}", "/ui/sign-in", "/ui/clusters"} {
		mux.Handle("GET "+pattern, http.RedirectHandler(home, http.StatusSeeOther))
	}
	serveAssets(mux)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/" && !isPage(r.URL.Path) {
			next.ServeHTTP(w, r)
			return
		}
		for name, value := range securityHeaders {
			w.Header().Set(name, value)
		}
		mux.ServeHTTP(w, r)
	})
}

func isPage(path string) bool { return path == home || strings.HasPrefix(path, home+"/") }

// A visit is one request, and what has been learnt about it.
type visit struct {
	*http.Request
	reply http.ResponseWriter
	query url.Values
	// caller is nil until the visitor is authenticated.
	caller *access.Caller
	// cluster, caName and node are the normalised names from the path, or empty.
	cluster, caName, node string
}

// A page reads what it shows. The view is nil if it has answered with a redirect.
type page func(context.Context, *visit) (*view, error)

func (c *Console) serve(p page) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), edge.RequestTimeout)
		defer cancel()
		v := &visit{Request: r, reply: w, query: r.URL.Query()}
		defer func() {
			if cause := recover(); cause != nil {
				c.fail(v, fmt.Errorf("panic: %v\n%s", cause, debug.Stack()))
			}
		}()
		shown, err := p(ctx, v)
		if err == nil && shown != nil {
			err = c.render(v, shown)
		}
		if err != nil {
			c.fail(v, err)
		}
	})
}

func (c *Console) fail(v *visit, err error) {
	status, detail := c.Failures.Explain(v.Request, v.caller, v.cluster, err)
	if c.render(v, &view{template: "failure", status: status, Title: http.StatusText(status), Page: detail}) != nil {
		http.Error(v.reply, detail, status)
	}
}

func missing(context.Context, *visit) (*view, error) {
	return nil, problem.New(problem.NotFound, "the console has no such page.")
}

// readPath normalises the names in the path, so that authorisation and the use cases see the same ones.
func (v *visit) readPath() (err error) {
	if text := v.PathValue("cluster"); text != "" {
		v.cluster, err = policy.ParseLabel("cluster", text)
	}
	if text := v.PathValue("ca"); text != "" && err == nil {
		v.caName, err = policy.ParseLabel("CA", text)
	}
	if text := v.PathValue("node"); text != "" && err == nil {
		v.node, err = policy.ParseNodeName(text)
	}
	return err
}

// may authorises the visitor by the same rules as the API operations that return the same data.
func (v *visit) may(operations ...string) error {
	for _, operation := range operations {
		if err := v.caller.Authorize(operation, v.cluster, v.node); err != nil {
			return err
		}
	}
	return nil
}

func (v *visit) param(name string) string { return strings.TrimSpace(v.query.Get(name)) }

func (v *visit) redirect(to string) (*view, error) {
	http.Redirect(v.reply, v.Request, to, http.StatusSeeOther)
	return nil, nil
}
