"""Makes the services deterministic in a simulation: sequential IDs, and a fixed order of handlers."""

import asyncio
import heapq
from collections.abc import Collection
from contextvars import ContextVar
from itertools import count
from typing import Any

from towpath._util.concurrency import jitter_enabled
from towpath.core.changes import Changes
from towpath.engine.group_commit import GroupCommit
from towpath.engine.requests import Request
from towpath.services.jobs.attempt import Attempt
from towpath.services.result_waiters import Waiter

ID_PREFIX = "simulation-"
RUN_PREFIX = f"{ID_PREFIX}run"

current_simulation: ContextVar[SimulationState | None] = ContextVar("towpath_simulation", default=None)
"""Set for the handlers, subscribers and notifiers of a simulation."""
TIME_SLICE_S = 1.0

_QueueEntry = tuple[int, int, Attempt, asyncio.Future[None]]


class SimulationState:
    """The ID counters and creation order of a simulation. They outlive its sessions if it restarts."""

    def __init__(self) -> None:
        self.run_number = 1
        """Counts the simulations of a shared database, whose IDs must differ."""
        self.instance_indexes: dict[str, int] = {}
        """By instance ID, the order of creation. The fake clock gives many instances the same creation time."""
        self.job_indexes: dict[str, int] = {}
        """By ticket, the order of creation."""
        self._instance_numbers, self._seed_numbers = count(1), count(1)

    def create_instance_id(self, now_ms: int) -> str:
        return f"{RUN_PREFIX}{self.run_number:06}-{next(self._instance_numbers):06}"

    def create_seed(self) -> str:
        return f"{RUN_PREFIX}{self.run_number:06}-seed-{next(self._seed_numbers):06}"

    def enter_context(self) -> None:
        current_simulation.set(self)
        jitter_enabled.set(False)

    def record_order(self, changes: Changes) -> None:
        self.instance_indexes.setdefault(changes.instance.id, len(self.instance_indexes))
        for token in changes.created_jobs:
            self.job_indexes.setdefault(token.ticket, len(self.job_indexes))


class DrainingGroupCommit(GroupCommit):
    """A call returns after its follow-up steps, so that they do not race with the handler's next call."""

    async def call(self, *args: Any, **kwargs: Any) -> None:
        await super().call(*args, **kwargs)
        await self.drain()

    async def wake(self, instance_ids: Collection[str]) -> None:
        await super().wake(instance_ids)
        await self.drain()


class HandlerScheduler:
    """Runs handlers one at a time, in job creation order, and commits their outcomes once no handler is queued.

    A handler's time slice ends early when it waits for `run.result()` or exceeds `TIME_SLICE_S`, so handlers that wait
    for each other do not deadlock.
    """

    def __init__(self, simulation: SimulationState, writer: GroupCommit, concurrency: int) -> None:
        self._simulation, self._writer, self._concurrency = simulation, writer, concurrency
        self._loop = asyncio.get_running_loop()
        self._unsorted: list[tuple[Attempt, asyncio.Future[None]]] = []
        """The index of a job is recorded after its attempt is enqueued."""
        self._queue: list[_QueueEntry] = []
        self._tie_breakers = count()
        self._running: list[Attempt] = []
        self._outcomes: list[Request] | None = None
        """Buffered while handlers are queued."""
        self._yield_future: asyncio.Future[Waiter] | None = None
        self._suspended: list[tuple[Attempt, Waiter]] = []

    def enqueue(self, attempt: Attempt) -> asyncio.Future[None]:
        """The future resolves when the handler can start."""
        start_permit: asyncio.Future[None] = self._loop.create_future()
        self._unsorted.append((attempt, start_permit))
        return start_permit

    def submit(self, request: Request) -> None:
        if self._outcomes is not None and isinstance(request, Attempt):
            self._outcomes.append(request)
        else:
            self._writer.submit(request)

    def yield_time_slice(self, waiter: Waiter) -> None:
        """The current handler is blocked until `waiter` resolves."""
        if self._yield_future and not self._yield_future.done():
            self._yield_future.set_result(waiter)

    async def run_next(self) -> bool:
        """Run one time slice, or submit the buffered outcomes. Return False if there was nothing to do."""
        if (attempt := self._pop_resumed() or self._start_next()) is None:
            return self._flush_outcomes()
        if (runner := attempt.runner) is None:
            return True
        self._outcomes = self._outcomes or []
        yielded = self._yield_future = self._loop.create_future()
        await asyncio.wait([runner, yielded], timeout=TIME_SLICE_S, return_when=asyncio.FIRST_COMPLETED)
        self._yield_future = None
        if yielded.done():
            self._suspended.append((attempt, yielded.result()))
        elif not runner.done():
            self._flush_outcomes()
        return True

    def close(self) -> None:
        """Cancel the handlers that have not started."""
        self._flush_outcomes()
        for attempt, start_permit in (*self._unsorted, *(entry[2:] for entry in self._queue)):
            attempt.is_cancelled = True
            start_permit.cancel()

    def _flush_outcomes(self) -> bool:
        outcomes, self._outcomes = self._outcomes or [], None
        for outcome in outcomes:
            self._writer.submit(outcome)
        return bool(outcomes)

    def _pop_resumed(self) -> Attempt | None:
        for index, (attempt, waiter) in enumerate(self._suspended):
            if waiter.done():
                del self._suspended[index]
                return attempt
        return None

    def _start_next(self) -> Attempt | None:
        for attempt, start_permit in self._unsorted:
            job_index = self._simulation.job_indexes.get(attempt.job.token.ticket, 0)
            heapq.heappush(self._queue, (job_index, next(self._tie_breakers), attempt, start_permit))
        self._unsorted.clear()
        self._running = [attempt for attempt in self._running if attempt.runner]
        blocked_entries: list[_QueueEntry] = []
        started = None
        while self._queue and started is None and len(self._running) < self._concurrency:
            *_, attempt, start_permit = entry = heapq.heappop(self._queue)
            if start_permit.cancelled():
                continue
            if sum(other.task is attempt.task for other in self._running) == attempt.task.concurrency:
                blocked_entries.append(entry)
            else:
                start_permit.set_result(None)
                self._running.append(started := attempt)
        for entry in blocked_entries:
            heapq.heappush(self._queue, entry)
        return started
