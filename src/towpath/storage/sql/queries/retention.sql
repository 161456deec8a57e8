-- A pruned root instance leaves a tombstone with the state PRUNED, so that a start under its ID conflicts without an
-- extra check. Its created_ms is the negated time at which the ID is freed: listings skip it, and an index finds it.

-- name: page_ended_roots
SELECT created_ms, id FROM tp.instances
WHERE state = :state AND definition_id = :definition_id AND definition_version = :version
    AND (created_ms, id) > (:after_ms, :after_id) AND created_ms <= :before_ms AND updated_ms <= :before_ms AND parent_id IS NULL
ORDER BY created_ms, id LIMIT :limit;

-- name: list_tree_roots
SELECT i.id, i.state, i.updated_ms, coalesce(i.root_id, i.id)
FROM ROWS(id text) r CROSS JOIN tp.instances i WHERE i.id = r.id;

-- name: list_tree_children
SELECT i.id, i.state, i.updated_ms, coalesce(i.root_id, i.id)
FROM ROWS(id text) r CROSS JOIN tp.instances i WHERE i.parent_id = r.id;

-- name: list_old_command_triggers
SELECT trigger FROM tp.commands WHERE accepted_ms <= :before_ms AND trigger IS NOT NULL;

-- name: delete_history
DELETE FROM tp.history WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: delete_commands_of_instances
DELETE FROM tp.commands WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: delete_children
DELETE FROM tp.instances WHERE id IN (SELECT id FROM ROWS(id text) r) AND root_id IS NOT NULL RETURNING id;

-- name: tombstone_roots
-- The state is checked again, because another process may have pruned the tree and a new instance may have its ID.
UPDATE tp.instances SET state = 'PRUNED', definition_id = '', definition_version = '', created_ms = :created_ms,
    ended_ms = NULL, origin = :empty, snapshot = :empty
WHERE id IN (SELECT id FROM ROWS(id text) r) AND root_id IS NULL
    AND state IN ('SUCCEEDED', 'FAILED', 'CANCELLED') AND updated_ms <= :before_ms
RETURNING id;

-- name: delete_expired_tombstones
DELETE FROM tp.instances WHERE id IN (
    SELECT id FROM tp.instances WHERE state = 'PRUNED' AND definition_id = '' AND definition_version = ''
        AND created_ms >= :min_created_ms LIMIT :limit SKIP_LOCKED)
RETURNING 1;

-- name: page_message_expiries
SELECT seq, uid, expires_ms, retained, EXISTS (SELECT 1 FROM tp.buffered_starts s WHERE s.uid = m.uid)
FROM tp.messages m WHERE seq > :after ORDER BY seq LIMIT :limit;

-- name: list_live_tree_starts
-- A single statement, because a start moves from `posts` to `commands` to `instances`.
SELECT min(t.created_ms), CAST(NULL AS bytea)
FROM tp.instances i JOIN tp.instances t ON t.id = coalesce(i.root_id, i.id) WHERE i.state IN ('WAITING', 'DRAFT')
UNION ALL SELECT min(accepted_ms), NULL FROM tp.posts
UNION ALL SELECT NULL, trigger FROM tp.commands WHERE trigger IS NOT NULL;

-- name: page_message_id_ages
SELECT id, accepted_ms, EXISTS (SELECT 1 FROM tp.messages m WHERE m.message_id = d.id)
FROM tp.message_ids d WHERE id > :after ORDER BY id LIMIT :limit;

-- name: erase_message_digests
UPDATE tp.message_ids SET digest = substr(digest, 1, :length) WHERE id IN (
    SELECT x.message_id FROM ROWS(id text) r CROSS JOIN tp.message_id_recipients x WHERE x.instance_id = r.id);

-- name: delete_recipients_of_instances
DELETE FROM tp.message_id_recipients WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: delete_recipients_of_message_ids
DELETE FROM tp.message_id_recipients WHERE message_id IN (SELECT id FROM ROWS(id text) r);

-- name: list_erasable_messages
-- The messages that the instances received, unless one can still start or reach an instance of another definition.
SELECT x.uid FROM ROWS(id text) r CROSS JOIN tp.message_receipts x CROSS JOIN tp.messages m
WHERE x.instance_id = r.id AND m.uid = x.uid AND NOT EXISTS (SELECT 1 FROM tp.buffered_starts s WHERE s.uid = x.uid)
  AND NOT EXISTS (SELECT 1 FROM tp.message_processes p
    WHERE p.name = m.name AND p.kind = 'catch'
      AND NOT EXISTS (SELECT 1 FROM tp.message_receipts y WHERE y.uid = m.uid AND y.definition_id = p.definition_id)
      AND EXISTS (SELECT 1 FROM tp.instances i JOIN tp.instances t ON t.id = coalesce(i.root_id, i.id)
        WHERE i.state IN ('WAITING', 'DRAFT') AND i.definition_id = p.definition_id
          AND (m.expires_ms > :now_ms OR (m.retained = 1 AND m.expires_ms > t.created_ms))));

-- name: delete_message_ids
DELETE FROM tp.message_ids WHERE id IN (SELECT id FROM ROWS(id text) r);

-- name: erase_instances
-- The new version makes a concurrent change of labels conflict, which would otherwise write the old state back.
UPDATE tp.instances AS i SET erased = 1, version = i.version + 1, origin = r.origin, snapshot = r.snapshot
FROM ROWS(id text, origin bytea, snapshot bytea) r WHERE i.id = r.id AND i.state <> 'PRUNED';

-- name: erase_history
UPDATE tp.history SET data = NULL WHERE instance_id IN (SELECT id FROM ROWS(id text) r) AND data IS NOT NULL;

-- name: list_instance_events
SELECT seq, data FROM tp.outbox WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: erase_events
UPDATE tp.outbox AS o SET data = r.data, error = CASE WHEN o.error IS NOT NULL THEN 'erased' END
FROM ROWS(seq bigint, data bytea) r WHERE o.seq = r.seq;

-- name: delete_messages_by_key
DELETE FROM tp.messages WHERE address IN (SELECT address FROM ROWS(address text) r);
