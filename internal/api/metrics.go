package api

import (
	"context"
	"crypto/x509"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"caserver/internal/problem"
)

const (
	// maxSeries caps the certificates that get series of their own.
	maxSeries = 5000
	// scrapeTimeout is below Prometheus's default, so that a slow database is reported as such.
	scrapeTimeout = 8 * time.Second
)

// Metrics are this replica's own counters. The inventory's series are read from the database at each scrape.
type Metrics struct {
	registry       *prometheus.Registry
	requests       *prometheus.HistogramVec
	refusals       *prometheus.CounterVec
	issued         *prometheus.CounterVec
	commitSize     prometheus.Histogram
	commitDuration prometheus.Histogram
}

// NewMetrics makes the counters. The queue's length and the HTTPS certificate are read at each scrape.
func NewMetrics(queueLength func() int, https func() *x509.Certificate) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with, seconds := promauto.With(registry), prometheus.ExponentialBuckets(0.0005, 3, 10)
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "caserver_commit_queue_length", Help: "Certificates that wait for the next commit."}, func() float64 { return float64(queueLength()) })
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "caserver_https_start_timestamp_seconds", Help: "When this replica's HTTPS certificate became valid."}, func() float64 { return float64(https().NotBefore.Unix()) })
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "caserver_https_expiry_timestamp_seconds", Help: "When this replica's HTTPS certificate expires."}, func() float64 { return float64(https().NotAfter.Unix()) })
	return &Metrics{
		registry:       registry,
		requests:       with.NewHistogramVec(prometheus.HistogramOpts{Name: "caserver_http_request_duration_seconds", Help: "Time to answer a request.", Buckets: seconds}, []string{"route", "method", "status"}),
		refusals:       with.NewCounterVec(prometheus.CounterOpts{Name: "caserver_refusals_total", Help: "Requests that were refused or failed, by error code."}, []string{"code"}),
		issued:         with.NewCounterVec(prometheus.CounterOpts{Name: "caserver_certificates_issued_total", Help: "Certificates that this replica issued."}, []string{"cluster", "profile"}),
		commitSize:     with.NewHistogram(prometheus.HistogramOpts{Name: "caserver_commit_batch_size", Help: "Certificates in one commit.", Buckets: prometheus.ExponentialBuckets(1, 2, 10)}),
		commitDuration: with.NewHistogram(prometheus.HistogramOpts{Name: "caserver_commit_duration_seconds", Help: "Time to commit a batch of certificates.", Buckets: seconds}),
	}
}

// Issued counts a certificate.
func (m *Metrics) Issued(cluster, profile string) { m.issued.WithLabelValues(cluster, profile).Inc() }

// Committed notes a shared commit.
func (m *Metrics) Committed(certificates int, took time.Duration) {
	m.commitSize.Observe(float64(certificates))
	m.commitDuration.Observe(took.Seconds())
}

func (m *Metrics) observe(route, method string, status int, code problem.Code, took time.Duration) {
	m.requests.WithLabelValues(route, method, strconv.Itoa(status)).Observe(took.Seconds())
	if code != "" && code != problem.ApprovalPending {
		m.refusals.WithLabelValues(string(code)).Inc()
	}
}

// GetMetrics gives a credential of one cluster only that cluster's inventory, since the counters span all.
func (a *API) GetMetrics(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), scrapeTimeout)
	defer cancel()
	var collector inventoryCollector
	if caller := callerOf(r); caller != nil {
		var err error
		if collector.overview, err = a.Inventory.Overview(ctx, caller, maxSeries); problem.CodeOf(err) == problem.Internal {
			a.Log.Error("a scrape could not read the inventory", "error", err)
		}
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector)
	if callOf(r).presenter().Cluster == "" {
		registry.MustRegister(a.Metrics.registry)
	}
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, r)
}
