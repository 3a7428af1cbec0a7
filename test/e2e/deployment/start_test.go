//go:build e2e

package deployment

import (
	"crypto/rand"
	"encoding/base64"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"caserver/internal/pgtest"
	"caserver/test/e2e/harness"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// A launch is the command line and environment that a deployment gives the server.
type launch struct {
	args []string
	env  map[string]string
}

// settings finds the lines PREFIX NAME=VALUE of a file.
func settings(t *testing.T, path, prefix string) map[string]string {
	found := map[string]string{}
	for _, match := range regexp.MustCompile(`(?m)^`+prefix+`(\w+)=(.*)$`).FindAllStringSubmatch(string(harness.ReadFile(t, shipped(path))), -1) {
		found[match[1]] = match[2]
	}
	return found
}

func launches(t *testing.T) map[string]launch {
	const unit = "systemd/caserver.service"
	image := settings(t, "Dockerfile", "ENV ")
	image["CASERVER_MASTER_KEY_FILE"] = "/run/secrets/master.key"
	compose := maps.Clone(image)
	maps.Copy(compose, composeServices(t)["caserver"].Environment)

	return map[string]launch{
		"systemd": {strings.Fields(settings(t, unit, "")["ExecStart"])[1:], settings(t, unit, "Environment=")},
		"image":   {[]string{"serve"}, image},
		"compose": {[]string{"serve"}, compose},
		"chart":   chartLaunch(t, "Deployment"),
	}
}

// chartLaunch reads the container of the chart's Deployment or Job.
func chartLaunch(t *testing.T, kind string) launch {
	var workload struct {
		Spec struct {
			Template struct {
				Spec struct {
					Containers []struct {
						Args []string
						Env  []struct{ Name, Value string }
					}
				}
			}
		}
	}
	rendered(t, "", kind, &workload)
	container := workload.Spec.Template.Spec.Containers[0]
	env := map[string]string{}
	for _, variable := range container.Env {
		env[variable.Name] = variable.Value
	}
	return launch{container.Args, env}
}

// relocate moves a launch to loopback and to a folder of the test's, and leaves the database URL out.
func (l launch) relocate(t *testing.T, dir string, keyMode os.FileMode) (args, env []string) {
	key := make([]byte, 32)
	rand.Read(key)
	harness.Check(t, os.Chmod(harness.WriteFile(t, dir+"/master.key", base64.StdEncoding.EncodeToString(key)+"\n"), keyMode))
	move := strings.NewReplacer("/var/lib/caserver", dir+"/state", "${CREDENTIALS_DIRECTORY}", dir, "/run/secrets", dir, "/etc/caserver/secret", dir)
	for _, arg := range l.args {
		args = append(args, move.Replace(arg))
	}
	for name, value := range l.env {
		if name != "CASERVER_DATABASE_URL" && name != "PATH" {
			env = append(env, name+"="+move.Replace(value))
		}
	}
	return args, append(env, "CASERVER_DATA_DIR="+dir+"/state", "CASERVER_LISTEN="+harness.FreeAddress(t))
}

func TestEachDeploymentNeedsItsDatabaseAndThenServes(t *testing.T) {
	keyModes := map[string]os.FileMode{"systemd": 0o440, "image": 0o400, "compose": 0o644, "chart": 0o440}
	healthcheck := composeServices(t)["caserver"].Healthcheck.Test[2:]
	for name, l := range launches(t) {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			args, env := l.relocate(t, dir, keyModes[name])
			caserver := func(args ...string) *exec.Cmd {
				cmd := harness.Command(t, "caserver", args...)
				cmd.Env = append(cmd.Env, env...)
				return cmd
			}
			harness.Refused(t, caserver(args...), "--database-url")
			if made, _ := filepath.Glob(dir + "/state/*"); len(made) > 0 {
				t.Fatalf("without a database it made %v", made)
			}

			env = append(env, "CASERVER_DATABASE_URL="+pgtest.URL(t))
			harness.Refused(t, caserver(args...), "caserver init")
			first := harness.Output(t, caserver("init", "--master-key-file", dir+"/master.key"))
			server := harness.NewProcess(t, "caserver", "caserver", args...)
			server.Env = env
			server.Ready = func() error { return caserver(healthcheck...).Run() }
			server.Start()
			harness.Output(t, caserver("token", "list", "--token", strings.TrimSpace(first)))
			// These are the commands that the docs and up.sh run beside the server.
			harness.Output(t, caserver("service", "trust"))
			recovery := caserver("recover-admin")
			if name == "systemd" {
				recovery.Args = append(recovery.Args, "--master-key-file", dir+"/master.key")
			}
			token := harness.Output(t, recovery)
			harness.Output(t, caserver("token", "create", "viewer", "--token", strings.TrimSpace(token)))
		})
	}
}

func TestTheChartsJobRunsOnlyAtInstallLogsNoTokenAndMayBeRetried(t *testing.T) {
	var job struct {
		Metadata struct{ Annotations map[string]string }
	}
	if rendered(t, "", "Job", &job); job.Metadata.Annotations["helm.sh/hook"] != "pre-install" {
		t.Errorf("the Job has the annotations %v", job.Metadata.Annotations)
	}
	for _, flag := range []string{"--is-upgrade", "--set=init.enabled=false"} {
		if strings.Contains(harness.Output(t, helm(t, "", "template", "caserver", chart, flag)), "kind: Job") {
			t.Errorf("the chart has a Job with %s", flag)
		}
	}

	dir := t.TempDir()
	args, env := chartLaunch(t, "Job").relocate(t, dir, 0o440)
	env = append(env, "CASERVER_DATABASE_URL="+pgtest.URL(t))
	for _, want := range []string{"Made a new CA", "Nothing changed"} {
		cmd := harness.Command(t, "caserver", args...)
		cmd.Env = append(cmd.Env, env...)
		log, err := cmd.CombinedOutput()
		harness.Check(t, err)
		if token := strings.TrimSpace(string(harness.ReadFile(t, dir+"/state/admin.token"))); strings.Contains(string(log), token) {
			t.Fatal("the Job's log holds the admin token")
		}
		if !strings.Contains(string(log), want) {
			t.Errorf("want %q, got: %s", want, log)
		}
	}
}
