package store

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/problem"
)

func TestAFaultSaysWhatFailedAndQuotesNoValue(t *testing.T) {
	const secret = "cas_topsecret"
	s := withTwoClusters(t)
	ctx := t.Context()
	exec := func(sql string, args ...any) error {
		_, err := s.exec(ctx, sql, args...)
		return err
	}
	addToken := func() error {
		return s.ChangeService(ctx, ca.ServiceActor, func(tx *Tx) error { return tx.CreateToken(ctx, &ca.Token{ID: secret, SecretHash: []byte(secret)}) })
	}
	if err := addToken(); err != nil {
		t.Fatal(err)
	}
	_, unreadable := first(ctx, &s.Reader, pgx.RowTo[int], "SELECT $1::text AS amount", secret)
	for _, fault := range []struct {
		err   error
		words []string
	}{
		{addToken(), []string{"23505", "constraint tokens_pkey", "table tokens"}},
		{exec("SELECT lost FROM tokens WHERE id = $1", secret), []string{"42703", `column "lost" does not exist`}},
		{exec("SELECT $1::text::integer", secret), []string{"22P02", "routine"}},
		{exec("SELECT $1::integer", struct{ Key string }{secret}), []string{"driver"}},
		{unreadable, []string{"column 1 (amount)"}},
	} {
		text := fmt.Sprint(fault.err)
		if problem.CodeOf(fault.err) != problem.Internal || strings.Contains(text, secret) || !strings.Contains(text, "failed in store.") {
			t.Errorf("the fault is: %s", text)
		}
		for _, word := range fault.words {
			if !strings.Contains(text, word) {
				t.Errorf("%q is missing from: %s", word, text)
			}
		}
	}
}
