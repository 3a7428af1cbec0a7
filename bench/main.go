// Command bench measures a real caserver serve beside Vault and cfssl, and prints its findings as Markdown.
//
// It fails if a request fails, a certificate does not verify, or an acknowledged one is not stored. A missed
// target is only marked, since that depends on the machine. It reads /proc, so it needs Linux.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"
)

// A part is a group of measurements that can run on its own.
type part struct {
	name string
	run  func(*lab)
}

// parts are in the order in which they run.
var parts = []part{
	{"signing", (*lab).compareSigning},
	{"overload", (*lab).overload},
	{"fleet", (*lab).simulateFleet},
	{"wide", (*lab).goWide},
	{"descent", (*lab).endDescendants},
	{"memory", (*lab).soak},
	{"storage", (*lab).timeStorage},
}

type options struct {
	dir                string
	rounds             int
	turn, poll, memory time.Duration
	match              string
}

func main() {
	if settings := os.Getenv(bareVariable); settings != "" {
		serveBare(decode[bareSettings]([]byte(settings)))
	}
	log.SetFlags(log.Ltime)
	var o options
	only := flag.String("parts", "signing,overload,fleet,wide,descent,memory", "the parts to run, of these and storage")
	flag.StringVar(&o.match, "match", "", "in part signing, run only the rows that this regular expression matches")
	flag.StringVar(&o.dir, "dir", "", "keep the million certificates in this folder, and use them again if they are there")
	flag.IntVar(&o.rounds, "rounds", 5, "how often each measurement is made; the median counts")
	flag.DurationVar(&o.turn, "turn", 500*time.Millisecond, "about how long a contestant signs at a time; it has three turns for each round")
	flag.DurationVar(&o.poll, "poll", 30*time.Second, "how long the polling agents are watched")
	flag.DurationVar(&o.memory, "memory", 5*time.Minute, "how long memory is watched under load")
	flag.Parse()
	chosen := strings.Split(*only, ",")
	unknown := func(name string) bool {
		return !slices.ContainsFunc(parts, func(p part) bool { return p.name == name })
	}
	if flag.NArg() > 0 || o.rounds < 1 || slices.ContainsFunc(chosen, unknown) {
		flag.Usage()
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	l := &lab{options: o, ctx: ctx}
	err := attempt(func() {
		defer l.scope()()
		l.open()
		for _, p := range parts {
			if slices.Contains(chosen, p.name) {
				log.Println("part", p.name)
				l.runPart(p)
			}
		}
	})
	l.verdicts.print("Targets", "Case", "Target", "Measured", "Verdict")
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}
