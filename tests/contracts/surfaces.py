"""Describes what users and stored data depend on. `python -m tests.contracts.surfaces` rewrites the pinned files.

Prose is left out, so that a docstring can be reworded freely.
"""

import annotationlib
import asyncio
import contextlib
import enum
import hashlib
import inspect
import io
import json
import re
import typing
from pathlib import Path

import httpx
import msgspec

import towpath as tp
import towpath.testing
from tests.releases.write import under_bpmn_rules
from towpath.cli import COMMANDS, main
from towpath.core.tokens import WaitKind
from towpath.core.triggers import Trigger
from towpath.ports.records import EngineData
from towpath.server import metrics
from towpath.storage.pending_messages import PendingMessage
from towpath.testing import Simulation, read_scenario
from towpath.testing.scenario import run_step

PINNED_DIRECTORY = Path(__file__).parent / "pinned"
TOKEN = "a-token-for-the-tests"
DOCUMENTED_MEMBERS = {
    "Step": {"variables", "set", "take", "wait", "now_ms", "note", "emit", "instance"},
    "PlanNode": {"id", "config", "prepared", "edges", "edge_for"},
    "Token": {"id", "position_node_id", "ticket", "wait", "timer", "incident", "parent_token_id", "active"},
}
"""These classes also have members that only the engine uses."""
INTERNAL_MEMBERS = {"session", "settings", "opened", "rejection"}
INTERNAL_CONSTRUCTORS = {"Run", "Job", "AppOutbox", "Server", "BasicWorkflowEngine", "Block", "Activity", "Expr"}


def format_signature(function):
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return re.sub(r"<[^<>]* at 0x\w+>|Limits\([^()]*\)", "...", text)


def describe_function(name, function):
    return f"{'async ' * inspect.iscoroutinefunction(function)}{name}{format_signature(function)}"


def describe_class(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:] if base.__name__ in tp.__all__ or base.__module__ == "builtins"]
    yield f"class {name}({', '.join(bases[:-1])})"
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    has_constructor = issubclass(cls, msgspec.Struct) or inspect.isfunction(cls.__init__)
    is_protocol = typing.is_protocol(cls)
    if has_constructor and not is_protocol and name not in {*DOCUMENTED_MEMBERS, *INTERNAL_CONSTRUCTORS}:
        yield f"{name}{format_signature(cls)}"
    inherited = {member for base in cls.__mro__ if not base.__module__.startswith("towpath") for member in dir(base)}
    for member in sorted(DOCUMENTED_MEMBERS.get(name) or set(dir(cls)) - inherited - INTERNAL_MEMBERS):
        if not member.startswith("_"):
            value = getattr(cls, member)
            yield describe_function(f"{name}.{member}", value) if inspect.isroutine(value) else f"{name}.{member}"


def describe_python_api():
    app = tp.App("memory://")
    objects = {name: getattr(tp, name) for name in sorted(tp.__all__)}
    objects |= {f"testing.{name}": getattr(towpath.testing, name) for name in sorted(towpath.testing.__all__)}
    objects |= {"server.metrics.render": metrics.render, "server.metrics.CONTENT_TYPE": metrics.CONTENT_TYPE}
    objects |= {"app.jobs": type(app.jobs), "app.overview": type(app.overview)}
    for name, value in objects.items():
        if inspect.isclass(value):
            yield from (line for line in describe_class(name, value) if not re.match(r"app\.\w+\(", line))
        else:
            yield describe_function(name, value) if inspect.isfunction(value) else name


def flatten_schema(node, path=""):
    """Yield one line for each constraint, so that a change shows as a few lines."""
    if isinstance(node, dict) and node:
        for key, value in sorted(node.items()):
            if not (key in ("description", "summary") and isinstance(value, str)):
                yield from flatten_schema(value, f"{path} {key}".lstrip())
    elif isinstance(node, list) and any(isinstance(item, dict) for item in node):
        for index, item in enumerate(node):
            yield from flatten_schema(item, f"{path} {item.get('name', index)}")
    else:
        yield f"{path}: {json.dumps(node)}"


async def fetch_page(path):
    async with tp.App("memory://") as app:
        transport = httpx.ASGITransport(tp.create_server(app, token=TOKEN))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return (await client.get(path, headers={"authorization": f"Bearer {TOKEN}"})).raise_for_status()


