//go:build e2e

package durability

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"caserver/internal/localpg"
	"caserver/internal/pgtest"
	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestDatabaseDumpHoldsNoUsableKeyOrToken(t *testing.T) {
	database, masterKey := pgtest.URL(t), randomKey()
	s := harness.StartServer(t, "--database-url", database, "--master-key-file", keyFile(t, masterKey))
	s.AddCluster(harness.ControlPlane("cp1"))
	serial := s.Sign("prod", "admin", openapi.SignRequest{Node: "cp1"}).Serial

	secrets := map[string][]byte{
		"the master key":          masterKey,
		"the admin token":         tokenSecret(s.Token),
		"an enrolment token":      tokenSecret(s.EnrollToken("prod", "cp1")),
		"an operator token":       tokenSecret(s.CreateToken(openapi.TokenSpec{Role: "operator", Cluster: "prod"}).Token),
		"the service-account key": serviceAccountPrime(t, s),
		"an imported CA's key":    importCA(t, s),
	}
	binaries, err := localpg.Binaries()
	harness.Check(t, err)
	dump := harness.Run(t, filepath.Join(binaries, "pg_dump"), database)
	if !strings.Contains(dump, serial) {
		t.Fatal("the dump lacks the certificate that was issued, so it proves nothing")
	}
	values := binaryValues(dump)

	for name, secret := range secrets {
		for place, text := range map[string][]byte{"the dump": []byte(dump), "the dump's bytea": bytes.Join(values, nil), "the log": []byte(s.Log())} {
			if bytes.Contains(text, secret) || bytes.Contains(text, []byte(base64.RawStdEncoding.EncodeToString(secret[:len(secret)/3*3]))) {
				t.Errorf("%s is in %s", name, place)
			}
		}
	}
	// The keys of the CAs that the service made are unknown to the test, so it looks for any key at all.
	if strings.Contains(dump, "PRIVATE KEY") {
		t.Error("the dump holds a PEM key")
	}
	for _, value := range values {
		if _, err := pki.ParsePrivateKey(value); err == nil {
			t.Error("the dump holds a key that parses")
		}
	}

	s.Stop()
	harness.Refused(t, harness.Command(t, "caserver", "serve", "--listen", harness.FreeAddress(t), "--data-dir", t.TempDir(),
		"--database-url", database, "--master-key-file", keyFile(t, randomKey())), "master key")
}

func randomKey() []byte {
	key := make([]byte, 32)
	rand.Read(key)
	return key
}

func keyFile(t *testing.T, key []byte) string {
	return harness.WriteFile(t, filepath.Join(t.TempDir(), "master.key"), base64.StdEncoding.EncodeToString(key))
}

// tokenSecret leaves out the start of a token, which may be a prefix or its public ID.
func tokenSecret(token string) []byte { return []byte(token[len(token)-18:]) }

func serviceAccountPrime(t *testing.T, s *harness.Server) []byte {
	data, err := s.Client.GetServiceAccountKey(t.Context(), "prod")
	harness.Check(t, err)
	key, err := pki.ParsePrivateKey(data)
	harness.Check(t, err)
	return key.(*rsa.PrivateKey).Primes[0].Bytes()
}

// importCA returns the private scalar of the CA that it adds.
func importCA(t *testing.T, s *harness.Server) []byte {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	harness.Check(t, err)
	der, err := x509.MarshalPKCS8PrivateKey(key)
	harness.Check(t, err)
	keyPEM := string(pki.Encode("PRIVATE KEY", der))
	certificate := harness.Run(t, "openssl", "req", "-x509", "-subj", "/CN=db", "-days", "400",
		"-addext", "keyUsage=critical,keyCertSign,cRLSign", "-key", harness.WriteFile(t, filepath.Join(t.TempDir(), "ca.key"), keyPEM))
	_, err = s.Client.PutCA(t.Context(), "prod", "db", openapi.CASpec{Certificate: certificate, Key: keyPEM})
	harness.Check(t, err)
	scalar, err := key.Bytes()
	harness.Check(t, err)
	return scalar
}

func binaryValues(dump string) [][]byte {
	var values [][]byte
	for _, match := range regexp.MustCompile(`\\x([0-9a-f]+)`).FindAllStringSubmatch(dump, -1) {
		value, _ := hex.DecodeString(match[1])
		values = append(values, value)
	}
	return values
}
