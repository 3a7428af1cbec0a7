package cli

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"golang.org/x/term"

	"caserver/internal/duration"
	"caserver/openapi"
)

// printable escapes what a terminal would act on or hide. Names and reasons are written by requesters and nodes,
// who must not be able to redraw the screen of the person who approves them.
func printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

// printableLines is printable for text that has lines of its own.
func printableLines(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = printable(strings.ReplaceAll(line, "\t", "    "))
	}
	return strings.Join(lines, "\n")
}

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// cell writes a value for people, and gives "" for one that is absent.
func cell(value any) string {
	switch value := value.(type) {
	case time.Time:
		if value.IsZero() {
			return ""
		}
		return value.UTC().Format(time.RFC3339)
	case bool:
		return when(value, "yes")
	case []string:
		return printable(strings.Join(value, ", "))
	case []openapi.Usage:
		return cell(convert[string](value))
	case openapi.Subject:
		var parts []string
		for _, organization := range value.Organizations {
			parts = append(parts, "O="+organization)
		}
		return cell(present(append(parts, when(value.Unit != "", "OU="+value.Unit), when(value.CommonName != "", "CN="+value.CommonName))...))
	}
	return printable(fmt.Sprint(value))
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

// present drops the empty texts.
func present(texts ...string) (kept []string) {
	for _, text := range texts {
		if text != "" {
			kept = append(kept, text)
		}
	}
	return kept
}

func convert[To, From ~string](values []From) (converted []To) {
	for _, value := range values {
		converted = append(converted, To(value))
	}
	return converted
}

// count writes "1 node" and "2 nodes".
func count(n int, noun string) string { return fmt.Sprintf("%d %s%s", n, noun, when(n != 1, "s")) }

// relative writes how far a time is from now, in one coarse unit.
func relative(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	span, unit := time.Until(t).Abs(), time.Second
	for _, larger := range []time.Duration{time.Minute, time.Hour, 24 * time.Hour} {
		if span >= 2*larger {
			unit = larger
		}
	}
	text := duration.Format(max(span.Round(unit), time.Second))
	if t.Before(time.Now()) {
		return text + " ago"
	}
	return "in " + text
}

func moment(t time.Time) string { return when(!t.IsZero(), cell(t)+" ("+relative(t)+")") }

// A record describes one thing as labelled lines. Absent values are left out.
type record []field

type field struct {
	label string
	value any
}

func newColumns(w io.Writer) *tabwriter.Writer { return tabwriter.NewWriter(w, 0, 0, 2, ' ', 0) }

func (r record) write(w io.Writer) error {
	columns := newColumns(w)
	for _, f := range r {
		if text := cell(f.value); text != "" {
			fmt.Fprintf(columns, "%s:\t%s\n", printable(f.label), text)
		}
	}
	return columns.Flush()
}

func (a *app) wantsJSON() bool { return a.Output == "json" }

func (a *app) printJSON(value any) error {
	encoder := json.NewEncoder(a.stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// show returns a function that takes the results of a call, and prints the reply as the user chose.
func show[T any](a *app, describe func(*T) record) func(*T, error) error {
	return func(reply *T, err error) error {
		switch {
		case err != nil:
			return err
		case a.wantsJSON():
			return a.printJSON(reply)
		}
		return describe(reply).write(a.stdout)
	}
}

// note tells the person something, and keeps it out of what a script captures.
func (a *app) note(format string, args ...any) {
	fmt.Fprintln(a.stderr, printable(fmt.Sprintf(format, args...)))
}

func (a *app) warn(warnings []string) {
	for _, warning := range warnings {
		a.note("Warning: %s", warning)
	}
}

// confirm reports a call that has no reply, and the warnings that came with it.
func (a *app) confirm(err error, format string, args ...any) error {
	if err == nil {
		a.note(format, args...)
		a.warn(a.warnings)
	}
	return err
}

// A page fetches part of a list, and returns the cursor of the next part or "".
type page[T any] func(limit int, cursor string) ([]T, string, error)

// maxPageSize is the API's limit.
const maxPageSize = 1000

// walk hands the pages to visit, up to limit items unless that is 0, and reports whether more remain.
func (fetch page[T]) walk(limit int, visit func([]T) error) (more bool, err error) {
	for seen, cursor := 0, ""; ; {
		size := maxPageSize
		if limit > 0 {
			size = min(size, limit-seen)
		}
		var items []T
		if items, cursor, err = fetch(size, cursor); err != nil {
			return false, err
		}
		if err := visit(items); err != nil {
			return false, err
		}
		if seen += len(items); cursor == "" || limit > 0 && seen >= limit {
			return cursor != "", nil
		}
	}
}

func (fetch page[T]) all() (all []T, err error) {
	_, err = fetch.walk(0, func(items []T) error {
		all = append(all, items...)
		return nil
	})
	return all, err
}

func onePage[T any](items []T) page[T] {
	return func(int, string) ([]T, string, error) { return items, "", nil }
}

// A table says how a list is printed for people.
type table[T any] struct {
	// header has the column names, separated by spaces.
	header string
	row    func(T) []any
	// empty is said in place of a table without rows.
	empty string
}

// print writes each page as it arrives, so a list of any length takes little memory.
func (t table[T]) print(a *app, limit int, fetch page[T]) error {
	out := bufio.NewWriter(a.stdout)
	rows := 0
	more, err := fetch.walk(limit, func(items []T) error {
		if a.wantsJSON() {
			writeJSONItems(out, items, rows == 0)
		} else {
			t.writeRows(out, items, rows == 0)
		}
		rows += len(items)
		return out.Flush()
	})
	switch {
	case err != nil:
		// The JSON stays unclosed, so that no script takes part of the list for all of it.
		return err
	case a.wantsJSON():
		fmt.Fprint(out, when(rows == 0, `{"items": [`), when(rows > 0, "\n"), "]}\n")
	case rows == 0 && t.empty != "":
		a.note("%s", t.empty)
	}
	if more {
		a.note("These are the first %d. Add --limit 0 for all.", rows)
	}
	return out.Flush()
}

func writeJSONItems[T any](out io.Writer, items []T, first bool) {
	for i, item := range items {
		separator := ",\n  "
		if first && i == 0 {
			separator = "{\"items\": [\n  "
		}
		// The items were decoded from JSON or are plain text, so they encode.
		encoded, _ := json.Marshal(item)
		fmt.Fprintf(out, "%s%s", separator, encoded)
	}
}

func (t table[T]) writeRows(out io.Writer, items []T, first bool) {
	columns := newColumns(out)
	if first && len(items) > 0 {
		fmt.Fprintln(columns, strings.ReplaceAll(t.header, " ", "\t"))
	}
	for _, item := range items {
		var cells []string
		for _, value := range t.row(item) {
			text := cell(value)
			cells = append(cells, text+when(text == "", "-"))
		}
		fmt.Fprintln(columns, strings.Join(cells, "\t"))
	}
	columns.Flush()
}

type limitFlag struct {
	Limit uint16 `default:"100" placeholder:"N" help:"Print at most this many: 100 by default, and 0 for all."`
}
