package main

import (
	"cmp"
	"fmt"
	"log"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"caserver/openapi"
)

const (
	// signingNodes is how many nodes ask in rotation in a database that is otherwise empty.
	signingNodes = 1000
	rsaCluster   = "rsa"
	// turnsPerRound keeps each turn short, since a shared machine changes its speed within seconds.
	turnsPerRound = 3
)

// The loads, which begin the contestants' names.
const (
	many      = "P-256, 64 clients"
	few       = "P-256, few clients"
	single    = "P-256, 1 client"
	handshake = "New TLS each, 16 clients"
	withRSA   = "RSA-2048 CA, 64 clients"
)

// signingService starts a service that has issued nothing.
func (l *lab) signingService() *service {
	s := l.serve(l.folder())
	s.addCluster(mainCluster, openapi.KeyTypeP256)
	s.addWorkers(mainCluster, signingNodes)
	return s
}

// A field is the contestants of one run, in order.
type field []*contestant

// best returns the fastest of the contestants with the given names, or nil if none ran.
func (f field) best(names ...string) *contestant {
	chosen := slices.DeleteFunc(slices.Clone(f), func(c *contestant) bool { return !slices.Contains(names, c.name) })
	if len(chosen) == 0 {
		return nil
	}
	return slices.MaxFunc(chosen, func(a, b *contestant) int { return cmp.Compare(a.rate(), b.rate()) })
}

// enterField starts only the programs that a chosen contestant needs.
func (l *lab) enterField() (f field) {
	chosen := must(regexp.Compile(l.match))
	enter := func(load, who string, clients int, api func() signingAPI) {
		if name := load + ": " + who; chosen.MatchString(name) {
			f = append(f, &contestant{signingAPI: api(), name: name, clients: clients, reconnect: load == handshake})
		}
	}
	empty, peers := sync.OnceValue(l.signingService), sync.OnceValue(l.preparePeers)
	mount := sync.OnceValue(func() func(openapi.KeyType) signingAPI { return peers().startVault() })
	builtIn := func() signingAPI { return empty().builtIn(mainCluster, signingNodes) }
	bare := sync.OnceValue(func() signingAPI { return peers().startBare() })
	vault := sync.OnceValue(func() signingAPI { return mount()(openapi.KeyTypeP256) })
	cfssl := sync.OnceValue(func() signingAPI { return peers().startCfssl(openapi.KeyTypeP256) })
	cfsslRSA := sync.OnceValue(func() signingAPI { return peers().startCfssl(openapi.KeyTypeRSA2048) })

	enter(many, "caserver, built-in profile", 64, builtIn)
	enter(many, "caserver, a million stored", 64, func() signingAPI { return l.serveMillion().everyNode() })
	enter(many, "caserver, 2 ms from Postgres", 64, func() signingAPI { return empty().distantReplica().builtIn(mainCluster, signingNodes) })
	enter(many, "caserver, custom profile", 64, func() signingAPI { return empty().custom() })
	enter(many, "a bare handler", 64, bare)
	enter(many, "Vault", 64, vault)
	enter(many, "cfssl", 64, cfssl)
	enter(few, "cfssl, 4", 4, cfssl)
	enter(few, "cfssl, 2", 2, cfssl)
	enter(single, "caserver", 1, builtIn)
	enter(single, "a bare handler", 1, bare)
	enter(single, "Vault", 1, vault)
	enter(single, "cfssl", 1, cfssl)
	enter(handshake, "caserver, token", 16, builtIn)
	enter(handshake, "caserver, client certificate", 16, func() signingAPI { return empty().byCertificate(signingNodes) })
	enter(handshake, "a bare handler", 16, bare)
	enter(handshake, "a bare handler, shown a client certificate", 16, func() signingAPI { return bare().presenting() })
	enter(handshake, "Vault", 16, vault)
	enter(handshake, "cfssl", 16, cfssl)
	enter(withRSA, "caserver", 64, func() signingAPI {
		empty().addCluster(rsaCluster, openapi.KeyTypeRSA2048)
		empty().addWorkers(rsaCluster, signingNodes)
		return empty().builtIn(rsaCluster, signingNodes)
	})
	enter(withRSA, "Vault", 64, func() signingAPI { return mount()(openapi.KeyTypeRSA2048) })
	enter(withRSA, "cfssl", 64, cfsslRSA)
	return f
}

