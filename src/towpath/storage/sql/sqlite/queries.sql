-- SQLite's overrides. Its write transactions run one at a time, so it needs no other locks.

-- name: lock_instances
SELECT i.id, i.created_ms * 1000 + i.version
FROM ROWS(id text) r CROSS JOIN tp.instances i WHERE i.id = r.id;

-- name: lock_subscription_keys_shared

-- name: lock_subscription_keys

-- name: lock_start_keys

-- name: lock_task_type

-- name: lock_deployments

-- name: add_to_counters
INSERT INTO tp.tallies AS t (definition_id, definition_version, kind, node_id, count, shard)
SELECT *, 0 FROM ROWS(definition_id text, definition_version text, kind text, node_id text, count bigint) r WHERE true
ON CONFLICT (definition_id, definition_version, kind, node_id, shard) DO UPDATE SET count = t.count + excluded.count;
