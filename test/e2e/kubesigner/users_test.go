//go:build e2e

package kubesigner

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"

	authentication "k8s.io/api/authentication/v1"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/test/e2e/harness"
)

// A user calls the API server with one credential.
type user struct {
	http       *http.Client
	url, token string
}

func (c *cluster) newUser(token string, certificates ...tls.Certificate) *user {
	c.t.Helper()
	roots, err := pki.ParsePool(c.bundle())
	harness.Check(c.t, err)
	transport := &http.Transport{ForceAttemptHTTP2: true, TLSClientConfig: &tls.Config{RootCAs: roots, Certificates: certificates}}
	c.t.Cleanup(transport.CloseIdleConnections)
	return &user{http: &http.Client{Transport: transport}, url: c.cp1.APIURL(), token: token}
}

func (c *cluster) userWith(certificate, key []byte) *user {
	c.t.Helper()
	pair, err := tls.X509KeyPair(certificate, key)
	harness.Check(c.t, err)
	return c.newUser("", pair)
}

func (c *cluster) userFrom(kubeconfig string) *user {
	c.t.Helper()
	config, err := kubeadm.ParseKubeconfig(harness.ReadFile(c.t, kubeconfig))
	harness.Check(c.t, err)
	return c.userWith(config.Certificate, config.Key)
}

// bootstrapUser makes a bootstrap token. Its group decides whether the controller manager approves its requests.
func (c *cluster) bootstrapUser(token, group string) *user {
	c.t.Helper()
	id, secret, _ := strings.Cut(token, ".")
	c.cp1.Apply(fmt.Sprintf(`{apiVersion: v1, kind: Secret, type: bootstrap.kubernetes.io/token,
metadata: {namespace: kube-system, name: bootstrap-token-%s},
stringData: {token-id: %[1]q, token-secret: %q, auth-extra-groups: %q, usage-bootstrap-authentication: "true", usage-bootstrap-signing: "true"}}`, id, secret, group))
	u := c.newUser(token)
	c.whoIs(u)
	return u
}

// whoIs waits until the API server accepts the user's credential, and returns what it takes the user for.
func (c *cluster) whoIs(u *user) authentication.UserInfo {
	c.t.Helper()
	var review authentication.SelfSubjectReview
	harness.Eventually(c.t, "the API server to accept a credential", func() error {
		return u.call(c.t.Context(), "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", struct{}{}, &review)
	})
	return review.Status.UserInfo
}

// call sends and receives JSON. A PATCH is a merge patch.
func (u *user) call(ctx context.Context, method, path string, in, out any) error {
	ctx, cancel := context.WithTimeout(ctx, harness.Timeout)
	defer cancel()
	reply, err := u.open(ctx, method, path, in)
	if err != nil {
		return err
	}
	defer reply.Close()
	return json.NewDecoder(reply).Decode(out)
}

func (u *user) open(ctx context.Context, method, path string, in any) (io.ReadCloser, error) {
	var body bytes.Buffer
	if in != nil {
		if err := json.NewEncoder(&body).Encode(in); err != nil {
			return nil, err
		}
	}
	call, err := http.NewRequestWithContext(ctx, method, u.url+path, &body)
	if err != nil {
		return nil, err
	}
	if method == "PATCH" {
		call.Header.Set("Content-Type", "application/merge-patch+json")
	}
	if u.token != "" {
		call.Header.Set("Authorization", "Bearer "+u.token)
	}
	reply, err := u.http.Do(call)
	if err != nil {
		return nil, err
	}
	if reply.StatusCode/100 == 2 {
		return reply.Body, nil
	}
	defer reply.Body.Close()
	text, _ := io.ReadAll(reply.Body)
	return nil, &harness.StatusError{Status: reply.StatusCode, Body: string(text)}
}
