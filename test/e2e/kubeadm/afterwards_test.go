//go:build e2e

package kubeadm_test

import (
	"strings"
	"time"

	"caserver/test/e2e/harness"
	"caserver/test/e2e/lab"
)

// runInitPhases runs phases of kubeadm init on a node whose CAs have been replaced.
func (c *cluster) runInitPhases() {
	cp1 := c.nodes["cp1"]
	const digest = "cd /etc/kubernetes; cat ./*.conf pki/*.* pki/etcd/*.crt | sha256sum"
	before := cp1.Run(digest)
	for _, phase := range []string{"certs all", "kubeconfig all", "upload-config all", "bootstrap-token", "mark-control-plane"} {
		cp1.Run("kubeadm init phase " + phase + " --config kubeadm.yaml")
	}
	if out := cp1.Run("kubeadm certs check-expiration"); strings.Contains(out, "MISSING") || cp1.Run(digest) != before {
		c.t.Errorf("kubeadm must find all its files, and change none:\n%s", out)
	}

	// A token makes super-admin.conf work again, while the agent runs.
	const asSuperAdmin = "kubectl --kubeconfig /etc/kubernetes/super-admin.conf get --raw /api"
	harness.Refused(c.t, cp1.Command(asSuperAdmin), "Unauthorized")
	c.follow(command{"admin", "caserver token create enroll -c prod --node cp1"}, command{"cp1", "CASERVER_TOKEN=TOKEN caserver agent --once"})
	cp1.Run(asSuperAdmin)
}

func (c *cluster) upgrade() {
	for name, h := range c.nodes {
		h.InstallKubeadm(lab.Current)
		if name == "w1" {
			h.PullImages(lab.Current)
		} else {
			h.PullImages(lab.Current, stackedPrograms...)
		}
	}
	commands := c.commands("Upgrading")
	c.follow(commands[0], commands[1], c.commands("Upgrading", "cp2", "cp3")[1], commands[2])
	for _, h := range c.nodes {
		h.InstallKubelet(lab.Current)
		h.Run("systemctl restart kubelet")
	}
	cp1 := c.nodes["cp1"]
	cp1.Await(`test "$(kubectl get nodes --no-headers | grep -c ' Ready .* v1\.34')" = 4`)
	wantText(c.t, cp1.Run("kubectl get --raw /version; cat /etc/kubernetes/manifests/kube-apiserver.yaml"), "v1.34", "--shutdown-delay-duration")
	c.wantLogs("w1")
}

func (c *cluster) resetAndJoin() {
	cp1, w1 := c.nodes["cp1"], c.nodes["w1"]
	commands := c.commands("Resetting a node")
	c.follow(commands[0], c.commands("Resetting a node", "cp3", "w1")[0])
	cp1.Run("kubectl delete node cp3 w1")
	for _, name := range []string{"cp3", "w1"} {
		c.admin.Await("caserver node show " + name + " -c prod | grep 'kubeadm reset'")
		c.nodes[name].Run("systemctl restart caserver-agent")
	}
	time.Sleep(3 * time.Second)
	for _, name := range []string{"cp3", "w1"} {
		if left := c.nodes[name].Run("find /etc/kubernetes/pki /var/lib/kubelet /etc/kubernetes/admin.conf /etc/kubernetes/kubelet.conf -type f 2>/dev/null || true"); left != "" {
			c.t.Errorf("after its reset, %s has:\n%s", name, left)
		}
	}

	// A control-plane node joins by the manual, and the workers with kubeadm's own tokens: one that was reset, with
	// no word to its agent, and one that has no agent until it has joined.
	c.follow(commands[1:]...)
	join := cp1.Run("kubeadm token create --print-join-command")
	w1.Run(join)
	w2 := c.boot("w2", lab.Current)
	worker := c.commands("Workers", as("w1", "w2")...)
	c.follow(worker[0])
	w2.Run(join)
	c.follow(worker[1:3]...)
	c.awaitReady("cp3", "w1", "w2")

	// And one whose agent is told first.
	w2.Run("kubeadm reset --force")
	cp1.Run("kubectl delete node w2")
	c.admin.Await("caserver node show w2 -c prod | grep 'kubeadm reset'")
	w2.Run("caserver agent install; " + join)
	c.awaitReady("w2")
	for _, node := range []string{"cp3", "w1", "w2"} {
		c.wantLogs(node)
	}
}

// runShippedPods runs kube-signer as a static pod and a second caserver from the chart.
func (c *cluster) runShippedPods() {
	cp1, w1 := c.nodes["cp1"], c.nodes["w1"]
	for _, name := range []string{"cp1", "cp2", "cp3"} {
		c.nodes[name].Run("systemctl -q disable --now kube-signer")
	}
	cp1.PullCaserver("docker.io/library/caserver:dev")
	cp1.Run("cp deployments/kube-signer/static-pod.yaml /etc/kubernetes/manifests/kube-signer.yaml")
	cp1.Await("curl -fsS http://127.0.0.1:8444/readyz")
	// Only that pod can sign this.
	w1.Run("printf 'serverTLSBootstrap: true\\n' >>/var/lib/kubelet/config.yaml; systemctl restart kubelet")
	w1.Await("openssl verify -CAfile /etc/kubernetes/pki/ca.crt -untrusted /var/lib/kubelet/pki/kubelet-server-current.pem /var/lib/kubelet/pki/kubelet-server-current.pem")
	c.wantLogs("w1")

	for _, name := range []string{"w1", "w2"} {
		c.nodes[name].PullCaserver("docker.io/library/caserver:dev")
	}
	c.admin.Run("psql -h 127.0.0.1 -U postgres -c 'CREATE DATABASE chart'")
	cp1.Run(`openssl rand -base64 32 >master.key
		kubectl create namespace pki
		kubectl label namespace pki pod-security.kubernetes.io/enforce=restricted
		kubectl -n pki create secret generic caserver --from-file master.key --from-literal 'database-url=postgres://postgres@` + serviceIP + `/chart?sslmode=disable'
		helm install caserver deployments/helm/caserver -n pki --set image.tag=dev --set 'tls.names={ca.example.com}' --wait --timeout 3m`)
	wantText(c.t, cp1.Run(`token=$(kubectl -n pki exec deploy/caserver -- caserver recover-admin)
		kubectl -n pki exec deploy/caserver -- caserver service trust >trust.pem
		for address in $(kubectl -n pki get pods -o 'jsonpath={.items[*].status.podIP}'); do
			curl -fsS --cacert trust.pem --resolve "ca.example.com:8443:$address" -H "Authorization: Bearer $token" \
				-X PUT -d '{"endpoint": "k8s.example.com"}' -o /dev/null -w '%{http_code} ' https://ca.example.com:8443/v1/clusters/other
		done`), "201 200")
}
