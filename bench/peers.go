package main

import (
	"bytes"
	"crypto"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"caserver/internal/localpg"
	"caserver/internal/pki"
	"caserver/openapi"
)

type object = map[string]any

func encode(value any) []byte { return must(json.Marshal(value)) }

func decode[T any](body []byte) (value T) {
	check(json.Unmarshal(body, &value))
	return value
}

// An authority is a CA that the benchmark holds the key of.
type authority struct {
	certificate *x509.Certificate
	key         crypto.Signer
}

func newAuthority(name string, keyType openapi.KeyType) authority {
	a := authority{key: must(pki.GenerateKey(pki.KeyType(keyType)))}
	a.certificate = &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign}
	a.certificate = a.sign(a.certificate, a.key.Public())
	return a
}

func (a authority) sign(template *x509.Certificate, key crypto.PublicKey) *x509.Certificate {
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(5, 0, 0)
	return must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, a.certificate, key, a.key))))
}

func (a authority) certificatePEM() []byte { return pki.EncodeCertificates(a.certificate.Raw) }

func (a authority) keyPEM() []byte { return must(pki.EncodePrivateKey(a.key)) }

func (a authority) pool() *x509.CertPool { return must(pki.ParsePool(a.certificatePEM())) }

// peers holds what Vault and cfssl share: a Postgres with the very settings of caserver's private one, and an
// HTTPS certificate of the same kind as caserver's.
type peers struct {
	lab               *lab
	url               string
	db                *database
	certFile, keyFile string
	tls               *tls.Config
}

