package store

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"path"
	"runtime"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"caserver/internal/problem"
)

// fault turns a driver's error, which may quote addresses, users and rows, into a problem for the caller, or into an
// error that is safe to log. What the caller is merely told to try again for, it logs itself.
func (s *Store) fault(err error) error {
	if _, ours := errors.AsType[*problem.Problem](err); err == nil || ours {
		return err
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) || pgconn.Timeout(err) {
		return errUnavailable
	}
	// The states are in appendix A of the PostgreSQL manual.
	const badEncoding, untranslatable, lockTimeout, statementTimeout = "22021", "22P05", "55P03", "57014"
	const connectionFailure, badTransactionState, rolledBack, outOfResources, shutDown, systemError = "08", "25", "40", "53", "57", "58"
	state := sqlState(err)
	switch class := state[:min(2, len(state))]; {
	case state == badEncoding || state == untranslatable:
		return problem.New(problem.BadRequest, "the request holds a NUL or bytes that are not UTF-8; remove them")
	case class == outOfResources || class == systemError:
		s.cannotStore(cause(err))
	case class == rolledBack || state == lockTimeout || state == statementTimeout:
	case class == connectionFailure || class == shutDown || class == badTransactionState || broken(err):
		s.reconnect()
	default:
		return fmt.Errorf("the database failed in %s: %s", operation(), diagnose(err))
	}
	if s.faultLog.Allow() {
		s.config.Log.Warn("a database call failed, and may be repeated", "operation", operation(), "cause", diagnose(err))
	}
	return errUnavailable
}

// operation names the outermost function of this package that is running, short of any caller's callback.
func operation() (name string) {
	callers := make([]uintptr, 32)
	frames := runtime.CallersFrames(callers[:runtime.Callers(1, callers)])
	for frame, _ := frames.Next(); strings.HasPrefix(path.Base(frame.Function), "store."); frame, _ = frames.Next() {
		name = path.Base(frame.Function)
	}
	return name
}

// diagnose describes a failure without any value of a row or parameter. Postgres puts those in an error's detail and
// context, and in the message of a data exception (class 22), a sign-in (28) or a RAISE (P0). The driver puts them in
// the text of an error in encoding.
func diagnose(err error) string {
	if scan, ok := errors.AsType[pgx.ScanArgError](err); ok {
		return fmt.Sprintf("column %d (%s) cannot be read: %T", scan.ColumnIndex+1, scan.FieldName, scan.Err)
	}
	if damaged, ok := errors.AsType[damagedRow](err); ok {
		return damaged.Error()
	}
	failure, ok := errors.AsType[*pgconn.PgError](err)
	switch {
	case !ok && broken(err):
		return cause(err)
	case !ok:
		return fmt.Sprintf("the driver could not send the statement or read its reply (%T)", err)
	}
	parts := []string{"SQLSTATE " + failure.Code}
	if !slices.Contains([]string{"22", "28", "P0"}, failure.Code[:min(2, len(failure.Code))]) {
		parts = append(parts, failure.Message)
	}
	for _, field := range [][2]string{
		{"table", failure.TableName}, {"column", failure.ColumnName}, {"constraint", failure.ConstraintName}, {"routine", failure.Routine},
	} {
		if field[1] != "" {
			parts = append(parts, field[0]+" "+field[1])
		}
	}
	return strings.Join(parts, "; ")
}

// A damagedRow names a stored value that cannot be parsed.
type damagedRow string

func (d damagedRow) Error() string {
	return string(d) + " cannot be parsed; restore the database from a backup"
}

func sqlState(err error) string {
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok {
		return failure.Code
	}
	return ""
}

func broken(err error) bool {
	return errors.As(err, new(*pgconn.ConnectError)) || errors.As(err, new(net.Error)) || pgconn.SafeToRetry(err) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, pgconn.ErrConnClosed)
}

// cause says what an operator must mend.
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
	case errors.As(err, new(damagedRow)):
		return diagnose(err)
	case state != "":
		return "it answered with " + diagnose(err)
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return "its TLS certificate is not trusted, has expired or is for another host; add sslrootcert=FILE with its CA to the URL, " +
			"and name the host as the certificate does"
	case errors.Is(err, pgconn.ErrReadOnlyConnection):
		return "it is read-only; name the primary in the URL"
	// The driver has no type for this error.
	case strings.Contains(err.Error(), "server refused TLS connection"):
		return "it does not offer TLS; turn on ssl in Postgres or, on a network that you trust, put sslmode=disable in the URL"
	}
	return "it does not answer; check that it runs, and the host, port and sslmode in the URL"
}
