package agent

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"caserver/internal/kubeadm"
	"caserver/openapi"
)

// A need says which changes to a certificate a service takes up only by a restart or reload.
type need int

const (
	everyChange need = iota
	// newIssuer is for a certificate that the program reads again within minutes: soon enough for a renewal,
	// but not before the other end drops the old CA.
	newIssuer
)

// A service is a program that reads the node's files.
type service struct {
	name string
	Control
	// program is the name of its process, its static pod and its systemd unit. A user's own service has none.
	program string
	roles   []string

	// trusts, leaves, crls and signs are what it reads only at start.
	trusts []string
	leaves map[string]need
	crls   []string
	signs  bool
	// watches are those of trusts that it reads again by itself, which its port then shows.
	watches []string

	// serves is the profile whose certificate its port presents, and caller the one to present to it.
	serves, caller string
	// leases are taken in this order before a restart.
	leases []string
	// quorum marks a service whose members on other nodes wait for this one's health, and keep its lease from it
	// even when its certificate is about to expire.
	quorum bool

	// manifest is nil unless it is a static pod. If the file is there and cannot be read, manifestErr says why.
	manifest    *kubeadm.StaticPod
	manifestErr error
}

const (
	etcdService      = "etcd"
	apiServerService = "apiserver"
	managerService   = "controller-manager"
	schedulerService = "scheduler"
	kubeletService   = "kubelet"

	kubeletProgram = "kubelet"
)

// builtIns are kubeadm's programs in the order of their restarts. etcd reads its own certificates and its CRL at each
// handshake, and the API server reads those not listed here as soon as they change. The API server's lease covers the
// whole control plane of a node.
var builtIns = []service{
	{
		name: etcdService, program: "etcd", roles: []string{openapi.Etcd},
		trusts: []string{kubeadm.EtcdCA},
		serves: "etcd-server", caller: "etcd-healthcheck-client", leases: []string{etcdService}, quorum: true,
	},
	{
		name: apiServerService, program: "kube-apiserver", roles: []string{openapi.ControlPlane},
		trusts: []string{kubeadm.EtcdCA, kubeadm.KubernetesCA, kubeadm.FrontProxyCA, accountKeysName}, watches: []string{kubeadm.FrontProxyCA},
		leaves: map[string]need{"apiserver-kubelet-client": newIssuer}, signs: true,
		serves: "apiserver", caller: "apiserver-kubelet-client", leases: []string{apiServerService}, quorum: true,
	},
	{
		name: managerService, program: "kube-controller-manager", roles: []string{openapi.ControlPlane},
		trusts: []string{kubeadm.KubernetesCA}, leaves: map[string]need{"controller-manager": everyChange}, signs: true,
		leases: []string{apiServerService},
	},
	{
		name: schedulerService, program: "kube-scheduler", roles: []string{openapi.ControlPlane},
		trusts: []string{kubeadm.KubernetesCA}, leaves: map[string]need{"scheduler": everyChange},
		leases: []string{apiServerService},
	},
	{
		name: kubeletService, program: kubeletProgram, roles: []string{openapi.ControlPlane, openapi.Worker},
		trusts: []string{kubeadm.KubernetesCA}, leaves: map[string]need{kubeletProfile: everyChange, kubeletServingProfile: everyChange},
		leases: []string{kubeletService},
	},
}

func isBuiltIn(name string) bool {
	return slices.ContainsFunc(builtIns, func(s service) bool { return s.name == name })
}

func builtInNames() string {
	var names []string
	for _, s := range builtIns {
		names = append(names, s.name)
	}
	return strings.Join(names, ", ")
}

// planServices lists the node's services. One that is new to the agent is taken to run with the files as they are.
func (p *plan) planServices() {
	for _, s := range builtIns {
		if p.stage != running || !slices.ContainsFunc(s.roles, p.hasRole) {
			continue
		}
		s.Control, s.trusts, s.leaves = p.options.Config.Services[s.name], slices.Clone(s.trusts), orEmpty(maps.Clone(s.leaves))
		if manifest := (file{path: p.manifestPath(&s)}); manifest.exists() {
			s.manifest, s.manifestErr = kubeadm.ParseStaticPod(manifest.read())
		}
		// The node's own API server goes down with its etcd member.
		if s.name == etcdService && p.hasRole(openapi.ControlPlane) {
			s.leases = []string{apiServerService, etcdService}
		}
		if s.name == apiServerService && !slices.ContainsFunc(p.processes.of(s.program), usesCAForServers) {
			s.watches = []string{kubeadm.FrontProxyCA, kubeadm.KubernetesCA}
		}
		p.services = append(p.services, &s)
	}
	for _, output := range p.options.Config.Certificates {
		if l := p.leaf(output.Profile); l != nil && output.Service != "" {
			p.addService(output.Service).reads(l, output)
		}
	}
	records := map[string]*record{}
	// A manual run may lack the resident agent's config file, and must not drop the records of that agent's services.
	if p.besideResident {
		records = p.state.Services
	}
	for _, s := range p.services {
		records[s.name] = cmp.Or(p.state.Services[s.name], &record{Loaded: p.viewOf(s)})
	}
	p.state.Services = records
}

