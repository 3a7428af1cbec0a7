// Package store holds all of the service's SQL. Its errors are problems that say nothing about the database.
//
// Reads are methods of Reader, and see the latest commit. Writes are methods of Tx, which holds a cluster's lock,
// except for certificates, which share commits through Store.Commit.
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"
)

const (
	connectTimeout  = 2 * time.Second
	defaultPoolSize = 12
)

// Config says where the database is.
type Config struct {
	URL string
	Now func() time.Time
	Log *slog.Logger
	// OnCommit is told the size and duration of each shared commit.
	OnCommit func(certificates int, took time.Duration)
}

// Store is the database, and is safe for concurrent use.
type Store struct {
	Reader
	config Config
	pool   *pgxpool.Pool
	// reserved serves the shared commit and the health check, so that slow reads starve neither.
	reserved *pgxpool.Pool
	sockets  sockets
	cache    *Cache
	queue    chan *Candidate

	checking     singleflight.Group
	databaseDown atomic.Bool
	// faultLog keeps an outage from flooding the log.
	faultLog     *rate.Limiter
	unreadyUntil atomic.Int64
	// upSince is when the store opened, or last found its database down, in Unix nanoseconds.
	upSince    atomic.Int64
	stop       context.CancelFunc
	background sync.WaitGroup
}

// Open connects, and brings the schema up to date.
func Open(ctx context.Context, config Config) (*Store, error) {
	poolConfig, err := connection(ctx, config.URL)
	if err != nil {
		return nil, err
	}
	s := &Store{config: config, queue: make(chan *Candidate, MaxQueued), faultLog: rate.NewLimiter(1, 10)}
	s.cache = newCache(&s.Reader)
	s.upSince.Store(s.Now().UnixNano())
	s.sockets.timeout, poolConfig.ConnConfig.DialFunc = poolConfig.ConnConfig.ConnectTimeout, s.sockets.dial
	if s.pool, err = pgxpool.NewWithConfig(ctx, poolConfig.Copy()); err != nil {
		return nil, errors.New("the database URL's pool settings are not valid; leave them out")
	}
	poolConfig.MaxConns, poolConfig.MinConns = 2, 0
	if s.reserved, err = pgxpool.NewWithConfig(ctx, poolConfig); err != nil {
		s.pool.Close()
		return nil, errors.New("the database URL's pool settings are not valid; leave them out")
	}
	s.Reader = Reader{store: s, db: s.pool}
	life, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.background.Go(func() { s.runCommits(life) })
	if err := s.migrate(ctx); err != nil {
		s.Close()
		return nil, err
	}
	s.background.Go(func() { s.watch(life) })
	return s, nil
}

// parseURL reads a URL or key=value string, and adds the service's defaults.
func parseURL(url string) (*pgxpool.Config, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, errors.New("the database URL cannot be read; write it as postgres://USER:PASSWORD@HOST:5432/NAME, with special characters percent-encoded, and check any file that it names")
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = defaultPoolSize
	}
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, connectTimeout)
	// Of several hosts only the primary will do, whatever the URL asks for.
	config.ConnConfig.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	if !statesSSLMode(url) {
		verifyRemoteHosts(&config.ConnConfig.Config)
	}
	return config, nil
}

// connection reads the URL, and tries it. Every connection to the database is made from its result.
func connection(ctx context.Context, url string) (*pgxpool.Config, error) {
	config, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	conn, err := pgx.ConnectConfig(ctx, config.ConnConfig)
	if err != nil {
		return nil, fmt.Errorf("cannot connect to the database: %s", cause(err))
	}
	defer conn.Close(ctx)
	var pid uint32
	if err := conn.QueryRow(ctx, "SELECT pg_backend_pid()", pgx.QueryExecModeSimpleProtocol).Scan(&pid); err != nil {
		return nil, fmt.Errorf("cannot use the database: %s", cause(err))
	}
	// A pooler announces a process of its own invention, and may not keep prepared statements.
	if pid != conn.PgConn().PID() {
		config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	return config, nil
}

// Close must follow the last call.
func (s *Store) Close() {
	s.stop()
	s.background.Wait()
	s.pool.Close()
	s.reserved.Close()
}

// Now is the service's clock, at the precision that the database keeps.
func (s *Store) Now() time.Time { return s.config.Now().UTC().Truncate(time.Microsecond) }

// A Reader runs queries, either on their own or inside a Tx.
type Reader struct {
	store *Store
	db    interface {
		Query(context.Context, string, ...any) (pgx.Rows, error)
		Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
		SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
	}
	// uncommitted keeps what a transaction has written out of the caches.
	uncommitted bool
}

// Read gives read a Reader whose queries all see the same moment.
func (s *Store) Read(ctx context.Context, read func(*Reader) error) error {
	if s.databaseDown.Load() {
		return errUnavailable
	}
	tx, err := s.pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly})
	if err != nil {
		return s.fault(err)
	}
	defer tx.Rollback(ctx)
	return read(&Reader{store: s, db: tx})
}

// all returns every row of a query. The result is never nil.
func all[T any](ctx context.Context, r *Reader, scan pgx.RowToFunc[T], sql string, args ...any) ([]T, error) {
	if r.store.databaseDown.Load() {
		return nil, errUnavailable
	}
	rows, _ := r.db.Query(ctx, sql, args...)
	values, err := pgx.CollectRows(rows, scan)
	return values, r.store.fault(err)
}

// first returns the first row of a query, or the zero value.
func first[T any](ctx context.Context, r *Reader, scan pgx.RowToFunc[T], sql string, args ...any) (value T, err error) {
	values, err := all(ctx, r, scan, sql, args...)
	if len(values) > 0 {
		value = values[0]
	}
	return value, err
}

// exec returns the number of rows that a statement changed.
func (r *Reader) exec(ctx context.Context, sql string, args ...any) (int, error) {
	if r.store.databaseDown.Load() {
		return 0, errUnavailable
	}
	tag, err := r.db.Exec(ctx, sql, args...)
	return int(tag.RowsAffected()), r.store.fault(err)
}

// send runs several statements in one round trip.
func (r *Reader) send(ctx context.Context, batch *pgx.Batch) error {
	if r.store.databaseDown.Load() {
		return errUnavailable
	}
	return r.store.fault(r.db.SendBatch(ctx, batch).Close())
}

// list turns nil into an empty array, which is not NULL.
func list[T any](values []T) []T {
	if values == nil {
		return []T{}
	}
	return values
}

// utc reads a time that may be NULL.
func utc(t *time.Time) time.Time {
	if t == nil {
		return time.Time{}
	}
	return t.UTC()
}

// orNull writes a zero value as NULL.
func orNull[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}
