//go:build e2e

// Package deployment checks what deployments/ and make dist ship. The units and pods themselves run in
// test/e2e/kubeadm.
package deployment

import (
	"fmt"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"caserver/test/e2e/harness"
)

var chart = shipped("helm/caserver")

const everyOption = `tls: {names: [ca.example.com, 192.0.2.5], secretName: https}
service: {type: LoadBalancer, port: 443, annotations: {example.com/tcp: "true"}}
ingress: {enabled: true, className: haproxy}
monitoring: {enabled: true, labels: {release: prometheus}}
image: {tag: "1.0", pullSecrets: [{name: registry}]}
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: dedicated, operator: Exists}]
extraEnv: [{name: PGSSLROOTCERT, value: /etc/postgres/ca.crt}]
extraVolumes: [{name: postgres, configMap: {name: postgres-ca}}]
extraVolumeMounts: [{name: postgres, mountPath: /etc/postgres}]
`

// The Prometheus Operator's kinds are declared without their schemas, so only their metadata is checked.
const operatorKind = `{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: %[2]ss.monitoring.coreos.com},
spec: {group: monitoring.coreos.com, scope: Namespaced, names: {kind: %[1]s, plural: %[2]ss},
versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`

func shipped(path string) string { return harness.RepositoryPath("deployments/" + path) }

func helm(t *testing.T, values string, args ...string) *exec.Cmd {
	dir := t.TempDir()
	cmd := harness.Command(t, "helm", append(args, "--values", harness.WriteFile(t, dir+"/values.yaml", values))...)
	cmd.Env = append(cmd.Env, "HOME="+dir)
	return cmd
}

// rendered decodes the object of one kind that the chart makes.
func rendered(t *testing.T, values, kind string, object any) {
	t.Helper()
	for document := range strings.SplitSeq(harness.Output(t, helm(t, values, "template", "caserver", chart)), "\n---\n") {
		if strings.Contains(document, "\nkind: "+kind+"\n") {
			harness.Check(t, yaml.Unmarshal([]byte(document), object))
			return
		}
	}
	t.Fatalf("the chart makes no %s", kind)
}

func TestChartPassesLintAndRefusesMistakes(t *testing.T) {
	for _, values := range []string{"", everyOption} {
		harness.Output(t, helm(t, values, "lint", "--strict", chart))
	}
	for values, why := range map[string]string{
		"replicaCount: 3": "replicaCount",
		`secretName: ""`:  "secretName",
		"{ingress: {enabled: true}, tls: {names: [192.0.2.5]}}": "add one to tls.names",
	} {
		harness.Refused(t, helm(t, values, "template", chart), why)
	}
}

func TestChartCarriesTheShippedRules(t *testing.T) {
	var object struct{ Spec map[string]any }
	rendered(t, everyOption, "PrometheusRule", &object)
	var want map[string]any
	harness.Check(t, yaml.Unmarshal(harness.ReadFile(t, shipped("prometheus/alerts.yaml")), &want))
	if !reflect.DeepEqual(object.Spec, want) {
		t.Errorf("the PrometheusRule differs from alerts.yaml: %v", object.Spec)
	}
}

func TestAPIServerAcceptsTheManifests(t *testing.T) {
	t.Parallel()
	c := harness.NewCluster(t, harness.ClusterSpec{Nodes: []harness.NodeSpec{harness.Stacked("cp1")}})
	c.FillWithKubeadm("ECDSA-P256")
	c.Start()
	cp1 := c.Node("cp1")
	for _, kind := range []string{"ServiceMonitor", "PrometheusRule"} {
		cp1.Apply(fmt.Sprintf(operatorKind, kind, strings.ToLower(kind)))
	}
	cp1.Apply(`{apiVersion: v1, kind: Namespace, metadata: {name: pki, labels: {pod-security.kubernetes.io/warn: restricted}}}`)

	// Warnings count as errors, so the pods also meet the restricted security standard.
	accept := func(manifest string) {
		harness.Eventually(t, "the API server to accept a manifest", func() error {
			apply := cp1.Kubectl("apply", "--server-side", "--validate=strict", "--warnings-as-errors", "-f", "-")
			apply.Stdin = strings.NewReader(manifest)
			_, err := harness.Try(apply)
			// A new kind takes a moment to be served.
			if err != nil && !strings.Contains(err.Error(), "no matches for kind") {
				t.Fatal(err)
			}
			return err
		})
	}
	accept(harness.Output(t, helm(t, "", "template", "plain", chart, "--namespace", "pki")))
	accept(harness.Output(t, helm(t, everyOption, "template", "full", chart, "--namespace", "pki")))

	got := harness.Output(t, cp1.Kubectl("-n", "pki", "get", "deployment,poddisruptionbudget", "-l", "app.kubernetes.io/instance=plain",
		"-o", "jsonpath={.items[0].spec.replicas} {.items[1].spec.maxUnavailable}"))
	if got != "2 1" {
		t.Errorf("replicas and their budget are %s", got)
	}
}
