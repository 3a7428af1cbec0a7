package store

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"caserver/internal/problem"
)

const (
	checkTimeout = 3 * time.Second
	// unreadyFor is how long a write that found no space, or never ended, keeps the service unready.
	unreadyFor = 5 * time.Second
)

var errUnavailable = problem.New(problem.Unavailable, "the service cannot use its database now. Try again shortly; if this lasts, see the service's log.")

// Check fails unless a certificate could be stored now. Callers share one query, since anyone can ask for
// /readyz and the shared commit uses the same connections.
func (s *Store) Check(ctx context.Context) error {
	_, err, _ := s.checking.Do("", func() (any, error) { return nil, s.check(ctx) })
	return err
}

func (s *Store) check(ctx context.Context) error {
	// The outcome is shared, so one impatient caller must not decide it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), checkTimeout)
	defer cancel()
	var oldestReader uint
	var readOnly bool
	err := s.reserved.QueryRow(ctx, "SELECT oldest_reader, current_setting('transaction_read_only')::boolean FROM schema_compatibility").Scan(&oldestReader, &readOnly)
	var why string
	switch {
	case err != nil:
		why = cause(err)
	case readOnly:
		why = "it is read-only"
	case oldestReader > schemaVersion():
		why = "its schema needs a newer caserver; upgrade this replica"
	}
	// What was opened during a silence may be waiting still when it ends.
	if silent := err != nil && ctx.Err() != nil; silent || why == "" && s.away.Load() {
		s.reconnect()
		s.sockets.cut()
	}
	if why != "" {
		s.upSince.Store(s.Now().UnixNano())
	}
	if away := why != ""; s.away.Swap(away) != away {
		s.reconnect()
		if away {
			s.config.Log.Error("the database cannot be used", "cause", why)
		} else {
			s.config.Log.Info("the database is back")
		}
	}
	if readOnly {
		s.reconnect()
	}
	if why != "" || time.Now().UnixNano() < s.unreadyUntil.Load() {
		return errUnavailable
	}
	return nil
}

// Uptime is how long this replica has been able to take reports without a break.
func (s *Store) Uptime() time.Duration { return s.Now().Sub(time.Unix(0, s.upSince.Load())) }

// watch keeps away current, so that a request is refused at once instead of waiting for a database that is silent.
func (s *Store) watch(ctx context.Context) {
	for {
		pause := time.Second
		if s.Check(ctx) != nil {
			pause = 100 * time.Millisecond
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// reconnect drops the pooled connections, since what broke one has most likely broken all.
func (s *Store) reconnect() {
	s.pool.Reset()
	s.reserved.Reset()
}

// fault turns a driver's error, which may quote addresses, users and rows, into one that can be shown and logged.
func (s *Store) fault(err error) error {
	if _, ours := errors.AsType[*problem.Problem](err); err == nil || ours {
		return err
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) || pgconn.Timeout(err) {
		return errUnavailable
	}
	state := sqlState(err)
	switch class := state[:min(2, len(state))]; {
	case state == "22021" || state == "22P05":
		return problem.New(problem.BadRequest, "the request holds a NUL or bytes that are not UTF-8; remove them")
	case class == "53" || class == "58":
		s.cannotStore(cause(err))
	case class == "40" || state == "55P03" || state == "57014":
	case class == "08" || class == "57" || class == "25" || broken(err):
		s.reconnect()
	case misfit(err):
		s.config.Log.Warn("a statement does not fit the database, so its connections are opened again", "sqlstate", state)
		s.reconnect()
	case state == "":
		return fmt.Errorf("a database reply cannot be read: %w", err)
	default:
		return fmt.Errorf("a database statement failed with SQLSTATE %s", state)
	}
	return errUnavailable
}

// cannotStore notes a failure that the health check, which only reads, would not see.
func (s *Store) cannotStore(why string) {
	if now := time.Now(); s.unreadyUntil.Swap(now.Add(unreadyFor).UnixNano()) < now.UnixNano() {
		s.config.Log.Error("the database cannot store a change", "cause", why)
	}
}

func sqlState(err error) string {
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok {
		return failure.Code
	}
	return ""
}

// misfit reports whether a connection may know a type by a number that it no longer has, as after a restore or
// when a pooler has moved to a copy of the database. The statement has had no effect.
func misfit(err error) bool {
	state := sqlState(err)
	return state == "XX000" || state == "42883" || err != nil && strings.Contains(err.Error(), "failed to encode")
}

func broken(err error) bool {
	return errors.As(err, new(*pgconn.ConnectError)) || errors.As(err, new(net.Error)) || pgconn.SafeToRetry(err) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, pgconn.ErrConnClosed)
}

// cause says what kind of failure err is, and nothing more.
func cause(err error) string {
	switch state := sqlState(err); {
	case strings.HasPrefix(state, "28"):
		return "it refused the user or the password; check the URL and pg_hba.conf"
	case state == "3D000":
		return "the database that the URL names does not exist; create it"
	case state == "42501":
		return "the user lacks a privilege; make it the owner of the database"
	case state == "53100":
		return "its disk is full; make room"
	case strings.HasPrefix(state, "53"):
		return "it is out of connections or memory"
	case strings.HasPrefix(state, "57P"):
		return "it is starting or stopping"
	case state != "":
		return "it answered with SQLSTATE " + state
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return "its TLS certificate is not trusted; check sslmode and sslrootcert in the URL"
	case errors.Is(err, pgconn.ErrReadOnlyConnection):
		return "it is read-only; name the primary in the URL"
	}
	return "it does not answer; check that it runs, and the host, port and sslmode in the URL"
}
