package server_test

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/server"
	"caserver/internal/servertest"
	"caserver/openapi"
)

func TestAnOperatorsCertificateIsServedAndReplacedWithoutARestart(t *testing.T) {
	t.Parallel()
	ctx, dir := t.Context(), t.TempDir()
	// Another service stands for the company's CA.
	company := servertest.Start(t)
	must(company.Admin.PutCluster(ctx, "web", openapi.ClusterSpec{Kind: openapi.ClusterKindGeneric}))
	must(company.Admin.PutCA(ctx, "web", "web", openapi.CASpec{}))
	must(company.Admin.PutNode(ctx, "web", "ca.example.com", openapi.NodeSpec{Roles: []string{"web"}}))
	must(company.Admin.PutProfile(ctx, "web", "https", openapi.ProfileSpec{CA: "web", Usages: []openapi.Usage{"server"}, Roles: []string{"web"}}))
	issue := func() (certificate, key []byte) {
		private := must(pki.GenerateKey(pki.KeyTypeP256))
		csr := string(must(pki.NewCSR(private, &x509.CertificateRequest{})))
		return []byte(must(company.Admin.Sign(ctx, "web", "https", openapi.SignRequest{CSR: csr, Node: "ca.example.com"})).Certificate), must(pki.EncodePrivateKey(private))
	}
	root := must(company.Admin.GetBundle(ctx, "web", "web"))
	first, firstKey := issue()
	second, secondKey := issue()
	files := server.HTTPS{
		CertFile: writeFile(filepath.Join(dir, "tls.crt"), first), KeyFile: writeFile(filepath.Join(dir, "tls.key"), secondKey),
		TrustFile: writeFile(filepath.Join(dir, "ca.crt"), must(os.ReadFile(company.TrustFile()))),
	}
	storage := newStorage(t)
	must(server.Init(ctx, storage))
	_, err := start(t, storage, files)
	wantError(t, err, "is not the key")
	writeFile(files.KeyFile, firstKey)
	_, err = start(t, storage, files)
	wantError(t, err, "no CA in --tls-trust-file")
	writeFile(files.TrustFile, root)

	s := must(start(t, storage, files))
	port, named := strings.CutPrefix(s.URL, "https://ca.example.com:")
	if !named {
		t.Fatalf("the URL is %s, which the certificate does not cover", s.URL)
	}
	presents := func(certificate []byte) bool {
		conn := must(tls.Dial("tcp", "127.0.0.1:"+port, &tls.Config{ServerName: "ca.example.com", RootCAs: must(pki.ParsePool(root))}))
		defer conn.Close()
		return bytes.Equal(pki.EncodeChain(conn.ConnectionState().PeerCertificates), certificate)
	}
	if !presents(first) || !bytes.Equal(must(os.ReadFile(filepath.Join(storage.DataDir, server.TrustFile))), root) {
		t.Error("the certificate or trust.pem is not the operator's")
	}
	writeFile(files.CertFile, second)
	if !presents(first) {
		t.Error("a certificate is presented before its key is there")
	}
	writeFile(files.KeyFile, secondKey)
	eventually(t, "the new certificate", func() bool { return presents(second) })
}

func TestEveryReplicaReplacesItsRevokedCertificateAndKey(t *testing.T) {
	t.Parallel()
	first := servertest.Start(t)
	replicas := []*servertest.Service{first, first.Replica()}
	presented := func(r *servertest.Service) *x509.Certificate {
		conn := must(tls.Dial("tcp", strings.TrimPrefix(r.URL, "https://"), &tls.Config{RootCAs: r.Trust()}))
		defer conn.Close()
		return conn.ConnectionState().PeerCertificates[0]
	}
	serial := func(c *x509.Certificate) string { return pki.SerialOf(c.SerialNumber).String() }
	for _, request := range []openapi.RevokeRequest{{}, {Reason: "keyCompromise"}} {
		for _, r := range replicas {
			old, began := presented(r), time.Now()
			must(first.Admin.RevokeCertificate(t.Context(), serial(old), request))
			eventually(t, "a new certificate", func() bool { return !presented(r).Equal(old) })
			if took := time.Since(began); took > 10*time.Second {
				t.Errorf("the revoked certificate was presented for %v", took)
			}
			if pki.SameKey(presented(r).PublicKey, old.PublicKey) {
				t.Error("the new certificate has the old key")
			}
		}
	}
	issued := must(first.Admin.ListCertificates(t.Context(), openapi.ListCertificatesParams{Cluster: ca.SystemCluster})).Items
	if len(issued) != 6 {
		t.Errorf("two starts and four revocations led to %d certificates", len(issued))
	}
}
