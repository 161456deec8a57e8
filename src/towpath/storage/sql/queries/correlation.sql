-- Matching messages with subscriptions and START nodes. Two receivers overlap if they have the same definition_id, or if
-- neither is per_process. The checks of a commit run in the order of their names, which puts each after the lock it needs.

-- name: list_oldest_subscriptions
-- Only a subscription that has instance IDs instead of a correlation key has several rows.
SELECT w.address, w.instance_id, w.ticket, (SELECT definition_id FROM tp.instances WHERE id = w.instance_id),
    CASE WHEN EXISTS (SELECT 1 FROM tp.waits a
            WHERE a.instance_id = w.instance_id AND a.ticket = w.ticket AND a.address <> w.address)
        THEN EXISTS (SELECT 1 FROM tp.waits b WHERE b.address = w.address AND b.instance_id <> w.instance_id)
    END
FROM ROWS(uid bigint, started_before_ms bigint, address text) r CROSS JOIN tp.waits w
WHERE (w.address, w.since_ms, w.position) = (
    SELECT o.address, o.since_ms, o.position FROM tp.waits o
    WHERE o.address = r.address
      AND (r.started_before_ms IS NULL OR r.started_before_ms > (
        SELECT t.created_ms FROM tp.instances i JOIN tp.instances t ON t.id = coalesce(i.root_id, i.id)
        WHERE i.id = o.instance_id))
      AND NOT EXISTS (SELECT 1 FROM tp.message_receipts x
        WHERE x.uid = r.uid AND x.definition_id = (SELECT definition_id FROM tp.instances WHERE id = o.instance_id))
    ORDER BY o.since_ms, o.position LIMIT 1);

-- name: check_subscriptions
-- The condition is that of list_oldest_subscriptions.
SELECT address, 1 FROM ROWS(uid bigint, started_before_ms bigint, address text) r WHERE (
    SELECT 1 FROM tp.waits o
    WHERE o.address = r.address
      AND (r.started_before_ms IS NULL OR r.started_before_ms > (
        SELECT t.created_ms FROM tp.instances i JOIN tp.instances t ON t.id = coalesce(i.root_id, i.id)
        WHERE i.id = o.instance_id))
      AND NOT EXISTS (SELECT 1 FROM tp.message_receipts x
        WHERE x.uid = r.uid AND x.definition_id = (SELECT definition_id FROM tp.instances WHERE id = o.instance_id))
    LIMIT 1) = 1;

-- name: list_instance_start_times
SELECT i.id, i.created_ms FROM ROWS(id text) r CROSS JOIN tp.instances i WHERE i.id = r.id;

-- name: insert_messages
INSERT INTO tp.messages
    (uid, address, name, message_id, key, payload, accepted_ms, expires_ms, retained, moves, receipt_count)
SELECT * FROM ROWS(uid bigint, address text, name text, message_id text, key bytea, payload bytea, accepted_ms bigint,
    expires_ms bigint, retained bigint, moves bigint, receipt_count bigint) r;

-- name: list_keys_with_messages
SELECT address,
    EXISTS (SELECT 1 FROM tp.messages m WHERE m.address = r.address AND m.expires_ms <= :now_ms AND m.retained = 1)
FROM ROWS(address text) r
WHERE EXISTS (SELECT 1 FROM tp.messages m WHERE m.address = r.address AND (m.expires_ms > :now_ms OR m.retained = 1));

-- name: list_receivable_messages
SELECT seq, uid, receipt_count, message_id, payload, moves FROM tp.messages m
WHERE address = :address AND seq > :after AND (expires_ms > :now_ms OR (retained = 1 AND expires_ms > :started_ms))
  AND NOT EXISTS (SELECT 1 FROM tp.message_receipts x
    WHERE x.uid = m.uid AND (x.definition_id = :definition_id OR x.per_process + :per_process = 0))
ORDER BY seq LIMIT :limit;

-- name: check_messages
-- The condition is that of list_receivable_messages.
SELECT label, (
    SELECT nullif(count(*), 0) FROM tp.messages m
    WHERE m.address = r.address AND (m.expires_ms > r.now_ms OR (m.retained = 1 AND m.expires_ms > r.started_ms))
      AND NOT EXISTS (SELECT 1 FROM tp.message_receipts x
        WHERE x.uid = m.uid AND (x.definition_id = r.definition_id OR x.per_process + r.per_process = 0)))
FROM (SELECT DISTINCT *
    FROM ROWS(now_ms bigint, started_ms bigint, definition_id text, per_process bigint, address text, label text) k) r;

-- name: check_messages_unconsumed
SELECT m.seq, m.receipt_count FROM ROWS(seq bigint) r CROSS JOIN tp.messages m WHERE m.seq = r.seq;

-- name: delete_consumed_messages
DELETE FROM tp.messages AS m WHERE seq IN (SELECT seq FROM ROWS(seq bigint) r)
  AND NOT EXISTS (SELECT 1 FROM tp.buffered_starts s WHERE s.uid = m.uid)
  AND NOT EXISTS (SELECT 1 FROM tp.message_processes p WHERE p.name = m.name);

-- name: delete_messages
DELETE FROM tp.messages WHERE uid IN (SELECT uid FROM ROWS(uid bigint) r);

-- name: list_message_receipts
SELECT x.uid, x.definition_id, x.per_process, x.instance_id
FROM ROWS(uid bigint) r CROSS JOIN tp.message_receipts x WHERE x.uid = r.uid ORDER BY x.per_process, x.definition_id;

