"""Checks of each node's settings: required fields, timers and custom types in phase 1, and JSONLogic in phase 2."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Protocol

from msgspec import Struct

from towpath._util.errors import InvalidValue
from towpath._util.labels import normalize_label_updates
from towpath._util.limits import Limits
from towpath._util.time import parse_schedule
from towpath.expressions.jsonlogic import check_truth_tests, compile_rule
from towpath.model import nodes
from towpath.model.base import get_serialized_name
from towpath.model.configs import TriggerType
from towpath.model.conversion import convert_record
from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.diagnostics import (
    Diagnostics,
    ValidationError,
    ValidationErrorCode as Code,
    report_edge,
    report_node,
)
from towpath.validation.edges import OutgoingEdges
from towpath.validation.input_schema import check_input_schema

_TIMER_FIELDS = ("timer_date", "timer_duration", "timer_cycle")
COMPUTABLE_FIELDS = ("timer_date", "timer_duration", "timeout", "assignee", "candidate_groups")
EVENT_NAME_FIELDS = {
    "MESSAGE": "message_name",
    "SIGNAL": "signal_name",
    "ERROR": "error_code",
    "ESCALATION": "escalation_code",
}
"""The config field that identifies the event, by event type or trigger type."""


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _list_label_declarations(draft: WorkflowDefinitionDraft) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """Yield the location, node ID and value of each `labels` field."""
    if draft.labels:
        yield "labels", None, draft.labels
    for node in draft.nodes.values():
        if isinstance(node, nodes.SubprocessNode):
            for index, child in enumerate(node.config.children):
                if child.labels:
                    yield f"config.children[{index}].labels of node {node.id!r}", node.id, child.labels


def check_configs(draft: WorkflowDefinitionDraft) -> Diagnostics:
    yield from check_input_schema(draft)
    for location, node_id, labels in _list_label_declarations(draft):
        try:
            # An expression has no value yet, so only its name is checked.
            normalize_label_updates({name: None if isinstance(rule, dict) else rule for name, rule in labels.items()})
        except InvalidValue as error:
            yield ValidationError(code=Code.INVALID_DOCUMENT, message=f"{location}: {error}", node_id=node_id)
    for node in draft.nodes.values():
        if isinstance(node, nodes.TaskNode):
            yield from _require_field(node, node.config, "task_type")
        elif isinstance(node, nodes.TimerEventNode):
            yield from _check_timer(node, _TIMER_FIELDS)
        elif isinstance(node, nodes.EventNode):
            yield from _require_field(node, getattr(node, "config", None), EVENT_NAME_FIELDS[node.event_type])
        elif isinstance(node, nodes.StartNode):
            yield from _check_start(node)
        elif isinstance(node, nodes.EndNode) and node.config.error_code is not None:
            yield from _require_field(node, node.config, "error_code")
        elif isinstance(node, nodes.WaitNode) and isinstance(node.config.timeout, str):
            yield from _check_schedule(node, duration=node.config.timeout)
        elif isinstance(node, nodes.SubprocessNode):
            for index, child in enumerate(node.config.children):
                yield from _require_field(node, child, "definition_id", f"config.children[{index}]")


def _require_field(node: nodes.WorkflowNode, config: object, field: str, location: str = "config") -> Diagnostics:
    if _is_blank(getattr(config, field)):
        message = f"has no {location}.{get_serialized_name(field)}, or a blank one. Give it a value."
        yield report_node(Code.MISSING_REQUIRED_CONFIG_FIELD, node, message)


def _check_start(node: nodes.StartNode) -> Diagnostics:
    if field := EVENT_NAME_FIELDS.get(node.config.trigger_type):
        yield from _require_field(node, node.config, field)
    elif node.config.trigger_type is TriggerType.TIMER:
        allows_duration = node.parent_node_id is not None or node.config.timer_duration is not None
        yield from _check_timer(node, _TIMER_FIELDS if allows_duration else ("timer_date", "timer_cycle"))


def _check_timer(node: nodes.StartNode | nodes.TimerEventNode, fields: tuple[str, ...]) -> Diagnostics:
    set_fields = [field for field in fields if not _is_blank(getattr(node.config, field))]
    if len(set_fields) != 1:
        code = Code.CONFLICTING_TIMER_FIELDS if set_fields else Code.MISSING_REQUIRED_CONFIG_FIELD
        names = ", ".join(map(get_serialized_name, set_fields or fields))
        yield report_node(code, node, f"sets {len(set_fields)} of the timer fields {names}. Set exactly one.")
        return
    value = getattr(node.config, set_fields[0])
    # An expression has no value yet, so a placeholder duration lets the time zone be checked.
    schedule = {set_fields[0].removeprefix("timer_"): value} if isinstance(value, str) else {"duration": "PT1S"}
    yield from _check_schedule(node, **schedule, zone=node.config.time_zone)


def _check_schedule(node: nodes.WorkflowNode, **schedule: Any) -> Diagnostics:
    try:
        parse_schedule(**schedule)
    except InvalidValue as error:
        yield report_node(Code.INVALID_TIMER, node, f"has a time that cannot be used: {error}")


class NodeRules(Protocol):
    """The validation rules of a custom node type."""

    @property
    def config_type(self) -> type[Struct] | None:
        """The struct type that the node's `config` must convert to. With None, `config` stays a dict."""

    def validate(
        self, node: nodes.CustomNode, config: Any, edges: Sequence[WorkflowEdge]
    ) -> Iterable[str | ValidationError]:
        """Yield the errors of `node` and its outgoing `edges`. A string becomes an `INVALID_DOCUMENT` error."""


