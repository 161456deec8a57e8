"""The group commit transaction: it checks the preconditions of each write, and then runs one statement per table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from towpath.core.changes import Changes
from towpath.core.instance import WorkflowState
from towpath.storage import jobs
from towpath.storage.database import Procedure, Query, Row
from towpath.storage.writes import Check, ConditionalWrite, Precondition

_STATEMENT_ORDER = {
    name: index
    for index, name in enumerate(
        (
            "insert_instances",
            "update_instances",
            "update_instances_and_states",
            "update_ended_instances",
            "delete_labels",
            "upsert_labels",
            "insert_requesters",
            "delete_waiting_nodes",
            "insert_waiting_nodes",
            "delete_patches",
            "insert_patches",
            "insert_history",
            "insert_out_of_band_history",
            "delete_jobs",
            "insert_jobs",
            "reschedule_jobs",
            "insert_thread_slots",
            "delete_thread_slots",
            "delete_timers",
            "upsert_timers",
            "delete_incidents",
            "insert_incidents",
            "delete_subscriptions",
            "insert_subscriptions",
            "insert_messages",
            "insert_message_ids",
            "insert_message_id_recipients",
            "insert_message_receipts",
            "insert_buffered_starts",
            "dequeue_buffered_starts",
            "delete_received_buffered_starts",
            "delete_consumed_messages",
            "count_message_receipts",
            "lock_start_keys",
            "delete_start_keys",
            "insert_start_key_releases",
            "insert_start_keys",
            "delete_pending_messages",
            "insert_pending_messages",
            "insert_partly_routed_messages",
            "delete_unused_message_receipts",
            "delete_commands",
            "insert_commands",
            "insert_signals",
            "broadcast_signals",
            "delete_consumed_signals",
            "insert_events",
            "resume_pending_messages_of_instances",
            "resume_commands_of_instances",
            "delete_deferrals_of_instances",
            "store_call_responses",
        )
    )
}

_CONSUMED = object()
"""Replaces the value of an exclusive check once a write has passed it."""


class CommitBatch(Struct):
    writes: list[ConditionalWrite]
    lease: jobs.Lease | None = None
    """Set if the batch leases jobs. It is renewed in the same transaction, so that every leased job has a lease row."""
    claim: jobs.Claim | None = None


class CommitResult(Struct):
    failed_preconditions: dict[int, list[Precondition]]
    """By index in `CommitBatch.writes`, the preconditions that caused a write to be skipped."""
    claimed: jobs.ClaimResult | None = None


def commit(batch: CommitBatch) -> Procedure[CommitResult]:
    failed = yield from _find_failed_preconditions(batch.writes)
    rows_by_statement: defaultdict[str, list[Row]] = defaultdict(list)
    writes = [write for index, write in enumerate(batch.writes) if index not in failed] if failed else batch.writes
    for write in writes:
        for name, row in write.rows:
            rows_by_statement[name].append(row)
    for name in sorted(rows_by_statement, key=_STATEMENT_ORDER.__getitem__):
        yield Query(name, rows_by_statement[name])
    yield Query("add_to_counters", _build_counter_rows([write.changes for write in writes if write.changes]))
    result = CommitResult(failed)
    if batch.lease:
        yield from jobs.renew_lease(batch.lease)
        if batch.claim:
            result.claimed = yield from jobs.claim_jobs(batch.lease, batch.claim)
    return result


def _find_failed_preconditions(writes: Sequence[ConditionalWrite]) -> Procedure[dict[int, list[Precondition]]]:
    by_query: defaultdict[str, list[Precondition]] = defaultdict(list)
    for write in writes:
        for precondition in write.preconditions:
            by_query[precondition.check.query].append(precondition)
    actual_values: dict[str, dict[object, object]] = {}
    has_exclusive_check = False
    for check in sorted((group[0].check for group in by_query.values()), key=_get_lock_order):
        keys = [precondition.key for precondition in by_query[check.query]]
        if check.lock_query:
            yield Query(check.lock_query, keys)
        actual_values[check.query] = dict((yield Query(check.query, keys)))  # type: ignore[arg-type]
        has_exclusive_check |= check.is_exclusive
    failed: dict[int, list[Precondition]] = {}
    for index, write in enumerate(writes):
        for precondition in write.preconditions:
            if actual_values[precondition.check.query].get(precondition.key[-1]) != precondition.expected:
                failed.setdefault(index, []).append(precondition)
        if has_exclusive_check and index not in failed:
            for precondition in write.preconditions:
                if precondition.check.is_exclusive:
                    actual_values[precondition.check.query][precondition.key[-1]] = _CONSUMED
    return failed


def _get_lock_order(check: Check) -> tuple[bool, bool, bool, str]:
    """Every transaction takes its locks in one order: advisory locks, then instances, then the rows it consumes."""
    return check.lock_query is None, check.runs_last, check.is_exclusive, check.query


def _build_counter_rows(all_changes: Iterable[Changes]) -> list[Row]:
    """Return the deltas of the counters of tokens by node and of instances by state, sorted into lock order."""
    deltas: dict[tuple[str, str], tuple[defaultdict[str, int], defaultdict[WorkflowState, int]]] = {}
    plan = None
    for changes in all_changes:
        instance = changes.instance
        if changes.plan is not plan:
            plan, key = changes.plan, (instance.origin.definition_id, instance.origin.definition_version)
            tokens, states = deltas.get(key) or deltas.setdefault(key, (defaultdict(int), defaultdict(int)))
        for token in changes.removed_tokens.values():
            tokens[token.position_node_id] -= 1
        for token in changes.added_tokens.values():
            tokens[token.position_node_id] += 1
        if instance.state is not changes.base_state:
            states[instance.state] += 1
            if changes.base_version:
                states[changes.base_state] -= 1
    rows: list[tuple[str, str, str, str, int]] = []
    for key, (tokens, states) in deltas.items():
        rows += [(*key, "token", node_id, count) for node_id, count in tokens.items() if count]
        rows += [(*key, state.value, "", count) for state, count in states.items() if count]
    return [*sorted(rows)]
