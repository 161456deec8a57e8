"""Depth-first order and dominators (Lengauer and Tarjan), in O(m log n) and without recursion."""

from collections.abc import Sequence

NO_NODE = -1


class Dominators:
    """The dominator tree from `root`. Node A dominates node B if every path from `root` to B passes through A."""

    def __init__(self, successors: Sequence[Sequence[int]], root: int) -> None:
        preorder, parent, postorder = search_depth_first(successors, root)
        self.order = postorder[::-1]
        """The reachable nodes in reverse postorder."""
        self.rank = [NO_NODE] * len(successors)
        """The index of each node in `order`."""
        for rank, node in enumerate(self.order):
            self.rank[node] = rank
        self.immediate = _compute_immediate_dominators(successors, preorder, parent)

        # Number the dominator tree so that every subtree is one range.
        self._size = [1] * len(successors)
        for node in postorder[:-1]:
            self._size[self.immediate[node]] += self._size[node]
        self._first = [NO_NODE] * len(successors)
        self._first[root] = 0
        next_free = [1] * len(successors)
        for node in self.order[1:]:
            dominator = self.immediate[node]
            self._first[node] = next_free[dominator]
            next_free[node] = next_free[dominator] + 1
            next_free[dominator] += self._size[node]

    def dominates(self, dominator: int, descendant: int) -> bool:
        """Return whether `dominator` dominates `descendant`. A reachable node dominates itself."""
        first = self._first[dominator]
        return 0 <= first <= self._first[descendant] < first + self._size[dominator]


def search_depth_first(successors: Sequence[Sequence[int]], root: int) -> tuple[list[int], list[int], list[int]]:
    """Return the reachable nodes in preorder, the parent of each node, and the reachable nodes in postorder."""
    preorder, postorder = [root], []
    parent = [NO_NODE] * len(successors)
    parent[root] = root
    stack = [(root, iter(successors[root]))]
    while stack:
        node, children = stack[-1]
        for child in children:
            if parent[child] == NO_NODE:
                parent[child] = node
                preorder.append(child)
                stack.append((child, iter(successors[child])))
                break
        else:
            postorder.append(node)
            stack.pop()
    return preorder, parent, postorder


def _compute_immediate_dominators(
    successors: Sequence[Sequence[int]], preorder: list[int], parent: list[int]
) -> list[int]:
    count = len(successors)
    semi = [0] * count  # This holds the preorder number of each node's semidominator.
    predecessors: list[list[int]] = [[] for _ in range(count)]
    for index, node in enumerate(preorder):
        semi[node] = index
        for child in successors[node]:
            predecessors[child].append(node)
    ancestor, immediate, lowest = [NO_NODE] * count, [NO_NODE] * count, list(range(count))

    def evaluate_path(node: int) -> int:
        """Return the node with the least semidominator on the linked path above `node`, and compress that path."""
        path, step = [], node
        while ancestor[step] != NO_NODE and ancestor[ancestor[step]] != NO_NODE:
            path.append(step)
            step = ancestor[step]
        for step in reversed(path):
            dominator = ancestor[step]
            if semi[lowest[dominator]] < semi[lowest[step]]:
                lowest[step] = lowest[dominator]
            ancestor[step] = ancestor[dominator]
        return lowest[node]

    semidominated: dict[int, list[int]] = {}
    for node in reversed(preorder[1:]):
        for source in predecessors[node]:
            semi[node] = min(semi[node], semi[evaluate_path(source)])
        semidominated.setdefault(preorder[semi[node]], []).append(node)
        ancestor[node] = parent[node]
        for descendant in semidominated.pop(parent[node], ()):
            candidate = evaluate_path(descendant)
            immediate[descendant] = candidate if semi[candidate] < semi[descendant] else parent[node]
    for node in preorder[1:]:
        if immediate[node] != preorder[semi[node]]:
            immediate[node] = immediate[immediate[node]]
    return immediate
