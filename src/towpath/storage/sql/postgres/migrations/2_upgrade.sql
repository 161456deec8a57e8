-- The comments in SQLite's 2_upgrade.sql describe the new tables and columns.
-- Every write transaction locks this table first, so taking it first waits for them without a deadlock.
LOCK TABLE tp.commits;

-- Every write transaction also writes its connection's row, whose key has 16 characters only in release 0.1.0.
ALTER TABLE tp.commits ADD CONSTRAINT "schema version 2: upgrade Towpath in this process"
    CHECK (length(writer) <> 16) NOT VALID;
ALTER TABLE tp.history ADD COLUMN is_fenced bigint;

CREATE TABLE tp.processes (id text COLLATE "C" PRIMARY KEY, expires_ms bigint NOT NULL, capabilities bytea NOT NULL);
CREATE TABLE tp.pins (
    process_id text COLLATE "C" NOT NULL,
    definition_id text COLLATE "C" NOT NULL,
    version text COLLATE "C" NOT NULL,
    PRIMARY KEY (process_id, definition_id)
);

ALTER TABLE tp.current_definitions ADD COLUMN is_explicit bigint NOT NULL DEFAULT 0;
UPDATE tp.current_definitions AS c SET is_explicit = 1 WHERE EXISTS (
    SELECT 1 FROM tp.definitions d JOIN tp.definitions newer ON newer.id = d.id AND newer.deployed_ms > d.deployed_ms
    WHERE d.id = c.id AND d.version = c.version);

CREATE TABLE tp.inactive_starts (
    definition_id text COLLATE "C" NOT NULL,
    node_id text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    slot bytea,
    PRIMARY KEY (definition_id, node_id, name)
);

CREATE TABLE tp.requirement_sets (id text COLLATE "C" PRIMARY KEY, capabilities bytea NOT NULL);
ALTER TABLE tp.definitions ADD COLUMN has_custom_evaluator bigint NOT NULL DEFAULT 0;
ALTER TABLE tp.jobs ADD COLUMN requirement_set_id text COLLATE "C";
CREATE INDEX jobs_by_requirement_set ON tp.jobs (requirement_set_id, task_type) WHERE requirement_set_id IS NOT NULL;

CREATE TABLE tp.deferrals (
    instance_id text COLLATE "C" NOT NULL,
    post_seq bigint NOT NULL,
    requirement_set_id text COLLATE "C" NOT NULL,
    deferred_ms bigint NOT NULL,
    PRIMARY KEY (instance_id, post_seq)
);
CREATE INDEX deferrals_by_requirement_set ON tp.deferrals (requirement_set_id, deferred_ms, post_seq);

CREATE TABLE tp.forwarded_calls (
    id text COLLATE "C" PRIMARY KEY,
    requirement_set_id text COLLATE "C" NOT NULL,
    accepted_ms bigint NOT NULL,
    due_ms bigint NOT NULL,
    request bytea NOT NULL,
    response bytea
);

CREATE TABLE tp.receiver_suspensions (receiver text COLLATE "C" PRIMARY KEY, until_ms bigint NOT NULL);

INSERT INTO tp.secrets (name, secret) SELECT 'outbox owner', name FROM tp.receivers WHERE kind = 'http' ORDER BY name LIMIT 1;
INSERT INTO tp.secrets (name, secret) SELECT DISTINCT 'receiver ' || r.name, s.secret
FROM tp.receivers r CROSS JOIN tp.secrets s WHERE r.kind = 'http' AND s.name = 'outbox';

CREATE TABLE tp.login_sessions (key text COLLATE "C" PRIMARY KEY, expires_ms bigint NOT NULL);
CREATE INDEX login_sessions_by_expiry ON tp.login_sessions (expires_ms);

-- ANALYZE copies sample values into pg_stats, where erasure cannot reach them, so columns with users' values get none.
-- Setting a column to its own type drops the statistics that it has, and does not rewrite the table.
ALTER TABLE tp.definitions ALTER document TYPE bytea, ALTER document SET STATISTICS 0;
ALTER TABLE tp.instances ALTER origin TYPE bytea, ALTER origin SET STATISTICS 0,
    ALTER snapshot TYPE bytea, ALTER snapshot SET STATISTICS 0;
