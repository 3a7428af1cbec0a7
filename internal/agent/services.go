package agent

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"caserver/internal/kubeadm"
	"caserver/internal/pki"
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
	healthPath     string
	// leases are taken in this order before a restart.
	leases []string
}

const (
	etcdService      = "etcd"
	apiServerService = "apiserver"
	managerService   = "controller-manager"
)

// builtIns are kubeadm's programs in the order of their restarts. etcd reads its own certificates and its
// revocation list at each handshake, and the API server reads those not listed here as soon as they change.
var builtIns = []service{
	{
		name: etcdService, program: "etcd", roles: []string{openapi.Etcd},
		trusts: []string{kubeadm.EtcdCA},
		serves: "etcd-server", caller: "etcd-healthcheck-client", healthPath: "/health", leases: []string{etcdService},
	},
	{
		name: apiServerService, program: "kube-apiserver", roles: []string{openapi.ControlPlane},
		trusts: []string{kubeadm.EtcdCA, kubeadm.KubernetesCA, kubeadm.FrontProxyCA, accountKeysName}, watches: []string{kubeadm.FrontProxyCA},
		leaves: map[string]need{"apiserver-kubelet-client": newIssuer}, signs: true,
		serves: "apiserver", caller: "apiserver-kubelet-client", healthPath: "/readyz", leases: []string{apiServerService},
	},
	{
		name: managerService, program: "kube-controller-manager", roles: []string{openapi.ControlPlane},
		trusts: []string{kubeadm.KubernetesCA}, leaves: map[string]need{"controller-manager": everyChange}, signs: true,
	},
	{
		name: "scheduler", program: "kube-scheduler", roles: []string{openapi.ControlPlane},
		trusts: []string{kubeadm.KubernetesCA}, leaves: map[string]need{"scheduler": everyChange},
	},
	{
		name: "kubelet", program: "kubelet", roles: []string{openapi.ControlPlane, openapi.Worker},
		trusts: []string{kubeadm.KubernetesCA}, leaves: map[string]need{kubeletProfile: everyChange, kubeletServingProfile: everyChange},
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
func (p *pass) planServices() {
	for _, s := range builtIns {
		if p.options.Layout != LayoutKubeadm || !slices.ContainsFunc(s.roles, p.hasRole) {
			continue
		}
		s.Control, s.trusts, s.leaves = p.options.Config.Services[s.name], slices.Clone(s.trusts), orEmpty(maps.Clone(s.leaves))
		// An API server may fail writes while a member restarts, so the others must all be up. Only their agents can
		// vouch for that to a node without an API server, and a run that is made by hand cannot count on those.
		if s.name == etcdService && (p.hasRole(openapi.ControlPlane) || p.resident) {
			s.leases = []string{apiServerService, etcdService}
		}
		if s.name == apiServerService && !slices.ContainsFunc(p.running(s.program), usesCAForServers) {
			s.watches = []string{kubeadm.FrontProxyCA, kubeadm.KubernetesCA}
		}
		p.services = append(p.services, &s)
	}
	for _, output := range p.options.Config.Certificates {
		if h := p.holding(output.Profile); h != nil && output.Service != "" {
			p.addService(output.Service).reads(h, output)
		}
	}
	records := map[string]*record{}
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
		return strings.HasPrefix(flag, "--") && strings.Contains(flag, "config") ||
			flag != "--client-ca-file" && strings.HasSuffix(flag+value, kubeadm.CAByName(kubeadm.KubernetesCA).CertificatePath())
	})
}

func (p *pass) service(name string) *service {
	if i := slices.IndexFunc(p.services, func(s *service) bool { return s.name == name }); i >= 0 {
		return p.services[i]
	}
	return nil
}

func (p *pass) addService(name string) *service {
	if s := p.service(name); s != nil {
		return s
	}
	s := &service{name: name, Control: p.options.Config.Services[name], leaves: map[string]need{}}
	if s.Address != "" || s.Health != "" {
		s.leases = []string{name}
	}
	p.services = append(p.services, s)
	return s
}

func (s *service) reads(h *holding, output Output) {
	s.leaves[h.Name] = everyChange
	if output.CA != "" || output.Truststore != "" {
		s.trusts = append(s.trusts, h.CA)
	}
	if output.CRL != "" {
		s.crls = append(s.crls, h.CA)
	}
	if s.program != "" {
		return
	}
	if slices.Contains(h.Usages, openapi.UsageServer) {
		s.serves = cmp.Or(s.serves, h.Name)
	}
	if slices.Contains(h.Usages, openapi.UsageClient) {
		s.caller = cmp.Or(s.caller, h.Name)
	}
}

// A view is what a service gets from the files when it starts.
type view struct {
	// Trusts holds fingerprints or key IDs by CA.
	Trusts     map[string][]string `json:"trusts,omitempty"`
	Leaves     map[string]leafView `json:"leaves,omitempty"`
	CRLs       map[string]string   `json:"crls,omitempty"`
	SigningKey string              `json:"signing_key,omitempty"`
}

type leafView struct {
	Serial string `json:"serial"`
	// Stamp changes exactly when the service must read the certificate again.
	Stamp string `json:"stamp"`
}

func (p *pass) viewOf(s *service) view {
	v := view{Trusts: map[string][]string{}, Leaves: map[string]leafView{}, CRLs: map[string]string{}}
	for _, ca := range s.trusts {
		if ids := p.trustOnDisk(ca); ids != nil {
			v.Trusts[ca] = ids
		}
	}
	for profile, need := range s.leaves {
		if h := p.holding(profile); h != nil && h.current != nil {
			v.Leaves[profile] = leafView{h.current.serial(), p.stamp(h, need)}
		}
	}
	for _, ca := range s.crls {
		v.CRLs[ca] = ""
		if crls := p.authorities[ca].crls; len(crls) > 0 {
			v.CRLs[ca] = pki.Fingerprint(crls[0].read())[:16]
		}
	}
	if s.signs {
		v.SigningKey = p.accountKeys.signingKeyID()
	}
	return v
}

func (p *pass) stamp(h *holding, need need) string {
	stamp := h.current.serial()
	switch {
	case need == newIssuer:
		stamp = pki.Fingerprint(slices.Concat(h.current.leaf().RawIssuer, h.current.leaf().AuthorityKeyId))[:16]
	case h.selfRenewing:
		stamp = p.state.Issued[h.Name].Serial
	}
	if k := h.kubeconfig; k != nil && k.written != nil {
		stamp += " " + k.written.Server
	}
	return stamp
}

func (v view) empty() bool { return len(v.Trusts) == 0 && len(v.Leaves) == 0 }

// hasTrustOf compares every CA but some.
func (v view) hasTrustOf(want view, except ...string) bool {
	for ca, ids := range want.Trusts {
		if !slices.Contains(except, ca) && !slices.Equal(v.Trusts[ca], ids) {
			return false
		}
	}
	return true
}

// has reports whether a service that started with v needs nothing of want, but for the trust in some CAs.
func (v view) has(want view, except ...string) bool {
	for profile, leaf := range want.Leaves {
		if v.Leaves[profile].Stamp != leaf.Stamp {
			return false
		}
	}
	return v.hasTrustOf(want, except...) && maps.Equal(v.CRLs, want.CRLs) && v.SigningKey == want.SigningKey
}
