package service

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

func (c *cluster) crl(ca string) *x509.RevocationList {
	c.t.Helper()
	return must(x509.ParseRevocationList(must(c.GetCRL(ctx, c.name, ca))(c.t)))(c.t)
}

func listed(crl *x509.RevocationList) []string {
	return each(crl.RevokedCertificateEntries, func(e x509.RevocationListEntry) string { return pki.SerialOf(e.SerialNumber).String() })
}

func TestEveryWayToRevokeIsIdempotent(t *testing.T) {
	c := onShared(t).generic()
	bystander := c.host("bystander", "")
	var all []string
	for i, selection := range []func(*leaf) openapi.RevokeSelection{
		func(l *leaf) openapi.RevokeSelection { return openapi.RevokeSelection{Certificate: l.pem()} },
		func(l *leaf) openapi.RevokeSelection {
			return openapi.RevokeSelection{Cluster: c.name, Holder: strings.ToUpper(l.DNSNames[0]), Profile: "db"}
		},
		func(l *leaf) openapi.RevokeSelection { return openapi.RevokeSelection{Key: c.record(l).KeySHA256} },
		func(l *leaf) openapi.RevokeSelection { return openapi.RevokeSelection{Key: l.pem()} },
		func(l *leaf) openapi.RevokeSelection { return openapi.RevokeSelection{Key: csrFor(t, l.key)} },
		func(l *leaf) openapi.RevokeSelection {
			return openapi.RevokeSelection{Key: string(pki.Encode("PUBLIC KEY", l.RawSubjectPublicKeyInfo))}
		},
	} {
		l := c.host(fmt.Sprint("h", i), "")
		inOrder(t, "revoked", must(c.Revoke(ctx, selection(l)))(t).Revoked, l.serial)
		when, again := c.record(l).RevokedAt, must(c.viaPeer().Revoke(ctx, selection(l)))(t)
		equal(t, "revoked anew and already", [2]int{len(again.Revoked), again.AlreadyRevoked}, [2]int{0, 1})
		equal(t, "time of revocation", c.record(l).RevokedAt, when)
		all = append(all, l.serial)
	}
	sameSet(t, "listed", listed(c.crl("db")), all...)
	equal(t, "events", len(c.audit("certificate.revoke")), len(all))
	equal(t, "the bystander", c.record(bystander).State, openapi.CertificateStateCurrent)
}

func TestRevokingWhatWasNeverIssuedFails(t *testing.T) {
	c := onShared(t).generic()
	l := c.host("a", "")
	for _, serial := range []string{"nonsense", "0", pki.NewSerial().String()} {
		refused(c.RevokeCertificate(ctx, serial, openapi.RevokeRequest{}))(t, "not_found")
	}
	lookalike := outsider(t, &x509.Certificate{SerialNumber: l.SerialNumber}, nil)
	ca := string(pki.EncodeChain(c.bundle("db")))
	for _, selection := range []openapi.RevokeSelection{{Certificate: lookalike.pem()}, {Key: lookalike.pem()}, {Certificate: ca}, {Key: ca}, {Cluster: c.name, Holder: "b"}} {
		refused(c.Revoke(ctx, selection))(t, "not_found")
	}
	for _, selection := range []openapi.RevokeSelection{{}, {Cluster: c.name}, {Holder: l.DNSNames[0]}, {Certificate: l.pem(), Key: l.pem()}, {Certificate: l.pem(), Reason: "certificateHold"}} {
		refused(c.Revoke(ctx, selection))(t, "invalid")
	}
	inOrder(t, "listed", listed(c.crl("db")))
}

func TestReasonsReachTheCRL(t *testing.T) {
	c := onShared(t).generic()
	want := map[string]int{}
	for reason, code := range map[string]int{"": 0, "keyCompromise": 1, "affiliation-changed": 3, "Superseded": 4, "cessationOfOperation": 5, "privilegeWithdrawn": 9} {
		want[c.revoke(c.host("a", ""), reason).Revoked[0]] = code
	}
	got, crl := map[string]int{}, c.crl("db")
	for i, serial := range listed(crl) {
		got[serial] = crl.RevokedCertificateEntries[i].ReasonCode
	}
	equal(t, "reasons", got, want)
}