def check_custom_nodes(
    draft: WorkflowDefinitionDraft, outgoing: OutgoingEdges, node_types: Mapping[str, NodeRules]
) -> Diagnostics:
    # The reader converts `nodeType` to upper case, so the registered names are compared in upper case too.
    # A name with a slash is that of a built-in handler, such as GATEWAY/XOR/SPLIT.
    rules_by_type = {name.upper(): rules for name, rules in node_types.items() if "/" not in name}
    known_types = [*map(str, nodes.NodeType), *rules_by_type]
    for key, node in draft.nodes.items():
        if not isinstance(node, nodes.CustomNode):
            continue
        if node.type_name in rules_by_type:
            yield from _apply_node_rules(rules_by_type[node.type_name], node, outgoing[key])
        else:
            (nearest,) = get_close_matches(node.type_name, known_types, n=1, cutoff=0)
            message = (
                f"has the unknown nodeType {node.type_name!r}; the nearest known type is {nearest!r}. "
                "Correct it, or register the type."
            )
            yield report_node(Code.INVALID_DOCUMENT, node, message)


def _apply_node_rules(rules: NodeRules, node: nodes.CustomNode, edges: Sequence[WorkflowEdge]) -> Diagnostics:
    errors: Iterable[str | ValidationError]
    config_type: Any = rules.config_type  # Any struct type is convertible.
    try:
        config = node.config if config_type is None else convert_record(node.config, config_type, "config")
    except InvalidValue as error:
        errors = [str(error)]
    else:
        errors = rules.validate(node, config, edges)
    for item in errors:
        yield report_node(Code.INVALID_DOCUMENT, node, f"is not valid: {item}") if isinstance(item, str) else item


def check_expressions(draft: WorkflowDefinitionDraft, limits: Limits) -> Diagnostics:
    for location, node_id, labels in _list_label_declarations(draft):
        for name, rule in labels.items():
            if reason := _find_compile_error(rule, limits, is_condition=False):
                message = f"{location}: label {name!r} has invalid JSONLogic: {reason}"
                yield ValidationError(code=Code.INVALID_CONDITION, message=message, node_id=node_id)
    for edge in draft.edges:
        if edge.condition is not None and (reason := _find_compile_error(edge.condition, limits, is_condition=True)):
            yield report_edge(Code.INVALID_CONDITION, edge, f"has a condition that is not valid JSONLogic: {reason}")
    for node in draft.nodes.values():
        for location, rule in _list_rules(node):
            if reason := _find_compile_error(rule, limits, is_condition=location == "multiInstance.until"):
                yield report_node(Code.INVALID_CONDITION, node, f"has invalid JSONLogic in {location}: {reason}")


def _list_rules(node: nodes.WorkflowNode) -> Iterator[tuple[str, Any]]:
    for effect in node.effects:
        if isinstance(effect, nodes.SetEffect):
            for variable, rule in effect.set.items():
                yield f"the effect that sets {variable!r}", rule
    if node.mapping:
        for rules in (node.mapping.inputs, node.mapping.from_result, node.mapping.outputs):
            yield from ((f"the mapping of {variable!r}", rule) for variable, rule in (rules or {}).items())
    for field in ("for_each", "count", "until", "output") if node.multi_instance else ():
        yield f"multiInstance.{get_serialized_name(field)}", getattr(node.multi_instance, field)
    for field in COMPUTABLE_FIELDS:
        if isinstance(value := getattr(getattr(node, "config", None), field, None), dict):
            yield f"config.{get_serialized_name(field)}", value


def _find_compile_error(rule: Any, limits: Limits, *, is_condition: bool) -> str | None:
    if rule is None or isinstance(rule, int):
        return None  # The reader has checked these constants.
    try:
        compile_rule(rule, limits)
        check_truth_tests(rule, is_condition=is_condition)
    except InvalidValue as error:
        return str(error)
    return None
