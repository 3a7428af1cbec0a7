package cli

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"

	"caserver/client"
	"caserver/internal/kubeadm"
)

type clusterKubeadmConfigCmd struct {
	clusterArg
	Node              string   `placeholder:"NAME" env:"CASERVER_NODE" help:"The node that it is for. Default: that of the credential."`
	KubernetesVersion string   `placeholder:"VERSION" help:"Such as v1.34.3. Default: that of this machine's kubeadm; without one, kubeadm looks up the latest."`
	PodCIDR           []string `name:"pod-cidr" placeholder:"RANGE" help:"A range of pod addresses, where the network plugin wants one."`
	APIPort           uint16   `placeholder:"PORT" default:"6443" env:"CASERVER_API_PORT" help:"The port of each node's own API server, as given to its agent. Default: ${default}."`
	outFlag
}

func (clusterKubeadmConfigCmd) Help() string {
	return `A control-plane node's config serves for kubeadm init on the first node, and for kubeadm join on the others. On a node that has enrolled, the command needs no token.

	caserver cluster kubeadm-config prod --node cp1 --pod-cidr 10.244.0.0/16 --out kubeadm.yaml`
}

func (c *clusterKubeadmConfigCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	for _, text := range c.PodCIDR {
		if _, err := netip.ParsePrefix(text); err != nil {
			return fmt.Errorf("--pod-cidr: %.80q is not a range such as 10.244.0.0/16", text)
		}
	}
	if c.Node == "" {
		who, err := api.GetIdentity(ctx)
		if err != nil {
			return err
		}
		if c.Node = who.Node; c.Node == "" {
			return errors.New("each node has a config of its own; say which with --node")
		}
	}
	if c.KubernetesVersion == "" {
		installed, _ := exec.CommandContext(ctx, "kubeadm", "version", "-o", "short").Output()
		c.KubernetesVersion = strings.TrimSpace(string(installed))
	}
	return a.save(c.Out, publicMode, func() ([]byte, error) {
		cluster, err := api.GetCluster(ctx, c.Name)
		if err != nil {
			return nil, err
		}
		node, err := api.GetAssignment(ctx, c.Name, c.Node)
		if err != nil {
			return nil, err
		}
		return kubeadm.Config(cluster, node, kubeadm.ConfigOptions{KubernetesVersion: c.KubernetesVersion, PodSubnets: c.PodCIDR, APIPort: int(c.APIPort)})
	})
}
