-- name: insert_events
-- One row for each receiver that subscribes to the event, so that an unavailable receiver delays no other.
INSERT INTO tp.outbox (receiver, id, type, instance_id, at_ms, due_ms, data)
SELECT v.name, r.id, r.type, r.instance_id, r.at_ms, r.at_ms, r.data
FROM tp.receivers v CROSS JOIN ROWS(id text, type text, instance_id text, at_ms bigint, data bytea) r
WHERE v.type = '*'
    OR (v.type = r.type AND NOT EXISTS (SELECT 1 FROM tp.receivers w WHERE w.name = v.name AND w.type = '*'));

-- name: register_receivers
INSERT INTO tp.receivers (name, type, kind, seen_ms)
SELECT * FROM ROWS(name text, type text, kind text, seen_ms bigint) r WHERE true
ON CONFLICT (name, type) DO UPDATE SET kind = excluded.kind, seen_ms = excluded.seen_ms;

-- name: list_receivers
SELECT name, type, kind, seen_ms FROM tp.receivers ORDER BY name, type;

-- name: count_events
SELECT receiver, count(due_ms), count(*) - count(due_ms) FROM tp.outbox GROUP BY receiver;

-- name: delete_receiver
DELETE FROM tp.receivers WHERE name = :receiver AND CAST(:type AS text) IN ('', type) RETURNING 1;

-- name: count_receiver_events
SELECT count(*) FROM tp.outbox WHERE receiver = :receiver AND CAST(:type AS text) IN ('', type);

-- name: delete_receiver_events
DELETE FROM tp.outbox WHERE receiver = :receiver AND CAST(:type AS text) IN ('', type);

-- name: read_next_due_time
SELECT due_ms, coalesce((SELECT until_ms FROM tp.receiver_suspensions WHERE receiver = :receiver), 0)
FROM tp.outbox WHERE receiver = :receiver AND due_ms IS NOT NULL ORDER BY due_ms LIMIT 1;

-- name: suspend_receivers
INSERT INTO tp.receiver_suspensions AS s (receiver, until_ms) SELECT * FROM ROWS(receiver text, until_ms bigint) r WHERE true
ON CONFLICT (receiver) DO UPDATE SET until_ms = excluded.until_ms WHERE excluded.until_ms > s.until_ms;

-- name: list_suspended_receivers
SELECT receiver FROM tp.receiver_suspensions WHERE until_ms >= :until_ms;

-- name: resume_receivers
DELETE FROM tp.receiver_suspensions WHERE CAST(:receiver AS text) IN ('', receiver);

-- name: claim_events
UPDATE tp.outbox SET due_ms = :claimed_until_ms, claim = :claim,
    lost = lost + CAST(claim IS NOT NULL AS integer) WHERE seq IN (
    SELECT seq FROM tp.outbox WHERE receiver = :receiver AND due_ms <= :now_ms
    ORDER BY due_ms, seq LIMIT :limit SKIP_LOCKED)
RETURNING seq, attempts, lost, id, type, at_ms, instance_id, data;

-- name: claim_probe_event
-- The newest event with the fewest attempts, so that events that a receiver rejects do not keep its circuit open.
UPDATE tp.outbox SET due_ms = :claimed_until_ms, claim = :claim,
    lost = lost + CAST(claim IS NOT NULL AS integer) WHERE seq IN (
    SELECT seq FROM tp.outbox WHERE receiver = :receiver AND due_ms <= :now_ms
    ORDER BY attempts, due_ms DESC LIMIT :limit SKIP_LOCKED)
RETURNING seq, attempts, lost, id, type, at_ms, instance_id, data;

-- name: delete_events
DELETE FROM tp.outbox WHERE seq IN (SELECT seq FROM ROWS(seq bigint) r);

-- name: release_events
UPDATE tp.outbox AS o SET claim = NULL, attempts = r.attempts, due_ms = r.due_ms, error = coalesce(r.error, o.error)
FROM ROWS(seq bigint, attempts bigint, due_ms bigint, error text) r
WHERE o.seq = r.seq AND o.claim = :claim;

-- name: make_events_due
UPDATE tp.outbox SET due_ms = :now_ms WHERE receiver = :receiver AND due_ms > :now_ms AND claim IS NULL;

-- name: list_events
SELECT seq, receiver, id, type, instance_id, at_ms, attempts, due_ms, error, data FROM tp.outbox
WHERE seq > :after AND CAST(:receiver AS text) IN ('', receiver) ORDER BY seq LIMIT :limit;

-- name: list_dead_lettered_events
SELECT seq, receiver, id, type, instance_id, at_ms, attempts, due_ms, error, data FROM tp.outbox
WHERE error IS NOT NULL AND due_ms IS NULL AND seq > :after AND CAST(:receiver AS text) IN ('', receiver)
ORDER BY seq LIMIT :limit;

-- name: resend_events
UPDATE tp.outbox SET due_ms = :now_ms, attempts = 0, lost = 0
WHERE error IS NOT NULL AND claim IS NULL
    AND CAST(:receiver AS text) IN ('', receiver) AND CAST(:id AS text) IN ('', id)
RETURNING 1;

-- name: discard_events
DELETE FROM tp.outbox WHERE receiver = :receiver AND due_ms IS NULL AND CAST(:id AS text) IN ('', id) RETURNING 1;

-- name: insert_secret
INSERT INTO tp.secrets (name, secret) VALUES (:name, :secret) ON CONFLICT (name) DO NOTHING;

-- name: read_secret
SELECT secret FROM tp.secrets WHERE name = :name;
