"""Defers background work for which this process lacks a capability, and finds the processes that have it."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from towpath._util.concurrency import BatchLoader
from towpath._util.errors import StoreError
from towpath._util.logs import log
from towpath.core.plan import ExecutionConfig, MissingCapability, format_capabilities, name_task_type
from towpath.services.jobs.handlers import Task
from towpath.storage import deferrals
from towpath.storage.database import Database, write_with_retry
from towpath.storage.deferrals import RequirementSet

_CHECK_INTERVAL_S = 1
_LOG_INTERVAL_S = 60


class Delegation:
    def __init__(self, database: Database, execution_config: ExecutionConfig, tasks: Mapping[str, Task]) -> None:
        self._database, self._execution_config, self._tasks = database, execution_config, tasks
        self._capable_process_lookups: BatchLoader[frozenset[str], bool] = BatchLoader(self._find_capable_processes)
        self._pending: dict[str, MissingCapability] = {}
        self._flush_task: asyncio.Task[None] | None = None
        self._next_check_s = 0.0
        self._next_log_s: dict[frozenset[str], float] = {}
        self.last_error: MissingCapability | None = None
        """The cause of the latest deferral."""

    def get_offered_capabilities(self) -> frozenset[str]:
        """Return an empty set unless this process can apply steps that need the application's code."""
        capabilities = self._execution_config.list_capabilities()
        return capabilities and capabilities.union(map(name_task_type, list(self._tasks)))

    def select_satisfied(self, requirement_sets: Sequence[RequirementSet]) -> list[RequirementSet]:
        capabilities = self._execution_config.list_capabilities() if requirement_sets else frozenset()
        return [requirement_set for requirement_set in requirement_sets if requirement_set.capabilities <= capabilities]

    async def has_capable_process(self, required: frozenset[str]) -> bool:
        return await self._capable_process_lookups.load(required)

    async def read_satisfiable_set_ids(self) -> frozenset[str]:
        """Return the IDs of the requirement sets that this process or another live one satisfies."""
        requirement_sets = await self._database.read(deferrals.read_requirement_sets(self._database.now_ms()))
        if not requirement_sets:
            return frozenset()
        live = [self._execution_config.list_capabilities(), *await self._read_live_capabilities()]
        return frozenset(
            requirement_set.id
            for requirement_set in requirement_sets
            if any(requirement_set.capabilities <= offered for offered in live)
        )

    def defer_instance(self, error: MissingCapability) -> None:
        self._pending[error.instance_id] = self.last_error = error
        self._flush_task = self._flush_task or asyncio.create_task(self._write_pending())

    async def defer_pending_messages(self, errors_by_seq: Mapping[int, MissingCapability]) -> None:
        self.last_error = next(iter(errors_by_seq.values()))
        now_ms = self._database.now_ms()
        await write_with_retry(self._database, partial(deferrals.defer_pending_messages, errors_by_seq, now_ms))
        self._database.notify_workers()

    async def flush(self) -> None:
        if self._flush_task:
            await asyncio.shield(self._flush_task)

    async def log_blocked_work(self, requirement_sets: Sequence[RequirementSet]) -> None:
        """Log the deferred work and restricted jobs that no live process can take."""
        if (now_s := time.monotonic()) < self._next_check_s:
            return
        self._next_check_s = now_s + _CHECK_INTERVAL_S
        own_capabilities = self._execution_config.list_capabilities()
        unsatisfied = {
            requirement_set.id: requirement_set
            for requirement_set in requirement_sets
            if not requirement_set.capabilities <= own_capabilities
        }
        if not unsatisfied:
            return
        blocked_requirements = {
            requirement_set.capabilities for requirement_set in unsatisfied.values() if requirement_set.has_deferrals
        }
        for set_id, task_type in await self._database.read(deferrals.list_restricted_task_types()):
            if set_id in unsatisfied:
                # A task type with no handler here may belong to a remote worker.
                handler = {name_task_type(task_type)} if task_type in self._tasks else set()
                blocked_requirements.add(unsatisfied[set_id].capabilities | handler)
        live = await self._read_live_capabilities() if blocked_requirements else []
        for required in blocked_requirements:
            if now_s >= self._next_log_s.get(required, 0) and not any(required <= offered for offered in live):
                self._next_log_s[required] = now_s + _LOG_INTERVAL_S
                log.warning(
                    "instances are waiting for a process that has %s, and no live process does: start such a worker",
                    format_capabilities(required),
                )

    async def _read_live_capabilities(self) -> list[frozenset[str]]:
        return await self._database.read(deferrals.read_live_capabilities(self._database.now_ms()))

    async def _find_capable_processes(self, requirements: Collection[frozenset[str]]) -> list[bool]:
        live = await self._read_live_capabilities()
        return [any(required <= offered for offered in live) for required in requirements]

    async def _write_pending(self) -> None:
        try:
            while self._pending:
                errors, self._pending = list(self._pending.values()), {}
                procedure = partial(deferrals.defer_instances, errors, self._database.now_ms())
                await write_with_retry(self._database, procedure)
                self._database.notify_workers()
        except StoreError as error:
            # The timers and commands are still stored, and are due again when their claims expire.
            log.error("cannot defer work to another process, will retry: %s", error)
        finally:
            self._flush_task = None
