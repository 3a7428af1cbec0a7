package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"sigs.k8s.io/yaml"

	"caserver/client"
	"caserver/internal/ca"
	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

type kubeconfigCmd struct {
	User string `arg:"" help:"The name by which RBAC and the audit log know the person."`
	inCluster
	Group  []string `sep:"none" placeholder:"GROUP" help:"A group of the person. The user profile must allow it."`
	TTL    string   `placeholder:"DURATION" help:"The lifetime, such as 8h. Default: the user profile's, which starts as 24h."`
	Server string   `placeholder:"URL" help:"Where kubectl dials the API server. Default: the cluster's endpoint, which a signer token cannot read."`
	outFlag
	Force bool `help:"Replace an --out file that holds something other than this user's earlier kubeconfig."`
}

func (kubeconfigCmd) Help() string {
	return `The key is made here and goes only into the kubeconfig. If the request needs approval, the command waits for it.

	caserver profile update user -c prod --allow-org developers
	caserver kubeconfig "$USER" -c prod --group developers --ttl 8h --out prod.conf`
}

func (c *kubeconfigCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	config := &kubeadm.Kubeconfig{Cluster: strings.ToLower(c.Cluster), User: c.User}
	if err := c.checkReplaceable(a, config); err != nil {
		return err
	}
	var issued *openapi.SignResult
	err := a.save(c.Out, privateMode, func() (_ []byte, err error) {
		if config.Server, err = c.server(ctx, api); err != nil {
			return nil, err
		}
		if config.CA, err = api.GetBundle(ctx, c.Cluster, kubeadm.KubernetesCA); err != nil {
			return nil, err
		}
		if issued, err = c.issue(ctx, a, api, config); err != nil {
			return nil, err
		}
		if a.wantsJSON() && c.Out == "" {
			text, err := config.Marshal()
			converted, _ := yaml.YAMLToJSON(text)
			return append(converted, '\n'), err
		}
		return config.Marshal()
	})
	return a.confirm(err, "The kubeconfig of %s expires %s.", c.User, moment(cmp.Or(issued, &openapi.SignResult{}).NotAfter))
}

// checkReplaceable keeps --out ~/.kube/config from erasing a person's other clusters.
func (c *kubeconfigCmd) checkReplaceable(a *app, config *kubeadm.Kubeconfig) error {
	info, err := os.Stat(c.Out)
	hasContent := err == nil && info.Mode().IsRegular() && info.Size() > 0
	if c.Force || !hasContent {
		return nil
	}
	data, _ := a.readInput(c.Out, maxInput)
	if old, err := kubeadm.ParseKubeconfig(data); err == nil && old.User == config.User && old.Cluster == config.Cluster {
		if alone, _ := old.Marshal(); bytes.Equal(alone, data) {
			return nil
		}
	}
	return fmt.Errorf("%s holds more than an earlier kubeconfig of %s, and that would be lost. Name another file, or add --force", c.Out, c.User)
}

func (c *kubeconfigCmd) server(ctx context.Context, api *client.Client) (string, error) {
	if c.Server != "" {
		if strings.HasPrefix(c.Server, "http://") {
			return "", errors.New("--server must be HTTPS, since the certificate is shown in the TLS handshake")
		}
		return "https://" + strings.TrimPrefix(c.Server, "https://"), nil
	}
	cluster, err := api.GetCluster(ctx, c.Cluster)
	if client.Code(err) == string(problem.Forbidden) {
		return "", fmt.Errorf("this credential may not read the endpoint of cluster %q; give it with --server", c.Cluster)
	} else if err != nil {
		return "", err
	}
	if cluster.Kind != openapi.ClusterKindKubernetes {
		return "", fmt.Errorf("cluster %q is not a Kubernetes cluster", c.Cluster)
	}
	return "https://" + cluster.Endpoint, nil
}

// issue fills in a new key and its certificate. It always waits for approval, since the key would not outlive the command.
func (c *kubeconfigCmd) issue(ctx context.Context, a *app, api *client.Client, config *kubeadm.Kubeconfig) (*openapi.SignResult, error) {
	key, err := pki.GenerateKey(pki.KeyTypeP256)
	if err != nil {
		return nil, err
	}
	csr, err := newRequest(key, c.User, c.Group, nil)
	if err != nil {
		return nil, err
	}
	result, err := signingFlags{c.inCluster, c.TTL, true}.sign(ctx, a, api, ca.UserProfile, openapi.SignRequest{CSR: string(csr)})
	if client.Code(err) == string(problem.SubjectNotAllowed) && len(c.Group) > 0 {
		return nil, fmt.Errorf("%w An admin allows a group with: caserver profile update user -c %s --allow-org GROUP", err, config.Cluster)
	} else if err != nil {
		return nil, err
	}
	config.Certificate = []byte(result.Certificate + result.Chain)
	config.Key, err = pki.EncodePrivateKey(key)
	return result, err
}
