"""Wakes the callers of `run.result()` when their instance has ended or stopped at an incident."""

import asyncio
from collections.abc import Callable

from towpath._util.errors import StoreError
from towpath.core.changes import Changes
from towpath.core.instance import TERMINAL_STATES
from towpath.core.view import WorkflowInstance, create_detached_view
from towpath.storage.database import Database
from towpath.storage.instances import list_stopped_instances

type Waiter = asyncio.Future[WorkflowInstance | None]
"""Its result is the instance after a commit of this process, or None if the caller must read it from the database."""

_POLL_BATCH_SIZE = 2000


class ResultWaiters:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiters: dict[str, list[Waiter]] = {}
        self._unpolled_ids: list[str] = []
        self._is_closed = False
        self.on_wait: Callable[[Waiter], None] | None = None

    def add(self, instance_id: str) -> Waiter:
        if self._is_closed:
            raise StoreError(f"the app was closed before instance {instance_id!r} had ended")
        waiter: Waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(instance_id, []).append(waiter)
        if self.on_wait:
            self.on_wait(waiter)
        return waiter

    def remove(self, instance_id: str, waiter: Waiter) -> None:
        waiters = self._waiters[instance_id]
        waiters.remove(waiter)
        if not waiters:
            del self._waiters[instance_id]

    def notify_commit(self, changes: Changes) -> None:
        instance = changes.instance
        if instance.incident_count or instance.state in TERMINAL_STATES:
            for waiter in self._waiters.get(instance.id, ()):
                if not waiter.done():
                    waiter.set_result(create_detached_view(instance))

    async def poll_once(self) -> None:
        """Detect the commits of other processes. Each poll checks one batch of waiters, to bound its cost."""
        self._unpolled_ids = self._unpolled_ids or list(self._waiters)
        batch = self._unpolled_ids[:_POLL_BATCH_SIZE]
        del self._unpolled_ids[:_POLL_BATCH_SIZE]
        if instance_ids := [id for id in batch if id in self._waiters]:
            for instance_id in await self._database.read(list_stopped_instances(instance_ids)):
                self._wake_waiters(instance_id)

    def close(self) -> None:
        self._is_closed = True
        for instance_id in self._waiters:
            self._wake_waiters(instance_id)

    def _wake_waiters(self, instance_id: str) -> None:
        for waiter in self._waiters.get(instance_id, ()):
            if not waiter.done():
                waiter.set_result(None)
