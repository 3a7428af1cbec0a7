package kubeadm

import (
	"bytes"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"fmt"
	"math/big"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

// expect demands exactly these findings, each as "LEVEL CODE PATH" and, after a colon, part of its detail.
func expect(t *testing.T, c *testCluster, findings []Finding, wanted ...string) {
	t.Helper()
	var got []string
	for _, f := range findings {
		level := map[bool]string{true: "fault", false: "warning"}[f.Fault]
		got = append(got, strings.ReplaceAll(fmt.Sprintf("%s %s %s: %s", level, f.Code, f.Path, f.Detail), c.dir+"/", ""))
	}
	same := len(got) == len(wanted)
	for i := 0; same && i < len(got); i++ {
		head, detail, _ := strings.Cut(wanted[i], ": ")
		rest, found := strings.CutPrefix(got[i], head+": ")
		same = found && strings.Contains(rest, detail)
	}
	if !same {
		t.Errorf("got:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(wanted, "\n"))
	}
}

func reissue(profile string, change func(*draft)) func(*testNode) {
	return func(n *testNode) { n.issue(profile, change) }
}

func overwrite(path string, data []byte) func(*testNode) {
	return func(n *testNode) { n.write(path, data) }
}

func removed(paths ...string) func(*testNode) { return func(n *testNode) { n.remove(paths...) } }

func only(usage x509.ExtKeyUsage) func(*draft) {
	return func(d *draft) { d.ExtKeyUsage = []x509.ExtKeyUsage{usage} }
}

func revocationList(n *testNode, certificate *x509.Certificate) []byte {
	ca := n.cas[EtcdCA]
	return must(x509.CreateRevocationList(rand.Reader, &x509.RevocationList{
		Number: big.NewInt(1), RevokedCertificateEntries: []x509.RevocationListEntry{{SerialNumber: certificate.SerialNumber, RevocationTime: now}},
	}, ca.Certificate, ca.key))
}

func TestCheckNamesEachFaultOfOneTree(t *testing.T) {
	stranger := newAuthority("kubernetes", now.Add(9*year))
	for name, test := range map[string]struct {
		plant func(*testNode)
		want  string
	}{
		"endpoint missing":        {reissue("apiserver", without("k8s.example.com")), "fault name_missing cp1/pki/apiserver.crt: k8s.example.com, which admin.conf dials"},
		"local address missing":   {reissue("apiserver", without("192.0.2.10")), "fault name_missing cp1/pki/apiserver.crt: 192.0.2.10, which controller-manager.conf dials"},
		"service name missing":    {reissue("apiserver", without("kubernetes.default.svc")), "fault name_missing cp1/pki/apiserver.crt: kubernetes.default.svc, which pods dial"},
		"service address missing": {reissue("apiserver", without("10.96.0.1")), "fault name_missing cp1/pki/apiserver.crt: Service range"},
		"service address unknown": {reissue("apiserver", func(d *draft) { d.hosts[0] = "172.20.0.1" }), "warning unchecked cp1/pki/apiserver.crt: no manifest"},
		"other service range": {func(n *testNode) {
			n.manifest("kube-apiserver", "--service-cluster-ip-range=172.20.0.0/16,fd00::/108")
		}, "fault name_missing cp1/pki/apiserver.crt: 172.20.0.1, which pods dial"},
		"other domain": {func(n *testNode) {
			n.manifest("kube-apiserver", "--service-account-issuer", "https://kubernetes.default.svc.corp.test")
		}, "fault name_missing cp1/pki/apiserver.crt: kubernetes.default.svc.corp.test"},
		"etcd without loopback": {reissue("etcd-server", without("127.0.0.1")), "fault name_missing cp1/pki/etcd/server.crt: 127.0.0.1, which the API server dials"},
		"peer without address":  {reissue("etcd-peer", without("192.0.2.10")), "fault name_missing cp1/pki/etcd/peer.crt: 192.0.2.10"},
		"peer moved": {func(n *testNode) {
			n.manifest("etcd", "--initial-advertise-peer-urls=https://[2001:DB8::7]:2380")
		}, "fault name_missing cp1/pki/etcd/peer.crt: 2001:db8::7, which other members dial"},

		"server as client only": {reissue("apiserver", only(x509.ExtKeyUsageClientAuth)), "fault wrong_usage cp1/pki/apiserver.crt: serverAuth"},
		"etcd as server only":   {reissue("etcd-server", only(x509.ExtKeyUsageServerAuth)), "fault wrong_usage cp1/pki/etcd/server.crt: clientAuth"},
		"leaf is a CA":          {reissue("admin", func(d *draft) { d.IsCA, d.BasicConstraintsValid = true, true }), "fault wrong_usage cp1/admin.conf: a CA's"},
		"kubelet without group": {reissue("kubelet", func(d *draft) { d.Subject.Organization = nil }), "fault wrong_subject cp1/kubelet.conf: system:nodes"},
		"admin without group":   {reissue("admin", func(d *draft) { d.Subject.Organization = nil }), "fault wrong_subject cp1/admin.conf: kubeadm:cluster-admins"},
		"scheduler misnamed":    {reissue("scheduler", func(d *draft) { d.Subject.CommonName = "scheduler" }), "fault wrong_subject cp1/scheduler.conf: system:kube-scheduler"},
		"proxy not allowed": {func(n *testNode) {
			n.manifest("kube-apiserver", "--requestheader-allowed-names=aggregator")
		}, "fault wrong_subject cp1/pki/front-proxy-client.crt: aggregator"},

		"sibling CA": {func(n *testNode) {
			n.issue("etcd-client", func(d *draft) { d.issuer = n.cas[KubernetesCA] })
		}, "fault wrong_ca cp1/pki/apiserver-etcd-client.crt: must be signed by pki/etcd/ca.crt, and is signed by pki/ca.crt"},
		"CA of the same name":        {reissue("scheduler", func(d *draft) { d.issuer = stranger }), "fault wrong_ca cp1/scheduler.conf: unknown CA"},
		"kubeconfig trusts other CA": {reissue("admin", func(d *draft) { d.config.CA = pki.EncodeCertificates(stranger.Raw) }), "fault wrong_ca cp1/admin.conf: does not verify pki/apiserver.crt"},
		"signer second in the bundle": {func(n *testNode) {
			n.remove("pki/front-proxy-ca.key")
			n.trust(FrontProxyCA, stranger, n.cas[FrontProxyCA])
		}, "fault ca_order cp1/pki/front-proxy-ca.crt"},
		"one CA for two purposes": {func(n *testNode) { n.trust(EtcdCA, n.cas[EtcdCA], n.cas[KubernetesCA]) }, "warning key_shared cp1/pki/etcd/ca.crt"},

		"leaf key":       {overwrite("pki/apiserver.key", keyText(newKey())), "fault key_mismatch cp1/pki/apiserver.key"},
		"CA key":         {overwrite("pki/etcd/ca.key", keyText(newKey())), "fault key_mismatch cp1/pki/etcd/ca.key"},
		"sa key":         {overwrite("pki/sa.key", keyText(newKey())), "fault key_mismatch cp1/pki/sa.pub"},
		"kubeconfig key": {func(n *testNode) { n.editKubeconfig("admin.conf", func(k *Kubeconfig) { k.Key = keyText(newKey()) }) }, "fault key_mismatch cp1/admin.conf"},
		"weak key":       {reissue("apiserver", func(d *draft) { d.key = must(rsa.GenerateKey(rand.Reader, 1024)) }), "fault key_weak cp1/pki/apiserver.crt: rsa-1024"},
		"readable key":   {func(n *testNode) { n.check(os.Chmod(n.path("pki/sa.key"), 0o644)) }, "warning key_exposed cp1/pki/sa.key: 0644"},

		"expired":       {reissue("etcd-peer", func(d *draft) { d.NotAfter = now.Add(-time.Second) }), "fault expired cp1/pki/etcd/peer.crt: 2030-02-28T23:59:59Z"},
		"not yet valid": {reissue("kubelet", func(d *draft) { d.NotBefore = now.Add(day) }), "fault not_yet_valid cp1/kubelet.conf"},
		"due":           {reissue("kubelet", func(d *draft) { d.NotBefore, d.NotAfter = now.Add(-year), now.Add(day) }), "warning expiring cp1/kubelet.conf"},
		"expired CA": {func(n *testNode) {
			ca := n.cas[EtcdCA]
			ca.NotAfter = now.Add(-day)
			n.trust(EtcdCA, authority{Certificate: ca.sign(ca.Certificate, ca.key)})
		}, "fault expired cp1/pki/etcd/ca.crt: the CA expired"},

		"no key":         {removed("pki/etcd/peer.key"), "fault missing cp1/pki/etcd/peer.key"},
		"no pair":        {removed("pki/apiserver.crt", "pki/apiserver.key"), "fault missing cp1/pki/apiserver.crt"},
		"no CA":          {removed("pki/etcd/ca.crt"), "fault missing cp1/pki/etcd/ca.crt"},
		"no sa.pub":      {removed("pki/sa.pub"), "fault missing cp1/pki/sa.pub"},
		"no kubeconfig":  {removed("scheduler.conf"), "fault missing cp1/scheduler.conf"},
		"empty file":     {overwrite("pki/apiserver.crt", nil), "fault unreadable cp1/pki/apiserver.crt: empty"},
		"error as file":  {overwrite("pki/apiserver.crt", []byte(`{"status":403}`)), "fault unreadable cp1/pki/apiserver.crt: not PEM"},
		"huge file":      {overwrite("pki/ca.crt", make([]byte, maxFileBytes+1)), "fault unreadable cp1/pki/ca.crt: larger than 1 MiB"},
		"broken YAML":    {overwrite("scheduler.conf", []byte("users: [")), "fault unreadable cp1/scheduler.conf: damaged near line 1"},
		"pipe as a file": {func(n *testNode) { n.remove("pki/sa.pub"); n.check(syscall.Mkfifo(n.path("pki/sa.pub"), 0o600)) }, "fault unreadable cp1/pki/sa.pub: not a regular file"},
		"kubelet's file elsewhere": {func(n *testNode) {
			n.rotateKubelet("unused.pem", "/var/lib/kubelet/pki/kubelet-client-current.pem")
		}, "warning unchecked cp1/kubelet.conf: outside this copy"},

		"revoked": {func(n *testNode) {
			n.write(EtcdRevocationList, revocationList(n, n.issue("etcd-client", with())))
		}, "fault revoked cp1/pki/apiserver-etcd-client.crt"},
		"list as PEM": {func(n *testNode) {
			n.write("pki/etcd/list", pki.Encode("X509 CRL", revocationList(n, stranger.Certificate)))
			n.manifest("etcd", "--client-crl-file=/etc/kubernetes/pki/etcd/list")
		}, "fault unreadable cp1/pki/etcd/list: DER"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newTestCluster(t).stacked("cp1", "192.0.2.10")
			test.plant(n)
			expect(t, n.testCluster, Check(trees(n), CheckOptions{Now: now}), test.want)
		})
	}
}

func TestCheckPassesWhatWorks(t *testing.T) {
	for name, change := range map[string]func(*testNode){
		"stock":              removed(),
		"external CA":        removed("pki/ca.key", "pki/etcd/ca.key", "pki/front-proxy-ca.key"),
		"joined node":        removed("super-admin.conf"),
		"lapsed super-admin": reissue("super-admin", func(d *draft) { d.NotAfter = now.Add(-time.Second) }),
		"older admin":        reissue("admin", func(d *draft) { d.Subject.Organization = []string{"system:masters"} }),
		"wildcard":           reissue("apiserver", func(d *draft) { d.hosts[3] = "*.example.com" }),
		"no usages":          reissue("etcd-peer", func(d *draft) { d.ExtKeyUsage = nil }),
		"server name":        reissue("admin", func(d *draft) { d.config.Server, d.config.ServerName = "https://localhost:7443", "Kubernetes" }),
		"kubelet's own file": func(n *testNode) { n.rotateKubelet("kubelet.pem", StandardDir+"/kubelet.pem") },
		"saved on Windows": func(n *testNode) {
			for _, path := range []string{"pki/ca.crt", "pki/apiserver.key", "pki/sa.pub", "admin.conf"} {
				n.write(path, append([]byte("\ufeff"), bytes.ReplaceAll(n.read(path), []byte("\n"), []byte("\r\n"))...))
			}
		},
		"cross-signed leaf": func(n *testNode) {
			next := newAuthority("kubernetes 2", now.Add(9*year))
			cross := n.cas[KubernetesCA].sign(next.Certificate, next.key)
			n.issue("apiserver", func(d *draft) { d.issuer, d.chain = next, pki.EncodeCertificates(cross.Raw) })
			n.trust(KubernetesCA, n.cas[KubernetesCA], next)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newTestCluster(t).stacked("cp1", "192.0.2.10")
			change(n)
			expect(t, n.testCluster, Check(trees(n), CheckOptions{Now: now}))
		})
	}
}

