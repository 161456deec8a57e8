import json
import random
import re
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest
from lxml import etree

import towpath as tp
from tests.support.random_workflows import generate_workflow
from tests.validation.sketch import parse_sketch
from towpath.cli import main
from towpath.demo import DEFINITION as DEMO
from towpath.diagram.layout import build_diagram
from towpath.formats.loading import draw, read_draft
from towpath.testing import Simulation

ROOT = Path(__file__).parents[2]


def find_groups(svg, kind="node"):
    return {item.get(f"data-{kind}-id"): item for item in etree.fromstring(svg).xpath(f"//*[@data-{kind}-id]")}


def find_marked_ids(svg, mark, kind="node"):
    return {id for id, group in find_groups(svg, kind).items() if mark in group.get("data-marks", "").split()}


def list_texts(element):
    return [item.text for item in element.iter("{*}text")]


def build_edge(source, destination, **fields):
    return {"sourceNodeID": source, "destinationNodeID": destination, **fields}


def build_all_elements_definition():
    def build_event(kind, **fields):
        return {"nodeType": "EVENT", "eventType": kind, **fields}

    def build_task(element):
        return {"nodeType": "TASK", "metadata": {"bpmn": {"element": element}}}

    nodes = {
        "start": {"nodeType": "START", "config": {"triggerType": "TIMER"}},
        "t": {"nodeType": "STATE", "multiInstance": {"count": 2}, "name": "Review the application with care"},
        "stop": build_event("MESSAGE", attachedToNodeID="t", cancelActivity=True),
        "side": build_event("ESCALATION", attachedToNodeID="t"),
        "signal": build_event("SIGNAL", attachedToNodeID="t"),
        "s": {"nodeType": "SCOPE", "name": "Fulfil", "multiInstance": {"count": 2, "sequential": True}},
        "begin": {"nodeType": "START", "parentNodeID": "s"},
        "call": {"nodeType": "SUBPROCESS", "parentNodeID": "s"},
        "throw": build_event("MESSAGE", throw=True, parentNodeID="s"),
        "broken": build_event("ERROR", attachedToNodeID="s"),
        "failed": {"nodeType": "END", "config": {"errorCode": "X"}},
        "end": {"nodeType": "END", "config": {"terminate": True}},
        **{name: build_task(f"{name}Task") for name in ["script", "send", "businessRule", "manual", "receive"]},
    }
    paths = ["start t s end", "begin call throw", "broken failed", "stop script send businessRule", "side manual"]
    edges = [build_edge(*path.split()[index : index + 2]) for path in paths for index in range(path.count(" "))]
    edges += [build_edge("signal", "receive"), build_edge("send", "send", condition={"var": "again"})]
    return {"id": "everything", "rules": "bpmn", "nodes": nodes, "edges": edges}


def build_decorated_definition():
    def build_shape(*box):
        return {"box": dict(zip(["x", "y", "width", "height"], box, strict=True))}

    boxes = {
        "pool": (-40, -60, 560, 300),
        "lane": (-10, -60, 530, 300),
        "annotation": (200, -40, 100, 30),
        "group": (90, 10, 170, 125),
        "dataObject": (100, 150, 36, 50),
        "dataStore": (200, 150, 50, 50),
    }
    diagram = msgspec.json.decode(msgspec.json.encode(build_diagram(read_draft(parse_sketch("start>a>end")))))
    diagram["decorations"] = [
        *({"kind": kind, "id": kind, "text": kind, "shape": build_shape(*box)} for kind, box in boxes.items()),
        {"kind": "association", "id": "tie", "route": {"points": [[180, 40], [210, -10]]}},
    ]
    return parse_sketch("start>a>end") | {"metadata": {"diagram": diagram}}


def test_demo_svg_in_docs_is_current():
    hint = "run: towpath draw src/towpath/demo/order.yaml > docs/images/order.svg"
    assert (ROOT / "docs/images/order.svg").read_text("utf-8") == draw(DEMO), hint


