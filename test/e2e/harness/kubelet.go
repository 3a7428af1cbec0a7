//go:build e2e

package harness

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	"caserver/internal/kubeadm"
)

const nobody = 65534

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: %s
healthzPort: 0
containerRuntimeEndpoint: unix://%s
runtimeRequestTimeout: 1h
makeIPTablesUtilChains: false
failSwapOn: false
rotateCertificates: %t
authentication: {x509: {clientCAFile: %q}}
`

// A Kubelet is a real kubelet that gets as far as its client certificate. It then waits for a container
// runtime that never answers, so it runs no pod, serves nothing and changes nothing on the machine.
type Kubelet struct {
	*Process
	// CurrentCertificate is its kubelet-client-current.pem, when it rotates its own certificate.
	CurrentCertificate string
}

// NewKubelet prepares a kubelet that uses the node's kubelet.conf and leaves renewal to others.
func (n *Node) NewKubelet() *Kubelet {
	n.cluster.t.Helper()
	return n.newKubelet(kubeletDir(n.cluster.t), false, "--kubeconfig="+n.Path("kubelet.conf"))
}

// NewBootstrappingKubelet prepares a kubelet that has only a bootstrap token and the node's pki/ca.crt.
// It asks the cluster's endpoint for its certificate, and rotates it.
func (n *Node) NewBootstrappingKubelet(token string) *Kubelet {
	t := n.cluster.t
	t.Helper()
	dir := kubeletDir(t)
	bootstrap := WriteFile(t, filepath.Join(dir, "bootstrap-kubelet.conf"), fmt.Sprintf(`apiVersion: v1
kind: Config
clusters: [{name: c, cluster: {server: "https://%s", certificate-authority: %q}}]
users: [{name: u, user: {token: %q}}]
contexts: [{name: bootstrap, context: {cluster: c, user: u}}]
current-context: bootstrap
`, n.cluster.Endpoint, n.Path(kubeadm.CAByName(kubeadm.KubernetesCA).CertificatePath()), token))
	return n.newKubelet(dir, true, "--bootstrap-kubeconfig="+bootstrap, "--kubeconfig="+filepath.Join(dir, "kubelet.conf"))
}

func (n *Node) newKubelet(dir string, rotate bool, args ...string) *Kubelet {
	t := n.cluster.t
	t.Helper()
	socket := filepath.Join(dir, "runtime.sock")
	connections := silentRuntime(t, socket)
	config := WriteFile(t, filepath.Join(dir, "config.yaml"), fmt.Sprintf(kubeletConfig, n.IP, socket, rotate, n.Path("pki/ca.crt")))
	command := slices.Concat(confinement(), []string{
		Program(t, "kubelet"), "--config=" + config, "--hostname-override=" + n.Name,
		"--root-dir=" + filepath.Join(dir, "root"), "--cert-dir=" + filepath.Join(dir, "pki"),
	}, args)
	p := NewProcess(t, "kubelet on "+n.Name, command[0], command[1:]...)
	// It ignores SIGTERM while it waits for the runtime.
	p.Grace = 0
	p.Ready = func() error {
		if connections.Load() == 0 {
			return errors.New("it has not called its runtime")
		}
		return nil
	}
	return &Kubelet{Process: p, CurrentCertificate: filepath.Join(dir, "pki/kubelet-client-current.pem")}
}

// confinement takes from root's kubelet every right but that of reading the node's files.
func confinement() []string {
	if os.Geteuid() != 0 {
		return nil
	}
	id := strconv.Itoa(nobody)
	return []string{
		"unshare", "--mount", "--uts", "--ipc", "--cgroup",
		"setpriv", "--reuid", id, "--regid", id, "--clear-groups", "--pdeathsig", "KILL",
		"--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search",
	}
}

// kubeletDir is short, since it holds a socket, and belongs to the kubelet's account.
func kubeletDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "kubelet")
	Check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	if os.Geteuid() == 0 {
		Check(t, os.Chown(dir, nobody, nobody))
	}
	return dir
}

// silentRuntime completes the HTTP/2 handshake and says no more. It returns the count of open connections.
func silentRuntime(t testing.TB, socket string) *atomic.Int64 {
	t.Helper()
	listener, err := net.Listen("unix", socket)
	Check(t, err)
	t.Cleanup(func() { listener.Close() })
	Check(t, os.Chmod(socket, 0o666))
	emptySettingsFrame := []byte{0, 0, 0, 4, 0, 0, 0, 0, 0}
	open := new(atomic.Int64)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			open.Add(1)
			go func() {
				defer open.Add(-1)
				defer conn.Close()
				conn.Write(emptySettingsFrame)
				io.Copy(io.Discard, conn)
			}()
		}
	}()
	return open
}
