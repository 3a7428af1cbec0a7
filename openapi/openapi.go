// Package openapi holds the API description and the Go types of its requests and replies.
package openapi

import (
	_ "embed"
	"fmt"
)

//go:generate go tool -modfile=../tools/go.mod oapi-codegen -config codegen.yaml openapi.yaml

// Spec is the OpenAPI document from which the routes, the types and the client are generated.
//
//go:embed openapi.yaml
var Spec []byte

// The node roles that built-in profiles name. A custom profile may name any other label.
const (
	ControlPlane = "control-plane"
	Etcd         = "etcd"
	Worker       = "worker"
)

func (p *Problem) Error() string {
	return fmt.Sprintf("%d %s: %s", p.Status, p.Code, p.Detail)
}
