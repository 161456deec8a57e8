-- The version has a table of its own because the application may share this file, and its user_version.
CREATE TABLE tp.schema (version INTEGER NOT NULL);
INSERT INTO tp.schema VALUES (0);

-- Tells whether an application's own connection leads to these tables.
CREATE TABLE tp.identity (id TEXT PRIMARY KEY) WITHOUT ROWID;
INSERT INTO tp.identity VALUES (hex(randomblob(16)));

CREATE TABLE tp.definitions (
    id TEXT NOT NULL,
    version TEXT NOT NULL,
    deployed_ms INTEGER NOT NULL,
    document BLOB NOT NULL,
    PRIMARY KEY (id, version)
);
CREATE TABLE tp.current_definitions (id TEXT PRIMARY KEY, version TEXT NOT NULL) WITHOUT ROWID;

-- A small state is in snapshot. A large one is in patches, and snapshot is NULL.
CREATE TABLE tp.instances (
    id TEXT PRIMARY KEY,
    version INTEGER NOT NULL,
    state TEXT NOT NULL,
    definition_id TEXT NOT NULL,
    definition_version TEXT NOT NULL,
    parent_id TEXT,
    root_id TEXT,
    created_ms INTEGER NOT NULL,
    updated_ms INTEGER NOT NULL,
    erased INTEGER NOT NULL DEFAULT 0,
    origin BLOB NOT NULL,
    snapshot BLOB
);
CREATE INDEX tp.instances_by_age ON tp.instances (created_ms, id);
CREATE INDEX tp.instances_by_state ON tp.instances (state, definition_id, created_ms, id);
CREATE INDEX tp.instances_by_parent ON tp.instances (parent_id, created_ms, id) WHERE parent_id IS NOT NULL;

CREATE TABLE tp.patches (
    instance_id TEXT NOT NULL,
    version INTEGER NOT NULL,
    patch BLOB NOT NULL,
    PRIMARY KEY (instance_id, version)
);

-- One row a step. entries is structure, and users' values are in data alone.
-- It has a rowid, so that a batch appends to a few pages where it would otherwise touch one for each instance.
CREATE TABLE tp.history (
    instance_id TEXT NOT NULL,
    version INTEGER NOT NULL,
    aside INTEGER NOT NULL,
    at_ms INTEGER NOT NULL,
    entries BLOB NOT NULL,
    data BLOB,
    PRIMARY KEY (instance_id, version, aside)
);

-- A worker renews one lease for all its jobs.
CREATE TABLE tp.leases (id TEXT PRIMARY KEY, expires_ms INTEGER NOT NULL, task_types BLOB NOT NULL) WITHOUT ROWID;

-- fence rises whenever a job changes hands. born_ms is when its instance was created.
CREATE TABLE tp.jobs (
    instance_id TEXT NOT NULL,
    ticket TEXT NOT NULL,
    task_type TEXT NOT NULL,
    node_id TEXT NOT NULL,
    born_ms INTEGER NOT NULL,
    created_ms INTEGER NOT NULL,
    lease TEXT,
    fence INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    lost INTEGER NOT NULL DEFAULT 0,
    retry_ms INTEGER,
    PRIMARY KEY (instance_id, ticket)
) WITHOUT ROWID;
CREATE INDEX tp.jobs_ready ON tp.jobs (task_type, born_ms) WHERE lease IS NULL AND retry_ms IS NULL AND lost < 2;
CREATE INDEX tp.jobs_suspect ON tp.jobs (task_type, born_ms) WHERE lease IS NULL AND retry_ms IS NULL AND lost >= 2;
-- Not those that were written already leased, which are most. A takeover is rare, and reads the table.
CREATE INDEX tp.jobs_claimed ON tp.jobs (task_type) WHERE lease IS NOT NULL AND fence > 0;
CREATE INDEX tp.jobs_delayed ON tp.jobs (retry_ms) WHERE retry_ms IS NOT NULL;

