// Package deployments holds the shipped files that the agent installs on a node and in its cluster.
package deployments

import _ "embed"

// AgentUnit and SignerUnit are the systemd units of the agent and of kube-signer.
var (
	//go:embed systemd/caserver-agent.service
	AgentUnit string
	//go:embed systemd/kube-signer.service
	SignerUnit string
)

// SignerRBAC is what kube-signer may do in its cluster, as YAML documents.
//
//go:embed kube-signer/rbac.yaml
var SignerRBAC string
