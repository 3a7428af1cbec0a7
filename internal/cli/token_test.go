package cli

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"caserver/internal/pki"
)

func TestTokenRevokeTellsWhenTheServiceIgnoredItsFlags(t *testing.T) {
	older := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) }))
	defer older.Close()
	trust := filepath.Join(t.TempDir(), "trust.pem")
	if err := os.WriteFile(trust, pki.EncodeCertificates(older.Certificate().Raw), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, flag := range []string{"--compromised", "--dry-run"} {
		var out strings.Builder
		args := []string{"token", "revoke", "abc", flag, "--url", older.URL, "--trust", trust, "--token", "any", "--data-dir", t.TempDir()}
		if code := Run(t.Context(), args, nil, &out, &out); code != exitFailure || !strings.Contains(out.String(), "it has revoked token abc, and nothing else") {
			t.Errorf("%s gave exit code %d and: %s", flag, code, &out)
		}
	}
}
