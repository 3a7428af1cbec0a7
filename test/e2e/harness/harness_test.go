//go:build e2e

package harness

import (
	"testing"

	"caserver/internal/kubeadm"
)

// Other tests rely on a writer that saw no fault, so this one proves that it sees each kind.
func TestWriterTellsFaultsApart(t *testing.T) {
	c := NewCluster(t, ClusterSpec{Nodes: []NodeSpec{Stacked("cp1")}})
	c.FillWithKubeadm("ECDSA-P256")
	c.Start()
	cp1 := c.Node("cp1")
	stranger := NewCluster(t, ClusterSpec{Nodes: []NodeSpec{Stacked("cp1")}})
	stranger.FillWithKubeadm("ECDSA-P256")
	own, foreign := readAdmin(t, cp1), readAdmin(t, stranger.Node("cp1"))

	writeOnce := func(ca []byte, user *kubeadm.Kubeconfig) Writes {
		config := *user
		config.CA = ca
		data, err := config.Marshal()
		Check(t, err)
		return c.StartWriter(WriteFile(t, cp1.Path("writer.conf"), data)).Stop()
	}
	if w := writeOnce(own.CA, own); w.Done == 0 || len(w.Faults) > 0 {
		t.Errorf("with the cluster's own kubeconfig: %+v", w)
	}
	if w := writeOnce(foreign.CA, own); w.Failed == 0 || w.TLSErrors == 0 || w.Unauthorized > 0 {
		t.Errorf("with another cluster's CA: %+v", w)
	}
	if w := writeOnce(own.CA, foreign); w.Failed == 0 || w.Unauthorized == 0 || w.TLSErrors > 0 {
		t.Errorf("with another cluster's certificate: %+v", w)
	}
	c.Stop()
	if w := writeOnce(own.CA, own); w.Failed == 0 || w.Unauthorized+w.TLSErrors > 0 {
		t.Errorf("with the cluster down: %+v", w)
	}
}

func readAdmin(t *testing.T, n *Node) *kubeadm.Kubeconfig {
	config, err := kubeadm.ParseKubeconfig(ReadFile(t, n.Path("admin.conf")))
	Check(t, err)
	return config
}

func TestRestartCommandReplacesOnlyAProcessThatWasStarted(t *testing.T) {
	p := NewProcess(t, "sleeper", "sleep", "600")
	Run(t, "sh", "-c", p.RestartCommand())
	if p.Running() {
		t.Fatal("it ran before its first start")
	}
	before := p.Start().PID()
	Run(t, "sh", "-c", p.RestartCommand())
	if !p.Running() || p.PID() == before || p.Starts() != 2 {
		t.Errorf("running: %t, pid %d after %d, %d starts", p.Running(), p.PID(), before, p.Starts())
	}
}
