package main

import (
	"bufio"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

// verifyEvery says which share of the certificates is verified. All are looked up in the database.
const verifyEvery = 50

// A signingAPI is one way of getting a certificate from one product.
type signingAPI struct {
	address string
	server  process
	db      *database
	// order makes the request of that number, for a new key.
	order func(i int) order
	// certificate finds the PEM in a reply.
	certificate func(body []byte) []byte
	issuers     *x509.CertPool
	// stored counts how many of the serials in $1 the database has.
	stored string
}

// presenting shows a client certificate in every handshake as well, which the server asks nothing further of.
func (api signingAPI) presenting() signingAPI {
	key, plain := must(pki.GenerateKey(pki.KeyTypeP256)), api.order
	leaf := newAuthority("nodes", openapi.KeyTypeP256).sign(&x509.Certificate{Subject: pkix.Name{CommonName: "node"}}, key.Public())
	api.order = func(i int) order {
		o := plain(i)
		o.tls = &tls.Config{RootCAs: o.tls.RootCAs, Certificates: []tls.Certificate{{Certificate: [][]byte{leaf.Raw}, PrivateKey: key, Leaf: leaf}}}
		return o
	}
	return api
}

// An order is a request as it goes on the wire, so that sending it costs the generator next to nothing.
type order struct {
	wire []byte
	key  crypto.PublicKey
	tls  *tls.Config
}

func post(path, headers string, body []byte) []byte {
	return fmt.Appendf(nil, "POST %s HTTP/1.1\r\nHost: 127.0.0.1\r\n%sContent-Length: %d\r\n\r\n%s", path, headers, len(body), body)
}

// newCSR returns a request for a new P-256 key, and for a host name unless that is empty.
func newCSR(name string) ([]byte, crypto.Signer) {
	template := &x509.CertificateRequest{}
	if name != "" {
		template.Subject, template.DNSNames = pkix.Name{CommonName: name}, []string{name}
	}
	key := must(pki.GenerateKey(pki.KeyTypeP256))
	return must(pki.NewCSR(key, template)), key
}

// A connection speaks HTTP/1.1 over TLS. It never resumes a session.
type connection struct {
	conn   *tls.Conn
	reader *bufio.Reader
}

func (c *connection) dial(address string, config *tls.Config) {
	c.conn = must(tls.Dial("tcp", address, config))
	c.reader = bufio.NewReader(c.conn)
}

func (c *connection) close() {
	if c.conn != nil {
		c.conn.Close()
		c.conn = nil
	}
}

func (c *connection) exchange(wire []byte) (*http.Response, []byte) {
	must(c.conn.Write(wire))
	response := must(http.ReadResponse(c.reader, nil))
	return response, must(io.ReadAll(response.Body))
}

// A contestant is an API under one kind of load, and what has been measured of it.
type contestant struct {
	signingAPI
	name    string
	clients int
	// reconnect gives every request a new TLS connection.
	reconnect bool

	ordered atomic.Int64
	mutex   sync.Mutex
	serials [][]byte

	rates     []float64
	latencies []time.Duration
	cost      cost
}

func (c *contestant) nextOrder() order { return c.order(int(c.ordered.Add(1)) - 1) }

func (c *contestant) prepare(l *lab, count int) []order {
	orders := make([]order, count)
	l.each(count, runtime.NumCPU(), func(i int) { orders[i] = c.nextOrder() })
	return orders
}

// sign fails on anything but a certificate.
func (c *contestant) sign(conn *connection, o order) []byte {
	if conn.conn == nil {
		conn.dial(c.address, o.tls)
	}
	response, body := conn.exchange(o.wire)
	if response.StatusCode != http.StatusOK {
		fail("%s: %s: %s", c.name, response.Status, body)
	}
	if c.reconnect {
		conn.close()
	}
	return body
}

// run has the clients send count requests, each waiting for its reply. Keys are made, lasting connections opened
// and replies checked off the clock.
func (c *contestant) run(l *lab, count int) {
	orders, bodies, latencies := c.prepare(l, count), make([][]byte, count), make([]time.Duration, count)
	conns := make([]connection, c.clients)
	if !c.reconnect {
		l.each(c.clients, runtime.NumCPU(), func(i int) { conns[i].dial(c.address, orders[0].tls) })
	}
	runtime.GC()
	var next atomic.Int64
	account := meter(c.server, c.db, &c.cost)
	took := l.each(c.clients, c.clients, func(client int) {
		defer conns[client].close()
		for i := int(next.Add(1)) - 1; i < count; i = int(next.Add(1)) - 1 {
			began := time.Now()
			bodies[i] = c.sign(&conns[client], orders[i])
			latencies[i] = time.Since(began)
		}
	})
	account()
	c.rates, c.latencies = append(c.rates, float64(count)/took.Seconds()), append(c.latencies, latencies...)
	l.each(count, runtime.NumCPU(), func(i int) { c.acknowledge(orders[i], bodies[i]) })
}

// forget drops the figures so far, which were a warm-up.
func (c *contestant) forget() { c.rates, c.latencies, c.cost = nil, nil, cost{} }

func (c *contestant) rate() float64 { return median(c.rates) }

func (c *contestant) p99() time.Duration { return percentile(c.latencies, 99) }

// acknowledge notes a certificate's serial, and verifies a sample.
func (c *contestant) acknowledge(o order, body []byte) {
	leaf := must(pki.ParseCertificates(c.certificate(body)))[0]
	if !pki.SameKey(leaf.PublicKey, o.key) {
		fail("%s: a certificate is not for the key of its request", c.name)
	}
	c.mutex.Lock()
	c.serials = append(c.serials, pki.SerialOf(leaf.SerialNumber))
	sampled := len(c.serials)%verifyEvery == 1
	c.mutex.Unlock()
	if sampled {
		must(leaf.Verify(x509.VerifyOptions{Roots: c.issuers, DNSName: leaf.DNSNames[0]}))
	}
}

// audit fails unless every acknowledged certificate is stored, and returns their number.
func (c *contestant) audit(l *lab) int {
	if found := query[int](l, c.db, c.stored, c.serials); found != len(c.serials) {
		fail("%s acknowledged %d certificates, but its database has %d of them", c.name, len(c.serials), found)
	}
	return len(c.serials)
}
