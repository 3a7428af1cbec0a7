package cli

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"caserver/client"
	rest "caserver/internal/api"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/openapi"
)

type nodeCmd struct {
	Create     nodeCreateCmd     `cmd:"" aliases:"add" help:"Register a node."`
	List       nodeListCmd       `cmd:"" help:"List a cluster's nodes."`
	Show       nodeShowCmd       `cmd:"" help:"Show a node and its last report."`
	Update     nodeUpdateCmd     `cmd:"" help:"Change a node's roles, names or addresses."`
	Admission  nodeAdmissionCmd  `cmd:"" help:"Stop one node from renewing, or let a bootstrap token take its name."`
	Revoke     nodeRevokeCmd     `cmd:"" help:"Revoke a node, with its certificates and tokens."`
	Readmit    nodeReadmitCmd    `cmd:"" help:"Let a revoked node enrol again."`
	Delete     nodeDeleteCmd     `cmd:"" help:"Delete a node, revoking its certificates and tokens."`
	Assignment nodeAssignmentCmd `cmd:"" help:"Show all that a node should hold and trust now."`
	Report     nodeReportCmd     `cmd:"" help:"Say what a node without an agent uses and trusts."`
	Lease      nodeLeaseCmd      `cmd:"" help:"Ask for a node's lease to restart a service, or release it."`
}

type nodeArg struct {
	Name string `arg:"" name:"node" help:"The node's name."`
	inCluster
}

type nodeFlags struct {
	Role    []string `placeholder:"ROLE" help:"control-plane, etcd, worker, or a label that a custom profile names."`
	DNSName []string `placeholder:"NAME" help:"A DNS name besides the node's own."`
	IP      []string `placeholder:"ADDRESS" help:"An address of the node."`
}

func (f nodeFlags) over(spec openapi.NodeSpec) openapi.NodeSpec {
	return openapi.NodeSpec{Roles: extend(spec.Roles, f.Role), DNSNames: extend(spec.DNSNames, f.DNSName), IPs: extend(spec.IPs, f.IP)}
}

func nodeSpec(n *openapi.Node) openapi.NodeSpec {
	others := slices.DeleteFunc(slices.Clone(n.DNSNames), func(name string) bool { return name == n.Name })
	return openapi.NodeSpec{Roles: n.Roles, DNSNames: others, IPs: n.IPs}
}

func nodeStatus(n *openapi.Node) []string {
	return present(when(n.CutOff, "revoked"), when(n.Renewal != openapi.RenewalAuto, "renewal "+string(n.Renewal)), when(n.Imported, "imported"))
}

func describeNode(n *openapi.Node) record {
	r := record{
		{"Node", n.Name}, {"Roles", n.Roles}, {"DNS names", n.DNSNames}, {"Short names", n.ShortNames}, {"IPs", n.IPs},
		{"Status", nodeStatus(n)}, {"Created", n.CreatedAt}, {"Reported", moment(n.ReportedAt)},
	}
	r = append(r, each("Revoked certificate", n.CertificatesRevoked)...)
	if n.Report == nil {
		return r
	}
	r = append(r, field{"Agent", n.Report.Agent}, field{"Signs tokens with", n.Report.SigningKeyID})
	for _, profile := range slices.Sorted(maps.Keys(n.Report.Certificates)) {
		r = append(r, field{"Uses " + profile, n.Report.Certificates[profile]})
	}
	for _, service := range slices.Sorted(maps.Keys(n.Report.Health)) {
		r = append(r, field{"Service " + service, when(!n.Report.Health[service], "not ") + "healthy"})
	}
	for _, p := range n.Report.Programs {
		if _, listed := n.Report.Health[p.Name]; !listed {
			r = append(r, field{"Service " + p.Name, when(!p.Healthy, "not ") + "healthy"})
		}
	}
	return slices.Concat(r, each("Trusts", n.Report.Trusts), each("Problem", n.Report.Problems))
}

// each gives every value a line of its own.
func each(label string, values []string) (r record) {
	for _, value := range values {
		r = append(r, field{label, value})
	}
	return r
}

func (c nodeArg) put(ctx context.Context, a *app, api *client.Client, spec openapi.NodeSpec) error {
	node, err := api.PutNode(ctx, c.Cluster, c.Name, spec)
	if err = show(a, describeNode)(node, err); err != nil {
		return err
	}
	a.warn(node.Warnings)
	if len(node.Roles) == 0 {
		a.note("Warning: the node has no --role, so it gets no certificate but its identity.")
	}
	a.warn(idleRoles(ctx, api, c.Cluster, node.Roles))
	return nil
}

// idleRoles warns of each role that no profile names. Any label is a valid role, so nothing else shows a misspelt one.
func idleRoles(ctx context.Context, api *client.Client, cluster string, roles []string) (warnings []string) {
	if len(roles) == 0 {
		return nil
	}
	list, err := api.ListProfiles(ctx, cluster)
	if err != nil {
		return nil
	}
	var named []string
	for _, profile := range list.Items {
		named = append(named, profile.Roles...)
	}
	slices.Sort(named)
	named = slices.Compact(named)
	for _, role := range roles {
		if !slices.Contains(named, role) {
			warnings = append(warnings, fmt.Sprintf("no profile names role %q, so it brings no certificate until one does.%s",
				role, when(len(named) > 0, " The profiles name: "+cell(named)+".")))
		}
	}
	return warnings
}

type nodeCreateCmd struct {
	nodeArg
	nodeFlags
}

func (nodeCreateCmd) Help() string {
	return `Every certificate of the node takes its names from this record. Running the same command again changes nothing.

	caserver node create cp1 -c prod --role control-plane,etcd --ip 192.0.2.10
	caserver node create w1.example.com -c prod --role worker --ip 192.0.2.21`
}