func TestCheckComparesTrees(t *testing.T) {
	other := newKey()
	for name, test := range map[string]struct {
		plant func(cp1, cp2, worker *testNode)
		want  []string
	}{
		"one cluster": {func(_, _, _ *testNode) {}, nil},
		"service-account keys": {func(_, cp2, _ *testNode) {
			cp2.write(ServiceAccountKey, keyText(other))
			cp2.write(ServiceAccountPublicKeys, publicText(other))
		}, []string{"fault service_account_keys_differ cp1/pki/sa.key: cp2/pki/sa.pub", "fault service_account_keys_differ cp2/pki/sa.key: cp1/pki/sa.pub"}},
		"service-account rotation": {func(cp1, cp2, _ *testNode) {
			cp2.write(ServiceAccountKey, keyText(other))
			cp1.write(ServiceAccountPublicKeys, publicText(other, cp1.serviceAccount))
			cp2.write(ServiceAccountPublicKeys, cp1.read(ServiceAccountPublicKeys))
		}, []string{"warning service_account_keys_differ cp1/pki/sa.key", "warning service_account_keys_differ cp2/pki/sa.key"}},
		"shared client key": {func(cp1, cp2, _ *testNode) {
			cp1.issue("etcd-client", func(d *draft) { d.key = other })
			cp2.issue("etcd-client", func(d *draft) { d.key = other })
		}, []string{"fault key_shared cp2/pki/apiserver-etcd-client.key: cp1/pki/apiserver-etcd-client.key"}},
		"a CA of its own": {func(_, cp2, _ *testNode) {
			own := newAuthority("front-proxy", now.Add(9*year))
			cp2.remove("pki/front-proxy-ca.key")
			cp2.trust(FrontProxyCA, own)
			cp2.issue("front-proxy-client", func(d *draft) { d.issuer = own })
		}, []string{"fault wrong_ca cp2/pki/front-proxy-ca.crt: cp1/pki/front-proxy-client.crt", "fault wrong_ca cp1/pki/front-proxy-ca.crt: cp2/pki/front-proxy-client.crt"}},
		"worker dials another name": {func(cp1, _, worker *testNode) {
			worker.issue("kubelet", func(d *draft) { d.config.Server = "https://lb.example.com" })
			cp1.issue("apiserver", with("lb.example.com"))
		}, []string{"fault name_missing cp2/pki/apiserver.crt: lb.example.com, which w1/kubelet.conf dials"}},
		"worker dials one node": {func(_, _, worker *testNode) {
			worker.issue("kubelet", func(d *draft) { d.config.Server = "https://192.0.2.10:6443" })
		}, nil},
		"API server dials a member by name": {func(cp1, cp2, _ *testNode) {
			cp1.manifest("kube-apiserver", "--etcd-servers=https://cp1:2379,https://cp2:2379")
			cp2.issue("etcd-server", without("cp2"))
		}, []string{"fault name_missing cp2/pki/etcd/server.crt: cp2, which cp1/manifests/kube-apiserver.yaml dials"}},
	} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			cp1, cp2, worker := c.stacked("cp1", "192.0.2.10"), c.stacked("cp2", "192.0.2.11"), c.node("w1", "192.0.2.20", openapi.Worker)
			test.plant(cp1, cp2, worker)
			expect(t, c, Check(trees(cp1, cp2, worker, c.node("e1", "192.0.2.30", openapi.Etcd)), CheckOptions{Now: now}), test.want...)
		})
	}
}

