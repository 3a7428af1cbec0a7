package ca

import (
	"time"

	"caserver/internal/pki"
)

// A Phase is how far a rotation has come. It is named for the state that it has put a generation in.
type Phase string

const (
	// PhasePending waits for an outside root to sign the new generation.
	PhasePending Phase = "pending"
	// PhaseStaged waits for every node to trust the new generation.
	PhaseStaged Phase = "staged"
	// PhaseActive waits for every holder to use a certificate of the new generation.
	PhaseActive Phase = "active"
	// PhaseRetired waits for every node to stop trusting the old generation.
	PhaseRetired Phase = "retired"
	PhaseDone    Phase = "done"
	PhaseAborted Phase = "aborted"
)

// A RotationMode says whether the new generation has a new key, or only a new certificate.
type RotationMode string

const (
	ModeReplace RotationMode = "replace"
	ModeRenew   RotationMode = "renew"
)

// A Rotation is the state of one change of generation.
type Rotation struct {
	Mode        RotationMode `json:"mode"`
	Phase       Phase        `json:"phase"`
	From        int          `json:"from"`
	To          int          `json:"to"`
	Manual      bool         `json:"manual,omitempty"`
	Compromised bool         `json:"compromised,omitempty"`
	RolledBack  bool         `json:"rolled_back,omitempty"`
	// Together marks the rotations of a cluster that started at the same moment, and step together.
	Together   bool      `json:"together,omitempty"`
	Warnings   []string  `json:"warnings,omitempty"`
	StartedAt  time.Time `json:"started_at"`
	PhaseSince time.Time `json:"phase_since"`
}

// Running reports whether there is a rotation that has not ended.
func (r *Rotation) Running() bool {
	return r != nil && r.Phase != PhaseDone && r.Phase != PhaseAborted
}

// A TrustState sums up who trusts a generation, and who uses its certificates.
type TrustState string

const (
	TrustStateUntrusted TrustState = "UNTRUSTED"
	TrustStateUnused    TrustState = "TRUSTED_UNUSED"
	TrustStateInUseAny  TrustState = "TRUSTED_IN_USE_ANY"
	TrustStateInUseAll  TrustState = "TRUSTED_IN_USE_ALL"
	TrustStatePhaseOut  TrustState = "PHASE_OUT"
)

// Evidence is what is known about who trusts and uses a CA's generations.
type Evidence struct {
	Nodes []*NodeStatus
	// Others counts, by generation ID, the current certificates of holders that are not nodes.
	Others map[int64]int
	// Unrenewed are the first of those that the active key did not sign.
	Unrenewed []Holder
}

// A NodeStatus is what a node that is not revoked has reported about one CA.
type NodeStatus struct {
	Name  string
	Roles []string
	// Imported says that the node may use certificates that are not on record.
	Imported bool
	// ReportedAt is zero if the node never reported.
	ReportedAt   time.Time
	Trusts       []string
	SigningKeyID string
	Problem      string
	// HasAgent says that an agent stays running on the node.
	HasAgent bool
	Programs []Program
	Leaves   []Leaf
}

// A Leaf is a profile of the CA that a node holds or reports an unexpired certificate for.
type Leaf struct {
	Profile string
	// Issued is the generation ID of the newest certificate, or zero if none is on record.
	Issued int64
	// Reported is the serial that the report names, if any. InUse is its generation ID, or zero if it is not on record.
	Reported pki.Serial
	InUse    int64
}

// A Holder is a machine, service or person, as the owner of a certificate of one profile.
type Holder struct{ Name, Profile string }
