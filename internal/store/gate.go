package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"caserver/internal/pki"
)

// The verdicts of the gate.
var (
	// ErrStale means that something on which the decision rested has changed, so it must be made again.
	ErrStale = errors.New("the decision rests on state that has changed")
	// ErrKey means that the key is another holder's or is compromised.
	ErrKey = errors.New("the key may not be used")
)

// Conditions must still hold when a certificate is committed.
type Conditions struct {
	ClusterRevision int64
	NodeRevision    int64
	// TokenID must exist, and Credential must not be revoked.
	TokenID    string
	Credential pki.Serial
	// Claim, unless empty, must be unused, and is used up.
	Claim string
}

// A Candidate is a certificate on its way through the gate.
type Candidate struct {
	*Certificate
	Conditions
	// Sign makes the certificate's DER. The store calls it once, in the goroutine that brought the candidate.
	Sign func() ([]byte, error)

	verdict error
	done    chan error
}

func (c *Candidate) sign() (err error) {
	c.DER, err = c.Sign()
	return err
}

// AddCertificate passes one certificate through the gate as part of a larger change.
func (tx *Tx) AddCertificate(ctx context.Context, c *Candidate) error {
	if err := c.sign(); err != nil {
		return err
	}
	var batch pgx.Batch
	queueGate(&batch, []*Candidate{c})
	if err := tx.send(ctx, &batch); err != nil {
		return err
	}
	return c.verdict
}

// The gate is two functions, which both take the columns of described. The first also takes those of conditions.
// The second takes the first's verdicts, and the columns of signed.
const describedColumns, conditionColumns, signedColumns = 11, 7, 6

func described(rows []*Candidate) []any {
	return []any{
		Map(rows, func(c *Candidate) []byte { return c.Serial }),
		Map(rows, func(c *Candidate) int64 { return c.ClusterID }),
		Map(rows, func(c *Candidate) int64 { return c.GenerationID }),
		Map(rows, func(c *Candidate) int64 { return c.NodeID }),
		Map(rows, func(c *Candidate) string { return c.CA }),
		Map(rows, func(c *Candidate) string { return c.Profile }),
		Map(rows, func(c *Candidate) string { return c.Holder }),
		Map(rows, func(c *Candidate) []byte { return c.KeyHash[:] }),
		Map(rows, func(c *Candidate) string { return strings.Join(c.Names, "\n") }),
		Map(rows, func(c *Candidate) time.Time { return c.NotBefore }),
		Map(rows, func(c *Candidate) time.Time { return c.NotAfter }),
	}
}

func conditions(rows []*Candidate) []any {
	clusters := Map(rows, func(c *Candidate) int64 { return c.ClusterID })
	slices.Sort(clusters)
	return []any{
		slices.Compact(clusters),
		Map(rows, func(c *Candidate) string { return c.Cluster }),
		Map(rows, func(c *Candidate) int64 { return c.ClusterRevision }),
		Map(rows, func(c *Candidate) int64 { return c.NodeRevision }),
		Map(rows, func(c *Candidate) string { return c.TokenID }),
		Map(rows, func(c *Candidate) []byte { return c.Credential }),
		Map(rows, func(c *Candidate) string { return c.Claim }),
	}
}

func signed(rows []*Candidate) []any {
	return []any{
		Map(rows, func(c *Candidate) time.Time { return c.IssuedAt }),
		Map(rows, func(c *Candidate) string { return c.By.Name }),
		Map(rows, func(c *Candidate) string { return c.OnBehalfOf }),
		Map(rows, func(c *Candidate) string { return c.By.Source }),
		Map(rows, func(c *Candidate) string { return string(c.Class) }),
		Map(rows, func(c *Candidate) []byte { return c.DER }),
	}
}

// parameters writes "$from, …" for count of them.
func parameters(from, count int) string {
	numbers := make([]string, count)
	for i := range numbers {
		numbers[i] = fmt.Sprint("$", from+i)
	}
	return strings.Join(numbers, ", ")
}

var admit = "admit_certificates(" + parameters(1, describedColumns+conditionColumns) + ")"

func storeAdmitted(verdicts string, firstSigned int) string {
	return fmt.Sprintf("SELECT store_certificates(%s, %s, %s)", verdicts, parameters(1, describedColumns), parameters(firstSigned, signedColumns))
}

var (
	wholeGate = storeAdmitted(admit, describedColumns+conditionColumns+1)
	// In halves, the verdicts stay with the transaction, so the second half need not wait for the first one's reply.
	firstHalf  = "SELECT set_config('caserver.verdicts', " + admit + "::text, true)"
	secondHalf = storeAdmitted("current_setting('caserver.verdicts')::text[]", describedColumns+1)
)

// queueGate adds the call that stores signed rows and sets their verdicts.
func queueGate(batch *pgx.Batch, rows []*Candidate) {
	batch.Queue(wholeGate, slices.Concat(described(rows), conditions(rows), signed(rows))...).QueryRow(func(row pgx.Row) error {
		return scanVerdicts(row.Scan, rows)
	})
}

func scanVerdicts(scan func(...any) error, rows []*Candidate) error {
	var verdicts []string
	if err := scan(&verdicts); err != nil {
		return err
	}
	for i, c := range rows {
		switch verdicts[i] {
		case "ok":
			c.verdict = nil
		case "key":
			c.verdict = ErrKey
		default:
			c.verdict = ErrStale
		}
	}
	return nil
}

// commitInHalves has the database admit a candidate while sign runs, and then stores and commits it, all in one
// round trip. It needs prepared statements. After an error the connection must go back to the pool, which drops
// one that is inside a transaction.
func commitInHalves(ctx context.Context, conn *pgx.Conn, c *Candidate, sign func() error) (err error) {
	var statements [4]*pgconn.StatementDescription
	for i, sql := range [...]string{begin, firstHalf, secondHalf, "COMMIT"} {
		if statements[i], err = conn.Prepare(ctx, sql, sql); err != nil {
			return err
		}
	}
	pipeline := conn.PgConn().StartPipeline(ctx)
	defer pipeline.Close()
	var query pgx.ExtendedQueryBuilder
	send := func(statement *pgconn.StatementDescription, args []any) {
		if err == nil {
			err = query.Build(conn.TypeMap(), statement, args)
		}
		if err == nil {
			pipeline.SendQueryStatement(statement, query.ParamValues, query.ParamFormats, slices.Clone(query.ResultFormats))
		}
	}
	rows := []*Candidate{c}
	common := described(rows)
	send(statements[0], nil)
	if send(statements[1], slices.Concat(common, conditions(rows))); err != nil {
		return err
	}
	// The database times out a transaction only between syncs, and a replica that freezes must not keep the lock.
	if err := pipeline.Sync(); err != nil {
		return err
	}
	if err := sign(); err != nil {
		pipeline.SendQueryParams("ROLLBACK", nil, nil, nil, nil)
		pipeline.Sync()
		return err
	}
	send(statements[2], slices.Concat(common, signed(rows)))
	if send(statements[3], nil); err != nil {
		return err
	}
	if err := pipeline.Sync(); err != nil {
		return err
	}
	for _, statement := range []string{begin, firstHalf, "sync", secondHalf} {
		result, err := pipeline.GetResults()
		if err != nil {
			return err
		}
		if statement == secondHalf {
			reply := pgx.RowsFromResultReader(conn.TypeMap(), result.(*pgconn.ResultReader))
			if _, err := pgx.CollectOneRow(reply, func(row pgx.CollectableRow) (any, error) { return nil, scanVerdicts(row.Scan, rows) }); err != nil {
				return err
			}
		}
	}
	return pipeline.Close()
}
