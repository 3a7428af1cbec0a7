package pki

import (
	"fmt"
	"strings"
)

// A Reason is why a certificate was revoked (RFC 5280, section 5.3.1).
type Reason int

// The reasons leave out those that are about CAs, and the hold, which could be undone.
const (
	Unspecified          Reason = 0
	KeyCompromise        Reason = 1
	AffiliationChanged   Reason = 3
	Superseded           Reason = 4
	CessationOfOperation Reason = 5
	PrivilegeWithdrawn   Reason = 9
)

var reasons = map[Reason]string{
	Unspecified: "unspecified", KeyCompromise: "keyCompromise", AffiliationChanged: "affiliationChanged", Superseded: "superseded",
	CessationOfOperation: "cessationOfOperation", PrivilegeWithdrawn: "privilegeWithdrawn",
}

func (r Reason) String() string { return reasons[r] }

// ParseReason reads a reason's name in any letter case, with or without separators. Empty text is "unspecified".
func ParseReason(text string) (Reason, error) {
	word := strings.NewReplacer("-", "", "_", "", " ", "").Replace(text)
	for reason, name := range reasons {
		if strings.EqualFold(word, name) || word == "" && reason == Unspecified {
			return reason, nil
		}
	}
	return 0, fmt.Errorf("reason %.40q is unknown; use unspecified, keyCompromise, affiliationChanged, superseded, cessationOfOperation or privilegeWithdrawn", text)
}
