package kubesigner

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"maps"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"caserver/internal/pki"
)

type authority struct {
	*x509.Certificate
	key crypto.Signer
}

// newAuthority makes a CA named "kubernetes", as every cluster's is. A nil key is a new one, and a nil parent is itself.
func newAuthority(key crypto.Signer, parent *authority) *authority {
	if key == nil {
		key = must(pki.GenerateKey(pki.KeyTypeP256))
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "kubernetes"}, IsCA: true, BasicConstraintsValid: true, NotAfter: time.Now().Add(time.Hour)}
	if parent == nil {
		parent = &authority{template, key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, parent.Certificate, key.Public(), parent.key))
	return &authority{must(x509.ParseCertificate(der)), key}
}

func TestAnotherClustersKubeconfigIsTold(t *testing.T) {
	root := newAuthority(nil, nil)
	ca, next := newAuthority(nil, root), newAuthority(nil, nil)
	bundle := []*x509.Certificate{next.Certificate, ca.Certificate}
	for name, test := range map[string]struct {
		trusted *authority
		want    bool
	}{
		"one generation":      {ca, true},
		"before its renewal":  {newAuthority(ca.key, nil), true},
		"the root above it":   {root, true},
		"a CA with its name":  {newAuthority(nil, nil), false},
		"a sibling of the CA": {newAuthority(nil, root), false},
	} {
		if got := related(bundle, []*x509.Certificate{test.trusted.Certificate}); got != test.want {
			t.Errorf("%s: related is %v", name, got)
		}
	}
}

func clusterInfoWith(ca string) *core.ConfigMap {
	return &core.ConfigMap{Data: map[string]string{
		"jws-kubeconfig-abcdef": "signature",
		"note":                  "kept",
		"kubeconfig": "apiVersion: v1\nkind: Config\nclusters:\n- name: \"\"\n  cluster:\n    server: https://k8s.example.com:6443\n" +
			"    certificate-authority-data: " + base64.StdEncoding.EncodeToString([]byte(ca)) + "\n",
	}}
}

func TestNewBundleReplacesTheCAAndItsSignatures(t *testing.T) {
	info := clusterInfoWith("old")
	if !must(setBundle(info, []byte("new and old"))) {
		t.Fatal("nothing changed")
	}
	cluster := must(clientcmd.Load([]byte(info.Data["kubeconfig"]))).Clusters[""]
	if string(cluster.CertificateAuthorityData) != "new and old" || cluster.Server != "https://k8s.example.com:6443" {
		t.Errorf("cluster is %+v", cluster)
	}
	if _, stale := info.Data["jws-kubeconfig-abcdef"]; stale || info.Data["note"] != "kept" {
		t.Errorf("data is %v", info.Data)
	}
}

func TestSameBundleKeepsTheSignatures(t *testing.T) {
	info := clusterInfoWith("old")
	if must(setBundle(info, []byte("old"))) || !maps.Equal(info.Data, clusterInfoWith("old").Data) {
		t.Errorf("changed to %v", info.Data)
	}
}

func TestDamagedClusterInfoIsLeftAlone(t *testing.T) {
	for _, data := range []map[string]string{nil, {"kubeconfig": "{"}, {"kubeconfig": "apiVersion: v1\nkind: Config\n"}} {
		if changed, err := setBundle(&core.ConfigMap{Data: data}, []byte("new")); changed || err == nil {
			t.Errorf("%v: changed %v, error %v", data, changed, err)
		}
	}
}
