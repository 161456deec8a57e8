import random
import sys
from itertools import combinations, pairwise
from pathlib import Path

import msgspec
import pytest

from tests.support.case_definitions import load_case_definitions
from tests.support.random_workflows import generate_workflow, mutate_workflow
from tests.validation.large_shapes import INVALID, VALID, build
from tests.validation.sketch import parse_sketch
from towpath.diagram.layout import build_diagram
from towpath.diagram.text import measure_text, wrap_text
from towpath.formats.loading import read_draft
from towpath.model.diagnostics import InvalidDefinition
from towpath.model.nodes import ActivityNode

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "src/towpath/demo/order.yaml"


def get_corners(box):
    return box.x, box.y, box.x + box.width, box.y + box.height


def is_overlapping(first, second):
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]


def contains_box(outer, inner):
    return outer[0] <= inner[0] and outer[1] <= inner[1] and inner[2] <= outer[2] and inner[3] <= outer[3]


def is_on_border(point, box):
    return contains_box(box, (*point, *point)) and not is_overlapping(box, (*point, *point))


def assert_valid_layout(source):
    draft = read_draft(source)
    diagram = build_diagram(draft)
    nodes = draft.nodes
    edges = {e.id: e for e in draft.edges if e.source_node_id in nodes and e.destination_node_id in nodes}
    assert diagram.shapes.keys() == nodes.keys()
    assert diagram.routes.keys() == edges.keys()
    boxes = {id: get_corners(shape.box) for id, shape in diagram.shapes.items()}
    labels = [get_corners(item.label) for item in [*diagram.shapes.values(), *diagram.routes.values()] if item.label]
    scopes = {node.parent_node_id for node in nodes.values()} & {id for id in nodes if nodes[id].node_type == "SCOPE"}
    activity_ids = {id: getattr(node, "attached_to_node_id", None) for id, node in nodes.items()}
    activity_ids = {
        id: host if isinstance(nodes.get(host), ActivityNode) else None for id, host in activity_ids.items()
    }

    def list_ancestors(id):
        ancestors = [nodes[activity_ids[id] or id].parent_node_id]
        while ancestors[-1] in scopes and ancestors[-1] not in ancestors[:-1]:
            ancestors.append(nodes[ancestors[-1]].parent_node_id)
        return ancestors

    for first, second in combinations(boxes, 2):
        if is_overlapping(boxes[first], boxes[second]):
            is_attached = activity_ids[first] == second or activity_ids[second] == first
            assert is_attached or first in list_ancestors(second) or second in list_ancestors(first), (first, second)
    for id, node in nodes.items():
        if activity_ids[id]:
            left, top, right, bottom = boxes[id]
            assert is_on_border((left, (top + bottom) / 2), boxes[activity_ids[id]])
            assert is_on_border((right, (top + bottom) / 2), boxes[activity_ids[id]])
        elif node.parent_node_id in scopes and id not in list_ancestors(id):
            assert contains_box(boxes[node.parent_node_id], boxes[id])
    levels = {id: {scope for scope in scopes - {id} if contains_box(boxes[scope], boxes[id])} for id in nodes}
    leaf_boxes = [box for id, box in boxes.items() if id not in scopes]
    assert not any(is_overlapping(first, second) for first, second in combinations(labels, 2))
    assert not any(is_overlapping(label, box) for label in labels for box in leaf_boxes)
    for id, route in diagram.routes.items():
        source, destination = edges[id].source_node_id, edges[id].destination_node_id
        assert is_on_border(route.points[0], boxes[source]) and is_on_border(route.points[-1], boxes[destination])
        obstacles = [*leaf_boxes, *labels, *(boxes[scope] for scope in scopes if scope not in levels[source])]
        for (x1, y1), (x2, y2) in pairwise(route.points):
            assert (x1 == x2) != (y1 == y2), id
            segment = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
            if levels[source] == levels[destination]:
                assert not any(is_overlapping(segment, box) for box in obstacles), id
    return diagram


def test_every_case_has_valid_layout_whether_valid_or_not():
    drafts = []
    for definition in load_case_definitions():
        try:
            drafts.append(read_draft(definition))
        except InvalidDefinition:
            continue
    assert len(drafts) > 50
    for draft in drafts:
        assert_valid_layout(draft)


@pytest.mark.parametrize("path", [DEMO, *sorted(ROOT.glob("examples/*/*.yaml"))], ids=lambda path: path.name)
def test_the_examples_have_valid_layouts(path):
    assert_valid_layout(path)


def test_random_workflows_and_their_mutants_have_valid_layouts():
    for seed in range(200):
        rng = random.Random(seed)
        definition = generate_workflow(rng, size=rng.randint(1, 7), advanced=True)
        assert_valid_layout(definition)
        if seed % 4 == 0:
            assert_valid_layout(mutate_workflow(rng, mutate_workflow(rng, definition)))


