package cli

import (
	"context"
	"fmt"
	"path/filepath"

	"caserver/internal/server"
)

type initCmd struct {
	DatabaseURL   string `placeholder:"URL" env:"CASERVER_DATABASE_URL" help:"An empty database on Postgres 15 or later, as postgres://USER:PASSWORD@HOST/NAME."`
	MasterKeyFile string `placeholder:"FILE" env:"CASERVER_MASTER_KEY_FILE" help:"The key that seals the CA keys: 32 random bytes in base64."`
	Quiet         bool   `help:"Do not print the token. Use it wherever the output goes to a log."`
}

func (initCmd) Help() string {
	return `Run it once, before the first caserver serve, and never from a script that runs at every start. It prints the first
admin token, and writes it to admin.token in the data directory. On a database that has a CA under this master key it
changes nothing and exits with 0. The private Postgres needs no init.

	caserver init --database-url postgres://caserver@db/caserver --master-key-file master.key`
}

func (c *initCmd) Run(ctx context.Context, a *app) error {
	storage, err := storageFlags{DatabaseURL: c.DatabaseURL, MasterKeyFile: c.MasterKeyFile}.storage(a)
	if err != nil {
		return err
	}
	token, err := server.Init(ctx, storage)
	if err != nil {
		return interruption(ctx, err)
	}
	if token == "" {
		a.note("Nothing changed: the database has a CA already. For an admin token, run caserver recover-admin.")
		return nil
	}
	a.note("Made a new CA. Its admin token is in %s. Start caserver serve with the same database and master key.",
		filepath.Join(storage.DataDir, server.AdminTokenFile))
	if !c.Quiet {
		_, err = fmt.Fprintln(a.stdout, token)
	}
	return err
}
