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
	"syscall"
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

func TestSnippetKeepsItsTokenWhenItsFolderIsUnusable(t *testing.T) {
	s := harness.StartServer(t)
	s.AddCluster(harness.Worker("w1"))
	token := s.CreateToken(openapi.TokenSpec{Role: "enroll", Cluster: "prod", Node: "w1"})
	for _, test := range []struct{ prepare, want string }{
		{`: >base`, "cannot make"},
		{`mkdir -m 555 base`, "cannot make"},
		{`mkdir base; mkdir -m 0 base/caserver`, "cannot enter"},
		{`mkdir base; mkdir -m 555 base/caserver`, "cannot write in"},
		{`mkdir -p base/caserver/node.key`, "node.key is a folder"},
		{`mkdir -p base/caserver/node.crt`, "node.crt is a folder"},
		{`mkdir -p base/caserver; : >base/caserver/node.key; chmod 0 base/caserver/node.key`, "cannot replace"},
	} {
		t.Run(test.prepare, func(t *testing.T) {
			cmd := unprivilegedDash(t, test.prepare+"\nCASERVER_DIR=$PWD/base\n"+token.Snippet)
			harness.Refused(t, cmd, test.want)
			if left, _ := filepath.Glob(filepath.Join(cmd.Dir, "*")); len(left) != 1 {
				t.Errorf("the working directory holds %v", left)
			}
		})
	}
	// The token is good for one key, so this fails if any run above has sent it.
	harness.Output(t, unprivilegedDash(t, "CASERVER_DIR=$PWD/base\n"+token.Snippet))
}

func TestSnippetThatCannotInstallItsFilesFailsAndCanBeRepeated(t *testing.T) {
	s := harness.StartServer(t)
	s.AddCluster(harness.Worker("w1"))
	snippet := s.CreateToken(openapi.TokenSpec{Role: "enroll", Cluster: "prod", Node: "w1"}).Snippet
	failingMove := `mv() { [ "$2" != "$FAIL" ] || { echo "no space for $2" >&2; return 1; }; command mv "$@"; }` + "\n"
	base := t.TempDir()
	run := func(fail string) *exec.Cmd {
		cmd := harness.BareShell(t, failingMove+snippet)
		cmd.Env = append(cmd.Env, "CASERVER_DIR="+base, "FAIL="+fail)
		return cmd
	}
	harness.Refused(t, run("node.crt"), "no space for node.crt")
	harness.Refused(t, run("node.key"), "no space for node.key")
	harness.Output(t, run(""))
	_, err := tls.LoadX509KeyPair(filepath.Join(base, "caserver/node.crt"), filepath.Join(base, "caserver/node.key"))
	harness.Check(t, err)
}

// unprivilegedDash runs a script in an empty folder, as a user to whom file modes apply.
func unprivilegedDash(t *testing.T, script string) *exec.Cmd {
	// Only its owner may enter t.TempDir.
	dir, err := os.MkdirTemp("", "snippet")
	harness.Check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	cmd := exec.CommandContext(t.Context(), harness.Program(t, "dash"), "-c", script)
	cmd.Dir, cmd.Env = dir, []string{"PATH=/usr/bin:/bin"}
	if os.Geteuid() == 0 {
		const nobody = 65534
		harness.Check(t, os.Chown(dir, nobody, nobody))
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	return cmd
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
