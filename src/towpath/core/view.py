"""The public form of an instance, which is also what a `StateStorage` stores."""

from typing import Any, Self

import msgspec

from towpath._util.result_struct import ResultStruct
from towpath._util.values import copy_value, encode_json
from towpath.core.instance import Instance, WorkflowError, WorkflowState
from towpath.core.tokens import Token, WaitKind


class OpenIncident(ResultStruct, frozen=True, kw_only=True):
    """A fault that has stopped the token with `ticket` at `node_id` since `opened_ms`, until it is retried."""

    instance_id: str
    ticket: str
    node_id: str
    code: str
    message: str
    opened_ms: int
    traceback: str | None = None


class WorkflowInstance(ResultStruct):
    """A snapshot of an instance. `context` holds its variables, and `version` increases with each step."""

    id: str
    definition_id: str
    state: WorkflowState
    context: dict[str, Any]
    tokens: dict[str, Token]
    """The active tokens by ID, oldest first."""
    version: int = 0
    error: WorkflowError | None = None
    engine_data: dict[str, Any] = msgspec.field(default_factory=dict)
    """The engine's internal state, as opaque JSON."""
    external_data: dict[str, Any] = msgspec.field(default_factory=dict)
    """What the lifecycle hook returned, by token ID."""
    definition_version: str = ""
    created_ms: int = 0
    requester: str | None = None
    beneficiary: str | None = None
    parent_id: str | None = None
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    """The labels by name, as text."""

    @property
    def waiting(self) -> list[Token]:
        """The tokens that wait for a trigger. Those at a join, at a SCOPE or with an incident are excluded."""
        return [token for token in self.tokens.values() if token.wait and token.wait.kind is not WaitKind.SCOPE]

    @property
    def incidents(self) -> list[OpenIncident]:
        """The open incidents, in the order of `tokens`."""
        return [
            OpenIncident(
                instance_id=self.id,
                ticket=token.ticket,
                node_id=token.position_node_id,
                code=incident.code,
                message=incident.message,
                opened_ms=incident.opened_ms,
                traceback=incident.traceback,
            )
            for token in self.tokens.values()
            if (incident := token.incident)
        ]

    def to_json(self) -> dict[str, Any]:
        """Return the instance as JSON values, for `json.dumps` or a document store."""
        data: dict[str, Any] = msgspec.json.decode(encode_json(self))
        if not self.labels:
            del data["labels"]
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Rebuild an instance from the result of `to_json`. Raises `msgspec.ValidationError` for other `data`."""
        return msgspec.convert(data, cls)


def create_view(instance: Instance) -> WorkflowInstance:
    """Return a view that shares its values with `instance`."""
    origin = instance.origin
    return WorkflowInstance(
        instance.id,
        origin.definition_id,
        instance.state,
        instance.context,
        {token.id: token for token in instance.tokens.values()},
        instance.version,
        instance.error,
        {},
        {},
        origin.definition_version,
        origin.created_ms,
        origin.requester,
        origin.beneficiary,
        origin.parent.instance_id if origin.parent else None,
        instance.labels.copy(),
    )


def create_detached_view(instance: Instance) -> WorkflowInstance:
    """Return a view that the caller may modify."""
    view = create_view(instance)
    view.context = copy_value(view.context)
    if view.tokens:
        view.tokens = msgspec.json.decode(encode_json(view.tokens), type=dict[str, Token])
    return view
