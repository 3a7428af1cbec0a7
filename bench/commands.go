package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/server"
	"caserver/openapi"
)

// A shell runs caserver's commands as the administrator, in a folder of its own.
type shell struct {
	*tour
	dir string
	// variables replace words in capitals, so that a command keeps its name from one tour to the next.
	variables map[string]string
}

func (s *shell) command(line string, env ...string) (out string, err error) {
	args := strings.Fields(line)
	for i, arg := range args {
		if value, ok := s.variables[arg]; ok {
			args[i] = value
		}
	}
	cmd := exec.CommandContext(s.lab.ctx, s.lab.binary, args...)
	cmd.Dir = s.dir
	cmd.Env = append([]string{"HOME=" + s.dir, "CASERVER_URL=" + s.url(), "CASERVER_TRUST=" + s.path(server.TrustFile), "CASERVER_TOKEN=" + s.token}, env...)
	err = attempt(func() { out = output(cmd) })
	// That is how expiry says that something is due, as in every seeded database.
	if args[0] == "expiry" && cmd.ProcessState.ExitCode() == 1 {
		err = nil
	}
	return out, err
}

// run times each line, and returns the output of the last.
func (s *shell) run(script string) (out string) {
	for line := range strings.Lines(strings.TrimSpace(script)) {
		line = strings.TrimSpace(line)
		out = timed[string](s.tour, "`caserver "+line+"`")(s.command(line))
	}
	return out
}

// enrol returns the agent's command line, and the setting that holds its token.
func (s *shell) enrol(cluster, node, dir string) (line, token string) {
	must(s.PutNode(s.lab.ctx, cluster, node, openapi.NodeSpec{Roles: []string{openapi.ControlPlane, openapi.Etcd}, IPs: []string{"192.0.2.10"}}))
	return "agent --once --layout kubeadm --cluster " + cluster + " --node " + node + " --dir " + dir,
		"CASERVER_TOKEN=" + s.newToken(openapi.TokenSpec{Role: openapi.RoleEnroll, Cluster: cluster, Node: node})
}

func (t *tour) walkCommands() {
	s := &shell{tour: t, dir: t.lab.folder(), variables: map[string]string{"NAME": "cli-" + t.id, "HOST": t.id + "." + customDomain}}
	s.run(`
		version
		whoami
		service status
		service trust
		service metrics
		service openapi
		cluster list
		cluster show prod
		cluster update prod --extra-name k8s.corp.example
		cluster admission prod --nodeclient auto
		certificate list
		expiry
		audit`)
	s.walkNode()
	s.walkSigning()
	s.walkCAs()
	s.walkAdoption()
}

func (s *shell) walkNode() {
	s.run("node create NAME -c prod --role worker")
	agent, token := s.enrol(mainCluster, s.variables["NAME"], "tree")
	s.time(treeStep)(s.command(agent, token))
	s.time("agent: a pass with nothing to do")(s.command(agent, "CASERVER_TOKEN="))
	s.time("agent: a pass that renews one certificate")(s.command(agent+" --new-key etcd-peer", "CASERVER_TOKEN="))
	csr, key := newCSR("")
	writeFile(s.dir, "requests/pki/apiserver.csr", csr)
	writeFile(s.dir, "requests/pki/apiserver.key", must(pki.EncodePrivateKey(key)))
	s.run(`
		check tree
		sign-folder requests -c prod --node NAME
		node list -c prod
		node show NAME -c prod
		node update NAME -c prod --ip 192.0.2.11
		node admission NAME -c prod --renewal manual
		node assignment NAME -c prod
		node report NAME -c prod --trusts tree/pki/ca.crt
		node lease NAME -c prod --service etcd --release
		node revoke NAME -c prod
		node readmit NAME -c prod
		node delete NAME -c prod --confirm NAME`)
}

func (s *shell) walkSigning() {
	token := decode[openapi.Token]([]byte(s.run("token create kube-signer -c prod --ttl 1h -o json")))
	s.time("`caserver token renew`")(s.command("token renew", "CASERVER_TOKEN="+token.Token))
	requests := s.queueRequests("held-" + s.id)
	s.variables["TOKEN"], s.variables["FIRST"], s.variables["SECOND"] = token.ID, requests[0], requests[1]
	s.run(`
		token list
		token revoke TOKEN
		request list -c prod
		request show FIRST -c prod
		request approve FIRST -c prod
		request deny SECOND -c prod --reason unknown
		profile create NAME -c prod --ca services --usage server --allow-dns HOST
		profile list -c prod
		profile show NAME -c prod
		profile update NAME -c prod --ttl 30d
		sign NAME -c prod --key host.key --san HOST --out host.crt
		certificate show --file host.crt
		revoke --file host.crt
		profile delete NAME -c prod
		kubeconfig NAME -c prod`)
	check(s.DeleteProfile(s.lab.ctx, mainCluster, "held-"+s.id))
}

func (s *shell) walkCAs() {
	own := newAuthority("own", openapi.KeyTypeP256)
	writeFile(s.dir, "own.crt", own.certificatePEM())
	writeFile(s.dir, "own.key", own.keyPEM())
	csr := s.run(`
		cluster create NAME --kind generic
		ca import own -c NAME --certificate own.crt --key own.key
		ca create outside -c NAME --external
		ca csr outside -c NAME`)
	writeFile(s.dir, "outside.crt", []byte(signCA(csr)))
	s.run(`
		ca complete outside outside.crt -c NAME
		cluster delete NAME --confirm NAME
		ca list -c prod
		ca show kubernetes -c prod
		ca bundle kubernetes -c prod
		ca certificate kubernetes -c prod
		ca crl services -c prod --der --out crl.der
		service-account key -c prod
		service-account public-keys -c prod
		service-account rotate -c prod --manual --detach
		ca rotation abort service-account -c prod
		cluster rotate prod --dry-run
		ca rotate kubernetes -c prod --manual --detach
		ca rotation status kubernetes -c prod
		ca rotation advance kubernetes -c prod --from staged --force
		ca rotation rollback kubernetes -c prod`)
	s.finishRotation(ca.KubernetesCA)
}

// walkAdoption gets a tree with its CAs' keys from an agent, in a cluster that was made from those keys.
func (s *shell) walkAdoption() {
	name, adoption := s.variables["NAME"], newImport()
	remove := func() { check(s.DeleteCluster(s.lab.ctx, name, openapi.DeleteClusterParams{Confirm: name})) }
	must(s.ImportCluster(s.lab.ctx, name, adoption))
	must(s.command(s.enrol(name, "cp1", "stock")))
	remove()
	check(os.RemoveAll(filepath.Join(s.dir, "stock/caserver")))
	for ca, file := range map[string]string{ca.KubernetesCA: "ca.key", ca.EtcdCA: "etcd/ca.key", ca.FrontProxyCA: "front-proxy-ca.key"} {
		writeFile(s.dir, "stock/pki/"+file, []byte(adoption.CAs[ca].Key))
	}
	s.run(`
		cluster import NAME stock
		cluster import-nodes NAME --confirm`)
	remove()
}
