package agent

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A result is what a pass has left undone.
type result struct {
	// now is when the pass began.
	now time.Time
	// waits end without the agent's help, such as by an approval. With hurry set, one may end at any moment.
	waits []string
	hurry bool
	// notes need a person but are no failure, such as a restart that was not allowed.
	notes    []string
	problems []string
	// wake is when something next falls due, or zero.
	wake time.Time
	// backoffs outlast the pass.
	backoffs map[string]*backoff
}

func failure(err error) *result { return &result{problems: []string{err.Error()}} }

func (r *result) wait(format string, args ...any) {
	r.waitQueued(format, args...)
	r.hurry = true
}

// waitQueued records a wait that thousands of nodes may share, so they poll only at the service's interval.
func (r *result) waitQueued(format string, args ...any) {
	r.waits = appendRemark(r.waits, format, args...)
}

func (r *result) note(format string, args ...any) { r.notes = appendRemark(r.notes, format, args...) }

func (r *result) fail(format string, args ...any) {
	r.problems = appendRemark(r.problems, format, args...)
}

func appendRemark(remarks []string, format string, args ...any) []string {
	if remark := fmt.Sprintf(format, args...); !slices.Contains(remarks, remark) {
		return append(remarks, remark)
	}
	return remarks
}

func (r *result) wakeBy(t time.Time) {
	if r.wake.IsZero() || t.Before(r.wake) {
		r.wake = t
	}
}

func (r *result) remarks() []string { return slices.Concat(r.problems, r.notes, r.waits) }

func (r *result) err() error {
	if len(r.problems) == 0 {
		return nil
	}
	return errors.New(strings.Join(r.problems, "\n"))
}

const (
	minRetryDelay = 2 * time.Second
	maxRetryDelay = 5 * time.Minute
)

// A backoff keeps a step that failed from being repeated at every pass.
type backoff struct {
	err   error
	delay time.Duration
	until time.Time
}

// backingOff repeats the problem of a step whose next try is not yet due.
func (r *result) backingOff(step string) bool {
	b := r.backoffs[step]
	if b == nil || !r.now.Before(b.until) {
		return false
	}
	r.fail("%s: %v", step, b.err)
	r.wakeBy(b.until)
	return true
}

// succeeded records how a step went, and reports whether it worked.
func (r *result) succeeded(step string, err error) bool {
	if err == nil {
		delete(r.backoffs, step)
		return true
	}
	delay := minRetryDelay
	if previous := r.backoffs[step]; previous != nil && !isTransient(err) {
		delay = min(2*previous.delay, maxRetryDelay)
	}
	r.backoffs[step] = &backoff{err, delay, r.now.Add(delay)}
	r.backingOff(step)
	return false
}
