package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// maxAttribute is RFC 5280's bound on a CN, O or OU.
const maxAttribute = 64

// A Subject is the attributes that profiles give.
type Subject struct {
	CommonName    string
	Organizations []string
	Unit          string
}

// requested is the normalised identity that a CSR asks for.
type requested struct {
	commonName    string
	organizations []string
	names         Names
}

func readRequested(csr *pki.CSR) (asked requested, err error) {
	switch {
	case csr.WantsCA:
		return asked, problem.New(problem.CANotAllowed, "the CSR asks for CA:TRUE, and profiles sign only leaves. Remove basicConstraints from the request.")
	case len(csr.CommonNames) > 1:
		return asked, problem.New(problem.SubjectNotAllowed, "the CSR has %d CNs (%.80q and %.80q). Keep one, and make the others SANs.", len(csr.CommonNames), csr.CommonNames[0], csr.CommonNames[1])
	case len(csr.OtherNames) > 0:
		return asked, problem.New(problem.NameNotAllowed, "the CSR asks for %s, and profiles give only DNS names, IP addresses and URIs. Remove it from the request.", csr.OtherNames[0])
	case len(csr.DNSNames)+len(csr.IPs)+len(csr.URIs) > maxNames || len(csr.Organizations) > maxNames:
		return asked, problem.New(problem.NameNotAllowed, "the CSR asks for more than %d names. Split them over several certificates.", maxNames)
	case len(csr.CommonNames) == 1:
		asked.commonName = strings.TrimSpace(csr.CommonNames[0])
	}
	asked.organizations = appendNew(asked.organizations, csr.Organizations...)
	for _, text := range csr.DNSNames {
		host, err := pki.ParseHost(text)
		if err != nil {
			return asked, problem.New(problem.NameNotAllowed, "in the CSR, %v. Correct the SAN.", err)
		}
		asked.names.add(host)
	}
	asked.names.IPs = appendNew(asked.names.IPs, csr.IPs...)
	for _, text := range csr.URIs {
		uri, err := parseURI(text)
		if err != nil {
			return asked, problem.New(problem.NameNotAllowed, "in the CSR, %v. Correct the SAN.", err)
		}
		asked.names.URIs = appendNew(asked.names.URIs, uri)
	}
	return asked, nil
}

// ProposedNode is the new node that a CSR's SANs describe.
func ProposedNode(name string, roles []string, csr *pki.CSR) (*ca.Node, error) {
	asked, err := readRequested(csr)
	if err != nil {
		return nil, err
	}
	return NewNode(name, NodeSpec{Roles: roles, DNSNames: asked.names.DNS, IPs: pki.Texts(asked.names.IPs)})
}

// Identity returns the subject and names of the profile's certificate for a node.
func Identity(c *ca.Cluster, p *ca.Profile, n *ca.Node) (Subject, Names) {
	var names Names
	if p.Names == ca.NodeAndAPIServerNames {
		names.add(APIServerNames(c)...)
	}
	if p.Names != ca.NoNames {
		names.DNS = appendNew(appendNew(names.DNS, n.DNSNames...), n.ShortNames...)
		names.IPs = appendNew(names.IPs, n.IPs...)
	}
	if p.Names == ca.NodeAndLoopbackNames {
		names.add("localhost", "127.0.0.1", "::1")
	}
	return SubjectFor(p, n), names
}

// SubjectFor returns the subject of the profile's certificate for a node.
func SubjectFor(p *ca.Profile, n *ca.Node) Subject {
	subject := Subject{CommonName: strings.Replace(p.CommonName, ca.NodeName, n.Name, 1)}
	if p.Group != "" {
		subject.Organizations = []string{p.Group}
	}
	fitted := n.Name[:min(len(n.Name), maxAttribute)]
	switch {
	case !strings.Contains(p.CommonName, ca.NodeName):
		subject.Unit = fitted
	case p.CommonName == ca.NodeName && fitted != n.Name:
		// A cut CN could be another node's name. Only a kubelet's may exceed the bound, as Kubernetes requires.
		subject.CommonName, subject.Unit = "", fitted
	}
	return subject
}