-- An instance's earliest timer. The others are with their tokens.
CREATE TABLE tp.timers (
    instance_id TEXT PRIMARY KEY,
    due_ms INTEGER NOT NULL,
    armed_ms INTEGER NOT NULL,
    position INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX tp.timers_by_due ON tp.timers (due_ms, armed_ms, position);

CREATE TABLE tp.incidents (
    instance_id TEXT NOT NULL,
    ticket TEXT NOT NULL,
    definition_id TEXT NOT NULL,
    node_id TEXT NOT NULL,
    code TEXT NOT NULL,
    opened_ms INTEGER NOT NULL,
    PRIMARY KEY (instance_id, ticket)
) WITHOUT ROWID;
CREATE INDEX tp.incidents_by_cause ON tp.incidents (definition_id, node_id, code, opened_ms, instance_id, ticket);

-- Running counts, so that no overview scans instances. kind is token (parked at node_id), or an instance's state.
-- Each count is the sum of its shards, which let PostgreSQL's transactions add to it without waiting for each other.
CREATE TABLE tp.tallies (
    definition_id TEXT NOT NULL,
    definition_version TEXT NOT NULL,
    kind TEXT NOT NULL,
    node_id TEXT NOT NULL,
    shard INTEGER NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (definition_id, definition_version, kind, node_id, shard)
) WITHOUT ROWID;

-- Tokens that the outside looks up by address: messages, signals and people.
CREATE TABLE tp.waits (
    instance_id TEXT NOT NULL,
    ticket TEXT NOT NULL,
    address TEXT NOT NULL,
    since_ms INTEGER NOT NULL,
    position INTEGER NOT NULL,
    PRIMARY KEY (instance_id, ticket, address)
) WITHOUT ROWID;
CREATE INDEX tp.waits_by_address ON tp.waits (address, since_ms, position);
-- The inbox of everybody. The addresses of messages and signals sort between these two words, and pay nothing.
CREATE INDEX tp.waits_of_people ON tp.waits (since_ms, position, instance_id, ticket)
    WHERE address NOT BETWEEN 'message' AND 'user';

-- Triggers that wait for their instance. due_ms is when any process may take one up.
-- A signal's command has a ticket and the signal's id in place of a trigger.
CREATE TABLE tp.commands (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    instance_id TEXT NOT NULL,
    accepted_ms INTEGER NOT NULL,
    due_ms INTEGER NOT NULL,
    moves INTEGER NOT NULL,
    trigger BLOB,
    signal_id TEXT,
    ticket TEXT
);
CREATE INDEX tp.commands_by_instance ON tp.commands (instance_id);
CREATE INDEX tp.commands_by_due ON tp.commands (due_ms, seq);
CREATE INDEX tp.commands_by_signal ON tp.commands (signal_id) WHERE signal_id IS NOT NULL;
CREATE TABLE tp.signals (id TEXT PRIMARY KEY, payload BLOB NOT NULL);

-- What was sent inside some other transaction, and has yet to be routed.
-- Posts with one source come from an application's own transaction, and are routed in order.
CREATE TABLE tp.posts (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    accepted_ms INTEGER NOT NULL,
    due_ms INTEGER NOT NULL,
    document BLOB NOT NULL,
    source INTEGER
);
CREATE INDEX tp.posts_by_source ON tp.posts (source, seq) WHERE source IS NOT NULL;
CREATE INDEX tp.posts_by_due ON tp.posts (due_ms, seq);
CREATE INDEX tp.posts_by_age ON tp.posts (accepted_ms);

-- Messages that found no wait. Expired ones stay, for the operator.
CREATE TABLE tp.messages (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    address TEXT NOT NULL,
    name TEXT NOT NULL,
    accepted_ms INTEGER NOT NULL,
    expires_ms INTEGER NOT NULL,
    moves INTEGER NOT NULL,
    key BLOB NOT NULL,
    payload BLOB NOT NULL
);
CREATE INDEX tp.messages_by_address ON tp.messages (address, seq, expires_ms);
CREATE INDEX tp.messages_by_expiry ON tp.messages (expires_ms, seq);
CREATE TABLE tp.message_ids (id TEXT PRIMARY KEY, accepted_ms INTEGER NOT NULL) WITHOUT ROWID;

-- The MESSAGE, SIGNAL and TIMER starts of the current versions.
CREATE TABLE tp.starts (
    definition_id TEXT NOT NULL,
    node_id TEXT NOT NULL,
    name TEXT NOT NULL,
    due_ms INTEGER,
    slot BLOB,
    PRIMARY KEY (definition_id, node_id)
) WITHOUT ROWID;
CREATE INDEX tp.starts_by_name ON tp.starts (name);
CREATE INDEX tp.starts_by_due ON tp.starts (due_ms) WHERE due_ms IS NOT NULL;
-- One row for each live instance that a message with a key started.
CREATE TABLE tp.start_keys (key TEXT PRIMARY KEY) WITHOUT ROWID;

-- Who wants which type of event. The type * is all. URLs are not stored: they may hold credentials.
CREATE TABLE tp.receivers (
    name TEXT NOT NULL,
    type TEXT NOT NULL,
    kind TEXT NOT NULL,
    seen_ms INTEGER NOT NULL,
    PRIMARY KEY (name, type)
) WITHOUT ROWID;
-- Events not yet delivered. A claim moves due_ms to when it runs out. due_ms is NULL once the event is given up.
-- lost counts the claims that ran out.
CREATE TABLE tp.outbox (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    receiver TEXT NOT NULL,
    id TEXT NOT NULL,
    type TEXT NOT NULL,
    instance_id TEXT NOT NULL,
    at_ms INTEGER NOT NULL,
    due_ms INTEGER,
    claim TEXT,
    attempts INTEGER NOT NULL DEFAULT 0,
    lost INTEGER NOT NULL DEFAULT 0,
    error TEXT,
    data BLOB NOT NULL
);
CREATE INDEX tp.outbox_by_due ON tp.outbox (receiver, due_ms, seq);
CREATE INDEX tp.outbox_by_attempts ON tp.outbox (receiver, attempts, due_ms DESC) WHERE due_ms IS NOT NULL;
CREATE INDEX tp.outbox_failed ON tp.outbox (seq) WHERE error IS NOT NULL;

-- Generated once for each database, where none is configured.
CREATE TABLE tp.secrets (name TEXT PRIMARY KEY, secret TEXT NOT NULL) WITHOUT ROWID
