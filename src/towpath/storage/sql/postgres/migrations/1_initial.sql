-- The same tables as SQLite's, whose script explains them. Text compares by bytes, and JSON is bytea, which takes NUL.
CREATE TABLE tp.schema (version bigint NOT NULL, id text NOT NULL DEFAULT gen_random_uuid());
INSERT INTO tp.schema VALUES (0);
-- A copy of a database has the same id, under another name.
CREATE VIEW tp.identity AS SELECT current_database() || id AS id FROM tp.schema;

CREATE TABLE tp.definitions (
    id text COLLATE "C" NOT NULL,
    version text COLLATE "C" NOT NULL,
    deployed_ms bigint NOT NULL,
    document bytea NOT NULL,
    PRIMARY KEY (id, version)
);
CREATE TABLE tp.current_definitions (id text COLLATE "C" PRIMARY KEY, version text COLLATE "C" NOT NULL);

CREATE TABLE tp.instances (
    id text COLLATE "C" PRIMARY KEY,
    version bigint NOT NULL,
    state text COLLATE "C" NOT NULL,
    definition_id text COLLATE "C" NOT NULL,
    definition_version text COLLATE "C" NOT NULL,
    parent_id text COLLATE "C",
    root_id text COLLATE "C",
    created_ms bigint NOT NULL,
    updated_ms bigint NOT NULL,
    erased bigint NOT NULL DEFAULT 0,
    origin bytea NOT NULL,
    snapshot bytea
);
CREATE INDEX instances_by_age ON tp.instances (created_ms, id);
CREATE INDEX instances_by_state ON tp.instances (state, definition_id, created_ms, id);
CREATE INDEX instances_by_parent ON tp.instances (parent_id, created_ms, id) WHERE parent_id IS NOT NULL;

CREATE TABLE tp.patches (
    instance_id text COLLATE "C" NOT NULL,
    version bigint NOT NULL,
    patch bytea NOT NULL,
    PRIMARY KEY (instance_id, version)
);

CREATE TABLE tp.history (
    instance_id text COLLATE "C" NOT NULL,
    version bigint NOT NULL,
    aside bigint NOT NULL,
    at_ms bigint NOT NULL,
    entries bytea NOT NULL,
    data bytea,
    PRIMARY KEY (instance_id, version, aside)
);

CREATE TABLE tp.leases (id text COLLATE "C" PRIMARY KEY, expires_ms bigint NOT NULL, task_types bytea NOT NULL);

CREATE TABLE tp.jobs (
    instance_id text COLLATE "C" NOT NULL,
    ticket text COLLATE "C" NOT NULL,
    task_type text COLLATE "C" NOT NULL,
    node_id text COLLATE "C" NOT NULL,
    born_ms bigint NOT NULL,
    created_ms bigint NOT NULL,
    lease text COLLATE "C",
    fence bigint NOT NULL DEFAULT 0,
    failures bigint NOT NULL DEFAULT 0,
    lost bigint NOT NULL DEFAULT 0,
    retry_ms bigint,
    PRIMARY KEY (instance_id, ticket)
);
CREATE INDEX jobs_ready ON tp.jobs (task_type, born_ms) WHERE lease IS NULL AND retry_ms IS NULL AND lost < 2;
CREATE INDEX jobs_suspect ON tp.jobs (task_type, born_ms) WHERE lease IS NULL AND retry_ms IS NULL AND lost >= 2;
CREATE INDEX jobs_claimed ON tp.jobs (task_type) WHERE lease IS NOT NULL AND fence > 0;
CREATE INDEX jobs_delayed ON tp.jobs (retry_ms) WHERE retry_ms IS NOT NULL;

CREATE TABLE tp.timers (
    instance_id text COLLATE "C" PRIMARY KEY,
    due_ms bigint NOT NULL,
    armed_ms bigint NOT NULL,
    position bigint NOT NULL
);
CREATE INDEX timers_by_due ON tp.timers (due_ms, armed_ms, position);

CREATE TABLE tp.incidents (
    instance_id text COLLATE "C" NOT NULL,
    ticket text COLLATE "C" NOT NULL,
    definition_id text COLLATE "C" NOT NULL,
    node_id text COLLATE "C" NOT NULL,
    code text COLLATE "C" NOT NULL,
    opened_ms bigint NOT NULL,
    PRIMARY KEY (instance_id, ticket)
);
CREATE INDEX incidents_by_cause ON tp.incidents (definition_id, node_id, code, opened_ms, instance_id, ticket);

CREATE TABLE tp.tallies (
    definition_id text COLLATE "C" NOT NULL,
    definition_version text COLLATE "C" NOT NULL,
    kind text COLLATE "C" NOT NULL,
    node_id text COLLATE "C" NOT NULL,
    shard bigint NOT NULL,
    count bigint NOT NULL,
    PRIMARY KEY (definition_id, definition_version, kind, node_id, shard)
) WITH (fillfactor = 30);

