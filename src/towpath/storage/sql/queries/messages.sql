-- name: insert_subscriptions
INSERT INTO tp.waits (instance_id, ticket, address, since_ms, position)
SELECT * FROM ROWS(instance_id text, ticket text, address text, since_ms bigint, position bigint) r;

-- name: delete_subscriptions
DELETE FROM tp.waits WHERE (instance_id, ticket) IN (SELECT * FROM ROWS(instance_id text, ticket text) r);

-- name: list_subscriptions_by_key
SELECT since_ms, position, instance_id, ticket FROM tp.waits
WHERE address = :address AND (since_ms, position) > (:after_ms, :after_position)
ORDER BY since_ms, position LIMIT :limit;

-- name: list_messages
-- A retained message is receivable past expires_ms while an earlier tree is live, or it has an instance to start.
SELECT seq, name, key, payload, accepted_ms, expires_ms FROM tp.messages m
WHERE receipt_count = 0 AND (expires_ms, seq) < (:before_ms, :before_seq)
  AND :expired = CASE WHEN expires_ms > :now_ms OR (retained = 1 AND (expires_ms > :oldest_start_ms
    OR EXISTS (SELECT 1 FROM tp.buffered_starts s WHERE s.uid = m.uid))) THEN 0 ELSE 1 END
ORDER BY expires_ms DESC, seq DESC LIMIT :limit;

-- name: find_retained_message
SELECT 1 FROM tp.messages WHERE receipt_count = 0 AND expires_ms <= :now_ms AND retained = 1 LIMIT 1;

-- name: insert_signals
INSERT INTO tp.signals (id, payload) SELECT * FROM ROWS(id text, payload bytea) r;

-- name: broadcast_signals
-- As one statement, it reaches exactly the current subscriptions, except those that the thrower_id created after the throw.
INSERT INTO tp.commands (instance_id, accepted_ms, due_ms, moves, signal_id, ticket)
SELECT w.instance_id, r.accepted_ms, r.accepted_ms, r.moves, r.id, w.ticket
FROM ROWS(id text, address text, accepted_ms bigint, moves bigint, thrower_id text, first_excluded_position bigint) r
CROSS JOIN tp.waits w
WHERE w.address = r.address
  AND NOT (w.instance_id = r.thrower_id AND w.since_ms = r.accepted_ms AND w.position >= r.first_excluded_position)
ORDER BY w.since_ms, w.position;

-- name: delete_consumed_signals
DELETE FROM tp.signals AS s WHERE id IN (SELECT id FROM ROWS(id text) r)
  AND NOT EXISTS (SELECT 1 FROM tp.commands c WHERE c.signal_id = s.id);

-- name: delete_orphaned_signals
-- Two transactions that delete a signal's last commands at once each still see the other's, so neither deletes it.
DELETE FROM tp.signals AS s WHERE NOT EXISTS (SELECT 1 FROM tp.commands c WHERE c.signal_id = s.id);

-- name: insert_pending_messages
INSERT INTO tp.posts (accepted_ms, due_ms, document) SELECT * FROM ROWS(accepted_ms bigint, due_ms bigint, document bytea) r;

-- name: claim_pending_messages
-- The last claimed message is the one at which the total size exceeds :max_bytes.
UPDATE tp.posts SET due_ms = :claim_expiry_ms
WHERE seq IN (SELECT seq FROM (
    SELECT seq, sum(size) OVER (ORDER BY due_ms, seq) - size AS preceding_bytes FROM (
        SELECT seq, due_ms, length(document) AS size FROM tp.posts
        WHERE due_ms <= :now_ms ORDER BY due_ms, seq LIMIT :limit SKIP_LOCKED) due) measured
    WHERE preceding_bytes < CAST(:max_bytes AS bigint))
RETURNING seq, accepted_ms, document, source;

-- name: list_pending_messages_by_source
SELECT p.seq, p.accepted_ms, p.document, p.source FROM ROWS(source bigint, last bigint) r CROSS JOIN tp.posts p
WHERE p.source = r.source AND p.seq <= r.last;

-- name: check_pending_messages
SELECT p.seq, 1 FROM ROWS(seq bigint) r CROSS JOIN tp.posts p WHERE p.seq = r.seq;

-- name: delete_pending_messages
DELETE FROM tp.posts WHERE seq IN (SELECT seq FROM ROWS(seq bigint) r);

-- name: get_pending_message_summary
SELECT (SELECT min(accepted_ms) FROM tp.posts WHERE due_ms <> :never_ms),
    (SELECT accepted_ms FROM tp.posts WHERE uid IS NULL AND due_ms <> :never_ms ORDER BY accepted_ms LIMIT 1),
    EXISTS (SELECT 1 FROM tp.posts WHERE due_ms = :never_ms);

-- name: list_oldest_pending_messages
SELECT accepted_ms, document FROM tp.posts WHERE due_ms <> :never_ms ORDER BY accepted_ms LIMIT :limit;

-- name: reset_accepted_times
UPDATE tp.posts SET accepted_ms = :now_ms WHERE seq IN (SELECT seq FROM ROWS(seq bigint) r);
