"""Control flow blocks: choices, forks, races and loops."""

from dataclasses import replace
from typing import Any, NamedTuple, Self, Unpack

from towpath._util.errors import InvalidValue
from towpath.blocks.arguments import Labels, build_fields, build_id_stem, check_count, check_name, describe_rule
from towpath.blocks.base import (
    Block,
    Edge,
    GraphBuilder,
    NodeBlock,
    Path,
    Steps,
    build_gateway,
    build_identity,
    flatten_steps,
)
from towpath.blocks.errors import build_type_error, locate_errors
from towpath.blocks.events import Event, fail
from towpath.blocks.expressions import Condition, build_condition
from towpath.model.diagnostics import ValidationErrorCode as Code


class _Case(NamedTuple):
    condition: Any
    path: Path


class _Conditional(NodeBlock):
    _cases: tuple[_Case, ...]
    _otherwise: Path | None = None

    @locate_errors
    def otherwise(self, *steps: Steps) -> Self:
        """Return a copy that runs `steps` if no condition is true. By default the next block follows."""
        if self._otherwise is not None:
            raise InvalidValue(f"{self.origin} has one already")
        return replace(self, _otherwise=flatten_steps(steps))

    def _open_branches(self, graph: GraphBuilder, split: str) -> list[tuple[Path, Edge]]:
        cases = [(case.path, graph.open_edge(split, condition=case.condition)) for case in self._cases]
        return [*cases, (self._otherwise or (), graph.open_edge(split, isDefault=True))]


class Choice(_Conditional):
    @locate_errors
    def when(self, condition: Condition, /, *steps: Steps) -> Self:
        """Return a copy that runs `steps` if `condition` is true and no earlier condition is, like `elif`."""
        if self._otherwise is not None:
            raise InvalidValue("it must come before otherwise(...)")
        return replace(
            self, _cases=(*self._cases, _Case(build_condition(condition, "the condition"), flatten_steps(steps)))
        )

    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge | None:
        split = graph.add_node(self, build_gateway("XOR", "SPLIT"), edge)
        return graph.merge(self, split, [graph.add_blocks(*branch) for branch in self._open_branches(graph, split)])


class Inclusive(_Conditional):
    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge | None:
        split = graph.add_node(self, build_gateway("OR", "SPLIT"), edge)
        return _Fork(self, graph, split, self._open_branches(graph, split)).join_pair("OR")


class _Concurrent(NodeBlock):
    _paths: tuple[Path, ...]
    _first: str

    @property
    def _anchor(self) -> str:
        return self._first

    def _emit_fork(self, graph: GraphBuilder, gateway_type: str, edge: Edge) -> _Fork:
        split = graph.add_node(self, build_gateway(gateway_type, "SPLIT"), edge)
        return _Fork(self, graph, split, [(path, graph.open_edge(split)) for path in self._paths])


class _Parallel(_Concurrent):
    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge | None:
        return self._emit_fork(graph, "AND", edge).join_pair("AND")


class _Race(_Concurrent):
    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge | None:
        non_event_index = next(
            (index for index, path in enumerate(self._paths) if not isinstance(path[0], Event)), None
        )
        if graph.bpmn and non_event_index is not None:
            raise self._build_error(
                f"has a branch that begins with {self._paths[non_event_index][0].origin}. Under the bpmn rules, "
                "each must begin with a message, signal or timer. Use .interrupt_on(...) on a subprocess instead.",
                Code.RACE_WITHOUT_DISCRIMINATOR,
            )
        fork = self._emit_fork(graph, "EVENT", edge)
        if graph.bpmn or not (fork.join_edges or non_event_index is not None):
            return graph.merge(self, fork.split, fork.join_edges)
        continues = bool(fork.join_edges)
        if not continues and non_event_index is not None:
            fork.connect_terminating_branch(non_event_index)
        return fork.join(build_gateway("DISCRIMINATOR", "JOIN", originSplitNodeID=fork.split), continues)[1]


