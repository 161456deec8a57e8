"""Converts between the core's `Instance` and the record, a `WorkflowInstance`, that a `StateStorage` stores.

A record also holds pending items: the commands and outbox events that were saved with a step and are not yet delivered.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any, get_args

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from towpath._util.errors import StoreError
from towpath._util.stored_json import apply_tags, build_stored_decoder, collect_tags, encode_stored, has_typed_text
from towpath.core import triggers
from towpath.core.changes import Changes, OutboxEvent
from towpath.core.instance import Instance, Origin, WorkflowState
from towpath.core.tokens import Scope
from towpath.core.triggers import ChildEnded, ChildRaised, StoredTrigger, Submit
from towpath.core.view import WorkflowInstance, create_detached_view, create_view
from towpath.nodes.activities.user_task import Act
from towpath.nodes.activities.wait import ExpireExternal, ResumeExternal
from towpath.ports.protocols import StateStorage

FORMAT = 2
"""Format 1 is a subset of it. The number keeps release 0.1.0 from modifying a record whose fields it would drop."""
_STATES = {state.value: state for state in WorkflowState}
_INSTANCE_COMPLETED = "instance.completed"
_PendingTrigger = (
    StoredTrigger
    | triggers.TaskCompleted
    | triggers.TaskFailed
    | triggers.TaskEscalated
    | triggers.MessageReceived
    | triggers.SignalReceived
    | triggers.TimerFired
    | triggers.RetryIncidents
    | triggers.SetLabels
    | Act
    | Submit
    | ResumeExternal
    | ExpireExternal
)
STORABLE_TRIGGER_TYPES = frozenset(get_args(_PendingTrigger))
_decode_trigger: Callable[[bytes], triggers.Trigger] = build_stored_decoder(_PendingTrigger)


class PendingItem(Struct, array_like=True, gc=False):
    """A trigger for the instance `target_id`, or else an outbox event. Add fields at the end only, with a default."""

    sequence_number: int
    body: dict[str, Any]
    target_id: str | None = None
    transition_count: int = 0
    tags: Any = None
    """The `TagTree` of the typed values in `body`."""

    def decode_trigger(self) -> triggers.Trigger:
        return _decode_trigger(encode_stored(apply_tags(self.body, self.tags)))


class EngineData(Struct, omit_defaults=True, gc=False):
    """Users store this. Add fields with a default; any other change needs a new `format` and a migration."""

    format: int
    origin: Origin
    context_bytes: int
    timers_armed: int = 0
    scopes: list[Scope] = []
    notes: dict[str, Any] = {}
    order: list[str] = []
    """The token IDs, oldest first, because a storage need not preserve the order of keys."""
    pending: list[PendingItem] = []
    last_sequence_number: int = field(name="numbered", default=0)
    received_numbers: dict[str, dict[str, int]] = field(name="heard", default_factory=dict)
    tags: Any = None
    """The `TagTree` of the record's typed values."""
    labels: dict[str, str] = {}
    """A copy, because a storage that maps each field of a record to a column may not have one for `labels`."""


class PortState(Struct, gc=False):
    """The part of a record that the core does not read."""

    external_data: dict[str, Any] = {}
    pending: list[PendingItem] = []
    last_sequence_number: int = 0
    received_numbers: dict[str, dict[str, int]] = {}
    """By SUBPROCESS ticket and child ID, the sequence number of the last `ChildRaised` that was applied."""
    may_have_tags: bool = True
    """False if the stored record has no typed value, so that only the variables that a step writes can add one."""

    def add_item(self, body: triggers.Trigger | OutboxEvent, target_id: str | None, transition_count: int = 0) -> int:
        """Return the sequence number of the new item."""
        number = self.last_sequence_number = self.last_sequence_number + 1
        json_body = msgspec.to_builtins(body, enc_hook=str)
        self.pending.append(PendingItem(number, json_body, target_id, transition_count, collect_tags(body)))
        return number

    def add_outgoing_items(self, changes: Changes, include_events: bool) -> None:
        # A port's fault may fail an instance that had completed in the same step. Only the last outcome is sent.
        last_end = next((end for end in reversed(changes.commands) if isinstance(end.trigger, ChildEnded)), None)
        for command in changes.commands:
            if command is last_end or not isinstance(command.trigger, ChildEnded):
                self.add_item(command.trigger, command.instance_id, command.transition_count)
        if include_events:
            completions = [event for event in changes.events if event.type == _INSTANCE_COMPLETED]
            for event in [event for event in changes.events if event.type != _INSTANCE_COMPLETED] + completions[-1:]:
                self.add_item(event, None)

    def remove_item(self, sequence_number: int) -> bool:
        """Return whether the item was still pending."""
        item_count = len(self.pending)
        self.pending = [item for item in self.pending if item.sequence_number != sequence_number]
        return len(self.pending) < item_count

    def mark_received(self, raised: ChildRaised, sequence_number: int) -> bool:
        """Return False for a duplicate, which would fire a boundary event again. Other commands are idempotent."""
        numbers_by_child = self.received_numbers.setdefault(raised.ticket, {})
        if sequence_number <= numbers_by_child.get(raised.child_id, 0):
            return False
        numbers_by_child[raised.child_id] = sequence_number
        return True