func TestCheckTakesNamesAndAHorizon(t *testing.T) {
	n := newTestCluster(t).stacked("cp1", "192.0.2.10")
	n.issue("scheduler", func(d *draft) { d.NotAfter = now.Add(20 * day) })
	expect(t, n.testCluster, Check(trees(n), CheckOptions{Now: now, Within: 30 * day, Names: []string{"K8S.example.com.", "https://api.example.com:6443"}}),
		"fault name_missing cp1/pki/apiserver.crt: api.example.com", "fault expiring cp1/scheduler.conf")
}

func TestPKIFolderStandsForItsTree(t *testing.T) {
	n := newTestCluster(t).stacked("cp1", "192.0.2.10")
	if got := must(ReadTree(n.path("pki"))).Certificates(); got != len(Leaves) {
		t.Errorf("read %d certificates through the pki folder, want the kubeconfigs beside it too", got)
	}
	alone := filepath.Join(n.dir, "copy")
	n.check(os.Rename(n.path("pki"), alone))
	expect(t, n.testCluster, Check([]*Tree{must(ReadTree(alone))}, CheckOptions{Now: now}), "warning unchecked copy")
	if _, err := ReadTree(t.TempDir()); err == nil || !strings.Contains(err.Error(), "none of kubeadm's files") {
		t.Errorf("an empty folder gave %v", err)
	}
}

func BenchmarkCheck(b *testing.B) {
	for _, workers := range []int{0, 100, 5000} {
		b.Run(fmt.Sprint(workers, " workers"), func(b *testing.B) {
			c := newTestCluster(b)
			nodes := []*testNode{c.stacked("cp1", "192.0.2.10"), c.stacked("cp2", "192.0.2.11"), c.stacked("cp3", "192.0.2.12")}
			for i := range workers {
				nodes = append(nodes, c.node(fmt.Sprint("w", i), "", openapi.Worker))
			}
			for b.Loop() {
				findings := Check(trees(nodes...), CheckOptions{Now: now})
				if len(findings) > 0 {
					b.Fatal(findings[0])
				}
			}
		})
	}
}
