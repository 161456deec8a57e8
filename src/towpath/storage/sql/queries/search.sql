-- The fixed queries of a search. storage/search/statements.py composes those that depend on the filters.

-- name: insert_requesters
INSERT INTO tp.requesters (instance_id, requester, created_ms)
SELECT * FROM ROWS(instance_id text, requester text, created_ms bigint) r;

-- name: delete_requesters
DELETE FROM tp.requesters WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: insert_waiting_nodes
INSERT INTO tp.waiting_nodes (node_id, created_ms, instance_id)
SELECT * FROM ROWS(node_id text, created_ms bigint, instance_id text) r;

-- name: delete_waiting_nodes
DELETE FROM tp.waiting_nodes WHERE (node_id, created_ms, instance_id) IN (
    SELECT * FROM ROWS(node_id text, created_ms bigint, instance_id text) r);

-- name: list_state_ranges
-- Skips through `instances_by_state`, from the newest entry of one state and version to that of the next.
-- The concatenations remove the columns' affinity, with which SQLite would seek by the first column only.
WITH RECURSIVE heads(id) AS (
    SELECT (SELECT id FROM tp.instances WHERE state > ''
        ORDER BY state DESC, definition_id DESC, definition_version DESC, created_ms DESC LIMIT 1)
    UNION ALL
    SELECT (SELECT id FROM tp.instances n
        WHERE (n.state, n.definition_id, n.definition_version, n.created_ms)
            < (i.state || '', i.definition_id || '', i.definition_version || '', -9000000000000000000)
        ORDER BY n.state DESC, n.definition_id DESC, n.definition_version DESC, n.created_ms DESC LIMIT 1)
    FROM heads h CROSS JOIN tp.instances i WHERE i.id = h.id)
SELECT i.state, i.definition_id, i.definition_version, i.created_ms
FROM heads h CROSS JOIN tp.instances i WHERE i.id = h.id;

-- name: detect_unindexed_jobs
-- Returns no row if no worker holds a lease, or if the indexes have an entry for each token that the counters have at
-- the node and at the nodes generated for it. It is a single statement, so that all counts are of the same moment.
SELECT 1 FROM (
    SELECT sum(count) AS total FROM tp.tallies WHERE kind = 'token'
        AND (node_id = :node_id OR (node_id > :node_id || '#' AND node_id < :node_id || '$'))) c
WHERE CASE WHEN (SELECT count(*) FROM tp.leases) = 0 THEN false WHEN total > 50000 THEN true ELSE total
    > (SELECT count(*) FROM tp.waiting_nodes WHERE node_id = :node_id)
    + (SELECT count(*) FROM tp.jobs WHERE node_id = :node_id AND (lease IS NULL OR fence > 0)) END;

-- name: list_unindexed_jobs
-- Reads all jobs. The concurrency of the workers bounds the result.
SELECT born_ms, instance_id, ticket FROM tp.jobs WHERE node_id = :node_id AND lease IS NOT NULL AND fence = 0;

-- name: page_instances_to_index
SELECT id, state, created_ms, origin, CASE WHEN state = 'WAITING' THEN snapshot END FROM tp.instances
WHERE id > :after_id AND state <> 'PRUNED' ORDER BY id LIMIT :limit;
