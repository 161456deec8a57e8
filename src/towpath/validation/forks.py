"""Phase 6: every branch of a fork ends at that fork's join, and no other token reaches the join.

The *exits* of a node are the joins and plain ENDs that a token from that node can reach first, treating each fork that
it passes through as one step. Two rules then guarantee that a valid definition cannot deadlock:

- The only exit of a branch is its own join, so no join waits for a token that has gone elsewhere.
- The only exit of a START or a non-interrupting boundary event is an END, so no join receives an unexpected token.

A terminate or error END is not an exit, because it cancels every waiting token. Any path may therefore lead to one.
"""

from towpath.model import nodes
from towpath.model.diagnostics import Diagnostics, ValidationError, ValidationErrorCode as Code, report_node
from towpath.validation.graph import Graph


class Forks:
    """The pairing of joins and discriminators with their splits, by node index.

    An EVENT split without a discriminator is not a fork, because only one token leaves it. An EVENT split with several
    discriminators is paired with each, and every branch must pass through all of them in order.
    """

    def __init__(self, graph: Graph) -> None:
        self.split_by_join: dict[int, int] = {}
        """The split of each join."""
        self.next_join: dict[int, int] = {}
        """The join that follows each split, and each discriminator that is not the last of its split."""
        self.last_join: dict[int, int] = {}
        """The last join of each split."""
        self.origin_ids: dict[str, str] = {}
        """The id of each discriminator's split, by the discriminator's id."""

        nearest_race: dict[int, int | None] = {}
        for index in (*graph.order, *graph.unreachable):
            node = graph.nodes[index]
            race = nearest_race.get(graph.immediate_dominator[index])
            nearest_race[index] = index if isinstance(node, nodes.GatewayEventSplitNode) else race
            if isinstance(node, (nodes.GatewayANDJoinNode, nodes.GatewayORJoinNode)) and node.split_node_id is not None:
                self._pair(graph.index[node.split_node_id], index)
            elif isinstance(node, nodes.GatewayDiscriminatorNode):
                origin = race if node.origin_split_node_id is None else graph.index[node.origin_split_node_id]
                if origin is not None:
                    self._pair(origin, index)
                    self.origin_ids[node.id] = graph.nodes[origin].id

    def _pair(self, split: int, join: int) -> None:
        self.split_by_join[join] = split
        self.next_join[self.last_join.get(split, split)] = join
        self.last_join[split] = join


_PLAIN_END = -1
"""The exit that represents all plain ENDs."""
_MAX_EXITS = 3
"""Two exits prove an error and a third helps to classify it. Storing all exits would take quadratic time."""


def check_regions(graph: Graph, forks: Forks) -> Diagnostics:
    exits = _find_exits(graph, forks)
    for region_entry, join in forks.next_join.items():
        reached = {exit_node for branch in graph.successors[region_entry] for exit_node in exits[branch]}
        split = forks.split_by_join[join]
        errors = (
            _report_escaping_branch(graph, exits, split, join, exit_node) for exit_node in sorted(reached - {join})
        )
        yield from {error.code: error for error in errors}.values()

    bypassed = {join for join, split in forks.split_by_join.items() if not graph.dominates(split, join)}
    for origin in (*graph.starts, *filter(graph.is_reachable, sorted(graph.non_interrupting_events))):
        for join in exits[origin]:
            if join == _PLAIN_END:
                continue
            if graph.dominates(forks.split_by_join[join], origin):
                message = (
                    f"starts a non-interrupting branch that reaches the join {graph.format_id(join)}. "
                    "Give that branch its own END, or set cancelActivity to make the event interrupting."
                )
                yield report_node(Code.SIDE_PATH_ENTERS_JOIN, graph.nodes[origin], message)
            else:
                bypassed.add(join)
    for join in filter(graph.is_reachable, sorted(bypassed)):
        message = (
            f"can be reached by a token that bypasses its split {graph.format_id(forks.split_by_join[join])}. "
            "Lead other paths to the split, or to a node after the join."
        )
        yield report_node(Code.GATEWAY_JOIN_BYPASSED_BY_START, graph.nodes[join], message)

    yield from _check_races(graph, forks)


def _find_exits(graph: Graph, forks: Forks) -> list[list[int]]:
    """Return the exits of each node, by propagating every exit backwards along the paths of a single token."""
    exits: list[list[int]] = [[] for _ in graph.nodes]
    pending = [(end, _PLAIN_END) for end in graph.plain_ends] + [(join, join) for join in forks.split_by_join]
    while pending:
        node, exit_node = pending.pop()
        if exit_node in exits[node] or len(exits[node]) == _MAX_EXITS:
            continue
        exits[node].append(exit_node)
        if node in graph.non_interrupting_events:
            continue
        for source in graph.predecessors[node]:
            # A split's exits are those of its join's successors, because its own successors are inside the fork.
            if source not in forks.next_join:
                pending.append((forks.split_by_join.get(source, source), exit_node))
    return exits


def _report_escaping_branch(
    graph: Graph, exits: list[list[int]], split: int, join: int, exit_node: int
) -> ValidationError:
    location = "an END" if exit_node == _PLAIN_END else f"the join {graph.format_id(exit_node)} of another fork"
    error_message = f"has a branch that reaches {location} before its own join {graph.format_id(join)}."
    if exit_node != _PLAIN_END and (
        graph.dominates(exit_node, join)
        or any(join in exits[successor] for successor in graph.successors[exit_node][:1])
    ):
        message = f"{error_message} Nest the forks, so that the one opened last is joined first."
        return report_node(Code.GATEWAY_REGIONS_OVERLAP, graph.nodes[split], message)
    message = f"{error_message} Lead every path of every branch to that join, or to a terminate or error END."
    return report_node(Code.GATEWAY_SPLIT_BYPASSES_JOIN, graph.nodes[split], message)


def _check_races(graph: Graph, forks: Forks) -> Diagnostics:
    for index in graph.order:
        node = graph.nodes[index]
        if not isinstance(node, nodes.GatewayEventSplitNode) or index in forks.last_join:
            continue
        non_events = [first for first in graph.successors[index] if not _is_catch_event(graph.nodes[first])]
        if non_events:
            message = (
                f"has a branch that begins with {graph.format_id(non_events[0])}, not with a catch event, so nothing "
                "decides the race. Lead all branches to a discriminator, or begin each with a message, signal or timer."
            )
            yield report_node(Code.RACE_WITHOUT_DISCRIMINATOR, node, message)


def _is_catch_event(node: nodes.WorkflowNode) -> bool:
    return isinstance(node, nodes.EventNode) and node.waits_inline and not node.multi_instance
