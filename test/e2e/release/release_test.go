//go:build e2e

// Package release tests this program against the last release, which it builds from the repository's history.
package release

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"caserver/internal/pki"
	"caserver/test/e2e/harness"
)

// releaseCommit is the last release. Its database has schema 3.
const releaseCommit = "2144fd1"

// buildRelease unpacks to the same path each time, so that Go's build cache serves later runs.
var buildRelease = sync.OnceValues(func() (string, error) {
	program := harness.RepositoryPath("bin/e2e/caserver-" + releaseCommit)
	source := program + ".source"
	if err := os.MkdirAll(source, 0o755); err != nil {
		return "", err
	}
	defer os.RemoveAll(source)
	archive := filepath.Join(source, "source.tar")
	for _, step := range [][]string{
		{"git", "-C", harness.RepositoryPath("."), "archive", "--output", archive, releaseCommit},
		{"tar", "-C", source, "-xf", archive},
		{"go", "-C", source, "build", "-buildvcs=false", "-o", program, "./cmd/caserver"},
	} {
		if _, err := harness.Try(exec.Command(step[0], step[1:]...)); err != nil {
			return "", fmt.Errorf("building release %s, which needs a full clone: %w", releaseCommit, err)
		}
	}
	return program, nil
})

// programs returns the caserver of the last release and that of the working tree.
func programs(t *testing.T) (released, current string) {
	t.Helper()
	released, err := buildRelease()
	harness.Check(t, err)
	return released, harness.Program(t, "caserver")
}

// A site is a service on its private Postgres, and the people who use it. Both can change their program.
type site struct {
	t *testing.T
	// cli is the program of every command, the agent included.
	cli string
	// work is where commands run, and holds their keys and certificates.
	work                         string
	address, dataDir, adminToken string
	service                      *harness.Process
}

func newSite(t *testing.T, service, cli string) *site {
	s := &site{t: t, cli: cli, work: t.TempDir(), address: harness.FreeAddress(t), dataDir: t.TempDir()}
	s.serve(service)
	s.adminToken = strings.TrimSpace(string(harness.ReadFile(t, filepath.Join(s.dataDir, "admin.token"))))
	// Clients keep this first copy, so a service that lost its own CA would be noticed.
	harness.WriteFile(t, s.path("trust.pem"), harness.ReadFile(t, filepath.Join(s.dataDir, "trust.pem")))
	return s
}

// serve starts a program on the site's address and data directory.
func (s *site) serve(program string, args ...string) {
	s.t.Helper()
	p := harness.NewProcess(s.t, filepath.Base(program), program,
		append([]string{"serve", "--listen", s.address, "--data-dir", s.dataDir}, args...)...)
	p.Ready = func() error {
		_, err := s.fetch(filepath.Join(s.dataDir, "trust.pem"), "/readyz")
		return err
	}
	// A clean stop ends Postgres before its folder is removed.
	s.t.Cleanup(func() { p.Stop() })
	s.service = p.Start()
}

func (s *site) stop() {
	s.t.Helper()
	if code := s.service.Stop(); code != 0 {
		s.t.Fatalf("SIGTERM ended the service with %d", code)
	}
}

func (s *site) path(name string) string { return filepath.Join(s.work, name) }

// command prepares a line of space-separated arguments, with a token as its credential.
func (s *site) command(token, line string) *exec.Cmd {
	cmd := harness.Command(s.t, s.cli, strings.Fields(line)...)
	cmd.Dir = s.work
	cmd.Env = append(cmd.Env,
		"CASERVER_URL=https://"+s.address, "CASERVER_TRUST="+s.path("trust.pem"), "CASERVER_TOKEN="+token)
	return cmd
}

// as runs a line that must succeed, and returns what it printed.
func (s *site) as(token, line string) string {
	s.t.Helper()
	out, err := harness.Try(s.command(token, line))
	if err != nil {
		s.t.Fatalf("%s: %v", line, err)
	}
	return strings.TrimSpace(out)
}

// admin runs each line of a script as the administrator, and returns what the last printed.
func (s *site) admin(script string) (out string) {
	s.t.Helper()
	for line := range strings.Lines(strings.TrimSpace(script)) {
		out = s.as(s.adminToken, strings.TrimSpace(line))
	}
	return out
}

// prints runs a line as the administrator and checks that its output has each of some texts.
func (s *site) prints(line string, texts ...string) {
	s.t.Helper()
	out := s.admin(line)
	for _, text := range texts {
		if !strings.Contains(out, text) {
			s.t.Errorf("%s: no %q in:\n%s", line, text, out)
		}
	}
}

func (s *site) refuses(token, line, why string) {
	s.t.Helper()
	harness.Refused(s.t, s.command(token, line), why)
}

func (s *site) fetch(trustFile, route string) (string, error) {
	trust, err := os.ReadFile(trustFile)
	if err != nil {
		return "", err
	}
	roots, err := pki.ParsePool(trust)
	if err != nil {
		return "", err
	}
	var headers []string
	if s.adminToken != "" {
		headers = []string{"Authorization", "Bearer " + s.adminToken}
	}
	return harness.Fetch(&tls.Config{RootCAs: roots}, "GET", "https://"+s.address+route, "", headers...)
}

// get reads a route as the administrator.
func (s *site) get(route string) string {
	s.t.Helper()
	body, err := s.fetch(s.path("trust.pem"), route)
	if err != nil {
		s.t.Fatalf("GET %s: %v", route, err)
	}
	return body
}

// list returns one field of each item of a list, which must fit on a page.
func (s *site) list(route, field string) (values []string) {
	s.t.Helper()
	var page struct {
		Items []map[string]any
		Next  string `json:"next_cursor"`
	}
	harness.Check(s.t, json.Unmarshal([]byte(s.get(route)), &page))
	if page.Next != "" {
		s.t.Fatalf("%s has more than one page", route)
	}
	for _, item := range page.Items {
		values = append(values, fmt.Sprint(item[field]))
	}
	return values
}

// awaitDone waits for the last step of a rotation, which the service takes by itself even in a manual one.
func (s *site) awaitDone(cluster, ca string) {
	s.t.Helper()
	harness.Eventually(s.t, "the end of the rotation of "+ca, func() error {
		status := s.admin("ca rotation status -o json -c " + cluster + " " + ca)
		if !strings.Contains(status, `"phase": "done"`) {
			return errors.New(status)
		}
		return nil
	})
}

// verify checks that a certificate chains to a file of CAs.
func (s *site) verify(certificate, cas string) {
	s.t.Helper()
	harness.Run(s.t, "openssl", "verify", "-no-CApath", "-CAfile", s.path(cas), s.path(certificate))
}
