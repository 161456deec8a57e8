"""Commands that start, inspect and modify instances. They run no jobs; a worker does."""

from typing import Annotated

from cyclopts import Parameter

from towpath._util.errors import InvalidValue
from towpath._util.labels import parse_label
from towpath.cli.apps import open_app
from towpath.cli.options import (
    Context,
    InstanceID,
    Options,
    PageOptions,
    StartLabels,
    read_context,
    read_start_variables,
)
from towpath.cli.output import format_time, print_line, print_page, print_result, write_json
from towpath.cli.report import get_instance_style, print_status, read_report
from towpath.presentation.json_forms import to_wire
from towpath.presentation.operations import list_children, resolve_start_variables
from towpath.storage.listings import InstanceSummary
from towpath.storage.search.filters import InstanceFilter, parse_label_filter


async def start_instance(
    definition: str,
    /,
    *variables: str,
    context: Context = None,
    id: str | None = None,
    at: str | None = None,
    labels: StartLabels = None,
    options: Options = Options(),
) -> None:
    """Start an instance of a deployed definition, and print its ID.

    Args:
        definition: The ID of the definition.
        variables: Each as name=value. A value gets the type that the definition's input declares.
        id: An ID for the instance, which makes the command idempotent.
        at: The START node, if there are several.
    """
    app = options.load_app()
    literals = read_start_variables(context, variables, app)
    async with open_app(app):
        values = await resolve_start_variables(app, definition, literals)
        run = await app.start(definition, values, id=id, at=at, labels=dict(map(parse_label, labels or ())))
        print_result(options.json, to_wire(await run.instance()) | {"created": run.created}, run.id)


async def list_instances(
    *,
    state: str | None = None,
    definition: str | None = None,
    definition_version: str | None = None,
    incidents: bool = False,
    label: tuple[str, ...] = (),
    requester: str | None = None,
    node: str | None = None,
    id_prefix: str | None = None,
    created_after: str | None = None,
    created_before: str | None = None,
    ended_after: str | None = None,
    ended_before: str | None = None,
    count: bool = False,
    parent: str | None = None,
    options: PageOptions = PageOptions(),
) -> None:
    """List the instances that match all filters, newest first.

    Args:
        state: DRAFT, WAITING, SUCCEEDED, FAILED or CANCELLED.
        definition: Only the instances of this definition.
        definition_version: Only those that run this version.
        incidents: Only those with an open incident.
        label: Only those with this label, as name=value. Repeat it for more labels.
        requester: Only those that this requester started.
        node: Only those with a token that waits at this node.
        id_prefix: Only those whose ID begins with this text.
        created_after: Only those created at or after this ISO 8601 date or time, which is in UTC by default.
        created_before: Only those created before this time.
        ended_after: Only those that ended at or after this time.
        ended_before: Only those that ended before this time.
        count: Print the number of matching instances instead.
        parent: The children of this instance, in the order they were spawned.
    """
    filters = InstanceFilter(
        state=state,
        definition_id=definition,
        definition_version=definition_version,
        with_incidents=incidents,
        labels=parse_label_filter(label),
        requester=requester,
        node_id=node,
        id_prefix=id_prefix,
        created_after=created_after,
        created_before=created_before,
        ended_after=ended_after,
        ended_before=ended_before,
    )
    if parent is not None and (count or any(filters.values())):
        raise InvalidValue("--parent takes no --state, --definition, --incidents, other filter or --count")
    limit, cursor = options.limit, options.cursor
    if count and cursor is not None:
        raise InvalidValue("--count counts all pages, so it takes no --cursor")
    async with options.open_app() as app:
        if count:
            instance_count = await app.count_instances(**filters)
            print_result(options.json, {"count": instance_count}, str(instance_count))
            return
        if parent is None:
            page = await app.instances(limit=limit, cursor=cursor, **filters)
        else:
            page = await list_children(app.run(parent), limit, cursor)
    headings = ["ID", "DEFINITION", "STATE", "STARTED", "UPDATED", "INCIDENTS"]
    print_page(page, options.json, headings, _format_instance_row, "No instances.", get_instance_style)


async def show_instance(id: InstanceID, /, *, options: Options = Options()) -> None:
    """Show an instance: its timeline, variables, waiting tokens, children and incidents."""
    async with options.open_app() as app:
        report = await read_report(app.run(id))
    report.print(options.json)


def _format_instance_row(instance: InstanceSummary) -> list[str]:
    times = format_time(instance.created_ms), format_time(instance.updated_ms)
    return [instance.id, instance.definition_id, instance.state, *times, str(instance.incidents or "")]


async def retry_incidents(
    id: InstanceID, /, *, node: str | None = None, context: Context = None, options: Options = Options()
) -> None:
    """Merge in variables, then retry each open incident.

    Args:
        node: Retry only the incidents at this node.
    """
    app = options.load_app()
    variables = read_context(context, app)
    async with open_app(app):
        await app.run(id).retry(node, variables)
        await print_status(app.run(id), options.json)


async def set_labels(
    id: InstanceID,
    /,
    *labels: str,
    remove: Annotated[list[str] | None, Parameter(negative=())] = None,
    options: Options = Options(),
) -> None:
    """Set or remove labels of an instance, and print all its labels.

    Args:
        labels: The labels to set, each as name=value.
        remove: The name of a label to remove. Repeat it for several.
    """
    updates = dict.fromkeys(remove or ()) | dict(map(parse_label, labels))
    async with options.open_app() as app:
        if updates:
            await app.run(id).set_labels(updates)
        instance = await app.run(id).instance()
    if options.json:
        write_json(to_wire(instance))
        return
    for name, value in instance.labels.items():
        print_line(f"{name}={value}")


async def cancel_instance(id: InstanceID, /, *, reason: str | None = None, options: Options = Options()) -> None:
    """Cancel an instance, with its jobs, timers and subscriptions.

    Args:
        reason: Recorded in the history.
    """
    async with options.open_app() as app:
        await app.run(id).cancel(reason)
        await print_status(app.run(id), options.json)


async def submit_draft(id: InstanceID, /, *, context: Context = None, options: Options = Options()) -> None:
    """Merge in variables, then start a DRAFT child."""
    app = options.load_app()
    variables = read_context(context, app)
    async with open_app(app):
        await app.run(id).submit(variables)
        await print_status(app.run(id), options.json)
