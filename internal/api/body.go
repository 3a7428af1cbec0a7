package api

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"reflect"
	"strings"
	"time"

	"caserver/internal/edge"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/openapi"
)

// The limits on a request's body.
const (
	largestBody   = 64 << 10
	largestImport = 16 << 20
	// largestUnseen is the most that is set aside for a body on the word of its Content-Length.
	largestUnseen = 4 << 10
	// mostValues bounds what a body grows to when decoded, where {} can take a hundred bytes and more.
	mostValues = 250_000
)

func readBody(w http.ResponseWriter, r *http.Request, limit int64) ([]byte, error) {
	var body []byte
	err := error(&http.MaxBytesError{})
	if r.ContentLength >= 0 && r.ContentLength <= min(limit, largestUnseen) {
		body = make([]byte, r.ContentLength)
		_, err = io.ReadFull(r.Body, body)
	} else if r.ContentLength <= limit {
		body, err = io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	}
	if errors.As(err, new(*http.MaxBytesError)) {
		w.Header().Set("Connection", "close")
		return nil, problem.New(problem.TooLarge, "the body is larger than %d KiB. Check that it is the right file.", limit>>10)
	} else if err != nil {
		return nil, problem.New(problem.BadRequest, "the body did not arrive whole and in time. Send it again.")
	}
	return body, nil
}

// decode reads a JSON body under any content type, since curl's default is a form's. It answers a bad one itself.
func decode[T any](a *API, w http.ResponseWriter, r *http.Request) (value T, ok bool) {
	limit := int64(largestBody)
	switch any(value).(type) {
	case openapi.ClusterImport, openapi.NodeImport:
		limit = largestImport
		http.NewResponseController(w).SetReadDeadline(time.Now().Add(edge.RequestTimeout))
	}
	body, err := readBody(w, r, limit)
	if err == nil && len(bytes.TrimSpace(body)) == 0 && !mayBeEmpty(value) {
		err = problem.New(problem.BadRequest, "the body is empty. Send a JSON object, or {} if every field is to have its default.")
	}
	if err == nil {
		err = parseJSON(body, &value)
	}
	if err != nil {
		a.fail(w, r, cmp.Or(a.confirm(w.(*exchange), r), err))
	}
	return value, err == nil
}

// mayBeEmpty says where no body reads as an empty object. Elsewhere a script's unset variable would erase a record.
func mayBeEmpty(value any) bool {
	switch value.(type) {
	case openapi.RevokeRequest, openapi.RotationSpec, openapi.Advance, openapi.CASpec:
		return true
	}
	return false
}

// lineEnds are spacing outside a JSON string. Inside one they come from PEM pasted in by a shell, which reads as
// well with spaces.
var lineEnds = strings.NewReplacer("\n", " ", "\r", " ", "\t", " ")

// parseJSON never quotes a value, which may be a key.
func parseJSON(body []byte, value any) error {
	text := strings.TrimSpace(lineEnds.Replace(pki.Text(body)))
	if text == "" {
		return nil
	}
	refuse := func(format string, args ...any) error { return problem.New(problem.BadRequest, format, args...) }
	if text[0] != '{' {
		return refuse("the body must be a JSON object. A CSR on its own goes to a sign route, without Content-Type: application/json.")
	}
	if strings.Count(text, ",")+strings.Count(text, "{") > mostValues {
		return problem.New(problem.TooLarge, "the body holds more than %d values. Import it in parts.", mostValues)
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(value)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return refuse("field %.60q must be %s", mismatch.Field, describeKind(mismatch.Type))
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return refuse("the body is not valid JSON at byte %d; check its quotes and commas, and leave out comments", syntax.Offset)
	}
	switch {
	case err == nil && decoder.InputOffset() < int64(len(text)):
		return refuse("the body goes on after its JSON object; send one object")
	case err == nil:
		return checkRepeats(json.NewDecoder(strings.NewReader(text)))
	}
	if field, unknown := strings.CutPrefix(err.Error(), "json: unknown field "); unknown {
		return refuse("field %.60s is unknown. The fields at the top level are: %s.", field, policy.Summary(fieldNames(reflect.TypeOf(value).Elem())))
	}
	return refuse("the body's JSON is cut short; send it whole")
}

// checkRepeats refuses a field that is given twice, of which encoding/json would keep the last in silence.
// The value has been decoded once, so it is valid and shallow.
func checkRepeats(decoder *json.Decoder) error {
	opening, _ := decoder.Token()
	if _, nested := opening.(json.Delim); !nested {
		return nil
	}
	seen := map[string]bool{}
	for decoder.More() {
		if opening == json.Delim('{') {
			token, _ := decoder.Token()
			name := strings.ToLower(token.(string))
			if seen[name] {
				return problem.New(problem.BadRequest, "field %.30q is given twice; give it once", name)
			}
			seen[name] = true
		}
		if err := checkRepeats(decoder); err != nil {
			return err
		}
	}
	_, err := decoder.Token()
	return err
}

func describeKind(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string in quotes"
	case reflect.Bool:
		return "true or false, without quotes"
	case reflect.Slice:
		return `a list, such as ["a", "b"]`
	}
	return "an object"
}

func fieldNames(t reflect.Type) (names []string) {
	for field := range t.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		names = append(names, name)
	}
	return names
}
