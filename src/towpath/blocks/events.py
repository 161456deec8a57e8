"""Event blocks: start and end events, messages, signals, timers, errors and escalations."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import Unpack

from towpath._util.errors import InvalidValue
from towpath.blocks.arguments import (
    Duration,
    Fields,
    Labels,
    build_fields,
    check_count,
    check_name,
    check_names,
    check_variable,
    describe_rule,
    format_duration,
)
from towpath.blocks.base import Edge, GraphBuilder, NodeBlock, Path, Steps, build_identity, flatten_steps
from towpath.blocks.errors import build_type_error, locate_errors
from towpath.blocks.expressions import Expr, build_config_rule, get_variable_path
from towpath.model.diagnostics import ValidationErrorCode as Code


class Event(NodeBlock):
    """A catch event: a step, the first step of a branch of a race, or the trigger of a boundary event."""

    _type: str
    _config: Fields

    def _build_node(self, graph: GraphBuilder) -> Fields:
        mapping = graph.build_result_mapping(self._config) if self._type in ("MESSAGE", "SIGNAL") else {}
        return {"nodeType": "EVENT", "eventType": self._type, "config": self._config, **mapping}

    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge:
        if self._type in ("ERROR", "ESCALATION"):
            throw_call = "fail" if self._type == "ERROR" else "escalate"
            raise self._build_error(f"is for on_event() and .interrupt_on(). To raise one, use {throw_call}(...).")
        return graph.open_edge(graph.add_node(self, self._build_node(graph), edge))


class _ThrowEvent(NodeBlock):
    _node: Fields

    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge:
        return graph.open_edge(graph.add_node(self, {"nodeType": "EVENT", **self._node}, edge))


def _build_message_config(name: str, key: str | Expr | None) -> Fields:
    return build_fields(
        messageName=check_name(name, "the name"), correlationKey=None if key is None else get_variable_path(key, "key")
    )


@locate_errors
def message(
    called: str, /, key: str | Expr | None = None, *, into: str | None = None, **labels: Unpack[Labels]
) -> Event:
    """Wait for a message.

    Args:
        called: The message name.
        key: The variable that holds the correlation key.
        into: The variable that receives the payload.
    """
    config = _build_message_config(called, key) | build_fields(resultVariable=check_variable(into))
    return Event(**build_identity("message", called, labels), _type="MESSAGE", _config=config)


@locate_errors
def signal(called: str, /, *, into: str | None = None, **labels: Unpack[Labels]) -> Event:
    """Wait for the signal named `called`. The variable `into` receives its payload."""
    config = build_fields(signalName=check_name(called, "the name"), resultVariable=check_variable(into))
    return Event(**build_identity("signal", called, labels), _type="SIGNAL", _config=config)


@locate_errors
def timer(
    after: Duration | None = None,
    *,
    at: str | datetime | Expr | None = None,
    every: Duration | None = None,
    times: int | None = None,
    zone: str | None = None,
    into: str | None = None,
    **labels: Unpack[Labels],
) -> Event:
    """Wait for a timer. Exactly one of `after`, `at` and `every` is required.

    Args:
        after: A duration.
        at: A date and time.
        every: A duration or a cron expression, for a timer that repeats.
        times: The number of occurrences, if `every` is a duration.
        zone: An IANA time zone. The default is UTC.
        into: The variable that receives the time at which the timer fired.
    """
    return build_timer_event("timer", build_timer_config(after, at, every, times, zone), into, labels)


def build_timer_event(call: str, schedule: Fields, into: str | None, labels: Labels) -> Event:
    words = describe_rule(next(iter(schedule.values())))
    config = schedule | build_fields(resultVariable=check_variable(into))
    return Event(**build_identity(call, words, labels, call, words), _type="TIMER", _config=config)


def build_timer_config(
    after: Duration | None = None,
    at: str | datetime | Expr | None = None,
    every: Duration | None = None,
    times: int | None = None,
    zone: str | None = None,
) -> Fields:
    if sum(time is not None for time in (after, at, every)) != 1:
        raise InvalidValue("it needs exactly one time: a duration, at= or every=")
    if isinstance(at, datetime) and at.tzinfo is None and zone is None:
        raise InvalidValue("at= has no time zone. Give the datetime one, or set zone=")
    if isinstance(after, str) and (after.startswith(("R/", "*")) or after[:4].isdigit()):
        raise InvalidValue("that is not a duration. For a date write timer(at=...), and for a cycle timer(every=...)")
    if isinstance(every, Expr):
        raise InvalidValue("every= cannot be an expression. Use a loop with a timer in it")
    cycle = format_duration(every)
    if cycle and cycle.startswith("P"):
        cycle = f"R{check_count(times, 'times') or ''}/{cycle}"
    elif times is not None:
        raise InvalidValue("times= needs a duration in every=")
    return build_fields(
        timerDuration=format_duration(after), timerDate=build_config_rule(at), timerCycle=cycle, timeZone=zone
    )


@locate_errors
def error(code: str, /, *, into: str | None = None, **labels: Unpack[Labels]) -> Event:
    """Return the error `code` as an event to catch with `on_event`. The variable `into` receives the error.

    The code `"*"` matches every other code except `TASK_FAILED`.
    """
    return build_error_event("error", code, into, labels)


def build_error_event(call: str, code: str, into: str | None, labels: Labels) -> Event:
    config = build_fields(errorCode=check_name(code, "the code"), resultVariable=check_variable(into))
    identity = build_identity(call, code, labels, call, "any" if code == "*" else code)
    return Event(**identity, _type="ERROR", _config=config)


def split_event(steps: Steps, *, interrupting: bool) -> tuple[Event, Path]:
    """Return the catch event with which `steps` must begin, and the steps that follow it."""
    path = flatten_steps(steps)
    if not path or not isinstance(event := path[0], Event):
        expected = "a message, signal, timer, error or escalation"
        raise build_type_error("the first argument", expected, path[0] if path else [])
    if event._type == "ERROR" and not interrupting:
        raise InvalidValue(f"{event.origin} cannot be non-interrupting, because an error always interrupts")
    return event, path[1:]


@locate_errors
def escalation(code: str, /, **labels: Unpack[Labels]) -> Event:
    """Return the escalation `code` as an event to catch with `on_event`, `.on` or `.interrupt_on`."""
    config = {"escalationCode": check_name(code, "the code")}
    return Event(**build_identity("escalation", code, labels), _type="ESCALATION", _config=config)


@locate_errors
def send(
    called: str, /, key: str | Expr | None = None, *, payload: Iterable[str] | None = None, **labels: Unpack[Labels]
) -> NodeBlock:
    """Send a message and continue.

    Args:
        called: The message name.
        key: The variable that holds the correlation key.
        payload: The variables that the message carries.
    """
    config = _build_message_config(called, key) | build_fields(payloadVariables=check_names(payload, "payload"))
    node = {"eventType": "MESSAGE", "throw": True, "config": config}
    return _ThrowEvent(**build_identity("send", called, labels, "send", called), _node=node)


@locate_errors
def broadcast(called: str, /, *, payload: Iterable[str] | None = None, **labels: Unpack[Labels]) -> NodeBlock:
    """Broadcast the signal named `called` with the variables named in `payload`, and continue."""
    config = build_fields(signalName=check_name(called, "the name"), payloadVariables=check_names(payload, "payload"))
    node = {"eventType": "SIGNAL", "throw": True, "config": config}
    return _ThrowEvent(**build_identity("broadcast", called, labels, "broadcast", called), _node=node)


@locate_errors
def report_error(code: str, /, message: str | None = None, **labels: Unpack[Labels]) -> NodeBlock:
    """Record the error `code` with `message`, and continue unless an enclosing subprocess or a parent catches it."""
    node = {"eventType": "ERROR", "config": build_fields(errorCode=check_name(code, "the code"), errorMessage=message)}
    return _ThrowEvent(**build_identity("report_error", code, labels, "report", code), _node=node)


@locate_errors
def escalate(code: str, /, message: str | None = None, **labels: Unpack[Labels]) -> NodeBlock:
    """Throw the escalation `code` with `message`, and continue. An enclosing subprocess or a parent may catch it."""
    config = build_fields(escalationCode=check_name(code, "the code"), escalationMessage=message)
    node = {"eventType": "ESCALATION", "config": config}
    return _ThrowEvent(**build_identity("escalate", code, labels, "escalate", code), _node=node)


class Start(NodeBlock):
    _config: Fields

    def _emit_start(self, graph: GraphBuilder) -> Edge:
        has_payload = self._config.get("triggerType") in ("MESSAGE", "SIGNAL")
        if has_payload and graph.build_result_mapping(self._config):
            raise self._build_error("needs into= under rules='bpmn', or its payload would become variables.")
        return graph.open_edge(graph.add_node(self, {"nodeType": "START", "config": self._config}))

    def _emit(self, graph: GraphBuilder, edge: Edge) -> None:
        raise self._build_error("must be at the head of workflow(...), before all steps.", Code.WRONG_EDGE_COUNT)


class _End(NodeBlock):
    _config: Fields

    def _emit(self, graph: GraphBuilder, edge: Edge) -> None:
        self._check_position(graph)
        key = graph.scope, repr((self._stem, self._config, self._labels, self._effects))
        if key not in graph.ends:
            block = self
            if graph.scope and self._labels.get("id") is not None:
                # No edge may leave a subprocess, so each subprocess needs its own node for a shared end.
                block = replace(self, _labels=self._labels | {"id": f"{graph.scope}:{self._labels['id']}"})
            stem = f"{graph.scope}:{self._stem}" if graph.scope else None
            graph.ends[key] = graph.add_node(block, {"nodeType": "END", "config": self._config}, stem=stem)
        graph.connect(edge, graph.ends[key])
        if self._config:
            graph.last_terminating_ends[graph.scope] = graph.ends[key]

    def _check_position(self, graph: GraphBuilder) -> None:
        if graph.scope and graph.scope not in graph.final_scopes and self._config.get("terminate"):
            raise self._build_error(
                f"cannot end the workflow from inside {graph.owners[graph.scope].origin}. "
                "Use fail(code) here, and .catch(code, end(...)) on an enclosing subprocess."
            )
        nearest = next((enclosure for enclosure in reversed(graph.enclosures) if enclosure.kind != "loop"), None)
        if not self._config and nearest and nearest.kind == "branch":
            text = f"would leave {nearest.block.origin} waiting for this branch. Remove it, or its terminate=False."
            raise self._build_error(text, Code.GATEWAY_SPLIT_BYPASSES_JOIN)


@locate_errors
def start(
    *,
    message: str | None = None,
    signal: str | None = None,
    at: str | datetime | None = None,
    every: Duration | None = None,
    times: int | None = None,
    zone: str | None = None,
    into: str | None = None,
    **labels: Unpack[Labels],
) -> NodeBlock:
    """Declare one trigger that starts an instance. Without arguments, the trigger is `app.start`.

    Args:
        message: A message name.
        signal: A signal name.
        at: A date and time.
        every: A duration or a cron expression. `times` and `zone` are as in `timer`.
        into: The variable that receives the trigger's payload.
    """
    triggers: list[Fields] = []
    if message is not None:
        triggers.append({"triggerType": "MESSAGE", "messageName": check_name(message, "message")})
    if signal is not None:
        triggers.append({"triggerType": "SIGNAL", "signalName": check_name(signal, "signal")})
    if any(time is not None for time in (at, every, times, zone)):
        triggers.append({"triggerType": "TIMER", **build_timer_config(None, at, every, times, zone)})
    if len(triggers) > 1:
        raise InvalidValue("it takes one trigger. For several, write one start(...) after another")
    if not triggers:
        if into is not None:
            raise InvalidValue("into= needs a trigger, whose payload it receives")
        return Start(**build_identity("start", None, labels), _config={})
    subject = describe_rule(list(triggers[0].values())[1])
    config = triggers[0] | build_fields(resultVariable=check_variable(into))
    return Start(**build_identity("start", subject, labels, "start", subject), _config=config)


@locate_errors
def end(called: str = "ended", /, *, terminate: bool = True, **labels: Unpack[Labels]) -> NodeBlock:
    """End the workflow successfully at a node named `called`, and cancel all other paths.

    With `terminate=False`, only this path ends and non-interrupting branches may finish.
    """
    labels.setdefault("id", check_name(called, "the name"))
    return _End(**build_identity("end", called, labels), _config={"terminate": True} if terminate else {})


@locate_errors
def fail(code: str, /, message: str | None = None, **labels: Unpack[Labels]) -> NodeBlock:
    """Fail the workflow with the error `code` and `message`, unless the error is caught."""
    config = build_fields(errorCode=check_name(code, "the code"), errorMessage=message)
    return _End(**build_identity("fail", code, labels, "fail", code), _config=config)
