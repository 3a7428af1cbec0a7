package console

import (
	"net/url"
	"path"
	"strings"
	"testing"
)

func FuzzDestinationStaysInTheConsole(f *testing.F) {
	for _, address := range []string{"/ui/certificates?q=a", "/ui/%2e%2e//example.com", `/ui/..\..\example.com`, "/ui/\t/..", "javascript:/ui", "/uix"} {
		f.Add(address)
	}
	f.Fuzz(func(t *testing.T, address string) {
		to := destination(address)
		// A browser reads a backslash as a slash, and drops tabs and line ends.
		u, err := url.Parse(to)
		if err != nil || u.Scheme != "" || u.Host != "" || !isPage(path.Clean(u.Path)) || strings.ContainsAny(to, "\\\t\r\n") {
			t.Errorf("%q leads to %q", address, to)
		}
	})
}
