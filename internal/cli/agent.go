package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"time"

	"caserver/internal/agent"
	"caserver/internal/duration"
	"caserver/internal/pki"
	"caserver/openapi"
)

type agentCmd struct {
	Run     agentRunCmd     `cmd:"" default:"withargs" help:"Keep a node's certificates, and restart what needs it. The word run can be left out."`
	Install agentInstallCmd `cmd:"" help:"Enrol this node, and leave the agent running under systemd."`
}

// agentFlags say which node the agent keeps, and how.
type agentFlags struct {
	Cluster string `short:"c" placeholder:"NAME" env:"CASERVER_CLUSTER" help:"The cluster. Default: the token's, or that of the last run."`
	Node    string `placeholder:"NAME" env:"CASERVER_NODE" help:"This node. Default: the token's, that of the last run, or the host name."`
	Dir     string `placeholder:"DIR" env:"CASERVER_DIR" default:"/etc/kubernetes" help:"Where the files go. The agent's own are in DIR/caserver. Default: ${default}."`
	Layout  string `enum:"kubeadm,none" default:"kubeadm" env:"CASERVER_LAYOUT" help:"Write kubeadm's files for the node's roles, or none but those of --config."`
	Config  string `placeholder:"FILE" env:"CASERVER_AGENT_CONFIG" help:"Further certificates, and commands that restart services."`

	Timeout string `placeholder:"DURATION" default:"15m" help:"With --once or install, how long to wait for approvals, leases and health. Default: ${default}."`

	TrustSHA256 string   `name:"trust-sha256" placeholder:"HASH" env:"CASERVER_TRUST_SHA256" help:"First trust in the service, from the token's trust_sha256, in place of --trust."`
	DNSName     []string `placeholder:"NAME" env:"CASERVER_DNS_NAMES" help:"With a group token, the new node's further names."`
	IP          []string `placeholder:"IP" env:"CASERVER_IPS" help:"With a group token, the new node's addresses."`

	APIPort uint16          `placeholder:"PORT" env:"CASERVER_API_PORT" help:"The port of this node's API server, for the kubeconfigs. Default: that of the last run, or 6443."`
	KeyType openapi.KeyType `enum:"ecdsa-p256,ecdsa-p384,rsa-2048,rsa-3072,rsa-4096" default:"ecdsa-p256" env:"CASERVER_KEY_TYPE" help:"The type of new keys: ${enum}."`
}

type agentRunCmd struct {
	agentFlags
	Once       bool     `help:"Bring the files up to date and exit."`
	Reload     bool     `help:"With --once, also restart what needs it. A running agent always does."`
	KubeSigner bool     `env:"CASERVER_KUBE_SIGNER" help:"On a control-plane node, also keep kube-signer's kubeconfig, token and RBAC objects."`
	NewKey     []string `placeholder:"PROFILE" help:"Replace the keys of these profiles, or of all. If an agent is running, it does so at its next poll."`
}

func (agentRunCmd) Help() string {
	return `The first run enrols with a token; later runs need only --dir, and --layout and --config where those were given. caserver agent install does the first run, and leaves the agent running under systemd.

	CASERVER_TOKEN=... caserver agent --url https://ca.example.com:8443 --trust trust.pem --once
	caserver agent
	caserver agent --dir /var/lib/kafka-pki --layout none --config /etc/caserver/agent.yaml
	caserver agent --once --reload --new-key etcd-peer`
}

func (c *agentRunCmd) Run(ctx context.Context, a *app) error {
	node, timeout, err := c.open(a, c.KubeSigner)
	if err != nil {
		return err
	}
	defer node.Close()
	if len(c.NewKey) > 0 {
		if err := agent.AskForNewKeys(c.Dir, c.NewKey, c.KeyType); err != nil {
			return err
		}
	}
	if c.Once {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		return node.Once(ctx, c.Reload)
	}
	if err = node.Run(ctx); errors.Is(err, agent.ErrRunning) && len(c.NewKey) > 0 {
		a.note("The running agent will install the new keys.")
		return nil
	}
	return err
}

type agentInstallCmd struct {
	agentFlags
	NoSignerUnit bool `help:"On a control-plane node, keep kube-signer's credentials and leave out its unit, as for a static pod."`
}

func (agentInstallCmd) Help() string {
	return `It writes the node's files, /etc/caserver/node.env and the units, and starts those: kube-signer's too on a control-plane node. It needs root, and a token only the first time. caserver token create enroll prints the whole command.

	CASERVER_TOKEN=... caserver agent install --url https://ca.example.com:8443 --trust-sha256 HASH`
}

func (c *agentInstallCmd) Run(ctx context.Context, a *app) error {
	node, timeout, err := c.open(a, true)
	if err != nil {
		return err
	}
	defer node.Close()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return node.Install(ctx, agent.Installation{ConfigFile: c.Config, SignerUnit: !c.NoSignerUnit})
}

func (c *agentFlags) open(a *app, kubeSigner bool) (*agent.Agent, time.Duration, error) {
	timeout, err := duration.Parse(c.Timeout)
	if err != nil {
		return nil, 0, fmt.Errorf("--timeout: %w", err)
	}
	options, err := c.options(a)
	if err != nil {
		return nil, 0, err
	}
	options.KubeSigner = kubeSigner
	node, err := agent.Open(options)
	return node, timeout, err
}

func (c *agentFlags) options(a *app) (options agent.Options, err error) {
	if dir := filepath.Clean(c.Dir); filepath.Base(dir) == "caserver" && agent.HasRun(filepath.Dir(dir)) {
		return options, fmt.Errorf("%s holds the node's identity, and the agent takes the folder above that: --dir %s", dir, filepath.Dir(dir))
	}
	options = agent.Options{
		Dir: c.Dir, URL: a.URL, Token: strings.TrimSpace(a.Token), TrustSHA256: c.TrustSHA256,
		Cluster: c.Cluster, Node: c.Node, DNSNames: make([]string, len(c.DNSName)),
		Layout: c.Layout, APIPort: int(c.APIPort), KeyType: c.KeyType,
		Version: version, Log: slog.New(slog.NewTextHandler(a.stderr, nil)),
	}
	for i, name := range c.DNSName {
		if options.DNSNames[i], err = pki.ParseDNSName(name); err != nil {
			return options, fmt.Errorf("--dns-name: %w", err)
		}
	}
	for _, text := range c.IP {
		ip, err := pki.ParseIP(text)
		if err != nil {
			return options, fmt.Errorf("--ip: %w", err)
		}
		options.IPs = append(options.IPs, ip)
	}
	if _, ok := pki.ParseDigest(c.TrustSHA256); !ok && c.TrustSHA256 != "" {
		return options, errors.New("--trust-sha256 must be the 64 hex digits of the token's trust_sha256")
	}
	if c.Config != "" {
		if options.Config, err = agent.LoadConfig(c.Config); err != nil {
			return options, err
		}
	}
	trust := a.Trust
	// On the service's own machine a first run needs only its token. The agent never takes the admin's.
	if url, err := a.readLocal("url"); err == nil && a.URL == "" && !agent.HasRun(c.Dir) {
		options.URL = url
		if _, err := a.readLocal("trust.pem"); err == nil && trust == "" {
			trust = filepath.Join(a.dataDir(), "trust.pem")
		}
	}
	if trust == "" {
		return options, nil
	}
	options.Trust, err = parseInput(a, trust, func(data []byte) ([]byte, error) {
		_, err := pki.ParseCertificates(data)
		return data, err
	})
	if err != nil {
		return options, fmt.Errorf("--trust: %w", err)
	}
	return options, nil
}