def normalize_operation(operation):
    """Remove what does not change the meaning of an OpenAPI operation: explicit defaults and parameter order."""

    def remove_defaults(node, **defaults):
        for key, default in defaults.items():
            if node.get(key) == default:
                del node[key]

    operation.get("parameters", []).sort(key=lambda parameter: parameter["name"])
    for parameter in operation.get("parameters", []):
        remove_defaults(parameter, required=False, deprecated=False, allowEmptyValue=False, allowReserved=False)
    for response in operation["responses"].values():
        remove_defaults(response, headers={})
    remove_defaults(operation.get("requestBody", {}), required=False)
    remove_defaults(operation, parameters=[], deprecated=False)
    if operation.get("security") == [{}]:  # A single empty requirement allows anonymous access, as no requirement does.
        operation["security"] = []


def describe_openapi():
    document = asyncio.run(fetch_page("/api/v1/openapi.json")).json()
    del document["info"]["version"]
    for path_item in document["paths"].values():
        for operation in path_item.values():
            normalize_operation(operation)
    return flatten_schema(document)


def describe_definition_schema():
    return flatten_schema(tp.definition_schema())


def describe_cli():
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main([command, "--help"])
        [usage] = re.findall(r"Usage: (.*)", output.getvalue())
        options = re.findall(r"^[│| *]+(?:[A-Z_-]+,? +)?(--[\w-]+)", output.getvalue(), re.MULTILINE)
        yield " ".join([usage.strip(), *sorted(set(options))])


def describe_metrics():
    return sorted(re.findall(r"^# TYPE (.*)", asyncio.run(fetch_page("/metrics")).text, re.MULTILINE))


def list_subclasses(cls):
    return [found for child in cls.__subclasses__() for found in (child, *list_subclasses(child))]


def describe_stored_names():
    tp.App("memory://")  # This imports every built-in trigger.
    triggers = [cls for cls in list_subclasses(Trigger) if cls.__module__.startswith("towpath")]
    tagged = {cls.__struct_config__.tag: cls for cls in (*triggers, *typing.get_args(PendingMessage))}
    for tag, cls in sorted(tagged.items()):
        if not tag.startswith("_"):
            yield f"{tag}: {' '.join(cls.__struct_encode_fields__)}"
    yield f"engine_data: {' '.join(EngineData.__struct_encode_fields__)}"
    yield f"wait kinds: {' '.join(WaitKind)}"
    yield f"history types, by position: {' '.join(tp.ActivityLogEntryType)}"


async def collect_derived_ids(scenario):
    async with Simulation(now=scenario.now) as simulation:
        first, *_ = [await simulation.deploy(source) for source in scenario.definitions]
        await simulation.start(first.id, scenario.context, at=scenario.start_node_id)
        ids = []
        for step in [None, *scenario.steps]:
            if step:
                await run_step(simulation, step)
            ids += [f"{token.id} {token.ticket}" for token in (await simulation.instance()).tokens.values()]
        return ids + [entry.detail["child_id"] for entry in await simulation.history() if entry.type == "CHILD_SPAWNED"]


def describe_derived_ids():
    """A simulation's seeds are fixed, so these digests change exactly when a hash label does."""
    paths = sorted(path for path in Path(__file__).parents[1].glob("cases/*/*.json") if path.parent.name != "invalid")
    sources = {f"{path.parent.name}/{path.stem}": path for path in paths}
    sources["bpmn rules"] = {"definitions": [under_bpmn_rules()], "steps": [{"complete": "each"}] * 3}
    for name, source in sources.items():
        ids = asyncio.run(collect_derived_ids(read_scenario(source)))
        yield f"{name}: {len(ids)} {hashlib.sha256(repr(ids).encode()).hexdigest()[:16]}"


SURFACES = {
    "python_api": describe_python_api,
    "openapi": describe_openapi,
    "definition_schema": describe_definition_schema,
    "cli": describe_cli,
    "metrics": describe_metrics,
    "stored_names": describe_stored_names,
    "derived_ids": describe_derived_ids,
}

if __name__ == "__main__":
    for surface_name, describe in SURFACES.items():
        (PINNED_DIRECTORY / f"{surface_name}.txt").write_text("".join(f"{line}\n" for line in describe()))
