package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"caserver/deployments"
	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/openapi"
)

const (
	unitDir    = "/etc/systemd/system"
	envFile    = "/etc/caserver/node.env"
	agentUnit  = "caserver-agent.service"
	signerUnit = "kube-signer.service"
	// shippedBin is where the shipped units expect the programs.
	shippedBin = "/usr/local/bin/"
)

// An Installation is what Install needs besides the agent's options.
type Installation struct {
	// ConfigFile is the path that Options.Config was read from, or "".
	ConfigFile string
	// SignerUnit says whether a control-plane node runs kube-signer under systemd.
	SignerUnit bool
}

// Install enrols the node if need be, brings its files up to date, and leaves the agent running under systemd, with
// kube-signer on a control-plane node. It restarts no other program, and can be run again.
func (a *Agent) Install(ctx context.Context, in Installation) error {
	// 1. Check what can be checked before the token is spent.
	if _, err := os.Stat("/run/systemd/system"); err != nil || os.Geteuid() != 0 {
		return errors.New("installing the units needs root and a running systemd. Without those, run 'caserver agent' under your own service manager")
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if in.ConfigFile != "" {
		if in.ConfigFile, err = filepath.Abs(in.ConfigFile); err != nil {
			return err
		}
	}
	for _, path := range append(a.outputDirs(), self, in.ConfigFile) {
		if err := checkVisible(path); err != nil {
			return err
		}
	}

	// 2. Enrol, and write the node's files. An older agent that is still running may never release the lock.
	exec.CommandContext(ctx, "systemctl", "try-restart", agentUnit).Run()
	if err := a.Once(ctx, false); err != nil {
		return err
	}

	// 3. Write the units, which differ from the shipped ones only in their paths.
	paths := strings.NewReplacer(shippedBin+"caserver", self, kubeadm.StandardDir, a.options.Dir)
	units := map[string]string{agentUnit: paths.Replace(deployments.AgentUnit)}
	asPod := file{path: filepath.Join(a.options.Dir, "manifests/kube-signer.yaml")}.exists()
	controlPlane := a.options.Layout == LayoutKubeadm && slices.Contains(a.assignment.Roles, openapi.ControlPlane)
	if in.SignerUnit && !asPod && controlPlane {
		signer, err := findSigner(self)
		if err != nil {
			return err
		}
		units[signerUnit] = strings.Replace(paths.Replace(deployments.SignerUnit), shippedBin+"kube-signer", signer, 1)
		if !a.trustFile().exists() {
			units[signerUnit] = strings.Replace(units[signerUnit], " --trust "+a.trustFile().path, "", 1)
		}
	}
	if err := a.writeUnits(units, in); err != nil {
		return err
	}

	// 4. Start them, and see that they stay up.
	names := slices.Sorted(maps.Keys(units))
	for _, args := range [][]string{{"daemon-reload"}, append([]string{"enable"}, names...), append([]string{"restart"}, names...)} {
		if out, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput(); err != nil {
			return fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, strings.TrimSpace(string(out)))
		}
	}
	sleep(ctx, time.Second)
	for _, name := range names {
		if exec.CommandContext(ctx, "systemctl", "is-active", "--quiet", name).Run() != nil {
			return fmt.Errorf("%s was installed and does not stay up; see why with: journalctl -u %[1]s", name)
		}
		a.log.Info("started", "unit", name)
	}
	return nil
}

// checkVisible refuses a path that the units' sandbox hides, or that a unit file could not hold as plain text.
func checkVisible(path string) error {
	for _, hidden := range []string{"/home/", "/root/", "/run/user/", "/tmp/", "/var/tmp/"} {
		if strings.HasPrefix(path+"/", hidden) {
			return fmt.Errorf("the units cannot see %s, since their sandbox hides %s. Put programs in %s, and other files under /etc or /var/lib", path, hidden, shippedBin)
		}
	}
	if strings.ContainsFunc(path, func(r rune) bool { return r <= ' ' || strings.ContainsRune(`"'\%$:;`+"`", r) }) {
		return fmt.Errorf("systemd would misread the path %q; choose one with no space, quote or any of \\ %% $ : ;", path)
	}
	return nil
}

func findSigner(self string) (string, error) {
	for _, candidate := range []string{filepath.Join(filepath.Dir(self), "kube-signer"), "kube-signer"} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, checkVisible(path)
		}
	}
	return "", fmt.Errorf("a control-plane node also runs kube-signer, which is neither beside %s nor on the PATH. Put it there, or give --no-signer-unit, and run this again; the node has enrolled, and needs no token", self)
}

// outputDirs lists the folders that the agent writes to.
func (a *Agent) outputDirs() []string {
	dirs := []string{a.options.Dir, a.options.Config.KubeletCertDir}
	for _, o := range a.options.Config.Certificates {
		for _, path := range []string{o.Certificate, o.Key, o.CA, o.CRL, o.Keystore, o.Truststore} {
			if path != "" {
				dirs = append(dirs, filepath.Dir(path))
			}
		}
	}
	slices.Sort(dirs)
	return slices.DeleteFunc(slices.Compact(dirs), func(dir string) bool { return dir == "" })
}

func (a *Agent) writeUnits(units map[string]string, in Installation) error {
	settings := [][2]string{
		{"CASERVER_URL", a.state.URL}, {"CASERVER_CLUSTER", a.state.Cluster}, {"CASERVER_NODE", a.state.Node},
		{"CASERVER_DIR", a.options.Dir}, {"CASERVER_LAYOUT", a.options.Layout},
	}
	if a.options.KeyType != openapi.KeyTypeP256 {
		settings = append(settings, [2]string{"CASERVER_KEY_TYPE", string(a.options.KeyType)})
	}
	if in.ConfigFile != "" {
		settings = append(settings, [2]string{"CASERVER_AGENT_CONFIG", in.ConfigFile})
		writable := "[Service]\nReadWritePaths=-" + strings.Join(a.outputDirs(), " -") + "\n"
		if err := (file{path: filepath.Join(unitDir, agentUnit+".d", "config-file.conf")}).keep([]byte(writable)); err != nil {
			return err
		}
	}
	env := file{path: envFile, private: true}
	if err := env.keep(mergeSettings(env.read(), settings)); err != nil {
		return err
	}
	for name, text := range units {
		if err := (file{path: filepath.Join(unitDir, name)}).keep([]byte(text)); err != nil {
			return err
		}
	}
	return nil
}

// mergeSettings sets some variables of an environment file, and keeps its other lines.
func mergeSettings(existing []byte, settings [][2]string) (merged []byte) {
	for line := range strings.Lines(pki.Text(existing)) {
		name, _, _ := strings.Cut(line, "=")
		if !slices.ContainsFunc(settings, func(setting [2]string) bool { return setting[0] == strings.TrimSpace(name) }) {
			merged = append(merged, strings.TrimRight(line, "\r\n")+"\n"...)
		}
	}
	// Within double quotes, only these four characters are special to systemd and the shell.
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "`", "\\`", `$`, `\$`)
	for _, setting := range settings {
		merged = fmt.Appendf(merged, "%s=\"%s\"\n", setting[0], escape.Replace(setting[1]))
	}
	return merged
}
