"""Searches for a deadlock by running the core through the token states that one level of a definition can reach.

The search ignores data: every condition may be true or false, and every boundary event may fire, a non-interrupting one
up to twice. Tokens interact only at joins, where order is irrelevant, so each state advances one token in every way.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from msgspec.structs import replace

from towpath._util.limits import Limits
from towpath.compiler import compile_definition, lowering
from towpath.core.faults import FaultPolicy
from towpath.core.handlers import InMemoryNodeHandlerRegistry, NodeHandler
from towpath.core.instance import Instance, Origin
from towpath.core.plan import ExecutionConfig, GeneratedNodeType, PlanEdge, PlanNode
from towpath.core.step import Step, create_first_step
from towpath.core.tokens import Token
from towpath.core.triggers import Start, TicketTrigger, Trigger
from towpath.model.definition import WorkflowDefinition, WorkflowDefinitionDerivedData, WorkflowDefinitionDraft
from towpath.model.diagnostics import Diagnostics, ValidationError, ValidationErrorCode as Code, report_node
from towpath.model.nodes import EventNode, GatewayXORSplitNode
from towpath.nodes.events.intermediate import fire_event
from towpath.nodes.gateways.unpaired import SplitHandler
from towpath.nodes.registration import register_bpmn_handlers
from towpath.validation.graph import Graph, find_ancestors

_MAX_FIRINGS = 2
_TOKENS_PER_STATE = 20
"""Each further multiple of this many tokens counts as another state, because such a state takes longer."""
_MAX_REPORTED_MOVES = 40
_UNSTUBBED_NODE_TYPES = (
    "START",
    "END",
    "GATEWAY/XOR/JOIN",
    "GATEWAY/EVENT/SPLIT",
    GeneratedNodeType.AND_ENTRY,
    GeneratedNodeType.OR_JOIN,
)

type _Trace = tuple[str, _Trace] | None
"""A linked list of move labels, from the last move to the first."""


class _Move(TicketTrigger):
    edges: Sequence[PlanEdge] = ()


class _StubHandler(NodeHandler):
    """Waits at each node where data or an external event decides, until a `_Move` selects the outgoing edges."""

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        step.wait(token)

    def trigger(self, step: Step, token: Token, node: PlanNode, trigger: TicketTrigger) -> None:
        assert isinstance(trigger, _Move)
        if isinstance(node.model, EventNode):
            fire_event(step, token, node, None)
        elif node.model.node_type == GeneratedNodeType.SPLIT:
            SplitHandler().take_edges(step, token, node, trigger.edges)
        else:
            step.take(token, trigger.edges[0])


class _StubRegistry(InMemoryNodeHandlerRegistry):
    def get(self, node_type: str, default: Any = None) -> Any:
        return self[node_type] if node_type in _UNSTUBBED_NODE_TYPES else _StubHandler()


def search_for_deadlock(
    levels: Sequence[tuple[WorkflowDefinitionDraft, Graph, list[int]]],
    derived: WorkflowDefinitionDerivedData,
    limits: Limits,
) -> Diagnostics:
    """Search each level, given with its graph and its parallel joins. All share `limits.explored_states`."""
    budget = limits.explored_states
    for level, graph, joins in levels:
        state_space = _StateSpace(level, graph, joins, derived)
        for instance, trace, size in state_space.list_states():
            if instance.tokens and not any(token.wait for token in instance.tokens.values()):
                yield state_space.report_deadlock(instance, trace)
                break
            if (budget := budget - 1 - size // _TOKENS_PER_STATE) < 0:
                message = (
                    f"is a parallel join, and {limits.explored_states:,} states (Limits.explored_states) do not show "
                    "that it cannot deadlock. Move parts of the model into SCOPEs, which are checked one by one."
                )
                yield report_node(Code.TOO_MANY_STATES, graph.nodes[joins[0]], message)
                return


class _StateSpace:
    def __init__(
        self, level: WorkflowDefinitionDraft, graph: Graph, joins: list[int], derived: WorkflowDefinitionDerivedData
    ) -> None:
        bare_nodes = {
            id: replace(node, effects=(), mapping=None, multi_instance=None, parent_node_id=None)
            for id, node in level.nodes.items()
        }
        unlimited = replace(derived, loop_back_edge_ids_by_split_node_id={})
        register_bpmn_handlers(handlers := _StubRegistry())
        definition = WorkflowDefinition(
            id=level.id, nodes=bare_nodes, edges=level.edges, rules="bpmn", derived=unlimited
        )
        self._plan = compile_definition(definition, ExecutionConfig(handlers=handlers, policy=FaultPolicy.INCIDENT))
        self._graph = graph
        self._join_ancestors = find_ancestors(graph, joins, ())
        self._component_ranks = _rank_components(graph)

    def list_states(self) -> Iterator[tuple[Instance, _Trace, int]]:
        """Yield each reachable state with its trace and cost, breadth first so that the traces are shortest."""
        queue: deque[tuple[Instance | None, _Trace]] = deque([(None, None)])
        visited_keys: set[object] = set()
        while queue:
            previous, trace = queue.popleft()
            for instance, label in self._list_successors(previous):
                # Leaving a node and selecting its edges count as one move of the trace.
                is_partial_move = _find_token_at_generated_split(instance) is not None
                run = trace if is_partial_move else (label, trace)
                yield instance, run, max(_count_elements(instance), _count_elements(previous or instance))
                if (key := _build_state_key(instance)) not in visited_keys:
                    visited_keys.add(key)
                    (queue.appendleft if is_partial_move else queue.append)((instance, run))

    def _list_successors(self, previous: Instance | None) -> Iterator[tuple[Instance, str]]:
        if previous is not None:
            yield from ((self._apply_trigger(previous, move), label) for move, label in self._list_moves(previous))
            return
        for start in self._graph.starts:
            origin = Origin("", "", self._graph.nodes[start].id, "", 0)
            yield self._apply_trigger(Instance("", origin), Start(origin, {})), self._graph.format_id(start)

    def _apply_trigger(self, previous: Instance, trigger: Trigger) -> Instance:
        instance = Instance(previous.id, previous.origin)
        instance.state, instance.version, instance.notes = previous.state, previous.version, dict(previous.notes)
        instance.restore(map(replace, previous.scopes.values()), previous.tokens.values())
        create_first_step(self._plan, instance).apply(trigger, 0)
        return instance

    def _list_moves(self, instance: Instance) -> Iterator[tuple[_Move, str]]:
        # The most advanced token moves first, because a token in a loop could otherwise fork without end.
        waiting = [token for token in instance.tokens.values() if token.wait and not token.subscription_owner_id]
        furthest = max(waiting, key=lambda token: self._component_ranks[self._get_node_index(token)], default=None)
        token = _find_token_at_generated_split(instance) or furthest
        if token is None:
            return
        competitors = [other for other in waiting if other.scope == token.scope] if token.is_racing else [token]
        for competitor in competitors:
            node = self._plan.nodes[competitor.position_node_id]
            name = self._graph.format_id(self._get_node_index(competitor))
            for edges in self._list_edge_choices(node):
                taken = ", ".join(repr(self._get_source_id(edge.destination_id)) for edge in edges)
                yield _Move(competitor.ticket, edges), f"{name} to {taken}" if len(node.edges) > 1 else name
        for boundary_event in (instance.tokens[ticket] for ticket in token.boundary_tickets):
            index = self._get_node_index(boundary_event)
            if index not in self._graph.non_interrupting_events or (
                index in self._join_ancestors and boundary_event.fire_count < self._get_max_firings(boundary_event)
            ):
                yield _Move(boundary_event.ticket), f"{self._graph.format_id(index)} fires"

    def report_deadlock(self, instance: Instance, trace: _Trace) -> ValidationError:
        run: list[str] = []
        while trace:
            label, trace = trace
            run.append(label)
        labels = [*["..."] * (len(run) > _MAX_REPORTED_MOVES), *reversed(run[:_MAX_REPORTED_MOVES])]
        blocked_token = min(instance.tokens.values(), key=lambda token: self._graph.rank[self._get_node_index(token)])
        message = (
            f"waits forever for a token that cannot arrive, after this run: {'; '.join(labels)}. "
            "Where only one of its paths is taken, merge them with an XOR join."
        )
        return report_node(Code.CAN_DEADLOCK, self._graph.nodes[self._get_node_index(blocked_token)], message)

    def _get_max_firings(self, boundary_event: Token) -> int:
        config = self._plan.nodes[boundary_event.position_node_id].config
        return 1 if getattr(config, "timer_date", None) or getattr(config, "timer_duration", None) else _MAX_FIRINGS

    def _list_edge_choices(self, node: PlanNode) -> Iterator[Sequence[PlanEdge]]:
        defaults = [edge for edge in node.edges if edge.model.is_default]
        others = [edge for edge in node.edges if not edge.model.is_default and not edge.model.is_loop_escalation]
        unconditional = [edge for edge in others if edge.condition is None]
        if node.model.node_type == GeneratedNodeType.SPLIT:
            conditional = [edge for edge in others if edge.condition is not None]
            for count in range(len(conditional) + 1):
                for chosen in combinations(conditional, count):
                    if edges := [*unconditional, *chosen] or defaults:
                        yield edges
        elif isinstance(node.model, GatewayXORSplitNode) and unconditional:
            escalations = [edge for edge in node.edges if edge.model.is_loop_escalation]
            yield from ([edge] for edge in [*others[: others.index(unconditional[0]) + 1], *escalations])
        else:
            yield from ([edge] for edge in node.edges)

    def _get_source_id(self, node_id: str) -> str:
        return lowering.get_source_node_id(self._plan.definition, node_id)

    def _get_node_index(self, token: Token) -> int:
        return self._graph.index[self._get_source_id(token.position_node_id)]


def _find_token_at_generated_split(instance: Instance) -> Token | None:
    return next((token for token in instance.tokens.values() if token.position_node_id.endswith("#split")), None)


def _count_elements(instance: Instance) -> int:
    return len(instance.tokens) + len(instance.scopes)


def _build_state_key(instance: Instance) -> object:
    """Return a key that is equal for two states that differ only in their tickets."""
    keys_by_scope: defaultdict[str | None, list[str]] = defaultdict(list)
    for token in instance.tokens.values():
        if not token.subscription_owner_id:
            fired = [instance.tokens[ticket].fire_count for ticket in token.boundary_tickets]
            keys_by_scope[token.scope].append(f"{token.position_node_id}{fired}")
    for scope in reversed(instance.scopes.values()):
        keys_by_scope[scope.parent].append(f"{scope.split_node_id}({'#'.join(sorted(keys_by_scope[scope.id]))})")
    return tuple(sorted(keys_by_scope[None]))


def _rank_components(graph: Graph) -> dict[int, int]:
    """Rank the strongly connected components in topological order, with the second pass of Kosaraju's algorithm."""
    ranks: dict[int, int] = {}
    for rank, root in enumerate(graph.order):
        pending = [root]
        while pending:
            if (node := pending.pop()) not in ranks:
                ranks[node] = rank
                pending += graph.predecessors[node]
    return ranks
