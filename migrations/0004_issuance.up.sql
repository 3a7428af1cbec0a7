-- A program of schema 3 writes tables and calls functions that this migration drops.
UPDATE schema_compatibility SET oldest_reader = 4;

DROP FUNCTION admit_certificates, store_certificates, admit_candidates, store_candidates, names_hash, search_name, kind_of;
DROP TYPE gate_candidate;
DROP TABLE superseded, search_names;
-- The indexes by kind go with these columns.
ALTER TABLE certificates DROP kind;
ALTER TABLE holders DROP kind, DROP names_hash;
ALTER TABLE revocations DROP kind;

ALTER TABLE nodes RENAME cut_off TO revoked;
ALTER TABLE requests RENAME wish TO requested;
ALTER TABLE claims RENAME TO single_uses;
ALTER TABLE single_uses RENAME claim TO id;
ALTER INDEX claims_pkey RENAME TO single_uses_pkey;
ALTER INDEX claims_by_node RENAME TO single_uses_by_node;

-- Descent. A certificate descends from the token that is its actor, and from its parent: the certificate that the
-- requester showed. A token descends from the token or certificate that made it.
ALTER TABLE certificates ADD parent bytea;
ALTER TABLE tokens ADD parent bytea;
DROP INDEX certificates_by_actor;
CREATE INDEX certificates_by_actor ON certificates (actor);
CREATE INDEX certificates_by_parent ON certificates (parent) WHERE parent IS NOT NULL;
CREATE INDEX tokens_by_maker ON tokens (created_by);
CREATE INDEX tokens_by_parent ON tokens (parent) WHERE parent IS NOT NULL;
CREATE INDEX requests_by_approver ON requests (decided_by) WHERE state = 'approved';

-- A token that has ended keeps its row, since it may turn out to have leaked. The audit trail has those that were deleted.
ALTER TABLE tokens ADD revoked_at timestamptz;
INSERT INTO tokens (id, secret_hash, role, cluster_id, scope, created_by, created_at, revoked_at)
SELECT target, '', substring(detail FROM '^role ([a-z-]+)'), cluster_id, '{}', actor, at, now() FROM audit
WHERE action = 'token.create' AND detail LIKE 'role %' AND (cluster_id IS NULL OR cluster_id IN (SELECT id FROM clusters WHERE deleted_at IS NULL))
ON CONFLICT DO NOTHING;

-- Whether the node may hold a valid certificate that its record no longer grants. Under schema 3 any edit could leave one.
ALTER TABLE nodes ADD outdated boolean NOT NULL DEFAULT false;
UPDATE nodes SET outdated = true WHERE (cluster_id, name) IN (SELECT cluster_id, target FROM audit WHERE action = 'node.update');

-- The names of nodes that were ever revoked or deleted. Such a machine may have a kubelet certificate that is not on record.
CREATE TABLE revoked_nodes (
    cluster_id bigint NOT NULL,
    name       text COLLATE "C" NOT NULL,
    PRIMARY KEY (cluster_id, name)
);
INSERT INTO revoked_nodes SELECT DISTINCT cluster_id, target FROM audit WHERE action IN ('node.revoke', 'node.delete');

-- Nodes that share no role each have a lease of their own, though their services have one name.
ALTER TABLE leases DROP CONSTRAINT leases_pkey, ADD PRIMARY KEY (cluster_id, service, node);

-- Each order of the inventory has one index. The columns after the order let a search apply its other filters
-- without reading the table. Three tables are in order of (not_after, serial), so that Postgres can merge them to
-- tell a certificate's state.
CREATE INDEX certificates_by_time ON certificates (issued_at, cluster_id, ca, profile, actor);
CREATE INDEX certificates_by_expiry ON certificates (not_after, serial, cluster_id, ca, profile);
CREATE INDEX certificates_by_name ON certificates USING gin (names) WITH (gin_pending_list_limit = 512);
ALTER TABLE certificates ALTER names SET STATISTICS -1;
DROP INDEX holders_by_expiry;
CREATE INDEX holders_by_expiry ON holders (not_after, serial, cluster_id, ca, profile);
CREATE INDEX revocations_by_expiry ON revocations (not_after, serial, cluster_id, ca, profile);
CREATE INDEX revocations_by_time ON revocations (revoked_at, serial, cluster_id, ca, profile);
-- A profile nearly always has one CA, and a search that is planned without knowing that can choose a slow plan.
CREATE STATISTICS certificates_ca_and_profile (mcv) ON ca, profile FROM certificates;
-- A table that was never analysed is planned for as if it had some size, which suits a new database better.
DO $$ BEGIN
    IF EXISTS (SELECT FROM certificates) THEN
        ANALYZE certificates, holders, revocations;
    END IF;
