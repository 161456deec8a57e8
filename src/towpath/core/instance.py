"""The mutable state of one instance: its active tokens, and indexes that keep the cost of a step constant."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from heapq import heapify, heappop, heappush
from typing import Any

from msgspec import Struct

from towpath._util.labels import BUSINESS_KEY_LABEL
from towpath._util.result_struct import ResultStruct
from towpath.core.paths import apply_overlay, hide_paths
from towpath.core.tokens import Scope, Token


class WorkflowState(StrEnum):
    """The state of an instance. STARTING and RUNNING occur only before and during a step."""

    DRAFT = "DRAFT"
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    WAITING = "WAITING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"


TERMINAL_STATES = frozenset({WorkflowState.SUCCEEDED, WorkflowState.FAILED, WorkflowState.CANCELLED})


class WorkflowError(ResultStruct, frozen=True, omit_defaults=True):
    """The error with which an instance FAILED, and the node at which it occurred."""

    code: str
    message: str
    node_id: str | None = None


class ParentLink(Struct, frozen=True, array_like=True, omit_defaults=True):
    instance_id: str
    node_id: str
    key: str | None
    """The `Token.key` of the parent's token that awaits this child, or None for a detached child."""
    index: int
    root_id: str
    depth: int
    output: str | None = None
    caught_errors: tuple[str, ...] = ()
    """The error codes that the callers catch, if an error of this child propagates to them."""
    discards_output: bool = False
    """The parent's node stores no result, so the child sends none."""
    requires_output: bool = False


CHECKED_INPUT_DIGEST = "checked"
"""The `input_digest` of a child or a message start whose declared input has already been applied."""


