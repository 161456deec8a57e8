"""One level of a definition as a graph of node indexes, and the reachability checks of phases 2 and 4."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.diagnostics import Diagnostics, ValidationErrorCode as Code, report_node
from towpath.model.nodes import EndNode, EventNode, GatewayXORSplitNode, StartNode
from towpath.validation.dominators import NO_NODE, Dominators


class Arc(NamedTuple):
    source: int
    target: int
    edge: WorkflowEdge


class Graph:
    """The references of the draft must be valid. A boundary event counts as a successor of its attached activity."""

    def __init__(self, draft: WorkflowDefinitionDraft) -> None:
        self.nodes = list(draft.nodes.values())
        self.index = {node.id: index for index, node in enumerate(self.nodes)}
        self.arcs = [Arc(self.index[e.source_node_id], self.index[e.destination_node_id], e) for e in draft.edges]
        self.starts: list[int] = []
        self.plain_ends: list[int] = []
        self.terminating_ends: list[int] = []
        """The terminate and error ENDs, which cancel every other token of their scope."""
        self.non_interrupting_events: set[int] = set()
        """The non-interrupting boundary events, whose tokens start outside every fork."""

        links = [(source, target) for source, target, _ in self.arcs]
        for index, node in enumerate(self.nodes):
            if isinstance(node, StartNode):
                self.starts.append(index)
            elif isinstance(node, EndNode):
                is_terminating = node.config.terminate or node.config.error_code is not None
                (self.terminating_ends if is_terminating else self.plain_ends).append(index)
            elif isinstance(node, EventNode) and node.attached_to_node_id is not None:
                links.append((self.index[node.attached_to_node_id], index))
                if not node.interrupts:
                    self.non_interrupting_events.add(index)
        self.successors: list[list[int]] = [[] for _ in self.nodes]
        self.predecessors: list[list[int]] = [[] for _ in self.nodes]
        for source, target in links:
            self.successors[source].append(target)
            self.predecessors[target].append(source)

        # A virtual root, whose index follows the last node's, precedes all STARTs.
        dominators = Dominators([*self.successors, self.starts], root=len(self.nodes))
        self.order = dominators.order[1:]
        self.rank = dominators.rank
        self.unreachable = [index for index in range(len(self.nodes)) if not self.is_reachable(index)]
        self.immediate_dominator = dominators.immediate
        self.dominates = dominators.dominates

        self.retreating_arcs = [arc for arc in self.arcs if NO_NODE < self.rank[arc.target] <= self.rank[arc.source]]
        """The arcs that go backwards in depth-first order. Every reachable cycle contains one."""
        self.back_arcs = [arc for arc in self.retreating_arcs if self.dominates(arc.target, arc.source)]
        """The retreating arcs whose target, the loop header, is the only entry of their loop."""

    def is_reachable(self, node: int) -> bool:
        return self.rank[node] != NO_NODE

    def get_loop_limit(self, index: int) -> int | None:
        node = self.nodes[index]
        return node.max_loop_iterations if isinstance(node, GatewayXORSplitNode) else None

    def format_id(self, node: int) -> str:
        """Return the id of the node at index `node`, quoted for an error message."""
        return repr(self.nodes[node].id)


def check_reachable_from_start(graph: Graph) -> Diagnostics:
    for index in graph.unreachable:
        message = "cannot be reached from a START. Connect or remove it."
        yield report_node(Code.UNREACHABLE_FROM_START, graph.nodes[index], message)


def check_reaches_end(graph: Graph) -> Diagnostics:
    # A back edge with `maxLoopIterations` is eventually disabled, so it does not count as a path to an END.
    limited_back_links = {
        (source, target) for source, target, _ in graph.back_arcs if graph.get_loop_limit(source) is not None
    }
    # A non-interrupting branch releases its attached activity only if it reaches a terminate or error END.
    non_interrupting_links = {
        (activity, boundary_event)
        for boundary_event in graph.non_interrupting_events
        for activity in graph.predecessors[boundary_event]
    }
    can_end = find_ancestors(graph, graph.terminating_ends, limited_back_links)
    can_end |= find_ancestors(graph, graph.plain_ends, limited_back_links | non_interrupting_links)
    for index, node in enumerate(graph.nodes):
        if index not in can_end:
            message = "has no path to an END, so a token there would never finish. Add a path to one."
            yield report_node(Code.CANNOT_REACH_END, node, message)


def find_ancestors(graph: Graph, targets: Iterable[int], excluded_links: Container[tuple[int, int]]) -> set[int]:
    pending = list(targets)
    ancestors = set(pending)
    while pending:
        node = pending.pop()
        for source in graph.predecessors[node]:
            if source not in ancestors and (source, node) not in excluded_links:
                ancestors.add(source)
                pending.append(source)
    return ancestors
