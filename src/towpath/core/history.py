"""The activity log: the compact records that steps write, and the entries and tokens that are rebuilt from them."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct

from towpath._util.result_struct import ResultStruct
from towpath._util.time import format_instant
from towpath.core.instance import WorkflowState


class ActivityLogEntryType(StrEnum):
    """The type of an `ActivityLogEntry`. It is stored by position, so new members go at the end."""

    NODE_ENTERED = "NODE_ENTERED"
    NODE_COMPLETED = "NODE_COMPLETED"
    TASK_DISPATCHED = "TASK_DISPATCHED"
    TOKEN_FORKED = "TOKEN_FORKED"
    TOKEN_CANCELED = "TOKEN_CANCELED"
    LOOP_ITERATED = "LOOP_ITERATED"
    FAULT = "FAULT"
    EVENT_NODE_ARMED = "EVENT_NODE_ARMED"
    EVENT_NODE_DISARMED = "EVENT_NODE_DISARMED"
    ATTEMPT_FAILED = "ATTEMPT_FAILED"
    LATE_RESULT = "LATE_RESULT"
    ERROR_RAISED = "ERROR_RAISED"
    ESCALATION_RAISED = "ESCALATION_RAISED"
    INCIDENT_RETRIED = "INCIDENT_RETRIED"
    VARIABLES_SET = "VARIABLES_SET"
    INSTANCE_CANCELLED = "INSTANCE_CANCELLED"
    CHILD_SPAWNED = "CHILD_SPAWNED"
    CHILD_ENDED = "CHILD_ENDED"
    LABELS_SET = "LABELS_SET"


_TYPES = tuple(ActivityLogEntryType)
TYPE_CODES = {entry_type: code for code, entry_type in enumerate(_TYPES)}

type Entry = tuple[int, str | None, str | None, dict[str, Any] | None]
"""The type code, token ID, node ID and detail. It is a tuple because a step creates several for each node."""


class StepRecord(Struct, gc=False):
    """The entries of one step. Users' data is in `values`, by entry index, so that it can be erased separately."""

    version: int
    at_ms: int
    entries: list[Entry]
    values: dict[int, dict[str, Any]] | None
    out_of_band_number: int = 0
    """Above 0, it orders an out-of-band record, such as a failed attempt, after the step with the same version."""
    state: WorkflowState = WorkflowState.WAITING
    """The state of the instance after the step. Only notifiers use it, and it is not stored."""


def create_out_of_band_record(
    type: ActivityLogEntryType,
    token_id: str | None,
    node_id: str | None,
    at_ms: int,
    detail: dict[str, Any] | None,
    values: dict[str, Any],
    number: int,
) -> StepRecord:
    """Create a history record that belongs to no step. `number` orders such records."""
    return StepRecord(0, at_ms, [(TYPE_CODES[type], token_id, node_id, detail)], {0: values}, number)


class ActivityLogEntry(ResultStruct, frozen=True, omit_defaults=True, gc=False):
    """An entry of an instance's history. `timestamp` is in ISO 8601, and the keys of `detail` depend on `type`."""

    id: str
    instance_id: str
    type: ActivityLogEntryType
    timestamp: str
    token_id: str | None = None
    node_id: str | None = None
    detail: dict[str, Any] | None = None


def build_log_entries(instance_id: str, record: StepRecord) -> list[ActivityLogEntry]:
    timestamp, values = format_instant(record.at_ms), record.values
    prefix, entries = f"{instance_id}:{record.version}.{record.out_of_band_number}.", []
    for index, (code, token_id, node_id, detail) in enumerate(record.entries):
        if values and index in values:
            detail = detail | values[index] if detail else values[index]
        entries.append(
            ActivityLogEntry(f"{prefix}{index}", instance_id, _TYPES[code], timestamp, token_id, node_id, detail)
        )
    return entries


def find_cancelled_node_instance(
    entries: Iterable[ActivityLogEntry], ticket: str
) -> tuple[str | None, str | None] | None:
    """Return the token ID and node ID of `ticket` if that node instance was cancelled."""
    for entry in entries:
        if entry.type == ActivityLogEntryType.TOKEN_CANCELED and (entry.detail or {}).get("ticket") == ticket:
            return entry.token_id, entry.node_id
    return None


class TokenRecord(ResultStruct, kw_only=True):
    """A token as the history shows it. `active` is false once it has completed or was cancelled."""

    id: str
    position_node_id: str
    active: bool = True
    parent_token_id: str | None = None
    cohorts: tuple[Sequence[str], ...] = ()
    """Its sibling groups, each including itself: the branches of a fork, or an activity and its boundary events."""

    @property
    def sibling_token_ids(self) -> list[str]:
        """The IDs of the other tokens in its sibling groups."""
        return [token_id for group in self.cohorts for token_id in group if token_id != self.id]


def rebuild_tokens(entries: Iterable[ActivityLogEntry], active_ids: Iterable[str]) -> dict[str, TokenRecord]:
    """Return every token that an instance has had, by ID. `active_ids` are those that it still has."""
    tokens: dict[str, TokenRecord] = {}
    for entry in entries:
        if entry.token_id is None or entry.node_id is None:
            continue
        detail = entry.detail or {}
        token = tokens.get(entry.token_id)
        if token is None:
            parent_id = detail.get("parent_token_id")
            token = tokens[entry.token_id] = TokenRecord(
                id=entry.token_id, position_node_id=entry.node_id, parent_token_id=parent_id
            )
        if entry.type is ActivityLogEntryType.NODE_ENTERED:
            token.position_node_id = entry.node_id
        elif entry.type is ActivityLogEntryType.TOKEN_FORKED:
            children = detail["children"]
            sibling_ids = list(children)
            if detail.get("watchers"):
                sibling_ids.append(token.id)
                token.cohorts += (sibling_ids,)
            for child_id, node_id in children.items():
                tokens[child_id] = TokenRecord(
                    id=child_id, position_node_id=node_id, parent_token_id=token.id, cohorts=(sibling_ids,)
                )
    for token_id in tokens.keys() - active_ids:
        tokens[token_id].active = False
    return tokens
