package cli

import (
	"cmp"
	"context"
	"reflect"

	"caserver/client"
	rest "caserver/internal/api"
	"caserver/internal/ca"
	"caserver/internal/policy"
	"caserver/openapi"
)

type profileCmd struct {
	Create profileCreateCmd `cmd:"" help:"Define a custom profile."`
	List   profileListCmd   `cmd:"" help:"List built-in and custom profiles."`
	Show   profileShowCmd   `cmd:"" help:"Show a profile."`
	Update profileUpdateCmd `cmd:"" help:"Change a custom profile, or a built-in one's lifetime and approval."`
	Delete profileDeleteCmd `cmd:"" help:"Delete a custom profile, or reset a built-in one."`
}

type profileArg struct {
	Name string `arg:"" name:"profile" help:"The profile's name."`
	inCluster
}

type profileFlags struct {
	File      string           `short:"f" placeholder:"FILE" help:"Start from this JSON or YAML document, as the API takes it."`
	CA        string           `placeholder:"NAME" help:"The CA that signs."`
	Usage     []openapi.Usage  `placeholder:"server|client" help:"What the certificates may be used as."`
	TTL       string           `placeholder:"DURATION" help:"The lifetime when none is asked for, such as 30d."`
	MaxTTL    string           `placeholder:"DURATION" help:"The longest lifetime that may be asked for."`
	Approval  openapi.Approval `placeholder:"auto|manual" help:"Whether each request waits for a person."`
	Role      []string         `placeholder:"ROLE" help:"Sign for nodes with this role, taking the names from the node."`
	AllowCN   []string         `name:"allow-cn" sep:"none" placeholder:"PATTERN" help:"Allow these common names."`
	AllowDNS  []string         `placeholder:"PATTERN" help:"Allow these DNS names. * is one label, and ** one or more."`
	AllowIP   []string         `placeholder:"RANGE" help:"Allow these addresses."`
	AllowOrg  []string         `sep:"none" placeholder:"GROUP" help:"Allow this O, which servers read as a group."`
	AllowURI  []string         `sep:"none" placeholder:"URI" help:"Allow this URI, or with /* at the end all below it."`
	Wildcards *bool            `negatable:"" help:"Whether wildcard certificates are allowed."`
}

// over applies the flags to the file's document if there is one, and else to spec.
func (f profileFlags) over(a *app, spec openapi.ProfileSpec) (_ openapi.ProfileSpec, err error) {
	if f.File != "" {
		if spec, err = readDocument[openapi.ProfileSpec](a, f.File); err != nil {
			return spec, err
		}
	}
	allow := spec.Allow
	return openapi.ProfileSpec{
		CA: cmp.Or(f.CA, spec.CA), TTL: cmp.Or(f.TTL, spec.TTL), MaxTTL: cmp.Or(f.MaxTTL, spec.MaxTTL), Approval: cmp.Or(f.Approval, spec.Approval),
		Usages: extend(spec.Usages, f.Usage), Roles: extend(spec.Roles, f.Role), Wildcards: *cmp.Or(f.Wildcards, &spec.Wildcards),
		Allow: openapi.Allow{
			CommonNames: extend(allow.CommonNames, f.AllowCN), DNSNames: extend(allow.DNSNames, f.AllowDNS), IPRanges: extend(allow.IPRanges, f.AllowIP),
			Organizations: extend(allow.Organizations, f.AllowOrg), URIs: extend(allow.URIs, f.AllowURI),
		},
	}, nil
}

func profileSpec(p *openapi.Profile) openapi.ProfileSpec {
	// A maximum that equals the lifetime is left out, so that it follows a new lifetime.
	spec := openapi.ProfileSpec{TTL: p.TTL, MaxTTL: when(p.MaxTTL != p.TTL, p.MaxTTL), Approval: p.Approval, Allow: openapi.Allow{Organizations: p.Allow.Organizations}}
	if !p.BuiltIn {
		spec.CA, spec.Usages, spec.Roles, spec.Allow, spec.Wildcards = p.CA, p.Usages, p.Roles, p.Allow, p.Wildcards
	}
	return spec
}

