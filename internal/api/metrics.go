package api

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"caserver/internal/inventory"
	"caserver/internal/policy"
	"caserver/internal/problem"
)

const (
	// mostSeries caps the certificates that get series of their own.
	mostSeries = 5000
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

// NewMetrics makes the counters. QueueLength is read at each scrape.
func NewMetrics(queueLength func() int) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with, seconds := promauto.With(registry), prometheus.ExponentialBuckets(0.0005, 3, 10)
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "caserver_commit_queue_length", Help: "Certificates that wait for the next commit."}, func() float64 { return float64(queueLength()) })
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
	caller := callerOf(w)
	overview, err := a.Inventory.Overview(ctx, caller, mostSeries)
	if problem.CodeOf(err) == problem.Internal {
		a.Log.Error("a scrape could not read the inventory", "error", err)
	}
	scrape := prometheus.NewRegistry()
	scrape.MustRegister(inventorySeries{overview})
	gatherers := prometheus.Gatherers{scrape}
	if caller.Cluster == "" {
		gatherers = append(gatherers, a.Metrics.registry)
	}
	promhttp.HandlerFor(gatherers, promhttp.HandlerOpts{}).ServeHTTP(w, r)
}

func gauge(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("caserver_"+name, help, labels, nil)
}

var (
	databaseUp        = gauge("database_up", "Whether this scrape could read the database. If not, it has none of the inventory's series.")
	certificateExpiry = gauge("certificate_expiry_timestamp_seconds", "When the certificate that a holder uses expires.", "cluster", "profile", "holder")
	certificateStart  = gauge("certificate_start_timestamp_seconds", "When the certificate that a holder uses became valid.", "cluster", "profile", "holder")
	seriesOmitted     = gauge("certificate_series_omitted", "Certificates in use that have no series of their own, being less urgent than those that do.")
	certificates      = gauge("certificates", "Certificates in use. One is due in the last quarter of its life, a kubelet's in the last tenth.", "cluster", "status")
	caExpiry          = gauge("ca_expiry_timestamp_seconds", "When a trusted generation of a CA, or a CA above it, expires.", "cluster", "ca", "generation")
	caStart           = gauge("ca_start_timestamp_seconds", "When a trusted generation of a CA became valid.", "cluster", "ca", "generation")
	listUpdate        = gauge("crl_update_timestamp_seconds", "When a CA's revocation list was last built.", "cluster", "ca")
	requestsPending   = gauge("requests_pending", "Requests that wait for approval.", "cluster")
	requestsOldest    = gauge("requests_oldest_timestamp_seconds", "When the oldest waiting request was made.", "cluster")
	agents            = gauge("agents", "Agents that stay running, by what their last report says.", "cluster", "status")
	rotationPhase     = gauge("rotation_phase_timestamp_seconds", "When a running rotation entered its phase.", "cluster", "ca", "phase")
)

// inventorySeries is one scrape's view of the database, which is nil if it could not be read.
type inventorySeries struct{ *inventory.Overview }

func (inventorySeries) Describe(chan<- *prometheus.Desc) {}

func (s inventorySeries) Collect(out chan<- prometheus.Metric) {
	count := func(desc *prometheus.Desc, value int, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	moment := func(desc *prometheus.Desc, t time.Time, labels ...string) {
		if !t.IsZero() {
			count(desc, int(t.Unix()), labels...)
		}
	}
	if s.Overview == nil {
		count(databaseUp, 0)
		return
	}
	count(databaseUp, 1)
	omitted := -len(s.Urgent)
	for _, e := range s.Urgent {
		moment(certificateExpiry, e.NotAfter, e.Cluster, e.Profile, e.Holder)
		moment(certificateStart, e.NotBefore, e.Cluster, e.Profile, e.Holder)
	}
	for _, c := range s.Clusters {
		omitted += c.InUse
		count(certificates, c.InUse-c.Due-c.Expired, c.Name, "ok")
		count(certificates, c.Due, c.Name, "due")
		count(certificates, c.Expired, c.Name, "expired")
		count(agents, c.Agents-c.Silent-c.Failing, c.Name, "ok")
		count(agents, c.Silent, c.Name, "silent")
		count(agents, c.Failing, c.Name, "failing")
		count(requestsPending, c.Pending, c.Name)
		moment(requestsOldest, c.OldestPending, c.Name)
		for _, ca := range c.CAs {
			moment(listUpdate, c.ListBuiltAt[ca.Name], c.Name, ca.Name)
			if ca.Rotation.Running() {
				moment(rotationPhase, ca.Rotation.PhaseSince, c.Name, ca.Name, string(ca.Rotation.Phase))
			}
			for _, g := range ca.Trusted() {
				if len(g.Chain) > 0 {
					moment(caExpiry, policy.ChainEnd(g.Chain), c.Name, ca.Name, strconv.Itoa(g.Number))
					moment(caStart, g.Chain[0].NotBefore, c.Name, ca.Name, strconv.Itoa(g.Number))
				}
			}
		}
	}
	count(seriesOmitted, max(0, omitted))
}
