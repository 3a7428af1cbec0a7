package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"caserver/internal/ca"
	"caserver/internal/store"
)

// presence is what this replica last told the others about itself.
type presence struct {
	store.Replica
	told time.Time
}

// join announces the replica before it serves. The background job repeats that, and reports any failure.
func (s *Server) join(ctx context.Context, address net.Addr) {
	machine, _ := os.Hostname()
	s.presence.Name = machine + " " + address.String()
	s.watchMasterKeys(ctx)
}

// leave deregisters the replica, so that a rotation of the master key does not wait for it.
func (s *Server) leave() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	s.store.RemoveReplica(ctx, s.presence.Name)
}

// watchMasterKeys follows the master key file, and says in the database which keys it holds.
func (s *Server) watchMasterKeys(ctx context.Context) error {
	needed, err := s.store.MasterKeyIDs(ctx)
	if err != nil {
		return err
	}
	held, unreadable := s.signer.Reload()
	missing := s.signer.CheckMasterKeys(needed)
	s.lacksKey.Store(missing != nil)
	if p := &s.presence; !slices.Equal(held, p.MasterKeyIDs) || time.Since(p.told) > store.ReplicaTimeout/3 {
		if err := s.store.Announce(ctx, store.Replica{Name: p.Name, MasterKeyIDs: held}); err != nil {
			return err
		}
		p.MasterKeyIDs, p.told = held, time.Now()
	}
	if err := cmp.Or(missing, unreadable); err != nil {
		return err
	}
	if slices.ContainsFunc(needed, func(id string) bool { return !slices.Contains(held, id) }) {
		return errors.New("the master key file no longer holds the key in use, so this replica could not start again; put the key back")
	}
	return nil
}

// A MasterKey is one key of the master key file.
type MasterKey struct {
	ID    string `json:"id"`
	InUse bool   `json:"in_use"`
	// Lacking names the running replicas whose own files do not hold it.
	Lacking []string `json:"lacking"`
}

// MasterKeys describes the keys of the master key file, in order.
func MasterKeys(ctx context.Context, s Storage) ([]MasterKey, error) {
	b, err := s.openForCommand(ctx)
	if err != nil {
		return nil, err
	}
	defer b.close()
	return b.masterKeys(ctx, &b.store.Reader)
}

func (b *backend) masterKeys(ctx context.Context, r *store.Reader) ([]MasterKey, error) {
	held, err := b.signer.Reload()
	if err != nil {
		return nil, err
	}
	inUse, err := r.MasterKeyIDs(ctx)
	if err != nil {
		return nil, err
	}
	replicas, err := r.Replicas(ctx)
	return store.Map(held, func(id string) MasterKey {
		key := MasterKey{ID: id, InUse: slices.Contains(inUse, id), Lacking: []string{}}
		for _, replica := range replicas {
			// A private Postgres that this command had to start has no server.
			if b.private == nil && !slices.Contains(replica.MasterKeyIDs, id) {
				key.Lacking = append(key.Lacking, replica.Name)
			}
		}
		return key
	}), err
}

// ErrReplicasLackKey means that a rotation changed nothing, because some replica could not have followed it.
var ErrReplicasLackKey = errors.New("the new master key is not yet in the file of every running replica")

// A Resealing is the outcome of a rotation of the master key.
type Resealing struct {
	File string `json:"file"`
	ID   string `json:"id"`
	// Resealed is zero if the key was in use already.
	Resealed int `json:"resealed"`
}

// RotateMasterKey seals every key under the first one of the master key file, in one transaction, once all running
// replicas hold it. The private Postgres has one server and one file, so there it first adds a new key, unless an
// interrupted rotation has left one.
func RotateMasterKey(ctx context.Context, s Storage, timeout time.Duration) (*Resealing, error) {
	b, err := s.openForCommand(ctx)
	if err != nil {
		return nil, err
	}
	defer b.close()
	if s.DatabaseURL == "" {
		// The lock keeps two rotations from writing the file at once.
		err := b.store.ChangeService(ctx, ca.ServiceActor, func(tx *store.Tx) error {
			keys, err := b.masterKeys(ctx, &tx.Reader)
			if err != nil || !keys[0].InUse {
				return err
			}
			return b.signer.AddMasterKey()
		})
		if err != nil {
			return nil, err
		}
	}
	result := &Resealing{File: s.keyFile()}
	for deadline := time.Now().Add(timeout); ; time.Sleep(250 * time.Millisecond) {
		err := b.store.ChangeService(ctx, ca.ServiceActor, func(tx *store.Tx) error { return b.reseal(ctx, tx, result) })
		if !errors.Is(err, ErrReplicasLackKey) || time.Now().After(deadline) {
			return result, err
		}
	}
}

func (b *backend) reseal(ctx context.Context, tx *store.Tx, result *Resealing) error {
	keys, err := b.masterKeys(ctx, &tx.Reader)
	if err != nil {
		return err
	}
	next := keys[0]
	if !next.InUse && len(next.Lacking) > 0 {
		return fmt.Errorf("%w. Add it on %s, and run this again", ErrReplicasLackKey, strings.Join(next.Lacking, ", "))
	}
	result.ID = next.ID
	result.Resealed, err = tx.Reseal(ctx, next.ID, func(g *ca.Generation) error { return b.signer.Reseal(g, next.ID) })
	if result.Resealed > 0 {
		tx.Record("masterkey.rotate", next.ID, "%d keys sealed anew", result.Resealed)
	}
	return err
}
