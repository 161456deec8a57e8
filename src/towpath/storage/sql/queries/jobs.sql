-- `lost` counts a job's expired leases. From 2 on the job is quarantined, since it may be what crashes its workers.
-- `born_ms` is the creation time of the job's instance.
-- A job with a requirement set is only for a process that lists it in :set_ids.

-- name: insert_jobs
INSERT INTO tp.jobs (instance_id, ticket, task_type, node_id, born_ms, created_ms, lease)
SELECT * FROM ROWS(instance_id text, ticket text, task_type text, node_id text, born_ms bigint, created_ms bigint,
    lease text) r;

-- name: delete_jobs
DELETE FROM tp.jobs WHERE (instance_id, ticket) IN (SELECT * FROM ROWS(instance_id text, ticket text) r);

-- name: lock_ready_jobs
SELECT born_ms, instance_id, ticket, fence + 1, failures, lost FROM tp.jobs
WHERE task_type = :task_type AND lease IS NULL AND retry_ms IS NULL AND lost < 2
    AND (requirement_set_id IS NULL OR CAST(:set_ids AS text) LIKE '%' || requirement_set_id || '%')
ORDER BY born_ms LIMIT :limit SKIP_LOCKED;

-- name: lock_quarantined_jobs
SELECT born_ms, instance_id, ticket, fence + 1, failures, lost FROM tp.jobs
WHERE task_type = :task_type AND lease IS NULL AND retry_ms IS NULL AND lost >= 2
    AND (requirement_set_id IS NULL OR CAST(:set_ids AS text) LIKE '%' || requirement_set_id || '%')
ORDER BY born_ms LIMIT :limit SKIP_LOCKED;

-- name: count_leased_jobs
-- Also counts the threads that still run after their job was released or deleted.
SELECT count(*) FROM (
    SELECT instance_id, ticket, fence FROM tp.jobs WHERE task_type = :task_type AND lease IS NOT NULL AND fence > 0
    UNION SELECT instance_id, ticket, fence FROM tp.thread_slots WHERE task_type = :task_type) s;

-- name: insert_thread_slots
INSERT INTO tp.thread_slots (instance_id, ticket, fence, task_type, lease)
SELECT * FROM ROWS(instance_id text, ticket text, fence bigint, task_type text, lease text) r WHERE true
ON CONFLICT DO NOTHING;

-- name: delete_thread_slots
DELETE FROM tp.thread_slots
WHERE (instance_id, ticket, fence) IN (SELECT * FROM ROWS(instance_id text, ticket text, fence bigint) r);

-- name: delete_thread_slots_of_lease
DELETE FROM tp.thread_slots WHERE lease = :lease;

-- name: upsert_remote_task_types
INSERT INTO tp.remote_task_types (task_type, expires_ms) SELECT * FROM ROWS(task_type text, expires_ms bigint) r WHERE true
ON CONFLICT (task_type) DO UPDATE SET expires_ms = excluded.expires_ms;

-- name: delete_expired_remote_task_types
DELETE FROM tp.remote_task_types WHERE expires_ms <= :now_ms;

-- name: list_remote_task_types
SELECT task_type FROM tp.remote_task_types WHERE expires_ms > :now_ms;

-- name: lease_jobs
UPDATE tp.jobs SET lease = :lease, fence = fence + 1
WHERE (instance_id, ticket) IN (SELECT * FROM ROWS(instance_id text, ticket text) r);

-- name: lease_remote_jobs
UPDATE tp.jobs SET lease = 'remote', fence = fence + 1, retry_ms = :expires_ms
WHERE (instance_id, ticket) IN (SELECT * FROM ROWS(instance_id text, ticket text) r);

-- name: read_version_tokens
SELECT i.id, i.created_ms * 1000 + i.version FROM ROWS(id text) r CROSS JOIN tp.instances i WHERE i.id = r.id;

-- name: renew_remote_lease
UPDATE tp.jobs SET retry_ms = :expires_ms
WHERE instance_id = :instance_id AND ticket = :ticket AND fence = :fence AND lease = 'remote' RETURNING 1;

-- name: read_remote_failure_count
SELECT failures FROM tp.jobs
WHERE instance_id = :instance_id AND ticket = :ticket AND fence = :fence AND lease = 'remote';

-- name: reschedule_jobs
UPDATE tp.jobs AS j SET lease = NULL, fence = j.fence + 1, failures = r.failures, retry_ms = r.retry_ms
FROM ROWS(instance_id text, ticket text, fence bigint, failures bigint, retry_ms bigint) r
WHERE j.instance_id = r.instance_id AND j.ticket = r.ticket AND j.fence = r.fence;

-- name: release_due_jobs
-- Also ends the remote leases that have expired.
UPDATE tp.jobs SET retry_ms = NULL, lease = NULL, fence = fence + 1, lost = lost + CASE WHEN lease IS NULL THEN 0 ELSE 1 END
WHERE (instance_id, ticket) IN (
    SELECT instance_id, ticket FROM tp.jobs WHERE retry_ms <= :now_ms ORDER BY retry_ms LIMIT 10000 SKIP_LOCKED);

-- name: read_queue_status
SELECT r.task_type, (SELECT min(born_ms) FROM tp.jobs j
        WHERE j.task_type = r.task_type AND lease IS NULL AND retry_ms IS NULL AND lost < 2
            AND (requirement_set_id IS NULL OR CAST(:set_ids AS text) LIKE '%' || requirement_set_id || '%')),
       (SELECT min(born_ms) FROM tp.jobs j
        WHERE j.task_type = r.task_type AND lease IS NULL AND retry_ms IS NULL AND lost >= 2
            AND (requirement_set_id IS NULL OR CAST(:set_ids AS text) LIKE '%' || requirement_set_id || '%'))
FROM ROWS(task_type text) r;

-- name: read_job_fences
SELECT j.ticket, j.fence FROM ROWS(instance_id text, ticket text) r CROSS JOIN tp.jobs j
WHERE j.instance_id = r.instance_id AND j.ticket = r.ticket;

-- name: renew_lease
-- A slow commit must not overwrite the heartbeat's later expiry time.
INSERT INTO tp.leases AS l (id, expires_ms, task_types) VALUES (:lease, :expires_ms, :task_types)
ON CONFLICT (id) DO UPDATE SET task_types = excluded.task_types,
    expires_ms = CASE WHEN excluded.expires_ms > l.expires_ms THEN excluded.expires_ms ELSE l.expires_ms END;

-- name: list_other_workers
SELECT task_types FROM tp.leases WHERE id <> :lease AND expires_ms > :now_ms;

-- name: delete_expired_leases
DELETE FROM tp.leases WHERE id IN (SELECT id FROM tp.leases WHERE expires_ms <= :now_ms AND id <> :lease SKIP_LOCKED)
RETURNING id;

-- name: delete_lease
DELETE FROM tp.leases WHERE id = :lease;

-- name: list_jobs_of_lease
SELECT instance_id, ticket FROM tp.jobs WHERE lease = :lease;

-- name: release_jobs
UPDATE tp.jobs SET lease = NULL, fence = fence + 1, lost = lost + :expired_count
WHERE (instance_id, ticket) IN (SELECT * FROM ROWS(instance_id text, ticket text) r) AND lease = :lease;
