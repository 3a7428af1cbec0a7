package access

import (
	"context"
	"net/netip"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"caserver/internal/problem"
)

const (
	failureBurst      = 30
	failuresPerSecond = 1
	maxSources        = 1 << 14
	// maxThrottledLookups is how many database connections all throttled sources together may keep busy.
	maxThrottledLookups = 2
)

// A throttle limits failed authentication by source. It never refuses a good credential, since honest nodes may
// share an address with whoever fails; it keeps a failing source's lookups from crowding out the rest.
type throttle struct {
	sources *lru.Cache[netip.Prefix, *rate.Limiter]
	lookups chan struct{}
}

func newThrottle() *throttle {
	sources, _ := lru.New[netip.Prefix, *rate.Limiter](maxSources)
	return &throttle{sources: sources, lookups: make(chan struct{}, maxThrottledLookups)}
}

// network treats an IPv6 /64 as one source, since one machine can have all of it.
func network(source string) netip.Prefix {
	address, _ := netip.ParseAddr(source)
	prefix, _ := address.Prefix(min(64, address.BitLen()))
	return prefix
}

var errThrottled = problem.New(problem.RateLimited, "this credential was not accepted, and too many from this address were not. Correct it before trying again; good credentials still work.")

// wait queues the look-up of a credential if its source is over its limit.
func (t *throttle) wait(ctx context.Context, source string) (done func(), err error) {
	if limiter, ok := t.sources.Peek(network(source)); !ok || limiter.Tokens() >= 1 {
		return func() {}, nil
	}
	select {
	case t.lookups <- struct{}{}:
		return func() { <-t.lookups }, nil
	case <-ctx.Done():
		return nil, errThrottled
	}
}

// count notes a failure, and returns the error to answer it with. Over the limit that is still the cause,
// for a client that can mend it.
func (t *throttle) count(source string, cause error) error {
	limiter, ok := t.sources.Get(network(source))
	if !ok {
		limiter = rate.NewLimiter(failuresPerSecond, failureBurst)
		t.sources.Add(network(source), limiter)
	}
	if limiter.Allow() {
		return cause
	}
	return problem.New(problem.RateLimited, "too many failed authentications from this address; good credentials still work. This one failed because %v", cause)
}
