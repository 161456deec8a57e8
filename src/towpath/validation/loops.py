"""Phase 3: every loop has one entry, closes at an XOR split of its own, and nests with other loops and with forks.

A loop is a back edge. Its region is its header and every node that reaches the edge without passing the header.
"""

from collections import Counter, defaultdict

from towpath.model.diagnostics import Diagnostics, ValidationErrorCode as Code, report_edge, report_node
from towpath.model.nodes import GatewayDiscriminatorNode, GatewayEventSplitNode, GatewayXORSplitNode
from towpath.validation.forks import Forks
from towpath.validation.graph import Arc, Graph


def get_loop_back_edge_ids(graph: Graph) -> dict[str, str]:
    return {arc.edge.source_node_id: arc.edge.id for arc in graph.back_arcs}


def check_loops(graph: Graph, forks: Forks) -> Diagnostics:
    yield from _check_back_edges(graph)
    if graph.retreating_arcs:
        regions = _LoopRegions(graph)
        for inner, outer in regions.overlapping if _is_reducible(graph) else ():
            message = (
                f"and edge {inner.edge.id!r} both return to {graph.format_id(outer.target)}, and the loops are "
                "not nested. Lead both paths to one XOR split, and return from there."
            )
            yield report_edge(Code.LOOPS_PARTIALLY_OVERLAP, outer.edge, message)
        yield from _check_races_in_loops(graph, regions.members)
        yield from _check_loops_against_forks(graph, forks)
    yield from check_loop_limits(graph)


def _is_reducible(graph: Graph) -> bool:
    """Return whether every cycle has one entry. Otherwise the choice of its retreating arc is arbitrary."""
    return len(graph.back_arcs) == len(graph.retreating_arcs)


def _check_back_edges(graph: Graph) -> Diagnostics:
    loop_counts: Counter[int] = Counter()
    for source, target, edge in graph.retreating_arcs:
        if not graph.dominates(target, source):
            message = (
                f"returns to {graph.format_id(target)} in a loop that can also be entered elsewhere. "
                "Make every path enter the loop at the node to which it returns."
            )
            yield report_edge(Code.LOOP_HAS_MULTIPLE_ENTRIES, edge, message)
        elif isinstance(graph.nodes[source], GatewayXORSplitNode):
            loop_counts[source] += 1
        else:
            message = (
                f"returns to {graph.format_id(target)}, but only an XOR split may close a loop. "
                "Put one on this edge; a single default edge is enough."
            )
            yield report_edge(Code.LOOP_BACK_EDGE_NOT_FROM_XOR_SPLIT, edge, message)
    for split, count in loop_counts.items():
        if count > 1:
            message = f"closes {count} loops. Give each back edge an XOR split of its own."
            yield report_node(Code.LOOP_SPLIT_CLOSES_MULTIPLE_LOOPS, graph.nodes[split], message)


class _LoopRegions:
    """Traverses each loop region backwards, inner loops first, and collapses it into its header with union-find.

    Regions with different headers are always disjoint or nested, so only those that share a header can overlap.
    """

    def __init__(self, graph: Graph) -> None:
        self.members: set[int] = set()
        self.overlapping: list[tuple[Arc, Arc]] = []
        self._graph = graph
        self._representatives = list(range(len(graph.nodes)))
        arcs_by_header: defaultdict[int, list[Arc]] = defaultdict(list)
        for arc in graph.back_arcs:
            arcs_by_header[arc.target].append(arc)
        for header in sorted(arcs_by_header, key=graph.rank.__getitem__, reverse=True):
            self._collapse(header, arcs_by_header[header])

    def _collapse(self, header: int, arcs: list[Arc]) -> None:
        body = {header}
        previous: Arc | None = None
        for arc in sorted(arcs, key=lambda arc: self._graph.rank[self._find_representative(arc.source)]):
            # The loops nest if each closing split leads to the next, so this traversal must reach the previous one.
            visited = {header}
            pending = [arc.source]
            while pending:
                node = self._find_representative(pending.pop())
                visited.add(node)
                if node not in body:
                    body.add(node)
                    pending.extend(filter(self._graph.is_reachable, self._graph.predecessors[node]))
            if previous is not None and self._find_representative(previous.source) not in visited:
                self.overlapping.append((previous, arc))
            previous = arc
        for node in body:
            self._representatives[node] = header
        self.members |= body

    def _find_representative(self, node: int) -> int:
        representatives = self._representatives
        while representatives[node] != node:
            representatives[node] = representatives[representatives[node]]
            node = representatives[node]
        return node


