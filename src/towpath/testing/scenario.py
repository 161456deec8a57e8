"""Reads scenario files and runs them in a `Simulation`."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from towpath._util.errors import InvalidValue
from towpath._util.json_documents import InvalidDocument, copy_json_document, format_json_value, join_path
from towpath._util.labels import normalize_label_updates
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath._util.time import add_duration, parse_instant_ms
from towpath.app.app import App
from towpath.compiler.lowering import DEFAULT_ACTION
from towpath.formats.documents import read_document, split_bpmn_path
from towpath.formats.drafts import DefinitionSource
from towpath.formats.loading import read_drafts
from towpath.model.base import Count, Identifier, PositiveCount, Record
from towpath.model.conversion import convert_record, find_nearest_name
from towpath.testing.driver import DatabaseUrl, Driver
from towpath.testing.observation import Expectation, Observation
from towpath.testing.simulation import DEFAULT_NOW, Simulation

type ScenarioSource = str | os.PathLike[str] | Mapping[str, Any]


class ScenarioStep(Record, frozen=True, kw_only=True):
    """The base of the steps. The verb of a step is its class name in lower case, and is also its first field."""

    about: str | None = None
    expect: Expectation = Expectation()


class _NodeStep(ScenarioStep, frozen=True, kw_only=True):
    nth: Count = 0


class Complete(_NodeStep, frozen=True, kw_only=True):
    complete: str
    result: Any = None


class Fail(_NodeStep, frozen=True, kw_only=True):
    fail: str
    error_code: Identifier


class Escalate(_NodeStep, frozen=True, kw_only=True):
    escalate: str
    escalation_code: Identifier


class Act(_NodeStep, frozen=True, kw_only=True):
    act: str
    action: str = DEFAULT_ACTION
    data: Any = None
    actor: str | None = None
    groups: tuple[str, ...] = ()


class Resume(_NodeStep, frozen=True, kw_only=True):
    resume: str
    payload: Any = None


class Message(ScenarioStep, frozen=True, kw_only=True):
    message: Identifier
    key: str | int | None = None
    payload: Any = None
    id: str | None = None


class Signal(ScenarioStep, frozen=True, kw_only=True):
    signal: Identifier
    payload: Any = None


class Advance(ScenarioStep, frozen=True, kw_only=True):
    advance: str


class Submit(ScenarioStep, frozen=True, kw_only=True):
    submit: Identifier


class Retry(_NodeStep, frozen=True, kw_only=True):
    retry: str
    context: dict[str, Any] | None = None


class Label(ScenarioStep, frozen=True, kw_only=True):
    label: dict[str, Any]


class Cancel(ScenarioStep, frozen=True, kw_only=True):
    cancel: bool


class Again(ScenarioStep, frozen=True, kw_only=True):
    again: PositiveCount


_STEP_TYPES = {
    step_type.__name__.lower(): step_type
    for step_type in (
        Complete,
        Fail,
        Escalate,
        Act,
        Resume,
        Message,
        Signal,
        Advance,
        Submit,
        Retry,
        Cancel,
        Again,
        Label,
    )
}


class Scenario(Record, frozen=True, kw_only=True):
    """A workflow test as data: definitions, an initial context, and steps with expectations."""

    about: str | None = None
    definitions: list[str | dict[str, Any]]
    """Definitions or their paths. The first one is started."""
    start_node_id: str | None = None
    now: str = DEFAULT_NOW
    context: dict[str, Any] = msgspec.field(default_factory=dict)
    labels: dict[str, Any] | None = None
    expect: Expectation = Expectation()
    steps: list[Any] = msgspec.field(default_factory=list)
    """`read_scenario` converts each item to a `ScenarioStep`."""


class StepReport(msgspec.Struct, frozen=True):
    """What was observed after one step, and how that differs from the step's expectation."""

    number: int
    """The start is step 0."""
    description: str
    observed: dict[str, Any]
    differences: list[str]


def read_scenario(source: ScenarioSource) -> Scenario:
    """Read a scenario from a JSON or YAML file, or from a mapping. Raises `InvalidValue` if it is malformed.

    Definition paths are relative to the file, or for a mapping to the working directory.
    """
    if isinstance(source, Mapping):
        return _parse_scenario(copy_json_document(source, DEFAULT_LIMITS), Path())
    document = read_document(source, kind="scenario")
    with _report_errors_at(os.fspath(source)):
        return _parse_scenario(document, Path(source).parent)


async def play_scenario(
    scenario: Scenario,
    *,
    db: DatabaseUrl | None = None,
    restart: bool = False,
    app: App | None = None,
    driver: Driver | None = None,
) -> AsyncGenerator[StepReport]:
    """Run `scenario`, and yield a report for the start and every step. To stop early, use `aclosing`.

    The keyword arguments are those of `Simulation`.
    """
    async with Simulation(app, db=db, now=scenario.now, restart=restart, driver=driver) as simulation:
        first, *_ = [
            await simulation.deploy(source) for source in _list_definitions(scenario, simulation.driver.limits)
        ]
        observed = await simulation.start(first.id, scenario.context, at=scenario.start_node_id, labels=scenario.labels)
        yield _build_report(0, f"start {first.id}", observed, scenario.expect)
        for number, step in enumerate(scenario.steps, 1):
            with _report_errors_at(f"step {number}"):
                observed = await run_step(simulation, step)
            yield _build_report(number, _describe_step(step), observed, step.expect)


