//go:build e2e

// Package kubeadm_test builds whole kubeadm clusters in the lab, with the commands of docs/kubeadm.md.
package kubeadm_test

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"caserver/test/e2e/harness"
	"caserver/test/e2e/lab"
)

const (
	serviceIP  = "192.0.2.2"
	balancerIP = "192.0.2.3"
)

// addresses follow those of the manual.
var addresses = map[string]string{
	"cp1": "192.0.2.11", "cp2": "192.0.2.12", "cp3": "192.0.2.13", "w1": "192.0.2.21", "w2": "192.0.2.22",
	"etcd1": "192.0.2.31", "etcd2": "192.0.2.32", "etcd3": "192.0.2.33",
}

var controlPlanePrograms = []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"}

// A cluster is a lab with caserver on one host and haproxy on another.
type cluster struct {
	*lab.Lab
	t *testing.T
	// admin is the service's host, where the administrator's commands run.
	admin *lab.Host
	nodes map[string]*lab.Host
	// placeholders holds what the last token's command printed.
	placeholders *strings.Replacer
	skipping     bool
}

const postgresUnit = `[Service]
User=postgres
StateDirectory=postgres
RuntimeDirectory=postgresql
ExecStart=/bin/sh -ec 'bin=$$(ls -d /usr/lib/postgresql/*/bin | tail -n 1); $$bin/initdb -D /var/lib/postgres/data -A trust -E UTF8; \
    echo "host all all 0.0.0.0/0 trust" >>/var/lib/postgres/data/pg_hba.conf; exec $$bin/postgres -D /var/lib/postgres/data -h 0.0.0.0'
`

func newCluster(t *testing.T) *cluster {
	c := &cluster{Lab: lab.New(t, map[string]string{"ca.example.com": serviceIP, "k8s.example.com": balancerIP}), t: t, nodes: map[string]*lab.Host{}}
	c.admin = c.AddHost("ca", serviceIP)
	c.admin.Write("/etc/systemd/system/postgres.service", postgresUnit)
	c.admin.Run("systemctl start postgres")
	c.admin.Await("psql -h 127.0.0.1 -U postgres -c 'CREATE DATABASE caserver'")
	c.admin.Run(`install -d -m 700 /etc/caserver
		(umask 077; openssl rand -base64 32 >/etc/caserver/master.key)
		printf '%s\n' CASERVER_DATABASE_URL=postgres://postgres@127.0.0.1/caserver CASERVER_TLS_NAME=ca.example.com >/etc/caserver/server.env
		caserver init --quiet --database-url postgres://postgres@127.0.0.1/caserver --master-key-file /etc/caserver/master.key
		cp deployments/systemd/caserver.service /etc/systemd/system/
		systemctl -q enable --now caserver`)
	c.admin.Await("caserver service status")

	balancer := c.AddHost("balancer", balancerIP)
	config := regexp.MustCompile("(?s)```haproxy\n(.*?)```").FindStringSubmatch(c.manual("The cluster"))
	balancer.Write("/etc/haproxy/haproxy.cfg", config[1])
	balancer.Run("systemctl start haproxy")
	return c
}

// boot starts a node's host, with the images of some programs.
func (c *cluster) boot(name string, release lab.Release, programs ...string) *lab.Host {
	h := c.AddNode(name, addresses[name], release)
	h.PullImages(release, programs...)
	h.Env = []string{"KUBECONFIG=/etc/kubernetes/admin.conf"}
	c.nodes[name] = h
	return h
}

func (c *cluster) manual(section string) string {
	_, text, found := strings.Cut(string(harness.ReadFile(c.t, harness.RepositoryPath("docs/kubeadm.md"))), "\n## "+section+"\n")
	if !found {
		c.t.Fatalf("the manual has no section %q", section)
	}
	text, _, _ = strings.Cut(text, "\n## ")
	return text
}

// A command is a line of the manual, and the host of its prompt.
type command struct{ host, line string }

