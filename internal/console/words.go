package console

import (
	"fmt"
	"strings"
	"time"

	"al.essio.dev/pkg/shellescape"
	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"caserver/internal/ca"
	"caserver/internal/inventory"
)

const day = 24 * time.Hour

var english = message.NewPrinter(language.English)

func number(n int) string { return english.Sprint(n) }

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}

// sentence gives a capital to a problem's detail, which is written to follow its code. The name of a field stays as it is.
func sentence(text string) string {
	first, _, _ := strings.Cut(text, " ")
	startsLower := first != "" && text[0] >= 'a' && text[0] <= 'z'
	if !startsLower || strings.Contains(first, "_") {
		return text
	}
	return strings.ToUpper(text[:1]) + text[1:]
}

func date(t time.Time) string   { return t.UTC().Format("2 Jan 2006") }
func moment(t time.Time) string { return t.UTC().Format("2 Jan 2006, 15:04 UTC") }
func stamp(t time.Time) string  { return t.UTC().Format(time.RFC3339) }

// relative writes how far a time is from now, in the largest unit of which there are two.
func relative(t, now time.Time) string {
	span, size, unit := t.Sub(now).Abs(), time.Minute, "minute"
	switch {
	case span >= 2*365*day:
		size, unit = 365*day, "year"
	case span >= 2*day:
		size, unit = day, "day"
	case span >= 2*time.Hour:
		size, unit = time.Hour, "hour"
	case span < time.Minute && t.Sub(now) > time.Second:
		return "in under a minute"
	case span < time.Minute:
		return "just now"
	}
	text := count(int(span.Round(size)/size), unit)
	if t.Before(now) {
		return text + " ago"
	}
	return "in " + text
}

// share writes a part of a whole as a length in SVG, which unlike a style the content security policy allows.
func share[N int | float64](part, whole N) string {
	if whole <= 0 {
		return "100%"
	}
	return fmt.Sprintf("%.2f%%", 100*min(1, max(0, float64(part)/float64(whole))))
}

// command writes a line for a shell. The words are the console's own; each argument stays one word, whatever it holds.
func command(words string, arguments ...string) string {
	return strings.TrimSpace("caserver " + words + " " + shellescape.QuoteCommand(arguments))
}

// A remark is a finding in words, with the page that says more.
type remark struct{ Text, Link string }

func describeFinding(cluster string, f inventory.Finding) remark {
	at := link("/clusters/" + cluster)
	ca, nodes := at+"/cas/"+f.CA, at+"/nodes?show=attention"
	switch f.Topic {
	case inventory.CertificatesExpired:
		return remark{number(f.Count) + " expired", link("/expiry", "cluster", cluster, "show", "expired")}
	case inventory.CertificatesDue:
		return remark{number(f.Count) + " due", link("/expiry", "cluster", cluster, "show", "due")}
	case inventory.AgentsSilent:
		return remark{count(f.Count, "silent agent"), nodes}
	case inventory.AgentsFailing:
		return remark{count(f.Count, "failing agent"), nodes}
	case inventory.RequestsWaiting:
		return remark{number(f.Count) + " to approve", at + "/requests"}
	case inventory.AuthorityExpired:
		return remark{f.CA + " CA expired", ca}
	case inventory.AuthorityDue:
		return remark{f.CA + " CA due", ca}
	case inventory.AuthorityUnsigned:
		return remark{f.CA + " CA awaits its root", ca}
	case inventory.RotationStalled:
		return remark{f.CA + " rotation stalled", ca}
	}
	return remark{f.CA + " rotating", ca}
}

func describeTrust(state ca.TrustState) string {
	return map[ca.TrustState]string{
		ca.TrustStateUntrusted: "Not trusted everywhere",
		ca.TrustStateUnused:    "Trusted, not in use",
		ca.TrustStateInUseAny:  "Used by some holders",
		ca.TrustStateInUseAll:  "Used by every holder",
		ca.TrustStatePhaseOut:  "Still trusted, no longer used",
	}[state]
}
