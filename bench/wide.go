package main

import (
	"cmp"
	"crypto/rand"
	"log"
	"slices"
	"strings"
	"time"
)

// A tour times one call of everything on one service. It leaves the service fit for another tour.
type tour struct {
	*service
	// id makes the names of what this tour creates its own.
	id    string
	steps []string
	times map[string][]time.Duration
}

// timed starts the clock, and returns what stops it: timed[T](t, "name")(call()).
func timed[T any](t *tour, name string) func(T, error) T {
	began := time.Now()
	return func(value T, err error) T {
		took := time.Since(began)
		if err != nil {
			fail("%s: %w", name, err)
		}
		if t.times[name] == nil {
			t.steps = append(t.steps, name)
		}
		t.times[name] = append(t.times[name], took)
		return value
	}
}

// time is timed for a call whose result is not needed.
func (t *tour) time(name string) func(any, error) any { return timed[any](t, name) }

// The beginnings of the names of steps that have a target.
const (
	revokeStep    = "revoke by serial"
	inventoryStep = "inventory"
	scrapeStep    = "scrape"
	rebuildStep   = "CRL, rebuilt"
	unchangedStep = "CRL, unchanged"
	consoleStep   = "console"
	treeStep      = "agent: a control-plane node's whole tree"
)

func (l *lab) goWide() {
	tours := []*tour{{service: l.serve(l.folder())}, {service: l.serveMillion()}}
	tours[0].seed(small)
	for _, t := range tours {
		t.times = map[string][]time.Duration{}
	}
	for round := range l.rounds {
		log.Println("round", round+1)
		for _, t := range tours {
			t.id = strings.ToLower(rand.Text()[:8])
			t.walkRoutes()
			t.walkSearches()
			t.walkConsole()
			t.walkCommands()
		}
	}

	var rows table
	few, most := tours[0].times, tours[1].times
	for _, step := range tours[1].steps {
		rows.add(step, span(median(few[step])), span(median(most[step])))
	}
	rows.print("Everything else", "Step", "10 nodes", "50,000 nodes")
	for _, target := range []struct {
		step  string
		limit time.Duration
	}{
		{revokeStep, 3 * time.Millisecond}, {inventoryStep, 20 * time.Millisecond}, {scrapeStep, 250 * time.Millisecond}, {rebuildStep, time.Second},
		{unchangedStep, 20 * time.Millisecond}, {consoleStep, 200 * time.Millisecond}, {treeStep, 500 * time.Millisecond},
	} {
		steps := slices.DeleteFunc(slices.Clone(tours[1].steps), func(step string) bool { return !strings.HasPrefix(step, target.step) })
		slowest := slices.MaxFunc(steps, func(a, b string) int { return cmp.Compare(median(most[a]), median(most[b])) })
		label := "At a million, "
		if len(steps) > 1 {
			label += "the slowest of " + number(len(steps)) + ": "
		}
		l.judgeTime(label+slowest, median(most[slowest]), target.limit)
	}
}
