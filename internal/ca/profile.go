package ca

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"caserver/internal/pki"
)

// A Profile says what its certificates look like and who may hold them.
type Profile struct {
	Name     string
	BuiltIn  bool
	CA       string
	Usages   []pki.Usage
	TTL      time.Duration
	MaxTTL   time.Duration
	Approval Approval
	// Roles is empty where names come from the request, and for the node profile, which is every node's.
	Roles     []string
	Allow     Allow
	Wildcards bool
	// TokenOnly keeps a certificate from obtaining this profile, so that it never renews itself.
	TokenOnly bool
	// CommonName and Group are the CN and O of a node's certificate. NodeName in the first stands for the node's name.
	CommonName, Group string
	Names             NameSource
}

// NodeName stands for the node's name in a profile's CN.
const NodeName = "{node}"

// A NameSource says where a certificate's SANs come from.
type NameSource int

const (
	NoNames NameSource = iota
	RequestNames
	NodeNames
	NodeAndLoopbackNames
	NodeAndAPIServerNames
)

// Allow holds the patterns of a profile that takes its names from the request.
type Allow struct {
	CommonNames   []string       `json:"common_names,omitempty"`
	DNSNames      []string       `json:"dns_names,omitempty"`
	IPRanges      []netip.Prefix `json:"ip_ranges,omitempty"`
	Organizations []string       `json:"organizations,omitempty"`
	URIs          []string       `json:"uris,omitempty"`
}

// ForNodes reports whether the profile takes its subject and names from a node's record.
func (p *Profile) ForNodes() bool { return p.Names != RequestNames }

// Serves reports whether the profile is one of the node's.
func (p *Profile) Serves(n *Node) bool {
	return p.ForNodes() && (len(p.Roles) == 0 || n.Has(p.Roles...))
}

// Has reports whether the profile gives the usage.
func (p *Profile) Has(usage pki.Usage) bool { return slices.Contains(p.Usages, usage) }

// ProfileSettings are what an admin says about a profile, normalised. Policy checks them once, before they are
// stored. Loading them cannot fail, so a rule that a later release adds never makes a cluster unreadable.
type ProfileSettings struct {
	// Custom says that they define a profile. Otherwise they adjust the built-in one of that name.
	Custom    bool        `json:"custom,omitempty"`
	CA        string      `json:"ca,omitempty"`
	Usages    []pki.Usage `json:"usages,omitempty"`
	Roles     []string    `json:"roles,omitempty"`
	Allow     Allow       `json:"allow,omitzero"`
	Wildcards bool        `json:"wildcards,omitempty"`
	Approval  Approval    `json:"approval"`
	// TTL and MaxTTL are zero for the default.
	TTL    time.Duration `json:"ttl_ns,omitempty"`
	MaxTTL time.Duration `json:"max_ttl_ns,omitempty"`
}

// NewProfile returns the profile that some settings describe, or nil if they adjust a built-in one that the cluster lacks.
func (c *Cluster) NewProfile(name string, s ProfileSettings) *Profile {
	var p *Profile
	if s.Custom {
		p = &Profile{
			Name: name, CA: s.CA, Usages: s.Usages, Roles: s.Roles, Allow: s.Allow, Wildcards: s.Wildcards,
			TTL: defaultTTL, MaxTTL: MaxLeafTTL, Names: RequestNames,
		}
		if len(s.Roles) > 0 {
			p.CommonName, p.Names = NodeName, NodeNames
		}
	} else {
		builtIns := c.BuiltIns()
		i := slices.IndexFunc(builtIns, func(p *Profile) bool { return p.Name == name })
		if i < 0 {
			return nil
		}
		p = builtIns[i]
		p.Allow.Organizations = s.Allow.Organizations
	}
	p.Approval = s.Approval
	p.MaxTTL = cmp.Or(s.MaxTTL, s.TTL, p.MaxTTL)
	p.TTL = cmp.Or(s.TTL, min(p.TTL, p.MaxTTL))
	return p
}

// SetProfiles gives a cluster that is being loaded its built-in profiles, and then its custom ones by name.
// A custom profile takes the place of a built-in one that a later release has given the same name.
func (c *Cluster) SetProfiles(stored map[string]ProfileSettings) {
	c.Profiles = c.BuiltIns()
	for _, name := range slices.Sorted(maps.Keys(stored)) {
		p := c.NewProfile(name, stored[name])
		switch i := slices.IndexFunc(c.Profiles, func(other *Profile) bool { return other.Name == name }); {
		case p == nil:
		case i >= 0:
			c.Profiles[i] = p
		default:
			c.Profiles = append(c.Profiles, p)
		}
	}
}
