package main

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/pki"
	"caserver/openapi"
)

// bareVariable makes this program the bare handler, and holds its settings.
const bareVariable = "BENCH_BARE"

type bareSettings struct {
	Address, Database, CertFile, KeyFile string
	CA, Key                              []byte
}

// startBare starts the least that a CA which stores its certificates can do, to show what this machine allows.
func (p *peers) startBare() signingAPI {
	address, ca := freeAddress(), newAuthority("bare", openapi.KeyTypeP256)
	must(p.db.Exec(p.lab.ctx, "CREATE TABLE bare (serial bytea PRIMARY KEY, der bytea NOT NULL)"))
	settings := encode(bareSettings{address, p.url, p.certFile, p.keyFile, ca.certificatePEM(), ca.keyPEM()})
	process, _ := p.lab.start([]string{bareVariable + "=" + string(settings), "GOGC=400"}, must(os.Executable()))
	p.awaitListener("the bare handler", address)
	return signingAPI{
		address: address, server: process, db: p.db, issuers: ca.pool(),
		order: func(i int) order {
			csr, key := newCSR(hostName(i))
			return order{post("/", "", csr), key.Public(), p.tls}
		},
		certificate: func(body []byte) []byte { return body },
		stored:      "SELECT count(*) FROM bare WHERE serial = ANY($1)",
	}
}

// serveBare checks a CSR's signature, signs it and shares the commit of one row. It has no authentication or policy.
func serveBare(s bareSettings) {
	type row struct {
		serial, der []byte
		stored      chan struct{}
	}
	ctx, queue := context.Background(), make(chan row, 1024)
	db, ca, key := must(pgx.Connect(ctx, s.Database)), must(pki.ParseCertificates(s.CA))[0], must(pki.ParsePrivateKey(s.Key))
	go func() {
		for first := range queue {
			rows := []row{first}
			for len(queue) > 0 {
				rows = append(rows, <-queue)
			}
			var serials, ders [][]byte
			for _, r := range rows {
				serials, ders = append(serials, r.serial), append(ders, r.der)
			}
			must(db.Exec(ctx, "INSERT INTO bare SELECT * FROM unnest($1::bytea[], $2::bytea[])", serials, ders))
			for _, r := range rows {
				close(r.stored)
			}
		}
	}()
	// As in caserver and Vault, a client that has a certificate proves its key in the handshake.
	server := &http.Server{Addr: s.Address, TLSConfig: &tls.Config{ClientAuth: tls.RequestClientCert}}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		block, _ := pem.Decode(must(io.ReadAll(r.Body)))
		csr, serial, now := must(x509.ParseCertificateRequest(block.Bytes)), pki.NewSerial(), time.Now()
		check(csr.CheckSignature())
		template := &x509.Certificate{SerialNumber: serial.Int(), Subject: csr.Subject, DNSNames: csr.DNSNames, NotBefore: now, NotAfter: now.Add(time.Hour)}
		signed := row{serial, must(x509.CreateCertificate(rand.Reader, template, ca, csr.PublicKey, key)), make(chan struct{})}
		queue <- signed
		<-signed.stored
		w.Write(pki.EncodeCertificates(signed.der))
	})
	check(server.ListenAndServeTLS(s.CertFile, s.KeyFile))
}
