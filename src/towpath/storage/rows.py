"""Converts the `Changes` of an instance to the rows that store them."""

from collections.abc import Callable
from dataclasses import dataclass
from sys import maxsize

from towpath._util.values import encode_json
from towpath.core.changes import Changes
from towpath.core.history import StepRecord
from towpath.core.instance import TERMINAL_STATES, Instance, WorkflowState
from towpath.core.plan import Plan
from towpath.core.tokens import Token, WaitKind
from towpath.storage.buffered_starts import build_release_rows
from towpath.storage.commands import build_command_row
from towpath.storage.database import Row
from towpath.storage.labels import build_label_rows
from towpath.storage.pending_messages import Message, Signal, build_broadcast_rows, build_pending_message_row
from towpath.storage.search.index import build_waiting_node_rows
from towpath.storage.snapshots import MAX_INLINE_BYTES, encode_patch, encode_snapshot
from towpath.storage.subscription_keys import SUBSCRIPTION_KINDS, list_subscription_keys
from towpath.storage.writes import Rows

_JOB = WaitKind.JOB


@dataclass(slots=True, eq=False)
class CachedInstance:
    """An instance with a description of its stored rows, so that a commit can skip those that have not changed."""

    plan: Plan
    instance: Instance
    state: WorkflowState
    timer_due_ms: int | None = None
    has_subscribed_to_signal: bool = False
    """Whether it has had a signal subscription since it was loaded, so that a signal's command may be pending."""
    uses_patches: bool = False
    snapshot_bytes: int = 0
    patch_bytes: int = 0
    memory_bytes: int = 0
    """The size that the cache has accounted for it."""
    token_counts: dict[str, int] | None = None
    """By node, its tokens that are not jobs. They are counted when the first of them changes."""


def build_rows(
    changes: Changes,
    cached: CachedInstance,
    get_lease_id: Callable[[Changes, Token], str | None],
    allocate_position: Callable[[], int],
) -> Rows:
    """Also update `cached` as if the rows were committed. If the commit fails, the caller must evict it."""
    instance = changes.instance
    id, now_ms = instance.id, changes.records[-1].at_ms
    rows = _build_instance_rows(changes, cached, now_ms)
    for record in changes.records:
        values = record.values and encode_json(record.values)
        rows.append(("insert_history", (id, record.version, record.at_ms, encode_json(record.entries), values)))
    # The loops select `changes.closed_waits` and `changes.opened_waits` themselves, which spares each step two lists.
    added, removed = changes.added_tokens, changes.removed_tokens
    has_only_jobs = True
    for ticket, token in removed.items():
        if not (wait := token.wait) or (ticket in added and added[ticket].wait):
            has_only_jobs = False
        elif wait.kind is _JOB:
            rows.append(("delete_jobs", (id, ticket)))
        else:
            has_only_jobs = False
            if wait.kind in SUBSCRIPTION_KINDS:
                rows.append(("delete_subscriptions", (id, ticket)))
    signal_positions: dict[int, int] = {}
    for ticket, token in added.items():
        if not (wait := token.wait) or ticket in removed:
            has_only_jobs = False
        elif wait.kind is _JOB:
            created_ms, lease_id = instance.origin.created_ms, get_lease_id(changes, token)
            rows.append(("insert_jobs", (id, ticket, wait.name, token.position_node_id, created_ms, now_ms, lease_id)))
        else:
            has_only_jobs = False
            position = allocate_position()
            keys = list_subscription_keys(wait, instance, changes.plan.definition)
            rows += [("insert_subscriptions", (id, ticket, key, now_ms, position)) for key in keys]
            if wait.kind is WaitKind.SIGNAL:
                cached.has_subscribed_to_signal = True
                signal_positions.setdefault(wait.earlier_throw_count, position)
    if not has_only_jobs:
        if removed or changes.faults:
            rows += _build_incident_rows(changes)
        cached.token_counts = build_waiting_node_rows(changes, cached.token_counts, rows)
    if changes.events or changes.commands or changes.thrown:
        rows += _build_outgoing_rows(changes, now_ms, signal_positions)
    if changes.labels or instance.labels:
        rows += build_label_rows(changes)
        if changes.has_new_business_key:
            rows += _build_resubscription_rows(changes, now_ms, allocate_position)
    if instance.timers_armed:
        rows += _build_timer_rows(instance, cached, allocate_position)
    return rows


def build_out_of_band_row(instance_id: str, record: StepRecord) -> tuple[str, Row]:
    values = record.values and encode_json(record.values)
    return "insert_out_of_band_history", (
        instance_id,
        record.out_of_band_number,
        record.at_ms,
        encode_json(record.entries),
        values,
    )


