//go:build e2e

package kubesigner

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	certificates "k8s.io/api/certificates/v1"

	"caserver/test/e2e/harness"
)

const (
	burstSize = 1000
	singles   = 100
	// pause keeps single requests within the controller manager's rate limit, so that its latency is its own.
	pause = 100 * time.Millisecond
)

// BenchmarkSigners times kube-signer and then the controller manager's own signer, at their defaults, on
// one control plane. Every request is a bootstrap token's for a registered worker. Run it with -benchtime 1x.
func BenchmarkSigners(b *testing.B) {
	c := startCluster(b)
	b.Run("kube-signer", func(b *testing.B) {
		c.in(b).newSigner("kube-signer").Start()
		measure(c.in(b), b)
	})

	// The controller manager needs a CA with its key, and signs the same whether or not anyone trusts it.
	dir := b.TempDir()
	harness.Output(b, harness.Kubeadm(b, dir, c.cp1.KubeadmConfig(), "init", "phase", "certs", "ca"))
	b.Run("controller-manager", func(b *testing.B) {
		c.in(b).startControllerManager("csrsigning",
			"--cluster-signing-cert-file="+filepath.Join(dir, "pki/ca.crt"), "--cluster-signing-key-file="+filepath.Join(dir, "pki/ca.key"))
		measure(c.in(b), b)
	})
}

func measure(c *cluster, b *testing.B) {
	var latencies []time.Duration
	var draining time.Duration
	for b.Loop() {
		requests := c.pending(singles + burstSize)
		signed := c.watchSigned(requests[len(requests)-1].ResourceVersion, len(requests))
		for _, r := range requests[:singles] {
			time.Sleep(pause)
			began := time.Now()
			c.approve(r)
			latencies = append(latencies, signed().Sub(began))
		}

		began := time.Now()
		var approvals errgroup.Group
		approvals.SetLimit(32)
		for _, r := range requests[singles:] {
			approvals.Go(func() error { return c.decide(c.admin, r, certificates.CertificateApproved) })
		}
		harness.Check(b, approvals.Wait())
		for range burstSize - 1 {
			signed()
		}
		draining += signed().Sub(began)
		harness.Check(b, c.admin.call(b.Context(), "DELETE", requestsPath, nil, &struct{}{}))
	}
	slices.Sort(latencies)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(latencies[len(latencies)/2].Seconds()*1000, "median-ms")
	b.ReportMetric(latencies[len(latencies)*95/100].Seconds()*1000, "p95-ms")
	b.ReportMetric(draining.Seconds()/float64(b.N), "s/burst")
}

// pending registers new workers, and submits a request for each that nobody has approved yet.
func (c *cluster) pending(count int) []*request {
	batch := time.Now().UnixNano()
	requests := make([]*request, count)
	for i := range requests {
		name := fmt.Sprintf("w%d-%d", batch, i)
		c.register(name)
		requests[i] = c.submit(c.joiner, c.clientRequest(name))
	}
	return requests
}

// watchSigned returns a function that waits for the next certificate and tells when it appeared.
func (c *cluster) watchSigned(since string, count int) func() time.Time {
	times := make(chan time.Time, count)
	go func() {
		// In a burst the API server drops a watcher that falls behind, which then goes on from where it was.
		for count > 0 {
			stream, err := c.admin.open(c.t.Context(), "GET", requestsPath+"?watch=true&resourceVersion="+since, nil)
			if err != nil {
				return
			}
			for events := json.NewDecoder(stream); count > 0; {
				var event struct {
					Object certificates.CertificateSigningRequest
				}
				if events.Decode(&event) != nil {
					break
				}
				since = event.Object.ResourceVersion
				if len(event.Object.Status.Certificate) > 0 {
					times <- time.Now()
					count--
				}
			}
			stream.Close()
		}
	}()
	return func() (at time.Time) {
		select {
		case at = <-times:
		case <-time.After(harness.Timeout):
			c.t.Fatal("no further request was signed")
		}
		return at
	}
}
