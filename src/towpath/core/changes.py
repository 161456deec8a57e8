"""The net effect of a batch of steps on one instance. A store commits it atomically."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from towpath._util.labels import BUSINESS_KEY_LABEL
from towpath._util.result_struct import ResultStruct
from towpath.core.faults import EngineFault
from towpath.core.history import StepRecord
from towpath.core.instance import Instance, WorkflowState
from towpath.core.plan import Plan
from towpath.core.tokens import Token, WaitKind
from towpath.core.triggers import Trigger

_JOB = WaitKind.JOB


class EventNodeDepartureReason(StrEnum):
    """Why a token stopped waiting: its trigger arrived, it was cancelled, or a fault failed the instance."""

    RESOLVED = "RESOLVED"
    CANCELLED = "CANCELLED"
    FAILED = "FAILED"


class OutboxEvent(ResultStruct, frozen=True):
    """An event that is published after its step commits. Every redelivery has the same `id`."""

    id: str
    type: str
    at_ms: int
    instance_id: str
    data: dict[str, Any]


class Command(Struct, frozen=True):
    """A trigger that a step sends to an instance, which applies it in a later step."""

    instance_id: str
    trigger: Trigger
    transition_count: int
    """The sender's `Step.transition_count`, so that an endless loop across instances is detected."""


class Thrown(Struct, frozen=True):
    """A message or signal that an event with `throw` sends."""

    is_signal: bool
    name: str
    key: str | None
    payload: Any
    transition_count: int


NO_KEYS: Mapping[str, Any] = MappingProxyType({})


class Changes(Struct, eq=False):
    """The fields that are usually empty share an immutable empty value until `Step` first adds to them, because each
    container that outlives a commit adds work for the garbage collector.
    """

    plan: Plan
    instance: Instance
    base_version: int
    base_state: WorkflowState
    records: list[StepRecord] = []
    removed_tokens: dict[str, Token] = {}
    """By ticket, as they were before the batch. A ticket that is also in `added_tokens` was updated in place."""
    added_tokens: dict[str, Token] = {}
    variables: dict[str, Any] = {}
    scopes: Mapping[str, None] = NO_KEYS
    notes: Mapping[str, None] = NO_KEYS
    reasons: Mapping[str, EventNodeDepartureReason] = NO_KEYS
    """By ticket, for the removed tokens whose reason is not RESOLVED."""
    commands: Sequence[Command] = ()
    thrown: Sequence[Thrown] = ()
    events: Sequence[OutboxEvent] = ()
    faults: Sequence[EngineFault] = ()
    written_bytes: int = 0
    """An estimate of the size of its history and commands."""
    labels: Mapping[str, None] = NO_KEYS
    """The names of the labels that were set or removed."""

    def update_labels(self, updates: Mapping[str, str | None]) -> None:
        """Set normalized labels of the instance. None removes one."""
        merged = {**self.instance.labels, **updates}
        self.instance.labels = {name: value for name, value in sorted(merged.items()) if value is not None}
        self.labels = {**self.labels, **dict.fromkeys(updates)}

    @property
    def has_new_business_key(self) -> bool:
        """Whether the key has changed by which messages address the waits that have no correlation key."""
        return BUSINESS_KEY_LABEL in self.labels and self.plan.definition.message_correlation != "native"

    # The views below are computed on each access. They list net effects: a wait that was opened and closed within the
    # batch appears in none of them, and neither does one whose token was only updated in place.

    @property
    def opened_waits(self) -> list[Token]:
        """The tokens that began to wait, of any `WaitKind`, oldest first. Each has a `wait`."""
        removed = self.removed_tokens
        return [token for token in self.added_tokens.values() if token.wait and token.ticket not in removed]

    @property
    def closed_waits(self) -> list[Token]:
        """The tokens whose wait ended, as they were before the batch. An incident also ends a wait."""
        added = self.added_tokens
        return [
            token
            for token in self.removed_tokens.values()
            if token.wait and not (token.ticket in added and added[token.ticket].wait)
        ]

    @property
    def created_jobs(self) -> list[Token]:
        return [token for token in self.opened_waits if token.wait and token.wait.kind is _JOB]

    @property
    def closed_subscriptions(self) -> list[Token]:
        """The `closed_waits` that are not jobs."""
        return [token for token in self.closed_waits if token.wait and token.wait.kind is not _JOB]

    @property
    def opened_incidents(self) -> list[Token]:
        """The tokens with a new `incident`. One that replaces another under the same ticket counts too."""
        return _subtract_incidents(self.added_tokens, self.removed_tokens) if self.faults else []

    @property
    def closed_incidents(self) -> list[Token]:
        """The tokens whose `incident` was retried, cancelled or replaced, as they were before the batch."""
        return _subtract_incidents(self.removed_tokens, self.added_tokens)


def _subtract_incidents(tokens: dict[str, Token], others: dict[str, Token]) -> list[Token]:
    return [
        token
        for ticket, token in tokens.items()
        if token.incident and not (ticket in others and others[ticket].incident is token.incident)
    ]