func TestACompromisedKeyTakesAllItsCertificates(t *testing.T) {
	c := onShared(t).generic()
	first, otherKey := c.host("a", ""), c.host("a", "")
	second := c.issueWith(first.key, "db", openapi.SignRequest{}, "CN=a.db.example.com")
	inOrder(t, "revoked as superseded", c.revoke(first, "superseded").Revoked, first.serial)
	inOrder(t, "revoked as compromised", c.revoke(first, "keyCompromise").Revoked, second.serial)
	equal(t, "reason", c.record(first).RevocationReason, "keyCompromise")
	equal(t, "the other key's", c.record(otherKey).RevocationReason, "")

	// Banning a key is a change even where it leaves nothing to revoke.
	c.revoke(otherKey, "")
	c.revoke(otherKey, "keyCompromise")
	c.revoke(otherKey, "keyCompromise")
	c.revoke(otherKey, "superseded")
	equal(t, "reason", c.record(otherKey).RevocationReason, "keyCompromise")
	inOrder(t, "banned", each(c.audit("key.compromise"), func(e openapi.AuditEvent) string { return e.Target }), c.record(otherKey).KeySHA256, c.record(first).KeySHA256)
}

func TestARevocationSaysWhoWillIgnoreIt(t *testing.T) {
	c := onShared(t).kubernetes()
	for profile, words := range map[string]string{"admin": "RBAC rotate", "kubelet": "kube-apiserver Node", "front-proxy-client": "front-proxy", "etcd-client": "--client-crl-file"} {
		mentions(t, fmt.Sprint(c.revoke(c.issue(profile, "cp1"), "").Warnings), strings.Fields(words)...)
	}
	held := []*leaf{c.issue("kubelet", "w1"), c.issue("kubelet", "w1"), c.issue("kubelet-serving", "w1")}
	sameSet(t, "by holder and profile", must(c.Revoke(ctx, openapi.RevokeSelection{Cluster: c.name, Holder: "w1", Profile: "kubelet"}))(t).Revoked, serials(held[:2]...)...)
	succeed(t, c.DeleteNode(ctx, c.name, "w1", openapi.DeleteNodeParams{}))
	equal(t, "reason after deleting the node", c.record(held[2]).RevocationReason, "cessationOfOperation")
}

func TestACRLHoldsEveryRevocationThatHasReturnedOnAnyReplica(t *testing.T) {
	c := onShared(t).generic()
	replicas, issuer := []*cluster{c, c.viaPeer()}, c.bundle("db")[0]
	empty := c.crl("db")
	succeed(t, empty.CheckSignatureFrom(issuer))
	block, _ := pem.Decode(must(replicas[1].GetCRLPEM(ctx, c.name, "db"))(t))
	equal(t, "the PEM CRL", *block, pem.Block{Type: "X509 CRL", Headers: map[string]string{}, Bytes: empty.Raw})

	var leaves []*leaf
	for i := range 24 {
		leaves = append(leaves, c.host(fmt.Sprint("h", i), ""))
	}
	fetched, errs := together(len(leaves), func(i int) ([]byte, error) {
		if _, err := replicas[i%2].RevokeCertificate(ctx, leaves[i].serial, openapi.RevokeRequest{}); err != nil {
			return nil, err
		}
		return replicas[(i+1)%2].GetCRL(ctx, c.name, "db")
	})
	crls := []*x509.RevocationList{empty}
	for i, err := range errs {
		crl := must(x509.ParseRevocationList(must(fetched[i], err)(t)))(t)
		succeed(t, crl.CheckSignatureFrom(issuer))
		equal(t, "the CRL has the serial", slices.Contains(listed(crl), leaves[i].serial), true)
		crls = append(crls, crl)
	}
	slices.SortFunc(crls, func(a, b *x509.RevocationList) int { return a.Number.Cmp(b.Number) })
	for i, later := range crls[1:] {
		if earlier := crls[i]; len(listed(later)) < len(listed(earlier)) || later.Number.Cmp(earlier.Number) == 0 && !slices.Equal(later.Raw, earlier.Raw) {
			t.Errorf("CRL %v has %d entries, and CRL %v has %d", earlier.Number, len(listed(earlier)), later.Number, len(listed(later)))
		}
	}
}