def test_graph_with_random_references_has_valid_layout():
    for seed in range(600):
        rng = random.Random(seed)
        ids = [f"n{number}" for number in range(rng.randint(1, 10))]
        nodes = {}
        for id in ids:
            boundary_event = {
                "nodeType": "EVENT",
                "eventType": "TIMER",
                "attachedToNodeID": rng.choice([*ids, "missing"]),
            }
            gateway = {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "SPLIT"}
            nodes[id] = rng.choice(
                [boundary_event, gateway, *({"nodeType": kind} for kind in ["TASK", "SCOPE", "END"])]
            )
            if nodes[id]["nodeType"] == "SCOPE":
                nodes[id]["triggeredByEvent"] = rng.random() < 0.5
            nodes[id] |= {"name": "word " * rng.randrange(9), "parentNodeID": rng.choice([None, None, rng.choice(ids)])}
        edges = [
            {
                "sourceNodeID": rng.choice(ids),
                "destinationNodeID": rng.choice([*ids, "missing"]),
                "name": "word " * rng.choice([0, 1, 9]),
            }
            for _ in range(rng.randrange(16))
        ]
        assert_valid_layout({"id": "tangle", "nodes": nodes, "edges": edges})


@pytest.mark.parametrize("name", VALID | INVALID)
def test_pathological_graphs_have_valid_layouts(name):
    assert_valid_layout(build((VALID | INVALID)[name], 24))


def test_the_main_path_runs_straight_from_left_to_right():
    shapes = build_diagram(read_draft(DEMO)).shapes
    main = [shapes[id].box for id in ["placed", "large", "check", "prepare", "charge", "ready", "courier", "shipped"]]
    assert len({box.y + box.height / 2 for box in main}) == 1
    assert all(first.x + first.width < second.x for first, second in pairwise(main))


def test_depth_needs_no_recursion():
    depth = sys.getrecursionlimit() + 100
    assert len(build_diagram(read_draft(build(VALID["nested forks"], 2 * depth))).shapes) > 2 * depth
    nodes = {f"s{number}": {"nodeType": "SCOPE", "parentNodeID": f"s{number - 1}"} for number in range(depth)}
    shapes = build_diagram(read_draft({"id": "deep", "nodes": nodes, "edges": []})).shapes
    assert contains_box(get_corners(shapes["s0"].box), get_corners(shapes[f"s{depth - 1}"].box))


def build_authored_definition(paths="start>a>end"):
    diagram = msgspec.json.decode(msgspec.json.encode(build_diagram(read_draft(parse_sketch("start>a>b>end a>end")))))
    diagram["shapes"]["a"]["box"]["y"] = 777
    return parse_sketch(paths) | {"metadata": {"diagram": diagram}}


def uses_authored_diagram(definition):
    return build_diagram(read_draft(definition)).shapes["a"].box.y == 777


def test_authored_diagram_is_kept_without_removed_elements():
    assert uses_authored_diagram(build_authored_definition())
    assert build_diagram(read_draft(build_authored_definition())).shapes.keys() == {"start", "a", "end"}


@pytest.mark.parametrize("paths", ["start>a>end c>end", "start>a>end start>end"])
def test_authored_diagram_is_dropped_if_an_element_is_added(paths):
    assert not uses_authored_diagram(build_authored_definition(paths))


@pytest.mark.parametrize(
    "change",
    [
        {"shapes": 5},
        {"decorations": [{"kind": "pool", "id": "p", "shape": {"box": {"x": 0, "y": 0, "width": -1, "height": 1}}}]},
        {"decorations": [{"kind": "association", "id": "p", "route": {"points": [[1, 1]]}}]},
        {"decorations": [{"kind": "association", "id": "p", "route": {"points": [[1, 1], [1e308, 1]]}}]},
    ],
)
def test_a_malformed_diagram_is_ignored(change):
    definition = build_authored_definition()
    definition["metadata"]["diagram"] |= change
    assert not uses_authored_diagram(definition)


def test_content_of_a_collapsed_scope_needs_no_shapes():
    definition = build_authored_definition("start>a>end b>c")
    definition["nodes"] |= {"a": {"nodeType": "SCOPE"}} | {id: {"nodeType": "TASK", "parentNodeID": "a"} for id in "bc"}
    assert not uses_authored_diagram(definition)
    definition["metadata"]["diagram"]["shapes"]["a"]["collapsed"] = True
    assert uses_authored_diagram(definition)


def test_labels_break_at_spaces_then_at_punctuation_and_end_in_an_ellipsis():
    assert wrap_text("Check the order\nfor fraud", 60, 4) == ["Check the", "order", "for fraud"]
    assert wrap_text("remind_the_warehouse", 90, 4) == ["remind_the_", "warehouse"]
    lines = wrap_text("注文" * 100_000, 90, 3)
    assert len(lines) == 3 and lines[-1].endswith("…") and max(map(measure_text, lines)) <= 90
