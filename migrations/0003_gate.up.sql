-- The functions admit_certificates and store_certificates stay, so that replicas can be replaced one at a time.

-- A certificate on its way through the gate. The program sends its fields by position.
CREATE TYPE gate_candidate AS (
    cluster_id       bigint,
    generation_id    bigint,
    node_id          bigint,
    issued_at        timestamptz,
    not_before       timestamptz,
    not_after        timestamptz,
    -- What must still hold. A cluster's revision covers its profiles and generations.
    cluster_revision bigint,
    node_revision    bigint,
    -- Whether a later candidate of the batch has the same holder and profile, and whether one has the same key.
    outranked        boolean,
    shares_key       boolean,
    serial           bytea,
    key_hash         bytea,
    cluster          text COLLATE "C",
    ca               text COLLATE "C",
    profile          text COLLATE "C",
    holder           text COLLATE "C",
    names            text[] COLLATE "C",
    token_id         text COLLATE "C",
    credential       bytea,
    claim            text COLLATE "C",
    actor            text COLLATE "C",
    on_behalf_of     text,
    source           text,
    class            text,
    der              bytea
);

-- The value of holders.names_hash.
CREATE FUNCTION names_hash(ca text, names text[]) RETURNS bigint LANGUAGE sql STABLE
RETURN hashtextextended(ca || ' ' || array_to_string(names, E'\n'), 0);

-- The gate. If the credential, cluster, node and key of every candidate still allow it, this writes all but the
-- certificates' own rows, for which they need not be signed yet, and returns no refusals. Otherwise it writes nothing,
-- and returns for each candidate 'stale', 'key' or ''. The clusters and tokens are those of the batch, once each.
-- No two candidates may have one claim, or one key for different holders.
-- Starting a statement costs more than running it for one row, so none runs that has nothing to do.
-- The plans are fixed to index scans, since one made while the tables are small would outlive their growth.
CREATE FUNCTION admit_candidates(batch gate_candidate[], cluster_ids bigint[], token_ids text[]) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    ignored text := begin_change(cluster_ids);
    refusals text[];
    new_keys boolean[];
    -- No holder's row can move meanwhile, since all who change one hold its cluster's lock.
    old_rows tid[];
    new_names boolean[];
    any_claim boolean;
    any_outranked boolean;
