-- name: upsert_process
INSERT INTO tp.processes (id, expires_ms, capabilities) VALUES (:id, :expires_ms, :capabilities)
ON CONFLICT (id) DO UPDATE SET expires_ms = excluded.expires_ms, capabilities = excluded.capabilities;

-- name: list_processes
SELECT id, expires_ms FROM tp.processes;

-- name: list_live_capabilities
SELECT DISTINCT capabilities FROM tp.processes WHERE expires_ms > :now_ms;

-- name: delete_processes
DELETE FROM tp.processes WHERE id IN (SELECT id FROM ROWS(id text) r);

-- name: list_pins_of_process
SELECT definition_id, version FROM tp.pins WHERE process_id = :id;

-- name: delete_pins
DELETE FROM tp.pins WHERE process_id IN (SELECT id FROM ROWS(id text) r);

-- name: insert_pins
INSERT INTO tp.pins (process_id, definition_id, version)
SELECT * FROM ROWS(process_id text, definition_id text, version text) r;

-- name: list_pinned_versions
-- The last row of each definition has its newest pinned version. Of two with one time, the current one is the newer.
SELECT c.id, c.version, p.version
FROM (SELECT DISTINCT definition_id, version FROM tp.pins) p
JOIN tp.current_definitions c ON c.id = p.definition_id
JOIN tp.definitions d ON d.id = p.definition_id AND d.version = p.version
WHERE c.is_explicit = 0 ORDER BY c.id, d.deployed_ms, p.version = c.version, p.version;

-- name: deactivate_starts
INSERT INTO tp.inactive_starts (definition_id, node_id, name, slot)
SELECT s.definition_id, s.node_id, s.name, s.slot FROM ROWS(definition_id text, node_id text) r CROSS JOIN tp.starts s
WHERE s.definition_id = r.definition_id AND s.node_id = r.node_id AND s.name LIKE 'TIMER %'
ON CONFLICT (definition_id, node_id, name) DO UPDATE SET slot = excluded.slot;

-- name: list_inactive_starts
SELECT node_id, name, slot FROM tp.inactive_starts WHERE definition_id = :id;

-- name: delete_inactive_starts_of_versions
DELETE FROM tp.inactive_starts WHERE definition_id IN (SELECT id FROM ROWS(id text, version text) r);
