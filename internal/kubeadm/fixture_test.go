package kubeadm

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

const (
	day  = 24 * time.Hour
	year = 365 * day
)

var now = time.Date(2030, time.March, 1, 0, 0, 0, 0, time.UTC)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newKey() crypto.Signer { return must(pki.GenerateKey(pki.KeyTypeP256)) }

func keyText(key crypto.Signer) []byte { return must(pki.EncodePrivateKey(key)) }

func publicText(keys ...crypto.Signer) (text []byte) {
	for _, key := range keys {
		text = append(text, pki.Encode("PUBLIC KEY", must(x509.MarshalPKIXPublicKey(key.Public())))...)
	}
	return text
}

type authority struct {
	*x509.Certificate
	key crypto.Signer
}

func newAuthority(name string, end time.Time) authority {
	ca := authority{key: newKey(), Certificate: &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotBefore: now.Add(-year), NotAfter: end,
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}}
	ca.Certificate = ca.sign(ca.Certificate, ca.key)
	return ca
}

func (ca authority) sign(template *x509.Certificate, key crypto.Signer) *x509.Certificate {
	return must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, ca.Certificate, key.Public(), ca.key))))
}

// A testCluster makes trees as kubeadm does, for the endpoint k8s.example.com.
type testCluster struct {
	t              testing.TB
	dir            string
	cas            map[string]authority
	serviceAccount crypto.Signer
}

func newTestCluster(t testing.TB) *testCluster {
	c := &testCluster{t: t, dir: t.TempDir(), cas: map[string]authority{}, serviceAccount: newKey()}
	for _, ca := range CAs {
		c.cas[ca.Name] = newAuthority(ca.Name, now.Add(9*year))
	}
	return c
}

type testNode struct {
	*testCluster
	name, ip string
}

func (c *testCluster) stacked(name, ip string) *testNode {
	return c.node(name, ip, openapi.ControlPlane, openapi.Etcd)
}

func (c *testCluster) node(name, ip string, roles ...string) *testNode {
	n := &testNode{c, name, ip}
	for _, leaf := range Leaves {
		if slices.ContainsFunc(leaf.Roles, func(role string) bool { return slices.Contains(roles, role) }) {
			n.issue(leaf.Profile, func(*draft) {})
			n.trust(leaf.CA, c.cas[leaf.CA])
			if roles[0] != openapi.Worker {
				n.write(CAByName(leaf.CA).KeyPath(), keyText(c.cas[leaf.CA].key))
			}
		}
	}
	if slices.Contains(roles, openapi.ControlPlane) {
		n.write(ServiceAccountKey, keyText(c.serviceAccount))
		n.write(ServiceAccountPublicKeys, publicText(c.serviceAccount))
	}
	return n
}

func (n *testNode) path(path string) string { return filepath.Join(n.dir, n.name, path) }

func (n *testNode) read(path string) []byte { return must(os.ReadFile(n.path(path))) }

func (n *testNode) check(err error) {
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *testNode) write(path string, data []byte) {
	n.check(os.MkdirAll(filepath.Dir(n.path(path)), 0o700))
	n.check(os.WriteFile(n.path(path), data, 0o600))
}

func (n *testNode) remove(paths ...string) {
	for _, path := range paths {
		n.check(os.RemoveAll(n.path(path)))
	}
}

func (n *testNode) trust(name string, cas ...authority) {
	var bundle []byte
	for _, ca := range cas {
		bundle = append(bundle, pki.EncodeCertificates(ca.Raw)...)
	}
	n.write(CAByName(name).CertificatePath(), bundle)
}

func (n *testNode) manifest(program string, flags ...string) {
	n.write(manifestPath(program), fmt.Appendf(nil, "kind: Pod\nspec:\n  containers:\n  - command:\n    - %s\n    - %s\n", program, strings.Join(flags, "\n    - ")))
}

// A draft is a leaf that a test may change before it is signed and written.
type draft struct {
	x509.Certificate
	hosts  []string
	issuer authority
	key    crypto.Signer
	chain  []byte
	config Kubeconfig
}

func without(host string) func(*draft) {
	return func(d *draft) { d.hosts = slices.DeleteFunc(d.hosts, func(h string) bool { return h == host }) }
}

func with(hosts ...string) func(*draft) {
	return func(d *draft) { d.hosts = append(d.hosts, hosts...) }
}

func (n *testNode) issue(profile string, change func(*draft)) *x509.Certificate {
	leaf := Leaves[slices.IndexFunc(Leaves, func(l Leaf) bool { return l.Profile == profile })]
	d := &draft{issuer: n.cas[leaf.CA], key: newKey()}
	d.Subject = pkix.Name{CommonName: leaf.CommonNameFor(n.name), Organization: appendNew(nil, leaf.Organization)}
	d.NotBefore, d.NotAfter = now.Add(-day), now.Add(year)
	d.config = Kubeconfig{Server: "https://k8s.example.com:6443", User: d.Subject.CommonName, CA: pki.EncodeCertificates(n.cas[KubernetesCA].Raw)}
	for _, usage := range leaf.Usages {
		d.ExtKeyUsage = append(d.ExtKeyUsage, pki.ExtendedUsage[pki.Usage(usage)])
	}
	switch profile {
	case "apiserver":
		d.hosts = append([]string{"10.96.0.1", n.ip, n.name, "k8s.example.com", "kubernetes.default.svc.cluster.local"}, serviceNames...)
	case "etcd-server", "etcd-peer":
		d.hosts = []string{n.ip, n.name, "localhost", "127.0.0.1", "::1"}
	case "controller-manager", "scheduler":
		d.config.Server = "https://" + net.JoinHostPort(n.ip, "6443")
	}
	change(d)
	for _, host := range d.hosts {
		if ip := net.ParseIP(host); ip != nil {
			d.IPAddresses = append(d.IPAddresses, ip)
		} else {
			d.DNSNames = append(d.DNSNames, host)
		}
	}
	certificate := d.issuer.sign(&d.Certificate, d.key)
	text := append(pki.EncodeCertificates(certificate.Raw), d.chain...)
	if leaf.IsKubeconfig() {
		d.config.Certificate, d.config.Key = text, keyText(d.key)
		n.write(leaf.Path, must(d.config.Marshal()))
	} else {
		n.write(leaf.CertificatePath(), text)
		n.write(leaf.KeyPath(), keyText(d.key))
	}
	return certificate
}

func (n *testNode) editKubeconfig(path string, change func(*Kubeconfig)) {
	config := must(ParseKubeconfig(n.read(path)))
	change(config)
	n.write(path, must(config.Marshal()))
}

// rotateKubelet moves the kubelet's certificate and key to one file, as a kubelet does.
func (n *testNode) rotateKubelet(file, named string) {
	n.editKubeconfig("kubelet.conf", func(k *Kubeconfig) {
		n.write(file, append(k.Certificate, k.Key...))
		k.User, k.Certificate, k.Key, k.CertificateFile, k.KeyFile = "default-auth", nil, nil, named, named
	})
}

func trees(nodes ...*testNode) (trees []*Tree) {
	for _, n := range nodes {
		trees = append(trees, must(ReadTree(n.path(""))))
	}
	return trees
}
