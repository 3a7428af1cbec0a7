package pki

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func request(key crypto.Signer) []byte {
	return must(x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{
		Subject: pkix.Name{CommonName: "db1", Organization: []string{"team"}}, DNSNames: []string{"db1.example.com"},
	}, key))
}

// spellings are the forms in which one PEM block reaches us.
func spellings(label string, der []byte) map[string][]byte {
	text := string(Encode(label, der))
	forms := map[string]string{
		"PEM":            text,
		"DER":            string(der),
		"curl -d":        strings.ReplaceAll(text, "\n", ""),
		"CRLF":           strings.ReplaceAll(text, "\n", "\r\n"),
		"BOM":            "\ufeff" + text,
		"UTF-16LE":       must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)),
		"UTF-16BE":       must(unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(text)),
		"text above":     "0 s:CN = db1\nCertificate Request:\n    Data: -- x\n" + text,
		"YAML":           "csr: |\n    " + strings.ReplaceAll(text, "\n", "\n    "),
		"escaped":        strings.ReplaceAll(text, "\n", `\n`),
		"lower label":    strings.ReplaceAll(text, label, strings.ToLower(label)),
		"base64 of PEM":  base64.StdEncoding.EncodeToString([]byte(text)),
		"base64 of DER":  base64.StdEncoding.EncodeToString(der),
		"keytool's name": strings.ReplaceAll(text, "CERTIFICATE REQUEST", "NEW CERTIFICATE REQUEST"),
	}
	data := map[string][]byte{}
	for name, form := range forms {
		data[name] = []byte(form)
	}
	return data
}

func TestEverySpellingOfARequestReadsAlike(t *testing.T) {
	der := request(must(GenerateKey(KeyTypeP256)))
	for name, data := range spellings("CERTIFICATE REQUEST", der) {
		if csr, err := ParseCSR(data); err != nil || !bytes.Equal(csr.DER, der) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAKeyIsRefusedAsAKeyAndNeverQuoted(t *testing.T) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	for label, der := range map[string][]byte{"PRIVATE KEY": must(x509.MarshalPKCS8PrivateKey(key)), "EC PRIVATE KEY": must(x509.MarshalECPrivateKey(key))} {
		for name, data := range spellings(label, der) {
			if _, err := ParseCSR(data); !errors.Is(err, ErrPrivateKey) {
				t.Errorf("%s as %s: %v", label, name, err)
			}
			if parsed, err := ParsePrivateKey(data); err != nil || !SameKey(parsed.Public(), key.Public()) {
				t.Errorf("%s as %s: %v", label, name, err)
			}
			if _, err := ParseCertificates(data); err == nil || strings.Contains(err.Error(), base64.StdEncoding.EncodeToString(der)[40:60]) {
				t.Errorf("%s as %s, read as a certificate: %v", label, name, err)
			}
		}
	}
}

func TestFaultyRequestsAreRefusedWithTheirCause(t *testing.T) {
	key := must(GenerateKey(KeyTypeP256))
	good := Encode("CERTIFICATE REQUEST", request(key))
	for cause, data := range map[string][]byte{
		"it is empty":          []byte(" \n"),
		"cut short":            good[:len(good)/2],
		"2 requests":           bytes.Repeat(good, 2),
		"changed after":        bytes.Replace(request(key), []byte("team"), []byte("root"), 1),
		"ecdsa-p224":           request(must(ecdsa.GenerateKey(elliptic.P224(), rand.Reader))),
		"a public key":         Encode("PUBLIC KEY", must(x509.MarshalPKIXPublicKey(key.Public()))),
		"not PEM, DER or base": []byte("@node.csr"),
	} {
		if _, err := ParseCSR(data); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %v", cause, err)
		}
	}
}

