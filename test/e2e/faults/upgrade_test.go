//go:build e2e

package faults

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"

	"caserver/openapi"
	"caserver/test/e2e/harness"
)

// buildNextRelease builds caserver with one more migration, which the present release can run beside.
func buildNextRelease(t *testing.T) string {
	dir := t.TempDir()
	migration := harness.WriteFile(t, filepath.Join(dir, "next.sql"), `
ALTER TABLE certificates ADD remark text;
CREATE TABLE tally AS SELECT count(*) FROM certificates;`)
	existing, err := filepath.Glob(harness.RepositoryPath("migrations/*.up.sql"))
	harness.Check(t, err)
	name := harness.RepositoryPath(fmt.Sprintf("migrations/%04d_next.up.sql", len(existing)+1))
	overlay, err := json.Marshal(map[string]any{"Replace": map[string]string{name: migration}})
	harness.Check(t, err)
	program := filepath.Join(dir, "caserver")
	build := exec.Command("go", "build", "-buildvcs=false", "-overlay", harness.WriteFile(t, filepath.Join(dir, "overlay.json"), overlay), "-o", program, "./cmd/caserver")
	build.Dir = harness.RepositoryPath(".")
	harness.Output(t, build)
	return program
}

func TestTheNextReleaseRunsBesideThisOneAndReadsItsBackups(t *testing.T) {
	t.Parallel()
	next, p := buildNextRelease(t), startPostgres(t)
	s := startService(t, databaseURL(databaseName, p.address), 1)
	old, dir := s.replicas[0], t.TempDir()
	on := func(database string, args ...string) []string {
		return append(args, "--data-dir", dir, "--database-url", databaseURL(database, p.address), "--master-key-file", s.keyFile)
	}
	_, err := old.Client.StartRotation(t.Context(), "prod", "etcd", openapi.RotationSpec{Manual: true})
	harness.Check(t, err)
	l := s.startLoad()
	l.progress()

	before, after := filepath.Join(dir, "before"), filepath.Join(dir, "after")
	harness.Run(t, next, on(databaseName, "backup", before)...)
	harness.Run(t, next, on(databaseName, "init")...)
	harness.Refused(t, harness.Command(t, next, on(databaseName, "master-key", "list")...), "upgrade the service first")
	if p.try(databaseName, "TABLE tally") == nil {
		t.Error("a command migrated the database")
	}
	upgraded := harness.NewProcess(t, "the next release", next, on(databaseName, "serve", "--listen", harness.FreeAddress(t))...)
	upgraded.Ready = func() error { return p.try(databaseName, "TABLE tally") }
	upgraded.Start()
	_, err = old.Client.AdvanceRotation(t.Context(), "prod", "etcd", openapi.Advance{Force: true})
	harness.Check(t, err)
	l.progress()
	upgraded.Stop()
	if code := old.Stop(); code != 0 {
		t.Errorf("SIGTERM ended the service with %d", code)
	}
	old.Start()
	l.progress()
	l.verify()

	p.createDatabase("restored")
	harness.Run(t, next, on(databaseName, "backup", after)...)
	harness.Refused(t, harness.Command(t, "caserver", on("restored", "restore", after)...), "newer release")
	harness.Run(t, next, on("restored", "restore", before)...)
	var migrated bool
	if p.exec("restored", "SELECT count > 0 AND count = (SELECT count(*) FROM certificates) FROM tally", &migrated); !migrated {
		t.Error("the migration did not run on the restored rows")
	}
}
