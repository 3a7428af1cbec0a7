package store

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
)

// No connection is made here; test/e2e/faults makes them, to a Postgres with TLS.
func TestEachHostIsVerifiedUnlessItIsLocalOrAModeIsStated(t *testing.T) {
	for _, c := range []struct{ url, variable, want string }{
		{"postgres://db.example.com/ca", "", "verified"},
		{"postgres://192.0.2.1,[2001:db8::1]/ca", "", "verified verified"},
		{"postgres://localhost.example.com/ca", "", "verified"},
		{"postgres://localhost/ca?host=db.example.com", "", "verified"},
		{"postgres://db.example.com/ca?sslsni=0&sslnegotiation=direct", "", "verified"},
		{"postgres://db.example.com/ca?sslmode=", "disable", "verified"},
		{"postgres://u:sslmode=disable@db.example.com/ca", "", "verified"},
		{"host=db.example.com password='a sslmode=disable'", "", "verified"},
		{"host=/run/postgresql,db.example.com,::1", "", "plain verified unverified plain"},
		{"postgres://db.example.com,localhost,127.0.0.2/ca", "", "verified unverified plain unverified plain"},
		{"postgres://db.example.com/ca?sslmode=prefer", "", "unverified plain"},
		{"host=db.example.com sslmode = disable", "", "plain"},
		{"host=db.example.com", "require", "unverified"},
		{"postgres://localhost/ca?sslmode=verify-full", "disable", "verified"},
	} {
		t.Setenv("PGSSLMODE", c.variable)
		config, err := parseURL(c.url)
		if err != nil {
			t.Fatalf("%s: %v", c.url, err)
		}
		first := &pgconn.FallbackConfig{Host: config.ConnConfig.Host, TLSConfig: config.ConnConfig.TLSConfig}
		got := Map(append([]*pgconn.FallbackConfig{first}, config.ConnConfig.Fallbacks...), func(attempt *pgconn.FallbackConfig) string {
			switch {
			case attempt.TLSConfig == nil:
				return "plain"
			case attempt.TLSConfig.InsecureSkipVerify || attempt.TLSConfig.ServerName != attempt.Host:
				return "unverified"
			}
			return "verified"
		})
		if strings.Join(got, " ") != c.want {
			t.Errorf("%s with PGSSLMODE=%s tries %v, want %s", c.url, c.variable, got, c.want)
		}
	}
}
