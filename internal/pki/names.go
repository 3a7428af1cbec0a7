package pki

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

// ParseIP reads an address in any spelling. An IPv4 address mapped into IPv6 is that IPv4 address.
func ParseIP(text string) (netip.Addr, error) {
	ip, err := netip.ParseAddr(strings.Trim(text, "[] \t\r\n"))
	if err != nil || ip.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("%.64q is not an IP address", text)
	}
	return ip.Unmap(), nil
}

// IsIP reports whether ParseIP would accept text.
func IsIP(text string) bool {
	if !strings.Contains(text, ":") && strings.Trim(text, "0123456789. \t\r\n[]") != "" {
		return false
	}
	_, err := ParseIP(text)
	return err == nil
}

// ParseDNSName normalises a host name: lower case, no trailing dot, and Punycode for other scripts.
// A leading "*." is kept.
func ParseDNSName(text string) (string, error) {
	name, wildcard := strings.CutPrefix(strings.TrimSuffix(strings.TrimSpace(text), "."), "*.")
	name, err := normaliseHost(name)
	if err != nil {
		return "", fmt.Errorf("%.80q is not a DNS name: %w", text, err)
	}
	if wildcard {
		name = "*." + name
	}
	return name, nil
}

var hosts = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.CheckHyphens(false))

func normaliseHost(name string) (string, error) {
	if len(name) > 1024 {
		return "", errors.New("it is longer than 253 characters")
	}
	// ToASCII would encode a broken byte as U+FFFD.
	broken := !utf8.ValidString(name)
	name, err := hosts.ToASCII(name)
	switch {
	case err != nil || broken:
		return "", errors.New("only letters, digits, hyphens and dots are allowed")
	case len(name) > 253:
		return "", errors.New("it is longer than 253 characters")
	}
	var last string
	for label := range strings.SplitSeq(name, ".") {
		badLength := label == "" || len(label) > 63
		if badLength || label[0] == '-' || label[len(label)-1] == '-' {
			return "", errors.New("each label has 1 to 63 characters, and no hyphen at either end")
		}
		last = label
	}
	if strings.Trim(last, "0123456789") == "" {
		return "", errors.New("it ends in a number, like an IP address")
	}
	return name, nil
}

// ParseHost normalises a DNS name or an IP address.
func ParseHost(text string) (string, error) {
	if IsIP(text) {
		ip, err := ParseIP(text)
		return ip.String(), err
	}
	return ParseDNSName(text)
}

// Texts writes addresses or prefixes as text. The result is never nil.
func Texts[T interface{ String() string }](values []T) []string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = value.String()
	}
	return texts
}
