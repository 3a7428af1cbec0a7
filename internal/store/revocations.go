package store

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"caserver/internal/pki"
	"caserver/internal/policy"
)

// A Revoked is a certificate that a revocation selected.
type Revoked struct {
	Serial      []byte
	CA, Profile string
	Holder      string
	KeyHash     []byte
	// Already says that it was revoked before.
	Already bool
	// Newest says that it was its holder's newest, and Lags that the holder's node was using an older one.
	Newest, Lags bool
}

// stillMatters selects what is unexpired, or would keep alerting.
const stillMatters = `(c.not_after > @now OR (
	SELECT c.serial IN (o.serial, o.lagging) FROM holders o WHERE (o.cluster_id, o.holder, o.profile) = (c.cluster_id, c.holder, c.profile)))`

// RevokeSerial revokes one certificate of the cluster.
func (tx *Tx) RevokeSerial(ctx context.Context, serial pki.Serial, reason pki.Reason) ([]Revoked, error) {
	return tx.revoke(ctx, "serial = @serial", "true", pgx.NamedArgs{"serial": []byte(serial)}, reason)
}

// RevokeHolder revokes a holder's certificates, of one profile unless that is empty.
func (tx *Tx) RevokeHolder(ctx context.Context, holder, profile string, reason pki.Reason) ([]Revoked, error) {
	return tx.revoke(ctx, "holder = @holder", "@profile IN ('', c.profile) AND "+stillMatters, pgx.NamedArgs{"holder": holder, "profile": profile}, reason)
}

// RevokeKeys revokes the cluster's certificates for the keys, and bans compromised keys. Only an imported
// certificate can have another holder than its key has.
func (tx *Tx) RevokeKeys(ctx context.Context, hashes [][]byte, reason pki.Reason) ([]Revoked, error) {
	if reason == pki.KeyCompromise {
		banned, err := all(ctx, &tx.Reader, pgx.RowToStructByPos[struct{ Hash, Holder string }],
			"UPDATE keys SET compromised = true WHERE hash = ANY($1) AND holder <> '' AND NOT compromised RETURNING encode(hash, 'hex'), holder", hashes)
		if err != nil {
			return nil, err
		}
		for _, key := range banned {
			tx.Record("key.compromise", key.Hash, "holder %s; nothing is signed for this key again", key.Holder)
		}
	}
	return tx.revoke(ctx, "holder = ANY(ARRAY(SELECT holder FROM keys WHERE hash = ANY(@hashes))) OR imported",
		"c.key_hash = ANY(@hashes) AND "+stillMatters, pgx.NamedArgs{"hashes": hashes}, reason)
}

// CutOff revokes a node's certificates and tokens, and drops its report, its leases and the requests made for it.
func (tx *Tx) CutOff(ctx context.Context, c *Cluster, n *Node, reason pki.Reason) (revoked []Revoked, tokens int, err error) {
	n.CutOff = true
	var batch pgx.Batch
	batch.Queue("UPDATE nodes SET cut_off = true, bootstrap_allowed_at = NULL, revision = nextval('revisions') WHERE id = $1", n.ID)
	batch.Queue("DELETE FROM tokens WHERE node_id = $1", n.ID).Exec(func(tag pgconn.CommandTag) error {
		tokens = int(tag.RowsAffected())
		return nil
	})
	batch.Queue("DELETE FROM reports WHERE node_id = $1", n.ID)
	batch.Queue("DELETE FROM leases WHERE cluster_id = $1 AND node = $2", c.ID, n.Name)
	batch.Queue("DELETE FROM waves WHERE cluster_id = $1 AND node = $2", c.ID, n.Name)
	batch.Queue("UPDATE requests SET state = 'denied', decided_by = $3, denial = 'the node was cut off' WHERE cluster_id = $1 AND state = 'pending' AND holder = $2 AND expires_at > $4",
		c.ID, n.Name, tx.by.Name, tx.Now)
	if err := tx.sendNodeChange(ctx, c, n, &batch, false); err != nil {
		return nil, 0, err
	}
	// A person may be named like a node.
	revoked, err = tx.revoke(ctx, "holder = @holder", "c.profile <> @user AND "+stillMatters, pgx.NamedArgs{"holder": n.Name, "user": policy.UserProfile}, reason)
	return revoked, tokens, err
}

