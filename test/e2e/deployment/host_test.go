//go:build e2e

package deployment

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"caserver/test/e2e/harness"
)

func TestUnitsAreValidAndConfined(t *testing.T) {
	harness.Program(t, "kube-signer")
	programs := filepath.Dir(harness.Program(t, "caserver"))
	// The scale runs to 100; a unit that sets nothing has 96.
	for unit, exposure := range map[string]int{"caserver.service": 20, "kube-signer.service": 25, "caserver-agent.service": 35} {
		text := strings.ReplaceAll(string(harness.ReadFile(t, shipped("systemd/"+unit))), "/usr/local/bin", programs)
		path := filepath.Join(t.TempDir(), unit)
		harness.Check(t, os.WriteFile(path, []byte(text), 0o644))
		// A misspelt setting is only a remark.
		if out, err := harness.Command(t, "systemd-analyze", "verify", path).CombinedOutput(); err != nil || strings.Contains(string(out), unit) {
			t.Errorf("%s: %v\n%s", unit, err, out)
		}
		harness.Run(t, "systemd-analyze", "security", "--offline=true", "--threshold="+strconv.Itoa(exposure), path)
	}
}

type composeService struct {
	Environment map[string]string
	Volumes     []struct{ Type, Source string }
	Healthcheck struct{ Test []string }
	Ports       []struct {
		HostIP string `json:"host_ip"`
	}
}

func composeServices(t *testing.T) map[string]composeService {
	var project struct{ Services map[string]composeService }
	harness.Check(t, json.Unmarshal([]byte(harness.Run(t, "docker-compose", composeConfig(t, "POSTGRES_PASSWORD=a\nGRAFANA_PASSWORD=b\n")...)), &project))
	return project.Services
}

func composeConfig(t *testing.T, variables string) []string {
	return []string{"--file", shipped("compose/compose.yaml"), "--env-file", harness.WriteFile(t, t.TempDir()+"/env", variables), "config", "--format", "json"}
}

func TestComposeFileIsValidAndStaysOnLoopback(t *testing.T) {
	services := composeServices(t)
	for _, name := range []string{"postgres", "caserver", "prometheus", "grafana"} {
		service, ok := services[name]
		if !ok {
			t.Errorf("there is no service %s", name)
		}
		for _, port := range service.Ports {
			if port.HostIP != "127.0.0.1" {
				t.Errorf("%s is published on %q", name, port.HostIP)
			}
		}
		for _, volume := range service.Volumes {
			if volume.Type == "bind" {
				harness.ReadFile(t, volume.Source)
			}
		}
	}
	harness.Run(t, "promtool", "check", "config", "--syntax-only", shipped("compose/prometheus.yaml"))
	harness.Refused(t, harness.Command(t, "docker-compose", composeConfig(t, "")...), "run up.sh")
}
