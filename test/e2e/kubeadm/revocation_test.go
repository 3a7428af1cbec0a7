//go:build e2e

package kubeadm_test

import (
	"fmt"
	"strings"
	"time"

	"caserver/test/e2e/harness"
)

// revokeEtcdClient steals cp1's key for etcd and revokes it. Every member must refuse the copy within the limit, and
// accept the key that cp1 replaces it with, while nothing restarts.
func (c *cluster) revokeEtcdClient(limit time.Duration, members ...string) {
	cp1 := c.nodes["cp1"]
	stolen := c.keptCredentials()
	ask := func(dir, member string) string {
		return fmt.Sprintf("curl -fsS --cacert /etc/kubernetes/pki/etcd/ca.crt --cert %s/apiserver-etcd-client.crt --key %[1]s/apiserver-etcd-client.key https://%s:2379/version", dir, addresses[member])
	}
	for _, member := range members {
		cp1.Run(ask(stolen, member))
	}
	c.admin.Write("/root/stolen.crt", cp1.Run("cat "+stolen+"/apiserver-etcd-client.crt"))

	began := time.Now()
	c.admin.Run("caserver revoke --file /root/stolen.crt --reason keyCompromise")
	harness.Within(c.t, limit, "every member to refuse the stolen key", func() error {
		for _, member := range members {
			if _, err := cp1.Try(ask(stolen, member)); err == nil {
				return fmt.Errorf("%s accepts it", member)
			}
		}
		return nil
	})
	c.t.Logf("every member refuses the stolen key after %s", time.Since(began).Round(100*time.Millisecond))
	for _, member := range members {
		cp1.Await(ask("/etc/kubernetes/pki", member))
	}
	for _, h := range c.nodes {
		if strings.Contains(h.Journal(began, "-u caserver-agent"), "msg=restarting") {
			c.t.Errorf("%s restarted a program", h.Name)
		}
	}
}

// revokeUnnoticed is revokeEtcdClient on a quiet machine, where no request of the user may fail.
func (u *user) revokeUnnoticed(members ...string) {
	if seen := u.during(func() { u.revokeEtcdClient(5*time.Second, members...) }); len(seen.faults) > 0 {
		u.t.Errorf("the user noticed:\n%v", seen.faults)
	}
}
