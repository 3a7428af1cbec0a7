package kubeadm

import (
	"bytes"
	"fmt"
	"net"
	"path"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"caserver/openapi"
)

// JoinKubeconfig is the file with which the agent lets a worker join: kubeadm's discovery file.
const JoinKubeconfig = "caserver/join.conf"

// ConfigOptions are the settings of a kubeadm config that the service's records do not hold.
type ConfigOptions struct {
	KubernetesVersion string
	PodSubnets        []string
	// APIPort is that of each node's own API server.
	APIPort int
}

type object = map[string]any

// apiServerArgs let an API server restart unnoticed. On SIGTERM it fails /readyz and goes on serving for longer
// than haproxy's default checks take to find that out, and then it ends its watches in place of waiting for them.
var apiServerArgs = []object{
	{"name": "shutdown-delay-duration", "value": "8s"},
	{"name": "shutdown-watch-termination-grace-period", "value": "1s"},
}

// Config returns the kubeadm config of one node as YAML documents. A control-plane node's serves for both kubeadm
// init and kubeadm join, each of which takes the documents that it needs.
func Config(cluster *openapi.Cluster, node *openapi.Assignment, options ConfigOptions) ([]byte, error) {
	has := func(role string) bool { return slices.Contains(node.Roles, role) }
	switch {
	case cluster.Kind != openapi.ClusterKindKubernetes:
		return nil, fmt.Errorf("cluster %q is not a Kubernetes cluster, so it has no kubeadm config", cluster.Name)
	case !has(openapi.ControlPlane) && !has(openapi.Etcd) && !has(openapi.Worker):
		return nil, fmt.Errorf("node %q has none of the roles control-plane, etcd and worker; add one with: caserver node update", node.Node)
	case (has(openapi.ControlPlane) || has(openapi.Etcd)) && len(node.IPs) == 0:
		return nil, needsAddress(cluster, node.Node)
	}
	registration := object{"name": node.Node}
	if !has(openapi.ControlPlane) && !has(openapi.Etcd) {
		return marshalDocuments(joinDocument(registration, JoinKubeconfig))
	}

	shared := document("ClusterConfiguration", object{"clusterName": cluster.Name})
	if options.KubernetesVersion != "" {
		shared["kubernetesVersion"] = options.KubernetesVersion
	}
	// A stacked member is kubeadm's to add to its cluster.
	shared["etcd"] = localEtcd()
	if !has(openapi.ControlPlane) || !has(openapi.Etcd) {
		var err error
		if shared["etcd"], err = externalEtcd(cluster, node); err != nil {
			return nil, err
		}
	}
	local := object{"advertiseAddress": node.IPs[0], "bindPort": options.APIPort}
	first := document("InitConfiguration", object{"nodeRegistration": registration, "localAPIEndpoint": local})
	if !has(openapi.ControlPlane) {
		return marshalDocuments(first, shared)
	}

	networking := object{"serviceSubnet": strings.Join(cluster.ServiceCIDRs, ","), "dnsDomain": cluster.DNSDomain}
	if len(options.PodSubnets) > 0 {
		networking["podSubnet"] = strings.Join(options.PodSubnets, ",")
	}
	apiServer := object{"extraArgs": apiServerArgs}
	if len(cluster.ExtraNames) > 0 {
		apiServer["certSANs"] = cluster.ExtraNames
	}
	shared["controlPlaneEndpoint"], shared["networking"], shared["apiServer"] = cluster.Endpoint, networking, apiServer
	// With no CA key on the node, kubeadm wants kubelet.conf to be there, and its checks want it not to be.
	join := joinDocument(object{"name": node.Node, "ignorePreflightErrors": []string{"FileAvailable--etc-kubernetes-kubelet.conf"}}, "admin.conf")
	join["controlPlane"] = object{"localAPIEndpoint": local}
	return marshalDocuments(first, shared, join)
}

// localEtcd describes the node's own member, which refuses revoked clients and peers.
func localEtcd(args ...object) object {
	crl := path.Join(StandardDir, EtcdRevocationList)
	return object{"local": object{"extraArgs": append(args, object{"name": "client-crl-file", "value": crl}, object{"name": "peer-crl-file", "value": crl})}}
}

// externalEtcd describes the members that run on hosts of their own: to one of them, or to a control-plane node.
func externalEtcd(cluster *openapi.Cluster, node *openapi.Assignment) (object, error) {
	var endpoints, members []string
	for _, peer := range append(slices.Clone(node.Peers), openapi.Peer{Name: node.Node, Roles: node.Roles, IPs: node.IPs}) {
		if !slices.Contains(peer.Roles, openapi.Etcd) {
			continue
		}
		if len(peer.IPs) == 0 {
			return nil, needsAddress(cluster, peer.Name)
		}
		endpoints = append(endpoints, "https://"+net.JoinHostPort(peer.IPs[0], "2379"))
		members = append(members, peer.Name+"=https://"+net.JoinHostPort(peer.IPs[0], "2380"))
	}
	slices.Sort(members)
	switch {
	case slices.Contains(node.Roles, openapi.Etcd):
		return localEtcd(object{"name": "initial-cluster", "value": strings.Join(members, ",")}), nil
	case len(endpoints) == 0:
		return nil, fmt.Errorf("cluster %q has no etcd node. Give node %q the role etcd, or register the members first", cluster.Name, node.Node)
	}
	client := path.Join(StandardDir, "pki/apiserver-etcd-client")
	return object{"external": object{
		"endpoints": endpoints, "caFile": path.Join(StandardDir, CAByName(EtcdCA).CertificatePath()), "certFile": client + ".crt", "keyFile": client + ".key",
	}}, nil
}

func needsAddress(cluster *openapi.Cluster, node string) error {
	return fmt.Errorf("node %q has no address for kubeadm to advertise; add one with: caserver node update %s -c %s --ip ADDRESS", node, node, cluster.Name)
}

func document(kind string, fields object) object {
	fields["apiVersion"], fields["kind"] = "kubeadm.k8s.io/v1beta4", kind
	return fields
}

func joinDocument(registration object, kubeconfig string) object {
	return document("JoinConfiguration", object{
		"nodeRegistration": registration, "discovery": object{"file": object{"kubeConfigPath": path.Join(StandardDir, kubeconfig)}},
	})
}

func marshalDocuments(documents ...object) ([]byte, error) {
	texts := make([][]byte, len(documents))
	for i, document := range documents {
		var err error
		if texts[i], err = yaml.Marshal(document); err != nil {
			return nil, err
		}
	}
	return bytes.Join(texts, []byte("---\n")), nil
}
