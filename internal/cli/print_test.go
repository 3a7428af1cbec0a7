package cli

import (
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"testing"
	"unicode"

	"caserver/openapi"
)

const redrawing = "ok\x1b[2K\rforged\nline\u202e\u009b\t\xff"

func TestTextOfOthersCannotRedrawTheTerminal(t *testing.T) {
	var out strings.Builder
	a := &app{stdout: &out, stderr: &out}
	describeRequest(&openapi.Request{Reason: redrawing, Plan: &openapi.Plan{DNSNames: []string{redrawing}, Subject: openapi.Subject{CommonName: redrawing}}}).write(&out)
	describeNode(&openapi.Node{Report: &openapi.Report{Health: map[string]bool{redrawing: true}}}).write(&out)
	table[string]{header: "NAME", row: func(s string) []any { return []any{s} }}.print(a, 0, onePage([]string{redrawing}))
	a.warn([]string{redrawing})
	out.WriteString(explain(&openapi.Problem{Detail: redrawing}))
	if strings.ContainsFunc(out.String(), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) || strings.Contains(out.String(), "\nline") {
		t.Errorf("control characters came through: %q", out.String())
	}
	if got := strings.Count(out.String(), `ok\x1b[2K\rforged\nline`); got != 7 {
		t.Errorf("the text is shown %d times, want 7:\n%s", got, out.String())
	}
}

// numbers lists 0 to total-1, and fails from the page that starts at broken.
func numbers(total, broken int) page[int] {
	return func(limit int, cursor string) (items []int, next string, err error) {
		start, _ := strconv.Atoi(cursor)
		if start >= broken || limit > maxPageSize {
			return nil, "", errors.New("refused")
		}
		for i := start; i < min(total, start+limit); i++ {
			items = append(items, i)
		}
		return items, when(start+limit < total, strconv.Itoa(start+limit)), nil
	}
}

func TestListsFollowTheCursor(t *testing.T) {
	for _, test := range []struct{ total, limit, want int }{{0, 0, 0}, {2500, 0, 2500}, {2500, 1200, 1200}, {100, 100, 100}} {
		var out, notes strings.Builder
		var list struct{ Items []int }
		err := table[int]{}.print(&app{Output: "json", stdout: &out, stderr: &notes}, test.limit, numbers(test.total, 9999))
		if err = errors.Join(err, json.Unmarshal([]byte(out.String()), &list)); err != nil || len(list.Items) != test.want {
			t.Fatalf("%+v: got %d items, %v", test, len(list.Items), err)
		}
		if cut := test.want < test.total; cut != strings.Contains(notes.String(), "--limit 0") {
			t.Errorf("%+v: the note is %q", test, notes.String())
		}
	}
}

func TestListThatFailsMidwayIsNotValidJSON(t *testing.T) {
	var out strings.Builder
	if err := (table[int]{}).print(&app{Output: "json", stdout: &out}, 0, numbers(2500, 2000)); err == nil || json.Valid([]byte(out.String())) {
		t.Errorf("part of a list passes for all of it; the error is %v", err)
	}
}