def decode_record(record: WorkflowInstance) -> tuple[Instance, PortState]:
    """The instance takes ownership of the record's tokens."""
    if tags := _get_engine_data(record).get("tags"):
        record = WorkflowInstance.from_json(apply_tags(record.to_json(), tags))
    data = msgspec.convert(record.engine_data, EngineData)
    instance = Instance(
        record.id, data.origin, _STATES[record.state], record.version, record.error, record.context.copy(),
        data.context_bytes, data.notes, data.timers_armed,
    )  # fmt: skip
    instance.labels = data.labels
    instance.restore(data.scopes, map(record.tokens.__getitem__, data.order) if data.order else record.tokens.values())
    state = PortState(record.external_data, data.pending, data.last_sequence_number, data.received_numbers, bool(tags))
    return instance, state


def encode_record(changes: Changes, version: int, state: PortState) -> WorkflowInstance:
    instance = changes.instance
    record, received = create_view(instance), state.received_numbers
    for token in instance.tokens.values():
        # The next step under the same lock replaces `locals` in place, and the storage may retain this record.
        if token.locals:
            record.tokens[token.id] = replace(token)
    data = EngineData(
        FORMAT,
        instance.origin,
        instance.context_bytes,
        instance.timers_armed,
        [*instance.scopes.values()],
        instance.notes,
        [*record.tokens] if len(record.tokens) > 1 else [],
        state.pending,
        state.last_sequence_number,
        received and {ticket: numbers for ticket, numbers in received.items() if ticket in instance.notes},
    )
    data.labels = instance.labels
    variables = record.context if state.may_have_tags else changes.variables
    try:
        record.engine_data = msgspec.to_builtins(data)
        state.may_have_tags = has_typed_text((variables, record.tokens))
    except TypeError:  # Without `enc_hook`, a typed value in `data` is an error, which saves a second traversal.
        state.may_have_tags = True
    if state.may_have_tags:
        data.tags = collect_tags({"context": record.context, "tokens": record.tokens, "engine_data": data})
        record = create_detached_view(instance)
        record.engine_data = msgspec.to_builtins(data, enc_hook=str)
    record.version, record.external_data = version, state.external_data
    return record


def decode_pending_items(record: WorkflowInstance | None) -> list[PendingItem]:
    return msgspec.convert(_get_engine_data(record).get("pending", ()), list[PendingItem]) if record else []


def remove_pending_items(record: WorkflowInstance, sequence_numbers: Container[int]) -> None:
    remaining = [item for item in decode_pending_items(record) if item.sequence_number not in sequence_numbers]
    record.engine_data.update(format=FORMAT, pending=msgspec.to_builtins(remaining))
    if not remaining:
        del record.engine_data["pending"]


async def list_instance_ids(storage: StateStorage, states: Iterable[WorkflowState]) -> list[str]:
    """Read all pages in advance, because processing an instance may change its state and shift the pages."""
    ids: list[str] = []
    for state in states:
        page = await storage.list_instance_ids_by_state(state)
        ids += page.ids
        while page.next_cursor is not None:
            page = await storage.list_instance_ids_by_state(state, cursor=page.next_cursor)
            ids += page.ids
    return ids


def _get_engine_data(record: WorkflowInstance) -> dict[str, Any]:
    if (stored_format := record.engine_data.get("format", FORMAT)) > FORMAT:
        raise StoreError(
            f"instance {record.id!r} was saved by a newer Towpath (format={stored_format}): upgrade Towpath"
        )
    return record.engine_data