def test_every_node_and_edge_is_drawn():
    for seed in range(30):
        draft = read_draft(generate_workflow(random.Random(seed), advanced=True))
        svg = draw(draft)
        assert find_groups(svg).keys() == draft.nodes.keys()
        assert find_groups(svg, "edge").keys() == {item.id for item in draft.edges}


def test_elements_are_drawn_in_bpmn_notation():
    nodes = find_groups(draw(build_all_elements_definition()))
    assert len(nodes["side"].xpath("*[@stroke-dasharray]")) == 2
    assert not nodes["stop"].xpath("*[@stroke-dasharray]") and not nodes["broken"].xpath("*[@stroke-dasharray]")
    filled = {id for id, group in nodes.items() if group.xpath(".//*[@d][@fill=$ink]", ink=group.get("stroke"))}
    assert filled == {"throw", "failed", "end", "send"}
    assert {id for id, group in nodes.items() if group.xpath("*[@stroke-width=4]")} == {"call", "failed", "end"}


def test_conditions_are_labels_and_the_default_edge_has_a_slash():
    edges = find_groups(draw(DEMO), "edge")
    assert list_texts(edges["large->check"]) == ["amount > 500"]
    assert [id for id, group in edges.items() if len(group.findall("{*}path")) == 3] == ["large->checked"]


def test_decorations_are_drawn_within_the_view_box():
    root = etree.fromstring(draw(build_decorated_definition()))
    assert {"pool", "lane", "annotation", "group", "dataObject", "dataStore"} < set(list_texts(root))
    assert root.get("viewBox") == "-64 -84 608 348"


def test_text_is_escaped_and_svg_satisfies_a_strict_content_security_policy():
    text = '</text><script>x</script>"&\x1b\x00\uffff'
    nodes = {'"><a': {"nodeType": "TASK", "name": text, "description": text}}
    draft = read_draft({"id": "x", "name": text, "nodes": nodes, "edges": [build_edge('"><a', '"><a', name=text)]})
    svg = draw(draft, errors=[tp.ValidationError(code=tp.ValidationErrorCode.NO_END_NODE, message=text + "\ud800")])
    assert "".join(list_texts(find_groups(svg)['"><a'])) == '</text><script>x</script>"&\\x1b\\x00\ufffd'
    for document in svg, draw(build_all_elements_definition()), draw(build_decorated_definition()):
        elements = list(etree.fromstring(document).iter())
        tags = {etree.QName(item).localname for item in elements}
        assert tags <= {"svg", "title", "g", "rect", "circle", "path", "text"}
        assert not any(re.search("^(style|id|on)|href", name) for item in elements for name in item.attrib)


async def draw_instance(simulation, definition):
    return draw(definition, instance=await simulation.instance(), history=await simulation.history())


async def test_an_instance_shows_its_path_and_tokens_but_not_its_subscribed_boundary_events():
    async with Simulation() as simulation:
        await simulation.deploy(DEMO)
        await simulation.start("demo-order", {"amount": 5})
        await simulation.complete("charge")
        svg = await draw_instance(simulation, DEMO)
        assert find_marked_ids(svg, "live") == {"pack", "ready"}
        assert find_marked_ids(svg, "visited") == {"placed", "large", "checked", "prepare", "charge", "pack", "ready"}
        path = {"placed->large", "large->checked", "checked->prepare", "prepare->charge", "prepare->pack"}
        assert find_marked_ids(svg, "taken", "edge") == path | {"charge->ready"}

        await simulation.complete("pack")
        await simulation.fail("courier", "NO_COURIER")
        svg = await draw_instance(simulation, DEMO)
        assert find_marked_ids(svg, "live") == {"post"} and "no_courier" in find_marked_ids(svg, "visited")
        later = {"charge->ready", "pack->ready", "ready->courier", "no_courier->post"}
        assert find_marked_ids(svg, "taken", "edge") == path | later


