package layout

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"

	"caserver/internal/edge"
	"caserver/internal/problem"
	"caserver/openapi"
)

const root = "../.."

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(root, path))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// hasRows fails unless the page's rows that match the pattern start with exactly the wanted texts.
func hasRows(t *testing.T, page, pattern string, wanted []string) {
	t.Helper()
	text := read(t, page)
	for _, row := range wanted {
		if !strings.Contains(text, "\n"+row) {
			t.Errorf("%s lacks the row %s", page, row)
		}
	}
	if rows := regexp.MustCompile(`(?m)^`+pattern).FindAllString(text, -1); len(rows) != len(wanted) {
		t.Errorf("%s has %d rows, and the code %d", page, len(rows), len(wanted))
	}
}

func TestEveryErrorCodeIsDocumentedWithItsStatus(t *testing.T) {
	var rows []string
	for _, match := range regexp.MustCompile(`Code = "(\w+)"`).FindAllStringSubmatch(read(t, "internal/problem/problem.go"), -1) {
		rows = append(rows, fmt.Sprintf("| `%s` | %d |", match[1], edge.StatusOf(problem.Code(match[1]))))
	}
	hasRows(t, "docs/errors.md", "\\| `\\w+` \\| \\d", rows)
}

func TestEveryRouteIsDocumented(t *testing.T) {
	spec, err := openapi3.NewLoader().LoadFromData(openapi.Spec)
	if err != nil {
		t.Fatal(err)
	}
	var rows []string
	for path, item := range spec.Paths.Map() {
		for method, operation := range item.Operations() {
			rows = append(rows, fmt.Sprintf("| `%s %s` | %s", method, strings.Replace(path, "/v1/clusters/{cluster}", "…", 1), operation.Summary))
		}
	}
	hasRows(t, "docs/api.md", "\\| `(GET|PUT|POST|DELETE) ", rows)
}

func TestEveryLinkLeadsToAFile(t *testing.T) {
	pages, _ := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	for _, page := range append(pages, filepath.Join(root, "README.md")) {
		page, _ = filepath.Rel(root, page)
		for _, link := range regexp.MustCompile(`\]\(([^):#]+)[#)]`).FindAllStringSubmatch(read(t, page), -1) {
			if _, err := os.Stat(filepath.Join(root, filepath.Dir(page), link[1])); err != nil {
				t.Errorf("%s links to %s, which does not exist", page, link[1])
			}
		}
	}
}
