package agent

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const sampleConfig = `certificates:
  - profile: broker
    keystore: keystore.p12
    truststore: /etc/kafka/truststore.p12
    password_file: password
    service: kafka
  - profile: web
    certificate: web.pem
    key: web.pem
    reload: nginx -s reload
services:
  kafka:
    restart: systemctl restart kafka
    address: localhost:9093
`

func TestConfigReadsTheSameHoweverItWasSaved(t *testing.T) {
	want := Config{
		Certificates: []Output{
			{Profile: "broker", Keystore: "/c/keystore.p12", Truststore: "/etc/kafka/truststore.p12", PasswordFile: "/c/password", Service: "kafka"},
			{Profile: "web", Certificate: "/c/web.pem", Key: "/c/web.pem", Reload: "nginx -s reload", Service: "web"},
		},
		Services: map[string]Control{"kafka": {Restart: "systemctl restart kafka", Address: "localhost:9093"}, "web": {Reload: "nginx -s reload"}},
	}
	for name, text := range map[string]string{
		"plain":     sampleConfig,
		"Notepad":   "\ufeff" + strings.ReplaceAll(sampleConfig, "\n", "\r\n"),
		"UTF-16":    must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sampleConfig)),
		"documents": "# Brokers\n---\n" + sampleConfig + "---\n",
		"capitals":  strings.NewReplacer("broker", "Broker", "  kafka:", "  Kafka:").Replace(sampleConfig),
	} {
		if got, err := parseConfig([]byte(text), "/c"); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

var faultyConfigs = map[string]string{
	"\r\n":                          "it is empty",
	"certificate: []":               `line 1: "certificate" is not a setting`,
	"certificates:\n\t- profile: a": "indented with spaces",
	"certificates: []\n---\n---\nservices: {}":         "more than one YAML document",
	"certificates: [{certificate: a, key: b}]":         "entry 1 of certificates: profile must name",
	"certificates: [{profile: node, keystore: a}]":     "the agent's own credential",
	"certificates: [{profile: a, certificate: a}]":     "go together",
	"certificates: [{profile: a, ca: a}]":              "give certificate and key, or keystore",
	"certificates: [{profile: a, keystore: a}]":        "needs password_file",
	"services: {kafka: {restart: x}}":                  `no certificate names service "kafka"`,
	"services: {kafka: {address: 'localhost:1'}}":      "give a reload or a restart command",
	"services: {etcd: {address: localhost}}":           "not HOST:PORT",
	"services: {../etcd: {restart: x}}":                "letters, digits and hyphens",
	"services: {etcd: {}, ETCD: {}}":                   "described twice",
	"services: {etcd: {restart: a, restart: b}}":       "already defined",
	"services: {etcd: {restart: [systemctl, reload]}}": "line 1",

	"certificates: [{profile: a, certificate: a, key: b, ca: ./a}]":                                     "is both the certificate of a and the ca",
	"certificates: [{profile: a, certificate: a, key: b, password_file: p}]":                            "a PEM key is not encrypted",
	"certificates: [{profile: a, certificate: a, key: b, service: kafka}]":                              "is not described under services",
	"certificates: [{profile: a, certificate: a, key: b, service: etcd, reload: x}]":                    "both service and reload",
	"certificates: [{profile: a, certificate: a, key: k}, {profile: b, certificate: b, key: k}]":        "entry 2 of certificates: /c/k is both",
	"certificates: [{profile: a, certificate: a, key: k}, {profile: a, certificate: b, key: k}]":        "entry 2 of certificates: /c/k is both",
	"certificates: [{profile: a, keystore: store.p12, truststore: store.p12, password_file: password}]": "give each its own file",
}

func TestFaultyConfigNamesItsFault(t *testing.T) {
	for text, want := range faultyConfigs {
		if _, err := parseConfig([]byte(text), "/c"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
	if _, err := parseConfig(make([]byte, maxConfigSize+1), "/c"); err == nil || !strings.Contains(err.Error(), "1 MiB") {
		t.Errorf("a huge file: %v", err)
	}
}

func TestPasswordIsOneLineAndNeverQuoted(t *testing.T) {
	output := Output{PasswordFile: filepath.Join(t.TempDir(), "password")}
	for content, want := range map[string]string{"\ufeffopen sesame\r\n": "open sesame", "tiny\n": "", "sesame\nsesame\n": "", "sésame!": ""} {
		check(t, os.WriteFile(output.PasswordFile, []byte(content), 0o600))
		if got, err := output.password(); got != want || (err == nil) != (want != "") || err != nil && strings.Contains(err.Error(), content[:4]) {
			t.Errorf("%q: got %q, %v", content, got, err)
		}
	}
}

func TestOwnerByNameOrNumber(t *testing.T) {
	for text, want := range map[string]*owner{"root": {0, 0, false}, "root:54321": {0, 54321, true}, "54321": {54321, 54321, false}, "no-such-user": nil, "root:no-such-group": nil, "root:": nil, "-1": nil} {
		if got, err := (&Output{Owner: text}).lookUpOwner(); !reflect.DeepEqual(got, want) || (err == nil) != (want != nil) {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}

func FuzzParseConfig(f *testing.F) {
	f.Add(sampleConfig)
	for text := range faultyConfigs {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		config, err := parseConfig([]byte(text), "/c")
		if err != nil {
			return
		}
		for _, o := range config.Certificates {
			if _, described := config.Services[o.Service]; o.Service != "" && !described && !isBuiltIn(o.Service) {
				t.Errorf("service %q is unknown", o.Service)
			}
			for _, path := range []string{o.Certificate, o.Key, o.CA, o.CRL, o.Keystore, o.Truststore} {
				if path != "" && !filepath.IsAbs(path) {
					t.Errorf("path %q is relative", path)
				}
			}
		}
		for name := range config.Services {
			if filepath.Base(name) != name || name[0] == '.' {
				t.Errorf("service name %q is no file name", name)
			}
		}
	})
}
