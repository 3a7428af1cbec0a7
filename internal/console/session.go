package console

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"net/http"
	"net/url"
	"path"
	"strings"
	"time"

	"caserver/internal/access"
	"caserver/internal/edge"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

const (
	// cookieName has the prefix with which a browser lets no other host set it.
	cookieName      = "__Host-caserver"
	sessionLifetime = 12 * time.Hour
	maxFormBytes    = 8 << 10
)

func sessionCookie(value string, maxAge int) *http.Cookie {
	return &http.Cookie{Name: cookieName, Value: value, MaxAge: maxAge, Path: "/", Secure: true, HttpOnly: true, SameSite: http.SameSiteStrictMode}
}

// seal hides the token, since a browser sends a cookie to every port of a host, and the token may be one that writes.
func (c *Console) seal(token string) string {
	end := binary.BigEndian.AppendUint64(nil, uint64(c.Now().Add(sessionLifetime).Unix()))
	return base64.RawURLEncoding.EncodeToString(c.Sessions.Seal(append(end, token...)))
}

func (c *Console) unseal(cookie string) (token string, err error) {
	sealed, _ := base64.RawURLEncoding.DecodeString(cookie)
	session := c.Sessions.Open(sealed)
	if len(session) < 8 || int64(binary.BigEndian.Uint64(session)) <= c.Now().Unix() {
		return "", problem.New(problem.Unauthenticated, "your session has ended. Sign in again.")
	}
	return string(session[8:]), nil
}

func (c *Console) authenticate(ctx context.Context, v *visit, token string) (err error) {
	v.caller, err = c.Authenticator.Authenticate(ctx, access.Presented{Token: token, Source: edge.Source(v.Request)})
	return err
}

type signInPage struct {
	// Next is the page that was asked for.
	Next    string
	Refusal string
	// FromElsewhere says that another site led here, so the browser has kept back any cookie that it has.
	FromElsewhere bool
}

func signInView(status int, p signInPage) *view {
	return &view{template: "sign-in", status: status, Title: "Sign in", Page: p}
}

// signedIn checks the token against the database on every request, so that revoking it ends its sessions at once.
func (c *Console) signedIn(p page) page {
	return func(ctx context.Context, v *visit) (*view, error) {
		form := signInPage{Next: destination(v.URL.RequestURI())}
		cookie, err := v.Cookie(cookieName)
		if err != nil {
			form.FromElsewhere = v.Header.Get("Sec-Fetch-Site") == "cross-site"
			return signInView(http.StatusUnauthorized, form), nil
		}
		token, err := c.unseal(cookie.Value)
		if err == nil {
			err = c.authenticate(ctx, v, token)
		}
		if problem.IsRefusal(err) {
			http.SetCookie(v.reply, sessionCookie("", -1))
			return c.refuse(v, form, err), nil
		}
		if err == nil {
			err = v.readPath()
		}
		if err != nil {
			return nil, err
		}
		return p(ctx, v)
	}
}

// refuse shows the form again with the cause.
func (c *Console) refuse(v *visit, form signInPage, err error) *view {
	var status int
	status, form.Refusal = c.Failures.Explain(v.Request, v.caller, "", err)
	v.caller = nil
	return signInView(status, form)
}

// posted lets through only a small form from the console's own origin.
func posted(p page) page {
	origins := http.NewCrossOriginProtection()
	return func(ctx context.Context, v *visit) (*view, error) {
		if origins.Check(v.Request) != nil {
			return nil, problem.New(problem.Forbidden, "this form was sent from another site. Open the console itself, and try there.")
		}
		v.Body = http.MaxBytesReader(v.reply, v.Body, maxFormBytes)
		if v.ParseForm() != nil {
			return nil, problem.New(problem.BadRequest, "the form is malformed or larger than %d KiB. Paste only the token.", maxFormBytes>>10)
		}
		return p(ctx, v)
	}
}

func (c *Console) signIn(ctx context.Context, v *visit) (*view, error) {
	form := signInPage{Next: destination(v.PostForm.Get("next"))}
	token := strings.TrimSpace(pki.Text([]byte(v.PostForm.Get("token"))))
	err := problem.New(problem.Unauthenticated, "that is not a caserver token. Paste the whole token, which starts with cas_")
	if access.IsToken(token) {
		err = c.authenticate(ctx, v, token)
	}
	if err == nil {
		err = v.may("listClusters")
	}
	if err != nil {
		return c.refuse(v, form, err), nil
	}
	http.SetCookie(v.reply, sessionCookie(c.seal(token), 0))
	return v.redirect(form.Next)
}

func signOut(_ context.Context, v *visit) (*view, error) {
	http.SetCookie(v.reply, sessionCookie("", -1))
	return v.redirect(home)
}

// destination keeps only the path and query of a console URL, so that sign-in is not an open redirect.
func destination(address string) string {
	u, err := url.Parse(address)
	if err != nil || !isPage(path.Clean(u.Path)) {
		return home
	}
	return (&url.URL{Path: path.Clean(u.Path), RawQuery: u.Query().Encode()}).String()
}
