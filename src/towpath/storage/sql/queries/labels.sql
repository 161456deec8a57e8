-- name: upsert_labels
-- It runs after the instance's row is written.
INSERT INTO tp.labels (instance_id, name, value, created_ms, ended_ms)
SELECT i.id, r.name, r.value, i.created_ms, i.ended_ms
FROM ROWS(instance_id text, name text, value text) r CROSS JOIN tp.instances i WHERE i.id = r.instance_id
ON CONFLICT (instance_id, name) DO UPDATE SET value = excluded.value, ended_ms = excluded.ended_ms;

-- name: delete_labels
DELETE FROM tp.labels WHERE (instance_id, name) IN (SELECT * FROM ROWS(instance_id text, name text) r);

-- name: delete_labels_of_instances
DELETE FROM tp.labels WHERE instance_id IN (SELECT id FROM ROWS(id text) r);

-- name: list_labels_of_instances
SELECT l.instance_id, l.name, l.value FROM ROWS(id text) r CROSS JOIN tp.labels l WHERE l.instance_id = r.id;
