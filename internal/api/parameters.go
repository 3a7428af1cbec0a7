package api

import (
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/go-chi/chi/v5"

	"caserver/internal/policy"
	"caserver/internal/problem"
)

func plainText(text string) bool {
	return utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) })
}

// normalisePath rewrites the route's parameters in place, so that the guard and the handler see the same names.
func normalisePath(r *http.Request, params *chi.RouteParams) (err error) {
	for i, key := range params.Keys {
		value := params.Values[i]
		if r.URL.RawPath != "" {
			value, _ = url.PathUnescape(value)
		}
		switch key {
		case "cluster", "profile":
			value, err = policy.ParseLabel(key, value)
		case "ca":
			value, err = policy.ParseLabel("CA", value)
		case "node":
			value, err = policy.ParseNodeName(value)
		default:
			if !plainText(value) || strings.Contains(value, "%") {
				err = problem.New(problem.BadRequest, "the %s in the path holds characters that it cannot have", key)
			}
		}
		if err != nil {
			return err
		}
		params.Values[i] = value
	}
	return nil
}

// checkQuery refuses what would otherwise be ignored, since a mistyped filter or ttl changes the result.
func checkQuery(r *http.Request, known []string) error {
	if r.URL.RawQuery == "" {
		return nil
	}
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return problem.New(problem.BadRequest, "the query cannot be read; join parameters with & and percent-encode their values")
	}
	changed := false
	for _, name := range slices.Sorted(maps.Keys(query)) {
		switch values := query[name]; {
		case !slices.Contains(known, name):
			return problem.New(problem.BadRequest, "query parameter %.30q is unknown. This route takes: %s.", name, problem.List(known))
		case len(values) > 1 || !plainText(values[0]):
			return problem.New(problem.BadRequest, "query parameter %q must be given once, as plain UTF-8 text", name)
		// A bare switch must not read as left out, which would act for real, or leave a thief in.
		case isSwitch(name) && slices.Contains(strings.Split(r.URL.RawQuery, "&"), name):
			query.Set(name, "true")
			changed = true
		case values[0] == "":
			query.Del(name)
			changed = true
		}
	}
	if changed {
		r.URL.RawQuery = query.Encode()
	}
	return nil
}

func isSwitch(parameter string) bool { return parameter == "dry_run" || parameter == "compromised" }

func explainParameter(err error) error {
	if invalid, ok := errors.AsType[*InvalidParamFormatError](err); ok {
		want := "a whole number"
		if isSwitch(invalid.ParamName) {
			want = "true or false"
		}
		return problem.New(problem.BadRequest, "parameter %q must be %s", invalid.ParamName, want)
	}
	return problem.New(problem.BadRequest, "a parameter is missing or repeated; see /openapi.yaml")
}
