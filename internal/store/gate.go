package store

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// The refusals of the gate.
var (
	// ErrStale means that something on which the decision rested has changed, so it must be made again.
	ErrStale = errors.New("the decision rests on state that has changed")
	// ErrKey means that the key is another holder's or is compromised.
	ErrKey = errors.New("the key may not be used")
)

// refusals are the gate's answer. Where there are any, it has stored nothing, and there is one for each candidate.
type refusals []string

// of returns nil for a candidate that was not itself refused.
func (r refusals) of(i int) error {
	switch {
	case r == nil:
		return errors.New("the gate gave no answer")
	case len(r) == 0 || r[i] == "":
		return nil
	case r[i] == "key":
		return ErrKey
	}
	return ErrStale
}

const (
	admit     = "admit_candidates($1, $2, $3)"
	wholeGate = "SELECT store_candidates($1, " + admit + ")"
	// In halves, the refusals stay with the transaction, so the second half need not wait for the first one's reply.
	firstHalf  = "SELECT set_config('caserver.refusals', " + admit + "::text, true)"
	secondHalf = "SELECT store_candidates($1, current_setting('caserver.refusals')::text[])"
)

// AddCertificate passes one certificate through the gate as part of a larger change.
func (tx *Tx) AddCertificate(ctx context.Context, c *Candidate) error {
	if err := c.sign(); err != nil {
		return err
	}
	if err := learnCandidates(ctx, tx.conn); err != nil {
		return tx.store.fault(err)
	}
	refused, err := first(ctx, &tx.Reader, pgx.RowTo[refusals], wholeGate, admitArguments([]*Candidate{c})...)
	if err != nil {
		return err
	}
	return refused.of(0)
}

// commitWhole takes signed candidates through the gate, in one round trip.
func commitWhole(ctx context.Context, conn *pgx.Conn, candidates []*Candidate) (refused refusals, err error) {
	var batch pgx.Batch
	batch.Queue(begin)
	batch.Queue(wholeGate, admitArguments(candidates)...).QueryRow(func(row pgx.Row) error { return row.Scan(&refused) })
	batch.Queue("COMMIT")
	err = conn.SendBatch(ctx, &batch).Close()
	return refused, err
}

// commitInHalves has the database admit a candidate while sign runs, and then stores and commits it, all in one
// round trip. It needs prepared statements. After an error the connection must go back to the pool, which drops
// one that is inside a transaction.
func commitInHalves(ctx context.Context, conn *pgx.Conn, c *Candidate, sign func() error) (refused refusals, err error) {
	var statements [4]*pgconn.StatementDescription
	for i, sql := range [...]string{begin, firstHalf, secondHalf, "COMMIT"} {
		if statements[i], err = conn.Prepare(ctx, sql, sql); err != nil {
			return nil, err
		}
	}
	pipeline := conn.PgConn().StartPipeline(ctx)
	defer pipeline.Close()
	var query pgx.ExtendedQueryBuilder
	send := func(statement *pgconn.StatementDescription, args ...any) {
		if err == nil {
			err = query.Build(conn.TypeMap(), statement, args)
		}
		if err == nil {
			pipeline.SendQueryStatement(statement, query.ParamValues, query.ParamFormats, slices.Clone(query.ResultFormats))
		}
	}
	batch := []*Candidate{c}
	send(statements[0])
	if send(statements[1], admitArguments(batch)...); err != nil {
		return nil, err
	}
	// The database times out a transaction only between syncs, and a replica that freezes must not keep the lock.
	if err := pipeline.Sync(); err != nil {
		return nil, err
	}
	if err := sign(); err != nil {
		pipeline.SendQueryParams("ROLLBACK", nil, nil, nil, nil)
		pipeline.Sync()
		return nil, err
	}
	send(statements[2], encodeBatch(batch))
	if send(statements[3]); err != nil {
		return nil, err
	}
	if err := pipeline.Sync(); err != nil {
		return nil, err
	}
	for _, statement := range []string{begin, firstHalf, "sync", secondHalf} {
		result, err := pipeline.GetResults()
		if err != nil {
			return nil, err
		}
		if statement == secondHalf {
			reply := pgx.RowsFromResultReader(conn.TypeMap(), result.(*pgconn.ResultReader))
			if refused, err = pgx.CollectOneRow(reply, pgx.RowTo[refusals]); err != nil {
				return nil, err
			}
		}
	}
	return refused, pipeline.Close()
}
