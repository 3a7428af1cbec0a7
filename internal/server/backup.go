package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"caserver/internal/backup"
	"caserver/internal/localpg"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// Backup writes the database as it is at one moment. It changes nothing, and the service may be running.
func Backup(ctx context.Context, s Storage, to io.Writer) (*store.Manifest, error) {
	b := &backend{}
	defer b.close()
	url, err := b.locate(ctx, s, false)
	if err != nil {
		return nil, err
	}
	keys, err := signer.Open(s.keyFile())
	if err != nil {
		return nil, err
	}
	snapshot, err := store.TakeSnapshot(ctx, url)
	if err != nil {
		return nil, err
	}
	defer snapshot.Close()
	return &snapshot.Manifest, backup.Write(ctx, to, snapshot, keys)
}

// Restore fills an empty database from a backup, wholly or not at all. A dry run only reads the file through.
func Restore(ctx context.Context, s Storage, from io.Reader, dryRun bool) (*store.Manifest, error) {
	if err := s.check(); err != nil {
		return nil, err
	}
	keys, err := signer.Open(s.keyFile())
	if err != nil {
		return nil, err
	}
	file, err := backup.Open(from, keys)
	if err != nil {
		return nil, err
	}
	if dryRun {
		return &file.Manifest, file.Finish()
	}
	if s.DatabaseURL == "" {
		if err := s.makeDataDir(); err != nil {
			return nil, err
		}
	}
	b := &backend{}
	url, err := b.locate(ctx, s, true)
	if errors.Is(err, localpg.ErrInUse) {
		return nil, withRemedy(store.ErrOccupied)
	} else if err != nil {
		return nil, err
	}
	err = store.Restore(ctx, url, &file.Manifest, file, time.Now())
	return &file.Manifest, errors.Join(cmp.Or(file.Err(), withRemedy(err)), b.close())
}

// withRemedy completes the store's refusal of a database that is not empty.
func withRemedy(err error) error {
	if problem.CodeOf(err) == problem.Conflict {
		return fmt.Errorf("%w. Give a new, empty database, or a new --data-dir", err)
	}
	return err
}
