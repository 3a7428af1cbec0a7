package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"

	"caserver/internal/access"
	"caserver/internal/ca"
	"caserver/internal/localpg"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// The files in the data directory.
const (
	AdminTokenFile = "admin.token"
	TrustFile      = "trust.pem"
	URLFile        = "url"
	MasterKeyFile  = "master.key"
)

// Storage says where the service's state is.
type Storage struct {
	DataDir string
	// DatabaseURL is empty for the private Postgres under DataDir.
	DatabaseURL string
	// MasterKeyFile may be empty with the private Postgres, whose key is then kept in DataDir.
	MasterKeyFile     string
	NoPrivateDatabase bool
}

func (s Storage) path(name string) string { return filepath.Join(s.DataDir, name) }

func (s Storage) keyFile() string { return cmp.Or(s.MasterKeyFile, s.path(MasterKeyFile)) }

func (s Storage) has(name string) bool {
	_, err := os.Stat(s.path(name))
	return !errors.Is(err, fs.ErrNotExist)
}

// makeDataDir lets others pass through, as the private Postgres must when the service runs as root.
func (s Storage) makeDataDir() error {
	if err := os.MkdirAll(s.DataDir, 0o711); err != nil {
		return fmt.Errorf("cannot make the data directory; choose another with --data-dir: %w", err)
	}
	return nil
}

// write replaces a file atomically and durably.
func (s Storage) write(name string, data []byte, mode fs.FileMode) error {
	if err := renameio.WriteFile(s.path(name), data, mode, renameio.IgnoreUmask(), renameio.WithTempDir(s.DataDir), renameio.WithStaticPermissions(mode)); err != nil {
		return fmt.Errorf("cannot write to the data directory; choose another with --data-dir: %w", err)
	}
	dir, err := os.Open(s.DataDir)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func (s Storage) check() error {
	switch {
	case s.DatabaseURL == "" && s.NoPrivateDatabase:
		return errors.New("no database is given, and a private one would be a fresh CA. Set --database-url or CASERVER_DATABASE_URL")
	case s.DatabaseURL != "" && s.MasterKeyFile == "":
		return errors.New("--database-url needs --master-key-file. For a new, empty database, make one with: openssl rand -base64 32")
	}
	return nil
}

// A backend is the open database, and the keys to what it holds.
type backend struct {
	store   *store.Store
	signer  *signer.Signer
	private *localpg.Server
}

// open connects to the database, and proves that the master key is its own before it changes anything. Only a service
// that is starting migrates, since that can stop the replicas of an older release, and only on the private Postgres
// does it make a first CA. A command may share the private Postgres of a service that runs.
func (s Storage) open(ctx context.Context, config store.Config, serving bool) (_ *backend, err error) {
	b := &backend{}
	defer func() {
		if err != nil {
			b.close()
		}
	}()
	if config.URL, err = b.locate(ctx, s, serving); err != nil {
		return nil, err
	}
	contents, err := store.Inspect(ctx, config.URL)
	if err != nil {
		return nil, err
	}
	switch {
	case !contents.HasCA() && !serving:
		err = store.ErrNoCA
	case !contents.HasCA() && s.DatabaseURL != "":
		err = errNotInitialised
	case !contents.HasCA():
		err = s.prepareFirstStart()
	case !serving:
		err = contents.CheckMigrated()
	}
	if err != nil {
		return nil, err
	}
	if b.signer, err = signer.Open(s.keyFile()); err != nil {
		return nil, err
	}
	if err := b.signer.CheckMasterKeys(contents.MasterKeyIDs); err != nil {
		return nil, err
	}
	if b.store, err = store.Open(ctx, config); err != nil {
		return nil, err
	}
	if !contents.HasCA() {
		if _, err := b.initialise(ctx, s); err != nil {
			return nil, err
		}
	}
	return b, nil
}

// prepareFirstStart gives an empty private Postgres its master key, unless the operator has one.
func (s Storage) prepareFirstStart() error {
	if err := s.checkUnused(); err != nil || s.MasterKeyFile != "" || s.has(MasterKeyFile) {
		return err
	}
	return s.write(MasterKeyFile, signer.NewMasterKey(), 0o600)
}

// locate returns the database's URL, and starts the private Postgres if need be. Only with create may that be new.
func (b *backend) locate(ctx context.Context, s Storage, create bool) (url string, err error) {
	if err := s.check(); err != nil || s.DatabaseURL != "" {
		return s.DatabaseURL, err
	}
	if !create {
		if !s.has("postgres") {
			return "", fmt.Errorf("%s holds no database. Give the same --data-dir, or --database-url and --master-key-file, as the service has", s.DataDir)
		}
		if url, running := localpg.RunningURL(s.DataDir); running {
			return url, nil
		}
	}
	if b.private, err = localpg.Start(ctx, s.DataDir); err != nil {
		return "", err
	}
	return b.private.URL(), nil
}

// openForCommand opens the database of a service that may be running.
func (s Storage) openForCommand(ctx context.Context) (*backend, error) {
	return s.open(ctx, commandConfig(), false)
}

func commandConfig() store.Config {
	return store.Config{Now: time.Now, Log: slog.New(slog.DiscardHandler)}
}

func (b *backend) close() error {
	if b.store != nil {
		b.store.Close()
	}
	if b.private != nil {
		return b.private.Stop()
	}
	return nil
}

// RecoverAdmin makes a new admin token for whoever has the database and its master key. Where a service has run
// in the data directory, the token also replaces the one kept there.
func RecoverAdmin(ctx context.Context, s Storage) (token string, err error) {
	b, err := s.openForCommand(ctx)
	if err != nil {
		return "", err
	}
	defer b.close()
	err = b.store.ChangeService(ctx, ca.ServiceActor, func(tx *store.Tx) error {
		token, err = access.CreateAdminToken(ctx, tx, "recover-admin")
		return err
	})
	if err == nil && s.has(URLFile) {
		err = s.write(AdminTokenFile, []byte(token+"\n"), 0o600)
	}
	return token, err
}
