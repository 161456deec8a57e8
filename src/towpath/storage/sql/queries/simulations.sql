-- name: get_last_instance_id
SELECT max(id) FROM tp.instances WHERE id LIKE :pattern;

-- name: delete_all_message_ids
DELETE FROM tp.message_ids;

-- name: get_any_message_name
SELECT name FROM tp.messages LIMIT 1;

-- name: delete_messages_accepted
DELETE FROM tp.messages WHERE accepted_ms BETWEEN :from_ms AND :until_ms;

-- name: delete_starts_of_versions
DELETE FROM tp.starts WHERE definition_id IN (
    SELECT c.id FROM ROWS(id text, version text) r CROSS JOIN tp.current_definitions c
    WHERE c.id = r.id AND c.version = r.version);

-- name: delete_start_keys_of_definitions
-- A start key consists of a subscription key of 40 characters, a space and the definition ID.
DELETE FROM tp.start_keys WHERE substr(key, 42) IN (
    SELECT c.id FROM ROWS(id text, version text) r CROSS JOIN tp.current_definitions c
    WHERE c.id = r.id AND c.version = r.version);