func TestSerialsReadInEverySpellingOfOpenSSL(t *testing.T) {
	for _, text := range []string{"4a0f", "serial=4A0F\n", "4a:0f", "00:4a:0f", "0x4a0f", "18959 (0x4a0f)", "Serial Number:\n    4a:0f"} {
		if serial, err := ParseSerial(text); err != nil || serial.String() != "4a0f" {
			t.Errorf("%q: %v, %v", text, serial, err)
		}
	}
	for _, text := range []string{"", "0", "-4a", "xyz", strings.Repeat("f", 43)} {
		if _, err := ParseSerial(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestHostsHaveOneSpelling(t *testing.T) {
	for text, want := range map[string]string{
		"DB1.Example.COM.": "db1.example.com", "bücher.example": "xn--bcher-kva.example", "*.Example.com": "*.example.com",
		"::ffff:192.0.2.1": "192.0.2.1", "[2001:DB8:0::1]": "2001:db8::1",
		"a..b": "", "0\xc30": "", "-a.example": "", "a.*.example": "", "192.0.2.256": "", "a b": "", "fe80::1%eth0": "", strings.Repeat("a", 64): "",
	} {
		if got, err := ParseHost(text); got != want || (err == nil) != (want != "") {
			t.Errorf("%q: got %q, %v; want %q", text, got, err, want)
		}
	}
}

func FuzzCSR(f *testing.F) {
	_, edwards, _ := ed25519.GenerateKey(rand.Reader)
	for _, key := range []crypto.Signer{edwards, must(GenerateKey(KeyTypeP256))} {
		for _, data := range spellings("CERTIFICATE REQUEST", request(key)) {
			f.Add(data)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		csr, err := ParseCSR(data)
		if err != nil {
			return
		}
		if again, err := ParseCSR(Encode("CERTIFICATE REQUEST", csr.DER)); err != nil || again.KeyHash != csr.KeyHash {
			t.Fatalf("an accepted request does not read back: %v", err)
		}
	})
}

func FuzzKeys(f *testing.F) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{SerialNumber: NewSerial().Int()}
	for label, der := range map[string][]byte{
		"PRIVATE KEY": must(x509.MarshalPKCS8PrivateKey(key)), "EC PRIVATE KEY": must(x509.MarshalECPrivateKey(key)),
		"PUBLIC KEY": must(x509.MarshalPKIXPublicKey(key.Public())), "CERTIFICATE": must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)),
	} {
		for _, data := range spellings(label, der) {
			f.Add(data)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if certificates, err := ParseCertificates(data); err == nil && len(certificates) == 0 {
			t.Fatal("neither a certificate nor an error")
		}
		if keys, err := ParsePublicKeys(data); err == nil && len(keys) == 0 {
			t.Fatal("neither a public key nor an error")
		}
		key, err := ParsePrivateKey(data)
		if err != nil {
			return
		}
		if again, err := ParsePrivateKey(must(EncodePrivateKey(key))); err != nil || !SameKey(again.Public(), key.Public()) {
			t.Fatalf("an accepted key does not read back: %v", err)
		}
	})
}

func FuzzHost(f *testing.F) {
	for _, text := range []string{"DB1.Example.COM.", "bücher.example", "*.a.b", "xn--bcher-kva.example", "[::ffff:192.0.2.1]", "１９２.0.2.1", "a。b"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		host, err := ParseHost(text)
		if err != nil {
			return
		}
		if again, err := ParseHost(host); err != nil || again != host {
			t.Fatalf("%q became %q and then %q, %v", text, host, again, err)
		}
		if _, err := netip.ParseAddr(host); err != nil && strings.Trim(strings.TrimPrefix(host, "*."), "abcdefghijklmnopqrstuvwxyz0123456789-.") != "" {
			t.Fatalf("%q became %q, which is no host name", text, host)
		}
	})
}

func FuzzSerial(f *testing.F) {
	for _, text := range []string{"serial=4A0F", "4a:0f", "18959 (0x4a0f)", NewSerial().String()} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		serial, err := ParseSerial(text)
		if err != nil {
			return
		}
		if again, err := ParseSerial(serial.String()); err != nil || !bytes.Equal(again, serial) || serial[0] == 0 {
			t.Fatalf("%q became %s and then %s, %v", text, serial, again, err)
		}
	})
}
