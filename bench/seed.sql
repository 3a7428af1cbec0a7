-- A history of a year, in the rows that the service would have written. The service has made the clusters, and
-- one certificate of each profile. Every certificate here is a copy of such a one under a serial of its own, so it
-- parses and has the right size, but does not verify.
--
-- The settings bench.main_nodes, bench.nodes, bench.certificates and bench.revoked give the sizes.
SET LOCAL work_mem = '512MB';
SET LOCAL maintenance_work_mem = '512MB';
SET LOCAL temp_buffers = '512MB';

CREATE TEMPORARY TABLE samples AS
SELECT DISTINCT ON (profile) profile, ca, serial, names, der FROM certificates WHERE holder <> 'caserver' ORDER BY profile;

CREATE TEMPORARY TABLE signers AS
SELECT a.cluster_id, a.name AS ca, g.id AS generation_id FROM cas a JOIN generations g ON g.ca_id = a.id;

-- The main cluster has its own number of nodes, and the others share the rest. Three in each are its control plane,
-- and the first has the same name in all the others.
WITH others AS (SELECT array_agg(id) AS ids FROM clusters WHERE name NOT IN ('system', 'prod')),
placed AS (
    SELECT id, i FROM clusters, generate_series(0, current_setting('bench.main_nodes')::int - 1) i WHERE name = 'prod'
    UNION ALL
    SELECT ids[1 + i % cardinality(ids)], i / cardinality(ids)
    FROM others, generate_series(0, current_setting('bench.nodes')::int - current_setting('bench.main_nodes')::int - 1) i
), added AS (
    INSERT INTO nodes (cluster_id, name, roles, dns_names, short_names, ips, renewal, revoked, imported, created_at)
    SELECT id, node, CASE WHEN i < 3 THEN '{control-plane,etcd}' ELSE '{worker}' END::text[], ARRAY[node], '{}',
        ARRAY[format('10.0.%s.%s', i / 256, i % 256)], 'auto', false, false, now() - interval '400 days' + random() * interval '1 day'
    FROM placed JOIN clusters c USING (id), coalesce(CASE WHEN i = 0 AND c.name <> 'prod' THEN 'cp1' END, format('%s-node-%s', c.name, i)) node
    RETURNING *
), named AS (
    INSERT INTO node_names SELECT cluster_id, unnest(dns_names || ips), id, false FROM added
), enrolled AS (
    INSERT INTO tokens (id, secret_hash, role, cluster_id, node_id, scope, created_by, created_at, expires_at)
    SELECT translate(left(md5(id::text), 12), '0189', 'wxyz'), sha256(int8send(id)), 'enroll', cluster_id, id, '{}', 'token:seed',
        now() - interval '2 days' - id * interval '1 second', now() - interval '1 day'
    FROM added
)
INSERT INTO audit (at, cluster_id, actor, source, action, target, detail)
SELECT created_at, cluster_id, 'token:seed', '192.0.2.1', action, name, 'roles ' || array_to_string(roles, ', ')
FROM added, unnest('{node.create,token.create}'::text[]) action ORDER BY 1;

-- Each node renews each profile every 60 days, and one in a hundred is overdue.
CREATE TEMPORARY TABLE history AS
WITH held AS (
    SELECT n.cluster_id, n.id AS node_id, n.name AS holder, s.profile,
        string_to_array(replace(replace(array_to_string(s.names, ' '), 'sample', n.name), '192.0.2.1', n.ips[1]), ' ') AS names,
        now() - (n.id * 7919 % 5000 / 5000.0 * 60 + CASE WHEN n.id % 100 = 0 THEN 35 ELSE 0 END) * interval '1 day' - random() * interval '1 second' AS latest
    FROM nodes n JOIN samples s ON s.profile IN ('node', 'kubelet', 'kubelet-serving') OR 'etcd' = ANY(n.roles) AND s.profile <> 'service'
)
(SELECT cluster_id, node_id, holder, profile, names, latest - age * interval '60 days' AS issued_at, age = 0 AS newest, false AS revoked
FROM held, generate_series(0, 6) age ORDER BY age
LIMIT current_setting('bench.certificates')::int - current_setting('bench.revoked')::int)
UNION ALL
-- The revoked ones are unexpired and of one CA, so that they make one CRL.
SELECT id, NULL, host, 'service', ARRAY[host], now() - random() * interval '60 days' - interval '1 day', false, true
FROM clusters, generate_series(1, current_setting('bench.revoked')::int) i, format('old-%s.svc.example.com', i / 5) host WHERE name = 'prod';

