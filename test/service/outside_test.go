package service

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

// signCA is an outside root's answer to the CSR of a pending generation.
func (l *leaf) signCA(t *testing.T, csr string, template *x509.Certificate) *leaf {
	block, _ := pem.Decode([]byte(csr))
	request := must(x509.ParseCertificateRequest(block.Bytes))(t)
	succeed(t, request.CheckSignature())
	template.RawSubject = request.RawSubject
	return l.certify(t, template, request.PublicKey)
}

func TestAnImportedIntermediateIsItsOwnTrustAnchor(t *testing.T) {
	c, brief := onShared(t).generic(), authority("policy")
	brief.NotBefore, brief.NotAfter = time.Now().Add(-day), time.Now().Add(10*day)
	root := outsider(t, authority("root"), nil)
	middle := outsider(t, brief, root)
	ours, sibling := outsider(t, authority("ours"), middle), outsider(t, authority("sibling"), middle)
	spec := openapi.CASpec{Certificate: root.pem() + ours.pem() + middle.pem(), Key: keyPEM(t, ours.key)}
	refused(c.PutCA(ctx, c.name, "ours", openapi.CASpec{Certificate: spec.Certificate + sibling.pem(), Key: spec.Key}))(t, "ca_invalid", "sibling")
	c.addCA("ours", spec)
	equal(t, "generations after the same PUT", len(c.addCA("ours", spec).Generations), 1)
	refused(c.PutCA(ctx, c.name, "ours", openapi.CASpec{Certificate: spec.Certificate, Key: keyPEM(t, sibling.key)}))(t, "ca_invalid", "does not match")
	refused(c.PutCA(ctx, c.name, "twin", spec))(t, "ca_invalid", "ours")

	equal(t, "bundle.pem", string(must(c.GetBundle(ctx, c.name, "ours"))(t)), ours.pem())
	equal(t, "ca.pem", string(must(c.GetCACertificate(ctx, c.name, "ours"))(t)), ours.pem())
	equal(t, "chain.pem", string(must(c.GetChain(ctx, c.name, "ours"))(t)), ours.pem()+middle.pem()+root.pem())
	l := c.issue("ours", "", "CN=a.db.example.com")
	equal(t, "verifies under the root", c.trusts(l, root.Certificate), true)
	equal(t, "the leaf ends with its chain", l.NotAfter, middle.NotAfter)
}

func TestRepeatingAnImportDoesNotUndoARotation(t *testing.T) {
	c, first := onShared(t).generic(), outsider(t, authority("first"), nil).pair(t)
	spec := openapi.CASpec{Certificate: first.Certificate, Key: first.Key}
	c.addCA("ours", spec)
	must(c.StartRotation(ctx, c.name, "ours", openapi.RotationSpec{}))(t)
	c.awaitPhase("ours", openapi.PhaseDone)
	refused(c.PutCA(ctx, c.name, "ours", spec))(t, "conflict", "generation 1", "retired")
	c.rotate("ours", openapi.RotationSpec{Certificate: first.Certificate, Key: first.Key})
	equal(t, "generations once it is back on purpose", len(c.addCA("ours", spec).Generations), 3)
}

func TestAPendingGenerationNeverAffectsTheActiveOne(t *testing.T) {
	c, root := onShared(t).generic(), outsider(t, authority("root"), nil)
	b1, old := c.brokers("b1")[0], c.bundle("db")
	csr := c.rotate("db", openapi.RotationSpec{External: true}).CSR
	equal(t, "bundle", c.bundle("db"), old)
	equal(t, "generation", c.record(b1.issue("broker", "")).Generation, 1)
	refused(c.AdvanceRotation(ctx, c.name, "db", openapi.Advance{Force: true}))(t, "rotation_blocked", "complete")

	for word, wrong := range map[string]*leaf{"does not match": outsider(t, authority("db"), root), "CA:TRUE": root.signCA(t, csr, &x509.Certificate{})} {
		refused(c.CompleteCA(ctx, c.name, "db", openapi.CACertificate{Certificate: wrong.pem()}))(t, "ca_invalid", word)
	}
	signed := openapi.CACertificate{Certificate: root.pem() + root.signCA(t, csr, authority("")).pem()}
	for range 2 {
		must(c.viaPeer().CompleteCA(ctx, c.name, "db", signed))(t)
	}
	c.blockedBy("db", "b1")
	b1.catchUp()
	c.advance("db")
	l := b1.issue("broker", "")
	for name, anchor := range map[string]*x509.Certificate{"old CA": old[0], "new CA": c.bundle("db")[0], "root": root.Certificate} {
		equal(t, "verifies under the "+name, c.trusts(l, anchor), true)
	}
}

