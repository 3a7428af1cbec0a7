package api

import (
	"net/http"
	"strings"

	"sigs.k8s.io/yaml"

	"caserver/openapi"
)

type route struct{ method, pattern string }

// An operation is what the OpenAPI document says about a route.
type operation struct {
	id    string
	query []string
}

func readOperations() (map[route]operation, error) {
	type parameter struct {
		Name string
		Ref  string `json:"$ref"`
	}
	type described struct {
		OperationID string
		Parameters  []parameter
	}
	var spec struct {
		Paths      map[string]struct{ Get, Put, Post, Delete described }
		Components struct{ Parameters map[string]parameter }
	}
	if err := yaml.Unmarshal(openapi.Spec, &spec); err != nil {
		return nil, err
	}
	operations := map[route]operation{}
	for pattern, path := range spec.Paths {
		for method, d := range map[string]described{http.MethodGet: path.Get, http.MethodPut: path.Put, http.MethodPost: path.Post, http.MethodDelete: path.Delete} {
			op := operation{id: d.OperationID}
			for _, p := range d.Parameters {
				if p.Ref != "" {
					p = spec.Components.Parameters[strings.TrimPrefix(p.Ref, "#/components/parameters/")]
				}
				op.query = append(op.query, p.Name)
			}
			operations[route{method, pattern}] = op
		}
	}
	return operations, nil
}
