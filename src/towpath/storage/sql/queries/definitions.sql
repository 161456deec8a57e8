-- name: insert_definition
INSERT INTO tp.definitions (id, version, deployed_ms, document) VALUES (:id, :version, :now_ms, :document)
ON CONFLICT DO NOTHING RETURNING 1;

-- name: set_current_version
INSERT INTO tp.current_definitions (id, version, is_explicit) VALUES (:id, :version, :is_explicit)
ON CONFLICT (id) DO UPDATE SET version = excluded.version, is_explicit = excluded.is_explicit;

-- name: require_custom_evaluator
UPDATE tp.definitions SET has_custom_evaluator = 1 WHERE id = :id AND version = :version AND has_custom_evaluator = 0;

-- name: describe_current_version
SELECT c.version, c.is_explicit, d.has_custom_evaluator
FROM tp.current_definitions c JOIN tp.definitions d ON d.id = c.id AND d.version = c.version WHERE c.id = :id;

-- name: list_current_versions
SELECT c.id, c.version FROM ROWS(id text) r CROSS JOIN tp.current_definitions c WHERE c.id = r.id;

-- name: get_definition
SELECT document, has_custom_evaluator FROM tp.definitions WHERE id = :id AND version = :version;

-- name: list_definitions
SELECT d.id, d.version, d.deployed_ms, d.version = c.version
FROM tp.definitions d JOIN tp.current_definitions c ON c.id = d.id ORDER BY d.id, d.deployed_ms;

-- name: get_deployment
SELECT d.deployed_ms, d.version = c.version, d.has_custom_evaluator
FROM tp.definitions d JOIN tp.current_definitions c ON c.id = d.id
WHERE d.id = :id AND d.version = :version;
