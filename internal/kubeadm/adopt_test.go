package kubeadm

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"caserver/internal/pki"
	"caserver/openapi"
)

// summarize writes an adoption as lines that a test can demand.
func summarize(a *Adoption) string {
	c := a.Cluster
	return fmt.Sprintf("%s %v %s extra=%v complete=%t\n%s", c.Endpoint, c.ServiceCIDRs, c.DNSDomain, c.ExtraNames, a.NodesComplete, summarizeNodes(a.Nodes, a.Warnings))
}

func summarizeNodes(nodes []openapi.ImportedNode, warnings []string) (text string) {
	for _, n := range nodes {
		text += fmt.Sprintf("%s %v %v certificates=%d\n", n.Name, n.Roles, slices.Concat(n.DNSNames, n.IPs), len(n.Certificates))
	}
	return text + strings.Join(warnings, "\n")
}

func mustContain(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, part := range wanted {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func adopt(listed []ListedNode, nodes ...*testNode) string {
	adoption, err := Adopt(trees(nodes...), listed, openapi.ClusterSpec{})
	if err != nil {
		return "refused: " + err.Error()
	}
	return summarize(adoption)
}

var (
	listedCP1 = ListedNode{"cp1", true, []string{"192.0.2.10", "cp1"}}
	listedCP2 = ListedNode{"cp2", true, []string{"192.0.2.11", "cp2"}}
	listedW1  = ListedNode{"w1", false, []string{"192.0.2.20", "w1.example.com"}}
)

func TestAdoptKeepsEveryNameAndKey(t *testing.T) {
	n := newTestCluster(t).stacked("cp1", "192.0.2.10")
	n.issue("apiserver", with("API.example.com", "198.51.100.7"))
	adoption := must(Adopt(trees(n), []ListedNode{listedCP1, listedCP2, listedW1}, openapi.ClusterSpec{}))
	mustContain(t, summarize(adoption), `k8s.example.com:6443 [10.96.0.0/12] cluster.local extra=[198.51.100.7 api.example.com] complete=true
cp1 [control-plane etcd] [192.0.2.10] certificates=12
cp2 [control-plane etcd] [192.0.2.11] certificates=0
w1 [worker] [w1.example.com 192.0.2.20] certificates=0
node cp2 is described by Kubernetes alone`)
	for name, ca := range n.cas {
		if pair := adoption.CAs[name]; pair.Key != string(keyText(ca.key)) || pair.Certificate != string(pki.EncodeCertificates(ca.Raw)) {
			t.Errorf("CA %s is not the tree's", name)
		}
	}
	if adoption.ServiceAccountKey != string(keyText(n.serviceAccount)) {
		t.Error("the service-account key is not the tree's")
	}
	mustContain(t, adopt(nil, n), "complete=false")
}

func TestAdoptReadsRangesFromTheManifest(t *testing.T) {
	n := newTestCluster(t).stacked("cp1", "192.0.2.10")
	n.issue("apiserver", func(d *draft) { d.hosts[0], d.hosts[4] = "172.20.0.1", "kubernetes.default.svc.corp.test" })
	mustContain(t, adopt(nil, n), "refused", "--service-cidr")
	n.manifest("kube-apiserver", "--service-cluster-ip-range=172.20.0.0/16,fd00::/108")
	mustContain(t, adopt(nil, n), "[172.20.0.0/16 fd00::/108] corp.test extra=[]")
}

// kubeadm's configuration has one list of extra names for all members.
func TestAdoptGivesEachNameToOneNode(t *testing.T) {
	c := newTestCluster(t)
	cp1, cp2 := c.stacked("cp1", "192.0.2.10"), c.stacked("cp2", "192.0.2.11")
	for _, n := range []*testNode{cp1, cp2} {
		n.issue("etcd-server", with("192.0.2.10", "192.0.2.11", "k8s.example.com", "etcd.example.com"))
		n.issue("apiserver", with("cp1", "cp2", "w1"))
	}
	behindNAT := []ListedNode{listedCP1, listedCP2, {"w1", false, []string{"192.0.2.20", "10.0.2.15"}}, {"w2", false, []string{"10.0.2.15"}}}
	mustContain(t, adopt(behindNAT, cp1, cp2), "extra=[cp2 cp1]",
		"cp1 [control-plane etcd] [192.0.2.10] ", "cp2 [control-plane etcd] [192.0.2.11] ", "w1 [worker] [192.0.2.20] ", "w2 [worker] [] ",
		"cp1 and cp2 both have etcd.example.com", "w1 and w2 both have 10.0.2.15", "the name w1, which is node w1's")
}

func TestAdoptNeedsEveryExternalEtcdMember(t *testing.T) {
	c := newTestCluster(t)
	cp1, e1, e2 := c.node("cp1", "192.0.2.10", openapi.ControlPlane), c.node("e1", "192.0.2.30", openapi.Etcd), c.node("e2", "192.0.2.31", openapi.Etcd)
	cp1.remove("pki/etcd/ca.key")
	cp1.rotateKubelet("unused.pem", "/var/lib/kubelet/pki/kubelet-client-current.pem")
	cp1.manifest("kube-apiserver", "--etcd-servers=https://192.0.2.30:2379,https://192.0.2.31:2379")
	listed := []ListedNode{listedCP1, listedCP2}
	mustContain(t, adopt(listed, cp1), "refused", "pki/etcd/ca.key")
	mustContain(t, adopt(nil, cp1, e1), "refused", "which node it is")
	mustContain(t, adopt(listed, cp1, e1), "complete=false", "not given (192.0.2.31)")
	mustContain(t, adopt(listed, cp1, e1, e2), "complete=true", "cp1 [control-plane] [192.0.2.10] ", "cp2 [control-plane] ", "e2 [etcd] [192.0.2.31] certificates=3")
}

func TestAdoptRefusesWhatWouldBreakTheCluster(t *testing.T) {
	for cause, plant := range map[string]func(*testNode){
		"pki/ca.key is not the key of":     overwrite("pki/ca.key", keyText(newKey())),
		"pki/sa.key is not the key of":     overwrite("pki/sa.key", keyText(newKey())),
		"pki/sa.key is missing":            removed("pki/sa.key"),
		"pki/apiserver.crt is missing":     removed("pki/apiserver.crt"),
		"pki/etcd/server.crt: it is empty": overwrite("pki/etcd/server.crt", nil),
		"--endpoint":                       removed("admin.conf", "super-admin.conf"),
	} {
		n := newTestCluster(t).stacked("cp1", "192.0.2.10")
		plant(n)
		mustContain(t, adopt(nil, n), "refused", cause)
	}
	n := newTestCluster(t).stacked("cp1", "192.0.2.10")
	mustContain(t, adopt(nil, n, newTestCluster(t).stacked("cp2", "192.0.2.11")), "refused", "different CAs")
	mustContain(t, adopt(nil, n, n), "refused", "second folder")
	mustContain(t, adopt([]ListedNode{listedW1}, n), "refused", `lacks "cp1"`)
	mustContain(t, adopt(nil, n.node("w1", "192.0.2.20", openapi.Worker)), "refused", "control-plane node")
}

func TestListedNodesLeaveRegisteredNamesAlone(t *testing.T) {
	registered := []openapi.Node{{Name: "cp1", Roles: []string{openapi.ControlPlane, openapi.Etcd}, DNSNames: []string{"cp1"}, IPs: []string{"192.0.2.10"}}}
	got := summarizeNodes(DescribeNodes([]ListedNode{listedCP1, listedCP2, {"w1", false, []string{"192.0.2.10"}}}, registered))
	if want := "cp2 [control-plane etcd] [192.0.2.11] certificates=0\nw1 [worker] [] certificates=0\n"; got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
}

const nodeListJSON = `{"kind": "List", "items": [
  {"kind": "Node", "metadata": {"name": "CP1", "labels": {"node-role.kubernetes.io/control-plane": ""}},
   "status": {"addresses": [{"type": "InternalIP", "address": "2001:DB8::1"}, {"type": "Hostname", "address": "not_a_name"}]}},
  {"kind": "Node", "metadata": {"name": "w1"}}]}`

func TestParseNodeList(t *testing.T) {
	for input, want := range map[string]string{
		nodeListJSON:            "[{cp1 true [2001:db8::1]} {w1 false []}]",
		"\ufeff" + nodeListJSON: "[{cp1 true [2001:db8::1]} {w1 false []}]",
		"kind: NodeList\r\nitems:\r\n- metadata: {name: old, labels: {node-role.kubernetes.io/master: ''}}\r\n": "[{old true []}]",
		nodeListJSON[:100]:                    "cut short",
		"NAME STATUS\ncp1 Ready\n":            "not JSON",
		"":                                    "no node",
		`{"kind": "Node"}`:                    "one node",
		`{"items": [{"kind": "Pod"}]}`:        `kind "Pod"`,
		`{"kind": "NodeList", "items": [{}]}`: "name of node 1",
		`{"kind": "NodeList", "metadata": {"continue": "x"}, "items": [{}]}`: "one page",
	} {
		mustContain(t, fmt.Sprint(ParseNodeList([]byte(input))), want)
	}
}

// FuzzFiles feeds one input to every parser. What is accepted must be fit for its next use.
func FuzzFiles(f *testing.F) {
	f.Add([]byte(nodeListJSON))
	f.Add([]byte("spec: {containers: [{command: [etcd, --a=https://b:1, --c, d]}]}"))
	f.Add(must((&Kubeconfig{Server: "https://k8s.example.com", User: "admin", CA: []byte("ca"), KeyFile: "key"}).Marshal()))
	f.Fuzz(func(t *testing.T, data []byte) {
		if listed, err := ParseNodeList(data); err == nil {
			nodes, _ := DescribeNodes(listed, nil)
			var hosts []string
			for _, n := range nodes {
				hosts = slices.Concat(hosts, []string{n.Name}, n.DNSNames, n.IPs)
			}
			if len(appendNew(nil, hosts...)) != len(hosts) {
				t.Errorf("a name is empty or has two nodes: %q", hosts)
			}
		}
		found, _ := parseManifest(data)
		for name := range found {
			if slices.Contains(found.hosts(name), "") {
				t.Errorf("--%s has an empty host", name)
			}
		}
		if config, err := ParseKubeconfig(data); err == nil && config.Server == "" {
			t.Error("a kubeconfig without a server was accepted")
		}
	})
}
