"""Structural checks under the `bpmn` rules.

Forks that also satisfy the structured rules cannot deadlock. For any others, the state-space search decides.
"""

from collections import Counter
from copy import copy
from itertools import chain, islice

from towpath._util.limits import Limits
from towpath.compiler.lowering import has_action_edges
from towpath.model import nodes
from towpath.model.definition import WorkflowDefinitionDerivedData, WorkflowDefinitionDraft
from towpath.model.diagnostics import Diagnostics, ValidationError, ValidationErrorCode as Code, report_node
from towpath.validation.edges import OutgoingEdges
from towpath.validation.forks import Forks, check_regions
from towpath.validation.graph import Graph, check_reachable_from_start, check_reaches_end
from towpath.validation.loops import check_loop_limits, check_loops
from towpath.validation.references import is_activity, split_by_scope
lazy from towpath.validation.bpmn.exploration import search_for_deadlock

_MAX_UNPAIRED_JOIN_ERRORS = 20
"""Each OR join that cannot be paired may cost a traversal of the whole graph."""


def check_structure(
    draft: WorkflowDefinitionDraft, outgoing: OutgoingEdges, errors: list[ValidationError], limits: Limits
) -> WorkflowDefinitionDerivedData:
    """Append the structural errors of `draft` to `errors`, and return its derived data."""
    derived = WorkflowDefinitionDerivedData(loop_back_edge_ids_by_split_node_id={})
    levels = [(level, Graph(level)) for level in split_by_scope(draft)]
    for _, graph in levels:
        graph.plain_ends += [
            index
            for index, node in enumerate(graph.nodes)
            if not outgoing[node.id] and not isinstance(node, nodes.EndNode)
        ]
        errors += [*check_reachable_from_start(graph), *check_loop_limits(graph), *check_reaches_end(graph)]
        errors += [*_check_races(graph), *_find_limited_loops(graph, derived)]
        errors += islice(_pair_or_joins(graph, outgoing, derived), _MAX_UNPAIRED_JOIN_ERRORS)
    # Only a parallel join waits for a token that may never come.
    unproven_levels = [
        (level, graph, joins)
        for level, graph in (() if errors else levels)
        if (joins := _find_joins(graph, nodes.GatewayType.AND))
        and not _is_well_nested(graph, outgoing, [*joins, *_find_joins(graph, nodes.GatewayType.OR)])
    ]
    if unproven_levels:
        errors += search_for_deadlock(unproven_levels, derived, limits)
    return derived


def _find_limited_loops(graph: Graph, derived: WorkflowDefinitionDerivedData) -> Diagnostics:
    """Record in `derived` the single back edge that each split with `maxLoopIterations` must have."""
    loop_counts = Counter(arc.source for arc in graph.back_arcs)
    for arc in graph.back_arcs:
        if graph.get_loop_limit(arc.source) is not None:
            derived.loop_back_edge_ids_by_split_node_id[arc.edge.source_node_id] = arc.edge.id
    for index in graph.order:
        if graph.get_loop_limit(index) is None:
            continue
        if loop_counts[index] > 1:
            message = f"has maxLoopIterations and closes {loop_counts[index]} loops. Give each an XOR split of its own."
            yield report_node(Code.LOOP_SPLIT_CLOSES_MULTIPLE_LOOPS, graph.nodes[index], message)
        elif not loop_counts[index] and len(graph.back_arcs) < len(graph.retreating_arcs):
            message = (
                "has maxLoopIterations, but no edge back to the only entry of a loop. Count in a variable instead."
            )
            yield report_node(Code.LOOP_MAX_ITERATIONS_ON_NON_LOOP_SPLIT, graph.nodes[index], message)


def _find_joins(graph: Graph, gateway_type: nodes.GatewayType) -> list[int]:
    return [
        index
        for index in graph.order
        if getattr(graph.nodes[index], "gateway_type", None) is gateway_type and len(graph.predecessors[index]) > 1
    ]


def _check_races(graph: Graph) -> Diagnostics:
    attached_node_ids = {getattr(node, "attached_to_node_id", None) for node in graph.nodes}
    for index, node in enumerate(graph.nodes):
        for first in graph.successors[index] if isinstance(node, nodes.GatewayEventSplitNode) else ():
            event = graph.nodes[first]
            if (
                event.node_type != "EVENT"
                or not is_activity(event)
                or event.multi_instance
                or event.id in attached_node_ids
            ):
                message = (
                    f"has a branch that begins with {event.id!r}, so nothing decides the race. "
                    "Begin each with a message, signal or timer that has no boundary event."
                )
                yield report_node(Code.RACE_WITHOUT_DISCRIMINATOR, node, message)


def _pair_or_joins(graph: Graph, outgoing: OutgoingEdges, derived: WorkflowDefinitionDerivedData) -> Diagnostics:
    pairs = derived.or_join_node_ids_by_split_node_id
    verified_splits: dict[int, int] = {}
    for join in _find_joins(graph, nodes.GatewayType.OR):
        split = graph.immediate_dominator[join]
        if split == len(graph.nodes) or not _is_inclusive_split(graph.nodes[split], outgoing):
            reason: str | None = "its branches do not begin at one OR or AND split"
        elif graph.nodes[split].id in pairs:
            reason = f"its split {graph.format_id(split)} has another join, {pairs[graph.nodes[split].id]!r}"
        else:
            reason = _find_region_violation(graph, split, join, verified_splits)
            pairs[graph.nodes[split].id] = graph.nodes[join].id
        if not reason:
            verified_splits[join] = split
        else:
            message = (
                f"is an OR join that cannot be paired: {reason}. Give it an OR split of its own whose branches "
                "lead nowhere else, or make it an XOR or AND join."
            )
            yield report_node(Code.OR_JOIN_NOT_PAIRED, graph.nodes[join], message)


