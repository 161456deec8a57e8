"""Routes that list and count the instances that match a filter."""

from typing import Annotated

from litestar import Controller
from litestar.di import NamedDependency, Provide
from litestar.params import FromQuery, QueryParameter, SkipValidation
from msgspec import Struct

from towpath.core.instance import WorkflowState
from towpath.server.api.base import (
    API_PATH,
    Cursor,
    IdentifierFilter,
    InjectedApp,
    Limit,
    get_or_head,
    identifier_parameter,
)
from towpath.storage.listings import InstanceSummary, Page
from towpath.storage.search.filters import InstanceFilter, parse_label_filter

InjectedFilter = NamedDependency[SkipValidation[InstanceFilter]]

_TIME_FORMAT = "an ISO 8601 date or time, in UTC by default, or milliseconds since 1970."
_LOWER_BOUND, _UPPER_BOUND = f"Inclusive: {_TIME_FORMAT}", f"Exclusive: {_TIME_FORMAT}"


class InstanceCount(Struct):
    count: int


def _provide_filter(
    # Litestar reserves the parameter name `state`.
    state_filter: Annotated[WorkflowState | None, QueryParameter(name="state")] = None,
    definition_id: Annotated[str | None, identifier_parameter(name="definitionID")] = None,
    version: Annotated[str | None, identifier_parameter(name="definitionVersion")] = None,
    incidents: FromQuery[bool] = False,
    label: Annotated[tuple[str, ...], QueryParameter(description="name=value. Repeat it for more labels.")] = (),
    requester: IdentifierFilter = None,
    node_id: Annotated[str | None, identifier_parameter(name="nodeID")] = None,
    id_prefix: Annotated[str | None, identifier_parameter(name="idPrefix")] = None,
    created_after: Annotated[str | None, QueryParameter(name="createdAfter", description=_LOWER_BOUND)] = None,
    created_before: Annotated[str | None, QueryParameter(name="createdBefore", description=_UPPER_BOUND)] = None,
    ended_after: Annotated[str | None, QueryParameter(name="endedAfter", description=_LOWER_BOUND)] = None,
    ended_before: Annotated[str | None, QueryParameter(name="endedBefore", description=_UPPER_BOUND)] = None,
) -> InstanceFilter:
    return InstanceFilter(
        state=state_filter,
        definition_id=definition_id,
        definition_version=version,
        with_incidents=incidents,
        labels=parse_label_filter(label),
        requester=requester,
        node_id=node_id,
        id_prefix=id_prefix,
        created_after=created_after,
        created_before=created_before,
        ended_after=ended_after,
        ended_before=ended_before,
    )


class SearchController(Controller):
    path = API_PATH
    tags = ("instances",)
    dependencies = {"filters": Provide(_provide_filter, sync_to_thread=False)}  # noqa: RUF012

    @get_or_head("/instances")
    async def list_instances(
        self, app: InjectedApp, filters: InjectedFilter, limit: Limit = 100, cursor: Cursor = None
    ) -> Page[InstanceSummary]:
        """List the instances that match all filters, newest first."""
        return await app.instances(limit=limit, cursor=cursor, **filters)

    # The path /instances/count would hide the instance with that ID.
    @get_or_head("/instance-count")
    async def count_instances(self, app: InjectedApp, filters: InjectedFilter) -> InstanceCount:
        """Count the instances that match all filters."""
        return InstanceCount(await app.count_instances(**filters))