def _check_races_in_loops(graph: Graph, in_loops: set[int]) -> Diagnostics:
    paired_split_ids = {node.origin_split_node_id for node in graph.nodes if isinstance(node, GatewayDiscriminatorNode)}
    for index in sorted(in_loops):
        node = graph.nodes[index]
        if isinstance(node, GatewayEventSplitNode) and node.id not in paired_split_ids:
            message = (
                "is an EVENT split in a loop. Lead its branches to a discriminator whose originSplitNodeID names it."
            )
            yield report_node(Code.LOOP_CONTAINS_UNSUPPORTED_GATEWAY, node, message)
        elif isinstance(node, GatewayDiscriminatorNode) and node.origin_split_node_id is None:
            message = (
                "is a discriminator in a loop. Set its originSplitNodeID to its EVENT split, or make it an XOR join."
            )
            yield report_node(Code.LOOP_CONTAINS_UNSUPPORTED_GATEWAY, node, message)


def _check_loops_against_forks(graph: Graph, forks: Forks) -> Diagnostics:
    open_split = _find_innermost_open_splits(graph, forks)
    for source, header, edge in graph.retreating_arcs:
        source_split, header_split = open_split.get(source), open_split.get(header)
        if header in forks.split_by_join:
            split = forks.split_by_join[header]
        elif source_split is not None and graph.dominates(header, source_split):
            split = source_split
        elif header_split not in (None, header) and graph.dominates(forks.last_join[header_split], source):
            split = header_split
        else:
            continue
        message = (
            f"returns to {graph.format_id(header)} across the boundary of the fork from {graph.format_id(split)} to "
            f"{graph.format_id(forks.last_join[split])}. Put the loop inside one branch, or around the whole fork."
        )
        yield report_edge(Code.LOOP_PARTIALLY_OVERLAPS_GATEWAY_REGION, edge, message)


def _find_innermost_open_splits(graph: Graph, forks: Forks) -> dict[int, int]:
    """Return, for each node, the innermost split whose join a token leaving that node has not yet passed."""
    on_arrival: dict[int, int | None] = {}
    on_leaving: dict[int, int] = {}
    for node in graph.order:
        if node in graph.non_interrupting_events:
            continue
        # Sources of back edges come later in the order, so they have no entry yet.
        candidates = [on_leaving[source] for source in graph.predecessors[node] if source in on_leaving]
        split = on_arrival[node] = max(candidates, key=graph.rank.__getitem__, default=None)
        if node in forks.last_join:
            split = node
        elif node in forks.split_by_join and node not in forks.next_join:
            split = on_arrival.get(forks.split_by_join[node])
        if split is not None:
            on_leaving[node] = split
    return on_leaving


def check_loop_limits(graph: Graph) -> Diagnostics:
    back_edges = {arc.source: arc.edge for arc in graph.back_arcs}
    escalations = Counter(arc.source for arc in graph.arcs if arc.edge.is_loop_escalation)
    for index in graph.order:
        if graph.get_loop_limit(index) is None:
            continue
        node, back_edge = graph.nodes[index], back_edges.get(index)
        if back_edge is None and _is_reducible(graph):
            message = (
                "has maxLoopIterations but closes no loop. Move the limit to the XOR split that has the back edge."
            )
            yield report_node(Code.LOOP_MAX_ITERATIONS_ON_NON_LOOP_SPLIT, node, message)
        if escalations[index] != 1 or (back_edge is not None and back_edge.is_loop_escalation):
            message = (
                "has maxLoopIterations, so it needs an edge to take at the limit. "
                "Set isLoopEscalation on exactly one outgoing edge, other than the back edge."
            )
            yield report_node(Code.LOOP_MAX_ITERATIONS_WITHOUT_ESCALATION_EDGE, node, message)
