package kubesigner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/apimachinery/pkg/types"
)

// A part is something that must work for the signer to be ready.
type part string

const (
	partFiles       part = "files"
	partToken       part = "token"
	partService     part = "caserver"
	partKubernetes  part = "kubernetes"
	partWatch       part = "watch"
	partClusterInfo part = "cluster-info"
)

type outcome string

const (
	outcomeApproved outcome = "approved"
	outcomeIssued   outcome = "issued"
	outcomeFailed   outcome = "failed"
)

// eventInterval bounds how long a waiting request goes without its event, which the API server drops after an hour.
const eventInterval = 5 * time.Minute

var errStarting = errors.New("not started yet")

// An explanation is what was last said about a waiting request, and when.
type explanation struct {
	uid types.UID
	why reason
	at  time.Time
}

// status knows what is failing or waiting now, and serves it as readiness and metrics.
type status struct {
	log         *slog.Logger
	registry    *prometheus.Registry
	outcomes    *prometheus.CounterVec
	errors      *prometheus.CounterVec
	tokenExpiry prometheus.Gauge

	mu      sync.Mutex
	broken  map[part]error
	retries map[string]error
	waits   map[string]explanation
}

func newStatus(log *slog.Logger) *status {
	s := &status{
		log: log, registry: prometheus.NewRegistry(),
		broken:  map[part]error{partToken: errStarting, partService: errStarting, partKubernetes: errStarting, partWatch: errStarting},
		retries: map[string]error{}, waits: map[string]explanation{},
	}
	s.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	const prefix = "caserver_kube_signer_"
	metrics := promauto.With(s.registry)
	s.outcomes = metrics.NewCounterVec(prometheus.CounterOpts{Name: prefix + "requests_total", Help: "Requests that this copy approved, issued or failed."}, []string{"signer", "outcome"})
	for name := range signers {
		s.outcomes.WithLabelValues(name, string(outcomeIssued))
		s.outcomes.WithLabelValues(name, string(outcomeFailed))
	}
	s.errors = metrics.NewCounterVec(prometheus.CounterOpts{Name: prefix + "errors_total", Help: "Attempts that went wrong and are retried."}, []string{"part"})
	s.tokenExpiry = metrics.NewGauge(prometheus.GaugeOpts{Name: prefix + "token_expiry_timestamp_seconds", Help: "When the token ends unless it is renewed; 0 until the first renewal."})
	gauge := func(name, help string, value func() int) {
		metrics.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + name, Help: help}, func() float64 {
			s.mu.Lock()
			defer s.mu.Unlock()
			return float64(value())
		})
	}
	gauge("waiting_requests", "Requests that wait for an operator.", func() int { return len(s.waits) })
	gauge("retrying_requests", "Requests whose last attempt went wrong.", func() int { return len(s.retries) })
	gauge("ready", "1 while /readyz passes.", func() int {
		if len(s.broken)+len(s.retries) > 0 {
			return 0
		}
		return 1
	})
	return s
}

// report records whether a part works. Only changes are logged, so that an outage does not flood the log.
func (s *status) report(p part, err error) {
	if errors.Is(err, context.Canceled) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.broken[p]
	if err == nil {
		if before != nil && before != errStarting {
			s.log.Info("working again", "part", p)
		}
		delete(s.broken, p)
		return
	}
	if before == nil || before.Error() != err.Error() {
		s.log.Error("failing; will retry", "part", p, "error", err)
	}
	s.broken[p] = err
	s.errors.WithLabelValues(string(p)).Inc()
}

func (s *status) count(signerName string, result outcome) {
	s.outcomes.WithLabelValues(signerName, string(result)).Inc()
}

func (s *status) retrying(name string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.retries[name] == nil {
		s.log.Error("request will be retried", "request", name, "error", err)
	}
	s.retries[name] = err
	s.errors.WithLabelValues("request").Inc()
}

// explained reports whether the request has a recent event with this reason.
func (s *status) explained(r *request, why reason) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.waits[r.Name].covers(r, why)
}

func (e explanation) covers(r *request, why reason) bool {
	return e.uid == r.UID && e.why == why && time.Since(e.at) < eventInterval
}

func (s *status) waiting(r *request, why reason) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.retries, r.Name)
	if !s.waits[r.Name].covers(r, why) {
		s.waits[r.Name] = explanation{uid: r.UID, why: why, at: time.Now()}
	}
}

// settle records that a request neither waits nor fails.
func (s *status) settle(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.retries, name)
	delete(s.waits, name)
}

// forgetRequests is for when a watch ends, since nothing would then tell of a request's deletion.
func (s *status) forgetRequests() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.retries)
	clear(s.waits)
	s.broken[partWatch] = errStarting
}

// problems lists what keeps the signer from being ready.
func (s *status) problems() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var lines []string
	for p, err := range s.broken {
		lines = append(lines, fmt.Sprintf("%s: %v", p, err))
	}
	slices.Sort(lines)
	for name, err := range s.retries {
		return append(lines, fmt.Sprintf("requests: retrying %d, such as %s: %v", len(s.retries), name, err))
	}
	return lines
}

func (s *status) handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if problems := s.problems(); len(problems) > 0 {
			http.Error(w, strings.Join(problems, "\n"), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return mux
}
