//go:build e2e

package harness

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"caserver/openapi"
)

// A NodeSpec names a node. Role etcd gives it an etcd member, and role control-plane an API server.
type NodeSpec struct {
	Name  string
	Roles []string
}

// Stacked describes a control-plane node that is also an etcd member.
func Stacked(name string) NodeSpec {
	return NodeSpec{name, []string{openapi.ControlPlane, openapi.Etcd}}
}

// ControlPlane describes a control-plane node without etcd.
func ControlPlane(name string) NodeSpec { return NodeSpec{name, []string{openapi.ControlPlane}} }

// EtcdOnly describes an external etcd member.
func EtcdOnly(name string) NodeSpec { return NodeSpec{name, []string{openapi.Etcd}} }

// Worker describes a node that runs only a kubelet.
func Worker(name string) NodeSpec { return NodeSpec{name, []string{openapi.Worker}} }

// A ClusterSpec says which processes a Cluster has.
type ClusterSpec struct {
	Nodes []NodeSpec
	// Etcd is the program: etcd-3.7 by default, or etcd-3.4.
	Etcd string
	// CRL is the path, within each node's Dir, of the DER CRL that etcd checks clients and peers against.
	CRL string
}

// A Cluster is a control plane whose nodes each have a loopback address and a kubeadm tree of their own.
type Cluster struct {
	Name string
	// Endpoint is the IP:PORT of a load balancer in front of the API servers.
	Endpoint string
	// The ports are the same on every node, and the usual ones unless something else listens on all addresses.
	APIPort, EtcdPort, PeerPort int
	Nodes                       []*Node

	t testing.TB
}

// A Node is one machine of a Cluster.
type Node struct {
	NodeSpec
	IP string
	// Dir stands for /etc/kubernetes.
	Dir string
	// Etcd and APIServer are nil on a node without their role. Every control-plane node has a
	// ControllerManager; Cluster.Start leaves it to the test to start one, and no more.
	Etcd, APIServer, ControllerManager *Process

	cluster *Cluster
}

// NewCluster lays out a cluster with empty trees. Fill them, then call Start.
func NewCluster(t testing.TB, spec ClusterSpec) *Cluster {
	t.Helper()
	network := fmt.Sprintf("127.%d.%d.", 1+rand.N(250), rand.N(256))
	balancer := network + "250"
	c := &Cluster{Name: "prod", t: t}
	c.APIPort, c.EtcdPort, c.PeerPort = freePort(t, balancer, 6443), freePort(t, balancer, 2379), freePort(t, balancer, 2380)
	c.Endpoint = hostPort(balancer, c.APIPort)
	for i, node := range spec.Nodes {
		c.Nodes = append(c.Nodes, &Node{NodeSpec: node, IP: network + strconv.Itoa(i+1), Dir: t.TempDir(), cluster: c})
	}
	for _, n := range c.WithRole(openapi.Etcd) {
		n.Etcd = n.newEtcd(cmp.Or(spec.Etcd, "etcd-3.7"), spec.CRL)
	}
	var backends []string
	for _, n := range c.WithRole(openapi.ControlPlane) {
		n.APIServer, n.ControllerManager = n.newAPIServer(), n.newControllerManager()
		backends = append(backends, hostPort(n.IP, c.APIPort))
	}
	balance(t, c.Endpoint, backends)
	return c
}

// Start starts every etcd member and API server that is not running. Like kubeadm init, it then gives
// admin.conf its rights, through the first control-plane node's super-admin.conf.
func (c *Cluster) Start() {
	c.t.Helper()
	var members, apiServers []*Process
	for _, n := range c.WithRole(openapi.Etcd) {
		members = append(members, n.Etcd)
	}
	controlPlane := c.WithRole(openapi.ControlPlane)
	for _, n := range controlPlane {
		apiServers = append(apiServers, n.APIServer)
	}
	Start(members...)
	Start(apiServers...)
	if len(controlPlane) > 0 {
		controlPlane[0].bindAdministrators()
	}
}

// Stop kills every process of the control plane and keeps its data.
func (c *Cluster) Stop() {
	for _, n := range c.Nodes {
		for _, p := range []*Process{n.ControllerManager, n.APIServer, n.Etcd} {
			if p != nil {
				p.Kill()
			}
		}
	}
}

// Node finds a node by its name.
func (c *Cluster) Node(name string) *Node {
	c.t.Helper()
	i := slices.IndexFunc(c.Nodes, func(n *Node) bool { return n.Name == name })
	if i < 0 {
		c.t.Fatalf("the cluster has no node %s", name)
	}
	return c.Nodes[i]
}

// WithRole lists the nodes that have a role.
func (c *Cluster) WithRole(role string) []*Node {
	return slices.DeleteFunc(slices.Clone(c.Nodes), func(n *Node) bool { return !slices.Contains(n.Roles, role) })
}

// Path makes a path within the node's tree absolute.
func (n *Node) Path(path string) string { return filepath.Join(n.Dir, path) }

// APIURL is the address of this node's API server.
func (n *Node) APIURL() string { return "https://" + hostPort(n.IP, n.cluster.APIPort) }

// EtcdURL is the address at which this node's etcd member serves clients.
func (n *Node) EtcdURL() string { return "https://" + hostPort(n.IP, n.cluster.EtcdPort) }

func (n *Node) peerURL() string { return "https://" + hostPort(n.IP, n.cluster.PeerPort) }

// Kubectl prepares kubectl with this node's admin.conf, against this node's API server. A --kubeconfig
// or --server among the arguments takes their place.
func (n *Node) Kubectl(args ...string) *exec.Cmd {
	t := n.cluster.t
	t.Helper()
	return Command(t, "kubectl", append([]string{
		"--kubeconfig", n.Path("admin.conf"), "--server", n.APIURL(), "--cache-dir", t.TempDir(),
	}, args...)...)
}

// Apply runs kubectl apply on a manifest.
func (n *Node) Apply(manifest string) {
	n.cluster.t.Helper()
	cmd := n.Kubectl("apply", "--server-side", "--validate=false", "-f", "-")
	cmd.Stdin = strings.NewReader(manifest)
	Output(n.cluster.t, cmd)
}

func (n *Node) bindAdministrators() {
	t := n.cluster.t
	t.Helper()
	if n.Kubectl("get", "--raw", "/api/v1/namespaces").Run() == nil {
		return
	}
	Output(t, n.Kubectl("--kubeconfig", n.Path("super-admin.conf"), "create", "clusterrolebinding", "kubeadm:cluster-admins",
		"--clusterrole", "cluster-admin", "--group", "kubeadm:cluster-admins"))
	for _, other := range n.cluster.WithRole(openapi.ControlPlane) {
		Eventually(t, "the rights of admin.conf", func() error {
			_, err := Try(other.Kubectl("get", "--raw", "/api/v1/namespaces/default"))
			return err
		})
	}
}

// EtcdHealth asks this node's member for its health, on a new connection. The client is the pair of
// files at a path without extension, such as pki/apiserver-etcd-client in any node's tree.
func (n *Node) EtcdHealth(client string) error {
	pair, err := tls.LoadX509KeyPair(client+".crt", client+".key")
	if err != nil {
		return err
	}
	roots, err := readPool(n.Path("pki/etcd/ca.crt"))
	if err != nil {
		return err
	}
	_, err = Fetch(&tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}, "GET", n.EtcdURL()+"/health", "")
	return err
}
