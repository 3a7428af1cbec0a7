package service

import (
	"crypto/ecdsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"caserver/internal/pki"
	"caserver/openapi"
)

func toJSON(t *testing.T, value any) string { return string(must(json.Marshal(value))(t)) }

func toUTF16(t *testing.T, text string) string {
	return must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text))(t)
}

// asPeopleSend returns a PEM file in the forms that reach the service.
func asPeopleSend(t *testing.T, text string) map[string]string {
	block, _ := pem.Decode([]byte(text))
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	return map[string]string{
		"PEM":            text,
		"DER":            string(block.Bytes),
		"curl -d":        strings.ReplaceAll(text, "\n", ""),
		"unquoted echo":  strings.ReplaceAll(text, "\n", " "),
		"keytool":        strings.ReplaceAll(text, "CERTIFICATE REQUEST", "NEW CERTIFICATE REQUEST"),
		"CRLF":           crlf,
		"BOM":            "\ufeff" + crlf,
		"UTF-16":         toUTF16(t, crlf),
		"text above":     "Certificate Request:\n    Data:\n        Version: 1 (0x0)\n" + text,
		"YAML":           "request: |\n  " + strings.ReplaceAll(text, "\n", "\n  "),
		"escaped twice":  strings.ReplaceAll(text, "\n", `\n`),
		"base64 of PEM":  base64.StdEncoding.EncodeToString([]byte(text)),
		"base64 of DER":  base64.StdEncoding.EncodeToString(block.Bytes),
		"curl -F's form": "--boundary\r\nContent-Disposition: form-data; name=\"csr\"\r\n\r\n" + text + "\r\n--boundary--\r\n",
	}
}

func TestCSRsAsPeopleSendThem(t *testing.T) {
	c, key := onShared(t).generic(), newKey(t)
	csr := csrFor(t, key, "CN=a.db.example.com")
	signed := func(form, body string, headers ...string) {
		r, err := c.send("POST ~/sign/db?ttl=1h&node=&holder=", body, headers...)
		if err != nil {
			t.Errorf("%s: %v", form, err)
			return
		}
		equal(t, form+": the certificate is for the key", pki.SameKey(certificates(t, r.body)[0].PublicKey, key.Public()), true)
	}
	for form, body := range asPeopleSend(t, csr) {
		signed(form, body)
		if form != "DER" && form != "UTF-16" {
			signed(form+" in JSON", toJSON(t, openapi.SignRequest{CSR: body}), sendJSON+"; charset=utf-8")
		}
	}
	signed("pasted into JSON by a shell", `{"csr": "`+csr+`"}`, sendJSON)

	block, _ := pem.Decode([]byte(csr))
	block.Bytes[len(block.Bytes)-1]++
	refused(c.send("POST ~/sign/db", string(block.Bytes)))(t, "csr_signature_invalid")
	refused(c.send("POST ~/sign/db", ""))(t, "csr_invalid", "empty")
	refused(c.send("POST ~/sign/db", "a.csr"))(t, "csr_invalid", "not PEM")
	refused(c.send("POST ~/sign/db", csr[:len(csr)/2]))(t, "csr_invalid", "cut short")
	refused(c.send("POST ~/sign/db", csr+csr))(t, "csr_invalid", "one at a time")
	refused(c.send("POST ~/sign/db", c.host("b", "").pem()))(t, "certificate_sent")
	refused(c.send("POST ~/sign/db", csr, sendJSON))(t, "bad_request", "Content-Type")
	refused(c.send("POST ~/sign/db", toJSON(t, openapi.SignRequest{CSR: csr})))(t, "bad_request", sendJSON)
	refused(c.send("POST ~/sign/db?ttl=1h", toJSON(t, openapi.SignRequest{CSR: csr, TTL: "2h"}), sendJSON))(t, "bad_request", "ttl")
}

func TestABodyOver64KiBIsRefused(t *testing.T) {
	c := onShared(t).generic()
	csr := csrFor(t, newKey(t), "CN=a.db.example.com")
	full := csr + strings.Repeat("\n", 64<<10-len(csr))
	must(c.send("POST ~/sign/db", full))(t)
	for _, line := range []string{"POST ~/sign/db", "PUT ~/nodes/a"} {
		// A reader of unknown length is sent in chunks.
		for _, body := range []io.Reader{strings.NewReader(full + "\n"), io.MultiReader(strings.NewReader(full + "\n"))} {
			r, err := c.stream(line, body)
			refused(err)(t, "too_large", "64 KiB")
			equal(t, "status", r.status, http.StatusRequestEntityTooLarge)
		}
	}
}

