package inventory

import (
	"slices"
	"time"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

// stalledAfter is how long a rotation may stay in one phase, as in the alert rules.
const stalledAfter = 24 * time.Hour

// A Level says how much something needs a person.
type Level int

// The levels, from the least grave.
const (
	Good Level = iota
	// Busy is work in progress that endangers nothing.
	Busy
	Warning
	Critical
)

func (l Level) String() string { return [...]string{"good", "busy", "warning", "critical"}[l] }

// A Topic is what a finding is about.
type Topic int

// The first topics come with a count, those from AuthorityExpired on with a CA.
const (
	CertificatesExpired Topic = iota
	CertificatesDue
	AgentsSilent
	AgentsFailing
	RequestsWaiting
	AuthorityExpired
	AuthorityDue
	AuthorityUnsigned
	RotationStalled
	RotationRunning
)

// A Finding is one reason to look at a cluster.
type Finding struct {
	Topic Topic
	Level Level
	Count int
	CA    string
}

func (c ClusterHealth) findings(now time.Time) []Finding {
	found := slices.DeleteFunc([]Finding{
		{Topic: CertificatesExpired, Level: Critical, Count: c.Expired},
		{Topic: CertificatesDue, Level: Warning, Count: c.Due},
		{Topic: AgentsSilent, Level: Warning, Count: c.Silent},
		{Topic: AgentsFailing, Level: Warning, Count: c.Failing},
		{Topic: RequestsWaiting, Level: Busy, Count: c.Pending},
	}, func(f Finding) bool { return f.Count == 0 })
	for _, authority := range c.CAs {
		add := func(topic Topic, level Level) {
			found = append(found, Finding{Topic: topic, Level: level, CA: authority.Name})
		}
		worst := Good
		for _, end := range authorityEnds(authority, now) {
			worst = max(worst, end.Level)
		}
		switch worst {
		case Critical:
			add(AuthorityExpired, Critical)
		case Warning:
			add(AuthorityDue, Warning)
		}
		switch {
		case authority.Rotation.Running() && now.Sub(authority.Rotation.PhaseSince) > stalledAfter:
			add(RotationStalled, Warning)
		case authority.Rotation.Running():
			add(RotationRunning, Busy)
		case len(authority.Trusted()) == 0:
			add(AuthorityUnsigned, Busy)
		}
	}
	slices.SortStableFunc(found, func(a, b Finding) int { return int(b.Level - a.Level) })
	return found
}

// Urgency grades a certificate that is relied on: Warning once it is due, and Critical once it has expired.
func Urgency(profile string, notBefore, notAfter, now time.Time) Level {
	switch left := notAfter.Sub(now); {
	case left <= 0:
		return Critical
	case left <= pki.Notice(profile, notBefore, notAfter):
		return Warning
	}
	return Good
}

// Due reports whether a certificate should have been replaced by now, and was not.
func Due(c Record, now time.Time) bool {
	return c.State == ca.CertificateCurrent && !slices.Contains(ca.Unwatched, c.Profile) && Urgency(c.Profile, c.NotBefore, c.NotAfter, now) != Good
}

// A Condition sums up a node.
type Condition string

// Silent and Failing are what a Tally counts: only an agent that stays running is expected to report.
const (
	Revoked    Condition = "revoked"
	Unreported Condition = "no report"
	Reported   Condition = "reported"
	Silent     Condition = "silent"
	Failing    Condition = "failing"
	Reporting  Condition = "reporting"
)

// ConditionOf judges a node by its last report.
func ConditionOf(n ca.ReportedNode, now time.Time) Condition {
	switch {
	case n.Revoked:
		return Revoked
	case n.Report == nil:
		return Unreported
	case n.Report.Agent == "":
		return Reported
	case now.Sub(n.ReportedAt) > ca.SilentAfter:
		return Silent
	case len(n.Report.Problems) > 0:
		return Failing
	}
	return Reporting
}
