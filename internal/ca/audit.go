package ca

import "time"

// An Actor is who causes a change, and from which address.
type Actor struct {
	Name   string
	Source string
}

// ServiceActor is the actor of what the service does by itself.
var ServiceActor = Actor{Name: "caserver"}

// An AuditEvent is one change, key read or refusal.
type AuditEvent struct {
	Time                   time.Time
	Cluster                string
	Actor, Source          string
	Action, Target, Detail string
}
