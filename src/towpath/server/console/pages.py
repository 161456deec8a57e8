"""The pages of the console, and the actions of their forms."""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from litestar import Controller, get
from litestar.response import Redirect, Template
from markupsafe import Markup

from towpath._util.errors import InvalidValue, NotFound
from towpath._util.values import encode_json
from towpath.core.instance import TERMINAL_STATES, WorkflowState
from towpath.formats.loading import draw
from towpath.model.definition import WorkflowDefinition
from towpath.model.nodes import convert_start_event
from towpath.presentation.operations import draw_run, list_children
from towpath.presentation.timeline import build_timeline, describe_event_subprocess, get_node_label
from towpath.server.access import Caller, act_as_caller
from towpath.server.console.context import FlashMessage, InjectedContext, RequestContext, page_with_form
from towpath.storage.overview import DefinitionOverview, IncidentGroup
from towpath.storage.search.filters import parse_label_filter

_MAX_INLINE_NODE_COUNT = 150
_MAX_LISTED_NODE_COUNT = 25
_PAGE_SIZE = 50
_INBOX_PAGE_SIZE = 20
_MAX_LISTED_CHILD_COUNT = 20
_HISTORY_PAGE_STEPS = 100
_MAX_HISTORY_ENTRY_COUNT = 3000
_JSON_OBJECT = re.compile(r'{\s*".*}', re.DOTALL)
_SUMMARY_ROW_COUNT = 5
_INCIDENT_PAGE_SIZE = 20


class _VersionStatistics(NamedTuple):
    summary: DefinitionOverview
    version: str
    definition: WorkflowDefinition
    token_counts: Counter[str]
    groups: Sequence[IncidentGroup]

    def build_overlays(self) -> dict[str, Any]:
        incident_counts: Counter[str] = Counter()
        # Incidents are counted over all versions, so they can be drawn only if no other version has live instances.
        if all(
            item.version == self.version or WorkflowState.WAITING not in item.states for item in self.summary.versions
        ):
            for group in self.groups:
                incident_counts[group.node_id] += group.count
        return {"counts": self.token_counts - incident_counts, "incident_counts": incident_counts}


class DefinitionPages(Controller):
    @get("/")
    async def show_overview(self, context: InjectedContext) -> Template:
        overview = context.app.overview
        return context.render("overview.html", definitions=await overview.definitions(), lags=await overview.lags())

    @get("/definitions/{id:str}")
    async def show_definition(self, context: InjectedContext) -> Template:
        statistics = await _read_statistics(context)
        svg = await _draw_inline(statistics.definition, **statistics.build_overlays())
        top_nodes = statistics.token_counts.most_common(_MAX_LISTED_NODE_COUNT)
        return context.render("definition.html", svg=svg, top_nodes=top_nodes, **statistics._asdict())

    @get("/definitions/{id:str}/diagram.svg", media_type="image/svg+xml")
    async def draw_definition(self, context: InjectedContext) -> str:
        statistics = await _read_statistics(context)
        return await asyncio.to_thread(draw, statistics.definition, **statistics.build_overlays())


async def _read_statistics(context: RequestContext) -> _VersionStatistics:
    app, id = context.app, context.id
    summary = next((item for item in await app.overview.definitions() if item.id == id), None)
    if summary is None:
        raise NotFound(f"no definition {id!r} is deployed")
    version = context.query.get("version") or next(item.version for item in summary.versions if item.current)
    definition = await app.definition(id, version)
    all_counts = await app.overview.tokens_at(id, version)
    counts = Counter({node_id: count for node_id, count in all_counts.items() if _is_counted(definition, node_id)})
    groups = [group for group in await app.overview.incident_groups() if group.definition_id == id]
    return _VersionStatistics(summary, version, definition, counts, groups)


async def _draw_inline(definition: WorkflowDefinition, **overlays: Any) -> Markup | None:
    """Draw a diagram for a page, unless it is too large. A thread keeps the layout from blocking the event loop."""
    if len(definition.nodes) > _MAX_INLINE_NODE_COUNT or len(definition.edges) > 3 * _MAX_INLINE_NODE_COUNT:
        return None
    return Markup(await asyncio.to_thread(draw, definition, **overlays))  # `draw` escapes users' text.


