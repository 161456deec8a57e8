"""In-memory storage for tests and prototypes. Values are stored encoded, so that none is shared with a caller."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from towpath._util.errors import InvalidValue, NotFound
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath.core.history import ActivityLogEntry
from towpath.core.instance import WorkflowState
from towpath.core.view import WorkflowInstance
from towpath.engine.notifications import call_best_effort
from towpath.formats.drafts import DefinitionSource
from towpath.formats.loading import load_definition, read_draft
from towpath.formats.writing import compute_definition_version, definition_to_dict
from towpath.model.definition import WorkflowDefinition
from towpath.model.nodes import CustomNode
from towpath.ports.protocols import ActivityLogStorage, InstanceIDPage, VersionConflictError
from towpath.validation import NodeRules

_encode = msgspec.json.Encoder().encode
_decode_instance = msgspec.json.Decoder(WorkflowInstance).decode
_decode_entry = msgspec.json.Decoder(ActivityLogEntry).decode


class _Row(msgspec.Struct, gc=False):
    version: int
    state: WorkflowState
    data: bytes


class InMemStateStorage:
    """A `StateStorage` in the memory of this process."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = {}
        self._ids: list[str] = []
        """Oldest first. A cursor is an index into this list, so a change of state does not shift the pages."""

    async def load(self, instance_id: str) -> WorkflowInstance | None:
        """Return a copy of the instance, or None if `instance_id` is unknown."""
        row = self._rows.get(instance_id)
        return None if row is None else _decode_instance(row.data)

    async def create(self, instance: WorkflowInstance) -> None:
        """Store a new `instance`. Raises `InvalidValue` if its ID exists."""
        self._insert(instance)

    async def save(self, instance: WorkflowInstance) -> None:
        """Store `instance` with the next version. Raises `NotFound` or `VersionConflictError`."""
        row = self._rows.get(instance.id)
        if row is None:
            raise NotFound(f"there is no instance {instance.id!r} to save; create it first")
        if row.version != instance.version:
            raise VersionConflictError(instance.id, instance.version, row.version)
        version = row.version + 1
        self._rows[instance.id] = _Row(version, instance.state, _encode(replace(instance, version=version)))

    async def list_instance_ids_by_state(
        self, state: WorkflowState, *, cursor: str | None = None, limit: int | None = None
    ) -> InstanceIDPage:
        """Return up to `limit` IDs in `state` from `cursor` on, oldest first. Raises `InvalidValue` for bad paging."""
        if limit is not None and limit < 1:
            raise InvalidValue(f"limit must be at least 1, not {limit!r}")
        if cursor is not None and not cursor.isdecimal():
            raise InvalidValue(f"cursor must be the next_cursor of a previous page, not {cursor!r}")
        ids: list[str] = []
        for index in range(int(cursor or 0), len(self._ids)):
            if self._rows[instance_id := self._ids[index]].state == state:
                if len(ids) == limit:
                    return InstanceIDPage(ids, str(index))
                ids.append(instance_id)
        return InstanceIDPage(ids)

    def to_json(self) -> list[dict[str, Any]]:
        """Return all instances as JSON values, oldest first."""
        return [msgspec.json.decode(row.data) for row in self._rows.values()]

    @classmethod
    def from_json(cls, data: Sequence[Mapping[str, Any]]) -> Self:
        """Restore the result of `to_json`. Raises `InvalidValue` for other `data`."""
        storage = cls()
        for instance in decode_snapshot(data, list[WorkflowInstance]):
            storage._insert(instance)
        return storage

    def _insert(self, instance: WorkflowInstance) -> None:
        if instance.id in self._rows:
            raise InvalidValue(f"instance {instance.id!r} already exists")
        self._rows[instance.id] = _Row(instance.version, instance.state, _encode(instance))
        self._ids.append(instance.id)


class _NoRules:
    """Accepts the custom nodes of a snapshot, which were validated when their definition was added."""

    config_type = None

    def validate(self, node: CustomNode, config: object, edges: object) -> tuple[()]:
        return ()


