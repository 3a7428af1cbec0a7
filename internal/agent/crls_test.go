package agent

import (
	"os/exec"
	"testing"

	"caserver/openapi"
)

func TestOpenSSLAcceptsEveryPeerButARevokedOneThroughoutARotation(t *testing.T) {
	t.Parallel()
	w := newBrokerWorld(t)
	var brokers []*machine
	for _, name := range []string{"ahead", "behind", "revoked"} {
		m := w.register(name, "broker")
		m.configure("certificates: [{profile: broker, certificate: a.crt, key: a.key, ca: ca.crt, crl: crl.pem}]")
		m.run()
		brokers = append(brokers, m)
	}
	ahead, behind, revoked := brokers[0], brokers[1], brokers[2]
	verify := func(by, peer *machine) (string, error) {
		said, err := exec.Command("openssl", "verify", "-crl_check", "-CAfile", by.path("ca.crt"), "-CRLfile", by.path("crl.pem"), peer.path("a.crt")).CombinedOutput()
		return string(said), err
	}

	w.begin("kafka", openapi.RotationSpec{})
	w.revoke(revoked.leaf("a.crt"))
	ahead.run()
	behind.run()
	w.advance("kafka", true)
	// Only one of them takes the second step, so their certificates have different issuers.
	ahead.run()
	for _, by := range []*machine{ahead, behind} {
		for _, peer := range []*machine{ahead, behind} {
			if said, err := verify(by, peer); err != nil {
				t.Errorf("%s refuses %s: %v: %s", by.Node, peer.Node, err, said)
			}
		}
		said, _ := verify(by, revoked)
		wantText(t, said, "certificate revoked")
	}
}
