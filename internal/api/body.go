package api

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"caserver/internal/edge"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

// The limits on a request's body.
const (
	maxBodyBytes   = 64 << 10
	maxImportBytes = 16 << 20
	// maxValues bounds what a body grows to when decoded, where {} can take a hundred bytes and more.
	maxValues = 250_000
)

func readBody(w http.ResponseWriter, r *http.Request, limit int64) ([]byte, error) {
	var body []byte
	// A body that is announced as too large is refused without being read.
	err := error(&http.MaxBytesError{})
	if r.ContentLength <= limit {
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
	limit := int64(maxBodyBytes)
	switch any(value).(type) {
	case openapi.ClusterImport, openapi.NodeImport:
		limit = maxImportBytes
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
		a.fail(w, r, err)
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
var lineEnds = strings.NewReplacer("\n", " ", "\t", " ")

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
	if strings.Count(text, ",")+strings.Count(text, "{") > maxValues {
		return problem.New(problem.TooLarge, "the body holds more than %d values. Import it in parts.", maxValues)
	}
	err := json.Unmarshal([]byte(text), value, json.RejectUnknownMembers(true), json.MatchCaseInsensitiveNames(true))
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		switch {
		case errors.Is(err, jsontext.ErrDuplicateName):
			return refuse("field %.30q is given twice; give it once", strings.ToLower(syntax.JSONPointer.LastToken()))
		case errors.Is(err, io.ErrUnexpectedEOF):
			return refuse("the body's JSON is cut short; send it whole")
		}
		return refuse("the body is not valid JSON at byte %d; send one object in UTF-8, check its quotes and commas, and leave out comments", syntax.ByteOffset+1)
	}
	if mismatch, ok := errors.AsType[*json.SemanticError](err); ok {
		field := strings.Join(slices.Collect(mismatch.JSONPointer.Tokens()), ".")
		if errors.Is(err, json.ErrUnknownName) {
			return refuse("field %.60q is unknown. The fields there are: %s.", field, problem.List(fieldNames(mismatch.GoType)))
		}
		return refuse("field %.60q must be %s", field, describeKind(mismatch.GoType))
	}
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
