package kubesigner

import (
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"caserver/client"
	"caserver/internal/pki"
)

// A connection holds the clients for both sides, made from the files as they were at one moment.
type connection struct {
	service    *client.Client
	kubernetes *kubernetes
	// clusterCAs are the CAs by which the kubeconfig knows the API server.
	clusterCAs []*x509.Certificate
	// digest changes with anything that the clients were made from.
	digest [sha256.Size]byte
}

// connect reads every file and dials nothing.
func connect(config Config) (*connection, error) {
	api, err := loadKubeconfig(config.Kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("--kubeconfig %s: %w", config.Kubeconfig, err)
	}
	c := &connection{}
	if c.clusterCAs, err = pki.ParseCertificates(api.CAData); err != nil {
		return nil, fmt.Errorf("--kubeconfig %s: its certificate-authority: %w", config.Kubeconfig, err)
	}
	// client-go's own reader takes only clean PEM.
	api.CAData = nil
	for _, ca := range c.clusterCAs {
		api.CAData = append(api.CAData, pki.EncodeCertificates(ca.Raw)...)
	}
	if c.kubernetes, err = newKubernetes(api); err != nil {
		return nil, fmt.Errorf("--kubeconfig %s: %w", config.Kubeconfig, err)
	}

	service := client.Config{URL: config.URL}
	if service.Token, err = loadToken(config); err != nil {
		return nil, err
	}
	var trust []byte
	if config.Trust != "" {
		if trust, err = os.ReadFile(config.Trust); err != nil {
			return nil, fmt.Errorf("--trust: %w", err)
		}
		if service.Trust, err = pki.ParsePool(trust); err != nil {
			return nil, fmt.Errorf("--trust %s: %w", config.Trust, err)
		}
	}
	if c.service, err = client.New(service); err != nil {
		return nil, fmt.Errorf("--url: %w", err)
	}
	c.digest = sha256.Sum256(fmt.Appendf(nil, "%q", []any{
		api.Host, api.ServerName, api.CAData, api.CertData, api.KeyData, api.BearerToken, service.Token, trust,
	}))
	return c, nil
}

func (c *connection) close() {
	c.service.Close()
	c.kubernetes.close()
}

// loadKubeconfig takes in the files that the kubeconfig names. Given paths, client-go would share one
// transport between old and new content, and look at the files only every five minutes.
func loadKubeconfig(path string) (*rest.Config, error) {
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: path}).Load()
	if err != nil {
		return nil, err
	}
	api, err := clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("it names no API server; use the kube-signer.conf that 'caserver agent --kube-signer' writes")
	} else if err != nil {
		return nil, err
	}
	if err := rest.LoadTLSFiles(api); err != nil {
		return nil, err
	}
	if len(api.CAData) == 0 {
		return nil, errors.New("it has no certificate-authority, by which kube-signer tells that it serves the right cluster; add the cluster's ca.crt")
	}
	api.CAFile, api.CertFile, api.KeyFile = "", "", ""
	return api, nil
}

func loadToken(config Config) (string, error) {
	const remedy = "give a token of role kube-signer with --token-file or CASERVER_TOKEN"
	token := config.Token
	if config.TokenFile != "" {
		data, err := os.ReadFile(config.TokenFile)
		if err != nil {
			return "", fmt.Errorf("--token-file: %w", err)
		}
		token = pki.Text(data)
	}
	switch words := strings.Fields(token); len(words) {
	case 0:
		return "", errors.New("the token is missing or empty; " + remedy)
	case 1:
		return words[0], nil
	}
	return "", errors.New("the token has other text around it; " + remedy + ", and nothing else")
}
