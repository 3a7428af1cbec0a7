package main

import (
	"fmt"
	"time"

	"caserver/client"
	"caserver/internal/ca"
	"caserver/openapi"
)

const descendants = 100_000

// endDescendants declares compromised a token that signed all its certificates itself, and one whose nodes have
// renewed for many generations.
func (l *lab) endDescendants() {
	s := l.signingService()
	signer := must(s.CreateToken(l.ctx, openapi.TokenSpec{Role: openapi.RoleSigner, Cluster: mainCluster, Profiles: []string{customProfile}}))
	wide := &contestant{clients: 64, signingAPI: s.signingAPI(s.issuers(customCA, mainCluster), func(i int) order {
		return s.newOrder(mainCluster, customProfile, hostName(i), signer.Token)
	})}
	wide.run(l, descendants)
	s.timeCompromise("signed by one token", signer.ID, s.as(client.Config{Token: signer.Token}))

	operator := must(s.CreateToken(l.ctx, openapi.TokenSpec{Role: openapi.RoleOperator, Cluster: mainCluster}))
	profiles := []string{ca.KubeletProfile, ca.KubeletServingProfile, ca.KubeletServingProfile, ca.NodeProfile}
	latest := make([]*client.Client, signingNodes)
	l.each(signingNodes, 16, func(i int) {
		c := s.as(client.Config{Token: operator.Token})
		for n := range descendants / signingNodes {
			profile := profiles[n%len(profiles)]
			csr, key := newCSR("")
			result := must(c.Sign(l.ctx, mainCluster, profile, openapi.SignRequest{CSR: string(csr), Node: nodeName(mainCluster, i)}))
			if profile == ca.NodeProfile {
				c.Close()
				c = s.as(client.Config{Certificate: new(identity(result, key))})
			}
		}
		latest[i] = c
	})
	s.timeCompromise(fmt.Sprint("in ", descendants/signingNodes/len(profiles), " generations"), operator.ID, latest[signingNodes-1])
}

// timeCompromise also checks that the last credential is refused as soon as the call has returned.
func (s *service) timeCompromise(shape, tokenID string, last *client.Client) {
	l := s.lab
	must(last.GetIdentity(l.ctx))
	var took [2]time.Duration
	for i, dryRun := range []bool{true, false} {
		began := time.Now()
		result := must(s.DeleteToken(l.ctx, tokenID, openapi.DeleteTokenParams{Compromised: true, DryRun: dryRun}))
		if took[i] = time.Since(began); len(result.Revoked) != descendants {
			fail("%d certificates were revoked, not %d", len(result.Revoked), descendants)
		}
	}
	if _, err := last.GetIdentity(l.ctx); client.Code(err) != "unauthenticated" {
		fail("a descendant is not refused: %v", err)
	}
	l.note(fmt.Sprintf("Ending %s descendants, %s", number(descendants), shape), fmt.Sprintf("%s; the dry run %s", span(took[1]), span(took[0])))
}
