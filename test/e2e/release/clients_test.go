//go:build e2e

package release

import (
	"bytes"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"caserver/test/e2e/harness"
)

const runAgent = "agent --dir cp1 --once --timeout 30s"

// enrol registers a control-plane node, whose agent then fills the folder cp1.
func (s *site) enrol() {
	s.t.Helper()
	s.as(s.admin(`
		cluster create prod --endpoint k8s.example.com:6443
		node create cp1.example.com -c prod --role control-plane,etcd --ip 192.0.2.10
		token create enroll -c prod --node cp1.example.com`), runAgent)
}

// rerunAgent has no token, address or trust but what the folder holds.
func (s *site) rerunAgent() {
	s.t.Helper()
	cmd := harness.Command(s.t, s.cli, strings.Fields(runAgent)...)
	cmd.Dir = s.work
	harness.Output(s.t, cmd)
}

// kubeadmFiles reads the folder cp1, without the agent's own files.
func (s *site) kubeadmFiles() map[string][]byte {
	files := map[string][]byte{}
	harness.Check(s.t, fs.WalkDir(os.DirFS(s.work), "cp1", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !strings.HasPrefix(name, "cp1/caserver/") {
			files[name], err = os.ReadFile(s.path(name))
		}
		return err
	}))
	return files
}

// rotate replaces a CA, running the agent in each phase. No step is forced, so each needs the agent's report.
func (s *site) rotate(ca, leaf, trust string) {
	s.t.Helper()
	before := harness.ReadCertificate(s.t, s.path(leaf))
	s.admin("ca rotate -c prod --manual --detach " + ca)
	for _, phase := range []string{"staged", "active"} {
		s.rerunAgent()
		s.admin("ca rotation advance -c prod --from " + phase + " " + ca)
	}
	s.rerunAgent()
	s.awaitDone("prod", ca)
	if bytes.Equal(harness.ReadCertificate(s.t, s.path(leaf)).AuthorityKeyId, before.AuthorityKeyId) {
		s.t.Errorf("%s is still signed by the old key", leaf)
	}
	s.verify(leaf, trust)
	s.admin("check cp1")
}

func TestTheAgentTakesOverTheReleasesFolder(t *testing.T) {
	t.Parallel()
	released, current := programs(t)
	s := newSite(t, released, released)
	s.enrol()
	files, serials := s.kubeadmFiles(), s.list("/v1/certificates?cluster=prod", "serial")
	if files["cp1/pki/apiserver.crt"] == nil || files["cp1/admin.conf"] == nil {
		t.Fatal("the release's agent wrote no control plane")
	}
	s.stop()

	s.cli = current
	s.serve(current)
	s.rerunAgent()
	after := s.kubeadmFiles()
	for name, content := range files {
		if !bytes.Equal(after[name], content) {
			t.Errorf("%s was replaced or removed", name)
		}
	}
	if now := s.list("/v1/certificates?cluster=prod", "serial"); !slices.Equal(now, serials) {
		t.Errorf("the certificates were %v and are %v", serials, now)
	}
	s.admin("check cp1")
	s.rotate("etcd", "cp1/pki/etcd/server.crt", "cp1/pki/etcd/ca.crt")
}

func TestTheReleasesAgentFollowsRotationsOfThisService(t *testing.T) {
	t.Parallel()
	released, current := programs(t)
	s := newSite(t, current, released)
	s.enrol()
	s.admin("check cp1")
	s.rotate("etcd", "cp1/pki/etcd/server.crt", "cp1/pki/etcd/ca.crt")
	s.rotate("kubernetes", "cp1/pki/apiserver.crt", "cp1/pki/ca.crt")
	harness.Run(t, current, "check", s.path("cp1"))
}

func TestTheReleasesCLIDrivesThisService(t *testing.T) {
	t.Parallel()
	released, current := programs(t)
	s := fill(newSite(t, current, released))
	s.prints("cluster list", "prod", "data")
	s.prints("cluster show prod", "k8s.example.com")
	s.prints("node list -c prod", "cp1.example.com", "w2.example.com")
	s.prints("node assignment cp1.example.com -c prod", "etcd-peer")
	s.prints("profile list -c data", "postgres", "broker")
	s.prints("profile show postgres -c data", "spiffe://example.com/db/*")
	s.prints("token list", "deputy", "kube-signer")
	s.prints("request list -c prod", s.pendingRequest, s.pendingRequestOfNewNode)
	s.prints("certificate list -c data --state revoked", "leaked.db.example.com")
	s.prints("ca list -c prod", "kubernetes", "etcd", "front-proxy")
	s.prints("ca crl db -c data", "BEGIN X509 CRL")
	s.prints("audit", "k1.example.com")
	s.admin("expiry")
	s.refuses(s.adminToken, "expiry -c data --within 2d", "pg.db.example.com")
	s.checkStillWorks()

	s.admin("node update w3 -c prod --ip 192.0.2.23")
	s.prints("node show w3 -c prod", "192.0.2.23")
	s.admin("node delete w3 -c prod")
	s.refuses(s.adminToken, "node show w3 -c prod", "not_found")
	s.admin("ca create spare -c data")
	s.prints("ca rotate spare -c data -o json", `"phase": "done"`)
}
