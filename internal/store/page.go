package store

import (
	"encoding/base64"
	"encoding/binary"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/problem"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
)

// A position is where an item stands in a list: a time, and a unique key to break ties.
type position struct {
	time time.Time
	key  []byte
}

// A search is a query whose conditions depend on the filters that were given.
type search struct {
	conditions []string
	args       pgx.NamedArgs
	limit      int
	// after is nil on the first page.
	after *position
}

// newSearch sets @limit, and after the first page @time and @key.
func newSearch(page ca.Page) (*search, error) {
	if page.Limit < 0 || page.Limit > maxPageSize {
		return nil, problem.New(problem.Invalid, "limit must be from 1 to %d; follow next_cursor for more", maxPageSize)
	}
	q := &search{limit: page.Limit, conditions: []string{"true"}}
	if q.limit == 0 {
		q.limit = defaultPageSize
	}
	q.args = pgx.NamedArgs{"limit": q.limit + 1}
	if page.Cursor == "" {
		return q, nil
	}
	raw, err := base64.RawURLEncoding.DecodeString(page.Cursor)
	if err != nil || len(raw) <= 8 || binary.BigEndian.Uint64(raw) >= 1<<58 {
		return nil, problem.New(problem.Invalid, "cursor is not one that this list gave; pass next_cursor unchanged, or leave it out")
	}
	q.after = &position{time.UnixMicro(int64(binary.BigEndian.Uint64(raw))), raw[8:]}
	q.args["time"], q.args["key"] = q.after.time, q.after.key
	return q, nil
}

func (q *search) where(conditions ...string) { q.conditions = append(q.conditions, conditions...) }

// resume adds a condition on every page but the first.
func (q *search) resume(condition string) {
	if q.after != nil {
		q.where(condition)
	}
}

// filter adds a condition on @name unless its value is zero.
func filter[T comparable](q *search, condition, name string, value T) {
	var zero T
	if value != zero {
		q.args[name] = value
		q.where(condition)
	}
}

func (q *search) clause() string { return " WHERE " + strings.Join(q.conditions, " AND ") + " " }

// arguments asks for a plan made for these very values, since the best index depends on them.
func (q *search) arguments() []any { return []any{pgx.QueryExecModeCacheDescribe, q.args} }

// endPage drops the extra item that shows there is another page, and returns that page's cursor.
func endPage[T any](q *search, items []T, at func(T) position) ([]T, string) {
	if len(items) <= q.limit {
		return items, ""
	}
	last := at(items[q.limit-1])
	raw := binary.BigEndian.AppendUint64(nil, uint64(max(0, last.time.UnixMicro())))
	return items[:q.limit], base64.RawURLEncoding.EncodeToString(append(raw, last.key...))
}

// Map converts each row of a list. The result is never nil.
func Map[Row, T any](rows []Row, convert func(Row) T) []T {
	values := make([]T, len(rows))
	for i, row := range rows {
		values[i] = convert(row)
	}
	return values
}
