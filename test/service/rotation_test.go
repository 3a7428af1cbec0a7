package service

import (
	"crypto/x509"
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"

	"caserver/internal/pki"
	"caserver/openapi"
)

func TestAReplacementTakesEachStepOnEvidence(t *testing.T) {
	c := onShared(t).generic()
	c.generations("db", "active TRUSTED_UNUSED")
	fleet := c.brokers("b1", "b2")
	b1, b2, old := fleet[0], fleet[1], c.bundle("db")[0]
	c.host("app", "")
	c.addNode("bystander", nil)

	c.rotate("db", openapi.RotationSpec{KeyType: openapi.KeyTypeP384})
	refused(c.StartRotation(ctx, c.name, "db", openapi.RotationSpec{}))(t, "conflict", "already rotating")
	c.generations("db", "active TRUSTED_IN_USE_ALL", "staged UNTRUSTED")
	equal(t, "first in the bundle", c.bundle("db")[0].Raw, old.Raw)
	equal(t, "series of the phase", len(c.scrape().series("rotation_phase_timestamp_seconds", "ca=db", "phase=staged")), 1)
	b1.catchUp()
	must(b2.GetAssignment(ctx, c.name, "b2"))(t)
	c.blockedBy("db", "b2")
	b2.catchUp()
	c.generations("db", "active TRUSTED_IN_USE_ALL", "staged TRUSTED_UNUSED")

	c.viaPeer().advance("db")
	refused(c.AdvanceRotation(ctx, c.name, "db", openapi.Advance{From: openapi.PhaseStaged, Force: true}))(t, "conflict", "active")
	fresh := c.bundle("db")[0]
	equal(t, "key type", pki.DescribeKey(fresh.PublicKey), "ecdsa-p384")
	c.generations("db", "retiring TRUSTED_IN_USE_ALL", "active TRUSTED_UNUSED")
	b1.catchUp()
	fleet = append(fleet, c.brokers("b3")...)
	c.checkPeers(fleet)
	c.generations("db", "retiring TRUSTED_IN_USE_ANY", "active TRUSTED_IN_USE_ANY")
	// A certificate that was issued is not yet one in use.
	b2.leaves["broker"] = b2.issue("broker", "")
	c.blockedBy("db", "b2", "app.db.example.com")
	b2.catchUp()
	c.blockedBy("db", "app.db.example.com")
	c.host("app", "")
	c.generations("db", "retiring PHASE_OUT", "active TRUSTED_IN_USE_ALL")

	c.advance("db")
	inOrder(t, "bundle", each(c.bundle("db"), fingerprint), fingerprint(fresh))
	refused(c.RollBackRotation(ctx, c.name, "db"))(t, "conflict", "destroyed")
	b1.catchUp()
	c.checkPeers(fleet)
	c.blockedBy("db", "b2", "b3")
	c.awaitPhase("db", openapi.PhaseDone, fleet...)
	c.generations("db", "retired UNTRUSTED", "active TRUSTED_IN_USE_ALL")
	equal(t, "series at the end", len(c.scrape().series("rotation_phase_timestamp_seconds")), 0)
}

func TestTheServiceRotatesAllOfAClustersCAsByItself(t *testing.T) {
	c := onShared(t).kubernetes()
	fleet := []*machine{c.boot("cp1"), c.boot("w1"), c.boot("w2")}
	oldKubelet := fleet[1].leaves["kubelet"]
	c.issue("user", "", "CN=auditor")
	c.issue("super-admin", "cp1")
	kubelet := c.showing(oldKubelet).viaPeer()
	kubelet.issue("kubelet-serving", "")

	cas := []string{"kubernetes", "etcd", "front-proxy", "node"}
	for _, ca := range cas {
		must(c.StartRotation(ctx, c.name, ca, openapi.RotationSpec{}))(t)
	}
	eventually(t, "all rotations are done", func() bool {
		done := true
		for _, m := range fleet {
			m.catchUp()
		}
		for _, ca := range cas {
			done = done && must(c.GetRotation(ctx, c.name, ca))(t).Phase == openapi.PhaseDone
		}
		return done
	})
	for _, l := range fleet[0].leaves {
		equal(t, "generation", c.record(l).Generation, 2)
	}
	equal(t, "forced steps", len(c.audit("rotation.force")), 0)
	equal(t, "the old kubelet certificate verifies", c.trusts(oldKubelet, c.bundle("kubernetes")...), false)
	refused(kubelet.ask("kubelet", ""))(t, "unauthenticated", "retired")
}

