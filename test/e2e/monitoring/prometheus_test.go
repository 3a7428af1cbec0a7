//go:build e2e

package monitoring

import (
	"encoding/json"
	"fmt"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func shipped(name string) string { return harness.RepositoryPath("deployments/prometheus/" + name) }

func TestRulesPassTheirTests(t *testing.T) {
	harness.Run(t, "promtool", "check", "rules", "--lint-fatal", shipped("alerts.yaml"))
	harness.Run(t, "promtool", "test", "rules", shipped("alerts_test.yaml"))
}

func TestPrometheusWatchesTheService(t *testing.T) {
	s := harness.StartServer(t)
	s.AddCluster(harness.Worker("w1"), harness.Worker("w2"))
	p := startPrometheus(t, s)
	s.Sign("prod", "kubelet", openapi.SignRequest{Node: "w2", TTL: "24h"})
	s.Sign("prod", "kubelet-serving", openapi.SignRequest{Node: "w2", TTL: "365d"})
	s.Sign("prod", "kubelet", openapi.SignRequest{Node: "w1", TTL: "10s"})

	const firing = `count(ALERTS{alertname=~"CaserverCertificate.*", alertstate="firing", cluster="prod", profile="kubelet", holder="w1"})`
	p.await(t, `count(up == 1) == 2`)
	p.await(t, firing+` == 1 and count(ALERTS{alertstate="firing"}) == 1`)
	p.await(t, `ALERTS{alertname="CaserverCertificateExpired", holder="w1"}`)
	s.Sign("prod", "kubelet", openapi.SignRequest{Node: "w1"})
	p.await(t, `absent(ALERTS) and on () caserver_certificate_expiry_timestamp_seconds{holder="w1"} > time()`)

	giveEveryMetricAValue(t, s)
	for _, query := range dashboardQueries(t) {
		p.await(t, query)
	}

	metrics, err := s.Client.GetMetrics(t.Context())
	harness.Check(t, err)
	check := harness.Command(t, "promtool", "check", "metrics")
	check.Stdin = strings.NewReader(string(metrics))
	harness.Output(t, check)
	for _, name := range metricName.FindAllString(string(harness.ReadFile(t, shipped("alerts.yaml"))), -1) {
		if !strings.Contains(string(metrics), "\n"+name) && !strings.HasPrefix(name, "caserver_kube_signer_") {
			t.Errorf("an alert reads %s, which the service does not export", name)
		}
	}
}

var metricName = regexp.MustCompile(`caserver_\w+`)

func giveEveryMetricAValue(t *testing.T, s *harness.Server) {
	ctx := t.Context()
	harness.Check(t, s.Client.PostReport(ctx, "prod", "w1", openapi.Report{Agent: "test"}))
	_, err := s.Client.StartRotation(ctx, "prod", "kubernetes", openapi.RotationSpec{Manual: true})
	harness.Check(t, err)
	_, err = s.Client.GetCRL(ctx, "prod", "etcd")
	harness.Check(t, err)
	harness.Refused(t, s.Curl("/v1/tokens"), "401")

	joining := s.CreateToken(openapi.TokenSpec{Role: "enroll", Cluster: "prod", Roles: []string{openapi.Worker}})
	csr, err := harness.NewCSR()
	harness.Check(t, err)
	_, err = s.ClientFor(joining.Token).Sign(ctx, "prod", "node", openapi.SignRequest{CSR: csr, Node: "w3"})
	harness.Check(t, err)
}

func dashboardQueries(t *testing.T) []string {
	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	harness.Check(t, json.Unmarshal(harness.ReadFile(t, shipped("dashboard.json")), &dashboard))
	variables := strings.NewReplacer("$cluster", "prod", "$__rate_interval", "5m")
	var queries []string
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 {
			t.Errorf("panel %q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			queries = append(queries, variables.Replace(target.Expr))
		}
	}
	if len(queries) == 0 {
		t.Fatal("the dashboard has no panel")
	}
	return queries
}

type prometheus struct{ url string }

// startPrometheus changes only the intervals and the targets of the shipped files. It scrapes the
// server under two names, which to the rules are two replicas.
func startPrometheus(t *testing.T, s *harness.Server) prometheus {
	dir, address := t.TempDir(), harness.FreeAddress(t)
	target := strings.TrimPrefix(s.URL, "https://")
	config := strings.NewReplacer(
		"30s", "500ms",
		`"127.0.0.1:8443"`, fmt.Sprintf("%q, %q", target, strings.Replace(target, "127.0.0.1", "localhost", 1)),
	).Replace(string(harness.ReadFile(t, shipped("prometheus.yaml"))))
	for name, content := range map[string]string{
		"prometheus.yaml": config,
		"alerts.yaml":     string(harness.ReadFile(t, shipped("alerts.yaml"))),
		"trust.pem":       string(harness.ReadFile(t, s.TrustFile)),
		"viewer.token":    s.CreateToken(openapi.TokenSpec{Role: "viewer"}).Token + "\n",
	} {
		harness.WriteFile(t, filepath.Join(dir, name), content)
	}
	harness.NewProcess(t, "prometheus", "prometheus", "--config.file", filepath.Join(dir, "prometheus.yaml"),
		"--storage.tsdb.path", filepath.Join(dir, "data"), "--web.listen-address", address).Start()
	return prometheus{"http://" + address}
}

// await waits until a query gives a number.
func (p prometheus) await(t *testing.T, query string) {
	t.Helper()
	harness.Eventually(t, query, func() error {
		body, err := harness.Fetch(nil, "GET", p.url+"/api/v1/query?query="+url.QueryEscape(query), "")
		if err != nil {
			return err
		}
		var reply struct {
			Data struct{ Result []struct{ Value [2]any } }
		}
		if err := json.Unmarshal([]byte(body), &reply); err != nil {
			return err
		}
		for _, sample := range reply.Data.Result {
			if sample.Value[1] != "NaN" {
				return nil
			}
		}
		return fmt.Errorf("no data: %s", body)
	})
}
