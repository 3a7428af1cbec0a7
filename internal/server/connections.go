package server

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// maxConnections keeps the connections themselves, at about 40 KB each, within 100 MB.
	maxConnections = 2560
	// inputBudget bounds the memory that all connections' input takes on top of that.
	inputBudget = 40 << 20

	// A byte of input can take this much memory: short header lines grow the most when parsed.
	unparsedWeight = 16
	parsedWeight   = 4
	headerWeight   = 128
	// maxWeight is reached only by an import, whose memory is bounded by there being one at a time.
	maxWeight = 1 << 20
	// plainHello and plainRequest are sizes that the cost of a connection already covers.
	plainHello   = 2 << 10
	plainRequest = 4 << 10

	// How long a connection keeps its place when others wait for one.
	openingGrace = 2 * time.Second
	workingGrace = 5 * time.Second
	idleGrace    = 250 * time.Millisecond
)

// A limiter is a listener that bounds the memory of its connections. A bound on their number alone would not: net/http
// turns 20 KB of short header lines into over 300 KB, and has no limit on their count. When it is full, a newcomer takes the place of
// a connection that is past its grace, or waits. So clients that stall or idle cannot keep others out,
// and a crowd of honest ones queues.
type limiter struct {
	net.Listener
	log     *slog.Logger
	warning rate.Sometimes
	began   time.Time
	input   atomic.Int64

	mu     sync.Mutex
	open   map[*connection]struct{}
	closed bool
}

func limit(listener net.Listener, log *slog.Logger) *limiter {
	return &limiter{Listener: listener, log: log, warning: rate.Sometimes{Interval: time.Minute}, began: time.Now(), open: map[*connection]struct{}{}}
}

// clock is monotonic, and fits an atomic.
func (l *limiter) clock() int64 { return int64(time.Since(l.began)) }

func (l *limiter) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &connection{Conn: conn, limiter: l, received: -plainHello}
	for !l.tryAdd(c) {
		now := l.clock()
		if oldest := l.highest(func(c *connection) int64 { return c.expendable(now) }); oldest != nil {
			l.drop(oldest, "too many connections")
		} else {
			time.Sleep(5 * time.Millisecond)
		}
	}
	return c, nil
}

// tryAdd takes any connection once the listener is closed, so that Accept returns.
func (l *limiter) tryAdd(c *connection) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.open) >= maxConnections && !l.closed {
		return false
	}
	c.protect(openingGrace)
	l.open[c] = struct{}{}
	return true
}

func (l *limiter) Close() error {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	return l.Listener.Close()
}

// highest returns the connection with the top score above zero, or nil.
func (l *limiter) highest(score func(*connection) int64) (highest *connection) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var top int64
	for c := range l.open {
		if s := score(c); s > top {
			highest, top = c, s
		}
	}
	return highest
}

func (l *limiter) drop(c *connection, why string) {
	c.Close()
	l.warning.Do(func() { l.log.Warn("dropping connections to stay within memory", "cause", why) })
}

type connectionKey struct{}

// attach has the server tell each connection when its requests begin and end.
func (l *limiter) attach(server *http.Server) {
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, connectionKey{}, conn.(*tls.Conn).NetConn())
	}
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateIdle {
			conn.(*tls.Conn).NetConn().(*connection).endRequest()
		}
	}
	handler := server.Handler
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Context().Value(connectionKey{}).(*connection).beginRequest(r.Header)
		handler.ServeHTTP(w, r)
	})
}

// A connection knows roughly how much memory its input takes.
type connection struct {
	net.Conn
	limiter   *limiter
	safeUntil atomic.Int64
	idle      atomic.Bool
	weight    atomic.Int64

	mu sync.Mutex
	// received counts the bytes of the present request, and peak those of the largest, whose buffers stay.
	received, peak int64
	// fields counts the values in the present request's header, once that is parsed.
	fields         int64
	parsed, closed bool
}

func (c *connection) protect(grace time.Duration) {
	c.safeUntil.Store(c.limiter.clock() + int64(grace))
}

// expendable is above zero once the grace is over. Closing an idle connection fails no request, so those go first.
func (c *connection) expendable(now int64) int64 {
	overdue := now - c.safeUntil.Load()
	if overdue > 0 && c.idle.Load() {
		return overdue + int64(time.Hour)
	}
	return overdue
}

// update applies a change, and weighs the connection again.
func (c *connection) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	weight := c.received * unparsedWeight
	if c.parsed {
		weight = c.received*parsedWeight + c.fields*headerWeight
	}
	weight = min(max(weight, 0)+max(c.peak-plainRequest, 0)*parsedWeight, maxWeight)
	if c.closed {
		weight = 0
	}
	c.limiter.input.Add(weight - c.weight.Swap(weight))
}

func (c *connection) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 && c.idle.Swap(false) {
		c.protect(openingGrace)
	}
	c.update(func() { c.received += int64(n) })
	for l := c.limiter; l.input.Load() > inputBudget; {
		heavy := l.highest(func(c *connection) int64 { return c.weight.Load() })
		if heavy == nil {
			break
		}
		l.drop(heavy, "too many large requests at once")
	}
	return n, err
}

func (c *connection) beginRequest(header http.Header) {
	c.protect(workingGrace)
	c.idle.Store(false)
	c.update(func() {
		c.parsed = true
		for _, values := range header {
			c.fields += int64(len(values))
		}
	})
}

func (c *connection) endRequest() {
	c.protect(idleGrace)
	c.idle.Store(true)
	c.update(func() { c.peak, c.received, c.fields, c.parsed = max(c.peak, c.received), 0, 0, false })
}

func (c *connection) Close() error {
	c.update(func() { c.closed = true })
	c.limiter.mu.Lock()
	delete(c.limiter.open, c)
	c.limiter.mu.Unlock()
	return c.Conn.Close()
}
