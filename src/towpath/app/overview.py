"""`app.overview`: aggregate queries and bulk retries for operators."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import batched
from typing import Any

from towpath._util.errors import NotFound
from towpath._util.text import check_actor_name, check_name
from towpath._util.values import to_variables
from towpath.app.run import Run, read_all_pages
from towpath.app.session import Session
from towpath.core.faults import Refused, StaleTrigger
from towpath.core.history import ActivityLogEntry
from towpath.core.triggers import RetryIncidents
from towpath.core.view import OpenIncident, create_view
from towpath.storage import listings, overview
from towpath.storage.database import Procedure
from towpath.storage.listings import Page
from towpath.storage.rows import CachedInstance

_RETRY_BATCH_SIZE = 200


class Overview:
    """Queries over all instances, and retries of their incidents."""

    def __init__(self, get_session: Callable[[], Session]) -> None:
        self._get_session = get_session

    async def definitions(self) -> list[overview.DefinitionOverview]:
        """Return each deployed definition, with its instance counts by state and its number of open incidents."""
        return await self._read(overview.list_definitions())

    async def tokens_at(self, definition_id: str, version: str | None = None) -> dict[str, int]:
        """Return the number of live tokens by node ID, including those at boundary events and incidents."""
        catalog = self._get_session().catalog
        check_name(definition_id, "a definition id")
        version = check_name(version, "a version") if version else await catalog.get_current_version(definition_id)
        await catalog.load_plan(definition_id, version)  # This raises NotFound for an unknown version.
        return await self._read(overview.count_tokens(definition_id, version))

    async def incident_groups(self) -> list[overview.IncidentGroup]:
        """Return the open incidents grouped by definition, node and code, largest group first."""
        return await self._read(overview.list_incident_groups())

    async def incidents(
        self, definition_id: str, node_id: str, code: str, *, limit: int = 100, cursor: str | None = None
    ) -> Page[OpenIncident]:
        """Return a page of the incidents of one group, newest first."""
        page = await self._read(overview.list_group_incidents(definition_id, node_id, code, limit, cursor))
        instances_by_id = await self._get_session().instance_store.read({row.instance_id for row in page.items})
        open_incidents = {
            (id, incident.ticket): incident
            for id, stored in instances_by_id.items()
            if isinstance(stored, CachedInstance)
            for incident in create_view(stored.instance).incidents
        }
        incidents = [incident for row in page.items if (incident := open_incidents.get((row.instance_id, row.ticket)))]
        return Page(incidents, page.next_cursor)

    async def retry_incident(
        self, instance_id: str, ticket: str, context: Any = None, *, actor: str | None = None
    ) -> None:
        """Like `run.retry`, for the incident at `ticket`. Raises `StaleTrigger` if it is no longer open."""
        variables = to_variables(context, self._get_session().settings.execution_config.limits)
        retry = RetryIncidents(variables, None, check_name(ticket, "a ticket"), check_actor_name(actor))
        await Run(self._get_session, check_name(instance_id, "an instance id")).trigger(retry)

    async def retry_group(
        self,
        definition_id: str,
        node_id: str,
        code: str,
        context: Any = None,
        *,
        actor: str | None = None,
        newest_ms: int | None = None,
        max_count: int | None = None,
    ) -> int:
        """Retry each incident of one group once, with `context` merged into its variables. Return their count.

        To retry only the incidents that an `IncidentGroup` counted, pass its `newest_ms`, and its `count` as
        `max_count`. Later incidents are skipped. If more than `max_count` remain, `Refused` is raised.
        """
        # Invalid arguments are rejected even if the group is empty.
        variables = to_variables(context, self._get_session().settings.execution_config.limits)
        actor = check_actor_name(actor)
        list_page = partial(overview.list_group_incidents, definition_id, node_id, code, listings.MAX_PAGE_SIZE)
        rows = await read_all_pages(lambda cursor: self._read(list_page(cursor)))
        incidents = [row for row in rows if newest_ms is None or row.opened_ms <= newest_ms]
        # An incident can commit after the group was counted, with an earlier timestamp.
        if max_count is not None and len(incidents) > max_count:
            raise Refused(f"the group has {len(incidents):,} incidents now, not {max_count:,}; none was retried")
        retry_count = 0
        for batch in batched(incidents, _RETRY_BATCH_SIZE, strict=False):
            retries = (self.retry_incident(row.instance_id, row.ticket, variables, actor=actor) for row in batch)
            for failure in await asyncio.gather(*retries, return_exceptions=True):
                if failure is None:
                    retry_count += 1
                elif not isinstance(failure, StaleTrigger | NotFound):
                    raise failure
        return retry_count

    async def lags(self) -> overview.Lags:
        """Return how long the oldest ready jobs and due timers have been waiting."""
        return await self._read(overview.read_lags(self._get_session().database.now_ms()))

    async def recent_history(
        self, instance_id: str, *, limit: int = 100, cursor: str | None = None
    ) -> Page[ActivityLogEntry]:
        """Return the history entries of an instance's last `limit` steps. `next_cursor` leads to earlier steps."""
        id = check_name(instance_id, "an instance id")
        return await self._read(listings.list_history(id, limit, cursor, backwards=True))

    async def _read[T](self, procedure: Procedure[T]) -> T:
        return await self._get_session().database.read(procedure)
