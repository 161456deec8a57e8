"""Dominators and loop nesting against networkx."""

import random
from itertools import combinations

import networkx as nx

from tests.validation.sketch import parse_sketch
from towpath.formats.loading import validate_workflow_definition
from towpath.validation.dominators import Dominators


def test_dominators_agree_with_networkx():
    for seed in range(300):
        rng = random.Random(seed)
        count = rng.randint(2, 25)
        successors = [rng.choices(range(count), k=rng.randint(0, 3)) for _ in range(count)]
        expected = nx.immediate_dominators(nx.DiGraph(dict(enumerate(successors))), 0)
        expected.pop(0, None)
        dominators = Dominators(successors, 0)
        assert {node: dominators.immediate[node] for node in dominators.order[1:]} == expected, seed
        tree = nx.DiGraph((dominator, descendant) for descendant, dominator in expected.items())
        tree.add_node(0)
        for dominator in range(count):
            descendant = {dominator} | nx.descendants(tree, dominator) if dominator in tree else set()
            assert {node for node in range(count) if dominators.dominates(dominator, node)} == descendant, seed


def test_loops_overlap_exactly_when_their_node_sets_do():
    overlap_results = set()
    for seed in range(600):
        rng = random.Random(seed)
        graph = nx.DiGraph((f"x{rng.randint(max(0, i - 2), i)}", f"x{i + 1}") for i in range(7))
        graph.add_edge(*sorted(rng.sample(sorted(graph), 2)))
        dominator = nx.immediate_dominators(graph, "x0") | {"x0": "x0"}
        back_edges = []
        for split in rng.sample(sorted(graph), 3):
            header = split
            for _ in range(rng.randint(0, 4)):
                header = dominator[header]
            back_edges.append((split, header))
        graph.add_edges_from(back_edges)
        regions = [
            {header}
            if split == header
            else {header, split} | nx.ancestors(graph.subgraph(set(graph) - {header}), split)
            for split, header in back_edges
        ]
        overlap = any(a & b and not a <= b and not b <= a for a, b in combinations(regions, 2))
        paths = ["start>x0", *(f"{a}?{b}" for a, b in graph.edges), *(f"{node}=end" for node in graph)]
        codes = {error.code for error in validate_workflow_definition(parse_sketch(" ".join(paths))).errors}
        assert codes == ({"LOOPS_PARTIALLY_OVERLAP"} if overlap else set()), seed
        overlap_results.add(overlap)
    assert overlap_results == {True, False}
