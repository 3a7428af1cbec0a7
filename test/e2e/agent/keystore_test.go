//go:build e2e

package agent_test

import (
	"path/filepath"
	"strings"
	"testing"

	"caserver/openapi"
	"caserver/test/e2e/harness"
)

const brokerConfig = `certificates:
  - profile: broker
    keystore: keystore.p12
    truststore: truststore.p12
    password_file: password
`

func TestKeytoolReadsTheStoresInTheMiddleOfARotation(t *testing.T) {
	t.Parallel()
	s, dir := harness.StartServer(t), t.TempDir()
	for _, command := range []string{
		"cluster create events --kind generic",
		"ca create kafka -c events",
		"node create broker1.example.com -c events --role broker",
	} {
		harness.Output(t, s.CLI(strings.Fields(command)...))
	}
	_, err := s.Client.PutProfile(t.Context(), "events", "broker", openapi.ProfileSpec{
		CA: "kafka", Roles: []string{"broker"}, Usages: []openapi.Usage{openapi.UsageServer, openapi.UsageClient},
	})
	harness.Check(t, err)
	password := harness.WriteFile(t, filepath.Join(dir, "password"), "correct horse\n")
	config := harness.WriteFile(t, filepath.Join(dir, "agent.yaml"), brokerConfig)
	runAgent := func(environment ...string) {
		cmd := harness.Command(t, "caserver", "agent", "--once", "--layout", "none", "--dir", dir, "--config", config)
		cmd.Env = append(cmd.Env, environment...)
		harness.Output(t, cmd)
	}
	runAgent(s.ClientEnv(s.EnrollToken("events", "broker1.example.com"))...)
	harness.Output(t, s.CLI("ca", "rotate", "kafka", "-c", "events", "--manual", "--detach"))
	runAgent()
	harness.Output(t, s.CLI("ca", "rotation", "advance", "kafka", "-c", "events"))
	runAgent()

	keytool := func(store string, args ...string) string {
		return harness.Run(t, "keytool", append(args, "-J-Duser.language=en", "-keystore", filepath.Join(dir, store), "-storepass:file", password)...)
	}
	keys := keytool("keystore.p12", "-list", "-v")
	for _, want := range []string{"PrivateKeyEntry", "DNSName: broker1.example.com", "Certificate chain length: 2"} {
		if !strings.Contains(keys, want) {
			t.Errorf("the key store lacks %q:\n%s", want, keys)
		}
	}
	// Making a request decrypts the key and signs with it.
	keytool("keystore.p12", "-certreq", "-alias", "1")
	if trust := keytool("truststore.p12", "-list"); strings.Count(trust, "trustedCertEntry") != 2 {
		t.Errorf("the trust store must hold both generations:\n%s", trust)
	}
}
