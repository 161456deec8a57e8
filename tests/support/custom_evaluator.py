"""A loop that JSONLogic exits on any non-empty text, and an evaluator that exits it only on "enough"."""

from tests.support.flows import build_graph, build_task

_SPLIT = {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "SPLIT"}
LOOP_DEFINITION = build_graph("flow", {"a": build_task(result="said"), "x": _SPLIT}, ["start", "a", "x"])
LOOP_DEFINITION["edges"] += [
    {"sourceNodeID": "x", "destinationNodeID": "end", "condition": {"var": "said"}},
    {"sourceNodeID": "x", "destinationNodeID": "a", "isDefault": True},
]


class KeywordEvaluator:
    def evaluate(self, rule, data):
        return {"again": False, "enough": True}[data[rule["var"]]]
