"""A definite-assignment solver. A set of variable paths is an integer with one bit for each path that is read."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from heapq import heappop, heappush

from towpath.validation.dominators import search_depth_first

ANY_PATH = ""
"""As a write, it stands for an unknown set of variables."""


@dataclass(slots=True, eq=False)
class Point:
    """A program point. It has the intersection of its `sources`, or with `is_union` their union, and its `writes`."""

    index: int
    node_id: str
    """Empty for a point that belongs to no node."""
    sources: list[Point]
    writes: Collection[str] = ()
    kills: Collection[str] = ()
    """The local variables whose scope ends here."""
    is_union: bool = False
    defined: int = -1


class PathBits:
    def __init__(self, paths: Iterable[str]) -> None:
        self.indexes = {path: index for index, path in enumerate(dict.fromkeys(paths))}
        self._descendants: defaultdict[str, int] = defaultdict(int)
        for path, index in self.indexes.items():
            while path:
                self._descendants[path] |= 1 << index
                path = path.rpartition(".")[0]

    def compute_mask(self, writes: Iterable[str]) -> int:
        """A write creates the containers on its path, and the members of its value are unknown."""
        mask = 0
        for path in writes:
            if path == ANY_PATH:
                return -1
            mask |= self._descendants.get(path, 0)
            while "." in path:
                path = path.rpartition(".")[0]
                mask |= 1 << self.indexes[path] if path in self.indexes else 0
        return mask


def solve_flow(points: list[Point], bits: PathBits) -> None:
    """Set `defined` to the greatest fixed point. The first of `points` is the root, at which no path is defined."""
    points[0].defined = 0
    successors: list[list[int]] = [[] for _ in points]
    for point in points:
        for source in point.sources:
            successors[source.index].append(point.index)
    _, _, postorder = search_depth_first(successors, root=0)
    order, ranks = postorder[::-1], [0] * len(points)
    for rank, index in enumerate(order):
        ranks[index] = rank
    # In reverse postorder, a graph whose loops have one entry converges in one pass.
    # A back edge waits for the next pass, so that a header with many is not evaluated once for each.
    pending, is_queued = list(range(1, len(order))), [True] * len(order)
    while pending:
        next_pending = list[int]()
        while pending:
            rank = heappop(pending)
            is_queued[rank] = False
            point = points[order[rank]]
            if (defined := _evaluate_point(point, bits)) != point.defined:
                point.defined = defined
                for index in successors[point.index]:
                    if not is_queued[next_rank := ranks[index]]:
                        is_queued[next_rank] = True
                        heappush(pending if next_rank > rank else next_pending, next_rank)
        pending = next_pending


def _evaluate_point(point: Point, bits: PathBits) -> int:
    sources = iter(point.sources)
    defined = next(sources).defined
    for source in sources:
        # Reusing an equal integer saves a copy that has one bit for each path.
        if source.defined is not defined:
            defined = defined | source.defined if point.is_union else defined & source.defined
    if point.kills:
        defined &= ~bits.compute_mask(point.kills)
    if point.writes and (mask := bits.compute_mask(point.writes)):
        defined |= mask
    return defined


def find_undefined_trace(target: Point, bit_index: int) -> list[str]:
    """Return the node IDs of a short path from a START to `target` on which the bit is never set."""
    following: dict[Point, Point | None] = {target: None}
    pending, point = deque([target]), target
    while pending and (point := pending.popleft()).sources:
        # No source of a union has the bit, so any one of them explains it.
        for source in point.sources[:1] if point.is_union else point.sources:
            if source not in following and not source.defined >> bit_index & 1:
                following[source] = point
                pending.append(source)
    node_ids, step = list[str](), following[point]
    while step:
        node_ids.append(step.node_id)
        step = following[step]
    return list(dict.fromkeys(filter(None, node_ids)))