class _Fork:
    """The branches of one split, which have been added to the graph but not yet joined."""

    def __init__(self, block: NodeBlock, graph: GraphBuilder, split: str, branches: list[tuple[Path, Edge]]) -> None:
        self.block, self.graph, self.split = block, graph, split
        self.opening_edges = [edge for _, edge in branches]
        with graph.enclose("branch", block, split):
            closing_edges = [graph.add_blocks(*branch) for branch in branches]
        self.join_edges = [edge for edge in closing_edges if edge]
        self.terminating_indexes = [index for index, edge in enumerate(closing_edges) if not edge]

    def connect_terminating_branch(self, index: int) -> None:
        """Give a branch that always ends the workflow an edge to the join, which is never taken.

        The validator requires a path to every join, and under the bpmn rules a join waits only for its incoming edges.
        """
        graph, opening = self.graph, self.opening_edges[index]
        first = opening["destinationNodeID"]
        bypass = graph.add_auxiliary_node(self.block, f"{self.split}:ends", build_gateway("XOR", "SPLIT"), opening)
        graph.connect(graph.open_edge(bypass, isDefault=True), first)
        self.join_edges.append(graph.open_edge(bypass, condition={"!": [True]}, name="never"))

    def join_pair(self, gateway_type: str) -> Edge | None:
        continues = not self.terminating_indexes if gateway_type == "AND" else bool(self.join_edges)
        # The bpmn rules need an edge for every branch, and the default rules need only one edge into the join.
        unconnected = self.terminating_indexes if self.graph.bpmn or not self.join_edges else []
        for index in unconnected if self.graph.bpmn else unconnected[:1]:
            self.connect_terminating_branch(index)
        join, outgoing = self.join(build_gateway(gateway_type, "JOIN", splitNodeID=self.split), continues)
        self.graph.nodes[self.split]["joinNodeID"] = join
        return outgoing

    def join(self, node: dict[str, Any], continues: bool) -> tuple[str, Edge | None]:
        graph = self.graph
        join = graph.add_auxiliary_node(self.block, f"{self.split}:join", node, *self.join_edges)
        if continues:
            return join, graph.open_edge(join)
        if graph.scope not in graph.last_terminating_ends:
            raise self.block._build_error(
                "has a branch that never finishes. Give its loop an exit.", Code.CANNOT_REACH_END
            )
        graph.connect(graph.open_edge(join, name="never"), graph.last_terminating_ends[graph.scope])
        return join, None


@locate_errors
def when(condition: Condition, /, *steps: Steps, **labels: Unpack[Labels]) -> Choice:
    """Run `steps` if `condition` is true. Add further cases with `.when` and `.otherwise`."""
    case = _Case(build_condition(condition, "the condition"), flatten_steps(steps))
    words = describe_rule(case.condition)
    return Choice(**build_identity("when", words, labels, "if", words), _cases=(case,))


@locate_errors
def inclusive(*cases: Choice, **labels: Unpack[Labels]) -> Inclusive:
    """Run concurrently each of `cases`, which are `when(...)` blocks, whose condition is true, and wait for them."""
    for case in cases:
        if not isinstance(case, Choice) or len(case._cases) > 1 or case._otherwise is not None:
            raise build_type_error("each branch", "a when(...) with no further case and no otherwise", case)
        if case._labels or case._effects:
            raise InvalidValue(f"{case.origin} has no node here. Put its labels and effects on inclusive(...)")
    if not cases:
        raise InvalidValue("it needs a branch")
    identity = build_identity("inclusive", None, labels, "inclusive", describe_rule(cases[0]._cases[0].condition))
    return Inclusive(**identity, _cases=tuple(case._cases[0] for case in cases))


@locate_errors
def parallel(*branches: Steps, **labels: Unpack[Labels]) -> NodeBlock:
    """Run `branches` concurrently, and wait for all. A branch is a block or a list of blocks."""
    return _Parallel(**_build_concurrent_fields("parallel", branches, labels))


@locate_errors
def race(*branches: Steps, **labels: Unpack[Labels]) -> NodeBlock:
    """Run `branches` concurrently until one wins, and cancel the others.

    A branch that begins with a message, signal or timer wins when that occurs. Any other branch wins when it finishes.
    """
    return _Race(**_build_concurrent_fields("race", branches, labels))


def _build_concurrent_fields(call: str, branches: tuple[Steps, ...], labels: Labels) -> dict[str, Any]:
    paths = tuple(map(flatten_steps, branches))
    if not paths or not all(paths):
        raise InvalidValue("it needs branches, each with a step")
    if len(paths) == 1 and isinstance(branches[0], list | tuple) and len(paths[0]) > 1:
        raise InvalidValue(
            f"one list is one branch, whose steps run in sequence. For a branch each, write {call}(*list)"
        )
    first = build_id_stem(paths[0][0]._anchor)
    return {**build_identity(call, None, labels, call, first), "_paths": paths, "_first": first}


