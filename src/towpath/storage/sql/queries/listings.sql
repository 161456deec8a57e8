-- Keyset pagination. Each filter has its own query, so that each can use its index.

-- name: list_instance_summaries
SELECT i.id, i.definition_id, i.definition_version, i.state, i.created_ms, i.updated_ms, i.parent_id,
       (SELECT count(*) FROM tp.incidents n WHERE n.instance_id = i.id)
FROM ROWS(id text) r CROSS JOIN tp.instances i WHERE i.id = r.id;

-- name: list_instance_jobs
SELECT instance_id, ticket, task_type, node_id, created_ms, lease IS NOT NULL, failures, lost,
    CASE WHEN lease IS NULL THEN retry_ms END
FROM tp.jobs WHERE instance_id = :id ORDER BY created_ms, node_id;

-- name: get_next_unclaimed_task_type
SELECT (SELECT min(task_type) FROM tp.jobs WHERE task_type > :after AND lease IS NULL AND retry_ms IS NULL AND lost < 2),
       (SELECT min(task_type) FROM tp.jobs WHERE task_type > :after AND lease IS NULL AND retry_ms IS NULL AND lost >= 2);

-- name: count_unclaimed_jobs
SELECT count(*), min(created_ms) FROM (
    SELECT * FROM (SELECT created_ms FROM tp.jobs
        WHERE task_type = :task_type AND lease IS NULL AND retry_ms IS NULL AND lost < 2
        ORDER BY born_ms LIMIT :max_count) a
    UNION ALL
    SELECT * FROM (SELECT created_ms FROM tp.jobs
        WHERE task_type = :task_type AND lease IS NULL AND retry_ms IS NULL AND lost >= 2
        ORDER BY born_ms LIMIT :max_count) b
) j;

-- name: page_user_tasks
SELECT DISTINCT since_ms, position, instance_id, ticket FROM tp.waits
WHERE address NOT BETWEEN 'message' AND 'user' AND (since_ms, position) > (:after_ms, :after_position)
ORDER BY since_ms, position LIMIT :limit;

-- name: page_children
SELECT created_ms, id FROM tp.instances WHERE parent_id = :id AND (created_ms, id) > (:after_ms, :after_id)
ORDER BY created_ms, id LIMIT :limit;

-- name: page_history
SELECT version, aside, at_ms, entries, data FROM tp.history
WHERE instance_id = :id AND (version, aside) > (:version, :serial) ORDER BY version, aside LIMIT :limit;

-- name: page_history_backwards
SELECT version, aside, at_ms, entries, data FROM tp.history
WHERE instance_id = :id AND (version, aside) < (:version, :serial) ORDER BY version DESC, aside DESC LIMIT :limit;
