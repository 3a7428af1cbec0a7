package api

import (
	"context"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"caserver/internal/problem"
)

// turnPatience is how long a request waits for others of its kind.
const turnPatience = 5 * time.Second

// turns bound how many requests with a large body or reply are served at once.
type turns struct{ imports, scrapes, lists *semaphore.Weighted }

func newTurns() turns {
	return turns{imports: semaphore.NewWeighted(1), scrapes: semaphore.NewWeighted(2), lists: semaphore.NewWeighted(8)}
}

// take waits until an operation may run.
func (t turns) take(ctx context.Context, operation string) (done func(), err error) {
	var kind *semaphore.Weighted
	switch {
	case strings.HasPrefix(operation, "import"):
		kind = t.imports
	case strings.HasPrefix(operation, "list"):
		kind = t.lists
	case operation == "getMetrics":
		kind = t.scrapes
	default:
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, turnPatience)
	defer cancel()
	if kind.Acquire(ctx, 1) != nil {
		return nil, problem.New(problem.Overloaded, "the service is busy with other large requests of this kind. Try again in a second.")
	}
	return func() { kind.Release(1) }, nil
}
