//go:build e2e

package faults

import (
	"bytes"
	"crypto/x509"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

func TestABackupTakenUnderLoadMovesThePrivateDatabaseToPostgres18(t *testing.T) {
	t.Parallel()
	r, ctx := harness.StartServer(t), t.Context()
	r.AddCluster(harness.Stacked("cp1"))
	// The load keeps enrolling cp1, so the agent has a node of its own.
	nodeDir := t.TempDir()
	agent := func(environment ...string) *x509.Certificate {
		cmd := harness.Command(t, "caserver", "agent", "--once", "--layout", "kubeadm", "--dir", nodeDir, "--cluster", "prod", "--node", "cp2")
		cmd.Env = append(cmd.Env, environment...)
		harness.Output(t, cmd)
		return harness.ReadCertificate(t, filepath.Join(nodeDir, "pki/apiserver.crt"))
	}
	_, err := r.Client.PutNode(ctx, "prod", "cp2", openapi.NodeSpec{Roles: []string{"control-plane", "etcd"}, IPs: []string{"192.0.2.12"}})
	harness.Check(t, err)
	first := agent(r.ClientEnv(r.EnrollToken("prod", "cp2"))...)
	serviceAccountKey, err := r.Client.GetServiceAccountKey(ctx, "prod")
	harness.Check(t, err)

	l := (&service{t: t, replicas: []*harness.Server{r}}).startLoad()
	l.progress()
	inBackup := &load{service: l.service}
	l.note(func() { inBackup.issued, inBackup.revoked = maps.Clone(l.issued), slices.Clone(l.revoked) })
	file := filepath.Join(t.TempDir(), "backup")
	harness.Run(t, "caserver", "backup", file, "--data-dir", r.Dir)
	l.progress()
	l.verify()
	original, lastCRL := inventory(t, r.Client), revocationList(t, r.Client)
	r.Stop()

	server, err := filepath.EvalSymlinks(harness.Program(t, "postgres-18"))
	harness.Check(t, err)
	p := newPostgres(t, filepath.Dir(server), t.TempDir()).initialise()
	p.await("SELECT current_setting('server_version_num')::integer / 10000 = 18")
	outside := []string{"--database-url", databaseURL(databaseName, p.address), "--master-key-file", filepath.Join(r.Dir, "master.key")}
	harness.Run(t, "caserver", append([]string{"restore", file}, outside...)...)
	harness.Check(t, os.RemoveAll(filepath.Join(r.Dir, "postgres")))
	r.Args = append(r.Args, outside...)
	r.Start()

	inBackup.wantAllOn(r.Client)
	restored := inventory(t, r.Client)
	if len(restored) >= len(original) {
		t.Error("the backup holds what was issued after it")
	}
	for serial, certificate := range restored {
		// A certificate may have been superseded or revoked since.
		want := original[serial]
		want.State, want.RevokedAt, want.RevocationReason = certificate.State, certificate.RevokedAt, certificate.RevocationReason
		if !reflect.DeepEqual(certificate, want) {
			t.Fatalf("restored as %+v, was %+v", certificate, want)
		}
	}
	if number := revocationList(t, r.Client).Number; number.Cmp(lastCRL.Number) <= 0 {
		t.Errorf("the CRL's number went from %v to %v", lastCRL.Number, number)
	}
	if key, err := r.Client.GetServiceAccountKey(ctx, "prod"); err != nil || !bytes.Equal(key, serviceAccountKey) {
		t.Errorf("the service-account key changed: %v", err)
	}

	// The agent has no token now, and must replace this certificate under the CA that it already had.
	ca := harness.ReadCertificate(t, filepath.Join(nodeDir, "pki/ca.crt"))
	_, err = r.Client.RevokeCertificate(ctx, pki.SerialOf(first.SerialNumber).String(), openapi.RevokeRequest{})
	harness.Check(t, err)
	if renewed := agent(); renewed.Equal(first) || renewed.CheckSignatureFrom(ca) != nil {
		t.Error("the agent did not get a new certificate from the same CA")
	}
}

func TestABackupIsPipedIntoANewPrivateDatabase(t *testing.T) {
	t.Parallel()
	old := harness.StartServer(t)
	old.AddCluster(harness.Stacked("cp1"))
	serial := old.Sign("prod", "etcd-peer", newRequest()).Serial
	file := filepath.Join(t.TempDir(), "backup")
	harness.Run(t, "caserver", "backup", file, "--data-dir", old.Dir)
	harness.Refused(t, harness.Command(t, "caserver", "backup", file, "--data-dir", old.Dir), "never overwrites")
	harness.Refused(t, harness.Command(t, "caserver", "restore", file, "--data-dir", old.Dir), "never overwrites")
	harness.Run(t, "caserver", "master-key", "rotate", "--data-dir", old.Dir)
	old.Sign("prod", "etcd-peer", newRequest())
	harness.Run(t, "caserver", "restore", file, "--dry-run", "--data-dir", old.Dir)
	old.Stop()

	// Only the newest master key goes along.
	dir := t.TempDir()
	harness.Refused(t, harness.Command(t, "caserver", "restore", file, "--data-dir", dir), "master key")
	newest, _, _ := bytes.Cut(harness.ReadFile(t, filepath.Join(old.Dir, "master.key")), []byte("\n"))
	harness.WriteFile(t, filepath.Join(dir, "master.key"), newest)
	harness.Refused(t, harness.Command(t, "caserver", "restore", file, "--data-dir", dir), "master key")
	harness.Run(t, "sh", "-c", `"$1" backup - --data-dir "$2" | "$1" restore - --data-dir "$3"`, "sh", harness.Program(t, "caserver"), old.Dir, dir)
	old.Args = append(old.Args, "--data-dir", dir)
	old.Start()
	old.Sign("prod", "etcd-peer", newRequest())
	if stored := inventory(t, old.Client); len(stored) != 3 || stored[serial].Holder != "cp1" {
		t.Errorf("the new database holds %v", stored)
	}
}