// Signatures are random, so two builds never give the same bytes.
func TestAFloodOfFetchesCausesOneRebuild(t *testing.T) {
	c := onShared(t).generic()
	replicas := []*cluster{c.nobody(), c.nobody().viaPeer()}
	c.crl("db")
	c.revoke(c.host("a", ""), "")
	crls, errs := together(30, func(i int) ([]byte, error) { return replicas[i%2].GetCRL(ctx, c.name, "db") })
	for i, err := range errs {
		equal(t, "the CRL", must(crls[i], err)(t), crls[0])
	}
}

func TestAnIdleCRLStaysFreshAndDropsWhatHasExpired(t *testing.T) {
	c := onOwn(t).generic()
	brief, long := c.host("brief", "1h"), c.host("long", "")
	c.revoke(brief, "")
	c.revoke(long, "")
	previous := c.crl("db")
	// The last step is a clock that is set back.
	for _, step := range []time.Duration{2 * day, 30 * day, -10 * day} {
		c.service.Advance(step)
		crl, now := c.nobody().crl("db"), c.service.Now()
		inOrder(t, "listed", listed(crl), long.serial)
		if crl.ThisUpdate.After(now) || crl.NextUpdate.Before(now.Add(5*day)) || crl.Number.Cmp(previous.Number) <= 0 {
			t.Errorf("at %v CRL %v, after %v, runs from %v to %v", now, crl.Number, previous.Number, crl.ThisUpdate, crl.NextUpdate)
		}
		previous = crl
	}
	c.service.Restart()
	equal(t, "the CRL after a restart", c.nobody().crl("db").Raw, previous.Raw)
}

func TestEachGenerationHasACRLOfItsOwn(t *testing.T) {
	c := onShared(t).generic()
	old := c.host("a", "")
	c.rotate("db", openapi.RotationSpec{})
	c.advance("db")
	fresh := c.host("a", "")
	c.revoke(old, "")
	c.revoke(fresh, "")
	bundle := c.bundle("db")
	for i, l := range []*leaf{old, fresh} {
		crl := must(x509.ParseRevocationList(must(c.viaPeer().GetGenerationCRL(ctx, c.name, "db", i+1))(t)))(t)
		succeed(t, crl.CheckSignatureFrom(bundle[1-i]))
		inOrder(t, "listed", listed(crl), l.serial)
	}
	succeed(t, c.crl("db").CheckSignatureFrom(bundle[0]))
	sameSet(t, "the combined CRL", listed(c.crl("db")), serials(old, fresh)...)

	c.advance("db")
	c.awaitPhase("db", openapi.PhaseDone)
	inOrder(t, "the combined CRL at the end", listed(c.crl("db")), fresh.serial)
	refused(c.GetGenerationCRLPEM(ctx, c.name, "db", 1))(t, "not_found")
}

func TestNothingOfAHolderAlertsOnceItsCertificateInUseIsRevokedWithTheNewest(t *testing.T) {
	c := onOwn(t).kubernetes()
	renewed := map[string]*leaf{}
	for _, node := range []string{"w1", "w2"} {
		used := c.issueWith(newKey(t), "kubelet", openapi.SignRequest{Node: node, TTL: "1h"})
		succeed(t, c.PostReport(ctx, c.name, node, openapi.Report{Agent: "test", Certificates: map[string]string{"kubelet": used.serial}}))
		renewed[node] = c.issueWith(used.key, "kubelet", openapi.SignRequest{Node: node})
	}
	c.revoke(renewed["w1"], "keyCompromise")
	c.service.Advance(day)
	succeed(t, c.DeleteNode(ctx, c.name, "w2", openapi.DeleteNodeParams{}))
	inOrder(t, "in use", c.walk("/v1/expiry?within=365d&cluster="+c.name, "holder"))
}
