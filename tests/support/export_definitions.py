"""Definitions that together use every part of the BPMN export."""

import json
import random
from pathlib import Path

import towpath as tp
from tests.support.case_definitions import load_case_definitions
from tests.support.flows import build_event, build_graph, build_task
from tests.support.random_workflows import generate_workflow
from towpath.formats.bpmn.exporter import NAMESPACES

ROOT = Path(__file__).parents[2]
SPECIAL_IDS = ["1st", "a b", "a_x0020_b", "a:b", "<&\"'>", "größe", "😀", "-", "Di_1", "Message_1", "flow", "\uffff"]
SPECIAL_TEXTS = ["", " ", "\n", "\0\x1b[2J\x85", "a\r\n\tb ", "]]><x/>&amp;", "_x0041_", "_x0041\1", "\ufffe\u202e😀"]


def find_elements(root, path):
    return root.xpath(path, namespaces=NAMESPACES)


def read_extension_fields(element):
    return json.loads(element.findtext("bpmn:extensionElements/towpath:fields", "{}", NAMESPACES))


def load_valid_cases():
    results = [tp.validate_workflow_definition(each).result for each in load_case_definitions()]
    return [each for each in results if each]


def load_examples():
    return [
        tp.load_definition(file) for file in [*ROOT.glob("examples/*/*.yaml"), ROOT / "src/towpath/demo/order.yaml"]
    ]


def generate_workflows():
    return [generate_workflow(random.Random(seed), size=4, advanced=seed % 2 == 1) for seed in range(200)]


def build_special_text_definitions():
    definitions = [build_graph("flow", {key: build_task(key) for key in SPECIAL_IDS}, ["start", *SPECIAL_IDS, "end"])]
    definitions[0]["edges"][0]["id"] = "a b"
    for key in SPECIAL_IDS:
        nodes = {
            "m": build_event("MESSAGE", messageName=key) | {"name": "m"},
            "call": {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": key}]}},
            "e": build_event("ERROR", on="call", errorCode=key),
        }
        definitions.append(build_graph(key, nodes, ["start", "m", "call", "end"], ["e", "end"]))
    for text in SPECIAL_TEXTS:
        labels = {"name": text, "description": text, "metadata": {text: [text, 1.0, None]}}
        nodes = {
            "t": build_task() | labels | {"effects": [{"set": {"x": text}}]},
            "c": {"nodeType": "OWN", "config": labels},
        }
        definitions.append(build_graph("flow", nodes, ["start", "t", "c", "end"]) | labels)
        definitions[-1]["edges"][0].update(labels)
        definitions[-1]["edges"][1]["condition"] = {"==": [{"var": text}, text]}
        definitions[-1]["edges"][2].update(action="go", name="go")
    return definitions


def _build_element_metadata(element, **link):
    return {"metadata": {"bpmn": {"element": element, **link}}}


def build_imported_definition():
    """Return a definition with the ``bpmn`` rules, whose nodes record their original BPMN elements."""
    pass_through = {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "JOIN"}
    inside = {"parentNodeID": "each"}
    nodes = {
        "in": {"nodeType": "START"} | inside,
        "script": build_task() | _build_element_metadata("scriptTask") | {"mapping": {"inputs": {"x": 1}}},
        "pack": build_task() | inside | {"multiInstance": {"count": 3, "sequential": True}},
        "each": {"nodeType": "SCOPE", "multiInstance": {"forEach": {"var": "items"}, "itemVariable": "item"}},
        "out": {"nodeType": "END"} | inside,
        "any": build_event("ERROR", on="each", errorCode="*"),
        "go": pass_through | _build_element_metadata("intermediateThrowEvent", event="link", link="A"),
        "come": pass_through | _build_element_metadata("intermediateCatchEvent", event="link", link="A"),
        "note": pass_through | _build_element_metadata("manualTask"),
        "wait": build_event("MESSAGE", messageName="paid") | _build_element_metadata("receiveTask"),
        "misfit": build_task() | _build_element_metadata("parallelGateway"),
        "tell": build_event("MESSAGE", messageName="paid") | {"throw": True} | _build_element_metadata("endEvent"),
    }
    paths = ["start script each go come note wait misfit tell", "in pack out", "any end"]
    return build_graph("imported", nodes, *map(str.split, paths)) | {"rules": "bpmn"}


def build_decorated_definition():
    def build_shape(*box):
        return {"box": dict(zip(("x", "y", "width", "height"), map(float, box), strict=True))}

    def build_route(*numbers):
        return {"points": [[float(x), float(y)] for x, y in zip(numbers[::2], numbers[1::2], strict=True)]}

    diagram = {
        "shapes": {
            "start": build_shape(120, 182, 36, 36),
            "t": build_shape(200, 160, 100, 80),
            "end": build_shape(350.5, 182, 36, 36),
        },
        "routes": {"start->t": build_route(156, 200, 200, 200), "t->end": build_route(300, 200, 350.5, 200)},
        "decorations": [
            {"kind": "association", "id": "a", "members": ["t", "n"], "route": build_route(300, 170, 420, 140)},
            {"kind": "lane", "id": "l2", "parent": "l1", "members": ["t"], "shape": build_shape(60, 100, 540, 300)},
            {"kind": "pool", "id": "bank", "text": "Bank", "shape": build_shape(0, 0, 600, 60)},
            {"kind": "pool", "id": "flow", "text": "Shop", "shape": build_shape(0, 100, 600, 300)},
            {"kind": "lane", "id": "l1", "text": "Sales", "shape": build_shape(30, 100, 570, 300)},
            {"kind": "annotation", "id": "n", "text": "<slow>", "shape": build_shape(420, 120, 100, 40)},
            {"kind": "group", "id": "g", "text": "Core", "shape": build_shape(180, 130, 140, 130)},
            {"kind": "dataObject", "id": "o", "text": "Order", "shape": build_shape(200, 300, 36, 50)},
            {"kind": "dataStore", "id": "s", "text": "Stock", "shape": build_shape(300, 300, 50, 50)},
        ],
    }
    return build_graph("flow", {"t": build_task()}, ["start", "t", "end"]) | {"metadata": {"diagram": diagram}}
