package cli

import (
	"context"
	"errors"
	"fmt"

	"caserver/internal/duration"
	"caserver/internal/server"
)

type masterKeyCmd struct {
	List   masterKeyListCmd   `cmd:"" help:"Show which key of the file is in use, and which replicas lack each."`
	Rotate masterKeyRotateCmd `cmd:"" help:"Seal every CA key under a new master key, while the service runs."`
}

type masterKeyListCmd struct{ storageFlags }

func (c *masterKeyListCmd) Run(ctx context.Context, a *app) error {
	storage, err := c.storage(a)
	if err != nil {
		return err
	}
	keys, err := server.MasterKeys(ctx, storage)
	if err != nil {
		return err
	}
	return masterKeyTable.print(a, 0, onePage(keys))
}

var masterKeyTable = table[server.MasterKey]{
	header: "ID IN-USE REPLICAS-WITHOUT-IT",
	row:    func(k server.MasterKey) []any { return []any{k.ID, k.InUse, k.Lacking} },
}

type masterKeyRotateCmd struct {
	storageFlags
	Wait string `placeholder:"DURATION" default:"1m" help:"How long to wait for every running replica to hold the new key. Default: 1m."`
}

func (masterKeyRotateCmd) Help() string {
	return `With the private database it makes the new key. Otherwise, first put a new key on the first line of every replica's
file, above the old one. If it is interrupted, run it again. Earlier backups still need the old key.

	caserver master-key rotate`
}

func (c *masterKeyRotateCmd) Run(ctx context.Context, a *app) error {
	storage, err := c.storage(a)
	if err != nil {
		return err
	}
	timeout, err := duration.Parse(c.Wait)
	if err != nil {
		return fmt.Errorf("--wait: %w", err)
	}
	result, err := server.RotateMasterKey(ctx, storage, timeout)
	switch {
	case errors.Is(err, server.ErrReplicasLackKey):
		return exitError{exitWaiting, err}
	case err != nil:
		return interruption(ctx, err)
	case a.wantsJSON():
		return a.printJSON(result)
	case result.Resealed == 0:
		a.note("Nothing changed: the first key of %s is in use already. To rotate, put a new one above it, from: openssl rand -base64 32", result.File)
	default:
		a.note("Sealed %s under master key %s, the first in %s.", count(result.Resealed, "key"), result.ID, result.File)
		a.note("Copy that file to where you keep the key, and take a backup. Earlier backups need the lines below the first.")
	}
	return nil
}