def run_scenario(
    source: ScenarioSource | Scenario, *, db: DatabaseUrl | None = None, restart: bool = False, app: App | None = None
) -> list[StepReport]:
    """Run a scenario from a synchronous test, and return its reports. The keyword arguments are those of `Simulation`.

    Raises:
        AssertionError: A step differs from its expectation. Later steps are not run.
    """
    __tracebackhide__ = True
    scenario = source if isinstance(source, Scenario) else read_scenario(source)
    reports: list[StepReport] = []

    async def run_until_difference() -> None:
        async with aclosing(play_scenario(scenario, db=db, restart=restart, app=app)) as report_stream:
            async for report in report_stream:
                reports.append(report)
                if report.differences:
                    return

    asyncio.run(run_until_difference())
    if (last := reports[-1]).differences:
        raise AssertionError("\n  ".join([f"step {last.number} ({last.description}) differs:", *last.differences]))
    return reports


async def run_step(simulation: Simulation, step: ScenarioStep) -> Observation:
    match step:
        case Complete():
            return await simulation.complete(step.complete, step.result, nth=step.nth)
        case Fail():
            return await simulation.fail(step.fail, step.error_code, nth=step.nth)
        case Escalate():
            return await simulation.escalate(step.escalate, step.escalation_code, nth=step.nth)
        case Act():
            return await simulation.act(step.act, step.action, step.data, step.actor, step.groups, nth=step.nth)
        case Resume():
            return await simulation.resume(step.resume, step.payload, nth=step.nth)
        case Message():
            return await simulation.message(step.message, key=step.key, payload=step.payload, id=step.id)
        case Signal():
            return await simulation.signal(step.signal, step.payload)
        case Advance():
            return await simulation.advance(step.advance)
        case Submit():
            return await simulation.submit(step.submit)
        case Retry():
            return await simulation.retry(step.retry, step.context, nth=step.nth)
        case Label():
            return await simulation.set_labels(step.label)
        case Cancel():
            return await simulation.cancel()
        case Again():
            return await simulation.again(step.again)
    raise InvalidValue(f"expected a step from read_scenario, got {step!r}")


def _describe_step(step: ScenarioStep) -> str:
    """Return a description such as `complete charge`."""
    verb = type(step).__name__.lower()
    subject = ", ".join(step.label) if isinstance(step, Label) else str(getattr(step, verb))
    return verb if isinstance(step, Cancel) else f"{verb} {subject if subject.isprintable() else repr(subject)}"


def _list_definitions(scenario: Scenario, limits: Limits) -> Iterator[DefinitionSource]:
    for source in scenario.definitions:
        is_bpmn = isinstance(source, str) and split_bpmn_path(source)
        yield from read_drafts(source, limits).definitions if is_bpmn else [source]


def _build_report(number: int, description: str, observed: Observation, expected: Expectation) -> StepReport:
    return StepReport(number, description, observed.to_json(), expected.list_differences(observed))


@contextmanager
def _report_errors_at(location: str) -> Iterator[None]:
    try:
        yield
    except InvalidValue as error:
        raise InvalidDocument(str(error), location) from None


def _parse_scenario(document: Any, directory: Path) -> Scenario:
    scenario = convert_record(document, Scenario, "")
    if not scenario.definitions:
        raise InvalidDocument("name at least one definition; the first is started", "definitions")
    with _report_errors_at("now"):
        parse_instant_ms(scenario.now)
    return msgspec.structs.replace(
        scenario,
        definitions=[
            str(directory.absolute() / source) if isinstance(source, str) else source for source in scenario.definitions
        ],
        steps=[_parse_step(step, index) for index, step in enumerate(scenario.steps)],
    )


def _parse_step(fields: Any, index: int) -> ScenarioStep:
    location = join_path("steps", index)
    if not isinstance(fields, dict):
        raise InvalidDocument(f"expected an object, got {format_json_value(fields)}", location)
    verbs = [name for name in fields if name in _STEP_TYPES and fields[name] is not None]
    if len(verbs) > 1:
        raise InvalidDocument(f"a step has one verb, and this has {' and '.join(verbs)}", location)
    if not verbs:
        unknown_names = (name for name in fields if name not in _STEP_TYPES)
        nearest = next(filter(None, (find_nearest_name(name, _STEP_TYPES) for name in unknown_names)), None)
        verb_list = ", ".join(_STEP_TYPES)
        hint = f"did you mean {format_json_value(nearest)}?" if nearest else f"the verbs are: {verb_list}"
        raise InvalidDocument(f"the step has no verb; {hint}", location)
    step_fields = {name: value for name, value in fields.items() if name in verbs or name not in _STEP_TYPES}
    step = convert_record(step_fields, _STEP_TYPES[verbs[0]], location)
    with _report_errors_at(join_path(location, verbs[0])):
        if isinstance(step, Advance):
            add_duration(0, step.advance)
        elif isinstance(step, Label):
            normalize_label_updates(step.label)
        elif isinstance(step, Cancel) and not step.cancel:
            raise InvalidValue("expected true; to continue without cancelling, remove the step")
        elif isinstance(step, Again) and step.again > index:
            raise InvalidValue(f"step {index + 1} can repeat only an earlier step, not step {step.again}")
    return step
