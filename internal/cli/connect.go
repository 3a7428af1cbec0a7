package cli

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"caserver/client"
	"caserver/internal/pki"
)

// defaultDataDir is the folder of the service on this machine when --data-dir is not given.
func defaultDataDir() string {
	if dir := os.Getenv("CASERVER_DATA_DIR"); dir != "" {
		return dir
	}
	if os.Geteuid() == 0 {
		return "/var/lib/caserver"
	}
	return filepath.Join(cmp.Or(os.Getenv("XDG_STATE_HOME"), filepath.Join(os.Getenv("HOME"), ".local", "state")), "caserver")
}

func (a *app) dataDir() string { return cmp.Or(a.DataDir, defaultDataDir()) }

// connect makes a client from the flags. What they leave out comes from the data directory, but only for the
// service that wrote it: its admin token must never reach another URL.
func (a *app) connect() (*client.Client, error) {
	config := client.Config{URL: a.URL, Token: a.Token}
	trust := a.Trust
	localURL, err := a.readLocal("url")
	if config.URL == "" {
		if err != nil {
			return nil, fmt.Errorf("no service is named, and none was found on this machine (%w). Set CASERVER_URL, CASERVER_TOKEN and CASERVER_TRUST, or start one with: caserver serve", err)
		}
		config.URL = localURL
	}
	if err == nil && strings.TrimRight(config.URL, "/") == strings.TrimRight(localURL, "/") {
		if config.Token == "" {
			// Public commands need no token, and the others get the service's own refusal.
			config.Token, _ = a.readLocal("admin.token")
		}
		// A service with an operator's HTTPS certificate may have no trust.pem.
		if _, err := a.readLocal("trust.pem"); trust == "" && err == nil {
			trust = filepath.Join(a.dataDir(), "trust.pem")
		}
	}
	if trust != "" {
		data, err := os.ReadFile(trust)
		if err != nil {
			return nil, fmt.Errorf("--trust: %w", err)
		}
		if config.Trust, err = pki.ParsePool(data); err != nil {
			return nil, fmt.Errorf("--trust %s: %w", trust, err)
		}
	}
	return client.New(config)
}

func (a *app) readLocal(name string) (string, error) {
	data, err := os.ReadFile(filepath.Join(a.dataDir(), name))
	return strings.TrimSpace(pki.Text(data)), err
}
