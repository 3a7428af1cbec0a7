package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// LeaseJob reports whether this replica is the one to run a job, and if so keeps the others from it for a period.
func (s *Store) LeaseJob(ctx context.Context, job string, every time.Duration) (bool, error) {
	taken, err := s.exec(ctx, `
		INSERT INTO jobs VALUES ($1, now() + $2) ON CONFLICT (name) DO UPDATE SET next_at = excluded.next_at
		WHERE jobs.next_at <= now()`, job, every)
	return taken == 1, err
}

// Prune deletes what can no longer matter: old requests, and single uses that nothing can repeat. An approved
// request stays, since it says from whom its certificate descends.
func (s *Store) Prune(ctx context.Context) error {
	const keep = 30 * 24 * time.Hour
	before := s.Now().Add(-keep)
	var batch pgx.Batch
	batch.Queue("DELETE FROM requests WHERE expires_at < $1 AND state <> 'approved'", before)
	batch.Queue(`DELETE FROM single_uses WHERE not_after < $1
		AND NOT EXISTS (SELECT FROM tokens WHERE id = substring(single_uses.id FROM '^token:([^/]+)')
			AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > $1))`, before)
	return s.send(ctx, &batch)
}

// AnalyseOutgrown has Postgres plan again for each table that was small when it last looked, and no longer is.
// Until then a prepared statement reads the whole table, and autovacuum can take a minute to come.
func (s *Store) AnalyseOutgrown(ctx context.Context) error {
	tables, err := all(ctx, &s.Reader, pgx.RowTo[string], `
		SELECT name FROM unnest($1::text[]) name, LATERAL (SELECT oid, relpages, reltuples FROM pg_class WHERE oid = to_regclass(name) LIMIT 1) c
		WHERE CASE WHEN reltuples >= 0 AND relpages < 32 THEN pg_relation_size(oid) / 8192 > 2 * relpages + 8 END`, ownTables())
	for _, table := range tables {
		if _, err := s.exec(ctx, "ANALYZE (SKIP_LOCKED) "+quote(table)); err != nil {
			return err
		}
	}
	return err
}
