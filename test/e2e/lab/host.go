//go:build e2e

package lab

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"caserver/test/e2e/harness"
)

// A Host is one machine of the lab. Its disk outlasts a loss of power.
type Host struct {
	Name, IP string
	// Env is added to the environment of every command.
	Env []string

	lab     *Lab
	root    string
	network *namespace
	nspawn  *exec.Cmd
	// pid is that of the host's systemd, as the machine sees it.
	pid int
}

// commandTimeout only matters when a test fails.
const commandTimeout = 8 * time.Minute

// AddHost boots a host that has systemd, caserver and kube-signer, and nothing of Kubernetes.
func (l *Lab) AddHost(name, ip string) *Host {
	t := l.t
	t.Helper()
	h := &Host{Name: name, IP: ip, lab: l, root: filepath.Join(l.dir, name)}
	for _, dir := range []string{"usr", "opt/bin", "root", "var/log/journal", "etc/systemd/system"} {
		harness.Check(t, os.MkdirAll(h.Path(dir), 0o755))
	}
	for _, link := range []string{"bin", "sbin", "lib", "lib64"} {
		harness.Check(t, os.Symlink("usr/"+link, h.Path(link)))
	}
	harness.Run(t, "cp", "-L", "/etc/os-release", "/etc/passwd", "/etc/group", h.Path("etc"))
	harness.Run(t, "cp", "-a", "/etc/alternatives", h.Path("etc"))
	harness.Run(t, "cp", "-l", l.shared("caserver"), l.shared("kube-signer"), h.Path("opt/bin"))
	hosts := fmt.Sprintf("127.0.0.1 localhost\n%s %s\n", ip, name)
	for name, address := range l.names {
		hosts += address + " " + name + "\n"
	}
	id := make([]byte, 16)
	rand.Read(id)
	h.Write("/etc/hosts", hosts)
	h.Write("/etc/resolv.conf", "")
	h.Write("/etc/machine-id", fmt.Sprintf("%x\n", id))
	h.Write("/etc/systemd/journald.conf", "[Journal]\nRateLimitBurst=0\n")

	l.Hosts = append(l.Hosts, h)
	t.Cleanup(func() {
		if t.Failed() && h.nspawn != nil {
			h.explain()
		}
		h.PowerOff()
	})
	h.PowerOn()
	return h
}

// Path is where the machine finds a file of the host.
func (h *Host) Path(path string) string { return filepath.Join(h.root, path) }

// Write replaces a file of the host, which anyone may read, and run if it is a script.
func (h *Host) Write(path, content string) {
	mode := os.FileMode(0o644)
	if strings.HasPrefix(content, "#!") {
		mode = 0o755
	}
	harness.Check(h.lab.t, os.Chmod(harness.WriteFile(h.lab.t, h.Path(path), content), mode))
}

// podRange is the host's share of the pod network, which the gateway routes to it.
func (h *Host) podRange() string {
	return fmt.Sprintf("10.244.%s.0/24", h.IP[strings.LastIndex(h.IP, ".")+1:])
}

