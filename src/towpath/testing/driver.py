"""The interface between a simulation and an engine front end, and its implementation for `App`."""

import os
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from towpath._util.errors import InvalidValue
from towpath._util.limits import Limits
from towpath.app.app import App, create_simulated_app
from towpath.app.run import read_all_pages
from towpath.core.history import ActivityLogEntry
from towpath.core.triggers import Trigger
from towpath.core.view import WorkflowInstance
from towpath.formats.drafts import DefinitionSource
from towpath.model.definition import WorkflowDefinition
from towpath.nodes.activities.user_task import compute_ticket_revision
from towpath.storage.urls import resolve_url
from towpath.testing.shared_database import SharedDatabase
from towpath.testing.thread_context import propagate_simulation_to_threads

type DatabaseUrl = str | os.PathLike[str]

_MEMORY_URL = "memory://"


class Driver(Protocol):
    now_ms: int
    """The fake clock. Only the simulation sets it."""
    limits: Limits

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def deploy(self, source: DefinitionSource) -> WorkflowDefinition: ...

    async def start(self, definition_id: str, context: Any, at: str | None, labels: dict[str, str] | None) -> str:
        """Return the ID of the new instance."""

    async def trigger(self, instance_id: str, trigger: Trigger) -> None:
        """Raise `Refused` if the trigger does not apply."""

    async def send(self, name: str, key: str | int | None, payload: Any, id: str | None) -> None: ...

    async def signal(self, name: str, payload: Any) -> None: ...

    async def run_until_idle(self) -> int | None:
        """Run all work that is due at `now_ms`, and return the due time of the next timer or retry."""

    async def end_step(self) -> None:
        """Called between steps, while the engine is idle. A driver that restarts does so here."""

    async def read_tree(self, instance_id: str) -> list[WorkflowInstance]:
        """Return the instance and then its descendants, oldest first."""

    async def read_history(self, instance_id: str) -> list[ActivityLogEntry]: ...

    async def get_revision(self, instance_id: str, ticket: str) -> str: ...


class AppDriver:
    def __init__(self, real_app: App | None, db: DatabaseUrl | None, restart: bool) -> None:
        self.now_ms = 0
        self._url = None if db is None else resolve_url(db)
        if restart and self._url == _MEMORY_URL:
            raise InvalidValue("a restart would empty memory://; name a file, or no database for a temporary one")
        self._restart = restart
        self._cleanup = AsyncExitStack()
        self.app, self._state = create_simulated_app(real_app, lambda: self.now_ms)
        self._shared = SharedDatabase(self.app) if self._url not in (None, _MEMORY_URL) else None
        self.limits = self.app.settings.execution_config.limits

    async def open(self) -> None:
        async with AsyncExitStack() as cleanup:
            if self._url:
                self.app.settings.url = self._url
            elif self._restart:
                directory = cleanup.enter_context(TemporaryDirectory(prefix="towpath-"))
                self.app.settings.url = resolve_url(Path(directory, "simulation.db"))
            cleanup.enter_context(propagate_simulation_to_threads())
            await self.app.open(work=False)
            cleanup.push_async_callback(self.app.close)
            if self._shared:
                await self._shared.open()
                self._state.run_number = await self._shared.get_next_run_number()
                cleanup.push_async_callback(self._shared.close)
            self.app.session().start_work()
            self._cleanup = cleanup.pop_all()

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def deploy(self, source: DefinitionSource) -> WorkflowDefinition:
        deployment = await (self._shared or self.app).deploy(source)
        return await self.app.definition(deployment.id, deployment.version)

    async def start(self, definition_id: str, context: Any, at: str | None, labels: dict[str, str] | None) -> str:
        return (await self.app.start(definition_id, context, at=at, labels=labels)).id

    async def trigger(self, instance_id: str, trigger: Trigger) -> None:
        await self.app.run(instance_id).trigger(trigger)

    async def send(self, name: str, key: str | int | None, payload: Any, id: str | None) -> None:
        await self.app.send(name, key=key, payload=payload, id=id)

    async def signal(self, name: str, payload: Any) -> None:
        await self.app.signal(name, payload)

    async def run_until_idle(self) -> int | None:
        session = self.app.session()
        await session.run_due_work()
        return session.scheduler.next_due_ms

    async def end_step(self) -> None:
        if self._restart:
            await self.app.close()
            await self.app.open(work=True)

    async def read_tree(self, instance_id: str) -> list[WorkflowInstance]:
        tree = [await self.app.run(instance_id).instance()]
        for member in tree:
            for child in await read_all_pages(self.app.run(member.id).children):
                tree.append(await self.app.run(child.id).instance())
        return [tree[0], *sorted(tree[1:], key=lambda member: self._state.instance_indexes.get(member.id, 0))]

    async def get_revision(self, instance_id: str, ticket: str) -> str:
        return compute_ticket_revision((await self.app.session().read(instance_id)).instance, ticket)

    async def read_history(self, instance_id: str) -> list[ActivityLogEntry]:
        return await self.app.run(instance_id).history()
