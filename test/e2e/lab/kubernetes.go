//go:build e2e

package lab

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"caserver/test/e2e/harness"
)

// A Release is a version of Kubernetes, by the folder that scripts/install.sh puts it in.
type Release string

// The releases that the lab has.
const (
	Previous Release = "kubernetes-1.33"
	Current  Release = "conda"
)

func (r Release) program(name string) string { return path.Join(string(r), "bin", name) }

const pauseImage = "example.com/pause:1"

// The machine's cgroup controllers are read-only here, which runc accepts only when told that it is rootless.
const (
	runcWrapper      = "#!/bin/sh\nexec runc --rootless=true \"$@\"\n"
	containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "` + pauseImage + `"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.BinaryName = "/opt/runc"
`
)

// kubeletUnit is that of kubeadm's packages, with the flags that keep the kubelet away from the cgroup controllers.
const kubeletUnit = `[Unit]
StartLimitIntervalSec=0
Requires=kubelet-sysctls.service
After=kubelet-sysctls.service
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
Environment=KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=/usr/local/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS \
    --cgroups-per-qos=false --enforce-node-allocatable= --cgroup-driver=cgroupfs --fail-swap-on=false \
    --image-gc-high-threshold=100 --eviction-hard=
Restart=always
RestartSec=10
[Install]
WantedBy=multi-user.target
`

// A kubelet sets three sysctls of the whole machine unless they have the values that it wants, so at each boot
// plain files with those values are mounted over them.
const (
	sysctlsScript = `#!/bin/sh -e
ln -s /dev/null /dev/kmsg
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
	file=$(mktemp -p /run)
	echo "${setting#*=}" >"$file"
	mount --bind "$file" "/proc/sys/${setting%=*}"
done
`
	sysctlsUnit = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/opt/kubelet-sysctls\n"
)

// kubeadmWrapper lets the manual's commands run as they stand. The check of the kernel wants its config file, and
// there are no add-ons, since kube-proxy would set the machine's sysctls.
const kubeadmWrapper = `#!/bin/sh
case "$1 $2" in
"init phase") ;;
"init "*) set -- "$@" --ignore-preflight-errors=SystemVerification --skip-phases=addon ;;
"upgrade apply") set -- "$@" --ignore-preflight-errors=SystemVerification,CoreDNSUnsupportedPlugins,CoreDNSMigration ;;
"join "* | "upgrade node") set -- "$@" --ignore-preflight-errors=SystemVerification ;;
esac
exec /opt/programs/%s "$@"
`

const podNetwork = `{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp",
	"ipam": {"type": "host-local", "subnet": "%s", "dataDir": "/run/cni", "routes": [{"dst": "0.0.0.0/0"}]}}]}`

// AddNode boots a host as it is before kubeadm runs: with containerd, a kubelet that waits, and a pod network.
func (l *Lab) AddNode(name, ip string, release Release) *Host {
	l.t.Helper()
	h := l.AddHost(name, ip)
	h.Write("/opt/runc", runcWrapper)
	h.Write("/opt/kubelet-sysctls", sysctlsScript)
	h.Write("/etc/containerd/config.toml", containerdConfig)
	h.Write("/etc/cni/net.d/lab.conflist", fmt.Sprintf(podNetwork, h.podRange()))
	h.Write("/etc/systemd/system/kubelet.service", kubeletUnit)
	h.Write("/etc/systemd/system/kubelet-sysctls.service", sysctlsUnit)
	h.Run("systemctl daemon-reload; systemctl -q enable kubelet; systemctl -q enable --now containerd")
	h.importImage(l.programImage(pauseImage, "pause", l.shared("pause")))
	h.InstallKubeadm(release)
	h.InstallKubelet(release)
	return h
}

// InstallKubeadm gives the host a release's kubeadm and kubectl.
func (h *Host) InstallKubeadm(release Release) {
	h.Write("/opt/bin/kubeadm", fmt.Sprintf(kubeadmWrapper, release.program("kubeadm")))
	h.link("kubectl", release.program("kubectl"))
	h.link("helm", "bin/helm")
}

// InstallKubelet gives the host a release's kubelet, and does not restart the one that runs.
func (h *Host) InstallKubelet(release Release) { h.link("kubelet", release.program("kubelet")) }

func (h *Host) link(name, program string) {
	os.Remove(h.Path("opt/bin/" + name))
	harness.Check(h.lab.t, os.Symlink("/opt/programs/"+program, h.Path("opt/bin/"+name)))
}

// PullImages gives the host the images that its kubeadm names. Those of programs that are not listed only pause.
func (h *Host) PullImages(release Release, programs ...string) {
	l := h.lab
	l.t.Helper()
	for name := range strings.FieldsSeq(h.Run(`kubeadm config images list --kubernetes-version "$(kubeadm version -o short)"`)) {
		program, _, _ := strings.Cut(path.Base(name), ":")
		source := filepath.Join(harness.ProgramsDir(l.t), release.program(program))
		switch {
		case program == "pause" || program == "kube-proxy" || program == "coredns":
			source = l.shared("pause")
		case !strings.Contains(strings.Join(programs, " "), program):
			continue
		case program == "etcd":
			source = harness.Program(l.t, "etcd-3.6")
		}
		h.importImage(l.programImage(name, program, source))
	}
}

// PullImposter gives the host an image whose program goes by a name, and only pauses.
func (h *Host) PullImposter(image, program string) {
	h.importImage(h.lab.programImage(image, program, h.lab.shared("pause")))
}

func (h *Host) importImage(archive string) {
	h.lab.t.Helper()
	h.Run("ctr -n k8s.io images import /share/" + filepath.Base(archive))
}

var (
	// A kubelet that stops a container, as it does when a probe fails, gives it the 30 s of kubeadm's manifests.
	stoppedOnPurpose = regexp.MustCompile(`(?:StopContainer for \\"(\w{64})\\" with timeout (?:[0-9]|[12][0-9]) |(?:StopPodSandbox for|Kill container) \\"(\w{64})\\")`)
	containerCreated = regexp.MustCompile(`within sandbox \\"(\w{64}).*ContainerMetadata\{Name:([\w-]+),.* returns container id \\"(\w{64})`)
	containerEnded   = regexp.MustCompile(`"shim disconnected" id=(\w{64})`)
)

// Journal returns what the host has logged since a moment, narrowed by further arguments of journalctl.
func (h *Host) Journal(since time.Time, arguments string) string {
	h.lab.t.Helper()
	return h.Run(fmt.Sprintf("journalctl -q -o short-precise --since @%.3f %s", float64(since.UnixMilli())/1000, arguments))
}

// Crashes lists the containers and units that have ended since a moment without being told to.
func (h *Host) Crashes(since time.Time) (crashes []string) {
	h.lab.t.Helper()
	names, sandboxes, stopped := map[string]string{}, map[string]string{}, map[string]bool{}
	for _, match := range containerCreated.FindAllStringSubmatch(h.Journal(time.UnixMilli(1), "-u containerd"), -1) {
		sandboxes[match[3]], names[match[3]] = match[1], match[2]
	}
	for line := range strings.Lines(h.Journal(since, "-u containerd")) {
		if match := stoppedOnPurpose.FindStringSubmatch(line); match != nil {
			stopped[match[1]+match[2]] = true
		} else if match := containerEnded.FindStringSubmatch(line); match != nil && names[match[1]] != "" {
			if id := match[1]; !stopped[id] && !stopped[sandboxes[id]] {
				crashes = append(crashes, names[id]+": "+line)
			}
		}
	}
	for line := range strings.Lines(h.Journal(since, "_PID=1")) {
		if strings.Contains(line, "Scheduled restart job") || strings.Contains(line, "Main process exited") {
			crashes = append(crashes, line)
		}
	}
	return crashes
}
