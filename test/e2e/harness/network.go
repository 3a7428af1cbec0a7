//go:build e2e

package harness

import (
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// FreeAddress returns an unused 127.0.0.1:PORT. The port lies below the range that the kernel gives
// to outgoing connections, so it is still free when its program restarts.
func FreeAddress(t testing.TB) string {
	t.Helper()
	return hostPort("127.0.0.1", freePort(t, "127.0.0.1", unprivilegedPort()))
}

func unprivilegedPort() int { return 11000 + rand.N(21000) }

func freePort(t testing.TB, ip string, preferred int) int {
	t.Helper()
	port := preferred
	Eventually(t, "a free port", func() error {
		// A child that a parallel test forks now would hold the port until it has called exec.
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
		listener, err := net.Listen("tcp", hostPort(ip, port))
		if err != nil {
			port = unprivilegedPort()
			return err
		}
		return listener.Close()
	})
	return port
}

func hostPort(ip string, port int) string { return net.JoinHostPort(ip, strconv.Itoa(port)) }

// balance passes each connection to the first backend that accepts it, as a cluster's load balancer does.
func balance(t testing.TB, address string, backends []string) {
	t.Helper()
	listener, err := net.Listen("tcp", address)
	Check(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go forward(conn, backends)
		}
	}()
}

func forward(conn net.Conn, backends []string) {
	defer conn.Close()
	for _, address := range backends {
		backend, err := net.Dial("tcp", address)
		if err != nil {
			continue
		}
		go func() {
			io.Copy(backend, conn)
			backend.Close()
		}()
		io.Copy(conn, backend)
		return
	}
}

// A StatusError is an HTTP reply other than 2xx.
type StatusError struct {
	Status int
	Body   string
}

func (e *StatusError) Error() string { return fmt.Sprintf("status %d: %.500s", e.Status, e.Body) }

// Fetch sends one request on a new connection, so that it meets the certificates of this moment.
// The headers are pairs of name and value.
func Fetch(config *tls.Config, method, url, body string, headers ...string) (string, error) {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}, Timeout: 20 * time.Second}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode/100 != 2 {
		err = &StatusError{response.StatusCode, string(reply)}
	}
	return string(reply), err
}