func (c *nodeCreateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	spec := c.over(openapi.NodeSpec{})
	existing, err := api.GetNode(ctx, c.Cluster, c.Name)
	if isMissing(err) {
		return c.put(ctx, a, api, spec)
	} else if err != nil {
		return err
	}
	wanted, _ := policy.NewNode(c.Name, rest.FromNodeSpec(spec))
	if has, _ := policy.NewNode(c.Name, rest.FromNodeSpec(nodeSpec(existing))); !reflect.DeepEqual(wanted, has) {
		return errExists("node", c.Name)
	}
	return show(a, describeNode)(existing, nil)
}

type nodeListCmd struct{ inCluster }

func (c *nodeListCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return table[openapi.Node]{"NAME ROLES IPS REPORTED STATUS", func(n openapi.Node) []any {
		return []any{n.Name, n.Roles, n.IPs, relative(n.ReportedAt), nodeStatus(&n)}
	}, "The cluster has no node. Register one with: caserver node create"}.print(a, 0, nodePages(ctx, api, c.Cluster))
}

func nodePages(ctx context.Context, api *client.Client, cluster string) page[openapi.Node] {
	return func(limit int, cursor string) ([]openapi.Node, string, error) {
		list, err := orEmpty(api.ListNodes(ctx, cluster, openapi.ListNodesParams{Limit: limit, Cursor: cursor}))
		return list.Items, list.NextCursor, err
	}
}

type nodeShowCmd struct{ nodeArg }

func (c *nodeShowCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeNode)(api.GetNode(ctx, c.Cluster, c.Name))
}

type nodeUpdateCmd struct {
	nodeArg
	nodeFlags
	removeFlag
}

func (nodeUpdateCmd) Help() string {
	return `Values are added to those that the node has. Its agent renews the certificates concerned at once. Removing a role revokes its certificates, and the agent deletes their files.

	caserver node update cp1 -c prod --ip 192.0.2.11 --remove 192.0.2.10`
}

func (c *nodeUpdateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	existing, err := api.GetNode(ctx, c.Cluster, c.Name)
	if err != nil {
		return err
	}
	spec := nodeSpec(existing)
	if err := c.removeFrom(&spec.Roles, &spec.DNSNames, &spec.IPs); err != nil {
		return err
	}
	return c.put(ctx, a, api, c.over(spec))
}

type nodeAdmissionCmd struct {
	nodeArg
	Renewal        openapi.Renewal `placeholder:"auto|manual|blocked" help:"Whether the node's renewals are signed, wait for approval, or are refused."`
	AllowBootstrap bool            `help:"Let a Kubernetes bootstrap token take this node's name once, within an hour."`
}

func (nodeAdmissionCmd) Help() string {
	return `The node's present certificates stay valid.

	caserver node admission w1 -c prod --renewal blocked`
}

func (c *nodeAdmissionCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeNode)(api.PutNodeAdmission(ctx, c.Cluster, c.Name, openapi.NodeAdmission{Renewal: c.Renewal, AllowBootstrap: c.AllowBootstrap}))
}

type nodeRevokeCmd struct {
	nodeArg
	reasonFlag
	dryRevokeFlag
}

func (nodeRevokeCmd) Help() string {
	return `The node gets nothing more until it is readmitted and given a new token.

	caserver node revoke w1 -c prod --reason keyCompromise`
}

func (c *nodeRevokeCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return a.showRevocation(api.RevokeNode(ctx, c.Cluster, c.Name, openapi.RevokeRequest{Reason: c.Reason, DryRun: c.DryRun}))
}

type nodeReadmitCmd struct{ nodeArg }

func (c *nodeReadmitCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeNode)(api.ReadmitNode(ctx, c.Cluster, c.Name))
}

type nodeDeleteCmd struct {
	nodeArg
	Confirm string `placeholder:"NAME" help:"The node's name again. A control-plane or etcd node that is in use needs it."`
}

func (nodeDeleteCmd) Help() string {
	return `To see first what would end, run caserver node revoke with --dry-run.

	caserver node delete w1 -c prod
	caserver node delete cp3 -c prod --confirm cp3`
}

func (c *nodeDeleteCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	err := api.DeleteNode(ctx, c.Cluster, c.Name, openapi.DeleteNodeParams{Confirm: c.Confirm})
	if client.Code(err) == string(problem.NeedsAcknowledgement) {
		// The refusal is not wrapped, since explain would then advise --acknowledge.
		return fmt.Errorf("%v\nIf that is meant, add: --confirm %s", printable(err.Error()), c.Name)
	}
	return a.confirm(err, "Deleted node %s, and revoked its certificates and tokens.", c.Name)
}

type nodeAssignmentCmd struct{ nodeArg }

func (c *nodeAssignmentCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, func(s *openapi.Assignment) record {
		r := record{{"Node", s.Node}, {"Roles", s.Roles}, {"Endpoint", s.Endpoint}}
		for _, ca := range s.CAs {
			r = append(r, field{"Trusts", ca.Name + when(ca.Rotating, " (rotating)")})
		}
		for _, p := range s.Profiles {
			names := slices.Concat(p.DNSNames, p.IPs)
			r = append(r, field{"Holds " + p.Name, fmt.Sprintf("%s, for %s%s", cell(p.Subject), p.TTL, when(len(names) > 0, ", as "+cell(names)))})
		}
		return append(r, each("Revoked", s.Revoked)...)
	})(api.GetAssignment(ctx, c.Cluster, c.Name))
}
