package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"caserver/internal/pgtest"
	"caserver/internal/servertest"
)

func TestMain(m *testing.M) {
	testscript.Main(withPostgres{m}, map[string]func(){"caserver": func() { os.Exit(Main()) }})
}

// withPostgres keeps Postgres out of the copies of this binary that run as caserver.
type withPostgres struct{ *testing.M }

func (m withPostgres) Run() int { return pgtest.Run(m.M) }

// TestScripts runs each file of testdata against a service of its own, as a user on that service's machine.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata",
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			service := servertest.Start(env.T().(testing.TB))
			env.Setenv("CASERVER_DATA_DIR", service.Storage.DataDir)
			env.Setenv("URL", service.URL)
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"await": positive(await), "capture": positive(capture), "exits": positive(exits), "mode": positive(mode), "no-leftovers": positive(noLeftovers),
			"generate-csr": positive(generateCSR), "stock-tree": positive(stockTree), "outside-ca": positive(outsideCA), "verify": positive(verify), "crlhas": positive(crlhas),
		},
	})
}

func positive(command func(*testscript.TestScript, []string)) func(*testscript.TestScript, bool, []string) {
	return func(ts *testscript.TestScript, negated bool, args []string) {
		if negated {
			ts.Fatalf("this command cannot be negated")
		}
		command(ts, args)
	}
}

// await PATTERN COMMAND... repeats a command until its output matches.
func await(ts *testscript.TestScript, args []string) {
	pattern := regexp.MustCompile(args[0])
	for deadline := time.Now().Add(time.Minute); ts.Exec(args[1], args[2:]...) != nil || !pattern.MatchString(ts.ReadFile("stdout")); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			ts.Fatalf("the output never matched")
		}
	}
}

// capture VARIABLE PATTERN keeps the first group of a match in the last command's output.
func capture(ts *testscript.TestScript, args []string) {
	match := regexp.MustCompile(args[1]).FindStringSubmatch(ts.ReadFile("stdout") + ts.ReadFile("stderr"))
	if match == nil {
		ts.Fatalf("the output does not match")
	}
	ts.Setenv(args[0], match[1])
}

// exits CODE COMMAND... demands a failure with that code.
func exits(ts *testscript.TestScript, args []string) {
	err := ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || strconv.Itoa(exit.ExitCode()) != args[0] {
		ts.Fatalf("the command ended with: %v", err)
	}
}

// mode FILE OCTAL demands a file's permissions.
func mode(ts *testscript.TestScript, args []string) {
	info, err := os.Stat(ts.MkAbs(args[0]))
	ts.Check(err)
	if got := fmt.Sprintf("%o", info.Mode().Perm()); got != args[1] {
		ts.Fatalf("the mode is %s", got)
	}
}

// noLeftovers demands that no temporary file remains.
func noLeftovers(ts *testscript.TestScript, _ []string) {
	ts.Check(filepath.WalkDir(ts.MkAbs("."), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && strings.HasPrefix(entry.Name(), ".") {
			return fmt.Errorf("%s was left behind", path)
		}
		return err
	}))
}
