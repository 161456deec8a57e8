"""The nodes that an import generates are positioned in the authored diagram."""

from itertools import combinations

from tests.formats.test_import_event_subprocesses import DECLARATIONS, SIGNAL, build_event_subprocess
from tests.formats.test_import_listeners import LOOP, build_element, build_listener
from tests.support.bpmn_xml import build_document, build_extensions, build_process
from towpath.diagram.layout import read_authored_diagram
from towpath.formats.bpmn.importer import import_bpmn

BOXES = {"s": (0, 22, 36, 36), "x": (100, 0, 100, 80), "e": (500, 22, 36, 36)}
LINES = {"s-x": (36, 100, 40), "x-e": (200, 500, 40)}


def import_boxes(body, boxes=BOXES, lines=LINES):
    """Import `body` with a diagram, and return the box of each node. Each value of `lines` is (left, right, y)."""
    plane = "".join(
        f"<BPMNShape bpmnElement='{key}'><Bounds x='{x}' y='{y}' width='{w}' height='{h}'/></BPMNShape>"
        for key, (x, y, w, h) in boxes.items()
    )
    plane += "".join(
        f"<BPMNEdge bpmnElement='{key}'><waypoint x='{a}' y='{y}'/><waypoint x='{b}' y='{y}'/></BPMNEdge>"
        for key, (a, b, y) in lines.items()
    )
    diagram_xml = (
        f"<BPMNDiagram xmlns='http://www.omg.org/spec/BPMN/20100524/DI'><BPMNPlane>{plane}</BPMNPlane></BPMNDiagram>"
    )
    draft = import_bpmn(build_document(build_process(body, "s x e"), diagram_xml, declarations=DECLARATIONS)).only()
    diagram = read_authored_diagram(draft)
    for edge in draft.edges:
        if route := diagram.routes.get(edge.id):
            assert route.points[0] != route.points[-1]
            for (x, y), key in ((route.points[0], edge.source_node_id), (route.points[-1], edge.destination_node_id)):
                box = diagram.shapes[key].box
                assert box.x <= x <= box.x + box.width and box.y <= y <= box.y + box.height, edge
    return {key: shape.box for key, shape in diagram.shapes.items()}


def test_listeners_are_drawn_in_execution_order():
    boxes = import_boxes(
        build_element(
            "task", "x", build_listener("start"), build_listener("start"), build_listener("end"), build_listener("end")
        )
    )
    order = ["s", "x.listener1", "x.listener2", "x", "x.listener3", "x.listener4", "e"]
    assert all(boxes[a].x + boxes[a].width < boxes[b].x for a, b in combinations(order, 2))
    assert {box.y + box.height / 2 for box in boxes.values()} == {40}


def test_a_scope_around_one_activity_takes_over_its_shape():
    boxes = import_boxes(build_element("task", "x", build_listener("start"), inside=LOOP))
    assert {key: box.x for key, box in boxes.items()} == {"s": 0, "x.scope": 100, "e": 500}


BOXES_WITH_EVENT_SUBPROCESS = BOXES | {"on_a": (0, 200, 600, 150), "a0": (20, 257, 36, 36), "a": (400, 235, 100, 80)}
LINES_WITH_EVENT_SUBPROCESS = LINES | {"a0-a": (56, 400, 275)}


def test_event_subprocess_keeps_the_authored_layout():
    body = "<task id='x'/>" + build_event_subprocess(SIGNAL, "a")
    boxes = import_boxes(body, BOXES_WITH_EVENT_SUBPROCESS, LINES_WITH_EVENT_SUBPROCESS)
    assert {key: (box.x, box.y, box.width, box.height) for key, box in boxes.items()} == BOXES_WITH_EVENT_SUBPROCESS


def test_scope_for_a_process_listener_keeps_the_layout_of_its_content():
    body = build_extensions(build_listener("end")) + "<task id='x'/>" + build_event_subprocess(SIGNAL, "a")
    boxes = import_boxes(body, BOXES_WITH_EVENT_SUBPROCESS, LINES_WITH_EVENT_SUBPROCESS)
    assert (boxes["e"].x - boxes["x"].x, boxes["a"].x - boxes["a0"].x) == (400, 380)
    outer, inner = boxes["p.whole"], boxes["x"]
    assert outer.x < inner.x < outer.x + outer.width and outer.y < inner.y < outer.y + outer.height
