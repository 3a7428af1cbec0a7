//go:build e2e

package deployment

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"caserver/internal/pgtest"
	"caserver/test/e2e/harness"
)

// engine stands in for Docker. It runs one-off containers as plain processes, and in place of starting the service it
// runs a command that likewise needs a CA.
const engine = `#!/bin/sh
case "$2" in
build) [ -z "$BUILD_FAILS" ] || { echo the build failed >&2; exit 1; } ;;
run) shift 5; exec caserver "$@" ;;
up) exec caserver master-key list ;;
esac
`

func TestUpMakesACAOnlyAtTheFirstInstallAndCanRestore(t *testing.T) {
	dir := t.TempDir()
	script := harness.WriteFile(t, dir+"/up.sh", harness.ReadFile(t, shipped("compose/up.sh")))
	harness.Check(t, os.Chmod(harness.WriteFile(t, dir+"/docker", engine), 0o755))
	path := strings.Join([]string{dir, filepath.Dir(harness.Program(t, "caserver")), os.Getenv("PATH")}, ":")
	on := func(database, program string, args ...string) *exec.Cmd {
		cmd := harness.Command(t, program, args...)
		cmd.Env = append(cmd.Env, "PATH="+path, "CASERVER_DATABASE_URL="+database, "CASERVER_DATA_DIR="+dir+"/state",
			"CASERVER_MASTER_KEY_FILE="+dir+"/secrets/master.key")
		return cmd
	}
	database, emptied := pgtest.URL(t), pgtest.URL(t)
	harness.Refused(t, on(database, "sh", script, "restore"), "master key")

	interrupted := on(database, "sh", script)
	interrupted.Env = append(interrupted.Env, "BUILD_FAILS=1")
	harness.Refused(t, interrupted, "the build failed")
	output := harness.Output(t, on(database, "sh", script))
	if strings.Contains(output, strings.TrimSpace(string(harness.ReadFile(t, dir+"/state/admin.token")))) {
		t.Error("the container's log holds the admin token")
	}
	harness.Output(t, on(database, "caserver", "backup", dir+"/backup"))

	harness.Refused(t, on(emptied, "sh", script), "holds no CA")
	restore := on(emptied, "sh", script, "restore")
	restore.Stdin = bytes.NewReader(harness.ReadFile(t, dir+"/backup"))
	harness.Output(t, restore)
}
