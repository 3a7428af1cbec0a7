// Package kubeadm knows the files that kubeadm keeps under /etc/kubernetes: it names, reads and checks them,
// and describes a running cluster from them.
package kubeadm

import (
	"strings"

	"caserver/openapi"
)

// The CAs of a Kubernetes cluster, by the service's names for them.
const (
	KubernetesCA = "kubernetes"
	EtcdCA       = "etcd"
	FrontProxyCA = "front-proxy"
)

// Paths are relative to the root of a tree, the folder that holds pki and the kubeconfigs.
const (
	ServiceAccountKey        = "pki/sa.key"
	ServiceAccountPublicKeys = "pki/sa.pub"
	// EtcdRevocationList is the agent's addition to kubeadm's files.
	EtcdRevocationList = "pki/etcd/crl.der"
)

// A CA is one of kubeadm's authorities.
type CA struct {
	Name string
	// Path lacks the extension.
	Path string
}

// CAs lists kubeadm's authorities.
var CAs = []CA{{KubernetesCA, "pki/ca"}, {EtcdCA, "pki/etcd/ca"}, {FrontProxyCA, "pki/front-proxy-ca"}}

// CAByName returns kubeadm's CA of that name, or the zero CA if kubeadm has no file for it.
func CAByName(name string) CA {
	for _, ca := range CAs {
		if ca.Name == name {
			return ca
		}
	}
	return CA{}
}

// CertificatePath is the file of the CA's bundle.
func (c CA) CertificatePath() string { return c.Path + ".crt" }

// KeyPath is the file of the CA's key, which a node of caserver does not have.
func (c CA) KeyPath() string { return c.Path + ".key" }

// A Leaf is one of kubeadm's certificates: a pair of files, or a kubeconfig.
type Leaf struct {
	// Path is a kubeconfig's file, or a pair's without the extension.
	Path    string
	Profile string
	CA      string
	// Roles are those of the nodes that hold it.
	Roles []string
	// CommonName has NODE in place of the node's name.
	CommonName   string
	Organization string
	Usages       []openapi.Usage
	// LocalServer marks a kubeconfig that a control-plane node points at its own API server, not at the endpoint.
	LocalServer bool
}

var (
	controlPlane = []string{openapi.ControlPlane}
	etcd         = []string{openapi.Etcd}
	kubelets     = []string{openapi.ControlPlane, openapi.Worker}

	serverOnly = []openapi.Usage{openapi.UsageServer}
	clientOnly = []openapi.Usage{openapi.UsageClient}
	bothUsages = []openapi.Usage{openapi.UsageServer, openapi.UsageClient}
)

// Leaves lists kubeadm's certificates.
var Leaves = []Leaf{
	{"pki/apiserver", "apiserver", KubernetesCA, controlPlane, "kube-apiserver", "", serverOnly, false},
	{"pki/apiserver-kubelet-client", "apiserver-kubelet-client", KubernetesCA, controlPlane, "kube-apiserver-kubelet-client", "kubeadm:cluster-admins", clientOnly, false},
	{"pki/front-proxy-client", "front-proxy-client", FrontProxyCA, controlPlane, "front-proxy-client", "", clientOnly, false},
	{"pki/etcd/server", "etcd-server", EtcdCA, etcd, "NODE", "", bothUsages, false},
	{"pki/etcd/peer", "etcd-peer", EtcdCA, etcd, "NODE", "", bothUsages, false},
	{"pki/etcd/healthcheck-client", "etcd-healthcheck-client", EtcdCA, etcd, "kube-etcd-healthcheck-client", "", clientOnly, false},
	{"pki/apiserver-etcd-client", "etcd-client", EtcdCA, controlPlane, "kube-apiserver-etcd-client", "", clientOnly, false},
	{"admin.conf", "admin", KubernetesCA, controlPlane, "kubernetes-admin", "kubeadm:cluster-admins", clientOnly, false},
	{"super-admin.conf", "super-admin", KubernetesCA, controlPlane, "kubernetes-super-admin", "system:masters", clientOnly, false},
	{"kubelet.conf", "kubelet", KubernetesCA, kubelets, "system:node:NODE", "system:nodes", clientOnly, true},
	{"controller-manager.conf", "controller-manager", KubernetesCA, controlPlane, "system:kube-controller-manager", "", clientOnly, true},
	{"scheduler.conf", "scheduler", KubernetesCA, controlPlane, "system:kube-scheduler", "", clientOnly, true},
}

// IsKubeconfig reports whether certificate and key are inside one kubeconfig.
func (l Leaf) IsKubeconfig() bool { return strings.HasSuffix(l.Path, ".conf") }

// CertificatePath is the file that holds the certificate.
func (l Leaf) CertificatePath() string { return l.file(".crt") }

// KeyPath is the file that holds the key.
func (l Leaf) KeyPath() string { return l.file(".key") }

// RequestPath is where kubeadm certs generate-csr puts the request.
func (l Leaf) RequestPath() string { return l.Path + ".csr" }

func (l Leaf) file(extension string) string {
	if l.IsKubeconfig() {
		return l.Path
	}
	return l.Path + extension
}

// CommonNameFor is the certificate's CN on the given node.
func (l Leaf) CommonNameFor(node string) string {
	return strings.Replace(l.CommonName, "NODE", node, 1)
}