def _is_counted(definition: WorkflowDefinition, node_id: str) -> bool:
    """Exclude the tokens of boundary events and of multi-instance bodies, as the diagram of an instance does."""
    if node := convert_start_event(definition.nodes.get(node_id)):
        return getattr(node, "attached_to_node_id", None) is None
    return not node_id.endswith("#rounds")


class InstancePages(Controller):
    path = "/instances"

    @get()
    async def list_instances(self, context: InjectedContext) -> Template | Redirect:
        app, query = context.app, context.query
        if id := query.get("id"):
            return Redirect(context.build_url("instances", id.strip() or id), status_code=303)
        if parent_id := query.get("parent"):
            page = await list_children(app.run(parent_id), _PAGE_SIZE, context.cursor)
        else:
            page = await app.instances(
                state=query.get("state"),
                definition_id=query.get("definition"),
                definition_version=query.get("version"),
                with_incidents="incidents" in query,
                labels=parse_label_filter(context.get_query_values("label")),
                requester=query.get("requester"),
                node_id=query.get("node"),
                id_prefix=query.get("id_prefix"),
                created_after=query.get("created_after"),
                created_before=query.get("created_before"),
                ended_after=query.get("ended_after"),
                ended_before=query.get("ended_before"),
                limit=_PAGE_SIZE,
                cursor=context.cursor,
            )
        definition_ids = sorted({deployment.id for deployment in await app.deployments()})
        return context.render("instances.html", page=page, definition_ids=definition_ids)

    @page_with_form("/{id:str}")
    async def show_instance(self, context: InjectedContext) -> Template | Redirect:
        if redirect := await context.submit_form(_modify_instance):
            return redirect
        app, run = context.app, context.app.run(context.id)
        instance = await run.instance()
        definition = await app.definition(instance.definition_id, instance.definition_version)
        page = await app.overview.recent_history(run.id, limit=_HISTORY_PAGE_STEPS, cursor=context.cursor)
        entries = page.items[-_MAX_HISTORY_ENTRY_COUNT:]
        return context.render(
            "instance.html",
            instance=instance,
            has_ended=instance.state in TERMINAL_STATES,
            label=partial(get_node_label, definition),
            describe_event_subprocess=partial(describe_event_subprocess, definition),
            svg=await _draw_inline(definition, instance=instance, history=entries),
            rows=list(build_timeline(definition, entries)),
            day=entries[0].timestamp[:10] if entries else "",
            omitted_entry_count=len(page.items) - len(entries),
            earlier_cursor=page.next_cursor,
            jobs={job.ticket: job for job in await run.jobs()},
            children=await run.children(limit=_MAX_LISTED_CHILD_COUNT),
        )

    @get("/{id:str}/diagram.svg", media_type="image/svg+xml")
    async def draw_instance(self, context: InjectedContext) -> str:
        return await draw_run(context.app.run(context.id))

    @get("/{id:str}/variables.json", media_type="application/json")
    async def get_variables(self, context: InjectedContext) -> bytes:
        return encode_json((await context.app.run(context.id).instance()).context)


async def _modify_instance(context: RequestContext) -> FlashMessage:
    run, actor = context.app.run(context.id), context.caller.actor
    match context.form.get("do"):
        case "retry":
            return await _retry_incident(context, run.id)
        case "set":
            if (variables := await context.parse_json_field()) is None:
                raise InvalidValue('give the variables as a JSON object, such as {"amount": 120}')
            await run.set_variables(variables, actor=actor)
            return FlashMessage("set")
        case "cancel":
            await run.cancel(context.form.get("text"), actor=actor)
            return FlashMessage("cancelled")
    raise InvalidValue("the form field `do` must be retry, set or cancel")


class InboxPages(Controller):
    @page_with_form("/inbox")
    async def show_inbox(self, context: InjectedContext) -> Template | Redirect:
        if redirect := await context.submit_form(_complete_user_task):
            return redirect
        user = _resolve_user(context)
        page = await context.app.inbox(user.actor, user.groups, limit=_INBOX_PAGE_SIZE, cursor=context.cursor)
        return context.render("inbox.html", user=user, page=page)


