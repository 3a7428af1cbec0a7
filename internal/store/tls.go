package store

import (
	"crypto/tls"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// statesSSLMode reports whether the operator chose an sslmode, in the URL or else in PGSSLMODE.
//
// The driver does not tell its default from a stated "prefer", and a search of the text would be misled by a password.
// But it passes on the keys that it does not know, so it parses the URL once more with the key renamed.
func statesSSLMode(url string) bool {
	const renamed = "stated_sslmode"
	config, err := pgconn.ParseConfig(strings.ReplaceAll(url, "sslmode", renamed))
	if err != nil {
		return false
	}
	if mode, found := config.RuntimeParams[renamed]; found {
		return mode != ""
	}
	return os.Getenv("PGSSLMODE") != ""
}

// verifyRemoteHosts gives sslmode=verify-full to each host that is not on this machine. The driver's default checks no
// certificate and falls back to plaintext, and whoever can answer as the database can make itself an admin token.
func verifyRemoteHosts(config *pgconn.Config) {
	first := &pgconn.FallbackConfig{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}
	attempts := append([]*pgconn.FallbackConfig{first}, config.Fallbacks...)
	var kept []*pgconn.FallbackConfig
	for _, attempt := range attempts {
		if !isLocal(attempt.Host) {
			if attempt.TLSConfig == nil {
				hasTLS := func(other *pgconn.FallbackConfig) bool {
					return other.Host == attempt.Host && other.Port == attempt.Port && other.TLSConfig != nil
				}
				if slices.ContainsFunc(attempts, hasTLS) {
					continue
				}
				attempt.TLSConfig = &tls.Config{}
			}
			// The driver has put sslrootcert and any client certificate there already.
			attempt.TLSConfig.InsecureSkipVerify, attempt.TLSConfig.ServerName = false, attempt.Host
		}
		kept = append(kept, attempt)
	}
	config.Host, config.Port, config.TLSConfig, config.Fallbacks = kept[0].Host, kept[0].Port, kept[0].TLSConfig, kept[1:]
}

// isLocal goes by the host as it is written, since what another name resolves to can change.
func isLocal(host string) bool {
	if address, err := netip.ParseAddr(host); err == nil {
		return address.IsLoopback()
	}
	network, _ := pgconn.NetworkAddress(host, 0)
	return network == "unix" || strings.EqualFold(host, "localhost")
}
