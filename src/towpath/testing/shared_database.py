"""Isolates simulations from real work and from each other in a database that outlives them."""

from contextlib import suppress
from typing import NoReturn

from towpath._util.errors import InvalidValue
from towpath.app.app import App
from towpath.app.run import read_all_pages
from towpath.core.faults import Refused
from towpath.core.instance import WorkflowState
from towpath.formats.drafts import DefinitionSource
from towpath.formats.loading import load_definition
from towpath.formats.writing import definition_to_dict
from towpath.services.simulation import ID_PREFIX, RUN_PREFIX
from towpath.storage import simulations
from towpath.storage.definitions import Deployment

_DESCRIPTION_MARKER = "(Deployed by a simulation.)"


class SharedDatabase:
    def __init__(self, app: App) -> None:
        self._app = app
        self._started_ms = 0
        self._versions: list[tuple[str, str]] = []

    async def open(self) -> None:
        """Reject a database with real work, because the fake clock, handlers and deployments affect all of it."""
        app, database = self._app, self._app.session().database
        states = (WorkflowState.WAITING, WorkflowState.DRAFT)
        live_instances = [instance for state in states for instance in await read_all_pages(app.instances, state=state)]
        for instance in live_instances:
            root_id, parent_id = instance.id, instance.parent_id
            while parent_id:
                root_id, parent_id = parent_id, (await app.run(parent_id).instance()).parent_id
            # A handler can start an instance under an ID that it chooses, but the seed is always the simulation's.
            seed = (await app.session().read(root_id)).instance.origin.seed
            if not (root_id.startswith(ID_PREFIX) or seed.startswith(ID_PREFIX)):
                _reject_database(f"the live instance {instance.id!r}, whose timers the fake clock would fire")
        for deployment in await app.deployments():
            definition = await app.definition(deployment.id, deployment.version)
            if not (definition.description or "").endswith(_DESCRIPTION_MARKER):
                _reject_database(f"the definition {deployment.id!r}, which a simulation could start or replace")
            self._versions.append((deployment.id, deployment.version))
        if (name := await database.read(simulations.find_buffered_message_name())) is not None:
            _reject_database(f"the kept message {name!r}, which a simulation could consume")
        self._started_ms = database.now_ms()
        await self._remove_starts()  # A simulation that was killed has left its starts.
        await database.write(simulations.delete_all_message_ids())
        for instance in live_instances:
            with suppress(Refused):  # A child is already cancelled with its parent.
                await app.run(instance.id).cancel("a later simulation began")

    async def get_next_run_number(self) -> int:
        last_id = await self._app.session().database.read(simulations.find_last_instance_id(RUN_PREFIX))
        return int(last_id.removeprefix(RUN_PREFIX).partition("-")[0]) + 1 if last_id else 1

    async def deploy(self, source: DefinitionSource) -> Deployment:
        """Add a marker that makes this a separate version, so that a real deployment of the file replaces it."""
        app, config = self._app, self._app.settings.execution_config
        definition = load_definition(
            source, node_types=app.node_handlers, limits=config.limits, has_custom_evaluator=config.has_custom_evaluator
        )
        description = f"{definition.description or ''} {_DESCRIPTION_MARKER}".lstrip()
        deployment = await app.deploy(definition_to_dict(definition) | {"description": description}, activate=True)
        self._versions.append((deployment.id, deployment.version))
        return deployment

    async def close(self) -> None:
        """Delete the starts and buffered messages, which would affect later work. Instances remain for inspection."""
        if self._app.opened:
            await self._remove_starts()
            database = self._app.session().database
            await database.write(simulations.delete_buffered_messages(self._started_ms, database.now_ms()))

    async def _remove_starts(self) -> None:
        await self._app.session().database.write(simulations.delete_start_subscriptions(self._versions))


def _reject_database(content: str) -> NoReturn:
    raise InvalidValue(f"the database holds {content}; give simulations a database of their own")
