//go:build e2e

// Package lab boots hosts that run systemd, containerd and a kubelet, so that kubeadm builds a whole cluster on them.
//
// A host is a systemd-nspawn container over an empty root, which sees the machine's /usr read-only. Hosts share a
// bridge in a network namespace that has no way out. The machine's sysctls and cgroup controllers are read-only to
// them, and every lab checks at its end that they are as it found them.
package lab

import (
	"context"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"caserver/test/e2e/harness"
)

// A Lab is a private network, 192.0.2.0/24, and the hosts on it.
type Lab struct {
	t   *testing.T
	dir string
	// groups starts the name of each host's cgroups.
	groups string
	hub    *namespace
	names  map[string]string
	// Hosts are in the order in which they were added.
	Hosts []*Host
	// images holds the archive of each image that has been built, by name.
	images map[string]string
}

const gateway = "192.0.2.1"

var labs atomic.Int64

// New makes the network. Names are what every host's /etc/hosts resolves, with their addresses.
func New(t *testing.T, names map[string]string) *Lab {
	t.Helper()
	checkMachine(t)
	groups := fmt.Sprintf("%s%d-%d-", cgroupPrefix, os.Getpid(), labs.Add(1))
	before := machineSettings(groups)
	t.Cleanup(func() {
		if after := machineSettings(groups); !maps.Equal(before, after) {
			t.Errorf("the machine's settings went from\n%v\nto\n%v", before, after)
		}
	})
	l := &Lab{t: t, dir: t.TempDir(), groups: groups, names: names, images: map[string]string{}}
	l.hub = newNamespace(t)
	t.Cleanup(l.hub.close)
	l.hub.ip("link add hub type bridge", "addr add "+gateway+"/24 dev hub", "link set hub up")
	l.hub.forward()
	harness.Check(t, os.MkdirAll(l.shared(""), 0o755))
	l.build("caserver", "./cmd/caserver")
	l.build("kube-signer", "./cmd/kube-signer")
	l.build("pause", "./test/e2e/lab/pause")
	return l
}

// shared is the path on the machine of what the hosts see under /share.
func (l *Lab) shared(name string) string { return filepath.Join(l.dir, "share", name) }

// build makes one of the project's programs static, as a release is.
func (l *Lab) build(name, source string) {
	cmd := exec.Command("go", "build", "-buildvcs=false", "-tags", "e2e", "-o", l.shared(name), source)
	cmd.Dir, cmd.Env = harness.RepositoryPath("."), append(os.Environ(), "CGO_ENABLED=0")
	harness.Output(l.t, cmd)
}

// Dial connects from the network's gateway, where the cluster's users are. The address must be numeric.
func (l *Lab) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	defer home.Close()
	hub, err := os.Open(l.hub.path())
	if err != nil {
		return nil, err
	}
	defer hub.Close()
	if err := unix.Setns(int(hub.Fd()), unix.CLONE_NEWNET); err != nil {
		return nil, err
	}
	// The thread goes back rather than ends, since the hosts that it started would be killed with it.
	defer unix.Setns(int(home.Fd()), unix.CLONE_NEWNET)
	return new(net.Dialer).DialContext(ctx, network, address)
}

// A namespace is a network namespace that lasts as long as the process that holds it, so none outlives the test.
type namespace struct {
	t      *testing.T
	holder *exec.Cmd
}

func newNamespace(t *testing.T) *namespace {
	n := &namespace{t, exec.Command("sleep", "infinity")}
	n.holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	harness.Check(t, n.holder.Start())
	n.ip("link set lo up")
	return n
}

func (n *namespace) path() string { return fmt.Sprintf("/proc/%d/ns/net", n.holder.Process.Pid) }

func (n *namespace) ip(commands ...string) {
	n.t.Helper()
	cmd := harness.Command(n.t, "nsenter", "--net="+n.path(), harness.Program(n.t, "ip"), "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	harness.Output(n.t, cmd)
}

// forward sets a sysctl of the namespace's own.
func (n *namespace) forward() {
	harness.Run(n.t, "nsenter", "--net="+n.path(), "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
}

func (n *namespace) close() {
	n.holder.Process.Kill()
	n.holder.Wait()
}

// cgroupTrees are the two hierarchies that have no controller. A host's systemd needs a group in each.
var cgroupTrees = []string{"/sys/fs/cgroup/systemd", "/sys/fs/cgroup/unified"}

const cgroupPrefix = "caserver-lab-"

// checkMachine also removes the empty groups of a test that was killed.
func checkMachine(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Fatal("the lab needs root")
	}
	for _, tree := range cgroupTrees {
		if _, err := os.Stat(tree); err != nil {
			t.Fatalf("the lab needs the hybrid cgroup layout, in which %s holds no controller; boot with systemd.unified_cgroup_hierarchy=0", tree)
		}
		groups, _ := filepath.Glob(filepath.Join(tree, cgroupPrefix+"*"))
		for _, group := range groups {
			owner, _, _ := strings.Cut(strings.TrimPrefix(filepath.Base(group), cgroupPrefix), "-")
			if pid, _ := strconv.Atoi(owner); syscall.Kill(pid, 0) != nil {
				removeCgroup(group)
			}
		}
	}
}

// removeCgroup allows for processes that were killed and have not quite ended.
func removeCgroup(group string) (err error) {
	children, _ := os.ReadDir(group)
	for _, child := range children {
		if child.IsDir() {
			removeCgroup(filepath.Join(group, child.Name()))
		}
	}
	for range 100 {
		if err = syscall.Rmdir(group); err != syscall.EBUSY {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	return err
}

// machineSettings reads the sysctls that a kubelet, kube-proxy or systemd would set, and lists the cgroups
// that a kubelet or the lab would make.
func machineSettings(groups string) map[string]string {
	settings := map[string]string{}
	for _, name := range strings.Fields(`vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/pid_max
		kernel/core_pattern kernel/keys/root_maxkeys kernel/keys/root_maxbytes fs/file-max fs/nr_open net/ipv4/ip_forward
		net/netfilter/nf_conntrack_max`) {
		value, _ := os.ReadFile("/proc/sys/" + name)
		settings[name] = string(value)
	}
	trees, _ := filepath.Glob("/sys/fs/cgroup/*")
	for _, tree := range trees {
		entries, _ := os.ReadDir(tree)
		for _, entry := range entries {
			name := entry.Name()
			if entry.IsDir() && (strings.HasPrefix(name, "kube") || strings.HasPrefix(name, "k8s") || strings.HasPrefix(name, groups)) {
				settings[tree] += name + " "
			}
		}
	}
	return settings
}
