package api

import (
	"slices"
	"strconv"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"

	"caserver/internal/inventory"
	"caserver/internal/policy"
)

type definition struct {
	name, help string
	labels     []string
}

func gauge(name, help string, labels ...string) *definition {
	return &definition{"caserver_" + name, help, labels}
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

// inventorySeries turns one scrape's view of the database, which is nil if it could not be read, into gauges.
// A registry would spend most of a large scrape proving them unique, which the database's keys already do.
func inventorySeries(s *inventory.Overview) (families []*dto.MetricFamily) {
	byGauge := map[*definition]*dto.MetricFamily{}
	count := func(g *definition, value int, labels ...string) {
		family := byGauge[g]
		if family == nil {
			family = &dto.MetricFamily{Name: &g.name, Help: &g.help, Type: dto.MetricType_GAUGE.Enum()}
			byGauge[g], families = family, append(families, family)
		}
		metric := &dto.Metric{Gauge: &dto.Gauge{Value: new(float64(value))}, Label: make([]*dto.LabelPair, len(labels))}
		for i := range labels {
			metric.Label[i] = &dto.LabelPair{Name: &g.labels[i], Value: &labels[i]}
		}
		slices.SortFunc(metric.Label, func(a, b *dto.LabelPair) int { return strings.Compare(*a.Name, *b.Name) })
		family.Metric = append(family.Metric, metric)
	}
	moment := func(g *definition, t time.Time, labels ...string) {
		if !t.IsZero() {
			count(g, int(t.Unix()), labels...)
		}
	}
	if s == nil {
		count(databaseUp, 0)
		return families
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
	return families
}
