package agent

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"caserver/internal/kubeadm"
	"caserver/openapi"
)

// A stage is where a node stands with kubeadm, and decides which of kubeadm's files the agent keeps.
type stage int

const (
	// unmanaged is a node whose layout is not kubeadm's.
	unmanaged stage = iota
	// running is a node that gets the whole tree. A control-plane node needs it before kubeadm runs.
	running
	// awaitsJoin is a worker that has kubeadm and has not joined. kubeadm join refuses kubelet.conf and pki/ca.crt.
	awaitsJoin
	// wasReset is a node that kubeadm reset has emptied, and that stays empty.
	wasReset
)

// kubeadmMarker is a file that kubeadm writes when it sets a node up, and that its reset removes before any
// certificate. It is empty where the agent cannot tell.
func (p *plan) kubeadmMarker() string {
	switch {
	case !p.hasRole(openapi.ControlPlane) && !p.hasRole(openapi.Worker):
		return p.path("manifests/etcd.yaml")
	case p.kubeletCertDir() == "":
		return ""
	}
	return filepath.Join(filepath.Dir(p.kubeletCertDir()), "kubeadm-flags.env")
}

func (p *plan) findStage(m mode) stage {
	if p.options.Layout != LayoutKubeadm {
		return unmanaged
	}
	has := func(path string) bool { return file{path: p.path(path)}.exists() }
	marker := p.kubeadmMarker()
	setUp, kubeletRuns := marker != "" && has(marker), len(p.processes.of(kubeletProgram)) > 0
	switch {
	case setUp:
		p.state.Joined, p.state.Reset = true, false
	case marker != "" && p.state.Joined && !kubeletRuns:
		p.state.Joined, p.state.Reset = false, true
	}
	// After a reset, a manual run restores the files.
	if p.state.Reset && m.resident {
		p.result.note("kubeadm reset has emptied this node. To set it up again, run 'caserver agent --once' before kubeadm; if it has left for good, delete it with 'caserver node delete'")
		return wasReset
	}
	p.state.Reset = false

	workerOnly := p.hasRole(openapi.Worker) && !p.hasRole(openapi.ControlPlane) && !p.hasRole(openapi.Etcd)
	// In a join that is under way, the kubelet is about to write its own kubelet.conf.
	joined := has("kubelet.conf") || setUp && !has("bootstrap-kubelet.conf")
	if workerOnly && marker != "" && !joined {
		// The unit's PATH may lack the folder in which an earlier run found kubeadm.
		if _, err := exec.LookPath("kubeadm"); err == nil || has(kubeadm.JoinKubeconfig) {
			return awaitsJoin
		}
	}
	os.Remove(p.path(kubeadm.JoinKubeconfig))
	return running
}

// resetGrace is how long kubeadm reset gets to finish deleting, once it has begun.
const resetGrace = 10 * time.Second

// mayBeMidReset reports whether the node looks as it does while kubeadm reset is deleting files, and has yet to
// reach the marker.
func (p *plan) mayBeMidReset() bool {
	missing := func(l *managedLeaf) bool {
		caMissing := len(l.ca.stores) > 0 && l.ca.onDisk == nil
		return !l.TokenOnly && (l.current == nil || caMissing)
	}
	return p.state.Joined && len(p.processes.of(kubeletProgram)) == 0 && slices.ContainsFunc(p.leaves, missing)
}

// planJoin puts the kubelet's certificate where the kubelet looks for one of its own, so that it needs to ask for
// none, whether kubeadm join is given a bootstrap token or the discovery file that this adds.
func (p *plan) planJoin() {
	l := p.addLeaf(kubeletProfile)
	if l == nil {
		return
	}
	own := filepath.Join(p.kubeletCertDir(), kubeletClientFile)
	l.kubeconfig = &kubeconfig{file: file{path: p.path(kubeadm.JoinKubeconfig), private: true}, ownServer: true, wanted: kubeadm.Kubeconfig{
		Cluster: p.assignment.Cluster, User: l.Subject.CommonName, Server: "https://" + p.assignment.Endpoint, CertificateFile: own, KeyFile: own,
	}}
	if written, err := kubeadm.ParseKubeconfig(l.kubeconfig.read()); err == nil {
		l.kubeconfig.written, l.kubeconfig.wanted.CA = written, written.CA
	}
	l.ca.addStore(l.kubeconfig)
	l.stores = append(l.stores, pemStore(own, own, nil))
}
