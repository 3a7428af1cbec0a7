package localpg

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

// serveVariable turns the test binary into a service that runs Postgres until it is killed.
const serveVariable = "LOCALPG_TEST_SERVE"

func TestMain(m *testing.M) {
	if dir := os.Getenv(serveVariable); dir != "" {
		if _, err := Start(context.Background(), dir); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		time.Sleep(10 * time.Minute)
		return
	}
	os.Exit(m.Run())
}

func start(t *testing.T, dir string) *Server {
	t.Helper()
	s, err := Start(t.Context(), dir)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { stop(t, s) })
	return s
}

func stop(t *testing.T, s *Server) {
	t.Helper()
	if err := s.Stop(); err != nil {
		t.Error(err)
	}
}

func query(url, sql string) (string, error) {
	ctx := context.Background()
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return "", err
	}
	defer conn.Close(ctx)
	results, err := conn.PgConn().Exec(ctx, sql).ReadAll()
	if err != nil {
		return "", err
	}
	return string(results[len(results)-1].Rows[0][0]), nil
}

func expect(t *testing.T, url, sql, want string) {
	t.Helper()
	if got, err := query(url, sql); err != nil || got != want {
		t.Fatalf("%s = %q, %v; want %q", sql, got, err, want)
	}
}

const (
	writeRow = "CREATE TABLE kept AS SELECT 'row' AS v; SELECT v FROM kept"
	readRow  = "SELECT v FROM kept"
)

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !holds(); time.Sleep(pollInterval) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// serve runs a service in another process and returns what kills it.
func serve(t *testing.T, program, dir string, account *syscall.Credential) (kill func()) {
	t.Helper()
	cmd := exec.Command(program)
	cmd.Env = append(os.Environ(), serveVariable+"="+dir)
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: account}
	must(t, cmd.Start())
	kill = func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	t.Cleanup(kill)
	return kill
}

func awaitURL(t *testing.T, dir string) (url string) {
	t.Helper()
	eventually(t, "Postgres answers", func() bool {
		var ok bool
		if url, ok = RunningURL(dir); !ok {
			return false
		}
		_, err := query(url, "SELECT 1")
		return err == nil
	})
	return url
}

func TestIsDurablePrivateAndExclusive(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := start(t, dir)
	for name, want := range map[string]string{
		"fsync": "on", "synchronous_commit": "on", "listen_addresses": "", "server_encoding": "UTF8",
		"unix_socket_permissions": "0700", "shared_buffers": "256MB", "jit": "off",
	} {
		expect(t, s.URL(), "SHOW "+name, want)
	}
	expect(t, s.URL(), "SELECT datcollate FROM pg_database WHERE datname = current_database()", "C")
	if info, err := os.Stat(filepath.Join(dir, homeName)); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the socket's folder is open to others: %v, %v", info, err)
	}
	expect(t, s.URL(), writeRow, "row")

	if _, err := Start(t.Context(), dir); !errors.Is(err, ErrInUse) {
		t.Errorf("second start: %v, want ErrInUse", err)
	}
	expect(t, s.URL(), readRow, "row")

	stop(t, s)
	if _, ok := RunningURL(dir); ok {
		t.Error("RunningURL found a stopped server")
	}
	expect(t, start(t, dir).URL(), readRow, "row")
}

func TestLongOddPathUnderAPrivateParent(t *testing.T) {
	t.Parallel()
	parent := filepath.Join(t.TempDir(), "private")
	must(t, os.Mkdir(parent, 0o700))
	dir := filepath.Join(parent, `it's "a", $b & ü`, strings.Repeat("long", 50))
	expect(t, start(t, dir).URL(), writeRow, "row")
	expect(t, awaitURL(t, dir), readRow, "row")
	for _, path := range []string{parent, dir} {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o700 {
			t.Errorf("%s is no longer private: %v", path, err)
		}
	}
}

// Root hands the service to an ordinary account, so that a root test run covers both.
func TestUnprivilegedServiceSurvivesKill(t *testing.T) {
	t.Parallel()
	shared, err := os.MkdirTemp("", "localpg")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(shared) })
	program, dir := filepath.Join(shared, "service"), filepath.Join(shared, "data")
	must(t, exec.Command("cp", os.Args[0], program).Run())
	var account *syscall.Credential
	if os.Geteuid() == 0 {
		const nobody = 65534
		account = &syscall.Credential{Uid: nobody, Gid: nobody}
		must(t, chownTree(shared, nobody, nobody))
	}
	kill := serve(t, program, dir, account)
	expect(t, awaitURL(t, dir), writeRow, "row")
	kill()
	expect(t, start(t, dir).URL(), readRow, "row")
}

func TestKilledDuringInitdbStartsAfresh(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	kill := serve(t, os.Args[0], dir, nil)
	eventually(t, "initdb has begun", func() bool {
		begun, _ := filepath.Glob(filepath.Join(dir, homeName, "*", "PG_VERSION"))
		return len(begun) > 0
	})
	kill()
	expect(t, start(t, dir).URL(), writeRow, "row")
}

func TestRecoversFromWhatACrashLeaves(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := start(t, dir)
	expect(t, s.URL(), writeRow, "row")

	t.Run("Postgres dies", func(t *testing.T) {
		pid, _ := s.instance.recordedPID()
		postgres, err := os.FindProcess(pid)
		must(t, err)
		must(t, postgres.Kill())
		eventually(t, "Postgres is back", func() bool {
			now, _ := s.instance.recordedPID()
			row, _ := query(s.URL(), readRow)
			return now != pid && row == "row"
		})
	})
	stop(t, s)

	t.Run("an orphan runs on", func(t *testing.T) {
		inst, err := openInstance(dir)
		must(t, err)
		orphan, err := inst.launch(t.Context())
		must(t, err)
		inst.close()
		expect(t, start(t, dir).URL(), readRow, "row")
		<-orphan.exited
	})

	t.Run("the pid went to another process", func(t *testing.T) {
		bystander, err := startProcess(commandAs(s.instance.account, "sleep", "600"))
		must(t, err)
		defer bystander.shutDown()
		record := fmt.Appendf(nil, "%d\n", bystander.cmd.Process.Pid)
		must(t, os.WriteFile(filepath.Join(dir, homeName, dataName, pidName), record, 0o644))
		must(t, os.WriteFile(filepath.Join(dir, homeName, socketName+".lock"), record, 0o644))
		expect(t, start(t, dir).URL(), readRow, "row")
		select {
		case <-bystander.exited:
			t.Error("the other process was signalled")
		default:
		}
	})

	t.Run("the files were copied by the service's user", func(t *testing.T) {
		copied := filepath.Join(t.TempDir(), "copy")
		must(t, exec.Command("cp", "-R", dir, copied).Run())
		expect(t, start(t, copied).URL(), readRow, "row")
	})
}

func TestNeverInitialisesOverData(t *testing.T) {
	t.Parallel()
	for file, want := range map[string]string{"PG_VERSION": "made by Postgres 99", "other": "not a whole database"} {
		dir := t.TempDir()
		path := filepath.Join(dir, homeName, dataName, file)
		must(t, os.MkdirAll(filepath.Dir(path), 0o700))
		must(t, os.WriteFile(path, []byte("99\n"), 0o600))
		if _, err := Start(t.Context(), dir); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("with only %s: %v, want %q", file, err, want)
		}
		if entries, err := os.ReadDir(filepath.Dir(path)); err != nil || len(entries) != 1 {
			t.Errorf("with only %s: the data was touched: %v, %v", file, entries, err)
		}
	}
}