async def _complete_user_task(context: RequestContext) -> FlashMessage:
    user, form = _resolve_user(context), context.form
    run, data = context.app.run(form.get("instance", "")), await _read_action_data(context)
    await act_as_caller(user, run, form.get("ticket", ""), form.get("action", ""), data, form.get("revision"))
    return FlashMessage("acted")


async def _read_action_data(context: RequestContext) -> Any:
    """Return the text field as a string, unless it has the form of a JSON object or the user selected JSON."""
    text = context.form.get("text", "").strip()
    if "json" in context.form or _JSON_OBJECT.fullmatch(text):
        return await context.parse_json_field()
    return text.replace("\r\n", "\n") or None


def _resolve_user(context: RequestContext) -> Caller:
    groups = filter(None, map(str.strip, context.query.get("groups", "").split(",")))
    return context.caller.resolve_actor(context.query.get("as"), groups)


class StuckPages(Controller):
    """Incidents, unclaimed jobs, expired messages and undelivered events."""

    path = "/stuck"

    @page_with_form()
    async def show_summary(self, context: InjectedContext) -> Template | Redirect:
        return await context.submit_form(_resend_events) or context.render(
            "stuck.html",
            groups=await context.app.overview.incident_groups(),
            jobs=await context.app.unclaimed_jobs(),
            messages=await context.app.kept_messages(expired=True, limit=_SUMMARY_ROW_COUNT),
            events=await context.app.outbox.events(limit=_SUMMARY_ROW_COUNT),
            disabled_receivers=await _list_disabled_receivers(context),
        )

    @page_with_form("/incidents")
    async def list_incidents(self, context: InjectedContext) -> Template | Redirect:
        if redirect := await context.submit_form(_retry_incidents):
            return redirect
        overview, cause = context.app.overview, _get_incident_cause(context)
        page = await overview.incidents(*cause, limit=_INCIDENT_PAGE_SIZE, cursor=context.cursor)
        groups = await overview.incident_groups()
        group = next((group for group in groups if (group.definition_id, group.node_id, group.code) == cause), None)
        return context.render("incidents.html", cause=cause, group=group, count=group.count if group else 0, page=page)

    @get("/messages")
    async def list_expired_messages(self, context: InjectedContext) -> Template:
        page = await context.app.kept_messages(expired=True, limit=_PAGE_SIZE, cursor=context.cursor)
        return context.render("messages.html", page=page)

    @page_with_form("/events")
    async def list_undelivered_events(self, context: InjectedContext) -> Template | Redirect:
        if redirect := await context.submit_form(_resend_events):
            return redirect
        page = await context.app.outbox.events(
            given_up="given_up" in context.query, limit=_PAGE_SIZE, cursor=context.cursor
        )
        return context.render("events.html", page=page, disabled_receivers=await _list_disabled_receivers(context))


async def _retry_incidents(context: RequestContext) -> FlashMessage:
    if "ticket" in context.form:
        return await _retry_incident(context, context.form.get("instance", ""))
    count = await context.app.overview.retry_group(
        *_get_incident_cause(context),
        await context.parse_json_field(),
        actor=context.caller.actor,
        newest_ms=context.get_integer_field("newest_ms"),
        max_count=context.get_integer_field("count"),
    )
    return FlashMessage("retried", count)


async def _retry_incident(context: RequestContext, instance_id: str) -> FlashMessage:
    ticket, variables = context.form.get("ticket", ""), await context.parse_json_field()
    await context.app.overview.retry_incident(instance_id, ticket, variables, actor=context.caller.actor)
    return FlashMessage("retried", 1)


async def _resend_events(context: RequestContext) -> FlashMessage:
    count = await context.app.outbox.resend(context.form.get("receiver"), id=context.form.get("event"))
    return FlashMessage("resent", count)


async def _list_disabled_receivers(context: RequestContext) -> list[str]:
    return [receiver.name for receiver in await context.app.outbox.receivers() if receiver.disabled]


def _get_incident_cause(context: RequestContext) -> tuple[str, str, str]:
    """Return the definition ID, node ID and error code that identify an incident group."""
    return context.query.get("definition", ""), context.query.get("node", ""), context.query.get("code", "")