// compareSigning gives every contestant one turn after another, so that a machine's changes of speed affect all alike.
// The order changes, since a turn also pays for what the one before it left to be flushed or collected.
func (l *lab) compareSigning() {
	f := l.enterField()
	counts := make([]int, len(f))
	for i, c := range f {
		// The warm-up lets every node ask once.
		if c.run(l, signingNodes); strings.HasSuffix(c.name, "a million stored") {
			c.run(l, seededNodes)
			l.note("Each of 50,000 nodes' first request after a start", number(c.rates[1])+" a second")
		}
		counts[i] = max(c.clients, int(slices.Max(c.rates)*l.turn.Seconds()))
		c.forget()
	}
	for round := range l.rounds * turnsPerRound {
		log.Println("turn", round+1)
		for _, i := range rand.Perm(len(f)) {
			c := f[i]
			c.run(l, counts[i])
			counts[i] = max(c.clients, int(c.rate()*l.turn.Seconds()))
		}
	}

	var rows table
	acknowledged := 0
	for _, c := range f {
		acknowledged += c.audit(l)
		each := func(d time.Duration) string { return fmt.Sprint(d.Microseconds() / int64(len(c.latencies))) }
		rows.add(c.name, number(c.rate()), number(slices.Min(c.rates))+" to "+number(slices.Max(c.rates)), span(c.p99()),
			each(c.cost.server), each(c.cost.postgres), each(c.cost.generator), fmt.Sprint(c.server.megabytes()))
	}
	rows.print("Signing", "Case", "Certificates a second", "Range", "p99", "Server µs", "Postgres µs", "Generator µs", "MB")
	fmt.Printf("\nAll %s acknowledged certificates are in their databases, and one in %d was verified.\n", number(acknowledged), verifyEvery)
	l.judgeSigning(f)
}

func (l *lab) judgeSigning(f field) {
	// The limit is the bare handler under the same load, where it has a part in the comparison.
	compare := func(name, limit, rival string, factor float64, rivals ...string) {
		ours, theirs := f.best(name), f.best(rivals...)
		if ours == nil || theirs == nil {
			return
		}
		ratio, ceiling := ours.rate()/theirs.rate(), ""
		if bare := f.best(limit); bare != nil {
			ceiling = fmt.Sprintf("; a bare handler %.2fx", bare.rate()/theirs.rate())
		}
		l.judge(name, fmt.Sprintf("%gx %s", factor, rival), ratio >= factor, "%.2fx%s", ratio, ceiling)
	}
	const bare = ": a bare handler"
	builtIn := many + ": caserver, built-in profile"
	for _, name := range []string{builtIn, many + ": caserver, custom profile"} {
		compare(name, many+bare, "Vault", 4.3, many+": Vault")
		compare(name, many+bare, "cfssl at its best", 3.2, many+": cfssl", few+": cfssl, 4", few+": cfssl, 2", single+": cfssl")
		compare(name, "", "a bare handler", 0.72, many+bare)
	}
	compare(single+": caserver", "", "a bare handler", 0.65, single+bare)
	compare(handshake+": caserver, token", "", "a bare handler", 0.65, handshake+bare)
	compare(handshake+": caserver, client certificate", "", "a bare handler", 0.65, handshake+bare+", shown a client certificate")
	compare(withRSA+": caserver", "", "Vault", 2, withRSA+": Vault")
	compare(many+": caserver, a million stored", "", "the empty rate", 0.85, builtIn)
	compare(many+": caserver, 2 ms from Postgres", "", "the local rate", 0.7, builtIn)
}