func TestARotationGoesOnAfterARestartAtEveryStep(t *testing.T) {
	c := onOwn(t).generic()
	b1 := c.brokers("b1")[0]
	must(c.StartRotation(ctx, c.name, "db", openapi.RotationSpec{}))(t)
	for _, phase := range []openapi.Phase{openapi.PhaseActive, openapi.PhaseRetired, openapi.PhaseDone} {
		c.Close()
		b1.Close()
		c.service.Restart()
		c.blockedBy("db", "b1")
		b1.catchUp()
		c.awaitPhase("db", phase)
	}
}

func TestCrossCertificatesKeepOldClientsWorkingUntilTheirCAExpires(t *testing.T) {
	c := onOwn(t).generic()
	c.addCA("brief", openapi.CASpec{TTL: "30d"})
	var roots []*x509.Certificate
	for range 2 {
		roots = append(roots, c.bundle("brief")[0])
		c.rotate("brief", openapi.RotationSpec{})
		c.advance("brief")
		c.advance("brief")
		c.awaitPhase("brief", openapi.PhaseDone)
	}
	roots = append(roots, c.bundle("brief")...)
	verifiers := func() (accepted []bool) {
		l := c.issue("brief", "", "CN=a.db.example.com")
		equal(t, "lifetime", l.NotAfter.Sub(l.NotBefore).Truncate(day), 90*day)
		equal(t, "certificates in a PEM reply", len(certificates(t, must(c.send("POST ~/sign/brief", csrFor(t, l.key, "CN=a.db.example.com")))(t).body)), 1+len(l.chain))
		for _, root := range roots {
			accepted = append(accepted, c.trusts(l, root))
		}
		for _, cross := range l.chain {
			equal(t, "an expired certificate is sent", cross.NotAfter.Before(c.service.Now()), false)
		}
		return accepted
	}
	equal(t, "accepted under each generation", verifiers(), []bool{true, true, true})
	c.service.Advance(31 * day)
	equal(t, "accepted once the first has expired", verifiers(), []bool{false, true, true})
}

func TestARenewalKeepsTheKeySubjectAndLeaves(t *testing.T) {
	c := onShared(t).kubernetes()
	fleet := []*machine{c.boot("cp1"), c.boot("w1"), c.boot("w2")}
	old, kubelet := c.bundle("kubernetes")[0], fleet[1].leaves["kubelet"]
	refused(c.StartRotation(ctx, c.name, "kubernetes", openapi.RotationSpec{Mode: openapi.RotationModeRenew, KeyType: openapi.KeyTypeP384}))(t, "invalid", "replace")
	must(c.StartRotation(ctx, c.name, "kubernetes", openapi.RotationSpec{Mode: openapi.RotationModeRenew, TTL: "7300d"}))(t)
	c.awaitPhase("kubernetes", openapi.PhaseDone, fleet...)

	renewed := c.bundle("kubernetes")[0]
	equal(t, "key and subject", [][]byte{renewed.RawSubjectPublicKeyInfo, renewed.RawSubject}, [][]byte{old.RawSubjectPublicKeyInfo, old.RawSubject})
	equal(t, "lasts longer", renewed.NotAfter.After(old.NotAfter), true)
	equal(t, "the old leaf verifies", c.trusts(kubelet, renewed), true)
	equal(t, "a new leaf verifies under the old certificate", c.trusts(c.showing(kubelet).issue("kubelet", ""), old), true)
}

func TestAStagedRotationCanBeAborted(t *testing.T) {
	c := onShared(t).generic()
	b1, old := c.brokers("b1")[0], c.bundle("db")
	refused(c.AbortRotation(ctx, c.name, "db"))(t, "conflict", "not rotating")
	c.rotate("db", openapi.RotationSpec{})
	b1.catchUp()
	refused(c.RollBackRotation(ctx, c.name, "db"))(t, "conflict", "Abort")
	equal(t, "phase", must(c.AbortRotation(ctx, c.name, "db"))(t).Phase, openapi.PhaseAborted)
	equal(t, "bundle", c.bundle("db"), old)

	// Trust in the dropped generation is no evidence for the next.
	equal(t, "the next generation", c.rotate("db", openapi.RotationSpec{}).To, 3)
	c.blockedBy("db", "b1")
}

func TestARollbackRetiresTheNewGenerationByTheSameSteps(t *testing.T) {
	c := onShared(t).generic()
	fleet, old := c.brokers("b1", "b2"), c.bundle("db")
	c.rotate("db", openapi.RotationSpec{})
	c.awaitPhase("db", openapi.PhaseStaged, fleet...)
	c.advance("db")
	fleet[0].catchUp()
	refused(c.AbortRotation(ctx, c.name, "db"))(t, "conflict", "Roll")

	must(c.RollBackRotation(ctx, c.name, "db"))(t)
	c.blockedBy("db", "b1")
	fleet[0].catchUp()
	c.checkPeers(fleet)
	c.advance("db")
	c.awaitPhase("db", openapi.PhaseDone, fleet...)
	equal(t, "bundle", c.bundle("db"), old)
	c.checkPeers(fleet)
}

