package server

import (
	"context"
	"errors"
	"fmt"

	"caserver/internal/registry"
	"caserver/internal/signer"
	"caserver/internal/store"
)

var errNotInitialised = errors.New("the database holds no CA, and serve never makes a fresh CA in an outside one. " +
	"Check --database-url. If the data was lost, run caserver restore; for a new service, run caserver init")

// Init gives an outside database its first CA, and returns the first admin token, which it also keeps in the data
// directory. If the database has a CA under this master key, it changes nothing, not even the schema, and returns "".
//
// The tables are one transaction, and the CA with the token another. After a kill there is thus either a whole CA or
// none, and Init may be run again.
func Init(ctx context.Context, s Storage) (token string, err error) {
	if s.DatabaseURL == "" {
		return "", errors.New("no database is given. Set --database-url or CASERVER_DATABASE_URL; the private Postgres needs only caserver serve")
	}
	if err := s.check(); err != nil {
		return "", err
	}
	b := &backend{}
	defer b.close()
	if b.signer, err = signer.Open(s.keyFile()); err != nil {
		return "", err
	}
	contents, err := store.Inspect(ctx, s.DatabaseURL)
	if err != nil {
		return "", err
	}
	if contents.HasCA() {
		return "", b.signer.CheckMasterKeys(contents.MasterKeyIDs)
	}
	if err := s.checkUnused(); err != nil {
		return "", err
	}
	if err := s.makeDataDir(); err != nil {
		return "", err
	}
	config := commandConfig()
	config.URL = s.DatabaseURL
	if b.store, err = store.Open(ctx, config); err != nil {
		return "", err
	}
	return b.initialise(ctx, s)
}

// checkUnused refuses to put a fresh CA in the place of one that has run in the data directory.
func (s Storage) checkUnused() error {
	if s.has(URLFile) {
		return fmt.Errorf("the database is empty, but %s belongs to a service that has run before, so this would be a fresh CA in its place. "+
			"Check --database-url, or restore a backup. To start afresh, use another --data-dir", s.DataDir)
	}
	return nil
}

// initialise makes the system cluster and the first admin token. It returns "" if another process came first.
func (b *backend) initialise(ctx context.Context, s Storage) (token string, err error) {
	err = (&registry.Registry{Store: b.store, Signer: b.signer}).Initialise(ctx, func(made string) error {
		token = made
		return s.write(AdminTokenFile, []byte(token+"\n"), 0o600)
	})
	if err != nil {
		return "", err
	}
	if token != "" {
		return token, nil
	}
	// The other process may have had another master key.
	ids, err := b.store.MasterKeyIDs(ctx)
	if err != nil {
		return "", err
	}
	return "", b.signer.CheckMasterKeys(ids)
}
