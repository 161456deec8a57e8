-- name: load_instances
-- A single statement, so that the row and its patches come from the same database snapshot.
SELECT i.id, i.version, i.state, i.origin, i.snapshot, p.version, p.patch
FROM ROWS(id text) r CROSS JOIN tp.instances i LEFT JOIN tp.patches p ON i.snapshot IS NULL AND p.instance_id = i.id
WHERE i.id = r.id;

-- name: insert_instances
INSERT INTO tp.instances (id, version, state, updated_ms, ended_ms, snapshot,
    definition_id, definition_version, parent_id, root_id, created_ms, origin)
SELECT * FROM ROWS(id text, version bigint, state text, updated_ms bigint, ended_ms bigint, snapshot bytea,
    definition_id text, definition_version text, parent_id text, root_id text, created_ms bigint, origin bytea) r;

-- name: update_instances
-- It does not assign `state`, so no index has to be updated.
UPDATE tp.instances AS i SET version = r.version, updated_ms = r.updated_ms, snapshot = r.snapshot
FROM ROWS(id text, version bigint, updated_ms bigint, snapshot bytea) r WHERE i.id = r.id;

-- name: update_instances_and_states
UPDATE tp.instances AS i
SET version = r.version, state = r.state, updated_ms = r.updated_ms, ended_ms = r.ended_ms, snapshot = r.snapshot
FROM ROWS(id text, version bigint, state text, updated_ms bigint, ended_ms bigint, snapshot bytea) r WHERE i.id = r.id;

-- name: update_ended_instances
-- It does not assign updated_ms, which is the time at which the instance ended.
UPDATE tp.instances AS i SET version = r.version, snapshot = r.snapshot
FROM ROWS(id text, version bigint, snapshot bytea) r WHERE i.id = r.id;

-- name: delete_patches
DELETE FROM tp.patches WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: insert_patches
INSERT INTO tp.patches (instance_id, version, patch) SELECT * FROM ROWS(instance_id text, version bigint, patch bytea) r;

-- name: insert_history
INSERT INTO tp.history (instance_id, version, at_ms, entries, data, aside, is_fenced)
SELECT *, 0, 1 FROM ROWS(instance_id text, version bigint, at_ms bigint, entries bytea, data bytea) r;

-- name: insert_out_of_band_history
-- The column `aside` orders the out-of-band records of one version. It is 0 for the record of the step itself.
INSERT INTO tp.history (instance_id, version, aside, at_ms, entries, data, is_fenced)
SELECT i.id, i.version, r.aside, r.at_ms, r.entries, CASE WHEN i.erased = 0 THEN r.data END, 1
FROM ROWS(instance_id text, aside bigint, at_ms bigint, entries bytea, data bytea) r CROSS JOIN tp.instances i
WHERE i.id = r.instance_id AND i.state <> 'PRUNED' ON CONFLICT DO NOTHING;

-- name: delete_incidents
DELETE FROM tp.incidents WHERE (instance_id, ticket) IN (SELECT * FROM ROWS(instance_id text, ticket text) r);

-- name: insert_incidents
INSERT INTO tp.incidents (instance_id, ticket, definition_id, node_id, code, opened_ms)
SELECT * FROM ROWS(instance_id text, ticket text, definition_id text, node_id text, code text, opened_ms bigint) r;

-- name: list_stopped_instances
SELECT i.id FROM ROWS(id text) r CROSS JOIN tp.instances i
WHERE i.id = r.id
  AND (i.state NOT IN ('WAITING', 'DRAFT') OR EXISTS (SELECT 1 FROM tp.incidents n WHERE n.instance_id = i.id));

-- name: measure_instances
-- Neither database reads a blob to find its length.
SELECT p.instance_id, sum(length(p.patch)) FROM ROWS(id text) r CROSS JOIN tp.patches p
WHERE p.instance_id = r.id GROUP BY p.instance_id;

-- name: list_running_children
SELECT i.id, (SELECT 1 FROM tp.incidents n WHERE n.instance_id = i.id LIMIT 1)
FROM ROWS(id text) r CROSS JOIN tp.instances i
WHERE i.parent_id = r.id AND i.state NOT IN ('DRAFT', 'SUCCEEDED', 'FAILED', 'CANCELLED');

-- name: get_instance_origin
SELECT origin, state FROM tp.instances WHERE id = :id;

-- name: get_database_id
SELECT id FROM tp.identity WHERE id > '';
