"""Translates a definition to the program points and reads that the definite-assignment analysis solves."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from towpath.compiler.lowering import has_action_edges
from towpath.expressions.jsonlogic.reads import analyze_reads
from towpath.model import nodes
from towpath.model.base import get_serialized_name
from towpath.model.definition import WorkflowDefinition, WorkflowEdge
from towpath.model.nodes import EventType, GatewayType
from towpath.validation.configs import COMPUTABLE_FIELDS
from towpath.validation.edges import group_outgoing_edges
from towpath.validation.variable_flow import ANY_PATH, PathBits, Point

_COUNTERS = ("nrOfInstances", "nrOfCompletedInstances", "nrOfActiveInstances")
_THROWN_EVENT_TYPES = (EventType.ERROR, EventType.ESCALATION)
_WILDCARD = "*"


class Read(NamedTuple):
    path: str
    point: Point
    location: str


class VariableGraph:
    """Lists the points of each node in the order in which the core evaluates them.

    A scope's exit and a paired join wait for concurrent tokens, so they have the postcondition of the node at which
    those began: the paths that are defined once a token there and all its descendants have ended or joined.
    """

    def __init__(
        self, definition: WorkflowDefinition, parameters: Mapping[str, Collection[str]], checks_expressions: bool
    ) -> None:
        self._nodes = {id: nodes.convert_start_event(node) for id, node in definition.nodes.items()}
        self._outgoing, self._parameters = group_outgoing_edges(definition), parameters
        self._has_bpmn_rules, self._checks_expressions = definition.rules == "bpmn", checks_expressions
        self.points: list[Point] = []
        self.reads: list[Read] = []
        self.root = self._add_point("", [])
        self._entries = {id: self._add_point(id, []) for id in self._nodes}
        self._exits: dict[str, Point] = {}
        self._edge_points: dict[str, Point] = {}
        self._scope_exits: dict[str, Point] = {}
        self._inner_starts: dict[str, str] = {}
        self._subscribers: defaultdict[str, list[str]] = defaultdict(list)
        """The boundary events by activity."""
        self._event_subprocesses: defaultdict[str | None, list[str]] = defaultdict(list)
        self._joins = dict(definition.derived.or_join_node_ids_by_split_node_id)
        """The paired joins by split. They count tokens, so any of their incoming edges may stay unused."""
        for id, node in definition.nodes.items():
            if isinstance(node, nodes.StartNode) and node.parent_node_id:
                self._inner_starts[node.parent_node_id] = id
            elif isinstance(node, nodes.EventNode) and node.attached_to_node_id:
                self._subscribers[node.attached_to_node_id].append(id)
            elif isinstance(node, nodes.ScopeNode):
                self._scope_exits[id] = self._add_point(id, [])
                if node.triggered_by_event:
                    self._event_subprocesses[node.parent_node_id].append(id)
            elif not self._has_bpmn_rules and (join_id := getattr(node, "join_node_id", None)):
                self._joins[id] = join_id
        self._splits = {join_id: split_id for split_id, join_id in self._joins.items()}
        self._branch_postconditions = {split_id: self._add_point("", []) for split_id in self._joins}
        self._throw_points: dict[tuple[str | None, EventType, str | None], Point] = {}
        self._null_outputs: dict[Point, str] = {}
        """The output paths of multi-instance nodes that start as null, by the point at which an iteration starts."""
        for node in self._nodes.values():
            self._add_node(node)
        if self._null_outputs:
            self._declare_null_outputs()
        if self._inner_starts or self._joins:
            self._add_postconditions()

    def _add_point(
        self, node_id: str, sources: list[Point], writes: Collection[str] = (), *, is_union: bool = False
    ) -> Point:
        self.points.append(point := Point(len(self.points), node_id, sources, writes, (), is_union))
        return point

    def _add_writes(self, point: Point, paths: Collection[str]) -> Point:
        return self._add_point(point.node_id, [point], paths) if paths else point

    def _add_reads(self, point: Point, expression: Any, location: str) -> None:
        if self._checks_expressions and (paths := analyze_reads(expression).required):
            self._add_path_reads(point, sorted(paths), location)

    def _add_path_reads(self, point: Point, paths: Iterable[str | None], location: str) -> None:
        for path in paths:
            if path:
                self.reads.append(Read(path, point, location))

    def _add_mapping(self, point: Point, expressions: Mapping[str, Any]) -> Point:
        for name, expression in expressions.items():
            self._add_reads(point, expression, f"the mapping of {name!r}")
            point = self._add_writes(point, [ANY_PATH if name == _WILDCARD else name])
        return point

    def _add_effects(self, point: Point, node: nodes.WorkflowNode) -> Point:
        for effect in node.effects:
            for name, expression in () if isinstance(effect, str) else effect.set.items():
                self._add_reads(point, expression, f"the effect that sets {name!r}")
            point = self._add_writes(point, [ANY_PATH] if isinstance(effect, str) else effect.set)
        return point

    def _leave_scope(self, outer: Point, inner: Point, local_names: Collection[str]) -> Point:
        if not local_names:
            return inner
        visible = self._add_point(outer.node_id, [inner])
        visible.kills = [name.partition(".")[0] for name in local_names]
        return self._add_point(outer.node_id, [outer, visible], is_union=True)

    def _add_node(self, node: nodes.WorkflowNode) -> None:
        point = entry = self._entries[node.id]
        if node.id in self._splits:
            point = self._add_point(node.id, [entry, self._branch_postconditions[self._splits[node.id]]], is_union=True)
        elif isinstance(node, nodes.GatewayNode) and node.gateway_type is GatewayType.AND:
            entry.is_union = self._has_bpmn_rules
        if loop := node.multi_instance:
            self._add_reads(point, loop.for_each or loop.count, "multiInstance")
            local_names = [*_COUNTERS, *filter(None, [loop.item_variable, loop.index_variable])]
            point = self._add_writes(point, local_names)
            if loop.output_path and not loop.distinguishes_absent_output:
                self._null_outputs[point := self._add_point(node.id, [point])] = loop.output_path
        is_subscription = isinstance(node, nodes.EventNode) and bool(node.attached_to_node_id)
        if not is_subscription:
            point = self._add_effects(point, node)
        started = entry if loop else point
        if self._inner_starts:
            self._add_throws(node, started)
        if node.id in self._subscribers:
            self._add_boundary_events(node, started)
        completed, guard_point = self._add_execution(node, point)
        if is_subscription:
            completed = self._add_effects(completed, node)
        if isinstance(node, nodes.StartNode) and not node.parent_node_id:
            entry.sources.append(self.root)
            self._open_event_subprocesses(None, completed)
        if loop:
            self._add_reads(completed, loop.output, "multiInstance.output")
            self._add_reads(completed, loop.until, "multiInstance.until")
            # A collection may be empty, so only a positive constant count proves that an iteration ran.
            has_run = isinstance(loop.count, int) and loop.count > 0
            local_names = [*local_names, *filter(None, [loop.output_variable])]
            completed = self._leave_scope(entry, completed, local_names) if has_run else entry
            completed = self._add_writes(completed, [loop.result_variable] if loop.result_variable else ())
        self._exits[node.id] = completed
        self._add_edges(node, completed, completed if loop else point, guard_point)
        if node.parent_node_id and self._cancels_scope(node):
            self._scope_exits[node.parent_node_id].sources.append(completed)

    def _declare_null_outputs(self) -> None:
        """An iteration may leave its output null. An output that no node writes is an error, because it always is."""
        written_paths = {path for point in self.points for path in point.writes}
        bits = PathBits(self._null_outputs.values())
        written_mask = bits.compute_mask(written_paths)
        for point, path in self._null_outputs.items():
            if written_mask >> bits.indexes[path] & 1:
                point.writes = [path]

    def _add_execution(self, node: nodes.WorkflowNode, outer: Point) -> tuple[Point, Point]:
        """Return the point after `node`, and the point of its guards, at which its inputs are still visible."""
        mapping = node.mapping
        inputs = (mapping and mapping.inputs) or {}
        point = self._add_mapping(outer, inputs)
        if (config := getattr(node, "config", None)) is not None:
            self._add_config_reads(point, node, config)
        if isinstance(node, nodes.ScopeNode):
            self._entries[self._inner_starts[node.id]].sources.append(point)
            self._open_event_subprocesses(node.id, point)
            point = self._scope_exits[node.id]
        result_names = self._list_result_names(node, getattr(config, "result_variable", None))
        with_result = self._add_writes(point, result_names)
        if not mapping:
            return with_result, with_result
        extracted_names, outputs = list(mapping.from_result or ()), mapping.outputs or {}
        # Without a result variable, outputs can read the members of the result, which are unknown.
        has_members = not result_names and (_has_result(node) or isinstance(node, nodes.StartNode))
        self._add_mapping(self._add_writes(with_result, [ANY_PATH] if has_members else extracted_names), outputs)
        mapped_names = [*extracted_names, *outputs]
        written_names = mapped_names if mapping.isolated else [*result_names, *mapped_names]
        completed = self._add_writes(self._leave_scope(outer, point, inputs), written_names)
        return completed, self._add_writes(with_result, mapped_names)

    def _add_config_reads(self, point: Point, node: nodes.WorkflowNode, config: Any) -> None:
        if isinstance(node, nodes.TaskNode):
            task_type = node.config.task_type
            if names := self._parameters.get(task_type):
                self._add_path_reads(point, names, f"a parameter of the handler of {task_type!r}")
        elif isinstance(node, nodes.SubprocessNode):
            for index, child in enumerate(node.config.children):
                location = f"config.children[{index}]"
                self._add_path_reads(point, [child.for_each, *(child.form_map or {}).values()], location)
                with_item = self._add_writes(point, [child.item_variable] if child.for_each else ())
                for name, expression in (child.labels or {}).items():
                    self._add_reads(with_item, expression, f"the label {name!r} of {location}")
        elif not isinstance(node, nodes.StartNode):
            self._add_path_reads(point, [getattr(config, "correlation_key", None)], "config.correlationKey")
            for field in COMPUTABLE_FIELDS:
                if (value := getattr(config, field, None)) is not None:
                    self._add_reads(point, value, f"config.{get_serialized_name(field)}")

    def _list_result_names(self, node: nodes.WorkflowNode, result_variable: str | None) -> list[str]:
        if not result_variable:
            is_merged = isinstance(node, nodes.CustomNode) or (self._has_bpmn_rules and _has_result(node))
            return [ANY_PATH] if is_merged else []
        if isinstance(node, nodes.StartNode):
            is_written = node.config.trigger_type != "MANUAL"
        elif isinstance(node, nodes.EventNode):
            is_written = node.waits_inline or bool(node.attached_to_node_id)
        else:
            is_written = _has_result(node)
        return [result_variable] if is_written else []

    def _add_edges(self, node: nodes.WorkflowNode, point: Point, without_result: Point, guard_point: Point) -> None:
        edges, unmatched = self._outgoing[node.id], point
        is_exclusive = isinstance(node, nodes.GatewayNode) and node.gateway_type is GatewayType.XOR
        for edge in sorted(edges, key=lambda edge: edge.is_default) if len(edges) > 1 else edges:
            source = unmatched if edge.is_default or (is_exclusive and not edge.is_loop_escalation) else point
            if edge.action and isinstance(node, nodes.WaitNode) and edge.action == node.config.on_timeout:
                source = without_result
            if edge.condition is not None:
                location = f"the condition of edge {edge.id!r}"
                if edge.action and isinstance(node, nodes.StateNode):
                    self._add_reads(self._add_writes(guard_point, ["$actor"]), edge.condition, location)
                else:
                    reads = analyze_reads(edge.condition)
                    self._add_path_reads(source, sorted(reads.required) if self._checks_expressions else (), location)
                    source = self._add_writes(source, reads.present_if_true)
                    unmatched = self._add_writes(unmatched, reads.present_if_false)
            self._edge_points[edge.id] = source
            self._entries[edge.destination_node_id].sources.append(source)

    # Subscriptions

    def _get_throw_point(self, scope_id: str | None, event_type: EventType, code: str | None) -> Point:
        """Return the merge of the points in a scope that throw `code`. None is a code that is not known statically."""
        if (key := (scope_id, event_type, code)) not in self._throw_points:
            self._throw_points[key] = self._add_point("", [])
        return self._throw_points[key]

    def _add_throws(self, node: nodes.WorkflowNode, point: Point) -> None:
        throws: list[tuple[EventType, str | None, Point]] = []
        if isinstance(node, nodes.ScopeNode):
            throws = [(kind, None, self._merge_throws(node, point, kind, _WILDCARD)) for kind in _THROWN_EVENT_TYPES]
        elif isinstance(node, nodes.TaskNode | nodes.SubprocessNode | nodes.CustomNode):
            throws = [(kind, None, point) for kind in _THROWN_EVENT_TYPES]
        elif isinstance(node, nodes.EndNode) and node.config.error_code:
            throws = [(EventType.ERROR, node.config.error_code, point)]
        elif isinstance(node, nodes.EventNode) and not node.attached_to_node_id and (code := _get_code(node)):
            throws = [(node.event_type, code, point)]
        for event_type, code, source in throws:
            self._get_throw_point(node.parent_node_id, event_type, code).sources.append(source)
            self._get_throw_point(node.parent_node_id, event_type, _WILDCARD).sources.append(source)

    def _list_throw_points(self, scope_id: str | None, event_type: EventType, code: str) -> list[Point]:
        return [self._get_throw_point(scope_id, event_type, code), self._get_throw_point(scope_id, event_type, None)]

    def _merge_throws(self, scope: nodes.ScopeNode, started: Point, event_type: EventType, code: str) -> Point:
        """Return the point at which an error or escalation leaves `scope`."""
        thrown = self._add_point("", self._list_throw_points(scope.id, event_type, code))
        if scope.multi_instance:
            return started
        return self._leave_scope(started, thrown, (scope.mapping and scope.mapping.inputs) or ())

    def _add_boundary_events(self, node: nodes.WorkflowNode, started: Point) -> None:
        for event_id in self._subscribers[node.id]:
            event, source = self._nodes[event_id], started
            assert isinstance(event, nodes.EventNode)
            if isinstance(node, nodes.ScopeNode) and (code := _get_code(event)):
                source = self._merge_throws(node, started, event.event_type, code)
            elif event.interrupts and (name := _find_partial_result_variable(node)):
                source = self._add_writes(started, [name])
            self._entries[event_id].sources.append(source)

    def _open_event_subprocesses(self, scope_id: str | None, point: Point) -> None:
        for id in self._event_subprocesses.get(scope_id, ()):
            event = self._nodes[self._inner_starts[id]]
            assert isinstance(event, nodes.EventNode)
            code = _get_code(event)
            self._entries[id].sources += self._list_throw_points(scope_id, event.event_type, code) if code else [point]

    def _is_interrupting(self, event_id: str) -> bool:
        return isinstance(node := self._nodes[event_id], nodes.EventNode) and node.interrupts

    def _list_interrupting_events(self, activity_id: str) -> list[str]:
        return [id for id in self._subscribers.get(activity_id, ()) if self._is_interrupting(id)]

    def _cancels_scope(self, node: nodes.WorkflowNode) -> bool:
        """Return whether the enclosing scope completes with `node`, without waiting for its other tokens."""
        if isinstance(node, nodes.EndNode):
            return node.config.terminate and not node.config.error_code
        return nodes.is_event_subprocess(node) and self._is_interrupting(self._inner_starts[node.id])

    # Postconditions

    def _add_postconditions(self) -> None:
        postconditions, pending = dict[str, Point](), list[str]()

        def get_postcondition(node_id: str) -> Point:
            if node_id not in postconditions:
                postconditions[node_id] = self._add_point("", [])
                pending.append(node_id)
            return postconditions[node_id]

        def merge_branches(node: nodes.WorkflowNode, merged: Point) -> None:
            edges = self._list_unconditional_branches(node)
            merged.is_union = bool(edges)
            for edge in edges or self._outgoing[node.id]:
                point = self._edge_points[edge.id]
                if (next_id := edge.destination_node_id) in self._splits:
                    pass  # The split continues with the postcondition of its join.
                elif len(self._entries[next_id].sources) == 1:
                    point = get_postcondition(next_id)
                else:
                    # The merge at `next_id` drops what only this edge has.
                    point = self._add_point("", [get_postcondition(next_id), point], is_union=True)
                merged.sources.append(point)

        for scope_id, start_id in self._inner_starts.items():
            self._scope_exits[scope_id].sources.append(get_postcondition(start_id))
        for split_id, point in self._branch_postconditions.items():
            merge_branches(self._nodes[split_id], point)
        bypassed_split_ids = self._find_bypassed_splits()
        while pending:
            node = self._nodes[pending.pop()]
            point = postconditions[node.id]
            if event_ids := self._list_interrupting_events(node.id):
                point.sources = [completed := self._add_point("", []), *map(get_postcondition, event_ids)]
                point = completed
            if node.id in self._joins:
                point.is_union = True
                point.sources += [] if node.id in bypassed_split_ids else [get_postcondition(self._joins[node.id])]
                point.sources.append(self._branch_postconditions[node.id])
            elif self._outgoing[node.id]:
                merge_branches(node, point)
            elif not _is_terminating_end(node):
                point.sources.append(self._exits[node.id])

    def _list_unconditional_branches(self, node: nodes.WorkflowNode) -> list[WorkflowEdge]:
        """Return the edges that `node` takes concurrently, whatever the variables are."""
        edges = self._outgoing[node.id]
        if isinstance(node, nodes.GatewayNode):
            if node.gateway_type is GatewayType.AND:
                return [edge for edge in edges if edge.condition is None]
            is_inclusive = node.gateway_type is GatewayType.OR
        else:
            is_inclusive = self._has_bpmn_rules and not has_action_edges(node, edges)
        if not is_inclusive:
            return []
        return [edge for edge in edges if edge.condition is None and not (edge.is_default or edge.is_loop_escalation)]

    def _find_bypassed_splits(self) -> set[str]:
        """Return the splits with a branch that can end before their OR join, which then may never fire."""
        if not (self._has_bpmn_rules and self._joins):
            return set()
        predecessors = defaultdict(list)
        for id, edges in self._outgoing.items():
            for edge in edges:
                predecessors[edge.destination_node_id].append(id)
            for event_id in self._list_interrupting_events(id):
                predecessors[event_id].append(id)
        pending = [id for id, node in self._nodes.items() if not (self._outgoing[id] or _is_terminating_end(node))]
        visited, bypassed = set(pending), set[str]()
        while pending:
            if (id := pending.pop()) in self._splits:
                source_ids = [self._splits[id]]
            else:
                bypassed.update(source_ids := predecessors[id])
            pending += (new_ids := set(source_ids) - visited)
            visited |= new_ids
        return bypassed & self._joins.keys()


def _is_terminating_end(node: nodes.WorkflowNode) -> bool:
    return isinstance(node, nodes.EndNode) and (node.config.terminate or bool(node.config.error_code))


def _get_code(node: nodes.EventNode) -> str | None:
    if isinstance(node, nodes.ErrorEventNode):
        return node.config.error_code
    return node.config.escalation_code if isinstance(node, nodes.EscalationEventNode) else None


def _has_result(node: nodes.WorkflowNode) -> bool:
    """Return whether `node` completes with a value from outside, which may be an object."""
    if isinstance(node, nodes.MessageEventNode | nodes.SignalEventNode):
        return not node.throw
    if isinstance(node, nodes.SubprocessNode):
        return node.config.join != "none"
    return isinstance(node, nodes.ActivityNode) and not isinstance(node, nodes.ScopeNode)


def _find_partial_result_variable(node: nodes.WorkflowNode) -> str | None:
    """Return the variable in which `node`, if it is interrupted, stores the outputs that its children have so far."""
    if not isinstance(node, nodes.SubprocessNode) or node.multi_instance or (node.mapping and node.mapping.isolated):
        return None
    return node.config.result_variable if _has_result(node) else None
