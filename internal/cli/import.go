package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"caserver/client"
	"caserver/internal/kubeadm"
	"caserver/openapi"
)

type clusterImportCmd struct {
	clusterArg
	Dirs  []string `arg:"" name:"dir" help:"/etc/kubernetes of a control-plane node, or its pki folder. Add a copy of every other control-plane and etcd node's."`
	Nodes string   `placeholder:"FILE" help:"The output of kubectl get nodes -o json, or - for standard input. No CA rotates until the list is given."`
	apiServerFlags
	DryRun bool `help:"Show the names and nodes that were found, and send nothing."`
}

func (clusterImportCmd) Help() string {
	return `Takes over the three CAs, the service-account key, the names and the certificates of a running kubeadm cluster, wholly or not at all. No file changes and nothing restarts. The flags for names are needed only where the files do not show them.

	kubectl get nodes -o json | caserver cluster import prod /etc/kubernetes --nodes -
	caserver cluster import prod cp1 cp2 cp3 --nodes nodes.json --dry-run`
}

func (a *app) readNodeList(path string) ([]kubeadm.ListedNode, error) {
	if path == "" {
		return nil, nil
	}
	return parseLargeInput(a, path, kubeadm.MaxNodeList, kubeadm.ParseNodeList)
}

func (c *clusterImportCmd) Run(ctx context.Context, a *app) error {
	trees, err := readTrees(c.Dirs)
	if err != nil {
		return err
	}
	listed, err := a.readNodeList(c.Nodes)
	if err != nil {
		return err
	}
	adoption, err := kubeadm.Adopt(trees, listed, c.over(openapi.ClusterSpec{}))
	if err != nil {
		return err
	}
	a.warn(adoption.Warnings)
	if c.DryRun {
		return show(a, describeImportPlan)(&importPlan{adoption.Cluster, adoption.Nodes, adoption.NodesComplete}, nil)
	}
	api, err := a.connect()
	if err != nil {
		return err
	}
	return show(a, describeImport)(api.ImportCluster(ctx, c.Name, adoption.ClusterImport))
}

// An importPlan is an import without its keys.
type importPlan struct {
	Cluster       openapi.ClusterSpec    `json:"cluster"`
	Nodes         []openapi.ImportedNode `json:"nodes"`
	NodesComplete bool                   `json:"nodes_complete"`
}

func describeImportPlan(p *importPlan) record {
	r := record{
		{"Endpoint", p.Cluster.Endpoint}, {"Service CIDRs", p.Cluster.ServiceCIDRs}, {"DNS domain", p.Cluster.DNSDomain}, {"Extra names", p.Cluster.ExtraNames},
		{"Node list", cmp.Or(when(p.NodesComplete, "complete"), "incomplete")},
	}
	for _, n := range p.Nodes {
		r = append(r, field{"Node " + n.Name, slices.Concat(n.Roles, n.DNSNames, n.IPs, []string{count(len(n.Certificates), "certificate")})})
	}
	return r
}

func describeImport(r *openapi.ImportResult) record {
	lines := append(describeCluster(&r.Cluster), field{"Imported", count(r.Nodes, "node") + " and " + count(r.Certificates, "certificate")})
	return append(lines, each("Warning", r.Warnings)...)
}

type clusterImportNodesCmd struct {
	clusterArg
	File    string `arg:"" optional:"" help:"The output of kubectl get nodes -o json, or - for standard input."`
	Confirm bool   `help:"State that every node is registered, external etcd members included."`
}

func (clusterImportNodesCmd) Help() string {
	return `A rotation would strand a node that the service does not know, so an imported cluster does not rotate before this.

	kubectl get nodes -o json | caserver cluster import-nodes prod -
	caserver cluster import-nodes prod --confirm`
}

func (c *clusterImportNodesCmd) Validate() error {
	if c.File == "" && !c.Confirm {
		return errors.New("give the output of kubectl get nodes -o json, or --confirm if every node is registered")
	}
	return nil
}

func (c *clusterImportNodesCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	listed, err := a.readNodeList(c.File)
	if err != nil {
		return err
	}
	var body openapi.NodeImport
	if listed != nil {
		registered, err := nodePages(ctx, api, c.Name).all()
		if err != nil {
			return err
		}
		if err := c.checkCovers(listed, registered); err != nil && !c.Confirm {
			return fmt.Errorf("%w. If the nodes are complete all the same, add --confirm", err)
		}
		var warnings []string
		body.Nodes, warnings = kubeadm.DescribeNodes(listed, registered)
		a.warn(warnings)
	}
	return show(a, describeImport)(api.ImportNodes(ctx, c.Name, body))
}

// checkCovers looks for signs that the list is another cluster's, or is not all of this one.
func (c *clusterImportNodesCmd) checkCovers(listed []kubeadm.ListedNode, registered []openapi.Node) error {
	members := 0
	for _, n := range registered {
		if slices.Contains(n.Roles, openapi.ControlPlane) && !slices.ContainsFunc(listed, func(l kubeadm.ListedNode) bool { return l.Name == n.Name }) {
			return fmt.Errorf("the list lacks control-plane node %q; check that kubectl talked to cluster %q and listed all nodes", n.Name, c.Name)
		}
		if slices.Contains(n.Roles, openapi.Etcd) {
			members++
		}
	}
	if members == 0 {
		return errors.New("no node has role etcd, and Kubernetes does not list external members; register each with: caserver node create --role etcd")
	}
	return nil
}