END $$;

-- The programs that a node runs: their health, and what a rotation would do to them.
ALTER TABLE reports ADD programs jsonb NOT NULL DEFAULT '[]';

-- The nodes of each cluster's latest wave of kubelet restarts.
CREATE TABLE waves (
    cluster_id bigint NOT NULL,
    node       text COLLATE "C" NOT NULL,
    -- How many nodes the wave admits; the same in each of its rows.
    size       integer NOT NULL,
    granted_at timestamptz NOT NULL,
    state      text NOT NULL CHECK (state IN ('restarting', 'healthy', 'released')),
    PRIMARY KEY (cluster_id, node)
);

CREATE FUNCTION key_conflict(key_hash bytea, wanted_cluster text, wanted_holder text)
RETURNS TABLE (cause text, owner text) LANGUAGE sql STABLE AS $$
    -- A key belongs to the first holder or CA that uses it. This returns a row if the given holder cannot have it,
    -- with the reason. A CA asks with an empty cluster and holder.
    SELECT CASE
        WHEN holder = '' AND wanted_holder <> '' THEN 'ca'
        WHEN compromised THEN 'compromised'
        WHEN cluster <> wanted_cluster THEN 'cluster'
        ELSE 'holder'
    END, holder
    FROM keys WHERE hash = key_hash AND (compromised OR cluster <> wanted_cluster OR holder <> wanted_holder)
    LIMIT 1
$$;