BEGIN
    -- A lateral subquery with an OFFSET can only be run once for each row, so the arrays are in the batch's order.
    SELECT array_agg(CASE
            WHEN b.cluster_revision <> ALL(ARRAY(SELECT revision FROM clusters WHERE id = ANY(cluster_ids))) THEN 'stale'
            WHEN b.node_id <> 0 AND b.node_revision IS DISTINCT FROM (SELECT revision FROM nodes WHERE id = b.node_id) THEN 'stale'
            WHEN b.token_id <> '' AND b.token_id <> ALL(ARRAY(SELECT id FROM tokens WHERE id = ANY(token_ids))) THEN 'stale'
            WHEN b.credential IS NOT NULL AND (SELECT true FROM revocations WHERE serial = b.credential) THEN 'stale'
            WHEN b.claim <> '' AND (SELECT true FROM claims WHERE claim = b.claim) THEN 'stale'
            WHEN k.compromised OR k.cluster <> b.cluster OR k.holder <> b.holder THEN 'key'
            ELSE ''
        END),
        array_agg(k.cluster IS NULL AND NOT b.shares_key), array_agg(h.ctid), array_agg(h.names_hash IS DISTINCT FROM names_hash(b.ca, b.names)),
        bool_or(b.claim <> ''), bool_or(b.outranked)
    INTO refusals, new_keys, old_rows, new_names, any_claim, any_outranked
    FROM unnest(batch) b
    LEFT JOIN LATERAL (SELECT cluster, holder, compromised FROM keys WHERE hash = b.key_hash OFFSET 0) k ON true
    LEFT JOIN LATERAL (SELECT ctid, names_hash FROM holders WHERE (cluster_id, holder, profile) = (b.cluster_id, b.holder, b.profile) OFFSET 0) h ON true;
    IF '' <> ANY(refusals) THEN
        RETURN refusals;
    END IF;

    IF true = ANY(new_keys) THEN
        INSERT INTO keys (hash, cluster, holder) SELECT key_hash, cluster, holder FROM unnest(batch) WITH ORDINALITY WHERE new_keys[ordinality];
    END IF;
    IF any_claim THEN
        INSERT INTO claims (claim, cluster_id, node_id, serial, not_after)
        SELECT claim, cluster_id, nullif(node_id, 0), serial, not_after FROM unnest(batch) WHERE claim <> '';
    END IF;
    IF true = ANY(new_names) THEN
        INSERT INTO search_names (cluster_id, name, ca, profile, holder)
        SELECT cluster_id, search_name(unnest(names)), ca, profile, holder FROM unnest(batch) WITH ORDINALITY WHERE new_names[ordinality]
        ON CONFLICT DO NOTHING;
    END IF;
    IF any_outranked THEN
        INSERT INTO superseded (kind, not_after, cluster_id, ca, profile, holder, serial)
        SELECT kind_of(ca, profile), not_after, cluster_id, ca, profile, holder, serial FROM unnest(batch) WHERE outranked;
    END IF;
    IF array_position(old_rows, NULL) IS NOT NULL THEN
        INSERT INTO holders (cluster_id, generation_id, not_before, not_after, due_at, node_id, holder, ca, profile, kind, serial, names_hash)
        SELECT cluster_id, generation_id, not_before, not_after, due_at(profile, not_before, not_after), nullif(node_id, 0), holder, ca, profile,
            kind_of(ca, profile), serial, names_hash(ca, names)
        FROM unnest(batch) WITH ORDINALITY WHERE old_rows[ordinality] IS NULL AND NOT outranked;
    END IF;
    IF array_remove(old_rows, NULL) <> '{}' THEN
        INSERT INTO superseded (kind, not_after, cluster_id, ca, profile, holder, serial)
        SELECT kind, not_after, cluster_id, ca, profile, holder, serial FROM holders WHERE ctid = ANY(old_rows);
        UPDATE holders h SET
            generation_id = b.generation_id, not_after = b.not_after, node_id = nullif(b.node_id, 0), ca = b.ca, kind = kind_of(b.ca, b.profile),
            serial = b.serial, names_hash = names_hash(b.ca, b.names),
            not_before = CASE WHEN h.reported THEN h.not_before ELSE b.not_before END,
            due_at = CASE WHEN h.reported THEN h.due_at ELSE due_at(b.profile, b.not_before, b.not_after) END,
            lagging = CASE WHEN h.reported THEN coalesce(h.lagging, h.serial) END,
            lagging_until = CASE WHEN h.reported THEN coalesce(h.lagging_until, h.not_after) END
        FROM unnest(batch) WITH ORDINALITY b WHERE h.ctid = old_rows[b.ordinality] AND NOT b.outranked;
    END IF;
    RETURN '{}';
END $$;

-- Stores a batch unless admit_candidates, in this transaction, has returned refusals. It hands those on.
CREATE FUNCTION store_candidates(batch gate_candidate[], refusals text[]) RETURNS text[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF refusals = '{}' THEN
        INSERT INTO certificates (serial, cluster_id, generation_id, node_id, ca, profile, kind, holder, key_hash, names, not_before, not_after,
            issued_at, actor, on_behalf_of, source, class, der)
        SELECT serial, cluster_id, generation_id, nullif(node_id, 0), ca, profile, kind_of(ca, profile), holder, key_hash, names, not_before, not_after,
            issued_at, actor, on_behalf_of, source, class, der
        FROM unnest(batch);
    END IF;
    RETURN refusals;
END $$;
