-- Release 0.1.0 checks the schema version only when it opens a database, and it would misread what later releases
-- store. These triggers abort each of its transactions that could corrupt data. It can still release its jobs,
-- acknowledge a delivered event and insert a pending message, none of which has changed its meaning.

-- Every step and local job claim writes one of these two tables. The rows themselves show which release wrote them.
ALTER TABLE tp.history ADD COLUMN is_fenced INTEGER;
CREATE TRIGGER towpath_fence_steps AFTER INSERT ON tp.history WHEN NEW.is_fenced IS NULL
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;
CREATE TRIGGER towpath_fence_leases BEFORE INSERT ON tp.leases
WHEN length(NEW.id) = 16 AND CAST(substr(NEW.task_types, 1, 1) AS TEXT) = '['
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;

-- The driver sets has_write_permit around each statement that fires one of the triggers below.
-- The value 1 is never committed.
ALTER TABLE tp.schema ADD COLUMN has_write_permit INTEGER NOT NULL DEFAULT 0;
CREATE TRIGGER towpath_fence_deploys BEFORE INSERT ON tp.definitions
WHEN (SELECT version > 1 AND NOT has_write_permit FROM tp.schema)
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;
CREATE TRIGGER towpath_fence_commands BEFORE INSERT ON tp.commands
WHEN (SELECT version > 1 AND NOT has_write_permit FROM tp.schema)
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;
CREATE TRIGGER towpath_fence_routing BEFORE DELETE ON tp.posts
WHEN (SELECT version > 1 AND NOT has_write_permit FROM tp.schema)
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;
CREATE TRIGGER towpath_fence_buffering BEFORE INSERT ON tp.messages
WHEN (SELECT version > 1 AND NOT has_write_permit FROM tp.schema)
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;
CREATE TRIGGER towpath_fence_message_pruning BEFORE DELETE ON tp.messages
WHEN OLD.expires_ms / 1000 <= CAST(strftime('%s') AS INTEGER)
    AND (SELECT version > 1 AND NOT has_write_permit FROM tp.schema)
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;
CREATE TRIGGER towpath_fence_child_pruning BEFORE DELETE ON tp.instances
WHEN OLD.root_id IS NOT NULL AND (SELECT version > 1 AND NOT has_write_permit FROM tp.schema)
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;
CREATE TRIGGER towpath_fence_pruning_and_erasure BEFORE UPDATE OF origin ON tp.instances
WHEN (SELECT version > 1 AND NOT has_write_permit FROM tp.schema)
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;
CREATE TRIGGER towpath_fence_remote_claims BEFORE UPDATE OF retry_ms ON tp.jobs
WHEN NEW.lease = 'remote' AND OLD.lease IS NULL AND (SELECT version > 1 AND NOT has_write_permit FROM tp.schema)
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;
CREATE TRIGGER towpath_fence_event_claims BEFORE UPDATE OF claim ON tp.outbox
WHEN NEW.claim IS NOT NULL AND (SELECT version > 1 AND NOT has_write_permit FROM tp.schema)
BEGIN SELECT RAISE(ABORT, 'the schema has been migrated to version 2: upgrade Towpath in this process'); END;

