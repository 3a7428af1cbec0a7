package agent

import (
	"cmp"
	"net"
	"path/filepath"
	"slices"
	"strconv"

	"caserver/internal/kubeadm"
	"caserver/openapi"
)

const (
	kubeletProfile        = "kubelet"
	kubeletServingProfile = "kubelet-serving"
	kubeletClientFile     = "kubelet-client-current.pem"
)

var kubeSignerLeaf = kubeadm.Leaf{Path: "kube-signer.conf", Profile: "kube-signer", LocalServer: true}

// planKubeadm lays out the files of kubeadm that the node's profiles fill.
func (p *plan) planKubeadm() {
	leaves := kubeadm.Leaves
	// The file is what remembers --kube-signer, until the agent itself deletes it.
	wasWithdrawn := slices.Contains(p.state.Withdrawn, kubeSignerLeaf.Profile)
	if p.options.KubeSigner || wasWithdrawn || (file{path: p.path(kubeSignerLeaf.Path)}).exists() {
		leaves = append(slices.Clone(leaves), kubeSignerLeaf)
	}
	for _, leaf := range leaves {
		l := p.addLeaf(leaf.Profile)
		if l == nil {
			continue
		}
		l.ca.addStore(bundlePEM{file{path: p.path(kubeadm.CAByName(l.CA).CertificatePath())}})
		if leaf.IsKubeconfig() {
			p.planKubeconfig(l, leaf)
		} else {
			l.stores = append(l.stores, newPair(p.path(leaf.CertificatePath()), p.path(leaf.KeyPath()), nil))
		}
	}
	if path := p.kubeletFile("kubelet-server-current.pem"); path != "" {
		if l := p.addLeaf(kubeletServingProfile); l != nil {
			l.stores, l.selfRenewing = append(l.stores, pemStore(path, path, nil)), true
		}
	}
	if etcd := p.cas[kubeadm.EtcdCA]; etcd != nil && p.hasRole(openapi.Etcd) {
		etcd.crls = append(etcd.crls, file{path: p.path(kubeadm.EtcdRevocationList)})
	}
	if p.assignment.ServiceAccount != nil {
		p.accountKeys = &accountKeys{
			private: file{path: p.path(kubeadm.ServiceAccountKey), private: true},
			public:  file{path: p.path(kubeadm.ServiceAccountPublicKeys)},
		}
	}
}

// kubeletCertDir returns "" where the agent cannot tell which kubelet is the node's.
func (p *plan) kubeletCertDir() string {
	dir := p.options.Config.KubeletCertDir
	for _, kubelet := range p.processes.of(kubeletProgram) {
		dir = cmp.Or(dir, kubelet.flag("cert-dir"))
	}
	if dir == "" && p.options.Dir == kubeadm.StandardDir {
		dir = "/var/lib/kubelet/pki"
	}
	if !filepath.IsAbs(dir) {
		return ""
	}
	return dir
}

// kubeletFile returns the path of a certificate that the kubelet has made for itself, or "".
func (p *plan) kubeletFile(name string) string {
	dir := p.kubeletCertDir()
	if path := filepath.Join(dir, name); dir != "" && (file{path: path}).exists() {
		return path
	}
	return ""
}

func (p *plan) planKubeconfig(l *managedLeaf, leaf kubeadm.Leaf) {
	k := &kubeconfig{file: file{path: p.path(leaf.Path), private: true}}
	k.wanted = kubeadm.Kubeconfig{Cluster: p.assignment.Cluster, User: l.Subject.CommonName}
	if k.written, _ = kubeadm.ParseKubeconfig(k.read()); k.written != nil {
		k.wanted = *k.written
	}
	if server := p.serverFor(leaf); k.written == nil || k.written.Server == p.state.Servers[l.Name] || k.written.Server == server {
		k.wanted.Server, k.ownServer = server, true
	}
	l.kubeconfig = k

	if len(k.wanted.CA) == 0 && k.wanted.CAFile != "" {
		l.ca.addStore(bundlePEM{file{path: p.path(k.wanted.CAFile)}})
	} else {
		l.ca.addStore(k)
	}

	// A kubelet that has a certificate of its own prefers it to the embedded one, which kubeadm then replaces by a path.
	if l.Name == kubeletProfile && k.wanted.CertificateFile == "" {
		if own := p.kubeletFile(kubeletClientFile); own != "" {
			k.wanted.Certificate, k.wanted.Key, k.wanted.CertificateFile, k.wanted.KeyFile = nil, nil, own, own
		}
	}
	if len(k.wanted.Certificate) > 0 || k.wanted.CertificateFile == "" || k.wanted.KeyFile == "" {
		l.stores = append(l.stores, k)
		return
	}
	store := pemStore(p.path(k.wanted.CertificateFile), p.path(k.wanted.KeyFile), nil)
	_, l.selfRenewing = store.(kubeletPEM)
	l.stores = append(l.stores, store)
}

func (p *plan) serverFor(leaf kubeadm.Leaf) string {
	if !leaf.LocalServer || !p.hasRole(openapi.ControlPlane) {
		return "https://" + p.assignment.Endpoint
	}
	return "https://" + net.JoinHostPort(hostOf(p.assignment.Node, p.assignment.IPs), strconv.Itoa(p.state.APIPort))
}

// hostOf is where a node is dialled.
func hostOf(name string, ips []string) string {
	if len(ips) > 0 {
		return ips[0]
	}
	return name
}