func describeProfile(p *openapi.Profile) record {
	return record{
		{"Profile", p.Name}, {"Built in", p.BuiltIn}, {"CA", p.CA}, {"Usages", p.Usages}, {"Subject", p.Subject}, {"Roles", p.Roles},
		{"Lifetime", p.TTL}, {"Longest lifetime", p.MaxTTL}, {"Approval", p.Approval},
		{"Common names", p.Allow.CommonNames}, {"DNS names", p.Allow.DNSNames}, {"IP ranges", p.Allow.IPRanges},
		{"Organizations", p.Allow.Organizations}, {"URIs", p.Allow.URIs}, {"Wildcards", p.Wildcards},
	}
}

type profileCreateCmd struct {
	profileArg
	profileFlags
}

func (profileCreateCmd) Help() string {
	return `A profile takes its names either from the request, within --allow patterns, or from the nodes that have a --role. Running the same command again changes nothing.

	caserver profile create postgres -c data --ca db --usage server --allow-dns '*.db.example.com'
	caserver profile create broker -c data --ca db --usage server,client --role kafka
	caserver profile create postgres -c data --file postgres.yaml`
}

func (c *profileCreateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	spec, err := c.over(a, openapi.ProfileSpec{})
	if err != nil {
		return err
	}
	existing, err := api.GetProfile(ctx, c.Cluster, c.Name)
	if isMissing(err) {
		return show(a, describeProfile)(api.PutProfile(ctx, c.Cluster, c.Name, spec))
	} else if err != nil {
		return err
	}
	resolve := func(spec openapi.ProfileSpec) *ca.Profile {
		var cluster ca.Cluster
		settings, err := policy.NewProfile(&cluster, c.Name, rest.FromProfileSpec(spec))
		if err != nil {
			return nil
		}
		return cluster.NewProfile(c.Name, settings)
	}
	if wanted := resolve(spec); existing.BuiltIn || wanted == nil || !reflect.DeepEqual(wanted, resolve(profileSpec(existing))) {
		return errExists("profile", c.Name)
	}
	return show(a, describeProfile)(existing, nil)
}

type profileListCmd struct{ inCluster }

func (c *profileListCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	list, err := api.ListProfiles(ctx, c.Cluster)
	if err != nil {
		return err
	}
	return table[openapi.Profile]{header: "NAME CA USAGES ROLES TTL APPROVAL BUILT-IN", row: func(p openapi.Profile) []any {
		return []any{p.Name, p.CA, p.Usages, p.Roles, p.TTL, p.Approval, p.BuiltIn}
	}}.print(a, 0, onePage(list.Items))
}

type profileShowCmd struct{ profileArg }

func (c *profileShowCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeProfile)(api.GetProfile(ctx, c.Cluster, c.Name))
}

type profileUpdateCmd struct {
	profileArg
	profileFlags
	removeFlag
}

func (profileUpdateCmd) Help() string {
	return `What is not named keeps its value, and lists are added to. With --file, the document replaces the whole profile.

	caserver profile update apiserver -c prod --ttl 30d
	caserver profile update user -c prod --allow-org developers --remove interns`
}

func (c *profileUpdateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	existing, err := api.GetProfile(ctx, c.Cluster, c.Name)
	if err != nil {
		return err
	}
	spec, err := c.over(a, profileSpec(existing))
	if err != nil {
		return err
	}
	usages, allow := convert[string](spec.Usages), &spec.Allow
	if err := c.removeFrom(&usages, &spec.Roles, &allow.CommonNames, &allow.DNSNames, &allow.IPRanges, &allow.Organizations, &allow.URIs); err != nil {
		return err
	}
	spec.Usages = convert[openapi.Usage](usages)
	return show(a, describeProfile)(api.PutProfile(ctx, c.Cluster, c.Name, spec))
}

type profileDeleteCmd struct{ profileArg }

func (c *profileDeleteCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	existing, err := api.GetProfile(ctx, c.Cluster, c.Name)
	if err != nil {
		return err
	}
	done := "Deleted profile %s. Its certificates stay valid."
	if existing.BuiltIn {
		done = "Reset profile %s to its defaults."
	}
	return a.confirm(api.DeleteProfile(ctx, c.Cluster, c.Name), done, c.Name)
}
