"""Routes that start, read and modify instances, and complete their user tasks."""

from typing import Any, ClassVar

from litestar import Controller, post
from litestar.openapi import ResponseSpec
from litestar.params import FromQuery, JSONBody
from msgspec import Struct

from towpath.app.inbox import InboxItem
from towpath.core.history import ActivityLogEntry
from towpath.core.view import WorkflowInstance
from towpath.model.base import Identifier, Record
from towpath.presentation import operations
from towpath.server.access import act_as_caller
from towpath.server.api.base import (
    API_PATH,
    ApiRequest,
    ApiResponse,
    Cursor,
    IdentifierFilter,
    InjectedApp,
    Limit,
    PathSegment,
    Variables,
    get_or_head,
)
from towpath.server.requests import encode_path_segment
from towpath.storage.listings import InstanceSummary, JobStatus, Page

Labels = dict[str, str | int | float | bool | None]


class Start(Record, frozen=True, kw_only=True):
    keeps_literals: ClassVar[bool] = True
    definition_id: Identifier
    context: Variables | None = None
    id: Identifier | None = None
    at: Identifier | None = None
    requester: Identifier | None = None
    beneficiary: Identifier | None = None
    labels: Labels | None = None


class Started(Struct):
    id: str
    created: bool


class _BodyWithActor(Record, frozen=True, kw_only=True):
    actor: Identifier | None = None


class Cancellation(_BodyWithActor, frozen=True, kw_only=True):
    reason: str | None = None


class Repair(_BodyWithActor, frozen=True, kw_only=True):
    node_id: Identifier | None = None
    context: Variables | None = None


class Assignment(_BodyWithActor, frozen=True, kw_only=True):
    variables: Variables


class LabelUpdate(_BodyWithActor, frozen=True, kw_only=True):
    labels: Labels


class Submission(Record, frozen=True, kw_only=True):
    context: Variables | None = None


class Action(_BodyWithActor, frozen=True, kw_only=True):
    ticket: Identifier
    action: Identifier
    data: Any = None
    groups: tuple[Identifier, ...] = ()
    revision: str | None = None


class InstanceController(Controller):
    path = f"{API_PATH}/instances"
    tags = ("instances",)

    @post(responses={200: ResponseSpec(Started, False, "This ID was already started with the same input.")})
    async def start_instance(self, request: ApiRequest, data: JSONBody[Start]) -> ApiResponse[Started]:
        """Start an instance, and respond once it is committed."""
        # This is the hot path, so it avoids the cost of resolving the dependency `app`.
        requester = request.auth.resolve_actor(data.requester).actor
        context = await operations.resolve_start_variables(request.towpath_app, data.definition_id, data.context or {})
        run = await request.towpath_app.start(
            data.definition_id,
            context,
            id=data.id,
            at=data.at,
            requester=requester,
            beneficiary=data.beneficiary,
            labels=data.labels,
        )
        headers = {"location": f"{request.mount_prefix}{API_PATH}/instances/{encode_path_segment(run.id)}"}
        return ApiResponse(Started(run.id, run.created), status_code=201 if run.created else 200, headers=headers)

    @get_or_head("/{id:str}")
    async def get_instance(self, app: InjectedApp, id: PathSegment) -> WorkflowInstance:
        """Return the state, variables, waiting tokens and incidents of an instance."""
        return await app.run(id).instance()

    @get_or_head("/{id:str}/history")
    async def get_history(
        self, app: InjectedApp, id: PathSegment, limit: Limit = 100, cursor: Cursor = None
    ) -> Page[ActivityLogEntry]:
        """List history entries, oldest first. `limit` counts steps, and a step has several entries."""
        return await app.run(id).history_page(limit=limit, cursor=cursor)

    @get_or_head("/{id:str}/children")
    async def list_children(
        self, app: InjectedApp, id: PathSegment, limit: Limit = 100, cursor: Cursor = None
    ) -> Page[InstanceSummary]:
        """List the child instances that SUBPROCESS nodes have started."""
        return await operations.list_children(app.run(id), limit, cursor)

    @get_or_head("/{id:str}/jobs")
    async def list_jobs(self, app: InjectedApp, id: PathSegment) -> Page[JobStatus]:
        """List the open jobs of an instance, on one page."""
        if not (jobs := await app.run(id).jobs()):
            await app.run(id).instance()  # An unknown ID must give 404 instead of an empty page.
        return Page(jobs)

    @get_or_head("/{id:str}/diagram.svg", media_type="image/svg+xml")
    async def draw_instance(self, app: InjectedApp, id: PathSegment) -> bytes:
        """Return the diagram of an instance, with the path taken and the active tokens."""
        return (await operations.draw_run(app.run(id))).encode()

    @post("/{id:str}/cancel", status_code=204, operation_id="cancel")
    async def cancel_instance(self, request: ApiRequest, id: PathSegment, data: JSONBody[Cancellation]) -> None:
        """Cancel an instance, with all its jobs, timers and subscriptions."""
        await request.towpath_app.run(id).cancel(data.reason, actor=request.auth.resolve_actor(data.actor).actor)

    @post("/{id:str}/retry", status_code=204, operation_id="retry")
    async def retry_incidents(self, request: ApiRequest, id: PathSegment, data: JSONBody[Repair]) -> None:
        """Merge `context` into the variables, then retry every incident, or those at `nodeID`."""
        actor = request.auth.resolve_actor(data.actor).actor
        await request.towpath_app.run(id).retry(data.node_id, data.context, actor=actor)

    @post("/{id:str}/variables", status_code=204)
    async def set_variables(self, request: ApiRequest, id: PathSegment, data: JSONBody[Assignment]) -> None:
        """Set the given variables. Other variables keep their values."""
        actor = request.auth.resolve_actor(data.actor).actor
        await request.towpath_app.run(id).set_variables(data.variables, actor=actor)

    @post("/{id:str}/labels", status_code=204)
    async def set_labels(self, request: ApiRequest, id: PathSegment, data: JSONBody[LabelUpdate]) -> None:
        """Set the given labels, and remove those whose value is null. Other labels keep their values."""
        await request.towpath_app.run(id).set_labels(data.labels, actor=request.auth.resolve_actor(data.actor).actor)

    @post("/{id:str}/submit", status_code=204, operation_id="submit")
    async def submit_draft(self, app: InjectedApp, id: PathSegment, data: JSONBody[Submission]) -> None:
        """Start a DRAFT child instance."""
        await app.run(id).submit(data.context)

    @post("/{id:str}/act", status_code=204, operation_id="act")
    async def complete_user_task(self, request: ApiRequest, id: PathSegment, data: JSONBody[Action]) -> None:
        """Take an action at a user task (a STATE node). `ticket` and `revision` come from its inbox item."""
        caller = request.auth.resolve_actor(data.actor, data.groups)
        await act_as_caller(caller, request.towpath_app.run(id), data.ticket, data.action, data.data, data.revision)


@get_or_head(f"{API_PATH}/inbox", tags=["mail"])
async def read_inbox(
    request: ApiRequest,
    limit: Limit = 100,
    cursor: Cursor = None,
    assignee: IdentifierFilter = None,
    group: FromQuery[tuple[Identifier, ...]] = (),
) -> Page[InboxItem]:
    """List the user tasks that a user may act on, oldest first. A token holder who names no user gets all of them."""
    caller = request.auth.resolve_actor(assignee, group)
    return await request.towpath_app.inbox(caller.actor, caller.groups, limit=limit, cursor=cursor)