// fromNode takes everything from the node's record. The CSR may ask for part of it.
func (p *Plan) fromNode(r Request, asked requested) error {
	profile, node := r.Profile, r.Node
	if node == nil {
		return problem.New(problem.Invalid, "profile %q takes its names from a node's record; say which with node=NAME, or --node on the command line", profile.Name)
	}
	if !profile.Serves(node) {
		return problem.New(problem.RoleNotAllowed, "profile %q is for nodes with role %s, and node %q has: %s. Add the role to the node, or use another profile.",
			profile.Name, strings.Join(profile.Roles, " or "), node.Name, problem.List(node.Roles))
	}
	if profile.CommonName == ca.NodeName && profile.Name != ca.NodeProfile && ca.IsReservedSubject(node.Name) {
		return problem.New(problem.SubjectNotAllowed, "node %q is named like a built-in subject, which it would get as its CN. Rename the node.", node.Name)
	}
	if profile.Names == ca.NodeNames {
		if err := checkNotAPIServer(r.Cluster, node); err != nil {
			return err
		}
	}
	p.subject, p.names = Identity(r.Cluster, profile, node)

	given := p.names.All()
	for _, name := range asked.names.All() {
		if !slices.Contains(given, name) {
			return refuseNodeName(r, name, given)
		}
	}
	if asked.commonName != "" && !strings.EqualFold(asked.commonName, p.subject.CommonName) {
		if host, _ := pki.ParseHost(asked.commonName); !slices.Contains(given, host) {
			return problem.New(problem.SubjectNotAllowed, "the CSR asks for CN %.80q, and profile %q gives node %q CN %q.%s Use that, or an empty subject (-subj /).",
				asked.commonName, profile.Name, node.Name, p.subject.CommonName, commaHint(asked.commonName))
		}
	}
	for _, organization := range asked.organizations {
		if profile.Has(pki.UsageClient) && organization != profile.Group {
			return refuseOrganization(profile, organization, p.subject.Organizations, "Remove it, or send an empty subject (-subj /).")
		}
	}
	return nil
}

func describeName(name string) string {
	switch {
	case pki.IsIP(name):
		return "IP address " + name
	case strings.Contains(name, ":"):
		return fmt.Sprintf("URI %.200q", name)
	}
	return fmt.Sprintf("DNS name %q", name)
}

func refuseNodeName(r Request, name string, given []string) error {
	cause := "the CSR asks for " + describeName(name)
	switch r.Profile.Names {
	case ca.NoNames:
		return problem.New(problem.NameNotAllowed, "%s, and profile %q gives no SANs. Remove them from the request.", cause, r.Profile.Name)
	case ca.NodeAndAPIServerNames:
		return problem.New(problem.NameNotAllowed, "%s, which cluster %q does not have. Its API server names on node %q are %s. Add the name to the cluster's extra_names, or to the node.",
			cause, r.Cluster.Name, r.Node.Name, problem.List(given))
	}
	return problem.New(problem.NameNotAllowed, "%s, which node %q does not have. Its names are %s. Add it to the node's dns_names or ips.", cause, r.Node.Name, problem.List(given))
}

func refuseOrganization(p *ca.Profile, organization string, allowed []string, remedy string) error {
	if organization == "Internet Widgits Pty Ltd" {
		remedy = "That is openssl's default answer to its prompt; give the subject with -subj."
	}
	return problem.New(problem.SubjectNotAllowed, "the CSR asks for O %.80q, which servers read as a group, and profile %q gives: %s. %s", organization, p.Name, problem.List(allowed), remedy)
}

func commaHint(commonName string) string {
	if strings.Contains(commonName, ",") && strings.Contains(commonName, "=") {
		return " In openssl's -subj a slash separates attributes, not a comma."
	}
	return ""
}

// fromRequest grants what the CSR asks for, if the profile's patterns allow all of it.
func (p *Plan) fromRequest(r Request, asked requested) error {
	profile := r.Profile
	if profile.Name == ca.UserProfile {
		if r.Node != nil {
			return problem.New(problem.Invalid, "profile %q is for people; leave out node", profile.Name)
		}
		asked.commonName = cmp.Or(asked.commonName, strings.TrimSpace(r.Holder))
	}
	host, _ := pki.ParseHost(asked.commonName)
	p.names = asked.names
	names := p.names.All()
	if len(names) == 0 && asked.commonName == "" {
		return problem.New(problem.NameNotAllowed, "the CSR has no CN and no SAN, and profile %q takes its names from the request. Add one, as with -subj /CN=NAME.", profile.Name)
	}
	if len(names) == 0 && profile.Has(pki.UsageServer) {
		if host == "" {
			return problem.New(problem.NameNotAllowed, "the CSR has no SAN, and its CN %.80q is not a host name, so no client could verify the server.%s Add a SAN.", asked.commonName, commaHint(asked.commonName))
		}
		p.names.add(host)
		names = []string{host}
	}
	for _, name := range names {
		if err := checkRequestedName(r, name); err != nil {
			return err
		}
	}

	switch isName := slices.Contains(names, host); {
	case asked.commonName == "":
	case isName && len(host) > maxAttribute:
		p.warnings = append(p.warnings, "the CN is longer than 64 characters, so the name is only a SAN")
	case ca.IsReservedSubject(asked.commonName) || ca.IsReservedSubject(host):
		return problem.New(problem.SubjectNotAllowed, "CN %.80q is reserved for Kubernetes and the built-in profiles. Choose another name.", asked.commonName)
	case isName:
		p.subject.CommonName = host
	default:
		if err := checkRequestedCommonName(r, asked.commonName, host); err != nil {
			return err
		}
		p.subject.CommonName = asked.commonName
	}
	return p.grantOrganizations(profile, asked.organizations)
}