def _is_inclusive_split(node: nodes.WorkflowNode, outgoing: OutgoingEdges) -> bool:
    if isinstance(node, nodes.GatewayNode):
        return node.gateway_type in (nodes.GatewayType.OR, nodes.GatewayType.AND)
    return len(outgoing[node.id]) > 1 and not has_action_edges(node, outgoing[node.id])


def _find_region_violation(graph: Graph, split: int, join: int, verified_splits: dict[int, int]) -> str | None:
    """Return why a token between `split` and `join` could go anywhere but to `join` or an END, or None.

    `verified_splits` maps each join that has passed this check to its split. The traversal skips those regions.
    """
    region, pending, skipped = {split}, list(graph.predecessors[join]), set()
    while pending:
        if (node := pending.pop()) == join:
            return "a loop returns to it"
        if node not in region:
            region.add(node)
            if node in verified_splits:
                skipped.add(verified_splits[node])
            pending += [verified_splits[node]] if node in verified_splits else graph.predecessors[node]
    for node in sorted(region):
        for successor in graph.successors[node]:
            is_boundary_event = getattr(graph.nodes[successor], "attached_to_node_id", None)
            if is_boundary_event and (node == split or successor in graph.non_interrupting_events):
                if successor in region:
                    return f"the boundary event {graph.format_id(successor)} leads to it from outside the branches"
            elif node in skipped and not is_boundary_event:
                continue
            elif successor == split:
                return f"a branch returns to its split {graph.format_id(split)}"
            elif (
                successor != join
                and successor not in region
                and not _leads_only_to_ends(graph, successor, bool(is_boundary_event))
            ):
                return f"a branch of {graph.format_id(split)} leaves for {graph.format_id(successor)}"
    return None


def _leads_only_to_ends(graph: Graph, node: int, is_boundary_event: bool) -> bool:
    return all(
        isinstance(graph.nodes[target], nodes.EndNode)
        for target in (graph.successors[node] if is_boundary_event else [node])
    )


def _is_well_nested(graph: Graph, outgoing: OutgoingEdges, joins: list[int]) -> bool:
    """Return whether all `joins`, the AND and OR gateways with several incoming edges, close properly nested forks."""
    paired = copy(graph)
    paired.nodes = list(graph.nodes)
    in_pairs: set[int] = set()
    for join in joins:
        split = graph.immediate_dominator[join]
        if split == len(graph.nodes) or split in in_pairs or not _is_matching_pair(graph, outgoing, split, join):
            return False
        in_pairs |= {split, join}
        split_id, join_id = graph.nodes[split].id, graph.nodes[join].id
        # The structured rules treat AND and OR forks alike.
        paired.nodes[split] = nodes.GatewayANDSplitNode(id=split_id, join_node_id=join_id)
        paired.nodes[join] = nodes.GatewayANDJoinNode(id=join_id, split_node_id=split_id)
    for index, node in enumerate(graph.nodes):
        edges = outgoing[node.id]
        if index in in_pairs:
            continue
        if not isinstance(node, nodes.GatewayNode):
            if len(edges) > 1 and not has_action_edges(node, edges):
                return False
        elif node.gateway_type in (nodes.GatewayType.AND, nodes.GatewayType.OR):
            if len(edges) > 1:
                return False
            paired.nodes[index] = nodes.GatewayXORJoinNode(id=node.id)
    forks = Forks(paired)
    # The region check propagates a join's exits to its split, so a join without edges ends at that split.
    paired.plain_ends = [forks.split_by_join.get(end, end) for end in graph.plain_ends]
    return next(chain(check_loops(paired, forks), check_regions(paired, forks)), None) is None


def _is_matching_pair(graph: Graph, outgoing: OutgoingEdges, split: int, join: int) -> bool:
    node = graph.nodes[split]
    edges = outgoing[node.id]
    has_boundary_events = len(graph.successors[split]) > len(edges)
    if len(graph.predecessors[split]) > 1 or len(graph.successors[join]) > 1 or has_boundary_events:
        return False
    if getattr(graph.nodes[join], "gateway_type", None) is nodes.GatewayType.OR:
        return True  # The OR join has been paired already.
    if isinstance(node, nodes.GatewayNode):
        takes_all = node.gateway_type is nodes.GatewayType.AND
    else:
        takes_all = not has_action_edges(node, edges) and not any(
            edge.condition is not None or edge.is_default or edge.is_loop_escalation for edge in edges
        )
    return takes_all and _has_one_edge_per_branch(graph, split, join)


def _has_one_edge_per_branch(graph: Graph, split: int, join: int) -> bool:
    """Return whether each branch enters `join` by one edge: a BPMN join counts edges instead of branches."""
    heads: set[int] = set()
    for last in graph.predecessors[join]:
        if last == split:
            continue
        if graph.dominates(join, last):
            return False
        head = last
        while graph.immediate_dominator[head] != split:
            head = graph.immediate_dominator[head]
        if head in heads or [node for node in graph.predecessors[head] if not graph.dominates(head, node)] != [split]:
            return False
        heads.add(head)
    return Counter(node for node in graph.successors[split] if node != join) == Counter(heads)
