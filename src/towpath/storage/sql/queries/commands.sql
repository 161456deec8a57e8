-- name: insert_commands
INSERT INTO tp.commands (instance_id, accepted_ms, due_ms, moves, trigger)
SELECT * FROM ROWS(instance_id text, accepted_ms bigint, due_ms bigint, moves bigint, trigger bytea) r;

-- name: load_commands
-- A large trigger is omitted, so that the caller can limit the bytes that it reads.
SELECT c.seq, c.instance_id, c.accepted_ms, c.moves, CASE WHEN length(c.trigger) <= 1000 THEN c.trigger END,
    c.signal_id, c.ticket, coalesce(length(c.trigger), 0)
FROM ROWS(id text) r CROSS JOIN tp.commands c WHERE c.instance_id = r.id;

-- name: load_command_triggers
SELECT c.seq, c.trigger FROM ROWS(seq bigint) r CROSS JOIN tp.commands c WHERE c.seq = r.seq;

-- name: load_signal_payloads
SELECT s.id, s.payload FROM ROWS(id text) r CROSS JOIN tp.signals s WHERE s.id = r.id;

-- name: check_commands_exist
SELECT c.seq, 1 FROM ROWS(seq bigint) r CROSS JOIN tp.commands c WHERE c.seq = r.seq;

-- name: delete_commands
DELETE FROM tp.commands WHERE seq IN (SELECT seq FROM ROWS(seq bigint) r);

-- name: claim_commands
UPDATE tp.commands SET due_ms = :claimed_until_ms
WHERE seq IN (SELECT seq FROM tp.commands WHERE due_ms <= :now_ms ORDER BY due_ms, seq LIMIT :limit SKIP_LOCKED)
RETURNING seq, instance_id;

-- name: list_starts_of_definition
SELECT node_id, name FROM tp.starts WHERE definition_id = :id;

-- name: delete_starts
DELETE FROM tp.starts WHERE (definition_id, node_id) IN (SELECT * FROM ROWS(definition_id text, node_id text) r);

-- name: insert_starts
INSERT INTO tp.starts (definition_id, node_id, name, due_ms, slot)
SELECT * FROM ROWS(definition_id text, node_id text, name text, due_ms bigint, slot bytea) r;

-- name: list_starts_by_name
SELECT s.name, s.definition_id, c.version, s.node_id
FROM ROWS(name text) r CROSS JOIN tp.starts s JOIN tp.current_definitions c ON c.id = s.definition_id
WHERE s.name = r.name ORDER BY s.definition_id, s.node_id;

-- name: list_due_starts
SELECT s.definition_id, c.version, s.node_id, s.slot
FROM tp.starts s JOIN tp.current_definitions c ON c.id = s.definition_id
WHERE s.due_ms <= :now_ms ORDER BY s.due_ms, s.definition_id, s.node_id LIMIT :limit;

-- name: reschedule_start
UPDATE tp.starts SET due_ms = :due_ms, slot = :slot
WHERE definition_id = :id AND node_id = :node_id AND slot = :old_slot RETURNING 1;
