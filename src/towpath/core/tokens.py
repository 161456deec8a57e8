"""Tokens, their scopes and waits, and the strategies that choose their IDs.

These structs are stored as arrays: add fields at the end only, with a default.
"""

from collections.abc import Sequence
from enum import StrEnum
from hashlib import blake2b
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from towpath._util.result_struct import ResultStruct
from towpath._util.time import Slot


class WaitKind(StrEnum):
    JOB = "job"
    MESSAGE = "message"
    SIGNAL = "signal"
    USER_TASK = "person"
    EXTERNAL = "external"
    SCOPE = "inside"
    """The token waits for the tokens inside a SCOPE, or for the iterations of a multi-instance activity."""
    OTHER = "other"
    """A wait that is not looked up by name, such as one for a timer, an error or children."""


class Wait(ResultStruct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    kind: WaitKind
    name: str = ""
    """The task type, or the name of the message or signal."""
    key: str | None = None
    data: dict[str, Any] | list[Any] | int | None = None
    """Its type depends on `kind`. Read it through the properties."""

    @property
    def payload(self) -> dict[str, Any] | None:
        """Of a job: the variables in `payloadVariables`, or None if the task has no such field."""
        return self.data if isinstance(self.data, dict) else None

    @property
    def candidate_groups(self) -> list[str]:
        """Of a user task: the groups whose members may act."""
        return self.data if isinstance(self.data, list) else []

    @property
    def earlier_throw_count(self) -> int:
        """Of a signal: the number of throws in its commit before it subscribed. It must not receive those."""
        return self.data if isinstance(self.data, int) else 0


UNNAMED_WAIT = Wait(WaitKind.OTHER)


class Incident(ResultStruct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    code: str
    message: str
    opened_ms: int
    traceback: str | None = None
    completed_effect_count: int = 0
    """A retry runs only the effects after these, so that a counter is not incremented twice."""
    has_fired: bool = False
    """The join or boundary event had already fired, so a retry only runs its effects and takes its edge."""


class Token(ResultStruct, array_like=True, omit_defaults=True, gc=False):
    """A thread of execution at one node. Taking an edge creates a `Token` with the same `id` and a new `ticket`."""

    id: str
    position_node_id: str
    ticket: str
    wait: Wait | None = None
    """None if the token waits at a join, is deferred or has an incident."""
    scope: str | None = None
    """The ID of the innermost `Scope` that contains the token."""
    parent_token_id: str | None = None
    loop_counts: dict[str, int] | None = None
    """Back edges taken so far, for each split with a limit."""
    locals: dict[str, Any] | None = None
    """The variables of a non-interrupting branch, which shadow those of the context."""
    variable_scope_id: str | None = None
    """The innermost scope around the token that has its own variables: a SCOPE or an iteration."""
    boundary_tickets: tuple[str, ...] = ()
    subscription_owner_id: str | None = None
    """Set for a subscription: the ticket of a boundary event's activity, or the ID of an event subprocess's parent."""
    timer: Slot | None = None
    timer_order: int = 0
    fire_count: int = 0
    is_racing: bool = False
    """The token is at a direct successor of an EVENT split."""
    incident: Incident | None = None
    first_ticket: str | None = None
    transition_count: int = 0
    """The `Step.transition_count` to restore after an already due timer, at an iteration or after a deferral."""
    inputs: dict[str, Any] | None = None
    """The values of the node's input mapping, which only this node instance sees."""
    active: bool = True
    local_bytes: int = 0
    """The size of its payload, inputs and locals, where many tokens may each hold a copy."""
    is_deferred: bool = False
    """It has not entered its node yet, because the step that moved it there was full."""
    event_payload: Any = None
    """The payload that triggered an event subprocess, until the token has entered it and stored the payload."""

    @property
    def key(self) -> str:
        """The ID of this node instance across retries, which change the ticket."""
        return self.first_ticket or self.ticket


class Scope(Struct, array_like=True, omit_defaults=True, gc=False):
    """A container of tokens: a firing of a split, a SCOPE instance, a multi-instance body or an iteration."""

    id: str
    split_node_id: str
    pending_branch_count: int
    """Branches that have not reached the join."""
    parent: str | None = None
    locals: dict[str, Any] | None = None
    """Those of the token that forked, so that the join can tell which ones a branch wrote."""
    arrived_count: int = 0
    """The tokens that have reached an inclusive join, or the iterations that have ended."""
    owner_ticket: str | None = None
    """Of a SCOPE instance or multi-instance body: the ticket of the token that waits for it."""
    outer_scope_id: str | None = None
    """The enclosing variable scope."""
    variables: dict[str, Any] = {}
    """The local variables. The dict is replaced, never mutated."""
    iteration_count: int = 0
    index: int = 0
    """Of an iteration: its position, from 0."""
    overlay: dict[str, Any] | None = None
    """What a concurrent iteration wrote, or in their body the values from before those writes."""
    absent_paths: tuple[str, ...] = ()
    """In a multi-instance body: the paths that had no value before an iteration wrote one."""
    local_bytes: int = 0
    """The size of its variables and overlay. That of a multi-instance body includes the items and outputs."""
    output_bytes: int = 0
    """In a multi-instance body: the size of the outputs so far."""
    transition_count: int = 0
    """In a multi-instance body: the `Step.transition_count` when it began."""
    subscription_tickets: tuple[str, ...] = ()
    """The tokens that wait at the start events of its event subprocesses. They are not members of the scope."""


def derive_token_id(token: Token, label: str) -> str:
    """Return the ID of a descendant of `token`. A recomputed step derives the same one."""
    return blake2b(f"{token.ticket}{label}".encode(), digest_size=8).hexdigest()


class TokenStrategy(Protocol):
    """Chooses the IDs of tokens at forks, loops and joins. Every method must be pure."""

    def fork(self, token: Token, target_node_ids: Sequence[str]) -> list[Token]:
        """Return one child of `token` for each of `target_node_ids`. The engine completes `token`."""

    def cancel(self, token: Token) -> Token:
        """Return `token` as the history should record it when it is cancelled."""

    def next_iteration(self, token: Token, loop_closing_node_id: str, next_position_node_id: str) -> Token:
        """Return the token for the next iteration of a loop. If it has a new ID, the engine completes `token`."""

    def merge(self, survivor: Token, retired_sibling_ids: Sequence[str]) -> Token:
        """Return the token that leaves a join. If it has a new ID, the engine completes `survivor`."""


class ReuseTokenStrategy:
    """A `TokenStrategy` under which a token keeps its ID in all iterations of a loop."""

    def fork(self, token: Token, target_node_ids: Sequence[str]) -> list[Token]:
        """Return one child of `token` for each of `target_node_ids`."""
        return [_create_child(token, f"/{index}", target) for index, target in enumerate(target_node_ids)]

    def cancel(self, token: Token) -> Token:
        """Return an inactive copy of `token`."""
        return replace(token, active=False)

    def next_iteration(self, token: Token, loop_closing_node_id: str, next_position_node_id: str) -> Token:
        """Return a copy of `token`, with the same ID, at `next_position_node_id`."""
        return replace(token, position_node_id=next_position_node_id)

    def merge(self, survivor: Token, retired_sibling_ids: Sequence[str]) -> Token:
        """Return `survivor`, which keeps its ID after the join."""
        return survivor


class NewTokenPerIterationStrategy(ReuseTokenStrategy):
    """A `TokenStrategy` under which each iteration of a loop has a new token, a child of the previous one."""

    def next_iteration(self, token: Token, loop_closing_node_id: str, next_position_node_id: str) -> Token:
        """Return a new child of `token` at `next_position_node_id`."""
        return _create_child(token, "/again", next_position_node_id)


def _create_child(parent: Token, label: str, node_id: str) -> Token:
    return Token(derive_token_id(parent, label), node_id, parent.ticket, None, None, parent.id)
