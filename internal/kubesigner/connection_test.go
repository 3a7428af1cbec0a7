package kubesigner

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"caserver/internal/pki"
)

const kubeconfig = `apiVersion: v1
kind: Config
current-context: signer
contexts: [{name: signer, context: {cluster: local, user: signer}}]
clusters: [{name: local, cluster: {server: "https://k8s.invalid:6443", certificate-authority: ca.crt}}]
users: [{name: signer, user: {client-certificate: signer.crt, client-key: signer.key}}]
`

func certificatePEM(a *authority) string { return string(pki.EncodeCertificates(a.Raw)) }

// setUp writes a working configuration, and returns it with a way to replace one of its files.
func setUp(t *testing.T) (Config, func(name, content string)) {
	dir := t.TempDir()
	write := func(name, content string) {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	identity := newAuthority(nil, nil)
	write("kubeconfig", kubeconfig)
	write("ca.crt", certificatePEM(identity))
	write("trust.pem", certificatePEM(identity))
	write("signer.crt", certificatePEM(identity))
	write("signer.key", string(must(pki.EncodePrivateKey(identity.key))))
	write("token", "secret\n")
	return Config{
		Kubeconfig: filepath.Join(dir, "kubeconfig"), Cluster: "prod", URL: "https://ca.invalid",
		Trust: filepath.Join(dir, "trust.pem"), TokenFile: filepath.Join(dir, "token"), SyncInterval: time.Second,
	}, write
}

func TestEveryFileIsFollowed(t *testing.T) {
	config, write := setUp(t)
	renewed := newAuthority(must(pki.ParsePrivateKey(must(os.ReadFile(filepath.Join(filepath.Dir(config.Trust), "signer.key"))))), nil)
	for name, content := range map[string]string{
		"kubeconfig": strings.Replace(kubeconfig, "6443", "7443", 1),
		"ca.crt":     certificatePEM(renewed),
		"trust.pem":  certificatePEM(renewed),
		"signer.crt": certificatePEM(renewed),
		"token":      "another",
	} {
		before := must(connect(config)).digest
		if must(connect(config)).digest != before {
			t.Fatal("unchanged files look changed")
		}
		write(name, content)
		if must(connect(config)).digest == before {
			t.Errorf("a new %s goes unnoticed", name)
		}
	}
}

func TestFilesSavedOnWindowsWork(t *testing.T) {
	config, write := setUp(t)
	windows := func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") }
	write("token", windows("secret\n"))
	write("kubeconfig", windows(kubeconfig))
	write("trust.pem", windows("The service's root\n"+certificatePEM(newAuthority(nil, nil))))
	write("ca.crt", windows(certificatePEM(newAuthority(nil, nil))))
	if _, err := connect(config); err != nil {
		t.Error(err)
	}
	if token := must(loadToken(config)); token != "secret" {
		t.Errorf("token is %q", token)
	}
}

func TestBadFilesStopTheStartAndAreNamed(t *testing.T) {
	for _, test := range []struct{ file, content, want string }{
		{"token", "\n", "missing or empty"},
		{"token", "token: secret", "other text"},
		{"trust.pem", "<html>", "--trust"},
		{"kubeconfig", "", "names no API server"},
		{"kubeconfig", strings.Replace(kubeconfig, "certificate-authority: ca.crt", "insecure-skip-tls-verify: true", 1), "no certificate-authority"},
		{"ca.crt", "<html>", "certificate-authority"},
		{"signer.crt", certificatePEM(newAuthority(nil, nil)), "does not match"},
	} {
		config, write := setUp(t)
		write(test.file, test.content)
		// Should the files load after all, this address stops the run before it dials anything.
		config.Listen = "no port"
		err := Run(t.Context(), config, slog.New(slog.DiscardHandler))
		if err == nil || !strings.Contains(err.Error(), test.want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s holding %.20q: error %v, want %q", test.file, test.content, err, test.want)
		}
	}
}