func checkRequestedName(r Request, name string) error {
	profile, allow := r.Profile, r.Profile.Allow
	var allowed bool
	var field string
	var patterns []string
	switch {
	case pki.IsIP(name):
		allowed, field, patterns = inRanges(allow.IPRanges, netip.MustParseAddr(name)), "ip_ranges", pki.Texts(allow.IPRanges)
	case strings.Contains(name, ":"):
		allowed, field, patterns = slices.ContainsFunc(allow.URIs, func(pattern string) bool {
			prefix, below := strings.CutSuffix(pattern, "*")
			return pattern == name || below && strings.HasPrefix(name, prefix)
		}), "uris", allow.URIs
	case strings.HasPrefix(name, "*") && !profile.Wildcards:
		return problem.New(problem.NameNotAllowed, "the CSR asks for the wildcard %q. Name each host, or set wildcards in profile %q.", name, profile.Name)
	default:
		allowed, field, patterns = matchesAny(allow.DNSNames, name), "dns_names", allow.DNSNames
	}
	switch {
	case !allowed && profile.Name == ca.UserProfile:
		return problem.New(problem.NameNotAllowed, "the CSR asks for %s, and profile %q gives no SANs. Remove them from the request.", describeName(name), profile.Name)
	case !allowed:
		return problem.New(problem.NameNotAllowed, "the CSR asks for %s, and profile %q allows: %s. Correct the name, or add it to the profile's allow.%s.", describeName(name), profile.Name, problem.List(patterns), field)
	}
	return checkUnreserved(r, name)
}

func checkUnreserved(r Request, name string) error {
	if other := overlap(name, APIServerNames(r.Cluster)); other != "" {
		return problem.New(problem.NameNotAllowed, "the CSR asks for %s, and %q is a name of cluster %q's API server, which only profile \"apiserver\" gives. Choose another name.", describeName(name), other, r.Cluster.Name)
	}
	if other := overlap(name, r.Cluster.MemberNames); other != "" && slices.Contains(ca.KubeadmCAs, r.Profile.CA) {
		return problem.New(problem.NameNotAllowed, "the CSR asks for %s, and %q belongs to a control-plane or etcd node, which a certificate from CA %q could pose as. Use a profile with roles, or another CA.", describeName(name), other, r.Profile.CA)
	}
	return nil
}

// checkRequestedCommonName decides on a CN that is not among the SANs. Host is its form as a host name, if it has one.
func checkRequestedCommonName(r Request, commonName, host string) error {
	profile := r.Profile
	if err := CheckText("the CSR's CN", commonName, maxAttribute); err != nil {
		return problem.New(problem.SubjectNotAllowed, "%v", err)
	}
	folded := make([]string, len(profile.Allow.CommonNames))
	for i, pattern := range profile.Allow.CommonNames {
		folded[i] = strings.ToLower(pattern)
	}
	// A client's CN is a user name, in which letter case matters to the server; a host name has no case.
	allowed := matchesAny(profile.Allow.CommonNames, commonName) || strings.Contains(host, ".") && matchesAny(folded, host)
	if !allowed || strings.Contains(commonName, "*") && !profile.Wildcards {
		return problem.New(problem.SubjectNotAllowed, "the CSR asks for CN %.80q, which is not one of its SANs, and profile %q allows: %s.%s Correct it, or add it to the profile's allow.common_names.",
			commonName, profile.Name, problem.List(profile.Allow.CommonNames), commaHint(commonName))
	}
	if host != "" && profile.Has(pki.UsageServer) {
		return checkUnreserved(r, host)
	}
	return nil
}

func (p *Plan) grantOrganizations(profile *ca.Profile, organizations []string) error {
	for _, organization := range organizations {
		// kubeadm's groups are administrators, so one is given only where the profile spells it out.
		allowed := slices.Contains(profile.Allow.Organizations, organization) ||
			matchesAny(profile.Allow.Organizations, organization) && !ca.IsReservedSubject(organization) && !strings.HasPrefix(organization, "kubeadm:")
		switch {
		case allowed && CheckText("O", organization, maxAttribute) == nil:
			p.subject.Organizations = append(p.subject.Organizations, organization)
		case profile.Has(pki.UsageClient):
			return refuseOrganization(profile, organization, profile.Allow.Organizations, "Remove it, or add it to the profile's allow.organizations.")
		}
	}
	return nil
}

// A Standing says whether a node's record still grants a certificate.
type Standing int

const (
	Granted Standing = iota
	RoleLost
	NameLost
)

// StillGranted judges a node's certificate by its profile and its SearchNames. What a profile signed before it was
// deleted, or with names from the request, does not rest on the record.
func StillGranted(c *ca.Cluster, n *ca.Node, profile string, names []string) Standing {
	p, err := c.Profile(profile)
	if err != nil || !p.ForNodes() {
		return Granted
	}
	if !p.Serves(n) {
		return RoleLost
	}
	subject, sans := Identity(c, p, n)
	granted := SearchNames(subject.CommonName, sans.All())
	if slices.ContainsFunc(names, func(name string) bool { return !slices.Contains(granted, name) }) {
		return NameLost
	}
	return Granted
}
