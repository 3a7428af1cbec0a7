//go:build e2e

package kubeadm_test

import (
	"testing"

	"caserver/test/e2e/lab"
)

// standaloneKubelet runs static pods and belongs to no cluster.
const standaloneKubelet = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
address: 127.0.0.1
staticPodPath: /etc/kubernetes/manifests
`

func TestAClusterWithEtcdOnHostsOfItsOwnIsRotated(t *testing.T) {
	c := newCluster(t)
	members := []string{"etcd1", "etcd2", "etcd3"}
	var u *user
	c.step("etcd", func() {
		c.follow(c.commands("The cluster")...)
		for _, name := range members {
			c.follow(c.commands("etcd on hosts of its own", as("etcd1", name)...)[0])
		}
		for _, name := range members {
			h := c.boot(name, lab.Current, "etcd")
			// The agent's unit starts on a host that has never run a kubelet.
			h.Run("test ! -e /var/lib/kubelet")
			c.follow(c.commands("etcd on hosts of its own", as("etcd1", name)...)[1:]...)
			h.Write("/etc/kubelet.yaml", standaloneKubelet)
			h.Write("/etc/default/kubelet", "KUBELET_KUBECONFIG_ARGS=\nKUBELET_CONFIG_ARGS=--config=/etc/kubelet.yaml\n")
			h.Run("systemctl start kubelet")
		}
	})
	c.step("control plane", func() {
		only := []string{"control-plane,etcd", "control-plane"}
		for _, name := range []string{"cp1", "cp2", "cp3"} {
			c.boot(name, lab.Current, controlPlanePrograms...)
		}
		c.boot("w1", lab.Current)
		first := c.commands("The first node", only...)
		c.follow(first[:len(first)-1]...)
		// Here the kubelets also have serving certificates, which only kube-signer can get them.
		c.nodes["cp1"].Run(`printf '%s\n' --- 'apiVersion: kubelet.config.k8s.io/v1beta1' 'kind: KubeletConfiguration' 'serverTLSBootstrap: true' >>kubeadm.yaml`)
		c.follow(first[len(first)-1])
		c.follow(c.commands("More control-plane nodes", only...)...)
		c.follow(c.commands("More control-plane nodes", append(as("cp2", "cp3"), only...)...)...)
		c.follow(c.commands("Workers")...)
		c.awaitReady("cp1", "cp2", "cp3", "w1")
		// One member serves its health on a port of its own. kubeadm's checks want it on the client port, so this comes last.
		etcd3 := c.nodes["etcd3"]
		etcd3.Run(`manifest=/etc/kubernetes/manifests/etcd.yaml
			sed '/--listen-client-urls/a\    - --listen-client-http-urls=https://127.0.0.1:2382' $manifest >manifest; mv manifest $manifest`)
		etcd3.Await("ss -Hltn 'sport = 2382' | grep LISTEN")
		c.awaitQuiet()
		u = c.newUser()
	})
	// The third member speaks only gRPC on that port.
	c.step("revocation", func() { u.revokeUnnoticed(members[:2]...) })
	c.step("rotations", func() {
		wantText(t, c.admin.Run("caserver ca rotate etcd -c prod --dry-run"), "etcd, 2 times on etcd1, etcd2, etcd3")
		u.rotateEverything()
		c.wantLogs("w1")
		c.nodes["w1"].Run("curl -sS --cacert /etc/kubernetes/pki/ca.crt https://192.0.2.21:10250/healthz | grep Unauthorized")
	})
}
