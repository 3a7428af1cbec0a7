//go:build e2e

package kubeadm_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"caserver/test/e2e/harness"
	"caserver/test/e2e/lab"
)

var stackedPrograms = append([]string{"etcd"}, controlPlanePrograms...)

func TestAStackedClusterIsBuiltRotatedUpgradedAndRejoined(t *testing.T) {
	c := newCluster(t)
	var u *user
	c.step("set-up", func() {
		c.buildStacked(lab.Previous)
		u = c.newUser()
		c.wantLogs("w1")
	})
	c.step("dry run", func() {
		plan := c.admin.Run("caserver ca rotate etcd -c prod --dry-run")
		wantText(t, plan, "etcd, 2 times on cp1, cp2, cp3", "apiserver, 2 times on cp1, cp2, cp3", "scheduler, 2 times")
		if strings.Contains(plan, "kubelet") || strings.Contains(plan, "Warning") {
			t.Errorf("the plan is:\n%s", plan)
		}
		wantText(t, c.admin.Run("caserver cluster rotate prod --dry-run"), "apiserver, 3 times", "kubelet, 3 times on cp1, cp2, cp3, w1")
	})
	c.step("revocation", func() { u.revokeUnnoticed("cp1", "cp2", "cp3") })
	c.step("rotations", func() {
		began, old := time.Now(), c.keptCredentials()
		u.rotateEverything("etcd")
		c.wantLogs("w1")
		c.wantRefused(old)
		c.wantOneAtATime(began)
	})
	shareMachine(t)
	c.step("loss of power", c.losePower)
	c.step("init phases", c.runInitPhases)
	c.step("upgrade", c.upgrade)
	c.step("reset and join", c.resetAndJoin)
	c.step("pods", c.runShippedPods)
	c.step("the user still works", func() {
		harness.Eventually(t, "a write", u.write)
		c.awaitQuiet()
		// One member has been upgraded by each command, and one has joined again.
		c.revokeEtcdClient(time.Minute, "cp1", "cp2", "cp3")
		for _, h := range c.nodes {
			h.Run("caserver check /etc/kubernetes; test -z \"$(find /etc/kubernetes -name '*ca.key')\"")
		}
	})
}

func (c *cluster) buildStacked(release lab.Release) {
	for _, name := range []string{"cp1", "cp2", "cp3"} {
		c.boot(name, release, stackedPrograms...)
	}
	c.boot("w1", release)
	c.follow(c.commands("The cluster")...)
	first, worker := c.commands("The first node"), c.commands("Workers")
	if len(first) > 5 || len(worker[2:]) > 2 || !strings.Contains(worker[1].line, "token create") {
		c.t.Errorf("the first node takes %d commands, and a worker %d after its token", len(first), len(worker[2:]))
	}
	c.follow(first...)
	c.follow(c.commands("More control-plane nodes")...)
	c.follow(c.commands("More control-plane nodes", as("cp2", "cp3")...)...)
	c.follow(worker...)
	c.awaitReady("cp1", "cp2", "cp3", "w1")
	for _, name := range []string{"cp1", "cp2", "cp3"} {
		c.nodes[name].Await("curl -fsS http://127.0.0.1:8444/readyz")
	}
	c.awaitQuiet()
}

// keptCredentials copies what a thief would, and returns its folder on cp1.
func (c *cluster) keptCredentials() string {
	return c.nodes["cp1"].Run(`dir=$(mktemp -d -p /root); cd /etc/kubernetes
		cp admin.conf pki/apiserver-etcd-client.* pki/etcd/ca.crt pki/sa.key "$dir"; echo "$dir"`)
}

func (c *cluster) wantRefused(dir string) {
	cp1 := c.nodes["cp1"]
	harness.Refused(c.t, cp1.Command("kubectl --kubeconfig "+dir+"/admin.conf get --raw /api"), "Unauthorized")
	const askEtcd = "curl -fsS --cacert /etc/kubernetes/pki/etcd/ca.crt --cert %s/apiserver-etcd-client.crt --key %[1]s/apiserver-etcd-client.key https://192.0.2.11:2379/health"
	cp1.Run(fmt.Sprintf(askEtcd, "/etc/kubernetes/pki"))
	// A member that reads a CRL may close the connection before its alert arrives, which curl reports in several ways.
	harness.Refused(c.t, cp1.Command(fmt.Sprintf(askEtcd, dir)), "curl: (")
	cp1.Run("! cmp -s " + dir + "/sa.key /etc/kubernetes/pki/sa.key")
	// Pods are handed the new CA alone.
	cp1.Await(`kubectl get configmap kube-root-ca.crt -o 'jsonpath={.data.ca\.crt}' | cmp - /etc/kubernetes/pki/ca.crt`)
}

// An outage runs from the start of a restart until the program is healthy. Its times are RFC 3339 in UTC.
type outage struct{ node, from, until string }

// outages reads the restarts of each program from the agents' logs.
func (c *cluster) outages(since time.Time) map[string][]outage {
	outages := map[string][]outage{}
	event := regexp.MustCompile(`time=(\S+) level=INFO msg=(?:restarting services="?([\w, -]+?)"? in_place|"runs with the new files" service=(\S+))`)
	for name, h := range c.nodes {
		began := map[string]string{}
		for _, match := range event.FindAllStringSubmatch(h.Journal(since, "-u caserver-agent"), -1) {
			for program := range strings.SplitSeq(match[2], ", ") {
				began[program] = match[1]
			}
			if program := match[3]; began[program] != "" && program != "" {
				outages[program], began[program] = append(outages[program], outage{name, began[program], match[1]}), ""
			}
		}
	}
	return outages
}

// wantOneAtATime fails if a program was ever down on two nodes at once.
func (c *cluster) wantOneAtATime(since time.Time) {
	outages := c.outages(since)
	for _, program := range []string{"etcd", "apiserver", "controller-manager", "scheduler", "kubelet"} {
		if len(outages[program]) == 0 {
			c.t.Errorf("no restart of %s was logged", program)
		}
		for _, a := range outages[program] {
			for _, b := range outages[program] {
				if a.node < b.node && a.from < b.until && b.from < a.until {
					c.t.Errorf("%s was down twice at once: %v and %v", program, a, b)
				}
			}
		}
	}
}

// losePower cuts the power of a node that holds the leases and has stopped its API server.
func (c *cluster) losePower() {
	began := time.Now()
	c.admin.Run("caserver ca rotate etcd -c prod --detach")
	var victim *lab.Host
	harness.Eventually(c.t, "a node to stop its API server", func() error {
		for _, name := range []string{"cp1", "cp2", "cp3"} {
			victim = c.nodes[name]
			if _, err := victim.Try("curl -ks https://127.0.0.1:6443/livez"); err != nil {
				return nil
			}
		}
		return fmt.Errorf("all three serve")
	})
	victim.PowerOff()
	time.Sleep(30 * time.Second)
	for _, h := range c.nodes {
		if h != victim && strings.Contains(h.Journal(began, "-u caserver-agent"), "msg=restarting") {
			c.t.Errorf("%s restarted while %s was off", h.Name, victim.Name)
		}
	}
	victim.PowerOn()
	wantText(c.t, c.admin.Run("caserver ca rotation status etcd -c prod --watch"), "done")
	c.awaitReady(victim.Name)
	c.wantLogs(victim.Name)
}
