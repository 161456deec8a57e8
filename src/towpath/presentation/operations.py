"""Operations that both the command line and the server build from several calls of an `App`."""

import asyncio
from collections.abc import Iterator
from typing import Any

from towpath._util.concurrency import BlockingPortal
from towpath._util.text import check_name
from towpath.app.app import App
from towpath.app.run import Run
from towpath.compiler import compile_definition
from towpath.core.history import ActivityLogEntry
from towpath.formats.loading import ValidationResults, draw
from towpath.inputs.literals import has_literals, resolve_literals
from towpath.model.diagnostics import InvalidDefinition, ValidationError
from towpath.storage.listings import HISTORY_BATCH_SIZE, InstanceSummary, Page
from towpath.validation.handlers import check_handlers


def check_deployable(app: App, results: ValidationResults) -> list[ValidationError]:
    """Raise now what `app.deploy` would raise, so that no deployment is partial. Return the warnings about handlers."""
    handler_errors, warnings = check_handlers(results.definitions, app.settings.tasks)
    if errors := results.errors + handler_errors:
        raise InvalidDefinition(errors)
    for definition in results.definitions:
        # Compiling rejects a config that its node type cannot convert.
        compile_definition(definition, app.settings.execution_config)
    return warnings if app.settings.tasks else []


async def list_children(run: Run, limit: int, cursor: str | None) -> Page[InstanceSummary]:
    """Return a page of `run.children`, but raise `NotFound` for an unknown ID instead of returning an empty page."""
    page = await run.children(limit=limit, cursor=cursor)
    if not page.items:
        await run.instance()
    return page


async def draw_run(run: Run) -> str:
    """Draw `run` and the whole path that it has taken, in a thread. One page of its history is in memory at a time."""
    portal = BlockingPortal(asyncio.get_running_loop())

    def iterate_history() -> Iterator[ActivityLogEntry]:
        cursor = None
        while True:
            page = portal.wait_for(run.history_page(limit=HISTORY_BATCH_SIZE, cursor=cursor))
            yield from page.items
            if (cursor := page.next_cursor) is None:
                return

    definition, instance = await run.definition(), await run.instance()
    return await asyncio.to_thread(draw, definition, instance=instance, history=iterate_history())


async def resolve_start_variables(app: App, definition_id: str, variables: dict[str, Any]) -> dict[str, Any]:
    """Resolve the literals in `variables` by the declared input of the version that `app.start` uses."""
    if not has_literals(variables):
        return variables
    catalog = app.session().catalog
    version = await catalog.get_current_version(check_name(definition_id, "a definition id"))
    contract = (await catalog.load_plan(definition_id, version)).input
    return resolve_literals(variables, contract.schema if contract else None)
