//go:build e2e

package harness

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

func (n *Node) newEtcd(program, crl string) *Process {
	c := n.cluster
	var members []string
	for _, member := range c.WithRole(openapi.Etcd) {
		members = append(members, member.Name+"="+member.peerURL())
	}
	p := NewProcess(c.t, "etcd on "+n.Name, program,
		"--name="+n.Name,
		"--data-dir="+c.t.TempDir()+"/etcd",
		"--initial-cluster="+strings.Join(members, ","),
		"--listen-client-urls="+n.EtcdURL(),
		"--advertise-client-urls="+n.EtcdURL(),
		"--listen-peer-urls="+n.peerURL(),
		"--initial-advertise-peer-urls="+n.peerURL(),
		"--client-cert-auth",
		"--cert-file="+n.Path("pki/etcd/server.crt"),
		"--key-file="+n.Path("pki/etcd/server.key"),
		"--trusted-ca-file="+n.Path("pki/etcd/ca.crt"),
		"--peer-client-cert-auth",
		"--peer-cert-file="+n.Path("pki/etcd/peer.crt"),
		"--peer-key-file="+n.Path("pki/etcd/peer.key"),
		"--peer-trusted-ca-file="+n.Path("pki/etcd/ca.crt"))
	if crl != "" {
		p.Args = append(p.Args, "--client-crl-file="+n.Path(crl), "--peer-crl-file="+n.Path(crl))
	}
	// etcd would wait seven seconds for the API servers' watches, which never end.
	p.Grace = 500 * time.Millisecond
	p.Ready = func() error { return n.EtcdHealth(n.Path("pki/etcd/healthcheck-client")) }
	return p
}

func (n *Node) newAPIServer() *Process {
	c := n.cluster
	var members []string
	for _, member := range c.WithRole(openapi.Etcd) {
		members = append(members, member.EtcdURL())
	}
	p := NewProcess(c.t, "kube-apiserver on "+n.Name, "kube-apiserver",
		"--bind-address="+n.IP,
		"--secure-port="+strconv.Itoa(c.APIPort),
		"--advertise-address="+n.IP,
		"--endpoint-reconciler-type=none",
		"--service-cluster-ip-range=10.96.0.0/12",
		"--shutdown-watch-termination-grace-period=1s",
		"--etcd-servers="+strings.Join(members, ","),
		"--etcd-cafile="+n.Path("pki/etcd/ca.crt"),
		"--etcd-certfile="+n.Path("pki/apiserver-etcd-client.crt"),
		"--etcd-keyfile="+n.Path("pki/apiserver-etcd-client.key"),
		"--tls-cert-file="+n.Path("pki/apiserver.crt"),
		"--tls-private-key-file="+n.Path("pki/apiserver.key"),
		"--client-ca-file="+n.Path("pki/ca.crt"),
		"--kubelet-client-certificate="+n.Path("pki/apiserver-kubelet-client.crt"),
		"--kubelet-client-key="+n.Path("pki/apiserver-kubelet-client.key"),
		"--requestheader-client-ca-file="+n.Path("pki/front-proxy-ca.crt"),
		"--requestheader-allowed-names=front-proxy-client",
		"--requestheader-username-headers=X-Remote-User",
		"--requestheader-group-headers=X-Remote-Group",
		"--proxy-client-cert-file="+n.Path("pki/front-proxy-client.crt"),
		"--proxy-client-key-file="+n.Path("pki/front-proxy-client.key"),
		"--service-account-issuer=https://kubernetes.default.svc.cluster.local",
		"--service-account-key-file="+n.Path("pki/sa.pub"),
		"--service-account-signing-key-file="+n.Path("pki/sa.key"),
		"--authorization-mode=Node,RBAC",
		"--enable-admission-plugins=NodeRestriction",
		"--enable-bootstrap-token-auth")
	p.Grace = 5 * time.Second
	p.Ready = func() error {
		roots, err := readPool(n.Path("pki/ca.crt"))
		if err != nil {
			return err
		}
		_, err = Fetch(&tls.Config{RootCAs: roots}, "GET", n.APIURL()+"/readyz", "")
		return err
	}
	return p
}

// newControllerManager has no signing flags, as under kubeadm with no CA key on the node.
func (n *Node) newControllerManager() *Process {
	p := NewProcess(n.cluster.t, "kube-controller-manager on "+n.Name, "kube-controller-manager",
		"--kubeconfig="+n.Path("controller-manager.conf"),
		"--master="+n.APIURL(),
		"--secure-port=0",
		"--leader-elect=false",
		"--use-service-account-credentials",
		"--root-ca-file="+n.Path("pki/ca.crt"),
		"--service-account-private-key-file="+n.Path("pki/sa.key"),
		"--controllers=csrapproving,csrsigning,csrcleaner,serviceaccount,serviceaccount-token,root-ca-cert-publisher,clusterrole-aggregation")
	p.Ready = func() error {
		log := p.Log()
		if latest := strings.LastIndex(log, `"Starting" version`); latest < 0 || !strings.Contains(log[latest:], "Caches are synced") ||
			strings.Count(log, `"Starting" version`) < p.Starts() {
			return errors.New("its caches are not synced")
		}
		return nil
	}
	return p
}

func readPool(path string) (*x509.CertPool, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return pki.ParsePool(data)
}