func TestANewCAWaitsForItsOutsideRoot(t *testing.T) {
	c, root := onShared(t).generic(), outsider(t, authority("root"), nil)
	csr := c.addCA("ours", openapi.CASpec{External: true}).Generations[0].CSR
	refused(c.ask("ours", "", "CN=a.db.example.com"))(t, "ca_unusable", "complete")
	refused(c.GetBundle(ctx, c.name, "ours"))(t, "ca_unusable")
	c.generations("ours", "pending UNTRUSTED")
	must(c.CompleteCA(ctx, c.name, "ours", openapi.CACertificate{Certificate: root.signCA(t, csr, authority("")).pem()}))(t)
	equal(t, "verifies under the root", c.trusts(c.issue("ours", "", "CN=a.db.example.com"), root.Certificate), true)

	// Only its issuer can renew an intermediate.
	renewal := c.rotate("ours", openapi.RotationSpec{Mode: openapi.RotationModeRenew})
	equal(t, "phase", renewal.Phase, openapi.PhasePending)
	must(c.CompleteCA(ctx, c.name, "ours", openapi.CACertificate{Certificate: root.signCA(t, renewal.CSR, authority("")).pem()}))(t)
	c.advance("ours")
	bundle := c.bundle("ours")
	equal(t, "the key is kept", pki.SameKey(bundle[0].PublicKey, bundle[1].PublicKey), true)
}

func TestNameConstraintsAreCheckedAtTheStartAndObeyed(t *testing.T) {
	c, limited := onShared(t).generic(), authority("limited")
	limited.PermittedDNSDomains, limited.ExcludedDNSDomains = []string{"db.example.com"}, []string{"vault.db.example.com"}
	limited.PermittedIPRanges = []*net.IPNet{{IP: net.IP{198, 51, 100, 0}, Mask: net.CIDRMask(25, 32)}}
	root := outsider(t, limited, nil)
	ours := outsider(t, authority("ours"), root)
	spec := openapi.RotationSpec{Certificate: ours.pem() + root.pem(), Key: keyPEM(t, ours.key)}
	c.brokers("b1")
	refused(c.StartRotation(ctx, c.name, "db", spec))(t, "ca_invalid", "b1", "constraints")
	succeed(t, c.DeleteNode(ctx, c.name, "b1", openapi.DeleteNodeParams{}))
	c.rotate("db", spec)
	c.advance("db")

	equal(t, "verifies under the root", c.trusts(c.issue("db", "", "DNS=a.db.example.com", "IP=198.51.100.7"), root.Certificate), true)
	refused(c.ask("db", "", "DNS=vault.db.example.com"))(t, "name_not_allowed", "constraints", "vault")
	refused(c.ask("db", "", "IP=198.51.100.200"))(t, "name_not_allowed", "constraints", "198.51.100.200")
}

func TestACAThatCannotCrossSignRotatesOnlyWithAcknowledgement(t *testing.T) {
	c, last := onShared(t).generic(), authority("last")
	last.MaxPathLenZero = true
	ours := outsider(t, last, outsider(t, authority("root"), nil))
	c.addCA("ours", openapi.CASpec{Certificate: ours.pem(), Key: keyPEM(t, ours.key)})
	refused(c.StartRotation(ctx, c.name, "ours", openapi.RotationSpec{}))(t, "acknowledgement_required", "path length 0")
	mentions(t, fmt.Sprint(c.rotate("ours", openapi.RotationSpec{Acknowledge: true}).Warnings), "path length 0", "outside root")
	c.advance("ours")
	equal(t, "cross-certificates", len(c.issue("ours", "", "CN=a.db.example.com").chain), 0)
}