class Origin(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The attributes that are fixed when an instance is created."""

    definition_id: str
    definition_version: str
    start_node_id: str
    seed: str
    """The secret from which tickets, token IDs, child IDs and wait tokens are derived."""
    created_ms: int
    input_digest: str = ""
    """Distinguishes a repeated start from a different start with the same instance ID.

    It is empty if no input was checked, as for a signal start. The START node then applies the declared input.
    """
    requester: str | None = None
    beneficiary: str | None = None
    parent: ParentLink | None = None
    message_key: str | None = None
    """The name and key of the message that started it."""
    traceparent: str | None = None
    """With `tracestate`, the W3C trace context of the call that started it, or its root."""
    tracestate: str | None = None
    business_key: str | None = None
    """Under Camunda's rules of correlation, the key of the message that started it, or one that it inherited."""


class Instance(Struct, eq=False, gc=False):
    id: str
    origin: Origin
    state: WorkflowState = WorkflowState.STARTING
    version: int = 0
    error: WorkflowError | None = None
    context: dict[str, Any] = {}
    """Values are replaced, never mutated, so history and jobs may share them."""
    context_bytes: int = 0
    notes: dict[str, Any] = {}
    """Handler state: JSON values that node handlers store apart from the context."""
    timers_armed: int = 0
    """The number of timers armed so far. It orders timers that are due at the same time."""
    tokens: dict[str, Token] = {}
    """By ticket, oldest first."""
    scopes: dict[str, Scope] = {}
    incident_count: int = 0
    local_bytes: int = 0
    """The sum of the `local_bytes` of its tokens and scopes."""
    labels: dict[str, str] = {}
    """Sorted by name. The dict is replaced, never mutated, so children and history may share it."""
    _members: dict[str, dict[str, None]] = {}
    _timer_heap: list[tuple[int, int, str]] = []

    @property
    def business_key(self) -> str | None:
        """The key by which Camunda's rules of correlation address it. A child has one only by `inheritBusinessKey`."""
        origin = self.origin
        if origin.parent and origin.business_key is None:
            return None
        return self.labels.get(BUSINESS_KEY_LABEL, origin.business_key)

    def restore(self, scopes: Iterable[Scope], tokens: Iterable[Token]) -> None:
        for scope in scopes:
            self.add_scope(scope)
        for token in tokens:
            self.put_token(token)

    def put_token(self, token: Token) -> None:
        """Add a waiting token, or replace the one with the same ticket at its position in `tokens`."""
        tokens = self.tokens
        if (self.incident_count or self.local_bytes) and (old := tokens.get(token.ticket)):
            self.incident_count -= old.incident is not None
            self.local_bytes -= old.local_bytes
        tokens[token.ticket] = token
        if token.local_bytes:
            self.local_bytes += token.local_bytes
        if token.incident:
            self.incident_count += 1
        if token.scope:
            self._members[token.scope][token.ticket] = None
        if token.timer:
            heappush(self._timer_heap, (token.timer.due_ms, token.timer_order, token.ticket))
            if len(self._timer_heap) > 2 * len(tokens) + 16:
                self._timer_heap = [entry for entry in set(self._timer_heap) if self._is_armed(entry[0], entry[2])]
                heapify(self._timer_heap)

    def remove_token(self, token: Token) -> None:
        del self.tokens[token.ticket]
        if token.local_bytes:
            self.local_bytes -= token.local_bytes
        if token.incident:
            self.incident_count -= 1
        if token.scope:
            del self._members[token.scope][token.ticket]

    def add_scope(self, scope: Scope) -> None:
        self.scopes[scope.id] = scope
        self._members[scope.id] = {}
        self.local_bytes += scope.local_bytes
        if scope.parent:
            self._members[scope.parent][scope.id] = None

    def remove_scope(self, scope: Scope) -> None:
        del self.scopes[scope.id], self._members[scope.id]
        self.local_bytes -= scope.local_bytes
        if scope.parent:
            del self._members[scope.parent][scope.id]

    def list_descendants(self, scope: Scope) -> tuple[list[Scope], list[Token]]:
        """Return `scope` and the scopes nested in it, outermost first, and the tokens in all of them."""
        scopes, tokens = [scope], []
        for parent in scopes:
            for member in self._members[parent.id]:
                if member in self.tokens:
                    tokens.append(self.tokens[member])
                else:
                    scopes.append(self.scopes[member])
        return scopes, tokens

    def count_members(self, scope: Scope) -> int:
        """Count the waiting tokens and the scopes that are directly in `scope`."""
        return len(self._members[scope.id])

    def iter_variable_scopes(self, token: Token) -> Iterator[Scope]:
        """Yield the variable scopes around `token`, innermost first."""
        scope_id = token.variable_scope_id
        while scope := self.scopes.get(scope_id or ""):
            yield scope
            scope_id = scope.outer_scope_id

    def variables(self, token: Token) -> dict[str, Any]:
        """Return the variables that are visible to `token`. The caller must not modify them."""
        if not (token.locals or token.variable_scope_id or token.inputs):
            return self.context
        variables = self.get_scope_variables(token.variable_scope_id)
        if token.locals:
            apply_overlay(variables, token.locals)
        return variables | token.inputs if token.inputs else variables

    def get_scope_variables(self, scope_id: str | None) -> dict[str, Any]:
        """Return a shallow copy of the context as it is seen inside that scope."""
        scopes = []
        while scope := self.scopes.get(scope_id or ""):
            scopes.append(scope)
            scope_id = scope.outer_scope_id
        variables = dict(self.context)
        for scope in reversed(scopes):
            if scope.absent_paths:
                hide_paths(variables, scope.absent_paths)
            if scope.overlay:
                apply_overlay(variables, scope.overlay)
            variables |= scope.variables
        return variables

    def find_next_timer(self) -> tuple[int, str] | None:
        """Return the due time and ticket of the timer that fires first."""
        while heap := self._timer_heap:
            due_ms, _, ticket = heap[0]
            if self._is_armed(due_ms, ticket):
                return due_ms, ticket
            heappop(heap)
        return None

    def _is_armed(self, due_ms: int, ticket: str) -> bool:
        token = self.tokens.get(ticket)
        return token is not None and token.timer is not None and token.timer.due_ms == due_ms
