package policy

import (
	"slices"
	"strings"
	"time"

	"caserver/openapi"
)

// The built-in profiles that other rules refer to.
const (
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

// ServiceAccountKeyType is the default, since not every consumer of a key set takes ECDSA.
const ServiceAccountKeyType = openapi.KeyTypeRSA2048

// ServiceAccountRoles are the roles whose nodes hold the service-account key.
var ServiceAccountRoles = controlPlane

const (
	day        = 24 * time.Hour
	defaultTTL = 90 * day
	longestTTL = 365 * day

	// nodeName stands for the node's name in a built-in CN.
	nodeName = "{node}"
	// NodeUserPrefix starts the Kubernetes user name of every kubelet.
	NodeUserPrefix = "system:node:"
)

// A nameSource says where a certificate's SANs come from.
type nameSource int

const (
	noNames nameSource = iota
	requestNames
	nodeNames
	nodeAndLoopbackNames
	nodeAndAPIServerNames
)

var (
	server = []openapi.Usage{openapi.UsageServer}
	client = []openapi.Usage{openapi.UsageClient}
	both   = []openapi.Usage{openapi.UsageServer, openapi.UsageClient}

	controlPlane = []string{openapi.ControlPlane}
	etcd         = []string{openapi.Etcd}
	kubelets     = []string{openapi.ControlPlane, openapi.Worker}
)

// builtIns has kubeadm's subjects and usages, so that RBAC, etcd users and front-proxy flags keep working.
var builtIns = []Profile{
	{Name: "apiserver", CA: KubernetesCA, Roles: controlPlane, Usages: server, commonName: "kube-apiserver", names: nodeAndAPIServerNames},
	{Name: "apiserver-kubelet-client", CA: KubernetesCA, Roles: controlPlane, Usages: client, commonName: "kube-apiserver-kubelet-client", group: "kubeadm:cluster-admins"},
	{Name: "controller-manager", CA: KubernetesCA, Roles: controlPlane, Usages: client, commonName: "system:kube-controller-manager"},
	{Name: "scheduler", CA: KubernetesCA, Roles: controlPlane, Usages: client, commonName: "system:kube-scheduler"},
	{Name: "admin", CA: KubernetesCA, Roles: controlPlane, Usages: client, commonName: "kubernetes-admin", group: "kubeadm:cluster-admins"},
	{Name: SuperAdminProfile, CA: KubernetesCA, Roles: controlPlane, Usages: client, commonName: "kubernetes-super-admin", group: "system:masters", TTL: day, TokenOnly: true},
	{Name: "kube-signer", CA: KubernetesCA, Roles: controlPlane, Usages: client, commonName: "caserver:kube-signer"},
	{Name: KubeletProfile, CA: KubernetesCA, Roles: kubelets, Usages: client, commonName: NodeUserPrefix + nodeName, group: "system:nodes"},
	{Name: KubeletServingProfile, CA: KubernetesCA, Roles: kubelets, Usages: server, commonName: NodeUserPrefix + nodeName, group: "system:nodes", names: nodeNames},
	{Name: UserProfile, CA: KubernetesCA, Usages: client, Allow: Allow{CommonNames: []string{"**"}}, names: requestNames, TTL: day},
	// etcd dials itself and its peers with these two, so they need both usages.
	{Name: "etcd-server", CA: EtcdCA, Roles: etcd, Usages: both, commonName: nodeName, names: nodeAndLoopbackNames},
	{Name: EtcdPeerProfile, CA: EtcdCA, Roles: etcd, Usages: both, commonName: nodeName, names: nodeAndLoopbackNames},
	{Name: "etcd-healthcheck-client", CA: EtcdCA, Roles: etcd, Usages: client, commonName: "kube-etcd-healthcheck-client"},
	{Name: "etcd-client", CA: EtcdCA, Roles: controlPlane, Usages: client, commonName: "kube-apiserver-etcd-client"},
	{Name: "front-proxy-client", CA: FrontProxyCA, Roles: controlPlane, Usages: client, commonName: "front-proxy-client"},
	{Name: NodeProfile, CA: NodeCA, Usages: client, commonName: nodeName},
	{Name: ServingProfile, CA: ServingCA, Usages: server, Allow: Allow{DNSNames: []string{"**"}, IPRanges: everyAddress}, Wildcards: true, names: requestNames},
}

// BuiltIns returns the profiles that the cluster comes with.
func (c *Cluster) BuiltIns() []*Profile {
	var profiles []*Profile
	for _, p := range builtIns {
		if !slices.Contains(c.CANames(), p.CA) {
			continue
		}
		p.BuiltIn, p.Approval, p.MaxTTL = true, openapi.ApprovalAuto, p.TTL
		if p.TTL == 0 {
			p.TTL, p.MaxTTL = defaultTTL, longestTTL
		}
		profiles = append(profiles, &p)
	}
	return profiles
}

// reservedSubject reports whether Kubernetes or a built-in profile gives meaning to a CN or O.
func reservedSubject(name string) bool {
	name = strings.ToLower(strings.TrimSpace(name))
	return strings.HasPrefix(name, "system:") || slices.ContainsFunc(builtIns, func(p Profile) bool { return name != "" && p.commonName == name })
}