CREATE TABLE tp.waits (
    instance_id text COLLATE "C" NOT NULL,
    ticket text COLLATE "C" NOT NULL,
    address text COLLATE "C" NOT NULL,
    since_ms bigint NOT NULL,
    position bigint NOT NULL,
    PRIMARY KEY (instance_id, ticket, address)
);
CREATE INDEX waits_by_address ON tp.waits (address, since_ms, position);
CREATE INDEX waits_of_people ON tp.waits (since_ms, position, instance_id, ticket)
    WHERE address NOT BETWEEN 'message' AND 'user';

CREATE TABLE tp.commands (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    instance_id text COLLATE "C" NOT NULL,
    accepted_ms bigint NOT NULL,
    due_ms bigint NOT NULL,
    moves bigint NOT NULL,
    trigger bytea,
    signal_id text COLLATE "C",
    ticket text COLLATE "C"
);
CREATE INDEX commands_by_instance ON tp.commands (instance_id);
CREATE INDEX commands_by_due ON tp.commands (due_ms, seq);
CREATE INDEX commands_by_signal ON tp.commands (signal_id) WHERE signal_id IS NOT NULL;
CREATE TABLE tp.signals (id text COLLATE "C" PRIMARY KEY, payload bytea NOT NULL);

CREATE TABLE tp.posts (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    accepted_ms bigint NOT NULL,
    due_ms bigint NOT NULL,
    document bytea NOT NULL,
    source bigint
);
CREATE INDEX posts_by_source ON tp.posts (source, seq) WHERE source IS NOT NULL;
CREATE INDEX posts_by_due ON tp.posts (due_ms, seq);
CREATE INDEX posts_by_age ON tp.posts (accepted_ms);

CREATE TABLE tp.messages (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    address text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    accepted_ms bigint NOT NULL,
    expires_ms bigint NOT NULL,
    moves bigint NOT NULL,
    key bytea NOT NULL,
    payload bytea NOT NULL
);
CREATE INDEX messages_by_address ON tp.messages (address, seq, expires_ms);
CREATE INDEX messages_by_expiry ON tp.messages (expires_ms, seq);
CREATE TABLE tp.message_ids (id text COLLATE "C" PRIMARY KEY, accepted_ms bigint NOT NULL);

CREATE TABLE tp.starts (
    definition_id text COLLATE "C" NOT NULL,
    node_id text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    due_ms bigint,
    slot bytea,
    PRIMARY KEY (definition_id, node_id)
);
CREATE INDEX starts_by_name ON tp.starts (name);
CREATE INDEX starts_by_due ON tp.starts (due_ms) WHERE due_ms IS NOT NULL;
CREATE TABLE tp.start_keys (key text COLLATE "C" PRIMARY KEY);

CREATE TABLE tp.receivers (
    name text COLLATE "C" NOT NULL,
    type text COLLATE "C" NOT NULL,
    kind text COLLATE "C" NOT NULL,
    seen_ms bigint NOT NULL,
    PRIMARY KEY (name, type)
);
CREATE TABLE tp.outbox (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    receiver text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    type text COLLATE "C" NOT NULL,
    instance_id text COLLATE "C" NOT NULL,
    at_ms bigint NOT NULL,
    due_ms bigint,
    claim text COLLATE "C",
    attempts bigint NOT NULL DEFAULT 0,
    lost bigint NOT NULL DEFAULT 0,
    error text,
    data bytea NOT NULL
);
CREATE INDEX outbox_by_due ON tp.outbox (receiver, due_ms, seq);
CREATE INDEX outbox_by_attempts ON tp.outbox (receiver, attempts, due_ms DESC) WHERE due_ms IS NOT NULL;
CREATE INDEX outbox_failed ON tp.outbox (seq) WHERE error IS NOT NULL;

CREATE TABLE tp.secrets (name text COLLATE "C" PRIMARY KEY, secret text NOT NULL);

-- One row a connection, written in each of its transactions, to tell whether a commit with no reply happened.
CREATE TABLE tp.commits (writer text PRIMARY KEY, number bigint NOT NULL, written timestamptz NOT NULL);

-- Room on each page lets an update stay there and leave the indexes alone.
ALTER TABLE tp.instances SET (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.05);
ALTER TABLE tp.leases SET (fillfactor = 30);
ALTER TABLE tp.commits SET (fillfactor = 30);

-- Queues: nearly every row dies young, so vacuum by count, at full speed, and without the lock that truncation takes.
ALTER TABLE tp.jobs SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
ALTER TABLE tp.timers SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
ALTER TABLE tp.waits SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
ALTER TABLE tp.commands SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
ALTER TABLE tp.posts SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
ALTER TABLE tp.outbox SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
