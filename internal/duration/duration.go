// Package duration reads and writes lengths of time as the API, the commands and the agent's file spell them.
package duration

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

// Parse reads a positive duration, such as "90d", "24h", "15m" or "1d12h".
func Parse(text string) (time.Duration, error) {
	invalid := fmt.Errorf("%.40q is not a duration; write a positive number with a unit, such as 90d, 24h or 15m", text)
	rest := strings.ToLower(strings.TrimSpace(text))
	var total time.Duration
	if count, after, found := strings.Cut(rest, "d"); found {
		days, err := strconv.ParseUint(count, 10, 16)
		if err != nil {
			return 0, invalid
		}
		total, rest = time.Duration(days)*day, after
	}
	if rest != "" {
		d, err := time.ParseDuration(rest)
		if err != nil || d < 0 {
			return 0, invalid
		}
		total += d
	}
	if total <= 0 {
		return 0, invalid
	}
	return total, nil
}

// Format writes d in the largest unit that holds it exactly.
func Format(d time.Duration) string {
	switch {
	case d > day && d%day == 0:
		return fmt.Sprintf("%dd", d/day)
	case d%time.Hour == 0:
		return fmt.Sprintf("%dh", d/time.Hour)
	case d%time.Minute == 0:
		return fmt.Sprintf("%dm", d/time.Minute)
	}
	return d.String()
}