async def test_generated_nodes_count_as_their_source_node_and_an_incident_names_its_cause():
    task = {"nodeType": "TASK", "config": {"taskType": "work"}}
    nodes = {"start": {"nodeType": "START"}, "a": task, "b": task | {"multiInstance": {"count": 3}}, "c": task}
    nodes |= {"end": {"nodeType": "END"}}
    edges = [
        build_edge("start", "a"),
        build_edge("a", "b"),
        build_edge("a", "c"),
        build_edge("b", "end"),
        build_edge("c", "end", condition=False),
    ]
    definition = {"id": "p", "rules": "bpmn", "nodes": nodes, "edges": edges}
    async with Simulation() as simulation:
        await simulation.deploy(definition)
        await simulation.start("p")
        await simulation.complete("a")
        await simulation.complete("c")
        svg = await draw_instance(simulation, definition)
    assert find_marked_ids(svg, "taken", "edge") == {"start->a", "a->b", "a->c"}
    assert list_texts(find_groups(svg)["b"]) == ["b", "3"]
    assert find_marked_ids(svg, "incident") == {"c"} and "NO_MATCHING_EDGE" in find_groups(svg)["c"].findtext(
        "{*}title"
    )


async def test_of_parallel_edges_the_action_taken_is_marked():
    nodes = {"start": {"nodeType": "START"}, "ask": {"nodeType": "STATE"}, "end": {"nodeType": "END"}}
    edges = [
        build_edge("start", "ask"),
        *(build_edge("ask", "end", id=action, action=action) for action in ["yes", "no"]),
    ]
    definition = {"id": "p", "nodes": nodes, "edges": edges}
    async with Simulation() as simulation:
        await simulation.deploy(definition)
        await simulation.start("p")
        await simulation.act("ask", "no")
        assert find_marked_ids(await draw_instance(simulation, definition), "taken", "edge") == {"start->ask", "no"}


async def test_edges_that_history_cannot_distinguish_are_not_marked():
    split = {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "SPLIT"}
    nodes = {"start": {"nodeType": "START"}, "split": split, "end": {"nodeType": "END"}}
    edges = [
        build_edge("split", "end", id="small", condition={"var": "small"}),
        build_edge("split", "end", isDefault=True),
    ]
    definition = {"id": "p", "nodes": nodes, "edges": [build_edge("start", "split"), *edges]}
    async with Simulation() as simulation:
        await simulation.deploy(definition)
        await simulation.start("p", {"small": True})
        assert find_marked_ids(await draw_instance(simulation, definition), "taken", "edge") == {"start->split"}


async def test_a_back_edge_is_marked_once_it_is_taken():
    definition = parse_sketch("start>a>x?a x=end", a={"config": {"taskType": "work", "resultVariable": "again"}})
    definition["edges"][2]["condition"] = {"var": "again"}
    async with Simulation() as simulation:
        await simulation.deploy(definition)
        await simulation.start(definition["id"])
        await simulation.complete("a", True)
        assert find_marked_ids(await draw_instance(simulation, definition), "taken", "edge") == {
            "start->a",
            "a->x",
            "x->a",
        }


def test_counts_are_badges():
    svg = draw(DEMO, counts={"pack": 1200, "pack#split": 34, "gone": 1}, incident_counts={"pack": 7})
    assert list_texts(find_groups(svg)["pack"]) == ["Pack items", "1,234", "! 7"]


def test_definition_renders_as_svg_in_jupyter():
    assert tp.load_definition(DEMO)._repr_svg_() == draw(DEMO)


def test_the_command_marks_and_lists_the_errors_of_a_draft(tmp_path, capsys):
    definition = parse_sketch("start>a>end")
    definition["edges"].append(build_edge("a", "nowhere"))
    (file := tmp_path / "draft.json").write_text(json.dumps(definition))
    assert main(["draw", str(file)]) == 1
    svg, stderr = capsys.readouterr()
    assert find_marked_ids(svg, "error", "edge") == {"a->nowhere"}
    assert stderr.partition(": error ")[2].strip() in " ".join(list_texts(etree.fromstring(svg)))
    assert "DANGLING_EDGE_DESTINATION" in stderr


