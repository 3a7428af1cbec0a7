package service

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	"caserver/openapi"
)

// analysed has Postgres note that the tables are small. It keeps the plans that follow until the next ANALYZE.
func (c *cluster) analysed() *pgx.Conn {
	database := must(pgx.Connect(ctx, c.service.Storage.DatabaseURL))(c.t)
	c.t.Cleanup(func() { database.Close(ctx) })
	must(database.Exec(ctx, "VACUUM ANALYZE"))(c.t)
	return database
}

func TestSigningWalksNoTableThatWasEmptyWhenItWasPlanned(t *testing.T) {
	c := onOwn(t).generic()
	database := c.analysed()
	const holders = 200
	for i := range 2 * holders {
		c.host(fmt.Sprint("h", i%holders), "")
	}
	c.service.Stop()
	var written, read int
	eventually(t, "the statistics are complete", func() bool {
		succeed(t, database.QueryRow(ctx, `
			SELECT sum(n_tup_ins + n_tup_upd), sum(seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid))
			FROM pg_stat_user_tables t WHERE relname IN ('holders', 'keys', 'certificates')`).Scan(&written, &read))
		return written >= 6*holders
	})
	if read > written {
		t.Errorf("writing %d rows read %d", written, read)
	}
}

func TestATableThatOutgrowsItsPlansIsAnalysed(t *testing.T) {
	c := onOwn(t).kubernetes()
	database := c.analysed()
	must(database.Exec(ctx, "ALTER TABLE nodes SET (autovacuum_enabled = false)"))(t)
	var fleet openapi.NodeImport
	for i := range 700 {
		fleet.Nodes = append(fleet.Nodes, openapi.ImportedNode{Name: fmt.Sprint("n", i), Roles: worker})
	}
	must(c.ImportNodes(ctx, c.name, fleet))(t)
	eventually(t, "the planner knows of the nodes", func() (known bool) {
		succeed(t, database.QueryRow(ctx, "SELECT reltuples > 700 FROM pg_class WHERE oid = 'nodes'::regclass").Scan(&known))
		return known
	})
}
