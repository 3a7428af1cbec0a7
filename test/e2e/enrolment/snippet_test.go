//go:build e2e

package enrolment

import (
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func snippetCommand(t *testing.T, snippet string) (cmd *exec.Cmd, dir string) {
	dir = filepath.Join(t.TempDir(), "a folder", "caserver")
	cmd = harness.BareShell(t, snippet)
	cmd.Env = append(cmd.Env, "CASERVER_DIR="+filepath.Dir(dir))
	return cmd, dir
}

const renew = `set -e
cd "$1"
openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj / -keyout "$2.new.key" |
	curl -sS --fail-with-body --cacert trust.pem --cert node.crt --key node.key --data-binary @- "$3/v1/clusters/prod/sign/$2" >"$2.new.crt" ||
	{ cat "$2.new.crt"; exit 1; }
mv "$2.new.key" "$2.key"
mv "$2.new.crt" "$2.crt"`

func TestSnippetEnrolsANodeThatThenRenewsWithItsCertificateAlone(t *testing.T) {
	s := harness.StartServer(t)
	s.AddCluster(harness.Worker("w1"))
	token := s.CreateToken(openapi.TokenSpec{Role: "enroll", Cluster: "prod", Node: "w1"})
	cmd, dir := snippetCommand(t, token.Snippet)
	harness.Output(t, cmd)

	certificate, key := filepath.Join(dir, "node.crt"), filepath.Join(dir, "node.key")
	_, err := tls.LoadX509KeyPair(certificate, key)
	harness.Check(t, err)
	if info, err := os.Stat(key); err != nil || info.Mode().Perm()&0o077 != 0 {
		t.Errorf("node.key is not private: %v, %v", info, err)
	}
	if got := pki.Fingerprint(harness.ReadCertificate(t, filepath.Join(dir, "trust.pem")).Raw); got != token.TrustSHA256 {
		t.Errorf("trust.pem has hash %s, want %s", got, token.TrustSHA256)
	}
	if _, err := s.Client.DeleteToken(t.Context(), token.ID, openapi.DeleteTokenParams{}); err != nil {
		t.Fatal(err)
	}

	// The second renewal shows that a renewed certificate is a credential too.
	for _, profile := range []string{"node", "node", "kubelet"} {
		harness.Output(t, harness.BareShell(t, renew, dir, profile, s.URL))
		serial := pki.SerialOf(harness.ReadCertificate(t, filepath.Join(dir, profile+".crt")).SerialNumber)
		stored, err := s.Client.GetCertificate(t.Context(), serial.String())
		harness.Check(t, err)
		if stored.Requester != "node:w1" || stored.Class != "selfnodeclient" || stored.State != "current" {
			t.Errorf("the %s certificate is %s, asked for by %s as %s", profile, stored.State, stored.Requester, stored.Class)
		}
	}
	harness.Refused(t, harness.BareShell(t, renew, dir, "apiserver", s.URL), "control-plane")

	_, err = s.Client.RevokeNode(t.Context(), "prod", "w1", openapi.RevokeRequest{})
	harness.Check(t, err)
	harness.Refused(t, harness.BareShell(t, renew, dir, "node", s.URL), "401")
}

func TestSnippetKeepsItsTokenFromAServiceThatDoesNotMatchTheHash(t *testing.T) {
	s := harness.StartServer(t)
	s.AddCluster(harness.Worker("w1"))

	t.Run("wrong hash", func(t *testing.T) {
		token := s.CreateToken(openapi.TokenSpec{Role: "enroll", Cluster: "prod", Node: "w1"})
		mustNotEnrol(t, strings.ReplaceAll(token.Snippet, token.TrustSHA256, strings.Repeat("0", 64)))
		cmd, _ := snippetCommand(t, token.Snippet)
		harness.Output(t, cmd)
	})

	genuine := harness.ReadFile(t, s.TrustFile)
	for name, bundle := range map[string]func(own []byte) string{
		"another root":                  func(own []byte) string { return string(own) },
		"the right root, without a key": func([]byte) string { return string(genuine) },
		"the right root and then other": func(own []byte) string { return string(genuine) + string(own) },
	} {
		t.Run(name, func(t *testing.T) {
			var requests, withToken atomic.Int64
			var other *httptest.Server
			other = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				requests.Add(1)
				if r.Header.Get("Authorization") != "" {
					withToken.Add(1)
				}
				w.Write([]byte(bundle(pki.EncodeCertificates(other.Certificate().Raw))))
			}))
			other.StartTLS()
			defer other.Close()
			mustNotEnrol(t, s.CreateToken(openapi.TokenSpec{Role: "enroll", Cluster: "prod", Node: "w1", URL: other.URL}).Snippet)
			if requests.Load() == 0 || withToken.Load() > 0 {
				t.Errorf("the other service saw %d requests, %d of them with the token", requests.Load(), withToken.Load())
			}
		})
	}
}

func mustNotEnrol(t *testing.T, snippet string) {
	t.Helper()
	cmd, dir := snippetCommand(t, snippet)
	if _, err := harness.Try(cmd); err == nil {
		t.Error("the snippet succeeded")
	}
	if _, err := os.Stat(filepath.Join(dir, "node.crt")); err == nil {
		t.Error("the snippet left a node.crt")
	}
}
