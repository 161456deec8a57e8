"""Holds instance locks, and queues the triggers from port calls, which would deadlock if they waited for a lock."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from functools import partial
from itertools import islice

from msgspec import Struct, field

from towpath._util.logs import log
from towpath.core.instance import Instance
from towpath.core.plan import Plan
from towpath.engine.requests import Request
from towpath.ports.protocols import InstanceLock
from towpath.ports.records import PortState

_STEPS_BETWEEN_YIELDS = 100


class PortRequest(Request):
    """A request and its outcome. If several requests make up one step, the first one holds the step's outcome."""

    is_new: bool = False
    """Whether `instance_id` was just generated, so that there is nothing to load."""
    sequence_number: int = 0
    """If the trigger is stored as a pending item, the number of that item in its sender's record."""
    is_self_sent: bool = False
    """Whether that item is in the record of `instance_id` itself, because one of its port calls queued the trigger."""
    is_final: bool = False
    """Whether the trigger was saved or rejected, so that it must not be sent again."""
    error: BaseException | None = None
    is_error_reported: bool = False


class LockScope(Struct, eq=False):
    """The state of one acquisition of an instance's lock."""

    instance_id: str
    outer: LockScope | None
    """The scope of another instance, one of whose port calls opened this scope."""
    queue: deque[PortRequest] = field(default_factory=deque)
    is_open: bool = True
    saved: tuple[Instance, PortState, Plan] | None = None
    """What the previous step in this scope saved, which the next step therefore need not load."""
    awaited_ids: list[str] = []
    """The instances whose locks the port calls of this scope hold or wait for."""
    pending_source_ids: dict[str, None] = {}
    """The instances that have pending items, to be delivered once no lock is held."""
    step_start_index: int = 0
    attempt_start_index: int = 0
    """The earlier attempts of the current step filled `queue` between these two indexes."""
    rejected_numbers: set[int] = set()
    """The sequence numbers of the queued triggers that were rejected, so that no save removed their items."""

    def remove_duplicates(self) -> None:
        """A retried step calls the ports again, so a port that sends a trigger from its call sends it twice."""
        if self.attempt_start_index == self.step_start_index:
            return
        earlier_keys = set(map(_get_duplicate_key, islice(self.queue, self.step_start_index, self.attempt_start_index)))
        latest = [self.queue.pop() for _ in range(len(self.queue) - self.attempt_start_index)]
        self.queue.extend(request for request in reversed(latest) if _get_duplicate_key(request) not in earlier_keys)


class LockScopes:
    """The open lock scopes of one engine."""

    def __init__(
        self,
        lock: InstanceLock,
        run_queued: Callable[[PortRequest, LockScope], Awaitable[None]],
        deliver: Callable[[Iterable[str]], Awaitable[list[str]]],
    ) -> None:
        self._lock, self._run_queued, self._deliver = lock, run_queued, deliver
        self._current: ContextVar[LockScope | None] = ContextVar("towpath_lock_scope", default=None)
        self._open_by_id: dict[str, LockScope] = {}

    def try_enqueue(self, request: PortRequest) -> bool:
        """Queue `request` in its instance's open scope, if that scope directly or indirectly waits for this call."""
        if (target := self._open_by_id.get(request.instance_id)) is None or (scope := self._current.get()) is None:
            return False
        if scope is target or self._is_waiting_for(target, scope):
            target.queue.append(request)
            return True
        return False

    async def run_locked(self, instance_id: str, work: Callable[[LockScope], Awaitable[None]]) -> None:
        """Run `work` and the requests that it queues under the instance's lock. Then deliver their pending items."""
        outer = self._current.get()
        scope = LockScope(instance_id, outer := outer and _find_open_scope(outer))
        if outer:
            outer.awaited_ids.append(instance_id)
        try:
            await self._lock.with_lock(instance_id, partial(self._run_scope, scope, work))
        except Exception:
            await self.deliver_pending_items(scope.pending_source_ids)
            raise
        finally:
            if outer:
                outer.awaited_ids.remove(instance_id)
        if scope.pending_source_ids:
            await self.deliver_pending_items(scope.pending_source_ids)

    async def deliver_pending_items(self, source_ids: Iterable[str]) -> list[str]:
        """Deliver now and return the IDs for which that failed, or defer the delivery until the caller's scope ends."""
        if scope := _find_open_scope(self._current.get()):
            scope.pending_source_ids.update(dict.fromkeys(source_ids))
            return []
        return await self._deliver(source_ids)

    async def _run_scope(self, scope: LockScope, work: Callable[[LockScope], Awaitable[None]]) -> None:
        reset_token = self._current.set(scope)
        self._open_by_id[scope.instance_id] = scope
        try:
            await work(scope)
            step_count = 0
            while scope.queue:
                await self._run_queued(scope.queue.popleft(), scope)
                if (step_count := step_count + 1) % _STEPS_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)
        finally:
            scope.is_open = False
            # If a distributed lease has expired, another scope may have replaced this one.
            if self._open_by_id.get(scope.instance_id) is scope:
                del self._open_by_id[scope.instance_id]
            self._current.reset(reset_token)
            if scope.queue:
                message = "a call for %r was cancelled with %d triggers queued; recover() applies those that were saved"
                log.error(message, scope.instance_id, len(scope.queue))

    def _is_waiting_for(self, target: LockScope, scope: LockScope | None) -> bool:
        """Search the wait-for graph from `target` for `scope` or one of its outer scopes."""
        caller_scopes = set()
        while scope := _find_open_scope(scope):
            caller_scopes.add(scope)
            scope = scope.outer
        visited, stack = {target}, [target]
        while stack:
            if (scope := stack.pop()) in caller_scopes:
                return True
            awaited = {self._open_by_id[id] for id in scope.awaited_ids if id in self._open_by_id} - visited
            visited |= awaited
            stack += awaited
        return False


def _find_open_scope(scope: LockScope | None) -> LockScope | None:
    while scope and not scope.is_open:
        scope = scope.outer
    return scope


def _get_duplicate_key(request: PortRequest) -> object:
    ticket = getattr(request.trigger, "ticket", None)
    return (type(request.trigger), ticket) if ticket else request