class InMemWorkflowRegistry:
    """A `WorkflowDefinitionRegistry` in memory, which validates against `limits` and the custom `node_types`."""

    def __init__(self, *, node_types: Mapping[str, NodeRules] | None = None, limits: Limits = DEFAULT_LIMITS) -> None:
        self._definitions: dict[str, WorkflowDefinition] = {}
        self._replaced_by_id: dict[str, dict[str, WorkflowDefinition]] = {}
        self._node_types = {} if node_types is None else node_types
        self._limits = limits

    async def load(self, definition_id: str) -> WorkflowDefinition | None:
        """Return the current version, or None if `definition_id` is unknown."""
        return self._definitions.get(definition_id)

    async def load_version(self, definition_id: str, version: str) -> WorkflowDefinition | None:
        """Return a `version` that `add` has replaced, or None."""
        return self._replaced_by_id.get(definition_id, {}).get(version)

    def add(self, definition: DefinitionSource) -> WorkflowDefinition:
        """Make `definition` the version that new instances start with, and return it. Running instances keep theirs.

        Raises:
            InvalidDefinition: `definition` is a path, mapping or draft that fails validation.
        """
        if not isinstance(definition, WorkflowDefinition):
            definition = load_definition(definition, node_types=self._node_types, limits=self._limits)
        if previous := self._definitions.get(definition.id):
            replaced = self._replaced_by_id.setdefault(definition.id, {})
            replaced[compute_definition_version(previous)] = previous
            replaced.pop(compute_definition_version(definition), None)
        self._definitions[definition.id] = definition
        return definition

    def remove(self, definition_id: str) -> bool:
        """Remove all versions of `definition_id`, and return whether there was one."""
        self._replaced_by_id.pop(definition_id, None)
        return self._definitions.pop(definition_id, None) is not None

    def has(self, definition_id: str) -> bool:
        """Return whether `definition_id` is registered."""
        return definition_id in self._definitions

    def to_json(self) -> list[dict[str, Any]]:
        """Return all definitions as JSON values. Replaced versions precede the current one."""
        return [
            definition_to_dict(definition)
            for current in self._definitions.values()
            for definition in (*self._replaced_by_id.get(current.id, {}).values(), current)
        ]

    @classmethod
    def from_json(
        cls,
        data: Sequence[Mapping[str, Any]],
        *,
        node_types: Mapping[str, NodeRules] | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> Self:
        """Restore the result of `to_json`, and revalidate all but custom nodes. Raises `InvalidValue` if malformed."""
        registry = cls(node_types=node_types, limits=limits)
        for document in decode_snapshot(data, list[dict[str, Any]]):
            draft = read_draft(document, limits)
            rules = {node.type_name: _NoRules() for node in draft.nodes.values() if isinstance(node, CustomNode)}
            registry.add(load_definition(draft, node_types=rules, limits=limits))
        return registry

    # This method is last, because its name shadows the builtin in the annotations below it.
    def list(self) -> list[WorkflowDefinition]:
        """Return the current version of each definition."""
        return [*self._definitions.values()]


class InMemActivityLogStorage:
    """An `ActivityLogStorage` in the memory of this process."""

    def __init__(self) -> None:
        self._entries: defaultdict[str, list[ActivityLogEntry | bytes]] = defaultdict(list)

    async def append(self, entry: ActivityLogEntry) -> None:
        """Add `entry` to the end of its instance's log."""
        # An entry without `detail` is immutable.
        self._entries[entry.instance_id].append(entry if entry.detail is None else _encode(entry))

    async def list_for_instance(self, instance_id: str) -> list[ActivityLogEntry]:
        """Return the entries of `instance_id`, oldest first."""
        return self._get_entries(instance_id)

    def to_json(self) -> list[dict[str, Any]]:
        """Return the entries of all instances as JSON values."""
        return [msgspec.to_builtins(entry) for instance_id in self._entries for entry in self._get_entries(instance_id)]

    @classmethod
    def from_json(cls, data: Sequence[Mapping[str, Any]]) -> Self:
        """Restore the result of `to_json`. Raises `InvalidValue` for other `data`."""
        storage = cls()
        for entry in decode_snapshot(data, list[ActivityLogEntry]):
            storage._entries[entry.instance_id].append(_encode(entry))
        return storage

    def _get_entries(self, instance_id: str) -> list[ActivityLogEntry]:
        return [_decode_entry(row) if isinstance(row, bytes) else row for row in self._entries.get(instance_id, ())]


class TappingActivityLogStorage:
    """Wraps the `ActivityLogStorage` `inner`, and calls `on_append` with each stored entry."""

    def __init__(
        self, inner: ActivityLogStorage, on_append: Callable[[ActivityLogEntry], Awaitable[None] | None]
    ) -> None:
        self._inner, self._on_append = inner, on_append

    async def append(self, entry: ActivityLogEntry) -> None:
        """Append `entry` to `inner`, then call `on_append`. Its exception is logged and does not fail the step."""
        await self._inner.append(entry)
        await call_best_effort([(self._on_append, entry)])

    async def list_for_instance(self, instance_id: str) -> Sequence[ActivityLogEntry]:
        """Return the entries of `instance_id` from `inner`."""
        return await self._inner.list_for_instance(instance_id)


def decode_snapshot[T](data: object, snapshot_type: type[T]) -> T:
    try:
        return msgspec.convert(data, snapshot_type)
    except msgspec.ValidationError as error:
        raise InvalidValue(f"data is not a result of to_json: {error}") from None
