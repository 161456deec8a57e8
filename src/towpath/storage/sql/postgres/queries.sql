-- PostgreSQL's overrides. Its transactions run concurrently, so they lock rows, always in key order.

-- name: lock_instances
SELECT i.id, i.created_ms * 1000 + i.version
FROM ROWS(id text) r JOIN tp.instances i ON i.id = r.id ORDER BY i.id FOR NO KEY UPDATE OF i;

-- name: check_messages_unconsumed
SELECT m.seq, m.receipt_count FROM ROWS(seq bigint) r JOIN tp.messages m ON m.seq = r.seq ORDER BY m.seq FOR UPDATE OF m;

-- name: check_start_keys
SELECT k.key, 1 FROM ROWS(key text) r JOIN tp.start_keys k ON k.key = r.key ORDER BY k.key FOR UPDATE OF k;

-- name: lock_start_keys
SELECT 1 FROM ROWS(key text) r JOIN tp.start_keys k ON k.key = r.key ORDER BY k.key FOR UPDATE OF k;

-- name: check_pending_messages
SELECT p.seq, 1 FROM ROWS(seq bigint) r JOIN tp.posts p ON p.seq = r.seq ORDER BY p.seq FOR UPDATE OF p;

-- name: lock_subscription_keys_shared
-- No row lock can prevent the insert of a message or subscription, so subscription keys hash to 64 advisory locks.
SELECT pg_advisory_xact_lock_shared('tp.messages'::regclass::oid::int, bucket) FROM (
    SELECT DISTINCT hashtext(address) & 63 AS bucket
    FROM ROWS(now_ms bigint, started_ms bigint, definition_id text, per_process bigint, address text, label text) r
    ORDER BY 1) b;

-- name: lock_subscription_keys
SELECT pg_advisory_xact_lock('tp.messages'::regclass::oid::int, bucket) FROM (
    SELECT DISTINCT hashtext(left(address, 40)) & 63 AS bucket
    FROM ROWS(uid bigint, started_before_ms bigint, address text) r ORDER BY 1) b;

-- name: lock_task_type
SELECT pg_advisory_xact_lock('tp.jobs'::regclass::oid::int, hashtext(:task_type));

-- name: lock_deployments
SELECT pg_advisory_xact_lock('tp.current_definitions'::regclass::oid::int, 0);

-- name: check_forwarded_calls
SELECT f.id, 1 FROM ROWS(id text) r JOIN tp.forwarded_calls f ON f.id = r.id WHERE f.response IS NULL
ORDER BY f.id FOR UPDATE OF f;

-- The driver's maintenance queries.

-- name: delete_old_commit_markers
DELETE FROM tp.commits WHERE writer IN (
    SELECT writer FROM tp.commits WHERE written < now() - make_interval(secs => :max_age_s) SKIP_LOCKED);

-- name: terminate_stalled_writers
-- A client that freezes between the messages of one statement is not idle, so no timeout of the server frees its locks.
-- Only this schema's writers lock `commits`. A writer that blocks nobody is not terminated.
SELECT pg_terminate_backend(a.pid) FROM pg_stat_activity a
WHERE a.usename = current_user AND a.datname = current_database() AND a.state = 'active'
    AND a.wait_event_type = 'Client' AND a.state_change < now() - make_interval(secs => :stalled_s)
    AND EXISTS (SELECT FROM pg_locks l
        WHERE l.pid = a.pid AND l.relation = 'tp.commits'::regclass AND l.mode = 'RowExclusiveLock')
    AND EXISTS (SELECT FROM pg_locks w WHERE NOT w.granted AND a.pid = ANY (pg_blocking_pids(w.pid)));

-- name: add_to_counters
INSERT INTO tp.tallies AS t (definition_id, definition_version, kind, node_id, count, shard)
SELECT *, pg_backend_pid() % 64 FROM ROWS(definition_id text, definition_version text, kind text, node_id text, count bigint) r WHERE true
ON CONFLICT (definition_id, definition_version, kind, node_id, shard) DO UPDATE SET count = t.count + excluded.count;
