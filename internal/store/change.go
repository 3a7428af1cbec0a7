package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"caserver/internal/ca"

	"github.com/jackc/pgx/v5"
)

// begin fixes the isolation level, because each statement after the lock must see what was committed before it.
const begin = "BEGIN ISOLATION LEVEL READ COMMITTED"

// A Tx is one atomic, durable change, with its audit records.
type Tx struct {
	Reader
	// Now is when the change got its lock.
	Now time.Time

	by        ca.Actor
	clusterID int64
	closing   pgx.Batch
}

// Record adds an event to the audit trail, under the cluster that is being changed.
func (tx *Tx) Record(action, target, format string, args ...any) {
	tx.closing.Queue(insertEvent, eventRow(tx.Now, tx.clusterID, tx.by, action, target, fmt.Sprintf(format, args...))...)
}

// ChangeService runs change while no other change to any cluster does.
func (s *Store) ChangeService(ctx context.Context, by ca.Actor, change func(*Tx) error) error {
	var opening pgx.Batch
	opening.Queue(begin)
	opening.Queue("SELECT begin_change('{0}')")
	return s.transact(ctx, by, &opening, change)
}

// Change runs change while no other change to the cluster does, and gives it the cluster as it is then.
func (s *Store) Change(ctx context.Context, by ca.Actor, cluster string, change func(*Tx, *ca.Cluster) error) error {
	var locked int64
	var heads []clusterHead
	var opening pgx.Batch
	opening.Queue(begin)
	opening.Queue("SELECT id, begin_change(ARRAY[id]) FROM clusters "+clusterNamed, cluster).Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, []any{&locked, nil}, func() error { return nil })
		return err
	})
	opening.Queue(selectHeads+clusterNamed, cluster).Query(func(rows pgx.Rows) (err error) {
		heads, err = pgx.CollectRows(rows, pgx.RowToStructByPos[clusterHead])
		return err
	})
	return s.transact(ctx, by, &opening, func(tx *Tx) error {
		if len(heads) == 0 || heads[0].ID != locked {
			return ca.NoCluster(cluster)
		}
		c, err := tx.clusterAt(ctx, heads[0])
		if err != nil {
			return err
		}
		tx.clusterID = c.ID
		// A change that finds its work done may be seeing a commit that no standby has yet. Only a transaction
		// that writes waits for the standby, and so for all that came before it.
		tx.closing.Queue("UPDATE clusters SET created_at = created_at WHERE id = $1 AND pg_current_xact_id_if_assigned() IS NULL", c.ID)
		return change(tx, c)
	})
}

func (s *Store) transact(ctx context.Context, by ca.Actor, opening *pgx.Batch, change func(*Tx) error) error {
	if s.databaseDown.Load() {
		return errUnavailable
	}
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return s.fault(err)
	}
	// The pool closes a connection that comes back inside a transaction, so no path leaves one open.
	defer conn.Release()
	tx := &Tx{Reader: Reader{store: s, db: conn}, by: by}
	if err = tx.send(ctx, opening); err == nil {
		tx.Now = s.Now()
		err = change(tx)
	}
	if err == nil && conn.Conn().PgConn().TxStatus() != 'T' {
		err = errors.New("a change went on after a failed statement")
	}
	if err != nil {
		conn.Exec(ctx, "ROLLBACK")
		return err
	}
	tx.closing.Queue("COMMIT")
	return tx.send(ctx, &tx.closing)
}
