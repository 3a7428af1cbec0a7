//go:build e2e

package release

import (
	"fmt"
	"strings"
	"testing"

	"caserver/test/e2e/harness"
)

// The release recorded no parents, deleted a token that was revoked, and left a node what its roles had given it.
func TestAccessThatBeganUnderTheReleaseCanBeEnded(t *testing.T) {
	t.Parallel()
	released, current := programs(t)
	s := newSite(t, released, released)
	s.admin(`
		cluster create prod --endpoint k8s.example.com:6443
		node create cp1 -c prod --role control-plane,etcd
		node create w1 -c prod --role worker
		node create w2 -c prod --role worker
		sign kubelet -c prod --node w2 --key bystander.key --out bystander.crt
		sign admin -c prod --node cp1 --key admin.key --out admin.crt
		node update cp1 -c prod --remove control-plane`)
	leaked := s.admin("token create signer -c prod --profile kubelet")
	id := s.list("/v1/tokens", "id")[0]
	s.as(leaked, "sign kubelet -c prod --node w1 --key first.key --out first.crt")
	s.as("", "sign kubelet -c prod --client-cert first.crt --client-key first.key --key second.key --out second.crt")
	s.admin("token revoke " + id)
	s.stop()

	s.cli = current
	s.serve(current)
	harness.Eventually(t, "the lost role's certificate to be revoked", func() error {
		if shown := s.admin("certificate show --file admin.crt"); !strings.Contains(shown, "privilegeWithdrawn") {
			return fmt.Errorf("it is:\n%s", shown)
		}
		return nil
	})
	s.admin("token revoke " + id + " --compromised")
	s.checkCRL("prod/cas/kubernetes", "admin.crt", "first.crt", "second.crt")
	s.refuses("", "whoami --client-cert second.crt --client-key second.key", "revoked")
}
