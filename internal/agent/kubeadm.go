package agent

import (
	"cmp"
	"crypto/x509"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/openapi"
)

const (
	kubeletProfile        = "kubelet"
	kubeletServingProfile = "kubelet-serving"
)

var kubeSignerLeaf = kubeadm.Leaf{Path: "kube-signer.conf", Profile: "kube-signer", LocalServer: true}

func (p *pass) path(relative string) string {
	if filepath.IsAbs(relative) {
		return relative
	}
	return filepath.Join(p.options.Dir, relative)
}

func (p *pass) hasRole(role string) bool { return slices.Contains(p.assignment.Roles, role) }

// planKubeadm lays out the files of kubeadm that the node's profiles fill.
func (p *pass) planKubeadm() {
	leaves := kubeadm.Leaves
	if p.options.KubeSigner || (file{path: p.path(kubeSignerLeaf.Path)}).exists() {
		leaves = append(slices.Clone(leaves), kubeSignerLeaf)
	}
	for _, leaf := range leaves {
		h := p.hold(leaf.Profile)
		if h == nil {
			continue
		}
		h.authority.addStore(bundlePEM{file{path: p.path(kubeadm.CAByName(h.CA).CertificatePath())}})
		if leaf.IsKubeconfig() {
			p.planKubeconfig(h, leaf)
		} else {
			h.stores = append(h.stores, newPair(p.path(leaf.CertificatePath()), p.path(leaf.KeyPath()), nil))
		}
	}
	if p.options.KubeSigner && p.holding(kubeSignerLeaf.Profile) == nil {
		p.note("--kube-signer does nothing here, since only a control-plane node gets that profile")
	}
	if path := p.kubeletFile("kubelet-server-current.pem"); path != "" {
		if h := p.hold(kubeletServingProfile); h != nil {
			h.stores, h.selfRenewing = append(h.stores, pemStore(path, path, nil)), true
		}
	}
	if etcd := p.authorities[kubeadm.EtcdCA]; etcd != nil && p.hasRole(openapi.Etcd) {
		etcd.crls = append(etcd.crls, file{path: p.path(kubeadm.EtcdRevocationList)})
	}
	if p.assignment.ServiceAccount != nil {
		p.accountKeys = &accountKeys{
			private: file{path: p.path(kubeadm.ServiceAccountKey), private: true},
			public:  file{path: p.path(kubeadm.ServiceAccountPublicKeys)},
		}
	}
}

// kubeletFile returns the path of a certificate that the kubelet has made for itself, or "".
func (p *pass) kubeletFile(name string) string {
	dir := p.options.Config.KubeletCertDir
	for _, kubelet := range p.running("kubelet") {
		dir = cmp.Or(dir, kubelet.flag("cert-dir"))
	}
	if dir == "" && p.options.Dir == kubeadm.StandardDir {
		dir = "/var/lib/kubelet/pki"
	}
	if path := filepath.Join(dir, name); filepath.IsAbs(dir) && (file{path: path}).exists() {
		return path
	}
	return ""
}

func (p *pass) planKubeconfig(h *holding, leaf kubeadm.Leaf) {
	k := &kubeconfig{file: file{path: p.path(leaf.Path), private: true}}
	k.wanted = kubeadm.Kubeconfig{Cluster: p.assignment.Cluster, User: h.Subject.CommonName}
	if k.written, _ = kubeadm.ParseKubeconfig(k.read()); k.written != nil {
		k.wanted = *k.written
	}
	if server := p.serverFor(leaf); k.written == nil || k.written.Server == p.state.Servers[h.Name] || k.written.Server == server {
		k.wanted.Server, k.ownServer = server, true
	}
	h.kubeconfig = k

	if len(k.wanted.CA) == 0 && k.wanted.CAFile != "" {
		h.authority.addStore(bundlePEM{file{path: p.path(k.wanted.CAFile)}})
	} else {
		h.authority.addStore(k)
	}

	// A kubelet that has a certificate of its own prefers it to the embedded one, which kubeadm then replaces by a path.
	if h.Name == kubeletProfile && k.wanted.CertificateFile == "" {
		if own := p.kubeletFile("kubelet-client-current.pem"); own != "" {
			k.wanted.Certificate, k.wanted.Key, k.wanted.CertificateFile, k.wanted.KeyFile = nil, nil, own, own
		}
	}
	if len(k.wanted.Certificate) > 0 || k.wanted.CertificateFile == "" || k.wanted.KeyFile == "" {
		h.stores = append(h.stores, k)
		return
	}
	store := pemStore(p.path(k.wanted.CertificateFile), p.path(k.wanted.KeyFile), nil)
	_, h.selfRenewing = store.(kubeletPEM)
	h.stores = append(h.stores, store)
}

func (p *pass) serverFor(leaf kubeadm.Leaf) string {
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

// finishKubeconfigs writes the changes that no new certificate or bundle has carried along.
func (p *pass) finishKubeconfigs() {
	for _, h := range p.holdings {
		if h.kubeconfig == nil {
			continue
		}
		if err := h.kubeconfig.flush(); err != nil {
			p.fail("%s: %v", h.Name, err)
		} else if h.kubeconfig.ownServer {
			p.state.Servers[h.Name] = h.kubeconfig.wanted.Server
		}
	}
}

// A kubeconfig is a key store and a trust store in one file, which is not written until it has both.
type kubeconfig struct {
	file
	wanted kubeadm.Kubeconfig
	// written is nil where the file is missing or damaged.
	written *kubeadm.Kubeconfig
	// ownServer is false where the file came with another address than the agent would choose.
	ownServer bool
}

func (k *kubeconfig) load() *credential { return parseCredential(k.wanted.Certificate, k.wanted.Key) }

func (k *kubeconfig) save(c *credential) error {
	k.wanted.Certificate, k.wanted.Key = c.chainPEM(), c.keyPEM
	return k.flush()
}

func (k *kubeconfig) loadTrust() []*x509.Certificate {
	certificates, _ := pki.ParseCertificates(k.wanted.CA)
	return certificates
}

func (k *kubeconfig) saveTrust(certificates []*x509.Certificate) error {
	k.wanted.CA = pki.EncodeChain(certificates)
	return k.flush()
}

func (k *kubeconfig) remove() error {
	k.wanted.Certificate, k.wanted.CertificateFile, k.written = nil, "", nil
	return os.Remove(k.path)
}

func (k *kubeconfig) flush() error {
	next := k.wanted
	if len(next.Certificate) == 0 && next.CertificateFile == "" || reflect.DeepEqual(k.written, &next) {
		return nil
	}
	data, err := next.Marshal()
	if err != nil {
		return err
	}
	if err := k.write(data); err != nil {
		return err
	}
	k.written = &next
	return nil
}
