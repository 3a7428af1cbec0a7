//go:build e2e

package signing

import (
	"crypto/x509"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	zx509 "github.com/zmap/zcrypto/x509"
	"github.com/zmap/zlint/v3"
	"github.com/zmap/zlint/v3/lint"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

const nodeIP = "198.51.100.10"

func TestEveryRequestOfKubeadmIsSigned(t *testing.T) {
	s := harness.StartServer(t)
	for cluster, keys := range map[string]struct {
		ca     openapi.KeyType
		leaves string
	}{"rsa": {openapi.KeyTypeRSA2048, "RSA-2048"}, "ecdsa": {openapi.KeyTypeP256, "ECDSA-P256"}} {
		t.Run(cluster, func(t *testing.T) {
			_, err := s.Client.PutCluster(t.Context(), cluster, openapi.ClusterSpec{Endpoint: "k8s.example.com:6443", KeyType: keys.ca})
			harness.Check(t, err)
			_, err = s.Client.PutNode(t.Context(), cluster, "cp1", openapi.NodeSpec{Roles: harness.Stacked("cp1").Roles, IPs: []string{nodeIP}})
			harness.Check(t, err)
			token := s.EnrollToken(cluster, "cp1")

			dir := t.TempDir()
			config := harness.KubeadmConfig{Node: "cp1", Endpoint: "k8s.example.com:6443", Advertise: nodeIP, ExtraName: nodeIP, Algorithm: keys.leaves}
			harness.Output(t, harness.Kubeadm(t, dir, config, "certs", "generate-csr"))
			if made := harness.Run(t, "sh", "-c", `find "$0" -name '*.csr' | grep -c .`, dir); made != "12\n" || len(kubeadm.Leaves) != 12 {
				t.Fatalf("kubeadm made %s requests and %d are known, want 12", made, len(kubeadm.Leaves))
			}

			bundles := map[string]string{}
			for _, ca := range []string{kubeadm.KubernetesCA, kubeadm.EtcdCA, kubeadm.FrontProxyCA, "node"} {
				bundles[ca] = s.Download("/v1/clusters/" + cluster + "/cas/" + ca + "/bundle.pem")
				checkRFCLints(t, bundles[ca])
			}
			for _, leaf := range kubeadm.Leaves {
				request, file := filepath.Join(dir, leaf.RequestPath()), filepath.Join(dir, leaf.Path+".crt")
				harness.Output(t, s.Curl("/v1/clusters/"+cluster+"/sign/"+leaf.Profile, "--oauth2-bearer", token, "-d", "@"+request, "-o", file))
				checkGranted(t, request, file)
				checkRFCLints(t, file)
				for _, usage := range leaf.Usages {
					harness.Output(t, verify(t, bundles[leaf.CA], file, "-purpose", "ssl"+string(usage)))
				}
				for ca, bundle := range bundles {
					if ca != leaf.CA {
						harness.Refused(t, verify(t, bundle, file), "unable to get local issuer certificate")
					}
				}
			}
		})
	}
}

func TestAPIServerCertificateHasTheEndpointThoughTheRequestDoesNot(t *testing.T) {
	s := harness.StartServer(t)
	s.AddCluster(harness.ControlPlane("cp1"))
	dir := t.TempDir()
	request, file := filepath.Join(dir, "apiserver.csr"), filepath.Join(dir, "apiserver.crt")
	harness.Run(t, "openssl", "req", "-new", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=kube-apiserver",
		"-keyout", filepath.Join(dir, "apiserver.key"), "-out", request)
	harness.Output(t, s.Curl("/v1/clusters/prod/sign/apiserver?node=cp1", "--oauth2-bearer", s.Token, "--data-binary", "@"+request, "-o", file))

	bundle := s.Download("/v1/clusters/prod/cas/kubernetes/bundle.pem")
	for _, name := range []string{"k8s.example.com", "k8s", "kubernetes.default.svc", "cp1"} {
		harness.Output(t, verify(t, bundle, file, "-purpose", "sslserver", "-verify_hostname", name))
	}
	harness.Output(t, verify(t, bundle, file, "-verify_ip", "10.96.0.1"))
	harness.Refused(t, verify(t, bundle, file, "-verify_hostname", "other.example.com"), "hostname mismatch")
}

func verify(t *testing.T, bundle, file string, args ...string) *exec.Cmd {
	return harness.Command(t, "openssl", slices.Concat([]string{"verify", "-x509_strict", "-trusted", bundle}, args, []string{file})...)
}

// checkGranted looks for what kubeadm itself does not notice: another key, another subject or a missing name.
func checkGranted(t *testing.T, requestFile, file string) {
	t.Helper()
	der := harness.Run(t, "openssl", "req", "-in", requestFile, "-outform", "DER")
	request, err := x509.ParseCertificateRequest([]byte(der))
	harness.Check(t, err)
	certificate := harness.ReadCertificate(t, file)
	if !pki.SameKey(certificate.PublicKey, request.PublicKey) {
		t.Errorf("%s has another key than its request", file)
	}
	if certificate.Subject.CommonName != request.Subject.CommonName || !slices.Equal(certificate.Subject.Organization, request.Subject.Organization) {
		t.Errorf("%s has subject %s for a request with %s", file, certificate.Subject, request.Subject)
	}
	names := request.DNSNames
	for _, ip := range request.IPAddresses {
		names = append(names, ip.String())
	}
	for _, name := range names {
		if err := certificate.VerifyHostname(name); err != nil {
			t.Errorf("%s: %v", file, err)
		}
	}
}

// checkRFCLints leaves out the CA/Browser Forum's rules, which forbid a private cluster's names.
func checkRFCLints(t *testing.T, file string) {
	t.Helper()
	registry, err := lint.GlobalRegistry().Filter(lint.FilterOptions{
		IncludeSources: lint.SourceList{lint.RFC3279, lint.RFC5280, lint.RFC5480, lint.RFC5891, lint.RFC8813},
	})
	harness.Check(t, err)
	certificate, err := zx509.ParseCertificate(harness.ReadCertificate(t, file).Raw)
	harness.Check(t, err)
	passed := 0
	for name, result := range zlint.LintCertificateEx(certificate, registry).Results {
		if result.Status == lint.Pass {
			passed++
		} else if result.Status >= lint.Warn {
			t.Errorf("%s: %s: %s %s", file, name, result.Status, result.Details)
		}
	}
	if passed == 0 {
		t.Errorf("%s: no lint applied", file)
	}
}
