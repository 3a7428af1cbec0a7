package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"caserver/internal/server"
	"caserver/internal/store"
)

type backupCmd struct {
	File string `arg:"" help:"A file that does not exist yet, or - for standard output."`
	storageFlags
}

func (backupCmd) Help() string {
	return `Run it with the same data directory or database flags as the service. The file is encrypted under the master key,
so keep a copy of that key somewhere else.

	caserver backup monday.backup`
}

func (c *backupCmd) Run(ctx context.Context, a *app) error {
	storage, err := c.storage(a)
	if err != nil {
		return err
	}
	var manifest *store.Manifest
	write := func(to io.Writer) (err error) {
		manifest, err = server.Backup(ctx, storage, to)
		return interruption(ctx, err)
	}
	switch {
	case c.File != "-":
		err = createFile(c.File, write)
	case isTerminal(a.stdout):
		err = errors.New("a backup is not text; name a file, or redirect standard output")
	default:
		err = write(a.stdout)
	}
	if err == nil {
		a.note("Backed up %s.", describeBackup(manifest))
	}
	return err
}

// createFile makes a private file that appears whole and durable or not at all, and replaces none.
func createFile(path string, write func(io.Writer) error) error {
	vacant := func() error {
		if _, err := os.Lstat(path); err == nil {
			return fmt.Errorf("%s exists, and a backup never overwrites; choose another name", path)
		}
		return nil
	}
	if err := vacant(); err != nil {
		return err
	}
	file, err := output{path: path, mode: privateMode}.begin()
	if err != nil {
		return err
	}
	defer file.Cleanup()
	if err := write(file); err != nil {
		return err
	}
	if err := vacant(); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(file.CloseAtomicallyReplace(), dir.Sync(), dir.Close())
}

// interruption reports a signal as the cause of an error, in place of the database error that it led to.
func interruption(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return errors.New("interrupted, with nothing half done; run the command again")
	}
	return err
}

func describeBackup(m *store.Manifest) string {
	return fmt.Sprintf("%s as of %s, with schema %d and master key %s", count(int(m.Certificates), "certificate"), cell(m.TakenAt.UTC()), m.Schema, cell(m.MasterKeyIDs))
}

type restoreCmd struct {
	File string `arg:"" help:"The backup, or - for standard input."`
	storageFlags
	DryRun bool `help:"Only check that the file is whole and that the master key opens it."`
}

func (restoreCmd) Help() string {
	return `Restore in place of caserver init, or before a private Postgres is first served.
It needs the master key that the service had when the backup was taken.

	caserver restore monday.backup --data-dir /var/lib/caserver --master-key-file master.key
	caserver restore monday.backup --database-url postgres://caserver@db/caserver --master-key-file master.key
	caserver restore monday.backup --dry-run`
}

func (c *restoreCmd) Run(ctx context.Context, a *app) error {
	storage, err := c.storage(a)
	if err != nil {
		return err
	}
	in := a.stdin
	if c.File != "-" {
		file, err := os.Open(c.File)
		if err != nil {
			return err
		}
		defer file.Close()
		in = file
	}
	manifest, err := server.Restore(ctx, storage, in, c.DryRun)
	switch {
	case err != nil:
		return interruption(ctx, err)
	case c.DryRun:
		a.note("The backup is whole: %s.", describeBackup(manifest))
	default:
		a.note("Restored %s.", describeBackup(manifest))
		a.note("Start caserver serve with the same flags. The tokens of that time work; repeat any later revocation.")
	}
	return nil
}