LOOP_LIMIT = "LOOP_LIMIT"
"""The error code of a loop that reaches its limit and has no `on_limit`."""


class Loop(NodeBlock):
    _body: Path
    _until: Any
    _limit: int | None
    _on_limit: Path | None = None

    @locate_errors
    def on_limit(self, *steps: Steps) -> Self:
        """Return a copy that runs `steps` when `limit` is exceeded, instead of failing with `LOOP_LIMIT`."""
        if self._limit is None or self._on_limit is not None:
            raise InvalidValue(f"{self.origin} has no limit=, or has its on_limit already")
        return replace(self, _on_limit=flatten_steps(steps))

    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge | None:
        header = graph.add_node(self, build_gateway("XOR", "JOIN"), edge)
        with graph.enclose("loop", self, header) as enclosure:
            outgoing = graph.add_blocks(self._body, graph.open_edge(header))
        back_edges, split_id = enclosure.back_edges, None
        if self._until is not None:
            if outgoing is None:
                raise self._build_error(
                    "never tests until=, because no path reaches the end of its steps. Remove until=."
                )
            split_id = graph.add_auxiliary_node(self, f"{header}:until", build_gateway("XOR", "SPLIT"), outgoing)
            outgoing = graph.open_edge(split_id, condition=self._until)
        if back_edges:
            # All back edges share one split, so that they share one iteration count.
            back_edges += [graph.open_edge(split_id, isDefault=True)] if split_id else []
            split_id = graph.add_auxiliary_node(self, f"{header}:again", build_gateway("XOR", "SPLIT"), *back_edges)
        if split_id is None:
            raise self._build_error("never repeats. Give it until=, or put again() among its steps.")
        graph.connect(graph.open_edge(split_id, isDefault=True), header)
        if self._limit is None:
            return outgoing
        graph.nodes[split_id] |= build_fields(maxLoopIterations=self._limit - 1)
        on_limit = (replace(fail(LOOP_LIMIT), origin=self.origin),) if self._on_limit is None else self._on_limit
        escalation_edge = graph.open_edge(split_id, isLoopEscalation=True)
        return graph.merge(self, header, [outgoing, graph.add_blocks(on_limit, escalation_edge)])


class _Again(Block):
    _loop_id: str | None

    def _emit(self, graph: GraphBuilder, edge: Edge) -> None:
        crossed = None
        for enclosure in reversed(graph.enclosures):
            if enclosure.kind != "loop":
                crossed = crossed or enclosure
            elif self._loop_id in (None, enclosure.block._labels.get("id")):
                if crossed:
                    raise self._build_error(
                        f"cannot leave the {crossed.kind} that {crossed.block.origin} begins. "
                        "Assign a variable here, and test it in the loop's until=.",
                        Code.LOOP_PARTIALLY_OVERLAPS_GATEWAY_REGION,
                    )
                enclosure.back_edges.append(edge)
                return
        raise self._build_error("is in no loop(...)" + (" with that id." if self._loop_id else "."))


@locate_errors
def loop(*steps: Steps, until: Condition | None = None, limit: int | None = None, **labels: Unpack[Labels]) -> Loop:
    """Run steps repeatedly.

    Args:
        *steps: The loop body. `again()` inside it starts the next iteration immediately.
        until: A condition, tested after each iteration, that ends the loop.
        limit: The maximum number of iterations, including the first.
    """
    if not (body := flatten_steps(steps)):
        raise InvalidValue("it needs a step")
    rule = None if until is None else build_condition(until, "until")
    stem = ("loop", body[0]._anchor) if until is None else ("until", describe_rule(rule))
    return Loop(
        **build_identity("loop", None, labels, *stem), _body=body, _until=rule, _limit=check_count(limit, "limit")
    )


@locate_errors
def again(loop_id: str | None = None, /) -> Block:
    """Start the next iteration of the innermost loop, or of the enclosing loop whose id is `loop_id`."""
    loop_id = None if loop_id is None else check_name(loop_id, "the loop's id")
    return _Again(**build_identity("again", loop_id, {}), _loop_id=loop_id)
