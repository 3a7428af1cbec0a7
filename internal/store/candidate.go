package store

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"caserver/internal/pki"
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

	done chan error
}

func (c *Candidate) sign() (err error) {
	c.DER, err = c.Sign()
	return err
}

// learnCandidates lets a connection send the SQL type gate_candidate, whose number differs from database to database.
func learnCandidates(ctx context.Context, conn *pgx.Conn) error {
	for _, name := range [...]string{"gate_candidate", "gate_candidate[]"} {
		if _, known := conn.TypeMap().TypeForName(name); known {
			continue
		}
		loaded, err := conn.LoadType(ctx, name)
		if err != nil {
			return err
		}
		if array, ok := loaded.Codec.(*pgtype.ArrayCodec); ok {
			loaded.Codec = batchCodec{array}
		}
		conn.TypeMap().RegisterType(loaded)
	}
	return nil
}

// batchCodec makes room for a batch at once. Grown step by step, the buffer is a tenth of all that signing allocates.
type batchCodec struct{ *pgtype.ArrayCodec }

func (c batchCodec) PlanEncode(m *pgtype.Map, oid uint32, format int16, value any) pgtype.EncodePlan {
	if plan := c.ArrayCodec.PlanEncode(m, oid, format, value); plan != nil {
		return batchPlan{plan}
	}
	return nil
}

type batchPlan struct{ pgtype.EncodePlan }

func (p batchPlan) Encode(value any, buf []byte) ([]byte, error) {
	const usualCandidate = 1200
	return p.EncodePlan.Encode(value, slices.Grow(buf, usualCandidate*len(value.(encodedBatch))))
}

type encodedBatch = pgtype.FlatArray[pgtype.CompositeFields]

// encodeBatch returns the values of the SQL type gate_candidate, in the order of its fields.
func encodeBatch(batch []*Candidate) encodedBatch {
	type holding struct {
		cluster         int64
		holder, profile string
	}
	rows := make([]pgtype.CompositeFields, len(batch))
	laterHoldings, laterKeys := make(map[holding]bool, len(batch)), make(map[pki.KeyHash]bool, len(batch))
	for i, c := range slices.Backward(batch) {
		h := holding{c.ClusterID, c.Holder, c.Profile}
		rows[i] = pgtype.CompositeFields{
			c.ClusterID, c.GenerationID, c.NodeID, c.IssuedAt, c.NotBefore, c.NotAfter, c.ClusterRevision, c.NodeRevision,
			laterHoldings[h], laterKeys[c.KeyHash], []byte(c.Serial), c.KeyHash[:], c.Cluster, c.CA, c.Profile, c.Holder, list(c.Names),
			c.TokenID, []byte(c.Credential), c.Claim, c.By.Name, c.OnBehalfOf, c.By.Source, string(c.Class), c.DER,
		}
		laterHoldings[h], laterKeys[c.KeyHash] = true, true
	}
	return rows
}

// admitArguments are those of the SQL function admit_candidates.
func admitArguments(batch []*Candidate) []any {
	clusters := Map(batch, func(c *Candidate) int64 { return c.ClusterID })
	tokens := Map(batch, func(c *Candidate) string { return c.TokenID })
	slices.Sort(clusters)
	slices.Sort(tokens)
	return []any{encodeBatch(batch), slices.Compact(clusters), slices.Compact(tokens)}
}
