package pki

import (
	"fmt"
	"strings"
)

// A Reason is why a certificate was revoked (RFC 5280, section 5.3.1).
type Reason int

// The reasons that other rules refer to.
const (
	KeyCompromise        Reason = 1
	CessationOfOperation Reason = 5
)

// reasons leaves out those that are about CAs, and the hold, which could be undone.
var reasons = map[Reason]string{
	0: "unspecified", KeyCompromise: "keyCompromise", 3: "affiliationChanged", 4: "superseded",
	CessationOfOperation: "cessationOfOperation", 9: "privilegeWithdrawn",
}

func (r Reason) String() string { return reasons[r] }

// ParseReason reads a reason's name in any letter case, with or without separators. Empty text is "unspecified".
func ParseReason(text string) (Reason, error) {
	word := strings.NewReplacer("-", "", "_", "", " ", "").Replace(text)
	for reason, name := range reasons {
		if strings.EqualFold(word, name) || word == "" && reason == 0 {
			return reason, nil
		}
	}
	return 0, fmt.Errorf("reason %.40q is unknown; use unspecified, keyCompromise, affiliationChanged, superseded, cessationOfOperation or privilegeWithdrawn", text)
}
