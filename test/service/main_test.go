// Package service tests the service through its REST API, on real replicas and a real Postgres.
// Every reply is checked against the OpenAPI document.
package service

import (
	"cmp"
	"context"
	"errors"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"caserver/internal/pgtest"
	"caserver/internal/servertest"
	"caserver/openapi"
)

const day = 24 * time.Hour

var ctx = context.Background()

func TestMain(m *testing.M) { pgtest.Main(m) }

// commons is two replicas for all the tests that leave the clock alone. It stands in for the test that owns
// them, and stops them when the last test that uses them ends.
type commons struct {
	testing.TB
	lock     sync.Mutex
	users    int
	cleanUps []func()
	replicas [2]*servertest.Service
}

var shared commons

func (c *commons) Cleanup(f func()) { c.cleanUps = append(c.cleanUps, f) }

func (c *commons) TempDir() string {
	dir, err := os.MkdirTemp("", "service")
	if err != nil {
		c.Fatal(err)
	}
	c.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

func (c *commons) join(t *testing.T) [2]*servertest.Service {
	c.lock.Lock()
	defer c.lock.Unlock()
	if c.users == 0 {
		c.TB = t
		first := servertest.Start(c)
		c.replicas = [2]*servertest.Service{first, first.Replica()}
	}
	c.users++
	t.Cleanup(func() {
		c.lock.Lock()
		defer c.lock.Unlock()
		if c.users--; c.users == 0 {
			c.TB = t
			for _, cleanUp := range slices.Backward(c.cleanUps) {
				cleanUp()
			}
			c.cleanUps = nil
		}
	})
	return c.replicas
}

// must takes a call's results, and ends the test if it failed.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		succeed(t, err)
		return value
	}
}

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// refused takes a call's results, and expects a refusal with the code whose detail has each of the words.
func refused(results ...any) func(t *testing.T, code string, words ...string) {
	return func(t *testing.T, code string, words ...string) {
		t.Helper()
		err, _ := results[len(results)-1].(error)
		p, ok := errors.AsType[*openapi.Problem](err)
		// All tests come from one address, so any failed authentication may be the one that is over the limit.
		if !ok || p.Code != code && (code != "unauthenticated" || p.Code != "rate_limited") {
			t.Errorf("want a refusal as %s, got: %v", code, cmp.Or(err, errors.New("success")))
			return
		}
		mentions(t, p.Detail, words...)
	}
}

// isRefusal is for a call that may be refused. Any other failure ends the test.
func isRefusal(t *testing.T, err error) bool {
	t.Helper()
	if p, ok := errors.AsType[*openapi.Problem](err); err != nil && (!ok || p.Status >= 500) {
		t.Fatal(err)
	}
	return err != nil
}

func mentions(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q is missing from: %s", word, text)
		}
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

// inOrder and sameSet compare lists of text.
func inOrder(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

func sameSet(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	inOrder(t, what, slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))...)
}

func each[T any](items []T, text func(T) string) []string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = text(item)
	}
	return texts
}

// eventually waits for the work of a background job.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(25 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting until %s", what)
		}
	}
}

// together makes n calls at once, and returns their results in order.
func together[T any](n int, call func(i int) (T, error)) ([]T, []error) {
	values, errs := make([]T, n), make([]error, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { values[i], errs[i] = call(i) })
	}
	calls.Wait()
	return values, errs
}