// unshelve takes the certificates that a query has found out of those that are superseded, by one index probe each.
func unshelve(found string) string {
	return "DELETE FROM superseded WHERE ctid = ANY(ARRAY(SELECT (SELECT ctid FROM superseded WHERE " + superseded.key + ") FROM " + found + " c))"
}

// revoke finds certificates by a condition that an index serves, and keeps those that meet a second one.
// It builds no list; it only marks the CAs' lists as out of date.
func (tx *Tx) revoke(ctx context.Context, indexed, condition string, args pgx.NamedArgs, reason pki.Reason) ([]Revoked, error) {
	args["cluster"], args["now"], args["reason"] = tx.clusterID, tx.Now, int(reason)
	revoked, err := all(ctx, &tx.Reader, pgx.RowToStructByPos[Revoked], `
		WITH chosen AS MATERIALIZED (
			SELECT c.serial, c.cluster_id, c.kind, c.ca, c.profile, c.holder, c.key_hash, c.not_after, c.generation_id, c.node_id, `+isRevoked+` AS already
			FROM (SELECT * FROM certificates WHERE (`+indexed+`) AND cluster_id = @cluster OFFSET 0) c WHERE `+condition+`
		), added AS (
			INSERT INTO revocations AS v SELECT @now, not_after, @cluster, generation_id, node_id, @reason::integer, ca, profile, serial, holder, kind FROM chosen
			ON CONFLICT (serial) DO UPDATE SET reason = excluded.reason WHERE excluded.reason = 1 AND v.reason <> 1
			RETURNING generation_id
		), unshelved AS (
			`+unshelve("chosen")+`
		), outdated AS (
			UPDATE cas SET crl_version = nextval('revisions')
			WHERE id = ANY(ARRAY(SELECT (SELECT ca_id FROM generations WHERE id = generation_id) FROM added GROUP BY generation_id))
		)
		SELECT c.serial, c.ca, c.profile, c.holder, c.key_hash, already, h.serial IS NOT DISTINCT FROM c.serial, h.lagging IS NOT NULL
		FROM chosen c LEFT JOIN LATERAL (SELECT * FROM holders WHERE (cluster_id, holder, profile) = (c.cluster_id, c.holder, c.profile) LIMIT 1) h ON true`, args)
	if err != nil {
		return nil, err
	}
	// A token that a node's identity may have made ends with it.
	var nodes []string
	for _, r := range revoked {
		if r.Profile == policy.NodeProfile && !r.Already {
			nodes = append(nodes, r.Holder)
		}
	}
	if len(nodes) > 0 {
		if err := tx.DeleteSignerTokens(ctx, nodes...); err != nil {
			return nil, err
		}
	}
	// A revoked certificate stops alerting. If it was never installed, the one that the node still uses takes its
	// place, unless that is revoked too.
	const held = " WHERE (cluster_id, holder, profile) = ($1, $2, $3) AND "
	var batch pgx.Batch
	change := func(statement string, r Revoked) { batch.Queue(statement, tx.clusterID, r.Holder, r.Profile, r.Serial) }
	for _, r := range revoked {
		if r.Lags && !r.Newest {
			change("UPDATE holders h SET "+use("NULL")+held+"lagging = $4", r)
		}
	}
	for _, r := range revoked {
		if r.Newest && r.Lags {
			change(`WITH c AS (
				UPDATE holders h SET lagging = NULL, lagging_until = NULL, (serial, ca, kind, generation_id, not_after) = (
					SELECT serial, ca, kind, generation_id, not_after FROM certificates WHERE serial = h.lagging)
				`+held+`serial = $4 AND lagging IS NOT NULL RETURNING *
			) `+unshelve("c"), r)
		}
		if r.Newest {
			change("DELETE FROM holders"+held+"serial = $4", r)
		}
	}
	if batch.Len() == 0 {
		return revoked, nil
	}
	return revoked, tx.send(ctx, &batch)
}
