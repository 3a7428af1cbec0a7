package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"caserver/internal/problem"
	"caserver/openapi"
)

// A Profile says what its certificates look like and who may hold them.
type Profile struct {
	Name     string
	BuiltIn  bool
	CA       string
	Usages   []openapi.Usage
	TTL      time.Duration
	MaxTTL   time.Duration
	Approval openapi.Approval
	// Roles is empty where names come from the request, and for the node profile, which is every node's.
	Roles     []string
	Allow     Allow
	Wildcards bool
	// TokenOnly keeps a certificate from obtaining this profile, so that it never renews itself.
	TokenOnly bool

	commonName string
	group      string
	names      nameSource
}

// Allow holds the patterns of a profile that takes its names from the request.
type Allow struct {
	CommonNames   []string
	DNSNames      []string
	IPRanges      []netip.Prefix
	Organizations []string
	URIs          []string
}

var everyAddress = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}

// ForNodes reports whether the profile takes its subject and names from a node's record.
func (p *Profile) ForNodes() bool { return p.names != requestNames }

// Serves reports whether the profile is one of the node's.
func (p *Profile) Serves(n *Node) bool {
	return p.ForNodes() && (len(p.Roles) == 0 || n.Has(p.Roles...))
}

// Has reports whether the profile gives the usage.
func (p *Profile) Has(usage openapi.Usage) bool { return slices.Contains(p.Usages, usage) }

// NewProfile checks a custom profile, or a change to a built-in one.
func NewProfile(c *Cluster, name string, spec openapi.ProfileSpec) (*Profile, error) {
	name, err := ParseLabel("profile", name)
	if err != nil {
		return nil, err
	}
	p := &Profile{Name: name, TTL: defaultTTL, MaxTTL: longestTTL}
	provided := c.BuiltIns()
	if i := slices.IndexFunc(provided, func(p *Profile) bool { return p.Name == name }); i >= 0 {
		p = provided[i]
		err = p.adjust(spec)
	} else if name != ServingProfile && slices.ContainsFunc(builtIns, func(p Profile) bool { return p.Name == name }) {
		err = problem.New(problem.Invalid, "%q is the name of a Kubernetes cluster's built-in profile; choose another", name)
	} else {
		err = p.define(spec)
	}
	if err != nil {
		return nil, err
	}
	if p.Approval, err = ParseChoice("approval", spec.Approval, openapi.ApprovalAuto, openapi.ApprovalAuto, openapi.ApprovalManual); err != nil {
		return nil, err
	}
	return p, p.setLifetime(spec)
}

func (p *Profile) adjust(spec openapi.ProfileSpec) (err error) {
	allow := spec.Allow
	if spec.CA != "" && spec.CA != p.CA || spec.Usages != nil && !slices.Equal(spec.Usages, p.Usages) || spec.Roles != nil && !slices.Equal(spec.Roles, p.Roles) ||
		spec.Wildcards || len(allow.CommonNames)+len(allow.DNSNames)+len(allow.IPRanges)+len(allow.URIs) > 0 || len(allow.Organizations) > 0 && p.Name != UserProfile {
		return problem.New(problem.Invalid, "profile %q is built in: only ttl, max_ttl and approval can change, and for %q allow.organizations. Define a custom profile for anything else.", p.Name, UserProfile)
	}
	p.Allow.Organizations, err = parseSubjectPatterns("allow.organizations", allow.Organizations)
	return err
}

func (p *Profile) define(spec openapi.ProfileSpec) (err error) {
	if spec.CA == "" {
		return problem.New(problem.Invalid, "%q is not a built-in profile, so it needs ca: the name of the CA that signs for it", p.Name)
	}
	if p.CA, err = ParseLabel("CA", spec.CA); err != nil {
		return err
	}
	if p.CA == NodeCA || p.CA == ServiceAccount {
		return problem.New(problem.Invalid, "%q cannot sign for a custom profile. Create a CA for it.", p.CA)
	}
	for _, text := range spec.Usages {
		usage, err := ParseChoice("usage", cmp.Or(text, `""`), "", both...)
		if err != nil {
			return err
		}
		p.Usages = appendNew(p.Usages, usage)
	}
	if len(p.Usages) == 0 {
		return problem.New(problem.Invalid, `usages is required: ["server"], ["client"] or both`)
	}
	if p.Roles, err = ParseLabels("role", spec.Roles); err != nil {
		return err
	}
	if p.Allow, err = parseAllow(spec.Allow); err != nil {
		return err
	}
	p.Wildcards = spec.Wildcards
	patterns := len(p.Allow.CommonNames) + len(p.Allow.DNSNames) + len(p.Allow.IPRanges) + len(p.Allow.URIs)
	switch {
	case len(p.Roles) > 0 && (patterns+len(p.Allow.Organizations) > 0 || p.Wildcards):
		return problem.New(problem.Invalid, "a profile with roles takes its names from the node; leave out either roles, or allow and wildcards")
	case len(p.Roles) > 0:
		p.commonName, p.names = nodeName, nodeNames
	case patterns == 0:
		return problem.New(problem.Invalid, "the profile would allow no name; give roles, or allow with common_names, dns_names, ip_ranges or uris")
	default:
		p.names = requestNames
	}
	return nil
}

