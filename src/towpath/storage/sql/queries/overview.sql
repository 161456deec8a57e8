-- Aggregates over all instances. The table `tallies` holds the counters, so no query reads `instances`.

-- name: count_instances_by_state
SELECT definition_id, definition_version, kind, CAST(sum(count) AS bigint) FROM tp.tallies WHERE node_id = ''
GROUP BY definition_id, definition_version, kind;

-- name: count_tokens_by_node
SELECT node_id, CAST(sum(count) AS bigint) FROM tp.tallies
WHERE definition_id = :id AND definition_version = :version AND kind = 'token' GROUP BY node_id;

-- name: list_incident_groups
SELECT definition_id, node_id, code, count(*), min(opened_ms), max(opened_ms) FROM tp.incidents
GROUP BY definition_id, node_id, code;

-- name: page_group_incidents
SELECT opened_ms, instance_id, ticket FROM tp.incidents
WHERE definition_id = :definition_id AND node_id = :node_id AND code = :code
  AND (opened_ms, instance_id, ticket) < (:before_ms, :before_id, :before_ticket)
ORDER BY opened_ms DESC, instance_id DESC, ticket DESC LIMIT :limit;

-- name: get_earliest_timer
-- A deferred timer has lost its due time, so its lag counts from its deferral.
SELECT min(ms) FROM (SELECT min(due_ms) AS ms FROM tp.timers UNION ALL SELECT min(d.deferred_ms)
    FROM tp.deferrals d CROSS JOIN tp.timers t WHERE d.post_seq = 0 AND t.instance_id = d.instance_id) lags;