ALTER TABLE tp.patches ALTER patch TYPE bytea, ALTER patch SET STATISTICS 0;
ALTER TABLE tp.history ALTER entries TYPE bytea, ALTER entries SET STATISTICS 0,
    ALTER data TYPE bytea, ALTER data SET STATISTICS 0;
ALTER TABLE tp.leases ALTER task_types TYPE bytea, ALTER task_types SET STATISTICS 0;
ALTER TABLE tp.commands ALTER trigger TYPE bytea, ALTER trigger SET STATISTICS 0;
ALTER TABLE tp.signals ALTER payload TYPE bytea, ALTER payload SET STATISTICS 0;
ALTER TABLE tp.posts ALTER document TYPE bytea, ALTER document SET STATISTICS 0;
ALTER TABLE tp.messages ALTER key TYPE bytea, ALTER key SET STATISTICS 0,
    ALTER payload TYPE bytea, ALTER payload SET STATISTICS 0;
ALTER TABLE tp.starts ALTER slot TYPE bytea, ALTER slot SET STATISTICS 0;
ALTER TABLE tp.outbox ALTER data TYPE bytea, ALTER data SET STATISTICS 0,
    ALTER error TYPE text, ALTER error SET STATISTICS 0;
ALTER TABLE tp.waits ALTER address TYPE text COLLATE "C", ALTER address SET STATISTICS 0;
ALTER TABLE tp.secrets ALTER secret TYPE text, ALTER secret SET STATISTICS 0;
ALTER TABLE tp.processes ALTER capabilities SET STATISTICS 0;
ALTER TABLE tp.inactive_starts ALTER slot SET STATISTICS 0;
ALTER TABLE tp.requirement_sets ALTER capabilities SET STATISTICS 0;
ALTER TABLE tp.forwarded_calls ALTER request SET STATISTICS 0, ALTER response SET STATISTICS 0;

-- A table in a publication cannot be updated without a replica identity, so every table needs a primary key.
-- This table is locked after `posts`, which is the lock order of an external transaction's INSERT.
ALTER TABLE tp.schema ADD PRIMARY KEY (id);

ALTER TABLE tp.messages ADD COLUMN uid bigint;
ALTER TABLE tp.messages ADD COLUMN message_id text COLLATE "C";
ALTER TABLE tp.messages ADD COLUMN retained bigint NOT NULL DEFAULT 0;
ALTER TABLE tp.messages ADD COLUMN receipt_count bigint NOT NULL DEFAULT 0;
DROP INDEX tp.messages_by_address;
DROP INDEX tp.messages_by_expiry;
UPDATE tp.messages SET uid = seq,
    retained = CASE WHEN expires_ms - accepted_ms = 86400000 AND key <> 'null' THEN 1 ELSE 0 END;
CREATE INDEX messages_by_address ON tp.messages (address, seq, expires_ms, retained, uid);
CREATE INDEX messages_by_expiry ON tp.messages (expires_ms, seq) WHERE receipt_count = 0;
CREATE UNIQUE INDEX messages_by_uid ON tp.messages (uid);
CREATE INDEX messages_by_message_id ON tp.messages (message_id) WHERE message_id IS NOT NULL;

CREATE TABLE tp.message_receipts (
    uid bigint NOT NULL,
    definition_id text COLLATE "C" NOT NULL,
    per_process bigint NOT NULL,
    instance_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (uid, definition_id)
);
CREATE INDEX message_receipts_by_instance ON tp.message_receipts (instance_id);
CREATE TABLE tp.message_processes (
    name text COLLATE "C" NOT NULL,
    kind text COLLATE "C" NOT NULL,
    definition_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (name, kind, definition_id)
);