-- name: check_receipt_counts
SELECT uid, (SELECT count(*) FROM tp.message_receipts x WHERE x.uid = r.uid) FROM ROWS(uid bigint) r;

-- name: insert_message_receipts
INSERT INTO tp.message_receipts (uid, definition_id, per_process, instance_id)
SELECT * FROM ROWS(uid bigint, definition_id text, per_process bigint, instance_id text) r;

-- name: count_message_receipts
UPDATE tp.messages SET receipt_count = receipt_count + 1 WHERE seq IN (SELECT seq FROM ROWS(seq bigint) r);

-- name: delete_unused_message_receipts
DELETE FROM tp.message_receipts AS x WHERE uid IN (SELECT uid FROM ROWS(uid bigint) r)
  AND NOT EXISTS (SELECT 1 FROM tp.messages m WHERE m.uid = x.uid);

-- name: insert_partly_routed_messages
INSERT INTO tp.posts (uid, accepted_ms, due_ms, document, message_id, message_digest)
SELECT * FROM ROWS(uid bigint, accepted_ms bigint, due_ms bigint, document bytea, message_id text, message_digest text) r;

-- name: list_pending_messages_by_id
SELECT seq, accepted_ms, document FROM tp.posts WHERE message_id = :message_id ORDER BY seq;

-- name: list_partly_routed_messages
SELECT p.uid, p.seq FROM ROWS(uid bigint) r CROSS JOIN tp.posts p WHERE p.uid = r.uid;

-- name: list_message_processes
SELECT p.name, p.kind, p.definition_id FROM ROWS(name text) r CROSS JOIN tp.message_processes p WHERE p.name = r.name;

-- name: count_subscribing_processes
SELECT name, (SELECT count(*) FROM tp.message_processes p WHERE p.name = r.name AND p.kind = 'catch')
FROM (SELECT DISTINCT name FROM ROWS(name text) k) r;

-- name: insert_message_processes
INSERT INTO tp.message_processes (name, kind, definition_id)
SELECT * FROM ROWS(name text, kind text, definition_id text) r WHERE true ON CONFLICT DO NOTHING;

-- name: check_message_ids
SELECT m.id, m.digest FROM ROWS(id text) r CROSS JOIN tp.message_ids m WHERE m.id = r.id;

-- name: list_queued_message_ids
SELECT p.message_id, p.message_digest FROM ROWS(id text) r CROSS JOIN tp.posts p WHERE p.message_id = r.id
ORDER BY p.seq DESC;

-- name: insert_message_ids
INSERT INTO tp.message_ids (id, digest, accepted_ms) SELECT * FROM ROWS(id text, digest text, accepted_ms bigint) r;

-- name: insert_message_id_recipients
INSERT INTO tp.message_id_recipients (instance_id, message_id)
SELECT * FROM ROWS(instance_id text, message_id text) r WHERE true ON CONFLICT DO NOTHING;

-- name: list_held_start_keys
SELECT k.key FROM ROWS(key text) r CROSS JOIN tp.start_keys k WHERE k.key = r.key;

-- name: check_start_keys
SELECT k.key, 1 FROM ROWS(key text) r CROSS JOIN tp.start_keys k WHERE k.key = r.key;

-- name: insert_start_keys
INSERT INTO tp.start_keys (key) SELECT * FROM ROWS(key text) r;

-- name: insert_start_key_releases
-- For the keys that delete_start_keys has not deleted, because their queue is not empty.
INSERT INTO tp.posts (accepted_ms, due_ms, document)
SELECT now_ms, now_ms, document FROM ROWS(key text, now_ms bigint, document bytea) r
WHERE EXISTS (SELECT 1 FROM tp.start_keys k WHERE k.key = r.key);

-- name: delete_start_keys
DELETE FROM tp.start_keys AS k WHERE key IN (SELECT key FROM ROWS(key text) r)
  AND NOT EXISTS (SELECT 1 FROM tp.buffered_starts s WHERE s.start_key = k.key);

-- name: insert_buffered_starts
INSERT INTO tp.buffered_starts (start_key, uid, definition_id, per_process)
SELECT * FROM ROWS(start_key text, uid bigint, definition_id text, per_process bigint) r;

-- name: find_next_buffered_start
SELECT s.seq, s.definition_id, m.name, m.key, m.seq, m.uid, m.receipt_count, m.message_id, m.payload, m.moves
FROM tp.buffered_starts s CROSS JOIN tp.messages m
WHERE s.start_key = :start_key AND m.uid = s.uid AND (m.retained = 1 OR m.expires_ms > :released_ms)
ORDER BY s.seq LIMIT 1;

-- name: check_start_queue_tails
SELECT key, (SELECT coalesce(max(seq), 0) FROM tp.buffered_starts s WHERE s.start_key = r.key) FROM ROWS(key text) r;

-- name: dequeue_buffered_starts
DELETE FROM tp.buffered_starts WHERE seq IN (
    SELECT s.seq FROM ROWS(key text, last_seq bigint) r CROSS JOIN tp.buffered_starts s
    WHERE s.start_key = r.key AND s.seq <= r.last_seq);

-- name: delete_received_buffered_starts
DELETE FROM tp.buffered_starts WHERE seq IN (
    SELECT s.seq FROM ROWS(uid bigint, definition_id text, per_process bigint) r CROSS JOIN tp.buffered_starts s
    WHERE s.uid = r.uid AND (s.definition_id = r.definition_id OR s.per_process + r.per_process = 0));

-- name: delete_buffered_starts_of_messages
DELETE FROM tp.buffered_starts WHERE uid IN (SELECT uid FROM ROWS(uid bigint) r);
