package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	"caserver/client"
	rest "caserver/internal/api"
	"caserver/internal/policy"
	"caserver/openapi"
)

type clusterCmd struct {
	Create        clusterCreateCmd        `cmd:"" help:"Create a cluster with its CAs."`
	Import        clusterImportCmd        `cmd:"" help:"Adopt a running kubeadm cluster from its files."`
	ImportNodes   clusterImportNodesCmd   `cmd:"" help:"Add an imported cluster's nodes, and confirm that they are all."`
	List          clusterListCmd          `cmd:"" help:"List clusters."`
	Show          clusterShowCmd          `cmd:"" help:"Show a cluster."`
	Update        clusterUpdateCmd        `cmd:"" help:"Change the names of a cluster's API server."`
	Admission     clusterAdmissionCmd     `cmd:"" help:"Set which requests of nodes wait for approval."`
	KubeadmConfig clusterKubeadmConfigCmd `cmd:"" help:"Print a node's kubeadm config, from the records."`
	Rotate        clusterRotateCmd        `cmd:"" help:"Replace every CA and the service-account key in one pass."`
	Delete        clusterDeleteCmd        `cmd:"" help:"Delete a cluster and destroy its keys."`
}

// inCluster is the flag of every command that works inside one cluster.
type inCluster struct {
	Cluster string `short:"c" required:"" placeholder:"NAME" env:"CASERVER_CLUSTER" help:"The cluster."`
}

type clusterFilter struct {
	Cluster string `short:"c" placeholder:"NAME" env:"CASERVER_CLUSTER" help:"Only this cluster."`
}

type clusterArg struct {
	Name string `arg:"" name:"cluster" help:"The cluster's name."`
}

type apiServerFlags struct {
	Endpoint    string   `placeholder:"HOST:PORT" help:"The address at which clients dial the API server."`
	ServiceCIDR []string `name:"service-cidr" placeholder:"RANGE" help:"A range of Service addresses. A new cluster has 10.96.0.0/12."`
	DNSDomain   string   `placeholder:"DOMAIN" help:"The cluster's DNS domain. A new cluster has cluster.local."`
	ExtraName   []string `placeholder:"NAME" help:"A further DNS name or address of the API server."`
}

func (f apiServerFlags) over(spec openapi.ClusterSpec) openapi.ClusterSpec {
	spec.Endpoint, spec.DNSDomain = cmp.Or(f.Endpoint, spec.Endpoint), cmp.Or(f.DNSDomain, spec.DNSDomain)
	spec.ServiceCIDRs, spec.ExtraNames = extend(spec.ServiceCIDRs, f.ServiceCIDR), extend(spec.ExtraNames, f.ExtraName)
	return spec
}

func clusterSpec(c *openapi.Cluster) openapi.ClusterSpec {
	return openapi.ClusterSpec{Kind: c.Kind, KeyType: c.KeyType, Endpoint: c.Endpoint, DNSDomain: c.DNSDomain, ServiceCIDRs: c.ServiceCIDRs, ExtraNames: c.ExtraNames}
}

func describeCluster(c *openapi.Cluster) record {
	return record{
		{"Cluster", c.Name}, {"Kind", c.Kind}, {"Endpoint", c.Endpoint}, {"Service CIDRs", c.ServiceCIDRs}, {"DNS domain", c.DNSDomain},
		{"Extra names", c.ExtraNames}, {"API server names", c.APIServerNames}, {"CAs", c.CAs}, {"Key type", c.KeyType},
		{"Admission", fmt.Sprintf("nodeclient %s, selfnodeclient %s, selfnodeserver %s", c.Admission.Nodeclient, c.Admission.Selfnodeclient, c.Admission.Selfnodeserver)},
		{"Join names", c.Admission.JoinNames}, {"Signs users", c.Admission.SignUsers},
		{"Node list", when(c.NodesUnconfirmed, "unconfirmed, so no CA can rotate; give it with: caserver cluster import-nodes "+c.Name)},
		{"Created", c.CreatedAt},
	}
}

type keyTypeFlag struct {
	KeyType openapi.KeyType `placeholder:"TYPE" help:"The type of new keys: ecdsa-p256, ecdsa-p384, rsa-2048, rsa-3072 or rsa-4096."`
}

type clusterCreateCmd struct {
	clusterArg
	Kind openapi.ClusterKind `placeholder:"KIND" help:"kubernetes (the default), or generic for any other fleet that uses mutual TLS."`
	apiServerFlags
	keyTypeFlag
}

func (clusterCreateCmd) Help() string {
	return `A Kubernetes cluster gets four CAs, the built-in profiles and a service-account key. Running the same command again changes nothing.

	caserver cluster create prod --endpoint k8s.example.com:6443
	caserver cluster create kafka --kind generic`
}

