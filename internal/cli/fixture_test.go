package cli

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
)

// The commands of this file stand in for kubeadm and openssl, which test/e2e/check runs for real.

func put(ts *testscript.TestScript, path string, data []byte) {
	ts.Check(os.MkdirAll(filepath.Dir(ts.MkAbs(path)), 0o700))
	ts.Check(os.WriteFile(ts.MkAbs(path), data, 0o600))
}

func get[T any](ts *testscript.TestScript, path string, parse func([]byte) (T, error)) T {
	value, err := parse([]byte(ts.ReadFile(path)))
	ts.Check(err)
	return value
}

func putKey(ts *testscript.TestScript, path string) crypto.Signer {
	key := must(pki.GenerateKey(pki.KeyTypeP256))
	put(ts, path, must(pki.EncodePrivateKey(key)))
	return key
}

// issue signs with the pair of files at a path without extension. An absent certificate makes a root.
func issue(ts *testscript.TestScript, template *x509.Certificate, key crypto.PublicKey, issuer string) []byte {
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(1, 0, 0)
	parent := template
	if _, err := os.Stat(ts.MkAbs(issuer + ".crt")); err == nil {
		parent = get(ts, issuer+".crt", pki.ParseCertificates)[0]
	}
	return pki.EncodeCertificates(must(x509.CreateCertificate(rand.Reader, template, parent, key, get(ts, issuer+".key", pki.ParsePrivateKey))))
}

// outside-ca NAME makes a root. With a further ROOT, that root signs NAME.csr instead.
func outsideCA(ts *testscript.TestScript, args []string) {
	name := args[0]
	template := &x509.Certificate{Subject: pkix.Name{CommonName: filepath.Base(name)}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	if len(args) == 1 {
		put(ts, name+".crt", issue(ts, template, putKey(ts, name+".key").Public(), name))
	} else {
		put(ts, name+".crt", issue(ts, template, get(ts, name+".csr", pki.ParseCSR).PublicKey, args[1]))
	}
}

// generate-csr DIR NODE writes the requests of a node at 192.0.2.10.
func generateCSR(ts *testscript.TestScript, args []string) {
	dir, node := args[0]+"/", args[1]
	for _, leaf := range kubeadm.Leaves {
		var names []string
		if leaf.Profile == "apiserver" {
			names = []string{"10.96.0.1", "192.0.2.10", node, "k8s.example.com", "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"}
		} else if len(leaf.Usages) == 2 {
			names = []string{"192.0.2.10", node, "127.0.0.1"}
		}
		key := putKey(ts, dir+leaf.KeyPath())
		put(ts, dir+leaf.RequestPath(), must(newRequest(key, leaf.CommonNameFor(node), present(leaf.Organization), names)))
		if leaf.IsKubeconfig() {
			config := kubeadm.Kubeconfig{Server: "https://k8s.example.com:6443", User: leaf.CommonNameFor(node), Key: must(pki.EncodePrivateKey(key))}
			put(ts, dir+leaf.Path, must(config.Marshal()))
		}
	}
}

// stock-tree DIR NODE writes a tree that has CAs of its own.
func stockTree(ts *testscript.TestScript, args []string) {
	dir := args[0] + "/"
	generateCSR(ts, args)
	for _, ca := range kubeadm.CAs {
		outsideCA(ts, []string{dir + ca.Path})
	}
	put(ts, dir+kubeadm.ServiceAccountPublicKeys, pki.Encode("PUBLIC KEY", must(x509.MarshalPKIXPublicKey(putKey(ts, dir+kubeadm.ServiceAccountKey).Public()))))
	for _, r := range must(must(kubeadm.OpenFolder(ts.MkAbs(dir))).Requests()) {
		requested, ca := must(x509.ParseCertificateRequest(r.CSR.DER)), dir+kubeadm.CAByName(r.CA).Path
		content := issue(ts, &x509.Certificate{Subject: requested.Subject, DNSNames: requested.DNSNames, IPAddresses: requested.IPAddresses}, requested.PublicKey, ca)
		if r.Config != nil {
			r.Config.Certificate, r.Config.CA = content, []byte(ts.ReadFile(ca+".crt"))
			content = must(r.Config.Marshal())
		}
		put(ts, dir+r.CertificatePath(), content)
	}
}

// verify CERTIFICATE BUNDLE [NAME] demands a valid chain.
func verify(ts *testscript.TestScript, args []string) {
	_, err := get(ts, args[0], pki.ParseCertificates)[0].Verify(x509.VerifyOptions{
		Roots: get(ts, args[1], pki.ParsePool), DNSName: append(args, "")[2], KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
	})
	ts.Check(err)
}

// crlhas FILE SERIAL... demands a DER revocation list of exactly these serials.
func crlhas(ts *testscript.TestScript, args []string) {
	var serials []string
	for _, entry := range get(ts, args[0], x509.ParseRevocationList).RevokedCertificateEntries {
		serials = append(serials, pki.SerialOf(entry.SerialNumber).String())
	}
	if slices.Sort(serials); !slices.Equal(serials, slices.Sorted(slices.Values(args[1:]))) {
		ts.Fatalf("the CRL has %v", serials)
	}
}
