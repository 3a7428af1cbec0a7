package store

import (
	"github.com/jackc/pgx/v5"

	"caserver/internal/pki"
)

// The table holders has, for each holder and profile, the newest certificate and the one in use. The SQL function
// set_holders writes its rows. A commit calls that with the new certificates, and this file has the other events.

// holdersAfterImport makes an imported certificate its holder's newest, unless the holder has one already.
func holdersAfterImport(batch *pgx.Batch, clusterID int64, serial pki.Serial) {
	batch.Queue(`
		SELECT set_holders(ARRAY[serial]) FROM certificates c WHERE serial = $2 AND cluster_id = $1 AND imported AND NOT `+isRevoked+`
			AND (SELECT true FROM holders WHERE (cluster_id, holder, profile) = (c.cluster_id, c.holder, c.profile)) IS NULL`,
		clusterID, []byte(serial))
}

// holdersAfterReport notes which certificates a node uses. Where a running agent leaves a profile out, or names a
// certificate that is revoked or not the node's, what the node last used stands. A holder that was dropped comes
// back if the agent uses an earlier certificate that is still good.
func holdersAfterReport(batch *pgx.Batch, clusterID int64, node string, profiles []string, serials [][]byte, hasAgent bool) {
	batch.Queue(`
		SELECT set_holders(array_agg(serial), array_agg(in_use), array_agg(is_reported)) FROM (
			SELECT h.serial, h.lagging, h.reported, $5 AND (u.serial IS NOT NULL OR h.reported) AS is_reported, CASE
				WHEN u.serial = h.serial THEN h.serial
				WHEN (SELECT (c.cluster_id, c.holder, c.profile) = (h.cluster_id, h.holder, h.profile) AND NOT `+isRevoked+`
					FROM certificates c WHERE c.serial = u.serial) THEN u.serial
				WHEN $5 THEN coalesce(h.lagging, h.serial)
				ELSE h.serial END AS in_use
			FROM holders h LEFT JOIN unnest($3::text[], $4::bytea[]) u (profile, serial) ON u.profile = h.profile
			WHERE h.cluster_id = $1 AND h.holder = $2 AND h.node_id IS NOT NULL
			UNION ALL
			SELECT u.serial, NULL, false, true, u.serial FROM unnest($3::text[], $4::bytea[]) u (profile, serial)
			WHERE $5 AND (SELECT true FROM holders WHERE (cluster_id, holder, profile) = ($1, $2, u.profile)) IS NULL AND (
				SELECT (c.cluster_id, c.holder, c.profile) = ($1, $2, u.profile) AND c.node_id IS NOT NULL AND NOT `+isRevoked+`
				FROM certificates c WHERE c.serial = u.serial)
		) h WHERE (reported, coalesce(lagging, serial)) <> (is_reported, in_use) HAVING count(*) > 0`,
		clusterID, node, profiles, serials, hasAgent)
}

// holdersAfterRevocation stops revoked certificates from alerting. Of a holder's newest and the older one that it
// uses, one that is not revoked stands for both. A holder that has neither is dropped.
func holdersAfterRevocation(batch *pgx.Batch, serials [][]byte) {
	batch.Queue(`
		WITH affected AS MATERIALIZED (
			SELECT h.ctid AS place, h.serial, h.lagging, h.reported,
				(SELECT true FROM revocations WHERE serial = h.serial) IS NULL AS newest_good,
				h.lagging IS NOT NULL AND (SELECT true FROM revocations WHERE serial = h.lagging) IS NULL AS lagging_good
			FROM (
				SELECT DISTINCT v.cluster_id, v.holder, v.profile
				FROM unnest($1::bytea[]) s (serial), LATERAL (SELECT * FROM revocations WHERE serial = s.serial OFFSET 0) v
			) v, LATERAL (SELECT ctid, * FROM holders WHERE (cluster_id, holder, profile) = (v.cluster_id, v.holder, v.profile) OFFSET 0) h
		), dropped AS (
			DELETE FROM holders WHERE ctid = ANY(ARRAY(SELECT place FROM affected WHERE NOT newest_good AND NOT lagging_good))
		)
		SELECT set_holders(array_agg(kept), array_agg(kept), array_agg(reported)) FROM (
			SELECT reported, CASE WHEN newest_good THEN serial ELSE lagging END AS kept
			FROM affected WHERE lagging IS NOT NULL AND newest_good <> lagging_good
		) h HAVING count(*) > 0`, serials)
}