func TestWhatANodeHeldForALostRoleBlocksNoRotation(t *testing.T) {
	c := onShared(t).kubernetes()
	c.issue("apiserver", "cp1")
	c.addNode("cp1", worker)
	c.rotate("kubernetes", openapi.RotationSpec{})
	c.awaitPhase("kubernetes", openapi.PhaseStaged, c.boot("cp1"), c.boot("w1"), c.boot("w2"))
	c.advance("kubernetes")
	for _, node := range []string{"cp1", "w1", "w2"} {
		c.boot(node)
	}
	c.advance("kubernetes")
}

func TestACertificateBlocksItsCAWhateverBecomesOfItsProfile(t *testing.T) {
	c := onShared(t).generic()
	c.addCA("cache", openapi.CASpec{})
	hosts := openapi.ProfileSpec{CA: "db", Usages: bothUsages, Allow: must(c.GetProfile(ctx, c.name, "db"))(t).Allow}
	for _, profile := range []string{"deleted", "for-nodes", "moved"} {
		c.setProfile(profile, hosts)
		c.issue(profile, "", "DNS="+profile+".db.example.com")
	}
	c.issue("cache", "", "DNS=bystander.db.example.com")
	succeed(t, c.DeleteProfile(ctx, c.name, "deleted"))
	c.setProfile("for-nodes", openapi.ProfileSpec{CA: "db", Usages: bothUsages, Roles: []string{"broker"}})
	hosts.CA = "cache"
	c.setProfile("moved", hosts)

	c.rotate("db", openapi.RotationSpec{})
	c.advance("db")
	c.blockedBy("db", "for-nodes.db.example.com", "deleted.db.example.com", "moved.db.example.com")
}

func TestANodeThatWasForcedPastComesBack(t *testing.T) {
	c := onShared(t).generic()
	fleet := c.brokers("alive", "off")
	for _, ca := range []string{"db", "node"} {
		c.rotate(ca, openapi.RotationSpec{})
		for range 2 {
			fleet[0].catchUp()
			c.force(ca)
		}
	}
	mentions(t, c.audit("rotation.force")[0].Detail, "off")
	c.awaitPhase("node", openapi.PhaseDone)
	c.awaitPhase("db", openapi.PhaseDone, fleet...)
	c.checkPeers(fleet)
	equal(t, "generation of its identity", c.record(fleet[1].leaves["node"]).Generation, 2)
}

func TestACompromisedCAIsReplacedWithoutWaitingOrVouching(t *testing.T) {
	c := onOwn(t).generic()
	fleet, old := c.brokers("alive", "off"), c.bundle("db")[0]
	c.host("app", "")
	c.service.Advance(time.Hour)
	refused(c.StartRotation(ctx, c.name, "db", openapi.RotationSpec{Compromised: true}))(t, "acknowledgement_required", "cross-certificate")
	for _, ca := range []string{"db", "node"} {
		mentions(t, fmt.Sprint(c.rotate(ca, openapi.RotationSpec{Compromised: true, Acknowledge: true}).Warnings), "stop working")
		fleet[0].catchUp()
		c.advance(ca)
		c.blockedBy(ca, "alive")
		refused(c.RollBackRotation(ctx, c.name, ca))(t, "conflict", "compromised")
		fleet[0].catchUp()
		c.advance(ca)
		c.awaitPhase(ca, openapi.PhaseDone, fleet[0])
	}
	equal(t, "a new leaf verifies under the old CA", c.trusts(fleet[0].leaves["broker"], old), false)
	refused(fleet[1].ask("broker", ""))(t, "unauthenticated", "retired")
}

func TestAnOutageOfTheServiceDoesNotPassForItsNodesSilence(t *testing.T) {
	c := onOwn(t).generic()
	fleet := c.brokers("alive", "off")
	c.rotate("db", openapi.RotationSpec{Compromised: true, Acknowledge: true})
	c.service.Stop()
	c.service.Advance(time.Hour)
	c.service.Restart()
	c.blockedBy("db", "alive", "off")
	fleet[0].catchUp()
	c.blockedBy("db", "off")
	c.service.Advance(5 * time.Minute)
	c.advance("db")
}

