package policy

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// A ProfileSpec describes a custom profile, or changes to a built-in one, in an admin's own words.
type ProfileSpec struct {
	CA          string
	Usages      []pki.Usage
	Roles       []string
	Allow       AllowSpec
	Wildcards   bool
	Approval    ca.Approval
	TTL, MaxTTL string
}

// An AllowSpec is the text of a ca.Allow.
type AllowSpec struct{ CommonNames, DNSNames, IPRanges, Organizations, URIs []string }

// ParseProfile normalises a description, and refuses only what cannot be read. It leaves Custom unset.
func ParseProfile(spec ProfileSpec) (s ca.ProfileSettings, err error) {
	s.Wildcards = spec.Wildcards
	if spec.CA != "" {
		if s.CA, err = ParseLabel("CA", spec.CA); err != nil {
			return s, err
		}
	}
	for _, text := range spec.Usages {
		usage, err := ParseChoice("usage", cmp.Or(text, `""`), "", pki.UsageServer, pki.UsageClient)
		if err != nil {
			return s, err
		}
		s.Usages = appendNew(s.Usages, usage)
	}
	if s.Roles, err = ParseLabels("role", spec.Roles); err != nil {
		return s, err
	}
	if s.Allow, err = parseAllow(spec.Allow); err != nil {
		return s, err
	}
	if s.Approval, err = ParseChoice("approval", spec.Approval, ca.ApprovalAuto, ca.ApprovalAuto, ca.ApprovalManual); err != nil {
		return s, err
	}
	if s.TTL, err = ParseDuration("ttl", spec.TTL); err != nil {
		return s, err
	}
	s.MaxTTL, err = ParseDuration("max_ttl", spec.MaxTTL)
	return s, err
}

// NewProfile checks a description of a cluster's profile, and returns the settings to store.
func NewProfile(c *ca.Cluster, name string, spec ProfileSpec) (ca.ProfileSettings, error) {
	s, err := ParseProfile(spec)
	if err != nil {
		return s, err
	}
	existing, missing := c.Profile(name)
	s.Custom = missing != nil || !existing.BuiltIn
	switch {
	case missing != nil && ca.IsBuiltIn(name) && name != ca.ServingProfile:
		err = problem.New(problem.Invalid, "%q is the name of a Kubernetes cluster's built-in profile; choose another", name)
	case s.Custom:
		err = checkCustom(name, s)
	default:
		err = checkAdjustment(existing, s)
	}
	if err != nil {
		return s, err
	}
	switch p := c.NewProfile(name, s); {
	case p.MaxTTL > ca.MaxLeafTTL:
		return s, problem.New(problem.TTLTooLong, "a certificate lasts 365d at most; shorten ttl and max_ttl")
	case p.TTL > p.MaxTTL:
		return s, problem.New(problem.Invalid, "ttl is longer than max_ttl; shorten the one or raise the other")
	}
	return s, cmp.Or(checkSubjectPatterns("allow.common_names", s.Allow.CommonNames), checkSubjectPatterns("allow.organizations", s.Allow.Organizations))
}

func allowsNames(a ca.Allow) bool {
	return len(a.CommonNames)+len(a.DNSNames)+len(a.IPRanges)+len(a.URIs) > 0
}

// checkAdjustment lets the fixed parts of a built-in profile be repeated, so that what GET gives can be put back.
func checkAdjustment(p *ca.Profile, s ca.ProfileSettings) error {
	otherCA := s.CA != "" && s.CA != p.CA
	otherUsages := s.Usages != nil && !slices.Equal(s.Usages, p.Usages)
	otherRoles := s.Roles != nil && !slices.Equal(s.Roles, p.Roles)
	otherNames := s.Wildcards || allowsNames(s.Allow)
	otherGroups := len(s.Allow.Organizations) > 0 && p.Name != ca.UserProfile
	if otherCA || otherUsages || otherRoles || otherNames || otherGroups {
		return problem.New(problem.Invalid, "profile %q is built in: only ttl, max_ttl and approval can change, and for %q allow.organizations. Define a custom profile for anything else.", p.Name, ca.UserProfile)
	}
	return nil
}

func checkCustom(name string, s ca.ProfileSettings) error {
	hasPatterns := allowsNames(s.Allow) || len(s.Allow.Organizations) > 0 || s.Wildcards
	switch {
	case s.CA == "":
		return problem.New(problem.Invalid, "%q is not a built-in profile, so it needs ca: the name of the CA that signs for it", name)
	case s.CA == ca.NodeCA || s.CA == ca.ServiceAccount:
		return problem.New(problem.Invalid, "%q cannot sign for a custom profile. Create a CA for it.", s.CA)
	case len(s.Usages) == 0:
		return problem.New(problem.Invalid, `usages is required: ["server"], ["client"] or both`)
	case len(s.Roles) > 0 && hasPatterns:
		return problem.New(problem.Invalid, "a profile with roles takes its names from the node; leave out either roles, or allow and wildcards")
	case len(s.Roles) == 0 && !allowsNames(s.Allow):
		return problem.New(problem.Invalid, "the profile would allow no name; give roles, or allow with common_names, dns_names, ip_ranges or uris")
	}
	return nil
}

func checkSubjectPatterns(field string, patterns []string) error {
	if i := slices.IndexFunc(patterns, ca.IsReservedSubject); i >= 0 {
		return problem.New(problem.Invalid, "%s: %.80q is reserved for Kubernetes and the built-in profiles; choose another name and bind it with RBAC", field, patterns[i])
	}
	return nil
}

func parseAllow(spec AllowSpec) (a ca.Allow, err error) {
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
