//go:build e2e

package release

import (
	"crypto/x509"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"caserver/test/e2e/harness"
)

func TestTheReleasesDataDirectoryOpensWhole(t *testing.T) {
	t.Parallel()
	released, current := programs(t)
	s := fill(newSite(t, released, released))
	before := s.snapshot()
	s.stop()

	s.cli = current
	s.serve(current)
	compare(t, before, s.snapshot())
	s.checkStillWorks()
}

func TestTheReleasesBackupRestoresWhole(t *testing.T) {
	t.Parallel()
	released, current := programs(t)
	s := fill(newSite(t, released, released))
	before := s.snapshot()
	s.admin("backup release.backup --data-dir " + s.dataDir)
	s.stop()

	masterKey := filepath.Join(s.dataDir, "master.key")
	s.cli, s.dataDir = current, t.TempDir()
	s.admin("restore release.backup --data-dir " + s.dataDir + " --master-key-file " + masterKey)
	s.serve(current, "--master-key-file", masterKey)
	after := s.snapshot()
	// A restore changes each CRL's version, so that agents drop any list that is newer than the backup.
	isCRLVersion := func(key, _ string) bool { return strings.HasSuffix(key, ".crl_version") }
	maps.DeleteFunc(before, isCRLVersion)
	maps.DeleteFunc(after, isCRLVersion)
	compare(t, before, after)
	s.checkStillWorks()
}

// checkStillWorks carries on with everything that fill began.
func (s *state) checkStillWorks() {
	s.checkLag()
	s.checkCredentials()
	s.checkRequests()
	s.checkProfiles()
	s.checkRevocations()
	s.checkRotationFinishes()
}

// checkLag checks that expiry watches the certificate that cp1 uses, and not its newest.
func (s *state) checkLag() {
	used := harness.ReadCertificate(s.t, s.path("peer-used.crt")).SerialNumber.Text(16)
	if expiry := s.get("/v1/expiry?cluster=prod&within=4000d"); !strings.Contains(expiry, used) {
		s.t.Errorf("expiry does not list %s: %s", used, expiry)
	}
}

func (s *state) checkCredentials() {
	for role, token := range s.tokens {
		if out := s.as(token, "whoami"); !regexp.MustCompile(`Role: +` + role + `\b`).MatchString(out) {
			s.t.Errorf("the %s token is now:\n%s", role, out)
		}
	}
	s.refuses(s.revokedToken, "whoami", "unauthenticated")
	s.refuses(s.spentToken, "sign node -c prod --key second.key", "token_spent")
	s.as(s.tokens["enroll"], "sign node -c prod --key w3.key")
	s.as(s.groupToken, "sign node -c prod --node auto-1 --san 192.0.2.40 --key auto-1.key")
	s.as("", "sign node -c prod --client-cert w1.crt --client-key w1.key --key w1.key")
}

func (s *state) checkRequests() {
	signer := s.tokens["signer"]
	s.as(signer, signApproved)
	s.admin("request approve -c prod " + s.pendingRequest)
	s.as(signer, signPending)
	s.admin("request approve -c prod " + s.pendingRequestOfNewNode)
	s.as(s.groupToken, signNewNode)
	s.prints("node show w9.example.com -c prod", "worker", "192.0.2.29")
	s.admin("ca bundle kubernetes -c prod --out kubernetes.crt")
	s.verify("approved.crt", "kubernetes.crt")
	s.verify("pending.crt", "kubernetes.crt")
	s.checkAlike("approved.crt", "pending.crt")
}

func (s *state) checkProfiles() {
	s.admin(signPatterns + " --key pg.key --out pg-renewed.crt")
	s.checkAlike("pg.crt", "pg-renewed.crt")
	s.admin("sign apiserver -c prod --node cp1.example.com --key apiserver.key --out apiserver-renewed.crt")
	s.checkAlike("apiserver.crt", "apiserver-renewed.crt")
	for _, name := range []string{"db.example.org", "192.0.2.8", "198.51.101.1", "spiffe://example.com/web"} {
		s.refuses(s.adminToken, "sign postgres -c data --key other.key --san a.db.example.com,"+name, "name_not_allowed")
	}
	s.admin("kubeconfig bob -c prod --group Auditors --out bob.conf")
	s.refuses(s.adminToken, "kubeconfig eve -c prod --group interns --out eve.conf", "interns")
}

// checkAlike compares what a profile decides in a certificate of the release and in one of this program.
func (s *state) checkAlike(earlier, later string) {
	s.t.Helper()
	describe := func(file string) string {
		c := harness.ReadCertificate(s.t, s.path(file))
		return fmt.Sprint(c.Subject, c.AuthorityKeyId, c.DNSNames, c.IPAddresses, c.URIs, c.KeyUsage, c.ExtKeyUsage,
			c.NotAfter.Sub(c.NotBefore).Round(time.Minute))
	}
	if want, got := describe(earlier), describe(later); got != want {
		s.t.Errorf("%s is\n%s, but %s was\n%s", later, got, earlier, want)
	}
}

func (s *state) checkRevocations() {
	s.refuses(s.adminToken, "sign postgres -c data --san leaked.db.example.com --key leaked.key", "compromised")
	s.refuses(s.adminToken, "sign kubelet -c prod --node w2.example.com --key w2-again.key", "node_cut_off")
	// A further revocation makes this program sign a list of its own.
	s.admin("revoke --file pg-superseded.crt")
	s.checkCRL("data/cas/db", "leaked.crt", "pg-superseded.crt")
	s.checkCRL("prod/cas/etcd", "server.crt")
	s.checkCRL("prod/cas/kubernetes", "w2.crt")
}

// checkCRL checks that a CA signed its CRL, and that this lists the certificates in some files and no others.
func (s *site) checkCRL(ca string, files ...string) {
	s.t.Helper()
	crl, err := x509.ParseRevocationList([]byte(s.get("/v1/clusters/" + ca + "/crl.der")))
	harness.Check(s.t, err)
	issuer := harness.WriteFile(s.t, s.path("issuer.crt"), s.get("/v1/clusters/"+ca+"/ca.pem"))
	harness.Check(s.t, crl.CheckSignatureFrom(harness.ReadCertificate(s.t, issuer)))
	var got, want []string
	for _, entry := range crl.RevokedCertificateEntries {
		got = append(got, entry.SerialNumber.Text(16))
	}
	for _, file := range files {
		want = append(want, harness.ReadCertificate(s.t, s.path(file)).SerialNumber.Text(16))
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		s.t.Errorf("the CRL of %s lists %v, want %v", ca, got, want)
	}
}

func (s *state) checkRotationFinishes() {
	s.refuses(s.adminToken, "ca rotation advance queue -c data --from active", "k1.example.com")
	s.admin(`
		node report k1.example.com -c data --trusts both.crt --uses broker=k1-new.crt
		ca rotation advance queue -c data --from active
		ca bundle queue -c data --out new.crt
		node report k1.example.com -c data --trusts new.crt --uses broker=k1-new.crt
		sign broker -c data --node k1.example.com --key k1-new.key --out k1-last.crt`)
	s.awaitDone("data", "queue")
	s.verify("k1-last.crt", "new.crt")
	s.checkAlike("k1-new.crt", "k1-last.crt")
}
