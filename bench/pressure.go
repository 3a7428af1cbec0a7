package main

import (
	"context"
	"net/http"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"caserver/internal/ca"
	"caserver/internal/store"
)

// meanwhile calls do at intervals, until the function that it returns is called.
func (l *lab) meanwhile(interval time.Duration, do func()) (stop func()) {
	ctx, cancel := context.WithCancel(l.ctx)
	l.later(cancel)
	var group errgroup.Group
	group.Go(func() error {
		return attempt(func() {
			for ; ctx.Err() == nil; time.Sleep(interval) {
				do()
			}
		})
	})
	return func() {
		cancel()
		check(group.Wait())
	}
}

// probe returns the slowest answer of the two health checks and a bundle.
func (s *service) probe() (slowest time.Duration) {
	bundle := func(ctx context.Context) ([]byte, error) { return s.GetBundle(ctx, mainCluster, ca.KubernetesCA) }
	for _, get := range []func(context.Context) ([]byte, error){s.GetHealth, s.GetReadiness, bundle} {
		began := time.Now()
		must(get(s.lab.ctx))
		slowest = max(slowest, time.Since(began))
	}
	return slowest
}

func (l *lab) overload() {
	s := l.signingService()
	c := &contestant{signingAPI: s.builtIn(mainCluster, signingNodes), name: "1,024 clients", clients: 1024}
	var slowest time.Duration
	stop := l.meanwhile(50*time.Millisecond, func() { slowest = max(slowest, s.probe()) })
	c.run(l, 20_000)
	stop()
	l.judge(c.name, "no failure", true, "none in %s; %s a second, p99 %s, %d MB; health and bundle within %s",
		number(c.audit(l)), number(c.rate()), span(c.p99()), s.process.megabytes(), span(slowest))
	l.overflow(s, c)
}

// overflow fills the queue by holding the lock that every commit needs, as a stalled disk would.
func (l *lab) overflow(s *service, c *contestant) {
	const extra = 200
	orders, conns := c.prepare(l, store.MaxQueued+extra), make([]connection, store.MaxQueued+1)
	l.each(len(conns), runtime.NumCPU(), func(i int) { conns[i].dial(c.address, orders[0].tls) })
	defer func() {
		for i := range conns {
			conns[i].close()
		}
	}()
	must(s.db.Exec(l.ctx, "BEGIN; SELECT begin_change('{0}')"))
	var queued errgroup.Group
	queued.Go(func() error {
		return attempt(func() {
			l.each(store.MaxQueued, store.MaxQueued, func(i int) { c.acknowledge(orders[i], c.sign(&conns[i], orders[i])) })
		})
	})
	// The queue is full once the service has nothing left to sign.
	for used := time.Duration(-time.Hour); s.process.cpu() > used+tick; l.sleep(300 * time.Millisecond) {
		used = s.process.cpu()
	}
	var refusals []time.Duration
	for _, o := range orders[store.MaxQueued:] {
		began := time.Now()
		if response, body := conns[store.MaxQueued].exchange(o.wire); response.StatusCode != http.StatusServiceUnavailable || response.Header.Get("Retry-After") == "" {
			fail("past the queue's bound the answer is not 503 with Retry-After, but %s: %s", response.Status, body)
		}
		refusals = append(refusals, time.Since(began))
	}
	health := s.probe()
	must(s.db.Exec(l.ctx, "COMMIT"))
	check(queued.Wait())
	c.audit(l)
	refusal := percentile(refusals, 99)
	l.judge("Past the queue's bound", "503 with Retry-After, health and bundle, each under 100 ms", max(refusal, health) < 100*time.Millisecond,
		"503 in %s (p99), health and bundle within %s; all %s queued are then signed", span(refusal), span(health), number(store.MaxQueued))
}

// soak makes its keys as it goes, so the load never pauses but its rate is lower than in a round.
func (l *lab) soak() {
	s := l.signingService()
	c := &contestant{signingAPI: s.builtIn(mainCluster, signingNodes), name: "Memory at 64 clients", clients: 64}
	var samples []int
	stop := l.meanwhile(l.memory/600, func() { samples = append(samples, s.process.megabytes()) })
	end := time.Now().Add(l.memory)
	l.each(c.clients, c.clients, func(int) {
		var conn connection
		defer conn.close()
		for time.Now().Before(end) && l.ctx.Err() == nil {
			o := c.nextOrder()
			c.acknowledge(o, c.sign(&conn, o))
		}
	})
	stop()
	fifth := max(1, len(samples)/5)
	early, late, peak := median(samples[:fifth]), median(samples[len(samples)-fifth:]), slices.Max(samples)
	l.judge(c.name, "under 80 MB, and flat", peak < 80 && late*10 <= early*11,
		"peak %d MB; %d MB in the first fifth of %s, %d MB in the last; %s certificates", peak, early, span(l.memory), late, number(c.audit(l)))
}
