// Package pgtest gives tests empty databases on a real Postgres.
package pgtest

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"caserver/internal/localpg"
)

var (
	server    func() (*localpg.Server, error)
	databases atomic.Int64
)

// Main runs the package's tests and exits. They share one Postgres, which starts when the first
// of them calls URL. Call it from TestMain.
func Main(m *testing.M) { os.Exit(Run(m)) }

// Run is Main for a TestMain that has more to do. It returns the exit code.
func Run(m *testing.M) int {
	cleanUp := func() error { return nil }
	server = sync.OnceValues(func() (*localpg.Server, error) {
		dir, err := os.MkdirTemp("", "pgtest")
		if err != nil {
			return nil, err
		}
		s, err := localpg.Start(context.Background(), dir)
		if err != nil {
			return nil, errors.Join(err, os.RemoveAll(dir))
		}
		cleanUp = func() error { return errors.Join(s.Stop(), os.RemoveAll(dir)) }
		return s, nil
	})
	code := m.Run()
	if err := cleanUp(); err != nil {
		fmt.Fprintln(os.Stderr, "pgtest:", err)
		code = 1
	}
	return code
}

// URL returns the connection string of a new, empty database, which is dropped when the test ends.
func URL(t testing.TB) string {
	t.Helper()
	if server == nil {
		t.Fatal("pgtest: call pgtest.Main from this package's TestMain")
	}
	s, err := server()
	if err != nil {
		t.Fatal(err)
	}
	name := fmt.Sprintf("test_%d", databases.Add(1))
	execute(t, s, "CREATE DATABASE "+name)
	t.Cleanup(func() { execute(t, s, "DROP DATABASE "+name+" WITH (FORCE)") })

	u, err := url.Parse(s.URL())
	if err != nil {
		t.Fatal(err)
	}
	u.Path = "/" + name
	return u.String()
}

func execute(t testing.TB, s *localpg.Server, statement string) {
	t.Helper()
	ctx := context.Background()
	conn, err := pgx.Connect(ctx, s.URL())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close(ctx)
	if _, err := conn.Exec(ctx, statement); err != nil {
		t.Fatalf("%s: %v", statement, err)
	}
}
