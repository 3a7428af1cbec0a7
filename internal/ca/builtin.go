package ca

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"caserver/internal/pki"
)

// The built-in profiles that other rules refer to.
const (
	APIServerProfile      = "apiserver"
	NodeProfile           = "node"
	KubeletProfile        = "kubelet"
	KubeletServingProfile = "kubelet-serving"
	UserProfile           = "user"
	SuperAdminProfile     = "super-admin"
	EtcdPeerProfile       = "etcd-peer"
	// ServingProfile exists in the system cluster only.
	ServingProfile = "serving"
)

// Unwatched lists the profiles whose certificates are meant to lapse: they neither alert nor hold up a rotation.
var Unwatched = []string{UserProfile, SuperAdminProfile}

const (
	day        = 24 * time.Hour
	defaultTTL = 90 * day
	// MaxLeafTTL is the longest that any profile may sign for.
	MaxLeafTTL = 365 * day

	// NodeUserPrefix starts the Kubernetes user name of every kubelet.
	NodeUserPrefix = "system:node:"
)

var (
	server = []pki.Usage{pki.UsageServer}
	client = []pki.Usage{pki.UsageClient}
	both   = []pki.Usage{pki.UsageServer, pki.UsageClient}

	controlPlane = []string{ControlPlane}
	etcd         = []string{Etcd}
	kubelets     = []string{ControlPlane, Worker}

	everyAddress = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
)

// builtIns has kubeadm's subjects and usages, so that RBAC, etcd users and front-proxy flags keep working.
var builtIns = []Profile{
	{Name: APIServerProfile, CA: KubernetesCA, Roles: controlPlane, Usages: server, CommonName: "kube-apiserver", Names: NodeAndAPIServerNames},
	{Name: "apiserver-kubelet-client", CA: KubernetesCA, Roles: controlPlane, Usages: client, CommonName: "kube-apiserver-kubelet-client", Group: "kubeadm:cluster-admins"},
	{Name: "controller-manager", CA: KubernetesCA, Roles: controlPlane, Usages: client, CommonName: "system:kube-controller-manager"},
	{Name: "scheduler", CA: KubernetesCA, Roles: controlPlane, Usages: client, CommonName: "system:kube-scheduler"},
	{Name: "admin", CA: KubernetesCA, Roles: controlPlane, Usages: client, CommonName: "kubernetes-admin", Group: "kubeadm:cluster-admins"},
	{Name: SuperAdminProfile, CA: KubernetesCA, Roles: controlPlane, Usages: client, CommonName: "kubernetes-super-admin", Group: "system:masters", TTL: day, TokenOnly: true},
	{Name: "kube-signer", CA: KubernetesCA, Roles: controlPlane, Usages: client, CommonName: "caserver:kube-signer"},
	{Name: KubeletProfile, CA: KubernetesCA, Roles: kubelets, Usages: client, CommonName: NodeUserPrefix + NodeName, Group: "system:nodes"},
	{Name: KubeletServingProfile, CA: KubernetesCA, Roles: kubelets, Usages: server, CommonName: NodeUserPrefix + NodeName, Group: "system:nodes", Names: NodeNames},
	{Name: UserProfile, CA: KubernetesCA, Usages: client, Allow: Allow{CommonNames: []string{"**"}}, Names: RequestNames, TTL: day},
	// etcd dials itself and its peers with these two, so they need both usages.
	{Name: "etcd-server", CA: EtcdCA, Roles: etcd, Usages: both, CommonName: NodeName, Names: NodeAndLoopbackNames},
	{Name: EtcdPeerProfile, CA: EtcdCA, Roles: etcd, Usages: both, CommonName: NodeName, Names: NodeAndLoopbackNames},
	{Name: "etcd-healthcheck-client", CA: EtcdCA, Roles: etcd, Usages: client, CommonName: "kube-etcd-healthcheck-client"},
	{Name: "etcd-client", CA: EtcdCA, Roles: controlPlane, Usages: client, CommonName: "kube-apiserver-etcd-client"},
	{Name: "front-proxy-client", CA: FrontProxyCA, Roles: controlPlane, Usages: client, CommonName: "front-proxy-client"},
	{Name: NodeProfile, CA: NodeCA, Usages: client, CommonName: NodeName},
	{Name: ServingProfile, CA: ServingCA, Usages: server, Allow: Allow{DNSNames: []string{"**"}, IPRanges: everyAddress}, Wildcards: true, Names: RequestNames},
}

// BuiltIns returns the profiles that the cluster comes with.
func (c *Cluster) BuiltIns() []*Profile {
	var profiles []*Profile
	for _, p := range builtIns {
		if !slices.Contains(c.CANames(), p.CA) {
			continue
		}
		p.BuiltIn, p.Approval, p.MaxTTL = true, ApprovalAuto, p.TTL
		if p.TTL == 0 {
			p.TTL, p.MaxTTL = defaultTTL, MaxLeafTTL
		}
		profiles = append(profiles, &p)
	}
	return profiles
}

// IsBuiltIn reports whether some kind of cluster has a built-in profile of that name.
func IsBuiltIn(name string) bool {
	return slices.ContainsFunc(builtIns, func(p Profile) bool { return p.Name == name })
}

// IsReservedSubject reports whether Kubernetes or a built-in profile gives meaning to a CN or O.
func IsReservedSubject(name string) bool {
	name = strings.ToLower(strings.TrimSpace(name))
	return strings.HasPrefix(name, "system:") || slices.ContainsFunc(builtIns, func(p Profile) bool { return name != "" && p.CommonName == name })
}
