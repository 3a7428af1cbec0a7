package store

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

// A Revoked is a certificate that a revocation selected.
type Revoked struct {
	Serial      []byte
	CA, Profile string
	Holder      string
	KeyHash     []byte
	// Already says that it was revoked before.
	Already bool
}

// unexpiredOrInUse selects what is unexpired, or would keep alerting.
const unexpiredOrInUse = `(c.not_after > @now OR (
	SELECT c.serial IN (o.serial, o.lagging) FROM holders o WHERE (o.cluster_id, o.holder, o.profile) = (c.cluster_id, c.holder, c.profile)))`

// RevokeSerial revokes one certificate of the cluster.
func (tx *Tx) RevokeSerial(ctx context.Context, serial pki.Serial, reason pki.Reason) ([]Revoked, error) {
	return tx.revoke(ctx, "serial = @serial", "true", pgx.NamedArgs{"serial": []byte(serial)}, reason)
}

// RevokeHolder revokes a holder's certificates, of one profile unless that is empty.
func (tx *Tx) RevokeHolder(ctx context.Context, holder, profile string, reason pki.Reason) ([]Revoked, error) {
	return tx.revoke(ctx, "holder = @holder", "@profile IN ('', c.profile) AND "+unexpiredOrInUse, pgx.NamedArgs{"holder": holder, "profile": profile}, reason)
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
		"c.key_hash = ANY(@hashes) AND "+unexpiredOrInUse, pgx.NamedArgs{"hashes": hashes}, reason)
}

// RevokeNode revokes a node's certificates and tokens, and drops its report, its leases and the requests made for it.
func (tx *Tx) RevokeNode(ctx context.Context, c *ca.Cluster, n *ca.Node, reason pki.Reason) (revoked []Revoked, tokens int, err error) {
	n.Revoked = true
	var batch pgx.Batch
	batch.Queue("UPDATE nodes SET revoked = true, bootstrap_allowed_at = NULL, revision = nextval('revisions') WHERE id = $1", n.ID)
	batch.Queue("DELETE FROM tokens WHERE node_id = $1", n.ID).Exec(func(tag pgconn.CommandTag) error {
		tokens = int(tag.RowsAffected())
		return nil
	})
	batch.Queue("DELETE FROM reports WHERE node_id = $1", n.ID)
	batch.Queue("DELETE FROM leases WHERE cluster_id = $1 AND node = $2", c.ID, n.Name)
	batch.Queue("DELETE FROM waves WHERE cluster_id = $1 AND node = $2", c.ID, n.Name)
	batch.Queue("UPDATE requests SET state = 'denied', decided_by = $3, denial = 'the node was revoked' WHERE cluster_id = $1 AND state = 'pending' AND holder = $2 AND expires_at > $4",
		c.ID, n.Name, tx.by.Name, tx.Now)
	if err := tx.sendNodeChange(ctx, c, n, &batch); err != nil {
		return nil, 0, err
	}
	// A person may be named like a node.
	revoked, err = tx.revoke(ctx, "holder = @holder", "c.profile <> @user AND "+unexpiredOrInUse, pgx.NamedArgs{"holder": n.Name, "user": ca.UserProfile}, reason)
	return revoked, tokens, err
}

// revoke finds certificates by a condition that an index serves, and keeps those that meet a second one.
// It builds no CRL; it only marks those of the CAs as out of date.
func (tx *Tx) revoke(ctx context.Context, indexed, condition string, args pgx.NamedArgs, reason pki.Reason) ([]Revoked, error) {
	args["cluster"], args["now"], args["reason"] = tx.clusterID, tx.Now, int(reason)
	revoked, err := all(ctx, &tx.Reader, pgx.RowToStructByPos[Revoked], `
		WITH chosen AS MATERIALIZED (
			SELECT c.serial, c.cluster_id, c.ca, c.profile, c.holder, c.key_hash, c.not_after, c.generation_id, c.node_id, `+isRevoked+` AS already
			FROM (SELECT * FROM certificates WHERE (`+indexed+`) AND cluster_id = @cluster OFFSET 0) c WHERE `+condition+`
		), added AS (
			INSERT INTO revocations AS v SELECT @now, not_after, @cluster, generation_id, node_id, @reason::integer, ca, profile, serial, holder FROM chosen
			ON CONFLICT (serial) DO UPDATE SET reason = excluded.reason WHERE excluded.reason = 1 AND v.reason <> 1
			RETURNING generation_id
		), outdated AS (
			UPDATE cas SET crl_version = nextval('revisions')
			WHERE id = ANY(ARRAY(SELECT (SELECT ca_id FROM generations WHERE id = generation_id) FROM added GROUP BY generation_id))
		)
		SELECT serial, ca, profile, holder, key_hash, already FROM chosen`, args)
	if err != nil || len(revoked) == 0 {
		return nil, err
	}
	// A token that a node's identity may have made ends with it.
	var nodes []string
	for _, r := range revoked {
		if r.Profile == ca.NodeProfile && !r.Already {
			nodes = append(nodes, r.Holder)
		}
	}
	if len(nodes) > 0 {
		if err := tx.DeleteSignerTokens(ctx, nodes...); err != nil {
			return nil, err
		}
	}
	var batch pgx.Batch
	holdersAfterRevocation(&batch, tx.clusterID, revoked)
	return revoked, tx.send(ctx, &batch)
}
