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