// PowerOn boots the host, and returns once its systemd takes commands.
func (h *Host) PowerOn() {
	l, t := h.lab, h.lab.t
	t.Helper()
	h.network = newNamespace(t)
	l.hub.ip(fmt.Sprintf("link add %s type veth peer eth0 netns %d", h.Name, h.network.holder.Process.Pid),
		"link set "+h.Name+" master hub up", "route replace "+h.podRange()+" via "+h.IP)
	// The hardware address outlasts a reboot, as the neighbours expect.
	h.network.ip(fmt.Sprintf("link set eth0 address 02:00:00:00:00:%02s", h.IP[strings.LastIndex(h.IP, ".")+1:]),
		"addr add "+h.IP+"/24 dev eth0", "link set eth0 up", "route add default via "+gateway)
	h.network.forward()

	var script string
	for _, tree := range cgroupTrees {
		group := filepath.Join(tree, l.groups+h.Name)
		harness.Check(t, os.Mkdir(group, 0o755))
		script += "echo $$ >" + group + "/cgroup.procs; "
	}
	// nspawn keeps files in /run/systemd, which must not stay on the machine.
	h.nspawn = exec.Command("sh", "-ec", script+`exec unshare --mount sh -ec 'mount -t tmpfs none /run/systemd; exec "$@"' sh "$@"`,
		"sh", harness.Program(t, "systemd-nspawn"),
		"--quiet", "--boot", "--keep-unit", "--register=no", "--console=passive", "--capability=all",
		"--directory="+h.root, "--machine="+h.Name, "--network-namespace-path="+h.network.path(),
		"--resolv-conf=off", "--timezone=off", "--link-journal=no",
		"--bind-ro=/usr", "--tmpfs=/usr/libexec", "--bind-ro="+h.Path("opt/bin")+":/usr/local/bin",
		"--bind-ro="+harness.ProgramsDir(t)+":/opt/programs", "--bind-ro="+l.shared("")+":/share",
		"--bind-ro="+harness.RepositoryPath("deployments")+":/root/deployments")
	// nspawn's own filter of system calls would stop runc. Those of the host's units still apply.
	h.nspawn.Env = append(os.Environ(), "SYSTEMD_SECCOMP=0")
	// If the test is killed, SIGTERM has nspawn shut the host down. SIGKILL would leave the host running.
	h.nspawn.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGTERM}
	log, err := os.Create(h.root + ".log")
	harness.Check(t, err)
	defer log.Close()
	h.nspawn.Stderr = log
	harness.Check(t, h.nspawn.Start())
	harness.Eventually(t, h.Name+" to boot", func() error {
		children, _ := exec.Command("pgrep", "-x", "-P", strconv.Itoa(h.nspawn.Process.Pid), "systemd").Output()
		if h.pid, _ = strconv.Atoi(strings.TrimSpace(string(children))); h.pid == 0 {
			return fmt.Errorf("its systemd does not run: %s", harness.ReadFile(t, log.Name()))
		}
		_, err := h.Try("systemctl is-active basic.target")
		return err
	})
}

// PowerOff ends everything on the host at once. The cable goes first, so no peer sees a connection close.
func (h *Host) PowerOff() {
	if h.nspawn == nil {
		return
	}
	h.lab.hub.ip("link delete " + h.Name)
	if h.pid != 0 {
		syscall.Kill(h.pid, syscall.SIGKILL)
	} else {
		h.nspawn.Process.Kill()
	}
	h.nspawn.Wait()
	h.network.close()
	h.nspawn, h.pid = nil, 0
	for _, tree := range cgroupTrees {
		harness.Check(h.lab.t, removeCgroup(filepath.Join(tree, h.lab.groups+h.Name)))
	}
}

// Command prepares a shell script to run as the host's root, in /root.
func (h *Host) Command(script string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	h.lab.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, "nsenter", "--target", strconv.Itoa(h.pid), "--all", "/bin/sh", "-ec", "cd; "+script)
	cmd.Env = append([]string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root"}, h.Env...)
	cmd.WaitDelay = time.Second
	return cmd
}

// Try runs a script and returns its standard output. The error carries both of its streams.
func (h *Host) Try(script string) (string, error) {
	out, err := harness.Try(h.Command(script))
	if err != nil {
		err = fmt.Errorf("%s# %s\n%w", h.Name, script, err)
	}
	return strings.TrimSpace(out), err
}

// Run runs a script that must succeed.
func (h *Host) Run(script string) string {
	h.lab.t.Helper()
	out, err := h.Try(script)
	harness.Check(h.lab.t, err)
	return out
}

// Await repeats a script until it succeeds.
func (h *Host) Await(script string) (out string) {
	h.lab.t.Helper()
	harness.Within(h.lab.t, 3*time.Minute, "a command to succeed", func() (err error) {
		if out, err = h.Try(script); err != nil {
			time.Sleep(time.Second)
		}
		return err
	})
	return out
}

// explain shows the end of the host's journal. With LAB_HOLD set to a duration, the first host to be shut down
// keeps the whole lab up for that long, to be looked at.
func (h *Host) explain() {
	t := h.lab.t
	out, _ := h.Try("journalctl -q -o short-precise -n 40 -u 'caserver*' -u kube-signer; journalctl -q -o short-precise -n 10 -u kubelet")
	t.Logf("the journal of %s ends:\n%s", h.Name, out)
	if hold, err := time.ParseDuration(os.Getenv("LAB_HOLD")); err == nil && h == h.lab.Hosts[len(h.lab.Hosts)-1] {
		for _, h := range h.lab.Hosts {
			t.Logf("to enter %s: nsenter --target %d --all", h.Name, h.pid)
		}
		time.Sleep(hold)
	}
}
