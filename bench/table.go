package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A table is rows of cells.
type table [][]string

func (t *table) add(cells ...string) { *t = append(*t, cells) }

func (t table) print(title string, headings ...string) {
	if len(t) == 0 {
		return
	}
	fmt.Printf("\n## %s\n\n| %s |\n|%s\n", title, strings.Join(headings, " | "), strings.Repeat("---|", len(headings)))
	for _, row := range t {
		fmt.Printf("| %s |\n", strings.Join(row, " | "))
	}
}

// judge records whether a target holds.
func (l *lab) judge(name, target string, holds bool, format string, args ...any) {
	verdict := "**missed**"
	if holds {
		verdict = "holds"
	}
	l.verdicts.add(name, target, fmt.Sprintf(format, args...), verdict)
}

// note records a figure that has no target.
func (l *lab) note(name, measured string) { l.verdicts.add(name, "", measured, "") }

func (l *lab) judgeTime(name string, took, limit time.Duration) {
	l.judge(name, "under "+span(limit), took < limit, "%s", span(took))
}

func percentile[T cmp.Ordered](values []T, percent int) T {
	return slices.Sorted(slices.Values(values))[min(len(values)*percent/100, len(values)-1)]
}

func median[T cmp.Ordered](values []T) T { return percentile(values, 50) }

// span writes a duration with about as many digits as a measurement is worth.
func span(d time.Duration) string {
	switch {
	case d >= time.Second:
		return strings.TrimSuffix(fmt.Sprintf("%.1f", d.Seconds()), ".0") + " s"
	case d >= 10*time.Millisecond:
		return fmt.Sprintf("%d ms", d.Round(time.Millisecond).Milliseconds())
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", d.Seconds()*1000), ".0") + " ms"
}

func number[T int | float64](value T) string {
	digits := fmt.Sprintf("%.0f", float64(value))
	for at := len(digits) - 3; at > 0; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}
