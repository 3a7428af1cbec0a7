//go:build e2e

package harness

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/openapi"
)

// Writes is what a Writer saw.
type Writes struct {
	// Done writes were accepted by one API server; Failed ones by none.
	Done, Failed int
	// TLSErrors and Unauthorized count attempts, even where another API server then took the write.
	TLSErrors, Unauthorized int
	// Faults describes the first of all those.
	Faults []string
}

// A Writer keeps changing a ConfigMap through whichever API server is up, starting with each in turn.
type Writer struct {
	cluster    *Cluster
	kubeconfig string
	halt       func()

	mu     sync.Mutex
	writes Writes
}

// StartWriter writes about ten times a second. Each write reads the kubeconfig anew, whose certificates
// must be embedded, and makes a new connection.
func (c *Cluster) StartWriter(kubeconfig string) *Writer {
	stop, stopped := make(chan struct{}), make(chan struct{})
	w := &Writer{cluster: c, kubeconfig: kubeconfig}
	w.halt = sync.OnceFunc(func() {
		close(stop)
		<-stopped
	})
	c.t.Cleanup(w.halt)
	go func() {
		defer close(stopped)
		for round := 0; ; round++ {
			w.write(round)
			select {
			case <-stop:
				return
			case <-time.After(100 * time.Millisecond):
			}
		}
	}()
	return w
}

// Writes returns the counts so far.
func (w *Writer) Writes() Writes {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.writes
}

// Stop ends the writing and returns the counts.
func (w *Writer) Stop() Writes {
	w.halt()
	return w.Writes()
}

// StopAndCheck ends the writing, and fails the test unless there were writes and no fault of any kind.
func (w *Writer) StopAndCheck() {
	t := w.cluster.t
	t.Helper()
	writes := w.Stop()
	t.Logf("%d writes done, %d failed, %d TLS errors, %d times 401", writes.Done, writes.Failed, writes.TLSErrors, writes.Unauthorized)
	if writes.Done == 0 || len(writes.Faults) > 0 {
		t.Errorf("the writer was disturbed:\n%s", strings.Join(writes.Faults, "\n"))
	}
}

func (w *Writer) write(round int) {
	nodes := w.cluster.WithRole(openapi.ControlPlane)
	var failures []error
	for i := range nodes {
		n := nodes[(round+i)%len(nodes)]
		err := w.attempt(n, round)
		if err == nil {
			w.count(&w.writes.Done, nil)
			return
		}
		err = fmt.Errorf("%s: %w", n.Name, err)
		failures = append(failures, err)
		if status, ok := errors.AsType[*StatusError](err); ok {
			if status.Status == http.StatusUnauthorized {
				w.count(&w.writes.Unauthorized, err)
			}
		} else if strings.Contains(err.Error(), "tls: ") {
			w.count(&w.writes.TLSErrors, err)
		}
	}
	w.count(&w.writes.Failed, fmt.Errorf("no API server took the write: %w", errors.Join(failures...)))
}

func (w *Writer) attempt(n *Node, round int) error {
	config, err := KubeconfigTLS(w.kubeconfig)
	if err != nil {
		return err
	}
	body := fmt.Sprintf(`{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "writer"}, "data": {"round": "%d"}}`, round)
	_, err = Fetch(config, "PATCH", n.APIURL()+"/api/v1/namespaces/default/configmaps/writer?fieldManager=writer", body,
		"Content-Type", "application/apply-patch+yaml")
	return err
}

func (w *Writer) count(counter *int, fault error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	*counter++
	if fault != nil && len(w.writes.Faults) < 10 {
		w.writes.Faults = append(w.writes.Faults, time.Now().Format("15:04:05.000 ")+fault.Error())
	}
}

// KubeconfigTLS gives the trust and the client certificate that are embedded in a kubeconfig.
func KubeconfigTLS(path string) (*tls.Config, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	config, err := kubeadm.ParseKubeconfig(data)
	if err != nil {
		return nil, err
	}
	roots, err := pki.ParsePool(config.CA)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(config.Certificate, config.Key)
	// Left to choose, Go would withhold a certificate whose CA the server does not name, and hide the 401.
	present := func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	return &tls.Config{RootCAs: roots, GetClientCertificate: present}, err
}