def _build_instance_rows(changes: Changes, cached: CachedInstance, now_ms: int) -> Rows:
    instance = changes.instance
    id, version, origin, inline_snapshot = instance.id, instance.version, instance.origin, None
    rows: Rows = []
    if cached.uses_patches and cached.patch_bytes < cached.snapshot_bytes:
        patch = encode_patch(changes)
        cached.patch_bytes += len(patch)
        rows.append(("insert_patches", (id, version, patch)))
    else:
        if cached.uses_patches:
            rows.append(("delete_patches", (id,)))
        snapshot = encode_snapshot(instance)
        cached.snapshot_bytes, cached.patch_bytes = len(snapshot), 0
        cached.uses_patches = cached.snapshot_bytes > MAX_INLINE_BYTES
        if cached.uses_patches:
            rows.append(("insert_patches", (id, version, snapshot)))
        else:
            inline_snapshot = snapshot
    if not changes.base_version:
        ancestors = (origin.parent.instance_id, origin.parent.root_id) if origin.parent else (None, None)
        constants = origin.definition_id, origin.definition_version, *ancestors, origin.created_ms, encode_json(origin)
        state = instance.state.value, now_ms, _compute_end_ms(instance, now_ms)
        rows.append(("insert_instances", (id, version, *state, inline_snapshot, *constants)))
        if origin.requester:
            rows.append(("insert_requesters", (id, origin.requester, origin.created_ms)))
    elif changes.labels and changes.base_state in TERMINAL_STATES:
        rows.append(("update_ended_instances", (id, version, inline_snapshot)))
    elif instance.state is cached.state:
        rows.append(("update_instances", (id, version, now_ms, inline_snapshot)))
    else:
        state = instance.state.value, now_ms, _compute_end_ms(instance, now_ms)
        rows.append(("update_instances_and_states", (id, version, *state, inline_snapshot)))
    if origin.message_key and instance.state in TERMINAL_STATES and changes.base_state not in TERMINAL_STATES:
        rows += build_release_rows(origin.message_key, now_ms)
    cached.state = instance.state
    return rows


def _build_resubscription_rows(changes: Changes, now_ms: int, allocate_position: Callable[[], int]) -> Rows:
    """Replace the stored subscriptions that the instance's business key addresses, because that key has changed."""
    instance, opened_tickets = changes.instance, {token.ticket for token in changes.opened_waits}
    rows: Rows = []
    for ticket, token in instance.tokens.items():
        if (wait := token.wait) and wait.kind is WaitKind.MESSAGE and wait.key is None and ticket not in opened_tickets:
            keys, position = list_subscription_keys(wait, instance, changes.plan.definition), allocate_position()
            rows.append(("delete_subscriptions", (instance.id, ticket)))
            rows += [("insert_subscriptions", (instance.id, ticket, key, now_ms, position)) for key in keys]
    return rows


def _compute_end_ms(instance: Instance, now_ms: int) -> int | None:
    """Searches rely on `ended_ms` being at least `created_ms`, even if the clock has been set back."""
    return max(now_ms, instance.origin.created_ms) if instance.state in TERMINAL_STATES else None


def _build_incident_rows(changes: Changes) -> Rows:
    id, definition_id = changes.instance.id, changes.instance.origin.definition_id
    rows: Rows = [("delete_incidents", (id, token.ticket)) for token in changes.closed_incidents]
    for token in changes.opened_incidents:
        assert token.incident is not None
        location = id, token.ticket, definition_id, token.position_node_id
        rows.append(("insert_incidents", (*location, token.incident.code, token.incident.opened_ms)))
    return rows


def _build_outgoing_rows(changes: Changes, now_ms: int, signal_positions: dict[int, int]) -> Rows:
    """`signal_positions[n]` is the position of the first signal subscription that was opened after `n` throws."""
    rows: Rows = []
    for event in changes.events:
        rows.append(("insert_events", (event.id, event.type, event.instance_id, event.at_ms, encode_json(event.data))))
    for command in changes.commands:
        rows.append(build_command_row(command.instance_id, command.trigger, now_ms, now_ms, command.transition_count))
    for index, thrown in enumerate(changes.thrown):
        if thrown.is_signal:
            signal = Signal(thrown.name, thrown.payload, thrown.transition_count, starts_only=True)
            # The instance's own subscriptions receive the signal only if they were opened before it was thrown.
            end_position = min((p for count, p in signal_positions.items() if count > index), default=maxsize)
            rows += build_broadcast_rows(signal, now_ms, changes.instance.id, end_position)
            rows.append(build_pending_message_row(signal, now_ms))
        else:
            message = Message(thrown.name, thrown.key, thrown.payload, transition_count=thrown.transition_count)
            rows.append(build_pending_message_row(message, now_ms))
    return rows


def _build_timer_rows(instance: Instance, cached: CachedInstance, allocate_position: Callable[[], int]) -> Rows:
    """An instance has one row in `timers`, for its earliest timer."""
    due_ms, ticket = instance.find_next_timer() or (None, None)
    if due_ms == cached.timer_due_ms:
        return []
    cached.timer_due_ms = due_ms
    if ticket and (timer := instance.tokens[ticket].timer):
        return [("upsert_timers", (instance.id, due_ms, timer.armed_ms, allocate_position()))]
    return [("delete_timers", (instance.id,))]
