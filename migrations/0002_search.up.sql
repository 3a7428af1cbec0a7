-- A program of schema 1 would not keep the new tables.
UPDATE schema_compatibility SET oldest_reader = 2;
DROP FUNCTION store_certificates;

-- A kind stands for a CA's name with a profile's. As a number it makes an index entry far cheaper to place.
CREATE FUNCTION kind_of(ca text, profile text) RETURNS bigint LANGUAGE sql IMMUTABLE RETURN hashtextextended(ca || '/' || profile, 0);

-- A certificate of a live cluster is in exactly one of holders, superseded and revocations, so a search by state
-- never steps over those of another.
CREATE TABLE superseded (
    not_after  timestamptz NOT NULL,
    cluster_id bigint NOT NULL,
    ca         text COLLATE "C" NOT NULL,
    profile    text COLLATE "C" NOT NULL,
    holder     text COLLATE "C" NOT NULL,
    serial     bytea NOT NULL,
    kind       bigint NOT NULL
);
INSERT INTO superseded
SELECT not_after, cluster_id, ca, profile, holder, serial, kind_of(ca, profile) FROM certificates c
WHERE cluster_id IN (SELECT id FROM clusters WHERE deleted_at IS NULL)
    AND NOT EXISTS (SELECT FROM holders h WHERE h.serial = c.serial) AND NOT EXISTS (SELECT FROM revocations v WHERE v.serial = c.serial);

-- Which holders a search by name must look at: each name that one has ever had. A renewal adds nothing.
CREATE TABLE search_names (
    cluster_id bigint NOT NULL,
    name       text COLLATE "C" NOT NULL,
    ca         text COLLATE "C" NOT NULL,
    profile    text COLLATE "C" NOT NULL,
    holder     text COLLATE "C" NOT NULL
);
-- A whole URI may not fit in an index entry.
CREATE FUNCTION search_name(name text) RETURNS text LANGUAGE sql IMMUTABLE RETURN left(name, 256);
INSERT INTO search_names SELECT DISTINCT cluster_id, search_name(unnest(names)), ca, profile, holder FROM certificates;
ALTER TABLE search_names ADD PRIMARY KEY (name, ca, profile, holder, cluster_id);

-- Stands for the CA and the names that were last entered in search_names.
ALTER TABLE holders ADD names_hash bigint;

DROP INDEX revocations_by_time;
ALTER TABLE revocations ADD holder text COLLATE "C";
UPDATE revocations v SET holder = c.holder FROM certificates c WHERE c.serial = v.serial;
ALTER TABLE revocations ALTER holder SET NOT NULL;

DROP INDEX certificates_by_time, certificates_by_cluster, certificates_by_ca, certificates_by_profile, certificates_by_expiry, certificates_by_name,
    certificates_by_holder;
DROP STATISTICS certificates_kinds;
DROP INDEX holders_by_expiry;

-- A generated column fills the present rows in one pass, but would slow every later statement.
ALTER TABLE certificates ADD kind bigint NOT NULL GENERATED ALWAYS AS (kind_of(ca, profile)) STORED;
ALTER TABLE holders ADD kind bigint NOT NULL GENERATED ALWAYS AS (kind_of(ca, profile)) STORED;
ALTER TABLE revocations ADD kind bigint NOT NULL GENERATED ALWAYS AS (kind_of(ca, profile)) STORED;
ALTER TABLE certificates ALTER kind DROP EXPRESSION;
ALTER TABLE holders ALTER kind DROP EXPRESSION;
ALTER TABLE revocations ALTER kind DROP EXPRESSION;

-- Each order of the inventory has one index by kind, and one by cluster and kind. A search merges the few kinds
-- that its filters allow, from the index alone. Every row has a kind: the condition keeps other queries off these
-- indexes, which look as good as any to a plan that is made while a table is nearly empty.
CREATE INDEX certificates_by_kind ON certificates (kind, issued_at, serial, holder) INCLUDE (imported, cluster_id) WHERE kind IS NOT NULL;
CREATE INDEX certificates_by_cluster ON certificates (cluster_id, kind, issued_at, serial) INCLUDE (imported) WHERE kind IS NOT NULL;
CREATE INDEX holders_by_kind ON holders (kind, not_after, serial, holder) INCLUDE (cluster_id) WHERE kind IS NOT NULL;
CREATE INDEX holders_by_cluster ON holders (cluster_id, kind, not_after, serial) WHERE kind IS NOT NULL;
CREATE INDEX superseded_by_kind ON superseded (kind, not_after, serial, holder) INCLUDE (cluster_id) WHERE kind IS NOT NULL;
CREATE INDEX superseded_by_cluster ON superseded (cluster_id, kind, not_after, serial) WHERE kind IS NOT NULL;
CREATE INDEX revocations_by_kind ON revocations (kind, revoked_at, serial, holder) INCLUDE (cluster_id) WHERE kind IS NOT NULL;
CREATE INDEX revocations_by_cluster ON revocations (cluster_id, kind, revoked_at, serial) WHERE kind IS NOT NULL;
CREATE INDEX revocations_by_kind_and_expiry ON revocations (kind, not_after, serial, holder) INCLUDE (cluster_id) WHERE kind IS NOT NULL;
CREATE INDEX revocations_by_cluster_and_expiry ON revocations (cluster_id, kind, not_after, serial) WHERE kind IS NOT NULL;

