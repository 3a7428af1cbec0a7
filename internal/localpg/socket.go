package localpg

import (
	"net"
	"net/url"
	"path/filepath"
	"regexp"
	"time"
)

const (
	role       = "caserver"
	port       = "5432"
	socketName = ".s.PGSQL." + port

	// maxSocketPath is macOS's limit; Linux allows four bytes more.
	maxSocketPath = 103
)

// plainPath matches what every Postgres client reads as one host; a comma, for one, starts a second.
var plainPath = regexp.MustCompile(`^[\w./-]+$`)

// socket is a name for the folder that holds Postgres's socket, short and plain enough to dial.
type socket struct {
	dir     string
	release func()
}

func openSocket(home string) (socket, error) {
	if plainPath.MatchString(home) && len(filepath.Join(home, socketName)) <= maxSocketPath {
		return socket{dir: home, release: func() {}}, nil
	}
	return alias(home)
}

func (s socket) url() string {
	query := url.Values{"host": {s.dir}, "port": {port}, "sslmode": {"disable"}}
	return "postgres://" + role + "@/postgres?" + query.Encode()
}

func (s socket) answers() bool {
	conn, err := net.DialTimeout("unix", filepath.Join(s.dir, socketName), time.Second)
	if err != nil {
		return false
	}
	conn.Close()
	return true
}
