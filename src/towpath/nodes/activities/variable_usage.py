"""Static analysis of the variables that a definition uses. It runs on first use, so other workflows pay nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from towpath.core.plan import Plan
from towpath.model.definition import WorkflowDefinition, WorkflowEdge
from towpath.model.nodes import (
    SetEffect,
    StartNode,
    StateNode,
    TimerEventNode,
    WorkflowNode,
    convert_start_event,
    is_event_subprocess,
)

_USAGE_BY_PLAN: WeakKeyDictionary[Plan, VariableUsage] = WeakKeyDictionary()


def get_variable_usage(plan: Plan) -> VariableUsage:
    if plan not in _USAGE_BY_PLAN:
        _USAGE_BY_PLAN[plan] = VariableUsage(plan.definition)
    return _USAGE_BY_PLAN[plan]


class VariableUsage:
    def __init__(self, definition: WorkflowDefinition) -> None:
        self._nodes = {id: convert_start_event(node) for id, node in definition.nodes.items()}
        self._edges_by_source: defaultdict[str, list[WorkflowEdge]] = defaultdict(list)
        for edge in definition.edges:
            self._edges_by_source[edge.source_node_id].append(edge)
        self._start_ids = {node.parent_node_id: id for id, node in self._nodes.items() if isinstance(node, StartNode)}
        self._decision_names_by_node: dict[str, set[str]] = {}

    @cached_property
    def referenced_names(self) -> set[str]:
        return self._find_referenced_names(self._nodes)

    @cached_property
    def assignment_names(self) -> set[str]:
        """The variables that determine the assignee or the candidate groups of a user task."""
        tasks = [node for node in self._nodes.values() if isinstance(node, StateNode)]
        rules = [rule for task in tasks for rule in (task.config.assignee, task.config.candidate_groups)]
        loops = [task.multi_instance.for_each for task in tasks if task.multi_instance]
        return set(_find_names([rule for rule in rules + loops if isinstance(rule, dict)]))

    @cached_property
    def reminder_names(self) -> set[str]:
        """The variables that only the branches of non-interrupting timers use."""
        timer_ids = [
            node.id
            for node in self._nodes.values()
            if isinstance(node, TimerEventNode) and node.attached_to_node_id and not node.interrupts
        ]
        entered_ids = {edge.destination_node_id for edges in self._edges_by_source.values() for edge in edges}
        entered_ids.update(id for scope_id, id in self._start_ids.items() if scope_id)
        entered_ids.update(id for id, node in self._nodes.items() if is_event_subprocess(node))
        other_ids = self._find_reachable(self._nodes.keys() - entered_ids - set(timer_ids), lambda _: True)
        written_names = {name for id in self._nodes.keys() - other_ids for name in _find_outputs(self._nodes[id])}
        return written_names - self._find_referenced_names(other_ids)

    @cached_property
    def counter_names(self) -> set[str]:
        """The variables that a `set` effect increments by 1."""
        effects = [effect for node in self._nodes.values() for effect in node.effects if isinstance(effect, SetEffect)]
        return {name for effect in effects for name, rule in effect.set.items() if _is_increment(name, rule)}

    def get_decision_names(self, node_id: str) -> set[str]:
        """Return the variables that a user task's outputs read, or the conditions before the next user tasks."""
        if node_id not in self._decision_names_by_node:
            node = self._nodes[node_id]
            rules = self._list_conditions(self._find_reachable([node_id], lambda n: not isinstance(n, StateNode)))
            rules += [node.mapping.outputs] if node.mapping else []
            rules += [node.multi_instance.output, node.multi_instance.until] if node.multi_instance else []
            self._decision_names_by_node[node_id] = set(_find_names(rules))
        return self._decision_names_by_node[node_id]

    def _find_reachable(self, start_ids: Iterable[str], can_enter: Callable[[WorkflowNode], bool]) -> set[str]:
        reached_ids = set(pending_ids := list(start_ids))
        while pending_ids:
            node = self._nodes[pending_ids.pop()]
            target_ids = [edge.destination_node_id for edge in self._edges_by_source.get(node.id, ())]
            # A token enters a SCOPE at its START, and reaches the SCOPE node and its edges when it ends inside.
            next_ids = [self._start_ids.get(id, id) for id in target_ids]
            for id in next_ids or filter(None, [node.parent_node_id]):
                if id not in reached_ids and can_enter(self._nodes[id]):
                    reached_ids.add(id)
                    pending_ids.append(id)
        return reached_ids

    def _list_conditions(self, node_ids: Iterable[str]) -> list[Any]:
        return [edge.condition for id in node_ids for edge in self._edges_by_source.get(id, ())]

    def _find_referenced_names(self, node_ids: Iterable[str]) -> set[str]:
        nodes = [self._nodes[id] for id in node_ids]
        fields = [[getattr(node, "config", None), node.effects, node.mapping, node.multi_instance] for node in nodes]
        return set(_find_names([fields, self._list_conditions(node.id for node in nodes)]))


def _is_increment(name: str, rule: Any) -> bool:
    match rule:
        case {"+": [{"var": path}, 1] | [1, {"var": path}]}:
            return path in (name, [name], [name, 0])
    return False


def _find_names(value: Any) -> Iterator[str]:
    """Yield the first path segment of every string. That includes literals, and needs no list of operators."""
    if isinstance(value, str):
        yield value.partition(".")[0]
    elif isinstance(value, msgspec.Struct):
        yield from _find_names(msgspec.structs.astuple(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_names(item)


def _find_outputs(node: WorkflowNode) -> Iterator[str]:
    yield from _find_names(getattr(getattr(node, "config", None), "result_variable", None))
    yield from _find_names([list(effect.set) for effect in node.effects if isinstance(effect, SetEffect)])
    yield from _find_names(list(node.mapping.outputs or ()) if node.mapping else None)
