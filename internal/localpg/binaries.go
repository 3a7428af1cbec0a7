package localpg

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"syscall"
)

const oldestMajor = 15

// packageDirs are where packages put the server, off the PATH: Debian, Red Hat, Alpine, SUSE,
// Homebrew and Postgres.app.
var packageDirs = []string{
	"/usr/lib/postgresql/*/bin",
	"/usr/pgsql-*/bin",
	"/usr/libexec/postgresql*",
	"/usr/lib/postgresql*/bin",
	"/opt/homebrew/opt/postgresql*/bin",
	"/usr/local/opt/postgresql*/bin",
	"/Applications/Postgres.app/Contents/Versions/*/bin",
}

var majorPattern = regexp.MustCompile(`\(PostgreSQL\) (\d+)`)

type installation struct {
	dir   string
	major int
}

// Binaries returns the folder of Postgres programs that a new database would use.
func Binaries() (string, error) { return binariesForNew(nil) }

// binariesForNew takes the first server on the PATH, else the newest packaged one.
func binariesForNew(account *syscall.Credential) (string, error) {
	for _, found := range installations(account) {
		if found.major >= oldestMajor {
			return found.dir, nil
		}
	}
	return "", fmt.Errorf("no Postgres %d or later is installed; install the system's postgresql package, "+
		"put the folder that holds postgres and initdb on the PATH, or pass --database-url", oldestMajor)
}

// binariesFor finds the major version that wrote a database, since no other can read it.
func binariesFor(major string, account *syscall.Credential) (string, error) {
	for _, found := range installations(account) {
		if strconv.Itoa(found.major) == major {
			return found.dir, nil
		}
	}
	return "", fmt.Errorf("the database was made by Postgres %s, which is not installed; install that version "+
		"(the data is untouched), then use caserver backup and restore to move to another", major)
}

func installations(account *syscall.Credential) []installation {
	var packaged []installation
	for _, pattern := range packageDirs {
		dirs, _ := filepath.Glob(pattern)
		packaged = append(packaged, serversIn(dirs, account)...)
	}
	slices.SortStableFunc(packaged, func(a, b installation) int { return b.major - a.major })
	return append(serversIn(filepath.SplitList(os.Getenv("PATH")), account), packaged...)
}

// serversIn asks as the account, so that a server which it cannot run does not count.
func serversIn(dirs []string, account *syscall.Credential) []installation {
	var found []installation
	for _, dir := range dirs {
		server, err := filepath.EvalSymlinks(filepath.Join(dir, "postgres"))
		if err != nil || !filepath.IsAbs(server) {
			continue
		}
		banner, _ := commandAs(account, server, "--version").Output()
		if match := majorPattern.FindSubmatch(banner); match != nil {
			major, _ := strconv.Atoi(string(match[1]))
			found = append(found, installation{filepath.Dir(server), major})
		}
	}
	return found
}