// commands returns those of a section, after pairs of replacements that apply them to another node.
func (c *cluster) commands(section string, replacements ...string) (found []command) {
	text := strings.NewReplacer(replacements...).Replace(c.manual(section))
	for _, match := range regexp.MustCompile(`(?m)^    (\w+)[#$] (.*)$`).FindAllStringSubmatch(text, -1) {
		found = append(found, command{match[1], match[2]})
	}
	if len(found) == 0 {
		c.t.Fatalf("section %q of the manual has no command", section)
	}
	return found
}

// as gives the replacements that turn the manual's node into another.
func as(example, node string) []string {
	return []string{example, node, addresses[example], addresses[node]}
}

func (c *cluster) follow(commands ...command) {
	c.t.Helper()
	for _, step := range commands {
		began := time.Now()
		switch {
		case strings.Contains(step.line, "token create"):
			c.createToken(step.line)
		case step.host == "admin":
			c.admin.Run(step.line)
		case strings.Contains(step.line, "=TOKEN"):
			c.nodes[step.host].Run(c.placeholders.Replace(step.line))
		default:
			c.nodes[step.host].Run(step.line)
		}
		c.t.Logf("%s# %s (%s)", step.host, step.line, time.Since(began).Round(100*time.Millisecond))
	}
}

func (c *cluster) createToken(line string) {
	var token, description bytes.Buffer
	cmd := c.admin.Command(line)
	cmd.Stdout, cmd.Stderr = &token, &description
	hash := regexp.MustCompile(`caserver agent install .* --trust-sha256 (\w+)`)
	if err := cmd.Run(); err != nil || !hash.Match(description.Bytes()) {
		c.t.Fatalf("%s: %v\n%s", line, err, &description)
	}
	c.placeholders = strings.NewReplacer("=TOKEN", "="+strings.TrimSpace(token.String()), "HASH", hash.FindStringSubmatch(description.String())[1])
}

// awaitQuiet waits until a rotation could start with nobody blocking it.
func (c *cluster) awaitQuiet() {
	c.t.Helper()
	c.admin.Await("caserver cluster rotate prod --dry-run >plan; cat plan; ! grep -q 'Blocked by' plan")
}

func (c *cluster) awaitReady(nodes ...string) {
	c.t.Helper()
	for _, node := range nodes {
		c.nodes["cp1"].Await("kubectl wait --timeout 5s --for condition=Ready node/" + node)
	}
}

// wantLogs starts a pod on a node and reads its log, which needs the scheduler, the kubelet, and the API server's
// certificate for kubelets.
func (c *cluster) wantLogs(node string) {
	c.t.Helper()
	name := fmt.Sprintf("hello-%d", time.Now().UnixMilli())
	cp1 := c.nodes["cp1"]
	cp1.Await(fmt.Sprintf(`kubectl run %s --image example.com/pause:1 --overrides '{"spec": {"nodeSelector": {"kubernetes.io/hostname": %q}, "tolerations": [{"operator": "Exists"}]}}' -- %[1]s`, name, node))
	cp1.Await(fmt.Sprintf("kubectl logs %s | grep -x %[1]s", name))
	cp1.Run("kubectl delete --grace-period 1 pod " + name)
}

// step runs a part of a test that builds on the parts before it. A failure ends the whole test, while the lab is still up.
// LAB_FROM names a later step to go to straight after the first.
func (c *cluster) step(name string, run func()) {
	c.t.Helper()
	if c.skipping && name != os.Getenv("LAB_FROM") {
		return
	}
	c.skipping = len(c.nodes) == 0 && os.Getenv("LAB_FROM") != ""
	began := time.Now()
	c.t.Logf("--- %s", name)
	if run(); c.t.Failed() {
		c.t.FailNow()
	}
	c.t.Logf("--- %s took %s", name, time.Since(began).Round(time.Second))
}

// shareMachine lets the rest of a test run beside others, since it times nothing. In a long run some does.
func shareMachine(t *testing.T) {
	if os.Getenv("LAB_ROUNDS") == "" {
		t.Parallel()
	}
}

func wantText(t *testing.T, got string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(got, want) {
			t.Errorf("want %q in:\n%s", want, got)
		}
	}
}
