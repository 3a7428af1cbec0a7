//go:build e2e

package release

import (
	"errors"
	"os/exec"
	"regexp"

	"caserver/test/e2e/harness"
)

// A state is what a site's users hold after fill.
type state struct {
	*site
	// tokens has a working token for each role.
	tokens                                  map[string]string
	spentToken, revokedToken, groupToken    string
	pendingRequest, pendingRequestOfNewNode string
}

// The requests that wait for approval. The same command later fetches the outcome.
const (
	signPending  = "sign kubelet-serving -c prod --node w1.example.com --key pending.key --out pending.crt"
	signApproved = "sign kubelet-serving -c prod --node w1.example.com --key approved.key --out approved.crt"
	signDenied   = "sign kubelet-serving -c prod --node w1.example.com --key denied.key --out denied.crt"
	signNewNode  = "sign node -c prod --node w9.example.com --san 192.0.2.29 --key w9.key --out w9.crt"
)

// signPatterns needs each pattern of profile postgres.
const signPatterns = "sign postgres -c data --cn pg.db.example.com --san pg.db.example.com,a.xn--bcher-kva.example," +
	"192.0.2.7,198.51.100.200,spiffe://example.com/db/pg"

// fill gives a site some of everything that the database can hold.
func fill(site *site) *state {
	s := &state{site: site}
	s.describe()
	s.createTokens()
	s.issue()
	s.request()
	// The rotation stops in phase active, where k1 still uses a certificate of the old generation.
	s.admin(`
		ca rotate queue -c data --manual --detach
		ca bundle queue -c data --out both.crt
		node report k1.example.com -c data --trusts both.crt --uses broker=k1-old.crt
		ca rotation advance queue -c data --from staged
		sign broker -c data --node k1.example.com --key k1-new.key --out k1-new.crt`)
	return s
}

// describe spells the profiles as users might, since the release may have stored them as they were typed.
func (s *state) describe() {
	s.admin(`
		cluster create prod --endpoint k8s.example.com:6443 --extra-name K8s.Corp.Example --service-cidr 10.32.0.0/16
		node create cp1.example.com -c prod --role control-plane,etcd --ip 192.0.2.10 --dns-name cp1.internal
		node create w1.example.com -c prod --role worker --ip 192.0.2.21,2001:db8::21
		node create w2.example.com -c prod --role worker --ip 192.0.2.22
		node create w3 -c prod --role worker
		profile update apiserver -c prod --ttl 30d
		profile update kubelet-serving -c prod --ttl 1d12h --approval manual
		profile update user -c prod --allow-org developers --allow-org Auditors
		cluster create data --kind generic --key-type ecdsa-p384
		ca create db -c data
		ca create queue -c data
		node create k1.example.com -c data --role kafka --ip 192.0.2.31
		profile create broker -c data --ca Queue --usage Server,CLIENT --role kafka
		cluster create staging --endpoint staging.example.com
		node create s1 -c staging --role worker
		sign kubelet -c staging --node s1 --key staging.key --out staging.crt
		cluster delete staging --confirm staging`)
	s.admin("profile create postgres -c data --ca DB --usage SERVER,Client --ttl 1d12h --max-ttl 240h " +
		"--allow-cn *.db.example.com --allow-dns *.DB.Example.com.,*.bücher.example " +
		"--allow-ip 192.0.2.7,198.51.100.77/24 --allow-uri spiffe://example.com/db/*")
}

func (s *state) createTokens() {
	s.tokens = map[string]string{
		"admin":       s.admin("token create admin --description deputy"),
		"operator":    s.admin("token create operator -c prod --ttl 30d"),
		"signer":      s.admin("token create signer -c prod --profile kubelet-serving"),
		"viewer":      s.admin("token create viewer"),
		"enroll":      s.admin("token create enroll -c prod --node w3"),
		"kube-signer": s.admin("token create kube-signer -c prod"),
	}
	s.groupToken = s.admin("token create enroll -c prod --node-role worker --join-name auto-* --join-range 192.0.2.0/24")
	s.spentToken = s.admin("token create enroll -c prod --node w1.example.com")
	s.as(s.spentToken, "sign node -c prod --key w1.key --out w1.crt")
	s.revokedToken = s.admin("token create viewer")
	s.admin("token revoke " + s.list("/v1/tokens", "id")[0])
}

// issue leaves certificates in each state. cp1 reports one that is no longer its newest.
func (s *state) issue() {
	s.admin(`
		sign apiserver -c prod --node cp1.example.com --key apiserver.key --out apiserver.crt
		sign etcd-peer -c prod --node cp1.example.com --key peer.key --out peer-used.crt
		ca bundle etcd -c prod --out etcd.crt
		sign etcd-peer -c prod --node cp1.example.com --key peer.key --out peer-newest.crt
		node report cp1.example.com -c prod --trusts etcd.crt --uses etcd-peer=peer-used.crt
		sign etcd-server -c prod --node cp1.example.com --key server.key --out server.crt
		revoke --file server.crt --reason superseded
		sign kubelet -c prod --node w2.example.com --key w2.key --out w2.crt
		node revoke w2.example.com -c prod --reason cessationOfOperation
		kubeconfig alice -c prod --group developers --out alice.conf
		sign postgres -c data --san leaked.db.example.com --key leaked.key --out leaked.crt
		revoke --key leaked.key --reason keyCompromise
		sign broker -c data --node k1.example.com --key k1-old.key --out k1-old.crt`)
	s.admin(signPatterns + " --key pg.key --out pg-superseded.crt")
	s.admin(signPatterns + " --key pg.key --out pg.crt")
}

func (s *state) request() {
	signer := s.tokens["signer"]
	s.admin("request approve -c prod " + s.queue(signer, signApproved))
	s.admin("request deny -c prod --reason unexpected " + s.queue(signer, signDenied))
	s.pendingRequest = s.queue(signer, signPending)
	s.pendingRequestOfNewNode = s.queue(s.groupToken, signNewNode)
}

// queue runs a line that must end in a wait for approval, and returns the request's ID.
func (s *site) queue(token, line string) string {
	s.t.Helper()
	_, err := harness.Try(s.command(token, line))
	var exit *exec.ExitError
	if !errors.As(err, &exit) || exit.ExitCode() != 3 {
		s.t.Fatalf("%s: want a pending request, got: %v", line, err)
	}
	return regexp.MustCompile(`request approve (\S+)`).FindStringSubmatch(err.Error())[1]
}
