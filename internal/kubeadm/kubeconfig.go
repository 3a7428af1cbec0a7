package kubeadm

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"

	"sigs.k8s.io/yaml"

	"caserver/internal/pki"
)

// A Kubeconfig is the current context of a kubeconfig file: one cluster and one user.
type Kubeconfig struct {
	Cluster string
	Server  string
	// ServerName is the name that is verified in place of the server's host.
	ServerName string
	User       string
	// CA, Certificate and Key are PEM that is embedded in the file.
	CA, Certificate, Key []byte
	// CAFile, CertificateFile and KeyFile are paths that it names instead, as for a kubelet that rotates its certificate.
	CAFile, CertificateFile, KeyFile string
}

type kubeconfigFile struct {
	APIVersion     string         `json:"apiVersion"`
	Kind           string         `json:"kind"`
	Clusters       []namedCluster `json:"clusters"`
	Users          []namedUser    `json:"users"`
	Contexts       []namedContext `json:"contexts"`
	CurrentContext string         `json:"current-context"`
}

type namedCluster struct {
	Name    string `json:"name"`
	Cluster struct {
		Server     string `json:"server"`
		ServerName string `json:"tls-server-name,omitempty"`
		CA         []byte `json:"certificate-authority-data,omitempty"`
		CAFile     string `json:"certificate-authority,omitempty"`
	} `json:"cluster"`
}

type namedUser struct {
	Name string `json:"name"`
	User struct {
		Certificate     []byte `json:"client-certificate-data,omitempty"`
		CertificateFile string `json:"client-certificate,omitempty"`
		Key             []byte `json:"client-key-data,omitempty"`
		KeyFile         string `json:"client-key,omitempty"`
	} `json:"user"`
}

type namedContext struct {
	Name    string `json:"name"`
	Context struct {
		Cluster string `json:"cluster"`
		User    string `json:"user"`
	} `json:"context"`
}

// ParseKubeconfig reads the current context, or the only one. Its errors never quote the file, which holds a key.
func ParseKubeconfig(data []byte) (*Kubeconfig, error) {
	var file kubeconfigFile
	if err := yaml.Unmarshal([]byte(pki.Text(data)), &file); err != nil {
		return nil, errors.New("it is not a kubeconfig: its YAML or the base64 in it is damaged" + nearLine(err))
	}
	var config *Kubeconfig
	for _, c := range file.Contexts {
		if c.Name == file.CurrentContext || len(file.Contexts) == 1 {
			config = &Kubeconfig{Cluster: c.Context.Cluster, User: c.Context.User}
		}
	}
	if config == nil {
		return nil, errors.New("it has no current context; choose one with: kubectl config use-context")
	}
	for _, c := range file.Clusters {
		if c.Name == config.Cluster {
			config.Server, config.ServerName = c.Cluster.Server, c.Cluster.ServerName
			config.CA, config.CAFile = c.Cluster.CA, c.Cluster.CAFile
		}
	}
	if config.Server == "" {
		return nil, fmt.Errorf("it gives no server for cluster %.64q", config.Cluster)
	}
	for _, u := range file.Users {
		if u.Name == config.User {
			config.Certificate, config.CertificateFile = u.User.Certificate, u.User.CertificateFile
			config.Key, config.KeyFile = u.User.Key, u.User.KeyFile
		}
	}
	return config, nil
}

var lineNumber = regexp.MustCompile(`yaml: (line \d+):`)

// nearLine takes only the position from a YAML error, whose text may quote the file.
func nearLine(err error) string {
	if match := lineNumber.FindStringSubmatch(err.Error()); match != nil {
		return " near " + match[1]
	}
	return ""
}

// Marshal writes a file with this one context. Embedded data replaces a path, since client-go refuses both.
func (k *Kubeconfig) Marshal() ([]byte, error) {
	cluster := namedCluster{Name: cmp.Or(k.Cluster, "kubernetes")}
	cluster.Cluster.Server, cluster.Cluster.ServerName = k.Server, k.ServerName
	cluster.Cluster.CA, cluster.Cluster.CAFile = k.CA, unlessEmbedded(k.CA, k.CAFile)

	user := namedUser{Name: k.User}
	user.User.Certificate, user.User.CertificateFile = k.Certificate, unlessEmbedded(k.Certificate, k.CertificateFile)
	user.User.Key, user.User.KeyFile = k.Key, unlessEmbedded(k.Key, k.KeyFile)

	context := namedContext{Name: user.Name + "@" + cluster.Name}
	context.Context.Cluster, context.Context.User = cluster.Name, user.Name

	return yaml.Marshal(kubeconfigFile{
		APIVersion:     "v1",
		Kind:           "Config",
		Clusters:       []namedCluster{cluster},
		Users:          []namedUser{user},
		Contexts:       []namedContext{context},
		CurrentContext: context.Name,
	})
}

func unlessEmbedded(data []byte, path string) string {
	if len(data) > 0 {
		return ""
	}
	return path
}
