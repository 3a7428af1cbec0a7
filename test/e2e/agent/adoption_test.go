//go:build e2e

package agent_test

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func TestAStockClusterIsAdoptedRenewedAndMovedUnderVault(t *testing.T) {
	t.Parallel()
	f := newFleet(t, harness.ClusterSpec{Nodes: []harness.NodeSpec{harness.Stacked("cp1"), harness.Stacked("cp2")}})
	first := f.Node("cp1")
	f.FillWithKubeadm("RSA-2048")
	f.Start()
	first.ControllerManager.Start()
	stock, err := harness.KubeconfigTLS(first.Path("admin.conf"))
	harness.Check(t, err)
	writer := f.StartWriter(first.Path("admin.conf"))

	harness.Output(t, f.server.CLI("cluster", "import", f.Name, first.Dir, f.Node("cp2").Dir))
	f.server.Register(f.Cluster)
	harness.Output(t, f.server.CLI("cluster", "import-nodes", f.Name, "--confirm"))
	for _, n := range f.Nodes {
		for _, ca := range kubeadm.CAs {
			harness.Check(t, os.Remove(n.Path(ca.KeyPath())))
		}
	}
	f.enrolAll("--reload")
	for _, n := range f.Nodes {
		wantAllRenewed(f, n)
		wantStarts(t, 1, n.Etcd, n.APIServer)
	}
	wantStarts(t, 2, first.ControllerManager)
	f.check()

	vault := startVault(t)
	f.startAgents()
	request := filepath.Join(t.TempDir(), "kubernetes.csr")
	f.cli("ca", "rotate", "kubernetes", "--external", "--key-type", "ecdsa-p256")
	f.cli("ca", "csr", "kubernetes", "--out", request)
	sign := harness.Command(t, "vault", "write", "-field=certificate", "root/root/sign-intermediate", "csr=@"+request, "use_csr_values=true", "format=pem_bundle", "ttl=43800h")
	sign.Env = append(sign.Env, "VAULT_ADDR="+vault.url, "VAULT_TOKEN=root")
	chain := harness.Output(t, sign)
	f.cli("ca", "complete", "kubernetes", harness.WriteFile(t, request+".crt", chain))
	f.cli("ca", "rotation", "status", "kubernetes", "--watch")
	writer.StopAndCheck()
	f.check()

	signed, err := pki.ParseCertificates([]byte(chain))
	harness.Check(t, err)
	sibling := vault.siblingAdministrator()
	for _, n := range f.Nodes {
		trusted, err := pki.ParseCertificates(harness.ReadFile(t, n.Path("pki/ca.crt")))
		harness.Check(t, err)
		if len(trusted) != 1 || !trusted[0].Equal(signed[0]) || pki.DescribeKey(trusted[0].PublicKey) != "ecdsa-p256" {
			t.Errorf("%s must trust Vault's P-256 intermediate alone, and trusts %d CAs", n.Name, len(trusted))
		}
		harness.Output(t, n.Kubectl("get", "namespaces"))
		wantUnauthorized(t, stock, n)
		wantUnauthorized(t, &tls.Config{
			RootCAs:              stock.RootCAs,
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &sibling, nil },
		}, n)
	}
}

// wantAllRenewed checks that the node runs with certificates of the service's, not with those that it was imported with.
func wantAllRenewed(f *fleet, n *harness.Node) {
	f.t.Helper()
	reported := f.reported(n)
	for _, leaf := range kubeadm.Leaves {
		if leaf.Profile == "super-admin" {
			continue
		}
		certificate, err := f.server.Client.GetCertificate(f.t.Context(), reported[leaf.Profile])
		if err != nil || certificate.Imported || certificate.State != openapi.CertificateStateCurrent {
			f.t.Errorf("%s on %s is not renewed: %+v, %v", leaf.Profile, n.Name, certificate, err)
		}
	}
}

// A vault has a root CA at the mount root.
type vault struct {
	t   *testing.T
	url string
}

func startVault(t *testing.T) vault {
	address := harness.FreeAddress(t)
	v := vault{t, "http://" + address}
	p := harness.NewProcess(t, "vault", "vault", "server", "-dev", "-dev-no-store-token", "-dev-root-token-id=root", "-dev-listen-address="+address)
	p.Ready = func() error {
		_, err := harness.Fetch(nil, "GET", v.url+"/v1/sys/mounts", "", "X-Vault-Token", "root")
		return err
	}
	p.Start()
	v.write("sys/mounts/root", map[string]any{"type": "pki", "config": map[string]string{"max_lease_ttl": "87600h"}})
	v.write("root/root/generate/internal", map[string]any{"common_name": "Example Root", "ttl": "87600h"})
	return v
}

func (v vault) write(path string, body map[string]any) map[string]any {
	v.t.Helper()
	request, err := json.Marshal(body)
	harness.Check(v.t, err)
	text, err := harness.Fetch(nil, "POST", v.url+"/v1/"+path, string(request), "X-Vault-Token", "root")
	harness.Check(v.t, err)
	var reply struct{ Data map[string]any }
	if text != "" {
		harness.Check(v.t, json.Unmarshal([]byte(text), &reply))
	}
	return reply.Data
}

// siblingAdministrator is a system:masters certificate from another intermediate of the same root, with its whole chain.
func (v vault) siblingAdministrator() tls.Certificate {
	v.write("sys/mounts/sibling", map[string]any{"type": "pki"})
	request := v.write("sibling/intermediate/generate/internal", map[string]any{"common_name": "Sibling", "key_type": "ec"})
	signed := v.write("root/root/sign-intermediate", map[string]any{"csr": request["csr"], "use_csr_values": true, "ttl": "43800h"})
	chain := fmt.Sprintf("%s\n%s\n", signed["certificate"], signed["issuing_ca"])
	v.write("sibling/intermediate/set-signed", map[string]any{"certificate": chain})
	v.write("sibling/roles/admin", map[string]any{"allow_any_name": true, "organization": "system:masters", "key_type": "ec"})
	leaf := v.write("sibling/issue/admin", map[string]any{"common_name": "admin", "ttl": "1h"})
	pair, err := tls.X509KeyPair(fmt.Appendf(nil, "%s\n%s", leaf["certificate"], chain), fmt.Append(nil, leaf["private_key"]))
	harness.Check(v.t, err)
	return pair
}

func wantUnauthorized(t *testing.T, client *tls.Config, n *harness.Node) {
	t.Helper()
	_, err := harness.Fetch(client, "GET", n.APIURL()+"/api", "")
	if status, ok := errors.AsType[*harness.StatusError](err); !ok || status.Status != http.StatusUnauthorized {
		t.Errorf("%s: want 401, got: %v", n.Name, err)
	}
}
