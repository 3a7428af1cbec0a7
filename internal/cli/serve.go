package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"time"

	"al.essio.dev/pkg/shellescape"

	"caserver/internal/server"
)

// storageFlags name the service's state, for the commands that reach it directly.
type storageFlags struct {
	DatabaseURL       string `placeholder:"URL" env:"CASERVER_DATABASE_URL" help:"Postgres 15 or later, as postgres://USER:PASSWORD@HOST/NAME. A remote host is verified by TLS unless sslmode says otherwise. Default: a private one in the data directory."`
	MasterKeyFile     string `placeholder:"FILE" env:"CASERVER_MASTER_KEY_FILE" help:"The key that seals the CA keys: 32 random bytes in base64. Default, for the private database only: master.key in the data directory."`
	NoPrivateDatabase bool   `env:"CASERVER_NO_PRIVATE_DATABASE" help:"Fail if --database-url is missing, instead of starting a fresh CA."`
}

func (f storageFlags) storage(a *app) (server.Storage, error) {
	dir, err := filepath.Abs(a.dataDir())
	return server.Storage{DataDir: dir, DatabaseURL: strings.TrimSpace(f.DatabaseURL), MasterKeyFile: f.MasterKeyFile, NoPrivateDatabase: f.NoPrivateDatabase}, err
}

type serveCmd struct {
	storageFlags
	Listen       string     `placeholder:"HOST:PORT" default:"127.0.0.1:8443" env:"CASERVER_LISTEN" help:"Where to listen. Default: 127.0.0.1:8443; :8443 is every address."`
	TLSName      []string   `placeholder:"NAME" env:"CASERVER_TLS_NAME" help:"A name or address that clients dial, for the HTTPS certificate. The loopback ones are always in it."`
	TLSCertFile  string     `placeholder:"FILE" env:"CASERVER_TLS_CERT_FILE" help:"Your own HTTPS certificate and chain, read again when it changes."`
	TLSKeyFile   string     `placeholder:"FILE" env:"CASERVER_TLS_KEY_FILE" help:"Its key."`
	TLSTrustFile string     `placeholder:"FILE" env:"CASERVER_TLS_TRUST_FILE" help:"The CAs that verify it, unless nodes already trust those."`
	LogLevel     slog.Level `placeholder:"LEVEL" default:"info" env:"CASERVER_LOG_LEVEL" help:"One of debug, info, warn and error."`
}

func (serveCmd) Help() string {
	return `On the private Postgres the first start makes a CA, and writes admin.token into the data directory. An outside
database needs caserver init or caserver restore first. Logs are JSON on standard error.

	caserver serve
	caserver serve --listen :8443 --tls-name ca.example.com --database-url postgres://caserver@db/caserver --master-key-file master.key`
}

func (c *serveCmd) Run(ctx context.Context, a *app) error {
	storage, err := c.storage(a)
	if err != nil {
		return err
	}
	tuneCollector()
	log := slog.New(slog.NewJSONHandler(a.stderr, &slog.HandlerOptions{Level: c.LogLevel}))
	s, err := server.Start(ctx, server.Config{
		Storage: storage, Listen: c.Listen, Log: log, Now: time.Now,
		HTTPS: server.HTTPS{Names: c.TLSName, CertFile: c.TLSCertFile, KeyFile: c.TLSKeyFile, TrustFile: c.TLSTrustFile},
	})
	if err != nil {
		return err
	}
	log.Info("serving", "url", s.URL, "version", version, "data_dir", storage.DataDir)
	if program, err := os.Executable(); err == nil && storage.DatabaseURL == "" {
		fmt.Fprintf(a.stdout, welcome, shellescape.Quote(program), shellescape.Quote(storage.DataDir))
	}
	select {
	case <-ctx.Done():
		log.Info("stopping")
	case err = <-s.Failed():
	}
	return errors.Join(err, s.Stop())
}

const welcome = `
caserver is ready. In another terminal, get a first certificate:

  eval "$(%s env --data-dir %s)"
  ca() { curl -sS --cacert "$CASERVER_TRUST" -H "Authorization: Bearer $CASERVER_TOKEN" "$@"; }
  prod=$CASERVER_URL/v1/clusters/prod
  ca -X PUT $prod -d '{"endpoint": "k8s.example.com:6443"}'
  ca -X PUT $prod/nodes/cp1 -d '{"roles": ["control-plane", "etcd"], "ips": ["192.0.2.10"]}'
  openssl ecparam -name prime256v1 -genkey -noout -out apiserver.key
  openssl req -new -key apiserver.key -subj / | ca -f "$prod/sign/apiserver?node=cp1" -d @- -o apiserver.crt
  openssl x509 -in apiserver.crt -noout -text

`

// tuneCollector trades a little memory for speed, since signing makes much garbage and keeps little.
// The runtime's own variables take precedence.
func tuneCollector() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(400)
	}
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(180 << 20)
	}
}

type recoverAdminCmd struct{ storageFlags }

func (recoverAdminCmd) Help() string {
	return `Run it where the service runs, with the same data directory or database flags. The service need not stop.
The lost token works until you revoke it.

	caserver recover-admin`
}

func (c *recoverAdminCmd) Run(ctx context.Context, a *app) error {
	storage, err := c.storage(a)
	if err != nil {
		return err
	}
	token, err := server.RecoverAdmin(ctx, storage)
	if token != "" {
		fmt.Fprintln(a.stdout, token)
	}
	return err
}
