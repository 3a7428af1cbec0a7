package api

import (
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"caserver/internal/inventory"
)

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
	crlUpdate         = gauge("crl_update_timestamp_seconds", "When a CA's revocation list was last built.", "cluster", "ca")
	requestsPending   = gauge("requests_pending", "Requests that wait for approval.", "cluster")
	requestsOldest    = gauge("requests_oldest_timestamp_seconds", "When the oldest waiting request was made.", "cluster")
	agents            = gauge("agents", "Agents that stay running, by what their last report says.", "cluster", "status")
	rotationPhase     = gauge("rotation_phase_timestamp_seconds", "When a running rotation entered its phase.", "cluster", "ca", "phase")
)

// inventoryCollector turns one scrape's view of the database, which is nil if it could not be read, into gauges.
type inventoryCollector struct{ overview *inventory.Overview }

// Describe sends nothing, since the series differ from scrape to scrape.
func (inventoryCollector) Describe(chan<- *prometheus.Desc) {}

func (collector inventoryCollector) Collect(metrics chan<- prometheus.Metric) {
	s := collector.overview
	count := func(g *prometheus.Desc, value int, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(g, prometheus.GaugeValue, float64(value), labels...)
	}
	timestamp := func(g *prometheus.Desc, t time.Time, labels ...string) {
		if !t.IsZero() {
			count(g, int(t.Unix()), labels...)
		}
	}
	if s == nil {
		count(databaseUp, 0)
		return
	}
	count(databaseUp, 1)
	omitted := -len(s.Urgent)
	for _, e := range s.Urgent {
		timestamp(certificateExpiry, e.NotAfter, e.Cluster, e.Profile, e.Holder)
		timestamp(certificateStart, e.NotBefore, e.Cluster, e.Profile, e.Holder)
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
		timestamp(requestsOldest, c.OldestPending, c.Name)
		for _, authority := range c.CAs {
			timestamp(crlUpdate, c.CRLBuiltAt[authority.Name], c.Name, authority.Name)
			if authority.Rotation.Running() {
				timestamp(rotationPhase, authority.Rotation.PhaseSince, c.Name, authority.Name, string(authority.Rotation.Phase))
			}
			for _, g := range authority.Trusted() {
				if len(g.Chain) > 0 {
					timestamp(caExpiry, g.NotAfter(), c.Name, authority.Name, strconv.Itoa(g.Number))
					timestamp(caStart, g.Chain[0].NotBefore, c.Name, authority.Name, strconv.Itoa(g.Number))
				}
			}
		}
	}
	count(seriesOmitted, max(0, omitted))
}
