package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"caserver/internal/pki"
)

const restartAnnotation = "caserver/restarted-at"

func (p *pass) manifest(s *service) file {
	return file{path: p.path("manifests/" + s.program + ".yaml"), private: true}
}

// invoke restarts or reloads a service: by the user's command, else as a static pod, else through systemd.
func (p *pass) invoke(ctx context.Context, s *service, inPlace bool) error {
	// A restart that is cut short may leave the service stopped, so it outlasts a request to stop the agent.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), restartPatience)
	defer cancel()
	switch {
	case inPlace:
		return p.runCommand(ctx, s, "reload", s.Reload)
	case s.Restart != "":
		return p.runCommand(ctx, s, "restart", s.Restart)
	case p.manifest(s).exists():
		return touchManifest(p.manifest(s), time.Now())
	}
	if err := p.runCommand(ctx, s, "restart", "systemctl restart "+s.program); err != nil {
		return fmt.Errorf("%w. If it is neither a static pod nor the unit %s, set services.%s.restart in the config file", err, s.program, s.name)
	}
	return nil
}

// runCommand keeps the output in a file, because it may hold secrets that a report must not, and because
// a daemon that the command starts would keep a pipe open.
func (p *pass) runCommand(ctx context.Context, s *service, purpose, command string) error {
	output, err := os.OpenFile(p.home(s.name+"."+purpose+".log"), os.O_CREATE|os.O_WRONLY|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer output.Close()
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", command)
	cmd.Stdout, cmd.Stderr = output, output
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "CASERVER_TOKEN=") })
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("the %s command failed (%w); its output is in %s", purpose, err, output.Name())
	}
	return nil
}

// touchManifest changes an annotation, upon which the kubelet replaces the pod. Killing the process instead
// would earn it a crash back-off, and moving the file away would leave it stopped if the agent died.
func touchManifest(manifest file, now time.Time) error {
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(pki.Text(manifest.read())), &document); err != nil || len(document.Content) == 0 {
		return fmt.Errorf("%s is not YAML", manifest.path)
	}
	node := document.Content[0]
	for _, key := range []string{"metadata", "annotations", restartAnnotation} {
		if node = child(node, key); node == nil {
			return fmt.Errorf("%s is not a pod's manifest", manifest.path)
		}
	}
	*node = yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: now.UTC().Format(time.RFC3339Nano)}
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	encoder.CompactSeqIndent()
	if err := errors.Join(encoder.Encode(&document), encoder.Close()); err != nil {
		return err
	}
	return manifest.write(out.Bytes())
}

// child finds or adds a key of a mapping. It returns nil where the node is something else.
func child(node *yaml.Node, key string) *yaml.Node {
	if node.Tag == "!!null" {
		*node = yaml.Node{Kind: yaml.MappingNode}
	}
	if node.Kind != yaml.MappingNode {
		return nil
	}
	for i := 0; i < len(node.Content); i += 2 {
		if node.Content[i].Value == key {
			return node.Content[i+1]
		}
	}
	value := &yaml.Node{Kind: yaml.MappingNode}
	node.Content = append(node.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: key}, value)
	return value
}

// checkRestartable refuses a restart that the agent could not watch, or that the service would not survive.
func (p *pass) checkRestartable(s *service, hidden bool) error {
	if hidden && s.Restart == "" && s.Reload == "" {
		return fmt.Errorf("its port answers but no %s process names %s. Run the agent on the host, or set services.%s.restart in the config file", s.program, p.options.Dir, s.name)
	}
	if s.name != managerService {
		return nil
	}
	args := p.manifest(s).read()
	for _, process := range p.running(s.program) {
		if args == nil && s.Restart == "" {
			args = []byte(strings.Join(process.args, "\n"))
		}
	}
	for _, word := range strings.Fields(string(args)) {
		path, found := strings.CutPrefix(strings.Trim(word, `"',`), "--cluster-signing-key-file=")
		if !found || path == "" {
			continue
		}
		key, err := pki.ParsePrivateKey(file{path: path}.read())
		if cas := p.holding(managerService).authority.onDisk; err != nil || len(cas) != 1 || !pki.SameKey(key.Public(), cas[0].PublicKey) {
			return fmt.Errorf("it would not start, since it signs with %s. Remove its --cluster-signing flags, and let kube-signer sign", path)
		}
	}
	return nil
}
