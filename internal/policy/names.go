package policy

import (
	"crypto/x509"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"caserver/internal/duration"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// maxNames bounds every list of names, patterns or roles, and the SANs of one certificate.
const maxNames = 256

// Names are the normalised subject alternative names of a certificate.
type Names struct {
	DNS  []string
	IPs  []netip.Addr
	URIs []string
}

// NamesOf reads the names of a certificate.
func NamesOf(certificate *x509.Certificate) Names {
	names := Names{DNS: certificate.DNSNames, URIs: pki.Texts(certificate.URIs)}
	for _, raw := range certificate.IPAddresses {
		ip, _ := netip.AddrFromSlice(raw)
		names.IPs = append(names.IPs, ip.Unmap())
	}
	return names
}

// add takes normalised DNS names and addresses.
func (n *Names) add(hosts ...string) {
	for _, host := range hosts {
		if pki.IsIP(host) {
			n.IPs = appendNew(n.IPs, netip.MustParseAddr(host))
		} else {
			n.DNS = appendNew(n.DNS, host)
		}
	}
}

// All lists the names as text, DNS names first.
func (n Names) All() []string {
	return slices.Concat(n.DNS, pki.Texts(n.IPs), n.URIs)
}

func appendNew[T comparable](list []T, values ...T) []T {
	for _, value := range values {
		if !slices.Contains(list, value) {
			list = append(list, value)
		}
	}
	return list
}

// shortForm is the first label of a DNS name with several, or "".
func shortForm(name string) string {
	first, _, several := strings.Cut(name, ".")
	if !several || pki.IsIP(name) || first == "localhost" || strings.Trim(first, "0123456789") == "" {
		return ""
	}
	return first
}

// parseList normalises one list field of a request, dropping repeats.
func parseList[T comparable](field string, texts []string, parse func(string) (T, error)) ([]T, error) {
	if len(texts) > maxNames {
		return nil, problem.New(problem.Invalid, "%s has %d entries; the limit is %d", field, len(texts), maxNames)
	}
	var values []T
	for _, text := range texts {
		value, err := parse(text)
		if err != nil {
			return nil, problem.New(problem.Invalid, "%s: %v", field, err)
		}
		values = appendNew(values, value)
	}
	return values, nil
}

var label = regexp.MustCompile(`^[a-z0-9]([a-z0-9._-]{0,46}[a-z0-9])?$`)

// ParseLabel normalises the name of a cluster, CA, profile, role or service.
func ParseLabel(what, text string) (string, error) {
	name := strings.ToLower(strings.TrimSpace(text))
	if !label.MatchString(name) {
		return "", problem.New(problem.Invalid, "%.60q cannot name a %s; use up to 48 letters, digits, hyphens, dots and underscores, with a letter or digit at each end", text, what)
	}
	return name, nil
}

// ParseLabels normalises a list of roles or profiles.
func ParseLabels(what string, texts []string) ([]string, error) {
	return parseList(what+"s", texts, func(text string) (string, error) { return ParseLabel(what, text) })
}

// CheckText accepts one line of printable text.
func CheckText(field, text string, maxLength int) error {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return problem.New(problem.Invalid, "%s %.60q has a character that cannot be printed; remove it", field, text)
	}
	if utf8.RuneCountInString(text) > maxLength {
		return problem.New(problem.Invalid, "%s %.30q… is longer than %d characters; shorten it", field, text, maxLength)
	}
	return nil
}

// ParseDuration reads a duration field, which is zero when left out.
func ParseDuration(field, text string) (time.Duration, error) {
	if text == "" {
		return 0, nil
	}
	d, err := duration.Parse(text)
	if err != nil {
		return 0, problem.New(problem.Invalid, "%s: %v", field, err)
	}
	if d < time.Second {
		return 0, problem.New(problem.Invalid, "%s must be at least 1s", field)
	}
	return d.Truncate(time.Second), nil
}

// ParseChoice reads one of a fixed set of words in any letter case. Empty text gives the fallback.
func ParseChoice[T ~string](field string, text, fallback T, choices ...T) (T, error) {
	if text == "" {
		return fallback, nil
	}
	words := make([]string, len(choices))
	for i, choice := range choices {
		if strings.EqualFold(strings.TrimSpace(string(text)), string(choice)) {
			return choice, nil
		}
		words[i] = string(choice)
	}
	return "", problem.New(problem.Invalid, "%s %.40q is unknown; use one of: %s", field, text, strings.Join(words, ", "))
}

// ParseRanges reads CIDR prefixes. A bare address is a range of one.
func ParseRanges(field string, texts []string) ([]netip.Prefix, error) {
	return parseList(field, texts, func(text string) (netip.Prefix, error) {
		if ip, err := pki.ParseIP(text); err == nil {
			return netip.PrefixFrom(ip, ip.BitLen()), nil
		}
		prefix, err := netip.ParsePrefix(strings.TrimSpace(text))
		if err != nil || prefix.Addr().Is4In6() {
			return prefix, problem.New(problem.Invalid, "%.64q is not a range such as 192.0.2.0/24", text)
		}
		return prefix.Masked(), nil
	})
}

func inRanges(ranges []netip.Prefix, ip netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return r.Contains(ip) })
}

// ParseNamePatterns normalises patterns of DNS names.
func ParseNamePatterns(field string, texts []string) ([]string, error) {
	return parseList(field, texts, func(text string) (string, error) {
		labels := strings.Split(strings.TrimSuffix(strings.TrimSpace(text), "."), ".")
		probe := slices.Clone(labels)
		for i, label := range labels {
			if label != "**" && strings.Contains(label, "**") {
				return "", problem.New(problem.Invalid, "in %.80q, ** must be a whole label", text)
			}
			probe[i] = strings.ReplaceAll(label, "*", "x")
		}
		name, err := pki.ParseDNSName(strings.Join(probe, "."))
		normal := strings.Split(name, ".")
		if err != nil || len(normal) != len(labels) {
			return "", problem.New(problem.Invalid, "%.80q is not a pattern of DNS names such as *.db.example.com", text)
		}
		for i, label := range labels {
			if strings.Contains(label, "*") {
				normal[i] = strings.ToLower(label)
			}
		}
		return strings.Join(normal, "."), nil
	})
}

func matchesAny(patterns []string, name string) bool {
	labels := strings.Split(name, ".")
	return slices.ContainsFunc(patterns, func(pattern string) bool { return matchLabels(strings.Split(pattern, "."), labels) })
}

// matchLabels tracks every position that the pattern can have reached, so that several ** cost no backtracking.
func matchLabels(pattern, labels []string) bool {
	reached := make([]bool, len(labels)+1)
	reached[0] = true
	for _, part := range pattern {
		for i := len(labels); i > 0; i-- {
			reached[i] = reached[i-1] && (part == "**" || matchLabel(part, labels[i-1]))
		}
		reached[0] = false
		for i := 1; part == "**" && i < len(labels); i++ {
			reached[i+1] = reached[i+1] || reached[i]
		}
	}
	return reached[len(labels)]
}

// onlyStar leaves * as the one character that path.Match treats specially.
var (
	onlyStar = strings.NewReplacer(`\`, `\\`, "?", `\?`, "[", `\[`, "/", "\x00")
	noSlash  = strings.NewReplacer("/", "\x00")
)

func matchLabel(pattern, label string) bool {
	if pattern == "*" || !strings.Contains(pattern, "*") {
		return pattern == label || pattern == "*" && label != ""
	}
	matched, _ := path.Match(onlyStar.Replace(pattern), noSlash.Replace(label))
	return matched
}
