package agent

import (
	"fmt"
	"path/filepath"
	"slices"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/openapi"
)

// A plan lays out what the node should hold and which programs read it, beside what the files hold now.
// Building one changes no file but the agent's own.
type plan struct {
	options    *Options
	assignment *openapi.Assignment
	state      *state
	result     *result
	// besideResident is set for a manual run while a resident agent is running.
	besideResident bool

	processes   processList
	stage       stage
	cas         map[string]*managedCA
	leaves      []*managedLeaf
	accountKeys *accountKeys
	services    []*service
	signing     signingFlags
}

func (p *plan) build(m mode) error {
	p.cas = map[string]*managedCA{}
	for _, ca := range p.assignment.CAs {
		bundle, err := pki.ParseCertificates([]byte(ca.Bundle))
		if err != nil {
			return fmt.Errorf("the service's bundle of CA %q: %w", ca.Name, err)
		}
		p.cas[ca.Name] = &managedCA{AssignedCA: ca, bundle: bundle}
	}
	if l := p.addLeaf(identityProfile); l != nil {
		l.stores = []keyStore{identityIn(p.options.Dir)}
	}
	p.recoverFiles()
	p.findProcesses()
	switch p.stage = p.findStage(m); p.stage {
	case running:
		p.planKubeadm()
	case awaitsJoin:
		p.planJoin()
	}
	if err := p.planOutputs(); err != nil {
		return err
	}
	for _, l := range p.leaves {
		if err := l.read(); err != nil {
			return err
		}
	}
	for _, ca := range p.cas {
		ca.read()
	}
	p.accountKeys.read()
	if err := p.checkOwnership(); err != nil {
		return err
	}
	p.planServices()
	p.signing = p.readSigningFlags()
	return p.state.save()
}

func (p *plan) findProcesses() {
	if p.options.Layout == LayoutKubeadm {
		p.processes = findProcesses(p.options.Dir)
	}
}

// checkOwnership stops the agent from replacing the PKI of a cluster that the service does not know.
func (p *plan) checkOwnership() error {
	unproven := !p.state.Owned || p.state.Detached && p.stage == running
	for _, assigned := range p.assignment.CAs {
		ca := p.cas[assigned.Name]
		if unproven && len(ca.onDisk) > 0 && !kubeadm.Overlap(ca.onDisk, ca.bundle) {
			return fmt.Errorf("%s holds a CA that is not CA %q of cluster %q, so no certificate was replaced. To keep a running cluster, adopt it with 'caserver cluster import'; to replace its PKI, move that file away",
				ca.stores[0].files()[0].path, ca.Name, p.state.Cluster)
		}
	}
	p.state.Owned, p.state.Detached, p.state.Kept = true, p.stage == awaitsJoin || p.stage == wasReset, nil
	for _, l := range p.leaves {
		if !l.TokenOnly {
			p.state.Kept = append(p.state.Kept, l.Name)
		}
	}
	return nil
}

// addLeaf starts keeping a profile. It returns nil for one that the node is not assigned.
func (p *plan) addLeaf(profile string) *managedLeaf {
	if l := p.leaf(profile); l != nil {
		return l
	}
	for _, assigned := range p.assignment.Profiles {
		if ca := p.cas[assigned.CA]; assigned.Name == profile && ca != nil {
			l := &managedLeaf{AssignedProfile: assigned, ca: ca}
			ca.leaves, p.leaves = append(ca.leaves, l), append(p.leaves, l)
			return l
		}
	}
	return nil
}

// leaf returns nil for a profile that the node does not keep.
func (p *plan) leaf(profile string) *managedLeaf {
	if i := slices.IndexFunc(p.leaves, func(l *managedLeaf) bool { return l.Name == profile }); i >= 0 {
		return p.leaves[i]
	}
	return nil
}

// inventory changes whenever a pass writes something that a process reads.
func (p *plan) inventory() []string {
	var items []string
	for _, l := range p.leaves {
		items = append(items, l.current.serial())
	}
	for _, ca := range p.assignment.CAs {
		items = append(items, p.trustOnDisk(ca.Name)...)
	}
	return append(append(items, p.trustOnDisk(accountKeysName)...), p.accountKeys.signingKeyID())
}

func (p *plan) path(relative string) string {
	if filepath.IsAbs(relative) {
		return relative
	}
	return filepath.Join(p.options.Dir, relative)
}

func (p *plan) hasRole(role string) bool { return slices.Contains(p.assignment.Roles, role) }

func (p *plan) rotating() bool {
	return slices.ContainsFunc(p.assignment.CAs, func(ca openapi.AssignedCA) bool { return ca.Rotating })
}