func (p *Profile) setLifetime(spec openapi.ProfileSpec) error {
	ttl, err := ParseDuration("ttl", spec.TTL)
	if err != nil {
		return err
	}
	longest, err := ParseDuration("max_ttl", spec.MaxTTL)
	if err != nil {
		return err
	}
	p.MaxTTL = cmp.Or(longest, ttl, p.MaxTTL)
	p.TTL = cmp.Or(ttl, min(p.TTL, p.MaxTTL))
	switch {
	case p.MaxTTL > longestTTL:
		return problem.New(problem.TTLTooLong, "a certificate lasts 365d at most; shorten ttl and max_ttl")
	case p.TTL > p.MaxTTL:
		return problem.New(problem.Invalid, "ttl is longer than max_ttl; shorten the one or raise the other")
	}
	return nil
}

func parseAllow(spec openapi.Allow) (a Allow, err error) {
	if a.CommonNames, err = parseSubjectPatterns("allow.common_names", spec.CommonNames); err != nil {
		return a, err
	}
	if a.Organizations, err = parseSubjectPatterns("allow.organizations", spec.Organizations); err != nil {
		return a, err
	}
	if a.DNSNames, err = ParseNamePatterns("allow.dns_names", spec.DNSNames); err != nil {
		return a, err
	}
	if a.IPRanges, err = ParseRanges("allow.ip_ranges", spec.IPRanges); err != nil {
		return a, err
	}
	a.URIs, err = parseList("allow.uris", spec.URIs, func(text string) (string, error) {
		if strings.Contains(strings.TrimSuffix(text, "/*"), "*") {
			return "", fmt.Errorf("in %.80q, * may only be the whole last segment", text)
		}
		if prefix, below := strings.CutSuffix(text, "/*"); below {
			uri, err := parseURI(prefix)
			return uri + "/*", err
		}
		return parseURI(text)
	})
	return a, err
}

func parseSubjectPatterns(field string, texts []string) ([]string, error) {
	return parseList(field, texts, func(text string) (string, error) {
		if text == "" {
			return "", fmt.Errorf("an entry is empty")
		}
		if reservedSubject(text) {
			return "", fmt.Errorf("%.80q is reserved for Kubernetes and the built-in profiles; choose another name and bind it with RBAC", text)
		}
		return text, CheckText("the entry", text, 253)
	})
}

// parseURI refuses dot segments, with which a URI could leave the path that a pattern allows.
func parseURI(text string) (string, error) {
	uri, err := url.Parse(text)
	if err != nil || uri.Scheme == "" || uri.User != nil || len(text) > 1024 || strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) ||
		slices.ContainsFunc(strings.Split(uri.Path, "/"), func(segment string) bool { return segment == "." || segment == ".." }) {
		return "", fmt.Errorf("%.80q is not a plain absolute URI such as spiffe://example.com/db", text)
	}
	uri.Host = strings.ToLower(uri.Host)
	return uri.String(), nil
}

// Describe returns the profile as the API shows it.
func (p *Profile) Describe() openapi.Profile {
	described := openapi.Profile{
		Name: p.Name, BuiltIn: p.BuiltIn, CA: p.CA, Usages: p.Usages, Approval: p.Approval, Roles: p.Roles, Wildcards: p.Wildcards,
		TTL: openapi.FormatDuration(p.TTL), MaxTTL: openapi.FormatDuration(p.MaxTTL),
		Allow: openapi.Allow{Organizations: p.Allow.Organizations},
	}
	if p.ForNodes() {
		described.Subject = p.subjectFor(&Node{Name: "NODE"})
	} else if p.Name != UserProfile {
		described.Allow.CommonNames, described.Allow.DNSNames, described.Allow.URIs = p.Allow.CommonNames, p.Allow.DNSNames, p.Allow.URIs
		described.Allow.IPRanges = Texts(p.Allow.IPRanges)
	}
	return described
}