CREATE FUNCTION set_holders(newest bytea[], in_use bytea[] DEFAULT NULL, is_reported boolean[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan AS $$
-- Makes each of some certificates the newest of its holder and profile; of several, the last counts. Nothing else
-- adds or changes a row of holders. The caller has the clusters' locks.
--
-- The other two arrays, in step with the first, say which certificate each holder uses and whether an agent reports
-- on that. Without them, a holder with an agent keeps the one that it used, and any other is taken to use its newest.
BEGIN
    INSERT INTO holders AS h (cluster_id, holder, profile, node_id, ca, generation_id, serial, not_after,
        reported, lagging, lagging_until, not_before, due_at)
    SELECT DISTINCT ON (n.cluster_id, n.holder, n.profile)
        n.cluster_id, n.holder, n.profile, n.node_id, n.ca, n.generation_id, n.serial, n.not_after,
        coalesce(is_reported[i], false), u.serial, u.not_after, coalesce(u.not_before, n.not_before),
        due_at(n.profile, coalesce(u.not_before, n.not_before), coalesce(u.not_after, n.not_after))
    FROM generate_subscripts(newest, 1) i
    JOIN LATERAL (SELECT * FROM certificates WHERE serial = newest[i] OFFSET 0) n ON true
    LEFT JOIN LATERAL (SELECT * FROM certificates WHERE serial = in_use[i] AND in_use[i] <> newest[i] OFFSET 0) u ON true
    ORDER BY n.cluster_id, n.holder, n.profile, i DESC
    ON CONFLICT (cluster_id, holder, profile) DO UPDATE SET
        node_id = excluded.node_id, ca = excluded.ca, generation_id = excluded.generation_id,
        serial = excluded.serial, not_after = excluded.not_after,
        reported = CASE WHEN in_use IS NULL THEN h.reported ELSE excluded.reported END,
        lagging = CASE WHEN in_use IS NULL AND h.reported THEN coalesce(h.lagging, h.serial) ELSE excluded.lagging END,
        lagging_until = CASE WHEN in_use IS NULL AND h.reported THEN coalesce(h.lagging_until, h.not_after) ELSE excluded.lagging_until END,
        not_before = CASE WHEN in_use IS NULL AND h.reported THEN h.not_before ELSE excluded.not_before END,
        due_at = CASE WHEN in_use IS NULL AND h.reported THEN h.due_at ELSE excluded.due_at END;
END $$;

CREATE FUNCTION commit_certificates(
    locks bigint[],
    cluster_revisions bigint[], node_revisions bigint[], token_ids text[], parents bytea[], single_use_ids text[], firsts boolean[],
    serials bytea[], cluster_ids bigint[], cluster_names text[], generation_ids bigint[], node_ids bigint[],
    ca_names text[], profile_names text[], holder_names text[], key_hashes bytea[], name_lists text[],
    starts timestamptz[], ends timestamptz[], issue_times timestamptz[],
    actors text[], behalves text[], sources text[], classes text[], ders bytea[]
) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
-- Stores each certificate that passes the commit check, and returns a verdict for each: '' if it is stored, 'stale',
-- or a key's conflict as its cause, a space and the owner. Locks has the clusters' IDs in order, and every other
-- array has one entry for each certificate.
--
-- The plans are fixed to index scans, since one that was made while the tables were small would outlive their growth.
DECLARE
    -- 1. Wait for the clusters' other changes. Every later statement sees what they committed.
    ignored text := begin_change(locks);
    verdicts text[] := array_fill('stale'::text, ARRAY[cardinality(serials)]);
    passed integer[];
    stored bytea[];
    new_keys integer;
    conflict record;
    place integer;
BEGIN
    -- 2. Keep those whose decision still stands. A cluster's revision covers its profiles and generations.
    passed := ARRAY(
        SELECT i FROM generate_subscripts(serials, 1) i
        WHERE cluster_revisions[i] = (SELECT revision FROM clusters WHERE id = cluster_ids[i])
            AND (node_revisions[i] = 0 OR node_revisions[i] = (SELECT revision FROM nodes WHERE id = node_ids[i]))
            AND (token_ids[i] = '' OR (SELECT true FROM tokens WHERE id = token_ids[i] COLLATE "C" AND revoked_at IS NULL)));
    -- Starting a query costs more than running it for one row, so this one waits for a batch that needs it.
    IF array_remove(parents, NULL) <> '{}' OR '' <> ANY(single_use_ids) OR true = ANY(firsts) THEN
        passed := ARRAY(
            SELECT i FROM unnest(passed) i
            WHERE (parents[i] IS NULL OR (SELECT true FROM revocations WHERE serial = parents[i]) IS NULL)
                AND (single_use_ids[i] = '' OR array_position(single_use_ids, single_use_ids[i]) = i
                    AND (SELECT true FROM single_uses WHERE id = single_use_ids[i] COLLATE "C") IS NULL)
                AND (NOT firsts[i] OR array_position(holder_names, holder_names[i]) = i AND (
                    SELECT true FROM certificates
                    WHERE holder = holder_names[i] COLLATE "C" AND profile = profile_names[i] COLLATE "C" AND cluster_id = cluster_ids[i] LIMIT 1) IS NULL));
    END IF;

    -- 3. Take the keys. No lock covers them, so the index settles a race between clusters, in an order that cannot deadlock.
    INSERT INTO keys (hash, cluster, holder)
    SELECT key_hashes[i], cluster_names[i], holder_names[i] FROM unnest(passed) i ORDER BY 1, i ON CONFLICT DO NOTHING;
    GET DIAGNOSTICS new_keys = ROW_COUNT;
    IF new_keys < cardinality(passed) THEN
        FOR conflict IN SELECT * FROM unnest(passed) i, key_conflict(key_hashes[i], cluster_names[i], holder_names[i]) LOOP
            verdicts[conflict.i] := conflict.cause || ' ' || conflict.owner;
            passed := array_remove(passed, conflict.i);
        END LOOP;
    END IF;

    -- 4. Store the rest.
    INSERT INTO certificates (serial, cluster_id, generation_id, node_id, ca, profile, holder, key_hash, names,
        not_before, not_after, issued_at, actor, on_behalf_of, source, class, parent, der)
    SELECT serials[i], cluster_ids[i], generation_ids[i], nullif(node_ids[i], 0), ca_names[i], profile_names[i], holder_names[i],
        key_hashes[i], string_to_array(name_lists[i], E'\n'), starts[i], ends[i], issue_times[i], actors[i], behalves[i], sources[i], classes[i],
        parents[i], ders[i]
    FROM unnest(passed) i;
    FOREACH place IN ARRAY passed LOOP
        verdicts[place] := '';
        stored := stored || serials[place];
        IF single_use_ids[place] <> '' THEN
            INSERT INTO single_uses (id, cluster_id, node_id, serial, not_after)
            VALUES (single_use_ids[place], cluster_ids[place], nullif(node_ids[place], 0), serials[place], ends[place]);
        END IF;
    END LOOP;
    ignored := set_holders(stored);
    RETURN verdicts;
END $$;