// usesCAForServers reports whether an API server may read ca.crt for more than its clients, which is all that it
// watches the file for. A config file can name it too.
func usesCAForServers(p process) bool {
	return slices.ContainsFunc(p.args, func(arg string) bool {
		flag, value, _ := strings.Cut(arg, "=")
		namesConfig := strings.HasPrefix(flag, "--") && strings.Contains(flag, "config")
		namesCA := flag != "--client-ca-file" && strings.HasSuffix(flag+value, kubeadm.CAByName(kubeadm.KubernetesCA).CertificatePath())
		return namesConfig || namesCA
	})
}

func (p *plan) service(name string) *service { return batch(p.services).find(name) }

func (p *plan) addService(name string) *service {
	if s := p.service(name); s != nil {
		return s
	}
	s := &service{name: name, Control: p.options.Config.Services[name], leaves: map[string]need{}}
	if s.Address != "" || s.Health != "" {
		s.leases, s.quorum = []string{name}, true
	}
	p.services = append(p.services, s)
	return s
}

func (s *service) reads(l *managedLeaf, output Output) {
	s.leaves[l.Name] = everyChange
	if output.CA != "" || output.Truststore != "" {
		s.trusts = append(s.trusts, l.CA)
	}
	if output.CRL != "" {
		s.crls = append(s.crls, l.CA)
	}
	if s.program != "" {
		return
	}
	if slices.Contains(l.Usages, openapi.UsageServer) {
		s.serves = cmp.Or(s.serves, l.Name)
	}
	if slices.Contains(l.Usages, openapi.UsageClient) {
		s.caller = cmp.Or(s.caller, l.Name)
	}
}

func (p *plan) manifestPath(s *service) string { return p.path("manifests/" + s.program + ".yaml") }

// isPod reports whether the agent restarts the service through the container runtime.
func (s *service) isPod() bool {
	if s == nil {
		return false
	}
	return s.Restart == "" && s.Reload == "" && s.hasManifest()
}

// hasManifest reports whether the service has a static pod's manifest, readable or not.
func (s *service) hasManifest() bool { return s.manifest != nil || s.manifestErr != nil }

// dependents lists the static pods that cannot run while a service is down, and so are restarted with it: an API
// server whose only etcd member is the node's own, and the programs that would lose their leader election without
// the node's API server.
func (p *plan) dependents(s *service) (found []*service) {
	switch s.name {
	case etcdService:
		api := p.service(apiServerService)
		alone := func(process process) bool { return !strings.Contains(process.flag("etcd-servers"), ",") }
		if api.isPod() && slices.ContainsFunc(p.processes.of(api.program), alone) {
			return append(p.dependents(api), api)
		}
	case apiServerService:
		for _, name := range []string{managerService, schedulerService} {
			client, l := p.service(name), p.leaf(name)
			local := l != nil && l.kubeconfig != nil && l.kubeconfig.wanted.Server != "https://"+p.assignment.Endpoint
			if client.isPod() && local && len(p.processes.of(client.program)) > 0 {
				found = append(found, client)
			}
		}
	}
	return found
}

// restartPhases lists, by CA, the phases of a rotation that restart a service for its own files or as a dependent.
func (p *plan) restartPhases(s *service) map[string][]openapi.Phase {
	phases := map[string][]openapi.Phase{}
	add := func(ca string, more ...openapi.Phase) {
		phases[ca] = slices.Compact(slices.Sorted(slices.Values(append(phases[ca], more...))))
	}
	for _, cause := range p.services {
		if cause != s && !slices.Contains(p.dependents(cause), s) {
			continue
		}
		for _, ca := range cause.trusts {
			if !slices.Contains(cause.watches, ca) {
				add(ca, openapi.PhaseStaged, openapi.PhaseRetired)
			}
		}
		for profile := range cause.leaves {
			if l := p.leaf(profile); l != nil {
				add(l.CA, openapi.PhaseActive)
			}
		}
		if cause.signs {
			add(accountKeysName, openapi.PhaseActive)
		}
	}
	return phases
}
