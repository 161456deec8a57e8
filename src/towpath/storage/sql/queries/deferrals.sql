-- Work for which a process lacks a capability. Deferred work has the due time NEVER_MS, so no poll finds it.

-- name: insert_requirement_sets
INSERT INTO tp.requirement_sets (id, capabilities) SELECT * FROM ROWS(id text, capabilities bytea) r WHERE true
ON CONFLICT DO NOTHING;

-- name: list_requirement_sets
SELECT s.id, s.capabilities,
    EXISTS (SELECT 1 FROM tp.deferrals d WHERE d.requirement_set_id = s.id),
    EXISTS (SELECT 1 FROM tp.forwarded_calls f
        WHERE f.requirement_set_id = s.id AND f.response IS NULL AND f.due_ms <= :now_ms AND f.accepted_ms > :after_ms)
FROM tp.requirement_sets s;

-- name: upsert_deferrals
-- The update locks an existing row, so that it cannot be resumed before this transaction has postponed its work.
INSERT INTO tp.deferrals AS d (instance_id, post_seq, requirement_set_id, deferred_ms)
SELECT * FROM ROWS(instance_id text, post_seq bigint, requirement_set_id text, deferred_ms bigint) r WHERE true
ON CONFLICT (instance_id, post_seq) DO UPDATE SET requirement_set_id = excluded.requirement_set_id;

-- name: claim_deferrals
DELETE FROM tp.deferrals WHERE (instance_id, post_seq) IN (
    SELECT instance_id, post_seq FROM tp.deferrals WHERE requirement_set_id = :id
    ORDER BY deferred_ms, post_seq LIMIT :limit SKIP_LOCKED)
RETURNING deferred_ms, instance_id, post_seq;

-- name: reschedule_timers
UPDATE tp.timers SET due_ms = :due_ms
WHERE due_ms + 0 BETWEEN :from_ms AND :until_ms AND instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: reschedule_commands
UPDATE tp.commands SET due_ms = :due_ms WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: reschedule_pending_messages
UPDATE tp.posts SET due_ms = :due_ms WHERE seq IN (SELECT seq FROM ROWS(seq bigint) r)
RETURNING seq, accepted_ms, document, source;

-- name: resume_pending_messages_of_instances
UPDATE tp.posts SET due_ms = accepted_ms
WHERE seq IN (SELECT d.post_seq FROM ROWS(id text) r CROSS JOIN tp.deferrals d WHERE d.instance_id = r.id);

-- name: resume_commands_of_instances
UPDATE tp.commands AS c SET due_ms = r.due_ms FROM ROWS(id text, due_ms bigint) r WHERE c.instance_id = r.id;

-- name: delete_deferrals_of_instances
DELETE FROM tp.deferrals WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: insert_queued_messages
INSERT INTO tp.posts (due_ms, accepted_ms, document, message_id, message_digest)
SELECT accepted_ms, r.* FROM ROWS(accepted_ms bigint, document bytea, message_id text, message_digest text) r;

-- name: list_deferred_pending_messages
SELECT d.instance_id, p.accepted_ms FROM ROWS(id text) r CROSS JOIN tp.deferrals d CROSS JOIN tp.posts p
WHERE d.instance_id = r.id AND p.seq = d.post_seq;

-- name: restrict_jobs
UPDATE tp.jobs AS j SET lease = NULL, retry_ms = NULL, fence = j.fence + 1, requirement_set_id = r.requirement_set_id
FROM ROWS(instance_id text, ticket text, fence bigint, requirement_set_id text) r
WHERE j.instance_id = r.instance_id AND j.ticket = r.ticket AND j.fence = r.fence;

-- name: list_restricted_task_types
SELECT DISTINCT requirement_set_id, task_type FROM tp.jobs WHERE requirement_set_id IS NOT NULL AND lease IS NULL;

-- name: insert_forwarded_calls
INSERT INTO tp.forwarded_calls (id, requirement_set_id, accepted_ms, due_ms, request)
SELECT * FROM ROWS(id text, requirement_set_id text, accepted_ms bigint, due_ms bigint, request bytea) r;

-- name: claim_forwarded_calls
UPDATE tp.forwarded_calls SET due_ms = :again_ms WHERE id IN (
    SELECT id FROM tp.forwarded_calls
    WHERE requirement_set_id = :id AND response IS NULL AND due_ms <= :now_ms AND accepted_ms > :after_ms
    ORDER BY accepted_ms LIMIT :limit SKIP_LOCKED)
RETURNING accepted_ms, id, request;

-- name: check_forwarded_calls
SELECT f.id, 1 FROM ROWS(id text) r CROSS JOIN tp.forwarded_calls f WHERE f.id = r.id AND f.response IS NULL;

-- name: store_call_responses
UPDATE tp.forwarded_calls AS f SET response = r.response
FROM ROWS(id text, response bytea) r WHERE f.id = r.id AND f.response IS NULL;

-- name: list_answered_calls
SELECT f.id FROM ROWS(id text) r CROSS JOIN tp.forwarded_calls f WHERE f.id = r.id AND f.response IS NOT NULL;

-- name: delete_forwarded_calls
DELETE FROM tp.forwarded_calls WHERE id IN (SELECT id FROM ROWS(id text) r) RETURNING id, response;

-- name: delete_abandoned_calls
DELETE FROM tp.forwarded_calls WHERE accepted_ms <= :before_ms;
