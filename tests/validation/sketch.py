"""Short notation for test graphs."""

import re
from itertools import pairwise

_GATEWAYS = {"x": ("XOR", "SPLIT"), "m": ("XOR", "JOIN"), "race": ("EVENT", "SPLIT"), "d": ("DISCRIMINATOR", "JOIN")}
_EDGE_FIELDS = {">": {}, "?": {"condition": {"var": "go"}}, "=": {"isDefault": True}, "!": {"isLoopEscalation": True}}
_MESSAGE = {"nodeType": "EVENT", "eventType": "MESSAGE", "config": {"messageName": "ping"}}


def parse_sketch(paths, **fields_by_node):
    """A definition from paths such as ``"start>x1?a>end x1=end"``, with more fields for the nodes named as keywords.

    Edges: ``>`` plain, ``?`` conditional, ``=`` default, ``!`` escalation. A node's letters give its kind: start, end,
    kill (terminate), x (XOR split), m (XOR join), f and j (the AND pair with one number), race, d (discriminator),
    msg, side_X and stop_X (non-interrupting and interrupting boundary events on node X), and otherwise a task.
    """
    nodes, edges = {}, []
    for path in paths.split():
        names, symbols = re.split("[>?=!]", path), re.findall("[>?=!]", path)
        nodes |= {name: _build_node(name) | fields_by_node.get(name, {}) for name in names}
        for (source, destination), symbol in zip(pairwise(names), symbols, strict=True):
            edges.append({"sourceNodeID": source, "destinationNodeID": destination, **_EDGE_FIELDS[symbol]})
    return {"id": "sketch", "nodes": nodes, "edges": edges}


def _build_node(name):
    kind, number, activity_id = re.fullmatch(r"([a-z]+)(\d*)_?(.*)", name).groups()
    if kind in _GATEWAYS:
        return {"nodeType": "GATEWAY", "gatewayType": _GATEWAYS[kind][0], "mode": _GATEWAYS[kind][1]}
    return {
        "start": {"nodeType": "START"},
        "end": {"nodeType": "END"},
        "kill": {"nodeType": "END", "config": {"terminate": True}},
        "f": {"nodeType": "GATEWAY", "gatewayType": "AND", "mode": "SPLIT", "joinNodeID": f"j{number}"},
        "j": {"nodeType": "GATEWAY", "gatewayType": "AND", "mode": "JOIN", "splitNodeID": f"f{number}"},
        "msg": _MESSAGE,
        "side": _MESSAGE | {"attachedToNodeID": activity_id},
        "stop": _MESSAGE | {"attachedToNodeID": activity_id, "cancelActivity": True},
    }.get(kind, {"nodeType": "TASK", "config": {"taskType": "work"}})
