"""Start subscriptions: the top-level START nodes of current versions that a message, a signal or a timer triggers."""

from collections.abc import Collection, Mapping, Set
from typing import NamedTuple

import msgspec

from towpath._util.time import Slot
from towpath._util.values import encode_json
from towpath.model.configs import TriggerType
from towpath.storage.database import Procedure, Row, query


class StartKey(NamedTuple):
    node_id: str
    name: str
    """The result of `build_start_name`."""


class StartSubscription(NamedTuple):
    definition_id: str
    version: str
    node_id: str


class DueTimerStart(NamedTuple):
    start: StartSubscription
    occurrence: bytes
    """The encoded `Slot` that is due."""


def build_start_name(trigger_type: TriggerType, name: str | None) -> str:
    return f"{trigger_type} {name}"


def deactivate_other_starts(definition_id: str, kept_keys: Set[StartKey]) -> Procedure[set[StartKey]]:
    """Deactivate the definition's starts that are not in `kept_keys`, and return the keys that were active before."""
    active_keys = {StartKey(*row) for row in (yield query("list_starts_of_definition", id=definition_id))}
    removed = [(definition_id, key.node_id) for key in active_keys - kept_keys]
    yield query("deactivate_starts", removed)
    yield query("delete_starts", removed)
    return active_keys


def read_inactive_starts(definition_id: str) -> Procedure[dict[StartKey, Slot | None]]:
    """Return the occurrence that each start was waiting for when it was deactivated."""
    rows = yield query("list_inactive_starts", id=definition_id)
    return {StartKey(node_id, name): slot and msgspec.json.decode(slot, type=Slot) for node_id, name, slot in rows}


def insert_starts(definition_id: str, occurrences: Mapping[StartKey, Slot | None]) -> Procedure[None]:
    rows = [
        (definition_id, *key, slot and slot.due_ms, slot and encode_json(slot)) for key, slot in occurrences.items()
    ]
    yield query("insert_starts", rows)


def read_named_starts(kind: TriggerType, names: Collection[str]) -> Procedure[dict[str, list[StartSubscription]]]:
    """Return the MESSAGE or SIGNAL starts for each of `names`, ordered by definition ID and node ID."""
    names_by_start_name = {build_start_name(kind, name): name for name in names}
    starts: dict[str, list[StartSubscription]] = {name: [] for name in names}
    for start_name, *columns in (yield query("list_starts_by_name", [(name,) for name in names_by_start_name])):
        starts[names_by_start_name[start_name]].append(StartSubscription(*columns))
    return starts


def list_due_timer_starts(now_ms: int, limit: int) -> Procedure[list[DueTimerStart]]:
    rows = yield query("list_due_starts", now_ms=now_ms, limit=limit)
    return [DueTimerStart(StartSubscription(*start), occurrence) for *start, occurrence in rows]


def reschedule_timer_start(
    due: DueTimerStart, due_ms: int | None, occurrence: bytes | None, command: tuple[str, Row] | None = None
) -> Procedure[bool]:
    """Return False, and do not insert `command`, if another process has already handled the due occurrence."""
    key = {"id": due.start.definition_id, "node_id": due.start.node_id, "old_slot": due.occurrence}
    is_updated = bool((yield query("reschedule_start", due_ms=due_ms, slot=occurrence, **key)))
    if is_updated and command:
        statement, row = command
        yield query(statement, [row])
    return is_updated
