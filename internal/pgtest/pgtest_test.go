package pgtest

import (
	"testing"

	"github.com/jackc/pgx/v5"
)

func TestMain(m *testing.M) { Main(m) }

func TestEachDatabaseStartsEmptyAndIsDropped(t *testing.T) {
	var urls []string
	t.Run("use", func(t *testing.T) {
		urls = []string{URL(t), URL(t)}
		for _, url := range urls {
			conn, err := pgx.Connect(t.Context(), url)
			if err != nil {
				t.Fatal(err)
			}
			// The connection stays open on purpose: it must not hold up the drop.
			if _, err := conn.Exec(t.Context(), "CREATE TABLE only_once ()"); err != nil {
				t.Fatal(err)
			}
		}
	})
	for _, url := range urls {
		if _, err := pgx.Connect(t.Context(), url); err == nil {
			t.Errorf("%s outlived its test", url)
		}
	}
}
