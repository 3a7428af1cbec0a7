package api

import (
	"context"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"caserver/internal/problem"
)

// maxWait is how long a request waits for others of its kind.
const maxWait = 5 * time.Second

// concurrency bounds how many requests with a large body or reply are served at once.
type concurrency struct{ imports, scrapes, lists *semaphore.Weighted }

func newConcurrency() concurrency {
	return concurrency{imports: semaphore.NewWeighted(1), scrapes: semaphore.NewWeighted(2), lists: semaphore.NewWeighted(8)}
}

// acquire waits until an operation may run.
func (c concurrency) acquire(ctx context.Context, operation string) (release func(), err error) {
	var kind *semaphore.Weighted
	switch {
	case strings.HasPrefix(operation, "import"):
		kind = c.imports
	case strings.HasPrefix(operation, "list"):
		kind = c.lists
	case operation == "getMetrics":
		kind = c.scrapes
	default:
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	if kind.Acquire(ctx, 1) != nil {
		return nil, problem.New(problem.Overloaded, "the service is busy with other large requests of this kind. Try again in a second.")
	}
	return func() { kind.Release(1) }, nil
}
