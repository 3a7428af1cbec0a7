package console

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"caserver/internal/inventory"
	"caserver/internal/policy"
	"caserver/internal/store"
)

// The chart's heights are in pixels.
const (
	// barShare is how much of its step a bar fills.
	barShare   = 0.76
	plotHeight = 132
	// minBarHeight keeps one certificate visible beside thousands.
	minBarHeight = 3
)

// A span is a choice of how far the timeline looks ahead.
type span struct {
	inventory.Span
	Key, Name string
	// every is the number of steps between labels, which have the layout.
	every  int
	layout string
}

var spans = []span{
	{inventory.Span{Step: time.Hour, Steps: 49}, "48h", "48 hours", 6, "Mon 15:04"},
	{inventory.Span{Step: day, Steps: 31}, "30d", "30 days", 4, "2 Jan"},
	{inventory.Span{Step: day, Steps: 91}, "90d", "90 days", 14, "2 Jan"},
	{inventory.Span{Step: 7 * day, Steps: 54}, "1y", "12 months", 9, "Jan 2006"},
}

func parseSpan(text string) (span, error) {
	keys := store.Map(spans, func(s span) string { return s.Key })
	key, err := policy.ParseChoice("span", text, "90d", keys...)
	if err != nil {
		return span{}, err
	}
	return spans[slices.Index(keys, key)], nil
}

func (s span) describe(start time.Time) string {
	switch {
	case s.Step < day:
		return "in the hour from " + moment(start)
	case s.Step == day:
		return "on " + start.Format("Mon ") + date(start)
	}
	return "in the week from " + date(start)
}

// A timeline is the geometry of the chart. Widths are shares, so that it fits any screen without stretching its text.
type timeline struct {
	Span     span
	Spans    []span
	Total    int
	Height   int
	BarWidth string
	Bars     []bar
	Marks    []mark
	Ticks    []tick
	Rules    []rule
}

// A bar stands for the certificates that end in one step. Those that are due are its foot.
type bar struct {
	X, Link, Label           string
	Y, Height, DueY, DueSize int
}

// A mark stands for the CAs that end in one step.
type mark struct {
	X, Link, Label string
	Level          inventory.Level
}

type tick struct{ X, Label string }

type rule struct{ Y, Value int }

func drawTimeline(survey *inventory.Survey, s span, cluster string, now time.Time) timeline {
	t := timeline{Span: s, Spans: spans, Height: plotHeight, BarWidth: share(barShare, float64(s.Steps))}
	top := roundUp(slices.MaxFunc(survey.Slots, func(a, b store.Slot) int { return cmp.Compare(a.Count, b.Count) }).Count)
	t.Rules = []rule{{0, top}, {plotHeight / 2, top / 2}}
	height := func(n int) int { return max(min(n, 1)*minBarHeight, n*plotHeight/top) }
	authorities := survey.Authorities
	for i, slot := range survey.Slots {
		x, from, until := share(i, s.Steps), slot.Start, slot.Start.Add(s.Step)
		middle := share(float64(i)+barShare/2, float64(s.Steps))
		if i == 0 {
			from, t.Ticks = now, []tick{{middle, "Now"}}
		} else if i%s.every == 0 && i+s.every/2 <= s.Steps {
			t.Ticks = append(t.Ticks, tick{middle, slot.Start.Format(s.layout)})
		}
		if t.Total += slot.Count; slot.Count > 0 {
			b := bar{
				X: x, Link: link("/expiry", "cluster", cluster, "from", stamp(from), "until", stamp(until)),
				Label: count(slot.Count, "certificate") + " " + s.describe(slot.Start), Height: height(slot.Count), DueSize: height(slot.Due),
			}
			if b.Y, b.DueY = plotHeight-b.Height, plotHeight-b.DueSize; slot.Due > 0 {
				b.Label += ", " + number(slot.Due) + " due"
			}
			t.Bars = append(t.Bars, b)
		}
		ending, _ := slices.BinarySearchFunc(authorities, until, func(a inventory.AuthorityEnd, t time.Time) int { return a.NotAfter.Compare(t) })
		if ending > 0 {
			t.Marks = append(t.Marks, markOf(authorities[:ending], middle))
		}
		authorities = authorities[ending:]
	}
	return t
}

func markOf(ends []inventory.AuthorityEnd, x string) mark {
	first := ends[0]
	label := fmt.Sprintf("The %s CA of %s, on %s", first.CA, first.Cluster, date(first.NotAfter))
	if len(ends) > 1 {
		label += ", and " + count(len(ends)-1, "other")
	}
	return mark{X: x, Link: link("/clusters/" + first.Cluster + "/cas/" + first.CA), Label: label, Level: first.Level}
}

// roundUp gives a top for the scale whose half is a round number too.
func roundUp(n int) int {
	for size := 1; ; size *= 10 {
		for _, top := range []int{2, 4, 6, 8, 10} {
			if top*size >= n {
				return top * size
			}
		}
	}
}
