package cli

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"caserver/client"
	"caserver/internal/agent"
	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/internal/server"
	"caserver/openapi"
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

// emptyFlags finds the global flags whose flag or variable is there and blank, as an unset shell variable leaves it.
func emptyFlags(command *kong.Context) map[string]string {
	empty := map[string]string{}
	for _, flag := range command.Model.Flags {
		if value, isText := flag.Target.Interface().(string); !isText || strings.TrimSpace(value) != "" {
			continue
		}
		for _, variable := range flag.Envs {
			if _, set := os.LookupEnv(variable); set {
				empty[flag.Name] = variable + " is set and empty. Give it a value, or unset it"
			}
		}
		if slices.ContainsFunc(command.Path, func(step *kong.Path) bool { return step.Flag == flag }) {
			empty[flag.Name] = "--" + flag.Name + " is empty, as from a shell variable that is not set. Give it a value, or leave it out"
		}
	}
	return empty
}

// refuseEmpty fails for the first of the flags that was given empty. Their defaults are this machine's service and
// its admin token, which a script that has lost a value must not get in its place.
func (a *app) refuseEmpty(flags ...string) error {
	for _, flag := range flags {
		if cause, empty := a.givenEmpty[flag]; empty {
			return errors.New(cause)
		}
	}
	return nil
}

// connect makes a client from the flags. What they leave out comes from the data directory, but only for the
// service that wrote it: its admin token must never reach another URL.
func (a *app) connect() (*client.Client, error) {
	// An empty --token, --client-cert or --data-dir is harmless where other flags leave no default to take.
	usesDefaults := a.URL == "" || a.Token == "" && a.ClientCert == ""
	if err := a.refuseEmpty(when(a.ClientCert == "", "token"), "url", when(a.Token == "", "client-cert"), when(usesDefaults, "data-dir")); err != nil {
		return nil, err
	}
	config := client.Config{URL: a.URL, Token: a.Token, OnWarning: func(warning string) { a.warnings = append(a.warnings, warning) }}
	trust := a.Trust
	localURL, err := a.readLocal(server.URLFile)
	// On a node, its own identity is the credential of last resort, for the service that issued it.
	if err != nil && a.Token == "" && a.ClientCert == "" {
		nodeURL, nodeTrust, certificate, key := agent.ServiceOf(cmp.Or(os.Getenv("CASERVER_DIR"), kubeadm.StandardDir))
		if nodeURL != "" && cmp.Or(a.URL, nodeURL) == nodeURL {
			config.URL, trust, a.ClientCert, a.ClientKey = nodeURL, cmp.Or(trust, nodeTrust), certificate, key
		}
	}
	if config.URL == "" {
		if err != nil {
			return nil, fmt.Errorf("no service is named, and none was found on this machine (%w). Set CASERVER_URL, CASERVER_TOKEN and CASERVER_TRUST, or start one with: caserver serve", err)
		}
		config.URL = localURL
	}
	if err == nil && strings.TrimRight(config.URL, "/") == strings.TrimRight(localURL, "/") {
		if config.Token == "" && a.ClientCert == "" {
			// Public commands need no token, and the others get the service's own refusal.
			config.Token, _ = a.readLocal(server.AdminTokenFile)
		}
		// A service with an operator's HTTPS certificate may have no trust.pem.
		if _, err := a.readLocal(server.TrustFile); trust == "" && err == nil {
			trust = filepath.Join(a.dataDir(), server.TrustFile)
		}
	}
	if trust != "" {
		if config.Trust, err = parseInput(a, trust, pki.ParsePool); err != nil {
			return nil, fmt.Errorf("--trust: %w", err)
		}
	}
	if a.ClientCert != "" {
		if config.Certificate, err = a.clientCertificate(); err != nil {
			return nil, fmt.Errorf("--client-cert: %w", err)
		}
	}
	return client.New(config)
}

func (a *app) clientCertificate() (*tls.Certificate, error) {
	pair, err := a.readKeyPair(a.ClientCert, cmp.Or(a.ClientKey, a.ClientCert))
	if err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair([]byte(pair.Certificate), []byte(pair.Key))
	return &certificate, err
}

func isUntrusted(err error) bool { return errors.As(err, new(*tls.CertificateVerificationError)) }

// explain writes an error for the terminal, adding the remedy where the cause lies in the connection.
func explain(err error) string {
	if refusal, ok := errors.AsType[*openapi.Problem](err); ok {
		hint, named := flagHints[problem.Code(refusal.Code)]
		return printable(err.Error()) + when(named, "\n"+hint)
	}
	text := printableLines(err.Error())
	switch network, _ := errors.AsType[*net.OpError](err); {
	case errors.As(err, new(x509.HostnameError)):
		return text + "\nUse one of those names in CASERVER_URL, or give the service this one with --tls-name."
	case isUntrusted(err):
		return text + "\nSet CASERVER_TRUST to a current copy of the service's trust.pem."
	case network != nil && network.Op == "dial":
		return text + "\nCheck that the service runs, and that CASERVER_URL names it."
	}
	return text
}

// flagHints translate the remedies that the service words for its API.
var flagHints = map[problem.Code]string{
	problem.Unauthenticated:      "Set CASERVER_TOKEN. On the service's own machine, run this as a user who can read its admin.token; if that is lost: caserver recover-admin",
	problem.NeedsAcknowledgement: "To accept that, add --acknowledge.",
}

func (a *app) readLocal(name string) (string, error) {
	data, err := os.ReadFile(filepath.Join(a.dataDir(), name))
	return strings.TrimSpace(pki.Text(data)), err
}
