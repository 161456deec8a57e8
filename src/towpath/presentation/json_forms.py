"""Converts structs to the JSON of the CLI and the API. Field names become camelCase; users' keys are unchanged."""

from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from towpath.core.history import ActivityLogEntry
from towpath.core.instance import WorkflowError, WorkflowState
from towpath.core.tokens import Token, WaitKind
from towpath.core.view import OpenIncident, WorkflowInstance
from towpath.model.base import get_serialized_name

_get_json_key = cache(get_serialized_name)


class Waiting(Struct):
    """A waiting token. `key` is a message's correlation key, or the callback token of a WAIT."""

    token_id: str
    ticket: str
    node_id: str
    kind: WaitKind
    name: str | None
    key: str | None
    candidate_groups: list[str] | None
    due_ms: int | None


class Instance(Struct):
    """One execution of a definition."""

    # This is the schema of the result of `to_wire` for a `WorkflowInstance`.
    id: str
    definition_id: str
    definition_version: str
    state: WorkflowState
    context: dict[str, Any]
    waiting: list[Waiting]
    incidents: list[OpenIncident]
    error: WorkflowError | None
    version: int
    created_ms: int
    requester: str | None
    beneficiary: str | None
    parent_id: str | None
    labels: dict[str, str]


def to_wire(value: Any) -> Any:
    """Convert a struct, or a list of structs, to a JSON value. A dict holds users' data, so it is not converted."""
    if isinstance(value, list | tuple):
        return [to_wire(item) for item in value]
    if isinstance(value, Struct):
        return {_get_json_key(name): to_wire(field) for name, field in _get_public_fields(value).items()}
    return value


def _get_public_fields(struct: Struct) -> dict[str, Any]:
    if isinstance(struct, Token):
        is_user_task = struct.wait and struct.wait.kind is WaitKind.USER_TASK
        return {
            "token_id": struct.id,
            "ticket": struct.ticket,
            "node_id": struct.position_node_id,
            "kind": struct.wait and struct.wait.kind,
            "name": (struct.wait and struct.wait.name) or None,
            "key": struct.wait and struct.wait.key,
            "candidate_groups": struct.wait.candidate_groups if struct.wait and is_user_task else None,
            "due_ms": struct.timer and struct.timer.due_ms,
        }
    fields = asdict(struct)
    if isinstance(struct, WorkflowInstance):
        del fields["tokens"], fields["engine_data"], fields["external_data"]
        fields |= {"waiting": struct.waiting, "incidents": struct.incidents}
    elif isinstance(struct, ActivityLogEntry):
        # The keys of `detail` are field names. Users' variables are nested one level deeper.
        fields["detail"] = {get_serialized_name(name): value for name, value in (struct.detail or {}).items()}
    return fields