-- The live processes, with the versions that they have pinned and the capabilities that they offer to others.
CREATE TABLE tp.processes (id TEXT PRIMARY KEY, expires_ms INTEGER NOT NULL, capabilities BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE tp.pins (
    process_id TEXT NOT NULL,
    definition_id TEXT NOT NULL,
    version TEXT NOT NULL,
    PRIMARY KEY (process_id, definition_id)
) WITHOUT ROWID;

-- An explicitly activated version stays current despite pins. In 0.1.0, only activation made an older one current.
ALTER TABLE tp.current_definitions ADD COLUMN is_explicit INTEGER NOT NULL DEFAULT 0;
UPDATE tp.current_definitions AS c SET is_explicit = 1 WHERE EXISTS (
    SELECT 1 FROM tp.definitions d JOIN tp.definitions newer ON newer.id = d.id AND newer.deployed_ms > d.deployed_ms
    WHERE d.id = c.id AND d.version = c.version);

-- The last occurrences of TIMER starts that the current version lacks, so that a rollback does not fire them again.
CREATE TABLE tp.inactive_starts (
    definition_id TEXT NOT NULL,
    node_id TEXT NOT NULL,
    name TEXT NOT NULL,
    slot BLOB,
    PRIMARY KEY (definition_id, node_id, name)
) WITHOUT ROWID;

-- A requirement set lists the effects, node types and evaluator of a definition that some process could not run.
CREATE TABLE tp.requirement_sets (id TEXT PRIMARY KEY, capabilities BLOB NOT NULL) WITHOUT ROWID;
ALTER TABLE tp.definitions ADD COLUMN has_custom_evaluator INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tp.jobs ADD COLUMN requirement_set_id TEXT;
CREATE INDEX tp.jobs_by_requirement_set ON tp.jobs (requirement_set_id, task_type) WHERE requirement_set_id IS NOT NULL;

-- Work that waits for a process that satisfies a requirement set: a pending message or, if post_seq is 0, the
-- instance's timers and commands.
CREATE TABLE tp.deferrals (
    instance_id TEXT NOT NULL,
    post_seq INTEGER NOT NULL,
    requirement_set_id TEXT NOT NULL,
    deferred_ms INTEGER NOT NULL,
    PRIMARY KEY (instance_id, post_seq)
) WITHOUT ROWID;
CREATE INDEX tp.deferrals_by_requirement_set ON tp.deferrals (requirement_set_id, deferred_ms, post_seq);

-- Calls that are forwarded to such a process while their caller waits. The caller deletes the row.
CREATE TABLE tp.forwarded_calls (
    id TEXT PRIMARY KEY,
    requirement_set_id TEXT NOT NULL,
    accepted_ms INTEGER NOT NULL,
    due_ms INTEGER NOT NULL,
    request BLOB NOT NULL,
    response BLOB
);

-- A receiver that answered 410 or Retry-After gets no request before until_ms.
CREATE TABLE tp.receiver_suspensions (receiver TEXT PRIMARY KEY, until_ms INTEGER NOT NULL) WITHOUT ROWID;

-- Existing receivers keep the secret that they already verify with.
INSERT INTO tp.secrets (name, secret) SELECT 'outbox owner', name FROM tp.receivers WHERE kind = 'http' ORDER BY name LIMIT 1;
INSERT INTO tp.secrets (name, secret) SELECT DISTINCT 'receiver ' || r.name, s.secret
FROM tp.receivers r CROSS JOIN tp.secrets s WHERE r.kind = 'http' AND s.name = 'outbox';

-- The console's browser sessions. The key is a keyed hash of the cookie.
CREATE TABLE tp.login_sessions (key TEXT PRIMARY KEY, expires_ms INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX tp.login_sessions_by_expiry ON tp.login_sessions (expires_ms);

-- Release 0.1.0 left deleted values in the file's free space, so the first erasure must VACUUM. A new file has version 0.
ALTER TABLE tp.schema ADD COLUMN has_old_free_space INTEGER NOT NULL DEFAULT 0;
UPDATE tp.schema SET has_old_free_space = 1 WHERE version = 1;

-- uid identifies a message from its first delivery on. A retained message outlives expires_ms for the instance trees
-- that started earlier. A message with receipts is buffered only for other receivers, and is not listed.
ALTER TABLE tp.messages ADD COLUMN uid INTEGER;
ALTER TABLE tp.messages ADD COLUMN message_id TEXT;
ALTER TABLE tp.messages ADD COLUMN retained INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tp.messages ADD COLUMN receipt_count INTEGER NOT NULL DEFAULT 0;
DROP INDEX tp.messages_by_address;
DROP INDEX tp.messages_by_expiry;
-- Release 0.1.0 stored the default ttl as one day.
UPDATE tp.messages SET uid = seq,
    retained = CASE WHEN expires_ms - accepted_ms = 86400000 AND key <> CAST('null' AS BLOB) THEN 1 ELSE 0 END;
CREATE INDEX tp.messages_by_address ON tp.messages (address, seq, expires_ms, retained, uid);
CREATE INDEX tp.messages_by_expiry ON tp.messages (expires_ms, seq) WHERE receipt_count = 0;
CREATE UNIQUE INDEX tp.messages_by_uid ON tp.messages (uid);
CREATE INDEX tp.messages_by_message_id ON tp.messages (message_id) WHERE message_id IS NOT NULL;

-- The receivers that have received a message that is still pending or buffered.
CREATE TABLE tp.message_receipts (
    uid INTEGER NOT NULL,
    definition_id TEXT NOT NULL,
    per_process INTEGER NOT NULL,
    instance_id TEXT NOT NULL,
    PRIMARY KEY (uid, definition_id)
) WITHOUT ROWID;
CREATE INDEX tp.message_receipts_by_instance ON tp.message_receipts (instance_id);
-- The camunda8 processes that use a message name in any version. kind is catch or start.
CREATE TABLE tp.message_processes (
    name TEXT NOT NULL,
    kind TEXT NOT NULL,
    definition_id TEXT NOT NULL,
    PRIMARY KEY (name, kind, definition_id)
) WITHOUT ROWID;

-- Buffered messages that start an instance once the holder of start_key has ended.
CREATE TABLE tp.buffered_starts (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    start_key TEXT NOT NULL,
    uid INTEGER NOT NULL,
    definition_id TEXT NOT NULL,
    per_process INTEGER NOT NULL
);
CREATE INDEX tp.buffered_starts_by_key ON tp.buffered_starts (start_key, seq);
CREATE INDEX tp.buffered_starts_by_uid ON tp.buffered_starts (uid);
INSERT INTO tp.buffered_starts (start_key, uid, definition_id, per_process)
SELECT k.key, m.uid, substr(k.key, 42), 0
FROM tp.start_keys k JOIN tp.messages m ON m.address = substr(k.key, 1, 40) ORDER BY m.seq;

-- An empty digest matches every message.
ALTER TABLE tp.message_ids ADD COLUMN digest TEXT NOT NULL DEFAULT '';
-- Erasing an instance truncates the digests of the messages that it received.
CREATE TABLE tp.message_id_recipients (
    instance_id TEXT NOT NULL,
    message_id TEXT NOT NULL,
    PRIMARY KEY (instance_id, message_id)
) WITHOUT ROWID;
CREATE INDEX tp.message_id_recipients_by_message ON tp.message_id_recipients (message_id);

-- A pending message has a uid once its sender has begun to route it. Only an external transaction sets message_id.
ALTER TABLE tp.posts ADD COLUMN uid INTEGER;
ALTER TABLE tp.posts ADD COLUMN message_id TEXT;
ALTER TABLE tp.posts ADD COLUMN message_digest TEXT;
CREATE INDEX tp.posts_by_uid ON tp.posts (uid) WHERE uid IS NOT NULL;
CREATE INDEX tp.posts_by_message_id ON tp.posts (message_id) WHERE message_id IS NOT NULL;

-- The running threads of task types with a concurrency limit. A thread can outlive its job's row and lease.
CREATE TABLE tp.thread_slots (
    instance_id TEXT NOT NULL,
    ticket TEXT NOT NULL,
    fence INTEGER NOT NULL,
    task_type TEXT NOT NULL,
    lease TEXT NOT NULL,
    PRIMARY KEY (instance_id, ticket, fence)
) WITHOUT ROWID;

-- The task types that remote workers have requested recently.
CREATE TABLE tp.remote_task_types (task_type TEXT PRIMARY KEY, expires_ms INTEGER NOT NULL) WITHOUT ROWID;

-- The searchable copy of the labels in each instance's state. created_ms and ended_ms are the instance's.
CREATE TABLE tp.labels (
    instance_id TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    created_ms INTEGER NOT NULL,
    ended_ms INTEGER,
    PRIMARY KEY (instance_id, name)
) WITHOUT ROWID;

-- The indexes of searches. storage/search/backfill.py fills the new tables for the instances of release 0.1.0.
CREATE INDEX tp.labels_by_value ON tp.labels (name, value, created_ms, instance_id);
CREATE INDEX tp.labels_by_end ON tp.labels (name, value, ended_ms, created_ms, instance_id) WHERE ended_ms IS NOT NULL;
DROP INDEX tp.instances_by_age;
DROP INDEX tp.instances_by_state;
-- An index on updated_ms would have to be maintained in every step, and ended_ms is written once.
ALTER TABLE tp.instances ADD COLUMN ended_ms INTEGER;
UPDATE tp.instances SET ended_ms = max(created_ms, updated_ms) WHERE state IN ('SUCCEEDED', 'FAILED', 'CANCELLED');
CREATE INDEX tp.instances_by_end ON tp.instances (ended_ms, created_ms, id) WHERE ended_ms IS NOT NULL;
CREATE INDEX tp.instances_by_state ON tp.instances (state, definition_id, definition_version, created_ms, id, ended_ms);
CREATE INDEX tp.instances_by_id ON tp.instances (id, created_ms);
-- It omits the jobs that were written already leased, which are most, and of which few exist at a time.
CREATE INDEX tp.jobs_by_node ON tp.jobs (node_id, born_ms, instance_id) WHERE lease IS NULL OR fence > 0;

-- Only an instance that has a requester has a row.
CREATE TABLE tp.requesters (instance_id TEXT PRIMARY KEY, requester TEXT NOT NULL, created_ms INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX tp.requesters_by_name ON tp.requesters (requester, created_ms, instance_id);

-- The nodes at which an instance has a token that is not a job. An empty node_id means that it has an incident.
CREATE TABLE tp.waiting_nodes (
    node_id TEXT NOT NULL,
    created_ms INTEGER NOT NULL,
    instance_id TEXT NOT NULL,
    PRIMARY KEY (node_id, created_ms, instance_id)
) WITHOUT ROWID;
