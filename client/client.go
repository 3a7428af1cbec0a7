// Package client calls a caserver. Its operations are generated from the OpenAPI document, and take and return
// the types of package openapi. A refusal by the service is an *openapi.Problem.
package client

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"caserver/openapi"
)

//go:generate go tool -modfile=../tools/go.mod oapi-codegen -config codegen.yaml ../openapi/openapi.yaml

// maxReplyBytes is above the largest reply, a CRL of a million entries as PEM.
const maxReplyBytes = 128 << 20

// Config says where the service is and who calls it.
type Config struct {
	// URL is the service's HTTPS address.
	URL string
	// Token is sent as a bearer token. It takes precedence over Certificate, which only a node's enrolment token goes with.
	Token string
	// Trust holds the CAs that verify the service. Nil means the system's.
	Trust *x509.CertPool
	// Certificate is a node or kubelet certificate with its key.
	Certificate *tls.Certificate
	// Now is the clock by which the service's certificate is judged. Nil means the system's.
	Now func() time.Time
	// OnWarning, unless nil, is told each warning that comes with an answer that has no body to hold it.
	OnWarning func(string)
	// Wrap, unless nil, puts a layer around the transport, as for tracing.
	Wrap func(http.RoundTripper) http.RoundTripper
}

// Client is safe for concurrent use.
type Client struct {
	base      string
	token     string
	onWarning func(string)
	http      *http.Client
	transport *http.Transport
}

// URL is the service's address.
func (c *Client) URL() string { return c.base }

// New returns a client, or an error if the configuration is invalid. It makes no connection.
func New(config Config) (*Client, error) {
	base, err := url.Parse(strings.TrimSpace(config.URL))
	isHTTPS := err == nil && base.Scheme == "https" && base.Host != ""
	if !isHTTPS || base.User != nil {
		return nil, errors.New("the service's URL must look like https://ca.example.com:8443")
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = 64
	transport.TLSClientConfig = &tls.Config{RootCAs: config.Trust, Time: config.Now, ClientSessionCache: tls.NewLRUClientSessionCache(1)}
	if config.Certificate != nil {
		transport.TLSClientConfig.Certificates = []tls.Certificate{*config.Certificate}
	}
	var wrapped http.RoundTripper = transport
	if config.Wrap != nil {
		wrapped = config.Wrap(transport)
	}
	return &Client{
		transport: transport,
		onWarning: config.OnWarning,
		base:      strings.TrimRight(base.String(), "/"),
		token:     strings.TrimSpace(config.Token),
		http: &http.Client{
			Transport:     wrapped,
			Timeout:       2 * time.Minute,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}, nil
}

// Close drops the idle connections. The client stays usable.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Code returns the stable code of a refusal, or "" for any other error.
func Code(err error) string {
	if p, ok := errors.AsType[*openapi.Problem](err); ok {
		return p.Code
	}
	return ""
}

// Temporary reports whether the same call may succeed later: the service was unreachable, busy or failing.
func Temporary(err error) bool {
	if p, ok := errors.AsType[*openapi.Problem](err); ok {
		return p.Status >= 500 || p.Status == http.StatusTooManyRequests
	}
	return err != nil
}

type request struct {
	method, path string
	query        url.Values
	body         any
	// etag is sent as If-None-Match, and replaced by that of a successful reply.
	etag *string
}

// expand fills the placeholders of a route, in order.
func expand(route string, values ...any) string {
	for _, value := range values {
		before, rest, _ := strings.Cut(route, "{")
		_, after, _ := strings.Cut(rest, "}")
		route = before + url.PathEscape(fmt.Sprint(value)) + after
	}
	return route
}

func addQuery[T comparable](r *request, name string, value T) {
	var zero T
	if value == zero {
		return
	}
	if r.query == nil {
		r.query = url.Values{}
	}
	r.query.Set(name, fmt.Sprint(value))
}

func (c *Client) do(ctx context.Context, r request) ([]byte, error) {
	var body []byte
	if r.body != nil {
		var err error
		if body, err = json.Marshal(r.body); err != nil {
			return nil, err
		}
	}
	req, err := http.NewRequestWithContext(ctx, r.method, c.base+r.path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.URL.RawQuery = r.query.Encode()
	req.Header.Set("Accept", "application/json")
	if r.body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
	if r.etag != nil && *r.etag != "" {
		req.Header.Set("If-None-Match", *r.etag)
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(http.MaxBytesReader(nil, resp.Body, maxReplyBytes))
	if err != nil {
		return nil, fmt.Errorf("reading the reply to %s %s: %w", r.method, r.path, err)
	}
	if resp.StatusCode/100 == 2 {
		for _, warning := range resp.Header.Values("Caserver-Warning") {
			if c.onWarning != nil {
				c.onWarning(warning)
			}
		}
		if r.etag != nil {
			*r.etag = resp.Header.Get("ETag")
		}
		if resp.StatusCode == http.StatusNoContent {
			return nil, nil
		}
		return reply, nil
	}
	problem := &openapi.Problem{}
	if json.Unmarshal(reply, problem) != nil || problem.Code == "" {
		problem = &openapi.Problem{Code: "unexpected_reply", Detail: "the reply is not from caserver; check the URL and any proxy in front of it"}
	}
	problem.Status = resp.StatusCode
	return nil, problem
}

// decode gives the zero value for an answer with no content.
func decode[T any](reply []byte, err error) (*T, error) {
	if err != nil {
		return nil, err
	}
	value := new(T)
	if reply == nil {
		return value, nil
	}
	if err := json.Unmarshal(reply, value); err != nil {
		return nil, fmt.Errorf("the reply is not caserver's JSON; check the URL: %w", err)
	}
	return value, nil
}
