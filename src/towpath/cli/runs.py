"""Commands that run one instance from start to end in this process."""

import asyncio
import inspect
import logging
import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Annotated, Any

from cyclopts import Parameter

from towpath._util.errors import InvalidValue, NotFound, StoreError
from towpath._util.labels import parse_label
from towpath._util.logs import suspend_redaction
from towpath.app.app import App
from towpath.app.run import Run, RunBlocked, find_blocking_descendant
from towpath.cli.apps import find_app, load_app, load_module, open_app, override_database
from towpath.cli.definitions import load_definitions
from towpath.cli.options import AppName, Context, Json, Options, StartLabels, parse_seconds, read_start_variables
from towpath.cli.output import print_error, print_result
from towpath.cli.process import configure_logging, handle_stop_signals
from towpath.cli.report import read_report
from towpath.core.view import create_view
from towpath.model.definition import WorkflowDefinition
from towpath.model.nodes import SubprocessNode, TaskNode
from towpath.presentation.operations import resolve_start_variables
lazy from towpath.demo import DEFINITION, build_sample_order, create_demo_app
lazy from towpath.testing.scenario import StepReport, play_scenario, read_scenario

_MIN_POLL_INTERVAL_S = 0.25


async def run_definition(
    files: list[str],
    /,
    *,
    handlers: str | None = None,
    context: Context = None,
    id: str | None = None,
    at: str | None = None,
    labels: StartLabels = None,
    timeout: str | None = None,
    options: Options = Options(),
) -> int:
    """Run a definition to its end with your handlers, and print its report.

    Args:
        files: JSON, YAML or BPMN: the definition to start, then those of its children. Variables follow as
            name=value.
        handlers: A Python file with an App, or with functions named after the task types.
        id: An ID for the instance. Repeating the command then resumes the instance.
        at: The START node, if there are several.
        timeout: The maximum time to wait: seconds, or a duration such as PT5M.
    """
    timeout_s = None if timeout is None else parse_seconds(timeout, "--timeout")
    start_labels = dict(map(parse_label, labels or ()))
    module = load_module(handlers) if handlers else None
    module_app = find_app(module) if module and options.app is None else None
    app = override_database(module_app, options.db) if module_app else options.load_app()
    assignments = [argument for argument in files[1:] if "=" in argument and not os.path.isfile(argument)]
    variables = read_start_variables(context, assignments, app)
    definitions = load_definitions(app, [argument for argument in files if argument not in assignments])
    _register_handlers(app, await _add_deployed_descendants(app, definitions), module)
    return await _run_to_end(
        app, definitions, variables, id=id, at=at, labels=start_labels, timeout_s=timeout_s, json=options.json
    )


async def run_demo(
    *, db: Annotated[str | None, Parameter(help="Store the instance in this database.")] = None, json: Json = False
) -> int:
    """Run an example order on a temporary SQLite file."""
    with TemporaryDirectory(prefix="towpath-demo-") as directory:
        app = create_demo_app(db or str(Path(directory, "demo.db")))
        definitions = load_definitions(app, [str(DEFINITION)])
        return await _run_to_end(app, definitions, build_sample_order(), json=json, is_resumable=False)


async def simulate_scenario(
    file: str,
    /,
    *,
    db: Annotated[str, Parameter(help="Database URL or SQLite file. Default: in memory.")] = "memory://",
    restart: bool = False,
    app: AppName = None,
    json: Json = False,
) -> int:
    """Run a scenario on a simulated clock, and check its expectations.

    Args:
        file: A JSON or YAML scenario.
        restart: Drop every cache and reopen the store between steps.
    """
    has_mismatch = False
    loaded_app = load_app(app) if app else None
    async with aclosing(play_scenario(read_scenario(file), db=db, restart=restart, app=loaded_app)) as reports:
        async for report in reports:
            print_result(json, report.observed, _format_step(report))
            for difference in report.differences:
                has_mismatch = True
                print_error(f"step {report.number} ({report.description}): {difference}")
    return int(has_mismatch)


def _format_step(report: StepReport) -> str:
    observed = report.observed
    details = [f"{name}: {', '.join(observed[name])}" for name in ("waiting", "incidents") if observed[name]]
    outcome = "; ".join([observed["state"], *details, *["rejected"] * observed["rejected"]])
    return f"{'FAIL' if report.differences else 'ok':4} {report.number:>3}  {report.description} -> {outcome}"


