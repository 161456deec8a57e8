-- name: delete_timers
DELETE FROM tp.timers WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: upsert_timers
INSERT INTO tp.timers (instance_id, due_ms, armed_ms, position)
SELECT * FROM ROWS(instance_id text, due_ms bigint, armed_ms bigint, position bigint) r WHERE true
ON CONFLICT (instance_id) DO UPDATE
SET due_ms = excluded.due_ms, armed_ms = excluded.armed_ms, position = excluded.position;

-- name: claim_timers
-- The real due time is in the instance's state. Postponing the row keeps other processes from firing the timer too.
UPDATE tp.timers SET due_ms = :claimed_until_ms WHERE instance_id IN (
    SELECT instance_id FROM tp.timers WHERE due_ms <= :now_ms ORDER BY due_ms, armed_ms, position LIMIT :limit SKIP_LOCKED)
RETURNING position, instance_id;

-- name: get_due_times
SELECT (SELECT min(due_ms) FROM tp.timers),
       (SELECT min(retry_ms) FROM tp.jobs WHERE retry_ms IS NOT NULL),
       (SELECT min(expires_ms) FROM tp.leases WHERE id <> :lease),
       (SELECT min(due_ms) FROM tp.posts),
       (SELECT min(due_ms) FROM tp.commands),
       (SELECT min(due_ms) FROM tp.starts WHERE due_ms IS NOT NULL);