CREATE INDEX certificates_by_holder ON certificates (holder, profile, cluster_id);
CREATE INDEX holders_by_expiry ON holders (not_after);

-- An index answers alone only for rows that were vacuumed, and by default a fifth of a table may wait for that.
ALTER TABLE certificates SET (autovacuum_vacuum_insert_scale_factor = 0, autovacuum_vacuum_insert_threshold = 10000);
ALTER TABLE superseded SET (autovacuum_vacuum_insert_scale_factor = 0, autovacuum_vacuum_insert_threshold = 10000);
-- No plan depends on these columns, and sorting them is most of what ANALYZE costs.
ALTER TABLE certificates ALTER der SET STATISTICS 0, ALTER names SET STATISTICS 0, ALTER key_hash SET STATISTICS 0,
    ALTER source SET STATISTICS 0, ALTER on_behalf_of SET STATISTICS 0, ALTER class SET STATISTICS 0, ALTER not_before SET STATISTICS 0;
ALTER TABLE reports ALTER trusts SET STATISTICS 0, ALTER profiles SET STATISTICS 0, ALTER serials SET STATISTICS 0, ALTER health SET STATISTICS 0;
-- A table that was never analysed is planned for as if it had some size, which suits a new database better.
DO $$ BEGIN
    IF EXISTS (SELECT FROM certificates) THEN
        ANALYZE certificates, holders, superseded, revocations, search_names;
    END IF;
END $$;

-- The gate: admits each certificate whose credential, cluster, node and key still allow it, and writes all but its
-- own row, for which it need not be signed yet. It returns a verdict for each: 'ok', 'stale' or 'key'.
-- A cluster's revision covers its profiles and generations. Of a holder's certificates, the last is the newest.
-- The plan is fixed to index scans, since one made while the tables are small would outlive their growth.
CREATE FUNCTION admit_certificates(
    serials bytea[], cluster_ids bigint[], generation_ids bigint[], node_ids bigint[], ca_names text[], profile_names text[],
    holder_names text[], key_hashes bytea[], name_lists text[], starts timestamptz[], ends timestamptz[],
    locks bigint[], cluster_names text[], cluster_revisions bigint[], node_revisions bigint[], token_ids text[],
    credentials bytea[], claim_keys text[]
) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    verdicts text[];
    ignored text := begin_change(locks);
