"""The base class of all node types, built-in and custom, their registry, and typed access to their state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from towpath._util.errors import InvalidValue
from towpath.core.faults import EngineFaultType, Fault
from towpath.core.instance import Instance
from towpath.core.plan import HandlerBase, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Token
from towpath.core.triggers import TicketTrigger, TriggerTarget


class NodeHandler[Config = Any, Prepared = Any](HandlerBase[Step, Config, Prepared]):
    """The behaviour of one node type. Subclass it, set `node_type` and implement `enter`.

    Every method must be pure, because a step is computed again after a conflict. The optional type parameters are the
    types of `node.config` and `node.prepared`.
    """


class NodeHandlerRegistry(Protocol):
    """The node handlers of an engine."""

    def register(self, handler: NodeHandler) -> None:
        """Add `handler` under its `node_type`."""

    def get(self, node_type: str, /) -> NodeHandler | None:
        """Return the handler for the upper-case `node_type`, or None if there is none."""


class InMemoryNodeHandlerRegistry(Mapping[str, NodeHandler]):
    """A `NodeHandlerRegistry` that starts with `handlers`, and is a mapping by upper-case node type."""

    def __init__(self, handlers: Iterable[NodeHandler] = ()) -> None:
        self._handlers: dict[str, NodeHandler] = {}
        for handler in handlers:
            self.register(handler)

    def register(self, handler: NodeHandler) -> None:
        """Add `handler`. Raises `InvalidValue` if a handler of another class has the same `node_type`."""
        node_type = handler.node_type.upper()
        if type(self._handlers.get(node_type, handler)) is not type(handler):
            raise InvalidValue(f"node type {node_type!r} already has a handler")
        self._handlers[node_type] = handler

    def __getitem__(self, node_type: str) -> NodeHandler:
        return self._handlers[node_type]

    def __iter__(self) -> Iterator[str]:
        return iter(self._handlers)

    def __len__(self) -> int:
        return len(self._handlers)


class UnregisteredNodeHandler(NodeHandler):
    """The stub for a node type that this process lacks. A token faults at the node instead of passing it."""

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        cause = f"no handler is registered for node type {str(node.model.node_type)!r} (node {node.id!r})"
        raise Fault(cause, EngineFaultType.INVARIANT_VIOLATION, code="UNKNOWN_NODE_TYPE")

    def trigger(self, step: Step, token: Token, node: PlanNode, trigger: TicketTrigger) -> None:
        self.enter(step, token, node)


class HandlerState[T]:
    """The entries of type `T` whose keys are `key_format` filled with `key_parts`. The keys are stored.

    If `T` is a named tuple, pass it as `record_type`. It is stored as an array, so add fields only at its end.
    """

    def __init__(self, key_format: str, record_type: Callable[..., T] | None = None) -> None:
        self._format_key, self._record_type = key_format.format, record_type

    def find(self, instance: Instance, *key_parts: object) -> T | None:
        stored = instance.notes.get(self._format_key(*key_parts))
        return None if stored is None else self._decode(stored)

    def get(self, instance: Instance, *key_parts: object) -> T:
        return self._decode(instance.notes[self._format_key(*key_parts)])

    def set(self, step: TriggerTarget, value: T | None, *key_parts: object) -> None:
        """Store `value`, or delete the entry if `value` is None."""
        key = self._format_key(*key_parts)
        if value is not None or key in step.instance.notes:
            step.note(key, list(value) if isinstance(value, tuple) else value)

    def _decode(self, stored: Any) -> T:
        value: T = self._record_type(*stored) if self._record_type else stored
        return value
