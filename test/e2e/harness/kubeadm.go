//go:build e2e

package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"caserver/internal/kubeadm"
	"caserver/openapi"
)

// A KubeadmConfig holds the settings that decide kubeadm's certificates.
type KubeadmConfig struct {
	Node, Endpoint string
	// Advertise may not be a loopback address. kubeadm writes it into certificates and never dials it.
	Advertise string
	// ExtraName is one more name for the API server and etcd.
	ExtraName string
	// Algorithm is ECDSA-P256 or RSA-2048.
	Algorithm string
}

// The version and the runtime socket are given so that kubeadm looks for neither.
const kubeadmConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: %q}
nodeRegistration: {name: %q, criSocket: "unix:///etc/kubernetes/no-runtime.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
controlPlaneEndpoint: %q
encryptionAlgorithm: %s
apiServer: {certSANs: [%[5]q]}
etcd: {local: {serverCertSANs: [%[5]q], peerCertSANs: [%[5]q, 127.0.0.1]}}
`

// An overlay lets the mount point be made without touching the machine's /etc.
const inMountNamespace = `set -e
mount -t overlay overlay -o "lowerdir=$1:/etc" /etc
mount --bind "$2" /etc/kubernetes
shift 2
exec "$@"`

// Kubeadm prepares kubeadm, with --config, in a mount namespace where dir is /etc/kubernetes.
func Kubeadm(t testing.TB, dir string, config KubeadmConfig, args ...string) *exec.Cmd {
	t.Helper()
	scratch := t.TempDir()
	Check(t, os.MkdirAll(filepath.Join(scratch, "etc/kubernetes"), 0o755))
	file := WriteFile(t, filepath.Join(scratch, "kubeadm.yaml"),
		fmt.Sprintf(kubeadmConfig, config.Advertise, config.Node, config.Endpoint, config.Algorithm, config.ExtraName))
	return Command(t, "unshare", slices.Concat(
		[]string{"--map-root-user", "--mount", "sh", "-c", inMountNamespace, "sh", filepath.Join(scratch, "etc"), dir, Program(t, "kubeadm")},
		args, []string{"--config", file})...)
}

// KubeadmConfig describes this node to kubeadm, with ECDSA keys.
func (n *Node) KubeadmConfig() KubeadmConfig {
	return KubeadmConfig{
		Node:      n.Name,
		Endpoint:  n.cluster.Endpoint,
		Advertise: "198.51.100" + filepath.Ext(n.IP),
		ExtraName: n.IP,
		Algorithm: "ECDSA-P256",
	}
}

// Kubeadm prepares kubeadm with this node's tree as /etc/kubernetes.
func (n *Node) Kubeadm(args ...string) *exec.Cmd {
	n.cluster.t.Helper()
	return Kubeadm(n.cluster.t, n.Dir, n.KubeadmConfig(), args...)
}

// FillWithKubeadm gives every node the tree that stock kubeadm would, with keys of an algorithm
// (ECDSA-P256 or RSA-2048). The first node must be of the control plane; it makes the CAs.
func (c *Cluster) FillWithKubeadm(algorithm string) {
	c.t.Helper()
	first := c.Nodes[0]
	for _, n := range c.Nodes {
		if n != first {
			for _, path := range sharedFiles() {
				WriteFile(c.t, n.Path(path), ReadFile(c.t, first.Path(path)))
			}
		}
		config := n.KubeadmConfig()
		config.Algorithm = algorithm
		for _, phase := range []string{"certs", "kubeconfig"} {
			Output(c.t, Kubeadm(c.t, n.Dir, config, "init", "phase", phase, "all"))
		}
		n.pointKubeconfigsAtLoopback()
		if !slices.Contains(n.Roles, openapi.ControlPlane) {
			n.dropControlPlaneFiles()
		}
	}
}

func sharedFiles() []string {
	paths := []string{kubeadm.ServiceAccountKey, kubeadm.ServiceAccountPublicKeys}
	for _, ca := range kubeadm.CAs {
		paths = append(paths, ca.CertificatePath(), ca.KeyPath())
	}
	return paths
}

// pointKubeconfigsAtLoopback replaces the advertise address, at which nothing listens.
func (n *Node) pointKubeconfigsAtLoopback() {
	t := n.cluster.t
	t.Helper()
	server := "https://" + n.cluster.Endpoint
	if n.APIServer != nil {
		server = n.APIURL()
	}
	advertised := "https://" + hostPort(n.KubeadmConfig().Advertise, 6443)
	for _, leaf := range kubeadm.Leaves {
		if leaf.IsKubeconfig() {
			WriteFile(t, n.Path(leaf.Path), strings.ReplaceAll(string(ReadFile(t, n.Path(leaf.Path))), advertised, server))
		}
	}
}

func (n *Node) dropControlPlaneFiles() {
	kept := map[string]bool{}
	all := sharedFiles()
	for _, leaf := range kubeadm.Leaves {
		all = append(all, leaf.CertificatePath(), leaf.KeyPath())
		if n.Holds(leaf) {
			kept[leaf.CertificatePath()], kept[leaf.KeyPath()], kept[kubeadm.CAByName(leaf.CA).CertificatePath()] = true, true, true
		}
	}
	for _, path := range all {
		if !kept[path] {
			Check(n.cluster.t, os.RemoveAll(n.Path(path)))
		}
	}
}

// Holds reports whether one of kubeadm's certificates belongs to a role of this node.
func (n *Node) Holds(leaf kubeadm.Leaf) bool {
	return slices.ContainsFunc(leaf.Roles, func(role string) bool { return slices.Contains(n.Roles, role) })
}
