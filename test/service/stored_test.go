package service

import (
	"testing"

	"github.com/jackc/pgx/v5"

	"caserver/openapi"
)

// Rules that a later release tightens, and names that it takes for built-in profiles, are stood in for by rows that
// today's rules would refuse.
func TestAStoredProfileLoadsWhateverTheRulesHaveBecome(t *testing.T) {
	c := onOwn(t).kubernetes()
	c.addCA("db", openapi.CASpec{})
	database := must(pgx.Connect(ctx, c.service.Storage.DatabaseURL))(t)
	defer database.Close(ctx)
	must(database.Exec(ctx, `
		INSERT INTO profiles SELECT cluster_id, 'scheduler', spec FROM profiles WHERE name = 'db';
		INSERT INTO profiles SELECT cluster_id, 'dropped-built-in', '{"approval": "manual"}' FROM profiles WHERE name = 'db';
		UPDATE profiles SET spec = jsonb_set(spec || '{"max_ttl_ns": 63072000000000000}', '{allow,organizations}', '["system:masters"]') WHERE name = 'db';
		UPDATE clusters SET revision = nextval('revisions')`))(t)

	equal(t, "max_ttl", must(c.GetProfile(ctx, c.name, "db"))(t).MaxTTL, "730d")
	equal(t, "the custom profile stays one", must(c.GetProfile(ctx, c.name, "scheduler"))(t).BuiltIn, false)
	refused(c.GetProfile(ctx, c.name, "dropped-built-in"))(t, "not_found")
	c.host("a", "")
	c.issue("scheduler", "", "DNS=b.db.example.com")
	c.issue("kubelet", "w1")
	c.setProfile("scheduler", openapi.ProfileSpec{CA: "db", Usages: serverOnly, Roles: worker})
}
