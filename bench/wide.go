package main

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"log"
	"slices"
	"strings"
	"time"

	"caserver/internal/server"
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

// tours are of a small service and of the large one.
type tours [2]*tour

func (l *lab) startTours() tours {
	both := tours{{service: l.serve(l.folder())}, {service: l.serveMillion()}}
	both[0].seed(small)
	both[1].catchUp()
	for _, t := range both {
		t.times = map[string][]time.Duration{}
	}
	return both
}

func (both tours) print(title string) {
	var rows table
	for _, step := range both[1].steps {
		rows.add(step, span(median(both[0].times[step])), span(median(both[1].times[step])))
	}
	rows.print(title, "Step", "10 nodes", "50,000 nodes")
}

// timeStorage runs once each of the commands that reach the database without the service.
func (l *lab) timeStorage() {
	both := l.startTours()
	for _, t := range both {
		s := &shell{tour: t, dir: l.folder(), variables: map[string]string{"DIR": t.dir, "KEY": t.path(server.MasterKeyFile), "EMPTY": l.folder()}}
		s.run(`
			backup all.backup --data-dir DIR
			restore all.backup --data-dir EMPTY --master-key-file KEY
			master-key list --data-dir DIR
			master-key rotate --data-dir DIR
			recover-admin --data-dir DIR`)
	}
	both.print("Storage")
}

func (l *lab) goWide() {
	both := l.startTours()
	for round := range l.rounds {
		log.Println("round", round+1)
		for _, t := range both {
			t.id = strings.ToLower(rand.Text()[:8])
			t.walkRoutes()
			t.walkSearches()
			t.walkConsole()
			t.walkCommands()
		}
	}

	both.print("Everything else")
	times := both[1].times
	for _, target := range []struct {
		step  string
		limit time.Duration
	}{
		{revokeStep, 10 * time.Millisecond}, {inventoryStep, 150 * time.Millisecond}, {scrapeStep, 250 * time.Millisecond}, {rebuildStep, time.Second},
		{unchangedStep, 20 * time.Millisecond}, {consoleStep, 200 * time.Millisecond}, {treeStep, 500 * time.Millisecond},
	} {
		steps := slices.DeleteFunc(slices.Clone(both[1].steps), func(step string) bool { return !strings.HasPrefix(step, target.step) })
		slowest := slices.MaxFunc(steps, func(a, b string) int { return cmp.Compare(median(times[a]), median(times[b])) })
		label := "At a million, "
		if len(steps) > 1 {
			over := slices.DeleteFunc(slices.Clone(steps), func(step string) bool { return median(times[step]) < target.limit })
			label += fmt.Sprintf("the slowest of %d (%d over): ", len(steps), len(over))
		}
		l.judgeTime(label+slowest, median(times[slowest]), target.limit)
	}
}
