"""Builds the rows of `waiting_nodes`, which lists the nodes at which each instance has tokens other than jobs.

The table `jobs` already names a job's node, so a step from one TASK to the next writes no row here.
"""

from collections.abc import Iterable

from towpath.compiler.lowering import get_source_node_id
from towpath.core.changes import Changes
from towpath.core.tokens import Token, WaitKind
from towpath.model.definition import WorkflowDefinition
from towpath.storage.writes import Rows

ANY_INCIDENT = ""
"""In place of a node ID, marks an instance that has an open incident."""

_JOB = WaitKind.JOB


def add_token_counts(
    counts: dict[str, int], tokens: Iterable[Token], definition: WorkflowDefinition, increment: int = 1
) -> dict[str, int]:
    """Add `increment` for each token that is not a job to the count of its node in `definition`. Return `counts`."""
    for token in tokens:
        if token.wait is None or token.wait.kind is not _JOB:
            node_id = get_source_node_id(definition, token.position_node_id)
            counts[node_id] = counts.get(node_id, 0) + increment
            if token.incident:
                counts[ANY_INCIDENT] = counts.get(ANY_INCIDENT, 0) + increment
    return counts


def build_waiting_node_rows(changes: Changes, counts: dict[str, int] | None, rows: Rows) -> dict[str, int]:
    """Append to `rows`, and return the token counts after `changes`. `counts` are those before, if they are known."""
    instance, definition = changes.instance, changes.plan.definition
    deltas = add_token_counts({}, changes.added_tokens.values(), definition)
    add_token_counts(deltas, changes.removed_tokens.values(), definition, -1)
    if counts is None:
        counts = add_token_counts({}, instance.tokens.values(), definition)
    else:
        for node_id, delta in deltas.items():
            counts[node_id] = counts.get(node_id, 0) + delta
    for node_id, delta in deltas.items():
        count = counts.get(node_id, 0)
        if delta and count in (0, delta):
            name = "insert_waiting_nodes" if count else "delete_waiting_nodes"
            rows.append((name, (node_id, instance.origin.created_ms, instance.id)))
    return counts
