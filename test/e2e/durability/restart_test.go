//go:build e2e

package durability

import (
	"bytes"
	"sync"
	"testing"

	"caserver/client"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

const (
	signers           = 8
	repliesBeforeKill = 150
)

func TestKillUnderLoadLosesNothingThatWasAcknowledged(t *testing.T) {
	s := harness.StartServer(t)
	s.AddCluster(harness.ControlPlane("cp1"))
	ctx := t.Context()
	secrets := func() []byte {
		key, err := s.Client.GetServiceAccountKey(ctx, "prod")
		harness.Check(t, err)
		bundle, err := s.Client.GetBundle(ctx, "prod", "kubernetes")
		harness.Check(t, err)
		return append(append(key, bundle...), harness.ReadFile(t, s.TrustFile)...)
	}
	before := secrets()

	node := s.ClientFor(s.EnrollToken("prod", "cp1"))
	enrol := func() error {
		csr, err := harness.NewCSR()
		harness.Check(t, err)
		_, err = node.Sign(ctx, "prod", "node", openapi.SignRequest{CSR: csr})
		return err
	}
	harness.Check(t, enrol())
	revoked := s.Sign("prod", "scheduler", openapi.SignRequest{Node: "cp1"}).Serial
	_, err := s.Client.RevokeCertificate(ctx, revoked, openapi.RevokeRequest{})
	harness.Check(t, err)

	var acknowledged []*openapi.SignResult
	for range 3 {
		acknowledged = append(acknowledged, signUntilKilled(t, s)...)
		s.Start()
	}

	for _, result := range acknowledged {
		stored, err := s.Client.GetCertificate(ctx, result.Serial)
		if err != nil || stored.Certificate != result.Certificate {
			t.Fatalf("certificate %s was handed out and is not stored as it was: %v", result.Serial, err)
		}
	}
	t.Logf("all %d acknowledged certificates outlived three kills", len(acknowledged))
	if !bytes.Equal(secrets(), before) {
		t.Error("the CAs or the service-account key changed")
	}
	if stored, err := s.Client.GetCertificate(ctx, revoked); err != nil || stored.State != "revoked" {
		t.Errorf("the revocation is lost: %+v, %v", stored, err)
	}
	if err := enrol(); err == nil || client.Temporary(err) {
		t.Errorf("a spent enrolment token with a new key gave: %v", err)
	}
}

// signUntilKilled kills the server with requests in flight, and returns the replies that arrived.
func signUntilKilled(t *testing.T, s *harness.Server) []*openapi.SignResult {
	var (
		mu      sync.Mutex
		results []*openapi.SignResult
		running sync.WaitGroup
	)
	sign := func() error {
		csr, err := harness.NewCSR()
		if err != nil {
			return err
		}
		result, err := s.Client.Sign(t.Context(), "prod", "kubelet", openapi.SignRequest{CSR: csr, Node: "cp1"})
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			if len(results) < repliesBeforeKill {
				t.Errorf("before the kill: %v", err)
			}
			return err
		}
		if results = append(results, result); len(results) == repliesBeforeKill {
			s.Kill()
		}
		return nil
	}
	for range signers {
		running.Go(func() {
			for sign() == nil {
			}
		})
	}
	running.Wait()
	return results
}