func (l *lab) preparePeers() *peers {
	dir := l.folder()
	postgres := must(localpg.Start(l.ctx, dir))
	l.later(func() { postgres.Stop() })
	root, key := newAuthority("serving", openapi.KeyTypeP256), must(pki.GenerateKey(pki.KeyTypeP256))
	leaf := root.sign(&x509.Certificate{Subject: pkix.Name{CommonName: "localhost"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}, key.Public())
	p := &peers{
		lab: l, url: postgres.URL(), db: l.connect(postgres.URL()), tls: &tls.Config{RootCAs: root.pool()},
		certFile: writeFile(dir, "https.crt", pki.EncodeCertificates(leaf.Raw)), keyFile: writeFile(dir, "https.key", must(pki.EncodePrivateKey(key))),
	}
	must(p.db.Exec(l.ctx, `
		CREATE TABLE vault_kv_store (parent_path text COLLATE "C" NOT NULL, path text COLLATE "C", key text COLLATE "C", value bytea, PRIMARY KEY (path, key));
		CREATE INDEX ON vault_kv_store (parent_path)`))
	module := decode[struct{ Dir string }]([]byte(output(exec.Command("go", "-C", "tools/cfssl", "mod", "download", "-json", "github.com/cloudflare/cfssl"))))
	for _, file := range must(filepath.Glob(filepath.Join(module.Dir, "certdb/pg/migrations/*.sql"))) {
		up, _, _ := strings.Cut(string(must(os.ReadFile(file))), "-- +goose Down")
		must(p.db.Exec(l.ctx, up))
	}
	return p
}

func (p *peers) awaitListener(name, address string) {
	p.lab.await(name, func() error {
		conn, err := tls.Dial("tcp", address, p.tls)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// startVault tunes its pool, without which it opens a connection for every second request. It returns what
// mounts a CA and signs under it, with a token that a policy limits to that.
func (p *peers) startVault() func(openapi.KeyType) signingAPI {
	address := freeAddress()
	process, _ := p.lab.start(nil, "vault", "server", "-config", writeFile(p.lab.folder(), "vault.json", encode(object{
		"storage":       object{"postgresql": object{"connection_url": p.url, "max_parallel": "64", "max_idle_connections": "64"}},
		"listener":      object{"tcp": object{"address": address, "cluster_address": freeAddress(), "tls_cert_file": p.certFile, "tls_key_file": p.keyFile}},
		"disable_mlock": true,
	})))
	p.awaitListener("Vault", address)
	web, rootToken := &http.Client{Transport: &http.Transport{TLSClientConfig: p.tls.Clone()}}, ""
	call := func(path string, body object) []byte {
		request := must(http.NewRequestWithContext(p.lab.ctx, http.MethodPost, "https://"+address+"/v1/"+path, bytes.NewReader(encode(body))))
		request.Header.Set("X-Vault-Token", rootToken)
		response := must(web.Do(request))
		defer response.Body.Close()
		reply := must(io.ReadAll(response.Body))
		if response.StatusCode/100 != 2 {
			fail("Vault's %s: %s: %s", path, response.Status, reply)
		}
		return reply
	}
	secrets := decode[struct {
		Keys      []string
		RootToken string `json:"root_token"`
	}](call("sys/init", object{"secret_shares": 1, "secret_threshold": 1}))
	rootToken = secrets.RootToken
	call("sys/unseal", object{"key": secrets.Keys[0]})

	return func(keyType openapi.KeyType) signingAPI {
		mount, ca := string(keyType), newAuthority("vault", keyType)
		call("sys/mounts/"+mount, object{"type": "pki", "config": object{"max_lease_ttl": "87600h"}})
		call(mount+"/config/ca", object{"pem_bundle": string(ca.certificatePEM()) + string(ca.keyPEM())})
		call(mount+"/roles/hosts", object{"allowed_domains": customDomain, "allow_subdomains": true, "key_type": "ec", "ttl": "2160h"})
		call("sys/policies/acl/"+mount, object{"policy": string(encode(object{"path": object{mount + "/sign/hosts": object{"capabilities": []string{"update"}}}}))})
		token := decode[struct{ Auth object }](call("auth/token/create", object{"policies": []string{mount}})).Auth["client_token"].(string)
		return signingAPI{
			address: address, server: process, db: p.db, issuers: ca.pool(),
			order: func(i int) order {
				csr, key := newCSR(hostName(i))
				return order{post("/v1/"+mount+"/sign/hosts", "X-Vault-Token: "+token+"\r\n", encode(object{"csr": string(csr)})), key.Public(), p.tls}
			},
			certificate: func(body []byte) []byte {
				return []byte(decode[struct{ Data struct{ Certificate string } }](body).Data.Certificate)
			},
			stored: "SELECT count(*) FROM vault_kv_store WHERE replace(key, '-', '') IN (SELECT encode(unnest($1::bytea[]), 'hex'))",
		}
	}
}

// startCfssl authenticates requests by HMAC, and holds their names to a pattern.
func (p *peers) startCfssl(keyType openapi.KeyType) signingAPI {
	dir, address, ca, secret := p.lab.folder(), freeAddress(), newAuthority("cfssl", keyType), []byte(rand.Text())
	host, port, _ := net.SplitHostPort(address)
	profile := object{"usages": []string{"digital signature", "server auth", "client auth"}, "expiry": "2160h", "auth_key": "bench", "name_whitelist": `\.svc\.example\.com$`}
	process, _ := p.lab.start(nil, "cfssl", "serve", "-address", host, "-port", port, "-loglevel", "2", "-tls-cert", p.certFile, "-tls-key", p.keyFile,
		"-ca", writeFile(dir, "ca.crt", ca.certificatePEM()), "-ca-key", writeFile(dir, "ca.key", ca.keyPEM()),
		"-db-config", writeFile(dir, "db.json", encode(object{"driver": "postgres", "data_source": p.url})),
		"-config", writeFile(dir, "config.json", encode(object{
			"signing":   object{"default": profile, "profiles": object{"hosts": profile}},
			"auth_keys": object{"bench": object{"type": "standard", "key": hex.EncodeToString(secret)}},
		})))
	p.awaitListener("cfssl", address)
	return signingAPI{
		address: address, server: process, db: p.db, issuers: ca.pool(),
		order: func(i int) order {
			csr, key := newCSR(hostName(i))
			request, mac := encode(object{"certificate_request": string(csr), "profile": "hosts"}), hmac.New(sha256.New, secret)
			mac.Write(request)
			return order{post("/api/v1/cfssl/authsign", "", encode(object{"request": request, "token": mac.Sum(nil)})), key.Public(), p.tls}
		},
		certificate: func(body []byte) []byte {
			return []byte(decode[struct{ Result struct{ Certificate string } }](body).Result.Certificate)
		},
		// It keeps serials in decimal.
		stored: `SELECT count(*) FROM certificates WHERE convert_from(serial_number, 'UTF8')::numeric IN (
			SELECT (SELECT sum(get_byte(s, i) * 256::numeric ^ (length(s) - 1 - i)) FROM generate_series(0, length(s) - 1) i) FROM unnest($1::bytea[]) s)`,
	}
}