func TestASecretSentByMistakeIsNeverKept(t *testing.T) {
	c, key := onShared(t).generic(), newKey(t)
	der := must(x509.MarshalECPrivateKey(key.(*ecdsa.PrivateKey)))(t)
	text := string(pki.Encode("EC PRIVATE KEY", der))
	for _, body := range asPeopleSend(t, text) {
		refused(c.send("POST ~/sign/db", body))(t, "private_key_sent")
	}
	csr := csrFor(t, key, "CN=a.db.example.com")
	refused(c.send("POST ~/sign/db", csr+text))(t, "private_key_sent")
	token := c.token(openapi.TokenSpec{Role: openapi.RoleViewer}).Token
	for _, secret := range []string{text, token} {
		for line, body := range map[string]any{
			"POST ~/sign/db":       openapi.SignRequest{CSR: secret},
			"POST ~/sign/db?ttl=":  openapi.SignRequest{CSR: csr, Node: secret},
			"POST /v1/revocations": openapi.RevokeSelection{Key: secret},
			"PUT ~/cas/other":      openapi.CASpec{Certificate: secret, Key: secret},
			"PUT ~/nodes/a":        map[string]string{"roles": secret},
		} {
			if r, _ := c.send(line, toJSON(t, body), sendJSON); r.status/100 != 4 {
				t.Errorf("%s with a secret: status %d", line, r.status)
			}
		}
	}
	refused(c.DeleteToken(ctx, token, openapi.DeleteTokenParams{}))(t, "not_found", "ID")
	refused(c.GetCluster(ctx, token))(t, "not_found")

	kept := c.service.Log() + fmt.Sprint(c.named("").audit("request.refuse"))
	mentions(t, kept, "private_key_sent")
	// The key's own bytes start at the tenth character.
	for _, secret := range []string{base64.StdEncoding.EncodeToString(der)[10:20], token[len(token)-20:]} {
		if strings.Contains(strings.ToLower(kept), strings.ToLower(secret)) {
			t.Errorf("a secret is in the log or the audit trail: %s", kept)
		}
	}
}

func TestJSONAsPeopleSendIt(t *testing.T) {
	c := onShared(t).generic()
	const clean = "{\n\t\"roles\": [\"Broker \"],\n\t\"dns_names\": [\"Kafka.Example.com.\"],\n\t\"ips\": null\n}\n"
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	for _, body := range []string{clean, crlf, "\ufeff" + crlf, toUTF16(t, crlf)} {
		must(c.send("PUT ~/nodes/B1.", body))(t)
	}
	for body, words := range map[string]string{
		``:                              "empty",
		`{"role": ["broker"]}`:          `"role" dns_names`,
		`{"roles": "broker"}`:           "roles list",
		`{"roles": [1]}`:                "roles string",
		`{"roles": ["broker"],}`:        "commas",
		`{'roles': ['broker']}`:         "quotes",
		`{"roles": ["broker"]`:          "cut short",
		`{"roles": []} {"ips": []}`:     "one object",
		`{"roles": [], "Roles": ["a"]}`: `"roles" twice`,
		`roles=broker`:                  "JSON object",
		`[{"roles": ["broker"]}]`:       "JSON object",
		"{\"roles\": [] // none yet\n}": "comments",
	} {
		refused(c.send("PUT ~/nodes/b1", body))(t, "bad_request", strings.Fields(words)...)
	}
	refused(c.send("PUT ~/nodes/b1", `{"roles": ["a\u0000b"]}`))(t, "invalid", "role")
	node := must(c.GetNode(ctx, c.name, "b1"))(t)
	inOrder(t, "roles", node.Roles, "broker")
	inOrder(t, "names", node.DNSNames, "b1", "kafka.example.com")
	equal(t, "changes in the audit trail", len(c.audit("node.update")), 0)
}

func TestMistakesInAURLAreNamed(t *testing.T) {
	c := onShared(t).generic()
	for _, test := range []struct{ line, code, word string }{
		{"GET /v1/certificate", "not_found", "/openapi.yaml"},
		{"GET ~/sign/db", "method_not_allowed", "POST"},
		{"GET /v1/certificates?stat=current", "bad_request", `"stat"`},
		{"GET /v1/certificates?state=valid", "invalid", "current"},
		{"GET /v1/certificates?state=current&state=revoked", "bad_request", "once"},
		{"GET /v1/certificates?name=%00", "bad_request", "name"},
		{"GET /v1/certificates?limit=all", "bad_request", "limit"},
		{"GET /v1/certificates?limit=1001", "invalid", "1000"},
		{"GET /v1/certificates?cursor=2", "invalid", "next_cursor"},
		{"GET /v1/certificates?cluster=absent", "not_found", "absent"},
		{"GET /v1/certificates?expires_within=30", "invalid", "expires_within"},
		{"GET /v1/audit?since=yesterday", "invalid", "since"},
		{"GET /v1/certificates/%ff", "bad_request", "serial"},
		{"GET ~/nodes/a%2Fb", "invalid", "node"},
		{"GET ~/cas/db/generations/0/crl.der", "not_found", "generation 0"},
		{"GET ~/cas/db/generations/2/crl.der", "not_found", "generation 2"},
		{"GET ~/service-account/sa.pub", "not_found", "service-account"},
		{"POST ~/sign/db?dry_run=maybe", "bad_request", "true or false"},
	} {
		refused(c.send(test.line, ""))(t, test.code, test.word)
	}
}