def test_the_command_draws_an_instance(sqlite_url, capsys):
    assert main(["deploy", str(DEMO), "--db", sqlite_url]) == 0
    assert main(["start", "demo-order", "--id", "o1", "--context", '{"amount": 900}', "--db", sqlite_url]) == 0
    capsys.readouterr()
    assert main(["draw", "--instance", "o1", "--db", sqlite_url]) == 0
    assert find_marked_ids(capsys.readouterr().out, "live") == {"check"}


@pytest.mark.parametrize("arguments", [[], ["a.json", "--instance", "o1"], ["missing.json"]])
def test_the_command_rejects_invalid_arguments(arguments, capsys):
    assert main(["draw", *arguments]) == 1
    stdout, stderr = capsys.readouterr()
    assert not stdout and stderr.startswith("towpath: ")


def build_event_subprocess_definition():
    nodes = {"start": {"nodeType": "START"}, "ask": {"nodeType": "STATE"}, "end": {"nodeType": "END"}}
    edges = [build_edge("start", "ask"), build_edge("ask", "end", action="done")]
    for name in ("note", "stop"):
        config = {"triggerType": "SIGNAL", "signalName": name, "interrupting": name == "stop"}
        nodes |= {
            f"on_{name}": {"nodeType": "SCOPE", "triggeredByEvent": True},
            name: {"nodeType": "START", "parentNodeID": f"on_{name}", "config": config},
            f"{name}_task": {"nodeType": "TASK", "parentNodeID": f"on_{name}", "config": {"taskType": name}},
            f"{name}_end": {"nodeType": "END", "parentNodeID": f"on_{name}"},
        }
        edges += [build_edge(name, f"{name}_task"), build_edge(f"{name}_task", f"{name}_end")]
    return {"id": "p", "nodes": nodes, "edges": edges}


def test_event_subprocess_is_dotted_and_non_interrupting_start_is_dashed():
    groups = find_groups(draw(build_event_subprocess_definition()))
    dashed = {key: etree.QName(item).localname for key in groups for item in groups[key].xpath("*[@stroke-dasharray]")}
    assert dashed == {"on_note": "rect", "on_stop": "rect", "note": "circle"}


def test_event_subprocesses_are_stacked_below_the_flow_without_moving_it():
    definition = build_event_subprocess_definition()
    shapes = build_diagram(read_draft(definition)).shapes
    for upper, lower in pairwise(shapes[key].box for key in ("ask", "on_note", "on_stop")):
        assert upper.y + upper.height < lower.y
    flow = {"id": "p", "nodes": dict(list(definition["nodes"].items())[:3]), "edges": definition["edges"][:2]}
    assert build_diagram(read_draft(flow)).shapes == {key: shapes[key] for key in flow["nodes"]}


def test_collapsed_event_subprocess_shows_its_start_event():
    definition = build_event_subprocess_definition()
    diagram = msgspec.json.decode(msgspec.json.encode(build_diagram(read_draft(definition))))
    diagram["shapes"]["on_note"]["collapsed"] = True
    groups = find_groups(draw(definition | {"metadata": {"diagram": diagram}}))
    assert "note" not in groups
    assert [len(groups[key].findall("{*}circle[@stroke-dasharray]")) for key in ("on_note", "on_stop")] == [1, 0]


async def test_event_subprocess_is_marked_only_after_its_event_has_occurred():
    definition = build_event_subprocess_definition()
    async with Simulation() as simulation:
        await simulation.deploy(definition)
        await simulation.start("p")
        svg = await draw_instance(simulation, definition)
        assert (find_marked_ids(svg, "live"), find_marked_ids(svg, "visited")) == ({"ask"}, {"start", "ask"})

        await simulation.signal("note")
        await simulation.signal("note")
        svg = await draw_instance(simulation, definition)
        assert find_marked_ids(svg, "live") == {"ask", "on_note", "note_task"}
        assert list_texts(find_groups(svg)["on_note"]) == ["on_note", "2"]
        assert find_marked_ids(svg, "taken", "edge") == {"start->ask", "note->note_task"}

        await simulation.signal("stop")
        assert find_marked_ids(await draw_instance(simulation, definition), "live") == {"on_stop", "stop_task"}
