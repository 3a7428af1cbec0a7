// Package layout holds the tree to the architecture, and the references in docs to the code.
package layout

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// layers is the table in docs/architecture.md, from the top. A package imports only from rows below its own.
var layers = [][]string{
	{"cmd/caserver", "cmd/kube-signer"},
	{"cli"},
	{"server"},
	{"api", "console"},
	{"edge"},
	{"registry", "issuance", "rotation", "inventory", "backup"},
	{"revocation"},
	{"access"},
	{"signer", "store"},
	{"policy"},
	{"ca"},
	{"agent", "kubesigner"},
	{"kubeadm", "client"},
	{"pki", "problem", "duration", "localpg"},
	{"openapi", "migrations", "deployments"},
}

// onlyIn says which packages may import a library, or a package of ours, directly.
var onlyIn = map[string][]string{
	"github.com/jackc/pgx": {"store", "localpg"},
	"k8s.io/cri-api":       {"agent"},
	"k8s.io/api":           {"kubesigner"},
	"k8s.io/client-go":     {"kubesigner"},
	"k8s.io/klog":          {"kubesigner", "cmd/kube-signer"},
	"caserver/openapi":     {"api", "client", "cli", "agent", "kubeadm", "kubesigner"},
	"caserver/client":      {"cli", "agent", "kubeadm", "kubesigner"},
}

func short(path string) string {
	return strings.TrimPrefix(strings.TrimPrefix(path, "caserver/"), "internal/")
}

func layerOf(name string) int {
	return slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, name) })
}

func TestImportsPointDown(t *testing.T) {
	listing, err := exec.Command("go", "list", "-deps", "-f", `{{if .Module}}{{if .Module.Main}}{{.ImportPath}} {{join .Imports " "}}{{end}}{{end}}`, "caserver/cmd/...").Output()
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(strings.TrimSpace(string(listing)), "\n")
	if want := len(slices.Concat(layers...)); len(lines) != want {
		t.Errorf("the programs are made of %d packages, and the table has %d", len(lines), want)
	}
	for _, line := range lines {
		fields := strings.Fields(line)
		name := short(fields[0])
		if layerOf(name) < 0 {
			t.Errorf("%s has no place in the table", name)
		}
		for _, imported := range fields[1:] {
			if strings.HasPrefix(imported, "caserver/") && layerOf(short(imported)) <= layerOf(name) {
				t.Errorf("%s imports %s, which is not below it", name, short(imported))
			}
			for prefix, allowed := range onlyIn {
				if strings.HasPrefix(imported, prefix) && !slices.Contains(allowed, name) {
					t.Errorf("%s imports %s, which only %v may", name, imported, allowed)
				}
			}
		}
	}
}
