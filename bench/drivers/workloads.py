"""Each workload as one graph, written as a Towpath definition or as BPMN."""

from itertools import pairwise
from typing import Any

_BACK_EDGE = ("xor", "t0")
_EXIT_EDGE = ("xor", "end")


def list_task_ids(kind: str, size: int) -> list[str]:
    return [f"t{i}" for i in range(1 if kind == "loop" else size)]


def _build_graph(kind: str, size: int) -> tuple[list[str], list[tuple[str, str]]]:
    tasks = list_task_ids(kind, size)
    flows = {
        "seq": list(pairwise(["start", *tasks, "end"])),
        "fan": [("start", "split"), *(("split", t) for t in tasks), *((t, "join") for t in tasks), ("join", "end")],
        "loop": [("start", "t0"), ("t0", "xor"), _BACK_EDGE, _EXIT_EDGE],
    }[kind]
    return list(dict.fromkeys(node for flow in flows for node in flow)), flows


def _get_result_variable(kind: str, task_id: str) -> str:
    """Parallel tasks that shared a variable would race for it."""
    return task_id if kind == "fan" else "i"


def build_final_context(kind: str, size: int) -> dict[str, int]:
    """What `build_definition` makes of {"i": 0} when each handler returns i + 1."""
    return {"i": 0} | dict.fromkeys(list_task_ids(kind, size), 1) if kind == "fan" else {"i": size}


def build_definition(kind: str, size: int) -> dict[str, Any]:
    nodes, flows = _build_graph(kind, size)
    tasks = {
        task: {"nodeType": "TASK", "config": {"taskType": "work", "resultVariable": _get_result_variable(kind, task)}}
        for task in list_task_ids(kind, size)
    }
    others = {
        "start": {"nodeType": "START"},
        "end": {"nodeType": "END"},
        "split": {"nodeType": "GATEWAY", "gatewayType": "AND", "mode": "SPLIT", "joinNodeID": "join"},
        "join": {"nodeType": "GATEWAY", "gatewayType": "AND", "mode": "JOIN", "splitNodeID": "split"},
        "xor": {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "SPLIT"},
    }
    guards = {_BACK_EDGE: {"condition": {"<": [{"var": "i"}, size]}}, _EXIT_EDGE: {"isDefault": True}}
    return {
        "id": "p",
        "nodes": {node: others.get(node) or tasks[node] for node in nodes},
        "edges": [{"sourceNodeID": a, "destinationNodeID": b, **guards.get((a, b), {})} for a, b in flows],
    }


def build_bpmn(kind: str, size: int, for_camunda: bool = False) -> str:
    nodes, flows = _build_graph(kind, size)
    tags = {
        "start": "startEvent",
        "end": "endEvent",
        "split": "parallelGateway",
        "join": "parallelGateway",
        "xor": "exclusiveGateway",
    }
    parts = []
    for node in nodes:
        tag = tags.get(node, "serviceTask" if for_camunda else "scriptTask")
        default = ' default="xor_end"' if node == "xor" else ""
        body = "".join(f"<incoming>{a}_{b}</incoming>" for a, b in flows if b == node)
        body += "".join(f"<outgoing>{a}_{b}</outgoing>" for a, b in flows if a == node)
        body += "<script>work</script>" if tag == "scriptTask" else ""
        delegate = ' camunda:delegateExpression="${work}"' if tag == "serviceTask" else ""
        parts.append(f'<{tag} id="{node}"{default}{delegate}>{body}</{tag}>')
    for a, b in flows:
        condition = f"${{i &lt; {size}}}" if for_camunda else f"i &lt; {size}"
        guard = f"<conditionExpression>{condition}</conditionExpression>" if (a, b) == _BACK_EDGE else ""
        parts.append(f'<sequenceFlow id="{a}_{b}" sourceRef="{a}" targetRef="{b}">{guard}</sequenceFlow>')
    return (
        '<definitions xmlns="http://www.omg.org/spec/BPMN/20100524/MODEL" id="d" targetNamespace="bench" '
        'xmlns:camunda="http://camunda.org/schema/1.0/bpmn">'
        f'<process id="p" isExecutable="true">{"".join(parts)}</process></definitions>'
    )