CREATE TABLE tp.buffered_starts (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    start_key text COLLATE "C" NOT NULL,
    uid bigint NOT NULL,
    definition_id text COLLATE "C" NOT NULL,
    per_process bigint NOT NULL
);
CREATE INDEX buffered_starts_by_key ON tp.buffered_starts (start_key, seq);
CREATE INDEX buffered_starts_by_uid ON tp.buffered_starts (uid);
INSERT INTO tp.buffered_starts (start_key, uid, definition_id, per_process)
SELECT k.key, m.uid, substr(k.key, 42), 0
FROM tp.start_keys k JOIN tp.messages m ON m.address = substr(k.key, 1, 40) ORDER BY m.seq;

ALTER TABLE tp.message_ids ADD COLUMN digest text COLLATE "C" NOT NULL DEFAULT '';
CREATE TABLE tp.message_id_recipients (
    instance_id text COLLATE "C" NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (instance_id, message_id)
);
CREATE INDEX message_id_recipients_by_message ON tp.message_id_recipients (message_id);

ALTER TABLE tp.posts ADD COLUMN uid bigint;
ALTER TABLE tp.posts ADD COLUMN message_id text COLLATE "C";
ALTER TABLE tp.posts ADD COLUMN message_digest text COLLATE "C";
CREATE INDEX posts_by_uid ON tp.posts (uid) WHERE uid IS NOT NULL;
CREATE INDEX posts_by_message_id ON tp.posts (message_id) WHERE message_id IS NOT NULL;

CREATE TABLE tp.thread_slots (
    instance_id text COLLATE "C" NOT NULL,
    ticket text COLLATE "C" NOT NULL,
    fence bigint NOT NULL,
    task_type text COLLATE "C" NOT NULL,
    lease text COLLATE "C" NOT NULL,
    PRIMARY KEY (instance_id, ticket, fence)
);

CREATE TABLE tp.remote_task_types (task_type text COLLATE "C" PRIMARY KEY, expires_ms bigint NOT NULL);

CREATE TABLE tp.labels (
    instance_id text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    value text COLLATE "C" NOT NULL,
    created_ms bigint NOT NULL,
    ended_ms bigint,
    PRIMARY KEY (instance_id, name)
);
ALTER TABLE tp.labels ALTER value SET STATISTICS 0;

CREATE INDEX labels_by_value ON tp.labels (name, value, created_ms, instance_id);
CREATE INDEX labels_by_end ON tp.labels (name, value, ended_ms, created_ms, instance_id) WHERE ended_ms IS NOT NULL;
DROP INDEX tp.instances_by_age, tp.instances_by_state;
ALTER TABLE tp.instances ADD COLUMN ended_ms bigint, DROP CONSTRAINT instances_pkey;
-- Rewriting the table is several times faster than an UPDATE of most rows, and leaves no dead rows.
ALTER TABLE tp.instances ALTER ended_ms TYPE bigint
    USING CASE WHEN state IN ('SUCCEEDED', 'FAILED', 'CANCELLED') THEN greatest(created_ms, updated_ms) END;
CREATE INDEX instances_by_end ON tp.instances (ended_ms, created_ms, id) WHERE ended_ms IS NOT NULL;
CREATE INDEX instances_by_state ON tp.instances (state, definition_id, definition_version, created_ms, id, ended_ms);
ALTER TABLE tp.instances ADD PRIMARY KEY (id) INCLUDE (created_ms);
CREATE INDEX jobs_by_node ON tp.jobs (node_id, born_ms, instance_id) WHERE lease IS NULL OR fence > 0;

CREATE TABLE tp.requesters (
    instance_id text COLLATE "C" PRIMARY KEY,
    requester text COLLATE "C" NOT NULL,
    created_ms bigint NOT NULL
);
ALTER TABLE tp.requesters ALTER requester SET STATISTICS 0;
CREATE INDEX requesters_by_name ON tp.requesters (requester, created_ms, instance_id);

CREATE TABLE tp.waiting_nodes (
    node_id text COLLATE "C" NOT NULL,
    created_ms bigint NOT NULL,
    instance_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (node_id, created_ms, instance_id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_delay = 0,
    vacuum_truncate = false);