BEGIN
    WITH checked AS MATERIALIZED (
        SELECT b.*, k.hash IS NULL AS new_key, CASE
            WHEN b.cluster_revision <> ALL(ARRAY(SELECT revision FROM clusters WHERE id = ANY(locks))) THEN 'stale'
            WHEN b.node_id <> 0 AND b.node_revision <> ALL(ARRAY(SELECT revision FROM nodes WHERE id = ANY(node_ids))) THEN 'stale'
            WHEN b.token_id <> '' AND b.token_id <> ALL(ARRAY(SELECT id FROM tokens WHERE id = ANY(token_ids))) THEN 'stale'
            WHEN b.credential IS NOT NULL AND (SELECT true FROM revocations r WHERE r.serial = b.credential) THEN 'stale'
            WHEN b.claim <> '' AND (SELECT true FROM claims l WHERE l.claim = b.claim) THEN 'stale'
            WHEN k.compromised OR k.cluster <> b.cluster OR k.holder <> b.holder THEN 'key'
            ELSE 'ok'
        END AS verdict
        FROM (
            SELECT generate_subscripts(serials, 1) AS place, unnest(serials) AS serial, unnest(cluster_ids) AS cluster_id,
                unnest(generation_ids) AS generation_id, unnest(node_ids) AS node_id, unnest(ca_names) COLLATE "C" AS ca,
                unnest(profile_names) COLLATE "C" AS profile, unnest(holder_names) COLLATE "C" AS holder, unnest(key_hashes) AS key_hash,
                unnest(name_lists) AS names, unnest(starts) AS not_before, unnest(ends) AS not_after, unnest(cluster_names) AS cluster,
                unnest(cluster_revisions) AS cluster_revision, unnest(node_revisions) AS node_revision, unnest(token_ids) AS token_id,
                unnest(credentials) AS credential, unnest(claim_keys) AS claim
        ) b LEFT JOIN LATERAL (SELECT * FROM keys WHERE hash = b.key_hash LIMIT 1) k ON true
    ), admitted AS MATERIALIZED (
        SELECT a.*, kind_of(a.ca, a.profile) AS kind, hashtextextended(a.ca || ' ' || a.names, 0) AS names_hash,
            h.ctid AS old_row, h.names_hash AS old_names_hash, h.ca AS old_ca, h.kind AS old_kind, h.not_after AS old_not_after, h.serial AS old_serial
        FROM (
            SELECT serial, cluster_id, generation_id, nullif(node_id, 0) AS node_id, ca, profile, holder, names, not_before, not_after,
                row_number() OVER (PARTITION BY holder, profile, cluster_id ORDER BY place DESC ROWS CURRENT ROW) = 1 AS newest
            FROM checked WHERE verdict = 'ok'
        ) a LEFT JOIN LATERAL (SELECT ctid, * FROM holders WHERE (cluster_id, holder, profile) = (a.cluster_id, a.holder, a.profile) LIMIT 1) h ON true
    ), new_keys AS (
        INSERT INTO keys (hash, cluster, holder) SELECT DISTINCT key_hash, cluster, holder FROM checked WHERE verdict = 'ok' AND new_key
    ), new_claims AS (
        INSERT INTO claims (claim, cluster_id, node_id, serial, not_after)
        SELECT claim, cluster_id, nullif(node_id, 0), serial, not_after FROM checked WHERE verdict = 'ok' AND claim <> ''
    ), new_names AS (
        INSERT INTO search_names (cluster_id, name, ca, profile, holder)
        SELECT cluster_id, search_name(unnest(string_to_array(names, E'\n'))), ca, profile, holder
        FROM admitted WHERE names_hash IS DISTINCT FROM old_names_hash ON CONFLICT DO NOTHING
    ), displaced AS (
        INSERT INTO superseded (kind, not_after, cluster_id, ca, profile, holder, serial)
        SELECT CASE WHEN newest THEN old_kind ELSE kind END, CASE WHEN newest THEN old_not_after ELSE not_after END, cluster_id, CASE WHEN newest THEN old_ca ELSE ca END,
            profile, holder, CASE WHEN newest THEN old_serial ELSE serial END
        FROM admitted WHERE NOT newest OR old_serial IS NOT NULL
    ), new_holders AS (
        INSERT INTO holders (cluster_id, generation_id, not_before, not_after, due_at, node_id, holder, ca, profile, kind, serial, names_hash)
        SELECT cluster_id, generation_id, not_before, not_after, due_at(profile, not_before, not_after), node_id, holder, ca, profile, kind, serial, names_hash
        FROM admitted WHERE newest AND old_row IS NULL
    ), renewed AS (
        -- No row can have moved, since all who change one hold its cluster's lock.
        UPDATE holders h SET
            generation_id = a.generation_id, not_after = a.not_after, node_id = a.node_id, ca = a.ca, kind = a.kind, serial = a.serial, names_hash = a.names_hash,
            not_before = CASE WHEN h.reported THEN h.not_before ELSE a.not_before END,
            due_at = CASE WHEN h.reported THEN h.due_at ELSE due_at(a.profile, a.not_before, a.not_after) END,
            lagging = CASE WHEN h.reported THEN coalesce(h.lagging, h.serial) END,
            lagging_until = CASE WHEN h.reported THEN coalesce(h.lagging_until, h.not_after) END
        FROM admitted a WHERE a.newest AND h.ctid = a.old_row
    )
    SELECT ARRAY(SELECT verdict FROM checked ORDER BY place) INTO verdicts;
    RETURN verdicts;
END $$;

-- Stores the certificates that admit_certificates has admitted in this transaction, and returns its verdicts.
CREATE FUNCTION store_certificates(
    verdicts text[],
    serials bytea[], cluster_ids bigint[], generation_ids bigint[], node_ids bigint[], ca_names text[], profile_names text[],
    holder_names text[], key_hashes bytea[], name_lists text[], starts timestamptz[], ends timestamptz[],
    times timestamptz[], actors text[], behalves text[], sources text[], classes text[], ders bytea[]
) RETURNS text[] LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    INSERT INTO certificates (serial, cluster_id, generation_id, node_id, ca, profile, kind, holder, key_hash, names, not_before, not_after,
        issued_at, actor, on_behalf_of, source, class, der)
    SELECT serial, cluster_id, generation_id, nullif(node_id, 0), ca, profile, kind_of(ca, profile), holder, key_hash, string_to_array(names, E'\n'), not_before, not_after,
        issued_at, actor, on_behalf_of, source, class, der
    FROM (
        SELECT unnest(verdicts) AS verdict, unnest(serials) AS serial, unnest(cluster_ids) AS cluster_id, unnest(generation_ids) AS generation_id,
            unnest(node_ids) AS node_id, unnest(ca_names) AS ca, unnest(profile_names) AS profile, unnest(holder_names) AS holder,
            unnest(key_hashes) AS key_hash, unnest(name_lists) AS names, unnest(starts) AS not_before, unnest(ends) AS not_after,
            unnest(times) AS issued_at, unnest(actors) AS actor, unnest(behalves) AS on_behalf_of, unnest(sources) AS source,
            unnest(classes) AS class, unnest(ders) AS der
    ) b WHERE verdict = 'ok';
    RETURN verdicts;
END $$;
