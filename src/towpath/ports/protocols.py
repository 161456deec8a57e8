"""The ports: the interfaces that an application implements for `WorkflowEngineBuilder`."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from msgspec import Struct

from towpath._util.errors import TowpathError
from towpath._util.result_struct import ResultStruct
from towpath._util.time import Slot
from towpath.core.changes import EventNodeDepartureReason, OutboxEvent
from towpath.core.history import ActivityLogEntry
from towpath.core.instance import WorkflowState
from towpath.core.view import WorkflowInstance
from towpath.engine.notifications import EngineErrorHandler, EngineNotifier
from towpath.model.definition import WorkflowDefinition
from towpath.model.nodes import WorkflowNode


class VersionConflictError(TowpathError):
    """`StateStorage.save` raises this if the stored `actual_version` of `instance_id` is not `expected_version`."""

    def __init__(self, instance_id: str, expected_version: int | None = None, actual_version: int | None = None):
        versions = "" if expected_version is None else f": expected version {expected_version}, found {actual_version}"
        super().__init__(f"instance {instance_id!r} was modified concurrently{versions}")
        self.instance_id = instance_id
        self.expected_version = expected_version
        self.actual_version = actual_version


class InstanceIDPage(ResultStruct, frozen=True):
    """A page of instance `ids`. `next_cursor` is the opaque cursor of the next page, or None on the last page."""

    ids: list[str]
    next_cursor: str | None = None


class StateStorage(Protocol):
    """Stores instances, with optimistic concurrency control. Test yours with `testing.StateStorageContract`."""

    async def load(self, instance_id: str, /) -> WorkflowInstance | None:
        """Return a copy of the instance that later saves do not modify, or None if `instance_id` is unknown."""

    async def create(self, instance: WorkflowInstance, /) -> None:
        """Store a new `instance` with the version that it has. Raise an exception if its ID exists."""

    async def save(self, instance: WorkflowInstance, /) -> None:
        """Store `instance` with `instance.version + 1`. Raise an exception if its ID does not exist.

        Raises:
            VersionConflictError: The stored version is not `instance.version`.
        """

    async def list_instance_ids_by_state(
        self, state: WorkflowState, /, *, cursor: str | None = None, limit: int | None = None
    ) -> InstanceIDPage:
        """Return at most `limit` IDs of instances in `state`. `cursor` is the previous page's `next_cursor`."""


class TaskDispatcher(Protocol):
    """Sends jobs to the application's workers."""

    def dispatch(
        self, instance_id: str, ticket: str, task_type: str, payload: dict[str, Any], context: dict[str, Any], /
    ) -> Awaitable[None] | None:
        """Send a job of `task_type` to a worker, which reports its outcome with `instance_id` and `ticket`.

        `payload` has the node's `payloadVariables`, and `context` all variables. The call precedes the save, so it
        may be repeated with the same ticket. An exception is a fault of the instance.
        """


class WorkflowDefinitionRegistry(Protocol):
    """Provides definitions. An optional `async load_version(definition_id, version)` returns a replaced one or None."""

    async def load(self, definition_id: str, /) -> WorkflowDefinition | None:
        """Return the current version of the definition, or None if `definition_id` is unknown."""


class ActivityLogStorage(Protocol):
    """Stores the history of instances. Test yours with `testing.ActivityLogStorageContract`."""

    async def append(self, entry: ActivityLogEntry, /) -> None:
        """Add `entry` to the end of its instance's log."""

    async def list_for_instance(self, instance_id: str, /) -> Sequence[ActivityLogEntry]:
        """Return the entries of `instance_id` in the order in which they were appended."""


class InstanceLock(Protocol):
    """Serializes the steps of each instance. Test yours with `testing.InstanceLockContract`."""

    async def with_lock[T](self, instance_id: str, work: Callable[[], Awaitable[T]], /) -> T:
        """Await `work()` while holding the lock of `instance_id`, and return its result or raise its exception."""


class DistributedLockHandle(Protocol):
    """An acquired lease on the lock of one instance."""

    @property
    def renew_interval_ms(self) -> float:
        """The time between two calls of `renew`. It must be greater than 0."""

    async def renew(self) -> None:
        """Extend the lease. Raise an exception if it has been lost."""

    async def release(self) -> None:
        """Release the lock. An exception is logged."""


class DistributedLockAdapter(Protocol):
    """Locks instances across processes."""

    async def acquire(self, instance_id: str, /) -> DistributedLockHandle:
        """Wait for the lock of `instance_id`, and return its lease."""


class RetryPolicy(Protocol):
    """Decides whether and when a failed operation is retried."""

    def next_delay_ms(self, attempt: int, /) -> float | None:
        """Return the delay after the failed `attempt`, counted from 1, or None to stop retrying."""


class EventBus(Protocol):
    """The destination of `create_event_bus_engine_notifier`."""

    def emit(self, event_name: str, payload: Any, /) -> Awaitable[None] | None:
        """Send `payload` to the subscribers of `event_name`."""


class Outbox(Protocol):
    """Receives outbox events after their step is saved."""

    def publish(self, event: OutboxEvent, /) -> Awaitable[None] | None:
        """Called at least once for each `event`. After an exception, the event stays pending."""


class EventNodeEnteredContext(Struct, frozen=True, kw_only=True):
    """A token that has begun to wait at `node`. `context` has its variables, and `timer` its due time, if any."""

    instance_id: str
    token_id: str
    ticket: str
    node: WorkflowNode
    context: dict[str, Any]
    timer: Slot | None = None


class EventNodeLeftContext(Struct, frozen=True, kw_only=True):
    """A token that has stopped waiting at `node`. `data` is what `on_event_node_entered` returned for it."""

    instance_id: str
    token_id: str
    ticket: str
    node: WorkflowNode
    reason: EventNodeDepartureReason
    data: dict[str, Any] | None = None


class EventNodeLifecycleHook(Protocol):
    """Arms and disarms an external timer or subscription for each token at an EVENT, a WAIT or a custom node.

    Both methods are called before the save, and an exception is a fault of the instance. An optional
    `on_event_node_restored(context)` reverts `on_event_node_left` if the step is not saved.
    """

    def on_event_node_entered(
        self, context: EventNodeEnteredContext, /
    ) -> Awaitable[dict[str, Any] | None] | dict[str, Any] | None:
        """Arm the wait in `context`. Return JSON data to save in the instance's `external_data`, or None."""

    def on_event_node_left(self, context: EventNodeLeftContext, /) -> Awaitable[None] | None:
        """Disarm the wait in `context`."""


class Ports(Struct, frozen=True, kw_only=True):
    """The ports of one engine."""

    storage: StateStorage
    dispatcher: TaskDispatcher
    notifier: EngineNotifier
    lock: InstanceLock
    error_handler: EngineErrorHandler
    activity_log: ActivityLogStorage
    registry: WorkflowDefinitionRegistry
    save_retry_policy: RetryPolicy
    hook: EventNodeLifecycleHook
    outbox: Outbox | None
    clock_ms: Callable[[], int]


class CycleFiring(Struct):
    """What a scheduler and the engine exchange about a timer cycle, across the application's `on_fire` callback."""

    instance_id: str
    ticket: str
    slot: Slot
    next_slot: Slot | None
    """The scheduler's next occurrence. The token stores it, so a restart neither repeats nor skips one."""
    needs_retry: bool = False
    """Set by the engine if the step was not saved."""


current_cycle_firing: ContextVar[CycleFiring | None] = ContextVar("towpath_cycle_firing", default=None)
