//go:build e2e

package kubeadm_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"caserver/test/e2e/harness"
	"caserver/test/e2e/lab"
)

var (
	controlPlaneNodes = []string{"cp1", "cp2", "cp3"}
	workerNodes       = []string{"w1", "w2"}
)

const managerManifest = "/etc/kubernetes/manifests/kube-controller-manager.yaml"

func TestAStockClusterIsAdoptedAndABadRestartStopsItsRotation(t *testing.T) {
	shareMachine(t)
	c := newCluster(t)
	c.step("stock kubeadm", c.buildStock)
	c.step("adoption", c.adopt)
	c.step("controller managers that sign", func() {
		harness.Refused(t, c.admin.Command("caserver ca rotate kubernetes -c prod --dry-run"), "shutdown-delay-duration")
		for _, command := range []string{"ca rotate kubernetes -c prod", "cluster rotate prod"} {
			harness.Refused(t, c.admin.Command("caserver "+command), "signs with /etc/kubernetes/pki/ca.key")
		}
		// Each is also given a file that it reads only at its start, for the next step to take away.
		for _, name := range controlPlaneNodes {
			c.nodes[name].Run(`cd /etc/kubernetes/pki; cp front-proxy-ca.crt copy.crt
				sed -E 's/(--cluster-signing-(cert|key)-file=).*/\1/; s/front-proxy-ca.crt/copy.crt/' ` + managerManifest + ` >/root/manifest
				mv /root/manifest ` + managerManifest)
		}
		c.awaitQuiet()
		for _, name := range controlPlaneNodes {
			c.nodes[name].Run("cd /etc/kubernetes/pki; rm ca.key front-proxy-ca.key etcd/ca.key")
		}
	})
	c.step("programs that do not come back", c.failRestarts)
	if os.Getenv("LAB_ROUNDS") != "" {
		c.step("API servers with no shutdown delay", c.rotateWithoutDelay)
	}
}

func (c *cluster) buildStock() {
	for _, name := range controlPlaneNodes {
		c.boot(name, lab.Current, stackedPrograms...)
	}
	cp1 := c.nodes["cp1"]
	key := cp1.Run("kubeadm certs certificate-key")
	cp1.Run(`kubeadm init --kubernetes-version "$(kubeadm version -o short)" --control-plane-endpoint k8s.example.com:6443 --upload-certs --certificate-key ` + key)
	join := cp1.Run("kubeadm token create --print-join-command")
	for _, name := range controlPlaneNodes[1:] {
		c.nodes[name].Run(join + " --control-plane --certificate-key " + key)
	}
	for _, name := range workerNodes {
		c.boot(name, lab.Current).Run(join)
	}
	c.awaitReady("cp1", "cp2", "cp3", "w1", "w2")
}

func (c *cluster) adopt() {
	cp1 := c.nodes["cp1"]
	harness.Run(c.t, "cp", "-a", cp1.Path("/etc/kubernetes"), c.admin.Path("/root/cp1"))
	c.admin.Write("/root/nodes.json", cp1.Run("kubectl get nodes -o json"))
	c.admin.Run("caserver cluster import prod cp1 --nodes nodes.json")
	harness.Refused(c.t, c.admin.Command("caserver ca rotate kubernetes -c prod"), "may still sign")

	// A cluster that runs inside a pod has a kubelet with the same arguments as the node's own.
	w1 := c.nodes["w1"]
	w1.PullImposter("example.com/kind:1", "kubelet")
	cp1.Await(`kubectl run nested --image example.com/kind:1 --override-type strategic --overrides '{"spec": {"nodeName": "w1",
		"volumes": [{"name": "own", "emptyDir": {}}], "containers": [{"name": "nested", "volumeMounts": [{"name": "own", "mountPath": "/etc/kubernetes"}]}]}}' \
		-- --kubeconfig=/etc/kubernetes/kubelet.conf`)
	w1.Await(`test "$(pgrep -c -x kubelet)" = 2`)

	for _, name := range append(controlPlaneNodes, workerNodes...) {
		c.follow(c.commands("Workers", as("w1", name)...)[1:3]...)
	}
	c.admin.Await("caserver ca rotate front-proxy -c prod --dry-run >plan; caserver node list -c prod; test \"$(caserver node list -c prod -o json | grep -c '\"problems\"')\" = 0")
}

// failRestarts starts a rotation in which no controller manager and no worker's kubelet can start again.
func (c *cluster) failRestarts() {
	processes := func(program string, nodes []string) (ids []string) {
		for _, name := range nodes {
			ids = append(ids, c.nodes[name].Run("pgrep -f '^"+program+"' || true"))
		}
		return ids
	}
	for _, name := range controlPlaneNodes {
		c.nodes[name].Run("rm /etc/kubernetes/pki/copy.crt")
	}
	for _, name := range workerNodes {
		c.nodes[name].Write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--no-such-flag\n")
	}
	managers, kubelets := processes("kube-controller-manager", controlPlaneNodes), processes("/usr/local/bin/kubelet", workerNodes)
	c.admin.Run("caserver ca rotate kubernetes -c prod --detach")
	status := c.admin.Await(`caserver ca rotation status kubernetes -c prod >status; cat status
		grep -q 'controller-manager is not healthy after its restart' status; grep -q 'kubelet is not healthy after its restart' status`)
	wantText(c.t, status, "staged")
	replaced := func(before, after []string) (count int) {
		for i := range before {
			if before[i] != after[i] {
				count++
			}
		}
		return count
	}
	if got := [2]int{replaced(managers, processes("kube-controller-manager", controlPlaneNodes)), replaced(kubelets, processes("/usr/local/bin/kubelet", workerNodes))}; got != [2]int{1, 1} {
		c.t.Errorf("%d controller managers and %d kubelets were taken down, want one of each", got[0], got[1])
	}

	for _, name := range controlPlaneNodes {
		c.nodes[name].Run("cd /etc/kubernetes/pki; cp front-proxy-ca.crt copy.crt")
	}
	for _, name := range workerNodes {
		c.nodes[name].Write("/etc/default/kubelet", "")
	}
	wantText(c.t, c.admin.Run("caserver ca rotation status kubernetes -c prod --watch"), "done")
	c.wantLogs("w1")
	// Once for its adoption at most, and once in each phase.
	if restarts := strings.Count(c.nodes["w1"].Journal(time.UnixMilli(1), "-u caserver-agent"), "msg=restarting"); restarts > 4 {
		c.t.Errorf("the kubelet beside the nested one was restarted %d times", restarts)
	}
}

// rotateWithoutDelay holds stock manifests to what the manual says of them: only a connection that is made in the
// instant in which an API server closes its port may fail.
func (c *cluster) rotateWithoutDelay() {
	const restarts = 6
	began := time.Now()
	seen := c.newUser().during(func() { c.admin.Run("caserver ca rotate etcd -c prod") })
	c.t.Logf("it took %s: %d requests, %d failed or slow, the slowest %s", time.Since(began).Round(time.Second), seen.requests, len(seen.faults), seen.slowest)
	faults := c.withoutKnownLimits(began, seen.faults)
	if c.t.Logf("the user noticed: %v", faults); len(faults) > restarts {
		c.t.Error("that is more than one request for each restart")
	}
	c.wantNoCrash(began)
}