CREATE TEMPORARY TABLE issued AS
SELECT h.*, s.ca, g.generation_id, set_byte(uuid_send(gen_random_uuid()), 0, 64 + (random() * 63)::int) || '\x01' AS serial,
    date_trunc('second', issued_at) - interval '5 minutes' AS not_before, date_trunc('second', issued_at) + interval '90 days' AS not_after
FROM history h JOIN samples s USING (profile) JOIN signers g USING (cluster_id, ca) ORDER BY issued_at;

-- Building the indexes afterwards takes a fraction of the time.
CREATE TEMPORARY TABLE indexes AS SELECT indexname, indexdef FROM pg_indexes WHERE tablename = 'certificates' AND indexname LIKE '%\_by\_%';
DO $$ BEGIN EXECUTE (SELECT 'DROP INDEX ' || string_agg(indexname, ', ') FROM indexes); END $$;

INSERT INTO certificates (issued_at, not_before, not_after, cluster_id, generation_id, node_id, serial, ca, profile, holder,
    key_hash, names, actor, on_behalf_of, source, class, der)
SELECT issued_at, not_before, not_after, cluster_id, generation_id, node_id, i.serial, i.ca, profile, holder,
    sha256(i.serial), i.names, CASE WHEN revoked THEN 'token:seed' ELSE 'node:' || holder END, '', '192.0.2.1',
    CASE WHEN revoked THEN '' ELSE 'selfnodeclient' END, overlay(s.der PLACING i.serial FROM position(s.serial IN s.der))
FROM issued i JOIN samples s USING (profile);

INSERT INTO keys (hash, cluster, holder) SELECT sha256(serial), c.name, holder FROM issued JOIN clusters c ON c.id = cluster_id ORDER BY 1;

INSERT INTO holders (cluster_id, generation_id, not_before, not_after, due_at, node_id, reported, holder, ca, profile, serial)
SELECT cluster_id, generation_id, not_before, not_after, due_at(profile, not_before, not_after), node_id, true, holder, ca, profile, serial
FROM issued WHERE newest;

WITH ended AS (
    INSERT INTO revocations (revoked_at, not_after, cluster_id, generation_id, reason, ca, profile, holder, serial)
    SELECT issued_at + interval '1 day', not_after, cluster_id, generation_id, 4, ca, profile, holder, serial FROM issued WHERE revoked RETURNING *
)
INSERT INTO audit (at, cluster_id, actor, source, action, target, detail)
SELECT revoked_at, cluster_id, 'token:seed', '192.0.2.1', 'certificate.revoke', encode(serial, 'hex'), 'superseded' FROM ended;

INSERT INTO reports (node_id, cluster_id, reported_at, received_at, agent, trusts, profiles, serials, signing_key_id, health, problems, programs)
SELECT node_id, cluster_id, now(), now(), 'bench', trusts, array_agg(profile), array_agg(serial), '', '{}', '{}',
    '[{"name": "kubelet", "healthy": true, "restarts": {"kubernetes": ["active", "retired", "staged"]}}]'
FROM issued JOIN (
    SELECT a.cluster_id, array_agg(encode(sha256(g.chain), 'hex')) AS trusts FROM cas a JOIN generations g ON g.ca_id = a.id WHERE g.chain <> '' GROUP BY 1
) t USING (cluster_id) WHERE newest GROUP BY node_id, cluster_id, trusts;

DO $$ BEGIN EXECUTE (SELECT string_agg(indexdef, ';') FROM indexes); END $$;

UPDATE clusters SET revision = nextval('revisions');
UPDATE cas SET crl_version = nextval('revisions');
DROP TABLE samples, signers, history, issued, indexes;