func (c *clusterCreateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	spec := c.over(openapi.ClusterSpec{Kind: c.Kind, KeyType: c.KeyType})
	existing, err := api.GetCluster(ctx, c.Name)
	if isMissing(err) {
		return show(a, describeCluster)(api.PutCluster(ctx, c.Name, spec))
	} else if err != nil {
		return err
	}
	wanted, _ := policy.NewCluster(c.Name, rest.FromClusterSpec(spec))
	if has, _ := policy.NewCluster(c.Name, rest.FromClusterSpec(clusterSpec(existing))); !reflect.DeepEqual(wanted, has) {
		return errExists("cluster", c.Name)
	}
	return show(a, describeCluster)(existing, nil)
}

type clusterListCmd struct{}

func clusterPages(ctx context.Context, api *client.Client) page[openapi.Cluster] {
	return func(limit int, cursor string) ([]openapi.Cluster, string, error) {
		list, err := orEmpty(api.ListClusters(ctx, openapi.ListClustersParams{Limit: limit, Cursor: cursor}))
		return list.Items, list.NextCursor, err
	}
}

// orEmpty lets the fields of a failed call's reply be read.
func orEmpty[T any](reply *T, err error) (*T, error) { return cmp.Or(reply, new(T)), err }

func (clusterListCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return table[openapi.Cluster]{"NAME KIND ENDPOINT CAS", func(c openapi.Cluster) []any {
		return []any{c.Name, c.Kind, c.Endpoint, c.CAs}
	}, "There is no cluster. Make one with: caserver cluster create"}.print(a, 0, clusterPages(ctx, api))
}

type clusterShowCmd struct{ clusterArg }

func (c *clusterShowCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeCluster)(api.GetCluster(ctx, c.Name))
}

type clusterUpdateCmd struct {
	clusterArg
	apiServerFlags
	removeFlag
}

func (clusterUpdateCmd) Help() string {
	return `What is not named keeps its value, and lists are added to. Agents renew the API server certificates at once.

	caserver cluster update prod --extra-name k8s.corp.example --remove old.example.com`
}

func (c *clusterUpdateCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	existing, err := api.GetCluster(ctx, c.Name)
	if err != nil {
		return err
	}
	spec := clusterSpec(existing)
	if err := c.removeFrom(&spec.ServiceCIDRs, &spec.ExtraNames); err != nil {
		return err
	}
	if spec = c.over(spec); len(spec.ServiceCIDRs) == 0 && len(existing.ServiceCIDRs) > 0 {
		return errors.New("that would remove the last service CIDR; give its successor with --service-cidr")
	}
	return show(a, describeCluster)(api.PutCluster(ctx, c.Name, spec))
}

type clusterAdmissionCmd struct {
	clusterArg
	Nodeclient     openapi.Approval `placeholder:"auto|manual" help:"A node's first certificates, asked for with a token."`
	Selfnodeclient openapi.Approval `placeholder:"auto|manual" help:"Renewal of a node's client certificates."`
	Selfnodeserver openapi.Approval `placeholder:"auto|manual" help:"Renewal of a node's server certificates."`
	JoinName       []string         `placeholder:"PATTERN" help:"Add a pattern of names that kube-signer may register as workers without approval."`
	SignUsers      *bool            `negatable:"" help:"Whether kube-signer may sign the user profile."`
	removeFlag
}

func (clusterAdmissionCmd) Help() string {
	return `What is not named keeps its value.

	caserver cluster admission prod --nodeclient manual
	caserver cluster admission prod --join-name 'worker-*'`
}

func (c *clusterAdmissionCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	change := openapi.AdmissionChange{Nodeclient: c.Nodeclient, Selfnodeclient: c.Selfnodeclient, Selfnodeserver: c.Selfnodeserver, SignUsers: c.SignUsers}
	if len(c.JoinName)+len(c.Remove) > 0 {
		existing, err := api.GetCluster(ctx, c.Name)
		if err != nil {
			return err
		}
		names := existing.Admission.JoinNames
		if err := c.removeFrom(&names); err != nil {
			return err
		}
		change.JoinNames = new(extend(names, c.JoinName))
	}
	return show(a, describeCluster)(api.PutAdmission(ctx, c.Name, change))
}

type clusterDeleteCmd struct {
	clusterArg
	Confirm string `placeholder:"NAME" help:"The cluster's name again."`
}

func (clusterDeleteCmd) Help() string {
	return `This cannot be undone: the cluster's certificates can never again be renewed or revoked.

	caserver cluster delete staging --confirm staging`
}

func (c *clusterDeleteCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	if c.Confirm == "" {
		return fmt.Errorf("deleting cluster %q destroys its CA keys for good. If that is meant, add: --confirm %[1]s", c.Name)
	}
	return a.confirm(api.DeleteCluster(ctx, c.Name, openapi.DeleteClusterParams{Confirm: c.Confirm}), "Deleted cluster %s and destroyed its keys.", c.Name)
}
