package store

import (
	"context"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

// A Revoked is a certificate that a revocation selected.
type Revoked struct {
	Serial                       pki.Serial
	Cluster, CA, Profile, Holder string
	KeyHash                      []byte
	// Already says that it was revoked before.
	Already bool
}

// SerialsOfHolder lists all that a holder in the cluster was ever given, of one profile unless that is empty.
func (tx *Tx) SerialsOfHolder(ctx context.Context, holder, profile string) ([]pki.Serial, error) {
	return all(ctx, &tx.Reader, pgx.RowTo[pki.Serial], "SELECT serial FROM certificates WHERE holder = $2 AND cluster_id = $1 AND $3 IN ('', profile)", tx.clusterID, holder, profile)
}

// SerialsOfKeys lists all that the cluster has ever had for some keys. Only an imported certificate can have another
// holder than its key has.
func (tx *Tx) SerialsOfKeys(ctx context.Context, hashes [][]byte) ([]pki.Serial, error) {
	return all(ctx, &tx.Reader, pgx.RowTo[pki.Serial], `
		SELECT serial FROM (
			SELECT * FROM certificates
			WHERE (holder = ANY(ARRAY(SELECT DISTINCT holder FROM keys WHERE hash = ANY($2))) OR imported) AND cluster_id = $1 OFFSET 0
		) c WHERE key_hash IN (SELECT unnest($2::bytea[]))`, tx.clusterID, hashes)
}

// BanKeys marks those of some keys that belong to the cluster's holders as compromised. An imported certificate may be
// for another cluster's key, which stays as it is.
func (tx *Tx) BanKeys(ctx context.Context, c *ca.Cluster, hashes [][]byte) error {
	_, err := tx.exec(ctx, `
		WITH banned AS (UPDATE keys SET compromised = true WHERE hash = ANY($1) AND cluster = $2 AND NOT compromised RETURNING hash, holder)
		INSERT INTO audit (at, cluster_id, actor, source, action, target, detail)
		SELECT $3, $4, $5, $6, 'key.compromise', encode(hash, 'hex'), 'holder ' || holder || '; nothing is signed for this key again' FROM banned`,
		hashes, c.Name, tx.Now, c.ID, tx.by.Name, tx.by.Source)
	return err
}

// RevokeNode marks a node as revoked, and drops its report, its leases and the requests made for it. It returns all the
// certificates that the node was ever given.
func (tx *Tx) RevokeNode(ctx context.Context, c *ca.Cluster, n *ca.Node) (serials []pki.Serial, err error) {
	n.Revoked = true
	var batch pgx.Batch
	batch.Queue("UPDATE nodes SET revoked = true, bootstrap_allowed_at = NULL, revision = nextval('revisions') WHERE id = $1", n.ID)
	batch.Queue("INSERT INTO revoked_nodes VALUES ($1, $2) ON CONFLICT DO NOTHING", c.ID, n.Name)
	batch.Queue("DELETE FROM reports WHERE node_id = $1", n.ID)
	batch.Queue("DELETE FROM leases WHERE cluster_id = $1 AND node = $2", c.ID, n.Name)
	batch.Queue("DELETE FROM waves WHERE cluster_id = $1 AND node = $2", c.ID, n.Name)
	batch.Queue("UPDATE requests SET state = 'denied', decided_by = $3, denial = 'the node was revoked' WHERE cluster_id = $1 AND state = 'pending' AND holder = $2 AND expires_at > $4",
		c.ID, n.Name, tx.by.Name, tx.Now)
	// A person may be named like a node.
	batch.Queue("SELECT serial FROM certificates WHERE holder = $2 AND cluster_id = $1 AND profile <> $3", c.ID, n.Name, ca.UserProfile).Query(func(rows pgx.Rows) (err error) {
		serials, err = pgx.CollectRows(rows, pgx.RowTo[pki.Serial])
		return err
	})
	err = tx.sendNodeChange(ctx, c, n, &batch)
	return serials, err
}

// Revoke revokes some certificates, whose clusters the transaction has locked, and records each with a cause. Unless
// expiredToo is set, it passes over one that has expired and does not alert. Of reasons, keyCompromise replaces any
// other, and privilegeWithdrawn replaces superseded. It builds no CRL; it marks those of the CAs as out of date.
//
// A kubelet's node gets a new revision, which fails a renewal that is on its way and does not name its parent.
func (tx *Tx) Revoke(ctx context.Context, serials []pki.Serial, reason pki.Reason, cause string, expiredToo bool) ([]Revoked, error) {
	if len(serials) == 0 {
		return nil, nil
	}
	revoked, err := all(ctx, &tx.Reader, pgx.RowToStructByPos[Revoked], `
		WITH chosen AS MATERIALIZED (
			SELECT c.serial, c.cluster_id, k.name AS cluster, c.ca, c.profile, c.holder, c.key_hash, c.not_after, c.generation_id, c.node_id, `+isRevoked+` AS already
			FROM (SELECT DISTINCT unnest($1::bytea[])) s (serial),
				LATERAL (SELECT * FROM certificates WHERE serial = s.serial OFFSET 0) c,
				LATERAL (SELECT name FROM clusters WHERE id = c.cluster_id OFFSET 0) k
			WHERE $2 OR c.not_after > $3 OR (
				SELECT c.serial IN (o.serial, o.lagging) FROM holders o WHERE (o.cluster_id, o.holder, o.profile) = (c.cluster_id, c.holder, c.profile))
		), added AS (
			INSERT INTO revocations AS v SELECT $3, not_after, cluster_id, generation_id, node_id, $4::integer, ca, profile, serial, holder FROM chosen
			ON CONFLICT (serial) DO UPDATE SET reason = excluded.reason WHERE excluded.reason = 1 AND v.reason <> 1 OR excluded.reason = 9 AND v.reason = 4
			RETURNING generation_id
		), outdated AS (
			UPDATE cas SET crl_version = nextval('revisions')
			WHERE id = ANY(ARRAY(SELECT (SELECT ca_id FROM generations WHERE id = generation_id) FROM added GROUP BY generation_id))
		), revised AS (
			UPDATE nodes SET revision = nextval('revisions') WHERE id = ANY(ARRAY(SELECT DISTINCT node_id FROM chosen WHERE profile = $9))
		), recorded AS (
			INSERT INTO audit (at, cluster_id, actor, source, action, target, detail)
			SELECT $3, cluster_id, $5, $6, 'certificate.revoke', encode(serial, 'hex'),
				concat_ws(', ', 'profile ' || profile, 'holder ' || holder, 'reason ' || $7, nullif($8, ''))
			FROM chosen WHERE NOT already
		)
		SELECT serial, cluster, ca, profile, holder, key_hash, already FROM chosen`,
		bytesOf(serials), expiredToo, tx.Now, int(reason), tx.by.Name, tx.by.Source, reason.String(), cause, ca.KubeletProfile)
	if err != nil || len(revoked) == 0 {
		return nil, err
	}
	var batch pgx.Batch
	holdersAfterRevocation(&batch, Map(revoked, func(r Revoked) []byte { return r.Serial }))
	return revoked, tx.send(ctx, &batch)
}

// bytesOf keeps the driver from sending a serial as its text.
func bytesOf(serials []pki.Serial) [][]byte {
	return Map(serials, func(serial pki.Serial) []byte { return serial })
}
