package agent

import (
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"caserver/internal/pki"
	"caserver/openapi"
)

func (m *machine) tokenWorks() bool {
	a := m.open()
	c := must(a.dial(m.Trust, m.Token, nil))
	defer c.Close()
	_, err := c.GetIdentity(m.ctx)
	return err == nil
}

func TestTokenThatEnrolledGetsSuperAdminWithTheIdentity(t *testing.T) {
	t.Parallel()
	m := newWorld(t).register("cp1", openapi.ControlPlane)
	m.run()
	if !m.has("super-admin.conf") || !m.tokenWorks() {
		t.Error("the first run must write super-admin.conf, and leave its token to expire")
	}
}

func TestOnlyAnEnrolmentTokenIsRevokedAfterItGaveSuperAdmin(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane)
	for role, stays := range map[openapi.Role]bool{openapi.RoleEnroll: false, openapi.RoleAdmin: true} {
		check(t, os.Remove(m.path("super-admin.conf")))
		if m.newToken(); role != openapi.RoleEnroll {
			m.Token = must(m.admin.CreateToken(m.ctx, openapi.TokenSpec{Role: role})).Token
		}
		m.run()
		if !m.has("super-admin.conf") || m.tokenWorks() != stays {
			t.Errorf("%s: super-admin.conf is there: %t; the token works: %t", role, m.has("super-admin.conf"), m.tokenWorks())
		}
		// A token that is left in the environment does no harm.
		m.run()
	}
}

// onMessage is a log that calls a function for each record.
type onMessage func(string)

func (f onMessage) Write(line []byte) (int, error) { f(string(line)); return len(line), nil }

func TestFailureToRevokeTheTokenIsOnlyLogged(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane)
	check(t, os.Remove(m.path("super-admin.conf")))
	token := must(m.admin.CreateToken(m.ctx, openapi.TokenSpec{Role: openapi.RoleEnroll, Cluster: cluster, Node: m.Node}))
	logged := ""
	m.Token, m.Log = token.Token, slog.New(slog.NewTextHandler(onMessage(func(line string) {
		// The first line tells of the new certificate, just before the agent turns to the token.
		if logged == "" {
			must(m.admin.DeleteToken(m.ctx, token.ID, openapi.DeleteTokenParams{}))
		}
		logged += line
	}), nil))
	m.run()
	wantText(t, logged, "the token was not revoked")
}

func TestNodeComesBackWithNewKeysAfterItsKeyWasStolen(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane)
	// A run that is killed just after it has installed a key leaves that key waiting.
	m.write("caserver/node.next.key", m.read("caserver/node.key"))
	names := []string{"caserver/node.crt", "kubelet.conf", "admin.conf", "super-admin.conf", "pki/apiserver.crt"}
	before := m.leaves(names)
	m.revoke(m.leaf("super-admin.conf"))
	must(m.admin.Revoke(m.ctx, openapi.RevokeSelection{Key: pki.HashKey(before[0].PublicKey).String(), Reason: "keyCompromise"}))
	wantText(t, m.try(false), "must enrol")
	m.newToken()
	m.run()
	m.wantNewKeys(names, before)
	m.wantSound()
}

func TestEnrolmentAfterARefusalTakesNoKeyThatWasOnDisk(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("worker1", openapi.Worker)
	names := []string{"caserver/node.crt", "kubelet.conf"}
	before := m.leaves(names)
	check(t, AskForNewKeys(m.Dir, []string{identityProfile}, openapi.KeyTypeP256))
	waiting := nextKeyIn(m.Dir, identityProfile).load()

	other := m.machine(m.Node)
	other.newToken()
	other.run()
	wantText(t, m.try(false), "must enrol")
	m.newToken()
	m.run()
	m.wantNewKeys(names, before)
	if pki.SameKey(waiting.Public(), m.leaf("caserver/node.crt").PublicKey) {
		t.Error("the node enrolled with a key from before the refusal")
	}
	if left := must(filepath.Glob(m.path("caserver/*" + nextKeySuffix))); len(left) > 0 {
		t.Errorf("keys still wait: %v", left)
	}
}

func TestRefusalOfTheServiceAccountKeyStopsNothingElse(t *testing.T) {
	t.Parallel()
	m := newWorld(t).enrolled("cp1", openapi.ControlPlane, openapi.Etcd)
	must(m.admin.PutNodeAdmission(m.ctx, cluster, m.Node, openapi.NodeAdmission{Renewal: openapi.RenewalBlocked}))
	for _, name := range []string{"pki/sa.key", "pki/etcd/crl.der", "pki/front-proxy-ca.crt"} {
		check(t, os.Remove(m.path(name)))
	}
	a := m.open()
	wantText(t, m.step(a), "renewal_blocked")
	wantText(t, m.reported().Problems, "fetching sa.key")
	m.wantFiles(true, "pki/etcd/crl.der", "pki/front-proxy-ca.crt", "pki/sa.pub")
	must(m.admin.PutNodeAdmission(m.ctx, cluster, m.Node, openapi.NodeAdmission{Renewal: openapi.RenewalAuto}))
	m.ahead.Add(int64(maxRetryDelay))
	m.step(a)
	m.wantFiles(true, "pki/sa.key")
}