func TestAnExpiredCARefusesUntilItIsRotated(t *testing.T) {
	c := onOwn(t).generic()
	modes := []openapi.RotationMode{openapi.RotationModeRenew, openapi.RotationModeReplace}
	for _, mode := range modes {
		c.addCA(string(mode), openapi.CASpec{TTL: "1h"})
	}
	c.rotate("db", openapi.RotationSpec{TTL: "1h"})
	c.service.Advance(time.Hour)
	refused(c.AdvanceRotation(ctx, c.name, "db", openapi.Advance{}))(t, "ca_unusable", "Abort")
	refused(c.StartRotation(ctx, c.name, "replace", openapi.RotationSpec{}))(t, "acknowledgement_required", "expired")
	for _, mode := range modes {
		ca := string(mode)
		refused(c.ask(ca, "", "CN=a.db.example.com"))(t, "ca_unusable", "expired", "rotate")
		c.rotate(ca, openapi.RotationSpec{Mode: mode, Acknowledge: mode == openapi.RotationModeReplace})
		c.advance(ca)
		equal(t, "verifies", c.trusts(c.issue(ca, "", "CN=a.db.example.com"), c.bundle(ca)...), true)
		refused(c.RollBackRotation(ctx, c.name, ca))(t, "conflict", "expired")
	}
}

func TestServiceAccountKeysArePublishedThenSwitchedThenDroppedOnRequest(t *testing.T) {
	c := onShared(t).kubernetes()
	const ca = "service-account"
	cp1 := c.boot("cp1")
	published := func() []string {
		var set jose.JSONWebKeySet
		succeed(t, json.Unmarshal(must(c.GetJWKS(ctx, c.name))(t), &set))
		ids := c.keyIDs(string(must(c.GetServiceAccountPublicKeys(ctx, c.name))(t)))
		inOrder(t, "jwks.json", each(set.Keys, func(k jose.JSONWebKey) string { return k.KeyID }), ids...)
		signing := must(pki.ParsePrivateKey(must(cp1.GetServiceAccountKey(ctx, c.name))(t)))(t)
		equal(t, "sa.key", pki.HashKey(signing.Public()).KeyID(), ids[0])
		return ids
	}
	old := published()[0]
	must(c.StartRotation(ctx, c.name, ca, openapi.RotationSpec{KeyType: openapi.KeyTypeP256}))(t)
	fresh := published()[1]
	present := openapi.CASpec{Key: string(must(c.GetServiceAccountKey(ctx, c.name))(t))}
	equal(t, "generations after a PUT of the present key", len(must(c.PutCA(ctx, c.name, ca, present))(t).Generations), 2)
	inOrder(t, "staged", published(), old, fresh)
	c.blockedBy(ca, "cp1")
	cp1.catchUp()
	c.awaitPhase(ca, openapi.PhaseActive)
	c.blockedBy(ca, "cp1")
	cp1.catchUp()

	// A whole rotation of another CA gives the service several chances to take this step too.
	c.addCA("db", openapi.CASpec{})
	must(c.StartRotation(ctx, c.name, "db", openapi.RotationSpec{}))(t)
	c.awaitPhase("db", openapi.PhaseDone)
	inOrder(t, "switched", published(), fresh, old)
	c.advance(ca)
	inOrder(t, "dropped", published(), fresh)
	c.awaitPhase(ca, openapi.PhaseDone, cp1)
}

func TestTheServicesOwnCARotatesWithoutLockingAnyoneOut(t *testing.T) {
	c := onOwn(t).generic()
	b1, system := c.brokers("b1")[0], c.named("system")
	old := system.bundle("serving")[0]
	equal(t, "manual", must(system.StartRotation(ctx, "system", "serving", openapi.RotationSpec{}))(t).Manual, true)
	system.blockedBy("serving", c.name+"/b1")
	b1.catchUp()
	system.advance("serving")
	eventually(t, "the service has a new certificate", func() bool { return must(system.GetRotation(ctx, "system", "serving"))(t).Blocked == 0 })
	system.advance("serving")
	system.awaitPhase("serving", openapi.PhaseDone, b1)

	// This client still trusts only the old root, and so does a node with a hash from before.
	c.Close()
	equal(t, "the root by its hash", certificates(t, must(c.GetTrust(ctx, openapi.GetTrustParams{SHA256: fingerprint(old)}))(t))[0], old)
	equal(t, "trust.pem", certificates(t, must(c.GetTrust(ctx, openapi.GetTrustParams{}))(t)), b1.roots["serving"])
	equal(t, "a new token's hash", c.enrolment("b1").TrustSHA256, fingerprint(b1.roots["serving"][0]))
}

func TestTheServiceRenewsItsOwnCertificateAndCAAfterALongSleep(t *testing.T) {
	c := onOwn(t)
	c.service.Advance(365 * day)
	c.Close()
	must(c.GetReadiness(ctx))(t)

	c.service.Advance(3650 * day)
	eventually(t, "trust.pem verifies the service", func() bool {
		_, err := c.admin().GetReadiness(ctx)
		return err == nil
	})
}