async def _run_to_end(
    app: App,
    definitions: Sequence[WorkflowDefinition],
    variables: dict[str, Any],
    *,
    json: bool,
    id: str | None = None,
    at: str | None = None,
    labels: dict[str, str] | None = None,
    timeout_s: float | None = None,
    is_resumable: bool = True,
) -> int:
    configure_logging(logging.WARNING)  # This shows failed attempts and incidents, also of children, as they occur.
    with (
        suspend_redaction(),
        handle_stop_signals(app, is_interruption=True) as stop,
        redirect_stdout(sys.stderr if json else sys.stdout),
    ):
        async with open_app(app, work=True, create=True):
            for definition in definitions:
                await app.deploy(definition)
            values = await resolve_start_variables(app, definitions[0].id, variables)
            run = await app.start(definitions[0].id, values, id=id, at=at, labels=labels)
            result = asyncio.create_task(_wait_for_result(app, run, timeout_s))
            await asyncio.wait((result, stop), return_when=asyncio.FIRST_COMPLETED)
            if result.cancel():
                hint = f"; to continue, repeat the command with --id {shlex.quote(run.id)}" if is_resumable else ""
                print_error(f"towpath: stopping once running jobs finish{hint}")
                return 128 + stop.result()
            if isinstance(result.exception(), TimeoutError):
                app.settings.shutdown_grace_s = 0  # The timeout also applies to running jobs, which are released.
            report = await read_report(run)
    report.print(json)
    result.result()
    return 0


async def _wait_for_result(app: App, run: Run, timeout_s: float | None) -> None:
    """Wait like `run.result`, but also raise `RunBlocked` for an incident in a descendant that blocks the run."""
    result = asyncio.create_task(run.result(timeout_s))
    interval_s = _MIN_POLL_INTERVAL_S
    try:
        while True:
            await asyncio.wait([result], timeout=interval_s)
            child, start_s = None, time.monotonic()
            with suppress(StoreError):  # `run.result` survives a database outage, so this check must too.
                child = None if result.done() else await find_blocking_descendant(app.session(), run.id)
            # A large instance tree takes longer to read, so it is polled less often.
            interval_s = max(_MIN_POLL_INTERVAL_S, 20 * (time.monotonic() - start_s))
            if result.done():
                result.result()
                return
            if child:
                incident = create_view(child).incidents[0]
                cause = f"which has an incident at {incident.node_id!r}: {incident.code}: {incident.message}"
                raise RunBlocked(f"waits for its descendant {child.id!r}, {cause}", await run.instance())
    finally:
        result.cancel()


async def _add_deployed_descendants(app: App, roots: Sequence[WorkflowDefinition]) -> list[WorkflowDefinition]:
    """Add the deployed descendants that `roots` lacks. The database is opened only if any are missing."""
    definitions, known_ids = list(roots), {definition.id for definition in roots}
    async with AsyncExitStack() as stack:
        for parent in definitions:
            for child_id in sorted(set(_iterate_child_ids(parent)) - known_ids):
                try:
                    if not app.opened:
                        await stack.enter_async_context(open_app(app))
                    definitions.append(await app.definition(child_id))
                except NotFound:
                    message = f"{parent.id!r} has the child {child_id!r}, which is not deployed; add its file"
                    raise NotFound(message) from None
                known_ids.add(child_id)
    return definitions


def _register_handlers(app: App, definitions: Sequence[WorkflowDefinition], module: ModuleType | None) -> None:
    """For each task type that `app` has no handler for, register the public function of that name in `module`."""
    definition_ids_by_task_type: dict[str, str] = {}
    for definition in definitions:
        for node in definition.nodes.values():
            if isinstance(node, TaskNode):
                definition_ids_by_task_type.setdefault(node.config.task_type, definition.id)
    missing = []
    for task_type in sorted(definition_ids_by_task_type.keys() - app.settings.tasks.keys()):
        function, definition_id = getattr(module, task_type, None), definition_ids_by_task_type[task_type]
        if inspect.isfunction(function) and not task_type.startswith("_"):
            app.task(task_type)(function)
        else:
            missing.append(repr(task_type) + ("" if definition_id == definitions[0].id else f" (in {definition_id!r})"))
    if missing:
        raise InvalidValue(
            f"no handler for {', '.join(missing)}; "
            "define a function of that name in the --handlers file, or register one with @app.task"
        )


def _iterate_child_ids(definition: WorkflowDefinition) -> Iterator[str]:
    for node in definition.nodes.values():
        if isinstance(node, SubprocessNode):
            yield from (child.definition_id for child in node.config.children)
